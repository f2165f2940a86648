//! Queue pairs. The card knows of one only between its first step and its reset.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use super::Family;
use super::card::{Mapped, Number};
use crate::backend::{Id, Object, QpObject, QpRings, QpSpec, Service, Transition};
use crate::driver::events::{EventSource, Queue};
use crate::driver::receivers::Receiver;
use crate::families::hcr::commands::Commands;
use crate::families::hcr::layout::{NOTIFY_DRAINED, Opcode, ServiceType};
use crate::families::mellanox::states;
use crate::{Features, Gid, Lid, QpAttributes, QpState, Qpn, Result};

/// The port of a queue pair that is reset.
const NO_PORT: u8 = 0;

/// What a queue pair is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    User(Service),
    /// QP0.
    Subnet,
    /// QP1.
    General,
    /// The frames of an Ethernet port that are not RoCE.
    Frames,
}

impl Role {
    pub fn service(self) -> ServiceType {
        match self {
            Self::User(Service::Reliable) => ServiceType::RC,
            Self::User(Service::Unreliable) => ServiceType::UC,
            Self::User(Service::XrcSend | Service::XrcReceive) => ServiceType::XRC,
            Self::User(Service::Datagram) => ServiceType::UD,
            Self::Subnet | Self::General | Self::Frames => ServiceType::MLX,
        }
    }

    /// The transport whose attributes it has.
    pub fn transport(self) -> Service {
        if let Self::User(service) = self { service } else { Service::Datagram }
    }

    pub fn is_connected(self) -> bool {
        self.transport() != Service::Datagram
    }
}

/// The command for a step to any state but reset.
fn opcode(from: QpState, to: QpState) -> Result<Opcode> {
    use QpState::*;
    Ok(match (from, to) {
        (_, Error) => Opcode::TO_ERR_QP,
        (Reset, Init) => Opcode::RST2INIT_QP,
        (Init, Init) => Opcode::INIT2INIT_QP,
        (Init, ReadyToReceive) => Opcode::INIT2RTR_QP,
        (ReadyToReceive, ReadyToSend) => Opcode::RTR2RTS_QP,
        (ReadyToSend, ReadyToSend) => Opcode::RTS2RTS_QP,
        (ReadyToSend, SendDrained) => Opcode::RTS2SQD_QP,
        (SendDrained, SendDrained) => Opcode::SQD2SQD_QP,
        (SendDrained, ReadyToSend) => Opcode::SQD2RTS_QP,
        (SendError, ReadyToSend) => Opcode::SQERR2RTS_QP,
        _ => return Err(crate::Error::IllegalTransition { from, to }),
    })
}

pub struct Qp<F: Family> {
    pub role: Role,
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
    /// The XRC domain of a receiver.
    pub domain: u16,
    pub mapped: Mapped<F>,
    pub memory: F::QpMemory,
    /// Not every step names the port. It changes under the command lock.
    port: AtomicU8,
    number: Number<F>,
}

impl<F: Family> Qp<F> {
    pub fn new(number: Number<F>, role: Role, spec: &QpSpec) -> Result<(Self, QpRings)> {
        // SAFETY: the object owns the memory.
        let (mapped, memory, rings) =
            unsafe { F::qp_memory(number.card, Qpn(number.tagged), spec) }?;
        let (pd, send_cq, recv_cq) = (spec.pd.number, spec.send_cq.number, spec.recv_cq.number);
        let (srq, port) = (spec.srq.map(|srq| srq.number), AtomicU8::new(NO_PORT));
        let qp = Self { role, pd, send_cq, recv_cq, srq, domain: 0, mapped, memory, port, number };
        Ok((qp, rings))
    }

    pub fn qpn(&self) -> Qpn {
        Qpn(self.number.tagged)
    }

    /// The port that was set last.
    pub fn port(&self) -> u8 {
        self.port.load(Relaxed)
    }

