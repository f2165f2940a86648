//! Stand-ins for an InfiniHost, in both variants.
//!
//! The intended differences from libmthca, which are masked here or kept out of the operations:
//!
//! - C leaves stale bytes where the card reads none: the immediate of a request that has none, and
//!   the padding after inline data.
//! - We drop a gather or scatter entry of no bytes. C writes a count of zero, which means 2 GiB.
//! - C moves its chain on before it checks a request's size, so a refusal breaks the chain. No
//!   oversized request is posted.
//! - C writes InfiniBand's code for a static rate where the card wants its own. We convert it, as
//!   the kernel does.
//! - Each stack has its own regions for its rings and for Tavor's address vectors. What the keys
//!   lead to is compared.
//! - We free each run of Tavor's completions with a doorbell of its own, before their requests' places
//!   are reused; C rings once for each poll. The entries that have been freed are compared.
//! - We link a shared queue's free entries in another order, and keep our own list outside the
//!   ring. Each card follows its own links, and what they lead to is compared.
//! - Our rings are powers of two on Tavor too, and we preset Arbel's receives to all the entries that are granted.
//!   Both stacks are asked for such sizes.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result, ensure};
use bareverbs::backend::Service;
use bareverbs::mthca::layout::*;
use bareverbs::{Lid, Lkey, Qpn, layouts};

use super::mellanox::{scatter_list, syndrome};
use super::{Card, Finished, Memory, Message, Outcome, Ring, Row, Sight, view};
use crate::kernel::Command;
use crate::libibverbs::{Sizes, Verb};

const CQN: u32 = 0x65_4321;

pub const CARDS: &[Row] = &[ARBEL, TAVOR];

const TAVOR: Row = Row {
    name: "mthca-tavor",
    target: Some(2.2),
    pci_id: (0x15b3, 0x5a44),
    abi: 1,
    flags: 0,
    sges: 30,
    infiniband_ports: 2,
    batch: 600,
    takes_odd_lists: false,
    ask: |sizes| Sizes {
        recv_sges: grant(Service::Reliable, sizes).recv_sges,
        ..powers_of_two(sizes)
    },
    grant,
    habits: super::Habits::NONE,
    new: || Box::new(Mthca::new(Variant::Tavor)),
};
const ARBEL: Row = Row {
    name: "mthca-arbel",
    pci_id: (0x15b3, 0x6282),
    new: || Box::new(Mthca::new(Variant::Arbel)),
    ..TAVOR
};

fn powers_of_two(sizes: Sizes) -> Sizes {
    let round = |depth: u32| if depth == 0 { 0 } else { depth.next_power_of_two() };
    Sizes { send_depth: round(sizes.send_depth), recv_depth: round(sizes.recv_depth), ..sizes }
}

fn header_bytes(service: Service) -> usize {
    NextSegment::SIZE
        + if service == Service::Datagram {
            ArbelDatagramSegment::SIZE
        } else {
            RemoteSegment::SIZE
        }
}

fn send_stride(service: Service, sizes: Sizes) -> usize {
    let payload = (sizes.send_sges as usize * DataSegment::SIZE)
        .max(sizes.inline_bytes as usize + InlineSegment::SIZE);
    (header_bytes(service) + payload).next_power_of_two().max(WQE_BLOCK)
}

fn receive_stride(sges: u32) -> usize {
    (NextSegment::SIZE + sges as usize * DataSegment::SIZE).next_power_of_two().max(WQE_BLOCK)
}

/// The kernel grants all that fits in the entries.
fn grant(service: Service, asked: Sizes) -> Sizes {
    let room = send_stride(service, asked) - header_bytes(service);
    let sges = |bytes: usize| ((bytes / DataSegment::SIZE) as u32).min(TAVOR.sges);
    Sizes {
        send_sges: sges(room),
        inline_bytes: (room - InlineSegment::SIZE) as u32,
        recv_sges: sges(receive_stride(asked.recv_sges) - NextSegment::SIZE),
        ..powers_of_two(asked)
    }
}

