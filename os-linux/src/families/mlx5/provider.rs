//! mlx5's side of a context: the rings are ours, and the kernel pins them.

use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs::backend::mlx5::{Context, CqBuffer, QueueLimits, address_vector};
use bareverbs::backend::{CqSpec, Id, NewAddress, NewRing, Owned, QpSpec, Record, SrqSpec};
use bareverbs::mlx5::layout::NO_USER_INDEX;
use bareverbs::{Device, DeviceInfo, Error, Features, GidKind, LinkLayer, Path, Qpn, Result};

use super::abi;
use super::uars::Uars;
use crate::abi::verbs::{AllocPd, CreateAh, CreateCq, CreateQp, QpPath, QpReply, ResizeCq};
use crate::uverbs::{
    self, ClockPage, CqRings, Handle, Kind, Node, Provider, QpParts, Quirks, Session, SrqCommand,
    SrqParts,
};

/// Where the driver offers the clock, counted in pages.
const CLOCK_PAGE: usize = 5 << 8;

pub fn open(node: Node) -> Result<Device> {
    let (session, reply): (_, abi::Context) = node.into_session(&abi::GetContext::new())?;
    let limits = QueueLimits {
        send_wqe_bytes: reply.max_sq_desc_sz.into(),
        recv_wqe_bytes: reply.max_rq_desc_sz.into(),
        entries: reply.max_send_wqebb.min(reply.max_recv_wr),
    };
    let (uars, cqe_bytes) = (Uars::new(&session, reply)?, reply.cqe_bytes());
    let context = Arc::new(Context::new(session.services(), (uars.first(), 0), cqe_bytes, limits)?);
    let clock = reply.clock_offset().and_then(|offset| session.map_clock(CLOCK_PAGE, offset));
    uverbs::device(session.clone(), Mlx5 { context, uars, clock, session, limits, cqe_bytes })
}

struct Mlx5 {
    context: Arc<Context>,
    uars: Arc<Uars>,
    clock: Option<ClockPage>,
    session: Arc<Session>,
    limits: QueueLimits,
    cqe_bytes: u32,
}

fn address(pointer: NonNull<u8>) -> u64 {
    pointer.as_ptr().expose_provenance() as u64
}

// SAFETY: each ring is made from the memory that the kernel was given, and is returned with it.
unsafe impl Provider for Mlx5 {
    fn quirks(&self) -> Quirks {
        Quirks {
            flushes_late: true,
            repeats_last_receive: false,
            flushes_in_software: false,
            needs_second_reset: false,
            chooses_pages_by_cpu_address: false,
            has_timestamps: true,
        }
    }

    fn describe(&self, info: &mut DeviceInfo) {
        let features = &mut info.features;
        *features |=
            Features::UNRELIABLE | Features::DATAGRAM | Features::REREGISTER | Features::CQ_RESIZE;
        // The kernel's flag says whether a UMR can load a region's pages, which a window does not need.
        features.set(Features::INVALIDATE, features.contains(Features::WINDOWS_TYPE_2));
        self.limits.describe(&mut info.limits);
        // It reports each of these by the figure that it checks the other against (`mlx5_ib_modify_qp`).
        let reads = info.limits.reads_in.min(info.limits.reads_out);
        (info.limits.reads_in, info.limits.reads_out) = (reads, reads);
    }

    /// The firmware may give a queue any number.
    fn key_bits(&self) -> (u32, u32) {
        (24, 24)
    }

    fn takes_dmabufs(&self) -> bool {
        true
    }

    fn clock(&self) -> Option<&ClockPage> {
        self.clock.as_ref()
    }

    fn create_pd(&self) -> Result<Handle> {
        let (handle, abi::PdReply { pdn }) = self.session.call_driver(&AllocPd::default(), &())?;
        Ok(Handle::new(&self.session, Kind::Pd, handle, pdn))
    }

    fn create_cq(
        &self,
        mut command: CreateCq,
        spec: &CqSpec,
    ) -> Result<(Handle, Box<dyn CqRings>, NewRing)> {
        let (context, cqe_size) = (self.context.clone(), self.cqe_bytes);
        let (ring, record) = (context.cq_buffer(command.cqe)?, context.record()?);
        let [buf_addr, db_addr] = [ring.buffer.cpu(), record.cpu()].map(address);
        let driver = abi::CreateCq { buf_addr, db_addr, cqe_size, ..Default::default() };
        command.cqe = ring.entries - 1;
        let (reply, abi::CqReply { cqn, .. }) =
            self.session.create_cq((command, spec), &driver, ring.buffer.size())?;
        let memory =
            CqMemory { ring, older: Vec::new(), record, context, cqe_size: cqe_size as u16 };
        let (kind, poller) = (Kind::Cq(command.user_handle), memory.poller(cqn));
        Ok((Handle::new(&self.session, kind, reply.cq_handle, cqn), Box::new(memory), poller))
    }

