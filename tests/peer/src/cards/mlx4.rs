//! A stand-in for a ConnectX.
//!
//! The intended differences from libmlx4, which are masked here or kept out of the operations:
//!
//! - We stamp free entries in runs and sooner, which keeps that off the common path. So stamps are
//!   compared in the headroom, where the card prefetches, and not beyond.
//! - C leaves stale bytes where the card reads none: the top of a control segment's second word,
//!   the padding after inline data, and a datagram's MAC and VLAN where it has none.
//! - We push through a register that is leased to the queue, and C through one that all share
//!   under a lock. What is pushed is compared, and not where.
//! - We never push a batch, even one of which just the first request was accepted.
//! - We link a shared queue's free entries in another order, so that pollers need no lock. Each
//!   card follows its own links, and what they lead to is compared.
//! - We drop a scatter entry of no bytes. C writes a count of zero, which means 2 GiB.
//! - Our queues hold exactly the depth that was asked for. We ask for what C rounded up to.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Context, Result, ensure};
use bareverbs::backend::Service;
use bareverbs::mlx4::layout::*;
use bareverbs::{Lid, Qpn, layouts};

use super::mellanox::{Receives, Srq, syndrome};
use super::{Card, Finished, Habits, Memory, Message, Outcome, Ring, Row, Sight, view};
use crate::kernel::Command;
use crate::libibverbs::{Sizes, Verb};

const BLUEFLAME_REGISTER: usize = 512;
/// XRC, memory management extensions, and windows of both types.
const FLAGS: u32 = 1 << 20 | 1 << 21 | 1 << 17 | 1 << 24;

pub const CARDS: &[Row] = &[SMALL_ENTRIES, LARGE_ENTRIES];

const SMALL_ENTRIES: Row = Row {
    name: "mlx4",
    target: Some(2.5),
    pci_id: (0x15b3, 0x1003),
    abi: 4,
    flags: FLAGS,
    sges: 32,
    infiniband_ports: 1,
    batch: 40,
    takes_odd_lists: true,
    ask: |sizes| sizes,
    grant: |_, asked| match asked.recv_depth {
        0 => asked,
        depth => Sizes {
            recv_depth: depth.next_power_of_two(),
            recv_sges: asked.recv_sges.next_power_of_two(),
            ..asked
        },
    },
    habits: Habits::NONE,
    new: || Box::new(Mlx4::new(32)),
};
const LARGE_ENTRIES: Row =
    Row { name: "mlx4-cqe64", target: None, new: || Box::new(Mlx4::new(64)), ..SMALL_ENTRIES };

layouts! {
    /// `mlx4_ib_alloc_ucontext_resp`.
    struct ContextReply[16, Little] {
        LARGE_ENTRIES: bool = word(0)[0];
        QPS: u32 = word(4);
        REGISTER_BYTES: u16 = half(8);
        REGISTERS: u16 = half(10);
        ENTRY_BYTES: u32 = word(12);
    }
    /// The driver's part of the commands that create or resize a queue.
    struct Create[24, Little] {
        BUFFER: u64 = quad(0);
        RECORD: u64 = quad(8);
        LOG_ENTRIES: u8 = byte(16);
        LOG_STRIDE: u8 = byte(17);
    }
}

struct Qp {
    datagram: bool,
    send: Ring,
    /// The sends that have been fetched and not completed, and how many came before them.
    sends: VecDeque<Vec<u8>>,
    sent: u32,
    receives: Option<Receives>,
}

struct Mlx4 {
    entry_bytes: usize,
    uar: Memory,
    blueflame: Memory,
    cq: Ring,
    cq_record: Memory,
    produced: u32,
    qps: BTreeMap<u32, Qp>,
    srqs: BTreeMap<u32, Srq>,
    /// What commands have shown since the last look.
    told: Vec<Sight>,
}

/// A send descriptor as the card reads it.
fn descriptor(mut bytes: Vec<u8>, datagram: bool, pushed: bool) -> Vec<u8> {
    let mut control = view::<ControlSegment>(&bytes);
    bytes.truncate(usize::from(control.get(ControlSegment::SIZE_UNITS)).max(1) * SEGMENT_SIZE);
    if !pushed {
        control.set(ControlSegment::BLUEFLAME_QPN, Qpn(0));
    }
    bytes[..ControlSegment::SIZE].copy_from_slice(&control.0);
    let mut at = ControlSegment::SIZE;
    match control.get(ControlSegment::OPCODE) {
        _ if datagram => {
            let mut segment = view::<DatagramSegment>(&bytes[at..]);
            let address = segment.get(DatagramSegment::ADDRESS);
            if !address.get(AddressVector::HAS_VLAN) {
                segment.set(DatagramSegment::VLAN, 0);
            }
            if address.get(AddressVector::PORT) <= SMALL_ENTRIES.infiniband_ports {
                segment.set(DatagramSegment::MAC, [0; 6]);
            }
            bytes.splice(at..(at + DatagramSegment::SIZE).min(bytes.len()), segment.0);
            at += DatagramSegment::SIZE;
        }
        SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE => at += RemoteSegment::SIZE,
        SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE | SendOpcode::SEND_INVALIDATE => {}
        _ => return bytes,
    }
    while let Some(piece) =
        bytes.get(at..).map(view::<InlineSegment>).filter(|piece| piece.get(InlineSegment::INLINE))
    {
        let end =
            (at + InlineSegment::SIZE + piece.get(InlineSegment::LENGTH) as usize).min(bytes.len());
        at = end.next_multiple_of(SEGMENT_SIZE);
        bytes[end..at].fill(0);
    }
    bytes
}

