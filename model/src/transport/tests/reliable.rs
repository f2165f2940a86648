use alloc::vec;
use alloc::vec::Vec;

use bareverbs::{Lid, Mtu, Psn, Qpn, Srqn};

use super::rig::*;
use crate::subnet::PortSet;
use crate::switch::Switch;
use crate::transport::attributes::rnr_delay;
use crate::transport::*;
use crate::wire::{Bth, Opcode, Reth};
use crate::{Fault, When};

const MISHAPS: [Fault; 4] =
    [Fault::PacketLoss, Fault::PacketDuplication, Fault::PacketReordering, Fault::PacketCorruption];

/// Runs a random program and checks both memories and all completions against the plain meaning of it.
fn run_program(rig: &mut Rig, seed: u64, requests: u64) {
    const SRQN: Srqn = Srqn(7);
    // Requests read the lower half of a memory and write the upper, so retries see what the first try saw.
    const HALF: u64 = MEMORY as u64 / 2;
    let mut random = fastrand::Rng::with_seed(seed);
    let [mut near, mut far] = [0, 1].map(|card| rig.cards[card].front.memory.clone());
    let mut receives = Vec::new();
    rig.cards[1].front.shared.insert(SRQN, Default::default());
    for tag in 0..requests {
        let length = [0, 1, 255, 256, 257, 512, random.u32(..3000)][random.usize(..7)];
        let (from, to) = (random.u64(..HALF - 3000), random.u64(HALF..2 * HALF - 3000) & !7);
        let span = |start: u64, length: u32| start as usize..(start + u64::from(length)) as usize;
        let cut = random.u32(..=length);
        let pieces =
            |start| vec![sge(start, cut), sge(0, 0), sge(start + u64::from(cut), length - cut)];
        let mut wqe = SendWqe {
            tag,
            sges: pieces(from),
            srqn: SRQN,
            fence: random.u8(..8) == 0,
            ..SendWqe::default()
        };
        let kind = random.u8(..7);
        if kind < 4 {
            far[span(to, length)].copy_from_slice(&near[span(from, length)]);
            if random.bool() {
                (wqe.inline, wqe.sges) = (near[span(from, cut)].to_vec(), wqe.sges.split_off(1));
            }
        }
        let (immediate, mut expected) = (random.u32(..), None);
        match kind {
            0 => expected = Some(ReceivedKind::Send),
            1 => {
                wqe.operation = Operation::SendWithImmediate(immediate);
                expected = Some(ReceivedKind::SendWithImmediate(immediate));
            }
            2 => wqe.operation = write(to),
            3 => {
                wqe.operation = Operation::Write { remote: remote(to), immediate: Some(immediate) };
                expected = Some(ReceivedKind::WriteWithImmediate(immediate));
            }
            4 => {
                (wqe.operation, wqe.sges) = (Operation::Read(remote(from)), pieces(to));
                near[span(to, length)].copy_from_slice(&far[span(from, length)]);
            }
            _ => {
                let (original, operand) =
                    (u64::from_ne_bytes(far[span(to, 8)].try_into().unwrap()), random.u64(..));
                let (remote, compare) = (remote(to), original ^ random.u64(..2));
                let (operation, new) = match kind {
                    5 => (
                        Operation::FetchAdd { remote, add: operand },
                        original.wrapping_add(operand),
                    ),
                    _ if compare == original => {
                        (Operation::CompareSwap { remote, compare, swap: operand }, operand)
                    }
                    _ => (Operation::CompareSwap { remote, compare, swap: operand }, original),
                };
                (wqe.operation, wqe.sges) = (operation, vec![sge(to, 8)]);
                near[span(to, 8)].copy_from_slice(&original.to_ne_bytes());
                far[span(to, 8)].copy_from_slice(&new.to_ne_bytes());
            }
        }
        if let Some(kind) = expected {
            // Each service takes from the queue that it knows.
            rig.cards[1].expect(tag, &pieces(to));
            let shared = rig.cards[1].front.shared.get_mut(&SRQN).unwrap();
            shared.push_back(RecvWqe { tag, sges: pieces(to), fault: None });
            receives.push((tag, Ok((kind, length))));
        }
        rig.cards[0].post_on(QPN, wqe);
    }
    rig.run();
    assert_eq!(
        rig.cards[0].front.sent,
        (0..requests).map(|tag| (tag, Status::Success)).collect::<Vec<_>>(),
        "{seed}"
    );
    let received = rig.cards[1]
        .front
        .received
        .iter()
        .map(|(tag, result)| (*tag, result.map(|it| (it.kind, it.length))));
    assert_eq!(received.collect::<Vec<_>>(), receives, "seed {seed}");
    assert!(rig.cards[0].front.memory == near && rig.cards[1].front.memory == far, "seed {seed}");
}

