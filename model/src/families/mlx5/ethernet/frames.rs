//! Takes frames from the SQs to the switch, and puts received ones into the RQs' buffers.

use alloc::vec::Vec;

use bareverbs::Qpn;

use super::{Sender, WorkQueue};
use crate::families::mellanox::segments::{Malformed, Segments};
use crate::families::mlx5::completions::outcome;
use crate::families::mlx5::keys::{Asker, Keys};
use crate::families::mlx5::layout::{
    ControlSegment, Cqe, CqeOpcode, CreateQueue, EthernetSegment, QueueState, SendOpcode,
    WorkQueueContext,
};
use crate::families::mlx5::limits::{MAX_FRAME, MAX_SEND_WQE};
use crate::families::mlx5::send::ANYWHERE;
use crate::families::mlx5::{Card, Chip, PORT};
use crate::function::{Function, violation};
use crate::switch::Switch;
use crate::transport::{Access, RecvWqe, SendWqe, Status};
use crate::wire::offload::{self, Offloads, Outgoing};
use crate::wire::{ETHER_TYPE_VLAN, internet_checksum};

/// The most requests or frames that an SQ takes or sends in one step.
const BURST: usize = 16;
/// The longest IP packet, with room for its Ethernet header and tags.
const MAX_UNSEGMENTED: u64 = (1 << 16) + 64;
/// A frame's checksum, which the port's MTU counts and the switch does not carry.
const CHECKSUM_BYTES: usize = 4;

impl<R> WorkQueue<R> {
    fn asker(&self, number: u32) -> Asker {
        Asker {
            pd: self.context.get(CreateQueue::RING).get(WorkQueueContext::PD),
            qpn: Qpn(number),
        }
    }

    fn is_ready(&self) -> bool {
        self.context.get(CreateQueue::STATE) == QueueState::READY
    }
}

/// Reads a request into `wqe`, and returns what is to be done to its frame if it has one.
fn parse(bytes: &[u8], wqe: &mut SendWqe) -> Result<Option<Offloads>, Malformed> {
    use EthernetSegment as E;
    let mut segments = Segments::new(bytes);
    let control: ControlSegment = segments.take()?;
    wqe.signaled = control.get(ControlSegment::SIGNALED);
    let segments_tcp = match control.get(ControlSegment::OPCODE) {
        SendOpcode::NOP => return Ok(None),
        SendOpcode::SEND => false,
        SendOpcode::LSO => true,
        _ => return Err("it is no frame"),
    };
    let segment: E = segments.take()?;
    let tag = segment.get(E::INSERT_VLAN).then(|| [ETHER_TYPE_VLAN, segment.get(E::START)]);
    let headers = tag.map_or(segment.get(E::INLINE_BYTES).into(), |_| 0);
    wqe.inline.extend_from_slice(segments.take_bytes(E::SIZE - E::START.offset(), headers)?);
    segments.gather(ANYWHERE, wqe)?;
    let segmentation = segments_tcp.then(|| (headers, segment.get(E::MSS).into()));
    Ok(Some(Offloads {
        ip_checksum: segment.get(E::IP_CHECKSUM),
        transport_checksum: segment.get(E::L4_CHECKSUM),
        segmentation,
        tag,
    }))
}

impl WorkQueue<Sender> {
    fn read_frame(
        &mut self,
        function: &mut Function,
        keys: &Keys,
        sqn: u32,
        bytes: Result<&[u8], Malformed>,
        wqe: &mut SendWqe,
    ) -> Result<(), Status> {
        let malformed = |function: &mut Function, why| {
            violation!(function, MalformedWqe, "a WQE of SQ {sqn}: {why}");
            Status::LocalOperation
        };
        let offloads =
            bytes.and_then(|bytes| parse(bytes, wqe)).map_err(|why| malformed(function, why))?;
        let Some(offloads) = offloads else { return Ok(()) };
        (wqe.length() <= MAX_UNSEGMENTED).then_some(()).ok_or(Status::LocalLength)?;
        let mut frame = core::mem::take(&mut wqe.inline);
        for sge in &wqe.sges {
            let filled = frame.len();
            frame.resize(filled + sge.length as usize, 0);
            let read = keys.read(
                function,
                self.asker(sqn),
                (sge.key, sge.address),
                Access::LocalRead,
                &mut frame[filled..],
            );
            read.or(Err(Status::LocalProtection))?;
        }
        self.ring.outgoing = Some(
            Outgoing::new(frame, offloads, MAX_FRAME.into())
                .map_err(|why| malformed(function, why))?,
        );
        Ok(())
    }

