//! What a card does to frames: checksums, TCP segmentation and VLAN tags. It knows no tunnels.

use alloc::vec::Vec;

use bareverbs::layout::Layout;
use bareverbs::layouts;

use super::{
    ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, ETHER_TYPE_VLAN, Ethernet, Grh, Ipv4, PROTOCOL_UDP, Udp,
    VlanTag, internet_checksum,
};

pub(crate) const ETHER_TYPE_SERVICE_VLAN: u16 = 0x88a8;
const PROTOCOL_TCP: u8 = 6;
/// The IPv6 headers that Linux lets the card skip: hop-by-hop, routing and destination options.
const EXTENSIONS: [u8; 3] = [0, 43, 60];
/// Where a tag goes: after both addresses.
const TAG_PLACE: usize = Ethernet::ETHER_TYPE.offset();

layouts! {
    /// The start of an IPv6 extension header.
    struct Extension[2, Big] {
        NEXT_HEADER: u8 = byte(0);
        /// The size in units of eight bytes, less one.
        UNITS: u8 = byte(1);
    }

    /// A TCP header without its options.
    struct Tcp[20, Big] {
        SEQUENCE: u32 = word(4);
        WINDOW_REDUCED: bool = byte(13)[7];
        PUSH: bool = byte(13)[3];
        FINISH: bool = byte(13)[0];
        CHECKSUM: u16 = half(16);
    }
}

fn header<L: Layout>(frame: &[u8], at: usize) -> Option<L> {
    L::read_from(frame.get(at..)?)
}

fn edit<L: Layout>(frame: &mut [u8], at: usize, change: impl FnOnce(L) -> L) {
    if let Some(old) = header(frame, at) {
        frame[at..][..L::SIZE].copy_from_slice(change(old).as_ref());
    }
}

fn is_tag(ether_type: u16) -> bool {
    [ETHER_TYPE_VLAN, ETHER_TYPE_SERVICE_VLAN].contains(&ether_type)
}

/// The frame without its outer tag, that tag's EtherType, and the tag.
pub(crate) fn strip_tag(frame: &[u8]) -> Option<(Vec<u8>, u16, u16)> {
    let protocol = header::<Ethernet>(frame, 0)?.get(Ethernet::ETHER_TYPE);
    let tag = header::<VlanTag>(frame, Ethernet::SIZE).filter(|_| is_tag(protocol))?;
    let untagged = [&frame[..TAG_PLACE], &frame[TAG_PLACE + VlanTag::SIZE..]].concat();
    Some((untagged, protocol, tag.get(VlanTag::CONTROL)))
}

/// Where the headers of an IP packet lie in its frame.
#[derive(Clone, Copy)]
struct Places {
    is_ipv4: bool,
    network: usize,
    transport: usize,
    protocol: u8,
    /// Where the packet ends. Ethernet may have padded it.
    end: usize,
}

impl Places {
    fn of(frame: &[u8]) -> Option<Self> {
        let (mut ether_type, mut network) =
            (header::<Ethernet>(frame, 0)?.get(Ethernet::ETHER_TYPE), Ethernet::SIZE);
        while is_tag(ether_type) {
            ether_type = header::<VlanTag>(frame, network)?.get(VlanTag::ETHER_TYPE);
            network += VlanTag::SIZE;
        }
        let (mut protocol, size, length) = match ether_type {
            ETHER_TYPE_IPV4 => {
                let ip: Ipv4 = header(frame, network)?;
                let size = (4 * usize::from(ip.get(Ipv4::WORDS))).max(Ipv4::SIZE);
                (ip.get(Ipv4::PROTOCOL), size, ip.get(Ipv4::LENGTH).into())
            }
            ETHER_TYPE_IPV6 => {
                let ip: Grh = header(frame, network)?;
                (ip.get(Grh::NEXT_HEADER), Grh::SIZE, Grh::SIZE + usize::from(ip.get(Grh::LENGTH)))
            }
            _ => return None,
        };
        let (is_ipv4, mut transport) = (ether_type == ETHER_TYPE_IPV4, network + size);
        while !is_ipv4 && EXTENSIONS.contains(&protocol) {
            let extension: Extension = header(frame, transport)?;
            protocol = extension.get(Extension::NEXT_HEADER);
            transport += 8 * (usize::from(extension.get(Extension::UNITS)) + 1);
        }
        let end = (network + length).min(frame.len());
        (transport <= end).then_some(Self { is_ipv4, network, transport, protocol, end })
    }

    fn fill_ip_checksum(self, frame: &mut [u8]) {
        if self.is_ipv4 {
            edit(frame, self.network, |ip: Ipv4| ip.with(Ipv4::CHECKSUM, 0));
            let sum = internet_checksum(&frame[self.network..self.transport]);
            edit(frame, self.network, |ip: Ipv4| ip.with(Ipv4::CHECKSUM, sum));
        }
    }

