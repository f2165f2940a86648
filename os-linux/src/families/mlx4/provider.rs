//! mlx4's side of a context: the rings are ours, and the kernel pins them.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use bareverbs::backend::mlx4::{self, BlueFlamePage, Context, CqBuffer, Page};
use bareverbs::backend::{CqSpec, Id, NewAddress, NewRing, QpSpec, Record, Service, SrqSpec};
use bareverbs::{Device, DeviceInfo, Features, LinkLayer, Path, Qpn, Result};

use super::abi;
use crate::abi::verbs::{AllocPd, CreateCq, CreateQp, QueryDeviceEx, ResizeCq};
use crate::sys::{self, Registers};
use crate::uverbs::{
    self, ClockPage, CqRings, Handle, Kind, Node, Provider, QpParts, Quirks, Session, SrqCommand,
    SrqParts,
};

/// Where the driver offers each page of registers, counted in pages.
const UAR_PAGE: usize = 0;
const BLUEFLAME_PAGE: usize = 1;
const CLOCK_PAGE: usize = 3;

pub fn open(node: Node) -> Result<Device> {
    let version = node.abi;
    let (session, reply) = node.into_session(&())?;
    let reply = abi::Context::decode(version, reply);
    let map = |page| session.map_registers((page * sys::page_size()) as u64).map(Arc::new);
    // Without BlueFlame every send rings a doorbell, which is only slower.
    let registers = (map(UAR_PAGE)?, map(BLUEFLAME_PAGE).ok());
    let page = |registers: &Registers| Page {
        // SAFETY: the provider keeps the registers in place, and outlives the context and every ring.
        window: unsafe { &*ptr::from_ref(&registers.window) },
        offset: 0,
    };
    let blueflame = registers.1.as_deref().map(|registers| BlueFlamePage {
        page: page(registers),
        register_bytes: reply.bf_reg_size.into(),
        registers: reply.bf_regs_per_page.into(),
    });
    let context =
        Arc::new(Context::new(session.services(), page(&registers.0), blueflame, reply.cqe_size)?);
    let qp_bits = reply.qp_tab_size.checked_next_power_of_two().map_or(u32::BITS, u32::ilog2);
    let device = session.call_driver(&QueryDeviceEx::default(), &()).ok();
    let offset = device.and_then(|(_, device): (_, abi::DeviceReply)| device.clock_offset());
    let clock = offset.and_then(|offset| session.map_clock(CLOCK_PAGE, offset));
    uverbs::device(
        session.clone(),
        Mlx4 { clock, context, _registers: registers, session, qp_bits },
    )
}

struct Mlx4 {
    clock: Option<ClockPage>,
    context: Arc<Context>,
    _registers: (Arc<Registers>, Option<Arc<Registers>>),
    session: Arc<Session>,
    qp_bits: u32,
}

fn address(pointer: NonNull<u8>) -> u64 {
    pointer.as_ptr().expose_provenance() as u64
}

// SAFETY: each ring is made from the memory that the kernel was given, and is returned with it.
unsafe impl Provider for Mlx4 {
    fn quirks(&self) -> Quirks {
        Quirks {
            flushes_late: true,
            repeats_last_receive: false,
            flushes_in_software: false,
            needs_second_reset: false,
            // `mlx4_ib_reg_user_mr` does. In Linux 6.12 even a small region can get the largest.
            chooses_pages_by_cpu_address: true,
            has_timestamps: true,
        }
    }

    fn describe(&self, info: &mut DeviceInfo) {
        info.features |= Features::UNRELIABLE
            | Features::DATAGRAM
            | Features::REREGISTER
            | Features::CQ_RESIZE
            | Features::SEND_DRAIN;
    }

    /// The kernel does not say how many numbers shared receive queues have.
    fn key_bits(&self) -> (u32, u32) {
        (self.qp_bits, 24)
    }

    fn clock(&self) -> Option<&ClockPage> {
        self.clock.as_ref()
    }

    fn create_pd(&self) -> Result<Handle> {
        let (handle, abi::PdReply { pdn, .. }) =
            self.session.call_driver(&AllocPd::default(), &())?;
        Ok(Handle::new(&self.session, Kind::Pd, handle, pdn))
    }