layouts! {
    /// The driver's part of the commands that create or resize a queue.
    struct Create[32, Little] {
        LKEY: Lkey = word(0);
        SHARED_INDEX: u32 = word(4);
        /// A completion queue's arm record, or that of a send queue or a shared one.
        FIRST_PAGE: u64 = quad(8);
        SECOND_PAGE: u64 = quad(16);
        FIRST_INDEX: u32 = word(24);
        SECOND_INDEX: u32 = word(28);
    }
}

/// A chain of requests, as the card walks it.
struct Queue {
    ring: Ring,
    /// Where the ring starts in its buffer.
    offset: u32,
    record: Option<Memory>,
    /// The requests that have been fetched and not completed, and how many came before them.
    fetched: VecDeque<(NextSegment, Vec<u8>)>,
    done: u32,
}

impl Queue {
    fn head(&self) -> u32 {
        self.done + self.fetched.len() as u32
    }

    fn offset_of(&self, index: u32) -> u32 {
        self.offset + index % self.ring.entries * self.ring.stride as u32
    }

    /// The link that leads to the next request, if that has been posted. `rung` is what a new
    /// doorbell says of it.
    fn next_link(&self, rung: Option<NextSegment>) -> Option<NextSegment> {
        let before = self.ring.entry(self.head() + self.ring.entries - 1).bytes();
        let link = view::<NextSegment>(&before[..NextSegment::SIGNALED.offset()]);
        match self.record {
            Some(record) => {
                (record.get::<Record>(0).get(Record::COUNT) != self.head() as u16).then_some(link)
            }
            // Until the first request, the last entry's link is whatever a reset left.
            None if self.head() == 0 && rung.is_none() => None,
            // In a ring of one, each request links to itself.
            None if self.ring.entries == 1 => rung,
            // A batch that fills the ring clears the link to its own start.
            None if link.get(NextSegment::NEXT_SIZE_UNITS) == 0 => rung,
            None => Some(link),
        }
    }

    /// How many more requests Tavor's error entry stands for, if the card has heard `doorbells` more.
    fn flush(&mut self, mut doorbells: u16) -> u32 {
        let mut count = 0;
        while let Some((link, _)) = self.fetched.front()
            && let Some(left) =
                doorbells.checked_sub(link.get(NextSegment::NEXT_HAS_DOORBELL).into())
        {
            self.fetched.pop_front();
            (doorbells, count) = (left, count + 1);
        }
        self.done += count;
        count
    }

    fn doorbells(&self) -> u16 {
        self.fetched.iter().filter(|(link, _)| link.get(NextSegment::NEXT_HAS_DOORBELL)).count()
            as u16
    }
}

struct Qp {
    datagram: bool,
    send: Queue,
    recv: Queue,
}

struct Srq {
    ring: Ring,
    record: Option<Memory>,
    /// On Tavor, the entry that was fetched last.
    last: Option<u32>,
    offered: u16,
    next: u32,
    outstanding: Vec<u32>,
}

struct Mthca {
    variant: Variant,
    uar: Memory,
    /// Where each key's region starts.
    regions: BTreeMap<Lkey, u64>,
    cq: Ring,
    cq_records: Vec<Memory>,
    produced: u32,
    qps: BTreeMap<u32, Qp>,
    srqs: BTreeMap<u32, Srq>,
}

/// A send descriptor as the card reads it, from its flags on.
fn descriptor(
    entry: Memory,
    link: NextSegment,
    vector: impl FnOnce(&[u8]) -> Option<AddressVector>,
) -> Vec<u8> {
    let mut bytes = entry.bytes();
    bytes.truncate(usize::from(link.get(NextSegment::NEXT_SIZE_UNITS)).max(1) * SEGMENT_SIZE);
    let (opcode, mut at) = (link.get(NextSegment::NEXT_OPCODE), NextSegment::SIZE);
    bytes[..NextSegment::SIGNALED.offset()].fill(0);
    if !matches!(opcode, SendOpcode::SEND_IMMEDIATE | SendOpcode::WRITE_IMMEDIATE) {
        bytes[NextSegment::IMMEDIATE.offset()..at].fill(0);
    }
    if let Some(vector) = vector(&bytes[at..]) {
        bytes[at..][..AddressVector::SIZE]
            .copy_from_slice(&vector.with(AddressVector::STATIC_RATE, 0).0);
        // What follows the Q_Key is padding too.
        bytes[at + ArbelDatagramSegment::QKEY.offset() + size_of::<u32>()
            ..at + ArbelDatagramSegment::SIZE]
            .fill(0);
        at += ArbelDatagramSegment::SIZE;
    } else if matches!(opcode, SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE) {
        at += RemoteSegment::SIZE;
    } else if !matches!(opcode, SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE) {
        return bytes;
    }
    let piece = view::<InlineSegment>(bytes.get(at..).unwrap_or_default());
    if piece.get(InlineSegment::INLINE) {
        let end =
            (at + InlineSegment::SIZE + piece.get(InlineSegment::LENGTH) as usize).min(bytes.len());
        bytes[end..].fill(0);
    }
    bytes
}

