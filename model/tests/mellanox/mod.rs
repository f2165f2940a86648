//! What the test drivers of mlx4 and mthca share: memory, registers, commands, and mischief.

use std::alloc;
use std::time::Duration;

use bareverbs::hal::{BusAddr, DmaBlock, Platform};
use bareverbs::layout::Layout;
use bareverbs::mlx4::layout::*;
use bareverbs_model::{Card, Command, Host, HostOptions, Rule};
use fastrand::Rng;

pub const PAGE: usize = 4096;
pub const MEMORY: usize = 2 << 20;
const PCI_COMMAND: u16 = 4;
const MEMORY_AND_MASTER: u32 = 6;

pub struct Driver<S> {
    pub card: Card,
    pub host: Host,
    /// All that the card can reach. Addresses here are bus addresses inside it.
    memory: Option<DmaBlock>,
    used: usize,
    pub inbox: u64,
    pub outbox: u64,
    toggle: bool,
    /// What the family's driver keeps.
    pub own: S,
}

impl<S> Driver<S> {
    /// A card that may use the bus, and no more.
    pub fn new(card: &Card, options: HostOptions, own: S) -> Self {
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
            own,
        };
        (driver.inbox, driver.outbox) = (driver.allocate(PAGE), driver.allocate(PAGE));
        driver.configure(PCI_COMMAND, MEMORY_AND_MASTER);
        driver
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
impl<S> Drop for Driver<S> {
    fn drop(&mut self) {
        // SAFETY: the block is this host's, which refuses the card any later access to it.
        unsafe { self.host.dma().free(self.memory.take().unwrap()) };
        if !std::thread::panicking() {
            assert_eq!(self.card.take_violations(), []);
        }
    }
}

/// Changes a few bytes, often to the extremes that arithmetic trips over.
pub fn mutate(random: &mut Rng, bytes: &mut [u8]) {
    for _ in 0..random.usize(..4).min(bytes.len()) {
        let (at, run) = (random.usize(..bytes.len()), 1 << random.u8(..4));
        match random.u8(..6) {
            0 => bytes[at..].iter_mut().take(run).for_each(|byte| *byte = 0xff),
            1 => bytes[at..].iter_mut().take(run).for_each(|byte| *byte = 0),
            2 => bytes[at] = random.u8(..),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
}

pub fn scribble<S>(random: &mut Rng, driver: &Driver<S>, address: u64, length: usize) {
    let mut bytes = driver.read(address, length);
    mutate(random, &mut bytes);
    driver.write(address, bytes);
}

/// Repeats a command that once worked, or its mailbox under another opcode, slightly changed.
pub fn command<S>(random: &mut Rng, driver: &mut Driver<S>, log: &[Command]) {
    use CommandRegister as R;
    let mut old = log[random.usize(..log.len())].clone();
    mutate(random, &mut old.inbox);
    driver.write(driver.inbox, &old.inbox);
    let opcode = match random.u8(..8) {
        0 | 1 => random.u16(Opcode::QUERY_HCA.0..=Opcode::ARM_SRQ.0),
        2 => random.u16(Opcode::RUN_FW.0..=Opcode::MAP_FA.0),
        _ => old.opcode,
    };
    let mut call = driver
        .call(Opcode(opcode), old.input_modifier + random.u32(..3))
        .with(R::INPUT, old.input)
        .with(R::OP_MODIFIER, random.u8(..12).saturating_sub(8))
        .with(R::EVENT, random.bool());
    if random.u8(..4) == 0 {
        mutate(random, &mut call.0[..R::OUTPUT.offset()]);
    }
    driver.start(call);
    driver.finish();
}
