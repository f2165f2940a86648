//! The multicast table: a hash table in context memory whose chains the driver builds.

use alloc::vec;
use alloc::vec::Vec;

use bareverbs::Gid;
use bareverbs::layout::Layout;

use super::command::Call;
use super::icm::Table;
use super::layout::{MulticastEntry, MulticastMember};
use super::{Chip, Outcome};
use crate::Rule;
use crate::function::require;

/// A chain is followed no further, since a driver can close it into a loop.
const MAX_CHAIN: usize = 256;

#[derive(Clone, Copy, Default)]
pub(crate) struct Multicast {
    /// Its entries are at most a mailbox long.
    pub(crate) table: Table,
    /// At most 16.
    pub(crate) log_hash: u8,
}

impl Multicast {
    /// Empties the table, which drivers hand over with any contents.
    pub(crate) fn clear(&self, chip: &mut Chip) -> Result<(), Rule> {
        let empty = [0; MulticastEntry::SIZE + MulticastMember::SIZE];
        (0..self.table.count).try_for_each(|index| chip.store_icm(self.table.address(index), empty))
    }

    /// Any function will do, since drivers must ask the card for it.
    fn hash(&self, group: &[u8]) -> u32 {
        crc32fast::hash(group) & ((1 << self.log_hash) - 1)
    }

    fn address(&self, chip: &mut Chip, index: u32) -> Result<u64, Rule> {
        let count = self.table.count;
        require!(chip, index < count, BadNumber, "multicast entry {index} of {count}");
        Ok(self.table.address(index))
    }

    fn entry(&self, chip: &mut Chip, index: u32) -> Result<Vec<u8>, Rule> {
        let mut entry = vec![0; self.table.entry as usize];
        let address = self.address(chip, index)?;
        chip.read_icm(address, &mut entry)?;
        Ok(entry)
    }

    /// `MGID_HASH`.
    pub(crate) fn hash_command(&self, chip: &mut Chip, call: &mut Call) -> Outcome {
        call.output = self.hash(call.read(&mut chip.function, size_of::<Gid>())?).into();
        Ok(())
    }

    /// `READ_MCG`.
    pub(crate) fn read_command(&self, chip: &mut Chip, call: &mut Call) -> Outcome {
        let entry = self.entry(chip, call.modifier)?;
        call.reply(&mut chip.function, entry)
    }

    /// `WRITE_MCG`. Returns the entry. `count` gives its members, and the most that it may have.
    pub(crate) fn write_command<'a>(
        &self,
        chip: &mut Chip,
        call: &'a mut Call,
        count: fn(&[u8]) -> (usize, usize),
    ) -> Outcome<&'a [u8]> {
        let address = self.address(chip, call.modifier)?;
        let entry = call.read(&mut chip.function, self.table.entry as usize)?;
        let (members, most) = count(entry);
        require!(chip, members <= most, BadParameter, "a group of {members} members, over {most}");
        chip.store_icm(address, entry)?;
        Ok(entry)
    }

    /// The entry of a group, if it has one.
    pub(crate) fn find(&self, chip: &mut Chip, group: Gid) -> Option<Vec<u8>> {
        let mut index = self.hash(&group.0);
        for _ in 0..MAX_CHAIN {
            let entry = self.entry(chip, index).ok()?;
            let head = MulticastEntry::read_from(&entry)?;
            if head.get(MulticastEntry::GID) == group {
                return Some(entry);
            }
            index = Some(head.get(MulticastEntry::NEXT)).filter(|&next| next != 0)?;
        }
        None
    }
}

/// Every member slot of an entry. Each family has its own way to say which are in use.
pub(crate) fn slots(entry: &[u8]) -> impl Iterator<Item = MulticastMember> {
    let members = entry.get(MulticastEntry::SIZE..).unwrap_or_default();
    members.chunks_exact(MulticastMember::SIZE).filter_map(MulticastMember::read_from)
}
