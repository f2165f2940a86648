//! Queue pairs. The card knows of one only between its first step and its reset.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use super::card::{Card, Listed, Number};
use super::plan::Kind;
use super::qp_context::{self, Fixed, Role};
use crate::backend::{Id, Object, QpObject, QpRings, QpSpec, Service, Transition};
use crate::mlx4::layout::{Opcode, QpMailbox, XRC_QPN_BIT};
use crate::mlx4::queues::QpMemory;
use crate::{Gid, Lid, QpAttributes, QpState, Qpn, Result};

/// The port of a queue pair that is reset.
const NO_PORT: u8 = 0;

pub struct Qp {
    fixed: Fixed,
    /// The card is told the port only on the way to RTR. It changes under the command lock.
    port: AtomicU8,
    pages: Listed,
    memory: QpMemory,
    number: Number,
}

impl Qp {
    /// `domain` is for an XRC receiver.
    pub fn new(card: &'static Card, spec: &QpSpec, domain: u32) -> Result<(Self, QpRings)> {
        let number = card.number(Kind::Qp)?;
        let mut least = *spec;
        // The card looks for a receive whenever a message comes, so there has to be a queue.
        if spec.srq.is_none() && !matches!(spec.service, Service::XrcSend | Service::XrcReceive) {
            least.sizes.recv_depth = spec.sizes.recv_depth.max(1);
        }
        let memory = card.context.qp_memory(&least)?;
        let pages = card.list_ring(&memory.buffer)?;
        let qpn =
            Qpn(number.tagged | if spec.service == Service::XrcReceive { XRC_QPN_BIT } else { 0 });
        // SAFETY: the object owns the memory, and the card owns the context.
        let mut rings = unsafe { card.context.qp_rings(qpn, &memory) };
        rings.sizes.recv_depth = spec.sizes.recv_depth;
        let fixed = Fixed {
            role: Role::User(spec.service),
            qpn,
            pd: spec.pd.number,
            send_cq: spec.send_cq.number,
            recv_cq: spec.recv_cq.number,
            srq: spec.srq.map(|srq| srq.number),
            domain: domain as u16,
        };
        Ok((Self { fixed, port: AtomicU8::new(NO_PORT), pages, memory, number }, rings))
    }
}

impl Object for Qp {
    fn id(&self) -> Id {
        Id { number: self.fixed.qpn.0, handle: self.fixed.domain.into() }
    }

    fn destroy(&self) -> Result<()> {
        let commands = &mut self.number.card.state().commands;
        if self.port.load(Relaxed) != NO_PORT {
            qp_context::reset(commands, self.fixed.qpn)?;
            self.port.store(NO_PORT, Relaxed);
        }
        Ok(())
    }
}

impl QpObject for Qp {
    fn modify(&self, step: &Transition<'_>) -> Result<()> {
        if step.to == QpState::Reset {
            return self.destroy();
        }
        let card = self.number.card;
        // A step may cause an event, and thousands of steps must not overrun their queue.
        card.try_drained(|_| ());
        let commands = &mut card.state().commands;
        let port = step.changes.port.unwrap_or(self.port.load(Relaxed));
        let taken =
            self.fixed.modify(commands, &card.plan, (&self.memory, &self.pages.list), port, step);
        if step.to == QpState::Error { card.function.let_go(taken) } else { taken }?;
        self.port.store(port, Relaxed);
        Ok(())
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        let commands = &mut self.number.card.state().commands;
        let port = self.port.load(Relaxed);
        if port == NO_PORT {
            return commands.function.running().map(|()| (QpState::Reset, QpAttributes::new()));
        }
        let mailbox: QpMailbox = commands.query(Opcode::QUERY_QP.on(self.fixed.qpn.0))?;
        self.fixed.decode(&mailbox.get(QpMailbox::CONTEXT), port)
    }

    fn attach(&self, group: Gid, _: Lid) -> Result<()> {
        let state = &mut **self.number.card.state();
        state.groups.attach(&mut state.commands, group, self.fixed.qpn)
    }

    fn detach(&self, group: Gid, _: Lid) -> Result<()> {
        let state = &mut **self.number.card.state();
        state.commands.function.let_go(state.groups.detach(
            &mut state.commands,
            group,
            self.fixed.qpn,
        ))
    }
}
