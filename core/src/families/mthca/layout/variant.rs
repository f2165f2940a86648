//! Which PCI devices are of this family, and which of its two interfaces each has.

use super::PCI_VENDOR;
use crate::codes;

/// The PCI vendor number of Topspin, which sold the same cards.
pub const PCI_VENDOR_TOPSPIN: u16 = 0x1867;

codes! {
    /// A PCI device number.
    pub struct Chip(u16) {
        /// The PCI-X InfiniHost. Its bridge has this number plus two.
        TAVOR = 0x5a44;
        /// The InfiniHost III Ex, acting as a Tavor.
        ARBEL_AS_TAVOR = 0x6278;
        /// The InfiniHost III Ex.
        ARBEL = 0x6282;
        /// The InfiniHost III Lx.
        SINAI = 0x6274;
        /// An early InfiniHost III Lx.
        SINAI_OLD = 0x5e8c;
    }
}

/// The two interfaces of the family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Contexts lie in the card's memory, and every index goes through a register.
    Tavor,
    /// Contexts lie in the host's memory, and indices in doorbell records.
    Arbel,
}

impl Variant {
    /// The interface of a PCI device, if it is of this family.
    pub const fn of(vendor: u16, device: u16) -> Option<Self> {
        if vendor != PCI_VENDOR && vendor != PCI_VENDOR_TOPSPIN {
            return None;
        }
        match Chip(device) {
            Chip::TAVOR | Chip::ARBEL_AS_TAVOR => Some(Self::Tavor),
            Chip::ARBEL | Chip::SINAI | Chip::SINAI_OLD => Some(Self::Arbel),
            _ => None,
        }
    }

    /// A key is its entry's [`Mpt::KEY`](super::Mpt::KEY) rotated left by this many bits.
    pub const fn key_rotation(self) -> u32 {
        match self {
            Self::Tavor => 0,
            Self::Arbel => 8,
        }
    }
}
