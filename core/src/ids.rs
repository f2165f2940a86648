//! Numbers that must not be mixed up.

use core::fmt;
use core::net::Ipv6Addr;

macro_rules! identifiers {
    ($($(#[$doc:meta])* $name:ident($inner:ty) $(as $kind:ident)?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[repr(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }

        crate::codes!(@value $name($inner) identifiers!(@kind $($kind)?));
    )*};
    (@kind) => { crate::layout::Kind::Number };
    (@kind $kind:ident) => { crate::layout::Kind::$kind };
}

identifiers! {
    /// A queue pair's number, of 24 bits.
    Qpn(u32);
    /// A shared receive queue's number, of 24 bits, by which XRC senders name it.
    Srqn(u32);
    /// The number by which events name a completion queue.
    Cqn(u32);
    /// A packet sequence number, of 24 bits.
    Psn(u32);
    /// The key by which local work requests name registered memory.
    Lkey(u32);
    /// The key by which a peer names registered memory.
    Rkey(u32);
    /// A port's address within an InfiniBand subnet.
    Lid(u16);
    /// The globally unique identifier of a card or a port.
    Guid(u64);
    /// A port's or a multicast group's global address, in the form of an IPv6 address.
    Gid([u8; 16]) as Gid;
}

macro_rules! shown_in_hex {
    ($($name:ident: $format:literal),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    )*};
}
shown_in_hex!(Qpn: "{:#08x}", Srqn: "{:#08x}", Cqn: "{:#08x}", Psn: "{:#08x}", Lkey: "{:#010x}", Rkey: "{:#010x}", Lid: "{:#06x}");

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (self.0 >> shift) as u16);
        write!(f, "{a:04x}:{b:04x}:{c:04x}:{d:04x}")
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(*self).fmt(f)
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(address: Ipv6Addr) -> Self {
        Self(address.octets())
    }
}

impl From<Gid> for Ipv6Addr {
    fn from(gid: Gid) -> Self {
        gid.0.into()
    }
}

/// The largest payload of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Mtu {
    /// 256 bytes.
    B256 = 1,
    /// 512 bytes.
    B512,
    /// 1024 bytes.
    B1024,
    /// 2048 bytes.
    B2048,
    /// 4096 bytes.
    B4096,
}

impl Mtu {
    /// Every MTU, smallest first.
    pub const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];

    /// The MTU of exactly `bytes`, if there is one.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.bytes() == bytes)
    }

    /// The MTU that InfiniBand encodes as `code`, from 1 to 5.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|mtu| mtu.code() == code)
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// InfiniBand's encoding, from 1 to 5.
    pub const fn code(self) -> u8 {
        self as u8
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}
