//! A stand-in for a ConnectX-5.
//!
//! The intended differences from libmlx5, which are masked here or kept out of the operations:
//!
//! - We ask for CQEs of version 0, which name a queue by its number. C asks for version 1.
//! - C leaves stale bytes where the card reads none: most of an XRC segment, the fields of a key
//!   that a UMR does not change, an addition's second operand, and the padding after inline data.
//! - C adds a bind's size to every WQE's gather list and inline data, though a bind has neither. Our
//!   rings are smaller, and allow other lengths. WQEs are compared by their index.
//! - After refusing too much inline data, C rings with the refused WQE and forgets a UMR's fence. So
//!   only we are asked to refuse a request that is too long.
//! - C keeps a UMR's fence through a reset.
//! - What is pushed is compared, and not through which register.
//! - We never push a batch, even one of which just the first request was accepted.
//! - We link a shared queue's free entries in another order. Each card follows its own links.
//! - Our queues hold exactly the depth that was asked for. We ask for what C rounded up to.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result, ensure};
use bareverbs::backend::Service;
use bareverbs::mlx5::layout::*;
use bareverbs::{Lid, Qpn, layouts};

use super::mellanox::{Receives, Srq, syndrome};
use super::{Card, Finished, Habits, Memory, Message, Outcome, Ring, Row, Sight, view};
use crate::kernel::Command;
use crate::libibverbs::Verb;

const BLUEFLAME_REGISTER: usize = 512;
/// The registers that libmlx5 uses without a lock, of the 16 that it asks for (`need_uuar_lock`). A
/// real kernel gives them to a process's first four QPs.
const UNLOCKED_REGISTERS: [u32; 4] = [24, 25, 28, 29];
/// XRC, memory management extensions, and windows of both types.
const FLAGS: u32 = 1 << 20 | 1 << 21 | 1 << 17 | 1 << 24;

pub const CARDS: &[Row] = &[SMALL_ENTRIES, LARGE_ENTRIES];

const SMALL_ENTRIES: Row = Row {
    name: "mlx5",
    target: Some(2.3),
    pci_id: (0x15b3, 0x1017),
    abi: 1,
    flags: FLAGS,
    sges: 30,
    infiniband_ports: 1,
    batch: 40,
    takes_odd_lists: true,
    ask: |sizes| sizes,
    grant: |_, asked| asked,
    habits: Habits {
        has_other_lengths: true,
        has_roce_v2: true,
        has_extended_calls: true,
        ..Habits::NONE
    },
    new: || Box::new(Mlx5::new(64)),
};
/// On a CPU with such cache lines. libmlx5 keeps to CQEs of 64 bytes there, and we do not.
const LARGE_ENTRIES: Row =
    Row { name: "mlx5-cqe128", target: None, new: || Box::new(Mlx5::new(128)), ..SMALL_ENTRIES };

layouts! {
    /// `mlx5_ib_alloc_ucontext_req_v2`.
    struct ContextRequest[32, Little] {
        REGISTERS: u32 = word(0);
        CQE_VERSION: u8 = byte(16);
    }
    /// `mlx5_ib_alloc_ucontext_resp`.
    struct ContextReply[72, Little] {
        QPS: u32 = word(0);
        REGISTER_BYTES: u32 = word(4);
        REGISTERS: u32 = word(8);
        CACHE_LINE: u32 = word(12);
        SEND_WQE_BYTES: u16 = half(16);
        RECV_WQE_BYTES: u16 = half(18);
        SEND_BLOCKS: u32 = word(20);
        RECV_DEPTH: u32 = word(24);
        SRQ_DEPTH: u32 = word(28);
        PORTS: u16 = half(32);
        CQE_VERSION: u8 = byte(44);
        RESOLVES_ADDRESSES: bool = byte(45)[1];
        LOG_UAR_BYTES: u32 = word(56);
        UARS_PER_PAGE: u32 = word(60);
        FURTHER_REGISTERS: u32 = word(64);
    }
    /// The driver's part of the commands that create or resize a queue.
    struct Create[40, Little] {
        BUFFER: u64 = quad(0);
        RECORD: u64 = quad(8);
        NEW_CQE_BYTES: u16 = half(8);
        CQE_BYTES: u32 = word(16);
        SEND_BLOCKS: u32 = word(16);
        RECV_ENTRIES: u32 = word(20);
        LOG_RECV_STRIDE: u32 = word(24);
        SRQ_USER_INDEX: u32 = word(24);
        QP_USER_INDEX: u32 = word(32);
    }
}

