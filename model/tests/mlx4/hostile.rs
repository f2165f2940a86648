//! A driver that does anything at all. The card must neither panic nor hang, and must recover.

use std::collections::HashSet;
use std::time::Duration;

use bareverbs::hal::Platform;
use bareverbs::mlx4::layout::*;
use bareverbs_model::{Bus, BusError, Command, Fabric, HostOptions, Model};
use fastrand::Rng;

use crate::driver::*;
use crate::mellanox::{command, mutate, scribble};
use crate::rings::*;

const SEEDS: u64 = 150;
const ACTIONS: usize = 300;

fn request(random: &mut Rng, end: &mut End, peer: u64) {
    let opcode = *random.choice(&[0, 1, 8, 9, 10, 11, 16, 17, 18, 24, 25, 27]).unwrap();
    let piece = data(end.buffer, *random.choice(&[8, 8, 3000]).unwrap(), KEY);
    let segments = [&remote(peer, KEY)[..], &piece, &piece, &piece];
    let segments = if (10..12).contains(&opcode) { &segments[1..] } else { &segments[..] };
    let control = ControlSegment::ZERO.with(ControlSegment::OPCODE, SendOpcode(opcode));
    let (slot, control) = (end.slot(end.sent), control.with(ControlSegment::BLUEFLAME_QPN, QPN));
    end.build(control, &segments[..random.usize(1..=segments.len())]);
    if random.u8(..4) == 0 {
        scribble(random, &end.driver, slot, STRIDE);
    }
    if random.bool() {
        end.driver.store(UAR_BAR, BLUEFLAME, end.driver.read(slot, WQE_BLOCK));
    }
    end.ring(UAR, QPN);
}

fn act(random: &mut Rng, end: &mut End, peer: u64, log: &[Command]) {
    match random.u8(..16) {
        0..6 => command(random, &mut end.driver, log),
        6..9 => request(random, end, peer),
        9 => end.post_receive(),
        10 => _ = end.poll(),
        11 => {
            let page = *random.choice(&[0, 1, UAR as usize, BLUEFLAME / PAGE]).unwrap();
            let offset = *random.choice(&[0, 0x14, 0x20, 0x24, 0xf8, 0x800]).unwrap();
            let mut doorbell = (0x1200_0000_u64 | u64::from(CQN)).rotate_left(32).to_be_bytes();
            mutate(random, &mut doorbell);
            end.driver.store(UAR_BAR, page * PAGE + offset, &doorbell[..4 << random.u8(..2)]);
        }
        12 => scribble(random, &end.driver, end.cq_record, 16),
        13 => scribble(random, &end.driver, end.driver.in_table(8, 128), 64),
        14 => {
            let address = end.driver.base() + random.u64(..end.driver.used() as u64);
            scribble(random, &end.driver, address, PAGE);
        }
        _ => end.driver.host.idle(),
    }
}

#[test]
fn a_card_survives_a_hostile_driver_and_works_after_a_reset() {
    let mut broken = HashSet::new();
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let services = [ServiceType::RC, ServiceType::RC, ServiceType::UC, ServiceType::UD];
        let mut ends = End::apart(*random.choice(&services).unwrap());
        ends[1].create_srq(SrqContext::ZERO, &[0, 1, 2, 3]);
        ends[1].context.set(QpContext::SRQN, SRQN);
        ends[1].context.set(QpContext::HAS_SRQ, random.bool());
        ends[0].context.set(QpContext::FAST_REGISTER, true);
        let mut ends = End::join(ends);
        let logs = ends.each_ref().map(|end| end.driver.card.take_commands());
        for _ in 0..ACTIONS {
            let side = random.usize(..2);
            let peer = ends[1 - side].buffer;
            // Mostly the commands after bring-up, since the others are refused at once.
            let log = &logs[side][if random.u8(..8) == 0 { 0 } else { 18 }..];
            act(random, &mut ends[side], peer, log);
        }
        let cards = ends.map(|end| {
            broken.extend(end.driver.broken());
            end.driver.card.remove();
            end.driver.card.clone()
        });
        if seed % 10 == 0 {
            cards.iter().for_each(|card| card.clear_faults());
            let [mut a, b] = End::join(cards.map(|card| {
                let mut driver = Driver::with(&card, HostOptions::new());
                driver.bring_up(profile());
                End::new(driver, ServiceType::RC, 0)
            }));
            assert_eq!(a.write_to(b.buffer, KEY, 8), None, "seed {seed}");
        }
    }
    assert!(broken.len() >= 20, "the driver only got as far as {broken:?}");
}

#[test]
fn any_profile_is_either_refused_or_usable() {
    let random = &mut Rng::with_seed(1);
    let mut driver = Driver::cold();
    driver.boot();
    let mut accepted = 0;
    for _ in 0..5000 {
        let mut init = profile();
        mutate(random, &mut init.0[..0x130]);
        if driver.command(Opcode::INIT_HCA, 0, init) == Status::OK {
            accepted += 1;
            driver.command(Opcode::SW2HW_MPT, KEY_INDEX, region(KEY_INDEX, 0, 1));
            driver.command(Opcode::CONF_SPECIAL_QP, 64, []);
            driver.command(Opcode::READ_MCG, 0, []);
            driver.ring_eq(0);
            assert_eq!(driver.command(Opcode::CLOSE_HCA, 0, []), Status::OK);
        }
        driver.broken();
    }
    assert!((1000..4500).contains(&accepted), "{accepted}");
}

/// Memory that is everywhere, and holds whatever it likes.
struct Noise(Rng);

impl Bus for Noise {
    fn read(&mut self, _: u64, into: &mut [u8]) -> Result<(), BusError> {
        self.0.fill(into);
        Ok(())
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Result<(), BusError> {
        Ok(())
    }

    fn set_intx(&mut self, _: bool) {}

    fn send_msix(&mut self, _: u16) {}
}

#[test]
fn a_slot_takes_accesses_of_any_place_and_width() {
    let places = [0, 0x58, 0xffc, 0x7_c000, 0x8_0680, 0x8_0698, 0xf_0010, 0xf_0058, 1 << 20, !0];
    for &model in Model::ALL {
        let (random, fabric) = (&mut Rng::with_seed(2), Fabric::new());
        let card = fabric.add(model).unwrap();
        let slot = card.connect(Noise(random.fork())).unwrap();
        let mut identity = [0; 4];
        slot.config_read(0, &mut identity);
        for _ in 0..20_000 {
            let offset = u64::wrapping_add(*random.choice(&places).unwrap(), random.u64(..4) * 2);
            let mut bytes = vec![0; *random.choice(&[0, 1, 2, 4, 4, 4, 4, 8, 12, 300]).unwrap()];
            random.fill(&mut bytes);
            match (random.u8(..10), random.u8(..12).saturating_sub(4)) {
                (0, _) => slot.config_read(offset, &mut bytes),
                (1, _) => slot.config_write(offset, &bytes),
                (2, _) => slot.config_write(4, &[6, 0, 0, 0].repeat(9)),
                (3, _) => fabric.advance_to(fabric.now() + Duration::from_secs(1)),
                (4, _) if random.u8(..16) == 0 => slot.reset(),
                (4 | 5, bar) => slot.bar_read(bar, offset, &mut bytes),
                (_, bar) => slot.bar_write(bar, offset, &bytes),
            }
        }
        assert!(!card.take_violations().is_empty());
        slot.reset();
        let mut after = [0; 4];
        slot.config_read(0, &mut after);
        assert_eq!(after, identity);
    }
}
