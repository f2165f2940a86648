//! The reference: what has been posted, and what must come of it.
//!
//! It is a few lists for each end of a link. A reliable connection runs its requests in order, so
//! the result of each is known when it is posted, from a copy of the peer's memory.

use std::collections::VecDeque;
use std::ops::Range;

use bareverbs::{Exposed, GRH_BYTES, Opcode, Status};

use crate::Counts;
use crate::memory::{Loan, Memory, Stock};
use crate::queues::Kind;

/// The size of the memory that a peer reads and writes. It is small, so that requests overlap.
pub const TARGET: usize = 6000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Send,
    Write,
    Read,
    Add(u64),
    Swap(u64, u64),
    Bind,
}

/// A request for a send queue.
pub struct Order<L: Memory> {
    pub id: u64,
    pub verb: Verb,
    /// What it carries, or what it must bring back.
    pub bytes: Vec<u8>,
    /// Where in the peer's memory it acts.
    pub offset: usize,
    pub immediate: Option<u32>,
    pub is_inline: bool,
    pub has_bad_key: bool,
    pub signaled: bool,
    pub solicited: bool,
    pub fenced: bool,
    pub loan: Loan<L>,
}

impl<L: Memory> Order<L> {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.bytes.len()
    }

    pub fn changes_memory(&self) -> bool {
        !matches!(self.verb, Verb::Send | Verb::Read | Verb::Bind)
    }

    fn opcode(&self) -> Opcode {
        match self.verb {
            Verb::Send => Opcode::Send,
            Verb::Write => Opcode::Write,
            Verb::Read => Opcode::Read,
            Verb::Add(_) => Opcode::FetchAdd,
            Verb::Swap(..) => Opcode::CompareSwap,
            Verb::Bind => Opcode::Bind,
        }
    }
}

/// What a receive must report.
#[derive(Debug, PartialEq, Eq)]
struct Arrival {
    opcode: Opcode,
    len: usize,
    immediate: Option<u32>,
    bytes: Vec<u8>,
}

/// A request of the peer that takes a receive.
struct Message {
    id: u64,
    arrival: Arrival,
    solicited: bool,
    /// Its sender has seen it succeed, or nothing on its way can lose it.
    is_due: bool,
}

/// Receives that have been posted, by their identifiers, which grow.
pub type Inboxes<L> = VecDeque<(u64, Loan<L>)>;

/// How far a completion can be held to the rules, given the faults so far.
#[derive(Clone, Copy)]
pub struct Terms {
    pub kind: Kind,
    /// Something has happened that lets this link's requests fail.
    pub may_fail: bool,
    /// Packets may be lost, repeated or overtaken.
    pub is_noisy: bool,
    /// The card has written nonsense in the place of an entry, so only identifiers can be checked.
    pub has_lied: bool,
}

/// One direction of a link: one end's sends, and the other's receives and memory.
pub struct Flow<L: Memory> {
    pub sends: VecDeque<Order<L>>,
    /// The receiver's own. A shared queue has its own list.
    pub inboxes: Inboxes<L>,
    messages: VecDeque<Message>,
    /// Whether a send, and a receive, has failed.
    stopped: [bool; 2],
    last_receive: u64,
    /// What the receiver's memory will hold, where `is_known`.
    shadow: Vec<u8>,
    is_known: Vec<bool>,
}

