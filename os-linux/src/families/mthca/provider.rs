//! mthca's side of a context: the rings are ours, and each is a region that starts at address zero.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use bareverbs::backend::mthca::{self, Context, CqBuffer, CqRecords, DoorbellRecord, Lend};
use bareverbs::backend::{CqSpec, DmaBuffer, Id, NewAddress, NewRing, QpSpec, Service, SrqSpec};
use bareverbs::mthca::layout::{
    ArbelDatagramSegment, DataSegment, InlineSegment, RemoteSegment, Variant,
};
use bareverbs::{Access, Device, DeviceInfo, Error, Features, Path, Qpn, Quantity, Result};

use super::abi;
use super::addresses::Pages;
use crate::abi::verbs::{AllocPd, CreateCq, CreateQp, MrReply, RegMr, ResizeCq};
use crate::sys::Registers;
use crate::uverbs::{
    self, CqRings, Handle, Kind, Node, Provider, QpParts, Quirks, Session, SrqCommand, SrqParts,
};

/// The kernel lends the card a page of records when a command first names it.
const BY_KERNEL: Lend<'static> = &|_, _| Ok(());

pub fn open(node: Node) -> Result<Device> {
    // Nothing but its PCI ID tells the variants apart.
    let variant = node.pci_id.and_then(|(vendor, device)| Variant::of(vendor, device));
    let variant =
        variant.ok_or(Error::Invalid("this card's PCI ID is neither a Tavor's nor an Arbel's"))?;
    let (session, abi::Context { qp_tab_size, uarc_size }) = node.into_session(&())?;
    let registers = Box::new(session.map_registers(0)?);
    // SAFETY: the registers stay in place beside the context, which outlives every ring.
    let window = unsafe { &*ptr::from_ref(&registers.window) };
    let context = Context::new(session.services(), variant, window, 0, uarc_size)?;
    let shared = Arc::new(Shared { own_pd: create_pd(&session)?, context, _registers: registers });
    let qp_bits = qp_tab_size.checked_next_power_of_two().map_or(u32::BITS, u32::ilog2);
    uverbs::device(
        session.clone(),
        Mthca { shared, addresses: Pages::default(), session, qp_bits, sges: AtomicU32::new(0) },
    )
}

/// What completion queues need for as long as they live.
struct Shared {
    /// The domain that their rings are registered in.
    own_pd: Handle,
    context: Context,
    _registers: Box<Registers>,
}

struct Mthca {
    shared: Arc<Shared>,
    addresses: Pages,
    session: Arc<Session>,
    qp_bits: u32,
    /// The most gather entries, as the kernel has reported them.
    sges: AtomicU32,
}

fn create_pd(session: &Arc<Session>) -> Result<Handle> {
    let (handle, abi::PdReply { pdn, .. }) = session.call_driver(&AllocPd::default(), &())?;
    Ok(Handle::new(session, Kind::Pd, handle, pdn))
}

/// Registers memory from address zero. The handle's number is its key. Only a completion queue's
/// ring is written by the card.
pub(super) fn register_ring(
    session: &Arc<Session>,
    pd: Id,
    ring: &DmaBuffer,
    access: Access,
) -> Result<Handle> {
    let command = RegMr {
        start: ring.cpu().as_ptr().expose_provenance() as u64,
        length: ring.size() as u64,
        pd_handle: pd.handle,
        access_flags: access.bits(),
        ..Default::default()
    };
    let driver = abi::RegMr {
        mr_attrs: if access.is_empty() { 0 } else { abi::RegMr::ORDERED },
        reserved: 0,
    };
    let (reply, ()) = session.call_pinning(&command, &driver, ring.size())?;
    Ok(Handle::new(session, Kind::Region, reply.mr_handle, reply.lkey))
}

/// A record's page and its index, which are zero on Tavor.
fn locate(record: &Option<DoorbellRecord>) -> (u64, u32) {
    record.as_ref().map_or((0, 0), |record| {
        (record.page().as_ptr().expose_provenance() as u64, record.index())
    })
}

