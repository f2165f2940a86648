//! The end that requests arrive at.

use anyhow::{Context, Result};
use bareverbs::{
    Access, Cq, CqConfig, Endpoint, Exposed, QpAttributes, QpConfig, QueuePair, Remote,
};

use super::{ATOMIC_BYTES, Op, Plan};
use crate::site::Site;

/// A send that finds no receive is tried again after 10 µs, the least that there is.
const RNR_TIMER: u8 = 1;

#[derive(Debug)]
pub struct Responder {
    pub endpoint: Endpoint,
    qp: QueuePair,
    cq: Cq,
    memory: Exposed,
}

impl Responder {
    /// Makes an end that is connected to `peer`, and allows it nothing but the plan's operation.
    pub fn new(site: &Site<'_>, plan: Plan, peer: &Endpoint) -> Result<Self> {
        let (device, size) = (site.device(), plan.largest as usize);
        let (receives, exposed, access) = match plan.op {
            // Twice the sender's depth, so that half are posted while the others are being polled.
            Op::Send => (plan.tx_depth.saturating_mul(2), 0, Access::empty()),
            Op::Write => (1, size, Access::REMOTE_WRITE),
            Op::Read => (1, size, Access::REMOTE_READ),
            Op::Atomic => (1, 0, Access::REMOTE_ATOMIC),
        };
        let receives = receives.min(device.info().limits.queue_depth);
        let pd = device.create_pd()?;
        let cq = device.create_cq(CqConfig::new(receives + 1).without_events())?;
        let config = site.place(QpConfig::reliable()).send_depth(1).recv_depth(receives);
        let mut qp = pd.create_qp(&cq, &cq, config)?;
        let memory = pd.expose(exposed.max(ATOMIC_BYTES as usize), access)?;
        if plan.op == Op::Send {
            let mut pool = pd.create_pool(receives as usize, size)?;
            for _ in 0..receives {
                qp.post_recv(0, pool.take()?)?;
            }
        }
        let endpoint = qp.endpoint()?;
        site.connect(&qp, peer, QpAttributes::new().rnr_timer(RNR_TIMER))?;
        Ok(Self { endpoint, qp, cq, memory })
    }

    /// Where writes, reads and atomics go.
    pub fn target(&self) -> Remote {
        self.memory.remote()
    }

    /// Posts the receives that have been used again.
    pub fn refill(&mut self) -> Result<()> {
        while let Some(done) = self.cq.poll()? {
            let buf =
                done.success()?.into_buf().context("a receive came back without its buffer")?;
            self.qp.post_recv(0, buf)?;
        }
        Ok(())
    }
}
