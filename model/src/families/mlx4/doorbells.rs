//! The doorbell BAR: doorbell pages, and as many BlueFlame pages after them.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use bareverbs::Qpn;
use bareverbs::layout::Layout;

use super::Card;
use super::limits::{LOG_BLUEFLAME, LOG_UAR_AREA};
use crate::Rule;
use crate::families::hcr::card::Stage;
use crate::families::hcr::layout::*;
use crate::function::{require, violation};

const UAR_AREA: usize = 1 << LOG_UAR_AREA;
/// The most that one BlueFlame burst carries: half a register.
const BURST: usize = 1 << (LOG_BLUEFLAME - 1);
const CQ_DOORBELL_END: usize = CQ_DOORBELL + 4;

/// BlueFlame bursts that have only partly arrived, by the offset at which they start.
pub(super) type Bursts = BTreeMap<usize, Vec<u8>>;

impl Card {
    /// Tells whether the write gave the card something to do.
    pub(super) fn ring(&mut self, offset: usize, bytes: &[u8]) -> bool {
        // A process may ring for a while after its card has failed or been reset.
        if self.stage != Stage::Open {
            return false;
        }
        let shift = self.hca.profile.uar_shift;
        let page = ((offset % UAR_AREA) >> shift) as u32;
        let rung = if offset < UAR_AREA {
            self.doorbell(page, offset % (1 << shift), bytes)
        } else {
            self.blueflame(page, offset, bytes)
        };
        rung.unwrap_or(false)
    }

    fn doorbell(&mut self, page: u32, offset: usize, bytes: &[u8]) -> Result<bool, Rule> {
        let chip = &mut self.hca.chip;
        let eq_slot = offset.wrapping_sub(EQ_DOORBELL);
        let is_eq = page < FIRST_QUEUE_UAR
            && eq_slot < EQS_PER_UAR as usize * EQ_DOORBELL_STRIDE
            && eq_slot.is_multiple_of(EQ_DOORBELL_STRIDE);
        match (offset, bytes) {
            (SEND_DOORBELL, &[a, b, c, d]) => {
                self.send_doorbell(page, SendDoorbell([a, b, c, d]).get(SendDoorbell::QPN), None)?;
            }
            (CQ_DOORBELL | CQ_DOORBELL_END, _) => {
                if let Some(doorbell) =
                    self.hca.objects.halves.join(&mut chip.function, (page, offset), bytes)?
                {
                    self.hca.arm_cq(page, CqDoorbell(doorbell))?;
                }
            }
            (_, &[a, b, c, d]) if is_eq => {
                let eqn = page * EQS_PER_UAR + (eq_slot / EQ_DOORBELL_STRIDE) as u32;
                let doorbell = EqDoorbell([a, b, c, d]);
                let (consumer, arm) =
                    (doorbell.get(EqDoorbell::CONSUMER), doorbell.get(EqDoorbell::ARM));
                self.hca.objects.events.doorbell(chip, eqn, consumer, arm);
            }
            _ => {
                let length = bytes.len();
                violation!(
                    chip,
                    RegisterAccess,
                    "{length} bytes at {offset:#x} in doorbell page {page}"
                );
            }
        }
        Ok(true)
    }

    /// A request may be posted to a queue pair in reset, so an unknown number is no mistake.
    fn send_doorbell(&mut self, page: u32, qpn: Qpn, burst: Option<&[u8]>) -> Result<(), Rule> {
        let chip = &mut self.hca.chip;
        let Some(qp) = self.engine.front_mut(qpn) else { return Ok(()) };
        let uar = qp.context.get(QpContext::UAR);
        require!(chip, uar == page, WrongDoorbellPage, "QP {qpn} has page {uar}, not {page}");
        if let Some(queue) = &mut qp.send {
            // The request in memory is live whatever is wrong with the way it was announced.
            let _logged = queue.announce(chip, qpn, burst);
            self.engine.doorbell(qpn);
        }
        Ok(())
    }

    fn blueflame(&mut self, page: u32, offset: usize, bytes: &[u8]) -> Result<bool, Rule> {
        let chip = &mut self.hca.chip;
        require!(chip, self.spec.blueflame, RegisterAccess, "this card has no BlueFlame");
        let (start, within) = (offset - offset % BURST, offset % BURST);
        let mut burst = self.hca.objects.own.bursts.remove(&start).unwrap_or_default();
        let due = burst.len();
        require!(chip, within == due, BlueFlame, "a store to byte {within} when {due} was next");
        require!(chip, within + bytes.len() <= BURST, BlueFlame, "a store past half a register");
        burst.extend_from_slice(bytes);
        if let Some(control) = ControlSegment::read_from(&burst) {
            let size = usize::from(control.get(ControlSegment::SIZE_UNITS)) * SEGMENT_SIZE;
            require!(chip, (1..=BURST).contains(&size), BlueFlame, "a request of {size} bytes");
            if burst.len() >= size.next_multiple_of(WQE_BLOCK) {
                let qpn = control.get(ControlSegment::BLUEFLAME_QPN);
                self.send_doorbell(page, qpn, Some(&burst[..size]))?;
                return Ok(true);
            }
        }
        self.hca.objects.own.bursts.insert(start, burst);
        Ok(false)
    }
}
