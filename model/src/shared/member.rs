//! One card on a shared fabric: how its frames come and go, and how its thread is woken.

use std::boxed::Box;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::vec::Vec;

use bareverbs::layout::Layout;
use bareverbs::{Guid, Lid};
use rustix::thread::futex;

use super::directory::{Place, View};
use super::memory::{Ring, Seat};
use super::{MAX_CARDS, SharedError};
use crate::pace::Alarm;
use crate::subnet::Assignment;
use crate::switch::Uplink;
use crate::wire::{Ethernet, Frame, LinkLayer, Lrh, is_multicast_lid};
use crate::{Capture, Card, Fabric, FabricOptions, FaultSpec, Time, world};

/// A process that has taken no frame for this long holds up nobody else: what is for it is set aside.
const STALL: Duration = Duration::from_millis(5);
/// The most frames that are set aside. Past that, the sender waits.
const MOST_ASIDE: usize = 4096;
/// How long the thread looks for another frame before it sleeps.
const SPIN: Duration = Duration::from_micros(100);

pub(super) fn join(place: &str) -> Result<Card, SharedError> {
    let place = Arc::new(Place::take(View::of(place)?)?);
    let (settings, seat) = (&place.view.settings, place.seat);
    let fabric = Fabric::with(
        FabricOptions::new().seed(settings.seed ^ place.number << 32).time(Time::Virtual),
    );
    fabric.world().first_card = seat;
    for spec in
        settings.faults.iter().filter(|it| it.card.is_none_or(|card| card as u64 == place.number))
    {
        fabric.arm(FaultSpec { card: None, ..*spec });
    }
    let file = settings.capture.as_ref().map(|path| File::options().append(true).open(path));
    let capture = file
        .map(|file| fabric.capture(Appender { file: file?, block: Vec::new(), has_begun: false }));
    let (card, _capture) = (fabric.add(settings.model)?, capture.transpose()?);

    let world = &mut *fabric.world();
    let port = world.card(0).port(1).map(|port| (port.jack().layer(), port.active_mtu()));
    let (layer, mtu) = port.ok_or(crate::Error::SwitchFull)?;
    let seats: Vec<_> =
        (0..MAX_CARDS).map(|seat| (Guid(world::node_guid(seat).0 + 1), mtu)).collect();
    let peer = |from| {
        let read = place.view.memory.ring(from, seat).done();
        Peer { read, seen: (0, Instant::now()), aside: VecDeque::new() }
    };
    let peers = (0..MAX_CARDS).map(peer).collect();
    let member = Member {
        place: place.clone(),
        layer,
        peers,
        stations: HashMap::new(),
        ready: 0,
        unfinished: 0,
        aside: 0,
        _capture,
    };
    world.switch.add_uplink(Box::new(member), seat as u8 + 1, &seats);
    world.pace.alarm =
        Some(Arc::new(Bell { view: place.view.clone(), seat, place: Arc::downgrade(&place) }));
    world.directory = Some(place);
    Ok(card)
}

/// Adds each flushed block to a capture in one write, which keeps those of different processes
/// apart. The first is the file's header, which the hub has written.
struct Appender {
    file: File,
    block: Vec<u8>,
    has_begun: bool,
}

impl Write for Appender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.block.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        let block = std::mem::take(&mut self.block);
        if std::mem::replace(&mut self.has_begun, true) {
            self.file.write_all(&block)
        } else {
            Ok(())
        }
    }
}

struct Peer {
    /// How far its ring to us has been read.
    read: u64,
    /// How far it had finished our ring to it at our last look, and since when.
    seen: (u64, Instant),
    aside: VecDeque<Frame>,
}

struct Member {
    place: Arc<Place>,
    layer: LinkLayer,
    peers: Vec<Peer>,
    /// The seats of the Ethernet addresses that have been heard. A seat keeps its address.
    stations: HashMap<[u8; 6], usize>,
    /// A bit for each seat whose ring may have frames, and for each whose frames we have not finished.
    ready: u64,
    unfinished: u64,
    /// How many frames have been set aside.
    aside: usize,
    _capture: Option<Capture>,
}

fn seats(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let seat = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(seat)
    })
}

impl Member {
    fn ring_to(&self, seat: usize) -> Ring<'_> {
        self.place.view.memory.ring(self.place.seat, seat)
    }

    fn seat_of(&self, lid: Lid, mac: [u8; 6]) -> Option<usize> {
        match self.layer {
            LinkLayer::InfiniBand => usize::from(lid.0)
                .checked_sub(Assignment::behind(1).lid.0.into())
                .filter(|&it| it < MAX_CARDS),
            _ => self.stations.get(&mac).copied(),
        }
    }

    /// The other seats with a holder that a frame is for.
    fn destinations(&self, frame: &Frame) -> u64 {
        let lid = Lrh::read_from(frame.bytes()).map_or(Lid(0), |it| it.get(Lrh::DESTINATION));
        let mac =
            Ethernet::read_from(frame.bytes()).map_or([0; 6], |it| it.get(Ethernet::DESTINATION));
        let floods = self.layer != LinkLayer::InfiniBand || is_multicast_lid(lid);
        let wanted = self.seat_of(lid, mac).map_or(if floods { u64::MAX } else { 0 }, |it| 1 << it);
        let is_held = |&seat: &usize| self.place.view.memory.seat(seat).holder.load(SeqCst) != 0;
        seats(wanted & !(1 << self.place.seat)).filter(is_held).fold(0, |set, seat| set | 1 << seat)
    }

    /// For how long a seat has had frames of ours and has finished none, as far as we have looked.
    fn idle_time(&mut self, seat: usize) -> Option<Duration> {
        let (done, written) = (self.ring_to(seat).done(), self.ring_to(seat).written());
        let (seen, now) = (&mut self.peers[seat].seen, Instant::now());
        if done == written || done != seen.0 {
            *seen = (done, now);
            return None;
        }
        Some(now - seen.1)
    }

    fn push(&mut self, seat: usize, frame: &Frame) {
        self.idle_time(seat);
        self.ring_to(seat).push(frame);
        let Seat { pending, bell, .. } = self.place.view.memory.seat(seat);
        pending.fetch_or(1 << self.place.seat, SeqCst);
        if bell.load(SeqCst) == LISTENING
            && bell.compare_exchange(LISTENING, RUNG, SeqCst, SeqCst).is_ok()
        {
            _ = futex::wake(bell, futex::Flags::empty(), u32::MAX >> 1);
        }
    }

    fn takes(&self, seat: usize, frame: &Frame) -> bool {
        self.peers[seat].aside.is_empty() && self.ring_to(seat).has_room(frame)
    }

    /// Whether a seat that has no room is stalled. One that has died is cleared.
    fn is_stuck(&mut self, seat: usize) -> bool {
        let is_stuck = self.idle_time(seat).is_some_and(|time| time >= STALL);
        if is_stuck && !self.place.view.is_alive(seat) {
            self.aside -= std::mem::take(&mut self.peers[seat].aside).len();
        }
        is_stuck
    }
}