fn arrival(message: &Message) -> Cqe {
    let packets = match message.verb {
        Verb::WriteImmediate => {
            [LastPacket::WRITE_ONLY_IMMEDIATE, LastPacket::WRITE_LAST_IMMEDIATE]
        }
        Verb::SendImmediate => [LastPacket::SEND_ONLY_IMMEDIATE, LastPacket::SEND_LAST_IMMEDIATE],
        _ => [LastPacket::SEND_ONLY, LastPacket::SEND_LAST],
    };
    Cqe::ZERO
        .with(Cqe::LAST_PACKET, packets[usize::from(message.bytes > 2048)])
        .with(Cqe::BYTE_COUNT, message.bytes)
        .with(Cqe::IMMEDIATE, message.word)
        .with(Cqe::SOURCE_QPN, Qpn(message.source_qpn))
        .with(Cqe::SLID, Lid(message.lid))
        .with(Cqe::SL, message.service_level)
        .with(Cqe::PATH_BITS, message.path_bits)
        .with(Cqe::HAS_GRH, message.routed)
}

impl Mthca {
    fn new(variant: Variant) -> Self {
        let (regions, qps, srqs) = Default::default();
        Self {
            variant,
            uar: Memory::NONE,
            regions,
            cq: Ring::NONE,
            cq_records: Vec::new(),
            produced: 0,
            qps,
            srqs,
        }
    }

    fn send(&self, qp: &Qp, index: u32, link: NextSegment) -> Vec<u8> {
        descriptor(qp.send.ring.entry(index), link, |segment| {
            let tavor = view::<TavorDatagramSegment>(segment);
            qp.datagram.then(|| match self.regions.get(&tavor.get(TavorDatagramSegment::LKEY)) {
                Some(base) if self.variant == Variant::Tavor => {
                    let address = base.wrapping_add(tavor.get(TavorDatagramSegment::ADDRESS));
                    // SAFETY: a stack that names memory outside its region fails this test either way.
                    unsafe { Memory::at(address, AddressVector::SIZE) }.get(0)
                }
                _ => view(segment),
            })
        })
    }