    fn create_cq(
        &self,
        command: CreateCq,
        spec: &CqSpec,
    ) -> Result<(Handle, Box<dyn CqRings>, NewRing)> {
        let (ring, record) = (self.context.cq_buffer(command.cqe)?, self.context.record()?);
        let driver =
            abi::CreateCq { buf_addr: address(ring.buffer.cpu()), db_addr: address(record.cpu()) };
        let command = CreateCq { cqe: ring.entries - 1, ..command };
        let (reply, abi::CqReply { cqn, .. }) =
            self.session.create_cq((command, spec), &driver, ring.buffer.size())?;
        let handle =
            Handle::new(&self.session, Kind::Cq(command.user_handle), reply.cq_handle, cqn);
        // SAFETY: the queue's object keeps the context, the buffer and the record.
        let new = unsafe { self.context.cq_ring(cqn, &ring, &record, 0) };
        Ok((
            handle,
            Box::new(CqMemory { ring, older: Vec::new(), record, context: self.context.clone() }),
            new,
        ))
    }

    fn create_qp(&self, mut command: CreateQp, spec: &QpSpec) -> Result<QpParts> {
        let mut padded = *spec;
        if spec.srq.is_none() && spec.service != Service::XrcSend {
            // The kernel insists on a receive queue here, even if it will never be used.
            padded.sizes.recv_depth = spec.sizes.recv_depth.max(1);
            (command.max_recv_wr, command.max_recv_sge) =
                (padded.sizes.recv_depth, spec.sizes.recv_sges.max(1));
        }
        let memory = self.context.qp_memory(&padded)?;
        let driver = abi::CreateQp {
            buf_addr: address(memory.buffer.cpu()),
            db_addr: memory.record.as_ref().map_or(0, |record| address(record.cpu())),
            log_sq_bb_count: memory.geometry.send.log_entries,
            log_sq_stride: memory.geometry.send.log_stride,
            ..Default::default()
        };
        let (reply, ()) = self.session.call_pinning(&command, &driver, memory.buffer.size())?;
        let handle =
            Handle::new(&self.session, Kind::Qp(command.user_handle), reply.qp_handle, reply.qpn);
        // SAFETY: the queue pair's object keeps the memory, and the provider with its context.
        let mut rings = unsafe { self.context.qp_rings(Qpn(reply.qpn), &memory) };
        rings.sizes.recv_depth = spec.sizes.recv_depth;
        Ok(QpParts { handle, memory: Box::new(memory), key: reply.qpn, rings })
    }

    fn create_srq(&self, command: SrqCommand, spec: &SrqSpec) -> Result<SrqParts> {
        let memory = self.context.srq_memory(spec.depth, spec.sges)?;
        // SAFETY: the queue's object keeps the memory.
        let ring = unsafe { self.context.srq_ring(&memory) };
        let driver = abi::CreateSrq {
            buf_addr: address(memory.buffer.cpu()),
            db_addr: address(memory.record.cpu()),
        };
        let (reply, abi::SrqReply { srqn, .. }) =
            command.send(&self.session, &driver, memory.buffer.size())?;
        let handle = Handle::new(
            &self.session,
            Kind::Srq(command.plain.user_handle),
            reply.srq_handle,
            srqn,
        );
        Ok(SrqParts { handle, sges: memory.sges(), memory: Box::new(memory), ring })
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        let link_layer = self.session.link_layer(path.port)?;
        let path =
            if link_layer == LinkLayer::Ethernet { self.session.resolve(path)? } else { *path };
        Ok(NewAddress { object: None, vector: mlx4::address_vector(pd.number, &path, link_layer)? })
    }
}

struct CqMemory {
    ring: CqBuffer,
    /// The rings that the card has been told to leave.
    older: Vec<CqBuffer>,
    record: Record,
    context: Arc<Context>,
}

impl CqRings for CqMemory {
    fn resize(&mut self, cq: &Handle, capacity: u32) -> Result<NewRing> {
        let ring = self.context.cq_buffer(capacity)?;
        let command =
            ResizeCq { cq_handle: cq.id.handle, cqe: ring.entries - 1, ..Default::default() };
        let driver = abi::ResizeCq { buf_addr: address(ring.buffer.cpu()) };
        let (_, ()) = cq.session.call_pinning(&command, &driver, ring.buffer.size())?;
        self.older.push(std::mem::replace(&mut self.ring, ring));
        // SAFETY: this value keeps the context, the buffer and the record.
        Ok(unsafe { self.context.cq_ring(cq.id.number, &self.ring, &self.record, 0) })
    }

    fn resized(&mut self, _: &Handle) {
        self.older.clear();
    }
}
