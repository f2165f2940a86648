//! What a card reports about a finished request.

use core::fmt;

use crate::queue::Extra;
use crate::{Error, Lid, Qpn, Result, Rkey};

/// A finished request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    pub(crate) id: u64,
    pub(crate) qpn: Qpn,
    pub(crate) len: u32,
    pub(crate) opcode: Opcode,
    pub(crate) status: Status,
    pub(crate) extra: Extra,
    pub(crate) source: Source,
}

impl Completion {
    /// The number that the request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The local queue pair.
    #[inline]
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// What the request was. Unlike in C, this holds for a failed one too.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.status
    }

    /// Turns a failure into an error.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.status {
            Status::Success => Ok(()),
            status => Err(Error::Failed { qpn: self.qpn, status }),
        }
    }

    /// How many bytes it moved, which is none if it failed. At the raw level, a datagram's count
    /// includes the [`GRH_BYTES`](crate::GRH_BYTES) before its payload.
    #[inline]
    pub fn bytes(&self) -> u32 {
        self.len
    }

    /// The immediate value that came with a message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        if let Extra::Immediate(value) = self.extra { Some(value) } else { None }
    }

    /// The key that a message invalidated as it arrived.
    #[inline]
    pub fn invalidated(&self) -> Option<Rkey> {
        if let Extra::Invalidated(rkey) = self.extra { Some(rkey) } else { None }
    }

    /// The card's own code for a failure.
    #[inline]
    pub fn vendor_code(&self) -> Option<u32> {
        if let Extra::VendorCode(code) = self.extra { Some(code) } else { None }
    }

    /// Where a datagram came from. For any other completion it means nothing.
    #[inline]
    pub fn source(&self) -> &Source {
        &self.source
    }
}

impl AsRef<Self> for Completion {
    #[inline]
    fn as_ref(&self) -> &Self {
        self
    }
}

/// The sender of a datagram. [`Device::reply_path`](crate::Device::reply_path) leads back to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Source {
    /// Its queue pair.
    pub qpn: Qpn,
    /// Its port's LID.
    pub lid: Lid,
    /// The service level that it came on.
    pub service_level: u8,
    /// The low bits of the local LID that it was sent to.
    pub path_bits: u8,
    /// Whether the bytes before the payload hold a global route header.
    pub has_route_header: bool,
}

impl Source {
    pub(crate) const NONE: Self =
        Self { qpn: Qpn(0), lid: Lid(0), service_level: 0, path_bits: 0, has_route_header: false };
}

/// The kind of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Opcode {
    /// A send of any kind.
    Send,
    /// An RDMA write, with or without an immediate.
    Write,
    /// An RDMA read.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// The binding of a window.
    Bind,
    /// A local invalidation.
    Invalidate,
    /// A receive.
    Recv,
    /// A receive that a peer's write with an immediate used up. Its memory is untouched.
    RecvWrite,
}

macro_rules! statuses {
    ($($name:ident: $text:literal,)*) => {
        /// How a request ended.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[non_exhaustive]
        pub enum Status {
            $(#[doc = concat!("Shown as \"", $text, "\".")] $name,)*
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$name => $text,)* })
            }
        }
    };
}

statuses! {
    Success: "success",
    LocalLength: "the message is too long for the receive's memory or for the port",
    LocalOperation: "the card refused the descriptor",
    LocalProtection: "a local key does not cover the memory, or does not allow that use",
    Flushed: "flushed, because the queue pair has stopped",
    WindowBind: "the window could not be bound",
    BadResponse: "the peer's response made no sense",
    LocalAccess: "a peer's write with an immediate broke an access rule",
    RemoteInvalidRequest: "the peer refused the request as invalid",
    RemoteAccess: "the remote key does not cover the memory, or does not allow that use",
    RemoteOperation: "the peer could not carry the request out",
    RetryExceeded: "the peer did not answer",
    RnrRetryExceeded: "the peer had no receive posted",
    RemoteAborted: "the peer gave the message up",
    General: "the card reported an error of its own",
    Malformed: "the card's report cannot be true",
}
