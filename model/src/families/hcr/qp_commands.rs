//! The commands for queue pairs.

use bareverbs::{LinkLayer, Mtu, Qpn};

use super::card::{Card, Family, Hca, Used};
use super::command::Call;
use super::layout::{NOTIFY_DRAINED, Path, QpContext, ServiceType, Status};
use super::limits::MAX_LIVE_QUEUES;
use super::profile::claim;
use super::qp::{self, Qp};
use super::{INDEX_MASK, Outcome, Refusal, has_room};
use crate::Rule;
use crate::families::mellanox::states::{Transition, state_code};
use crate::function::{require, violation};
use crate::transport::{Service, State};

impl Call {
    pub(crate) fn qpn(&self) -> Qpn {
        Qpn(self.modifier & INDEX_MASK)
    }
}

impl<F: Family> Card<F> {
    fn service(&mut self, qpn: Qpn, context: &QpContext) -> Outcome<Service> {
        let service = context.get(QpContext::SERVICE);
        let has_ethernet =
            (1..=self.spec.ports).any(|port| F::cable(&self.spec, port) == LinkLayer::Ethernet);
        let place = |(kind, first): (usize, Option<u32>)| {
            let port = qpn.0.checked_sub(first?).filter(|&port| port < 2)?;
            Some((kind, port as u8 + 1))
        };
        let special = self.hca.objects.special_qps.into_iter().enumerate().find_map(place);
        Ok(match (service, special) {
            (ServiceType::RC, None) => Service::Rc,
            (ServiceType::UC, None) => Service::Uc,
            (ServiceType::UD, None) => Service::Ud,
            (ServiceType::XRC, None) => Service::Xrc,
            (ServiceType::MLX, Some((0, port))) => Service::Smi { port },
            (ServiceType::MLX, Some((_, port))) => Service::Gsi { port },
            (ServiceType::MLX, None) if has_ethernet && qp::carries_frames(context) => {
                Service::Frames
            }
            // Linux sends QP1's packets of RoCE v2 from such a one (`mlx4_ib_create_qp`).
            (ServiceType::MLX, None) if has_ethernet => Service::Ud,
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

    /// `RST2INIT_QP`, with the family's checks and rings in `new`.
    pub(crate) fn create_qp(
        &mut self,
        qpn: Qpn,
        mut context: QpContext,
        new: impl FnOnce(&mut Hca<F>, QpContext) -> Result<Qp<F>, Rule>,
    ) -> Outcome {
        let (index, service) = (self.hca.profile.qps[0].index(qpn.0), self.service(qpn, &context)?);
        let (chip, profile, objects) =
            (&mut self.hca.chip, &self.hca.profile, &mut self.hca.objects);
        claim(chip, &profile.qps, index)?;
        require!(chip, !objects.qps.contains_key(&index), ObjectState, "QP {qpn} is not in reset");
        has_room(objects.qps.len(), MAX_LIVE_QUEUES)?;
        if let Service::Smi { port } | Service::Gsi { port } = service {
            let path = context.get(QpContext::PRIMARY_PATH).with(Path::PORT_INDEX, port - 1);
            context.set(QpContext::PRIMARY_PATH, path);
        }
        let qp = new(&mut self.hca, context)?;
        let Hca { chip, profile, objects } = &mut self.hca;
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
        let (cqs, srq, context) = (qp.cqs(), qp.fixed_srq(), *qp.context);
        if let Err(error) = self.engine.create(qpn, service, qp) {
            return Err(violation!(chip, BadParameter, "QP {qpn}: {error:?}").into());
        }
        cqs.for_each(|cqn| _ = objects.cqs.entry(cqn).and_modify(|cq| *cq.users() += 1));
        srq.into_iter()
            .for_each(|srqn| _ = objects.srqs.entry(srqn).and_modify(|srq| *srq.users() += 1));
        objects.qps.insert(index, qpn);
        self.apply(qpn, State::Init, context, false).inspect_err(|_| self.destroy_qp(qpn))
    }

    fn destroy_qp(&mut self, qpn: Qpn) {
        let index = self.hca.profile.qps[0].index(qpn.0);
        let objects = &mut self.hca.objects;
        let Some(qp) = objects.qps.remove(&index).and_then(|qpn| self.engine.destroy(qpn)) else {
            return;
        };
        qp.cqs().for_each(|cqn| _ = objects.cqs.entry(cqn).and_modify(|cq| *cq.users() -= 1));
        if let Some(srqn) = qp.fixed_srq() {
            objects.srqs.entry(srqn).and_modify(|srq| *srq.users() -= 1);
        }
    }

    /// Gives a live queue pair a new state and context.
    fn apply(&mut self, qpn: Qpn, to: State, context: QpContext, notify_drained: bool) -> Outcome {
        let mut attributes =
            qp::attributes(&context, self.engine.attributes(qpn).unwrap_or_default());
        attributes.notify_drained = notify_drained;
        F::refine(self, to, &context, &mut attributes)?;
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

    /// Every transition but the one from reset.
    pub(super) fn modify_qp(&mut self, call: &mut Call, transition: &Transition) -> Outcome {
        let (opcode, qpn) = (call.opcode, call.qpn());
        if transition.to == State::Reset {
            self.destroy_qp(qpn);
            return Ok(());
        }
        let Some((state, qp)) = self.engine.state(qpn).zip(self.engine.front(qpn)) else {
            violation!(self.hca.chip, ObjectState, "{opcode:?} of QP {qpn}, which is in reset");
            return Err(Refusal(Status::BAD_QP_STATE));
        };
        // A queue pair can fail at any time, so a driver cannot always know its state.
        if transition.from.is_some_and(|from| from != state) {
            return Err(Refusal(Status::BAD_QP_STATE));
        }
        let context = match transition.to {
            State::Error => *qp.context,
            _ => F::change_qp(&mut self.hca, qp, call, transition)?,
        };
        if transition.connects() && !qp::carries_frames(&context) {
            let (chip, mtu) = (&mut self.hca.chip, context.get(QpContext::MTU));
            let log_message = context.get(QpContext::LOG_MAX_MESSAGE);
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

    /// A live queue pair, and its context with the state and sequence numbers as they are now.
    pub(crate) fn inspect_qp(&self, qpn: Qpn) -> Option<(&Qp<F>, QpContext)> {
        let (qp, attributes) = (self.engine.front(qpn)?, self.engine.attributes(qpn)?);
        let context = qp
            .context
            .with(QpContext::STATE, state_code(self.engine.state(qpn)?))
            .with(QpContext::SEND_PSN, attributes.send_psn)
            .with(QpContext::RECEIVE_PSN, attributes.recv_psn);
        Some((qp, context))
    }
}
