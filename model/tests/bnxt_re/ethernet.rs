//! Frames between two cards. The rig has Linux check the offloads.

use bareverbs::bnxt_re::layout::*;

use crate::driver::*;
use crate::rings::*;

const FRAME_ROOM: u16 = 2048;

/// A ring of each kind, on the VNIC that also takes RoCE.
pub struct Interface {
    completions: u64,
    transmits: u64,
    receives: u64,
    pub outgoing: u64,
    incoming: u64,
    /// How many entries each of the three rings has been through.
    counts: [u32; 3],
}

fn ring_ethernet(driver: &Driver, kind: DoorbellKind, count: u32) {
    let doorbell = doorbell(kind, FIRST.into(), count, RING);
    driver.ring(0, doorbell.with(Doorbell::PATH, DoorbellPath::ETHERNET));
}

/// Adds entries to a ring, and returns the address of the last.
fn append(driver: &Driver, ring: u64, count: &mut u32, entries: &[[u8; RING_ENTRY_SIZE]]) -> u64 {
    entries.iter().fold(ring, |_, entry| {
        let address = ring + u64::from(*count % RING) * RING_ENTRY_SIZE as u64;
        driver.write(address, entry);
        *count += 1;
        address
    })
}

/// A TCP segment over IPv4, with no checksums.
pub fn segment(to: [u8; 6], payload: &[u8]) -> Vec<u8> {
    let length = (40 + payload.len() as u16).to_be_bytes();
    let ip = [0x45, 0, length[0], length[1], 0, 0, 0, 0, 64, 6, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
    [&to[..], &[2, 0, 0, 0, 0, 1, 8, 0], &ip, &[0; 20], payload].concat()
}

pub const SEGMENT_HEADERS: usize = 54;

pub fn cut_into(size: u16) -> TransmitOptions {
    (TransmitOptions::ZERO.with(TransmitOptions::SEGMENT, true))
        .with(TransmitOptions::HEADER_HALVES, SEGMENT_HEADERS as u16 / 2)
        .with(TransmitOptions::SEGMENT_SIZE, size)
}

impl Interface {
    pub fn new(driver: &mut Driver) -> Self {
        use {AllocateRing as A, ConfigureVnic as V, RequestKind as K};
        let [completions, transmits, receives, outgoing, incoming] =
            [PAGE; 5].map(|size| driver.allocate(size));
        let statistics = driver.statistics(false);
        let statistics = driver.demand(K::STAT_CTX_ALLOC, statistics).into();
        for (kind, address) in [
            (RingKind::COMPLETION, completions),
            (RingKind::TRANSMIT, transmits),
            (RingKind::RECEIVE, receives),
        ] {
            let ring = ring(kind, address).with(A::STATISTICS, statistics);
            driver.demand(K::RING_ALLOC, ring.with(A::COMPLETION_RING, FIRST));
        }
        let flags = [V::ROCE_DUAL, V::STRIP_VLAN, V::HAS_RECEIVE_RING, V::HAS_COMPLETION_RING];
        let vnic = flags.into_iter().fold(V::ZERO, |vnic, flag| vnic.with(flag, true));
        let ids = [V::VNIC, V::RECEIVE_RING, V::COMPLETION_RING];
        let vnic = ids.into_iter().fold(vnic, |vnic, field| vnic.with(field, FIRST));
        driver.demand(K::VNIC_CFG, vnic.with(V::MAX_FRAME, FRAME_ROOM));
        Self { completions, transmits, receives, outgoing, incoming, counts: [0; 3] }
    }

    /// Offers the one receive buffer again, and returns its descriptor's address.
    pub fn offer(&mut self, driver: &Driver) -> u64 {
        use BufferDescriptor as B;
        let buffer = B::ZERO.with(B::KIND, BufferKind::RECEIVE).with(B::LENGTH, FRAME_ROOM);
        let buffer = buffer.with(B::ADDRESS, self.incoming);
        let address = append(driver, self.receives, &mut self.counts[2], &[buffer.0]);
        ring_ethernet(driver, DoorbellKind::SRQ, self.counts[2]);
        address
    }

    /// Writes a frame and its two entries, and returns their address.
    pub fn build(&mut self, driver: &Driver, frame: &[u8], options: TransmitOptions) -> u64 {
        use BufferDescriptor as B;
        driver.write(self.outgoing, frame);
        let buffer = (B::ZERO.with(B::KIND, BufferKind::TRANSMIT_LONG).with(B::ENTRIES, 2))
            .with(B::FRAME_END, true)
            .with(B::LENGTH, frame.len() as u16)
            .with(B::ADDRESS, self.outgoing);
        append(driver, self.transmits, &mut self.counts[1], &[buffer.0, options.0]) - B::SIZE as u64
    }

    pub fn ring(&self, driver: &Driver) {
        ring_ethernet(driver, DoorbellKind::SQ, self.counts[1]);
    }

    pub fn poll(&mut self, driver: &Driver) -> Vec<[u8; RING_ENTRY_SIZE]> {
        let entries = (self.counts[0]..).map_while(|count| driver.entry(self.completions, count));
        let entries: Vec<_> = entries.collect();
        self.counts[0] += entries.len() as u32;
        ring_ethernet(driver, DoorbellKind::CQ_ARM_ALL, self.counts[0]);
        entries
    }
}

/// What a card with two buffers reports of a segment, and the last frame that it took.
fn carry(to_it: bool, payload: &[u8], options: TransmitOptions) -> (Vec<[u8; 16]>, Vec<u8>) {
    let [mut a, mut b] = End::apart(RC).map(|end| end.driver);
    let [mut here, mut there] = [&mut a, &mut b].map(Interface::new);
    (0..2).for_each(|_| _ = there.offer(&b));
    let frame = segment(if to_it { b.mac } else { [2, 0, 0, 0, 0, 9] }, payload);
    here.build(&a, &frame, options);
    here.ring(&a);
    assert!(!TransmitCompletion(here.poll(&a)[0]).get(TransmitCompletion::FAILED));
    (there.poll(&b), b.read(there.incoming, FRAME_ROOM.into()))
}

#[test]
fn a_frame_reaches_only_a_card_that_has_a_filter_for_it() {
    assert_eq!(
        [true, false].map(|to_it| carry(to_it, b"hello", TransmitOptions::ZERO).0.len()),
        [2, 0]
    );
}

#[test]
fn a_long_segment_is_cut_up_and_what_finds_no_buffer_is_dropped() {
    let payload: Vec<_> = (0..=255).collect();
    let (entries, last) = carry(true, &payload, cut_into(100));
    let length = FrameCompletion(entries[2]).get(FrameCompletion::LENGTH);
    assert_eq!((entries.len(), usize::from(length)), (4, SEGMENT_HEADERS + 100));
    assert_eq!(last[SEGMENT_HEADERS..][..100], payload[100..200]);
    assert_eq!(last[38..42], 100u32.to_be_bytes(), "the sequence number");
}

#[test]
fn a_tag_that_one_card_inserts_is_stripped_and_reported_by_the_other() {
    let options = (TransmitOptions::ZERO.with(TransmitOptions::INSERT_VLAN, true))
        .with(TransmitOptions::VLAN_PROTOCOL, 1)
        .with(TransmitOptions::VLAN_TAG, 7);
    let (entries, frame) = carry(true, b"hello", options);
    assert_eq!(FrameDetails(entries[1]).get(FrameDetails::VLAN_TAG), 7);
    assert_eq!(&frame[SEGMENT_HEADERS..][..5], b"hello");
}