    fn look_at_qp(
        &self,
        queue: u32,
        qp: &mut Qp,
        rung: &[(usize, Vec<u8>)],
        mut see: impl FnMut(&'static str, Vec<u8>),
    ) {
        let ours =
            |bytes: &[u8]| view::<TavorSendDoorbell>(bytes).get(TavorSendDoorbell::QPN).0 == queue;
        let rung_at = |place| {
            rung.iter()
                .find(|(offset, bytes)| *offset == place && ours(bytes))
                .map(|(_, bytes)| bytes)
        };
        let first = |units| {
            NextSegment::ZERO
                .with(NextSegment::NEXT_HAS_DOORBELL, true)
                .with(NextSegment::NEXT_SIZE_UNITS, units)
        };
        let mut send_rung =
            rung_at(SEND_DOORBELL).map(|bytes| view::<TavorSendDoorbell>(bytes)).map(|doorbell| {
                first(doorbell.get(TavorSendDoorbell::SIZE_UNITS))
                    .with(NextSegment::NEXT_OPCODE, doorbell.get(TavorSendDoorbell::OPCODE))
            });
        let mut recv_rung = rung_at(RECEIVE_DOORBELL).map(|bytes| {
            first(view::<TavorReceiveDoorbell>(bytes).get(TavorReceiveDoorbell::SIZE_UNITS))
        });
        while let Some(link) = qp.send.next_link(send_rung.take()) {
            let send = self.send(qp, qp.send.head(), link);
            see("a send's link and descriptor", [link.as_ref(), &send].concat());
            qp.send.fetched.push_back((link, send));
        }
        while qp.recv.ring.entries != 0
            && let Some(link) = qp.recv.next_link(recv_rung.take())
        {
            let entry = qp.recv.ring.entry(qp.recv.head()).bytes();
            let entry =
                &entry[..usize::from(link.get(NextSegment::NEXT_SIZE_UNITS)).max(1) * SEGMENT_SIZE];
            let flags = &entry[NextSegment::SIGNALED.offset()..NextSegment::IMMEDIATE.offset()];
            see(
                "a receive's link and descriptor",
                [link.as_ref(), flags, &scatter_list(&entry[NextSegment::SIZE..])].concat(),
            );
            qp.recv.fetched.push_back((link, Vec::new()));
        }
        for record in [qp.send.record, qp.recv.record].into_iter().flatten() {
            see("a work queue's record", record.bytes());
        }
    }
}

impl Srq {
    fn look(&mut self, mut is_rung: bool, mut see: impl FnMut(&'static str, Vec<u8>)) {
        self.record.inspect(|record| see("a shared queue's record", record.bytes()));
        while match (self.record, self.last) {
            (Some(record), _) => record.get::<Record>(0).get(Record::COUNT) != self.offered,
            _ if std::mem::take(&mut is_rung) => true,
            (None, None) => false,
            (None, Some(last)) => {
                self.ring.entry(last).get::<NextSegment>(0).get(NextSegment::NEXT_HAS_DOORBELL)
            }
        } {
            let entry = self.ring.entry(self.next);
            see("a shared receive descriptor", scatter_list(&entry.bytes()[NextSegment::SIZE..]));
            self.outstanding.push(self.next);
            let link = entry.get::<NextSegment>(0);
            see(
                "the kind of its link",
                vec![link.get(NextSegment::NEXT_OPCODE).0, link.get(NextSegment::NEXT_SIZE_UNITS)],
            );
            self.last = Some(self.next);
            self.next =
                link.get(NextSegment::NEXT_BLOCK) * WQE_BLOCK as u32 / self.ring.stride as u32;
            self.offered = self.offered.wrapping_add(1);
        }
    }
}

impl Card for Mthca {
    fn command(&mut self, command: Command, request: &[u8], reply: &mut [u8]) {
        let (create, arbel) = (view::<Create>(request), self.variant == Variant::Arbel);
        let mut answer =
            |words: [u32; 2]| reply.copy_from_slice(words.map(u32::to_ne_bytes).as_flattened());
        let buffer = self.regions.get(&create.get(Create::LKEY)).copied().unwrap_or(0);
        // SAFETY: the kernel works out these sizes, and the stack has registered that much.
        let ring = |offset: u32, entries, stride| unsafe {
            Ring::at(buffer + u64::from(offset), entries, stride)
        };
        let record = |page, index| {
            let place =
                u64::from(create.get::<u32>(index) % RECORDS_PER_PAGE) * Record::SIZE as u64;
            // SAFETY: the kernel pins the whole page.
            arbel.then(|| unsafe { Memory::at(create.get::<u64>(page) + place, Record::SIZE) })
        };
        let records = || {
            [
                record(Create::FIRST_PAGE, Create::FIRST_INDEX),
                record(Create::SECOND_PAGE, Create::SECOND_INDEX),
            ]
        };
        match command {
            Command::Open => answer([1 << 16, 1 << 18]),
            Command::CreatePd => answer([0x12_3456, 0]),
            Command::Register { start, address, key } => {
                _ = self.regions.insert(Lkey(key), start.wrapping_sub(address))
            }
            Command::CreateCq { capacity } => {
                answer([CQN, 0]);
                self.cq_records = records().into_iter().flatten().collect();
                self.cq = ring(0, capacity + 1, Cqe::SIZE);
            }
            Command::ResizeCq { capacity } => {
                // Tavor keeps its index modulo the ring's size.
                self.produced = if arbel { self.produced } else { self.produced % self.cq.entries };
                self.cq = ring(0, capacity + 1, Cqe::SIZE);
            }
            Command::CreateQp { qpn, service, sizes, .. } => {
                let (send_stride, recv_stride) =
                    (send_stride(service, sizes), receive_stride(sizes.recv_sges));
                let send_offset =
                    (sizes.recv_depth as usize * recv_stride).next_multiple_of(send_stride) as u32;
                let queue = |offset, entries, stride, record| Queue {
                    ring: ring(offset, entries, stride),
                    offset,
                    record,
                    fetched: VecDeque::new(),
                    done: 0,
                };
                let [send_record, recv_record] = records();
                let send = queue(send_offset, sizes.send_depth, send_stride, send_record);
                let recv = queue(0, sizes.recv_depth, recv_stride, recv_record);
                self.qps.insert(qpn, Qp { datagram: service == Service::Datagram, send, recv });
            }
            Command::ResetQp { qpn } => {
                for queue in
                    self.qps.get_mut(&qpn).into_iter().flat_map(|qp| [&mut qp.send, &mut qp.recv])
                {
                    (queue.fetched, queue.done) = (VecDeque::new(), 0);
                }
            }
            Command::CreateSrq { srqn, depth, sges } => {
                answer([srqn, 0]);
                let ring = ring(
                    0,
                    if arbel { (depth + 1).next_power_of_two() } else { depth + 1 },
                    receive_stride(sges),
                );
                let record = record(Create::FIRST_PAGE, Create::SHARED_INDEX);
                self.srqs.insert(
                    srqn,
                    Srq { ring, record, last: None, offered: 0, next: 0, outstanding: Vec::new() },
                );
            }
            Command::CreateAddress { .. } => {}
        }
    }

