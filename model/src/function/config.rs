//! PCI configuration space.

/// A 64-bit memory BAR.
#[derive(Clone, Copy)]
pub(crate) struct Bar {
    pub(crate) index: u8,
    pub(crate) size: u32,
    pub(crate) prefetchable: bool,
}

/// What a family's configuration space says about it.
#[derive(Clone)]
pub(crate) struct Header {
    pub(crate) vendor: u16,
    pub(crate) device: u16,
    /// Class, subclass, interface and revision, from the top byte down.
    pub(crate) class: u32,
    pub(crate) bars: &'static [Bar],
    pub(crate) msix_vectors: u16,
    /// The offset of the MSI-X table plus its BAR's index. The pending bits are one page on.
    pub(crate) msix_table: u32,
    /// Registers that act when they are read, so that a driver must leave them alone.
    pub(crate) hazard: core::ops::Range<u16>,
    /// Its vital product data, if it has any.
    pub(crate) vpd: &'static [u8],
    /// It has a vendor's capability, whose registers read as zero.
    pub(crate) has_vendor_capability: bool,
    /// The BAR that holds the doorbells, and the offset from which it holds nothing else.
    pub(crate) doorbells: (u8, usize),
    /// Part of a register may be read.
    pub(crate) reads_bytes: bool,
}

const SIZE: usize = 256;
const IDS: usize = 0x00;
pub(crate) const COMMAND: usize = 0x04;
const CLASS: usize = 0x08;
const CACHE_LINE: usize = 0x0c;
const BARS: usize = 0x10;
const BAR_COUNT: usize = 6;
const SUBSYSTEM: usize = 0x2c;
const CAPABILITIES: usize = 0x34;
const INTERRUPT: usize = 0x3c;
const POWER: usize = 0x40;
const VPD: usize = 0x48;
const EXPRESS: usize = 0x60;
pub(crate) const MSIX: usize = 0x9c;
const VENDOR: usize = 0xc0;

pub(crate) const MEMORY_SPACE: u32 = 1 << 1;
const BUS_MASTER: u32 = 1 << 2;
const ERROR_REPORTING: u32 = 1 << 6 | 1 << 8;
const INTX_DISABLE: u32 = 1 << 10;
const INTX_STATUS: u32 = 1 << 19;
const HAS_CAPABILITIES: u32 = 1 << 20;
const BAR_64_BIT: u32 = 1 << 2;
const BAR_PREFETCHABLE: u32 = 1 << 3;
const BAR_FLAGS: u32 = 0xf;
const PIN_A: u32 = 1 << 8;

const POWER_ID: u32 = 0x01;
const POWER_VERSION_3: u32 = 3 << 16;
const POWER_CONTROL: usize = POWER + 4;
const POWER_NO_SOFT_RESET: u32 = 1 << 3;
const POWER_STATE: u32 = 3;

const VPD_ID: u32 = 0x03;
const VPD_ADDRESS: u32 = 0x7ffc << 16;
const VPD_READY: u32 = 1 << 31;

const EXPRESS_ID: u32 = 0x10;
const EXPRESS_V2_ENDPOINT: u32 = 2 << 16;
const DEVICE_CAPABILITIES: usize = EXPRESS + 0x04;
const DEVICE_CONTROL: usize = EXPRESS + 0x08;
const LINK_CAPABILITIES: usize = EXPRESS + 0x0c;
const LINK_CONTROL: usize = EXPRESS + 0x10;
const DEVICE_CONTROL_2: usize = EXPRESS + 0x28;
const LINK_CAPABILITIES_2: usize = EXPRESS + 0x2c;
const CAN_RESET_FUNCTION: u32 = 1 << 28;
const RESET_FUNCTION: u32 = 1 << 15;
const REQUEST_ATOMICS: u32 = 1 << 6;
const PAYLOADS_OF_256: u32 = 1;
const PAYLOAD_SHIFT: u32 = 5;
const PAYLOAD: u32 = 7 << PAYLOAD_SHIFT;
const READ_REQUEST_512: u32 = 2 << 12;
const GEN3_X8: u32 = 8 << 4 | 3;
const SPEEDS_UP_TO_GEN3: u32 = 0b1110;

const VENDOR_ID: u32 = 0x09;
const VENDOR_BYTES: u32 = 0x18 << 16;

const MSIX_ID: u32 = 0x11;
pub(crate) const MSIX_ENABLE: u32 = 1 << 31;
const MSIX_MASK_ALL: u32 = 1 << 30;
const MSIX_PENDING_OFFSET: u32 = 0x1000;

/// The registers, each with the bits that software may change.
pub(crate) struct Config {
    pub(crate) header: Header,
    words: [u32; SIZE / 4],
    writable: [u32; SIZE / 4],
}

