//! Getting back the shared receive that Soft-RoCE keeps when a QP stops in mid-message.
//!
//! The kernel takes a WQE from the SRQ at a message's first packet, and neither the error state nor
//! a reset completes it (`flush_recv_queue` in rxe_resp.c). But the QP remembers it, and completes
//! it at the next request that it has to refuse (`do_complete`). So the QP is connected to a scratch
//! QP on its own port for a moment, and is sent a write that it may not take.
//!
//! Linux 6.1 does complete it in the error state, but from a tasklet, and a reset that overtakes the
//! tasklet forgets it for good (`RESPST_RESET`). So the reset waits for that tasklet first.

use core::time::Duration;

use super::QpCore;
use crate::backend::Deadline;
use crate::families::Quirks;
use crate::raw::{Cq, QueuePair};
use crate::{
    Access, CqConfig, Gather, Psn, QpAttributes, QpConfig, QpState, Remote, Request, Result, Rkey,
    Scatter,
};

/// How long the kernel may take to pass one packet to itself.
const TIMEOUT: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_micros(50);

/// A QP may hold a shared receive, after a connection from the local GID with this index.
#[must_use]
pub(super) struct Stranded(Option<u16>);

impl Stranded {
    /// Gets `qp` ready for its reset, and returns what that may leave.
    pub fn by(qp: &QpCore) -> Self {
        let may_strand = qp.srq.is_some() && qp.pd.device().info().family.strands_receives();
        let gid_index = if may_strand { qp.machine.gid_index() } else { None };
        Self(gid_index.inspect(|_| _ = qp.await_flush()))
    }

    /// Has the kernel complete that receive, as a failure. The QP is reset before and after.
    ///
    /// It takes a port that is up. Without one the receive stays out until its SRQ is dropped.
    /// It returns false if there was nothing to try.
    pub fn complete(self, qp: &QpCore) -> bool {
        // The constant keeps a second, raw QP out of programs that have no such family.
        self.0
            .filter(|_| Quirks::ANY.strands_receives)
            .inspect(|&gid_index| _ = qp.refuse_a_write(gid_index))
            .is_some()
    }
}

impl QpCore {
    fn scratch_qp(&self, config: QpConfig) -> Result<(QueuePair, Cq)> {
        let cq = Cq::new(self.pd.device(), CqConfig::new(2).without_events())?;
        let qp = self.pd.create_qp(&cq, &cq, config.depth(1).port(self.machine.home.port))?;
        Ok((qp, cq))
    }

    /// Fails the QP, and waits until the kernel has acted on that. Nothing shows when it has, but
    /// tasklets run in order, so a scratch QP that fails after it is flushed after it.
    fn await_flush(&self) -> Result<()> {
        let (mut scratch, mut cq) = self.scratch_qp(QpConfig::reliable())?;
        // SAFETY: the receive names no memory.
        unsafe { scratch.post_recv(0, Scatter::none()) }?;
        self.machine.modify(&self.queues, QpState::Error, &QpAttributes::new())?;
        scratch.modify(QpState::Error, &QpAttributes::new())?;
        let deadline = Deadline::after(self.pd.device().clock(), TIMEOUT);
        deadline.wait_for("a flush", INTERVAL, || cq.poll()).map(drop)
    }

    fn refuse_a_write(&self, gid_index: u16) -> Result<()> {
        let (device, port) = (self.pd.device(), self.machine.home.port);
        // That address may have gone since.
        let (config, has_gid) = (QpConfig::reliable(), device.gid(port, gid_index)?.is_some());
        let (mut scratch, _cq) =
            self.scratch_qp(if has_gid { config.gid_index(gid_index) } else { config })?;
        let near = scratch.endpoint()?;
        // The scratch QP hears no refusal and never gives up, since the kernel would log either.
        let (none, qpn) = (QpAttributes::new(), self.machine.qpn());
        scratch.connect_with(&crate::Endpoint { qpn, psn: Psn(0), ..near }, &none.timeout(0))?;

        let closed = none.port(port).pkey_index(0).access(Access::empty());
        let connected = none
            .path(scratch.path_to(&near)?)
            .mtu(near.mtu)
            .remote_qpn(qpn)
            .recv_psn(near.psn)
            .reads_in(0)
            .rnr_timer(0);
        let mut provoke = || {
            self.machine.modify(&[], QpState::Init, &closed)?;
            self.machine.modify(&[], QpState::ReadyToReceive, &connected)?;
            let nowhere = Remote { address: 0, rkey: Rkey(0) };
            // SAFETY: the request names no memory.
            unsafe { scratch.post_send(Request::write(Gather::none(), nowhere)) }?;
            // The kernel completes the receive before it fails the QP.
            Deadline::after(device.clock(), TIMEOUT).wait_for("a refusal", INTERVAL, || {
                Ok((self.machine.object.state()? == QpState::Error).then_some(()))
            })
        };
        let outcome = provoke();
        self.machine.modify(&[], QpState::Reset, &none).and(outcome)
    }
}
