//! Polling and arming, and bringing each completion to the reference.

use bareverbs::{Completions, Cq, Error, Event, Notify, Opcode, Status};

use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::say;
use crate::world::{Link, World};

fn poll_batch<const N: usize, L: Memory>(
    cq: &mut Cq<L>,
    found: &mut Vec<L::Completion>,
) -> Result<(), Error> {
    let mut batch = Completions::<N, L>::new();
    let outcome = cq.poll_into(&mut batch).map(|count| assert_eq!(count, batch.len()));
    found.extend(batch.drain());
    outcome
}

impl<L: Memory> World<'_, L> {
    /// Checks a completion of the node `side`. One that was polled names its queue.
    pub fn complete(&mut self, side: usize, cq: Option<usize>, completion: L::Completion) {
        let done = *completion.as_ref();
        let (id, qpn, opcode, status) = (done.id(), done.qpn(), done.opcode(), done.status());
        say!(self, "  node {side} queue {cq:?}: {id} on {qpn}, {opcode:?}, {status:?}");
        let is_its = |link: &Link<L>| link.ends[side].qpn == qpn && link.ends[side].is_up;
        let link = self.links.iter().position(is_its).expect("its queue pair should be live");
        let terms = self.terms(link);
        let (Link { ends, flows, .. }, node) = (&mut self.links[link], &mut self.nodes[side]);
        let is_receive = matches!(opcode, Opcode::Recv | Opcode::RecvWrite);
        assert!(cq.is_none_or(|cq| cq == ends[side].cqs[usize::from(is_receive)]), "wrong queue");
        let solicitor = if is_receive {
            let shared = ends[side].shared.and_then(|slot| node.shared[slot].as_mut());
            let shared = shared.map(|shared| &mut shared.inboxes);
            flows[1 - side].received(&completion, shared, &mut node.stock, terms, self.counts)
        } else {
            flows[side].sent(&completion, &mut node.stock, terms, self.counts);
            None
        };

        // A flush may be the driver's own, which needs no event once it has been polled.
        let Some(queue) = cq.map(|cq| &mut node.queues[cq]) else { return };
        let is_awaited = match queue.armed {
            Some((Notify::Any, first)) => id >= first && status != Status::Flushed,
            Some((_, first)) => solicitor.is_some_and(|id| id >= first),
            None => false,
        };
        if is_awaited {
            queue.armed = None;
            assert!(
                queue.cq.take_event() == Ok(true) || self.weather.is_wrecked(),
                "no event came"
            );
            self.counts.add("events checked", 1);
        }
    }

    /// Polls for 1, 3 or 16 completions, and tells whether there may be more.
    fn poll(&mut self, side: usize, cq: usize, limit: usize) -> bool {
        let (queue, mut found) = (&mut self.nodes[side].queues[cq].cq, Vec::new());
        let may_free = self.links.iter().any(|link| link.ends[side].keeps_handles);
        let outcome = self.weather.freeing(may_free, |_| match limit {
            1 => queue.poll().map(|done| found.extend(done)),
            3 => poll_batch::<3, L>(queue, &mut found),
            _ => poll_batch::<16, L>(queue, &mut found),
        });
        if let Err(error) = outcome {
            assert!(matches!(error, Error::BadCard { .. }) && self.weather.is_wrecked(), "{error}");
        }
        let is_dry = outcome.is_ok() && found.is_empty();
        found.into_iter().for_each(|done| self.complete(side, Some(cq), done));
        !is_dry
    }

    pub fn poll_dry(&mut self, side: usize, cq: usize) {
        while self.poll(side, cq, 16) {}
    }

    pub fn poll_some(&mut self) -> Result<(), Wrecked> {
        let (side, cq) = self.some_cq();
        let limit = [1, 3, 16][self.random.usize(..3)];
        self.poll(side, cq, limit);
        Ok(())
    }

    pub fn arm(&mut self) -> Result<(), Wrecked> {
        let (side, cq) = self.some_cq();
        let notify = if self.one_in(3) { Notify::Solicited } else { Notify::Any };
        say!(self, "node {side} queue {cq}: arm for {notify:?}");
        let queue = &mut self.nodes[side].queues[cq];
        let outcome = queue.cq.take_event().and_then(|_| queue.cq.arm(notify));
        assert!(outcome.is_ok() || self.weather.is_wrecked(), "{outcome:?}");
        queue.armed = Some((notify, self.next_id));
        Ok(())
    }

    pub fn take_events(&mut self) -> Result<(), Wrecked> {
        for (side, node) in self.nodes.iter().enumerate() {
            while let Some(event) = node.pd.device().next_event().transpose() {
                say!(self, "  {event:?}");
                if let Ok(Event::Qp(qpn, _)) = event {
                    // In loopback, both nodes share one device's events.
                    let is_here = |other: usize| other == side || self.is_loopback;
                    let mut ends = self.links.iter().flat_map(|link| link.ends.iter().enumerate());
                    let is_live = ends
                        .any(|(other, end)| is_here(other) && end.qp.is_some() && end.qpn == qpn);
                    assert!(
                        is_live || self.weather.is_wrecked(),
                        "{event:?} names a QP that has gone"
                    );
                }
                if !matches!(event, Ok(Event::Qp(..) | Event::Port(..) | Event::Overflow)) {
                    assert!(self.weather.is_wrecked(), "{event:?} with no cause");
                    return Err(Wrecked);
                }
            }
        }
        Ok(())
    }
}
