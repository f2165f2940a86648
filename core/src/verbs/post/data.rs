//! The local memory of a request, at either level.

use core::marker::PhantomData;

use crate::queue::{Payload, likely};
use crate::raw::{Raw, Sge};
use crate::verbs::memory::buf::{Chain, Extent};
use crate::{Buf, Error, Level, Quantity, Result, Safe};

/// What a send or a write carries.
///
/// Bytes (`&[u8]`) are copied into the descriptor, up to the queue pair's inline size, and need no
/// registration. More goes as a [`Buf`], or at the raw level as an [`Sge`] or a slice of them.
#[derive(Debug)]
pub struct Gather<'a, L: Level = Safe> {
    /// Unused if there is a buffer.
    pub(super) payload: Payload<'a>,
    pub(super) buf: Option<Buf>,
    level: PhantomData<L>,
}

/// Where a receive, a read or an atomic puts its result: a [`Buf`], or at the raw level an [`Sge`]
/// or a slice of them.
#[derive(Debug)]
pub struct Scatter<'a, L: Level = Safe>(pub(super) Gather<'a, L>);

impl<'a, L: Level> Gather<'a, L> {
    #[inline]
    pub(super) fn of(payload: Payload<'a>) -> Self {
        Self { payload, buf: None, level: PhantomData }
    }

    /// See [`Request::rebuilt`](super::Request::rebuilt).
    #[inline]
    pub(super) fn rebuilt(self) -> Self {
        Self { payload: self.payload, buf: self.buf, level: PhantomData }
    }

    /// The payload, unless it is a chain, an entry that is empty or too long, or a buffer of another domain than `pd`.
    #[inline]
    pub(super) fn plain(&self, pd: usize, extent: Extent) -> Option<Payload<'a>> {
        let payload = match &self.buf {
            Some(buf) => Payload::One(buf.single(pd, extent)?),
            None => self.payload,
        };
        match payload {
            Payload::One(sge) if !likely(sge.len.cast_signed() > 0) => None,
            _ => Some(payload),
        }
    }

    /// The payload, whatever it is. A buffer's entries, of which there may be `most`, go in `chain`.
    pub(super) fn resolve<'b>(
        &self,
        pd: usize,
        extent: Extent,
        most: (Quantity, u32),
        chain: &'b mut Chain,
    ) -> Result<Payload<'b>>
    where
        'a: 'b,
    {
        let Some(buf) = &self.buf else { return Ok(self.payload) };
        buf.list(pd, extent, most, chain).map(|()| Payload::List(chain))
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

impl<L: Level> Scatter<'_, L> {
    /// See [`Request::rebuilt`](super::Request::rebuilt).
    #[inline]
    pub(in crate::verbs) fn rebuilt(self) -> Self {
        Self(self.0.rebuilt())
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
    ['a] buf: Buf => Safe, Self { payload: Payload::NONE, buf: Some(buf), level: PhantomData };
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
