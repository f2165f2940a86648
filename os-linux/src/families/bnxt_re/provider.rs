//! bnxt_re's side of a context: the rings are ours, and the kernel pins them.

use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use bareverbs::backend::bnxt_re::{self, Context, CqBuffer, CqStart, Dialect, Nudge};
use bareverbs::backend::{CqSpec, DmaBuffer, Id, NewAddress, NewRing, Owned, QpSpec, SrqSpec};
use bareverbs::bnxt_re::layout::{Chip, Cqe};
use bareverbs::hal::Mmio;
use bareverbs::{
    Device, DeviceInfo, Error, Features, Limits, Path, QpAttributes, QpState, Qpn, Result,
};

use super::abi;
use super::pacing::Paced;
use super::pages::Toggle;
use crate::abi::attributes::mask;
use crate::abi::verbs::{
    AllocPd, CreateAh, CreateCq, CreateQp, ModifyQp, PollCq, QpPath, ResizeCq,
};
use crate::sys::{self, Mapping, Registers};
use crate::uverbs::{
    self, CqRings, Handle, Kind, Node, Provider, QpParts, Quirks, Session, SrqCommand, SrqParts,
};

/// Where the driver offers the page that it shares with a context.
const SHARED_PAGE: u64 = 0;

pub fn open(node: Node) -> Result<Device> {
    let (session, reply): (_, abi::Context) = node.into_session(&abi::OpenContext::EVERYTHING)?;
    if reply.cqe_sz as usize != Cqe::SIZE {
        return Err(Error::bad_card("an unknown completion entry size", reply.cqe_sz));
    }
    let shared = Mutex::new(session.map(SHARED_PAGE, sys::page_size())?);
    let nudged = session.clone();
    let nudge = Box::new(move |qp_handle| {
        let qp_state = QpState::ReadyToSend as u8;
        // It fails only for a queue pair that has stopped anyway.
        _ = nudged.call(&ModifyQp {
            qp_handle,
            attr_mask: mask::STATE,
            qp_state,
            ..Default::default()
        });
    });
    let (limits, rings) = (OnceLock::new(), OnceLock::new());
    uverbs::device(session.clone(), BnxtRe { rings, limits, reply, shared, nudge, session })
}

struct BnxtRe {
    /// Made with the first queue: a card has few doorbell pages, and a look at it needs none.
    rings: OnceLock<Arc<Rings>>,
    /// As the kernel has them, which decides the sizes of rings.
    limits: OnceLock<Limits>,
    reply: abi::Context,
    /// Locked from the creation of an address handle until its number has been read.
    shared: Mutex<Mapping>,
    nudge: Box<dyn Fn(u32) + Send + Sync>,
    session: Arc<Session>,
}

/// The context's one doorbell page, and the queues' side of it.
struct Rings {
    context: Context,
    _page: Arc<Page>,
}

enum Page {
    Plain(Registers),
    Paced(Paced),
}

fn address(buffer: &DmaBuffer) -> u64 {
    buffer.cpu().as_ptr().expose_provenance() as u64
}

impl BnxtRe {
    fn dialect(&self) -> Dialect {
        let has = |flag| self.reply.has(flag);
        Dialect {
            chip: Chip(if has(abi::Context::HAS_CHIP) { self.reply.chip_id0 as u16 } else { 0 }),
            has_msn_table: has(abi::Context::MSN_TABLE),
            is_variable: has(abi::Context::HAS_MODE)
                && self.reply.mode == abi::Context::VARIABLE_MODE,
            has_exact_depths: has(abi::Context::EXACT_DEPTHS),
            limits: self.limits.get().copied().unwrap_or_default(),
        }
    }

    /// A domain, and where the context's doorbell page can be mapped from while it lives.
    fn allocate_pd(&self) -> Result<(Handle, u64)> {
        let (handle, abi::PdReply { pdid, dbr, .. }) =
            self.session.call_driver(&AllocPd::default(), &())?;
        Ok((Handle::new(&self.session, Kind::Pd, handle, pdid), dbr))
    }

