//! The headers that carry a transport packet to its port: all that precedes the BTH.

use core::net::{Ipv4Addr, Ipv6Addr};
use core::ops::Range;

use bareverbs::Gid;

use super::frame::{Unreadable, put, take};
use super::{Ethernet, Grh, Ipv4, LinkLayer, Lrh, MANAGEMENT_LANE, Udp, VlanTag};

const LRH_NEXT_BTH: u8 = 2;
const LRH_NEXT_GRH: u8 = 3;
const PROTOCOL_BTH: u8 = 0x1b;
pub(crate) const PROTOCOL_UDP: u8 = 17;
pub(crate) const ETHER_TYPE_IPV4: u16 = 0x0800;
pub(crate) const ETHER_TYPE_VLAN: u16 = 0x8100;
pub(crate) const ETHER_TYPE_IPV6: u16 = 0x86dd;
const ETHER_TYPE_ROCE: u16 = 0x8915;
const ROCE_UDP_PORT: u16 = 4791;
const IPV4_WORDS: u8 = (Ipv4::SIZE / 4) as u8;

/// The header between the link's and the transport's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Network {
    /// None: an InfiniBand packet that stays in its subnet.
    Local,
    /// A GRH, on InfiniBand or as RoCE v1.
    Grh,
    /// RoCE v2 over IPv4.
    Ipv4,
    /// RoCE v2 over IPv6.
    Ipv6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    InfiniBand(Lrh),
    Ethernet { destination: [u8; 6], source: [u8; 6], vlan: Option<u16> },
}

/// A packet's addresses. Lengths, versions and next-header fields are filled in on writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub link: Link,
    pub network: Network,
    /// The network header in the form of a GRH, with IPv4 addresses mapped.
    pub global: Grh,
    pub udp_source: u16,
}

/// Where the parts of a frame lie.
pub(super) struct Extent {
    /// Where the network header starts, or would.
    pub network: usize,
    /// From the BTH to the end of the invariant CRC.
    pub transport: Range<usize>,
}

impl Envelope {
    /// The envelope of an InfiniBand packet with no GRH.
    pub(crate) fn local(lrh: Lrh) -> Self {
        Self {
            link: Link::InfiniBand(lrh),
            network: Network::Local,
            global: Grh::ZERO,
            udp_source: 0,
        }
    }

    pub(crate) fn lrh(&self) -> Option<Lrh> {
        match self.link {
            Link::InfiniBand(lrh) => Some(lrh),
            Link::Ethernet { .. } => None,
        }
    }

    pub(crate) fn is_management(&self) -> bool {
        self.lrh().is_some_and(|lrh| lrh.get(Lrh::LANE) == MANAGEMENT_LANE)
    }

    pub(super) fn size(&self) -> usize {
        let link = match self.link {
            Link::InfiniBand(_) => Lrh::SIZE,
            Link::Ethernet { vlan, .. } => Ethernet::SIZE + vlan.map_or(0, |_| VlanTag::SIZE),
        };
        link + match self.network {
            Network::Local => 0,
            Network::Grh => Grh::SIZE,
            Network::Ipv4 => Ipv4::SIZE + Udp::SIZE,
            Network::Ipv6 => Grh::SIZE + Udp::SIZE,
        }
    }

    /// Writes the headers for `transport` bytes, counted from the BTH to the end of the CRC.
    pub(super) fn write(&self, out: &mut &mut [u8], transport: usize) {
        match self.link {
            Link::InfiniBand(lrh) => {
                let next = if self.network == Network::Local { LRH_NEXT_BTH } else { LRH_NEXT_GRH };
                let words = (self.size() + transport) / 4;
                put(out, lrh.with(Lrh::NEXT_HEADER, next).with(Lrh::WORDS, words as u16));
            }
            Link::Ethernet { destination, source, vlan } => {
                let ether_type = match self.network {
                    Network::Local | Network::Grh => ETHER_TYPE_ROCE,
                    Network::Ipv4 => ETHER_TYPE_IPV4,
                    Network::Ipv6 => ETHER_TYPE_IPV6,
                };
                let header = Ethernet::ZERO
                    .with(Ethernet::DESTINATION, destination)
                    .with(Ethernet::SOURCE, source);
                put(
                    out,
                    header.with(Ethernet::ETHER_TYPE, vlan.map_or(ether_type, |_| ETHER_TYPE_VLAN)),
                );
                if let Some(control) = vlan {
                    put(
                        out,
                        VlanTag::ZERO
                            .with(VlanTag::CONTROL, control)
                            .with(VlanTag::ETHER_TYPE, ether_type),
                    );
                }
            }
        }
        let datagram = (Udp::SIZE + transport) as u16;
        let global = |next, length| {
            self.global.with(Grh::VERSION, 6).with(Grh::NEXT_HEADER, next).with(Grh::LENGTH, length)
        };
        match self.network {
            Network::Local => return,
            Network::Grh => return put(out, global(PROTOCOL_BTH, transport as u16)),
            Network::Ipv4 => put(out, self.ipv4(datagram)),
            Network::Ipv6 => put(out, global(PROTOCOL_UDP, datagram)),
        }
        let udp =
            Udp::ZERO.with(Udp::SOURCE, self.udp_source).with(Udp::DESTINATION, ROCE_UDP_PORT);
        put(out, udp.with(Udp::LENGTH, datagram));
    }

