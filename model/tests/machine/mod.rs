//! What every test driver stands on: a host, and one block of memory.

use std::alloc;
use std::time::Duration;

use bareverbs::hal::{BusAddr, DmaBlock, Platform};
use bareverbs::layout::Layout;
use bareverbs_model::{Card, Host, HostOptions, Rule};
use fastrand::Rng;

pub const PAGE: usize = 4096;
pub const MEMORY: usize = 2 << 20;
const PCI_COMMAND: u16 = 4;
const MEMORY_AND_MASTER: u32 = 6;

pub struct Machine {
    pub card: Card,
    pub host: Host,
    /// All that the card can reach. Addresses here are bus addresses inside it.
    memory: Option<DmaBlock>,
    used: usize,
    pub inbox: u64,
    pub outbox: u64,
}

impl Machine {
    /// A card that may use the bus, and no more.
    pub fn new(card: &Card, options: HostOptions) -> Self {
        let host = card.host_with(options).unwrap();
        let layout = alloc::Layout::from_size_align(MEMORY, MEMORY).unwrap();
        let memory = Some(host.dma().alloc(layout, BusAddr::MAX).unwrap());
        let mut machine = Self { card: card.clone(), host, memory, used: 0, inbox: 0, outbox: 0 };
        (machine.inbox, machine.outbox) = (machine.allocate(PAGE), machine.allocate(PAGE));
        machine.configure(PCI_COMMAND, MEMORY_AND_MASTER);
        machine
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

    pub fn sleep(&self, time: Duration) {
        self.host.clock().pause(time);
    }

    /// The rules that have been broken since the last call.
    pub fn broken(&self) -> Vec<Rule> {
        self.card.take_violations().iter().map(|violation| violation.rule()).collect()
    }
}

/// A test that expects a violation takes it, so any that is left is a failure.
impl Drop for Machine {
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

pub fn scribble(random: &mut Rng, machine: &Machine, address: u64, length: usize) {
    let mut bytes = machine.read(address, length);
    mutate(random, &mut bytes);
    machine.write(address, bytes);
}
