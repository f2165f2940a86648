//! Keeps the entry of a freed key from the next keys.
//!
//! The firmware chooses each key, and may give a freed entry to the very next one. The two then
//! differ at most in their low byte, which a window's binds run through. So the driver takes each
//! freed entry again, as a region with no memory, and gives it up only when the table is full.

use super::commands::Commands;
use crate::backend::{Allocator, Private};
use crate::families::bnxt_re::layout::{
    AllocateKey, CommandStatus, DeallocateKey, KeyKind, Opcode,
};
use crate::{Error, Result};

/// The table has this many entries beyond the profile's, so that keys wait even when it is full.
pub const SPARE_KEYS: u32 = 256;

pub struct Quarantine {
    /// A ring of the keys that hold freed entries. It has a place for each entry of the table.
    holders: Private<[u32]>,
    oldest: usize,
    count: usize,
}

impl Quarantine {
    /// The private memory for a table of `entries`.
    pub const fn bytes(entries: u32) -> usize {
        entries as usize * size_of::<u32>()
    }

    pub fn new(private: Allocator, entries: u32) -> Result<Self> {
        Ok(Self { holders: private.slice(entries as usize, |_| 0)?, oldest: 0, count: 0 })
    }

    /// Allocates a key. With it, there are `live` regions and windows.
    pub fn allocate(
        &mut self,
        commands: &mut Commands,
        key: AllocateKey,
        live: u32,
    ) -> Result<u32> {
        if self.count + live as usize > self.holders.len() {
            self.release_oldest(commands)?;
        }
        loop {
            match commands.run(Opcode::ALLOCATE_MRW, key) {
                // The firmware may keep some of the table for itself.
                Err(Error::Command { status, .. })
                    if CommandStatus(status) == CommandStatus::NO_RESOURCES && self.count != 0 =>
                {
                    self.release_oldest(commands)?
                }
                outcome => return outcome,
            }
        }
    }

    /// Takes the entry that has just been freed. If the firmware refuses, the entry does not wait.
    pub fn hold_freed(&mut self, commands: &mut Commands) {
        let room = self.count < self.holders.len();
        let place = (self.oldest + self.count).checked_rem(self.holders.len()).filter(|_| room);
        let holder = AllocateKey::ZERO.with(AllocateKey::KIND, KeyKind::REGION);
        if let Some(place) = place.and_then(|place| self.holders.get_mut(place))
            && let Ok(key) = commands.run(Opcode::ALLOCATE_MRW, holder)
        {
            *place = key;
            self.count += 1;
        }
    }

    /// Gives every entry back, before the firmware stops.
    pub fn release_all(&mut self, commands: &mut Commands) -> Result<()> {
        (0..self.count).try_for_each(|_| self.release_oldest(commands))
    }

    fn release_oldest(&mut self, commands: &mut Commands) -> Result<()> {
        let Some(&key) = self.holders.get(self.oldest).filter(|_| self.count != 0) else {
            return Ok(());
        };
        let command = DeallocateKey::ZERO
            .with(DeallocateKey::KIND, KeyKind::REGION)
            .with(DeallocateKey::KEY, key);
        commands.run(Opcode::DEALLOCATE_KEY, command)?;
        self.oldest = (self.oldest + 1).checked_rem(self.holders.len()).unwrap_or(0);
        self.count -= 1;
        Ok(())
    }
}
