//! Bring-up and firmware commands. It shares nothing with the real driver but the layouts.

use bareverbs::mlx4::layout::*;
use bareverbs_model::{Card, CardSpec, Fabric, HostOptions, Model};

pub use crate::mellanox::{MEMORY, PAGE};

pub const EQN: u32 = 4;
pub const LOG_EQ: u8 = 5;
pub const UAR: u32 = 128;
pub const PD: u32 = 4;
/// The index of a physical region that allows everything.
pub const KEY_INDEX: u32 = 256;
pub const KEY: u32 = KEY_INDEX << KEY_ROTATION;
/// Every table has this much context memory.
pub const TABLE: usize = 32 << 10;
const ICM_SIZE: u64 = 5 << 30;
const MTT_TABLE: u64 = 8;

/// Where table `number` lies in context memory. The cMPT table comes before them all.
pub fn table(number: u64) -> u64 {
    (4 << 30) + (number << 20)
}

pub fn profile() -> InitHca {
    use InitHca as I;
    let mut init = I::ZERO;
    let bases = [I::QPC_BASE, I::SRQC_BASE, I::CQC_BASE, I::ALTC_BASE, I::AUXC_BASE, I::EQC_BASE];
    let bases = bases.into_iter().chain([I::RDMARC_BASE, I::MPT_BASE, I::MTT_BASE]);
    for (number, base) in (0..).zip(bases.chain([I::MULTICAST_BASE])) {
        init.set(base, table(number));
    }
    for (field, value) in [
        (I::VERSION, INIT_HCA_VERSION),
        (I::LOG_QPS, 7),
        (I::LOG_SRQS, 7),
        (I::LOG_CQS, 8),
        (I::LOG_EQS, 3),
        (I::LOG_MPTS, 9),
        (I::LOG_RDMARC_PER_QP, 2),
        (I::LOG_MULTICAST_ENTRY, 6),
        (I::LOG_MULTICAST_HASH, 3),
        (I::LOG_MULTICAST_TABLE, 4),
        (I::LOG_UARS, 8),
    ] {
        init.set(field, value);
    }
    init.with(I::WINDOWS, true).with(I::BIG_ENDIAN_HOST, cfg!(target_endian = "big"))
}

/// A key's entry that allows everything in `length` bytes from `start`.
pub fn region(index: u32, start: u64, length: u64) -> Mpt {
    let mut entry = Mpt::ZERO.with(Mpt::KEY, index).with(Mpt::PD, PD);
    let local = [Mpt::REGION, Mpt::LOCAL_READ, Mpt::LOCAL_WRITE, Mpt::BIND, Mpt::PHYSICAL];
    for flag in local.into_iter().chain([Mpt::REMOTE_READ, Mpt::REMOTE_WRITE, Mpt::REMOTE_ATOMIC]) {
        entry.set(flag, true);
    }
    entry.with(Mpt::START, start).with(Mpt::LENGTH, length)
}

pub type Driver = crate::mellanox::Driver<State>;

pub struct State {
    /// The bus address of each table, by its address in context memory.
    tables: Vec<(u64, u64)>,
    next_mtt: u64,
    events: u64,
    events_taken: u32,
    pub entry_size: usize,
}

impl Driver {
    /// A card that is owned and may use the bus, and no more.
    pub fn with(card: &Card, options: HostOptions) -> Self {
        let next_mtt = 16 * MttEntry::SIZE as u64;
        let state =
            State { tables: Vec::new(), next_mtt, events: 0, events_taken: 0, entry_size: 32 };
        let driver = Self::new(card, options, state);
        assert_eq!(driver.read_register(OWNERSHIP_REGISTER), 0);
        driver
    }

    pub fn cold() -> Self {
        Self::with(&Fabric::new().add(Model::Mlx4).unwrap(), HostOptions::new())
    }

    pub fn open_on(fabric: &Fabric, spec: impl Into<CardSpec>) -> Self {
        let mut driver = Self::with(&fabric.add(spec).unwrap(), HostOptions::new());
        driver.bring_up(profile());
        driver
    }

