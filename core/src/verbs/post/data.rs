//! The local memory of a work request, at either level.

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use crate::memory::Counted;
use crate::queue::{Action, Hold, Payload, Side, Work, likely};
use crate::raw::{Raw, Sge};
use crate::verbs::MrCore;
use crate::verbs::memory::buf::Extent;
use crate::verbs::memory::window::Bind;
use crate::verbs::qp::QpCore;
use crate::{Buf, Error, ExposedSlice, Frozen, Level, Result, Safe, Window};

/// Registered bytes that a send only borrows. It is a trait so that a program links only those that it uses.
pub(in crate::verbs) trait Lent: core::fmt::Debug + Sync {
    /// Their entry, if they are of the domain with that identity.
    fn sge(&self, pd: usize) -> Option<Sge>;
    /// Keeps them registered and allocated until the request ends.
    fn hold(&self) -> Hold;

    /// The same, for the next send of `qp`, whose poster the caller must be.
    unsafe fn hold_on(&self, qp: &QpCore) -> Result<Hold> {
        // SAFETY: the caller's duty is the same.
        unsafe { qp.queue(Side::Send).allow_holds(qp.pd.device().services().private) }?;
        Ok(self.hold())
    }
}

/// What a work request has on this side.
#[derive(Debug)]
pub(in crate::verbs) enum Data<'a> {
    Memory(Payload<'a>),
    Buf(Buf),
    Lent(&'a dyn Lent),
    /// A bind's window and region.
    Window(&'a Window, &'a Counted<MrCore>),
}

impl<'a> Data<'a> {
    /// The payload, unless it is a bind, lent, a chain, an SGE that is empty or too long, or a buffer of
    /// another domain than `pd`.
    #[inline(always)]
    pub(super) fn plain(&self, pd: usize, extent: Extent) -> Option<Payload<'a>> {
        let sge = match self {
            Self::Memory(Payload::One(sge)) => *sge,
            Self::Memory(payload) => return Some(*payload),
            Self::Buf(buf) => buf.single(pd, extent)?,
            Self::Lent(_) | Self::Window(..) => return None,
        };
        likely(sge.len.cast_signed() > 0).then_some(Payload::One(sge))
    }

    /// Whether it is one SGE or one buffer, which may be a chain.
    #[inline]
    pub fn is_one(&self) -> bool {
        matches!(self, Self::Buf(_) | Self::Memory(Payload::One(_)))
    }

    /// The address and the size of one SGE or one run of inline bytes, or a buffer's own address.
    /// An SGE's key lies above its size.
    #[inline]
    pub(super) fn words(&self) -> (u64, MaybeUninit<u64>) {
        match self {
            Self::Memory(Payload::One(Sge { address, len, lkey })) => {
                (*address, MaybeUninit::new(u64::from(lkey.0) << u32::BITS | u64::from(*len)))
            }
            Self::Memory(Payload::Inline(bytes)) => {
                (bytes.as_ptr().expose_provenance() as u64, MaybeUninit::new(bytes.len() as u64))
            }
            Self::Buf(buf) => {
                (buf.as_raw().expose_provenance().get() as u64, MaybeUninit::uninit())
            }
            _ => (0, MaybeUninit::uninit()),
        }
    }

    #[inline]
    pub(super) fn into_buf(self) -> Option<Buf> {
        if let Self::Buf(buf) = self { Some(buf) } else { None }
    }
}

/// A work request for a queue of either side.
#[derive(Debug)]
pub(in crate::verbs) struct Wr<'a> {
    pub work: Work<'a>,
    pub data: Data<'a>,
}

impl<'a> Wr<'a> {
    pub(super) fn bind(&self) -> Option<Bind<'a>> {
        match (&self.data, self.work.action) {
            (&Data::Window(window, region), Action::Bind { access, to, .. }) => {
                Some(Bind { window, region, access, to })
            }
            _ => None,
        }
    }

    /// Its work, in which a bind has the key that follows its window's present one.
    pub(super) fn with_next_key(&self) -> Work<'a> {
        let mut work = self.work;
        if let (Data::Window(window, _), Action::Bind { to, .. }) = (&self.data, &mut work.action) {
            to.rkey = window.next_rkey();
        }
        work
    }
}