#[test]
fn every_operation_works_on_every_medium_with_no_retry() {
    for (seed, medium) in (0..).zip(Medium::ALL) {
        for service in [Service::Rc, Service::Xrc] {
            let mut rig =
                Rig::connected(seed, medium, service, |attributes| attributes.retry_count = 0);
            rig.capture();
            run_program(&mut rig, seed, 100);
        }
    }
}

#[test]
fn requests_run_once_and_in_order_whatever_happens_to_packets() {
    for seed in 0..60 {
        let (medium, service) =
            (Medium::ALL[seed as usize % 5], [Service::Rc, Service::Xrc][seed as usize % 2]);
        let mut rig = Rig::connected(seed, medium, service, |_| {});
        rig.switch.set_queue_depth([1, 4, 32][seed as usize % 3]);
        MISHAPS
            .into_iter()
            .for_each(|mishap| rig.switch.add_fault(PortSet::ALL, mishap, When::Rate(0.025)));
        run_program(&mut rig, seed, 120);
        let seen = rig.switch.statistics();
        assert!(seen.lost * seen.duplicated * seen.reordered * seen.corrupted > 0);
    }
}

#[test]
fn any_one_mishap_to_any_one_packet_costs_at_most_one_retry() {
    for mishap in MISHAPS {
        for nth in 1..50 {
            let mut rig = Rig::connected(nth, Medium::Local, Service::Rc, |attributes| {
                attributes.retry_count = 1
            });
            rig.switch.add_fault(PortSet::ALL, mishap, When::Nth(nth));
            run_program(&mut rig, 3, 20);
        }
    }
}

#[test]
fn the_same_seed_gives_the_same_packets() {
    let packets = |seed| {
        let mut rig = Rig::connected(seed, Medium::Local, Service::Rc, |_| {});
        rig.switch.add_fault(PortSet::ALL, Fault::PacketLoss, When::Rate(0.05));
        let capture = rig.capture();
        run_program(&mut rig, 1, 40);
        headers(&capture)
    };
    assert_eq!(packets(1), packets(1));
    assert_ne!(packets(1), packets(2));
}

#[test]
fn a_message_is_cut_by_the_mtu_numbered_across_the_wrap_and_acknowledged_once() {
    let mut rig = Rig::connected(0, Medium::Local, Service::Rc, |attributes| {
        (attributes.send_psn, attributes.recv_psn) = (Psn(0xff_fffe), Psn(0xff_fffe));
    });
    let capture = rig.capture();
    rig.cards[0].post(0, write(0), &[sge(0, 600)]);
    rig.cards[0].post(1, write(0), &[sge(0, 1)]);
    rig.run();
    use Opcode as O;
    assert_eq!(
        opcodes(&capture),
        [O::WRITE_FIRST, O::WRITE_MIDDLE, O::WRITE_LAST, O::WRITE_ONLY, O::ACKNOWLEDGE]
    );
    let psns: Vec<_> =
        headers(&capture).iter().map(|headers| headers.bth.get(Bth::PSN).0).collect();
    assert_eq!(psns, [0xff_fffe, 0xff_ffff, 0, 1, 1]);
    assert_eq!(rig.cards[0].engine.attributes(QPN).unwrap().send_psn, Psn(2));
    assert_eq!(rig.cards[1].engine.attributes(QPN).unwrap().recv_psn, Psn(2));
}

#[test]
fn a_read_is_retried_from_its_first_missing_packet() {
    let mut rig = Rig::pair(Service::Rc);
    let capture = rig.capture();
    rig.switch.add_fault(PortSet::ALL, Fault::PacketLoss, When::Nth(3));
    rig.cards[0].post(0, Operation::Read(remote(0x100)), &[sge(0, 1000)]);
    rig.settle();
    let requests =
        headers(&capture).into_iter().filter(|it| it.bth.get(Bth::OPCODE) == Opcode::READ_REQUEST);
    let asked: Vec<_> =
        requests.map(|it| (it.reth.get(Reth::ADDRESS), it.reth.get(Reth::LENGTH))).collect();
    assert_eq!(asked, [(0x100, 1000), (0x200, 744)]);
    assert_eq!(rig.cards[0].front.memory[..1000], pattern(1)[0x100..][..1000]);
}

