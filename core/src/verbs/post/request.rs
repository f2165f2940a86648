//! Requests for a send queue.

use core::fmt;

use super::data::{Data, Wr};
use super::lane::Posts;
use super::send::Sends;
use super::{Gather, Scatter};
use crate::queue::{Action, Bound, Payload, Work, verb};
use crate::{
    Access, Acknowledged, Connected, Datagram, Destination, Level, Reliable, Remote, Rkey, Safe,
    Span, Srqn, Transport, Window, WindowKind, Xrc,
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
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a, T: Transport = Reliable, L: Level = Safe> {
    pub(super) wr: Wr<'a>,
    pub(super) posts: Option<Posts<Sends<T, L>>>,
}

impl<T: Transport, L: Level> fmt::Debug for Request<'_, T, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(&self.wr.work).field(&self.wr.data).finish()
    }
}

impl<'a, T: Transport, L: Level> Request<'a, T, L> {
    /// A request that sends its data. `VERB` is the action's.
    #[inline]
    fn sending<const VERB: u8>(action: Action<'a>, data: Gather<'a, L>) -> Self {
        match data.data {
            data @ Data::Memory(Payload::Inline(_)) => {
                Self::new(action, data, Some(Sends::posts::<VERB, true>()))
            }
            _ => Self::registered::<VERB>(action, data),
        }
    }

    /// A request whose data is not inline. `VERB` is the action's.
    #[inline]
    fn registered<const VERB: u8>(action: Action<'a>, Gather { data, .. }: Gather<'a, L>) -> Self {
        let posts = data.is_one().then(Sends::posts::<VERB, false>);
        Self::new(action, data, posts)
    }

    #[inline]
    fn new(action: Action<'a>, data: Data<'a>, posts: Option<Posts<Sends<T, L>>>) -> Self {
        Self { wr: Wr { work: Work::new(0, action), data }, posts }
    }

    /// Sets the number that its completion carries.
    #[inline]
    pub fn id(mut self, id: u64) -> Self {
        self.wr.work.id = id;
        self
    }

    /// Says whether the card should report its success. Reporting only some requests is faster.
    ///
    /// At the raw level, an unsignalled request holds its place in the queue until a later one
    /// completes. At the safe level it yields its completion at that time, and the queue signals
    /// by itself every half ring, at the end of a batch, for a bind, for borrowed memory, and for a
    /// pool's last buffer.
    #[inline]
    pub fn signaled(mut self, signaled: bool) -> Self {
        self.wr.work.set(Work::SIGNALED, signaled);
        self
    }

    /// Wakes a peer that waits for [solicited](crate::Notify::Solicited) messages.
    #[inline]
    pub fn solicited(mut self, solicited: bool) -> Self {
        self.wr.work.set(Work::SOLICITED, solicited);
        self
    }
}

impl<'a, T: Connected, L: Level> Request<'a, T, L> {
    /// Sends a message into the peer's next receive.
    #[inline]
    pub fn send(data: impl Into<Gather<'a, L>>) -> Self {
        Self::sending::<{ verb::SEND }>(Action::Send, data.into())
    }

    /// Sends a message, and a number that comes in the peer's completion.
    #[inline]
    pub fn send_with_immediate(data: impl Into<Gather<'a, L>>, immediate: u32) -> Self {
        Self::sending::<{ verb::SEND_IMMEDIATE }>(Action::SendImmediate(immediate), data.into())
    }

    /// Writes the peer's memory, without its notice.
    #[inline]
    pub fn write(data: impl Into<Gather<'a, L>>, to: Remote) -> Self {
        Self::sending::<{ verb::WRITE }>(Action::Write(to), data.into())
    }

    /// Writes the peer's memory, and then completes its next receive with a number.
    #[inline]
    pub fn write_with_immediate(
        data: impl Into<Gather<'a, L>>,
        to: Remote,
        immediate: u32,
    ) -> Self {
        Self::sending::<{ verb::WRITE_IMMEDIATE }>(
            Action::WriteImmediate(immediate, to),
            data.into(),
        )
    }