    /// Reads the next request, and returns its completion if it needs one.
    fn take(&mut self, function: &mut Function, keys: &Keys, sqn: u32) -> Option<Cqe> {
        let (mut buffer, mut wqe, index) =
            ([0; MAX_SEND_WQE], SendWqe::default(), self.ring.ring.fetched);
        let status = match self.ring.ring.fetch(function, &mut buffer) {
            Ok(_) if !self.is_ready() => Status::Flushed,
            Ok((_, bytes)) => self
                .read_frame(function, keys, sqn, bytes, &mut wqe)
                .err()
                .unwrap_or(Status::Success),
            Err(_) => {
                self.ring.ring.fetched = self.ring.ring.posted;
                Status::LocalProtection
            }
        };
        if status != Status::Success {
            self.context.set(CreateQueue::STATE, QueueState::ERROR);
        }
        let entry = outcome(status, true, || {
            Cqe::ZERO.with(Cqe::SEND_OPCODE, SendOpcode(buffer[ControlSegment::OPCODE.offset()]))
        });
        (wqe.signaled || status != Status::Success)
            .then(|| entry.with(Cqe::QPN, Qpn(sqn)).with(Cqe::WQE_INDEX, index))
    }
}

impl Card {
    /// Gives each SQ a turn, and tells whether any may have had frames.
    pub(in crate::families::mlx5) fn transmit(&mut self, switch: &mut Switch) -> bool {
        if !self.chip.objects.ethernet.has_frames() {
            return false;
        }
        let jack = self.only_port().jack();
        for sqn in core::mem::take(&mut self.chip.objects.ethernet.awake) {
            let (function, objects, mut done) =
                (&mut self.chip.function, &mut self.chip.objects, Vec::new());
            let Some(sq) = objects.ethernet.sqs.get(sqn) else { continue };
            let is_idle = |sender: &Sender| sender.outgoing.is_none() && sender.ring.is_empty();
            for _ in 0..BURST {
                if is_idle(&sq.ring) || switch.credit(jack) == 0 {
                    break;
                }
                if sq.ring.outgoing.is_none() {
                    done.extend(sq.take(function, &objects.keys, sqn));
                }
                if let Some(frame) = sq
                    .ring
                    .outgoing
                    .as_mut()
                    .map(Outgoing::next_frame)
                    .filter(|_| self.chip.is_ethernet)
                {
                    self.engine.send_ethernet(switch, PORT, &frame);
                }
                sq.ring.outgoing.take_if(|outgoing| outgoing.is_finished());
            }
            let [cqn, user_index] =
                [CreateQueue::CQN, CreateQueue::USER_INDEX].map(|it| sq.context.get(it));
            if !is_idle(&sq.ring) {
                objects.ethernet.wake(sqn);
            }
            let label = self.chip.label(user_index, 0);
            done.into_iter()
                .for_each(|entry| self.chip.complete(cqn, entry.with(Cqe::SRQN, label)));
        }
        true
    }
}

impl Chip {
    /// Takes a frame that is not RoCE, and drops it if no buffer waits.
    pub(in crate::families::mlx5) fn receive_frame(&mut self, frame: &[u8]) {
        let (function, ethernet, mut wqe) =
            (&mut self.function, &mut self.objects.ethernet, RecvWqe::default());
        let fits = frame.len() + CHECKSUM_BYTES <= ethernet.frame_bytes.into();
        let Some(rqn) = ethernet.destination(frame).filter(|_| fits) else { return };
        let Some(rq) = ethernet.rqs.get(rqn).filter(|rq| rq.is_ready()) else { return };
        if rq.ring.next(function, &mut wqe) != Ok(true) {
            return;
        }
        let stripped = offload::strip_tag(frame)
            .filter(|it| it.1 == ETHER_TYPE_VLAN && !rq.context.get(CreateQueue::KEEP_VLAN));
        let (frame, tag) =
            stripped.as_ref().map_or((frame, None), |(bytes, _, tag)| (bytes, Some(*tag)));
        let stored = wqe.sges.iter().try_fold(frame, |left, sge| {
            let (part, left) = left.split_at(left.len().min(sge.length as usize));
            self.objects
                .keys
                .write(function, rq.asker(rqn), (sge.key, sge.address), Access::LocalWrite, part)
                .map(|()| left)
        });
        let status = stored.map_or(Status::LocalProtection, |left| {
            if left.is_empty() { Status::Success } else { Status::LocalLength }
        });
        if status != Status::Success {
            rq.context.set(CreateQueue::STATE, QueueState::ERROR);
        }
        // Linux adds whatever lies outside the IP packet itself (`mlx5e_skb_csum_fixup`).
        let sum = offload::ip_packet(frame).map_or(0, |(_, packet)| !internet_checksum(packet));
        let arrived = Cqe::ZERO
            .with(Cqe::OPCODE, CqeOpcode::SEND)
            .with(Cqe::BYTE_COUNT, frame.len() as u32)
            .with(Cqe::CHECKSUM, sum)
            .with(Cqe::HAS_VLAN, tag.is_some())
            .with(Cqe::VLAN, tag.unwrap_or(0));
        let [cqn, user_index] =
            [CreateQueue::CQN, CreateQueue::USER_INDEX].map(|it| rq.context.get(it));
        let entry = outcome(status, false, || arrived).with(Cqe::WQE_INDEX, wqe.tag as u16);
        self.complete(cqn, entry.with(Cqe::SRQN, self.label(user_index, 0)));
    }
}
