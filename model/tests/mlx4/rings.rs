//! The test driver's queues.

use bareverbs::mlx4::layout::*;
use bareverbs::{Lid, Lkey, Mtu, Qpn, Rkey, Srqn};
use bareverbs_model::{Fabric, Model};

use crate::driver::*;

pub const CQN: u32 = 128;
pub const LOG_CQ: u8 = 6;
pub const QPN: Qpn = Qpn(80);
pub const SRQN: Srqn = Srqn(64);
pub const QKEY: u32 = 0x1234;
pub const SENDS: u16 = 32;
pub const STRIDE: usize = 128;
/// The requests that the card reads ahead in.
pub const HEADROOM: u16 = (PREFETCH_BYTES / STRIDE + 1) as u16;
const RECEIVES: u16 = 16;
const RECEIVE_STRIDE: usize = 32;
/// Where the BlueFlame page of [`UAR`] lies.
pub const BLUEFLAME: usize = (8 << 20) + UAR as usize * PAGE;

pub fn data(address: u64, length: u32, key: u32) -> [u8; 16] {
    let segment = DataSegment::ZERO.with(DataSegment::ADDRESS, address);
    segment.with(DataSegment::BYTE_COUNT, length).with(DataSegment::LKEY, Lkey(key)).0
}

pub fn remote(address: u64, key: u32) -> [u8; 16] {
    RemoteSegment::ZERO.with(RemoteSegment::ADDRESS, address).with(RemoteSegment::RKEY, Rkey(key)).0
}

pub fn syndrome(entry: &Cqe) -> Option<Syndrome> {
    (entry.get(Cqe::OPCODE) == CqeOpcode::ERROR).then(|| entry.get(Cqe::SYNDROME))
}

/// One card with one completion queue and one queue pair, whose numbers are the same on all.
pub struct End {
    pub driver: Driver,
    pub cq_ring: u64,
    pub log_cq: u8,
    pub cq_record: u64,
    pub polled: u32,
    arms: u8,
    pub context: QpContext,
    pub send_ring: u64,
    pub sent: u16,
    receive_ring: u64,
    pub receive_record: u64,
    received: u16,
    /// A page for payloads.
    pub buffer: u64,
}

impl End {
    /// Its rings start at index `first`. The queue pair is not yet created.
    pub fn new(mut driver: Driver, service: ServiceType, first: u32) -> Self {
        use QpContext as C;
        let [cq_ring, send_ring, receive_ring, buffer] =
            [PAGE; 4].map(|size| driver.allocate(size));
        let [cq_record, receive_record] = [8; 2].map(|size| driver.allocate(size));
        driver.write(cq_record, first.to_be_bytes());
        driver.write(receive_record, first.to_be_bytes());
        let cq = CqContext::ZERO
            .with(CqContext::LOG_SIZE, LOG_CQ)
            .with(CqContext::UAR, UAR)
            .with(CqContext::EQN, EQN as u8)
            .with(CqContext::PRODUCER, first)
            .with(CqContext::CONSUMER, first)
            .with(CqContext::RECORD, cq_record)
            .with(CqContext::MTT_OFFSET, driver.list(&[cq_ring]));
        driver.must(Opcode::SW2HW_CQ, CQN, cq);
        let context = C::ZERO
            .with(C::SERVICE, service)
            .with(C::MIGRATION, MigrationState::MIGRATED)
            .with(C::PD, PD)
            .with(C::UAR, UAR)
            .with(C::MTU, Mtu::B1024.code())
            .with(C::LOG_MAX_MESSAGE, 30)
            .with(C::LOG_SQ_SIZE, SENDS.ilog2() as u8)
            .with(C::LOG_SQ_STRIDE, (STRIDE / SEGMENT_SIZE).ilog2() as u8)
            .with(C::LOG_RQ_SIZE, RECEIVES.ilog2() as u8)
            .with(C::LOG_RQ_STRIDE, (RECEIVE_STRIDE / SEGMENT_SIZE).ilog2() as u8)
            .with(C::SEND_CQN, CQN)
            .with(C::RECEIVE_CQN, CQN)
            .with(C::REMOTE_QPN, QPN)
            .with(C::QKEY, QKEY)
            .with(C::RETRY_COUNT, 1)
            .with(C::RNR_TIMER, 1)
            .with(C::REMOTE_READ, true)
            .with(C::REMOTE_WRITE, true)
            .with(C::REMOTE_ATOMIC, true)
            .with(C::SQ_COUNTER, first as u16)
            .with(C::RQ_COUNTER, first as u16)
            .with(C::RECORD, receive_record)
            .with(C::MTT_OFFSET, driver.list(&[send_ring, receive_ring]));
        let (sent, received) = (first as u16, first as u16);
        let end = Self {
            driver,
            cq_ring,
            log_cq: LOG_CQ,
            cq_record,
            polled: first,
            arms: 0,
            context,
            send_ring,
            sent,
            receive_ring,
            receive_record,
            received,
            buffer,
        };
        for index in (0..SENDS).map(|slot| sent.wrapping_add(slot)) {
            let control = ControlSegment::ZERO.with(ControlSegment::OWNER, index & SENDS == 0);
            end.driver.write(end.slot(index), control);
            end.stamp(index);
        }
        end
    }

