//! QP0 and QP1 of each port, through which managers reach the firmware's agents.
//!
//! An Ethernet port has no QP0. In its place is a queue pair for [`Frames`].

use core::marker::PhantomData;

use super::Family;
use super::card::{Card, Mapped};
use super::cq::Cq;
use super::ethernet::Frames;
use super::plan::{Kind, MAX_PORTS, Plan};
use super::qp::{Qp, Role};
use crate::backend::manager::Inbox;
use crate::backend::{
    CompletionRing, CqSpec, DmaBuffer, Owned, Private, QpRings, RecvRing, SendRing, Service,
    Transition,
};
use crate::driver::events::EventSource;
use crate::driver::roce::Mac;
use crate::families::dispatch;
use crate::families::hcr::commands::Commands;
use crate::families::hcr::layout::Opcode;
use crate::families::hcr::management::MadIfc;
use crate::hal::Region;
use crate::mad::{
    BUFFER_BYTES, BUFFERS, GENERAL_QKEY, MadCqe, MadQueue, MadRings, Outcome, Packet,
};
use crate::queue::{Action, Completes, FIRST, Payload, Ring, Work};
use crate::sync::Relaxed;
use crate::types::Sge;
use crate::{
    Access, Event, Gid, Notify, PortEvent, Psn, QpAttributes, QpSizes, QpState, Qpn, Result,
};

const QPS_PER_PORT: usize = 2;

struct SpecialQp<F: Family> {
    port: u8,
    rings: Rings<F>,
    traffic: Traffic,
    /// Whether it is ready to send. If not, it waits to be started.
    running: bool,
    qp: Qp<F>,
}

enum Traffic {
    Mads(MadQueue),
    Frames(Private<Frames>),
}

pub struct Rings<F> {
    send: SendRing,
    recv: RecvRing,
    /// How many sends and receives have been posted, as their rings count.
    sent: u32,
    pub offered: u32,
    family: PhantomData<F>,
}

/// It is dropped only after [`stop`](Self::stop), or once the card has been stopped.
pub struct Management<F: Family> {
    card: &'static Card<F>,
    qps: heapless::Vec<Private<SpecialQp<F>>, { QPS_PER_PORT * MAX_PORTS }>,
    ring: CompletionRing,
    armed: bool,
    cq: Owned<Cq<F>>,
    region: Mapped<F>,
    buffers: DmaBuffer,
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
        let sink = plan.ethernet.as_ref().map_or(0, |it| it.longest_frame.into());
        completions(plan) as usize * BUFFER_BYTES + sink
    }

    pub fn private_bytes(plan: &Plan) -> usize {
        count(plan) * Region::footprint(size_of::<SpecialQp<F>>())
            + plan.ports.iter().filter(|it| it.is_ethernet).count()
                * Region::footprint(size_of::<Frames>())
            + Region::footprint(size_of::<Cq<F>>())
            + Region::footprint(size_of::<Self>())
    }

    /// Makes all but the queue pairs.
    #[inline(never)]
    pub fn new(card: &'static Card<F>) -> Result<Private<Self>> {
        let (plan, private) = (&*card.plan, card.function.private());
        let buffers = card.function.dma().pages(Self::buffer_bytes(plan))?;
        let key = card.reserved(plan.own(Kind::Key));
        let region = card.map(&buffers, Some(key), plan.own(Kind::Pd), Access::LOCAL_WRITE)?;
        let (cq, ring) =
            Cq::new(card.reserved(plan.own(Kind::Cq)), &CqSpec::plain(completions(plan)))?;
        let (cq, ring, qps) = (card.own(cq)?, ring.ring, heapless::Vec::new());
        private.boxed(Self { card, qps, ring, armed: false, cq, region, buffers })
    }

    /// Makes the queue pairs, in the reset state. It is a step of its own to save stack.
    #[inline(never)]
    pub fn add_qps(&mut self) -> Result<()> {
        let Self { card, qps, region, buffers, .. } = self;
        let (plan, private) = (&*card.plan, card.function.private());
        let mut spec = plan.own_qp(Service::Reliable, plan.own(Kind::Cq), F::SPECIAL_SIZES);
        for index in 0..count(plan) {
            let (port, general) = ((index / QPS_PER_PORT) as u8 + 1, index % QPS_PER_PORT);
            let (first, roce) = (index * BUFFERS as usize * BUFFER_BYTES, card.roce(port));
            let (role, number, traffic) = match roce.filter(|_| general == 0) {
                Some((ports, roce)) => {
                    let address = (completions(plan) as usize * BUFFER_BYTES) as u64;
                    let sink = Sge { address, len: ports.longest_frame.into(), lkey: region.key() };
                    // SAFETY: the region has room for every QP's buffers and the sink, and outlives the QPs.
                    let frames =
                        private.boxed(unsafe { Frames::new(roce, buffers.cpu(), first, sink) })?;
                    (Role::Frames, plan.frames_qp(port), Traffic::Frames(frames))
                }
                None => {
                    // SAFETY: as above.
                    let mut queue = unsafe {
                        MadQueue::new(Qpn(general as u32), buffers.cpu(), first, region.key())
                    };
                    queue.has_agent = roce.is_none();
                    let number =
                        plan.special_qps() + (general * MAX_PORTS) as u32 + u32::from(port) - 1;
                    (
                        if general == 0 { Role::Subnet } else { Role::General },
                        number,
                        Traffic::Mads(queue),
                    )
                }
            };
            spec.sizes =
                QpSizes { recv_sges: 1 + u32::from(role == Role::Frames), ..F::SPECIAL_SIZES };
            let made = Qp::new(card.reserved(number), role, &spec);
            _ = qps.push(SpecialQp::boxed(card, made, port, traffic)?);
        }
        Ok(())
    }

    /// Starts each queue pair that is not running. `again`, it also enables the port of such a QP0.
    pub fn start(&mut self, commands: &mut Commands, again: bool) -> Result<()> {
        let Card { family, plan, .. } = self.card;
        self.qps.iter_mut().filter(|special| !special.running).try_for_each(|special| {
            special.start(commands)?;
            let was_closed = again && special.qp.role == Role::Subnet;
            if was_closed { family.enable_port(commands, plan, special.port) } else { Ok(()) }
        })
    }

    pub fn deliver_to(&mut self, inbox: Option<&'static dyn Inbox>) {
        for special in self.qps.iter_mut().filter(|special| special.qp.role == Role::General) {
            if let Traffic::Mads(queue) = &mut special.traffic {
                queue.inbox = inbox;
            }
        }
    }

    /// As [`Frames::station`].
    pub fn station(&mut self, port: u8, addresses: &[Gid; 2], ask: bool) -> Option<Mac> {
        let special = &mut **self
            .qps
            .get_mut(usize::from(port).wrapping_sub(1).wrapping_mul(QPS_PER_PORT))?;
        let Traffic::Frames(frames) = &mut special.traffic else { return None };
        frames.station(&mut special.rings, addresses, ask && special.running)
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
                return self.start(commands, true);
            };
            let mut running = self.qps.iter_mut().filter(|special| special.running);
            if let Some(special) = running.find(|special| special.qp.qpn() == cqe.qpn) {
                special.complete(self.card, commands, &cqe)?;
            }
        }
        Ok(())
    }
}

