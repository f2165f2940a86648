//! The commands for queue pairs.

use bareverbs::layout::Layout;
use bareverbs::{Mtu, Qpn};

use super::profile::claim;
use super::qp::{self, Qp};
use super::{Card, limits};
use crate::function::{require, violation};
use crate::mellanox::command::Call;
use crate::mellanox::layout::*;
use crate::mellanox::transition::{Transition, state_code};
use crate::mellanox::{INDEX_MASK, Outcome, Refusal, has_room, multicast};
use crate::transport::{Service, State};

/// QP0 and QP1, each for two ports.
const SPECIAL_QPS: u32 = 4;

/// The members that a multicast entry counts.
pub(super) fn members(entry: &[u8]) -> impl Iterator<Item = MulticastMember> {
    let count =
        MulticastEntry::read_from(entry).map_or(0, |head| head.get(MulticastEntry::MEMBERS));
    multicast::slots(entry).take(count as usize)
}

impl Card {
    /// A queue pair's place in its table. The bits above it tell reuses of the place apart.
    fn qp_index(&self, qpn: Qpn) -> u32 {
        qpn.0 & (self.hca.profile.qps[0].count - 1)
    }

    /// `CONF_SPECIAL_QP`.
    pub(super) fn place_special_qps(&mut self, base: u32) -> Outcome {
        let (chip, table) = (&mut self.hca.chip, &self.hca.profile.qps[0]);
        let inside = (table.reserved..=table.count - SPECIAL_QP_ALIGN).contains(&base);
        require!(
            chip,
            base.is_multiple_of(SPECIAL_QP_ALIGN),
            Misaligned,
            "special QPs from {base}"
        );
        require!(chip, base == 0 || inside, BadNumber, "special QPs from {base}");
        self.hca.objects.special_qps = (base != 0).then_some(base);
        Ok(())
    }

    fn service(&mut self, qpn: Qpn, service: ServiceType) -> Outcome<Service> {
        let special = self.hca.objects.special_qps.and_then(|base| qpn.0.checked_sub(base));
        let special = special.filter(|&place| place < SPECIAL_QPS);
        Ok(match (service, special.map(|place| (place / 2, place as u8 % 2 + 1))) {
            (ServiceType::RC, None) => Service::Rc,
            (ServiceType::UC, None) => Service::Uc,
            (ServiceType::UD, None) => Service::Ud,
            (ServiceType::XRC, None) => Service::Xrc,
            (ServiceType::MLX, Some((0, port))) => Service::Smi { port },
            (ServiceType::MLX, Some((_, port))) => Service::Gsi { port },
            // Any user can ask Linux for a raw Ethernet queue pair, which this card lacks.
            (ServiceType::MLX, None) => return Err(Refusal(Status::BAD_PARAMETER)),
            _ => {
                return Err(violation!(
                    self.hca.chip,
                    BadParameter,
                    "QP {qpn} cannot be {service:?}"
                )
                .into());
            }
        })
    }

    fn create_qp(&mut self, qpn: Qpn, mut context: QpContext) -> Outcome {
        let (index, service) =
            (self.qp_index(qpn), self.service(qpn, context.get(QpContext::SERVICE))?);
        let (chip, profile, objects) =
            (&mut self.hca.chip, &self.hca.profile, &mut self.hca.objects);
        claim(chip, &profile.qps, index)?;
        require!(chip, !objects.qps.contains_key(&index), ObjectState, "QP {qpn} is not in reset");
        has_room(objects.qps.len(), limits::MAX_LIVE_QUEUES)?;
        if let Service::Smi { port } | Service::Gsi { port } = service {
            let path = context.get(QpContext::PRIMARY_PATH).with(Path::PORT_INDEX, port - 1);
            context.set(QpContext::PRIMARY_PATH, path);
        }
        let qp = Qp::new(chip, profile, qpn, context)?;
        for cqn in qp.cqs() {
            require!(
                chip,
                objects.cqs.contains_key(&cqn),
                ObjectState,
                "QP {qpn} names no CQ: {cqn}"
            );
        }
        if let Some(srqn) = qp.fixed_srq() {
            require!(
                chip,
                objects.srqs.contains_key(&srqn),
                ObjectState,
                "QP {qpn} names no SRQ: {srqn}"
            );
        }
        chip.store_icm(profile.qps[0].address(index), context)?;
        let (cqs, srq) = (qp.cqs(), qp.fixed_srq());
        if let Err(error) = self.engine.create(qpn, service, qp) {
            return Err(violation!(chip, BadParameter, "QP {qpn}: {error:?}").into());
        }
        cqs.for_each(|cqn| _ = objects.cqs.entry(cqn).and_modify(|cq| cq.users += 1));
        srq.into_iter()
            .for_each(|srqn| _ = objects.srqs.entry(srqn).and_modify(|srq| srq.users += 1));
        objects.qps.insert(index, qpn);
        self.apply(qpn, State::Init, context, false).inspect_err(|_| self.destroy_qp(qpn))
    }

