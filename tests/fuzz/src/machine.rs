//! A platform around a card's [`Slot`], with [`Tampers`] between the card and its driver.
//!
//! Each block is an allocation of its own, so that the sanitizer sees the driver leave one.

use std::alloc::{self, GlobalAlloc, Layout};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bareverbs::hal::*;
use bareverbs_model::{Bus, BusError, Card, Slot};

use crate::tamper::{Change, Channel, Tampers, Victim};

/// The most memory of both kinds together, whatever a card asks for.
const BUDGET: usize = 8 << 20;
pub const LARGEST_PAGE: usize = 16 << 10;
const FIRST_BUS_ADDRESS: u64 = 0x7f_0000_0000;
const BARS: [u8; 3] = [0, 2, 4];
const COMMAND: u64 = 0x04;
const MEMORY_SPACE: u8 = 2;
const FIRST_BAR: u64 = 0x10;
/// How many of the latest writes can be repeated.
const REMEMBERED: usize = 16;

/// The machine's memory, and the latest writes of both sides.
#[derive(Debug)]
pub struct State {
    pub tampers: Tampers,
    blocks: BTreeMap<u64, DmaBlock>,
    private: HashMap<usize, Layout>,
    used: usize,
    next_address: u64,
    card_writes: VecDeque<u64>,
    driver_writes: VecDeque<(u8, u64, Vec<u8>)>,
}

fn remember<T>(latest: &mut VecDeque<T>, write: T) {
    latest.truncate(REMEMBERED - 1);
    latest.push_front(write);
}

impl State {
    fn allocate(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let used = self.used.checked_add(layout.size()).filter(|&used| used <= BUDGET)?;
        // SAFETY: a driver never asks for zero bytes.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        self.used = used;
        Some(start)
    }

    /// # Safety
    ///
    /// `allocate` gave it for that layout, and it is not used again.
    unsafe fn release(&mut self, start: *mut u8, layout: Layout) {
        self.used -= layout.size();
        // SAFETY: the caller's duty is the same.
        unsafe { alloc::dealloc(start, layout) }
    }

    /// The bytes at a bus address, if one block has them all.
    fn at(&mut self, address: u64, len: usize) -> Result<&mut [u8], BusError> {
        let (start, block) = self.blocks.range(..=address).next_back().ok_or(BusError::Unmapped)?;
        // SAFETY: the block is live, and there is one thread, which holds no reference into it.
        let whole =
            unsafe { NonNull::slice_from_raw_parts(block.cpu(), block.layout().size()).as_mut() };
        let rest = usize::try_from(address - start).ok().and_then(|offset| whole.get_mut(offset..));
        rest.and_then(|rest| rest.get_mut(..len)).ok_or(BusError::Unmapped)
    }

    /// Changes one of the DMA blocks, counted from the newest.
    pub fn scribble(&mut self, block: u8, change: Change) {
        let newest_first = self.blocks.iter().rev().cycle().nth(block.into());
        let Some((&address, block)) = newest_first else { return };
        self.tampers.struck += 1;
        change.apply(self.at(address, block.layout().size()).unwrap_or_default());
    }

    /// Writes what the card has written lately once more, changed, and so many entries further on.
    pub fn repeat_card(&mut self, which: u8, further: u8, change: Change) {
        let Some(address) = self.card_writes.get(usize::from(which) % REMEMBERED) else {
            return;
        };
        let (from, size) = (address & !31, 32 << (further & 1));
        let Ok(mut entry) = self.at(from, 32).map(|entry| entry.to_vec()) else { return };
        change.apply(&mut entry);
        self.tampers.struck += 1;
        if let Ok(place) = self.at(from + size * u64::from(further / 2 % 4), entry.len()) {
            place.copy_from_slice(&entry);
        }
    }

    /// Whether the driver has given everything back.
    pub fn is_empty(&self) -> bool {
        self.used == 0
    }
}

impl Drop for State {
    /// What a driver leaks on purpose must not add up over many inputs.
    fn drop(&mut self) {
        let blocks =
            self.blocks.values().map(|block| (block.cpu().as_ptr(), for_cpu(block.layout())));
        let private =
            self.private.iter().map(|(&at, &it)| (ptr::with_exposed_provenance_mut(at), it));
        // SAFETY: each is live and has that layout, and the driver has gone.
        blocks.chain(private).for_each(|(start, layout)| unsafe { alloc::dealloc(start, layout) });
    }
}

