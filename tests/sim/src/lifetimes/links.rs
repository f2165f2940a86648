//! The server's CQs and QPs: creating them, and every way to end them.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};

use bareverbs::{Cq, Cqs, Error, ErrorKind, QpAttributes, QpEvent, Qpn, Safe, Status, WindowKind};

use super::receives::Inbox;
use super::requests::{Posted, naming};
use super::{FLUSH_WAIT, Id, Server, close, pick};
use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::queues::{Kind, Qp, Shape};
use crate::say;

const MOST_LINKS: usize = 5;
const MOST_CQS: usize = 8;
/// How many of those still have their handles.
const MOST_CQ_HANDLES: usize = 3;
/// Room for every live queue at once, and no more.
const CQ_CAPACITY: u32 = 64;
/// The depth of each work queue.
pub const DEPTH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Up,
    Failed,
    Reset,
}

/// One of the server's QPs, and the client's that it is connected to.
pub struct Link<L: Memory> {
    /// None once it has been split.
    pub qp: Option<Qp<L>>,
    /// The halves and the control handle that are left of a split QP.
    pub parts: Vec<Box<dyn Any>>,
    pub kind: Kind,
    pub qpn: Qpn,
    pub state: State,
    /// Where its sends and its receives complete.
    pub cqs: [Id; 2],
    pub srq: Option<Id>,
    /// Requests whose completions have not been polled.
    pub sends: VecDeque<Posted<L>>,
    pub inboxes: VecDeque<Inbox<L>>,
    /// The events that it has had a cause for, and that have not been taken.
    pub causes: Vec<QpEvent>,
    pub client: usize,
    /// A datagram QP has none.
    pub peer: Option<Qp<Safe>>,
    /// How many receives the peer has posted and not used.
    pub credits: u32,
}

impl<L: Memory> Link<L> {
    /// Takes note that it has left the state in which it works.
    pub fn stop(&mut self, state: State) {
        if self.state == State::Up && self.srq.is_some() {
            self.causes.push(QpEvent::LastReceive);
        }
        self.state = state;
        self.inboxes.iter_mut().for_each(|it| _ = it.status.get_or_insert(Status::Flushed));
    }
}

/// A QP's CQs, unless one has been dropped.
fn cqs_of<L: Memory>(all: &mut BTreeMap<Id, Option<Cq<L>>>, ids: [Id; 2]) -> Option<Cqs<'_, L>> {
    let mut own = all.iter_mut().filter(|(id, _)| ids.contains(id)).map(|(_, cq)| cq.as_mut());
    let first = own.next()??;
    match own.next() {
        Some(second) => Some((first, second?).into()),
        None => Some(first.into()),
    }
}

