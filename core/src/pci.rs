//! The parts of PCI configuration space that the families need.

use core::array;
use core::time::Duration;

use crate::hal::{Clock, PciConfig};
use crate::sync::Deadline;
use crate::{Error, Result};

const IDENTITY: u16 = 0x00;
const COMMAND: u16 = 0x04;
const REVISION: u16 = 0x08;
const HEADER_TYPE: u16 = 0x0c;
const MULTI_FUNCTION: u32 = 1 << 23;
const FIRST_CAPABILITY: u16 = 0x34;
const HEADER_WORDS: usize = 16;
const HAS_CAPABILITIES: u32 = 1 << 20;
/// A status register shares its word with a control register, and is cleared by writing ones.
const CONTROL_HALF: u32 = 0xffff;

const EXPRESS: u8 = 0x10;
/// Device control and link control, from the start of the PCI Express capability.
const EXPRESS_CONTROLS: [u16; 2] = [DEVICE_CONTROL, 0x10];
const DEVICE_CAPABILITIES: u16 = 0x04;
const CAN_RESET: u32 = 1 << 28;
const DEVICE_CONTROL: u16 = 0x08;
const RESET: u32 = 1 << 15;
const DEVICE_CONTROL_2: u16 = 0x28;
const REQUEST_ATOMICS: u32 = 1 << 6;
/// A function must be left alone for this long after its reset, and is back within that long.
const RESET_QUIET_TIME: Duration = Duration::from_millis(100);
const RETURN_TIMEOUT: Duration = Duration::from_secs(2);

bitflags::bitflags! {
    /// The switches of the command register.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Enable: u32 {
        /// The function answers at its memory BARs.
        const MEMORY = 1 << 1;
        /// The function may start DMA, which includes MSI-X.
        const BUS_MASTER = 1 << 2;
        /// The function keeps its interrupt pin low.
        const NO_PIN = 1 << 10;
    }
}

/// One function's configuration space.
#[derive(Clone, Copy)]
pub(crate) struct Config<'a>(pub &'a dyn PciConfig);