/// The CPU owes a block no alignment beyond a page.
fn for_cpu(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size(), layout.align().min(LARGEST_PAGE)).unwrap_or(layout)
}

#[derive(Clone, Debug)]
struct Shared(Arc<Mutex<State>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Bus for Shared {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), BusError> {
        let state = &mut *self.lock();
        into.copy_from_slice(state.at(address, into.len())?);
        state.tampers.pass(Victim::Card, Channel::Memory, into);
        Ok(())
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), BusError> {
        let (state, mut bytes) = (&mut *self.lock(), from.to_vec());
        state.tampers.pass(Victim::Driver, Channel::Memory, &mut bytes);
        state.at(address, bytes.len())?.copy_from_slice(&bytes);
        remember(&mut state.card_writes, address);
        Ok(())
    }

    fn set_intx(&mut self, _: bool) {}

    fn send_msix(&mut self, _: u16) {}
}

/// One card, and the memory that it reaches.
#[derive(Debug)]
pub struct Machine {
    pub card: Card,
    pub slot: Slot,
    state: Shared,
    /// How many pauses have followed the last write to a register.
    pauses: AtomicU32,
}

impl Machine {
    pub fn new(card: Card, victim: Victim) -> Self {
        let state = Shared(Arc::new(Mutex::new(State {
            tampers: Tampers::new(victim),
            blocks: BTreeMap::new(),
            private: HashMap::new(),
            used: 0,
            next_address: FIRST_BUS_ADDRESS,
            card_writes: VecDeque::new(),
            driver_writes: VecDeque::new(),
        })));
        let slot = card.connect(state.clone()).expect("the card is new");
        for bar in BARS {
            slot.config_write(FIRST_BAR + 4 * u64::from(bar), &[0, 0, 0, 0x10 * (bar + 1)]);
        }
        slot.config_write(COMMAND, &[MEMORY_SPACE]);
        Self { card, slot, state, pauses: AtomicU32::new(0) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The machine as a driver takes it. That owns nothing, because a driver may leak it.
    ///
    /// # Safety
    ///
    /// The machine outlives every use of it, and has one driver at a time.
    pub unsafe fn platform(&self, interrupt: Interrupt, page_size: usize) -> impl Platform + use<> {
        // SAFETY: the caller keeps it alive.
        let machine = unsafe { &*ptr::from_ref(self) };
        Plug { machine, bars: BARS.map(|index| Bar { machine, index }), interrupt, page_size }
    }

    /// Writes what the driver has written lately once more, changed, and so many words further on.
    pub fn repeat_driver(&self, which: u8, further: i8, change: Change) {
        let write = self.state().driver_writes.get(usize::from(which) % REMEMBERED).cloned();
        if let Some((bar, offset, mut bytes)) = write {
            change.apply(&mut bytes);
            self.slot.bar_write(bar, offset.wrapping_add_signed(4 * i64::from(further)), &bytes);
        }
    }

    fn write_register(&self, bar: u8, offset: usize, bytes: &mut [u8]) {
        self.pauses.store(0, Relaxed);
        self.state().tampers.pass(Victim::Card, Channel::Register, bytes);
        remember(&mut self.state().driver_writes, (bar, offset as u64, bytes.to_vec()));
        self.slot.bar_write(bar, offset as u64, bytes);
    }

    fn read_word(&self, channel: Channel, read: impl FnOnce(&mut [u8])) -> u32 {
        let mut bytes = [0; 4];
        read(&mut bytes);
        self.state().tampers.pass(Victim::Driver, channel, &mut bytes);
        u32::from_le_bytes(bytes)
    }
}

impl Clock for Machine {
    fn now(&self) -> Duration {
        self.card.fabric().now()
    }

    /// Oversleeps more and more, so that a wait in vain takes few turns.
    fn pause(&self, duration: Duration) {
        let least = Duration::from_micros(1 << self.pauses.fetch_add(1, Relaxed).min(22));
        self.card.fabric().advance_to(self.now() + duration.max(least));
    }
}

// SAFETY: accesses go to this machine's card alone.
unsafe impl PciConfig for Machine {
    fn read32(&self, offset: u16) -> u32 {
        self.read_word(Channel::Configuration, |into| self.slot.config_read(offset.into(), into))
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        let mut bytes = value.to_le_bytes();
        self.state().tampers.pass(Victim::Card, Channel::Configuration, &mut bytes);
        self.slot.config_write(offset.into(), &bytes);
    }
}

// SAFETY: the memory comes from the global allocator and goes back to it, with the same layout.
unsafe impl GlobalAlloc for Machine {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut state = self.state();
        let Some(start) = state.allocate(layout) else { return ptr::null_mut() };
        state.private.insert(start.as_ptr().expose_provenance(), layout);
        start.as_ptr()
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        let mut state = self.state();
        assert_eq!(state.private.remove(&start.addr()), Some(layout), "a bad free");
        // SAFETY: it was live, with that layout.
        unsafe { state.release(start, layout) }
    }
}

struct Plug {
    machine: &'static Machine,
    bars: [Bar; BARS.len()],
    interrupt: Interrupt,
    page_size: usize,
}

// SAFETY: `Machine::platform`'s caller lets one driver have the card, and private memory has no
// bus address.
unsafe impl Platform for Plug {
    fn config(&self) -> &dyn PciConfig {
        self.machine
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(self.bars.iter().find(|bar| bar.index == index && bar.size() != 0)?)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        self.machine
    }