    pub fn open() -> Self {
        Self::open_on(&Fabric::new(), Model::Mlx4)
    }

    /// Everything up to `INIT_HCA`.
    pub fn boot(&mut self) {
        let area = self.record(0, 64 * PAGE);
        self.must(Opcode::MAP_FA, 1, area);
        self.must(Opcode::RUN_FW, 0, []);
        let size = self.call(Opcode::SET_ICM_SIZE, 0).with(CommandRegister::INPUT, ICM_SIZE);
        assert_eq!(self.run(size), Status::OK);
        let auxiliary = self.record(0, 8 * PAGE);
        self.must(Opcode::MAP_ICM_AUX, 1, auxiliary);
        for address in (0..4).map(|quarter| quarter << 30).chain((0..10).map(table)) {
            let record = self.record(address, TABLE);
            self.must(Opcode::MAP_ICM, 1, record);
            self.own.tables.push((address, record.get(MapRecord::BUS_PAGE) << ICM_PAGE_SHIFT));
        }
    }

    /// Everything up to an active port, with one event queue and [`KEY`].
    pub fn bring_up(&mut self, profile: InitHca) {
        self.boot();
        self.must(Opcode::INIT_HCA, 0, profile);
        self.own.entry_size = if profile.get(InitHca::CQE_64) { 64 } else { 32 };
        self.own.events = self.allocate(PAGE);
        let queue = EqContext::ZERO
            .with(EqContext::STATE, EqState::ARMED)
            .with(EqContext::LOG_SIZE, LOG_EQ)
            .with(EqContext::MTT_OFFSET, self.list(&[self.own.events]));
        self.must(Opcode::SW2HW_EQ, EQN, queue);
        let route = self.call(Opcode::MAP_EQ, EQN).with(CommandRegister::INPUT, u64::MAX);
        assert_eq!(self.run(route), Status::OK);
        self.must(Opcode::SW2HW_MPT, KEY_INDEX, region(KEY_INDEX, 0, u64::MAX));
        self.must(Opcode::INIT_PORT, 1, []);
        assert_eq!(self.event_types(), [EventType::PORT_CHANGE]);
    }

    /// The bus address of a byte in a table.
    pub fn in_table(&self, number: u64, offset: u64) -> u64 {
        self.own.tables.iter().find(|(address, _)| *address == table(number)).unwrap().1 + offset
    }

    /// Writes a page list, and returns its offset.
    pub fn list(&mut self, pages: &[u64]) -> u64 {
        let first = self.own.next_mtt;
        for page in pages {
            self.write(self.in_table(MTT_TABLE, self.own.next_mtt), (page | 1).to_be_bytes());
            self.own.next_mtt += MttEntry::SIZE as u64;
        }
        first
    }

    /// The entry at `index` of a completion or event ring, if the card has written it.
    pub fn entry(&self, ring: u64, log_size: u8, index: u32) -> Option<[u8; 32]> {
        let end = (index as usize % (1 << log_size) + 1) * self.own.entry_size;
        let entry: Eqe = self.load(ring + (end - Eqe::SIZE) as u64);
        (entry.get(Eqe::OWNER) == (index >> log_size & 1 != 0)).then_some(entry.0)
    }

    pub fn ring_eq(&self, consumer: u32) {
        let doorbell = EqDoorbell::ZERO.with(EqDoorbell::ARM, true);
        let offset = (EQN / EQS_PER_UAR) as usize * PAGE + EQ_DOORBELL;
        self.store(UAR_BAR, offset, doorbell.with(EqDoorbell::CONSUMER, consumer));
    }

    /// Takes the waiting events, and arms their queue.
    pub fn events(&mut self) -> Vec<Eqe> {
        let entries =
            (self.own.events_taken..).map_while(|at| self.entry(self.own.events, LOG_EQ, at));
        let events: Vec<_> = entries.map(Eqe).collect();
        self.own.events_taken += events.len() as u32;
        self.ring_eq(self.own.events_taken);
        events
    }

    pub fn event_types(&mut self) -> Vec<EventType> {
        self.events().iter().map(|event| event.get(Eqe::TYPE)).collect()
    }
}
