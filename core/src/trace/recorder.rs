//! Turns accesses into records, and finds the firmware commands in them.
//!
//! It only watches: it makes no access of its own, so it changes nothing that a card sees.

use core::time::Duration;

use super::{Event, Record, Space};
use crate::Family;

/// The BAR that holds the registers, in every family.
const REGISTER_BAR: u8 = 0;
/// The BAR that holds the doorbells, in every family.
const DOORBELL_BAR: u8 = 2;
/// The most bytes of one mailbox or message.
#[cfg(any(feature = "bnxt_re", feature = "json"))]
pub(super) const MAX_MESSAGE: usize = 4096;

/// Memory as the card sees it.
pub(super) trait Memory {
    /// Copies the bytes at a bus address, and tells whether it could.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;
}

/// What a family's watcher can reach.
pub(super) struct Scene<'a> {
    pub memory: &'a dyn Memory,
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
pub(super) fn shadow(register: &mut [u8], start: usize, offset: u64, data: &[u8]) -> bool {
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

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "there may be no heap")]
enum Watcher {
    Unidentified,
    None,
    #[cfg(any(feature = "mlx4", feature = "mthca"))]
    Mellanox(super::mellanox::Watcher),
    #[cfg(feature = "bnxt_re")]
    BnxtRe(super::bnxt_re::Watcher),
}

/// The records of one card.
#[derive(Debug)]
pub(super) struct Recorder<F> {
    sink: F,
    /// The card's number in its records.
    pub card: u32,
    is_started: bool,
    watcher: Watcher,
}

impl<F: FnMut(&Record<'_>)> Recorder<F> {
    /// For card 1.
    pub const fn new(sink: F) -> Self {
        Self { sink, card: 1, is_started: false, watcher: Watcher::Unidentified }
    }

    /// Records anything but an access, before it happens.
    pub fn note(&mut self, time: Duration, memory: &dyn Memory, event: Event<'_>) {
        self.watch(time, memory, |watcher, scene| {
            watcher.look(scene);
            (scene.emit)(event);
        });
    }

    /// Records a read that has been made.
    pub fn read(&mut self, time: Duration, memory: &dyn Memory, at: (Space, u64), data: &[u8]) {
        self.watch(time, memory, |watcher, scene| watcher.read(scene, at, data));
    }

    /// Records a write that is about to be made. [`look`](Self::look) follows it.
    pub fn write(&mut self, time: Duration, memory: &dyn Memory, at: (Space, u64), data: &[u8]) {
        self.watch(time, memory, |watcher, scene| watcher.write(scene, at, data));
    }

    /// Records a reply that has appeared in memory.
    pub fn look(&mut self, time: Duration, memory: &dyn Memory) {
        self.watch(time, memory, Watcher::look);
    }

    fn watch(
        &mut self,
        time: Duration,
        memory: &dyn Memory,
        action: impl FnOnce(&mut Watcher, &mut Scene<'_>),
    ) {
        let Self { sink, card, is_started, watcher } = self;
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

impl Watcher {
    fn look(&mut self, scene: &mut Scene<'_>) {
        match (self, scene) {
            #[cfg(feature = "bnxt_re")]
            (Self::BnxtRe(watcher), scene) => watcher.look(scene),
            _ => {}
        }
    }

    fn read(&mut self, scene: &mut Scene<'_>, (space, offset): (Space, u64), data: &[u8]) {
        self.look(scene);
        (scene.emit)(Event::Read { space, offset, data });
        match (&mut *self, space, offset, data) {
            (Self::Unidentified, Space::Config, 0, &[a, b, c, d, ..]) if [a, b] != [0xff; 2] => {
                let (vendor, device) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
                let (family, watcher) = Self::of(vendor, device);
                (scene.emit)(Event::Identity { family, vendor, device });
                *self = watcher;
            }
            #[cfg(any(feature = "mlx4", feature = "mthca"))]
            (Self::Mellanox(watcher), Space::Bar(REGISTER_BAR), ..) => {
                watcher.read(scene, offset, data);
            }
            _ => {}
        }
    }

    fn write(&mut self, scene: &mut Scene<'_>, (space, offset): (Space, u64), data: &[u8]) {
        self.look(scene);
        if space == Space::Bar(DOORBELL_BAR) && !matches!(self, Self::Unidentified | Self::None) {
            #[cfg(feature = "bnxt_re")]
            if let Self::BnxtRe(watcher) = self {
                watcher.doorbell(scene, data);
            }
            return (scene.emit)(Event::Doorbell { bar: DOORBELL_BAR, offset, data });
        }
        (scene.emit)(Event::Write { space, offset, data });
        match (self, space) {
            #[cfg(any(feature = "mlx4", feature = "mthca"))]
            (Self::Mellanox(watcher), Space::Bar(REGISTER_BAR)) => {
                watcher.write(scene, offset, data)
            }
            #[cfg(feature = "bnxt_re")]
            (Self::BnxtRe(watcher), Space::Bar(REGISTER_BAR)) => watcher.write(scene, offset, data),
            _ => {}
        }
    }

    fn of(vendor: u16, device: u16) -> (Option<Family>, Self) {
        match (vendor, device) {
            _ if !crate::hal::recognizes(vendor, device) => (None, Self::None),
            #[cfg(feature = "bnxt_re")]
            (crate::families::bnxt_re::layout::VENDOR_ID, _) => {
                (Some(Family::BnxtRe), Self::BnxtRe(Default::default()))
            }
            #[cfg(feature = "mthca")]
            _ if crate::families::mthca::layout::Variant::of(vendor, device).is_some() => {
                (Some(Family::Mthca), Self::Mellanox(super::mellanox::Watcher::new(false)))
            }
            #[cfg(feature = "mlx4")]
            (crate::families::mlx4::layout::PCI_VENDOR, _) => {
                (Some(Family::Mlx4), Self::Mellanox(super::mellanox::Watcher::new(true)))
            }
            _ => (None, Self::None),
        }
    }
}
