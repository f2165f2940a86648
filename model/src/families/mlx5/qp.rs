//! Queue pairs: what the card keeps for one, and their commands.

use alloc::boxed::Box;
use alloc::vec::Vec;

use bareverbs::{Mtu, Qpn};

use super::buffer::Buffer;
use super::command::Call;
use super::keys::Asker;
use super::layout::{QpContext as C, *};
use super::pages::QP_BYTES;
use super::send::SendRing;
use super::{Card, Chip, Outcome, PORT, Refusal, limits, qp_context};
use crate::Rule;
use crate::families::mellanox::receive::{ReceiveRing, ring_bytes};
use crate::families::mellanox::states::{Transition, state_code};
use crate::function::{require, violation};
use crate::transport::{Service, State};

pub(super) struct Qp {
    /// Every attribute as the transitions so far have left it.
    pub(super) context: Box<C>,
    /// On an XRC receiver, the domain is that of the shared queue which the packet names.
    pub(super) asker: Asker,
    pub(super) send: Option<SendRing>,
    pub(super) receive: Option<ReceiveRing<Buffer>>,
    /// Where its receives come from. On an XRC receiver, the packet names that.
    pub(super) srqn: Option<u32>,
    /// It is not in the reset state.
    pub(super) is_started: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Casualty {
    Qp(Qpn),
    Cq(u32),
    Srq(u32),
}

impl Qp {
    fn new(chip: &mut Chip, call: &Call, qpn: Qpn, context: C) -> Result<Self, Rule> {
        let (function, objects, source) =
            (&mut chip.function, &mut chip.objects, context.get(C::RECEIVES));
        let (is_xrc, pd) = (context.get(C::SERVICE) == ServiceType::XRC, context.get(C::PD));
        require!(function, source.name().is_some(), BadParameter, "a QP receives from {source:?}");
        // Linux gives the QP for UMRs its domain only later.
        if context.get(C::SERVICE) != ServiceType::UMR {
            objects.pds.named(function, pd)?;
        }
        if is_xrc {
            objects.xrc_domains.named(function, context.get(C::XRCD))?;
        }
        let srqn = (source == ReceiveSource::SHARED).then(|| context.get(C::SRQN));
        if let Some(srqn) = srqn {
            let is_for_xrc = objects.srqs.named(function, srqn)?.xrc.is_some();
            require!(
                function,
                is_for_xrc == is_xrc,
                BadParameter,
                "SRQ {srqn} is of the other kind"
            );
        }
        let (log_size, log_stride) = (context.get(C::LOG_RQ_SIZE), context.get(C::LOG_RQ_STRIDE));
        let (sends, receives) = (!context.get(C::NO_SQ), source == ReceiveSource::OWN);
        let receive_bytes = if receives { ring_bytes(function, log_size, log_stride)? } else { 0 };
        let send_bytes =
            if sends { SendRing::bytes(function, context.get(C::LOG_SQ_SIZE))? } else { 0 };
        let pages = (context.get(C::LOG_PAGE_SIZE), context.get(C::PAGE_OFFSET));
        let (buffer, record) = (
            Buffer::new(function, call, pages, receive_bytes + send_bytes)?,
            context.get(C::RECORD),
        );
        let mut qp = Self {
            context: Box::new(context),
            asker: Asker { pd, qpn },
            send: None,
            receive: None,
            srqn,
            is_started: false,
        };
        if sends {
            objects.uars.named(function, context.get(C::UAR))?;
            let place = (buffer.clone(), receive_bytes);
            qp.send = Some(SendRing::new(
                function,
                place,
                context.get(C::LOG_SQ_SIZE),
                context.get(C::UAR),
                record,
            )?);
        }
        if receives {
            qp.receive =
                Some(ReceiveRing::new(function, (buffer, 0), log_size, log_stride, (record, 0))?);
        }
        qp.cqs().try_for_each(|cqn| objects.cqs.named(function, cqn).map(drop))?;
        Ok(qp)
    }

    pub(super) fn is_xrc(&self) -> bool {
        self.context.get(C::SERVICE) == ServiceType::XRC
    }

    /// The completion queues that it holds on to. XRC's receives complete on their SRQs'.
    fn cqs(&self) -> impl Iterator<Item = u32> + use<> {
        let receives = !self.is_xrc() && self.context.get(C::RECEIVES) != ReceiveSource::NONE;
        let send = (!self.context.get(C::NO_SQ)).then(|| self.context.get(C::SEND_CQN));
        send.into_iter().chain(receives.then(|| self.context.get(C::RECEIVE_CQN)))
    }

