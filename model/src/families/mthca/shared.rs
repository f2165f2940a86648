//! Shared receive queues.

use bareverbs::Srqn;
use bareverbs::mthca::layout::*;

use super::chain::{Chain, Kind};
use super::memory::{Buffer, RecordPlace};
use super::profile::check_pd;
use super::receive::{Counted, Geometry, ReceiveQueue};
use super::{Hca, limits};
use crate::Rule;
use crate::families::hcr::Outcome;
use crate::families::hcr::card::{Casualty, Used};
use crate::families::hcr::command::Call;
use crate::families::hcr::profile::{check_new, named, reply};
use crate::function::{require, violation};
use crate::transport::{Access, RecvWqe};

/// One WQE is always spare, so Linux makes the largest queue a ring of twice its size.
const LOG_MAX_RING: u8 = limits::LOG_MAX_QUEUE + 1;

#[derive(Clone, Copy)]
pub(super) struct Srq {
    /// As it was created. Tavor's shorter context is the start of it.
    context: ArbelSrqContext,
    queue: ReceiveQueue,
    uar: u32,
    limit: u16,
    failed: bool,
    users: u32,
}

impl Used for Srq {
    fn users(&mut self) -> &mut u32 {
        &mut self.users
    }
}

fn tavor_context(context: &ArbelSrqContext) -> TavorSrqContext {
    TavorSrqContext(core::array::from_fn(|byte| context.0[byte]))
}

impl Hca {
    fn tavor_srq(&mut self, srqn: u32, context: TavorSrqContext) -> Result<ReceiveQueue, Rule> {
        use TavorSrqContext as S;
        let units = context.get(S::SIZE_UNITS);
        require!(self.chip, units > 1, BadParameter, "SRQ {srqn} has no room for a scatter list");
        let start = context.get(S::BLOCK) * WQE_BLOCK as u64;
        let buffer = Buffer { lkey: context.get(S::LKEY), pd: context.get(S::PD), start };
        buffer.check(self, (0, u64::from(units) * SEGMENT_SIZE as u64), Access::LocalRead)?;
        Ok(ReceiveQueue::Tavor(Chain::new(buffer, Kind::Shared(units), srqn)))
    }

    fn arbel_srq(&mut self, srqn: u32, context: ArbelSrqContext) -> Result<ReceiveQueue, Rule> {
        use ArbelSrqContext as S;
        let own = context.get(S::SRQN);
        require!(self.chip, own == Srqn(srqn), BadParameter, "SRQ {srqn} holds number {own}");
        let buffer = Buffer {
            lkey: context.get(S::LKEY),
            pd: context.get(S::PD),
            start: context.get(S::START),
        };
        let logs = (context.get(S::LOG_SIZE), context.get(S::LOG_STRIDE));
        let ring = Geometry::new(self, buffer, 0, logs, (LOG_MAX_RING, limits::MAX_RECEIVE_WQE))?;
        let record = RecordPlace::new(
            self,
            (context.get(S::UAR), context.get(S::RECORD)),
            RecordKind::SHARED,
            srqn,
        )?;
        Ok(ReceiveQueue::Arbel(Counted::new(
            buffer,
            ring,
            record,
            true,
            context.get(S::WQE_COUNTER),
        )))
    }

    pub(super) fn create_srq(&mut self, call: &mut Call) -> Outcome {
        use {ArbelSrqContext as A, TavorSrqContext as T};
        let (chip, srqn, variant) = (&mut self.chip, call.modifier, self.profile.variant());
        check_new(chip, &self.profile.srqs, &self.objects.srqs, srqn)?;
        let context: A = call.load(&mut chip.function)?;
        let tavor = tavor_context(&context);
        let (pd, uar, limit) = match variant {
            Variant::Tavor => (tavor.get(T::PD), tavor.get(T::UAR), tavor.get(T::LIMIT)),
            Variant::Arbel => (context.get(A::PD), context.get(A::UAR), context.get(A::LIMIT)),
        };
        check_pd(chip, pd)?;
        self.profile.check_uar(chip, uar)?;
        let queue = match variant {
            Variant::Tavor => self.tavor_srq(srqn, tavor)?,
            Variant::Arbel => self.arbel_srq(srqn, context)?,
        };
        self.chip.store_icm(self.profile.srqs[0].address(srqn), context)?;
        self.objects.srqs.insert(srqn, Srq { context, queue, uar, limit, failed: false, users: 0 });
        Ok(())
    }

