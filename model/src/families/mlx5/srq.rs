//! Shared receive queues: RMPs, and those for XRC.

use super::buffer::Buffer;
use super::command::Call;
use super::layout::{WorkQueueContext as Ring, XrcSrqContext as Xrc, *};
use super::pages::QUEUE_BYTES;
use super::qp::Casualty;
use super::{Chip, Outcome, limits};
use crate::Rule;
use crate::families::mellanox::receive::{ReceiveRing, ring_bytes};
use crate::function::{Function, require};
use crate::transport::RecvWqe;

const LOG_SEGMENT: u8 = SEGMENT_SIZE.ilog2() as u8;

pub(super) struct Srq {
    /// Either kind's figures, with the limit that is in force.
    pub(super) context: Ring,
    pub(super) xrc: Option<Xrc>,
    ring: ReceiveRing<Buffer>,
    has_failed: bool,
    /// The QPs that name it.
    pub(super) users: u32,
}

/// The ring of an SRQ or an RQ. An XRC SRQ's `page_offset` has more bits than `context` does.
pub(super) fn receive_ring(
    function: &mut Function,
    call: &Call,
    context: &Ring,
    page_offset: u8,
) -> Result<ReceiveRing<Buffer>, Rule> {
    let (log_size, log_stride) =
        (context.get(Ring::LOG_SIZE), context.get(Ring::LOG_STRIDE).wrapping_sub(LOG_SEGMENT));
    require!(
        function,
        log_size <= limits::LOG_MAX_WORK_QUEUE,
        BadParameter,
        "a ring of 2^{log_size} receives"
    );
    let bytes = ring_bytes(function, log_size, log_stride)?;
    let buffer =
        Buffer::new(function, call, (context.get(Ring::LOG_PAGE_SIZE), page_offset), bytes)?;
    ReceiveRing::new(function, (buffer, 0), log_size, log_stride, (context.get(Ring::RECORD), 0))
}

impl Chip {
    pub(super) fn create_srq(&mut self, call: &mut Call) -> Outcome {
        let (function, objects) = (&mut self.function, &mut self.objects);
        let (context, xrc) = if call.opcode == Opcode::CREATE_XRC_SRQ {
            let xrc = call.load::<CreateXrcSrq>(function)?.get(CreateXrcSrq::CONTEXT);
            objects.xrc_domains.named(function, xrc.get(Xrc::XRCD))?;
            objects.cqs.named(function, xrc.get(Xrc::CQN))?;
            let context = Ring::ZERO
                .with(Ring::LIMIT, xrc.get(Xrc::LIMIT))
                .with(Ring::PD, xrc.get(Xrc::PD))
                .with(Ring::RECORD, xrc.get(Xrc::RECORD))
                .with(Ring::LOG_STRIDE, xrc.get(Xrc::LOG_STRIDE) + LOG_SEGMENT)
                .with(Ring::LOG_PAGE_SIZE, xrc.get(Xrc::LOG_PAGE_SIZE))
                .with(Ring::LOG_SIZE, xrc.get(Xrc::LOG_SIZE));
            (context, Some(xrc))
        } else {
            let command: CreateQueue = call.load(function)?;
            let (state, context) =
                (command.get(CreateQueue::STATE), command.get(CreateQueue::RING));
            let is_plain = state == QueueState::READY && !context.get(Ring::CYCLIC);
            require!(function, is_plain, BadParameter, "an RMP starts ready, and is a linked list");
            (context, None)
        };
        objects.pds.named(function, context.get(Ring::PD))?;
        let has_list = context.get(Ring::LOG_STRIDE) > LOG_SEGMENT;
        require!(function, has_list, BadParameter, "an SRQ's WQEs have no room for a scatter list");
        let offset = xrc.map_or(context.get(Ring::PAGE_OFFSET), |xrc| xrc.get(Xrc::PAGE_OFFSET));
        let ring = receive_ring(function, call, &context, offset)?;
        objects.srqs.vacancy()?;
        self.reserve(QUEUE_BYTES)?;
        xrc.into_iter().for_each(|xrc| self.count_cq_user(xrc.get(Xrc::CQN), 1));
        call.created(self.objects.srqs.insert(Srq {
            context,
            xrc,
            ring,
            has_failed: false,
            users: 0,
        })?)
    }

