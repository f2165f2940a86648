//! QP0 and QP1 of each port, through which managers reach the firmware's agents.

use core::marker::PhantomData;

use super::Family;
use super::card::{Card, Mapped};
use super::cq::Cq;
use super::plan::{Kind, MAX_PORTS, Plan};
use super::qp::{Qp, Role};
use crate::backend::manager::Inbox;
use crate::backend::{
    CompletionRing, CqSpec, DmaBuffer, Owned, Private, QpRings, RecvRing, SendRing, Service,
    Transition,
};
use crate::driver::events::EventSource;
use crate::families::dispatch;
use crate::families::hcr::commands::Commands;
use crate::families::hcr::management::MadIfc;
use crate::hal::Region;
use crate::mad::{
    BUFFER_BYTES, BUFFERS, GENERAL_QKEY, MadCqe, MadQueue, MadRings, Outcome, Packet,
};
use crate::queue::{Completes, FIRST, Ring};
use crate::sync::Relaxed;
use crate::types::Sge;
use crate::{Access, Event, Notify, Psn, QpAttributes, QpState, Qpn, Result};

const QPS_PER_PORT: usize = 2;

struct SpecialQp<F: Family> {
    port: u8,
    rings: Rings<F>,
    queue: MadQueue,
    /// Whether it is ready to send. If not, it waits to be started.
    running: bool,
    qp: Qp<F>,
}

struct Rings<F> {
    send: SendRing,
    recv: RecvRing,
    /// How many sends and receives have been posted, as their rings count.
    sent: u32,
    offered: u32,
    family: PhantomData<F>,
}

/// It is dropped only after [`stop`](Self::stop), or once the card has been stopped.
pub struct Management<F: Family> {
    card: &'static Card<F>,
    qps: heapless::Vec<Private<SpecialQp<F>>, { QPS_PER_PORT * MAX_PORTS }>,
    ring: CompletionRing,
    armed: bool,
    cq: Owned<Cq<F>>,
    _region: Mapped<F>,
    _buffers: DmaBuffer,
}

/// How many special queue pairs there are.
pub fn count(plan: &Plan) -> usize {
    QPS_PER_PORT * plan.ports.len()
}

/// The capacity of their completion queue.
pub fn completions(plan: &Plan) -> u32 {
    count(plan) as u32 * BUFFERS
}

impl<F: Family> Management<F> {
    pub fn buffer_bytes(plan: &Plan) -> usize {
        completions(plan) as usize * BUFFER_BYTES
    }

    pub fn private_bytes(plan: &Plan) -> usize {
        count(plan) * Region::footprint(size_of::<SpecialQp<F>>())
            + Region::footprint(size_of::<Cq<F>>())
            + Region::footprint(size_of::<Self>())
    }

    /// Makes everything, and leaves the queue pairs in the reset state.
    #[inline(never)]
    pub fn new(card: &'static Card<F>) -> Result<Private<Self>> {
        let (plan, private) = (&*card.plan, card.function.private());
        let buffers = card.function.dma().pages(Self::buffer_bytes(plan))?;
        let key = card.reserved(plan.own(Kind::Key));
        let region = card.map(&buffers, Some(key), plan.own(Kind::Pd), Access::LOCAL_WRITE)?;
        let (cq, ring) =
            Cq::new(card.reserved(plan.own(Kind::Cq)), &CqSpec::plain(completions(plan)))?;
        let cq = card.own(cq)?;

        let spec = plan.own_qp(Service::Reliable, plan.own(Kind::Cq), F::SPECIAL_SIZES);
        let mut qps = heapless::Vec::new();
        for index in 0..count(plan) {
            let (port_index, general) = (index / QPS_PER_PORT, index % QPS_PER_PORT);
            let number = plan.special_qps() + (general * MAX_PORTS + port_index) as u32;
            let role = if general == 0 { Role::Subnet } else { Role::General };
            let first = index * BUFFERS as usize * BUFFER_BYTES;
            // SAFETY: the region has room for every QP's buffers, and outlives the QPs.
            let queue =
                unsafe { MadQueue::new(Qpn(general as u32), buffers.cpu(), first, region.key()) };
            let made = Qp::new(card.reserved(number), role, &spec);
            _ = qps.push(SpecialQp::boxed(card, made, port_index as u8 + 1, queue)?);
        }
        let ring = ring.ring;
        private.boxed(Self {
            card,
            qps,
            ring,
            armed: false,
            cq,
            _region: region,
            _buffers: buffers,
        })
    }

    /// Starts each queue pair that is not running.
    pub fn start(&mut self, commands: &mut Commands) -> Result<()> {
        self.qps.iter_mut().filter(|qp| !qp.running).try_for_each(|qp| qp.start(commands))
    }

    pub fn deliver_to(&mut self, inbox: Option<&'static dyn Inbox>) {
        let general = self.qps.iter_mut().filter(|special| special.qp.role == Role::General);
        general.for_each(|special| special.queue.inbox = inbox);
    }

