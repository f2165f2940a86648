//! QP0 and QP1 of each port, through which managers reach the firmware's agents.
//!
//! A request is answered from the buffer that it came in, which is posted again once the answer
//! has left. So a queue pair has as many completions outstanding as it has buffers, at most.

use core::ptr::NonNull;

use heapless::Deque;

use super::Family;
use super::card::{Card, Mapped};
use super::cq::Cq;
use super::plan::{Kind, MAX_PORTS, Plan};
use super::qp::{Qp, Role};
use crate::backend::{
    CompletionRing, DmaBuffer, Id, Owned, Private, QpRings, QpSpec, RecvRing, SendRing, Service,
    Transition,
};
use crate::families::dispatch;
use crate::families::hcr::commands::Commands;
use crate::families::hcr::layout::{MAD_SIZE, MadReceiveInfo};
use crate::families::hcr::management::{Agent, Mad};
use crate::families::hcr::relay::{self, GENERAL_QKEY, HEADER_BYTES, Peer};
use crate::hal::Region;
use crate::queue::{Completes, FIRST, Receives, Ring};
use crate::raw::Sge;
use crate::sync::Relaxed;
use crate::{
    Access, Error, Event, GRH_BYTES, Lid, Lkey, Notify, Psn, QpAttributes, QpState, Qpn, Result,
};

/// The buffers of each queue pair: as many as its smallest send ring takes.
pub const BUFFERS: u32 = 15;
/// Where a buffer has its datagram. Before it lie the request's GRH, and then the answer's headers.
const MAD_AT: usize = HEADER_BYTES.next_multiple_of(8);
const BUFFER_BYTES: usize = MAD_AT + MAD_SIZE;
const QPS_PER_PORT: usize = 2;

/// A completion of a special queue pair.
pub struct Report {
    pub qpn: Qpn,
    pub is_send: bool,
    pub failed: bool,
    pub len: u32,
    pub from: (Lid, Qpn),
    pub service_level: u8,
    pub path_bits: u8,
    pub pkey_index: u16,
    pub has_grh: bool,
}

/// An answer on its way out.
pub struct Packet<'a> {
    pub peer: &'a Peer,
    pub headers: &'a [u8],
    /// Where the card finds the same bytes.
    pub registered_headers: Sge,
    pub payload: Sge,
}

/// One queue pair's buffers, whose region counts from zero.
#[derive(Clone, Copy)]
struct Buffers {
    region: NonNull<u8>,
    first: usize,
    key: Lkey,
}

// SAFETY: the pointer is to memory that the owning `Management` keeps, under its lock.
unsafe impl Send for Buffers {}

impl Buffers {
    fn sge(self, index: u8, skip: usize, len: usize) -> Sge {
        let address = (self.first + usize::from(index) * BUFFER_BYTES + skip) as u64;
        Sge { address, len: len as u32, lkey: self.key }
    }

    fn at<T>(self, index: u8, skip: usize) -> NonNull<T> {
        // SAFETY: indices come from the driver's own lists, and the region holds every buffer.
        unsafe { self.region.add(self.sge(index, skip, 0).address as usize).cast() }
    }
}

struct SpecialQp<F: Family> {
    port: u8,
    send: SendRing,
    recv: RecvRing,
    /// How many sends and receives have been posted, as their rings count.
    sent: u32,
    offered: u32,
    /// The buffers that the card has, oldest first.
    sending: Deque<u8, { BUFFERS as usize }>,
    receiving: Deque<u8, { BUFFERS as usize }>,
    /// Whether it is ready to send. If not, it waits to be started.
    running: bool,
    buffers: Buffers,
    qp: Qp<F>,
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
        let own = |kind| Id { number: plan.own(kind), handle: 0 };
        let buffers = card.function.dma().pages(Self::buffer_bytes(plan))?;
        let key = card.reserved(plan.own(Kind::Key));
        let region = card.map(&buffers, Some(key), plan.own(Kind::Pd), Access::LOCAL_WRITE)?;
        let (cq, ring) = Cq::new(card.reserved(plan.own(Kind::Cq)), completions(plan))?;
        let cq = card.own(cq)?;

