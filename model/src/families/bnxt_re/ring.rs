//! A ring in the host's memory, whichever side fills it.

use bareverbs::layout::Layout;

use super::layout::Doorbell;
use super::pages::Pages;
use crate::Rule;
use crate::function::{Function, require};

/// Its counts never wrap. One entry always stays free, or full would look like empty.
pub(super) struct Ring {
    pub(super) pages: Pages,
    /// At least 1.
    pub(super) entries: u32,
    /// Whatever is [loaded](Self::load) or [pushed](Self::push) must not cross a page.
    pub(super) stride: u32,
    pub(super) produced: u64,
    pub(super) consumed: u64,
    /// Drivers differ on what a reset or a resize does to the epoch, so it counts only until then.
    pub(super) checks_epoch: bool,
}

impl Ring {
    pub(super) fn new(pages: Pages, entries: u32, stride: usize) -> Self {
        Self { pages, entries, stride: stride as u32, produced: 0, consumed: 0, checks_epoch: true }
    }

    pub(super) fn restart(&mut self) {
        self.checks_epoch &= self.produced < self.entries.into();
        (self.produced, self.consumed) = (0, 0);
    }

    #[inline]
    pub(super) fn index(&self, count: u64) -> u32 {
        (count % u64::from(self.entries)) as u32
    }

    /// The entries that have been produced and not consumed.
    #[inline]
    pub(super) fn waiting(&self) -> u64 {
        self.produced - self.consumed
    }

    #[inline]
    pub(super) fn room(&self) -> u64 {
        u64::from(self.entries - 1).saturating_sub(self.waiting())
    }

    #[inline]
    fn is_odd_pass(&self, count: u64) -> bool {
        count / u64::from(self.entries) % 2 == 1
    }

    /// The count, from `from` up to `limit`, that a doorbell stands for.
    #[inline]
    pub(super) fn count_of(&self, doorbell: Doorbell, from: u64, limit: u64) -> Option<u64> {
        let index = Some(doorbell.get(Doorbell::INDEX)).filter(|&index| index < self.entries)?;
        let count = from + u64::from((index + self.entries - self.index(from)) % self.entries);
        // A driver that sets the valid bit is recent enough to keep the epoch.
        let dated = self.checks_epoch && doorbell.get(Doorbell::VALID);
        let in_epoch = !dated || doorbell.get(Doorbell::EPOCH) == self.is_odd_pass(count);
        (in_epoch && count <= limit).then_some(count)
    }

    #[inline]
    fn follow(
        &self,
        function: &mut Function,
        doorbell: Doorbell,
        (from, limit): (u64, u64),
    ) -> Result<u64, Rule> {
        let count = self.count_of(doorbell, from, limit);
        require!(
            function,
            count.is_some(),
            BadIndex,
            "{:?} {} of {} entries was rung at {}, epoch {}; it can be from {from} to {limit}",
            doorbell.get(Doorbell::KIND),
            doorbell.get(Doorbell::ID),
            self.entries,
            doorbell.get(Doorbell::INDEX),
            u8::from(doorbell.get(Doorbell::EPOCH))
        );
        Ok(count.unwrap_or(from))
    }

    /// Takes a producer's doorbell. The entries from `oldest` on are still in use.
    #[inline]
    pub(super) fn produce(
        &mut self,
        function: &mut Function,
        doorbell: Doorbell,
        oldest: u64,
    ) -> Result<(), Rule> {
        let limit = oldest + u64::from(self.entries - 1);
        self.produced = self.follow(function, doorbell, (self.produced, limit))?;
        Ok(())
    }

    /// Takes a consumer's doorbell.
    #[inline]
    pub(super) fn consume(
        &mut self,
        function: &mut Function,
        doorbell: Doorbell,
    ) -> Result<(), Rule> {
        self.consumed = self.follow(function, doorbell, (self.consumed, self.produced))?;
        Ok(())
    }

    #[inline]
    fn locate(&mut self, function: &mut Function, count: u64) -> Result<u64, Rule> {
        let offset = u64::from(self.index(count)) * u64::from(self.stride);
        self.pages.locate(function, offset)
    }

    /// Reads the start of an entry.
    #[inline]
    pub(super) fn load<L: Layout>(
        &mut self,
        function: &mut Function,
        count: u64,
    ) -> Result<L, Rule> {
        let bus = self.locate(function, count)?;
        function.load(bus)
    }

    /// Reads from the start of an entry on, across pages and the ring's end.
    #[inline]
    pub(super) fn read(
        &mut self,
        function: &mut Function,
        count: u64,
        into: &mut [u8],
    ) -> Result<(), Rule> {
        let (index, stride) = (self.index(count) as usize, self.stride as usize);
        let (before, after) =
            into.split_at_mut(into.len().min((self.entries as usize - index) * stride));
        for (offset, piece) in [(index * stride, before), (0, after)] {
            self.pages.walk(function, offset as u64, piece.len(), |function, bus, part| {
                function.read(bus, &mut piece[part])
            })?;
        }
        Ok(())
    }

    /// Consumes the next entry, which must be waiting.
    #[inline]
    pub(super) fn pop<L: Layout>(&mut self, function: &mut Function) -> Result<L, Rule> {
        self.consumed += 1;
        self.load(function, self.consumed - 1)
    }

    /// Produces an entry whose phase is the lowest bit of the word at `phase`, and writes that word
    /// last.
    #[inline]
    pub(super) fn push(
        &mut self,
        function: &mut Function,
        entry: &mut [u8],
        phase: usize,
    ) -> Result<(), Rule> {
        entry[phase] = entry[phase] & !1 | u8::from(!self.is_odd_pass(self.produced));
        let (bus, after) = (self.locate(function, self.produced)?, phase + size_of::<u32>());
        function.write(bus.wrapping_add(after as u64), &entry[after..])?;
        function.publish(bus, &entry[..after])?;
        self.produced += 1;
        Ok(())
    }

    /// Checks that a ring which the card will fill does not seem to hold entries already.
    pub(super) fn check_blank(
        &mut self,
        function: &mut Function,
        phase: usize,
    ) -> Result<(), Rule> {
        for count in [0, u64::from(self.entries - 1)] {
            let (bus, mut byte) = (self.locate(function, count)?, [0]);
            function.read(bus.wrapping_add(phase as u64), &mut byte)?;
            require!(
                function,
                byte[0] & 1 == 0,
                BadParameter,
                "a new ring at {bus:#x} is not zeroed"
            );
        }
        Ok(())
    }
}
