//! Keeping old keys from coming back.
//!
//! A key is an entry that the firmware chooses, and a low byte that we count up. The firmware may
//! give out the entry that it has just got back, and a peer's old key would then soon be good again.
//! So entries are taken out of use for a while, by filling them with keys that allow nothing.

use super::commands::Commands;
use crate::Result;
use crate::families::mlx5::layout::{
    ANY_QP, CreateKey, KeyContext, KeyMode, Opcode, PAGE_SHIFT, SEGMENT_SIZE, WQE_BLOCK,
};

/// How many entries are kept out of use.
pub const PARKED: usize = 256;

pub struct Parking {
    entries: [Option<core::num::NonZeroU32>; PARKED],
    oldest: usize,
    /// The low byte of the next key.
    variant: u8,
}

impl Parking {
    pub const fn new() -> Self {
        Self { entries: [None; _], oldest: 0, variant: 0 }
    }

    /// The low byte for a new key. Twice in each round of those, an entry is parked first.
    pub fn next_variant(&mut self, commands: &mut Commands, pd: u32) -> Result<u8> {
        let variant = self.variant;
        if variant % 128 == 127 {
            self.park(commands, pd)?;
        }
        self.variant = variant.wrapping_add(1);
        Ok(variant)
    }

    /// Takes the entry that the firmware would give out next, and frees the one that has waited longest.
    /// The key is as those that Linux keeps ready (`set_cache_mkc`), in the driver's own `pd`.
    #[inline(never)]
    pub fn park(&mut self, commands: &mut Commands, pd: u32) -> Result<()> {
        let context = KeyContext::ZERO
            .with(KeyContext::FREE, true)
            .with(KeyContext::UMR, true)
            .with(KeyContext::LOCAL_READ, true)
            .with(KeyContext::MODE, KeyMode::PAGES)
            .with(KeyContext::PD, pd)
            .with(KeyContext::LIST_UNITS, (WQE_BLOCK / SEGMENT_SIZE) as u32)
            .with(KeyContext::PAGE_SHIFT, PAGE_SHIFT as u8)
            .with(KeyContext::QPN, ANY_QP);
        let entry = commands
            .create(Opcode::CREATE_MKEY.with(&CreateKey::ZERO.with(CreateKey::CONTEXT, context)))?;
        let old =
            core::mem::replace(&mut self.entries[self.oldest % PARKED], entry.try_into().ok());
        self.oldest = self.oldest.wrapping_add(1);
        old.into_iter().for_each(|old| commands.discard(Opcode::DESTROY_MKEY.on(old.get())));
        Ok(())
    }

    pub fn clear(&mut self, commands: &mut Commands) -> Result<()> {
        let mut parked = self.entries.iter_mut().filter_map(Option::take);
        parked.try_for_each(|entry| commands.order(Opcode::DESTROY_MKEY.on(entry.get())))
    }
}
