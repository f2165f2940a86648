//! ARP and IPv6's neighbour discovery: the stations that have peers' addresses. A family only
//! carries the frames.

use core::net::{Ipv4Addr, Ipv6Addr};
use core::time::Duration;

use super::roce::{Mac, RocePort, group};
use crate::hal::Clock;
use crate::layout::Layout;
use crate::sync::Deadline;
use crate::{Error, Gid, Result, layouts};

/// The EtherTypes of the frames that a port must take.
pub const ETHER_TYPES: [u16; 2] = [0x0806, 0x86dd];
const VLAN: u16 = 0x8100;
/// The start of every ARP message about IPv4 on Ethernet (RFC 826), from its EtherType on.
const ARP_FOR_IPV4: [u8; 9] = [0x08, 0x06, 0, 1, 0x08, 0x00, 6, 4, 0];
const REQUEST: u8 = 1;
const REPLY: u8 = 2;
/// ICMPv6, with the hop limit which shows that no router has passed it on (RFC 4861, section 7.1).
const ON_LINK_ICMP: u16 = 58 << 8 | 255;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const ALL_NODES: Gid = Gid(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1).octets());
/// The group that a solicitation goes to, but for its target's last three bytes (RFC 4291, 2.7.1).
const SOLICITED_NODE: Gid = Gid(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0).octets());
/// How often a peer's address is asked for, and how long each time.
const TRIES: u32 = 3;
const TIMEOUT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_micros(200);

layouts! {
    /// Every frame that we send, padded, and as much as we read of any other.
    pub struct Frame[90, Big] {
        TO: Mac = bytes(0);
        FROM: Mac = bytes(6);
        PLAIN: Message = bytes(12);
        ETHER_TYPE: u16 = half(12);
        VLAN: u16 = half(14)[11:0];
        TAGGED: Message = bytes(16);
    }

    /// An EtherType, and a message of either protocol.
    pub struct Message[74, Big] {
        ARP: [u8; 9] = bytes(0);
        OPERATION: u8 = byte(9);
        SENDER_MAC: Mac = bytes(10);
        SENDER: [u8; 4] = bytes(16);
        TARGET_MAC: Mac = bytes(20);
        TARGET: [u8; 4] = bytes(26);

        ETHER_TYPE: u16 = half(0);
        VERSION: u8 = byte(2)[7:4];
        LENGTH: u16 = half(6);
        PROTOCOL: u16 = half(8);
        SOURCE: Gid = bytes(10);
        DESTINATION: Gid = bytes(26);
        KIND: u8 = byte(42);
        CHECKSUM: u16 = half(44);
        IS_SOLICITED: bool = byte(46)[6];
        OVERRIDES: bool = byte(46)[5];
        SUBJECT: Gid = bytes(50);
        /// The first option: 1 for the sender's station and 2 for the subject's, in 8 bytes.
        OPTION: u8 = byte(66);
        OPTION_UNITS: u8 = byte(67);
        STATION: Mac = bytes(68);
    }
}

/// What either protocol says: `sender` is at that station, and it asks for `target` or answers it.
#[derive(Clone, Copy)]
struct Statement {
    sender: Gid,
    station: Mac,
    target: Gid,
    asks: bool,
}

impl Statement {
    fn read(port: &RocePort, frame: &Frame, len: usize) -> Option<Self> {
        use Message as M;
        let (vlan, start) = match frame.get(Frame::ETHER_TYPE) {
            VLAN => (frame.get(Frame::VLAN), Frame::TAGGED.offset()),
            _ => (0, Frame::PLAIN.offset()),
        };
        (vlan == port.vlan).then_some(())?;
        let (message, len) = (M::read_from(frame.0.get(start..)?)?, len.saturating_sub(start));
        if message.get(M::ARP) == ARP_FOR_IPV4 && len >= M::TARGET.offset() + 4 {
            let mapped = |octets| Ipv4Addr::from_octets(octets).to_ipv6_mapped().into();
            let (sender, target) = (mapped(message.get(M::SENDER)), mapped(message.get(M::TARGET)));
            let (station, asks) =
                (message.get(M::SENDER_MAC), message.get(M::OPERATION) == REQUEST);
            return Some(Self { sender, station, target, asks });
        }
        let kind = (message.get(M::ETHER_TYPE), message.get(M::PROTOCOL));
        (kind == (ETHER_TYPES[1], ON_LINK_ICMP) && len >= M::OPTION.offset()).then_some(())?;
        let (sender, target, option) = match message.get(M::KIND) {
            SOLICITATION => (message.get(M::SOURCE), message.get(M::SUBJECT), REQUEST),
            ADVERTISEMENT => (message.get(M::SUBJECT), message.get(M::DESTINATION), REPLY),
            _ => return None,
        };
        let has_station = len >= M::SIZE && message.get(M::OPTION) == option;
        let station = if has_station { message.get(M::STATION) } else { frame.get(Frame::FROM) };
        (!target.is_ipv4()).then_some(Self { sender, station, target, asks: option == REQUEST })
    }