    fn destroy_qp(&mut self, qpn: Qpn) {
        let index = self.qp_index(qpn);
        let objects = &mut self.hca.objects;
        let Some(qp) = objects.qps.remove(&index).and_then(|qpn| self.engine.destroy(qpn)) else {
            return;
        };
        qp.cqs().for_each(|cqn| _ = objects.cqs.entry(cqn).and_modify(|cq| cq.users -= 1));
        if let Some(srqn) = qp.fixed_srq() {
            objects.srqs.entry(srqn).and_modify(|srq| srq.users -= 1);
        }
    }

    /// Gives a live queue pair a new state and context.
    fn apply(&mut self, qpn: Qpn, to: State, context: QpContext, notify_drained: bool) -> Outcome {
        let mut attributes =
            qp::attributes(&context, self.engine.attributes(qpn).unwrap_or_default());
        attributes.notify_drained = notify_drained;
        if let Err(error) = self.engine.modify(qpn, to, &attributes) {
            return Err(
                violation!(self.hca.chip, BadParameter, "QP {qpn} to {to:?}: {error:?}").into()
            );
        }
        if let Some(qp) = self.engine.front_mut(qpn) {
            *qp.context = context;
        }
        Ok(())
    }

    pub(super) fn modify_qp(&mut self, call: &mut Call, transition: &Transition) -> Outcome {
        let (opcode, qpn) = (call.opcode, Qpn(call.modifier & INDEX_MASK));
        if transition.to == State::Reset {
            if call.variant & RESET_WITHOUT_MAILBOX == 0 {
                return call.unknown(&mut self.hca.chip.function);
            }
            self.destroy_qp(qpn);
            return Ok(());
        }
        let chip = &mut self.hca.chip;
        let mailbox = match transition.to {
            State::Error => QpMailbox::ZERO,
            _ => call.load(&mut chip.function)?,
        };
        let given = mailbox.get(QpMailbox::CONTEXT);
        if transition.from == Some(State::Reset) {
            return self.create_qp(qpn, given.with(QpContext::QPN, qpn));
        }
        let Some((state, qp)) = self.engine.state(qpn).zip(self.engine.front(qpn)) else {
            violation!(chip, ObjectState, "{opcode:?} of QP {qpn}, which is in reset");
            return Err(Refusal(Status::BAD_QP_STATE));
        };
        // A queue pair can fail at any time, so a driver cannot always know its state.
        if transition.from.is_some_and(|from| from != state) {
            return Err(Refusal(Status::BAD_QP_STATE));
        }
        let context = qp::merge(*qp.context, &given, transition, mailbox.get(QpMailbox::OPTIONAL));
        let (depth, most) =
            (context.get(QpContext::LOG_RESPONDER_DEPTH), self.hca.profile.log_responder_depth);
        require!(
            chip,
            depth <= most,
            BadParameter,
            "QP {qpn} serves 2^{depth} reads, with RDMARC for 2^{most}"
        );
        if transition.connects() {
            let (mtu, log_message) =
                (context.get(QpContext::MTU), context.get(QpContext::LOG_MAX_MESSAGE));
            require!(
                chip,
                Mtu::from_code(mtu).is_some(),
                BadParameter,
                "QP {qpn} has MTU code {mtu}"
            );
            require!(chip, log_message != 0, BadParameter, "QP {qpn} has no longest message");
        }
        self.apply(qpn, transition.to, context, call.modifier & NOTIFY_DRAINED != 0)
    }

    pub(super) fn query_qp(&mut self, call: &mut Call) -> Outcome {
        use QpContext as C;
        let (engine, qpn) = (&self.engine, Qpn(call.modifier & INDEX_MASK));
        let live = || {
            let (qp, state, attributes) =
                (engine.front(qpn)?, engine.state(qpn)?, engine.attributes(qpn)?);
            let context = qp.context.with(C::STATE, state_code(state));
            let context = context
                .with(C::SEND_PSN, attributes.send_psn)
                .with(C::RECEIVE_PSN, attributes.recv_psn);
            let sent = qp.send.as_ref().map_or(0, |queue| queue.fetched);
            let received = qp.receive.as_ref().map_or(0, |queue| queue.taken);
            Some(context.with(C::SQ_COUNTER, sent).with(C::RQ_COUNTER, received))
        };
        let reply = QpMailbox::ZERO.with(QpMailbox::CONTEXT, live().unwrap_or(C::ZERO));
        call.reply(&mut self.hca.chip.function, reply)
    }

    /// `WRITE_MCG`.
    pub(super) fn write_group(&mut self, call: &mut Call) -> Outcome {
        for member in members(self.hca.profile.multicast.write_command(&mut self.hca.chip, call)?) {
            let blocked = member.get(MulticastMember::BLOCK_LOOPBACK);
            self.engine.set_block_multicast_loopback(member.get(MulticastMember::QPN), blocked);
        }
        Ok(())
    }
}