    /// The kernel gives a context its page with the first domain. A completion queue that came
    /// before would get the kernel's own, so a domain is borrowed for this.
    fn rings(&self) -> Result<&Arc<Rings>> {
        if let Some(rings) = self.rings.get() {
            return Ok(rings);
        }
        let (_pd, offset) = self.allocate_pd()?;
        let registers = self.session.map_registers(offset)?;
        let page = Arc::new(match self.reply.has(abi::Context::PACING) {
            true => Page::Paced(Paced::new(&self.session, registers)?),
            false => Page::Plain(registers),
        });
        let window: &dyn Mmio = match &*page {
            Page::Plain(registers) => &registers.window,
            Page::Paced(paced) => paced,
        };
        // SAFETY: the page stays in place beside the context, and the provider outlives every ring.
        let window = unsafe { &*ptr::from_ref(window) };
        let context = Context::new(self.session.services(), window, 0, self.dialect())?;
        Ok(self.rings.get_or_init(|| Arc::new(Rings { context, _page: page })))
    }
}

// SAFETY: each ring is made from the memory that the kernel was given, and is returned with it.
unsafe impl Provider for BnxtRe {
    fn quirks(&self) -> Quirks {
        Quirks {
            flushes_late: false,
            // Linux 6.1 raises one for each of the card's reports (`bnxt_re_handle_qp_async_event`).
            repeats_last_receive: true,
            flushes_in_software: true,
            // If the card reports a failure during a reset, the kernel takes the error state for the
            // new one. That report comes before the reset's reply, so a second reset cannot meet it.
            needs_second_reset: true,
            chooses_pages_by_cpu_address: false,
            has_timestamps: false,
        }
    }

    fn describe(&self, info: &mut DeviceInfo) {
        self.limits.get_or_init(|| info.limits);
        info.limits = self.dialect().usable_limits();
        // The kernel has four bytes where others have three halves.
        let [_, high, low] = info.firmware_version.map(u16::to_le_bytes);
        info.firmware_version = [low[0], low[1], high[0]].map(u16::from);
        info.features |= Features::DATAGRAM;
        // Linux 6.1's driver has no such command.
        let resize = ResizeCq { cq_handle: u32::MAX, ..Default::default() };
        info.features.set(Features::CQ_RESIZE, self.session.offers(&resize));
        // It claims windows, and has no command that makes one.
        info.features -= Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
    }

    fn key_bits(&self) -> (u32, u32) {
        (Context::key_bits(self.dialect().limits.qps), 0)
    }

    fn create_pd(&self) -> Result<Handle> {
        self.allocate_pd().map(|(handle, _)| handle)
    }

    fn create_cq(
        &self,
        command: CreateCq,
        _: &CqSpec,
    ) -> Result<(Handle, Box<dyn CqRings>, NewRing)> {
        let rings = self.rings()?.clone();
        let ring = rings.context.cq_buffer(command.cqe)?;
        let driver = abi::CreateCq { cq_va: address(&ring.buffer), cq_handle: command.user_handle };
        let command = CreateCq { cqe: ring.depth, ..command };
        let (reply, abi::CqReply { cqid, tail, phase, comp_mask, .. }) =
            self.session.call_pinning(&command, &driver, ring.buffer.size())?;
        let handle =
            Handle::new(&self.session, Kind::Cq(command.user_handle), reply.cq_handle, cqid);
        let toggle =
            (comp_mask & abi::HAS_TOGGLE_PAGE != 0).then(|| Toggle::of_cq(&self.session, cqid));
        let memory = CqMemory { ring, older: None, toggle: toggle.transpose()?, rings };
        let new = memory.poller(cqid, tail, phase != 0)?;
        Ok((handle, Box::new(memory), new))
    }

