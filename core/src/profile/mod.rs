//! How much of a card a driver sets up when it owns the card.

mod fit;

use core::net::{Ipv4Addr, Ipv6Addr};

use crate::{Error, Result};

/// How many of each object a card is opened for, by [`Device::open_with`](crate::Device::open_with).
///
/// The card keeps its tables in the host's memory, so a smaller profile needs less of it. Figures that
/// you do not set shrink to what the card allows, and [`Limits`](crate::Limits) has the outcome.
/// One that you set is kept, or refused with the card's limit named.
///
/// ```
/// use bareverbs::Profile;
///
/// let profile = Profile::small().qps(100).srqs(0);
/// assert_ne!(profile, Profile::small());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Profile {
    pub(crate) pds: u32,
    pub(crate) regions: u32,
    pub(crate) pages: u32,
    pub(crate) cqs: u32,
    pub(crate) qps: u32,
    pub(crate) reads_in: u8,
    pub(crate) srqs: u32,
    pub(crate) xrc_domains: u32,
    pub(crate) multicast_groups: u32,
    pub(crate) group_members: u32,
    pub(crate) ethernet_mtu: u16,
    pub(crate) ipv4: Option<Ipv4Addr>,
    pub(crate) ipv6: Option<Ipv6Addr>,
    pub(crate) first_index: u32,
    /// A bit for each [`Figure`] that the user has set.
    set: u16,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub const fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )*};
}

/// Declares the figures that a card limits, with their setters.
macro_rules! figures {
    ($($(#[$doc:meta])* $figure:ident, $field:ident: $type:ty;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        enum Figure {
            $($figure,)*
        }

        impl Figure {
            const ALL: [Self; [$(Self::$figure),*].len()] = [$(Self::$figure),*];

            /// The name of its setter.
            fn name(self) -> &'static str {
                match self {
                    $(Self::$figure => stringify!($field),)*
                }
            }
        }

        impl Profile {
            $(
                $(#[$doc])*
                pub const fn $field(self, $field: $type) -> Self {
                    Self { $field, set: self.set | 1 << Figure::$figure as u8, ..self }
                }
            )*

            fn get(&self, figure: Figure) -> u32 {
                match figure {
                    $(Figure::$figure => self.$field.into(),)*
                }
            }

            /// With a figure lowered to `value`.
            fn with(mut self, figure: Figure, value: u32) -> Self {
                match figure {
                    $(Figure::$figure => self.$field = value as $type,)*
                }
                self
            }
        }
    };
}

figures! {
    /// Protection domains.
    Pds, pds: u32;
    /// Memory regions and windows together.
    Regions, regions: u32;
    /// Pages in all regions and rings together. Memory that is contiguous on the bus may count
    /// as fewer, larger pages.
    Pages, pages: u32;
    /// Completion queues. Each XRC domain takes one as well.
    Cqs, cqs: u32;
    /// Queue pairs, XRC receivers included.
    Qps, qps: u32;
    /// Reads and atomics that one queue pair answers at a time.
    ReadsIn, reads_in: u8;
    /// Shared receive queues.
    Srqs, srqs: u32;
    /// XRC domains.
    XrcDomains, xrc_domains: u32;
    /// Multicast groups that have members.
    MulticastGroups, multicast_groups: u32;
    /// Queue pairs in one multicast group.
    GroupMembers, group_members: u32;
    /// On Ethernet, the network's MTU. The default is 1500, which allows RoCE packets of 1024 bytes.
    EthernetMtu, ethernet_mtu: u16;
}

impl Profile {
    /// The default, for a server: 8,192 queue pairs, 1,024 completion queues, 16,384 regions and
    /// three million pages.
    pub const fn new() -> Self {
        Self {
            pds: 4096,
            regions: 16384,
            pages: 3 << 20,
            cqs: 1024,
            qps: 8192,
            reads_in: 16,
            srqs: 1024,
            xrc_domains: 64,
            multicast_groups: 64,
            group_members: 56,
            ethernet_mtu: 1500,
            ipv4: None,
            ipv6: None,
            first_index: 0,
            set: 0,
        }
    }

    /// For a board: 8 queue pairs, 8 completion queues, 32 regions and 2,000 pages.
    pub const fn small() -> Self {
        Self {
            pds: 8,
            regions: 32,
            pages: 2000,
            cqs: 8,
            qps: 8,
            reads_in: 4,
            srqs: 2,
            xrc_domains: 1,
            multicast_groups: 4,
            group_members: 8,
            ..Self::new()
        }
    }

    setters! {
        /// On Ethernet, the port's IPv4 address, for which it answers ARP. It always has a link-local
        /// IPv6 address, and by default no other.
        ipv4: Option<Ipv4Addr>;
        /// On Ethernet, a further IPv6 address for the port.
        ipv6: Option<Ipv6Addr>;
        /// For tests: where the counters of event and completion queues start, such as near their wrap.
        #[doc(hidden)]
        first_index: u32;
    }

    fn is_set(&self, figure: Figure) -> bool {
        self.set & 1 << figure as u8 != 0
    }

    /// Refuses a figure, named as its setter is, that is past the card's `limit`.
    pub(crate) fn within(what: &'static str, asked: u32, limit: u32) -> Result<()> {
        if asked > limit { Err(Error::ProfileTooLarge { what, asked, limit }) } else { Ok(()) }
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::new()
    }
}

/// What one card needs for a [`Profile`], from [`Profile::memory`].
///
/// The figures are sizes for a [`Region`](crate::hal::Region), so they include its padding. The
/// rings, buffers and handles of the objects that are then created come on top.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct MemoryNeeds {
    /// The DMA memory that the firmware demands for itself.
    pub firmware_bytes: usize,
    /// The DMA memory beyond that: the driver's own queues, and the card's tables when full.
    pub dma_bytes: usize,
    /// The private memory of the open device.
    pub private_bytes: usize,
}
