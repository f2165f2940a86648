//! ARP: the stations that have the IPv4 addresses of peers. A family only carries the frames.

use core::net::Ipv4Addr;
use core::time::Duration;

use super::roce::Mac;
use crate::hal::Clock;
use crate::sync::Deadline;
use crate::{Error, Result, layouts};

const EVERYONE: Mac = [0xff; _];
/// The EtherType of ARP, and the start of each of its messages about IPv4 on Ethernet.
const ARP_FOR_IPV4: [u8; 8] = [0x08, 0x06, 0, 1, 0x08, 0x00, 6, 4];
const REQUEST: u16 = 1;
const REPLY: u16 = 2;
/// How often a peer's address is asked for, and how long each time.
const TRIES: u32 = 3;
const TIMEOUT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_micros(200);

layouts! {
    /// An ARP message in its frame.
    pub struct Arp[42, Big] {
        TO: Mac = bytes(0);
        FROM: Mac = bytes(6);
        KIND: [u8; 8] = bytes(12);
        OPERATION: u16 = half(20);
        SENDER_MAC: Mac = bytes(22);
        SENDER: u32 = word(28);
        TARGET_MAC: Mac = bytes(32);
        TARGET: u32 = word(38);
    }

    /// The same, padded to the shortest frame that Ethernet carries.
    pub struct Padded[60, Big] {
        ARP: Arp = bytes(0);
    }
}

pub struct Neighbours {
    mac: Mac,
    address: Option<Ipv4Addr>,
    /// The stations that have spoken to us. A new one takes the place after the last new one's.
    known: [Option<(Ipv4Addr, Mac)>; 16],
    newest: usize,
}

impl Neighbours {
    pub fn new(mac: Mac, address: Option<Ipv4Addr>) -> Self {
        Self { mac, address, known: [None; _], newest: 0 }
    }

    pub fn find(&self, address: Ipv4Addr) -> Option<Mac> {
        let known = self.known.iter().flatten().find(|it| it.0 == address);
        known.map(|it| it.1).or((self.address == Some(address)).then_some(self.mac))
    }

    fn entry(&mut self, address: Ipv4Addr) -> Option<&mut Option<(Ipv4Addr, Mac)>> {
        self.known.iter_mut().find(|entry| entry.is_some_and(|it| it.0 == address))
    }

    /// Forgets who had an address, and returns the frame that asks everyone.
    pub fn ask(&mut self, address: Ipv4Addr) -> Padded {
        self.entry(address).map(Option::take);
        self.message(REQUEST, EVERYONE, address)
    }

    /// Learns from the start of a frame if it is a message for our address, and returns the answer
    /// to one that asks.
    pub fn hear(&mut self, arp: &Arp) -> Option<Padded> {
        let (sender, mac) = (Ipv4Addr::from(arp.get(Arp::SENDER)), arp.get(Arp::SENDER_MAC));
        let is_group = mac[0] & 1 != 0;
        if arp.get(Arp::KIND) != ARP_FOR_IPV4
            || Some(arp.get(Arp::TARGET).into()) != self.address
            || is_group
        {
            return None;
        }
        if let Some(entry) = self.entry(sender) {
            *entry = Some((sender, mac));
        } else if Some(sender) != self.address {
            self.newest = (self.newest + 1) % self.known.len();
            self.known[self.newest] = Some((sender, mac));
        }
        (arp.get(Arp::OPERATION) == REQUEST).then(|| self.message(REPLY, mac, sender))
    }

    fn message(&self, operation: u16, to: Mac, target: Ipv4Addr) -> Padded {
        let arp = Arp::ZERO
            .with(Arp::TO, to)
            .with(Arp::FROM, self.mac)
            .with(Arp::KIND, ARP_FOR_IPV4)
            .with(Arp::OPERATION, operation)
            .with(Arp::SENDER_MAC, self.mac)
            .with(Arp::SENDER, self.address.map_or(0, u32::from))
            .with(Arp::TARGET_MAC, if operation == REPLY { to } else { [0; _] })
            .with(Arp::TARGET, target.into());
        Padded::ZERO.with(Padded::ARP, arp)
    }
}

/// Calls `ask` until `answer`, which takes the frames that have come, has the station.
pub fn resolve(
    clock: &dyn Clock,
    ask: &dyn Fn(),
    answer: &dyn Fn() -> Result<Option<Mac>>,
) -> Result<Mac> {
    // An answer that is waiting may be an old one.
    answer()?;
    for _ in 0..TRIES {
        ask();
        match Deadline::after(clock, TIMEOUT).wait_for("", POLL, answer) {
            Err(Error::Timeout { .. }) => {}
            outcome => return outcome,
        }
    }
    Err(Error::timeout("the peer's answer to ARP", TRIES * TIMEOUT))
}
