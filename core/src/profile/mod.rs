//! How much of a card a driver sets up when it owns the card.

mod addresses;
mod fit;

use core::net::{Ipv4Addr, Ipv6Addr};

pub(crate) use addresses::Gateway;

use crate::{Error, LinkLayer, Result};

/// Declares the figures that a card limits, each with its default and its value for a board.
macro_rules! figures {
    (
        $(#[$attribute:meta])* pub struct Profile;
        $($(#[$doc:meta])* $figure:ident, $field:ident: $type:ty = $default:expr, $small:expr;)*
    ) => {
        $(#[$attribute])*
        pub struct Profile {
            $(pub(crate) $field: $type,)*
            pub(crate) ipv4: Option<Ipv4Addr>,
            pub(crate) ipv6: Option<Ipv6Addr>,
            /// For IPv4, and for IPv6.
            pub(crate) gateways: [Gateway; 2],
            pub(crate) vlan: u16,
            /// The port that has the IP addresses, or zero for the first one on Ethernet.
            pub(crate) addressed_port: u8,
            pub(crate) link_layers: [Option<LinkLayer>; 2],
            /// A bit for each setter of an address whose last value cannot be used.
            bad_addresses: u8,
            pub(crate) first_index: u32,
            /// A bit for each [`Figure`] that the user has set.
            set: u16,
        }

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
            /// The default, for a server: 8,192 queue pairs, 1,024 completion queues, 16,384 regions and
            /// three million pages.
            pub const fn new() -> Self {
                Self {
                    $($field: $default,)*
                    ipv4: None,
                    ipv6: None,
                    gateways: [Gateway::NONE; 2],
                    vlan: 0,
                    addressed_port: 0,
                    link_layers: [None; 2],
                    bad_addresses: 0,
                    first_index: 0,
                    set: 0,
                }
            }

            /// For a board: 8 queue pairs, 8 completion queues, 32 regions and 2,000 pages.
            pub const fn small() -> Self {
                Self { $($field: $small,)* ..Self::new() }
            }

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
    pub struct Profile;

    /// Protection domains.
    Pds, pds: u32 = 4096, 8;
    /// Memory regions and windows together.
    Regions, regions: u32 = 16384, 32;
    /// Pages in all regions and rings together. Memory that is contiguous on the bus may count
    /// as fewer, larger pages.
    Pages, pages: u32 = 3 << 20, 2000;
    /// Completion queues. Each XRC domain takes one as well.
    Cqs, cqs: u32 = 1024, 8;
    /// Queue pairs, XRC receivers included.
    Qps, qps: u32 = 8192, 8;
    /// Reads and atomics that one queue pair answers at a time.
    ReadsIn, reads_in: u8 = 16, 4;
    /// Shared receive queues.
    Srqs, srqs: u32 = 1024, 2;
    /// XRC domains.
    XrcDomains, xrc_domains: u32 = 64, 1;
    /// Multicast groups that have members.
    MulticastGroups, multicast_groups: u32 = 64, 4;
    /// Queue pairs in one multicast group.
    GroupMembers, group_members: u32 = 56, 8;
    /// On Ethernet, the network's MTU. The default is 1500, which allows RoCE packets of 1024 bytes.
    EthernetMtu, ethernet_mtu: u16 = 1500, 1500;
}

impl Profile {
    /// What the first and the second port of an mlx4 card are to be, where it can do both.
    ///
    /// By default the card senses what each is cabled to, and failing that its own settings decide.
    pub const fn link_layers(self, link_layers: [Option<LinkLayer>; 2]) -> Self {
        Self { link_layers, ..self }
    }

    /// For tests: where the counters of event and completion queues start, such as near their wrap.
    #[doc(hidden)]
    pub const fn first_index(self, first_index: u32) -> Self {
        Self { first_index, ..self }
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
/// rings, buffers and handles of the objects that are then created come on top, and
/// [`Profile::memory_with`] counts those too.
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