    fn create_qp(&self, mut command: CreateQp, spec: &QpSpec) -> Result<QpParts> {
        let context = &self.rings()?.context;
        let memory = context.qp_memory(spec)?;
        let ((send, geometry), recv) = (&memory.send, memory.recv.as_ref());
        command.max_recv_sge = recv.map_or(0, |(_, ring)| ring.sges());
        let driver = abi::CreateQp {
            qpsva: address(send),
            qprva: recv.map_or(0, |(buffer, _)| address(buffer)),
            qp_handle: memory.key.into(),
            sq_slots: if geometry.is_variable { geometry.entries } else { 0 },
            ..Default::default()
        };
        let bytes = send.size() + recv.map_or(0, |(buffer, _)| buffer.size());
        let (reply, abi::QpReply { qpid, .. }) =
            self.session.call_pinning(&command, &driver, bytes)?;
        let handle =
            Handle::new(&self.session, Kind::Qp(command.user_handle), reply.qp_handle, qpid);
        // SAFETY: the queue pair's object keeps the memory, and the provider with the context and
        // the closure.
        let rings = unsafe {
            let nudge = Nudge { modify: &*ptr::from_ref(&*self.nudge), handle: reply.qp_handle };
            context.qp_rings(Qpn(qpid), &memory, Some(nudge))
        };
        Ok(QpParts { handle, key: memory.key, memory: Box::new(memory), rings })
    }

    /// The kernel gives the one partition's key in the place of its index, and 256 for any MTU.
    fn correct_query(&self, attributes: &mut QpAttributes) {
        (attributes.pkey_index, attributes.mtu) = (Some(0), None);
    }

    fn create_srq(&self, command: SrqCommand, spec: &SrqSpec) -> Result<SrqParts> {
        let context = &self.rings()?.context;
        let (memory, token) = (context.srq_memory(spec.depth)?, command.plain.user_handle);
        let driver = abi::CreateSrq { srqva: address(&memory.0), srq_handle: token };
        // The kernel arms the limit itself, so the toggle page of P7 is not needed.
        let (reply, abi::SrqReply { srqid, .. }) =
            command.send(&self.session, &driver, memory.0.size())?;
        let handle = Handle::new(&self.session, Kind::Srq(token), reply.srq_handle, srqid);
        // SAFETY: the queue's object keeps the memory, and the provider with the context.
        let ring = unsafe { context.srq_ring(srqid, &memory) };
        Ok(SrqParts { handle, sges: memory.1.sges(), memory: Box::new(memory), ring })
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        let command = CreateAh {
            pd_handle: pd.handle,
            attr: QpPath::encode(path)?.into(),
            ..Default::default()
        };
        let shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let handle = self.session.call(&command)?;
        // SAFETY: the word is aligned, and inside the page.
        let number = unsafe {
            NonNull::cast::<u32>(shared.start().add(abi::ADDRESS_NUMBER)).read_volatile()
        };
        let handle = Handle::new(&self.session, Kind::Address, handle, number);
        let object = Owned::new(self.session.services().private, handle)?;
        Ok(NewAddress { object: Some(object.into()), vector: bnxt_re::address_vector(number) })
    }
}

struct CqMemory {
    ring: CqBuffer,
    /// The ring that the card has been told to leave.
    older: Option<CqBuffer>,
    toggle: Option<Toggle>,
    rings: Arc<Rings>,
}

impl CqMemory {
    fn poller(&self, cqn: u32, index: u32, phase: bool) -> Result<NewRing> {
        let start = CqStart { index, phase, toggle: self.toggle.as_ref().and_then(Toggle::word) };
        // SAFETY: this value keeps the context, the buffer and the toggle, and is asked once for each ring.
        unsafe { self.rings.context.cq_ring(cqn, &self.ring, start) }
    }
}

impl CqRings for CqMemory {
    fn resize(&mut self, cq: &Handle, capacity: u32) -> Result<NewRing> {
        let ring = self.rings.context.cq_buffer(capacity)?;
        let command = ResizeCq { cq_handle: cq.id.handle, cqe: ring.depth, ..Default::default() };
        let driver = abi::ResizeCq { cq_va: address(&ring.buffer) };
        let (_, ()) = cq.session.call_pinning(&command, &driver, ring.buffer.size())?;
        self.older = Some(std::mem::replace(&mut self.ring, ring));
        self.poller(cq.id.number, CqStart::FIRST.index, CqStart::FIRST.phase)
    }

    /// A poll is how this driver is told to let go of the old ring. It never yields a completion.
    fn resized(&mut self, cq: &Handle) {
        // If it fails, the kernel keeps the old pages pinned and refuses the next resize.
        _ = cq.session.call(&PollCq { cq_handle: cq.id.handle, ne: 1, ..Default::default() });
        self.older = None;
    }
}