    /// The queue that a command names, which must be of that command's kind.
    fn named_srq(&mut self, call: &Call) -> Result<(&mut Srq, &mut Function), Rule> {
        let (function, opcode, srqn) = (&mut self.function, call.opcode, call.number);
        let srq = self.objects.srqs.named(function, srqn)?;
        let is_for_xrc =
            matches!(opcode, Opcode::QUERY_XRC_SRQ | Opcode::ARM_XRC_SRQ | Opcode::DESTROY_XRC_SRQ);
        require!(
            function,
            is_for_xrc == srq.xrc.is_some(),
            ObjectState,
            "{opcode:?} of SRQ {srqn}, which is of the other kind"
        );
        Ok((srq, function))
    }

    pub(super) fn query_srq(&mut self, call: &mut Call) -> Outcome {
        let (srq, _) = self.named_srq(call)?;
        let Some(xrc) = srq.xrc else {
            let state = if srq.has_failed { QueueState::ERROR } else { QueueState::READY };
            return call.reply(
                CreateQueue::ZERO
                    .with(CreateQueue::STATE, state)
                    .with(CreateQueue::RING, srq.context),
            );
        };
        let xrc = xrc
            .with(Xrc::STATE, srq.has_failed.into())
            .with(Xrc::LIMIT, srq.context.get(Ring::LIMIT));
        call.reply(CreateXrcSrq::ZERO.with(CreateXrcSrq::CONTEXT, xrc))
    }

    pub(super) fn arm_srq(&mut self, call: &mut Call) -> Outcome {
        let (srq, function) = self.named_srq(call)?;
        let limit = match srq.xrc {
            Some(_) if call.modifier == ARM_XRC_SRQ => call.head.get(CommandHead::ARGUMENT) as u16,
            Some(_) => return call.unknown(function),
            None => {
                let command: CreateQueue = call.load(function)?;
                let given =
                    command.get(CreateQueue::SET_LIMIT).then(|| command.get(CreateQueue::RING));
                given.unwrap_or(srq.context).get(Ring::LIMIT)
            }
        };
        let size = srq.ring.size;
        require!(function, limit < size, BadParameter, "a limit of {limit} for an SRQ of {size}");
        srq.context.set(Ring::LIMIT, limit);
        Ok(())
    }

    pub(super) fn destroy_srq(&mut self, call: &Call) -> Outcome {
        let (&mut Srq { users, xrc, .. }, function) = self.named_srq(call)?;
        require!(function, users == 0, ObjectInUse, "{users} QPs receive from SRQ {}", call.number);
        self.objects.srqs.remove(&mut self.function, call.number)?;
        xrc.into_iter().for_each(|xrc| self.count_cq_user(xrc.get(Xrc::CQN), -1));
        self.pages.release(QUEUE_BYTES);
        Ok(())
    }

    pub(super) fn next_shared(&mut self, srqn: u32, wqe: &mut RecvWqe) -> bool {
        let Some(srq) = self.objects.srqs.get(srqn).filter(|srq| !srq.has_failed) else {
            return false;
        };
        let taken =
            srq.ring.next_shared(&mut self.function, (srqn, srq.context.get(Ring::LIMIT)), wqe);
        if taken == Ok(Some(true)) {
            srq.context.set(Ring::LIMIT, 0);
            self.raise(EventType::SRQ_LIMIT, srqn);
        } else if taken.is_err() {
            srq.has_failed = true;
            self.objects.casualties.push(Casualty::Srq(srqn));
            self.raise(EventType::SRQ_FATAL, srqn);
        }
        matches!(taken, Ok(Some(_)))
    }
}
