//! The control path when we own the card: every verb is a firmware command.
//!
//! The order of the steps, what each object owns and how a failure is undone are here, for both
//! families. Each adds its layouts through [`Family`].

pub mod bring_up;
pub mod card;
pub mod cq;
pub mod ethernet;
pub mod events;
mod family;
pub mod keys;
pub mod management;
pub mod plan;
pub mod qp;
pub mod raw;
mod srq;

use core::any::Any;
use core::time::Duration;

use card::{Card, Mapped};
pub use family::Family;

use super::function::Function;
use super::management::MadIfc;
use crate::backend::manager::Inbox;
use crate::backend::{
    Control, CqSpec, Id, Lock, MrSpec, NewAddress, NewCq, NewMr, NewQp, NewSrq, NewWindow, Object,
    Owned, Private, QpObject, QpSpec, Service, SrqSpec,
};
use crate::driver::events::EventSource;
use crate::driver::roce::DEFAULT_PKEY;
use crate::mad::Agent;
use crate::sync::Relaxed;
use crate::{Event, GidEntry, Path, PortInfo, Qpn, Result, Ticks, WindowKind};

/// An open card. Each field refers to those after it.
pub struct Firmware<F: Family> {
    event_ring: Lock<Option<Mapped<F>>>,
    card: Private<Card<F>>,
    _function: Private<Function>,
}

impl<F: Family> Firmware<F> {
    fn card(&self) -> &'static Card<F> {
        // SAFETY: the box never moves its value, and every object is dropped before the device.
        unsafe { Private::as_ptr(&self.card).as_ref() }
    }

    fn ask<T>(&self, port: u8, question: impl FnOnce(&mut MadIfc<'_>) -> Result<T>) -> Result<T> {
        question(&mut MadIfc { commands: &mut self.card.state().commands, port })
    }
}

impl<F: Family> Drop for Firmware<F> {
    /// The driver's own objects go after the card has stopped, and before what they borrow from.
    fn drop(&mut self) {
        // If the card will not stop, `Function` leaks all that it was given.
        _ = self.card.function.release(false);
        *self.card.management.lock(self.card.function.clock()) = None;
    }
}

// SAFETY: each object owns its rings, and `destroy` succeeds only once the firmware has given the
// object back or the card has been stopped.
unsafe impl<F: Family> Control for Firmware<F> {
    fn port(&self, port: u8) -> Result<PortInfo> {
        let tables = self.card.plan.port(port)?;
        let mut info = match self.card.roce(port) {
            Some((_, roce)) => F::read_link(&mut self.card.state().commands, port, roce.info())?,
            None => PortInfo {
                gids: tables.gids,
                pkeys: tables.pkeys,
                ..self.ask(port, |agent| agent.port_info())?
            },
        };
        info.max_message_bytes = self.max_message_bytes();
        let refused = self.card.refused_mads.get(usize::from(port).wrapping_sub(1));
        info.refused_mads = refused.map_or(0, |count| count.load(Relaxed));
        Ok(info)
    }

    fn max_message_bytes(&self) -> u32 {
        1 << self.card.plan.log_max_message
    }

    fn gid(&self, port: u8, index: u16) -> Result<Option<GidEntry>> {
        match self.card.roce(port) {
            Some((ports, roce)) => self.card.function.running().map(|()| ports.gid(roce, index)),
            None => self.ask(port, |agent| agent.gid(index)),
        }
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        match self.card.roce(port) {
            Some(_) => Ok(DEFAULT_PKEY),
            None => self.ask(port, |agent| agent.pkey(index)),
        }
    }

    fn read_clock(&self) -> Result<Ticks> {
        F::read_clock(self.card())
    }

    fn create_pd(&self) -> Result<Owned<dyn Object>> {
        F::create_pd(self.card())
    }

    unsafe fn register(&self, spec: &MrSpec) -> Result<NewMr> {
        // SAFETY: the caller's duty is the same.
        unsafe { keys::register(self.card(), spec) }
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq> {
        let (cq, ring) = cq::Cq::new(self.card().number(plan::Kind::Cq)?, spec)?;
        Ok(NewCq { object: self.card.own(cq)?.into(), ring })
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<NewQp> {
        let mut number = self.card().number(plan::Kind::Qp)?;
        if spec.service == Service::Datagram {
            // A client of the exchange looks for its server among the low numbers.
            number.tagged = number.index;
        }
        let (qp, rings) = qp::Qp::new(number, qp::Role::User(spec.service), spec)?;
        Ok(NewQp { key: qp.id().number, object: F::ANY_QP(self.card.own(qp)?), rings })
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq> {
        srq::create(self.card(), spec)
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        F::create_address(self.card(), pd, &self.card.resolve(path)?)
    }

    fn create_window(&self, pd: Id, kind: WindowKind) -> Result<NewWindow> {
        F::create_window(self.card(), pd, kind)
    }

    fn open_xrc_domain(&self, shared: Option<i32>) -> Result<Owned<dyn Object>> {
        F::open_xrc_domain(self.card(), shared)
    }

    fn open_xrc_receiver(&self, domain: Id, existing: Option<Qpn>) -> Result<Owned<dyn QpObject>> {
        F::open_xrc_receiver(self.card(), domain, existing)
    }

    fn service(&self) -> Result<()> {
        self.card.service()
    }

    fn deliver_to(&self, inbox: Option<&'static dyn Inbox>) {
        let mut management = self.card.management.lock(self.card.function.clock());
        management.iter_mut().for_each(|management| management.deliver_to(inbox));
    }

    fn neighbour(&self, path: &Path, ask: bool) -> Result<Option<Path>> {
        let Some((_, roce)) = self.card.roce(path.port) else { return Ok(Some(*path)) };
        roce.known_hop(path, &|addresses| self.card.station(path.port, addresses, ask))
    }

    fn next_event(&self) -> Result<Option<Event>> {
        self.card.next_event()
    }

    fn wait_for_event(&self, timeout: Duration) -> Result<()> {
        self.card.wait(timeout, &|backlog| !backlog.is_empty());
        Ok(())
    }

    fn has_event(&self) -> bool {
        self.card.try_drained(|queue| !queue.backlog.is_empty()).unwrap_or(true)
    }

    fn sleep(&self, timeout: Duration) {
        self.card.wait(timeout, &|_| false);
    }

    fn firmware(&self) -> Option<&dyn Any> {
        Some(&self.card.state)
    }

    fn shut_down(&self) -> Result<()> {
        self.card.function.release(self.close().is_ok())
    }
}
