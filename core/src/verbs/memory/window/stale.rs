//! The numbers of QPs that have gone, but that a window of type 2 may still be bound to.
//!
//! A card lets any QP of the window's domain use it if the number matches (IBTA 10.6.7.2.2). Such a
//! window is replaced, but not while another QP has one of its binds outstanding. Until then, its
//! domain gives no QP that number.

use crate::backend::{AnyQp, List, Lock, NewQp, QpSpec};
use crate::{Pd, Qpn, Result};

/// Each number, with the identity of its window.
pub(in crate::verbs) type StaleQpns = Lock<List<(Qpn, usize)>>;

impl Pd {
    pub(super) fn avoid_qpn(&self, qpn: Qpn, window: usize) -> Result<()> {
        let (device, stale) = (self.device(), self.stale_qpns());
        stale.lock(device.clock()).push(device.services().private, (qpn, window)).map(drop)
    }

    pub(super) fn allow_qpns_of(&self, window: usize) {
        self.stale_qpns().lock(self.device().clock()).retain(|stale| stale.1 != window);
    }

    /// Has the card create a QP with a number that no window of this domain is bound to.
    #[inline]
    pub(in crate::verbs) fn create_unbound_qp(&self, spec: &QpSpec) -> Result<NewQp> {
        // These stay alive until the end, so that the card has to choose another number.
        let (device, mut unfit) = (self.device(), List::default());
        loop {
            let new = device.control().create_qp(spec)?;
            let qpn = Qpn(new.object.id().number);
            if self.stale_qpns().lock(device.clock()).iter().all(|stale| stale.0 != qpn) {
                return unfit.iter().try_for_each(AnyQp::close).map(|()| new);
            }
            unfit.push(device.services().private, new.object)?;
        }
    }
}
