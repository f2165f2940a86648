//! A work request, as every family is given it.
//!
//! A function that matches on an [`Action`] or a [`Payload`] is forced inline. It then ends up in a
//! function for one kind of request (`verbs/post/lane.rs`), where all its other arms fall away.

use super::Hold;
use crate::types::{AddressVector, Sge};
use crate::{Access, Lkey, Opcode, Qpn, Remote, Rkey, Srqn};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Work<'a> {
    pub id: u64,
    pub action: Action<'a>,
    /// Its flags, and above them on XRC the peer's SRQ. One word takes the caller one store.
    pub options: u64,
}

impl<'a> Work<'a> {
    pub const SIGNALED: u64 = 1;
    pub const SOLICITED: u64 = 2;
    pub const FENCED: u64 = 4;
    const HAS_SRQN: u64 = 8;

    #[inline]
    pub fn new(id: u64, action: Action<'a>) -> Self {
        Self { id, action, options: Self::SIGNALED }
    }

    #[inline]
    pub fn set(&mut self, flag: u64, is_set: bool) {
        self.options = self.options & !flag | if is_set { flag } else { 0 };
    }

    #[inline]
    pub fn is_signaled(&self) -> bool {
        self.options & Self::SIGNALED != 0
    }

    #[inline]
    pub fn is_solicited(&self) -> bool {
        self.options & Self::SOLICITED != 0
    }

    #[inline]
    pub fn is_fenced(&self) -> bool {
        self.options & Self::FENCED != 0
    }

    /// Whether it is neither solicited nor fenced, and names an SRQ only if it `may`.
    #[inline]
    pub fn is_ordinary(&self, may: bool) -> bool {
        self.options & Self::rare_options(may) == 0
    }

    /// Clears what [`is_ordinary`](Self::is_ordinary) has found clear, which tells the compiler so.
    #[inline]
    pub fn make_ordinary(&mut self, may: bool) {
        self.options &= !Self::rare_options(may);
    }

    #[inline]
    const fn rare_options(may_name_srq: bool) -> u64 {
        if may_name_srq { Self::SOLICITED | Self::FENCED } else { !Self::SIGNALED }
    }

    #[inline]
    pub fn set_srqn(&mut self, Srqn(number): Srqn) {
        self.options =
            u64::from(number) << u32::BITS | u64::from(self.options as u32) | Self::HAS_SRQN;
    }

    #[inline]
    pub fn has_srqn(&self) -> bool {
        self.options & Self::HAS_SRQN != 0
    }

    /// It is zero unless it has been set.
    #[inline]
    pub fn srqn(&self) -> Srqn {
        Srqn((self.options >> u32::BITS) as u32)
    }
}

/// The tags of [`Action`]'s variants, as numbers that can be a function's generic parameter.
pub(crate) mod verb {
    pub const SEND: u8 = 0;
    pub const SEND_IMMEDIATE: u8 = 1;
    pub const SEND_INVALIDATE: u8 = 2;
    pub const DATAGRAM: u8 = 3;
    pub const WRITE: u8 = 4;
    pub const WRITE_IMMEDIATE: u8 = 5;
    pub const READ: u8 = 6;
    pub const COMPARE_SWAP: u8 = 7;
    pub const FETCH_ADD: u8 = 8;
    pub const RECV: u8 = 11;
}

/// The fields are in the order that keeps it to four words, since it lies on the caller's stack.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Action<'a> {
    Send = verb::SEND,
    SendImmediate(u32) = verb::SEND_IMMEDIATE,
    SendInvalidate(Rkey) = verb::SEND_INVALIDATE,
    Datagram { immediate: Option<u32>, qpn: Qpn, qkey: u32, to: &'a Address } = verb::DATAGRAM,
    Write(Remote) = verb::WRITE,
    WriteImmediate(u32, Remote) = verb::WRITE_IMMEDIATE,
    Read(Remote) = verb::READ,
    CompareSwap { rkey: Rkey, address: u64, compare: u64, swap: u64 } = verb::COMPARE_SWAP,
    FetchAdd { at: Remote, add: u64 } = verb::FETCH_ADD,
    Bind { is_type_2: bool, access: Access, to: Bound },
    Invalidate(Rkey),
    Recv = verb::RECV,
}