    /// Counts it as a user of its queues, or no longer.
    fn count_uses(&self, chip: &mut Chip, change: i32) {
        self.cqs().for_each(|cqn| chip.count_cq_user(cqn, change));
        if self.context.get(C::RECEIVES) == ReceiveSource::SHARED
            && let Some(srq) = chip.objects.srqs.get(self.context.get(C::SRQN))
        {
            srq.users = srq.users.wrapping_add_signed(change);
        }
    }
}

fn transition(opcode: Opcode) -> Option<Transition> {
    let (from, to) = match opcode {
        Opcode::TO_ERR_QP => return Some(Transition { from: None, to: State::Error }),
        Opcode::TO_RST_QP => return Some(Transition { from: None, to: State::Reset }),
        Opcode::RST2INIT_QP => (State::Reset, State::Init),
        Opcode::INIT2INIT_QP => (State::Init, State::Init),
        Opcode::INIT2RTR_QP => (State::Init, State::Rtr),
        Opcode::RTR2RTS_QP => (State::Rtr, State::Rts),
        Opcode::RTS2RTS_QP => (State::Rts, State::Rts),
        Opcode::SQERR2RTS_QP => (State::Sqe, State::Rts),
        _ => return None,
    };
    Some(Transition { from: Some(from), to })
}

impl Card {
    pub(super) fn create_qp(&mut self, call: &mut Call) -> Outcome {
        let chip = &mut self.chip;
        let context = call.load::<QpCommand>(&mut chip.function)?.get(QpCommand::CONTEXT);
        let service = match context.get(C::SERVICE) {
            ServiceType::RC => Service::Rc,
            ServiceType::UC => Service::Uc,
            ServiceType::UD | ServiceType::UMR => Service::Ud,
            ServiceType::XRC => Service::Xrc,
            ServiceType::QP0 if !chip.is_ethernet => Service::Smi { port: PORT },
            ServiceType::QP1 => Service::Gsi { port: PORT },
            _ => return Err(Refusal::Status(Status::BAD_PARAMETER)),
        };
        let qpn = Qpn(chip.objects.qps.vacancy()?);
        let qp = Qp::new(chip, call, qpn, context)?;
        chip.reserve(QP_BYTES)?;
        if let Err(error) = self.engine.create(qpn, service, qp) {
            chip.pages.release(QP_BYTES);
            return Err(
                violation!(chip.function, BadParameter, "a QP for {service:?}: {error:?}").into()
            );
        }
        self.engine.front(qpn).into_iter().for_each(|qp| qp.count_uses(chip, 1));
        call.created(chip.objects.qps.insert(())?)
    }

    pub(super) fn destroy_qp(&mut self, call: &Call) -> Outcome {
        let (chip, qpn) = (&mut self.chip, Qpn(call.number));
        let is_attached = chip.objects.groups.values().any(|members| members.contains(&qpn));
        require!(chip.function, !is_attached, ObjectInUse, "QP {qpn} is in a multicast group");
        chip.objects.qps.remove(&mut chip.function, qpn.0)?;
        self.engine.destroy(qpn).into_iter().for_each(|qp| qp.count_uses(chip, -1));
        chip.pages.release(QP_BYTES);
        Ok(())
    }

    fn named_qp(&mut self, call: &Call) -> Result<(State, C), Rule> {
        self.chip.objects.qps.named(&mut self.chip.function, call.number)?;
        let (state, qp) =
            (self.engine.state(Qpn(call.number)), self.engine.front(Qpn(call.number)));
        state.zip(qp.map(|qp| *qp.context)).ok_or(Rule::ObjectState)
    }

    pub(super) fn query_qp(&mut self, call: &mut Call) -> Outcome {
        let ((state, context), attributes) =
            (self.named_qp(call)?, self.engine.attributes(Qpn(call.number)).unwrap_or_default());
        let context = context
            .with(C::STATE, state_code(state))
            .with(C::SEND_PSN, attributes.send_psn)
            .with(C::RECEIVE_PSN, attributes.recv_psn);
        call.reply(QpCommand::ZERO.with(QpCommand::CONTEXT, context))
    }

    /// Runs a command, if it is one that changes a QP's state.
    pub(super) fn modify_qp(&mut self, call: &Call) -> Option<Outcome> {
        transition(call.opcode).map(|transition| self.take_step(call, &transition))
    }