impl<L: Memory> Flow<L> {
    pub fn new(target: &Exposed) -> Self {
        Self {
            sends: VecDeque::new(),
            inboxes: VecDeque::new(),
            messages: VecDeque::new(),
            stopped: [false; 2],
            last_receive: 0,
            shadow: contents(target),
            is_known: vec![true; TARGET],
        }
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.shadow[offset..][..8].try_into().unwrap())
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped.contains(&true)
    }

    /// How many messages have been posted and not received.
    pub fn awaited(&self) -> usize {
        self.messages.len()
    }

    /// Takes note of a request that has been posted, and works out its result.
    pub fn posted(&mut self, mut order: Order<L>, terms: Terms) {
        let takes_receive = order.verb == Verb::Send || order.immediate.is_some();
        let is_sure = !terms.is_noisy && (!takes_receive || self.inboxes.len() > self.awaited());
        if takes_receive {
            let (len, immediate) = (order.bytes.len(), order.immediate);
            let arrival = match order.verb {
                Verb::Send => {
                    Arrival { opcode: Opcode::Recv, len, immediate, bytes: order.bytes.clone() }
                }
                _ => Arrival { opcode: Opcode::RecvWrite, len, immediate, bytes: Vec::new() },
            };
            let is_due = is_sure && !terms.kind.is_reliable();
            let Order { id, solicited, .. } = order;
            self.messages.push_back(Message { id, arrival, solicited, is_due });
        }
        let range = order.range();
        match order.verb {
            Verb::Send | Verb::Bind => {}
            _ if order.has_bad_key => {}
            Verb::Write => self.shadow[range.clone()].copy_from_slice(&order.bytes),
            Verb::Read => order.bytes = self.shadow[range.clone()].to_vec(),
            Verb::Add(_) | Verb::Swap(..) => {
                let old = self.word(order.offset);
                let new = match order.verb {
                    Verb::Add(add) => old.wrapping_add(add),
                    Verb::Swap(compare, swap) if compare == old => swap,
                    _ => old,
                };
                order.bytes = old.to_ne_bytes().to_vec();
                self.shadow[range.clone()].copy_from_slice(&new.to_ne_bytes());
            }
        }
        if order.changes_memory() && !terms.kind.is_reliable() && !is_sure {
            self.is_known[range].fill(false);
        }
        self.sends.push_back(order);
    }

    /// The first failure of a queue needs a cause, and all after it are flushes.
    fn check_status(&mut self, side: usize, status: Status, terms: Terms, counts: &mut Counts) {
        if status != Status::Success {
            counts.add(if status == Status::Flushed { "flushes" } else { "failures" }, 1);
        }
        if terms.has_lied {
            return;
        }
        assert!(!self.stopped[side] || status == Status::Flushed, "{status:?} after a failure");
        assert!(status == Status::Success || terms.may_fail, "{status:?} with no cause");
        assert_ne!(status, Status::Malformed);
        self.stopped[side] = status != Status::Success;
    }

    /// Checks the oldest `count` sends, which have ended with no completion.
    pub fn passed(
        &mut self,
        count: usize,
        stock: &mut Stock<L>,
        terms: Terms,
        counts: &mut Counts,
    ) {
        for _ in 0..count {
            let order = self.sends.pop_front().unwrap();
            let may_be_silent = !order.signaled && !self.stopped[0] || terms.has_lied;
            assert!(may_be_silent && !L::IS_SAFE, "send {} has no completion", order.id);
            self.succeeded(order, None, stock, terms, counts);
        }
    }

    /// Checks a send's completion, which stands for the silent ones before it too.
    pub fn sent(
        &mut self,
        completion: &L::Completion,
        stock: &mut Stock<L>,
        terms: Terms,
        counts: &mut Counts,
    ) {
        let done = completion.as_ref();
        let place = self.sends.iter().position(|order| order.id == done.id());
        let place = place.expect("a completion should be for an outstanding send");
        self.passed(place, stock, terms, counts);
        let order = self.sends.pop_front().unwrap();
        assert_eq!(done.opcode(), order.opcode());
        self.check_status(0, done.status(), terms, counts);
        if done.status() != Status::Success {
            assert_eq!(done.bytes(), 0, "a failure has a length");
            let loan = self.abandon(order);
            return drop(stock.settle(loan, Some(completion)));
        }
        assert!(order.signaled || L::IS_SAFE, "an unsignalled send has a completion");
        assert_eq!(done.bytes() as usize, order.bytes.len());
        self.succeeded(order, Some(completion), stock, terms, counts);
    }

    fn succeeded(
        &mut self,
        order: Order<L>,
        completion: Option<&L::Completion>,
        stock: &mut Stock<L>,
        terms: Terms,
        counts: &mut Counts,
    ) {
        let contents = stock.settle(order.loan, completion);
        if terms.has_lied {
            return;
        }
        assert!(!order.has_bad_key, "request {} succeeded with a bad key", order.id);
        assert!(order.is_inline || contents == order.bytes, "request {} has wrong data", order.id);
        if !matches!(order.verb, Verb::Send | Verb::Write | Verb::Bind) {
            counts.add("reads and atomics checked", 1);
        }
        if let Ok(index) = self.messages.binary_search_by_key(&order.id, |message| message.id) {
            self.messages[index].is_due |= terms.kind.is_reliable();
        }
    }

    /// Gives up on a request, which may have run in whole, in part or not at all.
    pub fn abandon(&mut self, order: Order<L>) -> Loan<L> {
        if order.changes_memory() && !order.has_bad_key {
            self.is_known[order.range()].fill(false);
        }
        order.loan
    }

    /// Checks a receive's completion. It returns the sender's identifier, if that solicited an event.
    pub fn received(
        &mut self,
        completion: &L::Completion,
        shared: Option<&mut Inboxes<L>>,
        stock: &mut Stock<L>,
        terms: Terms,
        counts: &mut Counts,
    ) -> Option<u64> {
        let (done, is_shared) = (completion.as_ref(), shared.is_some());
        let inboxes = shared.unwrap_or(&mut self.inboxes);
        let place = inboxes.iter().position(|(id, _)| *id == done.id());
        let place = place.expect("a completion should be for an outstanding receive");
        assert!((place == 0 || is_shared) && done.id() > self.last_receive, "it is out of order");
        self.last_receive = done.id();
        let mut bytes = stock.settle(inboxes.remove(place).unwrap().1, Some(completion));
        self.check_status(1, done.status(), terms, counts);
        if done.status() != Status::Success {
            assert_eq!(done.bytes(), 0, "a failure has a length");
        }
        if done.status() != Status::Success || terms.has_lied {
            return None;
        }

        let lead = if terms.kind == Kind::Ud && !L::IS_SAFE { GRH_BYTES } else { 0 };
        let (opcode, len) = (done.opcode(), done.bytes() as usize - lead);
        bytes.drain(..lead);
        bytes.truncate(if opcode == Opcode::Recv { len } else { 0 });
        let arrival = Arrival { opcode, len, immediate: done.immediate(), bytes };
        let place = self.messages.iter().position(|message| message.arrival == arrival);
        let place = place.unwrap_or_else(|| panic!("nothing like this is on its way: {arrival:?}"));
        let Message { id, solicited, .. } = self.messages[place];
        // An unreliable transport passes on whatever the network does.
        if terms.kind.is_reliable() || !terms.is_noisy {
            for lost in self.messages.drain(..=place).take(place) {
                let may_be_lost = !terms.kind.is_reliable() && (!lost.is_due || terms.may_fail);
                assert!(may_be_lost, "message {id} came, but not {}", lost.id);
            }
        }
        counts.add("messages checked", 1);
        solicited.then_some(id)
    }

    /// Once the receiver has been given all its completions: each message that is due has arrived.
    pub fn check_arrivals(&self, terms: Terms) {
        if let Some(lost) = self.messages.iter().find(|message| message.is_due) {
            assert!(terms.may_fail && !terms.kind.is_reliable(), "message {} is lost", lost.id);
        }
    }

    /// Once nothing is on its way: the receiver's memory holds what the requests wrote.
    pub fn check_memory(&mut self, target: &Exposed, terms: Terms) {
        let found = contents(target);
        if !terms.has_lied && (terms.kind.is_reliable() || !terms.may_fail) {
            let is_wrong = |&at: &usize| self.is_known[at] && found[at] != self.shadow[at];
            assert_eq!((0..TARGET).find(is_wrong), None, "a byte of the target is wrong");
        }
        self.shadow = found;
        self.is_known.fill(true);
        if !terms.kind.is_reliable() {
            self.messages.clear();
        }
    }
}

fn contents(target: &Exposed) -> Vec<u8> {
    let mut bytes = vec![0; TARGET];
    target.read(0, &mut bytes).unwrap();
    bytes
}
