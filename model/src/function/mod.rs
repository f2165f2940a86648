//! What every card is as a PCI function: configuration space, DMA, interrupts, logs and faults.

mod access;
pub(crate) mod config;
mod log;
pub(crate) mod table;

use alloc::boxed::Box;
use core::fmt;
use core::sync::atomic::{Ordering, fence};

use bareverbs::layout::Layout;

use crate::bus::Unplugged;
use crate::fault::Faults;
use crate::subnet::Port;
use crate::switch::Switch;
use crate::transport::Recheck;
use crate::{Bus, BusError, CardSpec, Fault, Figure, Rule};
use config::{Config, Header};
pub use log::Command;
use log::Log;

/// How long a harsh card's reset takes, in nanoseconds.
const HARSH_RESET: u64 = 1_500_000_000;

/// Logs a violation, and evaluates to its [`Rule`].
macro_rules! violation {
    ($function:expr, $rule:ident, $($detail:tt)+) => {
        $function.violation($crate::Rule::$rule, format_args!($($detail)+))
    };
}

/// Unless the condition holds, logs a violation and returns it as the error.
macro_rules! require {
    ($function:expr, $holds:expr, $rule:ident, $($detail:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::function::violation!($function, $rule, $($detail)+).into());
        }
    };
}
pub(crate) use {require, violation};

/// A family's card: its registers, firmware and queues, around a [`Function`].
pub(crate) trait FrontEnd: Send {
    fn function(&mut self) -> &mut Function;

    /// Reads an aligned word of a BAR, in address order.
    fn read_register(&mut self, bar: u8, offset: usize) -> [u8; 4];

    /// Writes whole, aligned words of a BAR, and tells whether the fabric should be stepped now.
    fn write_register(&mut self, bar: u8, offset: usize, bytes: &[u8]) -> bool;

    /// Returns the card to its state at power-on, apart from its [`Function`].
    fn power_on(&mut self);

    /// Runs a waiting command and the card's own timers. True if it did something.
    fn step_firmware(&mut self) -> bool;

    /// Moves some packets. True if it did something.
    fn step_transport(&mut self, switch: &mut Switch, now: u64) -> bool;

    /// Flushes the queue pairs that have failed and moves no packet, on a card whose command to
    /// enter the error state ends before that is done.
    fn flush_failed(&mut self, _switch: &mut Switch, _now: u64) {}

    /// When [`step_firmware`](Self::step_firmware) next has work.
    fn firmware_deadline(&self) -> Option<u64>;

    /// When [`step_transport`](Self::step_transport) next has work.
    fn transport_deadline(&self) -> Option<u64>;

    /// Whether a failed queue could be posted to with no doorbell, and so must be looked at.
    fn needs_recheck(&self) -> bool;

    /// Looks at those queues at the next step, and tells how many they are.
    fn recheck(&mut self, which: Recheck) -> usize;

    /// Reports a fatal error of the whole card, and stops.
    fn fail(&mut self);

    /// A port, counted from 1.
    fn port(&mut self, number: u8) -> Option<&mut Port>;

    /// Sets the counters that the card alone keeps.
    fn preset_counters(&mut self, value: u64);
}

pub(crate) struct Function {
    pub(crate) config: Config,
    pub(crate) bus: Box<dyn Bus>,
    pub(crate) log: Log,
    pub(crate) faults: Faults,
    /// The fabric's time.
    pub(crate) now: u64,
    /// Accesses arrive at the instant that the driver makes them, as in process. Behind a socket
    /// they arrive late, so the rules about exact timing cannot be held.
    pub(crate) synchronous: bool,
    pub(crate) removed: bool,
    /// Bus mastering has been turned off under it, which is how a host stops a card that it no longer
    /// trusts. PCI then forbids the card's requests, not the host's: Linux does this with work under
    /// way and programs' doorbells still mapped (`bnxt_fw_fatal_close`).
    is_stopped: bool,
    /// The card answers nothing before this time.
    resetting_until: u64,
    /// Nor before this time, though a driver may look for it.
    absent_until: u64,
    pub(crate) is_harsh: bool,
    /// The payload size of the root port above it, where that is enforced.
    pub(crate) root_payload: Option<u32>,
    /// A bridge above it is no bus master, so its writes vanish and its reads give all ones.
    pub(crate) is_cut_off: bool,
    pin: bool,
}

impl AsMut<Self> for Function {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

impl Function {
    pub(crate) fn new(header: &Header, spec: &CardSpec, seed: u64) -> Self {
        let device = spec.figure(Figure::DEVICE).unwrap_or(header.device);
        Self {
            config: Config::new(&Header { device, ..header.clone() }),
            bus: Box::new(Unplugged),
            log: Log::new(spec.command_log),
            faults: Faults::new(seed),
            now: 0,
            synchronous: false,
            removed: false,
            is_stopped: false,
            resetting_until: 0,
            absent_until: 0,
            is_harsh: spec.harsh,
            root_payload: None,
            is_cut_off: false,
            pin: false,
        }
    }

