//! A network that loses, repeats, reorders and damages packets.

use std::sync::mpsc;

use bareverbs_model::{Fault, When, wire};

use crate::harness::prelude::*;
use crate::shared::datagrams;

const LEN: usize = 1500;

/// Messages of six packets, sequence numbers that soon wrap, and quick retries.
fn plan() -> Plan {
    let attributes = none().mtu(Mtu::B256).send_psn(Psn(0xff_fff0)).timeout(8);
    Plan::reliable().buffers(8, LEN).attributes(attributes)
}

/// Runs one of each operation, and checks that each took effect exactly once.
fn exchange<L: Kit>(a: &mut End<L>, b: &mut End<L>, memory: &Exposed, round: u64) -> Outcome {
    let (bytes, counter) = (pattern(round, LEN), memory.remote());
    b.recv(0..2)?;
    a.post_all(vec![
        Request::write(a.data(&bytes), counter.offset(8)),
        Request::read(a.room(1, &[LEN]), counter.offset(8)).id(1),
        Request::fetch_add(a.room(2, &[8]), counter, 1).id(2),
        Request::send(a.data(&bytes)).id(3),
        Request::write_with_immediate(Gather::none(), counter, round as u32).id(4),
    ])?;
    a.ok(0)?;
    assert!(a.ok(1)?.data == bytes, "the read of round {round}");
    assert_eq!((a.ok(2)?.data, memory.load_u64(0)?), (round.to_ne_bytes().to_vec(), round + 1));
    a.all_ok(3..5)?;
    assert!(b.ok(0)?.data == bytes, "the send of round {round}");
    assert_eq!(b.ok(1)?.immediate(), Some(round as u32));
    Ok(())
}

#[apply(case)]
fn each_operation_happens_once_whatever_befalls_the_packets<L: Kit>(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = plan().connect::<L>(lab)?;
        let memory = b.pd.expose(8 + LEN, Access::REMOTE)?;
        for mishap in [
            Fault::PacketLoss,
            Fault::PacketDuplication,
            Fault::PacketReordering,
            Fault::PacketCorruption,
        ] {
            lab.fabric.inject(mishap, When::Rate(0.03));
        }
        (0..40).try_for_each(|round| exchange(&mut a, &mut b, &memory, round))?;
        let met = lab.fabric.statistics();
        assert!([met.lost, met.duplicated, met.reordered, met.corrupted].iter().all(|&n| n > 10));
        a.quiet()?;
        b.quiet()
    })
}

#[apply(case)]
fn the_loss_of_any_one_packet_at_the_wrap_of_the_sequence_numbers_is_made_good(
    lab: &Lab,
) -> Outcome {
    lab.apart(|lab| {
        for nth in 1.. {
            let plan = plan().attributes(none().mtu(Mtu::B256).send_psn(Psn(0xff_fff7)).timeout(8));
            let (mut a, mut b) = plan.connect::<Safe>(lab)?;
            let memory = b.pd.expose(8 + LEN, Access::REMOTE)?;
            lab.fabric.inject(Fault::PacketLoss, When::Nth(nth));
            exchange(&mut a, &mut b, &memory, 0)?;
            b.quiet()?;
            if lab.fabric.statistics().lost < nth {
                assert!(nth > 20, "only {nth} packets");
                break;
            }
        }
        Ok(())
    })
}

#[apply(case)]
fn an_unreliable_message_that_loses_a_packet_is_dropped_whole(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let plan =
            Plan::of(QpConfig::unreliable()).buffers(4, 700).attributes(none().mtu(Mtu::B256));
        let (mut a, mut b) = plan.connect::<Safe>(lab)?;
        for nth in 1..=3 {
            b.recv(0..1)?;
            lab.fabric.inject(Fault::PacketLoss, When::Nth(nth));
            a.post(Request::send(a.data(&pattern(0, 700))))?;
            a.post(Request::send(a.data(&pattern(nth, 600))).id(1))?;
            a.all_ok(0..2)?;
            assert_eq!(b.ok(0)?.data, pattern(nth, 600));
        }
        Ok(())
    })
}

#[apply(case)]
fn a_cut_cable_ends_the_retries_and_a_new_connection_works_once_it_is_back<L: Kit>(
    lab: &Lab,
) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = plan().connect::<L>(lab)?;
        a.talks_to(&mut b, 0..1)?;
        lab.cards[1].set_cable(lab.port, false)?;
        a.send(0..3)?;
        a.ends(0, Status::RetryExceeded)?;
        a.all_end(1..3, Status::Flushed)?;
        lab.event(&lab.b, Event::Port(lab.port, PortEvent::Down))?;
        let down = b.qp.endpoint().unwrap_err();
        assert_matches!(down, Error::PortDown { port, .. } if port == lab.port);
        assert_eq!(down.kind(), ErrorKind::Unreachable);
        assert_eq!(b.qp.connect_with(&a.qp.endpoint()?, &none().mtu(Mtu::B1024)), Err(down));

        lab.cards[1].set_cable(lab.port, true)?;
        lab.event(&lab.b, Event::Port(lab.port, PortEvent::Active))?;
        a.qp.reset(&mut a.cq)?;
        b.qp.reset(&mut b.cq)?;
        join(&a.qp, &b.qp)?;
        a.talks_to(&mut b, 0..1)
    })
}

/// A card hands out small numbers, so a real datagram is sent again with another source.
#[apply(case)]
fn all_24_bits_of_a_datagrams_source_are_kept_beside_the_route_header_flag<L: Kit>(
    lab: &Lab,
) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) =
            (datagrams::ready::<L>(lab, &lab.a)?, datagrams::ready::<L>(lab, &lab.b)?);
        let handle = a.pd.create_address(&datagrams::global_path(lab, &b.qp.endpoint()?)?)?;
        let (tap, tapped) = mpsc::channel();
        lab.fabric.set_tap(move |it| drop(tap.send((it.layer, it.bytes.to_vec()))));
        b.recv(0..2)?;
        a.post(Request::datagram(b"once", handle.to(b.qp.qpn(), QKEY)))?;
        a.ok(0)?;
        b.ok(0)?;

        let (layer, mut packet) = tapped.try_iter().last().unwrap();
        packet.truncate(packet.len() - if layer == wire::LinkLayer::InfiniBand { 6 } else { 4 });
        let qkey = packet.windows(4).rposition(|word| word == QKEY.to_be_bytes()).unwrap();
        packet[qkey + 4..][..4].copy_from_slice(&0x12_3456u32.to_be_bytes());
        lab.cards[0].send_packet(lab.port, &packet)?;
        let source = b.ok(1)?.source();
        assert_eq!((source.qpn, source.has_route_header), (Qpn(0x12_3456), true));
        Ok(())
    })
}