    fn create_qp(&self, command: CreateQp, spec: &QpSpec) -> Result<QpParts> {
        let memory = self.context.qp_memory(spec.service, spec.sizes)?;
        let (recv, lease) = (
            memory.geometry.recv,
            spec.low_latency.then(|| self.uars.lease(&self.session)).flatten(),
        );
        let driver = abi::CreateQp {
            buf_addr: address(memory.buffer.cpu()),
            db_addr: address(memory.record.cpu()),
            sq_wqe_count: memory.geometry.send.blocks,
            rq_wqe_count: recv.map_or(0, |recv| 1 << recv.log_entries),
            rq_wqe_shift: recv.map_or(0, |recv| recv.log_stride.into()),
            flags: lease.as_ref().map_or(0, |_| abi::CreateQp::OWN_REGISTER),
            bfreg_index: lease.as_ref().map_or(0, |lease| lease.index as u32),
            uidx: NO_USER_INDEX,
            ..Default::default()
        };
        let (reply, abi::QpReply { bfreg_index, .. }) =
            self.session.call_pinning(&command, &driver, memory.buffer.size())?;
        let handle =
            Handle::new(&self.session, Kind::Qp(command.user_handle), reply.qp_handle, reply.qpn);
        let register =
            lease.as_ref().map_or_else(|| self.uars.shared(bfreg_index), |it| Ok(it.register))?;
        // SAFETY: the queue pair's object keeps the memory and the lease, and the provider with its pages.
        let rings = unsafe { memory.rings(Qpn(reply.qpn), register) };
        Ok(QpParts { handle, memory: Box::new((memory, lease)), key: reply.qpn, rings })
    }

    /// The kernel wants the driver's part even here (`process_udata_size`).
    fn create_xrc_receiver(&self, session: &Session, command: &CreateQp) -> Result<QpReply> {
        let driver = abi::CreateQp { uidx: NO_USER_INDEX, ..Default::default() };
        session.call_driver(command, &driver).map(|(reply, abi::QpReply { .. })| reply)
    }

    fn create_srq(&self, command: SrqCommand, spec: &SrqSpec) -> Result<SrqParts> {
        let memory = self.context.srq_memory(spec.depth, spec.sges)?;
        let [buf_addr, db_addr] = [memory.buffer.cpu(), memory.record.cpu()].map(address);
        let driver =
            abi::CreateSrq { buf_addr, db_addr, uidx: NO_USER_INDEX, ..Default::default() };
        // SAFETY: the queue's object keeps the memory.
        let (ring, kind) =
            (unsafe { self.context.srq_ring(&memory) }, Kind::Srq(command.plain.user_handle));
        let (reply, abi::SrqReply { srqn, .. }) =
            command.send(&self.session, &driver, memory.buffer.size())?;
        let handle = Handle::new(&self.session, kind, reply.srq_handle, srqn);
        Ok(SrqParts { handle, sges: memory.sges(), memory: Box::new(memory), ring })
    }

    /// On Ethernet the kernel finds the next station, and its handle holds on to the source GID.
    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        let session = &self.session;
        if session.link_layer(path.port)? == LinkLayer::InfiniBand {
            return Ok(NewAddress {
                object: None,
                vector: address_vector(path, GidKind::InfiniBand)?,
            });
        }
        let source = path.route.map(|route| session.gid(path.port, route.gid_index)).transpose()?;
        let source = source.flatten().ok_or(Error::Invalid(
            "a path on Ethernet needs a route from one of the port's GIDs",
        ))?;
        let command = CreateAh {
            pd_handle: pd.handle,
            attr: QpPath::encode(path)?.into(),
            ..Default::default()
        };
        let (handle, abi::AhReply { dmac, .. }) = session.call_driver(&command, &())?;
        let object =
            Owned::new(session.services().private, Handle::new(session, Kind::Address, handle, 0))?;
        let mut resolved = *path;
        resolved.mac = path.mac.or(Some(dmac));
        Ok(NewAddress {
            object: Some(object.into()),
            vector: address_vector(&resolved, source.kind)?,
        })
    }
}

struct CqMemory {
    ring: CqBuffer,
    /// The rings that the card has been told to leave.
    older: Vec<CqBuffer>,
    record: Record,
    context: Arc<Context>,
    cqe_size: u16,
}

impl CqMemory {
    fn poller(&self, cqn: u32) -> NewRing {
        // SAFETY: this value keeps the context, the buffer and the record, and is asked once for each ring.
        unsafe { self.context.cq_ring(cqn, &self.ring, &self.record, 0) }
    }
}

impl CqRings for CqMemory {
    fn resize(&mut self, Handle { session, id, .. }: &Handle, capacity: u32) -> Result<NewRing> {
        let ring = self.context.cq_buffer(capacity)?;
        let driver = abi::ResizeCq {
            buf_addr: address(ring.buffer.cpu()),
            cqe_size: self.cqe_size,
            ..Default::default()
        };
        let command = ResizeCq { response: 0, cq_handle: id.handle, cqe: ring.entries - 1 };
        let (_, ()) = session.call_pinning(&command, &driver, ring.buffer.size())?;
        self.older.push(std::mem::replace(&mut self.ring, ring));
        Ok(self.poller(id.number))
    }

    fn resized(&mut self, _: &Handle) {
        self.older.clear();
    }
}
