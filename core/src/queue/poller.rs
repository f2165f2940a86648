//! From a card's completion entry to the request that it finishes.

use core::ptr::NonNull;

use super::finish::{Step, finish, sent};
use super::flush::Flushing;
use super::sweep::Sweep;
use super::{
    Arrival, Completes, Entry, Extra, Failure, Note, Role, Run, Side, Table, Track, Waker, likely,
};
use crate::raw::Completion;
use crate::sync::{AtomicU32, Relaxed, Release};
use crate::verbs::Header;
use crate::verbs::completion::Summary;
use crate::{Error, Opcode, Qpn, Result, Source, Status};

/// A finished request. It owns its buffer.
#[derive(Debug)]
pub struct Done {
    pub(crate) completion: Completion,
    pub(crate) buf: Option<NonNull<Header>>,
    pub(crate) is_receive: bool,
}

impl Done {
    #[inline]
    pub(super) fn new(note: Note, qpn: Qpn, side: Side, failure: Option<Failure>) -> Self {
        let completion = match failure {
            None => Completion::new(note.summary, qpn),
            Some(Failure { status, vendor_code }) => {
                Completion::new(note.summary.failed(status), qpn)
                    .with(Extra::VendorCode(vendor_code), Source::NONE)
            }
        };
        Self { completion, buf: note.buf, is_receive: side == Side::Recv }
    }

    /// Returns its buffer to the pool.
    pub(crate) fn discard(self) {
        // SAFETY: the request has finished, and its buffer goes nowhere else.
        unsafe { Note { summary: self.completion.summary, buf: self.buf }.discard() }
    }

    /// The same request, as one that was flushed.
    pub(crate) fn into_flushed(mut self) -> Self {
        self.completion.summary = self.completion.summary.failed(Status::Flushed);
        self
    }

    /// A request that the card never finished.
    pub(crate) fn flushed(note: Note, track: &Track) -> Self {
        Self::new(
            note,
            track.qpn,
            track.side,
            Some(Failure { status: Status::Flushed, vendor_code: 0 }),
        )
    }

    /// Whether what arrived can have been for that receive. A write with an immediate uses none
    /// of the receive's memory.
    #[inline]
    fn fits(arrival: &Arrival, note: &Note) -> bool {
        arrival.len <= note.summary.bytes() || arrival.opcode == Opcode::RecvWrite
    }

    #[inline]
    fn arrived(note: Note, qpn: Qpn, Arrival { opcode, len, extra, source }: Arrival) -> Self {
        let completion =
            Completion::new(Summary::new(note.summary.id, len, opcode), qpn).with(extra, source);
        Self { completion, buf: note.buf, is_receive: true }
    }

    pub(super) fn received(note: Note, qpn: Qpn, outcome: Result<Arrival, Failure>) -> Self {
        match outcome {
            Ok(arrival) if Self::fits(&arrival, &note) => Self::arrived(note, qpn, arrival),
            Ok(_) => Self::new(note, qpn, Side::Recv, Some(MALFORMED)),
            Err(failure) => Self::new(note, qpn, Side::Recv, Some(failure)),
        }
    }
}

pub(super) const MALFORMED: Failure = Failure { status: Status::Malformed, vendor_code: 0 };

/// How many entries that yield no completion one poll passes, so that no card can hold it for ever.
const MOST_PASSED: u32 = 1 << 16;

/// A device's tables.
#[derive(Debug)]
pub(crate) struct Tables {
    pub qps: Table,
    pub xrc_srqs: Table,
}

/// The queue that the last completion of one side was for. Completions come in runs.
#[derive(Clone, Copy, Debug)]
struct Recent {
    /// The entry's [`tag`](Entry::tag). It is wider here, so that no tag looks like [`NO_RECENT`].
    tag: u64,
    track: NonNull<Track>,
}

const NO_RECENT: Recent = Recent { tag: u64::MAX, track: NonNull::dangling() };

/// The one reader of a completion queue's entries, and of the slots of the queues that use it.
///
/// With `every`, a send that asked for no completion gets one all the same, just before the first
/// later send that has one.
#[derive(Debug)]
pub(crate) struct Poller {
    recent: [Recent; 2],
    tables: NonNull<Tables>,
    identity: usize,
    flushing: Flushing,
}

