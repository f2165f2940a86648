//! One end of a ping-pong: it sends a message, or receives and checks one.

use anyhow::{Context, Error, Result, anyhow, ensure};
use bareverbs::{Completion, Cq, CqConfig, Gid, LinkLayer, Mtu, Notify, Status};

use super::address::Address;
use super::handshake::Peer;
use super::payload::{self, Leg};
use super::queues::Queues;
use super::{Plan, Terms};
use crate::buffers::Buffers;
use crate::failure;
use crate::site::Site;
use crate::watch::Watch;

const SAME_SIZE: &str = "give both ends the same --size";

#[derive(Debug)]
pub struct End<'a> {
    pub plan: Plan,
    pub address: Address,
    pub watch: Watch,
    /// How many messages had all their bytes checked.
    pub verified: u32,
    site: &'a Site<'a>,
    peer: Peer,
    queues: Queues,
    sends: Cq,
    receives: Cq,
    /// Holds the one buffer that is not waiting for a message.
    pool: Buffers,
    expected: Vec<u8>,
}

impl<'a> End<'a> {
    /// Creates the queues, and posts every receive.
    pub fn new(site: &'a Site<'a>, plan: Plan) -> Result<Self> {
        let create_cq = |capacity| -> Result<Cq> {
            let config = CqConfig::new(capacity);
            let mut cq = site.device().create_cq(if plan.events {
                config
            } else {
                config.without_events()
            })?;
            if plan.events {
                cq.arm(Notify::Any)?;
            }
            Ok(cq)
        };
        let (sends, receives) = (create_cq(1)?, create_cq(plan.rx_depth)?);
        let (pd, size) = (site.device().create_pd()?, plan.terms.size as usize);
        let mut queues = Queues::new(site, &pd, [&sends, &receives], plan)?;
        let address = queues.address(site)?;
        let pool = Buffers::new(&pd, plan.rx_depth as usize + 1, size);
        let mut pool = pool.context("cannot register the buffers; lower --size or --rx-depth")?;
        for _ in 0..plan.rx_depth {
            queues.offer(pool.take()?)?;
        }
        let (watch, peer, expected) = (Watch::new(site), Peer::Stock, vec![0; size]);
        Ok(Self {
            plan,
            address,
            watch,
            verified: 0,
            site,
            peer,
            queues,
            sends,
            receives,
            pool,
            expected,
        })
    }

    pub fn connect(&mut self, theirs: &Address, peer: Peer) -> Result<()> {
        ensure!(
            self.site.port.link_layer != LinkLayer::Ethernet
                || theirs.endpoint.gid != Gid::default(),
            "the peer sent no GID, which Ethernet needs; start it with -g and a GID's index"
        );
        self.peer = peer;
        self.queues.connect(self.site, self.plan, &self.address, theirs)
    }

    /// Sends a message. A stock peer gets zeros, which is what its own check looks for.
    pub fn send(&mut self, leg: Leg, round: u32) -> Result<()> {
        match self.peer {
            Peer::Bareverbs => self.send_with(|bytes| payload::fill(bytes, leg, round)),
            Peer::Stock => self.send_with(|_| {}),
        }
    }

    /// Sends what `fill` writes, and waits until the card is done with it.
    pub fn send_with(&mut self, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut buf = self.pool.take()?;
        fill(&mut buf);
        self.queues.send(buf)?;
        Ok(next(&mut self.watch, &mut self.sends, self.plan, "a send to complete")?.check()?)
    }

    /// Waits for a message, checks it, and posts its buffer again.
    pub fn receive(&mut self, leg: Leg, round: u32) -> Result<()> {
        let done = next(&mut self.watch, &mut self.receives, self.plan, "the peer's message")?;
        let size = self.plan.terms.size;
        self.check_receive(&done)?;
        ensure!(
            done.bytes() == size,
            "the peer sent {} bytes, not {size}; {SAME_SIZE}",
            done.bytes()
        );
        let buf = done.into_buf().context("a receive came back without its buffer")?;
        if self.peer == Peer::Bareverbs {
            payload::fill(&mut self.expected, leg, round);
            payload::compare(&buf, &self.expected)?;
            self.verified += 1;
        }
        self.queues.offer(buf)
    }

    fn check_receive(&self, done: &Completion) -> Result<()> {
        let size = self.plan.terms.size;
        ensure!(done.status() != Status::LocalLength, "the peer sent over {size} bytes");
        Ok(done.check()?)
    }

    /// What failed on this end, other than by a flush.
    pub fn first_error(&mut self) -> Option<Error> {
        let receive = failure::first_failed(&mut self.receives);
        (receive.and_then(|done| self.check_receive(&done).err()))
            .or_else(|| Some(failure::first_failed(&mut self.sends)?.check().err()?.into()))
            .or_else(|| self.watch.await_alarm())
    }

    /// Adds the likely cause to a failure of the first round trip with a stock peer, whose
    /// handshake tells neither its size nor its MTU.
    pub fn advise(&self, error: Error) -> Error {
        let Terms { size, mtu, .. } = self.plan.terms;
        let is_gone = error.downcast_ref() == Some(&bareverbs::Error::DeviceGone);
        if self.peer != Peer::Stock || is_gone || error.to_string().contains(SAME_SIZE) {
            return error;
        }
        // A message that fits the smallest MTU is one packet under any.
        match mtu.filter(|_| size > Mtu::B256.bytes()) {
            Some(mtu) => anyhow!(
                "{error:#}; give both ends the same MTU and size: this end has --mtu {mtu} --size \
                 {size}, and a stock peer takes them as -m and -s"
            ),
            None => anyhow!("{error:#}; {SAME_SIZE}: this end has --size {size}"),
        }
    }
}

fn next(watch: &mut Watch, cq: &mut Cq, plan: Plan, what: &str) -> Result<Completion> {
    if plan.events { watch.sleep(what, cq) } else { watch.spin(what, || Ok(cq.poll()?)) }
}
