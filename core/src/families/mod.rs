//! The table of families: the one place where neutral code meets them.
//!
//! A family is a folder, a cargo feature, and a row here. Its folder implements [`Driver`], and has
//! a module `queues` and the rings that its row names. Every list of families comes from the rows.

#[cfg(feature = "bnxt_re")]
pub mod bnxt_re;
#[cfg(any(feature = "mlx4", feature = "mthca"))]
pub(crate) mod hcr;
#[cfg(any(feature = "mlx4", feature = "mlx5", feature = "mthca"))]
pub(crate) mod mellanox;
#[cfg(feature = "mlx4")]
pub mod mlx4;
#[cfg(feature = "mlx5")]
pub mod mlx5;
#[cfg(feature = "mthca")]
pub mod mthca;
pub(crate) mod rings;
#[cfg(feature = "rxe")]
pub(crate) mod rxe;

use core::fmt;

pub(crate) use rings::dispatch;
pub use rings::{CompletionRing, RecvRing, SendRing, SharedRing};

use crate::backend::{Control, MrObject, Private, QpObject, Setup};
use crate::decode::walk::Catalog;
use crate::hal::Platform;
use crate::trace::recorder::Watcher;
#[cfg(feature = "json")]
use crate::trace::timeline::AnyExplainer;
use crate::{MemoryNeeds, Profile, Result};

/// The table of families. It calls the macro `$then` with `$arguments` and then its rows.
///
/// A row has the visibility of `bareverbs::<module>`, the variant of `Family`, the cargo feature,
/// the module, and the variants of the ring enums. New rows go last: `Family as u8` follows their order.
macro_rules! families {
    ($($then:tt)::+, $arguments:tt) => {
        $($then)::+! { $arguments
            /// Mellanox ConnectX, ConnectX-2 and ConnectX-3.
            pub Mlx4 "mlx4" mlx4 [Mlx4];
            /// Mellanox InfiniHost: Tavor, Arbel and Sinai.
            pub Mthca "mthca" mthca [Arbel in arbel, Tavor in tavor];
            /// Soft-RoCE, the software device of Linux.
            pub(crate) Rxe "rxe" rxe [Rxe];
            /// Broadcom NetXtreme.
            pub BnxtRe "bnxt_re" bnxt_re [BnxtRe];
            /// NVIDIA (Mellanox) Connect-IB, ConnectX-4 and later, and BlueField.
            pub Mlx5 "mlx5" mlx5 [Mlx5];
        }
    };
}

/// All that neutral code needs from a family, apart from its rings. The type that implements it is
/// `<module>::<variant>` of the family's row.
pub(crate) trait Driver {
    const QUIRKS: Quirks;
    /// The BAR that holds the doorbells, and the offset from which it holds nothing else.
    const DOORBELLS: (u8, u64);
    /// What `decode` can take apart.
    const CATALOG: &'static Catalog;

    /// The control path of a card that [`open`](Self::open) has brought up.
    type Control: Control + ?Sized;
    /// The QPs and the MRs that it creates.
    type Qp: QpObject + ?Sized;
    type Mr: MrObject + ?Sized;
    /// Finds the firmware commands among a card's register accesses.
    type Watcher: Watcher + Default;

    /// What the family makes of a PCI function, or `None` if that is not one of its cards.
    fn identify(vendor: u16, device: u16) -> Option<Match>;