// SAFETY: it points to tables and tracks, which are `Sync`.
unsafe impl Send for Poller {}
// SAFETY: as above.
unsafe impl Sync for Poller {}

impl Poller {
    /// # Safety
    ///
    /// The tables and the CQ's attention word outlive the poller, its waker outlives its QPs, and no
    /// other poller has this identity in the tables.
    pub unsafe fn new(
        tables: &Tables,
        identity: usize,
        attention: NonNull<AtomicU32>,
        waker: NonNull<Waker>,
    ) -> Self {
        // SAFETY: the caller's duty covers it.
        let flushing = unsafe { Flushing::new(attention, waker) };
        Self { recent: [NO_RECENT; 2], tables: tables.into(), identity, flushing }
    }

    /// Whether only [`poll`](Self::poll) may be used, and has to be even if the ring is empty.
    #[inline]
    pub fn is_flushing(&self) -> bool {
        !self.flushing.is_empty()
    }

    /// Whether a request waits to be flushed, which the card knows nothing of.
    pub fn has_flushes(&self) -> bool {
        self.flushing.is_due()
    }

    /// Flushes a queue that the card has stopped, once the ring is empty.
    ///
    /// # Safety
    ///
    /// The track is seated for this poller, and the card is in the error state for it.
    pub unsafe fn flush(&mut self, track: &Track) {
        self.flushing.admit_stopped(track);
    }

    #[inline]
    fn tables<'a>(&self) -> &'a Tables {
        // SAFETY: `new`'s caller keeps them alive for as long as any method of ours runs.
        unsafe { self.tables.as_ref() }
    }

    /// The sends of the queue that had the last one, if `entry` is a success for that queue.
    #[inline]
    pub fn run<'a>(&self, entry: impl Entry) -> Option<Run<'a>> {
        let Recent { tag, track } = self.recent[Side::Send as usize];
        let is_next = entry.is_good_send() && likely(tag == entry.send_tag().into());
        // SAFETY: a track stays alive until this poller has forgotten it.
        is_next.then(|| Run::new(unsafe { track.as_ref() }))
    }

    /// The sends of whichever queue `entry`, a good send, is for.
    #[inline]
    pub fn other_run<'a>(&mut self, entry: impl Entry) -> Option<Run<'a>> {
        self.look_up(entry, Side::Send, entry.send_tag()).map(Run::new)
    }

    #[inline]
    fn look_up<'a>(&mut self, entry: impl Entry, side: Side, tag: u32) -> Option<&'a Track> {
        // SAFETY: we are that identity's poller, and the track lives until we have forgotten it.
        unsafe {
            let track = self.tables().qps.find(entry.key(), side, self.identity)?;
            self.recent[side as usize] = Recent { tag: tag.into(), track };
            Some(track.as_ref())
        }
    }

    #[inline]
    fn find<'a>(&mut self, entry: impl Entry, side: Side) -> Option<&'a Track> {
        let tag = entry.tag();
        if !likely(self.recent[side as usize].tag == tag.into()) {
            return self.look_up(entry, side, tag);
        }
        // SAFETY: a track stays alive until this poller has forgotten it.
        Some(unsafe { self.recent[side as usize].track.as_ref() })
    }

    /// Finishes the oldest entry, which [is a good send](Entry::is_good_send), or changes nothing.
    /// It makes no call, so that the compiler can keep it in registers.
    #[inline]
    pub fn quick_send<R: Completes>(
        &mut self,
        every: bool,
        ring: &mut R,
        entry: R::Entry,
    ) -> Option<Done> {
        if !likely(ring.consumes_quickly()) {
            return None;
        }
        sent::<_, true>(
            every,
            entry,
            self.find(entry, Side::Send)?,
            None,
            #[inline]
            || ring.consume(),
        )
    }

    /// Finishes the oldest entry if it is for a plain receive that succeeded, or changes nothing.
    /// It makes no call either.
    #[inline]
    pub fn quick_receive<R: Completes>(&mut self, ring: &mut R, entry: R::Entry) -> Option<Done> {
        if entry.is_send() || entry.failed() || !likely(ring.consumes_quickly()) {
            return None;
        }
        // A queue pair that receives from a shared queue has nothing posted here.
        let track = self.find(entry, Side::Recv)?;
        let tail = track.tail.load(Relaxed);
        // SAFETY: we are the poller.
        let note = unsafe { track.posted(tail) }?;
        let arrival = entry.arrival().filter(|arrival| Done::fits(arrival, &note))?;
        let done = Done::arrived(note, track.qpn, arrival);
        ring.consume();
        track.tail.store(tail.wrapping_add(1), Release);
        Some(done)
    }