    pub fn stop(&self) -> Result<()> {
        self.qps
            .iter()
            .try_for_each(|special| special.qp.reset(&mut self.card.state().commands))?;
        self.cq.close()
    }

    /// Handles what has come, up to one ring of it.
    fn serve(&mut self, commands: &mut Commands) -> Result<()> {
        for _ in 0..=completions(&self.card.plan) {
            let Some(cqe) = F::next_mad_cqe(&mut self.ring) else {
                // None of a failed queue pair's completions is left, so it can begin again.
                return self.start(commands);
            };
            let mut running = self.qps.iter_mut().filter(|special| special.running);
            if let Some(special) = running.find(|special| special.qp.qpn() == cqe.qpn) {
                special.complete(self.card, commands, &cqe)?;
            }
        }
        Ok(())
    }
}

impl<F: Family> SpecialQp<F> {
    /// Unpacks the result here, so that its copies are not on the stack while a queue pair is made.
    #[inline(never)]
    fn boxed(
        card: &Card<F>,
        made: Result<(Qp<F>, QpRings)>,
        port: u8,
        queue: MadQueue,
    ) -> Result<Private<Self>> {
        let (qp, rings) = made?;
        let (send, recv) = (rings.send, rings.recv);
        let rings = Rings { send, recv, sent: FIRST, offered: FIRST, family: PhantomData };
        card.function.private().boxed(Self { port, rings, queue, running: false, qp })
    }

    fn start(&mut self, commands: &mut Commands) -> Result<()> {
        self.qp.reset(commands)?;
        self.rings.reset();

        let qkey = if self.qp.role == Role::General { GENERAL_QKEY } else { 0 };
        let mut from = QpState::Reset;
        for to in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            let changes = &match to {
                QpState::Init => QpAttributes::new().port(self.port).pkey_index(0).qkey(qkey),
                QpState::ReadyToSend => QpAttributes::new().send_psn(Psn(0)),
                _ => QpAttributes::new(),
            };
            self.qp.step(commands, &Transition { from, to, changes, all: changes })?;
            from = to;
        }
        self.running = true;
        self.queue.start(&mut self.rings);
        Ok(())
    }

    fn complete(&mut self, card: &Card<F>, commands: &mut Commands, cqe: &MadCqe) -> Result<()> {
        let port = self.port;
        let tell = &mut |event| card.drained(|queue| queue.backlog.push(Event::Port(port, event)));
        match self.queue.complete(&mut self.rings, &mut MadIfc { commands, port }, cqe, tell)? {
            Outcome::Handled => {}
            Outcome::Refused => {
                if let Some(count) = card.refused_mads.get(usize::from(port) - 1) {
                    count.fetch_add(1, Relaxed);
                }
            }
            Outcome::Failed => {
                self.qp.reset(commands)?;
                self.running = false;
            }
        }
        Ok(())
    }
}

impl<F> Rings<F> {
    fn reset(&mut self) {
        dispatch!(SendRing, &mut self.send, ring => ring.reset());
        dispatch!(RecvRing, &mut self.recv, ring => ring.reset());
        (self.sent, self.offered) = (FIRST, FIRST);
    }
}

impl<F: Family> MadRings for Rings<F> {
    const SENDS_HEADERS: bool = true;

    unsafe fn post_recv(&mut self, sge: Sge) {
        let sequence = self.offered;
        self.offered = sequence.wrapping_add(1);
        dispatch!(RecvRing, &mut self.recv, ring => {
            ring.open(sequence, 1);
            // SAFETY: the ring has room for every buffer, and this is the card's until it completes.
            unsafe { ring.post_receive(sequence, sge) }
        });
    }

    unsafe fn post_send(&mut self, packet: &Packet<'_>) {
        // SAFETY: the ring has the special sizes, and the caller vouches for the rest.
        unsafe { F::post_packet(&mut self.send, self.sent, packet) };
        self.sent = self.sent.wrapping_add(1);
    }
}

impl<F: Family> Card<F> {
    /// Checks the card's health and answers MADs. It never waits for a lock: what it cannot do
    /// now is left for the next call.
    pub fn service(&self) -> Result<()> {
        self.function.check()?;
        let Some(mut management) = self.management.try_lock() else { return Ok(()) };
        let Some(management) = management.as_deref_mut() else { return Ok(()) };
        let interrupts = self.try_drained(|queue| queue.interrupt != crate::hal::Interrupt::None);
        if let Some(mut state) = self.state.try_lock() {
            management.serve(&mut state.commands)?;
        }
        let events = self.cq_events.take(self.plan.own(Kind::Cq))?;
        management.armed &= events == 0;
        dispatch!(CompletionRing, &mut management.ring, ring => {
            ring.count_events(events);
            // A request then wakes whoever waits; so does one that came before the arming.
            if interrupts == Some(true) && !management.armed {
                ring.arm(Notify::Any);
                management.armed = true;
            }
        });
        Ok(())
    }
}
