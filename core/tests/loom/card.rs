//! The least backend that gives the verbs real mlx4 rings. The test itself writes the completions.
//!
//! What stands for the card is under the standard library's lock, which loom does not see, so it
//! orders nothing between the threads. Only a doorbell and the queue pair numbers do.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs::backend::{self, *};
use bareverbs::hal::Mmio;
use bareverbs::mlx4::layout::{Cqe, CqeOpcode};
use bareverbs::*;
use loom::sync::atomic::{AtomicU32, Ordering};

pub const SEND: bool = true;

struct State {
    /// Each completion queue's ring and how many entries have been written to it.
    cqs: Mutex<Vec<(usize, usize)>>,
    /// Whether each queue pair is running.
    qps: Mutex<BTreeMap<u32, bool>>,
    /// A real backend hands out numbers under a lock.
    numbers: loom::sync::Mutex<()>,
    doorbells: AtomicU32,
    armings: Mutex<u32>,
    refuses_modify: Mutex<bool>,
    /// The completion events that have not been taken, of whichever queue.
    events: Arc<AtomicU32>,
}

pub struct Card(Arc<State>);

impl Card {
    /// Whether the verbs flush in software depends only on `family`: the rings are mlx4's.
    pub fn open(services: Services, family: Family) -> (Self, Device) {
        let (cqs, qps, numbers, doorbells, armings, refuses_modify, events) = Default::default();
        let state =
            Arc::new(State { cqs, qps, numbers, doorbells, armings, refuses_modify, events });
        // SAFETY: the backend holds the state for as long as any ring lives.
        let uar = backend::mlx4::Page { window: unsafe { &*Arc::as_ptr(&state) }, offset: 0 };
        let context = backend::mlx4::Context::new(services, uar, None, Cqe::SIZE as u32).unwrap();
        let mut info = DeviceInfo::blank(family);
        let limits = &mut info.limits;
        (limits.cq_capacity, limits.queue_depth, limits.srq_depth, limits.region_bytes) =
            (7, 2, 2, 4096);
        (limits.send_sges, limits.recv_sges, limits.srq_sges) = (1, 1, 1);
        (info.ports, info.features) = (1, Features::SHARED_RECEIVE);
        let setup = Setup { info, services, qp_key_bits: 2, srq_key_bits: 0, host: None };
        let backend = Backend { context, services, state: state.clone() };
        (Self(state), Device::from_backend(backend, setup).unwrap())
    }

    /// How often a send doorbell has been rung.
    pub fn doorbells(&self) -> u32 {
        self.0.doorbells.load(Ordering::Acquire)
    }

    /// How often a completion queue has been armed.
    pub fn armings(&self) -> u32 {
        *self.0.armings.lock().unwrap()
    }

    /// Behaves as a kernel does whose card's firmware has died: it allows only destroying.
    pub fn refuse_modify(&self) {
        *self.0.refuses_modify.lock().unwrap() = true;
    }

    pub fn raise_event(&self) {
        self.0.events.fetch_add(1, Ordering::Release);
    }

    pub fn live_qps(&self) -> usize {
        self.0.qps.lock().unwrap().len()
    }

    /// Reports the request at `index`, unless its queue pair has stopped. No ring ever wraps.
    pub fn complete(&self, cq: &CqHandle, qpn: Qpn, is_send: bool, index: u16) {
        if self.0.qps.lock().unwrap().get(&qpn.0) == Some(&true) {
            let entry = Cqe::ZERO.with(Cqe::QPN, qpn).with(Cqe::IS_SEND, is_send);
            let entry = entry.with(Cqe::OPCODE, CqeOpcode::SEND).with(Cqe::WQE_INDEX, index);
            let (ring, written) = &mut self.0.cqs.lock().unwrap()[cq.number().0 as usize];
            // SAFETY: the queue is alive, and no test writes more entries than it holds.
            unsafe { (*ring as *mut Cqe).add(*written).write(entry) };
            *written += 1;
        }
    }
}

// SAFETY: nothing happens but that doorbells are counted.
unsafe impl Mmio for State {
    fn size(&self) -> usize {
        4096
    }

    fn read32(&self, _: usize) -> u32 {
        0
    }

    unsafe fn write32(&self, _: usize, _: u32) {
        self.doorbells.fetch_add(1, Ordering::Release);
    }

    unsafe fn write64(&self, _: usize, _: u64) {
        *self.armings.lock().unwrap() += 1;
    }
}

/// An object of any kind, with the memory of its rings.
struct Thing {
    number: u32,
    /// Set for a queue pair.
    state: Option<Arc<State>>,
    events: Arc<AtomicU32>,
    _memory: Box<dyn Send + Sync>,
}

