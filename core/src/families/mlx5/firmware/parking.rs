//! Keeping old keys from coming back.
//!
//! A key is an entry that the firmware chooses, and a low byte that we count up. The firmware may
//! give out the entry that it has just got back, and a peer's old key would then soon be good again.
//! So entries are taken out of use for a while, by filling them with keys that allow nothing.
//!
//! A window's binds may have used any low byte, so its own entry must wait. That is noted when the
//! window goes, and filled if the firmware offers it again.

use super::commands::Commands;
use crate::Result;
use crate::families::mlx5::layout::{
    ANY_QP, CreateKey, KeyContext, KeyMode, Opcode, PAGE_SHIFT, SEGMENT_SIZE, WQE_BLOCK,
};

/// How many entries are kept out of use.
pub const PARKED: usize = 256;
/// Marks an entry that we have filled. An entry's number has 24 bits.
const FILLED: u32 = 1 << 31;
/// Marks one that a window has left.
pub const LEFT: u32 = 1 << 30;

pub struct Parking {
    entries: [u32; PARKED],
    oldest: u8,
    /// The low byte of the next key.
    variant: u8,
}

impl Parking {
    pub const fn new() -> Self {
        Self { entries: [0; _], oldest: 0, variant: 0 }
    }

    /// The low byte for a new key. Twice in each round of those, an entry is parked first.
    pub fn next_variant(&mut self, commands: &mut Commands, pd: u32) -> Result<u8> {
        let variant = self.variant;
        if variant % 128 == 127 {
            let entry = Self::fill(commands, pd)?;
            self.park(commands, entry | FILLED);
        }
        self.variant = variant.wrapping_add(1);
        Ok(variant)
    }

    /// Keeps an entry out of use, and lets go of the one that has waited longest.
    pub fn park(&mut self, commands: &mut Commands, entry: u32) {
        let old = core::mem::replace(&mut self.entries[usize::from(self.oldest)], entry);
        self.oldest = self.oldest.wrapping_add(1);
        if old & FILLED != 0 {
            commands.discard(Opcode::DESTROY_MKEY.on(old & !FILLED));
        }
    }

    /// The place of an entry that a window has left, and that must not be used yet.
    pub fn place_of(&mut self, entry: u32) -> Option<&mut u32> {
        self.entries.iter_mut().find(|it| **it == entry | LEFT)
    }

    pub fn clear(&mut self, commands: &mut Commands) -> Result<()> {
        let mut filled = self.entries.iter_mut().map(core::mem::take).filter(|it| it & FILLED != 0);
        filled.try_for_each(|entry| commands.order(Opcode::DESTROY_MKEY.on(entry & !FILLED)))
    }

    /// Takes the entry that the firmware would give out next. The key is as those that Linux keeps
    /// ready (`set_cache_mkc`), in the driver's own `pd`.
    fn fill(commands: &mut Commands, pd: u32) -> Result<u32> {
        let context = KeyContext::ZERO
            .with(KeyContext::FREE, true)
            .with(KeyContext::UMR, true)
            .with(KeyContext::LOCAL_READ, true)
            .with(KeyContext::MODE, KeyMode::PAGES)
            .with(KeyContext::PD, pd)
            .with(KeyContext::LIST_UNITS, (WQE_BLOCK / SEGMENT_SIZE) as u32)
            .with(KeyContext::PAGE_SHIFT, PAGE_SHIFT as u8)
            .with(KeyContext::QPN, ANY_QP);
        let command = CreateKey::ZERO.with(CreateKey::CONTEXT, context);
        commands.create(Opcode::CREATE_MKEY.with(&command))
    }

    /// Fills the entry that the firmware has just offered, unless it now offers another.
    pub fn fill_next(&mut self, commands: &mut Commands, pd: u32) -> Result<()> {
        let entry = Self::fill(commands, pd)?;
        match self.place_of(entry) {
            Some(place) => *place = entry | FILLED,
            None => self.park(commands, entry | FILLED),
        }
        Ok(())
    }
}
