//! The switch that joins every port of a fabric.
//!
//! Frames cross it in no time and wait in a queue until their card's next step. Like an InfiniBand
//! link it loses nothing to congestion: each sender has credit for a few frames, and waits for it.

mod bridge;
mod faults;
#[cfg(test)]
mod tests;
mod uplink;

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use bareverbs::{Guid, Mtu};

use crate::Fault;
use crate::subnet::{Assignment, Jack, Links, ManagedSwitch, PortSet, SWITCH_PORTS};
use crate::wire::{Frame, LinkLayer, variant_crc};
use bridge::Bridge;
use faults::WireFaults;
#[cfg(all(feature = "shared", target_os = "linux"))]
pub(crate) use uplink::Uplink;

const DEFAULT_QUEUE_DEPTH: usize = 32;
/// How long a packet that is held back waits for another to overtake it, in nanoseconds.
const REORDERING_DELAY: u64 = 2_000;
/// What a queue may hold in frames that took no credit, such as those from an outside wire.
const UNCREDITED_FRAMES: usize = 4096;

/// A packet as a tap sees it: as it was sent, before any [`Fault`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Captured<'a> {
    /// The fabric's time.
    pub time: Duration,
    /// How to read the bytes.
    pub layer: LinkLayer,
    /// An InfiniBand packet with both CRCs, or an Ethernet frame without its check sequence.
    pub bytes: &'a [u8],
}

/// What has become of the packets that entered the switch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// All that were sent.
    pub packets: u64,
    /// Those that met [`Fault::PacketLoss`].
    pub lost: u64,
    /// Those that met [`Fault::PacketDuplication`].
    pub duplicated: u64,
    /// Those that met [`Fault::PacketReordering`].
    pub reordered: u64,
    /// Those that met [`Fault::PacketCorruption`].
    pub corrupted: u64,
    /// Those for an address that no live port has, or for a port that has stopped taking frames.
    pub unroutable: u64,
}

pub(crate) type Tap = Box<dyn FnMut(&Captured<'_>) + Send>;
/// A tap that tells whether it wants more.
pub(crate) type Recorder = Box<dyn FnMut(&Captured<'_>) -> bool + Send>;

/// Where a card wants a frame to go. Its loopback passes here too, for taps and faults to see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Out,
    Back,
    Both,
}

/// Whether a frame counts against its sender's credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fare {
    Credit,
    /// For a frame that answers one just received, and so is bounded by that one's sender.
    Free,
}

struct Queued {
    frame: Frame,
    /// The port whose credit the frame holds.
    payer: Option<u8>,
}

struct Socket {
    layer: LinkLayer,
    plugged: bool,
    /// The far end is switched on.
    signal: bool,
    /// Takes frames for something that is not stepped with the fabric, and may never read them.
    outside: bool,
    /// Takes frames for other processes, whenever those have room.
    is_uplink: bool,
    up: bool,
    /// When a link that has flapped comes back.
    down_until: Option<u64>,
    trainings: u32,
    /// The packets from this port that wait in any queue.
    in_flight: usize,
    queue: VecDeque<Queued>,
    /// A frame that waits to be overtaken, and until when.
    held: Option<(Frame, u64)>,
}

pub(crate) struct Switch {
    sockets: Vec<Socket>,
    infiniband: ManagedSwitch,
    bridge: Bridge,
    faults: WireFaults,
    tap: Option<Tap>,
    recorders: Vec<Recorder>,
    spare: Vec<Frame>,
    depth: usize,
    singly: bool,
    now: u64,
    statistics: Statistics,
    uplink: Option<uplink::Link>,
    /// What a tap's times count from.
    pub(crate) epoch: u64,
}

impl fmt::Debug for Switch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Switch").field("statistics", &self.statistics).finish_non_exhaustive()
    }
}