impl Object for Thing {
    fn id(&self) -> Id {
        Id { number: self.number, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        if let Some(state) = &self.state {
            let _numbers = state.numbers.lock();
            state.qps.lock().unwrap().remove(&self.number).expect("it is destroyed once");
        }
        Ok(())
    }
}

impl MrObject for Thing {}

impl CqObject for Thing {
    fn take_events(&self) -> Result<u32> {
        Ok(self.events.swap(0, Ordering::Acquire))
    }

    fn has_events(&self) -> bool {
        self.events.load(Ordering::Acquire) != 0
    }

    fn wait(&self, _: Duration) -> Result<()> {
        Ok(())
    }
}

impl QpObject for Thing {
    fn modify(&self, step: &Transition<'_>) -> Result<()> {
        let state = self.state.as_ref().unwrap();
        if *state.refuses_modify.lock().unwrap() {
            return Err(Error::kernel("MODIFY_QP", 110, &""));
        }
        let mut qps = state.qps.lock().unwrap();
        qps.insert(self.number, !matches!(step.to, QpState::Reset | QpState::Error));
        Ok(())
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        Ok((QpState::ReadyToSend, QpAttributes::new()))
    }
}

impl SrqObject for Thing {
    fn set_limit(&self, _: u32) -> Result<()> {
        Ok(())
    }

    fn limit(&self) -> Result<u32> {
        Ok(0)
    }
}

struct Backend {
    context: backend::mlx4::Context,
    services: Services,
    state: Arc<State>,
}

impl Backend {
    fn own(&self, number: u32, memory: impl Send + Sync + 'static) -> Result<Owned<Thing>> {
        let events = self.state.events.clone();
        Owned::new(
            self.services.private,
            Thing { number, state: None, events, _memory: Box::new(memory) },
        )
    }
}

// SAFETY: each object keeps the memory of its rings, and nothing is written for a stopped one.
unsafe impl Control for Backend {
    fn port(&self, _: u8) -> Result<PortInfo> {
        let mut port = PortInfo::blank(LinkLayer::InfiniBand);
        (port.state, port.lid, port.gids) = (PortState::Active, Lid(1), 1);
        Ok(port)
    }

    fn gid(&self, _: u8, index: u16) -> Result<Option<GidEntry>> {
        Ok(Some(GidEntry::new(index, Gid([1; 16]), GidKind::InfiniBand)))
    }

    fn pkey(&self, _: u8, _: u16) -> Result<u16> {
        Ok(0xffff)
    }

    fn create_pd(&self) -> Result<Owned<dyn Object>> {
        self.own(0, ()).map(Owned::into)
    }

    unsafe fn register(&self, _: &MrSpec) -> Result<NewMr> {
        Ok(NewMr {
            object: self.own(0, ())?.into(),
            keys: Keys { local: Lkey(0), remote: Rkey(0) },
        })
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq> {
        let (buffer, record) = (self.context.cq_buffer(spec.capacity)?, self.context.record()?);
        let number = self.state.cqs.lock().unwrap().len() as u32;
        self.state.cqs.lock().unwrap().push((buffer.buffer.cpu().as_ptr() as usize, 0));
        // SAFETY: the object keeps the buffer and the record.
        let ring = unsafe { self.context.cq_ring(number, &buffer, &record, 0) };
        Ok(NewCq { object: self.own(number, (buffer, record))?.into(), ring })
    }

    /// It takes the lowest free number, so that one is reused as soon as it can be.
    fn create_qp(&self, spec: &QpSpec) -> Result<NewQp> {
        let memory = self.context.qp_memory(spec)?;
        let number = {
            let (_numbers, mut qps) = (self.state.numbers.lock(), self.state.qps.lock().unwrap());
            let number = (0..).find(|number| !qps.contains_key(number)).unwrap();
            qps.insert(number, false);
            number
        };
        // SAFETY: the object keeps the memory.
        let rings = unsafe { self.context.qp_rings(Qpn(number), &memory) };
        let (state, events) = (Some(self.state.clone()), self.state.events.clone());
        let thing = Thing { number, state, events, _memory: Box::new(memory) };
        Ok(NewQp { object: Owned::new(self.services.private, thing)?.into(), key: number, rings })
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq> {
        let memory = self.context.srq_memory(spec.depth, spec.sges)?;
        // SAFETY: the object keeps the memory.
        let (ring, sges) = (unsafe { self.context.srq_ring(&memory) }, memory.sges());
        Ok(NewSrq { object: self.own(0, memory)?.into(), ring, sges })
    }

    fn next_event(&self) -> Result<Option<Event>> {
        Ok(None)
    }

    fn wait_for_event(&self, _: Duration) -> Result<()> {
        Ok(())
    }

    fn has_event(&self) -> bool {
        false
    }

    fn sleep(&self, _: Duration) {}

    fn cpu_fence(&self) -> Option<hal::CpuFence> {
        // SAFETY: under loom each poll runs a fence of its own.
        Some(unsafe { hal::CpuFence::new(|| true) })
    }

    fn shut_down(&self) -> Result<()> {
        Ok(())
    }
}
