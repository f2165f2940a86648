//! The commands for event queues, completion queues and shared receive queues.

use super::completions::Cq;
use super::receive::Srq;
use super::{Hca, Profile, limits};
use crate::Rule;
use crate::families::hcr::command::Call;
use crate::families::hcr::events::EventQueue;
use crate::families::hcr::layout::*;
use crate::families::hcr::pages::{EntryRing, Ownership};
use crate::families::hcr::profile::{check_new, named, reply};
use crate::families::hcr::{Chip, Outcome, Refusal};
use crate::families::mellanox::receive::{ReceiveRing, check_record, ring_bytes};
use crate::function::require;

impl Profile {
    fn ring(
        &self,
        chip: &mut Chip,
        (offset, log_page): (u64, u8),
        log_size: u8,
        stride: usize,
    ) -> Result<EntryRing, Rule> {
        require!(
            chip,
            log_size <= limits::LOG_MAX_RING,
            BadParameter,
            "a ring of 2^{log_size} entries"
        );
        let pages = self.buffer(chip, offset, log_page, (stride as u64) << log_size)?;
        Ok(EntryRing { pages, start: 0, ownership: Ownership::Parity, log_size, stride })
    }

    fn cq_ring(&self, chip: &mut Chip, context: &CqContext) -> Result<EntryRing, Rule> {
        let plain = context.get(CqContext::PAGE_OFFSET) == 0 && !context.get(CqContext::COLLAPSED);
        require!(chip, plain, BadParameter, "this card has no CQ with an offset or one slot");
        let list = (context.get(CqContext::MTT_OFFSET), context.get(CqContext::LOG_PAGE_SIZE));
        self.ring(chip, list, context.get(CqContext::LOG_SIZE), self.own.cqe_size)
    }
}

impl Hca {
    pub(super) fn create_eq(&mut self, call: &mut Call) -> Outcome {
        use EqContext as E;
        let (chip, profile, queues) =
            (&mut self.chip, &self.profile, &mut self.objects.events.queues);
        check_new(chip, &profile.eqs, queues, call.modifier)?;
        let context: E = call.load(&mut chip.function)?;
        let (state, vector) = (context.get(E::STATE), context.get(E::VECTOR).into());
        require!(chip, state.name().is_some(), BadParameter, "an EQ starts in {state:?}");
        require!(
            chip,
            vector < limits::HEADER.msix_vectors,
            BadParameter,
            "an EQ has vector {vector}"
        );
        require!(
            chip,
            context.get(E::PAGE_OFFSET) == 0,
            BadParameter,
            "this card has no EQ with an offset"
        );
        let list = (context.get(E::MTT_OFFSET), context.get(E::LOG_PAGE_SIZE));
        let mut ring = profile.ring(chip, list, context.get(E::LOG_SIZE), profile.own.eqe_size)?;
        let (producer, consumer) = (context.get(E::PRODUCER), context.get(E::CONSUMER));
        ring.clear(chip, producer)?;
        chip.store_icm(profile.eqs[0].address(call.modifier), context)?;
        let (armed, always_armed) = (state != EqState::FIRED, state == EqState::ALWAYS_ARMED);
        queues.insert(
            call.modifier,
            EventQueue { ring, vector, producer, consumer, armed, always_armed },
        );
        Ok(())
    }

    pub(super) fn query_or_destroy_eq(&mut self, call: &mut Call) -> Outcome {
        let (chip, queues) = (&mut self.chip, &mut self.objects.events.queues);
        let queue = named(chip, queues, call, call.modifier)?;
        let mut context: EqContext = chip.load_icm(self.profile.eqs[0].address(call.modifier))?;
        context.set(EqContext::PRODUCER, queue.producer);
        context.set(EqContext::CONSUMER, queue.consumer);
        if !queue.always_armed {
            context
                .set(EqContext::STATE, if queue.armed { EqState::ARMED } else { EqState::FIRED });
        }
        let destroys = call.opcode == Opcode::HW2SW_EQ;
        reply(chip, call, destroys, 0, &context.0)?;
        if destroys {
            queues.remove(&call.modifier);
        }
        Ok(())
    }

    pub(super) fn create_cq(&mut self, call: &mut Call) -> Outcome {
        let (chip, profile, objects) = (&mut self.chip, &self.profile, &mut self.objects);
        if call.variant != 0 {
            return call.unknown(&mut chip.function);
        }
        check_new(chip, &profile.cqs, &objects.cqs, call.modifier)?;
        let context = call.load::<CqContext>(&mut chip.function)?.with(CqContext::STATUS, 0);
        let eqn = context.get(CqContext::EQN).into();
        require!(
            chip,
            objects.events.queues.contains_key(&eqn),
            ObjectState,
            "a CQ names no EQ: {eqn}"
        );
        profile.check_uar(chip, context.get(CqContext::UAR))?;
        check_record(&mut chip.function, context.get(CqContext::RECORD), CqRecord::SIZE)?;
        let mut cq = Cq::new(context, profile.cq_ring(chip, &context)?);
        cq.ring.clear(chip, cq.producer)?;
        chip.store_icm(profile.cqs[0].address(call.modifier), context)?;
        objects.cqs.insert(call.modifier, cq);
        Ok(())
    }

