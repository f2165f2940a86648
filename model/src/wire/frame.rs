//! Whole packets: building one in a recycled buffer, and reading one back.

use alloc::vec::Vec;
use core::ops::Range;

use bareverbs::layout::Layout;
use bareverbs::{Psn, Srqn};

use super::crc::{INVARIANT_CRC_SIZE, invariant_crc};
use super::{
    Aeth, AtomicEth, Bth, Deth, Envelope, Family, Grh, Ipv4, LinkLayer, Lrh, Network, Reth,
    Transport,
};

const SRQN_MASK: u32 = 0xff_ffff;

/// Reads a header off the front of `bytes`.
#[inline]
pub(super) fn take<L: Layout>(bytes: &mut &[u8]) -> Option<L> {
    L::read_from(bytes.split_off(..L::SIZE)?)
}

/// Writes a header at the front of `out`, which the caller has sized.
#[inline]
pub(super) fn put(out: &mut &mut [u8], header: impl AsRef<[u8]>) {
    if let Some(place) = out.split_off_mut(..header.as_ref().len()) {
        place.copy_from_slice(header.as_ref());
    }
}

/// The transport headers. The BTH's opcode says which of the others are on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Headers {
    pub bth: Bth,
    pub deth: Deth,
    /// The XRCETH.
    pub srqn: [u8; 4],
    pub reth: Reth,
    pub atomic: AtomicEth,
    pub aeth: Aeth,
    /// The AtomicAckETH: what the atomic found.
    pub original: [u8; 8],
    /// The ImmDt or the IETH.
    pub immediate: [u8; 4],
}

impl Headers {
    pub(crate) fn new(bth: Bth) -> Self {
        let (deth, reth, atomic, aeth) = (Deth::ZERO, Reth::ZERO, AtomicEth::ZERO, Aeth::ZERO);
        Self { bth, deth, srqn: [0; 4], reth, atomic, aeth, original: [0; 8], immediate: [0; 4] }
    }

    pub(crate) fn srqn(&self) -> Srqn {
        Srqn(u32::from_be_bytes(self.srqn) & SRQN_MASK)
    }

    pub(crate) fn set_srqn(&mut self, srqn: Srqn) {
        self.srqn = (srqn.0 & SRQN_MASK).to_be_bytes();
    }

    /// Visits the headers that follow the BTH, in their order on the wire.
    #[inline(always)]
    fn each_extension(&mut self, mut visit: impl FnMut(&mut [u8])) {
        let (transport, opcode) = (self.bth.get(Bth::TRANSPORT), self.bth.get(Bth::OPCODE));
        let family = opcode.family();
        if transport == Transport::UD {
            visit(&mut self.deth.0);
        }
        if transport == Transport::XRC && !opcode.is_response() {
            visit(&mut self.srqn);
        }
        if opcode.has_reth() {
            visit(&mut self.reth.0);
        }
        if family == Family::Atomic {
            visit(&mut self.atomic.0);
        }
        if opcode.has_aeth() {
            visit(&mut self.aeth.0);
        }
        if family == Family::AtomicAcknowledge {
            visit(&mut self.original);
        }
        if opcode.has_immediate() || opcode.invalidates() {
            visit(&mut self.immediate);
        }
    }
}

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unreadable {
    /// An Ethernet frame of another protocol.
    NotRdma,
    Malformed,
    BadCrc,
}

/// A packet that has been read and checked.
#[derive(Debug)]
pub(crate) struct Packet<'a> {
    pub envelope: Envelope,
    pub headers: Headers,
    pub payload: &'a [u8],
    /// More than one for a [train](Frame), whose payloads follow each other.
    pub packets: u32,
    /// The bytes from the end of the link's header to the BTH.
    network: &'a [u8],
}

impl Packet<'_> {
    /// The single packets of a train.
    pub(crate) fn uncouple(&self) -> impl Iterator<Item = Self> {
        let (bth, each) = (self.headers.bth, self.payload.len() / self.packets as usize);
        (0..).zip(self.payload.chunks(each)).map(move |(index, payload)| {
            let asks = bth.get(Bth::ACK_REQUEST) && index + 1 == self.packets;
            let bth =
                bth.with(Bth::PSN, Psn(bth.get(Bth::PSN).0 + index)).with(Bth::ACK_REQUEST, asks);
            Self { headers: Headers { bth, ..self.headers }, payload, packets: 1, ..*self }
        })
    }

    /// What a datagram's receiver finds in front of the payload, and at which offset.
    pub(crate) fn routing_header(&self) -> (usize, &[u8]) {
        let size = match self.envelope.network {
            Network::Local => 0,
            Network::Grh | Network::Ipv6 => Grh::SIZE,
            Network::Ipv4 => Ipv4::SIZE,
        };
        (Grh::SIZE - size, &self.network[..size])
    }
}

/// The bytes of one packet, in a buffer that is used again and again.
///
/// Nothing can damage a frame that stays in memory, so its invariant CRC is left out until
/// something may see or change the bytes: a capture, a fault or an outside wire seals it first.
///
/// While none of those is there, a frame may be a *train*: middle packets of one message, which
/// differ only in their sequence numbers and payloads. It has the first one's headers and length,
/// and the other payloads follow the first. Only its last packet asks for an acknowledgement, if
/// the headers do. A train is never sealed.
#[derive(Debug, Default)]
pub(crate) struct Frame {
    /// Never shrinks, so that it need not be zeroed again.
    buffer: Vec<u8>,
    length: usize,
    sealed: bool,
    /// The other packets of a train, and the bytes of their payloads.
    followers: (u32, usize),
}

