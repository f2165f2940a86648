//! Sending a message until it is answered.
//!
//! A QP1 may hold as few as 15 messages, and drops the rest. So only a few of ours are unanswered at
//! a time, and a lost one is repeated soon, with pauses that double.

use core::time::Duration;

use super::machine::{Io, Machine, Queue, Stage};
use super::messages::Bytes;
use super::table::{Chain, Index};
use crate::backend::manager::Purpose;
use crate::connect::Refusal;

/// The longest pause, as a power of two of 4.096 µs: 1.07 s. A REQ tells the peer.
pub const LONGEST_PAUSE: u8 = 18;
/// How many of those we wait for an answer, after the first. A REQ has no room for more.
pub const RETRIES: u8 = 15;
/// The first pause, 17 ms, and that between looks for a station, 1 ms.
const FIRST_PAUSE: u8 = 12;
const FIRST_LOOK: u8 = 8;
/// How long ARP and the subnet administrator may take.
const LOCATING: Duration = Duration::from_secs(4);
/// How many messages of a lane may be unanswered, unless they have been so for the first pause.
const WINDOW: usize = 7;
/// Timers run out together at multiples of this, because each time all entries are looked at.
const TICK: u64 = 1 << 20;

/// A time of the protocol.
pub fn time(log: u8) -> Duration {
    Duration::from_nanos(4096 << log)
}

/// Messages to peers that have died must not hold up new connections.
#[derive(Clone, Copy)]
pub enum Lane {
    New,
    /// Repeats, and farewells.
    Later,
}

pub struct Outgoing {
    pub waiting: Chain,
    /// Whose messages are unanswered, and until when each counts.
    sent: [Option<(Index, Duration)>; WINDOW],
}

impl Default for Outgoing {
    fn default() -> Self {
        Self { waiting: Chain::EMPTY, sent: [None; _] }
    }
}

#[derive(Clone, Copy)]
pub struct Retry {
    pause: u8,
    /// It is set when the message is first sent.
    give_up: Option<Duration>,
    /// What the peer has said, where that may pass.
    pub refusal: Option<Refusal>,
    /// Whether its station has been looked for.
    pub has_looked: bool,
}

impl Retry {
    pub const fn new() -> Self {
        Self { pause: FIRST_PAUSE, give_up: None, refusal: None, has_looked: false }
    }
}

impl Machine {
    /// Moves an entry to a stage in which it sends `message` until that is answered.
    pub fn ask(&mut self, index: Index, stage: Stage, message: Bytes) {
        self.settle(index);
        let entry = &mut self.table[index];
        (entry.stage, entry.message, entry.retry) = (stage, message, Retry::new());
        if stage == Stage::Locating && entry.origin.is_ethernet {
            entry.retry.pause = FIRST_LOOK;
        }
        let lane = if stage == Stage::Closing { Lane::Later } else { Lane::New };
        self.requeue(index, Some(Queue::Lane(lane)));
    }

    /// Stops an entry's timer and its sending.
    pub fn settle(&mut self, index: Index) {
        self.leave_window(index);
        self.touch(index);
        self.requeue(index, None);
        self.table.set_timer(index, Duration::MAX);
    }

    pub fn leave_window(&mut self, index: Index) {
        for sent in self.lanes.iter_mut().flat_map(|lane| &mut lane.sent) {
            sent.take_if(|sent| sent.0 == index);
        }
    }

    /// Takes note that the peer has the message, and needs that `much` longer.
    pub fn wait_longer(&mut self, io: &Io<'_>, index: Index, much: u8) {
        self.settle(index);
        let retry = &mut self.table[index].retry;
        // The answer may be a REJ, which is sent once, so we go on asking.
        retry.pause = LONGEST_PAUSE;
        retry.give_up = retry.give_up.max(Some(io.now + time(much.min(24)) + time(LONGEST_PAUSE)));
        self.pause(io, index);
    }

