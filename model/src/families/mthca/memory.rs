//! Regions and their page lists, the buffers that rings have in them, and doorbell records.

use bareverbs::layout::Layout;
use bareverbs::mthca::layout::*;
use bareverbs::{Lkey, Qpn};

use super::profile::check_pd;
use super::{Hca, Profile, limits};
use crate::Rule;
use crate::families::hcr::command::Call;
use crate::families::hcr::keys::{Asker, Key};
use crate::families::hcr::pages::{EntryRing, Ownership, Pages};
use crate::families::hcr::profile::reply;
use crate::families::hcr::{self, Chip, Outcome};
use crate::function::{require, violation};
use crate::transport::Access;

impl Profile {
    fn check_pages(&self, chip: &mut Chip, address: u64, count: u64) -> Result<(), Rule> {
        let entries = address..address.saturating_add(count * MttEntry::SIZE as u64);
        self.check_open_ended(chip, ("MTT", self.mtts.range().end), entries)
    }

    fn region(&self, chip: &mut Chip, index: u32, entry: Mpt) -> Result<Key, Rule> {
        let (key, list) = (entry.get(Mpt::KEY), entry.get(Mpt::MTT_ADDRESS));
        require!(
            chip,
            self.key_index(key) == index,
            BadParameter,
            "MPT {index} holds key {key:#x}"
        );
        require!(chip, entry.get(Mpt::REGION), BadParameter, "this card has no memory windows");
        check_pd(chip, entry.get(Mpt::PD))?;
        let mut pages = None;
        if !entry.get(Mpt::PHYSICAL) {
            let shift = ICM_PAGE_SHIFT + u32::from(entry.get(Mpt::LOG_PAGE_SIZE));
            require!(chip, shift <= limits::LOG_MAX_PAGE, BadParameter, "pages of 2^{shift} bytes");
            require!(
                chip,
                list.is_multiple_of(self.own.segment),
                Misaligned,
                "a page list at {list:#x}"
            );
            self.check_pages(chip, list, 1)?;
            pages.insert(Pages::new(list, shift)).locate(chip, 0)?;
        }
        let entry = hcr::layout::Mpt(entry.with(Mpt::STATUS, 0).0);
        Ok(Key { entry, pages, base: 0 })
    }
}

/// Where a ring lies: from address `start` in the region with this key and protection domain.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub(super) lkey: Lkey,
    pub(super) pd: u32,
    pub(super) start: u64,
}

impl Buffer {
    fn asker(&self) -> Asker {
        Asker { pd: self.pd, qpn: Qpn(0) }
    }

    /// If the region allows an access to `length` bytes at `offset`, gives it to `then`, with their
    /// address there.
    #[inline]
    fn reach<T>(
        &self,
        hca: &mut Hca,
        (offset, length): (u64, u64),
        access: Access,
        then: impl FnOnce(&mut Key, &mut Chip, u64) -> Result<T, Rule>,
    ) -> Result<T, Rule> {
        let (chip, Self { lkey, pd, start }) = (&mut hca.chip, *self);
        let at = start.wrapping_add(offset);
        let then = |region: &mut Key, address| then(region, chip, address);
        match hca.objects.keys.reach(&hca.profile, self.asker(), (lkey.0, at, length), access, then)
        {
            Ok(outcome) => outcome,
            Err(_) => Err(violation!(
                chip,
                RingKey,
                "key {lkey} in domain {pd} allows no {access:?} of {length} bytes at {at:#x}"
            )),
        }
    }

    pub(super) fn check(
        &self,
        hca: &mut Hca,
        bytes: (u64, u64),
        access: Access,
    ) -> Result<(), Rule> {
        self.reach(hca, bytes, access, |_, _, _| Ok(()))
    }

    #[inline]
    pub(super) fn read(&self, hca: &mut Hca, offset: u32, into: &mut [u8]) -> Result<(), Rule> {
        let bytes = (offset.into(), into.len() as u64);
        self.reach(hca, bytes, Access::LocalRead, |region, chip, address| {
            region.walk(chip, address, into.len(), |function, bus, part| {
                function.read(bus, &mut into[part])
            })
        })
    }