struct Qp {
    service: Service,
    user_index: u32,
    send: Ring,
    record: Memory,
    /// The sends that have been fetched and not completed, and the blocks before and after them.
    sends: VecDeque<Vec<u8>>,
    sent: u32,
    fetched: u32,
    receives: Option<Receives>,
}

struct Mlx5 {
    cache_line: u32,
    context: ContextRequest,
    uars: Vec<Memory>,
    cq: Ring,
    cq_record: Memory,
    produced: u32,
    qps: BTreeMap<u32, Qp>,
    /// Each with its user index.
    srqs: BTreeMap<u32, (Srq, u32)>,
}

/// Clears what a UMR's key context has beyond the fields that it changes.
fn mask_key(key: &mut [u8], binds: bool) {
    let (given, mut read) = (view::<KeyContext>(key), KeyContext::ZERO);
    read.set(KeyContext::FREE, given.get(KeyContext::FREE));
    read.set(KeyContext::QPN, given.get(KeyContext::QPN));
    read.set(KeyContext::VARIANT, given.get(KeyContext::VARIANT));
    if binds {
        use KeyContext as K;
        for right in [K::LOCAL_WRITE, K::REMOTE_READ, K::REMOTE_WRITE, K::REMOTE_ATOMIC] {
            read.set(right, given.get(right));
        }
        for field in [K::START, K::LENGTH] {
            read.set(field, given.get(field));
        }
    }
    key.copy_from_slice(&read.0);
}

/// A WQE as the card reads it.
fn descriptor(mut bytes: Vec<u8>, service: Service) -> Vec<u8> {
    let mut control = view::<ControlSegment>(&bytes);
    bytes.resize(usize::from(control.get(ControlSegment::SIZE_UNITS)).max(1) * SEGMENT_SIZE, 0);
    if control.get(ControlSegment::INDEX) == 0 && control.get(ControlSegment::FENCE) == Fence::SMALL
    {
        control.set(ControlSegment::FENCE, Fence::NONE);
        bytes[..ControlSegment::SIZE].copy_from_slice(&control.0);
    }
    let (opcode, mut at) = (control.get(ControlSegment::OPCODE), ControlSegment::SIZE);
    if opcode == SendOpcode::UMR {
        let binds = view::<UmrSegment>(&bytes[at..]).get(UmrSegment::SET_LENGTH);
        mask_key(&mut bytes[at + UmrSegment::SIZE..][..KeyContext::SIZE], binds);
        return bytes;
    }
    if service == Service::XrcSend {
        bytes[at..][size_of::<u32>()..XrcSegment::SIZE].fill(0);
        at += XrcSegment::SIZE;
    }
    match opcode {
        _ if service == Service::Datagram => at += DatagramSegment::SIZE,
        SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE => at += RemoteSegment::SIZE,
        SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE | SendOpcode::SEND_INVALIDATE => {}
        SendOpcode::FETCH_ADD => {
            bytes[at + RemoteSegment::SIZE..][size_of::<u64>()..AtomicSegment::SIZE].fill(0);
            return bytes;
        }
        _ => return bytes,
    }
    let data = view::<InlineSegment>(bytes.get(at..).unwrap_or_default());
    if data.get(InlineSegment::INLINE) {
        bytes[at + InlineSegment::SIZE + data.get(InlineSegment::LENGTH) as usize..].fill(0);
    }
    bytes
}