    /// Polls for anything. An entry that fits no request is consumed, and is an error.
    pub fn poll(&mut self, every: bool, ring: &mut impl Completes) -> Result<Option<Done>> {
        for _ in 0..MOST_PASSED {
            let Some(entry) = ring.peek() else { return Ok(self.flushing.next()) };
            let done = match entry.role() {
                Role::Request => self.request(every, ring, entry)?,
                Role::Last => self.last(every, ring, entry),
                Role::Padding => {
                    ring.consume();
                    None
                }
                Role::Nonsense(value) => {
                    ring.consume();
                    return Err(Error::BadCard { what: "a malformed completion of type", value });
                }
            };
            if done.is_some() {
                return Ok(done);
            }
        }
        Ok(None)
    }

    /// Delivers what has succeeded before a queue pair's last entry, and then consumes that.
    fn last<R: Completes>(&mut self, every: bool, ring: &mut R, entry: R::Entry) -> Option<Done> {
        if let Some(track) = self.find(entry, Side::Send)
            && let Step::Done(done) = finish(every, entry, track, || {})
        {
            return Some(done);
        }
        ring.consume();
        for side in [Side::Recv, Side::Send] {
            if let Some(track) = self.find(entry, side) {
                self.flushing.admit_stopped(track);
            }
        }
        None
    }

    /// It consumes the entry if it returns no completion.
    fn request<R: Completes>(
        &mut self,
        every: bool,
        ring: &mut R,
        entry: R::Entry,
    ) -> Result<Option<Done>> {
        let (key, side) = (entry.key(), if entry.is_send() { Side::Send } else { Side::Recv });
        let track = match entry.xrc() {
            // SAFETY: we are that identity's poller, and the track lives until we remove it.
            Some((srqn, _)) => unsafe {
                self.tables().xrc_srqs.find(srqn, side, self.identity).map(|track| track.as_ref())
            },
            None => self.find(entry, side),
        };
        let step = track.map(|track| finish(every, entry, track, || ring.consume()));
        track.inspect(|track| self.flushing.admit(track));
        let what = match step {
            Some(Step::Done(done)) => return Ok(Some(done)),
            Some(Step::Passed) => return Ok(None),
            Some(Step::Unfit) => {
                "a completion for a request that is not outstanding, on queue pair"
            }
            None => "a completion for an unknown queue pair",
        };
        ring.consume();
        Err(Error::BadCard { what, value: key })
    }

    /// Takes a stopped queue's entries out of the ring, oldest first, and keeps the others in order.
    /// It forgets the track, which may then leave its table. `xrc` says that the track is an XRC shared receive queue's.
    pub fn clean<R: Completes>(
        &mut self,
        every: bool,
        ring: &mut R,
        track: &Track,
        xrc: bool,
        deliver: &mut dyn FnMut(Done),
    ) {
        self.recent = [NO_RECENT; 2];
        Sweep { ring, flushing: &mut self.flushing, track, every, xrc, passed: 0 }
            .for_each(deliver);
    }

    /// Ends the holds of the sends whose entries wait in the ring. The entries stay there.
    pub fn end_completed_holds(&mut self, ring: &impl Completes) {
        for entry in (0..).map_while(|ahead| ring.peek_at(ahead)) {
            let is_last = entry.role() == Role::Last;
            if !is_last && (entry.role() != Role::Request || !entry.is_send()) {
                continue;
            }
            let Some(track) = self.find(entry, Side::Send) else { continue };
            let tail = track.tail.load(Relaxed);
            if track.has_holds(tail) {
                let count = match is_last {
                    true => track.depth,
                    false => entry.ahead(tail, track).saturating_add(1),
                };
                let flushed = if entry.failed() { entry.flushes(track) } else { 0 };
                // SAFETY: we are the poller, and the card has finished those requests or will
                // never start them.
                unsafe {
                    track.end_holds(tail, count.saturating_add(flushed), entry.is_good_send())
                }
            }
        }
    }
}
