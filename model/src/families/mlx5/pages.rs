//! The firmware's memory, which it borrows from the host a page at a time.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use super::command::Call;
use super::layout::*;
use super::{Card, Chip, Outcome, Refusal, Stage};
use crate::Rule;
use crate::function::{Function, require};

/// What each kind of object takes of it, in bytes. A key also takes as much as its page list.
pub(super) const QP_BYTES: u64 = 512;
pub(super) const QUEUE_BYTES: u64 = 128;
pub(super) const KEY_BYTES: u64 = 64;
/// It asks for pages in multiples of this many, and offers some back once it can spare four times that.
const BATCH: u64 = 8;

#[derive(Default)]
pub(super) struct Pages {
    /// In the order in which they came. The last go back first.
    lent: Vec<u64>,
    known: BTreeSet<u64>,
    /// The bytes that objects take.
    used: u64,
    /// The most bytes that a waiting command needs on top of those.
    wanted: u64,
    /// What is left of the request that the host has yet to answer. An offer is negative.
    asked: i64,
}

impl Pages {
    pub(super) fn count(&self) -> u64 {
        self.lent.len() as u64
    }

    pub(super) fn forget_uses(&mut self) {
        (self.used, self.wanted, self.asked) = (0, 0, 0);
    }

    pub(super) fn release(&mut self, bytes: u64) {
        self.used -= bytes;
    }

    fn add(&mut self, function: &mut Function, page: u64) -> Result<(), Rule> {
        require!(
            function,
            page.is_multiple_of(PAGE_BYTES as u64),
            Misaligned,
            "a page at {page:#x}"
        );
        require!(
            function,
            !self.known.contains(&page),
            FirmwareMemory,
            "the page at {page:#x} was given twice"
        );
        function.write(mark_of(page), &page.to_be_bytes())?;
        self.known.insert(page);
        self.lent.push(page);
        Ok(())
    }

    /// Gives up all but the first `count` pages.
    fn keep(&mut self, count: u64) -> Vec<u64> {
        let pages = self.lent.split_off(count as usize);
        pages.iter().for_each(|page| _ = self.known.remove(page));
        pages
    }
}

/// Where the firmware marks a page with its address.
fn mark_of(page: u64) -> u64 {
    page + (PAGE_BYTES - size_of::<u64>()) as u64
}

impl Chip {
    /// The pages that an open card needs for that many bytes of objects. Half of those that it starts
    /// with are for objects.
    fn pages_for(&self, bytes: u64) -> u64 {
        let start = u64::from(self.spec.firmware_pages);
        start + bytes.div_ceil(PAGE_BYTES as u64).saturating_sub(start / 2).next_multiple_of(BATCH)
    }

    /// Takes memory for a new object. It is the last step of a command that can fail.
    pub(super) fn reserve(&mut self, bytes: u64) -> Outcome {
        if self.pages_for(self.pages.used + bytes) <= self.pages.count() {
            self.pages.used += bytes;
            return Ok(());
        }
        self.listener(EventType::PAGE_REQUEST).ok_or(Refusal::Status(Status::NO_RESOURCES))?;
        self.pages.wanted = self.pages.wanted.max(bytes);
        Err(Refusal::NeedsPages)
    }

    /// Asks for the pages that a command waits for, or offers those that have become free.
    pub(super) fn balance_pages(&mut self) {
        let needed = self.pages_for(self.pages.used + self.pages.wanted);
        let (more, asked) = (needed as i64 - self.pages.count() as i64, self.pages.asked);
        let least_offer = if needed == self.pages_for(0) { 1 } else { 4 * BATCH as i64 };
        if (more > 0 && asked <= 0 || more <= -least_offer && asked == 0)
            && let Some(eqn) = self.listener(EventType::PAGE_REQUEST)
        {
            self.pages.asked = more;
            self.post_to(
                eqn,
                Eqe::ZERO.with(Eqe::TYPE, EventType::PAGE_REQUEST).with(Eqe::PAGES, more as u32),
            );
        }
    }

    pub(super) fn query_pages(&mut self, call: &mut Call) -> Outcome {
        let all = u64::from(self.spec.firmware_pages);
        let needed = match PageStage(call.modifier) {
            PageStage::BOOT => all.div_ceil(8),
            PageStage::INIT => all,
            _ => return call.unknown(&mut self.function),
        };
        call.reply(
            ReplyHead::ZERO
                .with(ReplyHead::RESULT, needed.saturating_sub(self.pages.count()) as u32),
        )
    }
}

impl Card {
    pub(super) fn manage_pages(&mut self, call: &mut Call) -> Outcome {
        let needed = self.chip.pages_for(self.chip.pages.used + self.chip.pages.wanted);
        let (Chip { function, pages, .. }, count) =
            (&mut self.chip, call.head.get(CommandHead::ARGUMENT));
        let (before, count) = (pages.count(), count as usize);
        match PageAction(call.modifier) {
            PageAction::GIVE => {
                let listed = call.list(HEAD_BYTES).len();
                require!(
                    function,
                    count <= listed,
                    CommandProtocol,
                    "{listed} of {count} pages are listed"
                );
                let added = call
                    .list(HEAD_BYTES)
                    .take(count)
                    .try_for_each(|page| pages.add(function, page));
                added.inspect_err(|_| _ = pages.keep(before))?;
                pages.asked = (pages.asked - count as i64).max(0);
                if pages.asked == 0 {
                    pages.wanted = 0;
                    self.commands.resume(None);
                }
            }
            PageAction::REFUSE => {
                (pages.wanted, pages.asked) = (0, 0);
                self.commands.resume(Some(Status::NO_RESOURCES));
            }
            PageAction::TAKE => {
                let room = (call.output.len() - HEAD_BYTES) / size_of::<u64>();
                let least = if self.stage == Stage::Open { needed.min(before) } else { 0 };
                let kept = before.saturating_sub(count.min(room) as u64).max(least);
                for &page in &pages.lent[kept as usize..] {
                    let mut mark = [0; size_of::<u64>()];
                    function.read(mark_of(page), &mut mark)?;
                    require!(
                        function,
                        mark == page.to_be_bytes(),
                        BackingStore,
                        "the page at {page:#x} was written"
                    );
                }
                let freed = pages.keep(kept);
                if pages.asked < 0 {
                    pages.asked =
                        if kept == least { 0 } else { (pages.asked + freed.len() as i64).min(0) };
                }
                call.created(freed.len() as u32)?;
                call.reply_at(
                    HEAD_BYTES,
                    Vec::from_iter(freed.into_iter().flat_map(u64::to_be_bytes)),
                )?;
            }
            _ => return call.unknown(function),
        }
        Ok(())
    }
}
