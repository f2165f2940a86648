//! Requests for a send queue.

use core::marker::PhantomData;

use super::{Gather, Scatter};
use crate::queue::{Action, Bind, Target, Work};
use crate::{
    Access, Acknowledged, Connected, Datagram, Destination, Level, Reliable, Remote, Rkey, Safe,
    Span, Srqn, Transport, Window, Xrc,
};

/// A request for a send queue. Each transport has only the constructors that it can run.
///
/// It asks for a completion, and has the identifier zero, unless told otherwise.
///
#[doc = crate::verbs::example!(connected)]
/// # let (mut pool, counter) = (pd.create_pool(3, 8)?, peer_pd.expose(8, Access::REMOTE)?);
/// let at = counter.remote();
/// qp.post_sends([
///     Request::write(pool.take_with(&40u64.to_ne_bytes())?, at).signaled(false),
///     Request::fetch_add(pool.take()?, at, 2),
///     Request::read(pool.take()?, at).fenced(true).id(7),
/// ])?;
///
/// cq.wait(timeout)?.check()?;
/// assert_eq!(cq.wait(timeout)?.success()?.data(), 40u64.to_ne_bytes());
/// let read = cq.wait(timeout)?.success()?;
/// assert_eq!((read.id(), read.data()), (7, &42u64.to_ne_bytes()[..]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a, T: Transport = Reliable, L: Level = Safe> {
    pub(super) work: Work<'a>,
    pub(super) data: Gather<'a, L>,
    transport: PhantomData<T>,
}

impl<'a, T: Transport, L: Level> Request<'a, T, L> {
    #[inline]
    fn new(action: Action<'a>, target: Target<'a>, data: Gather<'a, L>) -> Self {
        let work = Work { id: 0, action, target, signaled: true, solicited: false, fenced: false };
        Self { work, data, transport: PhantomData }
    }

    /// The same request, put together anew. Passing this to a call keeps the original in registers
    /// on every other path.
    #[inline]
    pub(super) fn rebuilt(self) -> Self {
        Self { work: self.work, data: self.data.rebuilt(), transport: PhantomData }
    }

    /// Sets the number that its completion carries.
    #[inline]
    pub fn id(mut self, id: u64) -> Self {
        self.work.id = id;
        self
    }

    /// Says whether the card should report its success. Reporting only some requests is faster.
    ///
    /// At the raw level, an unsignalled request holds its place in the queue until a later one
    /// completes. At the safe level it yields its completion at that time, and the queue signals
    /// by itself every half ring, at the end of a batch, for a bind, and for a pool's last buffer.
    #[inline]
    pub fn signaled(mut self, signaled: bool) -> Self {
        self.work.signaled = signaled;
        self
    }

    /// Wakes a peer that waits for [solicited](crate::Notify::Solicited) messages.
    #[inline]
    pub fn solicited(mut self, solicited: bool) -> Self {
        self.work.solicited = solicited;
        self
    }
}

impl<'a, T: Connected, L: Level> Request<'a, T, L> {
    /// Sends a message into the peer's next receive.
    #[inline]
    pub fn send(data: impl Into<Gather<'a, L>>) -> Self {
        Self::new(Action::Send, Target::Peer, data.into())
    }

    /// Sends a message, and a number that comes in the peer's completion.
    #[inline]
    pub fn send_with_immediate(data: impl Into<Gather<'a, L>>, immediate: u32) -> Self {
        Self::new(Action::SendImmediate(immediate), Target::Peer, data.into())
    }

    /// Writes the peer's memory, without its notice.
    #[inline]
    pub fn write(data: impl Into<Gather<'a, L>>, to: Remote) -> Self {
        Self::new(Action::Write(to), Target::Peer, data.into())
    }

    /// Writes the peer's memory, and then completes its next receive with a number.
    #[inline]
    pub fn write_with_immediate(
        data: impl Into<Gather<'a, L>>,
        to: Remote,
        immediate: u32,
    ) -> Self {
        Self::new(Action::WriteImmediate(to, immediate), Target::Peer, data.into())
    }

    /// Puts a window over `span`. Once it is posted, [`Window::remote`] has the new key.
    #[inline]
    pub fn bind(window: &'a Window, span: Span<'a>, access: Access) -> Self {
        let Span { region, offset, len } = span;
        Self::new(
            Action::Bind(Bind { window, region, offset, len, access }),
            Target::Peer,
            Gather::none(),
        )
    }

    /// Takes back the key of a local window of type 2.
    #[inline]
    pub fn invalidate(rkey: Rkey) -> Self {
        Self::new(Action::Invalidate(rkey), Target::Peer, Gather::none())
    }
}

impl<'a, T: Acknowledged, L: Level> Request<'a, T, L> {
    /// Sends a message that also takes back the key of the peer's window of type 2.
    #[inline]
    pub fn send_with_invalidate(data: impl Into<Gather<'a, L>>, rkey: Rkey) -> Self {
        Self::new(Action::SendInvalidate(rkey), Target::Peer, data.into())
    }

    /// Reads the peer's memory.
    #[inline]
    pub fn read(into: impl Into<Scatter<'a, L>>, from: Remote) -> Self {
        Self::new(Action::Read(from), Target::Peer, into.into().0)
    }

    /// Stores `swap` in the peer's eight aligned bytes if they hold `compare`. The eight bytes of
    /// `old` get what they held, in the CPU's byte order.
    #[inline]
    pub fn compare_swap(
        old: impl Into<Scatter<'a, L>>,
        at: Remote,
        compare: u64,
        swap: u64,
    ) -> Self {
        Self::new(Action::CompareSwap { at, compare, swap }, Target::Peer, old.into().0)
    }

    /// Adds to the peer's eight aligned bytes. The eight bytes of `old` get what they held, in the
    /// CPU's byte order.
    #[inline]
    pub fn fetch_add(old: impl Into<Scatter<'a, L>>, at: Remote, add: u64) -> Self {
        Self::new(Action::FetchAdd { at, add }, Target::Peer, old.into().0)
    }

    /// Holds it back until the reads and atomics before it have finished.
    #[inline]
    pub fn fenced(mut self, fenced: bool) -> Self {
        self.work.fenced = fenced;
        self
    }
}

impl<'a, L: Level> Request<'a, Datagram, L> {
    /// Sends a datagram, of at most the port's MTU.
    #[inline]
    pub fn datagram(data: impl Into<Gather<'a, L>>, to: Destination<'a>) -> Self {
        Self::new(Action::Send, Target::Datagram(to), data.into())
    }

    /// Sends a datagram, and a number that comes in the peer's completion.
    #[inline]
    pub fn datagram_with_immediate(
        data: impl Into<Gather<'a, L>>,
        to: Destination<'a>,
        immediate: u32,
    ) -> Self {
        Self::new(Action::SendImmediate(immediate), Target::Datagram(to), data.into())
    }
}

impl<L: Level> Request<'_, Xrc, L> {
    /// Names the peer's shared receive queue, which gives the receive and the protection domain.
    /// Every request that leaves the card needs one.
    #[inline]
    pub fn via(mut self, srqn: Srqn) -> Self {
        self.work.target = Target::Xrc(srqn);
        self
    }
}