impl Uplink for Member {
    fn send(&mut self, frame: &Frame) -> bool {
        let mut all = seats(self.destinations(frame));
        if !all
            .all(|seat| self.takes(seat, frame) || self.is_stuck(seat) && self.aside < MOST_ASIDE)
        {
            return false;
        }
        for seat in seats(self.destinations(frame)) {
            if self.takes(seat, frame) {
                self.push(seat, frame);
            } else {
                let mut copy = Frame::default();
                copy.copy_from(frame);
                self.peers[seat].aside.push_back(copy);
                self.aside += 1;
            }
        }
        true
    }

    /// Senders take turns: each gives one frame before any gives its next.
    fn receive(&mut self, into: &mut Frame) -> bool {
        let (memory, own) = (&self.place.view.memory, self.place.seat);
        let pending = &memory.seat(own).pending;
        if self.ready == 0 && pending.load(SeqCst) != 0 {
            self.ready = pending.swap(0, SeqCst);
        }
        for seat in seats(self.ready) {
            self.ready &= !(1 << seat);
            let (ring, read) = (memory.ring(seat, own), &mut self.peers[seat].read);
            if ring.pop(read, into) {
                self.unfinished |= 1 << seat;
                if *read != ring.written() {
                    pending.fetch_or(1 << seat, SeqCst);
                }
                let header =
                    Ethernet::read_from(into.bytes()).filter(|_| self.layer == LinkLayer::Ethernet);
                self.stations.extend(header.map(|it| (it.get(Ethernet::SOURCE), seat)));
                return true;
            }
        }
        pending.load(SeqCst) != 0 && self.receive(into)
    }

    fn commit(&mut self) -> bool {
        for seat in seats(std::mem::take(&mut self.unfinished)) {
            self.place.view.memory.ring(seat, self.place.seat).finish(self.peers[seat].read);
        }
        for seat in 0..if self.aside == 0 { 0 } else { MAX_CARDS } {
            while self.peers[seat].aside.front().is_some_and(|it| self.ring_to(seat).has_room(it)) {
                self.peers[seat].aside.pop_front().iter().for_each(|frame| self.push(seat, frame));
                self.aside -= 1;
            }
            if !self.peers[seat].aside.is_empty() {
                self.is_stuck(seat);
            }
        }
        self.aside != 0
    }

    fn is_stalled(&mut self, lid: Lid, mac: [u8; 6]) -> bool {
        let known = self.seat_of(lid, mac).filter(|&seat| seat != self.place.seat);
        self.aside >= MOST_ASIDE
            || known.is_some_and(|seat| {
                let is_behind =
                    self.idle_time(seat).is_some() || !self.peers[seat].aside.is_empty();
                is_behind && self.place.view.is_alive(seat)
            })
    }
}

/// What a seat's futex holds.
const AWAKE: u32 = 0;
const RUNG: u32 = 1;
const NAPPING: u32 = 2;
const LISTENING: u32 = 3;

struct Bell {
    view: Arc<View>,
    seat: usize,
    /// The thread may outlive the card by a moment, and the seat may then be another's.
    place: Weak<Place>,
}

impl Alarm for Bell {
    fn sleep(&self, time: Duration, listens: bool, is_busy: bool) {
        let Seat { bell, pending, .. } = self.view.memory.seat(self.seat);
        let has_frames = || listens && pending.load(SeqCst) != 0;
        let start = Instant::now();
        while listens && is_busy && !has_frames() && start.elapsed() < SPIN.min(time) {
            std::thread::yield_now();
        }
        let state = if listens { LISTENING } else { NAPPING };
        let is_ours = || self.place.strong_count() != 0;
        if is_ours() && bell.swap(state, SeqCst) != RUNG && !has_frames() {
            let time = futex::Timespec::try_from(time).ok();
            _ = futex::wait(bell, futex::Flags::empty(), state, time.as_ref());
        }
        if is_ours() {
            bell.store(AWAKE, SeqCst);
        }
    }

    fn ring(&self) {
        let bell = &self.view.memory.seat(self.seat).bell;
        if bell.swap(RUNG, SeqCst) >= NAPPING {
            _ = futex::wake(bell, futex::Flags::empty(), u32::MAX >> 1);
        }
    }
}
