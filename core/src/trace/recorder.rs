//! Turns accesses into records, and finds the firmware commands in them.
//!
//! It only watches: it makes no access of its own, so it changes nothing that a card sees.

use super::{Channel, Event, Record, Space};
use crate::Family;
use crate::families::{Driver, families};
use crate::hal::{Clock, DmaBlock};

/// The BAR that holds the registers, in every family.
const REGISTER_BAR: u8 = 0;
/// The most bytes of one mailbox or message.
pub const MAX_MESSAGE: usize = 4096;
/// How many live blocks can be read. Drivers allocate their mailboxes before all else.
const BLOCKS: usize = 24;

/// Memory as the card sees it.
pub struct Blocks(pub(super) [Option<DmaBlock>; BLOCKS]);

impl Blocks {
    /// Copies the bytes at a bus address, and tells whether it could.
    pub fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let from = self.0.iter().flatten().find_map(|block| {
            let offset = usize::try_from(address.checked_sub(block.bus().0)?).ok()?;
            let fits = offset.checked_add(into.len())? <= block.layout().size();
            // SAFETY: the offset is inside the block.
            fits.then(|| unsafe { block.cpu().add(offset) })
        });
        let Some(from) = from else { return false };
        crate::hal::barrier::after_ownership();
        for (index, byte) in into.iter_mut().enumerate() {
            // SAFETY: the byte is inside a block, which leaves this table before it is freed.
            *byte = unsafe { from.add(index).read_volatile() };
        }
        true
    }
}

/// What a family's watcher can reach.
pub struct Scene<'a> {
    pub memory: &'a Blocks,
    pub emit: &'a mut dyn FnMut(Event<'_>),
}

impl Scene<'_> {
    /// Fills `room` from a mailbox, and returns that less its trailing zeros.
    pub fn mailbox<'r>(&self, address: u64, room: &'r mut [u8]) -> &'r [u8] {
        let is_there = address != 0 && self.memory.read(address, room);
        let last = room.iter().rposition(|&byte| byte != 0).filter(|_| is_there);
        &room[..last.map_or(0, |last| last + 1)]
    }
}

/// Copies what a write at `offset` puts in the register at `start`, and tells whether that has its
/// last byte.
pub fn shadow(register: &mut [u8], start: usize, offset: u64, data: &[u8]) -> bool {
    let mut has_last = false;
    for (at, &byte) in data.iter().enumerate() {
        let index = offset.saturating_add(at as u64).checked_sub(start as u64);
        if let Some(index) = index.filter(|&index| index < register.len() as u64) {
            register[index as usize] = byte;
            has_last |= index as usize + 1 == register.len();
        }
    }
    has_last
}

/// Finds a family's firmware commands and their replies among the accesses to a card.
pub trait Watcher {
    /// The name of a command, if the family has that channel and opcode.
    fn command_name(_channel: Channel, _opcode: u16) -> Option<&'static str>
    where
        Self: Sized,
    {
        None
    }

    /// A register has been read.
    fn read(&mut self, _scene: &mut Scene<'_>, _offset: u64, _data: &[u8]) {}

    /// A register is about to be written.
    fn write(&mut self, _scene: &mut Scene<'_>, _offset: u64, _data: &[u8]) {}

    /// A doorbell is about to be rung.
    fn doorbell(&mut self, _scene: &mut Scene<'_>, _data: &[u8]) {}

    /// Looks for a reply that has appeared in memory. It runs before every record.
    fn look(&mut self, _scene: &mut Scene<'_>) {}
}

/// For a family that has no firmware.
impl Watcher for () {}

macro_rules! watchers {
    (() $($(#[$doc:meta])* $vis:vis $family:ident $feature:literal $module:ident $rings:tt;)*) => {
        #[allow(clippy::large_enum_variant, reason = "there may be no heap")]
        pub(super) enum AnyWatcher {
            /// The driver has not read the card's PCI IDs yet.
            Unidentified,
            Unknown,
            $(#[cfg(feature = $feature)] $family(<crate::families::$module::$family as Driver>::Watcher),)*
        }

        impl AnyWatcher {
            fn new(family: Option<Family>) -> Self {
                match family {
                    $(#[cfg(feature = $feature)] Some(Family::$family) => Self::$family(Default::default()),)*
                    _ => Self::Unknown,
                }
            }

            /// The family's watcher, and where its doorbells start.
            fn get(&mut self) -> Option<(&mut dyn Watcher, (u8, u64))> {
                match self {
                    $(#[cfg(feature = $feature)] Self::$family(watcher) => {
                        Some((watcher, crate::families::$module::$family::DOORBELLS))
                    })*
                    Self::Unidentified | Self::Unknown => None,
                }
            }
        }
    };
}

families!(watchers, ());

/// The records of one card.
pub(super) struct Recorder<F> {
    sink: F,
    /// The card's number in its records.
    pub card: u32,
    pub blocks: Blocks,
    is_started: bool,
    watcher: AnyWatcher,
}

impl<F: FnMut(&Record<'_>)> Recorder<F> {
    /// For card 1.
    pub const fn new(sink: F) -> Self {
        let blocks = Blocks([const { None }; _]);
        Self { sink, card: 1, blocks, is_started: false, watcher: AnyWatcher::Unidentified }
    }

    /// Records what `action` emits, with the present time.
    pub fn watch(
        &mut self,
        clock: &dyn Clock,
        action: impl FnOnce(&mut AnyWatcher, &mut Scene<'_>),
    ) {
        let (Self { sink, card, blocks: memory, is_started, watcher }, time) = (self, clock.now());
        let emit = &mut |event: Event<'_>| or_abort(|| sink(&Record { time, card: *card, event }));
        if !core::mem::replace(is_started, true) {
            emit(Event::Start);
        }
        action(watcher, &mut Scene { memory, emit });
    }
}

/// Runs a user's code where nothing may unwind: a panic that reaches this function aborts.
extern "C" fn or_abort(action: impl FnOnce()) {
    action();
}

impl AnyWatcher {
    /// Records a reply that has appeared in memory.
    pub fn look(&mut self, scene: &mut Scene<'_>) {
        if let Some((watcher, _)) = self.get() {
            watcher.look(scene);
        }
    }

    /// Records a read that has been made.
    pub fn read(&mut self, scene: &mut Scene<'_>, (space, offset): (Space, u64), data: &[u8]) {
        self.look(scene);
        (scene.emit)(Event::Read { space, offset, data });
        if let (Self::Unidentified, Space::Config, 0, &[a, b, c, d, ..]) =
            (&*self, space, offset, data)
            && [a, b] != [0xff; 2]
        {
            let (vendor, device) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
            let family = Family::of_pci(vendor, device);
            (scene.emit)(Event::Identity { family, vendor, device });
            *self = Self::new(family);
        } else if let (Some((watcher, _)), Space::Bar(REGISTER_BAR)) = (self.get(), space) {
            watcher.read(scene, offset, data);
        }
    }

    /// Records a write that is about to be made. [`look`](Self::look) follows it.
    pub fn write(&mut self, scene: &mut Scene<'_>, (space, offset): (Space, u64), data: &[u8]) {
        self.look(scene);
        match self.get() {
            Some((watcher, (bar, first))) if space == Space::Bar(bar) && offset >= first => {
                watcher.doorbell(scene, data);
                (scene.emit)(Event::Doorbell { bar, offset, data });
            }
            found => {
                (scene.emit)(Event::Write { space, offset, data });
                if let (Some((watcher, _)), Space::Bar(REGISTER_BAR)) = (found, space) {
                    watcher.write(scene, offset, data);
                }
            }
        }
    }
}
