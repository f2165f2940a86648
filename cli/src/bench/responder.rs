//! The end that requests arrive at.

use anyhow::{Context, Error, Result};
use bareverbs::{
    Access, Cq, CqConfig, Endpoint, Exposed, QpAttributes, QpConfig, QueuePair, Remote,
};

use super::plan::{ATOMIC_BYTES, Op, Plan};
use crate::buffers::Buffers;
use crate::failure;
use crate::site::Site;
use crate::watch::Watch;

/// A send that finds no receive is tried again after 10 µs, the least that there is.
const RNR_TIMER: u8 = 1;

#[derive(Debug)]
pub struct Responder {
    pub endpoints: Vec<Endpoint>,
    op: Op,
    watch: Watch,
    /// A receive's identifier is its queue pair's index here.
    qps: Vec<QueuePair>,
    cq: Cq,
    memory: Exposed,
}

impl Responder {
    /// Makes an end that is connected to `peers`, and allows them nothing but the plan's operation.
    pub fn new(site: &Site<'_>, plan: Plan, peers: &[Endpoint]) -> Result<Self> {
        let (device, size, receives) = (site.device(), plan.largest as usize, plan.receives(site));
        let (exposed, access) = match plan.op {
            Op::Send => (0, Access::empty()),
            Op::Write => (size, Access::REMOTE_WRITE),
            Op::Read => (size, Access::REMOTE_READ),
            Op::Atomic => (0, Access::REMOTE_ATOMIC),
        };
        let pd = device.create_pd()?;
        let cq = device.create_cq(CqConfig::new(plan.qps * (receives + 1)).without_events())?;
        let config = site.place(QpConfig::reliable()).send_depth(1).recv_depth(receives);
        let memory = pd.expose(exposed.max(ATOMIC_BYTES as usize), access)?;
        let buffers = (plan.qps * receives) as usize;
        let mut pool =
            (plan.op == Op::Send).then(|| Buffers::new(&pd, buffers, size)).transpose()?;
        let (mut qps, mut endpoints) = (Vec::new(), Vec::new());
        for (index, peer) in (0..).zip(peers) {
            let mut qp = pd.create_qp(&cq, &cq, config)?;
            if let Some(pool) = &mut pool {
                for _ in 0..receives {
                    qp.post_recv(index, pool.take()?)?;
                }
            }
            endpoints.push(qp.endpoint()?);
            site.connect(&qp, peer, QpAttributes::new().rnr_timer(RNR_TIMER))?;
            qps.push(qp);
        }
        Ok(Self { endpoints, op: plan.op, watch: Watch::new(site), qps, cq, memory })
    }

    /// Where writes, reads and atomics go.
    pub fn target(&self) -> Remote {
        self.memory.remote()
    }

    pub fn takes_sends(&self) -> bool {
        self.op == Op::Send
    }

    /// Posts the receives that have been used again.
    pub fn refill(&mut self) -> Result<()> {
        while let Some(done) = self.cq.poll()? {
            done.check()?;
            let index = done.id();
            let buf = done.into_buf().context("a receive came back without its buffer")?;
            self.qps[index as usize].post_recv(index, buf)?;
        }
        Ok(())
    }

    /// What failed on this end, other than by a flush.
    pub fn first_error(&mut self) -> Option<Error> {
        let failed = failure::first_failed(&mut self.cq).and_then(|done| done.check().err());
        failed.map(Error::from).or_else(|| self.watch.await_alarm())
    }
}
