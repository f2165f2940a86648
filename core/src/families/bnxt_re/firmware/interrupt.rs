//! Making the card interrupt for an event that software has raised.
//!
//! The card has no register for that. But arming a completion ring that holds an unconsumed entry
//! sends a notification at once. So one ring gets a single entry at bring-up, the end of a firmware
//! request (as in Linux's `hwrm_ring_free_send_msg`), which is never consumed. Each arming of that
//! ring is then an interrupt, at the cost of one doorbell and no lock.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::function::Function;
use crate::families::bnxt_re::layout::{Doorbell, DoorbellKind, DoorbellPath};

#[derive(Default)]
pub struct SoftInterrupt {
    /// The card's number for the ring. It is set before any queue exists.
    ring: AtomicU32,
    /// Its notification has not been read. The notification ring has room for only one.
    is_pending: AtomicBool,
}

impl SoftInterrupt {
    /// What the ring's notifications carry, and no CQ's do.
    pub const HANDLE: u32 = u32::MAX;

    pub fn use_ring(&self, id: u16) {
        self.ring.store(id.into(), Relaxed);
    }

    /// Interrupts, unless whoever reads the last notification has yet to look for events.
    pub fn raise(&self, function: &Function) {
        if !self.is_pending.swap(true, SeqCst) {
            let arm = Doorbell::ZERO
                .with(Doorbell::KIND, DoorbellKind::CQ_ARM_ALL)
                .with(Doorbell::PATH, DoorbellPath::ETHERNET)
                .with(Doorbell::ID, self.ring.load(Relaxed));
            function.ring(arm);
        }
    }

    /// Takes note that the notification has been read.
    pub fn acknowledge(&self) {
        self.is_pending.swap(false, SeqCst);
    }
}
