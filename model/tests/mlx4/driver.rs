//! Bring-up and firmware commands. It shares nothing with the real driver but the layouts.

use std::alloc;
use std::time::Duration;

use bareverbs::hal::{BusAddr, DmaBlock, Platform};
use bareverbs::layout::Layout;
use bareverbs::mlx4::layout::*;
use bareverbs_model::{Card, CardSpec, Fabric, Host, HostOptions, Model, Rule};

pub const PAGE: usize = 4096;
pub const MEMORY: usize = 2 << 20;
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
const PCI_COMMAND: u16 = 4;
const MEMORY_AND_MASTER: u32 = 6;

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

pub struct Driver {
    pub card: Card,
    pub host: Host,
    /// All that the card can reach. Addresses here are bus addresses inside it.
    memory: Option<DmaBlock>,
    used: usize,
    pub inbox: u64,
    pub outbox: u64,
    toggle: bool,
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
        let host = card.host_with(options).unwrap();
        let layout = alloc::Layout::from_size_align(MEMORY, MEMORY).unwrap();
        let memory = Some(host.dma().alloc(layout, BusAddr::MAX).unwrap());
        let mut driver = Self {
            card: card.clone(),
            host,
            memory,
            used: 0,
            inbox: 0,
            outbox: 0,
            toggle: false,
            tables: Vec::new(),
            next_mtt: 16 * MttEntry::SIZE as u64,
            events: 0,
            events_taken: 0,
            entry_size: 32,
        };
        (driver.inbox, driver.outbox) = (driver.allocate(PAGE), driver.allocate(PAGE));
        driver.configure(PCI_COMMAND, MEMORY_AND_MASTER);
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

    pub fn base(&self) -> u64 {
        self.memory.as_ref().unwrap().bus().0
    }

    /// Zeroed memory that is aligned to its size, which is a power of two.
    pub fn allocate(&mut self, size: usize) -> u64 {
        let start = self.used.next_multiple_of(size);
        self.used = start + size;
        self.write(self.base() + start as u64, vec![0; size]);
        self.base() + start as u64
    }

    pub fn used(&self) -> usize {
        self.used
    }

    fn pointer(&self, address: u64, length: usize) -> *mut u8 {
        let offset = (address - self.base()) as usize;
        assert!(offset + length <= MEMORY);
        self.memory.as_ref().unwrap().cpu().as_ptr().wrapping_add(offset)
    }

