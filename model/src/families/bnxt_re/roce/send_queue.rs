//! A send queue's ring, and the sequence numbers that its driver has worked out.

use alloc::collections::VecDeque;

use bareverbs::layout::Layout;
use bareverbs::{Psn, Qpn};

use super::send::{HEADER_SIZE, Wqe};
use crate::Rule;
use crate::families::bnxt_re::layout::*;
use crate::families::bnxt_re::ring::Ring;
use crate::function::{Function, require};
use crate::transport::PSN_MASK;

/// What follows a reliable queue's ring, by which a real card finds what to send again.
#[derive(Clone, Copy)]
pub(super) enum Search {
    /// An entry for each place in the ring.
    Psn,
    /// A table of this size, with an entry for each request that sends packets.
    Msn(u32),
}

impl Search {
    /// For a ring of `entries`, as in Linux's `bnxt_qplib_create_qp`.
    pub(super) fn new(is_p7: bool, is_variable: bool, entries: u32) -> Self {
        let size = entries.checked_next_power_of_two().unwrap_or(0) >> u8::from(is_variable);
        if is_p7 { Self::Msn(size.max(1)) } else { Self::Psn }
    }

    pub(super) fn bytes(self, entries: u32) -> u64 {
        match self {
            Self::Psn => u64::from(entries) * LongPsnEntry::SIZE as u64,
            Self::Msn(size) => u64::from(size) * MsnEntry::SIZE as u64,
        }
    }
}

pub(super) struct SendQueue {
    /// Of requests, or of slots if requests vary in size.
    pub(super) ring: Ring,
    search: Search,
    /// How many requests have ended.
    completed: u64,
    /// Where each request starts that has been read and has not ended.
    starts: VecDeque<u64>,
    /// Where the next request's packets start.
    psn: u32,
    /// The next entry of a [`Search::Msn`] table.
    cursor: u32,
    /// Drivers differ on whether a reset takes the cursor back to the start.
    may_rewind: bool,
}

impl SendQueue {
    pub(super) fn new(ring: Ring, search: Search) -> Self {
        let starts = VecDeque::new();
        Self { ring, search, completed: 0, starts, psn: 0, cursor: 0, may_rewind: false }
    }

    pub(super) fn restart(&mut self) {
        self.ring.restart();
        self.starts.clear();
        (self.completed, self.may_rewind) = (0, true);
    }

    pub(super) fn start_at(&mut self, psn: Psn) {
        self.psn = psn.0 & PSN_MASK;
    }

    fn is_variable(&self) -> bool {
        self.ring.stride as usize == SLOT_SIZE
    }

    /// The index after the last request that has ended. It counts requests even in a ring of slots.
    #[inline]
    pub(super) fn consumer(&self) -> u16 {
        self.ring.index(self.completed) as u16
    }

    /// Ends the oldest request, and returns what its CQE says. Among requests of variable size, a
    /// failure names its own first slot (Linux, `bnxt_qplib_cq_process_req`).
    #[inline]
    pub(super) fn complete(&mut self, failed: bool) -> u16 {
        self.completed += 1;
        let start = self.starts.pop_front().filter(|_| failed && self.is_variable());
        start.map_or(self.consumer(), |start| self.ring.index(start) as u16)
    }

    #[inline]
    pub(super) fn produce(
        &mut self,
        function: &mut Function,
        doorbell: Doorbell,
    ) -> Result<(), Rule> {
        let oldest = self.starts.front().copied().unwrap_or(self.ring.consumed);
        self.ring.produce(function, doorbell, oldest)
    }

    /// Reads the next request, which must be waiting.
    #[inline]
    pub(super) fn take(&mut self, function: &mut Function) -> Result<Wqe, Rule> {
        self.starts.push_back(self.ring.consumed);
        if !self.is_variable() {
            return Wqe::take(function, &mut self.ring, 1);
        }
        let control: WqeControl = self.ring.load(function, self.ring.consumed)?;
        let slots = match control.get(WqeControl::OPCODE) {
            WqeOpcode::COMPARE_SWAP | WqeOpcode::FETCH_ADD => HEADER_SLOTS + 1,
            WqeOpcode::LOCAL_INVALIDATE | WqeOpcode::FAST_REGISTER | WqeOpcode::BIND => {
                HEADER_SLOTS
            }
            _ => control.get(WqeControl::SIZE_SLOTS).into(),
        };
        let waiting = self.ring.waiting();
        let fits = (HEADER_SIZE..=Wqe::MOST).contains(&(slots * SLOT_SIZE));
        let is_rung = slots as u64 <= waiting;
        require!(
            function,
            fits && is_rung,
            MalformedWqe,
            "a WQE of {slots} slots, of {waiting} rung"
        );
        Wqe::take(function, &mut self.ring, slots)
    }

    fn entry<L: Layout>(&self, function: &mut Function, index: u32) -> Result<L, Rule> {
        let ring = u64::from(self.ring.entries) * u64::from(self.ring.stride);
        let offset = ring + u64::from(index) * L::SIZE as u64;
        let bus = { self.ring.pages }.locate(function, offset)?;
        function.load(bus)
    }

    /// Checks the search entry of the request that was just read, which sends `packets`.
    #[inline]
    pub(super) fn check_psns(
        &mut self,
        function: &mut Function,
        qpn: Qpn,
        packets: u32,
    ) -> Result<(), Rule> {
        let expected = [self.psn, self.psn.wrapping_add(packets) & PSN_MASK].map(Psn);
        self.psn = expected[1].0;
        let index = self.ring.index(self.starts.back().copied().unwrap_or(0));
        let slot = index as usize * self.ring.stride as usize / SLOT_SIZE;
        let agrees =
            |(found, start)| found == expected && [index as u16, slot as u16].contains(&start);
        let (found, start) = match self.search {
            Search::Psn => {
                let entry: LongPsnEntry = self.entry(function, index)?;
                let psns = entry.get(LongPsnEntry::PSNS);
                let found = [PsnEntry::FIRST_PSN, PsnEntry::NEXT_PSN].map(|it| psns.get(it));
                (found, entry.get(LongPsnEntry::START))
            }
            Search::Msn(_) if packets == 0 => return Ok(()),
            Search::Msn(size) => {
                let says = |entry: MsnEntry| {
                    let found = [MsnEntry::FIRST_PSN, MsnEntry::NEXT_PSN].map(|it| entry.get(it));
                    (found, entry.get(MsnEntry::START))
                };
                let mut entry = says(self.entry(function, self.cursor)?);
                if core::mem::take(&mut self.may_rewind) && !agrees(entry) {
                    (self.cursor, entry) = (0, says(self.entry(function, 0)?));
                }
                self.cursor = (self.cursor + 1) % size;
                entry
            }
        };
        require!(
            function,
            agrees((found, start)),
            PsnSearch,
            "WQE {index} of QP {qpn} is noted at {start} with {found:?}, not {expected:?}"
        );
        Ok(())
    }
}