    pub(super) fn modify_cq(&mut self, call: &mut Call) -> Outcome {
        use CqContext as C;
        let (chip, cqn) = (&mut self.chip, call.modifier);
        let cq = named(chip, &mut self.objects.cqs, call, call.modifier)?;
        let given: C = call.load(&mut chip.function)?;
        match call.variant {
            MODIFY_CQ_MODERATION => {
                cq.context.set(C::PERIOD, given.get(C::PERIOD));
                cq.context.set(C::MAX_COUNT, given.get(C::MAX_COUNT));
            }
            MODIFY_CQ_RESIZE => {
                let mut ring = self.profile.cq_ring(chip, &given)?;
                if cq.context.get(C::STATUS) != 0 {
                    return Err(Refusal(Status::BAD_RESOURCE_STATE));
                }
                // The marker needs a slot in the old ring, and takes up an index in the new.
                if cq.unread(chip, cqn)? >= ring.size().min(cq.ring.size()) {
                    return Err(Refusal(Status::BAD_SIZE));
                }
                let marker = Cqe::ZERO.with(Cqe::OPCODE, CqeOpcode::RESIZE);
                ring.clear(chip, cq.producer.wrapping_add(1))?;
                cq.ring.write(chip, cq.producer, marker.0)?;
                (cq.ring, cq.producer) = (ring, cq.producer.wrapping_add(1));
                cq.context.set(C::LOG_SIZE, ring.log_size);
                cq.context.set(C::LOG_PAGE_SIZE, given.get(C::LOG_PAGE_SIZE));
                cq.context.set(C::MTT_OFFSET, given.get(C::MTT_OFFSET));
            }
            _ => return call.unknown(&mut chip.function),
        }
        Ok(())
    }

    pub(super) fn query_or_destroy_cq(&mut self, call: &mut Call) -> Outcome {
        let cq = named(&mut self.chip, &mut self.objects.cqs, call, call.modifier)?;
        let context = cq
            .context
            .with(CqContext::PRODUCER, cq.producer)
            .with(CqContext::CONSUMER, cq.consumer);
        let destroys = call.opcode == Opcode::HW2SW_CQ;
        reply(&mut self.chip, call, destroys, cq.users, &context.0)?;
        if destroys {
            self.objects.own.moderator.cancel(call.modifier);
            self.objects.cqs.remove(&call.modifier);
        }
        Ok(())
    }

    pub(super) fn create_srq(&mut self, call: &mut Call) -> Outcome {
        use SrqContext as S;
        let (chip, profile, objects) = (&mut self.chip, &self.profile, &mut self.objects);
        check_new(chip, &profile.srqs, &objects.srqs, call.modifier)?;
        let context = call.load::<S>(&mut chip.function)?.with(S::STATE, 0);
        let (srqn, cqn, xrcd) = (context.get(S::SRQN), context.get(S::CQN), context.get(S::XRCD));
        require!(
            chip,
            srqn.0 == call.modifier,
            BadParameter,
            "SRQ {} holds number {srqn}",
            call.modifier
        );
        profile.check_pd(chip, context.get(S::PD))?;
        // Only an XRC queue has a completion queue of its own.
        if cqn != 0 {
            require!(
                chip,
                objects.cqs.contains_key(&cqn),
                ObjectState,
                "an SRQ names no CQ: {cqn}"
            );
            profile.check_xrc_domain(chip, xrcd)?;
        }
        let (log_size, log_stride) = (context.get(S::LOG_SIZE), context.get(S::LOG_STRIDE));
        require!(
            chip,
            log_stride != 0,
            BadParameter,
            "an SRQ's WQEs have no room for a scatter list"
        );
        let size = ring_bytes(&mut chip.function, log_size, log_stride)?;
        let pages = profile.buffer(
            chip,
            context.get(S::MTT_OFFSET),
            context.get(S::LOG_PAGE_SIZE),
            size,
        )?;
        let record = (context.get(S::RECORD), context.get(S::WQE_COUNTER));
        let ring = ReceiveRing::new(&mut chip.function, (pages, 0), log_size, log_stride, record)?;
        chip.store_icm(profile.srqs[0].address(call.modifier), context)?;
        objects.cqs.entry(cqn).and_modify(|cq| cq.users += 1);
        objects.srqs.insert(call.modifier, Srq { context, ring, users: 0 });
        Ok(())
    }

    pub(super) fn arm_srq(&mut self, call: &mut Call) -> Outcome {
        let (chip, limit) = (&mut self.chip, call.input);
        let srq = named(chip, &mut self.objects.srqs, call, call.modifier)?;
        let size = 1 << srq.context.get(SrqContext::LOG_SIZE);
        require!(chip, limit < size, BadParameter, "a limit of {limit} for an SRQ of {size}");
        srq.context.set(SrqContext::LIMIT, limit as u16);
        Ok(())
    }

    pub(super) fn query_or_destroy_srq(&mut self, call: &mut Call) -> Outcome {
        use SrqContext as S;
        let (chip, objects) = (&mut self.chip, &mut self.objects);
        let srq = named(chip, &mut objects.srqs, call, call.modifier)?;
        let destroys = call.opcode == Opcode::HW2SW_SRQ;
        let mut context = srq.context.with(S::WQE_COUNTER, srq.ring.taken);
        if !destroys {
            context.set(S::WQE_COUNT, srq.ring.waiting(&mut chip.function)?);
        }
        reply(chip, call, destroys, srq.users, &context.0)?;
        if destroys {
            objects.cqs.entry(context.get(S::CQN)).and_modify(|cq| cq.users -= 1);
            objects.srqs.remove(&call.modifier);
        }
        Ok(())
    }
}
