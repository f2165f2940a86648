//! The Ethernet side: its objects, and their commands.

mod frames;
mod steering;

use alloc::collections::BTreeSet;

use super::buffer::Buffer;
use super::command::Call;
use super::firmware::bare;
use super::layout::{WorkQueueContext as Ring, *};
use super::limits::{LOG_MAX_ETHERNET_OBJECTS, LOG_MAX_QUEUES, ROCE_GIDS, numbers};
use super::send::SendRing;
use super::srq::receive_ring;
use super::{Chip, Outcome, Refusal};
use crate::families::mellanox::receive::ReceiveRing;
use crate::function::table::Table;
use crate::function::{Function, require};
use crate::wire::offload::Outgoing;

/// What the port starts with: an MTU of 1,500.
const DEFAULT_FRAME: u16 = 1522;

bareverbs::layouts! {
    /// `MODIFY_RQ`, `MODIFY_TIR` and `MODIFY_RQT` start alike.
    struct Changes[0x18, Big] {
        SET_KEEP_VLAN: bool = word(0x14)[1];
    }
}

/// An SQ or an RQ.
struct WorkQueue<R> {
    /// Its state and its VLAN setting are kept up to date.
    context: CreateQueue,
    ring: R,
}

struct Sender {
    ring: SendRing,
    /// A frame that has been read, and has not yet left whole.
    outgoing: Option<Outgoing>,
}

pub(super) struct Ethernet {
    pub(super) has_roce: bool,
    /// The most bytes in a frame.
    pub(super) frame_bytes: u16,
    /// The VLAN of each entry in the GID table.
    pub(super) vlans: [Option<u16>; ROCE_GIDS as usize],
    domains: Table<()>,
    tises: Table<()>,
    tirs: Table<CreateTir>,
    /// The first RQ of each table.
    rqts: Table<u32>,
    sqs: Table<WorkQueue<Sender>>,
    rqs: Table<WorkQueue<ReceiveRing<Buffer>>>,
    /// The SQs that may have something to send.
    awake: BTreeSet<u32>,
    flows: steering::Flows,
}

impl<R> WorkQueue<R> {
    /// Takes `MODIFY_SQ` or `MODIFY_RQ`, and tells whether that reset the queue.
    fn modify(&mut self, function: &mut Function, call: &Call) -> Outcome<bool> {
        let (given, from) =
            (call.load::<CreateQueue>(function)?, QueueState(call.head.get(CommandHead::STATE)));
        if from != self.context.get(CreateQueue::STATE) {
            return Err(Refusal::Status(Status::BAD_RESOURCE_STATE));
        }
        if call.opcode == Opcode::MODIFY_RQ
            && call.load::<Changes>(function)?.get(Changes::SET_KEEP_VLAN)
        {
            self.context.set(CreateQueue::KEEP_VLAN, given.get(CreateQueue::KEEP_VLAN));
        }
        self.context.set(CreateQueue::STATE, given.get(CreateQueue::STATE));
        Ok(given.get(CreateQueue::STATE) == QueueState::RESET)
    }
}

impl Ethernet {
    pub(super) fn new() -> Self {
        let range = || numbers(LOG_MAX_ETHERNET_OBJECTS);
        // A doorbell does not say whether it is for a QP or an SQ, so their numbers differ.
        let sqs = range().start + (1 << LOG_MAX_QUEUES)..range().end + (1 << LOG_MAX_QUEUES);
        Self {
            has_roce: false,
            frame_bytes: DEFAULT_FRAME,
            vlans: [None; _],
            domains: Table::new("transport domain", range()),
            tises: Table::new("TIS", range()),
            tirs: Table::new("TIR", range()),
            rqts: Table::new("RQT", range()),
            sqs: Table::new("SQ", sqs),
            rqs: Table::new("RQ", range()),
            awake: BTreeSet::new(),
            flows: steering::Flows::new(),
        }
    }

    pub(super) fn vlan(&self, gid_index: u8) -> Option<u16> {
        *self.vlans.get(usize::from(gid_index))?
    }

    pub(super) fn send_ring(&mut self, sqn: u32) -> Option<&mut SendRing> {
        let sq = self
            .sqs
            .get(sqn)
            .filter(|sq| sq.context.get(CreateQueue::STATE) != QueueState::RESET)?;
        Some(&mut sq.ring.ring)
    }

    pub(super) fn wake(&mut self, sqn: u32) {
        self.awake.insert(sqn);
    }

    pub(super) fn has_frames(&self) -> bool {
        !self.awake.is_empty()
    }
}