impl Frame {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }

    #[inline]
    pub(crate) fn packets(&self) -> usize {
        1 + self.followers.0 as usize
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.length]
    }

    /// Makes the frame `length` bytes of unspecified value, and unsealed.
    pub(crate) fn resize(&mut self, length: usize) -> &mut [u8] {
        if self.buffer.len() < length {
            self.buffer.reserve_exact(length - self.buffer.len());
            self.buffer.resize(length, 0);
        }
        (self.length, self.sealed, self.followers) = (length, false, (0, 0));
        self.bytes_mut()
    }

    /// Makes the frame these bytes, whose CRC is their sender's business.
    pub(crate) fn fill(&mut self, bytes: &[u8]) {
        self.resize(bytes.len()).copy_from_slice(bytes);
        self.sealed = true;
    }

    pub(crate) fn copy_from(&mut self, other: &Self) {
        self.fill(&other.buffer[..other.length + other.followers.1]);
        (self.length, self.sealed, self.followers) = (other.length, other.sealed, other.followers);
    }

    /// All its bytes, a train's too, and what [`reshape`](Self::reshape) needs to make a copy.
    #[cfg(all(feature = "shared", target_os = "linux"))]
    pub(crate) fn whole(&self) -> (&[u8], [u32; 4]) {
        let (length, (followers, more)) = (self.length, self.followers);
        (&self.buffer[..length + more], [length as u32, more as u32, followers, self.sealed.into()])
    }

    /// Returns the place for all the bytes of a frame of that shape.
    #[cfg(all(feature = "shared", target_os = "linux"))]
    pub(crate) fn reshape(&mut self, [length, more, followers, sealed]: [u32; 4]) -> &mut [u8] {
        let (length, more) = (length as usize, more as usize);
        self.resize(length + more);
        (self.length, self.sealed, self.followers) = (length, sealed != 0, (followers, more));
        &mut self.buffer[..length + more]
    }

    /// Writes a packet's headers and padding, and returns the place for its payload.
    pub(crate) fn build(
        &mut self,
        envelope: &Envelope,
        headers: Headers,
        payload: usize,
    ) -> &mut [u8] {
        self.build_train(envelope, headers, payload, 1)
    }

    /// The same for a train of `packets`, each with that much payload.
    pub(crate) fn build_train(
        &mut self,
        envelope: &Envelope,
        mut headers: Headers,
        payload: usize,
        packets: u32,
    ) -> &mut [u8] {
        let pad = payload.wrapping_neg() % 4;
        let mut transport = Bth::SIZE + payload + pad + INVARIANT_CRC_SIZE;
        headers.each_extension(|header| transport += header.len());
        let (length, more) = (envelope.size() + transport, (packets as usize - 1) * payload);
        self.resize(length + more);
        (self.length, self.followers) = (length, (packets - 1, more));
        let mut out = &mut self.buffer[..length + more];
        envelope.write(&mut out, transport);
        put(&mut out, headers.bth.with(Bth::PAD, pad as u8));
        headers.each_extension(|header| put(&mut out, header));
        let (place, trailer) = out.split_at_mut(payload + more);
        trailer.fill(0);
        place
    }

    /// Replaces the LRH of a packet that software built, and makes room for the CRC if it left none.
    pub(crate) fn complete_raw(&mut self, lrh: Lrh) {
        put(&mut self.bytes_mut(), lrh);
        if 4 * usize::from(lrh.get(Lrh::WORDS)) == self.length + INVARIANT_CRC_SIZE {
            self.resize(self.length + INVARIANT_CRC_SIZE);
        }
    }

    /// Fills in the invariant CRC, unless that has been done.
    pub(crate) fn seal(&mut self, layer: LinkLayer) {
        if !core::mem::replace(&mut self.sealed, true)
            && let Ok((envelope, extent)) = Envelope::read(layer, self.bytes())
            && let Some(crc) = invariant_crc(self.bytes(), &envelope, &extent)
        {
            self.buffer[..extent.transport.end][extent.transport.end - crc.len()..]
                .copy_from_slice(&crc);
        }
    }

    /// Where the BTH and all that follows it lie, if this is an RDMA packet.
    pub(crate) fn transport_range(&self, layer: LinkLayer) -> Option<Range<usize>> {
        Envelope::read(layer, self.bytes()).ok().map(|(_, extent)| extent.transport)
    }

    pub(crate) fn parse(&self, layer: LinkLayer) -> Result<Packet<'_>, Unreadable> {
        let bytes = self.bytes();
        let (envelope, extent) = Envelope::read(layer, bytes)?;
        let transport = &bytes[extent.transport.clone()];
        let (mut rest, crc) = transport.split_last_chunk().ok_or(Unreadable::Malformed)?;
        if self.sealed && invariant_crc(bytes, &envelope, &extent) != Some(*crc) {
            return Err(Unreadable::BadCrc);
        }
        let bth: Bth = take(&mut rest).ok_or(Unreadable::Malformed)?;
        let mut sound = bth.get(Bth::VERSION) == 0 && rest.len().is_multiple_of(4);
        let mut headers = Headers::new(bth);
        headers.each_extension(|header| match rest.split_off(..header.len()) {
            Some(bytes) => header.copy_from_slice(bytes),
            None => sound = false,
        });
        let length = rest.len().checked_sub(bth.get(Bth::PAD).into()).filter(|_| sound);
        let start = extent.transport.end - INVARIANT_CRC_SIZE - rest.len();
        let length = length.ok_or(Unreadable::Malformed)? + self.followers.1;
        Ok(Packet {
            envelope,
            headers,
            payload: &self.buffer[start..start + length],
            packets: 1 + self.followers.0,
            network: &bytes[extent.network..extent.transport.start],
        })
    }
}