    fn take_step(&mut self, call: &Call, transition: &Transition) -> Outcome {
        let ((state, mut context), qpn, to) =
            (self.named_qp(call)?, Qpn(call.number), transition.to);
        let function = &mut self.chip.function;
        // A queue pair can fail at any time, so a driver cannot always know its state.
        if transition.from.is_some_and(|from| from != state) {
            return Err(Refusal::Status(Status::BAD_QP_STATE));
        }
        if transition.from.is_some() {
            context = qp_context::merge(context, &call.load(function)?, transition);
            let port = context.get(C::PRIMARY_PATH).get(Path::PORT);
            require!(function, port == PORT, BadParameter, "QP {qpn} is on port {port}");
            let depth =
                context.get(C::LOG_INITIATOR_DEPTH).max(context.get(C::LOG_RESPONDER_DEPTH));
            require!(
                function,
                depth <= limits::LOG_MAX_DEPTH,
                BadParameter,
                "QP {qpn} has 2^{depth} reads at a time"
            );
        }
        if transition.connects() {
            let (mtu, log_message) = (context.get(C::MTU), context.get(C::LOG_MAX_MESSAGE));
            require!(
                function,
                Mtu::from_code(mtu).is_some(),
                BadParameter,
                "QP {qpn} has MTU code {mtu}"
            );
            let fits = (1..=limits::LOG_MAX_MESSAGE).contains(&log_message);
            require!(
                function,
                fits,
                BadParameter,
                "QP {qpn} has messages of 2^{log_message} bytes"
            );
        }
        let attributes =
            self.chip.attributes(&context, self.engine.attributes(qpn).unwrap_or_default());
        // A GID can go while its QP is being connected.
        self.engine.modify(qpn, to, &attributes).or(Err(Refusal::Status(Status::BAD_PARAMETER)))?;
        if let Some(qp) = self.engine.front_mut(qpn) {
            (*qp.context, qp.asker.pd, qp.is_started) =
                (context, context.get(C::PD), to != State::Reset);
            if to == State::Reset {
                qp.send.iter_mut().for_each(SendRing::reset);
                qp.receive.iter_mut().for_each(ReceiveRing::reset);
            }
        }
        Ok(())
    }

    pub(super) fn change_group(&mut self, call: &Call) -> Outcome {
        let (service, qpn) = (self.named_qp(call)?.1.get(C::SERVICE), Qpn(call.number));
        let (function, groups) = (&mut self.chip.function, &mut self.chip.objects.groups);
        let gid = call.load::<GroupCommand>(function)?.get(GroupCommand::GID);
        require!(
            function,
            service == ServiceType::UD,
            BadParameter,
            "QP {qpn} is {service:?}, and so joins no group"
        );
        let mut members = groups.get(&gid).cloned().unwrap_or_default();
        let was_member = members.extract_if(.., |member| *member == qpn).count() != 0;
        if call.opcode == Opcode::DETACH_FROM_MCG {
            // Linux passes on any user's request to leave.
            was_member.then_some(()).ok_or(Refusal::Status(Status::BAD_PARAMETER))?;
        } else if members.len() >= limits::MAX_GROUP_MEMBERS as usize
            || groups.len() >> limits::LOG_MAX_GROUPS != 0 && !groups.contains_key(&gid)
        {
            return Err(Refusal::Status(Status::EXCEEDS_LIMIT));
        } else {
            members.push(qpn);
        }
        _ = if members.is_empty() { groups.remove(&gid) } else { groups.insert(gid, members) };
        Ok(())
    }

    /// Fails every queue pair that depends on something broken, and tells whether anything was.
    pub(super) fn bury_casualties(&mut self) -> bool {
        let casualties = core::mem::take(&mut self.chip.objects.casualties);
        for &casualty in &casualties {
            let hurts = |(qpn, qp): &(Qpn, &Qp)| match casualty {
                Casualty::Qp(broken) => *qpn == broken,
                Casualty::Cq(cqn) => qp.cqs().any(|own| own == cqn),
                Casualty::Srq(srqn) => qp.srqn == Some(srqn),
            };
            for qpn in Vec::from_iter(self.engine.qps().filter(hurts).map(|(qpn, _)| qpn)) {
                if !matches!(self.engine.state(qpn), Some(State::Reset | State::Error)) {
                    self.engine.fail(qpn);
                    self.chip.raise(EventType::QP_FATAL, qpn.0);
                }
            }
        }
        !casualties.is_empty()
    }
}
