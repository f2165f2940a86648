//! The common case of polling: each entry is for the oldest send of one queue, which succeeded.
//! Nothing has to be looked up, and a whole run of them is given back to the card at once.

use core::ptr::NonNull;

use super::track::Slot;
use super::{Completes, Done, Entry, Note, Side, Track, likely};
use crate::sync::{Acquire, Relaxed, Release};

/// The oldest outstanding send of a queue, and the way to those after it. Only a poller makes one.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    track: &'a Track,
    slot: NonNull<Slot>,
    sequence: u32,
}

impl<'a> Run<'a> {
    #[inline]
    pub(super) fn new(track: &'a Track) -> Self {
        let sequence = track.tail.load(Relaxed);
        Self { track, slot: track.cursor(sequence), sequence }
    }

    /// The send's note, if `entry`, a good send of this queue, stands for it and for no other.
    #[inline]
    pub fn ended_by<E: Entry>(&self, every: bool, entry: E) -> Option<Note> {
        // SAFETY: a run ends with the track's last slot.
        let slot = unsafe { self.slot.as_ref() };
        if !likely(slot.sequence.load(Acquire) == self.sequence)
            || !likely(entry.ends(every, self.sequence, || slot.link.load(Relaxed)))
        {
            return None;
        }
        // SAFETY: the poster wrote the note before the number, and leaves it until the tail passes.
        Some(unsafe { slot.note.with(|note| *note) })
    }

    /// Finishes one send by `entry`, the ring's oldest, or changes nothing.
    #[inline]
    pub fn one<R: Completes>(self, every: bool, ring: &mut R, entry: R::Entry) -> Option<Done> {
        let note = self.ended_by(every, entry).filter(|_| likely(ring.consumes_quickly()))?;
        if self.track.has_holds(self.sequence) {
            return None;
        }
        ring.consume();
        self.track.tail.store(self.sequence.wrapping_add(1), Release);
        Some(Done::new(note, self.track.qpn, Side::Send, None))
    }

    /// Finishes up to `most` sends by entries with that tag, and returns how many. The poster has
    /// their room only then.
    #[inline]
    pub fn many(
        mut self,
        every: bool,
        (ring, tag): (&mut impl Completes, u32),
        most: u32,
        mut deliver: impl FnMut(Done),
    ) -> u32 {
        // Copies stay in registers across the barriers.
        let (first, qpn) = (self.sequence, self.track.qpn);
        for entry in ring.row(most.min((!first & self.track.mask) + 1)) {
            if !likely(entry.is_good_send()) || !likely(entry.send_tag() == tag) {
                break;
            }
            let Some(note) = self.ended_by(every, entry) else { break };
            entry.release();
            deliver(Done::new(note, qpn, Side::Send, None));
            // SAFETY: it is one of the track's slots, or their end.
            self.slot = unsafe { self.slot.add(1) };
            self.sequence = self.sequence.wrapping_add(1);
        }
        let count = self.sequence.wrapping_sub(first);
        if likely(count != 0) {
            ring.consume_row(count);
            // SAFETY: only a poller makes a run, and the card has reported each of these.
            unsafe { self.track.advance(first, self.sequence, true) };
        }
        count
    }
}
