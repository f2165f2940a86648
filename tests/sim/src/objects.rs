//! Creating, resizing, resetting and destroying queues under traffic.

use std::time::Duration;

use bareverbs::{Access, Cq, Error, Features, Mtu, Psn, QpAttributes, SrqConfig};

use crate::faults::Wrecked;
use crate::handles::Pane;
use crate::ledger::{Flow, TARGET};
use crate::memory::Memory;
use crate::node::{CQS, Queue, SharedQueue};
use crate::queues::{Kind, Qp, Shape, Shared};
use crate::say;
use crate::world::{End, Link, World};

const MOST_LINKS: usize = 6;
/// No packet stays in the switch for longer.
const PACKET_LIFE: Duration = Duration::from_millis(2);

impl<L: Memory> World<'_, L> {
    fn some_kind(&mut self) -> Kind {
        let features = self.nodes[0].pd.device().info().features;
        match self.random.u32(..7) {
            0 if features.contains(Features::UNRELIABLE) => Kind::Uc,
            1 if features.contains(Features::XRC) => Kind::Xrc,
            2 => Kind::Ud,
            _ => Kind::Rc,
        }
    }

    /// Most queues are short, and a few pass what one doorbell can count.
    fn some_depth(&mut self) -> u32 {
        let depths = [1..4, 1..10, 1..10, 1..34][self.random.usize(..4)].clone();
        if self.one_in(40) { self.random.u32(250..300) } else { self.random.u32(depths) }
    }

    /// The room that an end needs in each of its completion queues, apart from a shared queue's.
    fn room_of(end: &End<L>) -> [(usize, u32); 2] {
        [0, 1].map(|half| (end.cqs[half], end.shape.depths[half]))
    }

    /// The entries that may be due in a completion queue. It is what the safe level reserves.
    fn reserved(&self, side: usize, cq: usize) -> u32 {
        let node = &self.nodes[side];
        let ends = || self.links.iter().map(|link| &link.ends[side]).filter(|end| end.qp.is_some());
        let own = ends().map(Self::room_of);
        let shared = node.shared.iter().enumerate().filter_map(|(slot, shared)| {
            let is_here = |end: &End<L>| end.shared == Some(slot) && end.cqs[1] == cq;
            shared.as_ref().filter(|it| it.cq == Some(cq) || ends().any(is_here)).map(|it| it.depth)
        });
        own.flatten().filter(|room| room.0 == cq).map(|room| room.1).chain(shared).sum()
    }

    /// Whether a request that completes on one of these CQs may be all that keeps a handle alive. A
    /// resize, a drain and a close read the whole ring, and so end the requests of every QP on it.
    fn keep_handles(&self, side: usize, cqs: &[usize]) -> bool {
        let mut ends = self.links.iter().map(|link| &link.ends[side]);
        ends.any(|end| end.keeps_handles && cqs.contains(&end.cqs[0]))
    }

    fn resize_to(&mut self, side: usize, cq: usize, capacity: u32) -> Result<(), Wrecked> {
        say!(self, "node {side} queue {cq}: resize to {capacity}");
        let may_free = self.keep_handles(side, &[cq]);
        let queue = &mut self.nodes[side].queues[cq].cq;
        // Some cards end a failed queue pair with an entry of its own, which has to be kept too.
        let most = u64::from(capacity) + self.links.len() as u64;
        let resize = || match queue.resize(capacity) {
            Err(Error::TooSmall { limit, .. }) if limit <= most => queue.resize(limit as u32),
            outcome => outcome,
        };
        self.weather.freeing(may_free, |weather| weather.attempt(self.counts, resize))?;
        assert!(queue.capacity() >= capacity);
        self.counts.add("resizes", 1);
        Ok(())
    }

    /// Grows a completion queue to just what `more` entries need.
    fn make_room(&mut self, side: usize, cq: usize, more: u32) -> Result<(), Wrecked> {
        let needed = self.reserved(side, cq) + more;
        match needed > self.nodes[side].queues[cq].cq.capacity() {
            true => self.resize_to(side, cq, needed),
            false => Ok(()),
        }
    }

    pub fn resize(&mut self) -> Result<(), Wrecked> {
        let (side, cq) = self.some_cq();
        let spare = [0, 0, 1, 30, 500][self.random.usize(..5)];
        self.resize_to(side, cq, self.reserved(side, cq).max(1) + spare)
    }

    /// Replaces a completion queue that nothing uses.
    pub fn replace_cq(&mut self) -> Result<(), Wrecked> {
        let (side, cq) = self.some_cq();
        let node = &mut self.nodes[side];
        let is_used = self.links.iter().any(|link| link.ends[side].cqs.contains(&cq))
            || node.shared.iter().flatten().any(|shared| shared.cq == Some(cq));
        if !is_used {
            say!(self, "node {side} queue {cq}: replace");
            let new = self.weather.attempt(self.counts, || Cq::new(node.pd.device(), 1.into()))?;
            let new = Queue { cq: new, armed: None };
            self.weather.discard(std::mem::replace(&mut node.queues[cq], new));
        }
        Ok(())
    }

    fn add_shared(&mut self, side: usize, slot: usize, kind: Kind) -> Result<(), Wrecked> {
        let (depth, cq) = (self.some_depth(), self.random.usize(..CQS));
        let sges = if depth > 100 { 1 } else { self.random.u32(1..=3) };
        say!(self, "node {side}: shared queue {slot} for {kind:?}, of {depth} by {sges}");
        if kind == Kind::Xrc {
            self.make_room(side, cq, depth)?;
        }
        let (node, config) = (&mut self.nodes[side], SrqConfig::new(depth).sges(sges));
        let create = || Shared::new(kind, &node.pd, &node.queues[cq].cq, config);
        let (srq, cq) =
            (self.weather.attempt(self.counts, create)?, (kind == Kind::Xrc).then_some(cq));
        let inboxes = Default::default();
        node.shared[slot] =
            Some(SharedQueue { srq, kind, depth, sges, cq, inboxes, is_exact: true });
        Ok(())
    }

    /// Destroys a shared queue and its links, and first checks that it has lost no place.
    pub fn remove_shared(&mut self, side: usize, slot: usize) -> Result<(), Wrecked> {
        let Some(kind) = self.nodes[side].shared[slot].as_ref().map(|it| it.kind) else {
            return Ok(());
        };
        say!(self, "node {side}: remove shared queue {slot}");
        self.remove_links(|link| link.ends[side].shared == Some(slot));
        if kind.is_reliable() && !self.weather.is_wrecked() {
            let mut shared = [None; 2];
            shared[side] = Some(slot);
            let link = self.create_link(kind, shared)?;
            self.audit_shared(link, side)?;
            self.remove_link(link);
        }
        let SharedQueue { srq, inboxes, .. } = self.nodes[side].shared[slot].take().unwrap();
        self.weather.discard(srq);
        inboxes.into_iter().for_each(|(_, loan)| self.nodes[side].stock.release(loan));
        Ok(())
    }

    pub fn replace_shared(&mut self) -> Result<(), Wrecked> {
        let (side, slot, kind) = (self.random.usize(..2), self.random.usize(..2), self.some_kind());
        if self.nodes[side].shared[slot].is_some() && !self.one_in(3) {
            return Ok(());
        }
        self.remove_shared(side, slot)?;
        self.add_shared(side, slot, kind)
    }

    fn create_end(
        &mut self,
        kind: Kind,
        side: usize,
        shared: Option<usize>,
    ) -> Result<End<L>, Wrecked> {
        let mut depths = [self.some_depth(), self.some_depth()];
        let sges = depths.map(|depth| if depth > 100 { 1 } else { self.random.u32(1..=3) });
        let mut cqs = [self.random.usize(..CQS), self.random.usize(..CQS)];
        let mut needs = depths;
        if kind == Kind::Xrc || shared.is_some() {
            (depths[1], needs[1]) = (0, 0);
        }
        match shared.and_then(|slot| self.nodes[side].shared[slot].as_ref()) {
            Some(SharedQueue { cq: Some(cq), .. }) => {
                (cqs, depths, needs) = ([*cq; 2], [0; 2], [0; 2])
            }
            Some(shared) => needs[1] = shared.depth,
            None => {}
        }
        self.make_room(side, cqs[0], needs[0])?;
        self.make_room(side, cqs[1], needs[1] + if cqs[0] == cqs[1] { needs[0] } else { 0 })?;

        let (inline_bytes, low_latency) = (self.random.u32(..=96), self.random.bool());
        let (shape, node) = (Shape { depths, sges, inline_bytes, low_latency }, &self.nodes[side]);
        let srq = shared.and_then(|slot| node.shared[slot].as_ref()).map(|it| &it.srq);
        let home = (&node.pd, cqs.map(|cq| &node.queues[cq].cq));
        let target =
            self.weather.attempt(self.counts, || node.pd.expose(TARGET, Access::REMOTE))?;
        let pane = self.weather.attempt(self.counts, || Pane::new(&node.pd, kind))?;
        // On a card with terminal CQEs, a CQ may have to grow for the new QP.
        let (may_free, create) =
            (self.keep_handles(side, &cqs), || Qp::new(kind, shape, home, srq));
        let qp = self.weather.freeing(may_free, |weather| weather.attempt(self.counts, create))?;
        let qpn = qp.qpn();
        say!(self, "node {side}: {kind:?} {qpn} on queues {cqs:?}, shared {shared:?}, {shape:?}");
        self.counts.add("queue pairs", 1);
        Ok(End {
            qp: Some(qp),
            qpn,
            is_up: false,
            shape,
            cqs,
            shared,
            target,
            address: None,
            pane,
            keeps_handles: false,
        })
    }

    fn create_link(&mut self, kind: Kind, shared: [Option<usize>; 2]) -> Result<usize, Wrecked> {
        // An end whose peer has gone would send to whoever gets that number next.
        self.remove_links(|link| link.ends.iter().any(|end| !end.is_up));
        let ends = [self.create_end(kind, 0, shared[0])?, self.create_end(kind, 1, shared[1])?];
        let flows = [Flow::new(&ends[1].target), Flow::new(&ends[0].target)];
        self.links.push(Link { kind, ends, flows, is_doomed: false, breaks: 0 });
        self.connect(self.links.len() - 1).map(|()| self.links.len() - 1)
    }

    pub fn add_link(&mut self) -> Result<(), Wrecked> {
        if self.links.len() >= MOST_LINKS {
            return Ok(());
        }
        let (kind, mut shared) = (self.some_kind(), [None; 2]);
        // With XRC just one end has a shared queue, and with the others each may.
        let receiver = self.random.usize(..2);
        for (side, choice) in shared.iter_mut().enumerate() {
            let shares = if kind == Kind::Xrc { side == receiver } else { self.random.bool() };
            if shares {
                let slots = &self.nodes[side].shared;
                let fitting =
                    slots.iter().position(|it| it.as_ref().is_some_and(|it| it.kind == kind));
                let vacant = slots.iter().position(Option::is_none).filter(|_| fitting.is_none());
                vacant.map_or(Ok(()), |slot| self.add_shared(side, slot, kind))?;
                *choice = fitting.or(vacant);
            }
        }
        if kind == Kind::Xrc && shared[receiver].is_none() {
            return Ok(());
        }
        self.create_link(kind, shared).map(drop)
    }

    fn connect(&mut self, link: usize) -> Result<(), Wrecked> {
        say!(self, "link {link}: connect");
        self.weather.fabric.hold(false);
        self.weather.pass(PACKET_LIFE);
        // A second try drains, which also takes the CQEs of other QPs.
        let cqs = self.links[link].ends.each_ref().map(|end| end.cqs);
        let may_free = [0, 1].map(|side| self.keep_handles(side, &cqs[side]));
        let (Link { kind, ends, is_doomed, breaks, .. }, random) =
            (&mut self.links[link], &mut self.random);
        (*is_doomed, *breaks) = (false, self.weather.breaks());
        let psns = [(); 2].map(|()| {
            Psn(0xff_ffff - [random.u32(..200), random.u32(..1 << 24)][random.usize(..2)])
        });
        let mut chosen = QpAttributes::new().mtu([Mtu::B256, Mtu::B1024][random.usize(..2)]);
        let reads = kind.is_reliable().then_some(random.u8(1..=4));
        chosen.timeout = reads.map(|_| 10);
        for side in 0..2 {
            let [near, far] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
            // Each end of XRC has only its own half.
            chosen.reads_in = reads.filter(|_| *kind != Kind::Xrc || near.shared.is_some());
            chosen.reads_out = reads.filter(|_| *kind != Kind::Xrc || near.shared.is_none());
            let (qp, node, mut is_fresh) = (near.qp.as_mut().unwrap(), &mut self.nodes[side], true);
            let connect = || {
                if !std::mem::take(&mut is_fresh) {
                    qp.drain(node.cqs(near.cqs), |_| panic!("nothing has been posted"))?;
                }
                let mut peer = far.qp.as_ref().ok_or(Error::DeviceGone)?.endpoint()?;
                peer.psn = psns[1 - side];
                qp.connect(&node.pd, &peer, &chosen.send_psn(psns[side]))
            };
            near.address =
                self.weather.freeing(may_free[side], |it| it.attempt(self.counts, connect))?;
        }
        ends.iter_mut().for_each(|end| end.is_up = true);
        Ok(())
    }

    /// Fails, drains, drops or closes an end, and perhaps connects its link anew.
    pub fn disturb_link(&mut self) -> Result<(), Wrecked> {
        let Some((link, side)) = self.some_end() else { return Ok(()) };
        if self.links[link].ends.iter().any(|end| !end.is_up) {
            self.remove_link(link);
            return Ok(());
        }
        match self.random.u32(..6) {
            0 | 1 if !self.links[link].flows.iter().any(Flow::has_stopped) => {
                say!(self, "link {link} end {side}: fail");
                self.links[link].is_doomed = true;
                let qp = self.links[link].ends[side].qp.as_ref().unwrap();
                self.weather.attempt(self.counts, || qp.fail())
            }
            2 => self.close(link, side),
            3 => {
                self.drop_end(link, side);
                Ok(())
            }
            _ => {
                self.drain(link, side)?;
                self.drain(link, 1 - side)?;
                self.check_memory(link);
                let Link { ends, flows, .. } = &mut self.links[link];
                *flows = [Flow::new(&ends[1].target), Flow::new(&ends[0].target)];
                // As in `create_link`, and this one is not up either.
                let this = self.links.remove(link);
                self.remove_links(|link| link.ends.iter().any(|end| !end.is_up));
                self.links.push(this);
                self.connect(self.links.len() - 1)
            }
        }
    }

    /// An XRC receiver's completions are its shared queue's, and stay when it goes.
    fn poll_if_xrc(&mut self, link: usize, side: usize) {
        let (kind, end) = (self.links[link].kind, &self.links[link].ends[side]);
        if kind == Kind::Xrc && end.shared.is_some() {
            self.poll_dry(side, end.cqs[1]);
        }
    }

    /// Resets an end, which must hand back each of its requests.
    pub fn drain(&mut self, link: usize, side: usize) -> Result<(), Wrecked> {
        let cqs = self.links[link].ends[side].cqs;
        let (may_free, mut found) = (self.keep_handles(side, &cqs), Vec::new());
        let (Link { ends, is_doomed, .. }, node) = (&mut self.links[link], &mut self.nodes[side]);
        let Some(qp) = &mut ends[side].qp else { return Ok(()) };
        say!(self, "link {link} end {side}: drain");
        *is_doomed = true;
        let drain = || qp.drain(node.cqs(cqs), |done| found.push(done));
        self.weather.freeing(may_free, |weather| weather.attempt(self.counts, drain))?;
        found.into_iter().for_each(|done| self.complete(side, None, done));
        self.poll_if_xrc(link, side);
        let terms = self.terms(link);
        let Link { ends, flows, .. } = &mut self.links[link];
        let left = flows[side].sends.len();
        flows[side].passed(left, &mut self.nodes[side].stock, terms, self.counts);
        assert!(flows[1 - side].inboxes.is_empty(), "a receive has no completion");
        if !self.weather.is_wrecked() {
            flows[1 - side].check_arrivals(terms);
        }
        ends[side].is_up = false;
        self.counts.add("drains", 1);
        Ok(())
    }

    fn close(&mut self, link: usize, side: usize) -> Result<(), Wrecked> {
        say!(self, "link {link} end {side}: close");
        let may_free = self.keep_handles(side, &self.links[link].ends[side].cqs);
        let (End { qp, cqs, .. }, node) = (&mut self.links[link].ends[side], &mut self.nodes[side]);
        let close = || Qp::close(qp, node.cqs(*cqs));
        let outcome = self.weather.freeing(may_free, |it| it.attempt(self.counts, close));
        self.forget(link, side);
        outcome
    }

    fn drop_end(&mut self, link: usize, side: usize) {
        if self.links[link].ends[side].qp.is_some() {
            say!(self, "link {link} end {side}: drop");
            self.counts.add("control verbs", 1);
            self.forget(link, side);
        }
    }

    /// Drops an end. None of its completions may be seen any more, and its memory is free at once.
    fn forget(&mut self, link: usize, side: usize) {
        self.weather.discard(self.links[link].ends[side].qp.take());
        self.links[link].is_doomed = true;
        self.poll_if_xrc(link, side);
        let (Link { ends, flows, .. }, node) = (&mut self.links[link], &mut self.nodes[side]);
        while let Some(order) = flows[side].sends.pop_front() {
            node.stock.release(flows[side].abandon(order));
        }
        flows[1 - side].inboxes.drain(..).for_each(|(_, loan)| node.stock.release(loan));
        let end = &mut ends[side];
        if let Some(shared) = end.shared.and_then(|slot| node.shared[slot].as_mut()) {
            shared.is_exact &= !end.is_up;
        }
        end.is_up = false;
    }

    pub fn remove_link(&mut self, link: usize) {
        (0..2).for_each(|side| self.drop_end(link, side));
        self.check_memory(link);
        self.weather.discard(self.links.remove(link));
    }

    fn remove_links(&mut self, unwanted: impl Fn(&Link<L>) -> bool) {
        while let Some(link) = self.links.iter().position(&unwanted) {
            self.remove_link(link);
        }
    }
}
