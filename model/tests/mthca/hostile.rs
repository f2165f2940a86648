//! A driver that does anything at all. The card must neither panic nor hang, and must recover.

use std::collections::HashSet;

use bareverbs::hal::Platform;
use bareverbs::mthca::layout::*;
use bareverbs_model::{Command, Fabric, Rule};
use fastrand::Rng;

use crate::driver::*;
use crate::mellanox::{command, mutate, scribble};
use crate::queues::datagram;
use crate::rings::*;
use crate::{BOTH, TAVOR};

const SEEDS: u64 = 80;
const ACTIONS: usize = 300;

fn request(random: &mut Rng, end: &mut End, peer: u64) {
    let opcode = SendOpcode(*random.choice(&[0, 8, 9, 10, 10, 11, 16, 17, 18]).unwrap());
    let request = match end.context.get(QpContext::SERVICE) {
        ServiceType::UD => datagram(end, |vector| vector),
        _ if opcode == SendOpcode::SEND => end.send(3000),
        _ => end.access(opcode, peer, end.driver.key()),
    };
    let slot = end.slot(SEND_OFFSET, end.sent);
    let mut doorbell = end.build(&vec![request; random.usize(1..4)]);
    match random.u8(..8) {
        0 => mutate(random, &mut doorbell),
        1 | 2 => scribble(random, &end.driver, slot, 2 * WQE_BLOCK),
        _ => {}
    }
    end.driver.ring(SEND_DOORBELL, doorbell);
}

fn act(random: &mut Rng, end: &mut End, peer: u64, log: &[Command]) {
    match random.u8(..16) {
        0..5 => command(random, &mut end.driver, log),
        5..8 => request(random, end, peer),
        8 => end.post_receives(random.u32(1..4)),
        9 => _ = end.poll(),
        10 | 11 => {
            let (offset, mut doorbell) = match random.u8(..3) {
                0 => (CQ_DOORBELL, (random.u64(..5) << 56 | u64::from(CQN) << 32).to_be_bytes()),
                1 => (EQ_DOORBELL, (random.u64(..6) << 56 | u64::from(EQN) << 32).to_be_bytes()),
                _ => (
                    RECEIVE_DOORBELL,
                    [2 << 32 | u64::from(QPN.0) << 8, u64::from(SRQN.0) << 8][random.usize(..2)]
                        .to_be_bytes(),
                ),
            };
            mutate(random, &mut doorbell);
            end.driver.ring(offset, &doorbell[..8 >> (random.u8(..8) / 7)]);
        }
        12 if !end.driver.is_tavor() => scribble(random, &end.driver, end.driver.own.records, 48),
        13 => scribble(random, &end.driver, end.slot(0, end.received.saturating_sub(1)), 32),
        14 => {
            let address = end.driver.base() + random.u64(..end.driver.used() as u64);
            scribble(random, &end.driver, address, PAGE);
        }
        _ => end.driver.host.idle(),
    }
}

#[test]
fn a_card_survives_a_hostile_driver_and_works_after_a_reset() {
    for model in BOTH {
        let mut broken = HashSet::new();
        for seed in 0..SEEDS {
            let random = &mut Rng::with_seed(seed);
            let services = [ServiceType::RC, ServiceType::RC, ServiceType::UC, ServiceType::UD];
            let mut ends = End::apart(model, *random.choice(&services).unwrap(), 4);
            if random.bool() {
                ends[1].share();
            }
            let mut ends = End::join(ends);
            let logs = ends.each_ref().map(|end| end.driver.card.take_commands());
            let opened =
                logs[0].iter().position(|command| command.name == Some("INIT_HCA")).unwrap();
            for _ in 0..ACTIONS {
                let side = random.usize(..2);
                let peer = ends[1 - side].buffer;
                // Mostly the commands after bring-up, since the others are refused at once.
                let log = &logs[side][if random.u8(..8) == 0 { 0 } else { opened }..];
                act(random, &mut ends[side], peer, log);
            }
            let cards = ends.map(|end| {
                broken.extend(end.driver.broken());
                end.driver.card.remove();
                end.driver.card.clone()
            });
            if seed % 10 == 0 {
                cards.iter().for_each(|card| card.clear_faults());
                let [mut a, b] =
                    End::join(cards.map(|card| End::new(Driver::open(&card), ServiceType::RC, 4)));
                a.post(&[a.write_to(&b)]);
                assert_eq!(a.results(), [(0, None)], "{model}, seed {seed}");
            }
        }
        assert!(broken.len() >= 14, "the driver of {model} only got as far as {broken:?}");
    }
}

#[test]
fn a_chain_that_never_ends_leaves_the_card_answering() {
    let [mut a, b] = End::pair(TAVOR);
    a.context.set(QpContext::SIGNAL_SENDS, false);
    let reset = a
        .driver
        .call(Opcode::TO_RST_QP, QPN.0)
        .with(CommandRegister::OP_MODIFIER, RESET_WITHOUT_MAILBOX);
    assert_eq!(a.driver.run(reset), Status::OK);
    for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
        a.driver.must(opcode, QPN.0, a.mailbox());
    }
    let doorbell = a.build(&[a.write_to(&b), a.write_to(&b)]);
    a.edit(a.slot(SEND_OFFSET, 0), |link| {
        link.with(NextSegment::NEXT_BLOCK, SEND_OFFSET / WQE_BLOCK as u32)
    });
    a.driver.ring(SEND_DOORBELL, doorbell);
    assert!(a.driver.card.fabric().step(), "the card goes round and round");
    assert_eq!(a.driver.run(reset), Status::OK);
}

#[test]
fn doorbells_cannot_pile_up_without_limit() {
    let [mut a, _b] = End::pair(TAVOR);
    (0..65).for_each(|_| a.post_receives(TAVOR_MAX_RECEIVES));
    assert_eq!(a.driver.broken(), [Rule::BadIndex]);
}

#[test]
fn any_profile_is_either_refused_or_usable() {
    for model in BOTH {
        let random = &mut Rng::with_seed(1);
        let mut driver = Driver::booted(&Fabric::new().add(model).unwrap());
        let mut accepted = 0;
        for _ in 0..3000 {
            let mut init = driver.profile();
            mutate(random, &mut init.0[..0x140]);
            if driver.command(Opcode::INIT_HCA, 0, init) == Status::OK {
                accepted += 1;
                driver.command(Opcode::SW2HW_MPT, KEY_INDEX, region(KEY_INDEX, 0, 1));
                driver.command(
                    Opcode::WRITE_MTT,
                    2,
                    WriteMtt::ZERO.with(WriteMtt::ADDRESS, driver.table(7) + 1024),
                );
                driver.command(Opcode::READ_MCG, 0, []);
                driver.ring(CQ_DOORBELL, [0; 8]);
                assert_eq!(driver.command(Opcode::CLOSE_HCA, 0, []), Status::OK);
            }
            driver.broken();
        }
        assert!((600..2800).contains(&accepted), "{model}: {accepted}");
    }
}
