//! Stand-ins for a NetXtreme of each generation. Rings are sized by the kernel's formulas.
//!
//! The intended differences from libbnxt_re, which are masked here or kept out of the operations:
//!
//! - C leaves stale bytes where the card reads none: the parts of a header that an opcode does not
//!   use, the padding after inline data, and the address in an empty scatter entry.
//! - A search entry's opcode is for the driver's use. We store the card's, as Linux does.
//! - C cannot invalidate a key: it encodes no local invalidation, and a send with one as 0xff.
//! - C masks the top byte of a datagram's source with 0x18, so only those bits are set here. It
//!   reports the IP version as the service level, and we the VLAN's priority; both are zero here.
//! - C charges a failure to the oldest request, even if that succeeded, and ignores what a terminal
//!   entry says has succeeded. Only the oldest request fails here.
//! - C drops a receive that the card gave up, and we report it as flushed, to return its buffer.
//! - C flushes sends before receives, and we take the queues in any order.
//! - After a reset, C goes on with its doorbells' epoch and its place in the MSN table. We start
//!   both again, as the card does. Either is accepted then.
//! - A reset in C loses the shared receives in unpolled entries, and misses the entries that a resize
//!   has set aside. Those are polled first.
//! - We count the entries between two consumer doorbells anew after a resize. Each card checks
//!   those doorbells against its own ring; the ones that arm and acknowledge are compared.
//! - Our completion ring fills a page at least, to have room for failed queue pairs' last entries.
//! - Our queues hold exactly the depth that was asked for, and C's may hold more.
//! - We never push a request through a write-combining page, and C is offered none.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result, ensure};
use bareverbs::backend::Service;
use bareverbs::bnxt_re::layout::*;
use bareverbs::layouts;

use super::{Card, Finished, Habits, Memory, Message, Outcome, Ring, Row, Sight, view};
use crate::kernel::{Command, MOST};
use crate::libibverbs::{Sizes, Verb};

/// The mmap offsets of the pages, of which the first is fixed.
const SHARED_PAGE: u64 = 0;
const DOORBELL_PAGE: u64 = 0x1000;
const TOGGLE_PAGE: u64 = 0x2000;
const FULLNESS_PAGE: u64 = 0x3000;
const PACING_PAGE: u64 = 0x4000;
const CQN: u32 = 0x5_4321;

/// What a generation, and the kernel that drives it, are like.
#[derive(Clone, Copy)]
struct Generation {
    chip: Chip,
    exact_depths: bool,
    msn_table: bool,
    /// With that come toggle pages and pacing.
    variable: bool,
}

const FIFTH: Generation =
    Generation { chip: Chip::BCM57508, exact_depths: true, msn_table: false, variable: false };

pub const CARDS: &[Row] = &[P4, P5, P5_MSN, P7];

const P5: Row = Row {
    name: "bnxt_re",
    target: Some(2.5),
    pci_id: (VENDOR_ID, 0x1750),
    abi: 1,
    flags: 0,
    sges: FIXED_MAX_SGES as u32,
    infiniband_ports: 0,
    takes_odd_lists: true,
    ask: |sizes| sizes,
    batch: 40,
    grant: |_, asked| {
        let (send_sges, inline_bytes) = (FIXED_MAX_SGES as u32, FIXED_MAX_INLINE as u32);
        Sizes { send_sges, recv_sges: send_sges, inline_bytes, ..asked }
    },
    habits: Habits {
        inline_bytes: FIXED_MAX_INLINE as u32,
        srq_sges: Some(FIXED_MAX_SGES as u32),
        flushes_in_software: true,
        least_capacity: 64,
        acknowledges_resizes: true,
        ..Habits::NONE
    },
    new: || Box::new(BnxtRe::new(FIFTH)),
};
/// Under a kernel that rounds every ring up to a power of two.
const P4: Row = Row {
    name: "bnxt_re-p4",
    target: None,
    pci_id: (VENDOR_ID, 0x16d7),
    new: || Box::new(BnxtRe::new(Generation { chip: Chip(0x16d7), exact_depths: false, ..FIFTH })),
    ..P5
};
const P5_MSN: Row = Row {
    name: "bnxt_re-msn",
    target: None,
    new: || Box::new(BnxtRe::new(Generation { msn_table: true, ..FIFTH })),
    ..P5
};
const P7: Row = Row {
    name: "bnxt_re-p7",
    target: None,
    // Release 65 knows a P7 card by its driver, which this kernel cannot tell it.
    sges: VARIABLE_MAX_SGES as u32,
    grant: |_, asked| {
        let send_sges = asked.send_sges.max(asked.inline_bytes.div_ceil(SLOT_SIZE as u32));
        Sizes { send_sges, inline_bytes: send_sges * SLOT_SIZE as u32, ..asked }
    },
    habits: Habits { inline_bytes: (VARIABLE_MAX_SGES * SLOT_SIZE) as u32, ..P5.habits },
    new: || {
        Box::new(BnxtRe::new(Generation {
            chip: Chip::BCM57608,
            msn_table: true,
            variable: true,
            ..FIFTH
        }))
    },
    ..P5
};