    /// Waits for the time to send again. The pauses vary, so that many senders do not stay in step.
    pub fn pause(&mut self, io: &Io<'_>, index: Index) {
        let pause = time(self.table[index].retry.pause).as_nanos() as u64;
        let due = io.now.as_nanos() as u64 + pause - self.random() % (pause / 4);
        self.table.set_timer(index, Duration::from_nanos(due.next_multiple_of(TICK)));
    }

    /// Handles the timers that have run out, and tells whether there were any.
    pub fn expire(&mut self, io: &mut Io<'_>) -> bool {
        let mut any = false;
        if self.table.start_sweep(io.now) {
            for index in self.table.indices() {
                if self.table.take_due(index, io.now) {
                    self.time_out(io, index);
                    any = true;
                }
            }
        }
        any
    }

    fn time_out(&mut self, io: &mut Io<'_>, index: Index) {
        let entry = &mut self.table[index];
        let Retry { pause, give_up, refusal, .. } = &mut entry.retry;
        let refusal = match entry.stage {
            Stage::Offered | Stage::Over => return self.forget(index),
            Stage::Taken | Stage::Open => return,
            _ if give_up.is_none_or(|it| io.now < it) => {
                *pause = LONGEST_PAUSE.min(*pause + 1);
                return self.requeue(index, Some(Queue::Lane(Lane::Later)));
            }
            Stage::Closing => return self.end(io, index),
            Stage::Locating if entry.origin.is_ethernet => Refusal::NoRoute,
            Stage::Locating => Refusal::NoAdministrator,
            _ if entry.purpose == Purpose::Group => Refusal::NoAdministrator,
            _ => refusal.unwrap_or(Refusal::NoAnswer),
        };
        if entry.purpose == Purpose::Connection && entry.stage != Stage::Locating {
            self.send_timeout(io, index);
        }
        self.fail(io, index, refusal);
    }

    /// Sends what may be sent, and tells whether there was anything. Before the card closes, all
    /// may be: that is `at_last`.
    pub fn transmit(&mut self, io: &mut Io<'_>, at_last: bool) -> bool {
        let mut has_sent = false;
        for lane in 0..self.lanes.len() {
            while let Some(index) = self.lanes[lane].waiting.first() {
                let entry = &self.table[index];
                let is_free =
                    |sent: &Option<(Index, _)>| at_last || sent.is_none_or(|it| it.1 <= io.now);
                let place = self.lanes[lane].sent.iter().position(is_free);
                let needs_station = entry.stage == Stage::Locating && entry.origin.is_ethernet;
                match place {
                    _ if needs_station => {}
                    Some(place) if io.wire.send(&entry.to, &entry.message) => {
                        self.counters.retries += u64::from(entry.retry.give_up.is_some());
                        self.lanes[lane].sent[place] = Some((index, io.now + time(FIRST_PAUSE)));
                    }
                    _ => break,
                }
                self.await_answer(io, index);
                if needs_station {
                    self.find_station(io, index);
                }
                has_sent = true;
            }
        }
        has_sent
    }

    fn await_answer(&mut self, io: &Io<'_>, index: Index) {
        let entry = &mut self.table[index];
        let patience = match entry.stage == Stage::Locating || entry.purpose == Purpose::Group {
            true => LOCATING,
            false => time(LONGEST_PAUSE) * (u32::from(RETRIES) + 1),
        };
        entry.retry.give_up.get_or_insert(io.now + patience);
        self.requeue(index, None);
        self.pause(io, index);
    }

    /// When there is next something to do, if no packet comes.
    pub fn deadline(&self, now: Duration) -> Duration {
        let held_up = self.lanes.iter().filter(|lane| lane.waiting.len() != 0);
        let opens = held_up.flat_map(|lane| lane.sent).map(|sent| sent.map_or(now, |it| it.1));
        // With room in the window, it is the card's send queue that is full.
        opens.map(|it| it.max(now + time(FIRST_LOOK))).fold(self.table.earliest(), Duration::min)
    }
}