    pub fn write(&self, address: u64, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        // SAFETY: the range is inside the block, and the card runs only on this thread.
        unsafe { self.pointer(address, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        // SAFETY: as for writing.
        unsafe { std::slice::from_raw_parts(self.pointer(address, length), length) }.to_vec()
    }

    pub fn load<L: Layout>(&self, address: u64) -> L {
        L::read_from(&self.read(address, L::SIZE)).unwrap()
    }

    pub fn configure(&self, offset: u16, value: u32) {
        // SAFETY: the card can reach nothing but the block.
        unsafe { self.host.config().write32(offset, value) }
    }

    pub fn read_register(&self, offset: usize) -> u32 {
        self.host.bar(REGISTER_BAR).unwrap().read32(offset).swap_bytes()
    }

    /// Stores to a BAR, in words of eight bytes where they fit.
    pub fn store(&self, bar: u8, offset: usize, bytes: impl AsRef<[u8]>) {
        let bar = self.host.bar(bar).unwrap();
        for (at, word) in (offset..).step_by(8).zip(bytes.as_ref().chunks(8)) {
            // SAFETY: the card can reach nothing but the block.
            unsafe {
                match word.try_into() {
                    Ok(long) => bar.write64(at, u64::from_le_bytes(long)),
                    Err(_) => bar.write32(at, u32::from_le_bytes(word.try_into().unwrap())),
                }
            }
        }
    }

    pub fn sleep(&self, time: Duration) {
        self.host.clock().pause(time);
    }

    /// A command with both mailboxes.
    pub fn call(&self, opcode: Opcode, modifier: u32) -> CommandRegister {
        use CommandRegister as R;
        let call = R::ZERO.with(R::OPCODE, opcode).with(R::INPUT_MODIFIER, modifier);
        call.with(R::INPUT, self.inbox).with(R::OUTPUT, self.outbox)
    }

    pub fn start(&mut self, call: CommandRegister) {
        self.toggle = !self.toggle;
        let call = call.with(CommandRegister::GO, true).with(CommandRegister::TOGGLE, self.toggle);
        for (offset, word) in (COMMAND_REGISTER..).step_by(4).zip(call.0.chunks(4)) {
            self.store(REGISTER_BAR, offset, word);
        }
    }

    /// The command's status, unless it is still running after a wait.
    pub fn finish(&self) -> Option<Status> {
        self.sleep(Duration::from_micros(1));
        let (offset, mut call) = (CommandRegister::GO.offset(), CommandRegister::ZERO);
        let word = self.read_register(COMMAND_REGISTER + offset);
        call.0[offset..].copy_from_slice(&word.to_be_bytes());
        (!call.get(CommandRegister::GO)).then(|| call.get(CommandRegister::STATUS))
    }

    pub fn run(&mut self, call: CommandRegister) -> Status {
        self.start(call);
        self.finish().expect("the command ends")
    }

    pub fn command(&mut self, opcode: Opcode, modifier: u32, inbox: impl AsRef<[u8]>) -> Status {
        self.write(self.inbox, inbox);
        self.run(self.call(opcode, modifier))
    }

    #[track_caller]
    pub fn must(&mut self, opcode: Opcode, modifier: u32, inbox: impl AsRef<[u8]>) {
        let status = self.command(opcode, modifier, inbox);
        assert_eq!((status, self.card.take_violations()), (Status::OK, vec![]), "{opcode:?}");
    }

    pub fn record(&mut self, icm_address: u64, size: usize) -> MapRecord {
        MapRecord::ZERO
            .with(MapRecord::ICM_ADDRESS, icm_address)
            .with(MapRecord::BUS_PAGE, self.allocate(size) >> ICM_PAGE_SHIFT)
            .with(MapRecord::LOG_PAGES, (size / PAGE).ilog2() as u8)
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
            self.tables.push((address, record.get(MapRecord::BUS_PAGE) << ICM_PAGE_SHIFT));
        }
    }

    /// Everything up to an active port, with one event queue and [`KEY`].
    pub fn bring_up(&mut self, profile: InitHca) {
        self.boot();
        self.must(Opcode::INIT_HCA, 0, profile);
        self.entry_size = if profile.get(InitHca::CQE_64) { 64 } else { 32 };
        self.events = self.allocate(PAGE);
        let queue = EqContext::ZERO
            .with(EqContext::STATE, EqState::ARMED)
            .with(EqContext::LOG_SIZE, LOG_EQ)
            .with(EqContext::MTT_OFFSET, self.list(&[self.events]));
        self.must(Opcode::SW2HW_EQ, EQN, queue);
        let route = self.call(Opcode::MAP_EQ, EQN).with(CommandRegister::INPUT, u64::MAX);
        assert_eq!(self.run(route), Status::OK);
        self.must(Opcode::SW2HW_MPT, KEY_INDEX, region(KEY_INDEX, 0, u64::MAX));
        self.must(Opcode::INIT_PORT, 1, []);
        assert_eq!(self.event_types(), [EventType::PORT_CHANGE]);
    }

    /// The bus address of a byte in a table.
    pub fn in_table(&self, number: u64, offset: u64) -> u64 {
        self.tables.iter().find(|(address, _)| *address == table(number)).unwrap().1 + offset
    }

    /// Writes a page list, and returns its offset.
    pub fn list(&mut self, pages: &[u64]) -> u64 {
        let first = self.next_mtt;
        for page in pages {
            self.write(self.in_table(MTT_TABLE, self.next_mtt), (page | 1).to_be_bytes());
            self.next_mtt += MttEntry::SIZE as u64;
        }
        first
    }

    /// The entry at `index` of a completion or event ring, if the card has written it.
    pub fn entry(&self, ring: u64, log_size: u8, index: u32) -> Option<[u8; 32]> {
        let end = (index as usize % (1 << log_size) + 1) * self.entry_size;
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
        let entries = (self.events_taken..).map_while(|at| self.entry(self.events, LOG_EQ, at));
        let events: Vec<_> = entries.map(Eqe).collect();
        self.events_taken += events.len() as u32;
        self.ring_eq(self.events_taken);
        events
    }

    pub fn event_types(&mut self) -> Vec<EventType> {
        self.events().iter().map(|event| event.get(Eqe::TYPE)).collect()
    }

    /// The rules that have been broken since the last call.
    pub fn broken(&self) -> Vec<Rule> {
        self.card.take_violations().iter().map(|violation| violation.rule()).collect()
    }

    /// Asks a management agent of port 1, and returns the response.
    pub fn ask(&mut self, class: u8, attribute: u16) -> Vec<u8> {
        let mut mad = [0; MAD_SIZE];
        mad[..4].copy_from_slice(&[1, class, 1, 1]);
        mad[16..18].copy_from_slice(&attribute.to_be_bytes());
        self.must(Opcode::MAD_IFC, 1, mad);
        self.read(self.outbox, MAD_SIZE)
    }
}

/// A test that expects a violation takes it, so any that is left is a failure.
impl Drop for Driver {
    fn drop(&mut self) {
        // SAFETY: the block is this host's, which refuses the card any later access to it.
        unsafe { self.host.dma().free(self.memory.take().unwrap()) };
        if !std::thread::panicking() {
            assert_eq!(self.card.take_violations(), []);
        }
    }
}