    pub(super) fn arm_srq(&mut self, call: &mut Call) -> Outcome {
        let (chip, limit) = (&mut self.chip, call.input);
        let srq = named(chip, &mut self.objects.srqs, call, call.modifier)?;
        let size = match srq.queue {
            ReceiveQueue::Tavor(_) => 1 << LOG_MAX_RING,
            ReceiveQueue::Arbel(queue) => queue.ring.size().into(),
        };
        require!(chip, limit < size, BadParameter, "a limit of {limit} for an SRQ of {size}");
        srq.limit = limit as u16;
        Ok(())
    }

    pub(super) fn query_or_destroy_srq(&mut self, call: &mut Call) -> Outcome {
        use {ArbelSrqContext as A, TavorSrqContext as T};
        let (chip, destroys) = (&mut self.chip, call.opcode == Opcode::HW2SW_SRQ);
        let srq = named(chip, &mut self.objects.srqs, call, call.modifier)?;
        let (state, count) =
            (srq.failed.into(), if destroys { 0 } else { srq.queue.waiting(chip)? });
        let context: &[u8] = match srq.queue {
            ReceiveQueue::Tavor(_) => {
                &tavor_context(&srq.context)
                    .with(T::STATE, state)
                    .with(T::LIMIT, srq.limit)
                    .with(T::WQE_COUNT, count)
                    .0
            }
            ReceiveQueue::Arbel(queue) => {
                let context = srq.context.with(A::STATE, state).with(A::LIMIT, srq.limit);
                &context.with(A::WQE_COUNT, count).with(A::WQE_COUNTER, queue.taken).0
            }
        };
        reply(chip, call, destroys, srq.users, context)?;
        if destroys {
            self.objects.srqs.remove(&call.modifier);
        }
        Ok(())
    }

    pub(super) fn ring_srq(
        &mut self,
        page: u32,
        doorbell: TavorReceiveDoorbell,
    ) -> Result<(), Rule> {
        let srqn = doorbell.get(TavorReceiveDoorbell::QUEUE);
        let Some(mut srq) = self.objects.srqs.get(&srqn).copied() else {
            return Err(violation!(self.chip, ObjectState, "a doorbell names no SRQ: {srqn}"));
        };
        require!(
            self.chip,
            srq.uar == page,
            WrongDoorbellPage,
            "SRQ {srqn} has page {}, not {page}",
            srq.uar
        );
        srq.queue.announce(self, doorbell)?;
        self.objects.srqs.insert(srqn, srq);
        Ok(())
    }

    /// Takes the next request into `wqe`, if there is one.
    pub(super) fn next_shared(&mut self, srqn: u32, wqe: &mut RecvWqe) -> bool {
        let Some(mut srq) = self.objects.srqs.get(&srqn).copied().filter(|srq| !srq.failed) else {
            return false;
        };
        let taken = srq.queue.next(self, wqe).and_then(|taken| {
            if taken && srq.limit != 0 && srq.queue.waiting(&mut self.chip)? < srq.limit {
                srq.limit = 0;
                self.raise(EventType::SRQ_LIMIT, srqn);
            }
            Ok(taken)
        });
        if taken.is_err() {
            srq.failed = true;
            self.raise(EventType::SRQ_FATAL, srqn);
            self.objects.casualties.push(Casualty::Srq(srqn));
        }
        self.objects.srqs.insert(srqn, srq);
        taken == Ok(true)
    }
}
