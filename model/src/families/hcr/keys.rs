//! Memory keys, and the accesses that they allow. An mthca entry has a subset of an mlx4 one's fields.

use alloc::collections::{BTreeMap, VecDeque};

use bareverbs::Qpn;

use super::card::{Family, Hca};
use super::command::Call;
use super::layout::{Mpt, MptStatus};
use super::limits::MAX_LIVE_KEYS;
use super::pages::Pages;
use super::profile::Profile;
use super::{Chip, Outcome, has_room};
use crate::Rule;
use crate::function::{Function, require, violation};
use crate::transport::{Access, MemoryFault, Sge};

/// The card's cached copy of an entry.
pub(crate) struct Key {
    pub(crate) entry: Mpt,
    /// A region's pages, unless it is physical.
    pub(crate) pages: Option<Pages>,
    /// For a bound window, its first byte's address in its region.
    pub(crate) base: u64,
}

#[derive(Default)]
pub(crate) struct Keys {
    pub(crate) live: BTreeMap<u32, Key>,
    /// The latest entries that were taken back.
    pub(crate) returned: VecDeque<u32>,
}

/// Who asks for an access.
#[derive(Clone, Copy)]
pub(crate) struct Asker {
    pub(crate) pd: u32,
    pub(crate) qpn: Qpn,
}

impl Key {
    /// How far into the key's range `length` bytes at `address` start, if they lie inside it.
    #[inline]
    pub(crate) fn offset_of(&self, address: u64, length: u64) -> Option<u64> {
        let offset = address.checked_sub(self.entry.get(Mpt::START))?;
        (offset.checked_add(length)? <= self.entry.get(Mpt::LENGTH)).then_some(offset)
    }

    #[inline]
    pub(crate) fn is_valid_as(&self, unrotated: u32) -> bool {
        self.entry.get(Mpt::KEY) == unrotated && self.entry.get(Mpt::STATUS) == MptStatus::VALID
    }

    #[inline]
    fn allows(&self, access: Access, asker: Asker) -> bool {
        let entry = &self.entry;
        let granted = match access {
            Access::LocalRead => entry.get(Mpt::LOCAL_READ) && entry.get(Mpt::REGION),
            Access::LocalWrite => entry.get(Mpt::LOCAL_WRITE) && entry.get(Mpt::REGION),
            Access::RemoteRead => entry.get(Mpt::REMOTE_READ),
            Access::RemoteWrite => entry.get(Mpt::REMOTE_WRITE),
            Access::RemoteAtomic => entry.get(Mpt::REMOTE_ATOMIC),
        };
        let right_qp = !entry.get(Mpt::BOUND_TO_QP) || entry.get(Mpt::QPN) == asker.qpn;
        granted && right_qp && entry.get(Mpt::PD) == asker.pd
    }

    /// Calls `piece` with the bus address and range of each contiguous part of a region's bytes.
    #[inline]
    pub(crate) fn walk(
        &mut self,
        chip: &mut Chip,
        address: u64,
        length: usize,
        mut piece: impl FnMut(&mut Function, u64, core::ops::Range<usize>) -> Result<(), Rule>,
    ) -> Result<(), Rule> {
        let Some(pages) = &mut self.pages else {
            return piece(&mut chip.function, address, 0..length);
        };
        let first = address.wrapping_sub(self.entry.get(Mpt::START) & !(pages.page_size() - 1));
        let mut done = 0;
        while done < length {
            let offset = first.wrapping_add(done as u64);
            let end = done + pages.room(offset).min((length - done) as u64) as usize;
            let bus = pages.locate(chip, offset)?;
            piece(&mut chip.function, bus, done..end)?;
            done = end;
        }
        Ok(())
    }
}