/// What a send or a write carries.
///
/// Bytes (`&[u8]`) are copied into the descriptor, up to the queue pair's inline size, and need no
/// registration. More goes as a [`Buf`], a `&`[`Frozen`] or an `&`[`ExposedSlice`], or at the raw level
/// as an [`Sge`] or a slice of them.
#[derive(Debug)]
pub struct Gather<'a, L: Level = Safe> {
    pub(super) data: Data<'a>,
    level: PhantomData<L>,
}

/// Where a receive, a read or an atomic puts its result: a [`Buf`], or at the raw level an [`Sge`]
/// or a slice of them.
#[derive(Debug)]
pub struct Scatter<'a, L: Level = Safe>(pub(super) Gather<'a, L>);

impl<'a, L: Level> Gather<'a, L> {
    #[inline]
    fn of(payload: Payload<'a>) -> Self {
        Self { data: Data::Memory(payload), level: PhantomData }
    }

    /// No bytes.
    #[inline]
    pub fn none() -> Self {
        Self::of(Payload::NONE)
    }

    /// Several runs of bytes, to be copied into the descriptor one after the other.
    #[inline]
    pub fn inline(parts: &'a [&'a [u8]]) -> Self {
        Self::of(Payload::InlineList(parts))
    }
}

impl<'a, L: Level> Scatter<'a, L> {
    #[inline]
    pub(in crate::verbs) fn into_receive(self, id: u64) -> Wr<'a> {
        Wr { work: Work::new(id, Action::Recv), data: self.0.data }
    }

    #[inline]
    pub(super) fn for_atomic(mut self) -> Gather<'a, L> {
        if let Data::Buf(buf) = &mut self.0.data {
            buf.fit_atomic();
        }
        self.0
    }

    /// No room: enough for an empty message, or for a write with an immediate.
    #[inline]
    pub fn none() -> Self {
        Self(Gather::of(Payload::List(&[])))
    }
}

impl<'a, L: Level> From<&'a [u8]> for Gather<'a, L> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::of(Payload::Inline(bytes))
    }
}

impl<'a, L: Level, const N: usize> From<&'a [u8; N]> for Gather<'a, L> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self::of(Payload::Inline(bytes))
    }
}

impl<'a> From<&'a Frozen> for Gather<'a> {
    fn from(bytes: &'a Frozen) -> Self {
        Self { data: Data::Lent(bytes), level: PhantomData }
    }
}

impl<'a> From<&'a ExposedSlice<'_>> for Gather<'a> {
    fn from(bytes: &'a ExposedSlice<'_>) -> Self {
        Self { data: Data::Lent(bytes), level: PhantomData }
    }
}

/// Registered memory serves both ways.
macro_rules! registered {
    ($([$($generics:tt)*] $name:ident: $source:ty => $level:ty, $gather:expr;)*) => {$(
        impl<$($generics)*> From<$source> for Gather<'a, $level> {
            #[inline]
            fn from($name: $source) -> Self {
                $gather
            }
        }

        impl<$($generics)*> From<$source> for Scatter<'a, $level> {
            #[inline]
            fn from(memory: $source) -> Self {
                Self(memory.into())
            }
        }
    )*};
}

registered! {
    ['a] buf: Buf => Safe, Self { data: Data::Buf(buf), level: PhantomData };
    ['a] sge: Sge => Raw, Self::of(Payload::One(sge));
    ['a] sges: &'a [Sge] => Raw, Self::of(Payload::List(sges));
    ['a, const N: usize] sges: &'a [Sge; N] => Raw, Self::of(Payload::List(sges));
}

/// A request that was not posted.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected {
    /// Why not.
    pub error: Error,
    /// Its place in the batch. Those before it were posted, and none after it was asked for.
    pub index: usize,
    /// Its buffer, if it had one.
    pub buf: Option<Buf>,
}

impl From<Rejected> for Error {
    #[inline]
    fn from(rejected: Rejected) -> Self {
        rejected.error
    }
}
