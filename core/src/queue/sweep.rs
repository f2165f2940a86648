//! Taking one stopped queue's entries out of a completion ring that other queues go on using.

use super::finish::{Step, finish};
use super::flush::Flushing;
use super::{Completes, Done, Entry, Role, Side, Track};

/// Yields what the queue's entries finish, oldest first. The entries have all left the ring when it
/// is dropped, even by unwinding: one that stayed would be taken for a later request's.
pub(super) struct Sweep<'a, R: Completes> {
    pub ring: &'a mut R,
    pub flushing: &'a mut Flushing,
    pub track: &'a Track,
    pub every: bool,
    /// Whether the track is an XRC shared receive queue's.
    pub xrc: bool,
    /// How many entries have been dealt with. Whatever the card adds meanwhile is for other queues.
    pub passed: u32,
}

impl<R: Completes> Sweep<'_, R> {
    fn is_ours(&self, entry: R::Entry) -> bool {
        match entry.xrc() {
            Some((srqn, _)) => self.xrc && srqn == self.track.key,
            None if self.xrc || entry.key() != self.track.key => false,
            None => match entry.role() {
                Role::Request => entry.is_send() == (self.track.side == Side::Send),
                role => role == Role::Last,
            },
        }
    }
}

impl<R: Completes> Iterator for Sweep<'_, R> {
    type Item = Done;

    fn next(&mut self) -> Option<Done> {
        loop {
            let (track, at) = (self.track, self.passed);
            let (entry, mut used) = (self.ring.peek_at(at)?, false);
            let is_shared = track.shared().is_some();
            let step = self.is_ours(entry).then(|| {
                finish(self.every, entry, track, || {
                    used = true;
                    // A shared slot can be posted again at once, and complete in this ring.
                    if is_shared {
                        (0..at).rev().for_each(|ahead| self.ring.shift(ahead, ahead + 1));
                        self.ring.consume();
                    }
                })
            });
            let has_left = used && is_shared;
            if let Some(Step::Done(done)) = step {
                self.passed += u32::from(used && !has_left);
                return Some(done);
            }
            self.passed += u32::from(!has_left);
        }
    }
}

impl<R: Completes> Drop for Sweep<'_, R> {
    fn drop(&mut self) {
        self.by_ref().for_each(Done::discard);
        self.flushing.forget(self.track);
        // The card is writing at the far end, so the gaps close towards it.
        let mut removed = 0;
        for ahead in (0..self.passed).rev() {
            if self.ring.peek_at(ahead).is_some_and(|entry| self.is_ours(entry)) {
                removed += 1;
            } else if removed != 0 {
                self.ring.shift(ahead, ahead + removed);
            }
        }
        (0..removed).for_each(|_| self.ring.consume());
    }
}