impl<L: Memory> Server<'_, L> {
    pub(super) fn some_cq(&mut self) -> Option<Id> {
        pick(&mut self.random, &self.cqs, Option::is_some)
    }

    pub(super) fn add_cq(&mut self) -> Result<(), Wrecked> {
        if self.cqs.len() < MOST_CQS && self.cqs.values().flatten().count() < MOST_CQ_HANDLES {
            let create = || Cq::new(self.pd.device(), CQ_CAPACITY.into());
            let (cq, id) = (self.weather.attempt(self.counts, create)?, self.new_id());
            say!(self, "CQ {id}: create");
            self.cqs.insert(id, Some(cq));
        }
        Ok(())
    }

    pub(super) fn end_cq(&mut self) -> Result<(), Wrecked> {
        let Some(id) = self.some_cq() else { return Ok(()) };
        let (closes, place) = (self.closes("CQ", id), self.cqs.get_mut(&id).unwrap());
        if !closes {
            *place = None;
            return Ok(());
        }
        // An XRC receiver has no CQ of its own.
        let is_used = self.links.values().any(|it| it.kind != Kind::Xrc && it.cqs.contains(&id))
            || self.srqs.values().any(|it| it.srq.is_some() && it.cq == Some(id));
        let refusal = close(place, Cq::close).err().map(|error| error.kind());
        assert_eq!(refusal, is_used.then_some(ErrorKind::InUse), "closing a CQ");
        Ok(())
    }

    pub(super) fn add_link(&mut self) -> Result<(), Wrecked> {
        if self.links.len() == MOST_LINKS {
            let is_stuck = |link: &Link<L>| link.state != State::Up || !link.takes_sends();
            let Some(id) = pick(&mut self.random, &self.links, is_stuck) else { return Ok(()) };
            self.remove_link(id)?;
        }
        let (Some(send_cq), Some(recv_cq)) = (self.some_cq(), self.some_cq()) else {
            return Ok(());
        };
        let srq = pick(&mut self.random, &self.srqs, |it| it.srq.is_some());
        let srq = srq.filter(|_| self.random.bool());
        let kind = match srq {
            Some(srq) => self.srqs[&srq].kind,
            None => [Kind::Ud, Kind::Rc, Kind::Rc][self.random.usize(..3)],
        };
        let receives = if kind == Kind::Ud || srq.is_some() { 0 } else { DEPTH as u32 };
        let depths = [DEPTH as u32, receives];
        let shape = Shape { depths, sges: [1; 2], inline_bytes: 0, low_latency: false };
        let (cqs, client) = ([send_cq, recv_cq], self.random.usize(..2));

        // No packet of an earlier QP with this number may still be on its way.
        if !self.packets_flow() {
            return Ok(());
        }
        let home = (&self.pd, cqs.map(|id| self.cqs[&id].as_ref().unwrap()));
        let shared = srq.and_then(|id| self.srqs[&id].srq.as_ref());
        // The number of a QP that has gone stays out of use while a window may be bound to it.
        let mut windows = self.keys.windows.iter().filter(|(_, it)| it.kind == WindowKind::Type2);
        let may_avoid = windows.any(|(&id, _)| naming(&self.links, id).next().is_some());
        let create = || match Qp::new(kind, shape, home, shared) {
            Err(Error::Exhausted { .. }) if may_avoid => Ok(None),
            outcome => outcome.map(Some),
        };
        let qp = self.weather.freeing(may_avoid, |weather| weather.attempt(self.counts, create))?;
        let Some(qp) = qp else { return Ok(()) };
        let peer = (kind != Kind::Ud).then(|| self.clients[client].create_qp(kind));
        if self.weather.is_wrecked() {
            return Err(Wrecked);
        }
        match (&qp, &peer) {
            (Qp::Ud(qp), _) => qp.activate().unwrap(),
            (_, peer) => {
                let (peer, chosen) = (peer.as_ref().unwrap(), QpAttributes::new());
                qp.connect(&self.pd, &peer.endpoint().unwrap(), &chosen).unwrap();
                peer.connect(&self.clients[client].pd, &qp.endpoint().unwrap(), &chosen).unwrap();
            }
        }
        let (id, qpn) = (self.new_id(), qp.qpn());
        say!(self, "QP {id}: {kind:?} {qpn} on CQs {cqs:?}, SRQ {srq:?}, to client {client}");
        self.counts.add("queue pairs", 1);
        let link = Link {
            qp: Some(qp),
            parts: Vec::new(),
            kind,
            qpn,
            state: State::Up,
            cqs,
            srq,
            sends: VecDeque::new(),
            inboxes: VecDeque::new(),
            causes: Vec::new(),
            client,
            peer,
            credits: 0,
        };
        self.links.insert(id, link);
        Ok(())
    }

    /// Fails, drains or splits a QP.
    pub(super) fn disturb_link(&mut self) -> Result<(), Wrecked> {
        let is_whole = |link: &Link<L>| link.qp.is_some() && link.state != State::Reset;
        let Some(id) = pick(&mut self.random, &self.links, is_whole) else { return Ok(()) };
        match self.random.u32(..3) {
            0 => self.fail_link(id),
            1 => self.drain_link(id),
            _ => {
                say!(self, "QP {id}: split");
                let link = self.links.get_mut(&id).unwrap();
                link.parts = link.qp.take().unwrap().into_parts();
                self.random.shuffle(&mut link.parts);
            }
        }
        Ok(())
    }

    fn fail_link(&mut self, id: Id) {
        let link = self.links.get_mut(&id).unwrap();
        if link.state == State::Up {
            say!(self, "QP {id}: fail");
            link.qp.as_ref().unwrap().fail().unwrap();
            link.stop(State::Failed);
            self.counts.add("control verbs", 1);
            self.come_to_rest(FLUSH_WAIT);
        }
    }

    fn drain_link(&mut self, id: Id) {
        let (link, mut found) = (self.links.get_mut(&id).unwrap(), Vec::new());
        let Some(cqs) = cqs_of(&mut self.cqs, link.cqs) else { return };
        say!(self, "QP {id}: drain");
        link.qp.as_mut().unwrap().drain(cqs, |done| found.push(done)).unwrap();
        link.stop(State::Reset);
        self.counts.add("control verbs", 1);
        self.run_requests();
        found.into_iter().for_each(|done| self.complete(None, done));
        let link = self.links.get_mut(&id).unwrap();
        assert!(link.inboxes.is_empty(), "a receive has no completion");
        for request in std::mem::take(&mut link.sends) {
            self.pass_over(request);
        }
    }

    /// Drops a part of a split QP, or ends a whole one.
    pub(super) fn end_link(&mut self) -> Result<(), Wrecked> {
        let Some(id) = pick(&mut self.random, &self.links, |_| true) else { return Ok(()) };
        let parts = &mut self.links.get_mut(&id).unwrap().parts;
        if parts.len() > 1 {
            say!(self, "QP {id}: drop a part");
            parts.pop();
            return Ok(());
        }
        self.remove_link(id)
    }

    /// Closes or drops a QP. All that its requests held must be free at once, with no poll.
    pub(super) fn remove_link(&mut self, id: Id) -> Result<(), Wrecked> {
        let (closes, mut link) = (self.closes("QP", id), self.links.remove(&id).unwrap());
        if let Some(cqs) = cqs_of(&mut self.cqs, link.cqs).filter(|_| closes) {
            Qp::close(&mut link.qp, cqs).expect("a QP should close");
        }
        drop((link.qp, link.parts));
        self.clients[link.client].close_qp(link.peer);
        link.sends.into_iter().for_each(|request| self.retire(request, None));
        self.keys.orphan(id);
        // An XRC receiver's completions are its SRQ's, and stay when it goes.
        if let Some(srq) = link.srq.filter(|_| link.kind != Kind::Xrc) {
            let shared = &mut self.srqs.get_mut(&srq).unwrap().inboxes;
            let (taken, left) = shared.drain(..).partition(|inbox| inbox.link == Some(id));
            (link.inboxes, *shared) = (taken, left);
        }
        link.inboxes.into_iter().for_each(|inbox| self.stock.release(inbox.loan));
        Ok(())
    }
}
