//! Bring-up and firmware commands. It shares nothing with the real driver but the layouts.

use bareverbs::Lkey;
use bareverbs::mthca::layout::*;
use bareverbs_model::{Card, Fabric, HostOptions, Model};

use crate::TAVOR;
pub use crate::mellanox::PAGE;

pub const EQN: u32 = 1;
const EVENTS: u32 = 32;
pub const UAR: u32 = 2;
pub const PD: u32 = 4;
/// The index of a physical region that allows everything.
pub const KEY_INDEX: u32 = 512;
/// Every table has this much context memory.
const TABLE: usize = 64 << 10;
const TABLES: u64 = 11;
const MTT_TABLE: u64 = 7;
const RDB_TABLE: u64 = 5;
pub const RECORD_TABLE: u64 = 10;

pub type Driver = crate::mellanox::Driver<State>;

pub struct State {
    /// Where context memory starts.
    start: u64,
    /// On Arbel, the bus address of the doorbell records of [`UAR`].
    pub records: u64,
    firmware: QueryFirmware,
    events: u64,
    events_taken: u32,
}

/// A key's entry that allows everything in `length` bytes from `start`.
pub fn region(index: u32, start: u64, length: u64) -> Mpt {
    let mut entry = Mpt::ZERO.with(Mpt::KEY, index).with(Mpt::PD, PD);
    let local = [Mpt::REGION, Mpt::LOCAL_READ, Mpt::LOCAL_WRITE, Mpt::PHYSICAL];
    for flag in local.into_iter().chain([Mpt::REMOTE_READ, Mpt::REMOTE_WRITE, Mpt::REMOTE_ATOMIC]) {
        entry.set(flag, true);
    }
    entry.with(Mpt::START, start).with(Mpt::LENGTH, length)
}

impl Driver {
    /// A card that is ready for `INIT_HCA`.
    pub fn booted(card: &Card) -> Self {
        let state = State {
            start: 0,
            records: 0,
            firmware: QueryFirmware::ZERO,
            events: 0,
            events_taken: 0,
        };
        let mut driver = Self::new(card, HostOptions::new(), state);
        if driver.is_tavor() {
            driver.must(Opcode::SYS_EN, 0, []);
            driver.must(Opcode::QUERY_DDR, 0, []);
            driver.own.start = driver.load::<QueryMemory>(driver.outbox).get(QueryMemory::START);
        } else {
            driver.lend_memory();
        }
        driver.must(Opcode::QUERY_FW, 0, []);
        driver.own.firmware = driver.load(driver.outbox);
        driver
    }

    fn lend_memory(&mut self) {
        assert_eq!(self.command(Opcode::ENABLE_LAM, 0, []), Status::NO_ATTACHED_MEMORY);
        let area = self.record(0, 64 * PAGE);
        self.must(Opcode::MAP_FA, 1, area);
        self.must(Opcode::RUN_FW, 0, []);
        let size =
            self.call(Opcode::SET_ICM_SIZE, 0).with(CommandRegister::INPUT, self.table(TABLES));
        assert_eq!(self.run(size), Status::OK);
        let auxiliary = self.record(0, PAGE);
        self.must(Opcode::MAP_ICM_AUX, 1, auxiliary);
        for number in 0..RECORD_TABLE {
            let record = self.record(self.table(number), TABLE);
            self.must(Opcode::MAP_ICM, 1, record);
        }
        self.lend_records();
    }

    /// Lends a new page for the doorbell records of [`UAR`].
    pub fn lend_records(&mut self) {
        let page = self.record(self.table(RECORD_TABLE) + u64::from(UAR) * PAGE as u64, PAGE);
        self.must(Opcode::MAP_ICM, 1, page);
        self.own.records = page.get(MapRecord::BUS_PAGE) << ICM_PAGE_SHIFT;
    }

    /// A card with an active port, one event queue and [`key`](Self::key).
    pub fn open(card: &Card) -> Self {
        let mut driver = Self::booted(card);
        driver.must(Opcode::INIT_HCA, 0, driver.profile());
        driver.must(Opcode::SW2HW_MPT, KEY_INDEX, region(KEY_INDEX, 0, u64::MAX));
        driver.own.events = driver.flagged(EVENTS);
        let queue = driver.event_queue(driver.own.events);
        driver.must(Opcode::SW2HW_EQ, EQN, queue);
        let route = driver.call(Opcode::MAP_EQ, EQN).with(CommandRegister::INPUT, u64::MAX);
        assert_eq!(driver.run(route), Status::OK);
        let port =
            InitPort::ZERO.with(InitPort::MTU, 4).with(InitPort::WIDTHS, 3).with(InitPort::VLS, 4);
        driver.must(Opcode::INIT_PORT, 1, port.with(InitPort::GIDS, 32).with(InitPort::PKEYS, 32));
        assert_eq!(driver.event_types(), [EventType::PORT_CHANGE]);
        driver
    }

    pub fn alone(model: Model) -> Self {
        Self::open(&Fabric::new().add(model).unwrap())
    }

    pub fn is_tavor(&self) -> bool {
        self.card.model() == TAVOR
    }

    pub fn key_of(&self, index: u32) -> Lkey {
        let variant = if self.is_tavor() { Variant::Tavor } else { Variant::Arbel };
        Lkey(index.rotate_left(variant.key_rotation()))
    }

    pub fn key(&self) -> Lkey {
        self.key_of(KEY_INDEX)
    }

    /// Where table `number` lies in context memory.
    pub fn table(&self, number: u64) -> u64 {
        self.own.start + number * TABLE as u64
    }

    pub fn rdb(&self) -> u64 {
        self.table(RDB_TABLE)
    }

