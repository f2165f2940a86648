//! Completion timestamps, and the card's clock.

use std::os::fd::AsFd;

use bareverbs::backend::{CqSpec, read_clock};
use bareverbs::{Result, Ticks};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Session;
use crate::abi::verbs::{CqReply, CreateCq, CreateCqEx};
use crate::sys::{self, Registers};

/// The page of registers that has the clock.
#[derive(Debug)]
pub struct ClockPage {
    registers: Registers,
    offset: usize,
}

impl ClockPage {
    pub(super) fn read(&self) -> Result<Ticks> {
        read_clock(&self.registers.window, self.offset)
    }
}

impl Session {
    /// Maps the driver's `page`, which has the clock at `offset`. A driver may refuse, where a page
    /// would show other registers too.
    pub fn map_clock(&self, page: usize, offset: u64) -> Option<ClockPage> {
        let size = sys::page_size();
        let offset = usize::try_from(offset)
            .ok()
            .filter(|&it| it.is_multiple_of(4) && it <= size - size_of::<u64>())?;
        let registers =
            Registers::map_read_only(self.node.file.as_fd(), (page * size) as u64, size).ok()?;
        Some(ClockPage { registers, offset })
    }

    /// As [`call_pinning`](Self::call_pinning). Only the extended command can ask for timestamps.
    pub fn create_cq<Out: FromBytes + IntoBytes>(
        &self,
        (command, spec): (CreateCq, &CqSpec),
        driver: &(impl IntoBytes + Immutable),
        bytes: usize,
    ) -> Result<(CqReply, Out)> {
        if !spec.timestamps {
            return self.call_pinning(&command, driver, bytes);
        }
        let (CreateCq { user_handle, cqe, comp_vector, comp_channel, .. }, flags) =
            (command, CreateCqEx::TIMESTAMPS);
        let command =
            CreateCqEx { user_handle, cqe, comp_vector, comp_channel, flags, ..Default::default() };
        self.call_pinning(&command, driver, bytes).map(|(reply, out)| (reply.base, out))
    }
}
