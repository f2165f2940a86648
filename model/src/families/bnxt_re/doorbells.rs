//! The doorbell BAR.

use super::Card;
use super::layout::{Doorbell, DoorbellKind, DoorbellPath, P5_DOORBELL_BASE};
use crate::Rule;
use crate::function::{Function, require, violation};

/// The page through which any queue may be rung.
pub(super) const PRIVILEGED_PAGE: u32 = 0;
const HALF: usize = Doorbell::SIZE / 2;

/// A doorbell, and the page that it came through.
#[derive(Clone, Copy)]
pub(super) struct Rung {
    pub(super) doorbell: Doorbell,
    page: u32,
}

impl Rung {
    pub(super) fn kind(self) -> DoorbellKind {
        self.doorbell.get(Doorbell::KIND)
    }

    pub(super) fn id(self) -> u32 {
        self.doorbell.get(Doorbell::ID)
    }

    /// Checks that it may ring for a queue which belongs to `owner`.
    #[inline]
    pub(super) fn check_page(self, function: &mut Function, owner: u32) -> Result<(), Rule> {
        let (page, kind, id) = (self.page, self.kind(), self.id());
        require!(
            function,
            page == owner || page == PRIVILEGED_PAGE,
            WrongDoorbellPage,
            "{kind:?} {id} came through page {page}, not {owner}"
        );
        Ok(())
    }
}

impl Card {
    /// Tells whether the doorbell has given the card something to send.
    pub(super) fn write_doorbell(&mut self, offset: usize, bytes: &[u8]) -> bool {
        let mut doorbell = Doorbell::ZERO;
        let start = match (self.half_doorbell.take(), <[u8; HALF]>::try_from(bytes)) {
            (None, _) if bytes.len() == Doorbell::SIZE => {
                doorbell.0.copy_from_slice(bytes);
                Some(offset)
            }
            (None, Ok(low)) if offset.is_multiple_of(Doorbell::SIZE) => {
                self.half_doorbell = Some((offset, low));
                return false;
            }
            (Some((first, low)), Ok(high)) if offset == first + HALF => {
                doorbell.0.copy_from_slice([low, high].as_flattened());
                Some(first)
            }
            _ => None,
        };
        let shift = self.chip.state.roce.doorbell_shift;
        let place = start.and_then(|start| start.checked_sub(P5_DOORBELL_BASE));
        let Some(place) = place.filter(|place| place.is_multiple_of(1 << shift)) else {
            let length = bytes.len();
            violation!(
                self.chip.function,
                RegisterAccess,
                "{length} bytes of doorbell at {offset:#x}"
            );
            return false;
        };
        let rung = Rung { doorbell, page: (place >> shift) as u32 };
        self.ring(rung).is_ok() && rung.kind() == DoorbellKind::SQ
    }

    fn ring(&mut self, rung: Rung) -> Result<(), Rule> {
        use DoorbellKind as K;
        let chip = &mut self.chip;
        let is_p7 = chip.is_p7();
        let counts = !is_p7 || rung.doorbell.get(Doorbell::VALID);
        require!(chip.function, counts, RegisterAccess, "a doorbell that is not marked valid");
        let kind = if is_p7 && rung.kind() == K::NQ_MASK { K::NQ } else { rung.kind() };
        match (rung.doorbell.get(Doorbell::PATH), kind) {
            (_, K::NULL) => Ok(()),
            (DoorbellPath::ROCE | DoorbellPath::ETHERNET, K::NQ | K::NQ_ARM) => {
                rung.check_page(&mut chip.function, PRIVILEGED_PAGE)?;
                chip.state.notifications.ring(&mut chip.function, rung.doorbell)
            }
            (DoorbellPath::ETHERNET, K::SQ | K::SRQ | K::CQ | K::CQ_ARM_ALL) => {
                rung.check_page(&mut chip.function, PRIVILEGED_PAGE)?;
                chip.ring_ethernet(rung.doorbell)
            }
            (DoorbellPath::ROCE, K::SQ | K::RQ) => self.ring_qp(rung),
            (DoorbellPath::ROCE, K::SRQ | K::SRQ_ARM | K::SRQ_ARM_ENABLE) => chip.ring_srq(rung),
            (
                DoorbellPath::ROCE,
                K::CQ | K::CQ_ARM_SOLICITED | K::CQ_ARM_ALL | K::CQ_ARM_ENABLE | K::CQ_CUTOFF_ACK,
            ) => chip.ring_cq(rung),
            (path, kind) => {
                Err(violation!(chip.function, RegisterAccess, "a doorbell {kind:?} for {path:?}"))
            }
        }
    }
}