// SAFETY: each ring is made from the memory that the kernel was given, and is returned with it.
unsafe impl Provider for Mthca {
    fn quirks(&self) -> Quirks {
        Quirks {
            flushes_late: true,
            repeats_last_receive: false,
            flushes_in_software: false,
            needs_second_reset: false,
            chooses_pages_by_cpu_address: false,
            has_timestamps: false,
        }
    }

    fn describe(&self, info: &mut DeviceInfo) {
        info.features &= Features::ATOMICS
            | Features::SHARED_RECEIVE
            | Features::MULTICAST
            | Features::PATH_MIGRATION;
        info.features |=
            Features::UNRELIABLE | Features::DATAGRAM | Features::CQ_RESIZE | Features::SEND_DRAIN;
        self.sges.store(info.limits.send_sges, Relaxed);
        // Our rings are powers of two on Tavor too.
        info.limits.queue_depth = info.limits.queue_depth.checked_ilog2().map_or(0, |log| 1 << log);
    }

    fn key_bits(&self) -> (u32, u32) {
        (self.qp_bits, 0)
    }

    fn create_pd(&self) -> Result<Handle> {
        create_pd(&self.session)
    }

    fn register(&self, session: &Session, command: &RegMr) -> Result<MrReply> {
        session
            .call_pinning(command, &abi::RegMr::default(), command.length as usize)
            .map(|(reply, ())| reply)
    }

    fn create_cq(
        &self,
        command: CreateCq,
        _: &CqSpec,
    ) -> Result<(Handle, Box<dyn CqRings>, NewRing)> {
        let (ring, context) = (Ring::new(&self.shared, command.cqe)?, &self.shared.context);
        let records = context.cq_records(0, BY_KERNEL)?;
        let ((arm_db_page, arm_db_index), (set_db_page, set_db_index)) =
            (locate(&records.arm), locate(&records.consumer));
        let (lkey, pdn) = (ring.region.id.number, self.shared.own_pd.id.number);
        let driver =
            abi::CreateCq { lkey, pdn, arm_db_page, set_db_page, arm_db_index, set_db_index };
        let command = CreateCq { cqe: ring.memory.entries - 1, ..command };
        let (reply, abi::CqReply { cqn, .. }) = self.session.call_driver(&command, &driver)?;
        let handle =
            Handle::new(&self.session, Kind::Cq(command.user_handle), reply.cq_handle, cqn);
        // SAFETY: the queue's object keeps the context, the buffer and the records.
        let new = unsafe { context.cq_ring(cqn, &ring.memory, &records) };
        Ok((
            handle,
            Box::new(CqMemory { ring, older: Vec::new(), records, shared: self.shared.clone() }),
            new,
        ))
    }

    fn create_qp(&self, command: CreateQp, spec: &QpSpec) -> Result<QpParts> {
        // The kernel keeps the card's largest descriptor to itself, but one holds a datagram with the
        // most gather entries.
        let spare = if spec.service == Service::Datagram {
            0
        } else {
            ArbelDatagramSegment::SIZE - RemoteSegment::SIZE
        };
        let room = self.sges.load(Relaxed) as usize * DataSegment::SIZE + spare;
        Quantity::InlineBytes
            .at_most(spec.sizes.inline_bytes, room.saturating_sub(InlineSegment::SIZE) as u64)?;
        let mut memory = self.shared.context.qp_memory(spec, BY_KERNEL)?;
        let region = register_ring(&self.session, spec.pd, &memory.buffer, Access::empty())?;
        let ((sq_db_page, sq_db_index), (rq_db_page, rq_db_index)) =
            (locate(&memory.send_record), locate(&memory.recv_record));
        let driver = abi::CreateQp {
            lkey: region.id.number,
            reserved: 0,
            sq_db_page,
            rq_db_page,
            sq_db_index,
            rq_db_index,
        };
        let command = CreateQp {
            max_send_wr: memory.geometry.send.entries,
            max_recv_wr: memory.geometry.recv.entries,
            ..command
        };
        let (reply, ()) = self.session.call_driver(&command, &driver)?;
        let handle =
            Handle::new(&self.session, Kind::Qp(command.user_handle), reply.qp_handle, reply.qpn);
        let sizes = &mut memory.geometry.sizes;
        sizes.send_sges = sizes.send_sges.min(reply.max_send_sge);
        sizes.recv_sges = sizes.recv_sges.min(reply.max_recv_sge);
        sizes.inline_bytes = sizes.inline_bytes.min(reply.max_inline_data);
        // SAFETY: the queue pair's object keeps the memory, and the provider with its context.
        let rings = unsafe { self.shared.context.qp_rings(Qpn(reply.qpn), &memory) };
        Ok(QpParts { handle, memory: Box::new((region, memory)), key: reply.qpn, rings })
    }

