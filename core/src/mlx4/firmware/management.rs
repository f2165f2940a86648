//! QP0 and QP1 of each port, through which managers reach the firmware's agents.
//!
//! A request is answered from the buffer that it came in, which is posted again once the answer
//! has left. So a queue pair has as many completions outstanding as it has buffers, at most.

use core::ptr::NonNull;

use heapless::Deque;

use super::card::{Card, State};
use super::plan::{Kind, MAX_PORTS, Plan};
use super::qp_context::{self, Fixed, Role};
use super::{cq, keys};
use crate::backend::{
    self, DmaBuffer, Private, QpSizes, QpSpec, Record, Service, Services, Transition,
};
use crate::hal::Region;
use crate::mellanox::commands::Commands;
use crate::mellanox::management::{Agent, Mad};
use crate::mellanox::pages::PageList;
use crate::mellanox::relay::{self, GENERAL_QKEY, HEADER_BYTES, PERMISSIVE, Peer};
use crate::mlx4::layout::{Cqe, CqeOpcode, MAD_SIZE, MadReceiveInfo, MlxSegment, Opcode, SIGNALED};
use crate::mlx4::queues::{Context, CqBuffer, QpGeometry, QpMemory};
use crate::mlx4::{CompletionRing, RecvRing, SendRing};
use crate::queue::{Completes, FIRST, Receives, Ring};
use crate::raw::Sge;
use crate::{
    Access, Error, Event, GRH_BYTES, Lkey, Notify, Psn, QpAttributes, QpState, Qpn, Result,
};

/// The buffers of each queue pair: as many as its smallest send ring takes.
const BUFFERS: usize = 15;
const BUFFER_BYTES: usize = (GRH_BYTES + MAD_SIZE).next_multiple_of(64);
const QPS_PER_PORT: usize = 2;
/// Room for the headers makes a send entry large enough for the two segments after them too.
const SIZES: QpSizes = QpSizes {
    send_depth: BUFFERS as u32,
    recv_depth: BUFFERS as u32,
    send_sges: 1,
    recv_sges: 1,
    inline_bytes: HEADER_BYTES as u32,
};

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

struct SpecialQp {
    fixed: Fixed,
    port: u8,
    send: SendRing,
    recv: RecvRing,
    /// How many sends and receives have been posted, as their rings count.
    sent: u32,
    offered: u32,
    /// The buffers that the card has, oldest first.
    sending: Deque<u8, BUFFERS>,
    receiving: Deque<u8, BUFFERS>,
    /// Whether it is ready to send. If not, it is reset and waits to be started.
    running: bool,
    buffers: Buffers,
    list: Option<PageList>,
    memory: QpMemory,
}

pub struct Management {
    qps: heapless::Vec<Private<SpecialQp>, { QPS_PER_PORT * MAX_PORTS }>,
    ring: CompletionRing,
    armed: bool,
    cq: CqBuffer,
    record: Record,
    buffers: DmaBuffer,
}

impl Management {
    fn count(plan: &Plan) -> usize {
        QPS_PER_PORT * plan.ports.len()
    }

    pub fn dma_bytes(plan: &Plan, page: usize) -> usize {
        let (count, pages) = (Self::count(plan), |bytes: usize| bytes.next_multiple_of(page));
        let rings =
            QpGeometry::new(Service::Reliable, SIZES).map_or(0, |geometry| geometry.bytes());
        let cq = (count * BUFFERS).next_power_of_two() * plan.cqe_bytes as usize;
        // The doorbell records lie between two rings, and so take a page.
        count * pages(rings) + pages(cq) + pages(count * BUFFERS * BUFFER_BYTES) + page
    }

    pub fn private_bytes(plan: &Plan) -> usize {
        /// The context's list of doorbell records and its BlueFlame leases.
        const CONTEXT: usize = 3 * Region::footprint(12 * size_of::<usize>());
        Self::count(plan) * Region::footprint(size_of::<SpecialQp>()) + CONTEXT
    }

