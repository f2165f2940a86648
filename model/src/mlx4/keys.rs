//! Memory keys: their entries in the protection table, and the accesses that they allow.

use alloc::collections::{BTreeMap, VecDeque};

use bareverbs::Qpn;

use super::profile::{Profile, check_pd};
use super::{Hca, limits};
use crate::Rule;
use crate::function::{Function, require, violation};
use crate::mellanox::command::Call;
use crate::mellanox::layout::{KEY_ROTATION, Mpt, MptStatus, NO_OUTPUT, Status};
use crate::mellanox::pages::Pages;
use crate::mellanox::{Chip, Outcome, Refusal, has_room};
use crate::transport::{Access, MemoryFault};

/// `SYNC_TPT` looks for edits in this many of the entries that were last taken back.
const MAX_RETURNED: usize = 256;

/// The card's cached copy of an entry.
pub(super) struct Key {
    pub(super) entry: Mpt,
    /// A region's pages, unless it is physical.
    pub(super) pages: Option<Pages>,
    /// For a bound window, its first byte's address in its region.
    pub(super) base: u64,
}

#[derive(Default)]
pub(super) struct Keys {
    pub(super) live: BTreeMap<u32, Key>,
    returned: VecDeque<u32>,
}

/// Who asks for an access.
#[derive(Clone, Copy)]
pub(super) struct Asker {
    pub(super) pd: u32,
    pub(super) qpn: Qpn,
}

impl Key {
    fn new(chip: &mut Chip, profile: &Profile, index: u32, mut entry: Mpt) -> Result<Self, Rule> {
        let key = entry.get(Mpt::KEY);
        require!(
            chip,
            profile.key_index(key) == index,
            BadParameter,
            "MPT {index} holds key {key:#x}"
        );
        check_pd(chip, entry.get(Mpt::PD))?;
        let (is_region, is_free) =
            (entry.get(Mpt::REGION), entry.get(Mpt::STATUS) == MptStatus::FREE);
        require!(
            chip,
            is_region || profile.windows,
            BadParameter,
            "INIT_HCA did not enable windows"
        );
        entry.set(Mpt::STATUS, if is_free { MptStatus::FREE } else { MptStatus::VALID });
        entry.set(Mpt::WINDOWS, 0);
        entry.set(Mpt::REGION_KEY, 0);
        let mut pages = None;
        if !is_region {
            entry.set(Mpt::LENGTH, 0);
        } else if !is_free && !entry.get(Mpt::PHYSICAL) {
            let mut list =
                profile.pages(chip, entry.get(Mpt::MTT_OFFSET), entry.get(Mpt::PAGE_SHIFT))?;
            if entry.get(Mpt::LENGTH) != 0 {
                list.locate(chip, 0)?;
            }
            pages = Some(list);
        }
        Ok(Self { entry, pages, base: 0 })
    }

    /// How far into the key's range `length` bytes at `address` start, if they lie inside it.
    #[inline]
    pub(super) fn offset_of(&self, address: u64, length: u64) -> Option<u64> {
        let offset = address.checked_sub(self.entry.get(Mpt::START))?;
        (offset.checked_add(length)? <= self.entry.get(Mpt::LENGTH)).then_some(offset)
    }

    #[inline]
    pub(super) fn is_valid_as(&self, unrotated: u32) -> bool {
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
    pub(super) fn walk(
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

impl Profile {
    #[inline]
    pub(super) fn key_index(&self, unrotated: u32) -> u32 {
        unrotated & (self.keys.count - 1)
    }
}

impl Keys {
    /// Checks an access, and returns the region that it lands in and its address there.
    #[inline]
    pub(super) fn resolve(
        &mut self,
        profile: &Profile,
        asker: Asker,
        key: u32,
        (address, length): (u64, u64),
        access: Access,
    ) -> Result<(&mut Key, u64), MemoryFault> {
        let unrotated = key.rotate_right(KEY_ROTATION);
        let mut index = profile.key_index(unrotated);
        let found = self
            .live
            .get(&index)
            .filter(|key| key.is_valid_as(unrotated) && key.allows(access, asker));
        let found = found.ok_or(MemoryFault)?;
        let offset = found.offset_of(address, length).ok_or(MemoryFault)?;
        let mut address = address;
        if !found.entry.get(Mpt::REGION) {
            index = profile.key_index(found.entry.get(Mpt::REGION_KEY));
            address = found.base.wrapping_add(offset);
        }
        Ok((self.live.get_mut(&index).ok_or(MemoryFault)?, address))
    }
}

impl Hca {
    /// `SW2HW_MPT`.
    pub(super) fn create_key(&mut self, call: &mut Call) -> Outcome {
        let (chip, keys, index) = (&mut self.chip, &mut self.objects.keys, call.modifier);
        self.profile.keys.claim(chip, index)?;
        require!(chip, !keys.live.contains_key(&index), ObjectState, "MPT {index} exists already");
        has_room(keys.live.len(), limits::MAX_LIVE_KEYS)?;
        let entry = call.load(&mut chip.function)?;
        let key = Key::new(chip, &self.profile, index, entry)?;
        chip.store_icm(self.profile.keys.address(index), key.entry)?;
        keys.live.insert(index, key);
        Ok(())
    }

    fn key_entry(&mut self, call: &Call) -> Outcome<Mpt> {
        let (opcode, index) = (call.opcode, call.modifier);
        let entry = self.objects.keys.live.get(&index).map(|key| key.entry);
        entry.ok_or_else(|| {
            violation!(self.chip, ObjectState, "{opcode:?} names no key: {index}").into()
        })
    }

    /// `QUERY_MPT`.
    pub(super) fn query_key(&mut self, call: &mut Call) -> Outcome {
        let entry = self.key_entry(call)?;
        call.reply(&mut self.chip.function, entry)
    }

    /// `HW2SW_MPT`. The entry stays in context memory, where the driver may edit it.
    pub(super) fn destroy_key(&mut self, call: &mut Call) -> Outcome {
        let (entry, index) =
            (self.key_entry(call)?.with(Mpt::STATUS, MptStatus::SOFTWARE), call.modifier);
        if entry.get(Mpt::WINDOWS) != 0 {
            return Err(Refusal(Status::WINDOW_BOUND));
        }
        if call.variant & NO_OUTPUT == 0 {
            call.reply(&mut self.chip.function, entry)?;
        }
        self.chip.store_icm(self.profile.keys.address(index), entry)?;
        self.unbind(index);
        let keys = &mut self.objects.keys;
        keys.live.remove(&index);
        keys.returned.push_front(index);
        keys.returned.truncate(MAX_RETURNED);
        Ok(())
    }

    /// `SYNC_TPT`. An entry that the driver has marked valid in place is live again, as it is
    /// after Linux re-registers a region.
    pub(super) fn adopt_edited_keys(&mut self) -> Outcome {
        let (chip, Keys { live, returned }) = (&mut self.chip, &mut self.objects.keys);
        for &index in &*returned {
            let address = self.profile.keys.address(index);
            if live.contains_key(&index) || !chip.icm.covers(address..address + Mpt::SIZE as u64) {
                continue;
            }
            let entry: Mpt = chip.load_icm(address)?;
            if entry.get(Mpt::STATUS) == MptStatus::VALID
                && self.profile.key_index(entry.get(Mpt::KEY)) == index
            {
                has_room(live.len(), limits::MAX_LIVE_KEYS)?;
                live.insert(index, Key::new(chip, &self.profile, index, entry)?);
            }
        }
        Ok(())
    }
}
