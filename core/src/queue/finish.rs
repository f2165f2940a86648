//! Matching one entry with the requests of its queue. Only a poller calls any of this.

use super::poller::MALFORMED;
use super::{Done, Entry, Failure, Role, SIGNALED, Side, Track};
use crate::sync::{Relaxed, Release};

/// What came of an entry.
pub(super) enum Step {
    Done(Done),
    /// It has been used up, and yields no completion.
    Passed,
    /// It is for no outstanding request.
    Unfit,
}

/// Finishes the next request that `entry` accounts for.
///
/// `consume` runs if the entry has been used up, and before the poster learns of the room:
/// otherwise the card could complete a new request into a ring that it still takes for full.
pub(super) fn finish(
    every: bool,
    entry: impl Entry,
    track: &Track,
    consume: impl FnOnce(),
) -> Step {
    if let Some(done) = track.flush_counted() {
        return Step::Done(done);
    }
    let is_send = track.side == Side::Send;
    if track.is_given_up() || entry.role() == Role::Last && !(is_send && entry.is_send()) {
        consume();
        return Step::Passed;
    }
    let failure = entry.failed().then(|| entry.failure());
    if is_send
        && failure.is_none()
        && let Some(end) = silent_end(every, entry, track)
    {
        consume();
        // SAFETY: only a poller calls this, and the entry covers those requests.
        unsafe { track.advance(track.tail.load(Relaxed), end, true) };
        return Step::Passed;
    }
    let flushes = failure.map_or(0, |_| entry.flushes(track));
    let consume = || {
        consume();
        track.owe(flushes);
    };
    let done = match is_send {
        true => sent::<_, false>(every, entry, track, failure, consume),
        false => received(entry, track, failure, consume),
    };
    done.map_or(Step::Unfit, Step::Done)
}

/// The first of the `count` requests from `tail` that asked for a completion.
#[inline]
fn first_signaled(track: &Track, tail: u32, count: u32) -> Option<u32> {
    let mut sequences = (0..count).map(|ahead| tail.wrapping_add(ahead));
    sequences.find(|&sequence| track.mark(sequence).is_some_and(|mark| mark & SIGNALED != 0))
}

/// The tail after a success that covers only requests that yield no completion.
fn silent_end<E: Entry>(every: bool, entry: E, track: &Track) -> Option<u32> {
    if every || !E::COALESCES {
        return None;
    }
    let tail = track.tail.load(Relaxed);
    let count = entry.ahead(tail, track).wrapping_add(1);
    let end = tail.wrapping_add(count);
    track.mark(end.wrapping_sub(1))?;
    first_signaled(track, tail, count).is_none().then_some(end)
}

fn received(
    entry: impl Entry,
    track: &Track,
    failure: Option<Failure>,
    consume: impl FnOnce(),
) -> Option<Done> {
    let outcome = failure.map_or_else(|| entry.arrival().ok_or(MALFORMED), Err);
    let qpn = entry.xrc().map_or(track.qpn, |(_, qpn)| qpn);
    if let Some(shared) = track.shared() {
        return Some(Done::received(
            shared.claim(entry.shared_index(track), consume)?,
            qpn,
            outcome,
        ));
    }
    let tail = track.tail.load(Relaxed);
    // SAFETY: only a poller calls this.
    let note = unsafe { track.posted(tail) }?;
    consume();
    track.tail.store(tail.wrapping_add(1), Release);
    Some(Done::received(note, qpn, outcome))
}

/// With `QUICK` it makes no call, and so changes nothing if a request has a hold.
#[inline]
pub(super) fn sent<E: Entry, const QUICK: bool>(
    every: bool,
    entry: E,
    track: &Track,
    mut failure: Option<Failure>,
    consume: impl FnOnce(),
) -> Option<Done> {
    let tail = track.tail.load(Relaxed);
    let mut sequence = tail.wrapping_add(entry.ahead(tail, track));
    // SAFETY: only a poller calls this, and the request is not before the tail.
    let mut note = unsafe { track.posted(sequence) }?;
    if QUICK && track.has_holds(tail) {
        return None;
    }
    let first = match every {
        true => tail,
        false if E::COALESCES => {
            let count = sequence.wrapping_sub(tail).wrapping_add(1);
            first_signaled(track, tail, count).or(failure.map(|_| sequence))?
        }
        false => sequence,
    };
    if first != sequence {
        // An earlier request succeeded in silence. The entry stays for the next poll.
        // SAFETY: as above.
        (sequence, note, failure) = (first, unsafe { track.posted(first) }?, None);
    } else {
        consume();
    }
    if QUICK {
        track.tail.store(sequence.wrapping_add(1), Release);
    } else {
        // SAFETY: only a poller calls this, and the entry covers those requests.
        unsafe { track.advance(tail, sequence.wrapping_add(1), failure.is_none()) };
    }
    Some(Done::new(note, track.qpn, Side::Send, failure))
}
