//! What a check has found.

use core::fmt;

use super::Checked;
use crate::Error;
use crate::error::phrases;

phrases! {
    /// A rule that a port must keep.
    #[derive(Hash)]
    Rule {
        WindowSize: "`Mmio::size` must be the window's size in bytes",
        ReadValue: "`Mmio::read32` must read the four bytes at a byte offset, anew each time",
        WriteValue: "an `Mmio` write must store all its bytes at a byte offset, the low half first",
        AccessWidth: "an `Mmio` write must change no byte outside its own four or eight",
        ByteOrder: "`Mmio` values must be little-endian; the driver swaps what needs it",
        PastTheEnd: "past the end of an `Mmio`, reads must give all ones and writes must be dropped",
        DirectPointer: "`Mmio::direct` must point at the window's first byte, a multiple of eight",

        PageSize: "`DmaAlloc::page_size` must be a power of two, 4096 or more, and never change",
        DmaSupply: "`DmaAlloc::alloc` must supply a dozen pages",
        BlockLayout: "a `DmaBlock` must have the size and alignment that were asked for",
        PointerAlignment: "an allocation's pointer must have the alignment that was asked for",
        BusAlignment: "a `DmaBlock`'s bus address must have the alignment that was asked for",
        AddressLimit: "a `DmaBlock`'s last bus address must be at most the limit",
        BusOverlap: "no two `DmaBlock`s may share a bus address",
        Contents: "an allocation must keep what is written to it, and overlap no other",
        Freeing: "memory that is freed must become available again",
        MappedRange: "a `DmaMapping` must have the start and the size that were asked for",
        MappedPages: "`DmaAlloc::page` must give the whole bus address of the start of each page",
        PrivateSupply: "the private allocator must supply 2 KiB",

        ClockAdvances: "`Clock::now` must advance across pauses, here in microseconds",
        ClockIsMonotonic: "`Clock::now` must never go back, here in microseconds",

        SameObjects: "each method of a `Platform` must return the same object every time",
        CardIsPresent: "`PciConfig` must reach a PCI function, but its vendor reads as all ones",
        ConfigByteOrder: "`PciConfig` values must be little-endian",
        ConfigWrites: "`PciConfig` must write and read back the command register at byte offset 4",
        BarNumbers: "`Platform::bar` must count registers, so a BAR of 64 bits takes two numbers",
        CardStarts: "the card's firmware must start, which takes its BARs and right bus addresses",
        CardAnswers: "the card must answer: check bus addresses, coherence and each access's width",
        BarsAssigned: "each BAR must have been given an address, which each bridge above the card passes on",
        DmaArrives: "the card's DMA must reach a block at its bus address: check that address to the page, and that each bridge above the card is a bus master",
    }
}

impl Rule {
    pub(super) fn holds(self, holds: bool) -> Checked {
        holds.then_some(()).ok_or(Defect { rule: self, evidence: Evidence::None })
    }

    pub(super) fn compare<N: Into<u64>>(self, holds: bool, expected: N, found: N) -> Checked {
        let evidence = Evidence::Values { expected: expected.into(), found: found.into() };
        holds.then_some(()).ok_or(Defect { rule: self, evidence })
    }

    pub(super) fn equal<N: Into<u64> + PartialEq>(self, expected: N, found: N) -> Checked {
        self.compare(expected == found, expected, found)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Evidence {
    None,
    Values { expected: u64, found: u64 },
    Cause(Error),
}

/// A rule that a port breaks. Its text also has what was expected and what was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Defect {
    rule: Rule,
    evidence: Evidence,
}

impl Defect {
    pub(super) fn caused(rule: Rule, error: Error) -> Self {
        Self { rule, evidence: Evidence::Cause(error) }
    }

    /// The rule.
    pub fn rule(&self) -> Rule {
        self.rule
    }
}

impl fmt::Display for Defect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rule.fmt(f)?;
        match self.evidence {
            Evidence::None => Ok(()),
            Evidence::Values { expected, found } => {
                write!(f, " (expected {expected:#x}, found {found:#x})")
            }
            Evidence::Cause(error) => write!(f, " ({error})"),
        }
    }
}

#[cfg(feature = "defmt")]
impl defmt::Format for Defect {
    fn format(&self, f: defmt::Formatter<'_>) {
        defmt::Display2Format(self).format(f);
    }
}

impl core::error::Error for Defect {}
