//! A send request, as every family is given it.

use crate::memory::Counted;
use crate::raw::Sge;
use crate::verbs::MrCore;
use crate::{Access, Destination, Lkey, Opcode, Remote, Rkey, Srqn, Window};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Work<'a> {
    pub id: u64,
    pub action: Action<'a>,
    pub target: Target<'a>,
    pub signaled: bool,
    pub solicited: bool,
    pub fenced: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action<'a> {
    Send,
    SendImmediate(u32),
    SendInvalidate(Rkey),
    Write(Remote),
    WriteImmediate(Remote, u32),
    Read(Remote),
    CompareSwap { at: Remote, compare: u64, swap: u64 },
    FetchAdd { at: Remote, add: u64 },
    Bind(Bind<'a>),
    Invalidate(Rkey),
}

impl Action<'_> {
    /// Whether it sends nothing.
    #[inline]
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Invalidate(_))
    }

    #[inline]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send | Self::SendImmediate(_) | Self::SendInvalidate(_) => Opcode::Send,
            Self::Write(_) | Self::WriteImmediate(..) => Opcode::Write,
            Self::Read(_) => Opcode::Read,
            Self::CompareSwap { .. } => Opcode::CompareSwap,
            Self::FetchAdd { .. } => Opcode::FetchAdd,
            Self::Bind(_) => Opcode::Bind,
            Self::Invalidate(_) => Opcode::Invalidate,
        }
    }
}

/// Puts a window over `len` bytes of a region, from `offset`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bind<'a> {
    pub window: &'a Window,
    pub region: &'a Counted<MrCore>,
    pub offset: usize,
    pub len: usize,
    pub access: Access,
}

impl Bind<'_> {
    /// The key that the window has afterwards.
    pub fn rkey(&self) -> Rkey {
        self.window.next_rkey()
    }

    pub fn lkey(&self) -> Lkey {
        self.region.keys.local
    }

    pub fn address(&self) -> u64 {
        self.region.address() + self.offset as u64
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    /// The other end of the connection.
    Peer,
    Datagram(Destination<'a>),
    Xrc(Srqn),
}

/// The local memory of a request.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    One(Sge),
    List(&'a [Sge]),
    /// Bytes to copy into the descriptor.
    Inline(&'a [u8]),
    InlineList(&'a [&'a [u8]]),
}

impl Payload<'_> {
    pub(crate) const NONE: Self = Self::Inline(&[]);

    #[inline]
    pub(crate) fn is_inline(&self) -> bool {
        matches!(self, Self::Inline(_) | Self::InlineList(_))
    }

    /// Whether the descriptor gets neither a gather entry nor a byte.
    #[inline]
    #[cfg_attr(not(any(feature = "mlx4", feature = "rxe")), allow(dead_code))]
    pub(crate) fn is_none(&self) -> bool {
        match self {
            Self::One(_) => false,
            Self::List(sges) => sges.is_empty(),
            Self::Inline(bytes) => bytes.is_empty(),
            Self::InlineList(parts) => parts.iter().all(|part| part.is_empty()),
        }
    }

    /// The gather or scatter entries.
    #[inline]
    pub(crate) fn sges(&self) -> &[Sge] {
        match self {
            Self::One(sge) => core::slice::from_ref(sge),
            Self::List(sges) => sges,
            Self::Inline(_) | Self::InlineList(_) => &[],
        }
    }

    /// The size in bytes.
    #[inline]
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