    /// Takes a step to any state but reset. The card reads only the fields that the step needs and
    /// those that its mask names.
    pub fn step(&self, commands: &mut Commands, step: &Transition<'_>) -> Result<()> {
        let opcode = opcode(step.from, step.to)?;
        let port = step.changes.port.unwrap_or(self.port());
        F::stage(self, commands, port, step)?;
        let notify = if step.changes.notify_drained == Some(true) { NOTIFY_DRAINED } else { 0 };
        commands.order(opcode.on(self.qpn().0 | notify).staged())?;
        self.port.store(port, Relaxed);
        Ok(())
    }

    /// The same, once its path's next station is known.
    #[inline(never)]
    fn step_on_ethernet(&self, step: &Transition<'_>) -> Result<()> {
        let (card, mut changes) = (self.number.card, *step.changes);
        if changes.alternate_path.is_some() {
            return Err(crate::Error::Unsupported(Features::PATH_MIGRATION));
        }
        if let Some(path) = &mut changes.path {
            *path = card.resolve(path)?;
        }
        self.step(&mut card.state().commands, &Transition { changes: &changes, ..*step })
    }

    /// Brings the context to the output mailbox, if the card has one, and returns the state.
    fn fetch(&self, commands: &mut Commands) -> Result<QpState> {
        if !self.is_started() {
            return commands.function.running().map(|()| QpState::Reset);
        }
        commands.fetch(Opcode::QUERY_QP.on(self.qpn().0))?;
        states::decode(F::qp_state(commands))
    }

    pub fn reset(&self, commands: &mut Commands) -> Result<()> {
        if self.is_started() {
            commands.take_back(Opcode::TO_RST_QP.on(self.qpn().0).variant(F::RESET_QP))?;
            self.port.store(NO_PORT, Relaxed);
        }
        Ok(())
    }
}

impl<F: Family> Receiver for Qp<F> {
    fn is_started(&self) -> bool {
        self.port() != NO_PORT
    }
}

impl<F: Family> Drop for Qp<F> {
    fn drop(&mut self) {
        self.number.card.forget_events(Queue::Qp(self.qpn()));
    }
}

impl<F: Family> Object for Qp<F> {
    fn id(&self) -> Id {
        Id { number: self.qpn().0, handle: self.domain.into() }
    }

    fn destroy(&self) -> Result<()> {
        self.reset(&mut self.number.card.state().commands)
    }
}

impl<F: Family> QpObject for Qp<F> {
    fn modify(&self, step: &Transition<'_>) -> Result<()> {
        let (card, index) = (self.number.card, self.number.index);
        if step.to == QpState::Reset {
            let is_shared = self.srq.is_some() || self.role == Role::User(Service::XrcReceive);
            if step.from == QpState::Error && self.is_started() && is_shared {
                card.await_last_receive(&card.last_receives, index, card.function)?;
            }
            return self.destroy();
        }
        // A step may cause an event, and thousands of steps must not overrun their queue.
        card.try_drained(|_| ());
        if step.from == QpState::Reset {
            card.last_receives.clear(index);
        }
        let port = step.changes.port.unwrap_or(self.port());
        let taken = match card.roce(port) {
            Some(_) => self.step_on_ethernet(step),
            None => self.step(&mut card.state().commands, step),
        };
        if step.to == QpState::Error { card.function.let_go(taken) } else { taken }
    }

    fn state(&self) -> Result<QpState> {
        self.fetch(&mut self.number.card.state().commands)
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        let commands = &mut self.number.card.state().commands;
        self.fetch(commands)?;
        match self.is_started() {
            true => F::read_qp(self, commands),
            false => Ok((QpState::Reset, QpAttributes::new())),
        }
    }

    fn attach(&self, group: Gid, _: Lid) -> Result<()> {
        let state = &mut **self.number.card.state();
        state.groups.attach(&mut state.commands, group, self.qpn())
    }

    fn detach(&self, group: Gid, _: Lid) -> Result<()> {
        let state = &mut **self.number.card.state();
        let outcome = state.groups.detach(&mut state.commands, group, self.qpn());
        state.commands.function.let_go(outcome)
    }
}