    /// Puts a window over `span`. Once it is posted, [`Window::remote`] has the new key.
    #[inline]
    pub fn bind(window: &'a Window, span: Span<'a>, access: Access) -> Self {
        let Span { region, offset, len } = span;
        let (address, lkey) = (region.address() + offset as u64, region.keys.local);
        let to = Bound { address, len: len as u64, lkey, rkey: window.next_rkey() };
        let action = Action::Bind { is_type_2: window.kind() == WindowKind::Type2, access, to };
        Self::new(action, Data::Window(window, region), None)
    }

    /// Takes back the key of a local window of type 2.
    #[inline]
    pub fn invalidate(rkey: Rkey) -> Self {
        Self::new(Action::Invalidate(rkey), Data::Memory(Payload::NONE), None)
    }
}

impl<'a, T: Acknowledged, L: Level> Request<'a, T, L> {
    /// Sends a message that also takes back the key of the peer's window of type 2.
    #[inline]
    pub fn send_with_invalidate(data: impl Into<Gather<'a, L>>, rkey: Rkey) -> Self {
        Self::sending::<{ verb::SEND_INVALIDATE }>(Action::SendInvalidate(rkey), data.into())
    }

    /// Reads the peer's memory.
    #[inline]
    pub fn read(into: impl Into<Scatter<'a, L>>, from: Remote) -> Self {
        Self::registered::<{ verb::READ }>(Action::Read(from), into.into().0)
    }

    /// Stores `swap` in the peer's eight aligned bytes if they hold `compare`. What they held comes
    /// back in `old`, as for [`fetch_add`](Self::fetch_add).
    #[inline]
    pub fn compare_swap(
        old: impl Into<Scatter<'a, L>>,
        at: Remote,
        compare: u64,
        swap: u64,
    ) -> Self {
        let action = Action::CompareSwap { rkey: at.rkey, address: at.address, compare, swap };
        Self::registered::<{ verb::COMPARE_SWAP }>(action, old.into().for_atomic())
    }

    /// Adds to the peer's eight aligned bytes. What they held comes back in `old`, in the CPU's byte
    /// order, and [`Completion::old_value`](crate::Completion::old_value) gives it. A buffer may be
    /// larger than that, but an [`Sge`](crate::raw::Sge) has exactly eight bytes.
    #[inline]
    pub fn fetch_add(old: impl Into<Scatter<'a, L>>, at: Remote, add: u64) -> Self {
        Self::registered::<{ verb::FETCH_ADD }>(
            Action::FetchAdd { at, add },
            old.into().for_atomic(),
        )
    }

    /// Holds it back until the reads and atomics before it have finished.
    #[inline]
    pub fn fenced(mut self, fenced: bool) -> Self {
        self.wr.work.set(Work::FENCED, fenced);
        self
    }
}

impl<'a, L: Level> Request<'a, Datagram, L> {
    /// Sends a datagram, of at most the port's MTU.
    #[inline]
    pub fn datagram(data: impl Into<Gather<'a, L>>, to: Destination<'a>) -> Self {
        Self::sending::<{ verb::DATAGRAM }>(to.action(None), data.into())
    }

    /// Sends a datagram, and a number that comes in the peer's completion.
    #[inline]
    pub fn datagram_with_immediate(
        data: impl Into<Gather<'a, L>>,
        to: Destination<'a>,
        immediate: u32,
    ) -> Self {
        Self::sending::<{ verb::DATAGRAM }>(to.action(Some(immediate)), data.into())
    }
}

impl<L: Level> Request<'_, Xrc, L> {
    /// Names the peer's shared receive queue, which gives the receive and the protection domain.
    /// Every request that leaves the card needs one.
    #[inline]
    pub fn via(mut self, srqn: Srqn) -> Self {
        self.wr.work.set_srqn(srqn);
        self
    }
}