fn blocks(wqe: &[u8]) -> u32 {
    wqe.len().div_ceil(WQE_BLOCK) as u32
}

impl Qp {
    fn fetch(&self, index: u32) -> Vec<u8> {
        let units = self.send.entry(index).get::<ControlSegment>(0).get(ControlSegment::SIZE_UNITS);
        let blocks = (usize::from(units) * SEGMENT_SIZE).div_ceil(WQE_BLOCK).max(1) as u32;
        let bytes = (index..index + blocks).flat_map(|block| self.send.entry(block).bytes());
        descriptor(bytes.collect(), self.service)
    }

    fn look(&mut self, mut see: impl FnMut(&'static str, Vec<u8>)) {
        let record = self.record.get::<QueueRecord>(0);
        see("a queue pair's record", record.0.into());
        while record.get(QueueRecord::SEND_BLOCKS).wrapping_sub(self.fetched as u16) as i16 > 0 {
            let send = self.fetch(self.fetched);
            self.fetched += blocks(&send);
            see("a send descriptor", send.clone());
            self.sends.push_back(send);
        }
        self.receives.iter_mut().for_each(|receives| receives.look(&mut see));
    }

    /// Finishes the oldest send, and returns its control segment.
    fn finish_send(&mut self) -> Result<ControlSegment> {
        let fetched = self.sends.pop_front().context("a send was never seen")?;
        ensure!(
            self.fetch(self.sent) == fetched,
            "send {} changed while it was outstanding",
            self.sent
        );
        self.sent += blocks(&fetched);
        Ok(view(&fetched))
    }
}

fn arrival(message: &Message) -> Cqe {
    let opcode = match message.verb {
        Verb::WriteImmediate => CqeOpcode::WRITE_IMMEDIATE,
        Verb::SendImmediate => CqeOpcode::SEND_IMMEDIATE,
        Verb::SendInvalidate => CqeOpcode::SEND_INVALIDATE,
        _ => CqeOpcode::SEND,
    };
    Cqe::ZERO
        .with(Cqe::OPCODE, opcode)
        .with(Cqe::SOLICITED, message.word & 1 != 0)
        .with(Cqe::BYTE_COUNT, message.bytes)
        .with(Cqe::IMMEDIATE, message.word)
        .with(Cqe::SOURCE_QPN, Qpn(message.source_qpn))
        .with(Cqe::SLID, Lid(message.lid))
        .with(Cqe::SL, message.service_level)
        .with(Cqe::PATH_BITS, message.path_bits)
        .with(Cqe::GRH, message.routed.into())
}

impl Mlx5 {
    fn new(cache_line: u32) -> Self {
        Self {
            cache_line,
            context: ContextRequest::ZERO,
            uars: Vec::new(),
            cq: Ring::NONE,
            cq_record: Memory::NONE,
            produced: 0,
            qps: BTreeMap::new(),
            srqs: BTreeMap::new(),
        }
    }

    fn cqe_version(&self) -> u8 {
        self.context.get(ContextRequest::CQE_VERSION).min(1)
    }

    fn describe(&self) -> ContextReply {
        use ContextReply as R;
        R::ZERO
            .with(R::QPS, 1 << 16)
            .with(R::REGISTER_BYTES, BLUEFLAME_REGISTER as u32)
            .with(R::REGISTERS, self.context.get(ContextRequest::REGISTERS).next_multiple_of(2))
            .with(R::CACHE_LINE, self.cache_line)
            .with(R::SEND_WQE_BYTES, 1024)
            .with(R::RECV_WQE_BYTES, 512)
            .with(R::SEND_BLOCKS, 1 << 15)
            .with(R::RECV_DEPTH, 1 << 15)
            .with(R::SRQ_DEPTH, 1 << 15)
            .with(R::PORTS, 2)
            .with(R::CQE_VERSION, self.cqe_version())
            .with(R::RESOLVES_ADDRESSES, true)
            .with(R::LOG_UAR_BYTES, PAGE_BYTES.ilog2())
            .with(R::UARS_PER_PAGE, 1)
            .with(R::FURTHER_REGISTERS, 1024)
    }

