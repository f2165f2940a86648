//! The test driver's queues.

use bareverbs::mthca::layout::*;
use bareverbs::{Lid, Lkey, Mtu, Qpn, Rkey, Srqn};
use bareverbs_model::{Fabric, Model};

use crate::driver::*;

/// Both have bits above their table's size, as the numbers of a driver that reuses them do.
pub const CQN: u32 = 0x1_0080;
pub const QPN: Qpn = Qpn(0x80_0050);
pub const SRQN: Srqn = Srqn(16);
pub const QKEY: u32 = 0x1234;
/// The size of each work queue.
pub const DEPTH: u32 = 512;
pub const STRIDE: u32 = 128;
/// The buffer holds the receive queue, shared or not, and then the send queue.
pub const SEND_OFFSET: u32 = DEPTH * STRIDE;
const LOG_STRIDE: u8 = (STRIDE as usize / SEGMENT_SIZE).ilog2() as u8;
const PORT_INFO: u16 = 0x15;
/// Where a management datagram holds the port's LID.
const LID_OFFSET: usize = 64 + 16;

/// The record of each kind has the kind's number as its index.
fn index(kind: RecordKind) -> u32 {
    kind.0.into()
}

pub fn syndrome(entry: &Cqe) -> Option<Syndrome> {
    entry.get(Cqe::OPCODE).name().map(|_| entry.get(Cqe::SYNDROME))
}

/// A send request, apart from its place.
#[derive(Clone)]
pub struct Request {
    pub opcode: SendOpcode,
    pub fence: bool,
    pub segments: Vec<u8>,
}

/// One card with one completion queue and one queue pair, whose numbers are the same on all.
pub struct End {
    pub driver: Driver,
    pub cq: CqContext,
    pub polled: u32,
    pub context: QpContext,
    pub rings: u64,
    pub sent: u32,
    pub received: u32,
    /// A page for payloads.
    pub buffer: u64,
}

impl End {
    /// The queue pair is not yet created.
    pub fn new(mut driver: Driver, service: ServiceType, log_cq: u8) -> Self {
        use QpContext as C;
        let cq = CqContext::ZERO
            .with(CqContext::TRANSLATED, true)
            .with(CqContext::START, driver.flagged(1 << log_cq))
            .with(CqContext::LOG_SIZE, log_cq)
            .with(CqContext::UAR, UAR)
            .with(CqContext::EQN, EQN as u8)
            .with(CqContext::ERROR_EQN, EQN as u8)
            .with(CqContext::PD, PD)
            .with(CqContext::LKEY, driver.key())
            .with(CqContext::CQN, CQN)
            .with(CqContext::CONSUMER_RECORD, index(RecordKind::CONSUMER))
            .with(CqContext::ARM_RECORD, index(RecordKind::ARM));
        driver.must(Opcode::SW2HW_CQ, CQN, cq);
        let (rings, buffer) = (driver.allocate(2 * SEND_OFFSET as usize), driver.allocate(PAGE));
        let mut context = C::ZERO
            .with(C::SERVICE, service)
            .with(C::MIGRATION, MigrationState::MIGRATED)
            .with(C::PRIMARY_PATH, Path::ZERO.with(Path::PORT, 1).with(Path::ACK_TIMEOUT, 8))
            .with(C::PD, PD)
            .with(C::UAR, UAR)
            .with(C::WQE_LKEY, driver.zero_based(KEY_INDEX + 1, rings, 2 * SEND_OFFSET as usize))
            .with(C::MTU, Mtu::B1024.code())
            .with(C::LOG_MAX_MESSAGE, 31)
            .with(C::LOG_SQ_SIZE, DEPTH.ilog2() as u8)
            .with(C::LOG_RQ_SIZE, DEPTH.ilog2() as u8)
            .with(C::LOG_SQ_STRIDE, LOG_STRIDE)
            .with(C::LOG_RQ_STRIDE, LOG_STRIDE)
            .with(C::SEND_OFFSET, SEND_OFFSET)
            .with(C::SEND_RECORD, index(RecordKind::SEND))
            .with(C::RECEIVE_RECORD, index(RecordKind::RECEIVE))
            .with(C::SEND_CQN, CQN)
            .with(C::RECEIVE_CQN, CQN)
            .with(C::RDB_ADDRESS, driver.rdb() as u32)
            .with(C::REMOTE_QPN, QPN)
            .with(C::QKEY, QKEY)
            .with(C::RNR_TIMER, 1);
        let own =
            [C::SEND_READS, C::SEND_WRITES, C::SEND_ATOMICS, C::SIGNAL_SENDS, C::SIGNAL_RECEIVES];
        for flag in own.into_iter().chain([C::REMOTE_READ, C::REMOTE_WRITE, C::REMOTE_ATOMIC]) {
            context.set(flag, true);
        }
        let end = Self { driver, cq, polled: 0, context, rings, sent: 0, received: 0, buffer };
        for slot in 0..DEPTH {
            let link = NextSegment::ZERO.with(NextSegment::NEXT_BLOCK, block(0, slot + 1));
            let link = match end.driver.is_tavor() {
                true => link.with(NextSegment::NEXT_OPCODE, RECEIVE_LINK),
                false => link.with(NextSegment::NEXT_SIZE_UNITS, 2),
            };
            end.driver.write(end.slot(0, slot), link);
        }
        for kind in (RecordKind::CONSUMER.0..=RecordKind::SHARED.0).map(RecordKind) {
            end.set_record(kind, 0);
        }
        end
    }

