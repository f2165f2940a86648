//! The server's receives and SRQs, and the messages that clients send into them.

use std::collections::VecDeque;

use bareverbs::{ErrorKind, Features, QpEvent, Reliable, Rkey, Srq, SrqConfig, Srqn, Status};

use super::client::Ask;
use super::links::{DEPTH, Link, State};
use super::{FLUSH_WAIT, Id, Server, close, pick};
use crate::faults::Wrecked;
use crate::memory::{Loan, Memory};
use crate::queues::{Kind, Shared};
use crate::say;

const MOST_SRQS: usize = 3;
const MOST_SRQ_DEPTH: u32 = 8;

/// A receive whose completion has not been polled. The message that fills it holds its `id`.
pub struct Inbox<L: Memory> {
    pub id: Id,
    pub loan: Loan<L>,
    /// The QP that has taken it, or whose own it is.
    pub link: Option<Id>,
    /// How it has ended. `General` stands for any failure of its own.
    pub status: Option<Status>,
    pub invalidated: Option<Rkey>,
}

pub struct SharedQueue<L: Memory> {
    pub srq: Option<Shared<L>>,
    pub kind: Kind,
    pub number: Srqn,
    pub depth: usize,
    /// Where an XRC queue completes.
    pub cq: Option<Id>,
    pub inboxes: VecDeque<Inbox<L>>,
    /// How many limits have been set, less the events that have been taken.
    pub limits: u32,
}

