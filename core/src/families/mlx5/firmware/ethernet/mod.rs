//! The least Ethernet side that lets RoCE frames in, and those of `neighbours` in and out.

mod steering;

use core::ptr::NonNull;

use super::call::Call;
use super::card::{Card, Handle, Kind};
use super::link::Buffers;
use super::port::FRAME_OVERHEAD;
use crate::backend::{Private, Service};
use crate::driver::neighbours::{Frame, Neighbours};
use crate::driver::roce::{Mac, RocePort};
use crate::families::mlx5::layout::*;
use crate::families::mlx5::queues::QpMemory;
use crate::families::mlx5::{RecvRing, SendRing};
use crate::memory::copy_out;
use crate::queue::{Descriptors, FIRST, Ring};
use crate::types::Sge;
use crate::{Error, Gid, Lkey, QpSizes, Qpn, Result};

const DOMAIN: Kind = (Opcode::ALLOC_TRANSPORT_DOMAIN, Opcode::DEALLOC_TRANSPORT_DOMAIN, None);
const TIS: Kind = (Opcode::CREATE_TIS, Opcode::DESTROY_TIS, None);
const TIR: Kind = (Opcode::CREATE_TIR, Opcode::DESTROY_TIR, None);
const SQ: Kind = (Opcode::CREATE_SQ, Opcode::DESTROY_SQ, None);
const RQ: Kind = (Opcode::CREATE_RQ, Opcode::DESTROY_RQ, None);

/// How many frames may wait, in each direction. Either ring then fits one page.
const FRAMES: u32 = 8;
/// The [`CreateQueue::INLINE_MODE`] that any card takes.
const ETHERNET_HEADER_INLINE: u8 = 1;

crate::layouts! {
    /// The WQE of a frame that is all inline.
    struct FrameWqe[128, Big] {
        CONTROL: ControlSegment = bytes(0);
        ETHERNET: EthernetSegment = bytes(ControlSegment::SIZE);
        FRAME: Frame = bytes(ControlSegment::SIZE + EthernetSegment::START.offset());
    }
}

/// Each field is destroyed before those after it, which it uses.
pub struct Ethernet {
    neighbours: Neighbours,
    port: &'static RocePort,
    send: SendRing,
    /// How many frames the card has not finished sending.
    sending: u32,
    recv: RecvRing,
    /// How many receives have been posted, as their ring counts.
    offered: u32,
    /// The buffers to receive into. Each holds the longest frame, since a longer one would fail the queue.
    buffers: NonNull<u8>,
    stride: usize,
    key: Lkey,
    /// The flow table, and its group.
    flows: [u32; 2],
    tir: Handle,
    _queues: [(Handle, QpMemory); 2],
    _tis: Handle,
    _domain: Handle,
}

// SAFETY: the pointer is to buffers that only this value uses.
unsafe impl Send for Ethernet {}

#[inline(never)]
fn create_tis(card: &'static Card, domain: &Handle) -> Result<Handle> {
    card.create(TIS, TIS.0.with(&CreateTis::ZERO.with(CreateTis::DOMAIN, domain.number)))
}

#[inline(never)]
fn create_tir(card: &'static Card, domain: &Handle, queue: &Handle) -> Result<Handle> {
    let tir =
        CreateTir::ZERO.with(CreateTir::RQN, queue.number).with(CreateTir::DOMAIN, domain.number);
    card.create(TIR, TIR.0.with(&tir))
}

/// Creates a send queue that has that `tis`, or else a receive queue, and makes it ready.
#[inline(never)]
fn create_queue(card: &'static Card, tis: Option<u32>) -> Result<(Handle, QpMemory)> {
    use WorkQueueContext as W;
    let (kind, modify, sizes) = match tis {
        Some(_) => {
            (SQ, Opcode::MODIFY_SQ, QpSizes { send_depth: FRAMES, send_sges: 2, ..QpSizes::NONE })
        }
        None => {
            (RQ, Opcode::MODIFY_RQ, QpSizes { recv_depth: FRAMES, recv_sges: 1, ..QpSizes::NONE })
        }
    };
    let (memory, own) = (card.context.qp_memory(Service::Datagram, sizes)?, card.state().own);
    let stride = tis.map_or(DataSegment::SIZE, |_| WQE_BLOCK);
    let ring = W::ZERO
        .with(W::CYCLIC, true)
        .with(W::PD, own.pd)
        .with(W::UAR, tis.map_or(0, |_| card.uar))
        .with(W::RECORD, memory.record.bus().0)
        .with(W::LOG_STRIDE, stride.ilog2() as u8)
        .with(
            W::LOG_SIZE,
            (memory.geometry.ring_bytes() / stride).checked_ilog2().unwrap_or(0) as u8,
        );
    let mut command = CreateQueue::ZERO
        .with(CreateQueue::KEEP_VLAN, true)
        .with(CreateQueue::CQN, own.cq)
        .with(CreateQueue::RING, ring);
    if let Some(tis) = tis {
        command.set(CreateQueue::INLINE_MODE, ETHERNET_HEADER_INLINE);
        command.set(CreateQueue::SOURCES, 1);
        command.set(CreateQueue::TIS, tis);
    }
    let page = memory.buffer.bus().0;
    let handle = card.create(kind, Call { list: (1, &|_| page), ..kind.0.with(&command) })?;
    command = CreateQueue::ZERO.with(CreateQueue::STATE, QueueState::READY);
    // The handle goes first in the pair, so that it is destroyed before its memory.
    let queue = (handle, memory);
    let outcome = card.state().commands.order(modify.with(&command).number(queue.0.number));
    outcome.map(|()| queue)
}

