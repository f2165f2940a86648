//! The end that posts requests and times them.

use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use bareverbs::{
    Cq, CqConfig, Endpoint, Gather, Mtu, QpAttributes, QpConfig, QueuePair, Remote, Request, Rkey,
};
use hdrhistogram::Histogram;

use super::Args;
use super::args::Timing;
use super::plan::{Op, Plan};
use super::progress::Progress;
use super::report::Row;
use super::responder::Responder;
use crate::buffers::Buffers;
use crate::failure;
use crate::site::Site;
use crate::watch::Watch;

/// Sends and writes of up to this many bytes go inside their descriptors.
const INLINE: [u8; 64] = [0; 64];
/// The significant digits of a latency.
const DIGITS: u8 = 3;

#[derive(Debug)]
pub struct Requester {
    /// Once it is connected, this is the path's.
    pub mtu: Mtu,
    pub endpoints: Vec<Endpoint>,
    pub watch: Watch,
    plan: Plan,
    timing: Option<Timing>,
    /// A request's identifier is its queue pair's index here.
    qps: Vec<QueuePair>,
    cq: Cq,
    pool: Buffers,
    target: Remote,
}

/// How far one queue pair's stream has come.
#[derive(Clone, Copy, Debug)]
struct Lane {
    unposted: u64,
    in_flight: u32,
}

/// A moment of a stream.
#[derive(Clone, Copy, Debug)]
struct Mark {
    completed: u64,
    elapsed: Duration,
}

impl Requester {
    pub fn new(site: &Site<'_>, args: &Args, plan: Plan) -> Result<Self> {
        let mtu = args.mtu.unwrap_or(site.port.active_mtu);
        site.check_mtu(mtu)?;
        let pd = site.device().create_pd()?;
        let capacity = plan.qps * (plan.tx_depth + 1);
        let cq = site.device().create_cq(CqConfig::new(capacity).without_events())?;
        let config = site.place(QpConfig::reliable()).send_depth(plan.tx_depth).recv_depth(1);
        let config = config.inline_bytes(INLINE.len() as u32).low_latency(true);
        let qps: Vec<QueuePair> =
            (0..plan.qps).map(|_| pd.create_qp(&cq, &cq, config)).collect::<Result<_, _>>()?;
        let pool = Buffers::new(&pd, (plan.qps * plan.tx_depth) as usize, plan.largest as usize);
        let pool = pool.context("cannot register the buffers; lower --size, --tx-depth or --qp")?;
        let mut endpoints = qps.iter().map(|qp| qp.endpoint()).collect::<Result<Vec<_>, _>>()?;
        endpoints.iter_mut().for_each(|endpoint| endpoint.mtu = mtu);
        let (watch, target) = (Watch::new(site), Remote { address: 0, rkey: Rkey(0) });
        Ok(Self { mtu, endpoints, watch, plan, timing: args.timing(), qps, cq, pool, target })
    }

    pub fn connect(&mut self, site: &Site<'_>, peers: &[Endpoint], target: Remote) -> Result<()> {
        self.mtu = peers.iter().fold(self.mtu, |mtu, peer| mtu.min(peer.mtu));
        self.target = target;
        let chosen = QpAttributes::new().mtu(self.mtu);
        self.qps.iter().zip(peers).try_for_each(|(qp, peer)| site.connect(qp, peer, chosen))
    }

    /// What failed on this end, other than by a flush.
    pub fn first_error(&mut self) -> Option<Error> {
        let failed = failure::first_failed(&mut self.cq).and_then(|done| done.check().err());
        failed.map(Error::from).or_else(|| self.watch.await_alarm())
    }

    /// Times one request at a time, and then a stream of them. `local` is the responder if it is
    /// in this process.
    pub fn measure(
        &mut self,
        size: u32,
        mut local: Option<&mut Responder>,
        progress: &mut Progress,
    ) -> Result<Row> {
        // The card caches what a first request makes it fetch, so those are not timed.
        for index in 0..self.qps.len() {
            self.post(index, size, 1)?;
            self.complete(size, &mut local)?;
            progress.note(0.0, self.watch.link.as_mut())?;
        }
        let nanoseconds = self.time_singles(size, &mut local, progress)?;
        let Mark { completed, elapsed } = self.time_stream(size, &mut local, progress)?;
        Ok(Row::new(size, self.plan.tx_depth, completed, elapsed, &nanoseconds))
    }