impl<L: Memory> Server<'_, L> {
    pub(super) fn some_srq(&mut self) -> Option<Id> {
        pick(&mut self.random, &self.srqs, |it| it.srq.is_some())
    }

    pub(super) fn add_srq(&mut self) -> Result<(), Wrecked> {
        let Some(cq) = self.some_cq().filter(|_| self.srqs.len() < MOST_SRQS) else {
            return Ok(());
        };
        let kind = if self.has(Features::XRC) && self.one_in(3) { Kind::Xrc } else { Kind::Rc };
        let depth = self.random.u32(1..=MOST_SRQ_DEPTH);
        let (queue, config) = (self.cqs[&cq].as_ref().unwrap(), SrqConfig::new(depth));
        let srq =
            self.weather.attempt(self.counts, || Shared::new(kind, &self.pd, queue, config))?;
        let (id, number, cq) = (self.new_id(), srq.number(), (kind == Kind::Xrc).then_some(cq));
        say!(self, "SRQ {id}: {kind:?} {number} of {depth}, on CQ {cq:?}");
        let (srq, depth, inboxes) = (Some(srq), depth as usize, VecDeque::new());
        self.srqs.insert(id, SharedQueue { srq, kind, number, depth, cq, inboxes, limits: 0 });
        Ok(())
    }

    pub(super) fn end_srq(&mut self) -> Result<(), Wrecked> {
        let Some(id) = self.some_srq() else { return Ok(()) };
        let (closes, shared) = (self.closes("SRQ", id), self.srqs.get_mut(&id).unwrap());
        let cq = shared.cq.and_then(|cq| self.cqs.get_mut(&cq)?.as_mut());
        match (shared.srq.take().unwrap(), cq) {
            (Shared::Rc(srq), _) if closes => {
                let is_used = self.links.values().any(|link| link.srq == Some(id));
                let (mut place, busy) = (Some(srq), ErrorKind::InUse);
                let refusal = close(&mut place, Srq::<Reliable, L>::close).err();
                assert_eq!(refusal.map(|it| it.kind()), is_used.then_some(busy), "closing an SRQ");
                shared.srq = place.map(Shared::Rc);
            }
            (Shared::Xrc(srq, _), Some(cq)) if closes => srq.close(cq).unwrap(),
            (srq, _) => drop(srq),
        }
        // An XRC receiver does not keep an SRQ alive.
        if shared.kind == Kind::Xrc {
            shared.inboxes.drain(..).for_each(|inbox| self.stock.release(inbox.loan));
        }
        Ok(())
    }

    /// Fills a QP's receive queue or its SRQ, which must take every receive that it has room for.
    pub(super) fn post_receives(&mut self) -> Result<(), Wrecked> {
        let receives = |link: &Link<L>| link.kind != Kind::Ud && link.state != State::Reset;
        let Some(id) = pick(&mut self.random, &self.links, receives) else { return Ok(()) };
        let link = self.links.get_mut(&id).unwrap();
        let (mut srq, inboxes, depth) = match link.srq.and_then(|id| self.srqs.get_mut(&id)) {
            Some(SharedQueue { srq: Some(srq), inboxes, depth, .. }) => {
                (Some(srq), inboxes, *depth)
            }
            None if link.qp.is_some() => (None, &mut link.inboxes, DEPTH),
            _ => return Ok(()),
        };
        let is_flushed = srq.is_none() && link.state == State::Failed;
        while inboxes.len() < depth {
            let mut loan = self.stock.lend(&[&[0; 8]], 0);
            say!(self, "QP {id}: receive {}", self.next_id);
            let all = vec![(self.next_id, L::scatter(&mut loan.lent))];
            let outcome = match &mut srq {
                Some(srq) => srq.post(all),
                None => link.qp.as_mut().unwrap().receive(all),
            };
            outcome.expect("a receive queue has lost a slot");
            let (link, status) =
                (srq.is_none().then_some(id), is_flushed.then_some(Status::Flushed));
            inboxes.push_back(Inbox { id: self.next_id, loan, link, status, invalidated: None });
            self.next_id += 1;
            self.counts.add("receives", 1);
        }
        if is_flushed {
            self.come_to_rest(FLUSH_WAIT);
        }
        Ok(())
    }

    /// Has a client send a message, which may name a key to invalidate.
    pub(super) fn send_message(&mut self) -> Result<(), Wrecked> {
        if !self.packets_flow() {
            return Ok(());
        }
        let takes_one = |link: &Link<L>| {
            let inboxes = link.srq.map_or(&link.inboxes, |srq| &self.srqs[&srq].inboxes);
            link.state == State::Up && inboxes.iter().any(|inbox| inbox.status.is_none())
        };
        let Some(id) = pick(&mut self.random, &self.links, takes_one) else { return Ok(()) };
        let invalidates = self.links[&id].kind == Kind::Rc && self.has(Features::INVALIDATE);
        let victim = if invalidates && self.one_in(4) { self.key_to_invalidate(id) } else { None };
        let link = self.links.get_mut(&id).unwrap();
        let (inboxes, srqn) = match link.srq.and_then(|id| self.srqs.get_mut(&id)) {
            Some(shared) => (&mut shared.inboxes, shared.number),
            None => (&mut link.inboxes, Srqn(0)),
        };
        let inbox = inboxes.iter_mut().find(|it| it.status.is_none()).unwrap();
        let (rkey, window) = victim.unzip();
        say!(self, "QP {id}: message {}, invalidating {rkey:x?}", inbox.id);
        let ask = Ask::Send(inbox.id, rkey);
        let outcome = self.clients[link.client].ask(link.peer.as_mut().unwrap(), ask, srqn);
        self.counts.add("sends", 1);
        inbox.link = Some(id);
        if window == Some(None) {
            assert!(outcome.is_err(), "a client invalidated a key that is not its own");
            inbox.status = Some(Status::General);
            link.causes.push(QpEvent::InvalidRequest);
            link.stop(State::Failed);
            self.counts.add("invalidations refused", 1);
            self.come_to_rest(FLUSH_WAIT);
        } else {
            outcome.expect("a message should arrive");
            (inbox.status, inbox.invalidated) = (Some(Status::Success), rkey);
            window.flatten().into_iter().for_each(|window| self.keys.set_grant(window, None));
        }
        Ok(())
    }
}
