//! The doorbell BAR.

use bareverbs::Qpn;
use bareverbs::mthca::layout::*;

use super::context::Kept;
use super::{Card, Hca, Qp};
use crate::Rule;
use crate::families::hcr::card::Stage;
use crate::function::{require, violation};

impl Card {
    /// Tells whether the write may have given the card something to do.
    pub(super) fn ring(&mut self, offset: usize, bytes: &[u8]) -> bool {
        // A process may ring for a while after its card has failed or been reset.
        if self.stage != Stage::Open {
            return false;
        }
        let (shift, hca) = (self.hca.profile.uar_shift, &mut self.hca);
        let (page, offset) = ((offset >> shift) as u32, offset % (1 << shift));
        let Ok(Some(doorbell)) =
            hca.objects.halves.join(&mut hca.chip.function, (page, offset), bytes)
        else {
            return false;
        };
        let _logged = self.doorbell(page, offset - offset % doorbell.len(), doorbell);
        true
    }

    fn doorbell(&mut self, page: u32, offset: usize, doorbell: [u8; 8]) -> Result<(), Rule> {
        let (tavor, receive) =
            (self.hca.profile.variant() == Variant::Tavor, TavorReceiveDoorbell(doorbell));
        match offset {
            SEND_DOORBELL => {
                let qpn = TavorSendDoorbell(doorbell).get(TavorSendDoorbell::QPN);
                self.ring_qp(page, qpn, |hca, qp| {
                    qp.send.as_mut().map_or(Ok(()), |queue| queue.announce(hca, doorbell))
                })
            }
            RECEIVE_DOORBELL if tavor && receive.get(TavorReceiveDoorbell::SIZE_UNITS) == 0 => {
                self.hca.ring_srq(page, receive)
            }
            RECEIVE_DOORBELL if tavor => {
                let qpn = Qpn(receive.get(TavorReceiveDoorbell::QUEUE));
                self.ring_qp(page, qpn, |hca, qp| {
                    qp.receive.as_mut().map_or(Ok(()), |queue| queue.announce(hca, receive))
                })
            }
            CQ_DOORBELL => self.hca.ring_cq(page, doorbell),
            EQ_DOORBELL if tavor => self.hca.ring_eq(page, TavorEqDoorbell(doorbell)),
            _ => Err(violation!(
                self.hca.chip,
                RegisterAccess,
                "a doorbell at {offset:#x} in page {page}"
            )),
        }
    }

    /// A request may be posted to a queue pair in reset, so an unknown number is no mistake.
    fn ring_qp(
        &mut self,
        page: u32,
        qpn: Qpn,
        announce: impl FnOnce(&mut Hca, &mut Qp) -> Result<(), Rule>,
    ) -> Result<(), Rule> {
        let Some(qp) = self.engine.front_mut(qpn) else { return Ok(()) };
        let uar = qp.context.get(Kept::UAR);
        require!(
            self.hca.chip,
            uar == page,
            WrongDoorbellPage,
            "QP {qpn} has page {uar}, not {page}"
        );
        let result = announce(&mut self.hca, qp);
        self.engine.doorbell(qpn);
        result
    }
}