impl Switch {
    pub(crate) fn new(seed: u64, subnet_manager: bool) -> Self {
        Self {
            sockets: Vec::new(),
            infiniband: ManagedSwitch::new(subnet_manager),
            bridge: Bridge::default(),
            faults: WireFaults::new(seed),
            tap: None,
            recorders: Vec::new(),
            spare: Vec::new(),
            depth: DEFAULT_QUEUE_DEPTH,
            singly: false,
            now: 0,
            statistics: Statistics::default(),
            uplink: None,
            epoch: 0,
        }
    }

    /// Sets how many frames each sender may have on their way.
    pub(crate) fn set_queue_depth(&mut self, frames: usize) {
        self.depth = frames.max(1);
    }

    pub(crate) fn set_tap(&mut self, tap: Option<Tap>) {
        self.tap = tap;
    }

    #[cfg(feature = "pcap")]
    pub(crate) fn add_recorder(&mut self, recorder: Recorder) {
        self.recorders.push(recorder);
    }

    pub(crate) fn statistics(&self) -> Statistics {
        self.statistics
    }

    /// Plugs a cable into the next free port.
    pub(crate) fn attach(&mut self, layer: LinkLayer) -> Option<Jack> {
        let number = Some(self.sockets.len() as u8 + 1).filter(|&number| number <= SWITCH_PORTS)?;
        self.sockets.push(Socket {
            layer,
            plugged: true,
            signal: false,
            outside: false,
            is_uplink: false,
            up: false,
            down_until: None,
            trainings: 0,
            in_flight: 0,
            queue: VecDeque::new(),
            held: None,
        });
        Some(Jack::new(number, layer))
    }

    /// Plugs in a wire that leads out of the fabric. It is served by `inject` and `receive`, and
    /// loses frames rather than hold up their senders.
    #[cfg(any(test, all(feature = "serve", target_os = "linux")))]
    pub(crate) fn attach_outside(&mut self, layer: LinkLayer) -> Option<Jack> {
        let jack = self.attach(layer)?;
        self.socket(jack.number()).outside = true;
        self.send_singly();
        self.set_signal(jack, true);
        Some(jack)
    }

    fn socket(&mut self, number: u8) -> &mut Socket {
        &mut self.sockets[usize::from(number) - 1]
    }

    pub(crate) fn set_cable(&mut self, jack: Jack, plugged: bool) {
        self.socket(jack.number()).plugged = plugged;
        self.train(jack.number(), true);
    }

    /// Takes a link up if it is `allowed` and can be, and down otherwise.
    fn train(&mut self, number: u8, allowed: bool) {
        let allowed = allowed && !self.infiniband.is_disabled(number);
        let Some(socket) = self.sockets.get_mut(usize::from(number) - 1) else { return };
        let up = allowed && socket.plugged && socket.signal && socket.down_until.is_none();
        if core::mem::replace(&mut socket.up, up) == up {
            return;
        }
        socket.trainings = socket.trainings.wrapping_add(1);
        socket.held = None;
        let jack = Jack::new(number, socket.layer);
        while let Some(frame) = self.receive(jack) {
            self.recycle(frame);
        }
        match jack.layer() {
            LinkLayer::InfiniBand => self.infiniband.set_link(number, up),
            _ => self.bridge.forget(number),
        }
    }

    #[inline]
    pub(crate) fn has_frames(&self, jack: Jack) -> bool {
        !self.behind(jack).queue.is_empty()
    }

    #[inline]
    fn behind(&self, jack: Jack) -> &Socket {
        &self.sockets[usize::from(jack.number()) - 1]
    }

    /// Whether packets may travel as [trains](Frame), because nothing looks at single ones. A board
    /// has no memory for them.
    #[inline]
    pub(crate) fn takes_trains(&self) -> bool {
        cfg!(feature = "std") && !self.singly && self.tap.is_none() && self.recorders.is_empty()
    }

    /// Ends the trains for good.
    pub(crate) fn send_singly(&mut self) {
        self.singly = true;
    }