    #[allow(irrefutable_let_patterns, reason = "they are refutable with a second family")]
    pub fn new(services: Services, context: &Context, plan: &Plan) -> Result<Self> {
        let foreign = Error::Invalid("a ring of another family");
        let (count, cqn, pd) = (Self::count(plan), plan.own(Kind::Cq), plan.own(Kind::Pd));
        let buffers = services.dma.pages(count * BUFFERS * BUFFER_BYTES)?;
        let (cq, record) = (context.cq_buffer((count * BUFFERS) as u32)?, context.record()?);
        // SAFETY: this value owns the buffer and the record, and its card owns the context.
        let new = unsafe { context.cq_ring(cqn, &cq, &record, plan.first_index) };
        let backend::CompletionRing::Mlx4(ring) = new.ring else { return Err(foreign) };

        let none = backend::Id::default();
        let service = Service::Reliable;
        let spec = QpSpec {
            service,
            pd: none,
            send_cq: none,
            recv_cq: none,
            srq: None,
            sizes: SIZES,
            low_latency: false,
        };
        let mut qps = heapless::Vec::new();
        for index in 0..count {
            let (port_index, general) = (index / QPS_PER_PORT, index % QPS_PER_PORT);
            let qpn = Qpn(plan.special_qps() + (general * MAX_PORTS + port_index) as u32);
            let memory = context.qp_memory(&spec)?;
            // SAFETY: the queue pair owns its memory.
            let rings = unsafe { context.qp_rings(qpn, &memory) };
            let (backend::SendRing::Mlx4(send), backend::RecvRing::Mlx4(recv)) =
                (rings.send, rings.recv)
            else {
                return Err(foreign);
            };
            let role = if general == 0 { Role::Subnet } else { Role::General };
            let key = keys::keys(plan.own(Kind::Key)).local;
            _ = qps.push(services.private.boxed(SpecialQp {
                fixed: Fixed { role, qpn, pd, send_cq: cqn, recv_cq: cqn, srq: None, domain: 0 },
                port: port_index as u8 + 1,
                send,
                recv,
                sent: FIRST,
                offered: FIRST,
                sending: Deque::new(),
                receiving: Deque::new(),
                running: false,
                buffers: Buffers {
                    region: buffers.cpu(),
                    first: index * BUFFERS * BUFFER_BYTES,
                    key,
                },
                list: None,
                memory,
            })?);
        }
        Ok(Self { qps, ring, armed: false, cq, record, buffers })
    }

    /// Hands everything to the card. Its page lists stay until the card is closed.
    pub fn start(&mut self, state: &mut State, plan: &Plan) -> Result<()> {
        let list = state.list_ring(&self.cq.buffer)?;
        cq::hand_over(
            &mut state.commands,
            plan,
            plan.own(Kind::Cq),
            (&self.cq, &list),
            &self.record,
        )?;
        let (key, range) = (plan.own(Kind::Key), (0, self.buffers.size() as u64));
        let entry = keys::region(
            key,
            plan.own(Kind::Pd),
            range,
            Access::LOCAL_WRITE,
            &state.list_ring(&self.buffers)?,
        );
        state.commands.send(Opcode::SW2HW_MPT.on(key), &entry.0)?;
        self.qps.iter_mut().try_for_each(|qp| qp.start(state, plan))
    }

    pub fn stop(&mut self, commands: &mut Commands, plan: &Plan) -> Result<()> {
        self.qps.iter_mut().try_for_each(|qp| qp.stop(commands))?;
        keys::revoke(commands, plan.own(Kind::Key))?;
        cq::revoke(commands, plan.own(Kind::Cq))
    }

    /// Handles what has come, up to one ring of it.
    fn serve(&mut self, card: &Card, state: &mut State) -> Result<()> {
        for _ in 0..self.cq.entries {
            let Some(entry) = self.ring.peek().map(|entry| entry.copy()) else {
                // None of a failed queue pair's completions is left, so it can begin again.
                let mut failed = self.qps.iter_mut().filter(|qp| !qp.running);
                return failed.try_for_each(|qp| qp.start(state, &card.plan));
            };
            self.ring.consume();
            if let Some(qp) =
                self.qps.iter_mut().find(|qp| qp.running && qp.fixed.qpn == entry.get(Cqe::QPN))
            {
                qp.complete(card, &mut state.commands, &entry)?;
            }
        }
        Ok(())
    }
}

