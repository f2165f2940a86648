//! The control path when we own the card: every verb is a firmware command.

mod bring_up;
mod card;
mod commands;
mod ethernet;
mod events;
mod function;
mod interrupt;
mod keys;
mod pages;
mod qp;
mod quarantine;
mod queues;
pub mod raw;
mod registry;
mod requests;
mod ring;
mod store;
mod survey;

use core::any::Any;
use core::time::Duration;

pub(super) use bring_up::{measure, open};
use card::Card;
use function::Function;
pub(super) use keys::Key;
pub(super) use qp::Qp;
pub(super) use survey::OTHER_GENERATION;

use super::layout::{IdRequest, LinkState, PhyState, RequestKind};
use crate::backend::{
    Control, CqSpec, Id, MrSpec, NewAddress, NewCq, NewMr, NewQp, NewSrq, NewWindow, Object, Owned,
    Private, QpSpec, SrqSpec,
};
use crate::driver::events::EventCounts;
use crate::driver::roce::DEFAULT_PKEY;
use crate::{Event, GidEntry, Path, PortInfo, PortState, Result, WindowKind};

const MAX_MESSAGE_BYTES: u32 = 1 << 30;

/// An open card. The card goes first, because it refers to the others.
pub struct Firmware {
    card: Private<Card>,
    _cq_events: Private<EventCounts>,
    _function: Private<Function>,
}

impl Firmware {
    fn card(&self) -> &'static Card {
        // SAFETY: the box never moves its value, and every object is dropped before the device.
        unsafe { Private::as_ptr(&self.card).as_ref() }
    }
}

// SAFETY: each object owns its rings, and `destroy` succeeds only once the firmware has given the
// object back or the card has been stopped.
unsafe impl Control for Firmware {
    fn port(&self, _port: u8) -> Result<PortInfo> {
        let request = IdRequest::ZERO.with(IdRequest::ID, self.card.port.into());
        let link: PhyState = self.card.state().requests.ask(RequestKind::PORT_PHY_QCFG, request)?;
        let mut info = self.card.roce.info();
        if link.get(PhyState::LINK) == LinkState::UP {
            // The firmware gives the whole link's speed.
            (info.state, info.lanes, info.lane_mbps) =
                (PortState::Active, 1, 100 * u32::from(link.get(PhyState::SPEED)));
        }
        info.max_message_bytes = MAX_MESSAGE_BYTES;
        Ok(info)
    }

    fn max_message_bytes(&self) -> u32 {
        MAX_MESSAGE_BYTES
    }

    fn gid(&self, _port: u8, index: u16) -> Result<Option<GidEntry>> {
        Ok(self.card.roce.gid(index))
    }

    fn pkey(&self, _port: u8, _index: u16) -> Result<u16> {
        Ok(DEFAULT_PKEY)
    }

    fn create_pd(&self) -> Result<Owned<dyn Object>> {
        Ok(self.card.own(keys::Number::take(self.card(), |state| &mut state.pds)?)?.into())
    }

    unsafe fn register(&self, spec: &MrSpec) -> Result<NewMr> {
        // SAFETY: the caller's duty is the same.
        unsafe { keys::register(self.card(), spec) }
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq> {
        queues::create_cq(self.card(), spec.capacity)
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<NewQp> {
        qp::create(self.card(), spec)
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq> {
        queues::create_srq(self.card(), spec)
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        keys::create_address(self.card(), pd, path)
    }

    fn create_window(&self, pd: Id, kind: WindowKind) -> Result<NewWindow> {
        keys::create_window(self.card(), pd, kind)
    }

    fn service(&self) -> Result<()> {
        self.card.service()
    }

    fn neighbour(&self, path: &Path, ask: bool) -> Result<Option<Path>> {
        self.card.roce.known_hop(path, &|addresses| self.card.station(addresses, ask))
    }

    fn next_event(&self) -> Result<Option<Event>> {
        self.card.try_drained(|backlog| backlog.pop(self.card.function.check())).unwrap_or(Ok(None))
    }

    fn wait_for_event(&self, timeout: Duration) -> Result<()> {
        self.card.wait(timeout, &|backlog| !backlog.is_empty());
        Ok(())
    }

    fn has_event(&self) -> bool {
        self.card.try_drained(|backlog| !backlog.is_empty()).unwrap_or(true)
    }

    fn sleep(&self, timeout: Duration) {
        self.card.wait(timeout, &|_| false);
    }

    fn watch_interval(&self) -> Duration {
        card::WATCH_INTERVAL
    }

    fn firmware(&self) -> Option<&dyn Any> {
        Some(&*self.card)
    }

    fn shut_down(&self) -> Result<()> {
        bring_up::close(&self.card)
    }
}