    /// The buffer as a new ring of completion or event entries, which must all be the card's.
    pub(super) fn entries(
        &self,
        hca: &mut Hca,
        log_size: u8,
        log_most: u8,
    ) -> Result<EntryRing, Rule> {
        let (start, stride) = (self.start, Cqe::SIZE);
        require!(hca.chip, log_size <= log_most, BadParameter, "a ring of 2^{log_size} entries");
        require!(hca.chip, start.is_multiple_of(stride as u64), Misaligned, "a ring at {start:#x}");
        let whole = (0, (stride as u64) << log_size);
        let (first, pages) = self.reach(hca, whole, Access::LocalWrite, |region, _, _| {
            Ok((Mpt(region.entry.0).get(Mpt::START), region.pages))
        })?;
        let (pages, start) = match pages {
            Some(pages) => (pages, start - (first & !(pages.page_size() - 1))),
            None => (Pages::physical(start), start),
        };
        let mut ring = EntryRing { pages, start, ownership: Ownership::Flag, log_size, stride };
        ring.check_flags(&mut hca.chip)?;
        Ok(ring)
    }
}

/// One of Arbel's doorbell records, and whose it must be.
#[derive(Clone, Copy)]
pub(super) struct RecordPlace {
    address: u64,
    kind: RecordKind,
    queue: u32,
}

impl RecordPlace {
    /// A process marks a record as its queue's only once that exists, so it is not read yet.
    pub(super) fn new(
        hca: &mut Hca,
        (uar, index): (u32, u32),
        kind: RecordKind,
        queue: u32,
    ) -> Result<Self, Rule> {
        let (chip, table) = (&mut hca.chip, hca.profile.own.records.unwrap_or_default());
        let offset = u64::from(index) * Record::SIZE as u64;
        require!(
            chip,
            offset < table.entry,
            BadNumber,
            "doorbell record {index} is outside its page's context"
        );
        let address = table.address(uar) + offset;
        chip.bus_address(address, Record::SIZE)?;
        Ok(Self { address, kind, queue })
    }

    #[inline]
    pub(super) fn load(&self, chip: &mut Chip) -> Result<Record, Rule> {
        let (record, Self { kind, queue, .. }) = (chip.load_icm::<Record>(self.address)?, *self);
        let own = record.get(Record::KIND) == kind && record.get(Record::QUEUE) == queue;
        require!(chip, own, WrongRecord, "the {kind:?} record of queue {queue} is {record:?}");
        Ok(record)
    }
}

impl Hca {
    /// `WRITE_MTT`.
    pub(super) fn write_pages(&mut self, call: &mut Call) -> Outcome {
        let (chip, count) = (&mut self.chip, call.modifier as usize);
        let fits = (1..=MAX_WRITE_MTT).contains(&count) && count.is_multiple_of(2);
        require!(chip, fits, BadParameter, "WRITE_MTT has {count} entries");
        let mailbox = call.read(&mut chip.function, WriteMtt::SIZE + count * MttEntry::SIZE)?;
        let first = WriteMtt::read_from(mailbox).map_or(0, |head| head.get(WriteMtt::ADDRESS));
        require!(
            chip,
            first.is_multiple_of(MttEntry::SIZE as u64),
            Misaligned,
            "WRITE_MTT at {first:#x}"
        );
        self.profile.check_pages(chip, first, count as u64)?;
        let entries = mailbox[WriteMtt::SIZE..].chunks_exact(MttEntry::SIZE);
        let mut places = (first..).step_by(MttEntry::SIZE).zip(entries);
        Ok(places.try_for_each(|(address, entry)| chip.store_icm(address, entry))?)
    }

    /// `SW2HW_MPT`.
    pub(super) fn create_region(&mut self, call: &mut Call) -> Outcome {
        let index = call.modifier;
        self.create_key(call, |chip, profile, entry| profile.region(chip, index, Mpt(entry.0)))
    }

    /// `HW2SW_MPT`. A process may drop the region of its own ring, which fails at its next use.
    pub(super) fn destroy_region(&mut self, call: &mut Call) -> Outcome {
        let entry = Mpt(self.key_entry(call)?.0).with(Mpt::STATUS, MPT_SOFTWARE);
        let lkey = Lkey(entry.get(Mpt::KEY).rotate_left(self.profile.key_rotation));
        let users = self.objects.own.values().filter(|eq| eq.get(EqContext::LKEY) == lkey).count();
        reply(&mut self.chip, call, true, users as u32, &entry.0)?;
        self.objects.keys.live.remove(&call.modifier);
        Ok(())
    }
}