    /// How many more frames the port may send now.
    #[inline]
    pub(crate) fn credit(&self, jack: Jack) -> usize {
        self.depth.saturating_sub(self.behind(jack).in_flight)
    }

    /// A buffer to build a frame in.
    #[inline]
    pub(crate) fn frame(&mut self) -> Frame {
        self.spare.pop().unwrap_or_default()
    }

    #[inline]
    pub(crate) fn recycle(&mut self, frame: Frame) {
        if self.spare.len() < 2 * self.depth * self.sockets.len() {
            self.spare.push(frame);
        }
    }

    /// The next frame for the port, to be given back to `recycle`.
    #[inline]
    pub(crate) fn receive(&mut self, jack: Jack) -> Option<Frame> {
        let Queued { frame, payer } = self.socket(jack.number()).queue.pop_front()?;
        if let Some(payer) = payer {
            self.socket(payer).in_flight -= frame.packets();
        }
        Some(frame)
    }

    /// Sends finished bytes from a port. Returns false, having sent nothing, if it has no credit.
    pub(crate) fn inject(&mut self, jack: Jack, bytes: &[u8]) -> bool {
        let room = self.credit(jack) > 0;
        if room {
            let mut frame = self.frame();
            frame.fill(bytes);
            self.send(jack, frame, Direction::Out, Fare::Credit);
        }
        room
    }

    pub(crate) fn send(&mut self, from: Jack, mut frame: Frame, direction: Direction, fare: Fare) {
        self.statistics.packets += frame.packets() as u64;
        self.capture(from.layer(), &mut frame);
        let mishap = if self.faults.any() { self.befall(from, &frame) } else { None };
        let mut ports = match (direction, from.layer()) {
            _ if !self.socket(from.number()).up => PortSet::default(),
            (Direction::Back, _) => PortSet::default(),
            (_, LinkLayer::Ethernet) => self.bridge.route(from.number(), frame.bytes()),
            _ => {
                let (ports, rewritten) = self.infiniband.route(from.number(), &mut frame);
                if rewritten {
                    self.capture(from.layer(), &mut frame);
                }
                ports
            }
        };
        if direction != Direction::Out {
            ports = ports.with(from.number());
        }
        let payer = (fare == Fare::Credit).then_some(from.number());
        match mishap {
            Some(Fault::PacketLoss) => {
                self.statistics.lost += 1;
                return self.recycle(frame);
            }
            Some(Fault::PacketDuplication) => {
                self.statistics.duplicated += 1;
                let copy = self.copy(&frame);
                self.deliver(from.layer(), ports, copy, payer, false);
            }
            Some(Fault::PacketReordering) => self.statistics.reordered += 1,
            Some(Fault::PacketCorruption) => {
                self.statistics.corrupted += 1;
                if !self.faults.corrupt(from.layer(), &mut frame) {
                    return self.recycle(frame);
                }
            }
            _ => {}
        }
        self.deliver(from.layer(), ports, frame, payer, mishap == Some(Fault::PacketReordering));
    }

    fn copy(&mut self, frame: &Frame) -> Frame {
        let mut copy = self.frame();
        copy.copy_from(frame);
        copy
    }

    #[inline]
    fn capture(&mut self, layer: LinkLayer, frame: &mut Frame) {
        if self.tap.is_some() || !self.recorders.is_empty() {
            self.show(layer, frame);
        }
    }

    #[cold]
    fn show(&mut self, layer: LinkLayer, frame: &mut Frame) {
        frame.seal(layer);
        let bytes = match layer {
            LinkLayer::InfiniBand => &[frame.bytes(), &variant_crc(frame.bytes())].concat(),
            _ => frame.bytes(),
        };
        let packet = Captured {
            time: Duration::from_nanos(self.epoch.saturating_add(self.now)),
            layer,
            bytes,
        };
        crate::foreign::run(|| {
            self.tap.iter_mut().for_each(|tap| tap(&packet));
            self.recorders.retain_mut(|recorder| recorder(&packet));
        });
    }