    fn mapped(&mut self, _offset: u64, registers: Memory) {
        registers.silence();
        self.uar = registers;
    }

    fn look(&mut self) -> Vec<Sight> {
        let (mut rung, mut sights) = (self.uar.take_writes(TavorSendDoorbell::SIZE), Vec::new());
        let mut shared_rung = None;
        for (offset, bytes) in &mut rung {
            let doorbell = view::<TavorReceiveDoorbell>(bytes);
            if let (RECEIVE_DOORBELL, Some(srq)) =
                (*offset, self.srqs.get(&doorbell.get(TavorReceiveDoorbell::QUEUE)))
            {
                // Its offset is counted from the entry that the card expects next.
                let expected = srq.next * (srq.ring.stride / WQE_BLOCK) as u32;
                *bytes = doorbell
                    .with(
                        TavorReceiveDoorbell::BLOCK,
                        doorbell.get(TavorReceiveDoorbell::BLOCK) ^ expected,
                    )
                    .0
                    .into();
                shared_rung = Some(doorbell.get(TavorReceiveDoorbell::QUEUE));
            } else if *offset == CQ_DOORBELL && self.variant == Variant::Tavor {
                let doorbell = view::<TavorCqDoorbell>(bytes);
                if doorbell.get(TavorCqDoorbell::COMMAND) == TavorCqCommand::CONSUME {
                    *bytes = doorbell.with(TavorCqDoorbell::VALUE, 0).0.into();
                }
            }
        }
        let mut qps = std::mem::take(&mut self.qps);
        for (&queue, qp) in &mut qps {
            self.look_at_qp(queue, qp, &rung, |what, bytes| {
                sights.push(Sight { what, queue, bytes })
            });
        }
        self.qps = qps;
        for (&queue, srq) in &mut self.srqs {
            srq.look(shared_rung == Some(queue), |what, bytes| {
                sights.push(Sight { what, queue, bytes })
            });
        }
        let owners = self
            .cq
            .memory
            .bytes()
            .chunks(Cqe::SIZE)
            .map(|entry| entry[Cqe::OWNER.offset()])
            .collect();
        sights.push(Sight { what: "the owners of the completion ring", queue: CQN, bytes: owners });
        sights.extend(self.cq_records.iter().map(|record| Sight {
            what: "a completion queue's record",
            queue: CQN,
            bytes: record.bytes(),
        }));
        sights.extend(rung.into_iter().map(|(offset, bytes)| Sight {
            what: "the doorbell at this offset",
            queue: offset as u32,
            bytes,
        }));
        sights
    }