    /// Its frame, which goes to the station `to` unless that is unknown.
    #[inline(never)]
    fn write(&self, port: &RocePort, mut to: Mac) -> Frame {
        use Message as M;
        let (Self { sender, station, target, asks }, mut message) = (*self, M::ZERO);
        let operation = if asks { REQUEST } else { REPLY };
        if let (Some(&from), Some(&whom), true) =
            (sender.0.last_chunk(), target.0.last_chunk(), sender.is_ipv4())
        {
            message.set(M::ARP, ARP_FOR_IPV4);
            message.set(M::OPERATION, operation);
            message.set(M::SENDER_MAC, station);
            message.set(M::SENDER, from);
            message.set(M::TARGET_MAC, to);
            message.set(M::TARGET, whom);
            to = if asks { [0xff; _] } else { to };
        } else {
            // A station that tests whether an address is free has none yet (RFC 4861, section 7.2.4).
            let is_test = target == Gid::default();
            let mut destination = if is_test { ALL_NODES } else { target };
            if asks {
                destination.0[..13].copy_from_slice(&SOLICITED_NODE.0[..13]);
            }
            to = group(&destination).unwrap_or(to);
            message.set(M::ETHER_TYPE, ETHER_TYPES[1]);
            message.set(M::VERSION, 6);
            message.set(M::LENGTH, (M::SIZE - M::KIND.offset()) as u16);
            message.set(M::PROTOCOL, ON_LINK_ICMP);
            message.set(M::SOURCE, sender);
            message.set(M::DESTINATION, destination);
            message.set(M::KIND, if asks { SOLICITATION } else { ADVERTISEMENT });
            message.set(M::IS_SOLICITED, !asks && !is_test);
            message.set(M::OVERRIDES, !asks);
            message.set(M::SUBJECT, if asks { target } else { sender });
            message.set(M::OPTION, operation);
            message.set(M::OPTION_UNITS, 1);
            message.set(M::STATION, station);
            message.set(M::CHECKSUM, message.checksum());
        }
        let mut frame = Frame::ZERO;
        frame.set(Frame::TO, to);
        frame.set(Frame::FROM, station);
        frame.set(Frame::ETHER_TYPE, VLAN);
        frame.set(Frame::VLAN, port.vlan);
        frame.set(if port.vlan == 0 { Frame::PLAIN } else { Frame::TAGGED }, message);
        frame
    }
}

impl Message {
    /// It covers both addresses, the length and the protocol too (RFC 4443, section 2.3).
    fn checksum(&self) -> u16 {
        let (halves, _) = self.0[Self::SOURCE.offset()..].as_chunks();
        let rest = u32::from(self.get(Self::LENGTH) + (ON_LINK_ICMP >> 8));
        let sum = halves.iter().fold(rest, |sum, &half| sum + u32::from(u16::from_be_bytes(half)));
        !((sum % 0xffff) as u16)
    }
}

#[derive(Default)]
pub struct Neighbours {
    /// The stations that have spoken to us. A new one takes the place after the last new one's, and
    /// a free place has the address zero.
    known: [(Gid, Mac); 16],
    newest: usize,
}

impl Neighbours {
    #[inline(never)]
    fn entry(&mut self, address: &Gid) -> Option<&mut (Gid, Mac)> {
        self.known.iter_mut().find(|entry| entry.0 == *address)
    }

    pub fn find(&mut self, address: &Gid) -> Option<Mac> {
        self.entry(address).map(|entry| entry.1).filter(|&mac| mac != [0; _])
    }

    /// Forgets who had an address, and returns the frame that asks for it from our address `own`.
    pub fn ask(&mut self, port: &RocePort, [own, address]: &[Gid; 2]) -> Frame {
        self.entry(address).map(core::mem::take);
        Statement { sender: *own, station: port.mac, target: *address, asks: true }
            .write(port, [0; _])
    }

    /// Learns from a frame of `len` bytes if it is for one of our addresses, and returns the answer
    /// to one that asks.
    #[inline(never)]
    pub fn hear(&mut self, port: &RocePort, frame: &Frame, len: usize) -> Option<Frame> {
        let Statement { sender, station, target, asks } = Statement::read(port, frame, len)?;
        let is_group = station[0] & 1 != 0;
        (port.has(&target) && !is_group).then_some(())?;
        if let Some(entry) = self.entry(&sender) {
            entry.1 = station;
        } else {
            self.newest = (self.newest + 1) % self.known.len();
            self.known[self.newest] = (sender, station);
        }
        let answer = Statement { sender: target, station: port.mac, target: sender, asks: false };
        asks.then(|| answer.write(port, station))
    }
}

/// Asks the network until it has a station. `look` takes the frames that have come, asks if it is
/// told to, and returns what is known then.
pub fn resolve(clock: &dyn Clock, look: &dyn Fn(bool) -> Result<Option<Mac>>) -> Result<Mac> {
    for _ in 0..TRIES {
        look(true)?;
        match Deadline::after(clock, TIMEOUT).wait_for("", POLL, || look(false)) {
            Err(Error::Timeout { .. }) => {}
            outcome => return outcome,
        }
    }
    Err(Error::timeout("the peer's answer to ARP or neighbour discovery", TRIES * TIMEOUT))
}