impl Ethernet {
    fn stride(mtu: u16) -> usize {
        (usize::from(mtu) + usize::from(FRAME_OVERHEAD)).next_multiple_of(WQE_BLOCK)
    }

    pub fn buffer_bytes(mtu: u16) -> usize {
        FRAMES as usize * Self::stride(mtu)
    }

    /// Makes the queues, to which no frame is steered yet.
    ///
    /// # Safety
    ///
    /// The buffers have [`buffer_bytes`](Self::buffer_bytes), outlive the value and serve no other.
    #[inline(never)]
    pub unsafe fn new(
        card: &'static Card,
        port: &'static RocePort,
        buffers: Buffers<'_>,
    ) -> Result<Private<Self>> {
        let domain = card.create(DOMAIN, DOMAIN.0.plain())?;
        let tis = create_tis(card, &domain)?;
        let queues = [create_queue(card, Some(tis.number))?, create_queue(card, None)?];
        let tir = create_tir(card, &domain, &queues[1].0)?;
        // SAFETY: the memory lives as long as the rings, of which each queue has only one.
        let rings = |(queue, memory): &(Handle, QpMemory)| unsafe {
            memory.own_rings(Qpn(queue.number), card.doorbell)
        };
        let (send, recv) = (rings(&queues[0]).0, rings(&queues[1]).1);
        let profile = &card.survey.profile;
        card.function.private().boxed(Self {
            neighbours: Neighbours::default(),
            port,
            send,
            sending: 0,
            recv,
            offered: FIRST,
            buffers: buffers.memory.cpu(),
            stride: Self::stride(profile.ethernet_mtu),
            key: buffers.key,
            flows: [0; 2],
            tir,
            _queues: queues,
            _tis: tis,
            _domain: domain,
        })
    }

    /// Steers frames to the receive queue, gives the port its addresses, and switches it on.
    pub fn start(&mut self, card: &Card) -> Result<()> {
        (0..FRAMES).for_each(|_| self.offer());
        self.flows = steering::start(card, self.tir.number)?;
        Ok(())
    }

    /// Undoes [`start`](Self::start).
    pub fn stop(&self, card: &Card) -> Result<()> {
        steering::stop(card, self.flows)
    }

    /// Where the buffer of the next receive lies. It is also that of the oldest, once all are posted.
    fn next_offset(&self) -> usize {
        (self.offered % FRAMES) as usize * self.stride
    }

    fn offer(&mut self) {
        let sge =
            Sge { address: self.next_offset() as u64, len: self.stride as u32, lkey: self.key };
        self.recv.open(self.offered, 1);
        // SAFETY: the ring has room for every buffer, and this is the card's until it completes.
        unsafe { self.recv.post_receive(self.offered, sge) };
        self.offered = self.offered.wrapping_add(1);
    }

    /// Sends a frame, or drops it if too many are waiting.
    fn send(&mut self, frame: &Frame) {
        if self.sending == FRAMES {
            return;
        }
        self.sending += 1;
        let control = ControlSegment::ZERO.with(ControlSegment::OPCODE, SendOpcode::SEND);
        let segment = EthernetSegment::ZERO.with(EthernetSegment::INLINE_BYTES, Frame::SIZE as u16);
        let mut wqe = FrameWqe::ZERO;
        wqe.set(FrameWqe::CONTROL, control.with(ControlSegment::SIGNALED, true));
        wqe.set(FrameWqe::ETHERNET, segment);
        wqe.set(FrameWqe::FRAME, *frame);
        // SAFETY: the ring has room for that many WQEs of two blocks, and this names no memory.
        unsafe {
            self.send.write_descriptor(0, &wqe.0, Service::Datagram);
            self.send.ring(0);
        }
    }

    /// The station that has the second address. If `ask`, it is forgotten and asked for.
    pub fn station(&mut self, addresses: &[Gid; 2], ask: bool) -> Option<Mac> {
        if ask {
            let question = self.neighbours.ask(self.port, addresses);
            self.send(&question);
        }
        self.neighbours.find(&addresses[1])
    }

    /// Learns from the frames that have come, and answers those that ask for our address.
    pub fn serve(&mut self, next: &mut dyn FnMut() -> Option<Cqe>) -> Result<()> {
        while let Some(cqe) = next() {
            match cqe.get(Cqe::OPCODE) {
                CqeOpcode::SENT => self.sending = self.sending.saturating_sub(1),
                CqeOpcode::SEND => {
                    // SAFETY: it is one of the buffers, each of which holds more than the layout.
                    let frame = unsafe { copy_out(self.buffers.add(self.next_offset())) };
                    self.offer();
                    let len = cqe.get(Cqe::BYTE_COUNT) as usize;
                    self.neighbours
                        .hear(self.port, &frame, len)
                        .iter()
                        .for_each(|it| self.send(it));
                }
                _ => {
                    let syndrome = cqe.get(Cqe::SYNDROME).0.into();
                    return Err(Error::bad_card(
                        "a failure of the queues that find neighbours",
                        syndrome,
                    ));
                }
            }
        }
        Ok(())
    }
}