    fn produce(&mut self, entry: Cqe) {
        let entry = entry.with(Cqe::OWNER, self.cq.is_odd(self.produced));
        self.cq.entry(self.produced).put(self.cq.stride - Cqe::SIZE, entry);
        self.produced += 1;
    }

    /// What has been written to a UAR at that offset.
    fn register(&self, offset: usize, mut bytes: Vec<u8>) -> Sight {
        let Qpn(queue) = view::<ControlSegment>(&bytes).get(ControlSegment::QPN);
        let is_pushed = bytes[8..ControlSegment::SIZE] != [Memory::SILENCE; 8];
        match self.qps.get(&queue).filter(|_| offset >= SEND_DOORBELL) {
            Some(qp) if is_pushed => {
                Sight { what: "a pushed descriptor", queue, bytes: descriptor(bytes, qp.service) }
            }
            Some(_) => {
                bytes.truncate(8);
                Sight { what: "a send doorbell", queue, bytes }
            }
            None => Sight { what: "the registers at this offset", queue: offset as u32, bytes },
        }
    }
}

impl Card for Mlx5 {
    fn command(&mut self, command: Command, request: &[u8], reply: &mut [u8]) {
        let create = view::<Create>(request);
        let mut answer = |bytes: &[u8]| reply[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: these are the sizes that the kernel pins for such a command.
        let ring = |offset: usize, entries, stride| unsafe {
            Ring::at(create.get(Create::BUFFER) + offset as u64, entries, stride)
        };
        // SAFETY: as above.
        let record = |size| unsafe { Memory::at(create.get(Create::RECORD), size) };
        match command {
            Command::Open => {
                self.context = view(request);
                answer(self.describe().as_ref());
            }
            Command::CreatePd => answer(&0x12_3456u32.to_ne_bytes()),
            Command::CreateCq { capacity } => {
                answer(&0x65_4321u32.to_ne_bytes());
                self.cq_record = record(CqRecord::SIZE);
                self.cq = ring(0, capacity + 1, create.get(Create::CQE_BYTES) as usize);
            }
            Command::ResizeCq { capacity } => {
                self.produce(Cqe::ZERO.with(Cqe::OPCODE, CqeOpcode::RESIZE));
                self.cq = ring(0, capacity + 1, create.get(Create::NEW_CQE_BYTES).into());
            }
            Command::CreateQp { qpn, service, .. } => {
                if self.context.get(ContextRequest::REGISTERS) >= 16 {
                    let register = UNLOCKED_REGISTERS[self.qps.len() % UNLOCKED_REGISTERS.len()];
                    answer(&register.to_ne_bytes());
                }
                let stride = 1 << create.get(Create::LOG_RECV_STRIDE);
                let recv = ring(0, create.get(Create::RECV_ENTRIES), stride);
                let send_at = recv.entries as usize * stride;
                let record = record(QueueRecord::SIZE);
                let qp = Qp {
                    service,
                    user_index: create.get(Create::QP_USER_INDEX),
                    send: ring(send_at, create.get(Create::SEND_BLOCKS), WQE_BLOCK),
                    record,
                    sends: VecDeque::new(),
                    sent: 0,
                    fetched: 0,
                    receives: (recv.entries != 0).then(|| Receives::new(recv, record)),
                };
                self.qps.insert(qpn, qp);
            }
            Command::ResetQp { qpn } => {
                if let Some(qp) = self.qps.get_mut(&qpn) {
                    (qp.sends, qp.sent, qp.fetched) = (VecDeque::new(), 0, 0);
                    qp.receives.iter_mut().for_each(Receives::reset);
                }
            }
            Command::CreateSrq { srqn, depth, sges } => {
                answer(&srqn.to_ne_bytes());
                let srq = Srq::new(|entries, stride| ring(0, entries, stride), depth, sges, record);
                self.srqs.insert(srqn, (srq, create.get(Create::SRQ_USER_INDEX)));
            }
            // The next station is the one whose link-local GID this is.
            Command::CreateAddress { gid: [.., a, b, c, _, _, d, e, f], .. } => {
                answer(&[10, 0, 0, 0, a ^ 2, b, c, d, e, f]);
            }
            Command::Register { .. } => {}
        }
    }

    fn mapped(&mut self, _: u64, registers: Memory) {
        registers.silence();
        self.uars.push(registers);
    }

    fn look(&mut self) -> Vec<Sight> {
        let mut sights = Vec::new();
        for (&queue, qp) in &mut self.qps {
            qp.look(|what, bytes| sights.push(Sight { what, queue, bytes }));
        }
        for (&queue, (srq, _)) in &mut self.srqs {
            srq.look(|what, bytes| sights.push(Sight { what, queue, bytes }));
        }
        let bytes = self.cq_record.bytes();
        sights.push(Sight { what: "the completion queue's record", queue: 0, bytes });
        let writes = self.uars.iter().flat_map(|uar| uar.take_writes(BLUEFLAME_REGISTER / 2));
        sights.extend(writes.map(|(offset, bytes)| self.register(offset, bytes)));
        sights
    }

    fn fetch_sends(&mut self, qpn: u32) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.look(|_, _| ());
        }
    }

