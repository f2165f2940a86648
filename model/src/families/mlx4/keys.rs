//! Memory keys: handing entries of the protection table to the card, and taking them back.

use super::{Hca, Profile};
use crate::Rule;
use crate::families::hcr::command::Call;
use crate::families::hcr::keys::{Key, Keys};
use crate::families::hcr::layout::{Mpt, MptStatus, NO_OUTPUT, Status};
use crate::families::hcr::limits::MAX_LIVE_KEYS;
use crate::families::hcr::{Chip, Outcome, Refusal, has_room};
use crate::function::require;

/// `SYNC_TPT` looks for edits in this many of the entries that were last taken back.
const MAX_RETURNED: usize = 256;

impl Key {
    pub(super) fn new(
        chip: &mut Chip,
        profile: &Profile,
        index: u32,
        mut entry: Mpt,
    ) -> Result<Self, Rule> {
        let key = entry.get(Mpt::KEY);
        require!(
            chip,
            profile.key_index(key) == index,
            BadParameter,
            "MPT {index} holds key {key:#x}"
        );
        profile.check_pd(chip, entry.get(Mpt::PD))?;
        let (is_region, is_free) =
            (entry.get(Mpt::REGION), entry.get(Mpt::STATUS) == MptStatus::FREE);
        require!(
            chip,
            is_region || profile.own.windows,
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
}

impl Hca {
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
                has_room(live.len(), MAX_LIVE_KEYS)?;
                live.insert(index, Key::new(chip, &self.profile, index, entry)?);
            }
        }
        Ok(())
    }
}
