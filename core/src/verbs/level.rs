//! The two levels, and the completion of the safe one.

use core::fmt::Debug;
use core::ops::Deref;

use crate::queue::Completed;
use crate::{Buf, Opcode, raw};

mod sealed {
    pub trait Sealed {
        /// Whether requests own their buffers, so that each must yield a completion.
        const SAFE: bool;
    }
}

/// [`Safe`] or [`Raw`].
pub trait Level: sealed::Sealed + Copy + Debug + Send + Sync + 'static {
    /// What a poll returns.
    type Completion: AsRef<raw::Completion> + Debug + Send;

    #[doc(hidden)]
    fn complete(done: Completed) -> Self::Completion;
}

/// The level at which buffers move into a queue and come back in completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safe {}

/// The level at which requests name memory by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Raw {}

impl sealed::Sealed for Safe {
    const SAFE: bool = true;
}

impl sealed::Sealed for Raw {
    const SAFE: bool = false;
}

impl Level for Raw {
    type Completion = raw::Completion;

    #[inline(always)]
    fn complete(done: Completed) -> raw::Completion {
        done.completion
    }
}

impl Level for Safe {
    type Completion = Completion;

    #[inline(always)]
    fn complete(done: Completed) -> Completion {
        let Completed { mut completion, buf, is_receive } = done;
        // SAFETY: a `Completed` owns its buffer, and is used up here.
        let mut buf = buf.map(|buf| unsafe { Buf::from_raw(buf) });
        if is_receive && let Some(buf) = &mut buf {
            match completion.opcode() {
                Opcode::RecvWrite => drop(buf.received(0)),
                _ => {
                    completion.summary =
                        completion.summary.with_bytes(buf.received(completion.bytes()))
                }
            }
        }
        Completion { raw: completion, buf }
    }
}

/// A finished request, with its buffer. [`raw::Completion`] has the rest of its methods.
#[derive(Debug)]
pub struct Completion {
    raw: raw::Completion,
    buf: Option<Buf>,
}

impl Completion {
    /// The request's buffer, if it had one. A receive's has the length of what arrived.
    #[inline]
    pub fn buf(&self) -> Option<&Buf> {
        self.buf.as_ref()
    }

    /// Takes the buffer out. Left in, it returns to its pool.
    #[inline]
    pub fn into_buf(self) -> Option<Buf> {
        self.buf
    }

    /// What the buffer holds; of a chain, its first part. It is empty if there is no buffer.
    #[inline]
    pub fn data(&self) -> &[u8] {
        self.buf.as_deref().unwrap_or_default()
    }

    /// For an atomic that has succeeded, what the peer's eight bytes held before it.
    pub fn old_value(&self) -> Option<u64> {
        let is_atomic = matches!(self.opcode(), Opcode::CompareSwap | Opcode::FetchAdd);
        let bytes = self.data().first_chunk().filter(|_| is_atomic && self.check().is_ok());
        bytes.map(|&bytes| u64::from_ne_bytes(bytes))
    }

    /// The completion, if the request succeeded.
    #[inline]
    pub fn success(self) -> crate::Result<Self> {
        self.check().map(|()| self)
    }
}

impl Deref for Completion {
    type Target = raw::Completion;

    #[inline]
    fn deref(&self) -> &raw::Completion {
        &self.raw
    }
}

impl AsRef<raw::Completion> for Completion {
    #[inline]
    fn as_ref(&self) -> &raw::Completion {
        self
    }
}