impl Action<'_> {
    /// Whether it sends nothing.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Bind { .. } | Self::Invalidate(_) | Self::Recv)
    }

    #[inline]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send | Self::SendImmediate(_) | Self::SendInvalidate(_) => Opcode::Send,
            Self::Datagram { .. } => Opcode::Send,
            Self::Write(_) | Self::WriteImmediate(..) => Opcode::Write,
            Self::Read(_) => Opcode::Read,
            Self::CompareSwap { .. } => Opcode::CompareSwap,
            Self::FetchAdd { .. } => Opcode::FetchAdd,
            Self::Bind { .. } => Opcode::Bind,
            Self::Invalidate(_) => Opcode::Invalidate,
            Self::Recv => Opcode::Recv,
        }
    }

    /// The immediate or the key that goes with a message, or else zero.
    #[inline(always)]
    pub fn word(&self) -> u32 {
        match *self {
            Self::SendImmediate(word) | Self::WriteImmediate(word, _) => word,
            Self::SendInvalidate(Rkey(word)) | Self::Datagram { immediate: Some(word), .. } => word,
            _ => 0,
        }
    }

    /// The peer's memory, if it names any.
    #[inline(always)]
    pub fn remote(&self) -> Option<Remote> {
        match *self {
            Self::Write(at) | Self::WriteImmediate(_, at) | Self::Read(at) => Some(at),
            Self::FetchAdd { at, .. } => Some(at),
            Self::CompareSwap { rkey, address, .. } => Some(Remote { address, rkey }),
            _ => None,
        }
    }

    /// For an atomic: what it swaps in or adds, and what it compares with.
    #[inline(always)]
    pub fn operands(&self) -> Option<(u64, u64)> {
        match *self {
            Self::CompareSwap { compare, swap, .. } => Some((swap, compare)),
            Self::FetchAdd { add, .. } => Some((add, 0)),
            _ => None,
        }
    }
}

/// What a bind puts its window over, and the key that the window has afterwards.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bound {
    pub address: u64,
    pub len: u64,
    pub lkey: Lkey,
    pub rkey: Rkey,
}

/// What posting needs of an address handle.
#[derive(Debug)]
pub(crate) struct Address {
    pub vector: AddressVector,
    /// The identity of its protection domain.
    pub pd: usize,
    /// What each datagram copies to keep the handle alive, unless its WQE has the whole address.
    pub hold: Option<Hold>,
}

/// The local memory of a request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// An SGE that is not empty. One that is comes in a list, since cards differ on those.
    One(Sge),
    List(&'a [Sge]),
    /// Bytes to copy into the descriptor.
    Inline(&'a [u8]),
    InlineList(&'a [&'a [u8]]),
}

impl Payload<'_> {
    pub(crate) const NONE: Self = Self::Inline(&[]);

    #[inline(always)]
    pub(crate) fn is_inline(&self) -> bool {
        matches!(self, Self::Inline(_) | Self::InlineList(_))
    }

    /// Whether the descriptor gets neither a gather entry nor a byte.
    #[inline(always)]
    pub(crate) fn is_none(&self) -> bool {
        match self {
            Self::One(_) => false,
            Self::List(sges) => sges.is_empty(),
            Self::Inline(bytes) => bytes.is_empty(),
            Self::InlineList(parts) => parts.iter().all(|part| part.is_empty()),
        }
    }

    /// The gather or scatter entries.
    #[inline(always)]
    pub(crate) fn sges(&self) -> &[Sge] {
        match self {
            Self::One(sge) => core::slice::from_ref(sge),
            Self::List(sges) => sges,
            Self::Inline(_) | Self::InlineList(_) => &[],
        }
    }

    /// The size in bytes.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> u64 {
        match self {
            Self::One(sge) => sge.len.into(),
            Self::List(sges) => sges.iter().fold(0, |sum, sge| sum.saturating_add(sge.len.into())),
            Self::Inline(bytes) => bytes.len() as u64,
            Self::InlineList(parts) => {
                parts.iter().fold(0, |sum, part| sum.saturating_add(part.len() as u64))
            }
        }
    }
}