/// It has whole packets on its stack, which a connection that waits for a neighbour need not carry.
#[inline(never)]
fn relay<F: Family>(
    queue: &mut MadQueue,
    rings: &mut Rings<F>,
    agent: &mut MadIfc<'_>,
    cqe: &MadCqe,
    tell: &mut dyn FnMut(PortEvent),
) -> Result<Outcome> {
    queue.complete(rings, agent, cqe, &mut |event| tell(event))
}

impl<F: Family> SpecialQp<F> {
    /// Unpacks the result here, so that its copies are not on the stack while a queue pair is made.
    #[inline(never)]
    fn boxed(
        card: &Card<F>,
        made: Result<(Qp<F>, QpRings)>,
        port: u8,
        traffic: Traffic,
    ) -> Result<Private<Self>> {
        let (qp, rings) = made?;
        let (send, recv) = (rings.send, rings.recv);
        let rings = Rings { send, recv, sent: FIRST, offered: FIRST, family: PhantomData };
        card.function.private().boxed(Self { port, rings, traffic, running: false, qp })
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
        match &mut self.traffic {
            Traffic::Mads(queue) => queue.start(&mut self.rings),
            Traffic::Frames(frames) if F::HAS_ETHERNET => frames.start(&mut self.rings),
            Traffic::Frames(_) => {}
        }
        Ok(())
    }

    fn complete(&mut self, card: &Card<F>, commands: &mut Commands, cqe: &MadCqe) -> Result<()> {
        let port = self.port;
        let tell = &mut |event| card.drained(|queue| queue.backlog.push(Event::Port(port, event)));
        let outcome = match &mut self.traffic {
            Traffic::Mads(queue) => {
                relay(queue, &mut self.rings, &mut MadIfc { commands, port }, cqe, tell)?
            }
            Traffic::Frames(frames) if F::HAS_ETHERNET && !cqe.failed => {
                frames.complete(&mut self.rings, cqe);
                Outcome::Handled
            }
            Traffic::Frames(_) => Outcome::Failed,
        };
        match outcome {
            Outcome::Handled => {}
            Outcome::Refused => {
                if let Some(count) = card.refused_mads.get(usize::from(port) - 1) {
                    count.fetch_add(1, Relaxed);
                }
            }
            Outcome::Failed => {
                // A port is open only while its QP0 runs (Linux, `__mlx4_ib_modify_qp`).
                if self.qp.role == Role::Subnet {
                    commands.order(Opcode::CLOSE_PORT.on(port.into()))?;
                }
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

    /// # Safety
    ///
    /// The ring has room, and the memory is the card's until the receive completes.
    pub unsafe fn offer(&mut self, payload: Payload<'_>) {
        let sequence = self.offered;
        self.offered = sequence.wrapping_add(1);
        dispatch!(RecvRing, &mut self.recv, ring => {
            ring.open(sequence, 1);
            // SAFETY: the caller's duty is the same.
            unsafe { ring.write(sequence, &Work::new(0, Action::Recv), payload, true) }
        });
    }

    /// # Safety
    ///
    /// The ring has room, the payload fits an entry, and it is the card's until the request completes.
    pub unsafe fn send(&mut self, work: &Work<'_>, payload: Payload<'_>) {
        let sequence = self.sent;
        self.sent = sequence.wrapping_add(1);
        dispatch!(SendRing, &mut self.send, ring => {
            ring.open(sequence, 1);
            // SAFETY: the caller's duty is the same.
            unsafe { ring.write(sequence, work, payload, true) }
        });
    }
}

impl<F: Family> MadRings for Rings<F> {
    const SENDS_HEADERS: bool = true;

    unsafe fn post_recv(&mut self, sge: Sge) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.offer(Payload::One(sge)) }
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
