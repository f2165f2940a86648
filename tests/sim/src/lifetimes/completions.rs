//! Polling and waiting, and what each completion must say.

use bareverbs::{Opcode, Status};

use super::client::word;
use super::links::State;
use super::requests::{Action, Posted};
use super::{Id, RNR_WAIT, Server};
use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::say;

impl<L: Memory> Server<'_, L> {
    /// Takes a request off the books, with the completion that was polled for it, if there was one.
    pub(super) fn retire(&mut self, request: Posted<L>, done: Option<&L::Completion>) {
        if let Action::Bind { window, grant } = &request.action {
            let has_succeeded = done.is_some_and(|done| done.as_ref().status() == Status::Success);
            self.keys.bind_ended(*window, grant, has_succeeded);
            if request.status != Some(Status::Success) {
                self.keys.revoke(grant, "the key of a bind that never ran");
            }
        }
        match done {
            Some(_) => drop(self.stock.settle(request.loan, done)),
            None => self.stock.release(request.loan),
        }
    }

    /// Checks a request that has ended with no completion.
    pub(super) fn pass_over(&mut self, request: Posted<L>) {
        let may_be_silent = !request.signaled && request.status == Some(Status::Success);
        assert!(may_be_silent && !L::IS_SAFE, "request {} has no completion", request.id);
        self.retire(request, None);
    }

    /// Checks a completion. One that was polled names its CQ.
    pub(super) fn complete(&mut self, cq: Option<Id>, completion: L::Completion) {
        let done = completion.as_ref();
        let (id, qpn, opcode, status) = (done.id(), done.qpn(), done.opcode(), done.status());
        say!(self, "  CQ {cq:?}: {id} on {qpn}, {opcode:?}, {status:?}");
        let named = self.links.iter().find(|(_, link)| link.qpn == qpn).map(|(&id, _)| id);
        match opcode {
            Opcode::Recv => self.received(cq, named, &completion),
            _ => self.sent(cq, named.expect("its QP should be live"), &completion),
        }
    }

    fn sent(&mut self, cq: Option<Id>, link: Id, completion: &L::Completion) {
        let done = completion.as_ref();
        assert!(cq.is_none_or(|cq| cq == self.links[&link].cqs[0]), "wrong CQ");
        let request = loop {
            let oldest = self.links.get_mut(&link).unwrap().sends.pop_front();
            match oldest.expect("a completion should be for an outstanding send") {
                request if request.id == done.id() => break request,
                request => self.pass_over(request),
            }
        };
        // Nothing tells the driver that a silent request had run when its QP stopped.
        let may_be_flushed = !request.signaled && self.links[&link].state != State::Up;
        if !(may_be_flushed && done.status() == Status::Flushed) {
            assert_eq!(Some(done.status()), request.status, "{:?} ended wrongly", request.action);
        }
        self.retire(request, Some(completion));
    }

    /// `named` is the live QP that has the completion's number.
    fn received(&mut self, cq: Option<Id>, named: Option<Id>, completion: &L::Completion) {
        let done = completion.as_ref();
        let own = self.links.values_mut().map(|link| (&mut link.inboxes, None));
        let shared = self.srqs.values_mut().map(|srq| (&mut srq.inboxes, srq.cq));
        let found = own.chain(shared).find_map(|(inboxes, xrc_cq)| {
            let place = inboxes.iter().position(|inbox| inbox.id == done.id())?;
            Some((inboxes.remove(place)?, xrc_cq))
        });
        let (inbox, xrc_cq) = found.expect("a completion should be for an outstanding receive");
        // Only an XRC completion outlives its QP, whose number mlx5's firmware may have given out again.
        let has_gone = inbox.link.is_some_and(|link| !self.links.contains_key(&link));
        let is_its_own = named == inbox.link || (named.is_none() || has_gone) && xrc_cq.is_some();
        assert!(is_its_own, "a completion names another QP than the one that took the receive");
        assert!(
            cq.is_none() || cq == xrc_cq.or_else(|| Some(self.links[&named?].cqs[1])),
            "wrong CQ"
        );
        let bytes = self.stock.settle(inbox.loan, Some(completion));
        match inbox.status {
            Some(Status::General) => assert_ne!(done.status(), Status::Success),
            status => assert_eq!(Some(done.status()), status, "a receive ended wrongly"),
        }
        if done.status() == Status::Success {
            assert_eq!((word(&bytes), done.invalidated()), (inbox.id, inbox.invalidated));
            self.counts.add("messages checked", 1);
        }
    }

    /// A request whose completion must be in that CQ.
    fn due(&self, cq: Id) -> Option<Id> {
        let links = self.links.values();
        let mut sends = links.clone().filter(|it| it.cqs[0] == cq).flat_map(|it| &it.sends);
        let send =
            sends.find(|it| it.status.is_some_and(|end| it.signaled || end != Status::Success));
        let own = links.map(|link| (&link.inboxes, None));
        let all = own.chain(self.srqs.values().map(|srq| (&srq.inboxes, srq.cq)));
        let receive = all.flat_map(|(inboxes, xrc_cq)| {
            let is_here = move |link| xrc_cq.unwrap_or_else(|| self.links[&link].cqs[1]) == cq;
            inboxes.iter().filter(move |it| it.status.is_some() && it.link.is_some_and(is_here))
        });
        send.map(|it| it.id).into_iter().chain(receive.map(|it| it.id)).next()
    }

    pub(super) fn poll_some(&mut self) -> Result<(), Wrecked> {
        let Some(cq) = self.some_cq() else { return Ok(()) };
        for _ in 0..[1, usize::MAX][self.random.usize(..2)] {
            let Some(done) = self.cqs.get_mut(&cq).unwrap().as_mut().unwrap().poll().unwrap()
            else {
                assert_eq!(self.due(cq), None, "a request has ended with no completion");
                break;
            };
            self.complete(Some(cq), done);
        }
        Ok(())
    }

    /// A wait for safe requests that have all run in silence yields one, or says why it cannot.
    pub(super) fn wait(&mut self) -> Result<(), Wrecked> {
        if !self.packets_flow() {
            return Ok(());
        }
        let Some(cq) = self.some_cq() else { return Ok(()) };
        let sends = || self.links.values().filter(|it| it.cqs[0] == cq).flat_map(|it| &it.sends);
        let have_run = sends().next().is_some() && sends().all(|it| it.status.is_some());
        let due = self.due(cq);
        if due.is_none() && !(L::IS_SAFE && have_run) {
            return Ok(());
        }
        say!(self, "CQ {cq}: wait");
        self.counts.add("waits on silent requests", due.is_none().into());
        match self.cqs.get_mut(&cq).unwrap().as_mut().unwrap().wait(RNR_WAIT) {
            Ok(done) => self.complete(Some(cq), done),
            Err(error) => {
                let says_why = due.is_none() && error.to_string().contains("unsignal");
                assert!(says_why, "a wait for requests that have run says only: {error}");
            }
        }
        Ok(())
    }
}
