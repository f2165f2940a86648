//! The doorbell pages (UARs).
//!
//! A BlueFlame burst starts with the same eight bytes as a send doorbell, and arrives in pieces. So
//! each is taken as a doorbell at once, and the request is read from memory. Only a NOP waits for
//! the next piece, because Linux tests BlueFlame with NOPs whose flags differ from those in memory
//! (`mlx5_core_test_wc`).

use alloc::collections::BTreeMap;

use bareverbs::layout::Layout;

use super::layout::*;
use super::limits::LOG_BLUEFLAME;
use super::send::SendRing;
use super::{Card, Stage};
use crate::Rule;
use crate::families::mellanox::halves::Halves;
use crate::function::{Function, require, violation};

/// The most that one burst carries: half a register.
const BURST: usize = 1 << (LOG_BLUEFLAME - 1);
const PIECE: usize = size_of::<u64>();
/// How many nanoseconds a NOP waits.
const NOP_DELAY: u64 = 1_000_000;

#[derive(Default)]
pub(super) struct Doorbells {
    halves: Halves,
    /// For each half of a register, by its offset: its last doorbell, and the bytes that have come.
    bursts: BTreeMap<usize, (ControlSegment, usize)>,
    /// The half whose NOP waits, and until when.
    held: Option<(usize, u64)>,
}

impl Doorbells {
    pub(super) fn deadline(&self) -> Option<u64> {
        self.held.map(|(_, until)| until)
    }
}

impl Card {
    /// Tells whether the write gave the card something to do.
    pub(super) fn ring(&mut self, offset: usize, bytes: &[u8]) -> bool {
        // A process may ring for a while after its card has failed or been reset.
        let is_open = self.stage == Stage::Open;
        let mut pieces = (offset..).step_by(PIECE).zip(bytes.chunks(PIECE));
        is_open && pieces.try_for_each(|(offset, piece)| self.take_piece(offset, piece)).is_ok()
    }

    fn take_piece(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Rule> {
        let (function, page, within) =
            (&mut self.chip.function, (offset / PAGE_BYTES) as u32, offset % PAGE_BYTES);
        if let (EQ_DOORBELL | EQ_ARM_DOORBELL, Ok(word)) = (within, bytes.try_into()) {
            return self.chip.ring_eq(page, EqDoorbell(word), within == EQ_ARM_DOORBELL);
        }
        let Some(piece) = self.doorbells.halves.join(function, (page, within), bytes)? else {
            return Ok(());
        };
        match within - within % PIECE {
            CQ_DOORBELL => self.chip.arm_cq(page, CqDoorbell(piece)),
            SEND_DOORBELL.. if offset % BURST < PIECE => {
                self.start_burst(offset - offset % BURST, piece)
            }
            SEND_DOORBELL.. => self.continue_burst(offset - offset % PIECE, piece),
            _ => Err(violation!(
                function,
                RegisterAccess,
                "a write at {within:#x} in doorbell page {page}"
            )),
        }
    }

    fn start_burst(&mut self, half: usize, piece: [u8; PIECE]) -> Result<(), Rule> {
        self.release_nop()?;
        let (function, control) = (&mut self.chip.function, ControlSegment::read_padded(&piece));
        if let Some((last, bytes @ 9..)) = self.doorbells.bursts.insert(half, (control, PIECE)) {
            let size = usize::from(last.get(ControlSegment::SIZE_UNITS)) * SEGMENT_SIZE;
            if bytes != size.next_multiple_of(WQE_BLOCK) && function.synchronous {
                violation!(
                    function,
                    BlueFlame,
                    "a burst had {bytes} bytes, for a request of {size}"
                );
            }
        }
        if control.get(ControlSegment::OPCODE) == SendOpcode::NOP && self.chip.spec.blueflame {
            self.doorbells.held = Some((half, function.now.saturating_add(NOP_DELAY)));
            return Ok(());
        }
        self.announce(half, &control)
    }

    fn continue_burst(&mut self, offset: usize, piece: [u8; PIECE]) -> Result<(), Rule> {
        let (function, half, within) =
            (&mut self.chip.function, offset - offset % BURST, offset % BURST);
        require!(function, self.chip.spec.blueflame, RegisterAccess, "this card has no BlueFlame");
        let (control, due) = self.doorbells.bursts.entry(half).or_default();
        require!(
            function,
            within == *due,
            BlueFlame,
            "a store to byte {within} when {due} was next"
        );
        *due += PIECE;
        if within == PIECE {
            control.0[PIECE..].copy_from_slice(&piece);
        }
        let (control, compares) = (*control, function.synchronous);
        let (qpn, index) = (control.get(ControlSegment::QPN), control.get(ControlSegment::INDEX));
        if compares && let Some((ring, function)) = self.send_ring(qpn.0) {
            let mut in_memory = [0; PIECE];
            function.read(ring.locate(index, within), &mut in_memory)?;
            let is_past_end =
                within >= usize::from(control.get(ControlSegment::SIZE_UNITS)) * SEGMENT_SIZE;
            require!(
                function,
                is_past_end || in_memory == piece,
                BlueFlame,
                "the burst is not WQE {index} of queue {qpn}"
            );
        }
        self.release_nop()
    }

    /// Rings for the NOP that waits, if there is one.
    fn release_nop(&mut self) -> Result<(), Rule> {
        let burst = self
            .doorbells
            .held
            .take()
            .and_then(|(half, _)| Some((half, self.doorbells.bursts.get(&half)?.0)));
        burst.map_or(Ok(()), |(half, control)| self.announce(half, &control))
    }

    pub(super) fn expire_doorbell(&mut self) -> bool {
        let is_due = self.doorbells.deadline().is_some_and(|until| until <= self.chip.function.now);
        is_due.then(|| self.release_nop()).is_some()
    }

    /// The ring of a QP or of an SQ, whose numbers differ.
    fn send_ring(&mut self, number: u32) -> Option<(&mut SendRing, &mut Function)> {
        let ring = match self.engine.front_mut(bareverbs::Qpn(number)) {
            Some(qp) => qp.send.as_mut().filter(|_| qp.is_started),
            None => self.chip.objects.ethernet.send_ring(number),
        };
        Some((ring?, &mut self.chip.function))
    }

    /// A request may be posted to a queue pair in reset, so an unknown number is no mistake.
    fn announce(&mut self, half: usize, control: &ControlSegment) -> Result<(), Rule> {
        let qpn = control.get(ControlSegment::QPN);
        let Some((ring, function)) = self.send_ring(qpn.0) else { return Ok(()) };
        let outcome = ring.announce(function, (half / PAGE_BYTES) as u32, control);
        if !self.engine.doorbell(qpn) {
            self.chip.objects.ethernet.wake(qpn.0);
        }
        outcome
    }
}