impl Keys {
    /// Checks an access, and gives `then` the region that it lands in and its address there.
    #[inline]
    pub(crate) fn reach<F: Family, T>(
        &mut self,
        profile: &Profile<F>,
        asker: Asker,
        (key, address, length): (u32, u64, u64),
        access: Access,
        then: impl FnOnce(&mut Key, u64) -> T,
    ) -> Result<T, MemoryFault> {
        let unrotated = key.rotate_right(profile.key_rotation);
        let found = self.live.get_mut(&profile.key_index(unrotated));
        let found = found.filter(|key| key.is_valid_as(unrotated) && key.allows(access, asker));
        let found = found.ok_or(MemoryFault)?;
        let offset = found.offset_of(address, length).ok_or(MemoryFault)?;
        let (region, address) = if found.entry.get(Mpt::REGION) {
            (found, address)
        } else {
            let index = profile.key_index(found.entry.get(Mpt::REGION_KEY));
            let address = found.base.wrapping_add(offset);
            (self.live.get_mut(&index).ok_or(MemoryFault)?, address)
        };
        Ok(then(region, address))
    }
}

impl<F: Family> Hca<F> {
    /// `SW2HW_MPT`, with the family's checks of the entry in `new`.
    pub(crate) fn create_key(
        &mut self,
        call: &mut Call,
        new: impl FnOnce(&mut Chip, &Profile<F>, Mpt) -> Result<Key, Rule>,
    ) -> Outcome {
        let (chip, keys, index) = (&mut self.chip, &mut self.objects.keys, call.modifier);
        self.profile.keys.claim(chip, index)?;
        require!(chip, !keys.live.contains_key(&index), ObjectState, "MPT {index} exists already");
        has_room(keys.live.len(), MAX_LIVE_KEYS)?;
        let entry = call.load(&mut chip.function)?;
        let key = new(chip, &self.profile, entry)?;
        chip.store_icm(self.profile.keys.address(index), key.entry)?;
        keys.live.insert(index, key);
        Ok(())
    }

    pub(crate) fn key_entry(&mut self, call: &Call) -> Outcome<Mpt> {
        let (opcode, index) = (call.opcode, call.modifier);
        let entry = self.objects.keys.live.get(&index).map(|key| key.entry);
        entry.ok_or_else(|| {
            violation!(self.chip, ObjectState, "{opcode:?} names no key: {index}").into()
        })
    }

    /// `QUERY_MPT`.
    pub(crate) fn query_key(&mut self, call: &mut Call) -> Outcome {
        let entry = self.key_entry(call)?;
        call.reply(&mut self.chip.function, entry)
    }

    #[inline]
    pub(crate) fn check_memory(
        &mut self,
        asker: Asker,
        range: Sge,
        access: Access,
    ) -> Result<(), MemoryFault> {
        let range = (range.key, range.address, range.length.into());
        self.objects.keys.reach(&self.profile, asker, range, access, |_, _| ())
    }

    #[inline]
    pub(crate) fn read_memory(
        &mut self,
        asker: Asker,
        key: u32,
        address: u64,
        access: Access,
        into: &mut [u8],
    ) -> Result<(), MemoryFault> {
        let range = (key, address, into.len() as u64);
        let moved =
            self.objects.keys.reach(&self.profile, asker, range, access, |region, address| {
                region.walk(&mut self.chip, address, into.len(), |function, bus, part| {
                    function.read(bus, &mut into[part])
                })
            });
        moved?.or(Err(MemoryFault))
    }

    #[inline]
    pub(crate) fn write_memory(
        &mut self,
        asker: Asker,
        key: u32,
        address: u64,
        access: Access,
        from: &[u8],
    ) -> Result<(), MemoryFault> {
        let range = (key, address, from.len() as u64);
        let moved =
            self.objects.keys.reach(&self.profile, asker, range, access, |region, address| {
                region.walk(&mut self.chip, address, from.len(), |function, bus, part| {
                    function.write(bus, &from[part])
                })
            });
        moved?.or(Err(MemoryFault))
    }
}