    /// Queues the frame at each of `ports` that can take it. The last gets the original.
    fn deliver(
        &mut self,
        layer: LinkLayer,
        ports: PortSet,
        frame: Frame,
        payer: Option<u8>,
        hold: bool,
    ) {
        let mut last = None;
        for number in ports {
            let socket =
                usize::from(number).checked_sub(1).and_then(|index| self.sockets.get(index));
            if socket.is_some_and(|socket| socket.up && socket.layer == layer)
                && let Some(earlier) = last.replace(number)
            {
                let copy = self.copy(&frame);
                self.enqueue(earlier, copy, payer, hold);
            }
        }
        match last {
            Some(number) => self.enqueue(number, frame, payer, hold),
            None => {
                self.statistics.unroutable += frame.packets() as u64;
                self.recycle(frame);
            }
        }
    }

    fn enqueue(&mut self, number: u8, mut frame: Frame, mut payer: Option<u8>, hold: bool) {
        let until = self.now.saturating_add(REORDERING_DELAY);
        let socket = self.socket(number);
        if socket.outside {
            frame.seal(socket.layer);
            payer = None;
        }
        if hold && socket.held.is_none() {
            socket.held = Some((frame, until));
        } else if payer.is_none() && !socket.is_uplink && socket.queue.len() >= UNCREDITED_FRAMES {
            self.statistics.unroutable += 1;
        } else {
            let packets = frame.packets();
            socket.queue.push_back(Queued { frame, payer });
            socket.release();
            if let Some(payer) = payer {
                self.socket(payer).in_flight += packets;
            }
        }
    }

    /// Does what is due at `now`. Returns whether anything was.
    pub(crate) fn step(&mut self, now: u64) -> bool {
        self.now = now;
        let mut busy = self.uplink.is_some() && self.exchange();
        while let Some(number) = self.infiniband.take_retraining() {
            self.train(number, false);
            self.train(number, true);
            busy = true;
        }
        if let Some((number, mut trap)) = self.infiniband.take_trap() {
            self.capture(LinkLayer::InfiniBand, &mut trap);
            self.deliver(LinkLayer::InfiniBand, PortSet::of(number), trap, None, false);
        }
        for number in 1..=self.sockets.len() as u8 {
            if self.socket(number).down_until.take_if(|until| *until <= now).is_some() {
                self.train(number, true);
                busy = true;
            }
            let socket = self.socket(number);
            if socket.held.as_ref().is_some_and(|&(_, until)| until <= now) {
                socket.release();
            }
            busy |= !socket.outside && !socket.is_uplink && !socket.queue.is_empty();
        }
        busy
    }

    pub(crate) fn next_deadline(&self) -> Option<u64> {
        let timers = |socket: &Socket| [socket.held.as_ref().map(|it| it.1), socket.down_until];
        self.sockets.iter().flat_map(timers).flatten().min()
    }
}

impl Socket {
    fn release(&mut self) {
        if let Some((frame, _)) = self.held.take() {
            self.queue.push_back(Queued { frame, payer: None });
        }
    }
}

impl Links for Switch {
    fn set_signal(&mut self, jack: Jack, signal: bool) {
        if core::mem::replace(&mut self.socket(jack.number()).signal, signal) != signal {
            self.train(jack.number(), true);
        }
    }

    #[inline]
    fn training(&self, jack: Jack) -> Option<u32> {
        let socket = self.behind(jack);
        socket.up.then_some(socket.trainings)
    }

    #[inline]
    fn signal(&self, jack: Jack) -> bool {
        self.behind(jack).signal
    }

    fn assignment(&mut self, jack: Jack, guid: Guid, mtu: Mtu) -> Option<Assignment> {
        self.infiniband.introduce(jack.number(), guid, mtu);
        self.infiniband.assignment(jack.number())
    }
}