#[test]
fn reads_wait_for_their_limit_and_a_fence_waits_for_reads() {
    let mut rig =
        Rig::connected(0, Medium::Local, Service::Rc, |attributes| attributes.max_reads_out = 2);
    let capture = rig.capture();
    (0..3).for_each(|tag| rig.cards[0].post(tag, Operation::Read(remote(0)), &[sge(0, 8)]));
    rig.cards[0].post_on(QPN, SendWqe { operation: write(0), fence: true, ..SendWqe::default() });
    rig.run();
    let (read, data) = (Opcode::READ_REQUEST, Opcode::READ_RESPONSE_ONLY);
    assert_eq!(
        opcodes(&capture),
        [read, read, data, data, read, data, Opcode::WRITE_ONLY, Opcode::ACKNOWLEDGE]
    );
}

#[test]
fn a_sender_stops_at_its_window_however_long_the_message() {
    let mut rig = Rig::connected(0, Medium::Local, Service::Rc, |attributes| {
        attributes.path.address.dlid = Lid(99)
    });
    rig.cards[0].post(0, write(0), &[sge(0, 1 << 31)]);
    rig.settle();
    assert_eq!(rig.switch.statistics().packets, 128);
}

#[test]
fn a_send_waits_out_the_responders_timer_until_there_is_a_receive() {
    let mut rig =
        Rig::connected(0, Medium::Local, Service::Rc, |attributes| attributes.min_rnr_timer = 12);
    rig.cards[0].post(
        0,
        Operation::Write { remote: remote(0), immediate: Some(9) },
        &[sge(0, 600)],
    );
    for round in 1..20 {
        rig.settle();
        assert_eq!(rig.cards[0].engine.next_deadline(), Some(round * 640_000));
        rig.now += 640_000;
    }
    rig.cards[1].expect(5, &[]);
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, Status::Success)]);
    assert_eq!(rig.cards[1].lengths(), [(5, Ok(600))]);
    assert_eq!(rig.cards[1].front.memory[..600], pattern(0)[..600]);
}

#[test]
fn receiver_not_ready_codes_have_the_times_of_the_standard() {
    let microseconds = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| rnr_delay(code) / 1000);
    assert_eq!(microseconds, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
}

#[test]
fn keys_are_invalidated_by_a_peer_and_locally_only_after_earlier_requests() {
    let mut rig = Rig::pair(Service::Rc);
    rig.cards[1].front.keys.push(77);
    rig.cards[1].expect(0, &[sge(0, 600)]);
    rig.switch.add_fault(PortSet::ALL, Fault::PacketLoss, When::Nth(1));
    rig.cards[0].post(0, Operation::SendWithInvalidate(77), &[sge(0, 600)]);
    rig.cards[0].post(1, Operation::LocalInvalidate(KEY), &[]);
    rig.cards[0].post(2, write(0), &[sge(0, 1)]);
    rig.run();
    assert_eq!(
        rig.cards[0].front.sent,
        [(0, Status::Success), (1, Status::Success), (2, Status::LocalProtection)]
    );
    assert_eq!(
        rig.cards[1].front.received[0].1.unwrap().kind,
        ReceivedKind::SendWithInvalidate(77)
    );
    assert_eq!(rig.cards[1].front.keys, [KEY]);
}

#[test]
fn many_queue_pairs_on_one_card_reach_each_other_and_then_cost_nothing() {
    let mut rig = Rig::new(Switch::new(0, true), Medium::Local, 1);
    for number in 0x100..0x900 {
        let attributes = Attributes {
            remote_qpn: Qpn(number ^ 1),
            mtu: Mtu::B1024,
            retry_count: 0,
            ..rig.attributes_toward(0)
        };
        rig.cards[0].open(Qpn(number), Service::Rc, &attributes);
        rig.cards[0].post_on(
            Qpn(number),
            SendWqe { operation: write(0), sges: vec![sge(8, 8)], ..SendWqe::default() },
        );
    }
    rig.run();
    assert_eq!(rig.cards[0].front.sent, vec![(0, Status::Success); 0x800]);
    assert_eq!(rig.switch.statistics().packets, 2 * 0x800);
    assert_eq!((rig.step(), rig.cards[0].engine.next_deadline()), (false, None));
}