    /// Two ends on one fabric, whose queue pairs are not yet created.
    pub fn apart(service: ServiceType) -> [Self; 2] {
        let fabric = Fabric::new();
        [0; 2].map(|first| Self::new(Driver::open_on(&fabric, Model::Mlx4), service, first))
    }

    pub fn join([mut a, mut b]: [Self; 2]) -> [Self; 2] {
        a.connect(QPN, b.lid());
        b.connect(QPN, a.lid());
        [a, b]
    }

    pub fn pair() -> [Self; 2] {
        Self::join(Self::apart(ServiceType::RC))
    }

    pub fn lid(&mut self) -> Lid {
        let info = self.driver.ask(0x01, 0x15);
        Lid(u16::from_be_bytes([info[80], info[81]]))
    }

    pub fn mailbox(&self) -> QpMailbox {
        QpMailbox::ZERO.with(QpMailbox::CONTEXT, self.context)
    }

    pub fn connect(&mut self, qpn: Qpn, peer: Lid) {
        let path = Path::ZERO.with(Path::DLID, peer).with(Path::ACK_TIMEOUT, 8);
        self.context.set(QpContext::PRIMARY_PATH, path);
        for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
            self.driver.must(opcode, qpn.0, self.mailbox());
        }
    }

    pub fn state(&mut self) -> QpState {
        self.driver.must(Opcode::QUERY_QP, QPN.0, []);
        let mailbox: QpMailbox = self.driver.load(self.driver.outbox);
        mailbox.get(QpMailbox::CONTEXT).get(QpContext::STATE)
    }

    pub fn slot(&self, index: u16) -> u64 {
        self.send_ring + u64::from(index % SENDS) * STRIDE as u64
    }

    fn stamp(&self, index: u16) {
        self.driver.write(self.slot(index) + WQE_BLOCK as u64, STAMP.to_be_bytes());
    }

    /// Writes a signalled request and stamps ahead of it, with no doorbell. Returns its bytes.
    pub fn build(&mut self, control: ControlSegment, segments: &[&[u8]]) -> Vec<u8> {
        let rest = segments.concat();
        let control = control
            .with(ControlSegment::OWNER, self.sent & SENDS != 0)
            .with(ControlSegment::COMPLETION, SIGNALED)
            .with(ControlSegment::SIZE_UNITS, (1 + rest.len() / SEGMENT_SIZE) as u8);
        let wqe = [&control.0[..], &rest].concat();
        self.driver.write(self.slot(self.sent), &wqe);
        self.stamp(self.sent.wrapping_add(HEADROOM));
        self.sent = self.sent.wrapping_add(1);
        wqe
    }

    pub fn ring(&self, page: u32, qpn: Qpn) {
        let doorbell = SendDoorbell::ZERO.with(SendDoorbell::QPN, qpn);
        self.driver.store(UAR_BAR, page as usize * PAGE + SEND_DOORBELL, doorbell);
    }

    pub fn post(&mut self, opcode: SendOpcode, segments: &[&[u8]]) {
        self.build(ControlSegment::ZERO.with(ControlSegment::OPCODE, opcode), segments);
        self.ring(UAR, QPN);
    }

    /// Posts a request, and returns how it failed.
    #[track_caller]
    pub fn run(&mut self, opcode: SendOpcode, segments: &[&[u8]]) -> Option<Syndrome> {
        self.post(opcode, segments);
        syndrome(&self.poll().expect("the request completes"))
    }

    /// Writes the start of this end's buffer to a peer's memory.
    pub fn write_to(&mut self, address: u64, key: u32, length: u32) -> Option<Syndrome> {
        self.run(SendOpcode::WRITE, &[&remote(address, key), &data(self.buffer, length, KEY)])
    }

    pub fn post_receive(&mut self) {
        let slot = u64::from(self.received % RECEIVES) * RECEIVE_STRIDE as u64;
        let list = [data(self.buffer, PAGE as u32, KEY), data(0, 0, END_OF_LIST.0)];
        self.driver.write(self.receive_ring + slot, list.concat());
        self.received = self.received.wrapping_add(1);
        self.driver.write(self.receive_record, u32::from(self.received).to_be_bytes());
    }

    pub fn poll(&mut self) -> Option<Cqe> {
        let entry = self.driver.entry(self.cq_ring, self.log_cq, self.polled)?;
        self.polled = self.polled.wrapping_add(1);
        self.driver.write(self.cq_record, self.polled.to_be_bytes());
        Some(Cqe(entry))
    }

    pub fn poll_all(&mut self) -> Vec<Cqe> {
        std::iter::from_fn(|| self.poll()).collect()
    }

    /// Arms the completion queue, whose last arm has been answered.
    pub fn arm(&mut self, command: ArmCommand) {
        self.arms += 1;
        let record = CqRecord::ZERO
            .with(CqRecord::CONSUMER, self.polled)
            .with(CqRecord::ARM_SEQUENCE, self.arms)
            .with(CqRecord::ARM_COMMAND, command)
            .with(CqRecord::ARM_CONSUMER, self.polled);
        self.driver.write(self.cq_record, record);
        self.ring_arm(command);
    }

    pub fn ring_arm(&self, command: ArmCommand) {
        let doorbell = CqDoorbell::ZERO
            .with(CqDoorbell::SEQUENCE, self.arms)
            .with(CqDoorbell::COMMAND, command)
            .with(CqDoorbell::CQN, CQN)
            .with(CqDoorbell::CONSUMER, self.polled);
        self.driver.store(UAR_BAR, UAR as usize * PAGE + CQ_DOORBELL, doorbell);
    }

    /// Creates [`SRQN`] with four requests, of which those in `order` but the last are posted.
    pub fn create_srq(&mut self, context: SrqContext, order: &[u16]) {
        let (ring, record) = (self.driver.allocate(PAGE), self.driver.allocate(4));
        for pair in order.windows(2) {
            let link = SrqLinkSegment::ZERO.with(SrqLinkSegment::NEXT, pair[1]);
            let wqe = [link.0, data(self.buffer, PAGE as u32, KEY)].concat();
            self.driver.write(ring + 32 * u64::from(pair[0]), wqe);
        }
        self.driver.write(record, (order.len() as u32 - 1).to_be_bytes());
        let context = context
            .with(SrqContext::SRQN, SRQN)
            .with(SrqContext::LOG_SIZE, 2)
            .with(SrqContext::LOG_STRIDE, 1)
            .with(SrqContext::PD, PD)
            .with(SrqContext::RECORD, record)
            .with(SrqContext::MTT_OFFSET, self.driver.list(&[ring]));
        self.driver.must(Opcode::SW2HW_SRQ, SRQN.0, context);
    }
}
