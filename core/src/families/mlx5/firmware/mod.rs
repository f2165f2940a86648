//! The control path when we own the card: every verb is a firmware command.

mod bring_up;
mod call;
mod card;
mod commands;
mod cq;
mod ethernet;
mod event_ring;
mod events;
mod function;
mod keys;
mod link;
mod management;
mod parking;
mod pool;
mod port;
mod qp;
mod qp_context;
pub mod raw;
mod slots;
mod srq;
mod survey;

use core::any::Any;
use core::time::Duration;

pub(super) use bring_up::{measure, open};
use card::{Card, Counted, Kind};
use function::Function;
pub(super) use keys::Region;
pub(super) use qp::Qp;

use super::layout::{CLOCK, Opcode};
use super::queues::address_vector;
use crate::backend::manager::Inbox;
use crate::backend::read_clock;
use crate::backend::{
    AnyQp, Control, CqSpec, Id, MrSpec, NewAddress, NewCq, NewMr, NewQp, NewSrq, NewWindow, Object,
    Owned, Private, QpObject, QpSpec, SrqSpec,
};
use crate::driver::events::EventSource;
use crate::driver::receivers::{Numbering, require_private};
use crate::{Event, GidEntry, Path, PortInfo, Qpn, Result, Ticks, WindowKind};

const PD: Kind = (Opcode::ALLOC_PD, Opcode::DEALLOC_PD, Some(Counted::Pds));
const XRC_DOMAIN: Kind = (Opcode::ALLOC_XRCD, Opcode::DEALLOC_XRCD, Some(Counted::XrcDomains));

/// An open card. The card goes first, because it refers to the function.
pub struct Firmware {
    card: Private<Card>,
    _function: Private<Function>,
}

impl Firmware {
    fn card(&self) -> &'static Card {
        // SAFETY: the box never moves its value, and every object is dropped before the device.
        unsafe { Private::as_ptr(&self.card).as_ref() }
    }

    /// Creates an object that is nothing but its number.
    fn create(&self, kind: Kind) -> Result<Owned<dyn Object>> {
        Ok(self.card.own(self.card().create(kind, kind.0.plain())?)?.into())
    }
}

impl Drop for Firmware {
    /// The driver's own objects go after the card has stopped, and before what they refer to.
    fn drop(&mut self) {
        _ = self.card.state().commands.release(false);
        *self.card.link.lock(self.card.function.clock()) = None;
    }
}

// SAFETY: each object owns its rings, and `destroy` succeeds only once the firmware has given the
// object back or the card has been stopped.
unsafe impl Control for Firmware {
    fn port(&self, _port: u8) -> Result<PortInfo> {
        self.card.port()
    }

    fn max_message_bytes(&self) -> u32 {
        self.card.survey.max_message_bytes()
    }

    fn gid(&self, _port: u8, index: u16) -> Result<Option<GidEntry>> {
        self.card.gid(index)
    }

    fn pkey(&self, _port: u8, index: u16) -> Result<u16> {
        self.card.pkey(index)
    }

    fn read_clock(&self) -> Result<Ticks> {
        self.card.function.running().and_then(|()| read_clock(self.card.function.registers, CLOCK))
    }

    fn create_pd(&self) -> Result<Owned<dyn Object>> {
        self.create(PD)
    }

    unsafe fn register(&self, spec: &MrSpec) -> Result<NewMr> {
        // SAFETY: the caller's duty is the same.
        unsafe { keys::register(self.card(), spec) }
    }

    /// Every CQE has a timestamp.
    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq> {
        cq::create(self.card(), spec.capacity)
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<NewQp> {
        let role = if spec.is_qp1 { qp::Role::General } else { qp::Role::User(spec.service) };
        let qp = self.card.own(Qp::new(self.card(), role, spec)?)?;
        // SAFETY: the object owns the memory and the register, and outlives the rings.
        let rings = unsafe { qp.rings() }?;
        Ok(NewQp { key: qp.id().number, object: AnyQp::Mlx5(qp), rings })
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq> {
        let (srq, ring) = srq::Srq::new(self.card(), spec)?;
        Ok(NewSrq { sges: srq.sges(), object: self.card.own(srq)?.into(), ring })
    }

    fn create_address(&self, _pd: Id, path: &Path) -> Result<NewAddress> {
        let (path, kind) = self.card.resolve(path)?;
        Ok(NewAddress { object: None, vector: address_vector(&path, kind)? })
    }

    fn create_window(&self, pd: Id, kind: WindowKind) -> Result<NewWindow> {
        keys::create_window(self.card(), pd, kind)
    }

    fn open_xrc_domain(&self, shared: Option<i32>) -> Result<Owned<dyn Object>> {
        require_private(shared).and_then(|()| self.create(XRC_DOMAIN))
    }

    fn open_xrc_receiver(&self, domain: Id, existing: Option<Qpn>) -> Result<Owned<dyn QpObject>> {
        let (card, bits) = (self.card(), Counted::Qps.place_bits(&self.card.survey.profile));
        let numbering = Numbering { bits, used: 0..1 << bits };
        card.receivers.open(card.function.services(), numbering, (domain, existing), || {
            Qp::receiver(card, domain.number)
        })
    }

    fn service(&self) -> Result<()> {
        self.card.service()
    }

    fn deliver_to(&self, inbox: Option<&'static dyn Inbox>) {
        let mut link = self.card.link.lock(self.card.function.clock());
        link.iter_mut().for_each(|link| link.deliver_to(inbox));
    }

    fn neighbour(&self, path: &Path, ask: bool) -> Result<Option<Path>> {
        let Some(roce) = &self.card.survey.roce else { return Ok(Some(*path)) };
        roce.known_hop(path, &|addresses| self.card.station(addresses, ask))
    }

    fn next_event(&self) -> Result<Option<Event>> {
        let check = || self.card.function.check();
        self.card.try_drained(|queue| queue.backlog.pop(check())).unwrap_or(Ok(None))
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
        Some(&*self.card)
    }

    fn shut_down(&self) -> Result<()> {
        let is_closed = bring_up::close(&self.card).is_ok();
        self.card.state().commands.release(is_closed)
    }
}
