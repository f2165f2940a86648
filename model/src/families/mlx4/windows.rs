//! The work requests that change a key: bind, fast registration and invalidation.

use super::Hca;
use crate::families::hcr::keys::{Asker, Key};
use crate::families::hcr::layout::{
    BindSegment, FastRegisterSegment, KEY_ROTATION, Mpt, MptStatus, MttEntry,
};

/// The longest page list of a fast registration.
const MAX_FAST_PAGES: u64 = 511;
/// The bits of [`Mpt::INVALIDATE`].
const LOCAL_INVALIDATE: u8 = 1;
const REMOTE_INVALIDATE: u8 = 2;

fn ensure(holds: bool) -> Option<()> {
    holds.then_some(())
}

impl Hca {
    /// The entry with a key's index, if it belongs to the asker's domain.
    fn key_of(&mut self, asker: Asker, unrotated: u32) -> Option<&mut Key> {
        let key = self.objects.keys.live.get_mut(&self.profile.key_index(unrotated))?;
        (key.entry.get(Mpt::PD) == asker.pd).then_some(key)
    }

    /// Takes the window at `index` off its region, if it is a window and on one.
    pub(super) fn unbind(&mut self, index: u32) {
        let live = &mut self.objects.keys.live;
        let Some(Key { entry, .. }) = live.get_mut(&index) else { return };
        if entry.get(Mpt::REGION) || entry.get(Mpt::LENGTH) == 0 {
            return;
        }
        entry.set(Mpt::LENGTH, 0);
        let region = self.profile.key_index(entry.get(Mpt::REGION_KEY));
        if let Some(Key { entry, .. }) = live.get_mut(&region) {
            entry.set(Mpt::WINDOWS, entry.get(Mpt::WINDOWS).saturating_sub(1));
        }
    }

    pub(super) fn bind(&mut self, asker: Asker, bind: &BindSegment) -> Option<()> {
        use BindSegment as B;
        let new_key = bind.get(B::NEW_RKEY).0.rotate_right(KEY_ROTATION);
        let region_key = bind.get(B::LKEY).0.rotate_right(KEY_ROTATION);
        let (address, length) = (bind.get(B::ADDRESS), bind.get(B::LENGTH));
        let window = self.key_of(asker, new_key)?.entry;
        let type_2 = window.get(Mpt::BOUND_TO_QP);
        ensure(!window.get(Mpt::REGION) && type_2 == bind.get(B::TYPE_2))?;
        ensure(match type_2 {
            true => window.get(Mpt::STATUS) == MptStatus::FREE && length != 0,
            false => !bind.get(B::ZERO_BASED),
        })?;
        if length != 0 {
            let region =
                self.key_of(asker, region_key).filter(|key| key.is_valid_as(region_key))?;
            region.offset_of(address, length)?;
            let entry = &mut region.entry;
            let writes = bind.get(B::REMOTE_WRITE) || bind.get(B::REMOTE_ATOMIC);
            ensure(
                entry.get(Mpt::REGION)
                    && entry.get(Mpt::BIND)
                    && (!writes || entry.get(Mpt::LOCAL_WRITE)),
            )?;
            entry.set(Mpt::WINDOWS, entry.get(Mpt::WINDOWS) + 1);
        }
        self.unbind(self.profile.key_index(new_key));
        let entry = window
            .with(Mpt::STATUS, MptStatus::VALID)
            .with(Mpt::KEY, new_key)
            .with(Mpt::REGION_KEY, region_key)
            .with(Mpt::QPN, asker.qpn)
            .with(Mpt::START, if bind.get(B::ZERO_BASED) { 0 } else { address })
            .with(Mpt::LENGTH, length)
            .with(Mpt::REMOTE_READ, bind.get(B::REMOTE_READ))
            .with(Mpt::REMOTE_WRITE, bind.get(B::REMOTE_WRITE))
            .with(Mpt::REMOTE_ATOMIC, bind.get(B::REMOTE_ATOMIC));
        *self.key_of(asker, new_key)? = Key { entry, pages: None, base: address };
        Some(())
    }

    pub(super) fn fast_register(
        &mut self,
        asker: Asker,
        request: &FastRegisterSegment,
    ) -> Option<()> {
        use FastRegisterSegment as F;
        let new_key = request.get(F::KEY).0.rotate_right(KEY_ROTATION);
        let (address, length) = (request.get(F::ADDRESS), request.get(F::LENGTH));
        let region = self.key_of(asker, new_key)?.entry;
        let remote = [F::REMOTE_READ, F::REMOTE_WRITE, F::REMOTE_ATOMIC]
            .iter()
            .any(|&right| request.get(right));
        ensure(region.get(Mpt::REGION) && region.get(Mpt::FAST_REGISTER))?;
        ensure(
            region.get(Mpt::STATUS) == MptStatus::FREE
                && (!remote || region.get(Mpt::REMOTE_ACCESS)),
        )?;
        let (chip, shift) = (&mut self.chip, request.get(F::PAGE_SHIFT));
        let pages = self.profile.pages(chip, region.get(Mpt::MTT_OFFSET), shift).ok()?;
        let count = length.checked_add(address % pages.page_size())?.div_ceil(pages.page_size());
        ensure(count <= MAX_FAST_PAGES.min(region.get(Mpt::MTT_COUNT).into()))?;
        for page in 0..count {
            let source = request.get(F::PAGE_LIST).wrapping_add(page * MttEntry::SIZE as u64);
            let entry: MttEntry = chip.function.load(source).ok()?;
            chip.store_icm(pages.entry(page), entry).ok()?;
        }
        let entry = region
            .with(Mpt::STATUS, MptStatus::VALID)
            .with(Mpt::KEY, new_key)
            .with(Mpt::START, address)
            .with(Mpt::LENGTH, length)
            .with(Mpt::PAGE_SHIFT, shift)
            .with(Mpt::LOCAL_READ, request.get(F::LOCAL_READ))
            .with(Mpt::LOCAL_WRITE, request.get(F::LOCAL_WRITE))
            .with(Mpt::REMOTE_READ, request.get(F::REMOTE_READ))
            .with(Mpt::REMOTE_WRITE, request.get(F::REMOTE_WRITE))
            .with(Mpt::REMOTE_ATOMIC, request.get(F::REMOTE_ATOMIC));
        *self.key_of(asker, new_key)? = Key { entry, pages: Some(pages), base: 0 };
        Some(())
    }

    /// Frees a key. One that is free already may be invalidated again.
    pub(super) fn invalidate_key(&mut self, asker: Asker, key: u32, by_peer: bool) -> Option<()> {
        let unrotated = key.rotate_right(KEY_ROTATION);
        let entry = &mut self.key_of(asker, unrotated)?.entry;
        let right = if by_peer { REMOTE_INVALIDATE } else { LOCAL_INVALIDATE };
        ensure(entry.get(Mpt::INVALIDATE) & right != 0 && entry.get(Mpt::WINDOWS) == 0)?;
        if entry.get(Mpt::STATUS) == MptStatus::VALID {
            ensure(entry.get(Mpt::KEY) == unrotated)?;
            ensure(!by_peer || !entry.get(Mpt::BOUND_TO_QP) || entry.get(Mpt::QPN) == asker.qpn)?;
            entry.set(Mpt::STATUS, MptStatus::FREE);
            self.unbind(self.profile.key_index(unrotated));
        }
        Some(())
    }
}