impl Chip {
    /// Runs a command, if it is one of the Ethernet side's. A card on InfiniBand has SQs too, with
    /// which Linux tests BlueFlame.
    pub(super) fn ethernet_command(&mut self, call: &mut Call) -> Option<Outcome> {
        use Opcode as O;
        let (function, ethernet, opcode) =
            (&mut self.function, &mut self.objects.ethernet, call.opcode);
        Some(match opcode {
            O::ALLOC_TRANSPORT_DOMAIN | O::DEALLOC_TRANSPORT_DOMAIN => {
                bare(function, &mut ethernet.domains, call, opcode == O::ALLOC_TRANSPORT_DOMAIN)
            }
            O::CREATE_SQ | O::CREATE_RQ => self.create_work_queue(call),
            O::MODIFY_SQ
            | O::MODIFY_RQ
            | O::QUERY_SQ
            | O::QUERY_RQ
            | O::DESTROY_SQ
            | O::DESTROY_RQ => self.use_work_queue(call),
            _ if !self.is_ethernet => return None,
            O::CREATE_TIS | O::MODIFY_TIS | O::DESTROY_TIS => ethernet.tis_command(function, call),
            O::CREATE_TIR | O::MODIFY_TIR | O::DESTROY_TIR => ethernet.tir_command(function, call),
            O::CREATE_RQT | O::MODIFY_RQT | O::DESTROY_RQT => ethernet.rqt_command(function, call),
            _ => return ethernet.flows.command(function, call),
        })
    }

    fn create_work_queue(&mut self, call: &mut Call) -> Outcome {
        let (function, objects) = (&mut self.function, &mut self.objects);
        let context: CreateQueue = call.load(function)?;
        let (ring, cqn) = (context.get(CreateQueue::RING), context.get(CreateQueue::CQN));
        let is_plain =
            ring.get(Ring::CYCLIC) && context.get(CreateQueue::STATE) == QueueState::RESET;
        is_plain.then_some(()).ok_or(Refusal::Status(Status::BAD_PARAMETER))?;
        objects.cqs.named(function, cqn)?;
        let number = if call.opcode == Opcode::CREATE_RQ {
            objects.ethernet.rqs.insert(WorkQueue {
                context,
                ring: receive_ring(function, call, &ring, ring.get(Ring::PAGE_OFFSET))?,
            })?
        } else {
            if context.get(CreateQueue::SOURCES) != 0 {
                objects.ethernet.tises.named(function, context.get(CreateQueue::TIS))?;
            }
            objects.uars.named(function, ring.get(Ring::UAR))?;
            let (log_blocks, stride) = (ring.get(Ring::LOG_SIZE), 1 << ring.get(Ring::LOG_STRIDE));
            require!(
                function,
                stride == WQE_BLOCK,
                BadParameter,
                "an SQ has blocks of {stride} bytes"
            );
            let (pages, bytes) = (
                (ring.get(Ring::LOG_PAGE_SIZE), ring.get(Ring::PAGE_OFFSET)),
                SendRing::bytes(function, log_blocks)?,
            );
            let place = (Buffer::new(function, call, pages, bytes)?, 0);
            let ring = SendRing::new(
                function,
                place,
                log_blocks,
                ring.get(Ring::UAR),
                ring.get(Ring::RECORD),
            )?;
            objects
                .ethernet
                .sqs
                .insert(WorkQueue { context, ring: Sender { ring, outgoing: None } })?
        };
        self.count_cq_user(cqn, 1);
        call.created(number)
    }

    fn use_work_queue(&mut self, call: &mut Call) -> Outcome {
        let (function, Ethernet { sqs, rqs, awake, .. }, number) =
            (&mut self.function, &mut self.objects.ethernet, call.number);
        let gone = match call.opcode {
            Opcode::QUERY_SQ => {
                return call.reply(
                    sqs.named(function, number)?.context.with(CreateQueue::HEAD, CommandHead::ZERO),
                );
            }
            Opcode::QUERY_RQ => {
                return call.reply(
                    rqs.named(function, number)?.context.with(CreateQueue::HEAD, CommandHead::ZERO),
                );
            }
            Opcode::MODIFY_SQ => {
                let sq = sqs.named(function, number)?;
                awake.insert(number);
                return sq
                    .modify(function, call)
                    .map(|is_reset| _ = is_reset.then(|| sq.ring.ring.reset()));
            }
            Opcode::MODIFY_RQ => {
                let rq = rqs.named(function, number)?;
                return rq
                    .modify(function, call)
                    .map(|is_reset| _ = is_reset.then(|| rq.ring.reset()));
            }
            Opcode::DESTROY_SQ => sqs.remove(function, number)?.context,
            _ => rqs.remove(function, number)?.context,
        };
        self.count_cq_user(gone.get(CreateQueue::CQN), -1);
        Ok(())
    }
}
