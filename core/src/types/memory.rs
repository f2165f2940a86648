//! Access rights, and how work requests and peers name memory.

use crate::{Features, Lkey, Rkey};

/// What memory may be used for. The local card may always read it.
///
/// The bits are those of the Linux verbs ABI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Access(u32);

bitflags::bitflags! {
    impl Access: u32 {
        /// Receives, reads and atomics may put their results in it.
        const LOCAL_WRITE = 1;
        /// Peers may write it. For a region this implies `LOCAL_WRITE`.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may run atomics on it. For a region this implies `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 1 << 3;
        /// Windows may be bound to it.
        const BIND = 1 << 4;
        /// For a window of type 2: peers address it from zero.
        const ZERO_BASED = 1 << 5;
    }
}

impl Access {
    /// Peers may read, write and run atomics.
    pub const REMOTE: Self = Self::REMOTE_READ.union(Self::REMOTE_WRITE).union(Self::REMOTE_ATOMIC);
}

/// An entry of a gather or scatter list: some bytes of a local region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sge {
    /// The address of the first byte.
    pub address: u64,
    /// How many bytes, up to 2³¹ − 1.
    pub len: u32,
    /// The region's key.
    pub lkey: Lkey,
}

/// How a window is bound and freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum WindowKind {
    /// Any queue pair of its domain can use it. A bind replaces the last, and one of no bytes frees it.
    Type1,
    /// Only the queue pair that bound it can use it. It must be invalidated before the next bind.
    /// When that queue pair is dropped or closed, the window is free again, and has a new key. If
    /// another queue pair has a bind of it outstanding then, it takes no more until that has ended.
    Type2,
}

impl WindowKind {
    pub(crate) fn feature(self) -> Features {
        match self {
            Self::Type1 => Features::WINDOWS_TYPE_1,
            Self::Type2 => Features::WINDOWS_TYPE_2,
        }
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Remote {
    /// Its address.
    pub address: u64,
    /// The key of the region or window that holds it.
    pub rkey: Rkey,
}

impl Remote {
    /// The place `bytes` further on.
    #[inline]
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }

    /// The address and then the key, both big-endian, to send to a peer.
    pub fn to_bytes(self) -> [u8; 12] {
        Wire::ZERO.with(Wire::ADDRESS, self.address).with(Wire::RKEY, self.rkey).0
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        Self { address: Wire(bytes).get(Wire::ADDRESS), rkey: Wire(bytes).get(Wire::RKEY) }
    }
}

crate::layouts! {
    /// A [`Remote`] as it is sent.
    struct Wire[12, Big] {
        ADDRESS: u64 = quad(0);
        RKEY: Rkey = word(8);
    }
}
