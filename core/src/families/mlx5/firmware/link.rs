//! The driver's own objects, and the traffic that it answers itself: management datagrams on
//! InfiniBand, and neighbours' questions on Ethernet.

use super::card::{Card, Handle};
use super::cq::Cq;
use super::ethernet::Ethernet;
use super::keys::Key;
use super::management::Management;
use super::srq::Srq;
use super::survey::Survey;
use super::{PD, XRC_DOMAIN};
use crate::backend::manager::Inbox;
use crate::backend::{DmaBuffer, Object, Private, SrqSpec};
use crate::driver::events::EventSource;
use crate::driver::pages::Pages;
use crate::driver::roce::Mac;
use crate::families::mlx5::CompletionRing;
use crate::families::mlx5::layout::{Cqe, PAGE_BYTES};
use crate::hal::Interrupt;
use crate::queue::Completes;
use crate::{Access, Features, Gid, Lkey, Notify, Result};

/// Enough for either kind of traffic.
const COMPLETIONS: u32 = 31;

enum Traffic {
    Mads(Private<Management>),
    Frames(Private<Ethernet>),
}

/// Registered memory whose addresses count from zero.
#[derive(Clone, Copy)]
pub struct Buffers<'a> {
    pub memory: &'a DmaBuffer,
    pub key: Lkey,
}

/// Here and in `Resources`, each field is destroyed before those after it, which it uses.
pub struct Link {
    traffic: Traffic,
    own: Private<Resources>,
}

/// What either kind of traffic needs.
struct Resources {
    _xrc: Option<(Srq, Handle)>,
    ring: CompletionRing,
    is_armed: bool,
    cq: Cq,
    key: Key,
    buffers: DmaBuffer,
    _pd: Handle,
}

impl Resources {
    #[inline(never)]
    fn new(card: &'static Card) -> Result<Private<Self>> {
        let survey = &*card.survey;
        let pd = card.create(PD, PD.0.plain())?;
        let buffers = card.function.dma().pages(Link::buffer_bytes(survey))?;
        let key = Pages::of_ring(&buffers, |pages| {
            Key::region(card, pd.number, (0, buffers.size()), Access::LOCAL_WRITE, pages)
        })?;
        let mut cq = Cq::new(card, COMPLETIONS)?;
        let (cqn, first) = (cq.handle.number, survey.profile.first_index);
        // SAFETY: the card owns the context, and this value the buffer and the record.
        let ring =
            unsafe { card.context.own_cq_ring(cqn, &cq.rings.get_mut().0, &cq.record, first) };
        {
            let own = &mut card.state().own;
            (own.pd, own.cq) = (pd.number, cqn);
        }
        let xrc = survey.features().contains(Features::XRC).then(|| placeholders(card, &pd, &cq));
        let _xrc = xrc.transpose()?;
        card.function.private().boxed(Self {
            _xrc,
            ring,
            is_armed: false,
            cq,
            key,
            buffers,
            _pd: pd,
        })
    }
}

impl Link {
    fn buffer_bytes(survey: &Survey) -> usize {
        match survey.is_ethernet() {
            true => Ethernet::buffer_bytes(survey.profile.ethernet_mtu),
            false => Management::BUFFER_BYTES,
        }
    }

    /// The most that one takes: its blocks of DMA memory, and its private allocations.
    pub fn allocations(survey: &Survey) -> ([usize; 6], [usize; 4]) {
        /// What the context keeps for one page of doorbell records.
        const RECORDS: usize = 12 * size_of::<usize>();
        let traffic = size_of::<Management>().max(size_of::<Ethernet>());
        // The CQ, the XRC SRQ, the doorbell records and two work queues each fit a page.
        let dma = [
            Self::buffer_bytes(survey),
            PAGE_BYTES,
            PAGE_BYTES,
            PAGE_BYTES,
            PAGE_BYTES,
            PAGE_BYTES,
        ];
        (dma, [size_of::<Resources>(), traffic, RECORDS, RECORDS])
    }

    /// Creates everything, and lets nothing in yet.
    pub fn new(card: &'static Card) -> Result<Self> {
        let own = Resources::new(card)?;
        let buffers = Buffers { memory: &own.buffers, key: Lkey(own.key.1) };
        // SAFETY: the buffers have the size that each asks for, and outlive it.
        let traffic = unsafe {
            match &card.survey.roce {
                Some(roce) => Traffic::Frames(Ethernet::new(card, roce, buffers)?),
                None => Traffic::Mads(Management::new(card, buffers)?),
            }
        };
        Ok(Self { traffic, own })
    }

    /// Opens the port.
    pub fn start(&mut self, card: &Card) -> Result<()> {
        match &mut self.traffic {
            Traffic::Mads(management) => management.start(&mut card.state().commands),
            Traffic::Frames(ethernet) => ethernet.start(card),
        }
    }

    /// Undoes what dropping it would not.
    pub fn stop(&self, card: &Card) -> Result<()> {
        match &self.traffic {
            Traffic::Mads(management) => management.stop(&mut card.state().commands),
            Traffic::Frames(ethernet) => ethernet.stop(card),
        }
    }

    /// Handles what has come, up to one ring of it.
    pub fn serve(&mut self, card: &Card) -> Result<()> {
        let interrupts = card.try_drained(|queue| queue.interrupt == Interrupt::MsiX);
        let (own, mut left) = (&mut *self.own, COMPLETIONS + 1);
        let cqes: &mut dyn FnMut() -> Option<Cqe> = &mut || {
            left = left.checked_sub(1)?;
            own.ring.pop(|cqe| cqe.copy())
        };
        match &mut self.traffic {
            Traffic::Frames(ethernet) => ethernet.serve(cqes)?,
            Traffic::Mads(management) => {
                if let Some(mut state) = card.state.try_lock() {
                    management.serve(card, &mut state.commands, cqes)?;
                }
            }
        }
        let events = card.cq_events.take(own.cq.place())?;
        own.ring.count_events(events);
        own.is_armed &= events == 0;
        // A request then wakes whoever waits; so does one that came before the arming.
        if interrupts == Some(true) && !core::mem::replace(&mut own.is_armed, true) {
            own.ring.arm(Notify::Any);
        }
        Ok(())
    }

    pub fn deliver_to(&mut self, inbox: Option<&'static dyn Inbox>) {
        if let Traffic::Mads(management) = &mut self.traffic {
            management.deliver_to(inbox);
        }
    }

    /// As [`Ethernet::station`].
    pub fn station(&mut self, addresses: &[Gid; 2], ask: bool) -> Option<Mac> {
        let Traffic::Frames(ethernet) = &mut self.traffic else { return None };
        ethernet.station(addresses, ask)
    }
}

/// The XRC SRQ and its domain that [`Own`](super::card::Own) names, as in Linux's `mlx5_ib_dev_res_init`.
#[inline(never)]
fn placeholders(card: &'static Card, pd: &Handle, cq: &Cq) -> Result<(Srq, Handle)> {
    let domain = card.create(XRC_DOMAIN, XRC_DOMAIN.0.plain())?;
    let spec = SrqSpec { pd: pd.id(), depth: 1, sges: 1, xrc: Some((domain.id(), cq.id())) };
    let (srq, _) = Srq::new(card, &spec)?;
    let own = &mut card.state().own;
    (own.xrc_domain, own.xrc_srq) = (domain.number, srq.id().number);
    Ok((srq, domain))
}