    fn complete(&mut self, outcome: &Outcome) -> Result<u32> {
        let is_indexed = self.cqe_version() == 1;
        let qp = self.qps.get_mut(&outcome.qpn).context("no such queue pair")?;
        let mut user_index = qp.user_index;
        let mut entry = match outcome.finished {
            Finished::Send { silent, bytes } => {
                (0..silent).try_for_each(|_| qp.finish_send().map(drop))?;
                let control = qp.finish_send()?;
                Cqe::ZERO
                    .with(Cqe::SEND_OPCODE, control.get(ControlSegment::OPCODE))
                    .with(Cqe::BYTE_COUNT, bytes)
                    .with(Cqe::WQE_INDEX, control.get(ControlSegment::INDEX))
            }
            Finished::Receive(message) => {
                let receives = qp.receives.as_mut().context("there is no receive queue")?;
                arrival(&message).with(Cqe::WQE_INDEX, receives.take())
            }
            Finished::Shared { srqn, nth, xrc, message } => {
                let (srq, own_index) = self.srqs.get_mut(&srqn).context("no such shared queue")?;
                user_index = if xrc { *own_index } else { user_index };
                arrival(&message).with(Cqe::WQE_INDEX, srq.take(nth)).with(Cqe::SRQN, srqn)
            }
        };
        if is_indexed {
            entry.set(Cqe::SRQN, user_index);
        }
        if let Some(choice) = outcome.failure {
            let is_send = matches!(outcome.finished, Finished::Send { .. });
            let opcode = if is_send { CqeOpcode::SEND_ERROR } else { CqeOpcode::RECEIVE_ERROR };
            entry.set(Cqe::OPCODE, opcode);
            entry.set(Cqe::SYNDROME, syndrome(choice));
            entry.set(Cqe::VENDOR_SYNDROME, (choice >> 8) as u8);
        }
        // An XRC receive comes through a queue pair that another process may own.
        let is_xrc = matches!(outcome.finished, Finished::Shared { xrc: true, .. });
        self.produce(entry.with(Cqe::QPN, Qpn(outcome.qpn | u32::from(is_xrc) << 20)));
        Ok(0)
    }

    fn flip(&mut self, qpn: u32) {
        let entry = self.qps[&qpn].send.entry(self.qps[&qpn].fetched);
        let control = entry.get::<ControlSegment>(0);
        entry.put(
            0,
            control.with(ControlSegment::SOLICITED, !control.get(ControlSegment::SOLICITED)),
        );
    }
}