    fn fetch_sends(&mut self, qpn: u32) {
        let rung = self.uar.take_writes(TavorSendDoorbell::SIZE);
        if let Some(mut qp) = self.qps.remove(&qpn) {
            self.look_at_qp(qpn, &mut qp, &rung, |_, _| ());
            self.qps.insert(qpn, qp);
        }
    }

    fn complete(&mut self, outcome: &Outcome) -> Result<u32> {
        let mut qp = self.qps.remove(&outcome.qpn).context("no such queue pair")?;
        let (mut entry, queue) = match outcome.finished {
            Finished::Send { silent, bytes } => {
                let mut link = NextSegment::ZERO;
                for _ in 0..=silent {
                    let fetched;
                    (link, fetched) =
                        qp.send.fetched.pop_front().context("a send was never seen")?;
                    ensure!(
                        self.send(&qp, qp.send.done, link) == fetched,
                        "send {} changed while it was outstanding",
                        qp.send.done
                    );
                    qp.send.done += 1;
                }
                let entry = Cqe::ZERO
                    .with(Cqe::IS_SEND, true)
                    .with(Cqe::SEND_OPCODE, link.get(NextSegment::NEXT_OPCODE))
                    .with(Cqe::BYTE_COUNT, bytes)
                    .with(
                        Cqe::WQE_OFFSET,
                        qp.send.offset_of(qp.send.done - 1)
                            | u32::from(link.get(NextSegment::NEXT_SIZE_UNITS)),
                    );
                (entry, Some(&mut qp.send))
            }
            Finished::Receive(message) => {
                qp.recv.fetched.pop_front().context("a receive was never seen")?;
                qp.recv.done += 1;
                (
                    arrival(&message).with(Cqe::WQE_OFFSET, qp.recv.offset_of(qp.recv.done - 1)),
                    Some(&mut qp.recv),
                )
            }
            Finished::Shared { srqn, nth, message, .. } => {
                let srq = self.srqs.get_mut(&srqn).context("no such shared queue")?;
                (
                    arrival(&message).with(
                        Cqe::WQE_OFFSET,
                        srq.outstanding.remove(nth) * srq.ring.stride as u32,
                    ),
                    None,
                )
            }
        };
        let mut flushed = 0;
        if let Some(choice) = outcome.failure {
            let opcode = if entry.get(Cqe::IS_SEND) {
                CqeOpcode::SEND_ERROR
            } else {
                CqeOpcode::RECEIVE_ERROR
            };
            entry =
                entry.with(Cqe::OPCODE, opcode).with(Cqe::IS_SEND, false).with(Cqe::IMMEDIATE, 0);
            if let Some(queue) = queue.filter(|_| self.variant == Variant::Tavor) {
                entry.set(Cqe::DOORBELLS, (choice >> 16) as u16 % (queue.doorbells() + 1));
                flushed = queue.flush(entry.get(Cqe::DOORBELLS));
            }
            // C repeats the card's own code in each flush that it makes up.
            entry.set(Cqe::VENDOR_SYNDROME, if flushed == 0 { (choice >> 8) as u8 } else { 0 });
            entry.set(Cqe::SYNDROME, syndrome(choice));
        }
        self.qps.insert(outcome.qpn, qp);
        self.cq.entry(self.produced).put(0, entry.with(Cqe::QPN, Qpn(outcome.qpn)));
        self.produced += 1;
        Ok(flushed)
    }

    fn flip(&mut self, qpn: u32) {
        let entry = self.qps[&qpn].send.ring.entry(self.qps[&qpn].send.head());
        let own = entry.get::<NextSegment>(0);
        entry.put(0, own.with(NextSegment::SOLICITED, !own.get(NextSegment::SOLICITED)));
    }
}
