//! The numbers of QPs that have gone, but that a window of type 2 may still be bound to.
//!
//! A card lets any QP of the window's domain use it if the number matches (IBTA 10.6.7.2.2). Such a
//! window is replaced, but not while another QP has one of its binds outstanding. Until then, its
//! domain gives no QP that number.

use crate::backend::{AnyQp, List, NewQp, QpSpec};
use crate::{Pd, Qpn, Result};

#[derive(Default)]
pub(in crate::verbs) struct StaleQpns {
    /// Each number, with the identity of its window.
    numbers: List<(Qpn, usize)>,
    /// Set with the first number, so that only programs that have windows link the code.
    renumber: Option<Renumber>,
}

type Renumber = fn(&Pd, &QpSpec, &mut NewQp) -> Result<()>;

impl Pd {
    pub(super) fn avoid_qpn(&self, qpn: Qpn, window: usize) -> Result<()> {
        let mut stale = self.stale_qpns();
        stale.renumber = Some(Self::renumber);
        stale.numbers.push(self.device().services().private, (qpn, window)).map(drop)
    }

    pub(super) fn allow_qpns_of(&self, window: usize) {
        self.stale_qpns().numbers.retain(|stale| stale.1 != window);
    }

    /// Has the card create a QP with a number that no window of this domain is bound to.
    #[inline]
    pub(in crate::verbs) fn create_unbound_qp(&self, spec: &QpSpec) -> Result<NewQp> {
        let mut made = self.device().control().create_qp(spec);
        let renumber = self.stale_qpns().renumber;
        if let (Ok(new), Some(renumber)) = (&mut made, renumber) {
            renumber(self, spec, new)?;
        }
        made
    }

    fn renumber(&self, spec: &QpSpec, new: &mut NewQp) -> Result<()> {
        // These stay alive until the end, so that the card has to choose another number.
        let (device, mut unfit) = (self.device(), List::default());
        let is_stale = |qpn| self.stale_qpns().numbers.iter().any(|stale| stale.0 == qpn);
        while is_stale(Qpn(new.object.id().number)) {
            let old = core::mem::replace(new, device.control().create_qp(spec)?);
            unfit.push(device.services().private, old.object)?;
        }
        unfit.iter().try_for_each(AnyQp::close)
    }
}