impl SpecialQp {
    fn start(&mut self, state: &mut State, plan: &Plan) -> Result<()> {
        let list = match self.list.take() {
            Some(list) => list,
            None => state.list_ring(&self.memory.buffer)?,
        };
        self.list = Some(list.clone());
        self.send.reset();
        self.recv.reset();
        (self.sent, self.offered) = (FIRST, FIRST);
        self.sending.clear();
        self.receiving.clear();

        let qkey = if self.fixed.role == Role::General { GENERAL_QKEY } else { 0 };
        let mut from = QpState::Reset;
        for to in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            let changes = &match to {
                QpState::Init => QpAttributes::new().pkey_index(0).qkey(qkey),
                QpState::ReadyToSend => QpAttributes::new().send_psn(Psn(0)),
                _ => QpAttributes::new(),
            };
            let step = Transition { from, to, changes, all: changes };
            let taken = self.fixed.modify(
                &mut state.commands,
                plan,
                (&self.memory, &list),
                self.port,
                &step,
            );
            taken.inspect_err(|_| _ = self.stop(&mut state.commands))?;
            (from, self.running) = (to, true);
        }
        (0..BUFFERS as u8).for_each(|index| self.offer(index));
        Ok(())
    }

    fn stop(&mut self, commands: &mut Commands) -> Result<()> {
        if self.running {
            qp_context::reset(commands, self.fixed.qpn)?;
            self.running = false;
        }
        Ok(())
    }

    fn offer(&mut self, index: u8) {
        _ = self.receiving.push_back(index);
        self.recv.open(self.offered, 1);
        // SAFETY: the ring has room for every buffer, and this one is the card's until it completes.
        unsafe {
            self.recv.write(self.offered, &[self.buffers.sge(index, 0, GRH_BYTES + MAD_SIZE)]);
            self.offered = self.offered.wrapping_add(1);
            self.recv.ring(self.offered);
        }
    }

    /// Both queues complete in order, so the entry's own index is not needed, or trusted.
    fn complete(&mut self, card: &Card, commands: &mut Commands, entry: &Cqe) -> Result<()> {
        let is_send = entry.get(Cqe::IS_SEND);
        let oldest = if is_send { self.sending.pop_front() } else { self.receiving.pop_front() };
        let Some(index) = oldest.filter(|_| entry.get(Cqe::OPCODE) != CqeOpcode::ERROR) else {
            return self.stop(commands);
        };
        let is_request = !is_send && entry.get(Cqe::BYTE_COUNT) as usize == GRH_BYTES + MAD_SIZE;
        let answered =
            if is_request { self.answer(card, commands, entry, index) } else { Ok(false) };
        if answered != Ok(true) {
            self.offer(index);
        }
        answered.map(drop)
    }

    /// Tells whether an answer is on its way out of the buffer.
    fn answer(
        &mut self,
        card: &Card,
        commands: &mut Commands,
        entry: &Cqe,
        index: u8,
    ) -> Result<bool> {
        let place = self.buffers.at::<[u8; MAD_SIZE]>(index, GRH_BYTES);
        // SAFETY: the card has finished with the buffer, and any bytes will do.
        let (header, mut mad) =
            unsafe { (self.buffers.at::<[u8; GRH_BYTES]>(index, 0).read(), Mad(place.read())) };
        let mut peer = Peer { lid: entry.get(Cqe::SLID), arrival: MadReceiveInfo::ZERO };
        let arrival = &mut peer.arrival;
        arrival.set(MadReceiveInfo::QPN, Qpn((self.fixed.role == Role::General).into()));
        arrival.set(MadReceiveInfo::SOURCE_QPN, entry.get(Cqe::SOURCE_QPN));
        arrival.set(MadReceiveInfo::SL, entry.get(Cqe::SL));
        arrival.set(MadReceiveInfo::PATH_BITS, entry.get(Cqe::PATH_BITS));
        arrival.set(MadReceiveInfo::PKEY_INDEX, entry.get(Cqe::PKEY_INDEX).into());
        if entry.get(Cqe::HAS_GRH) {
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
        let segment = MlxSegment::ZERO
            .with(MlxSegment::COMPLETION, SIGNALED)
            .with(MlxSegment::VL15, peer.on_qp0())
            .with(MlxSegment::KEEP_SOURCE_LID, peer.lid == PERMISSIVE)
            .with(MlxSegment::SL, peer.arrival.get(MadReceiveInfo::SL))
            .with(MlxSegment::DLID, peer.lid);
        // SAFETY: the buffer is ours until it is posted, and the ring has room for every buffer.
        unsafe {
            place.write(mad.0);
            self.send.post_packet(
                self.sent,
                segment,
                &headers,
                self.buffers.sge(index, GRH_BYTES, MAD_SIZE),
            );
        }
        self.sent = self.sent.wrapping_add(1);
        _ = self.sending.push_back(index);
        Ok(true)
    }
}

impl Card {
    /// Watches the card and answers its managers. Work that another thread is in the way of is
    /// left for the next call.
    pub fn service(&self) -> Result<()> {
        self.function.check()?;
        let Some(mut management) = self.management.try_lock() else { return Ok(()) };
        let interrupts = self.try_drained(|queue| queue.interrupts);
        if let Some(mut state) = self.state.try_lock() {
            management.serve(self, &mut state)?;
        }
        let events = self.tallies.take(self.plan.own(Kind::Cq))?;
        management.ring.count_events(events);
        management.armed &= events == 0;
        // A request then wakes whoever waits; so does one that came before the arming.
        if interrupts == Some(true) && !management.armed {
            management.ring.arm(Notify::Any);
            management.armed = true;
        }
        Ok(())
    }
}