layouts! {
    /// `bnxt_re_uctx_resp`.
    struct ContextReply[48, Little] {
        PAGE_BYTES: u32 = word(8);
        ENTRY_BYTES: u32 = word(12);
        CQ_DEPTH: u32 = word(16);
        HAS_CHIP_AND_MODE: u8 = quad(24)[1:0];
        PACING: bool = quad(24)[3];
        EXACT_DEPTHS: bool = quad(24)[4];
        MSN_TABLE: bool = quad(24)[6];
        CHIP: Chip = half(32);
        VARIABLE: bool = word(40)[0];
    }
    /// The driver's part of the commands that create or resize a queue.
    struct Create[40, Little] {
        RING: u64 = quad(0);
        RECEIVE_RING: u64 = quad(8);
        QP_HANDLE: u64 = quad(16);
        SEND_SLOTS: u32 = word(32);
    }
    /// An attribute of one of the driver's own methods.
    struct Attribute[16, Little] {
        ID: u16 = half(0);
        DATA: u64 = quad(8);
    }
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

struct BnxtRe {
    generation: Generation,
    shared: Memory,
    doorbell: Memory,
    toggle: Option<Memory>,
    cq: Ring,
    /// The entries written to that ring, and the epoch of its first pass.
    produced: u32,
    first_epoch: bool,
    /// Counts armings and resizes, whose toggles follow from it.
    turns: u8,
    qps: BTreeMap<u32, Qp>,
    srqs: BTreeMap<u32, ReceiveRing>,
    /// What commands have shown since the last look.
    told: Vec<Sight>,
}

impl BnxtRe {
    fn new(generation: Generation) -> Self {
        Self {
            generation,
            shared: Memory::NONE,
            doorbell: Memory::NONE,
            toggle: None,
            cq: Ring::NONE,
            produced: 0,
            first_epoch: false,
            turns: 0,
            qps: BTreeMap::new(),
            srqs: BTreeMap::new(),
            told: Vec::new(),
        }
    }

    fn entries(&self, wanted: u32) -> u32 {
        if self.generation.exact_depths { wanted } else { wanted.next_power_of_two() }
    }

    fn produce(&mut self, entry: [u8; Cqe::SIZE], trailer: CqeTrailer) {
        let phase = (self.produced / self.cq.entries).is_multiple_of(2);
        let entry = Cqe(entry).with(Cqe::TRAILER, trailer.with(CqeTrailer::PHASE, phase));
        self.cq.entry(self.produced).put(0, entry);
        self.produced += 1;
    }

    fn create_qp(
        &mut self,
        qpn: u32,
        create: &Create,
        service: Service,
        sizes: Sizes,
        shares: bool,
    ) {
        let (generation, slots) = (self.generation, create.get(Create::SEND_SLOTS));
        self.told.push(Sight { what: "a send ring's slots", queue: qpn, bytes: words(&[slots]) });
        let entries = if generation.variable {
            slots
        } else {
            self.entries(sizes.send_depth + RESERVED_SENDS as u32 + 1)
        };
        let stride = (HEADER_SLOTS + sizes.recv_sges as usize) * SLOT_SIZE;
        // SAFETY: these are the sizes that the kernel pins for such a command.
        let (send, recv) = unsafe {
            let recv = || {
                Ring::at(
                    create.get(Create::RECEIVE_RING),
                    self.entries(sizes.recv_depth + 1),
                    stride,
                )
            };
            (
                SendRing::new(create.get(Create::RING), entries, generation, service),
                (!shares).then(recv),
            )
        };
        self.qps.insert(
            qpn,
            Qp { handle: create.get(Create::QP_HANDLE), send, recv: recv.map(ReceiveRing::new) },
        );
    }

    /// Takes a consumer's doorbell, and tells whether it is the same in both stacks.
    fn consumed(&mut self, bell: Doorbell) -> bool {
        let (kind, epoch, entries) =
            (bell.get(Doorbell::KIND), bell.get(Doorbell::EPOCH), self.cq.entries);
        match kind {
            DoorbellKind::CQ_CUTOFF_ACK => self.first_epoch = epoch,
            DoorbellKind::CQ => {}
            _ => {
                self.turns = self.turns.wrapping_add(1);
                self.toggle.inspect(|page| page.put(0, words(&[u32::from(self.turns % 4)])));
            }
        }
        let consumed =
            bell.get(Doorbell::INDEX) + if epoch == self.first_epoch { 0 } else { entries };
        let unconsumed = (self.produced % (2 * entries) + 2 * entries - consumed) % (2 * entries);
        assert!(
            bell.get(Doorbell::ID) == CQN && unconsumed < entries,
            "{bell:?} after {}",
            self.produced
        );
        kind != DoorbellKind::CQ
    }
}

/// An entry for a message, without its queue pair.
fn arrival(message: &Message, is_datagram: bool) -> (ReceiveCqe, CqeTrailer) {
    let trailer = CqeTrailer::ZERO
        .with(CqeTrailer::KIND, if is_datagram { CqeKind::DATAGRAM } else { CqeKind::RECEIVE })
        .with(
            CqeTrailer::HAS_IMMEDIATE,
            matches!(message.verb, Verb::SendImmediate | Verb::WriteImmediate),
        )
        .with(CqeTrailer::IS_WRITE, matches!(message.verb, Verb::WriteImmediate));
    let entry = ReceiveCqe::ZERO
        .with(ReceiveCqe::LENGTH, message.bytes)
        .with(ReceiveCqe::IMMEDIATE, message.word);
    if !is_datagram {
        return (entry, trailer);
    }
    let entry = DatagramCqe(entry.0)
        .with(DatagramCqe::SOURCE_QPN_LOW, message.source_qpn as u16)
        .with(DatagramCqe::SOURCE_MAC, [0xff; _]);
    (
        ReceiveCqe(entry.0),
        trailer.with(CqeTrailer::SOURCE_QPN_HIGH, (message.source_qpn >> 16) as u8 & 0x18),
    )
}

impl Card for BnxtRe {
    fn command(&mut self, command: Command, request: &[u8], reply: &mut [u8]) {
        let (create, generation) = (view::<Create>(request), self.generation);
        let mut answer = |bytes: &[u8]| reply[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: these are the sizes that the kernel pins for such a command.
        let ring = |entries, stride| unsafe { Ring::at(create.get(Create::RING), entries, stride) };
        match command {
            Command::Open => answer(
                ContextReply::ZERO
                    .with(ContextReply::PAGE_BYTES, 4096)
                    .with(ContextReply::ENTRY_BYTES, Cqe::SIZE as u32)
                    .with(ContextReply::CQ_DEPTH, MOST)
                    .with(ContextReply::HAS_CHIP_AND_MODE, u8::MAX)
                    .with(ContextReply::CHIP, generation.chip)
                    .with(ContextReply::EXACT_DEPTHS, generation.exact_depths)
                    .with(ContextReply::MSN_TABLE, generation.msn_table)
                    .with(ContextReply::PACING, generation.variable)
                    .with(ContextReply::VARIABLE, generation.variable)
                    .as_ref(),
            ),
            Command::CreatePd => answer(&words(&[7, 1, DOORBELL_PAGE as u32, 0])),
            Command::CreateCq { capacity } => {
                answer(&words(&[CQN, 0, 1, 0, generation.variable.into()]));
                self.cq = ring(self.entries(capacity + 1), Cqe::SIZE);
            }
            Command::ResizeCq { capacity } => {
                self.turns = self.turns.wrapping_add(1);
                let cutoff = CqeTrailer::ZERO.with(CqeTrailer::KIND, CqeKind::CUTOFF);
                self.produce(Cqe::ZERO.0, cutoff.with(CqeTrailer::RESIZE_TOGGLE, self.turns));
                (self.cq, self.produced) = (ring(self.entries(capacity + 1), Cqe::SIZE), 0);
            }
            Command::CreateQp { qpn, service, sizes, shares } => {
                answer(&words(&[qpn]));
                self.create_qp(qpn, &create, service, sizes, shares);
            }
            Command::ResetQp { qpn } => self.qps.get_mut(&qpn).into_iter().for_each(Qp::reset),
            Command::CreateSrq { srqn, depth, .. } => {
                answer(&words(&[srqn]));
                let ring = ring(self.entries(depth + 1), FIXED_WQE_SLOTS * SLOT_SIZE);
                self.srqs.insert(srqn, ReceiveRing::new(ring));
            }
            Command::CreateAddress { number, .. } => {
                self.shared.put(0x10, words(&[0xa_0000 + number]))
            }
            Command::Register { .. } => {}
        }
    }

    fn method(&mut self, object: u16, attributes: &[u8]) -> bool {
        const PAGES: u16 = 0x1000;
        const TYPE: u16 = 0x1001;
        const OFFSET: u16 = 0x1003;
        let mut attributes = attributes.chunks(Attribute::SIZE).map(view::<Attribute>);
        let data = |id| {
            attributes
                .clone()
                .find(|it| it.get(Attribute::ID) == id)
                .map(|it| it.get(Attribute::DATA))
        };
        let (offset, length) = match (object, data(TYPE)) {
            (_, None) => return attributes.nth(1).is_none(),
            (PAGES, Some(1)) => (FULLNESS_PAGE, 0x1004),
            (PAGES, Some(2)) => (PACING_PAGE, 0x1004),
            (PAGES, _) => return false,
            _ => (TOGGLE_PAGE, 0x1005),
        };
        let Some((offset_at, length_at)) = data(OFFSET).zip(data(length)) else { return false };
        // SAFETY: the stack has named room for both.
        unsafe {
            Memory::at(offset_at, size_of::<u64>()).put(0, offset.to_ne_bytes());
            Memory::at(length_at, size_of::<u32>()).put(0, words(&[4096]));
        }
        true
    }

    fn mapped(&mut self, offset: u64, page: Memory) {
        match offset {
            SHARED_PAGE => self.shared = page,
            TOGGLE_PAGE => self.toggle = Some(page),
            // Half of all doorbells look at the register at 0x20, which says that there is room.
            PACING_PAGE => page.put(0, words(&[0x8000, 100, 900, 1000, 0x3fff_8000, 15, 0x1020])),
            FULLNESS_PAGE => page.put(0x20, words(&[1000 << 15])),
            _ => {
                self.doorbell = page.part(0, Doorbell::SIZE);
                self.doorbell.silence();
            }
        }
    }

    fn look(&mut self) -> Vec<Sight> {
        let mut sights = std::mem::take(&mut self.told);
        let Some((_, bytes)) = self.doorbell.take_writes(Doorbell::SIZE).pop() else {
            return sights;
        };
        let mut bell = view::<Doorbell>(&bytes);
        let queue = bell.get(Doorbell::ID);
        let mut see = |what, bytes| sights.push(Sight { what, queue, bytes });
        match (bell.get(Doorbell::KIND), self.qps.get_mut(&queue), self.srqs.get_mut(&queue)) {
            (DoorbellKind::SQ, Some(qp), _) => qp.send.hear(&mut bell, &mut see),
            (DoorbellKind::RQ, Some(Qp { recv: Some(recv), .. }), _) => {
                recv.hear(&mut bell, &mut see)
            }
            (DoorbellKind::SRQ, _, Some(srq)) => srq.hear(&mut bell, &mut see),
            _ => {
                if !self.consumed(bell) {
                    return sights;
                }
            }
        }
        see("a doorbell", bell.0.into());
        sights
    }

    fn fetch_sends(&mut self, _qpn: u32) {
        // The doorbell names the queue.
        self.look();
    }

    fn complete(&mut self, outcome: &Outcome) -> Result<u32> {
        let qp = self.qps.get_mut(&outcome.qpn).context("no such queue pair")?;
        let received = |message, tag, shared| {
            let (entry, trailer) = arrival(message, qp.send.is_datagram);
            let trailer = trailer.with(CqeTrailer::TAG, tag).with(CqeTrailer::FROM_SRQ, shared);
            (entry.with(ReceiveCqe::QP_HANDLE, qp.handle).0, trailer)
        };
        let (entry, trailer) = match &outcome.finished {
            Finished::Send { silent, .. } => {
                let consumer = qp.send.finish(silent + 1, outcome.failure.is_some())?;
                let entry = SendCqe::ZERO.with(SendCqe::QP_HANDLE, qp.handle);
                (entry.with(SendCqe::CONSUMER, consumer).0, CqeTrailer::ZERO)
            }
            Finished::Receive(message) => received(
                message,
                qp.recv.as_mut().and_then(|recv| recv.tags.pop_front()).unwrap_or(0),
                false,
            ),
            Finished::Shared { srqn, nth, message, .. } => {
                let tag = self.srqs.get_mut(srqn).and_then(|srq| srq.tags.remove(*nth));
                received(message, tag.context("no such shared receive")?, true)
            }
        };
        let Some(choice) = outcome.failure else {
            self.produce(entry, trailer);
            return Ok(0);
        };
        let terminal = TerminalCqe::ZERO
            .with(TerminalCqe::QP_HANDLE, qp.handle)
            .with(TerminalCqe::SEND_CONSUMER, qp.send.consumer());
        let is_send = matches!(outcome.finished, Finished::Send { .. });
        let status = match 1 + (choice % 12) as u8 {
            status if !is_send && status == ReceiveStatus::HARDWARE_FLUSHED.0 => u8::MAX,
            status => status,
        };
        self.produce(entry, trailer.with(CqeTrailer::SEND_STATUS, SendStatus(status)));
        self.produce(terminal.0, CqeTrailer::ZERO.with(CqeTrailer::KIND, CqeKind::TERMINAL));
        Ok(0)
    }

    fn flip(&mut self, qpn: u32) {
        self.qps[&qpn].send.flip();
    }
}

type See<'a> = &'a mut dyn FnMut(&'static str, Vec<u8>);

/// How far a ring has been fetched.
#[derive(Default)]
struct Cursor {
    /// In the doorbell's units, since the last reset.
    fetched: u32,
    /// The epoch of the first pass. After a reset it is taken from the next doorbell.
    is_epoch_unknown: bool,
    first_epoch: bool,
}

impl Cursor {
    fn reset(&mut self) {
        *self = Self {
            is_epoch_unknown: self.is_epoch_unknown || self.fetched != 0,
            ..Self::default()
        };
    }

    /// Gives a doorbell, up to which has been fetched, the epoch that it would have from zero.
    fn unmask(&mut self, bell: &mut Doorbell, entries: u32) {
        let (epoch, is_odd) = (bell.get(Doorbell::EPOCH), self.fetched / entries % 2 == 1);
        if std::mem::take(&mut self.is_epoch_unknown) {
            self.first_epoch = epoch != is_odd;
        }
        bell.set(Doorbell::EPOCH, epoch != self.first_epoch);
    }

    /// Where a doorbell says that the ring is filled to.
    fn end(&self, bell: &Doorbell, entries: u32) -> u32 {
        self.fetched + (bell.get(Doorbell::INDEX) + entries - self.fetched % entries) % entries
    }
}

/// Its work queues are read as a NetXtreme reads them: from where it had got to, up to a doorbell's index.
struct Qp {
    handle: u64,
    send: SendRing,
    recv: Option<ReceiveRing>,
}

impl Qp {
    fn reset(&mut self) {
        let send = &mut self.send;
        send.cursor.reset();
        (send.outstanding, send.ended) = (VecDeque::new(), 0);
        send.search.memory.put(0, vec![0; send.search.memory.bytes().len()]);
        if let Some(recv) = &mut self.recv {
            recv.cursor.reset();
            recv.tags.clear();
        }
    }
}

struct SendRing {
    is_datagram: bool,
    generation: Generation,
    /// Its entries are the doorbell's units.
    ring: Ring,
    search: Ring,
    /// The next entry of the MSN table.
    msn: u32,
    cursor: Cursor,
    /// Where each request starts that has been fetched and has not ended, and what it was.
    outstanding: VecDeque<(u32, Vec<u8>)>,
    ended: u32,
}

impl SendRing {
    /// # Safety
    ///
    /// The stack has given the card such a ring, and the search area after a reliable one.
    unsafe fn new(address: u64, entries: u32, generation: Generation, service: Service) -> Self {
        let stride = SLOT_SIZE * if generation.variable { 1 } else { FIXED_WQE_SLOTS };
        let (searched, size) = match generation {
            _ if service == Service::Datagram => (0, 0),
            Generation { msn_table: true, variable, .. } => {
                (entries.next_power_of_two() >> u8::from(variable), MsnEntry::SIZE)
            }
            Generation { chip, .. } if chip.name().is_none() => (entries, PsnEntry::SIZE),
            _ => (entries, LongPsnEntry::SIZE),
        };
        let after = address + u64::from(entries) * stride as u64;
        // SAFETY: the caller's duty is the same.
        let (ring, search) =
            unsafe { (Ring::at(address, entries, stride), Ring::at(after, searched, size)) };
        let (is_datagram, cursor, outstanding) =
            (searched == 0, Cursor::default(), VecDeque::new());
        Self { is_datagram, generation, ring, search, msn: 0, cursor, outstanding, ended: 0 }
    }

    /// The request at `index`, with zeros where the card reads nothing.
    fn fetch(&self, index: u32) -> Vec<u8> {
        let control = self.ring.entry(index).get::<WqeControl>(0);
        let size = usize::from(control.get(WqeControl::SIZE_SLOTS)).max(HEADER_SLOTS) * SLOT_SIZE;
        let mut bytes = self.ring.entry(index).bytes();
        for next in 1..size.div_ceil(self.ring.stride) as u32 {
            bytes.append(&mut self.ring.entry(index + next).bytes());
        }
        bytes.truncate(size);
        if control.get(WqeControl::INLINE) {
            let len = view::<SendWqe>(&bytes).get(SendWqe::LENGTH) as usize;
            bytes.iter_mut().skip(SendWqe::SIZE + len).for_each(|byte| *byte = 0);
        }
        let immediate = SendWqe::IMMEDIATE.offset()..SendWqe::LENGTH.offset();
        let after_send = if self.is_datagram {
            SendWqe::AH.offset() + 4
        } else {
            SendWqe::DESTINATION_QPN.offset()
        };
        let after_rdma = RdmaWqe::RKEY.offset() + 4;
        let (unused, end) = match control.get(WqeControl::OPCODE) {
            WqeOpcode::SEND => (immediate, after_send),
            WqeOpcode::SEND_IMMEDIATE => (0..0, after_send),
            WqeOpcode::WRITE | WqeOpcode::READ => (immediate, after_rdma),
            WqeOpcode::WRITE_IMMEDIATE => (0..0, after_rdma),
            WqeOpcode::FETCH_ADD => (0..0, AtomicWqe::COMPARE.offset()),
            _ => (0..0, SendWqe::SIZE),
        };
        bytes[unused].fill(0);
        bytes[end..SendWqe::SIZE].fill(0);
        bytes
    }

    fn search_entry(&mut self, index: u32) -> Vec<u8> {
        if !self.generation.msn_table {
            let mut bytes = self.search.entry(index).bytes();
            let psns = view::<PsnEntry>(&bytes).with(PsnEntry::OPCODE, 0);
            bytes[..PsnEntry::SIZE].copy_from_slice(&psns.0);
            return bytes;
        }
        // A reset has cleared the table. The first request after it is in C's next entry, or our first.
        let next = self.search.entry(self.msn).get::<MsnEntry>(0);
        if index == 0 && (next == MsnEntry::ZERO || next.get(MsnEntry::START) != 0) {
            self.msn = 0;
        }
        self.msn += 1;
        self.search.entry(self.msn - 1).bytes()
    }

    fn hear(&mut self, bell: &mut Doorbell, see: See<'_>) {
        let end = self.cursor.end(bell, self.ring.entries);
        while self.cursor.fetched < end {
            let index = self.cursor.fetched;
            let request = self.fetch(index);
            self.cursor.fetched +=
                if self.generation.variable { (request.len() / SLOT_SIZE) as u32 } else { 1 };
            see("a send descriptor", request.clone());
            if !self.is_datagram {
                see("a search entry", self.search_entry(index));
            }
            self.outstanding.push_back((index, request));
        }
        self.cursor.unmask(bell, self.ring.entries);
    }

    /// How many requests have ended, as a completion says it.
    fn consumer(&self) -> u16 {
        (self.ended % self.ring.entries) as u16
    }

    /// Ends the oldest requests, and returns what their completion says of the last.
    fn finish(&mut self, count: u32, fails: bool) -> Result<u16> {
        let mut start = 0;
        // There is one register, so a doorbell is missed if another follows it before a look.
        for _ in 0..(count as usize).min(self.outstanding.len()) {
            let Some((index, request)) = self.outstanding.pop_front() else { break };
            ensure!(
                self.fetch(index) == request,
                "the send at {index} changed while it was outstanding"
            );
            start = index % self.ring.entries;
        }
        self.ended += count;
        Ok(if fails && self.generation.variable { start as u16 } else { self.consumer() })
    }

    fn flip(&self) {
        let entry = self.ring.entry(self.cursor.fetched);
        let control = entry.get::<WqeControl>(0);
        entry.put(0, control.with(WqeControl::SOLICITED, !control.get(WqeControl::SOLICITED)));
    }
}

/// A queue pair's own receive queue, or a shared one.
struct ReceiveRing {
    ring: Ring,
    cursor: Cursor,
    /// Those of the receives that are outstanding, oldest first.
    tags: VecDeque<u32>,
}

impl ReceiveRing {
    fn new(ring: Ring) -> Self {
        Self { ring, cursor: Cursor::default(), tags: VecDeque::new() }
    }

    fn hear(&mut self, bell: &mut Doorbell, see: See<'_>) {
        let end = self.cursor.end(bell, self.ring.entries);
        for index in std::mem::replace(&mut self.cursor.fetched, end)..end {
            let mut bytes = self.ring.entry(index).bytes();
            let header = view::<ReceiveWqe>(&bytes);
            self.tags.push_back(header.get(ReceiveWqe::TAG));
            bytes.truncate(
                usize::from(header.get(ReceiveWqe::CONTROL).get(WqeControl::SIZE_SLOTS))
                    * SLOT_SIZE,
            );
            // Each stack hands out a shared queue's tags in its own order.
            if bell.get(Doorbell::KIND) == DoorbellKind::SRQ {
                bytes[..ReceiveWqe::SIZE].copy_from_slice(&header.with(ReceiveWqe::TAG, 0).0);
            }
            let entries = bytes.chunks_mut(Sge::SIZE).skip(HEADER_SLOTS);
            entries
                .filter(|entry| view::<Sge>(entry).get(Sge::LENGTH) == 0)
                .for_each(|entry| entry.fill(0));
            see("a receive descriptor", bytes);
        }
        self.cursor.unmask(bell, self.ring.entries);
    }
}