    pub fn profile(&self) -> InitHca {
        use InitHca as I;
        let mut init = I::ZERO;
        let bases =
            [I::QPC_BASE, I::EQPC_BASE, I::SRQC_BASE, I::CQC_BASE, I::EQC_BASE, I::RDB_BASE];
        let more =
            [I::MPT_BASE, I::MTT_BASE, I::MULTICAST_BASE, I::UAR_SCRATCH_BASE, I::UAR_CONTEXT_BASE];
        for (number, base) in (0..).zip(bases.into_iter().chain(more)) {
            init.set(base, self.table(number));
        }
        for (field, value) in [
            (I::LOG_QPS, 7),
            (I::LOG_SRQS, 5),
            (I::LOG_CQS, 8),
            (I::LOG_EQS, 3),
            (I::LOG_MPTS, 10),
            (I::LOG_MULTICAST_ENTRY, 6),
            (I::LOG_MULTICAST_TABLE, 4),
            (I::LOG_UARS, 3),
        ] {
            init.set(field, value);
        }
        init.with(I::MULTICAST_HASH_SIZE, 8).with(I::BIG_ENDIAN_HOST, cfg!(target_endian = "big"))
    }

    /// A ring of completion or event entries that are all the card's.
    pub fn flagged(&mut self, entries: u32) -> u64 {
        let ring = self.allocate(entries as usize * Eqe::SIZE);
        self.write(ring, Eqe::ZERO.with(Eqe::OWNER, true).0.repeat(entries as usize));
        ring
    }

    /// Takes the entry at `index` of such a ring, if the card has written it.
    pub fn take_entry(&self, ring: u64, entries: u32, index: u32) -> Option<[u8; 32]> {
        let address = ring + u64::from(index % entries) * Eqe::SIZE as u64;
        let entry = Some(self.load::<Eqe>(address)).filter(|entry| !entry.get(Eqe::OWNER))?;
        self.write(address, entry.with(Eqe::OWNER, true));
        Some(entry.0)
    }

    pub fn event_queue(&mut self, ring: u64) -> EqContext {
        use EqContext as E;
        self.must(Opcode::QUERY_ADAPTER, 0, []);
        E::ZERO
            .with(E::CARD_OWNS, true)
            .with(E::TRANSLATED, true)
            .with(E::ARBEL, !self.is_tavor())
            .with(E::STATE, EqState::ARMED)
            .with(E::LOG_SIZE, EVENTS.ilog2() as u8)
            .with(
                E::INTERRUPT,
                self.load::<QueryAdapter>(self.outbox).get(QueryAdapter::INTERRUPT_PIN),
            )
            .with(E::TAVOR_UAR, UAR)
            .with(if self.is_tavor() { E::TAVOR_PD } else { E::ARBEL_PD }, PD)
            .with(E::LKEY, self.key())
            .with(E::START, ring)
    }

    /// Makes `size` bytes at `memory` a region that starts at address zero.
    pub fn zero_based(&mut self, index: u32, memory: u64, size: usize) -> Lkey {
        let list = self.table(MTT_TABLE) + 1024 * u64::from(index - KEY_INDEX);
        let pages = (memory..).step_by(PAGE).take((size / PAGE).next_multiple_of(2));
        let mut mailbox = WriteMtt::ZERO.with(WriteMtt::ADDRESS, list).0.to_vec();
        mailbox.extend(pages.flat_map(|page| (page | 1).to_be_bytes()));
        self.must(
            Opcode::WRITE_MTT,
            ((mailbox.len() - WriteMtt::SIZE) / MttEntry::SIZE) as u32,
            mailbox,
        );
        let entry = region(index, 0, size as u64).with(Mpt::PHYSICAL, false);
        self.must(Opcode::SW2HW_MPT, index, entry.with(Mpt::MTT_ADDRESS, list));
        self.key_of(index)
    }

    pub fn ring(&self, doorbell: usize, bytes: impl AsRef<[u8]>) {
        self.store(UAR_BAR, UAR as usize * PAGE + doorbell, bytes);
    }

    pub fn ring_eq(&self, command: TavorEqCommand, value: u32) {
        use TavorEqDoorbell as D;
        self.ring(
            EQ_DOORBELL,
            D::ZERO.with(D::COMMAND, command).with(D::EQN, EQN).with(D::VALUE, value),
        );
    }

    /// Takes the waiting events, and arms their queue.
    pub fn events(&mut self) -> Vec<Eqe> {
        let take = |index| self.take_entry(self.own.events, EVENTS, index).map(Eqe);
        let events: Vec<_> = (self.own.events_taken..).map_while(take).collect();
        self.own.events_taken += events.len() as u32;
        if self.is_tavor() {
            self.ring_eq(TavorEqCommand::SET_CONSUMER, self.own.events_taken % EVENTS);
            self.ring_eq(TavorEqCommand::ARM, 0);
        } else {
            let register = |field| self.own.firmware.get::<u64>(field) as usize % REGISTER_BAR_SIZE;
            let consumer = register(QueryFirmware::ARBEL_EQ_CONSUMER)
                + EQN as usize * ARBEL_EQ_CONSUMER_STRIDE;
            self.store(REGISTER_BAR, consumer, self.own.events_taken.to_be_bytes());
            self.store(
                REGISTER_BAR,
                register(QueryFirmware::ARBEL_EQ_ARM) + LOW_WORD,
                (1u32 << EQN).to_be_bytes(),
            );
        }
        events
    }

    pub fn event_types(&mut self) -> Vec<EventType> {
        self.events().iter().map(|event| event.get(Eqe::TYPE)).collect()
    }
}
