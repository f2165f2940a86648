//! What the faulting addresses stand for: two software cards on one fabric, and its virtual clock.

use core::ops::Range;
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicUsize};
use core::time::Duration;

use bareverbs::Family;
use bareverbs_model::{Bus, BusError, Card, Fabric, FabricOptions, Model, Slot};
use spin::Once;

use crate::intruder;

pub const ECAM: Range<usize> = 0xa000_0000..0xa010_0000;
pub const BARS: Range<usize> = 0xb000_0000..0xc000_0000;
/// A load gives the time in microseconds, and a store lets that many pass.
pub const TIMER: usize = 0xc000_0000;

const SLOT_BYTES: usize = 1 << 15;
const FIRST_BAR: u64 = 0x10;
/// Where the cards find the DMA memory. The top bit is set, and the upper half changes in the
/// midst of what the first card uses, so an address that loses bits or a carry finds nothing.
const DMA_START: u64 = 0xfedc_ba98_0000_0000 - (0x13 << 12);

static CARDS: Once<[(Card, Slot); 2]> = Once::new();
static DMA: Once<Range<usize>> = Once::new();
static DMA_ACCESSES: AtomicU32 = AtomicU32::new(0);
static LAST_STORE: AtomicUsize = AtomicUsize::new(0);
static SPLIT_DOORBELLS: AtomicU32 = AtomicU32::new(0);

pub fn start(model: Model) {
    let fabric = Fabric::with(FabricOptions::new().queue_depth(4));
    let plug_in = |()| {
        let card = fabric.add(model).expect("the fabric has room");
        let slot = card.connect(Memory).expect("the card is new");
        (card, slot)
    };
    CARDS.call_once(|| [(); 2].map(plug_in));
}

pub fn map_dma(memory: Range<usize>) -> u64 {
    DMA.call_once(|| memory);
    DMA_START
}

pub fn report() {
    let (split, accesses) = (SPLIT_DOORBELLS.load(Relaxed), DMA_ACCESSES.load(Relaxed));
    defmt::assert!(split != 0 && accesses != 0);
    defmt::println!("whole: {} doorbells in two halves, {} 64-bit addresses", split, accesses);
}

pub fn load(address: usize) -> u32 {
    let mut word = [0xff; 4];
    match decode(address) {
        Place::Timer => return fabric().now().as_micros() as u32,
        Place::EmptySlot => {}
        Place::Config(slot, offset) => slot.config_read(offset, &mut word),
        Place::Bar(slot, bar, offset) => slot.bar_read(bar, offset, &mut word),
    }
    check_rules();
    u32::from_le_bytes(word)
}

pub fn store(address: usize, value: u32, in_thread: bool) {
    let follows = LAST_STORE.swap(address, Relaxed) + size_of::<u32>() == address;
    match decode(address) {
        Place::Timer => fabric().advance_to(fabric().now() + Duration::from_micros(value.into())),
        Place::EmptySlot => {}
        Place::Config(slot, offset) => slot.config_write(offset, &value.to_le_bytes()),
        Place::Bar(slot, bar, offset) => {
            slot.bar_write(bar, offset, &value.to_le_bytes());
            let is_doorbell = match CARDS.wait()[0].0.model().family() {
                Family::Mlx5 => offset >= 0x1000,
                _ => bar == 2,
            };
            if is_doorbell && in_thread && intruder::provoke() {
                SPLIT_DOORBELLS.fetch_add((follows && offset % 8 == 4).into(), Relaxed);
            }
        }
    }
    check_rules();
}

fn cards() -> &'static [(Card, Slot); 2] {
    CARDS.get().expect("the machine has started")
}

fn fabric() -> &'static Fabric {
    cards()[0].0.fabric()
}

/// A card's rules include that a doorbell's halves come in order, with no other between them.
fn check_rules() {
    if let Some(violation) = cards().iter().find_map(|(card, _)| card.take_violations().pop()) {
        panic!("{violation}");
    }
}

enum Place {
    Timer,
    EmptySlot,
    Config(&'static Slot, u64),
    Bar(&'static Slot, u8, u64),
}

fn decode(address: usize) -> Place {
    if address == TIMER {
        return Place::Timer;
    }
    if ECAM.contains(&address) {
        let (number, offset) = ((address - ECAM.start) / SLOT_BYTES, address % SLOT_BYTES);
        let card = cards().get(number);
        return card.map_or(Place::EmptySlot, |(_, slot)| Place::Config(slot, offset as u64));
    }
    let within = |(slot, bar): (&'static Slot, u8)| {
        let mut register = [0; 8];
        slot.config_read(FIRST_BAR + 4 * u64::from(bar), &mut register);
        let offset = (address as u64).checked_sub(u64::from_le_bytes(register) & !0xf)?;
        (offset < slot.bar_size(bar)).then_some(Place::Bar(slot, bar, offset))
    };
    let mut bars = cards().iter().flat_map(|(_, slot)| [0, 2, 4].map(|bar| (slot, bar)));
    bars.find_map(within).unwrap_or_else(|| panic!("nothing is at {address:#x}"))
}

/// The DMA memory, as the cards see it.
struct Memory;

impl Memory {
    fn find(address: u64, len: usize) -> *mut u8 {
        let memory = DMA.get().expect("the memory is mapped");
        let offset = address.wrapping_sub(DMA_START);
        let inside = offset.checked_add(len as u64).is_some_and(|end| end <= memory.len() as u64);
        assert!(inside, "a card was given the bus address {address:#x}");
        DMA_ACCESSES.fetch_add(1, Relaxed);
        ptr::with_exposed_provenance_mut(memory.start + offset as usize)
    }
}

impl Bus for Memory {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), BusError> {
        // SAFETY: the bytes are DMA memory, and the driver is stopped while a card runs.
        unsafe { Self::find(address, into.len()).copy_to(into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), BusError> {
        // SAFETY: as above.
        unsafe { Self::find(address, from.len()).copy_from(from.as_ptr(), from.len()) };
        Ok(())
    }

    fn set_intx(&mut self, _: bool) {}

    fn send_msix(&mut self, _: u16) {}
}
