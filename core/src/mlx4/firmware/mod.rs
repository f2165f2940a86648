//! The control path when we own the card: every verb is a firmware command.

mod bring_up;
mod card;
mod cq;
mod events;
mod keys;
mod management;
mod plan;
mod qp;
mod qp_context;
mod srq;
mod xrc;

use core::time::Duration;

pub(crate) use bring_up::measure;
use card::Card;
use plan::Kind;

use super::layout::PCI_VENDOR;
use super::queues::address_vector;
use crate::backend::{
    Control, CqSpec, Id, MrSpec, NewAddress, NewCq, NewMr, NewQp, NewSrq, NewWindow, Object, Owned,
    Private, QpObject, QpSpec, SrqSpec,
};
use crate::mellanox::function::Function;
use crate::mellanox::management::Agent;
use crate::open::{Driver, Match};
use crate::{Event, GidEntry, LinkLayer, Path, PortInfo, Qpn, Result, WindowKind};

pub(crate) const DRIVER: Driver = Driver { identify, open: bring_up::open };

const ETHERNET_ONLY: &str = "an Ethernet-only ConnectX";

fn identify(vendor: u16, device: u16) -> Option<Match> {
    match Some(device).filter(|_| vendor == PCI_VENDOR)? {
        0x1002 | 0x1004 => Some(Match::Refuses("a ConnectX virtual function")),
        0x6368 | 0x6750 | 0x6372 | 0x675a | 0x6764 | 0x676e | 0x6778 => {
            Some(Match::Refuses(ETHERNET_ONLY))
        }
        0x6340 | 0x634a | 0x6354 | 0x6732 | 0x673c | 0x6746 | 0x1000..=0x1010 => {
            Some(Match::Drives)
        }
        _ => None,
    }
}

/// An open card. The card goes first, because it refers to its function.
struct Firmware {
    card: Private<Card>,
    _function: Private<Function>,
}

impl Firmware {
    fn card(&self) -> &'static Card {
        // SAFETY: the box never moves its value, and every object is dropped before the device.
        unsafe { Private::as_ptr(&self.card).as_ref() }
    }

    fn ask<T>(&self, port: u8, question: impl FnOnce(&mut Agent<'_>) -> Result<T>) -> Result<T> {
        question(&mut Agent { commands: &mut self.card.state().commands, port })
    }
}

// SAFETY: each object owns its rings, and `destroy` succeeds only once the firmware has given the
// object back or the card has been stopped.
unsafe impl Control for Firmware {
    fn port(&self, port: u8) -> Result<PortInfo> {
        let mut info = self.ask(port, |agent| agent.port_info())?;
        let tables = self.card.plan.port(port)?;
        (info.gids, info.pkeys) = (tables.gids, tables.pkeys);
        info.max_message_bytes = 1 << self.card.plan.log_max_message;
        Ok(info)
    }

    fn gid(&self, port: u8, index: u16) -> Result<Option<GidEntry>> {
        self.ask(port, |agent| agent.gid(index))
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.ask(port, |agent| agent.pkey(index))
    }

    fn create_pd(&self) -> Result<Owned<dyn Object>> {
        Ok(self.card.own(self.card().number(Kind::Pd)?)?.into())
    }

    unsafe fn register(&self, spec: &MrSpec) -> Result<NewMr> {
        // SAFETY: the caller's duty is the same.
        unsafe { keys::register(self.card(), spec) }
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq> {
        let (cq, ring) = cq::Cq::new(self.card(), spec.capacity)?;
        Ok(NewCq { object: self.card.own(cq)?.into(), ring })
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<NewQp> {
        let (qp, rings) = qp::Qp::new(self.card(), spec, 0)?;
        Ok(NewQp { key: qp.id().number, object: self.card.own(qp)?.into(), rings })
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq> {
        srq::create(self.card(), spec)
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        let path = Path { rate: self.card.plan.rate(path.rate), ..*path };
        Ok(NewAddress {
            object: None,
            vector: address_vector(pd.number, &path, LinkLayer::InfiniBand)?,
        })
    }

    fn create_window(&self, pd: Id, kind: WindowKind) -> Result<NewWindow> {
        keys::create_window(self.card(), pd, kind)
    }

    fn open_xrc_domain(&self, shared: Option<i32>) -> Result<Owned<dyn Object>> {
        xrc::open_domain(self.card(), shared)
    }

    fn open_xrc_receiver(&self, domain: Id, existing: Option<Qpn>) -> Result<Owned<dyn QpObject>> {
        xrc::open_receiver(self.card(), domain, existing)
    }

    fn service(&self) -> Result<()> {
        self.card.service()
    }

    fn next_event(&self) -> Result<Option<Event>> {
        self.card.next_event()
    }

    fn wait_for_event(&self, timeout: Duration) -> Result<()> {
        self.card.wait(timeout, &|backlog| !backlog.is_empty());
        Ok(())
    }

    fn shut_down(&self) -> Result<()> {
        self.card.function.release(bring_up::close(&self.card).is_ok())
    }
}
