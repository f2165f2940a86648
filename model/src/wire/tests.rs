use alloc::vec::Vec;

use super::*;
use crate::transport::Service;
use crate::transport::tests::rig::{Medium, Rig, sge, write};

/// The packet of a five-byte write, without an InfiniBand packet's variant CRC.
fn sample(medium: Medium) -> Vec<u8> {
    let mut rig = Rig::connected(0, medium, Service::Rc, |_| {});
    let capture = rig.capture();
    rig.cards[0].front.memory[..5].copy_from_slice(b"hello");
    rig.cards[0].post(0, write(0x1000), &[sge(0, 5)]);
    rig.run();
    let bytes = capture.lock().unwrap().remove(0);
    bytes[..bytes.len() - if medium.layer() == LinkLayer::InfiniBand { 2 } else { 0 }].to_vec()
}

fn parse(medium: Medium, bytes: &[u8]) -> Result<(Headers, Vec<u8>), Unreadable> {
    let mut frame = Frame::default();
    frame.fill(bytes);
    frame.parse(medium.layer()).map(|packet| (packet.headers, packet.payload.to_vec()))
}

#[test]
fn a_flipped_bit_is_caught_unless_it_is_one_that_the_network_may_change() {
    // The lane; the class, flow and hops of a GRH; link headers; the UDP checksum; the congestion byte.
    let (lrh, grh, macs, tag, udp, bth) = (64 - 2 - 4 - 11, 8 + 20 + 8, 96, 16, 16, 8);
    let variant = [
        4 + bth,
        lrh + grh + bth,
        macs + grh + bth,
        macs + udp + bth,
        macs + tag + grh + udp + bth,
    ];
    for (medium, variant) in Medium::ALL.into_iter().zip(variant) {
        let packet = sample(medium);
        let survives = |&bit: &usize| {
            let mut damaged = packet.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            parse(medium, &damaged).is_ok_and(|(_, payload)| payload == b"hello")
        };
        assert_eq!((0..8 * packet.len()).filter(survives).count(), variant, "{medium:?}");
    }
}

#[test]
fn ethernet_padding_is_ignored_and_a_cut_packet_is_refused() {
    for medium in Medium::ALL {
        let packet = sample(medium);
        assert!((0..packet.len()).all(|length| parse(medium, &packet[..length]).is_err()));
        let padded = parse(medium, &[&packet[..], &[0; 6]].concat());
        assert_eq!(padded.is_ok(), medium.layer() == LinkLayer::Ethernet);
    }
}

#[test]
fn any_bytes_parse_without_a_panic() {
    let (mut random, mut frame, mut sound) = (fastrand::Rng::with_seed(1), Frame::default(), 0);
    for medium in Medium::ALL {
        let packet = sample(medium);
        for _ in 0..5000 {
            let length = if random.bool() { packet.len() } else { random.usize(1..packet.len()) };
            frame.resize(length).copy_from_slice(&packet[..length]);
            (0..random.u8(..6)).for_each(|_| {
                frame.bytes_mut()[random.usize(..length)] = random.u8(..) >> random.u8(..8)
            });
            frame.seal(medium.layer());
            sound += usize::from(
                frame.parse(medium.layer()).is_ok_and(|packet| packet.routing_header().0 <= 40),
            );
        }
    }
    assert!(sound > 1000);
}