        let spec = QpSpec {
            service: Service::Reliable,
            pd: own(Kind::Pd),
            send_cq: own(Kind::Cq),
            recv_cq: own(Kind::Cq),
            srq: None,
            sizes: F::SPECIAL_SIZES,
            low_latency: false,
        };
        let mut qps = heapless::Vec::new();
        for index in 0..count(plan) {
            let (port_index, general) = (index / QPS_PER_PORT, index % QPS_PER_PORT);
            let number = plan.special_qps() + (general * MAX_PORTS + port_index) as u32;
            let role = if general == 0 { Role::Subnet } else { Role::General };
            let first = index * BUFFERS as usize * BUFFER_BYTES;
            let buffers = Buffers { region: buffers.cpu(), first, key: region.key() };
            let made = Qp::new(card.reserved(number), role, &spec, 0);
            _ = qps.push(SpecialQp::boxed(card, made, port_index as u8 + 1, buffers)?);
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

    pub fn start(&mut self) -> Result<()> {
        let card = self.card;
        self.start_idle(&mut card.state().commands)
    }

    fn start_idle(&mut self, commands: &mut Commands) -> Result<()> {
        self.qps.iter_mut().filter(|qp| !qp.running).try_for_each(|qp| qp.start(commands))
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
            let Some(report) = F::next_report(&mut self.ring) else {
                // None of a failed queue pair's completions is left, so it can begin again.
                return self.start_idle(commands);
            };
            let mut running = self.qps.iter_mut().filter(|special| special.running);
            if let Some(special) = running.find(|special| special.qp.fixed.qpn == report.qpn) {
                special.complete(self.card, commands, &report)?;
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
        buffers: Buffers,
    ) -> Result<Private<Self>> {
        let (qp, rings) = made?;
        card.function.private().boxed(Self {
            port,
            send: rings.send,
            recv: rings.recv,
            sent: FIRST,
            offered: FIRST,
            sending: Deque::new(),
            receiving: Deque::new(),
            running: false,
            buffers,
            qp,
        })
    }

    fn start(&mut self, commands: &mut Commands) -> Result<()> {
        self.qp.reset(commands)?;
        dispatch!(SendRing, &mut self.send, ring => ring.reset());
        dispatch!(RecvRing, &mut self.recv, ring => ring.reset());
        (self.sent, self.offered) = (FIRST, FIRST);
        self.sending.clear();
        self.receiving.clear();

        let qkey = if self.qp.fixed.role == Role::General { GENERAL_QKEY } else { 0 };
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
        (0..BUFFERS as u8).for_each(|index| self.offer(index));
        Ok(())
    }

    fn offer(&mut self, index: u8) {
        _ = self.receiving.push_back(index);
        let sge = self.buffers.sge(index, MAD_AT - GRH_BYTES, GRH_BYTES + MAD_SIZE);
        let sequence = self.offered;
        self.offered = sequence.wrapping_add(1);
        dispatch!(RecvRing, &mut self.recv, ring => {
            ring.open(sequence, 1);
            // SAFETY: the ring has room for every buffer, and this is the card's until it completes.
            unsafe { ring.post(sequence, &[sge]) }
        });
    }

    /// Both queues complete in order, so the entry's own index is not needed, or trusted.
    fn complete(&mut self, card: &Card<F>, commands: &mut Commands, report: &Report) -> Result<()> {
        let queue = if report.is_send { &mut self.sending } else { &mut self.receiving };
        let Some(index) = queue.pop_front().filter(|_| !report.failed) else {
            return self.qp.reset(commands).map(|()| self.running = false);
        };
        let is_request = !report.is_send && report.len as usize == GRH_BYTES + MAD_SIZE;
        let answered =
            if is_request { self.answer(card, commands, report, index) } else { Ok(false) };
        if !matches!(answered, Ok(true)) {
            self.offer(index);
        }
        match answered {
            // As in Linux's `ib_process_mad`, a refusal costs only this datagram. The firmware
            // refuses with the command's status, or with the status of its answer to a query.
            Err(Error::Command { .. } | Error::BadCard { .. }) => {
                if let Some(count) = card.refused_mads.get(usize::from(self.port) - 1) {
                    count.fetch_add(1, Relaxed);
                }
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }

    /// Tells whether an answer is on its way out of the buffer.
    fn answer(
        &mut self,
        card: &Card<F>,
        commands: &mut Commands,
        report: &Report,
        index: u8,
    ) -> Result<bool> {
        let place = self.buffers.at::<[u8; MAD_SIZE]>(index, MAD_AT);
        let header = self.buffers.at::<[u8; GRH_BYTES]>(index, MAD_AT - GRH_BYTES);
        // SAFETY: the card has finished with the buffer, and any bytes will do.
        let (header, mut mad) = unsafe { (header.read(), Mad(place.read())) };
        let mut peer = Peer { lid: report.from.0, arrival: MadReceiveInfo::ZERO };
        let arrival = &mut peer.arrival;
        arrival.set(MadReceiveInfo::QPN, Qpn((self.qp.fixed.role == Role::General).into()));
        arrival.set(MadReceiveInfo::SOURCE_QPN, report.from.1);
        arrival.set(MadReceiveInfo::SL, report.service_level);
        arrival.set(MadReceiveInfo::PATH_BITS, report.path_bits);
        arrival.set(MadReceiveInfo::PKEY_INDEX, report.pkey_index);
        if report.has_grh {
            arrival.set(MadReceiveInfo::HAS_GRH, true);
            arrival.set(MadReceiveInfo::GRH, header);
        }

        let (port, agent) = (self.port, &mut Agent { commands, port: self.port });
        let tell = &mut |event| card.drained(|queue| queue.backlog.push(Event::Port(port, event)));
        if !relay::handle(agent, &mut peer, &mut mad, tell)? {
            return Ok(false);
        }
        let Some(headers) = peer.headers(agent, self.sent.wrapping_sub(FIRST))? else {
            return Ok(false);
        };
        let packet = Packet {
            peer: &peer,
            headers: &headers,
            registered_headers: self.buffers.sge(index, 0, headers.len()),
            payload: self.buffers.sge(index, MAD_AT, MAD_SIZE),
        };
        // SAFETY: the buffer is ours until it is posted, and has room for the longest headers. The
        // ring has room for every buffer.
        unsafe {
            place.write(mad.0);
            self.buffers
                .at::<u8>(index, 0)
                .as_ptr()
                .copy_from_nonoverlapping(headers.as_ptr(), headers.len());
            F::post_packet(&mut self.send, self.sent, &packet);
        }
        self.sent = self.sent.wrapping_add(1);
        _ = self.sending.push_back(index);
        Ok(true)
    }
}

impl<F: Family> Card<F> {
    /// Watches the card and answers its managers. Work that another thread is in the way of is
    /// left for the next call.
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