impl Qp {
    fn fetch(&self, index: u32) -> Option<Vec<u8>> {
        let entry = self.send.entry(index);
        let is_live =
            entry.get::<ControlSegment>(0).get(ControlSegment::OWNER) == self.send.is_odd(index);
        is_live.then(|| descriptor(entry.bytes(), self.datagram, false))
    }

    fn head(&self) -> u32 {
        self.sent + self.sends.len() as u32
    }

    fn look(&mut self, mut see: impl FnMut(&'static str, Vec<u8>)) {
        while let Some(send) = self.fetch(self.head()) {
            see("a send descriptor", send.clone());
            self.sends.push_back(send);
        }
        let mut stamps = Vec::new();
        for index in self.head()..=self.head() + (PREFETCH_BYTES / self.send.stride) as u32 {
            stamps.push(self.fetch(index).is_some().into());
            stamps.extend(
                self.send
                    .entry(index)
                    .bytes()
                    .chunks(WQE_BLOCK)
                    .skip(1)
                    .flat_map(|block| &block[..size_of_val(&STAMP)]),
            );
        }
        see("the owner bits and stamps of the headroom", stamps);
        self.receives.iter_mut().for_each(|receives| receives.look(&mut see));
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
        .with(Cqe::BYTE_COUNT, message.bytes)
        .with(Cqe::IMMEDIATE, message.word)
        .with(Cqe::SOURCE_QPN, Qpn(message.source_qpn))
        .with(Cqe::SLID, Lid(message.lid))
        .with(Cqe::SL, message.service_level)
        .with(Cqe::PATH_BITS, message.path_bits)
        .with(Cqe::HAS_GRH, message.routed)
}

impl Mlx4 {
    fn new(entry_bytes: usize) -> Self {
        let (nowhere, qps, srqs) = (Memory::NONE, BTreeMap::new(), BTreeMap::new());
        Self {
            entry_bytes,
            uar: nowhere,
            blueflame: nowhere,
            cq: Ring::NONE,
            cq_record: nowhere,
            produced: 0,
            qps,
            srqs,
            told: Vec::new(),
        }
    }

    fn write(&self, index: u32, entry: Cqe, valid: bool) {
        let entry = entry.with(Cqe::OWNER, self.cq.is_odd(index) == valid);
        self.cq.entry(index).put(self.entry_bytes - Cqe::SIZE, entry);
    }

    fn produce(&mut self, entry: Cqe) {
        self.write(self.produced, entry, true);
        self.produced += 1;
    }

    /// The card takes a completion ring over by marking every entry as not written yet.
    fn adopt(&mut self, ring: Ring) {
        self.cq = ring;
        (0..ring.entries).for_each(|ahead| self.write(self.produced + ahead, Cqe::ZERO, false));
    }
}

impl Card for Mlx4 {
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
            Command::Open => answer(
                ContextReply::ZERO
                    .with(ContextReply::LARGE_ENTRIES, self.entry_bytes > Cqe::SIZE)
                    .with(ContextReply::QPS, 1 << 16)
                    .with(ContextReply::REGISTER_BYTES, BLUEFLAME_REGISTER as u16)
                    .with(ContextReply::REGISTERS, 8)
                    .with(ContextReply::ENTRY_BYTES, self.entry_bytes as u32)
                    .as_ref(),
            ),
            Command::CreatePd => answer(&0x12_3456u32.to_ne_bytes()),
            Command::CreateCq { capacity } => {
                answer(&0x65_4321u32.to_ne_bytes());
                self.cq_record = record(CqRecord::SIZE);
                self.adopt(ring(0, capacity + 1, self.entry_bytes));
            }
            Command::ResizeCq { capacity } => {
                self.produce(Cqe::ZERO.with(Cqe::OPCODE, CqeOpcode::RESIZE));
                self.adopt(ring(0, capacity + 1, self.entry_bytes));
            }
            Command::CreateQp { qpn, service, sizes, shares } => {
                let shape = [create.get(Create::LOG_ENTRIES), create.get(Create::LOG_STRIDE)];
                self.told.push(Sight {
                    what: "a send ring's shape",
                    queue: qpn,
                    bytes: shape.into(),
                });
                let (send_entries, send_stride) = (1 << shape[0], 1 << shape[1]);
                let receives = !shares && service != Service::XrcSend;
                let recv_entries = if receives { sizes.recv_depth } else { 0 };
                let recv_stride = sizes.recv_sges as usize * DataSegment::SIZE;
                let (send_at, recv_at) = match recv_stride > send_stride {
                    true => (recv_entries as usize * recv_stride, 0),
                    false => (0, send_entries as usize * send_stride),
                };
                let qp = Qp {
                    datagram: service == Service::Datagram,
                    send: ring(send_at, send_entries, send_stride),
                    sends: VecDeque::new(),
                    sent: 0,
                    receives: receives.then(|| {
                        Receives::new(
                            ring(recv_at, recv_entries, recv_stride),
                            record(ReceiveRecord::SIZE),
                        )
                    }),
                };
                self.qps.insert(qpn, qp);
            }
            Command::ResetQp { qpn } => {
                if let Some(qp) = self.qps.get_mut(&qpn) {
                    (qp.sends, qp.sent) = (VecDeque::new(), 0);
                    qp.receives.iter_mut().for_each(Receives::reset);
                }
            }
            Command::CreateSrq { srqn, depth, sges } => {
                answer(&srqn.to_ne_bytes());
                let srq = Srq::new(|entries, stride| ring(0, entries, stride), depth, sges, record);
                self.srqs.insert(srqn, srq);
            }
            Command::Register { .. } | Command::CreateAddress { .. } => {}
        }
    }