impl Config<'_> {
    /// The vendor and device numbers, unless the function is absent.
    pub fn identity(self) -> Option<(u16, u16)> {
        let word = self.0.read32(IDENTITY);
        (word as u16 != u16::MAX).then_some((word as u16, (word >> 16) as u16))
    }

    /// Whether the function answers. vfio-pci keeps a copy of the identity, but not of this word
    /// (`vfio_pci_config.c`).
    pub fn is_present(self) -> bool {
        self.0.read32(REVISION) != u32::MAX
    }

    /// The hardware's revision.
    pub fn revision(self) -> u8 {
        self.0.read32(REVISION) as u8
    }

    /// Whether the card has other physical functions, which other drivers may have.
    pub fn has_siblings(self) -> bool {
        self.0.read32(HEADER_TYPE) & MULTI_FUNCTION != 0
    }

    /// Ends the function's DMA and interrupts, and tells whether that worked.
    pub fn stop(self) -> bool {
        // SAFETY: this starts no DMA.
        !unsafe { self.switch(Enable::NO_PIN, Enable::BUS_MASTER) }.contains(Enable::BUS_MASTER)
    }

    /// Where a capability starts. A list that loops ends the search.
    pub fn capability(self, id: u8) -> Option<u16> {
        const ROOM: usize = 48;
        if self.0.read32(COMMAND) & HAS_CAPABILITIES == 0 {
            return None;
        }
        let mut next = self.0.read32(FIRST_CAPABILITY) as u8;
        for _ in 0..ROOM {
            let at =
                Some(u16::from(next & !3)).filter(|&at| usize::from(at) >= 4 * HEADER_WORDS)?;
            let [found, link, ..] = self.0.read32(at).to_le_bytes();
            if found == id {
                return Some(at);
            }
            next = link;
        }
        None
    }

    /// Flips switches, and returns them as they then read. That read also waits for the writes
    /// that the function had sent. A function that is absent has none on.
    ///
    /// # Safety
    ///
    /// A function that becomes bus master holds no stale bus address.
    pub unsafe fn switch(self, on: Enable, off: Enable) -> Enable {
        let read = || Some(self.0.read32(COMMAND)).filter(|&word| word != u32::MAX);
        if let Some(word) = read() {
            // SAFETY: no BAR moves, and the caller answers for DMA.
            unsafe { self.0.write32(COMMAND, word & CONTROL_HALF & !off.bits() | on.bits()) };
        }
        Enable::from_bits_truncate(read().unwrap_or(0))
    }

    /// Resets the function in PCI Express's own way, and leaves it with its BARs on and DMA off.
    pub fn reset_function(self, clock: &dyn Clock) -> Result<()> {
        self.is_present().then_some(()).ok_or(Error::DeviceGone)?;
        let can_reset = |at: &u16| self.0.read32(at + DEVICE_CAPABILITIES) & CAN_RESET != 0;
        let express = self.capability(EXPRESS).filter(can_reset);
        let at = express.ok_or(Error::UndrivableCard { what: "without a function-level reset" })?
            + DEVICE_CONTROL;
        let saved = self.save();
        // SAFETY: both end DMA.
        unsafe {
            self.switch(Enable::empty(), Enable::BUS_MASTER);
            self.0.write32(at, self.0.read32(at) & CONTROL_HALF | RESET);
        }
        self.await_reset(clock, [RESET_QUIET_TIME; 2], &saved)
    }

    /// Leaves a function that has just been reset alone for the `quiet` time, looks for it every
    /// `interval` until it is back, and restores its configuration.
    pub fn await_reset(
        self,
        clock: &dyn Clock,
        [quiet, interval]: [Duration; 2],
        saved: &Saved,
    ) -> Result<()> {
        let quiet = Deadline::after(clock, quiet);
        while let Ok(left) = quiet.remaining("") {
            clock.pause(left);
        }
        let back = || Ok(self.is_present().then_some(()));
        Deadline::after(clock, RETURN_TIMEOUT).wait_for("the card's reset", interval, back)?;
        self.restore(saved);
        Ok(())
    }

    /// Lets the function send atomic operations, and tells whether it now may.
    pub fn request_atomics(self) -> bool {
        self.capability(EXPRESS).is_some_and(|express| {
            let at = express + DEVICE_CONTROL_2;
            // SAFETY: it lets the function reach no more memory than before.
            unsafe { self.0.write32(at, self.0.read32(at) & CONTROL_HALF | REQUEST_ATOMICS) };
            self.0.read32(at) & REQUEST_ATOMICS != 0
        })
    }

    /// Notes what the system has set up, for a reset that forgets it.
    pub fn save(self) -> Saved {
        let controls =
            |at| EXPRESS_CONTROLS.map(|offset| (at + offset, self.0.read32(at + offset)));
        Saved {
            header: array::from_fn(|index| self.0.read32(4 * index as u16)),
            express: self.capability(EXPRESS).map(controls),
        }
    }

    /// Puts back what [`save`](Self::save) noted, with the BARs on and DMA off. The command register goes last,
    /// so that the function never answers at half an address.
    fn restore(self, saved: &Saved) {
        // SAFETY: the BARs return to where the system put them, and the function is no bus master.
        let write = |offset, value| unsafe { self.0.write32(offset, value) };
        for &(offset, value) in saved.express.iter().flatten() {
            write(offset, value & CONTROL_HALF);
        }
        for (offset, &value) in (0..).step_by(4).zip(&saved.header) {
            if offset > COMMAND {
                write(offset, value);
            }
        }
        let command = saved.header[usize::from(COMMAND / 4)];
        write(COMMAND, command & CONTROL_HALF & !Enable::BUS_MASTER.bits() | Enable::MEMORY.bits());
    }
}

/// The configuration that a reset loses.
pub(crate) struct Saved {
    header: [u32; HEADER_WORDS],
    express: Option<[(u16, u32); 2]>,
}
