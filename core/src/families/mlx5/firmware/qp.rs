//! Queue pairs.

use core::cell::Cell;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::card::{Card, Counted, Handle, Kind, State};
use super::commands::Commands;
use super::qp_context::{self, Fixed};
use crate::backend::{Id, Object, QpObject, QpRings, QpSpec, Service, Transition};
use crate::driver::events::EventSource;
use crate::driver::pages::Pages;
use crate::driver::receivers::Receiver;
use crate::families::mellanox::states;
use crate::families::mlx5::layout::{
    Capabilities, GroupCommand, Opcode, PAGE_BYTES, PAGE_SHIFT, QpCommand, QpContext,
};
use crate::families::mlx5::queues::{QpMemory, SendRegister};
use crate::{Error, Gid, Lid, QpAttributes, QpState, Qpn, Result};

const QP: Kind = (Opcode::CREATE_QP, Opcode::DESTROY_QP, Some(Counted::Qps));
const UAR: Kind = (Opcode::ALLOC_UAR, Opcode::DEALLOC_UAR, None);

/// What a queue pair is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    User(Service),
    /// QP0.
    Subnet,
    /// QP1.
    General,
}

pub struct Qp {
    pub handle: Handle,
    fixed: Fixed,
    is_started: AtomicBool,
    /// An XRC receiver has none.
    pub memory: Option<QpMemory>,
    /// A UAR of its own, with the BlueFlame register there.
    uar: Option<(Handle, SendRegister)>,
}

/// A UAR whose writes are combined, if the card and the platform have one to spare.
#[inline(never)]
fn blueflame(card: &'static Card) -> Option<(Handle, SendRegister)> {
    let (caps, window) = (&card.survey.caps, card.function.registers);
    let uar = caps.get(Capabilities::BLUEFLAME).then(|| card.create(UAR, UAR.0.plain()).ok())??;
    let page = (uar.number as usize).checked_mul(PAGE_BYTES)?;
    let register =
        SendRegister::own(window, page, 0, 1 << caps.get(Capabilities::LOG_BLUEFLAME_SIZE))?;
    window.combine_writes(page..page + PAGE_BYTES).then_some((uar, register))
}

impl Qp {
    pub fn new(card: &'static Card, role: Role, spec: &QpSpec) -> Result<Self> {
        card.state().require_room(Counted::Qps, 0)?;
        let memory = card.context.qp_memory(spec.service, spec.sizes)?;
        let uar = spec.low_latency.then(|| blueflame(card)).flatten();
        let fixed = Fixed::new(role, spec, card.state().own);
        let page = uar.as_ref().map_or(card.uar, |(uar, _)| uar.number);
        let handle = create(card, &fixed, Some((&memory, page)))?;
        Ok(Self { handle, fixed, is_started: AtomicBool::new(false), memory: Some(memory), uar })
    }

    /// The receiving end of XRC, in the domain with that number.
    pub fn receiver(card: &'static Card, domain: u32) -> Result<Self> {
        let fixed = Fixed::receiver(domain, card.state().own);
        let handle = create(card, &fixed, None)?;
        Ok(Self { handle, fixed, is_started: AtomicBool::new(false), memory: None, uar: None })
    }

    /// # Safety
    ///
    /// It is in the reset state, outlives the rings, and has no others.
    pub unsafe fn rings(&self) -> Result<QpRings> {
        let memory = self.memory.as_ref().ok_or(Error::Invalid("an XRC receiver has no queues"))?;
        let register =
            self.uar.as_ref().map_or(self.handle.card.doorbell, |&(_, register)| register);
        // SAFETY: the caller's duty covers it.
        Ok(unsafe { memory.rings(Qpn(self.handle.number), register) })
    }

    /// Takes a step whose paths have been [resolved](Card::resolve) to `ways`.
    pub fn step(
        &self,
        commands: &mut Commands,
        step: &Transition<'_>,
        ways: &qp_context::Ways,
    ) -> Result<()> {
        let number = self.handle.number;
        match step.to {
            QpState::Reset if !self.is_started() => {}
            QpState::Reset => commands.take_back(Opcode::TO_RST_QP.on(number))?,
            QpState::Error => commands.take_back(Opcode::TO_ERR_QP.on(number))?,
            _ => {
                let (opcode, command) = qp_context::step(self, &self.fixed, step, ways)?;
                commands.order(opcode.with(&command).number(number))?;
            }
        }
        self.is_started.store(step.to != QpState::Reset, Relaxed);
        Ok(())
    }