    #[cold]
    pub(crate) fn violation(&mut self, rule: Rule, detail: fmt::Arguments<'_>) -> Rule {
        self.log.violation(rule, detail);
        rule
    }

    /// Clears configuration space, and leaves the card deaf for `quiet` nanoseconds.
    pub(crate) fn reset(&mut self, quiet: u64) {
        self.config = Config::new(&self.config.header);
        self.absent_until = 0;
        self.resetting_until = self.now.saturating_add(quiet);
        (self.faults.hanging, self.is_stopped) = (false, false);
        self.follow_pin();
    }

    /// After a reset that a driver has asked for, a harsh card takes its time.
    pub(crate) fn linger(&mut self) {
        if self.is_harsh {
            self.absent_until = self.now.saturating_add(HARSH_RESET);
        }
    }

    /// The status of a management datagram that was dropped. A harsh card's depends on the time.
    pub(crate) fn dropped_mad(&self, usual: u8) -> u8 {
        if self.is_harsh { 2 + (self.now / 1000 % 0x40) as u8 } else { usual }
    }

    /// A driver that starts a command expects the card to work, so bus mastering must be on again.
    pub(crate) fn start_command(&mut self) {
        self.is_stopped = false;
    }

    #[inline]
    fn may_master(&mut self) -> Result<(), Rule> {
        if self.removed || self.is_stopped || self.faults.strikes(Fault::Dma) {
            return Err(Rule::DmaUnmapped);
        }
        require!(self, self.config.bus_master(), BusMasterOff, "the card needs memory");
        if let Some(root) = self.root_payload {
            let own = self.config.payload();
            require!(
                self,
                own == root,
                PayloadSize,
                "it has {own} bytes, and its root port {root}"
            );
        }
        Ok(())
    }

    #[cold]
    fn bus_error(&mut self, error: BusError, verb: &str, address: u64, length: usize) -> Rule {
        let rule = if error == BusError::ReadOnly { Rule::DmaReadOnly } else { Rule::DmaUnmapped };
        self.violation(rule, format_args!("{verb} of {length} bytes at {address:#x}"))
    }

    /// Reads the host's memory. Later reads cannot overtake it.
    #[inline]
    pub(crate) fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), Rule> {
        self.may_master()?;
        if self.is_cut_off {
            into.fill(u8::MAX);
            return Ok(());
        }
        let result = self.bus.read(address, into);
        fence(Ordering::Acquire);
        result.map_err(|error| self.bus_error(error, "read", address, into.len()))
    }

    /// Writes the host's memory. It cannot overtake earlier accesses.
    #[inline]
    pub(crate) fn write(&mut self, address: u64, from: &[u8]) -> Result<(), Rule> {
        self.may_master()?;
        if self.is_cut_off {
            return Ok(());
        }
        fence(Ordering::Release);
        let result = self.bus.write(address, from);
        result.map_err(|error| self.bus_error(error, "write", address, from.len()))
    }

    #[inline]
    pub(crate) fn load<L: Layout>(&mut self, address: u64) -> Result<L, Rule> {
        let mut value = L::ZERO;
        self.read(address, value.as_mut())?;
        Ok(value)
    }

    /// Writes a ring entry whose owner bit is in its last word, and that word last.
    #[inline]
    pub(crate) fn publish(&mut self, address: u64, entry: &[u8]) -> Result<(), Rule> {
        let (body, last) = entry.split_at(entry.len() - 4);
        self.write(address, body)?;
        self.write(address.wrapping_add(body.len() as u64), last)
    }

    /// Sends `vector` if MSI-X is on, and otherwise raises the pin.
    pub(crate) fn interrupt(&mut self, vector: u16) {
        if !self.removed && !self.faults.strikes(Fault::LostInterrupt) {
            self.signal(vector);
        }
    }

    /// An interrupt that no fault can lose.
    pub(crate) fn signal(&mut self, vector: u16) {
        if self.removed {
            return;
        }
        if !self.config.msix_enabled() {
            self.config.set_intx_status(true);
            self.follow_pin();
        } else if vector < self.config.header.msix_vectors && self.config.bus_master() {
            self.bus.send_msix(vector);
        }
    }

    pub(crate) fn clear_interrupt(&mut self) {
        self.config.set_intx_status(false);
        self.follow_pin();
    }

    fn follow_pin(&mut self) {
        if self.pin != self.config.intx_asserted() {
            self.pin = !self.pin;
            self.bus.set_intx(self.pin);
        }
    }
}