impl Config {
    /// The registers as they are after a reset.
    pub(crate) fn new(header: &Header) -> Self {
        let mut config = Self { header: header.clone(), words: [0; _], writable: [0; _] };
        let mut declare = |offset: usize, value, writable| {
            config.words[offset / 4] = value;
            config.writable[offset / 4] = writable;
        };
        let ids = u32::from(header.device) << 16 | u32::from(header.vendor);
        let next = |capability: usize| (capability as u32) << 8;
        declare(IDS, ids, 0);
        declare(
            COMMAND,
            HAS_CAPABILITIES,
            MEMORY_SPACE | BUS_MASTER | ERROR_REPORTING | INTX_DISABLE,
        );
        declare(CLASS, header.class, 0);
        declare(CACHE_LINE, 0, 0xff);
        for bar in header.bars {
            let flags = BAR_64_BIT | if bar.prefetchable { BAR_PREFETCHABLE } else { 0 };
            declare(Self::bar_register(bar.index), flags, !(bar.size - 1));
            declare(Self::bar_register(bar.index + 1), 0, !0);
        }
        declare(SUBSYSTEM, ids, 0);
        declare(CAPABILITIES, POWER as u32, 0);
        declare(INTERRUPT, PIN_A, 0xff);
        if header.vpd.is_empty() {
            declare(POWER, POWER_VERSION_3 | next(EXPRESS) | POWER_ID, 0);
        } else {
            declare(POWER, POWER_VERSION_3 | next(VPD) | POWER_ID, 0);
            // The data is read-only, and each word is there as soon as it is asked for.
            declare(VPD, VPD_READY | next(EXPRESS) | VPD_ID, VPD_ADDRESS);
        }
        declare(POWER_CONTROL, POWER_NO_SOFT_RESET, POWER_STATE);
        declare(EXPRESS, EXPRESS_V2_ENDPOINT | next(MSIX) | EXPRESS_ID, 0);
        declare(DEVICE_CAPABILITIES, CAN_RESET_FUNCTION | PAYLOADS_OF_256, 0);
        declare(DEVICE_CONTROL, READ_REQUEST_512, RESET_FUNCTION - 1);
        declare(LINK_CAPABILITIES, GEN3_X8, 0);
        declare(LINK_CONTROL, GEN3_X8 << 16, 0xffff);
        declare(DEVICE_CONTROL_2, 0, 0xffff);
        declare(LINK_CAPABILITIES_2, SPEEDS_UP_TO_GEN3, 0);
        let vectors = u32::from(header.msix_vectors - 1) << 16;
        let last = if header.has_vendor_capability { next(VENDOR) } else { 0 };
        declare(VENDOR, if last == 0 { 0 } else { VENDOR_BYTES | VENDOR_ID }, 0);
        declare(MSIX, vectors | last | MSIX_ID, MSIX_ENABLE | MSIX_MASK_ALL);
        declare(MSIX + 4, header.msix_table, 0);
        declare(MSIX + 8, header.msix_table + MSIX_PENDING_OFFSET, 0);
        config
    }

    pub(crate) fn bar_register(index: u8) -> usize {
        BARS + 4 * usize::from(index)
    }

    /// The register that holds the byte at `offset`. Extended space is empty.
    pub(crate) fn word(&self, offset: usize) -> u32 {
        if offset / 4 == VPD / 4 + 1 {
            let at = (self.words[VPD / 4] & VPD_ADDRESS) as usize >> 16;
            let byte = |index| self.header.vpd.get(at + index).copied().unwrap_or(0);
            return u32::from_le_bytes(core::array::from_fn(byte));
        }
        self.words.get(offset / 4).copied().unwrap_or(0)
    }

    /// Writes the bits in `lanes`, and tells whether that asks for a function reset.
    pub(crate) fn write(&mut self, offset: usize, value: u32, lanes: u32) -> bool {
        if let Some(word) = self.words.get_mut(offset / 4) {
            let changed = self.writable[offset / 4] & lanes;
            *word = *word & !changed | value & changed;
        }
        offset / 4 == DEVICE_CONTROL / 4 && value & lanes & RESET_FUNCTION != 0
    }

    pub(crate) fn bars(&self) -> [u32; BAR_COUNT] {
        core::array::from_fn(|index| self.words[BARS / 4 + index])
    }

    pub(crate) fn set_bars(&mut self, bars: [u32; BAR_COUNT]) {
        self.words[BARS / 4..][..BAR_COUNT].copy_from_slice(&bars);
    }

    pub(crate) fn bar_size(&self, index: u8) -> u32 {
        self.header.bars.iter().find(|bar| bar.index == index).map_or(0, |bar| bar.size)
    }

    /// Whether accesses to a BAR reach the card.
    pub(crate) fn decodes(&self, index: u8) -> bool {
        let register = Self::bar_register(index);
        let placed = self.word(register) & !BAR_FLAGS | self.word(register + 4) != 0;
        placed && self.word(COMMAND) & MEMORY_SPACE != 0
    }

    /// Whether an offset in a BAR belongs to the MSI-X table or its pending bits.
    pub(crate) fn is_msix(&self, bar: u8, offset: u32) -> bool {
        let table = self.header.msix_table;
        u32::from(bar) == table & 7 && offset.wrapping_sub(table & !7) < 2 * MSIX_PENDING_OFFSET
    }

    #[inline]
    pub(crate) fn bus_master(&self) -> bool {
        self.word(COMMAND) & BUS_MASTER != 0
    }

    /// The most bytes in one of its packets.
    pub(crate) fn payload(&self) -> u32 {
        128 << ((self.word(DEVICE_CONTROL) & PAYLOAD) >> PAYLOAD_SHIFT)
    }

    /// Raises that as far as it goes, as a system's firmware does.
    pub(crate) fn raise_payload(&mut self) {
        self.write(DEVICE_CONTROL, PAYLOADS_OF_256 << PAYLOAD_SHIFT, PAYLOAD);
    }

    pub(crate) fn may_request_atomics(&self) -> bool {
        self.word(DEVICE_CONTROL_2) & REQUEST_ATOMICS != 0
    }

    pub(crate) fn msix_enabled(&self) -> bool {
        self.word(MSIX) & MSIX_ENABLE != 0
    }

    pub(crate) fn set_intx_status(&mut self, pending: bool) {
        let command = &mut self.words[COMMAND / 4];
        *command = *command & !INTX_STATUS | if pending { INTX_STATUS } else { 0 };
    }

    /// The level of the INTx pin.
    pub(crate) fn intx_asserted(&self) -> bool {
        self.word(COMMAND) & (INTX_STATUS | INTX_DISABLE) == INTX_STATUS && !self.msix_enabled()
    }
}
