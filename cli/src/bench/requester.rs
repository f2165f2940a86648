//! The end that posts requests and times them.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bareverbs::{
    Cq, CqConfig, Endpoint, Gather, Mtu, Pool, QpAttributes, QpConfig, QueuePair, Remote, Request,
    Rkey,
};
use hdrhistogram::Histogram;

use super::report::Row;
use super::responder::Responder;
use super::{Op, Plan};
use crate::link::Link;
use crate::site::Site;
use crate::watch::Watch;

/// Sends and writes of up to this many bytes go inside their descriptors.
const INLINE: [u8; 64] = [0; 64];
/// The significant digits of a latency.
const DIGITS: u8 = 3;

#[derive(Debug)]
pub struct Requester {
    pub plan: Plan,
    /// Once it is connected, the MTU here is the path's.
    pub endpoint: Endpoint,
    pub watch: Watch,
    qp: QueuePair,
    cq: Cq,
    pool: Pool,
    target: Remote,
}

impl Requester {
    pub fn new(site: &Site<'_>, plan: Plan, mtu: Mtu) -> Result<Self> {
        let pd = site.device().create_pd()?;
        let cq = site.device().create_cq(CqConfig::new(plan.tx_depth + 1).without_events())?;
        let config = site.place(QpConfig::reliable()).send_depth(plan.tx_depth).recv_depth(1);
        let qp =
            pd.create_qp(&cq, &cq, config.inline_bytes(INLINE.len() as u32).low_latency(true))?;
        let pool = pd.create_pool(plan.tx_depth as usize, plan.largest as usize);
        let pool = pool.context("cannot register the buffers; lower --size or --tx-depth")?;
        let mut endpoint = qp.endpoint()?;
        endpoint.mtu = mtu;
        let (watch, target) = (Watch::new(site), Remote { address: 0, rkey: Rkey(0) });
        Ok(Self { plan, endpoint, watch, qp, cq, pool, target })
    }

    pub fn connect(&mut self, site: &Site<'_>, peer: &Endpoint, target: Remote) -> Result<()> {
        (self.endpoint.mtu, self.target) = (self.endpoint.mtu.min(peer.mtu), target);
        site.connect(&self.qp, peer, QpAttributes::new().mtu(self.endpoint.mtu))
    }

    /// How many requests [`measure`](Self::measure) reports as progress.
    pub fn requests_per_size(&self) -> u64 {
        2 * u64::from(self.plan.iters)
    }

    /// Times one request at a time, and then a stream of them. `local` is the responder if it is
    /// in this process, and `progress` hears how many more requests have completed.
    pub fn measure(
        &mut self,
        size: u32,
        mut local: Option<&mut Responder>,
        progress: &mut impl FnMut(u32, Option<&mut Link>) -> Result<()>,
    ) -> Result<Row> {
        let Plan { iters, tx_depth, .. } = self.plan;
        // The card caches what the first request makes it fetch, so that one is not timed.
        self.post(size, 1)?;
        self.complete(size, &mut local)?;

        let mut nanoseconds = Histogram::<u64>::new(DIGITS)?;
        for _ in 0..iters {
            let start = Instant::now();
            self.post(size, 1)?;
            self.complete(size, &mut local)?;
            nanoseconds.record(start.elapsed().as_nanos().try_into()?)?;
            progress(1, self.watch.link.as_mut())?;
        }

        // Half a queue is posted with one doorbell while the other half runs.
        let (batch, start) = (tx_depth.div_ceil(2), Instant::now());
        let (mut posted, mut completed) = (0, 0);
        while completed < iters {
            let count = (tx_depth - (posted - completed)).min(iters - posted);
            self.post(size, count)?;
            posted += count;
            let count = batch.min(posted - completed);
            (0..count).try_for_each(|_| self.complete(size, &mut local))?;
            completed += count;
            progress(count, self.watch.link.as_mut())?;
        }
        Ok(Row::new(size, iters, start.elapsed(), &nanoseconds))
    }

    fn post(&mut self, size: u32, count: u32) -> Result<()> {
        let Self { qp, pool, target, plan, .. } = self;
        let (size, target) = (size as usize, *target);
        let mut buffer = || pool.take().and_then(|mut buf| buf.set_len(size).map(|()| buf));
        let mut request = || -> bareverbs::Result<Request<'static>> {
            let mut data = || match INLINE.get(..size) {
                Some(bytes) => Ok(Gather::from(bytes)),
                None => buffer().map(Gather::from),
            };
            Ok(match plan.op {
                Op::Send => Request::send(data()?),
                Op::Write => Request::write(data()?, target),
                Op::Read => Request::read(buffer()?, target),
                Op::Atomic => Request::fetch_add(buffer()?, target, 1),
            })
        };
        if count == 1 {
            return Ok(qp.post_send(request()?)?);
        }
        let mut outcome = Ok(());
        let requests =
            (0..count).map_while(|_| request().map_err(|error| outcome = Err(error)).ok());
        qp.post_sends(requests.map(|request| request.signaled(false)))?;
        Ok(outcome?)
    }

    /// Waits for the oldest request.
    fn complete(&mut self, size: u32, local: &mut Option<&mut Responder>) -> Result<()> {
        let done = self.watch.spin("a request to complete", || {
            if let Some(responder) = local.as_mut().filter(|_| self.plan.op == Op::Send) {
                responder.refill()?;
            }
            Ok(self.cq.poll()?)
        })?;
        done.check()?;
        ensure!(done.bytes() == size, "a request moved {} bytes, not {size}", done.bytes());
        Ok(())
    }
}