    /// Two ends on one fabric, whose queue pairs are not yet created.
    pub fn apart(model: Model, service: ServiceType, log_cq: u8) -> [Self; 2] {
        let fabric = Fabric::new();
        [(); 2].map(|()| Self::new(Driver::open(&fabric.add(model).unwrap()), service, log_cq))
    }

    pub fn join(mut ends: [Self; 2]) -> [Self; 2] {
        let lids = ends.each_mut().map(Self::lid);
        for (end, lid) in ends.iter_mut().zip(lids.into_iter().rev()) {
            let path = end.context.get(QpContext::PRIMARY_PATH).with(Path::DLID, lid);
            end.context.set(QpContext::PRIMARY_PATH, path);
            for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
                end.driver.must(opcode, QPN.0, end.mailbox());
            }
        }
        ends
    }

    pub fn pair(model: Model) -> [Self; 2] {
        Self::join(Self::apart(model, ServiceType::RC, 10))
    }

    pub fn lid(&mut self) -> Lid {
        let info = self.driver.ask(1, PORT_INFO);
        Lid(u16::from_be_bytes([info[LID_OFFSET], info[LID_OFFSET + 1]]))
    }

    pub fn mailbox(&self) -> QpMailbox {
        QpMailbox::ZERO.with(QpMailbox::CONTEXT, self.context)
    }

    /// Makes the receive ring a shared queue, for the queue pair that is yet to be created.
    pub fn share(&mut self) {
        use {ArbelSrqContext as A, TavorSrqContext as T};
        let key = self.context.get(QpContext::WQE_LKEY);
        if self.driver.is_tavor() {
            let context = T::ZERO.with(T::SIZE_UNITS, 1 << LOG_STRIDE).with(T::LKEY, key);
            self.driver.must(Opcode::SW2HW_SRQ, SRQN.0, context.with(T::PD, PD).with(T::UAR, UAR));
        } else {
            let context =
                A::ZERO.with(A::SRQN, SRQN).with(A::LKEY, key).with(A::PD, PD).with(A::UAR, UAR);
            let context =
                context.with(A::LOG_SIZE, DEPTH.ilog2() as u8).with(A::LOG_STRIDE, LOG_STRIDE);
            self.driver.must(
                Opcode::SW2HW_SRQ,
                SRQN.0,
                context.with(A::RECORD, index(RecordKind::SHARED)),
            );
        }
        self.context = self.context.with(QpContext::HAS_SRQ, true).with(QpContext::SRQN, SRQN);
    }

    /// The bus address of request `number` of the ring at `offset`.
    pub fn slot(&self, offset: u32, number: u32) -> u64 {
        self.rings + u64::from(block(offset, number)) * WQE_BLOCK as u64
    }

    pub fn edit(&self, address: u64, change: impl FnOnce(NextSegment) -> NextSegment) {
        self.driver.write(address, change(self.driver.load(address)));
    }

    pub fn record(&self, kind: RecordKind) -> u64 {
        self.driver.own.records + u64::from(index(kind)) * Record::SIZE as u64
    }

    pub fn set_record(&self, kind: RecordKind, count: u32) {
        let queue = match kind {
            RecordKind::CONSUMER | RecordKind::ARM => CQN,
            RecordKind::SHARED => SRQN.0,
            _ => QPN.0,
        };
        if !self.driver.is_tavor() {
            let record = Record::ZERO.with(Record::KIND, kind).with(Record::QUEUE, queue);
            self.driver.write(self.record(kind), record.with(Record::CONSUMER, count));
        }
    }

    pub fn data(&self, length: u32) -> [u8; 16] {
        let segment = DataSegment::ZERO.with(DataSegment::ADDRESS, self.buffer);
        segment.with(DataSegment::BYTE_COUNT, length).with(DataSegment::LKEY, self.driver.key()).0
    }

    pub fn send(&self, length: u32) -> Request {
        Request { opcode: SendOpcode::SEND, fence: false, segments: self.data(length).to_vec() }
    }

    /// A write or read of eight bytes.
    pub fn access(&self, opcode: SendOpcode, address: u64, key: Lkey) -> Request {
        let remote = RemoteSegment::ZERO.with(RemoteSegment::ADDRESS, address);
        let segments = [remote.with(RemoteSegment::RKEY, Rkey(key.0)).0, self.data(8)].concat();
        Request { opcode, fence: false, segments }
    }

    pub fn write_to(&self, peer: &Self) -> Request {
        self.access(SendOpcode::WRITE, peer.buffer, peer.driver.key())
    }

    /// Writes and links a batch, and returns its doorbell.
    pub fn build(&mut self, batch: &[Request]) -> [u8; 8] {
        use {ArbelSendDoorbell as A, NextSegment as N, TavorSendDoorbell as T};
        let (first, tavor) = (self.sent, self.driver.is_tavor());
        let units = |request: &Request| 1 + (request.segments.len() / SEGMENT_SIZE) as u8;
        for request in batch {
            let (number, slot) = (self.sent, self.slot(SEND_OFFSET, self.sent));
            self.edit(slot, |old| if tavor { N::ZERO } else { old }.with(N::ALWAYS_SET, true));
            self.driver.write(slot + N::SIZE as u64, &request.segments);
            self.edit(self.slot(SEND_OFFSET, number.wrapping_sub(1)), |link| {
                link.with(N::NEXT_BLOCK, block(SEND_OFFSET, number))
                    .with(N::NEXT_OPCODE, request.opcode)
                    .with(N::NEXT_FENCE, request.fence)
                    .with(N::NEXT_SIZE_UNITS, units(request))
                    .with(N::NEXT_HAS_DOORBELL, number == first || !tavor)
            });
            self.sent += 1;
        }
        self.set_record(RecordKind::SEND, self.sent & 0xffff);
        let head = &batch[0];
        let doorbell = T::ZERO.with(T::QPN, QPN).with(T::SIZE_UNITS, units(head));
        let doorbell = doorbell.with(T::OPCODE, head.opcode).with(T::FENCE, head.fence);
        match tavor {
            true => doorbell.with(T::BLOCK, block(SEND_OFFSET, first)).0,
            false => A(doorbell.0).with(A::COUNT, batch.len() as u8).with(A::INDEX, first as u16).0,
        }
    }

    pub fn post(&mut self, batch: &[Request]) {
        let doorbell = self.build(batch);
        self.driver.ring(SEND_DOORBELL, doorbell);
    }

    /// Posts receives for the whole buffer, with one doorbell.
    pub fn post_receives(&mut self, count: u32) {
        use {NextSegment as N, TavorReceiveDoorbell as D};
        let (first, shared) = (self.received, self.context.get(QpContext::HAS_SRQ));
        let (units, end) =
            (if shared { 0 } else { 2 }, DataSegment::ZERO.with(DataSegment::LKEY, END_OF_LIST));
        self.received += count;
        for number in first..self.received {
            let list = [self.data(PAGE as u32), end.0].concat();
            self.driver.write(self.slot(0, number) + N::SIZE as u64, list);
            if self.driver.is_tavor() {
                let link = |units| {
                    move |link: N| {
                        link.with(N::NEXT_HAS_DOORBELL, true).with(N::NEXT_SIZE_UNITS, units)
                    }
                };
                self.edit(self.slot(0, number), link(0));
                self.edit(self.slot(0, number.wrapping_sub(1)), link(units));
            }
        }
        self.set_record(
            if shared { RecordKind::SHARED } else { RecordKind::RECEIVE },
            self.received & 0xffff,
        );
        if self.driver.is_tavor() {
            let doorbell = D::ZERO.with(D::BLOCK, block(0, first)).with(D::SIZE_UNITS, units);
            let doorbell = doorbell.with(D::QUEUE, if shared { SRQN.0 } else { QPN.0 });
            self.driver.ring(RECEIVE_DOORBELL, doorbell.with(D::COUNT, count as u8));
        }
    }

    pub fn ring_cq(&self, command: TavorCqCommand, value: u32) {
        use TavorCqDoorbell as D;
        self.driver.ring(
            CQ_DOORBELL,
            D::ZERO.with(D::COMMAND, command).with(D::CQN, CQN).with(D::VALUE, value),
        );
    }

    /// Tells the card that `count` more entries have been consumed.
    pub fn consume(&mut self, count: u32) {
        self.polled = self.polled.wrapping_add(count);
        self.set_record(RecordKind::CONSUMER, self.polled);
        if self.driver.is_tavor() && count != 0 {
            self.ring_cq(TavorCqCommand::CONSUME, count - 1);
        }
    }

    /// Takes every entry that has come.
    pub fn poll(&mut self) -> Vec<Cqe> {
        let (ring, size) = (self.cq.get(CqContext::START), 1 << self.cq.get(CqContext::LOG_SIZE));
        let take =
            |ahead| self.driver.take_entry(ring, size, self.polled.wrapping_add(ahead)).map(Cqe);
        let entries: Vec<_> = (0..size).map_while(take).collect();
        self.consume(entries.len() as u32);
        entries
    }

    /// The number in its ring, and the fate, of each request that has an entry.
    pub fn results(&mut self) -> Vec<(u32, Option<Syndrome>)> {
        let number = |entry: &Cqe| entry.get(Cqe::WQE_OFFSET) / STRIDE % DEPTH;
        self.poll().iter().map(|entry| (number(entry), syndrome(entry))).collect()
    }

    /// `sequence` counts the events that have been taken, from 1.
    pub fn arm(&self, sequence: u8, solicited: bool) {
        use {ArbelCqDoorbell as D, ArmRecord as R};
        if self.driver.is_tavor() {
            let command =
                if solicited { TavorCqCommand::ARM_SOLICITED } else { TavorCqCommand::ARM_ANY };
            return self.ring_cq(command, TAVOR_ARM_VALUE);
        }
        let command = if solicited { ArbelArmCommand::SOLICITED } else { ArbelArmCommand::ANY };
        let record =
            R::ZERO.with(R::KIND, RecordKind::ARM).with(R::CQN, CQN).with(R::SEQUENCE, sequence);
        let record = record.with(R::COMMAND, command).with(R::CONSUMER, self.polled);
        self.driver.write(self.record(RecordKind::ARM), record);
        let doorbell =
            D::ZERO.with(D::CQN, CQN).with(D::SEQUENCE, sequence).with(D::COMMAND, command);
        self.driver.ring(CQ_DOORBELL, doorbell.with(D::CONSUMER, self.polled));
    }

    /// Keeps the fabric still during `action`, so that the card meets a busy queue.
    pub fn held(&mut self, action: impl FnOnce(&mut Self)) {
        let fabric = self.driver.card.fabric().clone();
        fabric.hold(true);
        action(self);
        fabric.hold(false);
        self.settle();
    }

    pub fn settle(&self) {
        self.driver.sleep(std::time::Duration::from_millis(20));
    }
}

fn block(offset: u32, number: u32) -> u32 {
    (offset + number % DEPTH * STRIDE) / WQE_BLOCK as u32
}
