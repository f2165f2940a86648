//! Random requests, and what posting them must return.

use bareverbs::{Error, GRH_BYTES, Quantity, Srqn};
use fastrand::Rng;

use crate::faults::Wrecked;
use crate::ledger::{Flow, Order, TARGET, Verb};
use crate::memory::{Memory, PART, Posted, payload};
use crate::queues::{Kind, Peer, Shared};
use crate::say;
use crate::world::{Link, World};

/// What memory holds before the card writes it.
const JUNK: [u8; 3 * PART] = [0xee; _];
/// Parts that random steps leave free, so that settling has some.
const RESERVE: usize = 300;

/// Why a request of a batch must be refused.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Refusal {
    Full {
        depth: u32,
    },
    /// One byte more than can be sent inline.
    Inline {
        limit: u64,
    },
    /// An atomic at an odd address, at the safe level.
    Misaligned,
}

impl Refusal {
    fn of(error: Error) -> Self {
        match error {
            Error::QueueFull { depth, .. } => Self::Full { depth },
            Error::TooLarge { what: Quantity::InlineBytes, asked, limit, .. }
                if asked == limit + 1 =>
            {
                Self::Inline { limit }
            }
            Error::Invalid(_) => Self::Misaligned,
            _ => panic!("a request was refused: {error}"),
        }
    }
}

/// Cuts `bytes` into up to `most` parts at random places.
fn cut<'a>(mut bytes: &'a [u8], most: usize, random: &mut Rng) -> Vec<&'a [u8]> {
    let count = random.usize(bytes.len().div_ceil(PART)..=most);
    let part = |left: usize| {
        let len = random.usize(bytes.len().saturating_sub(left * PART)..=bytes.len().min(PART));
        bytes.split_off(..len).unwrap()
    };
    (0..count).rev().map(part).collect()
}

/// How many requests of a batch were posted. Only `expected` may have stopped it.
fn accepted(outcome: Posted, count: usize, expected: Option<(usize, Refusal)>) -> usize {
    let refusal = outcome.err().map(|rejected| (rejected.index, Refusal::of(rejected.error)));
    assert_eq!(refusal, expected, "of a batch of {count}");
    refusal.map_or(count, |(index, _)| index)
}