    /// Resets a card that it [drives](Match::Drives), and brings it up. The caller keeps the
    /// platform until it has dropped the result.
    fn open(platform: &'static dyn Platform, profile: &Profile) -> Result<Opened<Self::Control>>;

    /// Finds out what `open` would allocate. It keeps nothing that refers to the platform.
    fn measure(platform: &'static dyn Platform, profile: &Profile) -> Result<Measured>;

    /// Names the registers and commands in the trace of a card with those PCI IDs.
    #[cfg(feature = "json")]
    fn explainer(vendor: u16, device: u16) -> Option<AnyExplainer>;
}

/// A card that has been brought up.
pub(crate) type Opened<C> = (Private<C>, Setup);

/// The memory that a driver needs, and the key bits of its [`Setup`], which size the verbs' tables.
pub(crate) type Measured = (MemoryNeeds, [u32; 2]);

/// What a family's driver makes of one of its PCI functions.
pub(crate) enum Match {
    /// It can bring the card up.
    Drives,
    /// It cannot, because the card is of this kind.
    Refuses(&'static str),
}

/// How a family departs from InfiniBand's verbs, in ways that neutral code has to make up for.
#[derive(Clone, Copy)]
pub(crate) struct Quirks {
    /// After an error, the card writes no CQEs for the remaining work requests. `poll` creates
    /// those flush completions itself.
    pub flushes_in_software: bool,
    /// The card writes one extra CQE when a QP fails, so a CQ needs spare room for each QP.
    pub has_terminal_cqes: bool,
    /// A QP that stops in the middle of a message keeps the WQE that it took from its SRQ.
    pub strands_receives: bool,
    /// A port may be on Ethernet, where peers are found by GID and each GID has a RoCE version.
    pub has_roce: bool,
    /// A CQE's timestamp lies where a datagram's LID and service level would.
    pub timestamps_hide_source: bool,
    /// On Ethernet, what a CQE has as a datagram's service level is not its priority.
    pub hides_priority: bool,
    /// On Ethernet too, QP1 needs headers from software, so the driver keeps it.
    pub keeps_qp1: bool,
    /// The most bytes that a window covers.
    pub window_bytes: u64,
}

impl Quirks {
    pub const NONE: Self = Self {
        flushes_in_software: false,
        has_terminal_cqes: false,
        strands_receives: false,
        has_roce: false,
        timestamps_hide_source: false,
        hides_priority: false,
        keeps_qp1: false,
        window_bytes: u64::MAX,
    };

    /// The quirks of all the families in this build together. Code behind one that is false is
    /// left out of the program.
    pub const ANY: Self = {
        let (mut any, mut index) = (Self::NONE, 0);
        while index < Family::ALL.len() {
            let quirks = Family::ALL[index].quirks();
            any.flushes_in_software |= quirks.flushes_in_software;
            any.has_terminal_cqes |= quirks.has_terminal_cqes;
            any.strands_receives |= quirks.strands_receives;
            any.has_roce |= quirks.has_roce;
            index += 1;
        }
        any
    };
}

macro_rules! family_enum {
    (() $($(#[$doc:meta])* $vis:vis $family:ident $feature:literal $module:ident $rings:tt;)*) => {
        #[cfg(not(any($(feature = $feature),*)))]
        compile_error!(concat!("select a card family with one of the features", $(" ", $feature),*));

        /// A kind of card that one driver handles.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "defmt", derive(defmt::Format))]
        #[non_exhaustive]
        pub enum Family {
            $($(#[$doc])* $family,)*
        }

        impl Family {
            /// Every family, whether or not it [is built](Self::is_built).
            pub const ALL: &'static [Self] = &[$(Self::$family),*];

            /// Its name, which is also that of its cargo feature and of its driver in Linux.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$family => $feature,)*
                }
            }

            /// Whether its cargo feature is on.
            pub const fn is_built(self) -> bool {
                [$(cfg!(feature = $feature)),*][self as usize]
            }
        }

        /// What the crate's root offers.
        pub(crate) mod public {
            pub use super::Family;
            $(#[cfg(feature = $feature)] #[allow(unused_imports)] $vis use super::$module;)*
        }
    };
}

families!(family_enum, ());

/// `with_driver!(family, D => body)` runs `body` with the type `D` as that family's [`Driver`]. It
/// gives `None` if the family is not built.
macro_rules! with_driver {
    ($value:expr, $driver:ident => $body:expr) => {
        $crate::families::families!($crate::families::driver_arms, ($value, $driver, $body))
    };
}

macro_rules! driver_arms {
    (($value:expr, $driver:ident, $body:expr) $($(#[$doc:meta])* $vis:vis $family:ident $feature:literal $module:ident $rings:tt;)*) => {
        match $value {
            $(#[cfg(feature = $feature)] $crate::Family::$family => {
                type $driver = $crate::families::$module::$family;
                Some($body)
            })*
            #[allow(unreachable_patterns)]
            _ => None,
        }
    };
}

pub(crate) use {driver_arms, families, with_driver};

impl Family {
    /// The family of the PCI function with these IDs, among those that are built.
    ///
    /// ```
    /// use bareverbs::Family;
    ///
    /// assert_eq!(Family::of_pci(0x15b3, 0x1003), Some(Family::Mlx4)); // ConnectX-3
    /// assert_eq!(Family::of_pci(0x15b3, 0x101b), Some(Family::Mlx5)); // ConnectX-6
    /// assert_eq!(Family::of_pci(0x15b3, 0x6282), Some(Family::Mthca)); // InfiniHost III Ex
    /// assert_eq!(Family::of_pci(0x15b3, 0xcb84), None); // a Spectrum switch
    /// ```
    pub fn of_pci(vendor: u16, device: u16) -> Option<Self> {
        Self::identify(vendor, device).map(|(family, _)| family)
    }

    pub(crate) fn identify(vendor: u16, device: u16) -> Option<(Self, Match)> {
        Self::ALL.iter().find_map(|&family| {
            Some((family, with_driver!(family, D => D::identify(vendor, device))??))
        })
    }

    #[inline]
    const fn quirks(self) -> Quirks {
        match with_driver!(self, D => D::QUIRKS) {
            Some(quirks) => quirks,
            None => Quirks::NONE,
        }
    }

    /// See [`Quirks::flushes_in_software`].
    #[inline]
    pub(crate) fn flushes_in_software(self) -> bool {
        Quirks::ANY.flushes_in_software && self.quirks().flushes_in_software
    }

    /// See [`Quirks::strands_receives`].
    #[inline]
    pub(crate) fn strands_receives(self) -> bool {
        Quirks::ANY.strands_receives && self.quirks().strands_receives
    }

    /// See [`Quirks::timestamps_hide_source`].
    pub(crate) fn timestamps_hide_source(self) -> bool {
        self.quirks().timestamps_hide_source
    }

    /// See [`Quirks::hides_priority`].
    pub(crate) fn hides_priority(self) -> bool {
        self.quirks().hides_priority
    }

    /// See [`Quirks::keeps_qp1`].
    pub(crate) fn keeps_qp1(self) -> bool {
        self.quirks().keeps_qp1
    }

    /// See [`Quirks::window_bytes`].
    pub(crate) fn window_bytes(self) -> u64 {
        self.quirks().window_bytes
    }

    /// How many QPs a CQ of that capacity can serve. Terminal CQEs may take half of the entries
    /// that its ring has beyond the capacity.
    pub(crate) fn qps_per_cq(self, capacity: u32) -> u32 {
        let is_limited = Quirks::ANY.has_terminal_cqes && self.quirks().has_terminal_cqes;
        if is_limited { (capacity / 2).max(32) } else { u32::MAX }
    }

    /// The least capacity that serves that many QPs.
    pub(crate) fn cq_capacity_for(self, qps: u32) -> u32 {
        if qps <= self.qps_per_cq(0) { 0 } else { qps.saturating_mul(2) }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
