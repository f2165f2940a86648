//! Configuration and BAR accesses, checked before a family sees them.

use super::{FrontEnd, Function, require, violation};
use crate::{Fault, Rule};

const CONFIG_SIZE: u64 = 4096;

impl Function {
    /// Whether the card is there to answer.
    fn answers(&mut self) -> bool {
        self.removed = self.removed || self.faults.strikes(Fault::Removal);
        if !self.removed && self.now < self.resetting_until {
            let early = (self.resetting_until - self.now) / 1000;
            violation!(self, ResetTooSoon, "an access came {early} µs early");
            return false;
        }
        !self.removed && self.now >= self.absent_until
    }

    /// Checks a BAR access. `Ok(None)` is one that the card itself does not answer.
    fn decode(&mut self, bar: u8, offset: u64, length: usize) -> Result<Option<usize>, Rule> {
        let size = u64::from(self.config.bar_size(bar));
        let inside = offset < size && length as u64 <= size - offset;
        let whole = offset.is_multiple_of(4) && length.is_multiple_of(4) && length != 0;
        require!(
            self,
            inside && whole,
            RegisterAccess,
            "{length} bytes at BAR {bar} + {offset:#x}"
        );
        if self.config.is_msix(bar, offset as u32) {
            return Ok(None);
        }
        require!(self, self.config.decodes(bar), BarDisabled, "BAR {bar} + {offset:#x}");
        Ok(Some(offset as usize))
    }
}

impl dyn FrontEnd {
    pub(crate) fn reset_function(&mut self) {
        self.power_on();
        self.function().reset(0);
    }

    pub(crate) fn config_read(&mut self, offset: u64, into: &mut [u8]) {
        let function = self.function();
        into.fill(0xff);
        if !function.answers() {
            return;
        }
        // A virtual machine monitor reads all of the space, so only a driver in process is blamed.
        let hazard = &function.config.header.hazard;
        if function.synchronous && u16::try_from(offset).is_ok_and(|at| hazard.contains(&at)) {
            violation!(function, RegisterAccess, "configuration register {offset:#x} was read");
        }
        for (at, byte) in (offset..CONFIG_SIZE).zip(into) {
            *byte = function.config.word(at as usize).to_le_bytes()[at as usize % 4];
        }
    }

    pub(crate) fn config_write(&mut self, offset: u64, from: &[u8]) {
        let function = self.function();
        if !function.answers() {
            return;
        }
        let (mut reset, was_master) = (false, function.config.bus_master());
        for (at, &byte) in (offset..CONFIG_SIZE).zip(from) {
            let shift = at % 4 * 8;
            reset |= function.config.write(at as usize, u32::from(byte) << shift, 0xff << shift);
        }
        function.is_stopped = (function.is_stopped || was_master) && !function.config.bus_master();
        function.follow_pin();
        if reset {
            let bars = function.config.bars();
            self.reset_function();
            self.function().linger();
            // A virtual machine monitor emulates the BARs, so its guest sees no need to restore them.
            if !self.function().synchronous {
                self.function().config.set_bars(bars);
            }
        }
    }

    pub(crate) fn bar_read(&mut self, bar: u8, offset: u64, into: &mut [u8]) {
        let within = offset as usize % 4;
        if self.function().config.header.reads_bytes
            && (1..4).contains(&into.len())
            && within + into.len() <= 4
        {
            let mut word = [0; 4];
            self.bar_read(bar, offset - within as u64, &mut word);
            return into.copy_from_slice(&word[within..][..into.len()]);
        }
        into.fill(0xff);
        if !self.function().answers() {
            return;
        }
        match self.function().decode(bar, offset, into.len()) {
            Ok(Some(offset)) => {
                for (index, word) in into.chunks_exact_mut(4).enumerate() {
                    word.copy_from_slice(&self.read_register(bar, offset + 4 * index));
                }
            }
            Ok(None) => into.fill(0),
            Err(_) => {}
        }
    }

    /// Tells whether the fabric should be stepped now.
    pub(crate) fn bar_write(&mut self, bar: u8, offset: u64, from: &[u8]) -> bool {
        let function = self.function();
        let (doorbell_bar, first) = function.config.header.doorbells;
        match function.answers().then(|| function.decode(bar, offset, from.len())) {
            // A doorbell asks for DMA, which a stopped card cannot start.
            Some(_) if function.is_stopped && bar == doorbell_bar && offset >= first as u64 => {
                false
            }
            Some(Ok(Some(offset))) => self.write_register(bar, offset, from),
            _ => false,
        }
    }
}
