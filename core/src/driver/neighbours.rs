//! Our addresses, and the stations that have those of peers. ARP finds them for IPv4.

use core::net::{Ipv4Addr, Ipv6Addr};

use heapless::Deque;

use super::Mac;
use super::ethernet::Ethernet;
use super::function::Function;
use crate::{Gid, layouts};

const EVERYONE: Mac = [0xff; _];
/// The EtherType of ARP, and the start of each of its messages about IPv4 on Ethernet.
const ARP_FOR_IPV4: [u8; 8] = [0x08, 0x06, 0, 1, 0x08, 0x00, 6, 4];
const REQUEST: u16 = 1;
const REPLY: u16 = 2;
/// The bit of a station address that an interface identifier has the other way round.
const LOCAL: u8 = 2;

layouts! {
    /// An ARP message in its frame.
    struct Arp[42, Big] {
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
    struct Padded[60, Big] {
        ARP: Arp = bytes(0);
    }
}

/// The interface identifier of a station, which is its GUID too.
pub fn identifier([a, b, c, d, e, f]: Mac) -> u64 {
    u64::from_be_bytes([a ^ LOCAL, b, c, 0xff, 0xfe, d, e, f])
}

pub fn link_local(mac: Mac) -> Gid {
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(identifier(mac))).into()
}

/// The station that a link-local address was made from, if it was.
pub fn station(gid: Gid) -> Option<Mac> {
    let Gid([.., a, b, c, _, _, d, e, f]) = gid;
    Some([a ^ LOCAL, b, c, d, e, f]).filter(|&mac| link_local(mac) == gid)
}

pub struct Neighbours {
    pub mac: Mac,
    pub address: Option<Ipv4Addr>,
    /// The stations that have spoken to us, the latest last.
    known: Deque<(Ipv4Addr, Mac), 16>,
}

impl Neighbours {
    pub fn new(mac: Mac, address: Option<Ipv4Addr>) -> Self {
        Self { mac, address, known: Deque::new() }
    }

    pub fn find(&self, address: Ipv4Addr) -> Option<Mac> {
        let mut known = self.known.iter().rev().copied().chain(self.address.zip(Some(self.mac)));
        known.find_map(|(it, mac)| (it == address).then_some(mac))
    }

    /// Forgets who had an address, and asks everyone.
    pub fn ask(&mut self, function: &Function, ethernet: &mut Ethernet, address: Ipv4Addr) {
        self.known.retain(|&(it, _)| it != address);
        ethernet.send(function, self.message(REQUEST, EVERYONE, address));
    }

    /// Learns from the messages for our address, and answers those that ask.
    pub fn listen(&mut self, function: &Function, ethernet: &mut Ethernet) {
        ethernet.poll(function, |ethernet, arp: Arp| {
            let (sender, mac) = (Ipv4Addr::from(arp.get(Arp::SENDER)), arp.get(Arp::SENDER_MAC));
            let is_group = mac[0] & 1 != 0;
            if arp.get(Arp::KIND) != ARP_FOR_IPV4
                || Some(arp.get(Arp::TARGET).into()) != self.address
                || is_group
            {
                return;
            }
            if Some(sender) != self.address {
                if self.known.is_full() {
                    self.known.pop_front();
                }
                _ = self.known.push_back((sender, mac));
            }
            if arp.get(Arp::OPERATION) == REQUEST {
                ethernet.send(function, self.message(REPLY, mac, sender));
            }
        });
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