    fn ipv4(&self, datagram: u16) -> Ipv4 {
        let address = |field| {
            let Gid([.., a, b, c, d]) = self.global.get(field);
            [a, b, c, d]
        };
        let header = Ipv4::ZERO
            .with(Ipv4::VERSION, 4)
            .with(Ipv4::WORDS, IPV4_WORDS)
            .with(Ipv4::TRAFFIC_CLASS, self.global.get(Grh::TRAFFIC_CLASS))
            .with(Ipv4::LENGTH, Ipv4::SIZE as u16 + datagram)
            .with(Ipv4::DONT_FRAGMENT, true)
            .with(Ipv4::HOP_LIMIT, self.global.get(Grh::HOP_LIMIT))
            .with(Ipv4::PROTOCOL, PROTOCOL_UDP)
            .with(Ipv4::SOURCE, address(Grh::SOURCE))
            .with(Ipv4::DESTINATION, address(Grh::DESTINATION));
        header.with(Ipv4::CHECKSUM, internet_checksum(&header.0))
    }

    pub(super) fn read(layer: LinkLayer, frame: &[u8]) -> Result<(Self, Extent), Unreadable> {
        match layer {
            LinkLayer::InfiniBand => Self::read_infiniband(frame).ok_or(Unreadable::Malformed),
            _ => Self::read_roce(frame).ok_or(Unreadable::NotRdma),
        }
    }

    fn read_infiniband(frame: &[u8]) -> Option<(Self, Extent)> {
        let mut rest = frame;
        let lrh: Lrh = take(&mut rest)?;
        let mut envelope = Self::local(lrh);
        match lrh.get(Lrh::NEXT_HEADER) {
            LRH_NEXT_BTH => {}
            LRH_NEXT_GRH => {
                (envelope.network, envelope.global) =
                    (Network::Grh, take_global(&mut rest, PROTOCOL_BTH)?);
                (usize::from(envelope.global.get(Grh::LENGTH)) == rest.len()).then_some(())?;
            }
            _ => return None,
        }
        let sound =
            lrh.get(Lrh::VERSION) == 0 && 4 * usize::from(lrh.get(Lrh::WORDS)) == frame.len();
        sound.then(|| {
            (envelope, Extent { network: Lrh::SIZE, transport: envelope.size()..frame.len() })
        })
    }

    fn read_roce(frame: &[u8]) -> Option<(Self, Extent)> {
        let mut rest = frame;
        let header: Ethernet = take(&mut rest)?;
        let (vlan, ether_type) = match header.get(Ethernet::ETHER_TYPE) {
            ETHER_TYPE_VLAN => {
                let tag: VlanTag = take(&mut rest)?;
                (Some(tag.get(VlanTag::CONTROL)), tag.get(VlanTag::ETHER_TYPE))
            }
            other => (None, other),
        };
        let network_start = frame.len() - rest.len();
        let (network, global) = match ether_type {
            ETHER_TYPE_ROCE => (Network::Grh, take_global(&mut rest, PROTOCOL_BTH)?),
            ETHER_TYPE_IPV6 => (Network::Ipv6, take_global(&mut rest, PROTOCOL_UDP)?),
            ETHER_TYPE_IPV4 => (Network::Ipv4, take_ipv4(&mut rest)?),
            _ => return None,
        };
        // Ethernet pads short frames, so only the network header knows where the packet ends.
        let end = frame.len() - rest.len() + usize::from(global.get(Grh::LENGTH));
        rest = rest.get(..global.get(Grh::LENGTH).into())?;
        let mut udp_source = 0;
        if network != Network::Grh {
            let udp: Udp = take(&mut rest)?;
            (udp.get(Udp::DESTINATION) == ROCE_UDP_PORT).then_some(())?;
            udp_source = udp.get(Udp::SOURCE);
        }
        let (destination, source) =
            (header.get(Ethernet::DESTINATION), header.get(Ethernet::SOURCE));
        let envelope = Self {
            link: Link::Ethernet { destination, source, vlan },
            network,
            global,
            udp_source,
        };
        Some((envelope, Extent { network: network_start, transport: end - rest.len()..end }))
    }

    /// Whether the network header names a group.
    pub(crate) fn is_for_group(&self) -> bool {
        let address = Ipv6Addr::from(self.global.get(Grh::DESTINATION));
        address.to_canonical().is_multicast()
    }
}

fn take_global(rest: &mut &[u8], next: u8) -> Option<Grh> {
    take(rest).filter(|grh: &Grh| grh.get(Grh::VERSION) == 6 && grh.get(Grh::NEXT_HEADER) == next)
}

/// RoCE v2 allows neither options nor fragments.
fn take_ipv4(rest: &mut &[u8]) -> Option<Grh> {
    let header = take(rest).filter(|header: &Ipv4| {
        (header.get(Ipv4::VERSION), header.get(Ipv4::WORDS)) == (4, IPV4_WORDS)
            && (header.get(Ipv4::PROTOCOL), header.get(Ipv4::FRAGMENT)) == (PROTOCOL_UDP, 0)
            && internet_checksum(&header.0) == 0
    })?;
    let mapped = |field| Gid::from(Ipv4Addr::from_octets(header.get(field)).to_ipv6_mapped());
    let global = Grh::ZERO
        .with(Grh::TRAFFIC_CLASS, header.get(Ipv4::TRAFFIC_CLASS))
        .with(Grh::LENGTH, header.get(Ipv4::LENGTH).checked_sub(Ipv4::SIZE as u16)?)
        .with(Grh::HOP_LIMIT, header.get(Ipv4::HOP_LIMIT))
        .with(Grh::SOURCE, mapped(Ipv4::SOURCE))
        .with(Grh::DESTINATION, mapped(Ipv4::DESTINATION));
    Some(global)
}

/// The complement of the ones' complement sum of the 16-bit words. An odd byte is padded.
pub(crate) fn internet_checksum(bytes: &[u8]) -> u16 {
    let (words, odd) = bytes.as_chunks();
    let words = words.iter().copied().chain(odd.first().map(|&byte| [byte, 0]));
    !words.map(u16::from_be_bytes).fold(0u16, |sum, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}
