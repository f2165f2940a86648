//! Access rights, and how work requests and peers name memory.

use core::ops::{Bound, RangeBounds};

use crate::{Features, Lkey, Quantity, Result, Rkey};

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
#[repr(C)]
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

/// Some bytes of a peer's memory. Unlike a [`Remote`] it has a length, and checks its slices.
///
/// ```
/// use bareverbs::{Remote, RemoteRange, Rkey};
///
/// let table = RemoteRange::new(Remote { address: 0x1000, rkey: Rkey(7) }, 64)?;
/// let received = RemoteRange::from_bytes(table.to_bytes())?;
/// assert_eq!(received.slice(8..16)?.start().address, 0x1008);
/// assert!(received.slice(60..68).is_err());
/// # Ok::<(), bareverbs::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct RemoteRange {
    pub(crate) start: Remote,
    pub(crate) len: u64,
}

impl RemoteRange {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 20;

    /// The `len` bytes from `start`, unless they would pass the last address.
    pub fn new(start: Remote, len: u64) -> Result<Self> {
        Quantity::RangeEnd.at_most(len, u64::MAX - start.address).map(|()| Self { start, len })
    }

    /// Its first byte, as a request names it.
    pub fn start(&self) -> Remote {
        self.start
    }

    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part of it. One that is not inside it is refused.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self> {
        let (offset, len) = bounds(range, self.len, |it| it)?;
        Ok(Self { start: self.start.offset(offset), len })
    }

    /// The address, the key and the length, all big-endian, to send to a peer.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        RangeWire::ZERO
            .with(RangeWire::START, self.start.to_bytes())
            .with(RangeWire::LEN, self.len)
            .0
    }

    /// Undoes [`to_bytes`](Self::to_bytes), and checks as [`new`](Self::new) does.
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Result<Self> {
        let wire = RangeWire(bytes);
        Self::new(Remote::from_bytes(wire.get(RangeWire::START)), wire.get(RangeWire::LEN))
    }
}

/// The offset and the length of a range of `size` bytes, if it is inside them.
pub(crate) fn bounds<T: Copy>(
    range: impl RangeBounds<T>,
    size: u64,
    widen: fn(T) -> u64,
) -> Result<(u64, u64)> {
    let edge = |bound: Bound<&T>, is_end: bool| match bound {
        Bound::Included(&at) => Some(widen(at).saturating_add(is_end.into())),
        Bound::Excluded(&at) => Some(widen(at).saturating_add((!is_end).into())),
        Bound::Unbounded => None,
    };
    let (start, end) = (edge(range.start_bound(), false), edge(range.end_bound(), true));
    let (start, end) = (start.unwrap_or(0), end.unwrap_or(size));
    Quantity::RangeEnd.at_most(end, size)?;
    Quantity::RangeStart.at_most(start, end).map(|()| (start, end - start))
}

crate::layouts! {
    /// A [`RemoteRange`] as it is sent.
    struct RangeWire[20, Big] {
        START: [u8; 12] = bytes(0);
        LEN: u64 = quad(12);
    }

    /// A [`Remote`] as it is sent.
    struct Wire[12, Big] {
        ADDRESS: u64 = quad(0);
        RKEY: Rkey = word(8);
    }
}