    fn time_singles(
        &mut self,
        size: u32,
        local: &mut Option<&mut Responder>,
        progress: &mut Progress,
    ) -> Result<Histogram<u64>> {
        let (mut nanoseconds, begun) = (Histogram::new(DIGITS)?, Instant::now());
        for (done, index) in (1..=self.plan.iters).zip((0..self.qps.len()).cycle()) {
            let start = Instant::now();
            self.post(index, size, 1)?;
            self.complete(size, local)?;
            nanoseconds.record(start.elapsed().as_nanos().try_into()?)?;
            let share = f64::from(done) / f64::from(self.plan.iters);
            progress.note(share / 2.0, self.watch.link.as_mut())?;
            if self.timing.is_some_and(|timing| begun.elapsed() > timing.duration / 10) {
                break;
            }
        }
        Ok(nanoseconds)
    }

    /// Gives how many requests completed in the part that is measured, and how long that took.
    fn time_stream(
        &mut self,
        size: u32,
        local: &mut Option<&mut Responder>,
        progress: &mut Progress,
    ) -> Result<Mark> {
        let Plan { iters, tx_depth, qps, .. } = self.plan;
        let unposted = if self.timing.is_some() { u64::MAX } else { iters.into() };
        let mut lanes = vec![Lane { unposted, in_flight: 0 }; self.qps.len()];
        let (batch, total) = (tx_depth.div_ceil(2), u64::from(iters) * u64::from(qps));
        let (mut completed, mut in_flight, start) = (0, 0, Instant::now());
        let (mut from, mut to) = (Mark { completed, elapsed: Duration::ZERO }, None);
        for (index, lane) in lanes.iter_mut().enumerate() {
            in_flight += self.fill(index, lane, size)?;
        }
        while in_flight != 0 {
            let index = self.complete(size, local)?;
            let lane = &mut lanes[index];
            (completed, in_flight, lane.in_flight) =
                (completed + 1, in_flight - 1, lane.in_flight - 1);
            // Half a queue is posted with one doorbell while the other half runs.
            if tx_depth - lane.in_flight < batch {
                continue;
            }
            let mut share = completed as f64 / total as f64;
            if let Some(Timing { duration, margin }) = self.timing {
                let now = Mark { completed, elapsed: start.elapsed() };
                if now.elapsed <= margin {
                    from = now;
                } else if now.elapsed >= duration - margin {
                    to.get_or_insert(now);
                }
                if now.elapsed >= duration {
                    lane.unposted = 0;
                }
                share = now.elapsed.div_duration_f64(duration).min(1.0);
            }
            in_flight += self.fill(index, lane, size)?;
            progress.note(0.5 + share / 2.0, self.watch.link.as_mut())?;
        }
        let to = to.unwrap_or(Mark { completed, elapsed: start.elapsed() });
        Ok(Mark { completed: to.completed - from.completed, elapsed: to.elapsed - from.elapsed })
    }

    /// Posts as much as a queue pair has room for, and says how much that was.
    fn fill(&mut self, index: usize, lane: &mut Lane, size: u32) -> Result<u32> {
        let count = lane.unposted.min((self.plan.tx_depth - lane.in_flight).into()) as u32;
        (lane.unposted, lane.in_flight) =
            (lane.unposted - u64::from(count), lane.in_flight + count);
        self.post(index, size, count).map(|()| count)
    }

    fn post(&mut self, index: usize, size: u32, count: u32) -> Result<()> {
        let Self { qps, pool, target, plan, .. } = self;
        let (qp, size, target) = (&mut qps[index], size as usize, *target);
        let mut buffer = || pool.take().and_then(|mut buf| buf.set_len(size).map(|()| buf));
        let mut request = || -> bareverbs::Result<Request<'static>> {
            let mut data = || match INLINE.get(..size) {
                Some(bytes) => Ok(Gather::from(bytes)),
                None => buffer().map(Gather::from),
            };
            let request = match plan.op {
                Op::Send => Request::send(data()?),
                Op::Write => Request::write(data()?, target),
                Op::Read => Request::read(buffer()?, target),
                Op::Atomic => Request::fetch_add(buffer()?, target, 1),
            };
            Ok(request.id(index as u64))
        };
        match count {
            0 => return Ok(()),
            1 => return Ok(qp.post_send(request()?)?),
            _ => {}
        }
        let mut outcome = Ok(());
        let requests =
            (0..count).map_while(|_| request().map_err(|error| outcome = Err(error)).ok());
        qp.post_sends(requests.map(|it| it.signaled(false)))?;
        Ok(outcome?)
    }

    /// Waits for a request, and gives its queue pair's index.
    fn complete(&mut self, size: u32, local: &mut Option<&mut Responder>) -> Result<usize> {
        let done = self.watch.spin("a request to complete", || {
            if let Some(responder) = local.as_mut().filter(|it| it.takes_sends()) {
                responder.refill()?;
            }
            Ok(self.cq.poll()?)
        })?;
        done.check()?;
        ensure!(done.bytes() == size, "a request moved {} bytes, not {size}", done.bytes());
        Ok(done.id() as usize)
    }
}