impl<L: Memory> World<'_, L> {
    /// Most batches are short, and some fill the queue or ask for more.
    fn batch(&mut self, room: usize) -> usize {
        match self.random.u32(..20) {
            0 => room + 1,
            1 | 2 => room,
            3..10 => self.random.usize(1..=6).min(room),
            _ => room.min(1),
        }
    }

    /// A random end, but seldom one whose requests would only be flushed.
    fn busy_end(&mut self) -> Option<(usize, usize)> {
        let (link, side) = self.some_end()?;
        let has_failed = self.links[link].flows.iter().any(Flow::has_stopped);
        (!has_failed || self.one_in(6)).then_some((link, side))
    }

    /// How many scatter entries each receive of an end has.
    fn receive_parts(&self, link: usize, side: usize) -> usize {
        let end = &self.links[link].ends[side];
        let shared = end.shared.and_then(|slot| self.nodes[side].shared[slot].as_ref());
        shared.map_or(end.shape.sges[1], |shared| shared.sges) as usize
    }

    /// A random request. A probe is a signalled send.
    fn order(
        &mut self,
        link: usize,
        side: usize,
        earlier: &[Order<L>],
        is_probe: bool,
    ) -> Order<L> {
        let (id, room) = (self.next_id, self.receive_parts(link, 1 - side) * PART);
        self.next_id += 1;
        let (Link { kind, ends, flows, .. }, random) = (&self.links[link], &mut self.random);
        let sges = ends[side].shape.sges[0] as usize;
        let inline_bytes = ends[side].qp.as_ref().and_then(|qp| qp.sizes()).unwrap().inline_bytes;
        let word = random.usize(..8) * 8;
        let verb = match (kind, random.u32(..10)) {
            _ if is_probe => Verb::Send,
            (_, 0) if ends[side].pane.is_some() && random.u32(..3) == 0 => Verb::Bind,
            (Kind::Ud, _) | (_, 0..4) => Verb::Send,
            (Kind::Uc, _) | (_, 4..7) => Verb::Write,
            (_, 7 | 8) => Verb::Read,
            _ if random.bool() => Verb::Add(random.u64(..)),
            _ => Verb::Swap(flows[side].word(word) ^ random.u64(..2), random.u64(..)),
        };
        let (carries, is_atomic) = (
            matches!(verb, Verb::Send | Verb::Write),
            matches!(verb, Verb::Add(_) | Verb::Swap(..)),
        );
        // What may be lost is known by its first eight bytes.
        let least = if kind.is_reliable() { 0 } else { 8 };
        let is_inline = carries && inline_bytes as usize >= least && random.u32(..3) == 0;
        let most = match (verb, kind) {
            _ if is_inline => inline_bytes as usize,
            (_, Kind::Ud) => PART,
            (Verb::Send, _) => room.min(sges * PART),
            _ => sges * PART,
        };
        let most = [most.min(64), most][random.usize(..2)];
        let len = match verb {
            Verb::Bind => 0,
            _ if is_atomic => 8,
            _ => random.usize(least..=most),
        };
        let offset = if is_atomic { word } else { random.usize(..=TARGET - len) };
        let bytes = if carries { payload(id, len) } else { JUNK[..len].to_vec() };
        let parts = match verb {
            _ if is_inline || verb == Verb::Bind => Vec::new(),
            _ => cut(&bytes, if is_atomic { 1 } else { sges }, random),
        };
        let immediate = (carries && random.u32(..3) == 0).then_some(id as u32);
        let mut order = Order {
            id,
            verb,
            loan: self.nodes[side].stock.lend(&parts, 0),
            bytes,
            offset,
            immediate,
            is_inline,
            has_bad_key: kind.is_reliable()
                && verb != Verb::Send
                && len != 0
                && random.u32(..1500) == 0,
            signaled: is_probe || random.bool(),
            solicited: (verb == Verb::Send || immediate.is_some()) && random.u32(..8) == 0,
            fenced: random.u32(..16) == 0,
        };
        // Without a fence, a read may see what a later request writes.
        let overlaps = |read: &Order<L>| {
            read.verb == Verb::Read && read.offset < offset + len && offset < read.range().end
        };
        order.fenced |=
            order.changes_memory() && flows[side].sends.iter().chain(earlier).any(overlaps);
        order
    }

    pub fn post_sends(&mut self) -> Result<(), Wrecked> {
        if let Some((link, side)) = self.busy_end()
            && let Some(room) = self.send_room(link, side)
        {
            let count =
                self.batch(room).min(self.nodes[side].stock.free.saturating_sub(RESERVE) / 3);
            self.send(link, side, count, false);
        }
        Ok(())
    }

    /// How many sends an end takes, if it can send.
    pub fn send_room(&self, link: usize, side: usize) -> Option<usize> {
        let Link { ends, flows, .. } = &self.links[link];
        let qp = ends[side].qp.as_ref().filter(|qp| ends[side].is_up && qp.sizes().is_some())?;
        let free = (ends[side].shape.depths[0] as usize).saturating_sub(flows[side].sends.len());
        // A card that stops may report silent sends as done, with no completion.
        let room = qp.room()[0];
        assert!(room == free || room > free && !L::IS_SAFE && self.terms(link).may_fail, "{room}");
        Some(room)
    }

    /// Posts a batch of random requests, or of probes.
    pub fn send(&mut self, link: usize, side: usize, count: usize, are_probes: bool) {
        let (room, mut orders) = (self.send_room(link, side).unwrap(), Vec::new());
        for index in 0..count {
            let mut order = self.order(link, side, &orders, are_probes);
            // A raw queue that is full of silent requests would stay so.
            order.signaled |= !L::IS_SAFE && index + 1 == room;
            orders.push(order);
        }
        let sizes = self.links[link].ends[side].qp.as_ref().and_then(|qp| qp.sizes()).unwrap();
        let mut expected =
            (count > room).then_some((room, Refusal::Full { depth: sizes.send_depth }));
        if let Some(index) = orders.iter().rposition(|order| order.is_inline)
            && index <= room
            && !are_probes
            && self.one_in(30)
        {
            let limit = u64::from(sizes.inline_bytes);
            orders[index].bytes.resize(limit as usize + 1, 0);
            expected = Some((index, Refusal::Inline { limit }));
        } else if let Some(index) =
            orders.iter().position(|order| matches!(order.verb, Verb::Add(_) | Verb::Swap(..)))
            && index <= room
            && L::IS_SAFE
            && self.one_in(30)
        {
            orders[index].offset += self.random.usize(1..8);
            expected = Some((index, Refusal::Misaligned));
        }
        for order in &orders {
            let Order {
                id, verb, offset, signaled, fenced, has_bad_key, is_inline, immediate, ..
            } = order;
            say!(
                self,
                "link {link} end {side}: send {id} {verb:?} of {} at {offset}, signalled {signaled}, fenced {fenced}, inline {is_inline}, {immediate:?}, bad key {has_bad_key}",
                order.bytes.len()
            );
        }

        let terms = self.terms(link);
        let Link { ends, flows, is_doomed, .. } = &mut self.links[link];
        let [near, far] = ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let srqn = match far.shared.and_then(|slot| self.nodes[1 - side].shared[slot].as_ref()) {
            Some(shared) if let Shared::Xrc(srq, _) = &shared.srq => srq.number(),
            _ => Srqn(0),
        };
        let peer = Peer {
            memory: far.target.remote(),
            qpn: far.qpn,
            address: near.address.as_ref(),
            srqn,
            pane: near.pane.as_ref(),
        };
        let posted = accepted(near.qp.as_mut().unwrap().send(&mut orders, &peer), count, expected);
        say!(self, "  {posted} posted");
        orders.drain(posted..).for_each(|order| self.nodes[side].stock.release(order.loan));
        *is_doomed |= orders.iter().any(|order| order.has_bad_key);
        orders.into_iter().for_each(|order| flows[side].posted(order, terms));
        self.counts.add("sends", posted as u64);
    }

    pub fn post_receives(&mut self) -> Result<(), Wrecked> {
        if let Some((link, side)) = self.busy_end()
            && let Some(room) = self.receive_room(link, side)
        {
            let count =
                self.batch(room).min(self.nodes[side].stock.free.saturating_sub(RESERVE) / 3);
            self.receive(link, side, count);
        }
        Ok(())
    }

    /// How many receives an end is sure to take, if it can receive.
    pub fn receive_room(&self, link: usize, side: usize) -> Option<usize> {
        let Link { ends, flows, .. } = &self.links[link];
        if let Some(slot) = ends[side].shared {
            let shared = self.nodes[side].shared[slot].as_ref()?;
            return Some((shared.depth as usize).saturating_sub(shared.inboxes.len()));
        }
        let (qp, depth) = (ends[side].qp.as_ref()?, ends[side].shape.depths[1] as usize);
        assert_eq!(qp.room()[1], depth - flows[1 - side].inboxes.len());
        (ends[side].is_up && depth != 0).then_some(qp.room()[1])
    }

    /// Posts a batch of receives, and returns how many were taken.
    pub fn receive(&mut self, link: usize, side: usize, count: usize) -> usize {
        let (room, parts) =
            (self.receive_room(link, side).unwrap(), self.receive_parts(link, side));
        let (Link { kind, ends, flows, .. }, node) = (&mut self.links[link], &mut self.nodes[side]);
        let lead = if *kind == Kind::Ud { GRH_BYTES } else { 0 };
        let ids = self.next_id..self.next_id + count as u64;
        let lend = |id| (id, node.stock.lend(&vec![&JUNK[..PART]; parts], lead));
        let mut inboxes = Vec::from_iter(ids.clone().map(lend));
        let all = inboxes.iter_mut().map(|(id, loan)| (*id, L::scatter(&mut loan.lent))).collect();
        let (outcome, room, depth, list) = match ends[side].shared {
            Some(slot) => {
                let shared = node.shared[slot].as_mut().unwrap();
                let outcome = shared.srq.post(all);
                let taken = outcome.as_ref().err().map_or(count, |rejected| rejected.index);
                let room = if shared.is_exact { room } else { room.max(taken) };
                (outcome, room, shared.depth, &mut shared.inboxes)
            }
            None => {
                let outcome = ends[side].qp.as_mut().unwrap().receive(all);
                (outcome, room, ends[side].shape.depths[1], &mut flows[1 - side].inboxes)
            }
        };
        let posted =
            accepted(outcome, count, (count > room).then_some((room, Refusal::Full { depth })));
        inboxes.drain(posted..).for_each(|(_, loan)| node.stock.release(loan));
        list.extend(inboxes);
        say!(self, "link {link} end {side}: receives {ids:?}, {posted} posted");
        self.next_id = ids.end;
        self.counts.add("receives", posted as u64);
        posted
    }
}
