//! Bringing traffic to rest, where nothing may be missing any more.

use std::time::Duration;

use bareverbs::QpState;

use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::node::CQS;
use crate::say;
use crate::world::{Link, World};

/// Far more than the deepest queue needs through the shallowest.
const MOST_ROUNDS: u32 = 5000;
const ROUND: Duration = Duration::from_millis(2);

impl<L: Memory> World<'_, L> {
    fn poll_everything(&mut self) -> Result<(), Wrecked> {
        for side in 0..2 {
            (0..CQS).for_each(|cq| self.poll_dry(side, cq));
        }
        self.take_events()?;
        if self.weather.is_wrecked() { Err(Wrecked) } else { Ok(()) }
    }

    fn ends(&self) -> impl Iterator<Item = (usize, usize)> + use<L> {
        (0..self.links.len()).flat_map(|link| [(link, 0), (link, 1)])
    }

    /// Gives an end's sends what they wait for: receives, and a signalled send after the last.
    fn help(&mut self, link: usize, side: usize) {
        let Some(last) = self.links[link].flows[side].sends.back() else { return };
        if !last.signaled && self.send_room(link, side).is_some_and(|room| room != 0) {
            self.send(link, side, 1, true);
        }
        if self.links[link].kind.is_reliable() && self.receive_room(link, 1 - side).is_some() {
            let flow = &self.links[link].flows[side];
            let wanted = flow.awaited().saturating_sub(flow.inboxes.len()).min(8);
            let affordable = self.nodes[1 - side].stock.free.saturating_sub(40) / 3;
            self.receive(link, 1 - side, wanted.min(affordable));
        }
    }

    /// Waits until every send has ended, and checks all that must hold then.
    pub fn settle(&mut self) -> Result<(), Wrecked> {
        say!(self, "settle");
        self.weather.fabric.hold(false);
        for round in 0.. {
            self.poll_everything()?;
            let waiting =
                self.links.iter().flat_map(|link| &link.flows).find_map(|it| it.sends.front());
            let Some(order) = waiting else { break };
            assert!(round < MOST_ROUNDS, "send {} never completes", order.id);
            self.ends().for_each(|(link, side)| self.help(link, side));
            self.weather.pass(ROUND);
        }
        // A card may take this long to notice a receive on a failed queue pair.
        self.weather.pass(10 * ROUND);
        self.poll_everything()?;
        for (link, side) in self.ends() {
            let terms = self.terms(link);
            let Link { ends, flows, .. } = &self.links[link];
            let Some(qp) = ends[side].qp.as_ref().filter(|_| ends[side].is_up) else { continue };
            flows[1 - side].check_arrivals(terms);
            if !flows[1 - side].inboxes.is_empty() {
                let state = self.weather.attempt(self.counts, || qp.state())?;
                assert!(state != QpState::Error, "link {link} end {side} has unflushed receives");
            }
        }
        (0..self.links.len()).for_each(|link| self.check_memory(link));
        self.counts.add("settlings", 1);
        Ok(())
    }

    /// The link has no request outstanding.
    pub fn check_memory(&mut self, link: usize) {
        let terms = self.terms(link);
        let Link { ends, flows, .. } = &mut self.links[link];
        (0..2).for_each(|side| flows[side].check_memory(&ends[1 - side].target, terms));
    }

    /// Fills the shared queue of an end, which is its only user, and sends it as many messages as it
    /// should hold. If a queue pair that has gone had lost a receive, the last would wait for ever.
    pub fn audit_shared(&mut self, link: usize, side: usize) -> Result<(), Wrecked> {
        let slot = self.links[link].ends[side].shared.unwrap();
        let depth = self.nodes[side].shared[slot].as_ref().unwrap().depth as usize;
        if self.nodes[side].stock.free < 3 * depth + 20 || self.nodes[1 - side].stock.free < 20 {
            return Ok(());
        }
        self.receive(link, side, depth);
        for _ in 0..depth {
            self.send(link, 1 - side, 1, true);
            for round in 0.. {
                self.poll_everything()?;
                if self.terms(link).may_fail {
                    return Ok(());
                } else if self.links[link].flows[1 - side].sends.is_empty() {
                    break;
                }
                assert!(round < MOST_ROUNDS, "the shared queue has lost a receive");
                self.weather.pass(ROUND);
            }
        }
        self.counts.add("shared queues audited", 1);
        Ok(())
    }
}