    fn clock(&self) -> &dyn Clock {
        self.machine
    }

    fn interrupt(&self) -> Interrupt {
        self.interrupt
    }
}

// SAFETY: blocks come from the global allocator, aligned as asked, and the card's accesses are
// the CPU's own.
unsafe impl DmaAlloc for Plug {
    fn page_size(&self) -> usize {
        self.page_size
    }

    fn alloc(&self, layout: Layout, _: BusAddr) -> Result<DmaBlock, DmaError> {
        let mut state = self.machine.state();
        let start = state.allocate(for_cpu(layout)).ok_or(DmaError::Exhausted)?;
        let bus = BusAddr(state.next_address.next_multiple_of(layout.align() as u64));
        state.next_address = bus.offset(layout.size() + 1).0;
        state.blocks.insert(bus.0, DmaBlock::new(start, bus, layout));
        Ok(DmaBlock::new(start, bus, layout))
    }

    unsafe fn free(&self, block: DmaBlock) {
        let mut state = self.machine.state();
        let known = state.blocks.remove(&block.bus().0).map(|it| (it.cpu(), it.layout()));
        assert_eq!(known, Some((block.cpu(), block.layout())), "a bad free");
        // SAFETY: it was live, with that layout.
        unsafe { state.release(block.cpu().as_ptr(), for_cpu(block.layout())) }
    }

    unsafe fn map(&self, _: NonNull<u8>, _: usize, _: bool) -> Result<DmaMapping, DmaError> {
        Err(DmaError::Unmappable)
    }

    fn page(&self, _: &DmaMapping, _: usize) -> BusAddr {
        unreachable!("nothing is mapped")
    }

    unsafe fn unmap(&self, _: DmaMapping) {}
}

struct Bar {
    machine: &'static Machine,
    index: u8,
}

// SAFETY: each call is one access, and there is no direct pointer.
unsafe impl Mmio for Bar {
    fn size(&self) -> usize {
        self.machine.slot.bar_size(self.index) as usize
    }

    fn read32(&self, offset: usize) -> u32 {
        let slot = &self.machine.slot;
        self.machine.read_word(Channel::Register, |to| slot.bar_read(self.index, offset as u64, to))
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        self.check(offset, 4).write_register(self.index, offset, &mut value.to_le_bytes());
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        self.check(offset, 8).write_register(self.index, offset, &mut value.to_le_bytes());
    }

    fn combine_writes(&self, _: std::ops::Range<usize>) -> bool {
        true
    }
}

impl Bar {
    /// On a real card a doorbell is a plain store, which nothing checks.
    fn check(&self, offset: usize, len: usize) -> &Machine {
        let fits = offset.is_multiple_of(len) && offset < self.size();
        assert!(fits, "a write of {len} bytes at BAR {} + {offset:#x}", self.index);
        self.machine
    }
}