    fn fill_transport_checksum(self, frame: &mut [u8]) {
        let store = |frame: &mut [u8], sum| match self.protocol {
            PROTOCOL_TCP => edit(frame, self.transport, |tcp: Tcp| tcp.with(Tcp::CHECKSUM, sum)),
            PROTOCOL_UDP => edit(frame, self.transport, |udp: Udp| udp.with(Udp::CHECKSUM, sum)),
            _ => {}
        };
        store(frame, 0);
        let addresses = match self.is_ipv4 {
            true => &frame[self.network..][Ipv4::SOURCE.offset()..Ipv4::SIZE],
            false => &frame[self.network..][Grh::SOURCE.offset()..Grh::SIZE],
        };
        let segment = &frame[self.transport..self.end];
        let length = (segment.len() as u32).to_be_bytes();
        let sum = internet_checksum(&[addresses, &[0, self.protocol], &length, segment].concat());
        // To UDP, zero means that there is no checksum.
        store(frame, if sum == 0 && self.protocol == PROTOCOL_UDP { u16::MAX } else { sum });
    }
}

/// The protocol and the bytes of the IP packet in a frame.
pub(crate) fn ip_packet(frame: &[u8]) -> Option<(u8, &[u8])> {
    Places::of(frame).map(|places| (places.protocol, &frame[places.network..places.end]))
}

/// What a card is asked to do to a frame.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offloads {
    pub(crate) ip_checksum: bool,
    pub(crate) transport_checksum: bool,
    /// To cut up a TCP segment: the size of its headers, and the most payload in each frame.
    pub(crate) segmentation: Option<(usize, usize)>,
    /// A tag to insert, after its EtherType.
    pub(crate) tag: Option<[u16; 2]>,
}

/// What a driver has given the card to send: one frame, or a TCP segment to be cut into several.
pub(crate) struct Outgoing {
    frame: Vec<u8>,
    options: Offloads,
    /// Present if the options need it.
    places: Option<Places>,
    /// How much of `frame` each piece repeats, and the most that it adds.
    headers: usize,
    piece: usize,
    pieces_sent: usize,
}

impl Outgoing {
    /// `longest` is the most bytes in a frame on the wire.
    pub(crate) fn new(
        frame: Vec<u8>,
        options: Offloads,
        longest: usize,
    ) -> Result<Self, &'static str> {
        let is_ip =
            options.transport_checksum || options.ip_checksum || options.segmentation.is_some();
        let places = match is_ip {
            true => Some(Places::of(&frame).ok_or("needs a checksum, and is no IP packet")?),
            false => None,
        };
        let (mut headers, mut piece) = (0, frame.len());
        if let Some((Places { transport, protocol, .. }, sizes)) = places.zip(options.segmentation)
        {
            (headers, piece) = sizes;
            if protocol != PROTOCOL_TCP || !(transport + Tcp::SIZE..frame.len()).contains(&headers)
            {
                return Err("is to be cut up, and is no TCP segment with those headers");
            }
        }
        if piece == 0 || !(Ethernet::SIZE..=longest).contains(&(headers + piece)) {
            return Err("is too short or too long for the wire");
        }
        Ok(Self { frame, options, places, headers, piece, pieces_sent: 0 })
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.headers + self.pieces_sent * self.piece >= self.frame.len()
    }

    /// The next frame for the wire. There is at least one.
    pub(crate) fn next_frame(&mut self) -> Vec<u8> {
        let (index, offset) = (self.pieces_sent, self.pieces_sent * self.piece);
        let (headers, payload) = self.frame.split_at(self.headers);
        let mut frame =
            [headers, &payload[offset..payload.len().min(offset + self.piece)]].concat();
        self.pieces_sent += 1;
        if let Some(mut places) = self.places {
            let segmented = self.options.segmentation.is_some();
            if segmented {
                places.end = frame.len();
                self.describe_piece(&mut frame, places, (index, offset));
            }
            if segmented || self.options.ip_checksum {
                places.fill_ip_checksum(&mut frame);
            }
            if segmented || self.options.transport_checksum {
                places.fill_transport_checksum(&mut frame);
            }
        }
        if let Some(tag) = self.options.tag {
            frame.splice(TAG_PLACE..TAG_PLACE, tag.into_iter().flat_map(u16::to_be_bytes));
        }
        frame
    }

    fn describe_piece(&self, frame: &mut [u8], places: Places, (index, offset): (usize, usize)) {
        let (length, is_last) = (frame.len() - places.network, self.is_finished());
        match places.is_ipv4 {
            true => edit(frame, places.network, |ip: Ipv4| {
                let identification = ip.get(Ipv4::IDENTIFICATION).wrapping_add(index as u16);
                ip.with(Ipv4::LENGTH, length as u16).with(Ipv4::IDENTIFICATION, identification)
            }),
            false => edit(frame, places.network, |ip: Grh| {
                ip.with(Grh::LENGTH, (length - Grh::SIZE) as u16)
            }),
        }
        edit(frame, places.transport, |tcp: Tcp| {
            tcp.with(Tcp::SEQUENCE, tcp.get(Tcp::SEQUENCE).wrapping_add(offset as u32))
                .with(Tcp::WINDOW_REDUCED, tcp.get(Tcp::WINDOW_REDUCED) && index == 0)
                .with(Tcp::PUSH, tcp.get(Tcp::PUSH) && is_last)
                .with(Tcp::FINISH, tcp.get(Tcp::FINISH) && is_last)
        });
    }
}
