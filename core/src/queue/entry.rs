//! What a family's completion queue does.

use core::time::Duration;

use super::Track;
use crate::sync::Deadline;
use crate::{Notify, Opcode, Qpn, Result, Rkey, Source, Status};

/// How often a resize looks whether the card has left the old ring.
pub(crate) const RESIZE_POLL: Duration = Duration::from_micros(100);

/// A completion queue's ring.
pub(crate) trait Completes: Sized {
    /// A view of one entry, good until it is consumed or moved.
    type Entry: Entry;

    /// The oldest entry, if the card has written one.
    fn peek(&self) -> Option<Self::Entry>;

    /// Passes the oldest entry, which `peek` has shown, and lets the card reuse its place.
    fn consume(&mut self);

    /// Whether the next [`consume`](Self::consume) makes no call. If not, it is left to a cold path.
    #[inline]
    fn consumes_quickly(&self) -> bool {
        true
    }

    /// The oldest entries, up to `most`. It may stop sooner, such as where the ring wraps.
    #[inline]
    fn row(&self, most: u32) -> impl Iterator<Item = Self::Entry> {
        (0..most).map_while(|ahead| self.peek_at(ahead))
    }

    /// Passes the first `count` entries of a [`row`](Self::row), which is at least one. Each has
    /// been [released](Entry::release).
    #[inline]
    fn consume_row(&mut self, count: u32) {
        (0..count).for_each(|_| self.consume());
    }

    /// The entry `ahead` after the oldest. There is none a whole ring ahead, whatever the card says.
    fn peek_at(&self, ahead: u32) -> Option<Self::Entry>;

    /// Copies the entry `from` ahead over the one `to` ahead. Both have been seen.
    fn shift(&mut self, from: u32, to: u32);

    /// Asks for one event.
    fn arm(&mut self, notify: Notify);

    /// Takes note that events have come.
    fn count_events(&mut self, events: u32);

    /// Becomes `new`, which the card has been told to move to, keeping the entries not yet polled.
    fn move_to(&mut self, new: Self, deadline: Deadline<'_>) -> Result<()>;
}

/// One completion, as the card wrote it. Nothing that it says is trusted.
pub(crate) trait Entry: Copy {
    /// Whether a send's entry may cover earlier requests that asked for a completion too, and may
    /// name one that did not. The send ring must then give [marks](super::Sends::mark).
    const COALESCES: bool = false;

    /// What it stands for. Only a [`Role::Request`] may be a good send, or have an arrival.
    #[inline]
    fn role(self) -> Role {
        Role::Request
    }

    /// Whether it is for a send queue.
    fn is_send(self) -> bool;

    /// What names its queue pair.
    fn key(self) -> u32;

    /// Bits that are the same only in entries with the same key, if some are quicker to read.
    #[inline]
    fn tag(self) -> u32 {
        self.key()
    }

    /// The [`tag`](Self::tag), if it is for a send.
    #[inline]
    fn send_tag(self) -> u32 {
        self.tag()
    }

    /// For a receive through XRC: the shared queue's number, and the receiving queue pair.
    #[inline]
    fn xrc(self) -> Option<(u32, Qpn)> {
        None
    }

    /// Whether it reports an error.
    fn failed(self) -> bool;

    /// Whether it is for a send that succeeded. It may say no of one that is, at a cost in speed.
    #[inline]
    fn is_good_send(self) -> bool {
        self.is_send() && !self.failed()
    }

    /// The error.
    fn failure(self) -> Failure;

    /// For a failure: how many later requests of its queue get no entry, and so are flushed in
    /// software. It may be [`FLUSH_ALL`](super::FLUSH_ALL).
    #[inline]
    fn flushes(self, _track: &Track) -> u32 {
        0
    }

    /// For a send: how far after request `tail`, the oldest outstanding, its own request lies.
    fn ahead(self, tail: u32, track: &Track) -> u32;

    /// For a good send: whether it is for just the request with that number and [mark](Track::mark),
    /// which yields a completion. That is quicker to tell than [`ahead`](Self::ahead), and it may
    /// say no of one that is. With `every`, each request yields one.
    fn ends(self, every: bool, sequence: u32, mark: impl FnOnce() -> u32) -> bool;

    /// Gives back an entry of a [`row`](Completes::row), if each has to be.
    #[inline]
    fn release(self) {}

    /// For a receive from a shared queue: its index.
    fn shared_index(self, track: &Track) -> u32;

    /// For a receive that succeeded: what arrived, or `None` if that makes no sense.
    fn arrival(self) -> Option<Arrival>;
}

/// What an entry stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "only some families have entries that end no request")]
pub(crate) enum Role {
    /// The end of a request.
    Request,
    /// The card has stopped a queue pair, and leaves its requests to be flushed in software. If it
    /// is a send's, the requests up to its own have succeeded.
    Last,
    /// Nothing.
    Padding,
    /// No card writes such an entry. This is the type that it claims to have.
    Nonsense(u32),
}

#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub status: Status,
    pub vendor_code: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    /// `Recv` or `RecvWrite`.
    pub opcode: Opcode,
    pub len: u32,
    pub extra: Extra,
    pub source: Source,
}

/// The word that may come with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extra {
    None,
    Immediate(u32),
    Invalidated(Rkey),
    /// On a failed completion, the card's own code for the error.
    VendorCode(u32),
}