    fn context(&self) -> Result<QpContext> {
        let call = Opcode::QUERY_QP.on(self.handle.number);
        self.handle
            .card
            .state()
            .commands
            .query(call)
            .map(|it: QpCommand| it.get(QpCommand::CONTEXT))
    }

    fn change_group(&self, commands: &mut Commands, opcode: Opcode, group: Gid) -> Result<()> {
        let command = GroupCommand::ZERO.with(GroupCommand::GID, group);
        commands.order(opcode.with(&command).number(self.handle.number))
    }
}

/// `rings` has the queue pair's memory and its UAR.
#[inline(never)]
fn create(card: &'static Card, fixed: &Fixed, rings: Option<(&QpMemory, u32)>) -> Result<Handle> {
    let mut context = fixed.creation(&card.survey, rings);
    let command = |context| QpCommand::ZERO.with(QpCommand::CONTEXT, context);
    match rings.map(|(memory, _)| memory).filter(|memory| memory.geometry.ring_bytes() != 0) {
        Some(memory) => Pages::of_start(&memory.buffer, memory.geometry.ring_bytes(), |pages| {
            context.set(QpContext::LOG_PAGE_SIZE, (pages.shift - PAGE_SHIFT) as u8);
            QP.0.with(&command(context)).with_pages(pages, |call| card.create(QP, call))
        }),
        None => card.create(QP, QP.0.with(&command(context))),
    }
}

impl Receiver for Qp {
    fn is_started(&self) -> bool {
        self.is_started.load(Relaxed)
    }
}

impl Object for Qp {
    fn id(&self) -> Id {
        Id { number: self.handle.number, handle: self.fixed.domain }
    }

    fn destroy(&self) -> Result<()> {
        self.handle.destroy()
    }
}

impl QpObject for Qp {
    fn modify(&self, step: &Transition<'_>) -> Result<()> {
        let card = self.handle.card;
        let place = card.place(Counted::Qps, self.handle.number);
        // A step may cause an event, and thousands of steps must not overrun their queue.
        card.try_drained(|_| ());
        match (step.from, step.to) {
            (QpState::Error, QpState::Reset)
                if self.is_started() && self.fixed.shares_receives() =>
            {
                card.await_last_receive(&card.last_receives, place, card.function)?;
            }
            (QpState::Reset, _) => card.last_receives.clear(place),
            _ => {}
        }
        let ways = qp_context::ways(card, step)?;
        self.step(&mut card.state().commands, step, &ways)
    }

    fn state(&self) -> Result<QpState> {
        states::decode(self.context()?.get(QpContext::STATE))
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        qp_context::read(self.context()?, &self.fixed, self.handle.card.survey.is_ethernet())
    }

    fn attach(&self, group: Gid, _: Lid) -> Result<()> {
        let card = self.handle.card;
        let (State { commands, groups, .. }, profile) = (&mut *card.state(), &card.survey.profile);
        if !groups.iter().any(|it| it.0 == group) {
            if groups.iter().count() >= profile.multicast_groups as usize {
                return Err(Error::Exhausted {
                    what: "multicast groups",
                    limit: profile.multicast_groups,
                });
            }
            groups.push(card.function.private(), (group, Cell::new(0)))?;
        }
        let outcome = groups.iter().filter(|it| it.0 == group).try_for_each(|(_, members)| {
            if members.get() >= profile.group_members {
                return Err(Error::Exhausted {
                    what: "places in this multicast group",
                    limit: profile.group_members,
                });
            }
            self.change_group(commands, Opcode::ATTACH_TO_MCG, group)
                .map(|()| members.update(|it| it + 1))
        });
        groups.retain(|(_, members)| members.get() != 0);
        outcome
    }

    fn detach(&self, group: Gid, _: Lid) -> Result<()> {
        let State { commands, groups, .. } = &mut *self.handle.card.state();
        commands.function.let_go(self.change_group(commands, Opcode::DETACH_FROM_MCG, group))?;
        groups
            .iter()
            .filter(|it| it.0 == group)
            .for_each(|(_, members)| members.update(|it| it - 1));
        groups.retain(|(_, members)| members.get() != 0);
        Ok(())
    }
}