    fn create_srq(&self, command: SrqCommand, spec: &SrqSpec) -> Result<SrqParts> {
        let memory = self.shared.context.srq_memory(spec.depth, spec.sges, BY_KERNEL)?;
        let region = register_ring(&self.session, spec.pd, &memory.buffer, Access::empty())?;
        let (db_page, db_index) = locate(&memory.record);
        let driver = abi::CreateSrq { lkey: region.id.number, db_index, db_page };
        let (reply, abi::SrqReply { srqn, .. }) = command.send(&self.session, &driver, 0)?;
        let handle = Handle::new(
            &self.session,
            Kind::Srq(command.plain.user_handle),
            reply.srq_handle,
            srqn,
        );
        // SAFETY: the queue's object keeps the memory, and the provider with its context.
        let ring = unsafe { self.shared.context.srq_ring(srqn, &memory) };
        Ok(SrqParts { handle, sges: spec.sges, memory: Box::new((region, memory)), ring })
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        let variant = self.shared.context.variant();
        let vector =
            mthca::address_vector(variant, pd.number, path, &self.session.port(path.port)?);
        match variant {
            Variant::Tavor => self.addresses.store(&self.session, pd, vector),
            Variant::Arbel => {
                Ok(NewAddress { object: None, vector: mthca::inline_address(vector) })
            }
        }
    }
}

struct Ring {
    /// Before the memory, so that it is deregistered first.
    region: Handle,
    memory: CqBuffer,
}

impl Ring {
    fn new(shared: &Shared, capacity: u32) -> Result<Self> {
        let (memory, pd) = (shared.context.cq_buffer(capacity)?, &shared.own_pd);
        Ok(Self {
            region: register_ring(&pd.session, pd.id, &memory.buffer, Access::LOCAL_WRITE)?,
            memory,
        })
    }
}

struct CqMemory {
    ring: Ring,
    /// The rings that the card has been told to leave.
    older: Vec<Ring>,
    records: CqRecords,
    shared: Arc<Shared>,
}

impl CqRings for CqMemory {
    fn resize(&mut self, cq: &Handle, capacity: u32) -> Result<NewRing> {
        let ring = Ring::new(&self.shared, capacity)?;
        let command = ResizeCq {
            cq_handle: cq.id.handle,
            cqe: ring.memory.entries - 1,
            ..Default::default()
        };
        let (_, ()) = cq
            .session
            .call_driver(&command, &abi::ResizeCq { lkey: ring.region.id.number, reserved: 0 })?;
        self.older.push(std::mem::replace(&mut self.ring, ring));
        // SAFETY: this value keeps the context, the buffer and the records.
        Ok(unsafe {
            self.shared.context.resized_cq_ring(cq.id.number, &self.ring.memory, &self.records)
        })
    }

    fn resized(&mut self, _: &Handle) {
        self.older.clear();
    }
}