    fn mapped(&mut self, offset: u64, registers: Memory) {
        registers.silence();
        // The third page is the clock's.
        match offset / 4096 {
            0 => self.uar = registers,
            1 => self.blueflame = registers,
            _ => {}
        }
    }

    fn look(&mut self) -> Vec<Sight> {
        let mut sights = std::mem::take(&mut self.told);
        for (&queue, qp) in &mut self.qps {
            qp.look(|what, bytes| sights.push(Sight { what, queue, bytes }));
        }
        for (&queue, srq) in &mut self.srqs {
            srq.look(|what, bytes| sights.push(Sight { what, queue, bytes }));
        }
        sights.push(Sight {
            what: "the completion queue's record",
            queue: 0,
            bytes: self.cq_record.bytes(),
        });
        for (offset, bytes) in self.uar.take_writes(CqDoorbell::SIZE) {
            sights.push(Sight { what: "the doorbell at this offset", queue: offset as u32, bytes });
        }
        for (_, bytes) in self.blueflame.take_writes(BLUEFLAME_REGISTER / 2) {
            let Qpn(queue) = view::<ControlSegment>(&bytes).get(ControlSegment::BLUEFLAME_QPN);
            let datagram = self.qps.get(&queue).is_some_and(|qp| qp.datagram);
            sights.push(Sight {
                what: "a pushed descriptor",
                queue,
                bytes: descriptor(bytes, datagram, true),
            });
        }
        sights
    }

    fn fetch_sends(&mut self, qpn: u32) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.look(|_, _| ());
        }
    }

    fn complete(&mut self, outcome: &Outcome) -> Result<u32> {
        let qp = self.qps.get_mut(&outcome.qpn).context("no such queue pair");
        let mut qpn = outcome.qpn;
        let mut entry = match outcome.finished {
            Finished::Send { silent, bytes } => {
                let qp = qp?;
                let mut control = ControlSegment::ZERO;
                for _ in 0..=silent {
                    let fetched = qp.sends.pop_front().context("a send was never seen")?;
                    control = view(&fetched);
                    ensure!(
                        qp.fetch(qp.sent) == Some(fetched),
                        "send {} changed while it was outstanding",
                        qp.sent
                    );
                    qp.sent += 1;
                }
                Cqe::ZERO
                    .with(Cqe::IS_SEND, true)
                    .with(Cqe::SEND_OPCODE, control.get(ControlSegment::OPCODE))
                    .with(Cqe::BYTE_COUNT, bytes)
                    .with(Cqe::WQE_INDEX, (qp.sent - 1) as u16)
            }
            Finished::Receive(message) => {
                let receives = qp?.receives.as_mut().context("there is no receive queue")?;
                arrival(&message).with(Cqe::WQE_INDEX, receives.take())
            }
            Finished::Shared { srqn, nth, xrc, mut message } => {
                if xrc {
                    (qpn, message.source_qpn) = (qpn | XRC_QPN_BIT, srqn);
                }
                let srq = self.srqs.get_mut(&srqn).context("no such shared queue")?;
                arrival(&message).with(Cqe::WQE_INDEX, srq.take(nth))
            }
        };
        if let Some(choice) = outcome.failure {
            entry.set(Cqe::OPCODE, CqeOpcode::ERROR);
            entry.set(Cqe::SYNDROME, syndrome(choice));
            entry.set(Cqe::VENDOR_SYNDROME, (choice >> 8) as u8);
        }
        self.produce(entry.with(Cqe::QPN, Qpn(qpn)));
        Ok(0)
    }

    fn flip(&mut self, qpn: u32) {
        let entry = self.qps[&qpn].send.entry(self.qps[&qpn].head());
        let control = entry.get::<ControlSegment>(0);
        entry.put(
            0,
            control.with(ControlSegment::SOLICITED, !control.get(ControlSegment::SOLICITED)),
        );
    }
}
