//! Each rule, broken on purpose.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::time::Duration;

use bareverbs::hal::{BusAddr, DmaBlock, Platform};
use bareverbs::mlx4::layout::*;
use bareverbs_model::Rule;

use crate::driver::*;
use crate::rings::*;

const NOP: ControlSegment = ControlSegment::ZERO;

fn on(mut driver: Driver, mistake: impl FnOnce(&mut Driver)) -> Vec<Rule> {
    mistake(&mut driver);
    driver.broken()
}

/// A mistake in a command, which the card must also refuse.
fn refused(driver: Driver, mistake: impl FnOnce(&mut Driver) -> Status) -> Vec<Rule> {
    on(driver, |driver| assert_ne!(mistake(driver), Status::OK))
}

fn connected(mistake: impl FnOnce(&mut End)) -> Vec<Rule> {
    let [mut end, _peer] = End::pair();
    mistake(&mut end);
    end.driver.broken()
}

fn query_into(driver: &mut Driver, outbox: u64) -> Status {
    driver.run(driver.call(Opcode::QUERY_FW, 0).with(CommandRegister::OUTPUT, outbox))
}

fn reset(driver: &Driver) {
    driver.store(REGISTER_BAR, RESET_REGISTER, RESET_VALUE.to_be_bytes());
}

/// Makes a mistake against `rule`, and returns what the card made of it.
fn break_rule(rule: Rule) -> Option<Vec<Rule>> {
    let (cold, open) = (Driver::cold, Driver::open);
    Some(match rule {
        Rule::DmaUnmapped => refused(cold(), |driver| query_into(driver, 0x1000)),
        Rule::DmaReadOnly => refused(cold(), |driver| {
            let mut memory = vec![0u8; 2 * PAGE];
            let start = NonNull::from(&mut memory[..]).cast();
            // SAFETY: it is unmapped below, before the memory is dropped.
            let mapping = unsafe { driver.host.dma().map(start, memory.len(), false) }.unwrap();
            let status = query_into(driver, driver.host.dma().page(&mapping, 1).0);
            // SAFETY: the command has ended.
            unsafe { driver.host.dma().unmap(mapping) };
            status
        }),
        Rule::BusMasterOff => refused(cold(), |driver| {
            driver.configure(4, 2);
            driver.command(Opcode::QUERY_FW, 0, [])
        }),
        Rule::BarDisabled => on(cold(), |driver| {
            driver.configure(4, 0);
            assert_eq!(driver.read_register(COMMAND_REGISTER), u32::MAX);
        }),
        Rule::RegisterAccess => on(cold(), |d| d.store(REGISTER_BAR, COMMAND_REGISTER, [0; 8])),
        Rule::BadFree => on(cold(), |driver| {
            let block = driver.host.dma().alloc(Layout::new::<u64>(), BusAddr::MAX).unwrap();
            let twin = DmaBlock::new(block.cpu(), block.bus(), block.layout());
            // SAFETY: this host checks a block before it frees it.
            [block, twin].into_iter().for_each(|block| unsafe { driver.host.dma().free(block) });
        }),
        Rule::NotOwner => on(cold(), |driver| reset(driver)),
        Rule::ResetTooSoon => on(cold(), |driver| {
            assert_eq!(driver.read_register(SEMAPHORE_REGISTER), 0);
            reset(driver);
            driver.sleep(RESET_QUIET_TIME - Duration::from_millis(1));
            assert_eq!(driver.host.config().read32(0), u32::MAX);
            driver.sleep(Duration::from_millis(1));
            assert_eq!(driver.host.config().read32(0) as u16, PCI_VENDOR);
        }),
        Rule::CommandProtocol => on(cold(), |driver| {
            driver.start(driver.call(Opcode::NOP, 0));
            driver.store(REGISTER_BAR, COMMAND_REGISTER, [0; 4]);
        }),
        Rule::UnknownCommand => refused(open(), |driver| driver.command(Opcode(0x777), 0, [])),
        Rule::CommandOrder => refused(cold(), |d| d.command(Opcode::INIT_HCA, 0, profile())),
        Rule::BadParameter => refused(open(), |driver| driver.command(Opcode::INIT_PORT, 2, [])),
        Rule::Misaligned => refused(cold(), |driver| query_into(driver, driver.outbox + 256)),
        Rule::FirmwareMemory => refused(cold(), |driver| {
            let half = driver.record(0, 32 * PAGE);
            driver.must(Opcode::MAP_FA, 1, half);
            driver.command(Opcode::RUN_FW, 0, [])
        }),
        Rule::IcmLayout => refused(cold(), |driver| {
            driver.boot();
            driver.command(Opcode::INIT_HCA, 0, profile().with(InitHca::ALTC_BASE, table(0)))
        }),
        Rule::IcmUnmapped => refused(cold(), |driver| {
            driver.boot();
            driver.command(Opcode::INIT_HCA, 0, profile().with(InitHca::AUXC_BASE, table(20)))
        }),
        Rule::IcmInUse => refused(open(), |driver| {
            let entry = table(7) + u64::from(KEY_INDEX) * Mpt::SIZE as u64;
            driver.run(driver.call(Opcode::UNMAP_ICM, 1).with(CommandRegister::INPUT, entry))
        }),
        Rule::BadNumber => refused(open(), |d| d.command(Opcode::SW2HW_MPT, 1, region(1, 0, 1))),
        Rule::ObjectState => refused(open(), |driver| driver.command(Opcode::HW2SW_CQ, CQN, [])),
        Rule::ObjectInUse => connected(|end| {
            assert_eq!(end.driver.command(Opcode::HW2SW_CQ, CQN, []), Status::RESOURCE_BUSY);
        }),
        Rule::PageAbsent => refused(open(), |driver| {
            let entry = region(300, 0, 1).with(Mpt::PHYSICAL, false).with(Mpt::PAGE_SHIFT, 12);
            driver.command(Opcode::SW2HW_MPT, 300, entry.with(Mpt::MTT_OFFSET, 0x800))
        }),
        Rule::WrongDoorbellPage => connected(|end| {
            end.build(NOP, &[]);
            end.ring(UAR + 1, QPN);
            assert_eq!(end.poll(), None);
        }),
        Rule::SendOwnership => {
            let [mut end, _] = End::apart(ServiceType::RC);
            end.driver.write(end.slot(5), NOP);
            assert_ne!(end.driver.command(Opcode::RST2INIT_QP, QPN.0, end.mailbox()), Status::OK);
            end.driver.broken()
        }
        Rule::SendHeadroom => connected(|end| {
            end.driver.card.fabric().hold(true);
            (0..SENDS - HEADROOM).for_each(|_| end.post(SendOpcode::NOP, &[]));
            assert_eq!(end.driver.broken(), []);
            end.post(SendOpcode::NOP, &[]);
        }),
        Rule::StaleBlock => {
            let ends = End::apart(ServiceType::RC);
            ends[0].driver.write(ends[0].slot(0) + WQE_BLOCK as u64, data(0, 1, 0));
            let [mut end, peer] = End::join(ends);
            let piece = data(end.buffer, 1, KEY);
            let write = [&remote(peer.buffer, KEY)[..], &piece, &piece, &piece];
            assert_eq!(end.run(SendOpcode::WRITE, &write), Some(Syndrome::LOCAL_PROTECTION));
            end.driver.broken()
        }
        Rule::MalformedWqe => connected(|end| {
            assert_eq!(end.run(SendOpcode::WRITE, &[]), Some(Syndrome::LOCAL_QP_OPERATION));
        }),
        Rule::BlueFlame => connected(|end| {
            let mut burst = end.build(NOP.with(ControlSegment::BLUEFLAME_QPN, QPN), &[&[0; 48]]);
            burst[40] ^= 1;
            end.driver.store(UAR_BAR, BLUEFLAME, burst);
        }),
        Rule::BadIndex => on(open(), |driver| driver.ring_eq(2)),
        Rule::ArmRecord => connected(|end| end.ring_arm(ArmCommand::ANY)),
        Rule::EventOverrun => on(open(), |driver| {
            for _ in 0..=1 << LOG_EQ {
                assert_eq!(driver.broken(), []);
                driver.run(driver.call(Opcode::NOP, 0).with(CommandRegister::EVENT, true));
            }
        }),
        _ => return None,
    })
}

#[test]
fn each_mistake_is_reported_once_under_its_own_rule() {
    let last = Rule::ALL.iter().position(|&rule| rule == Rule::EventOverrun).unwrap();
    // The rules after it are those of other families.
    for &rule in &Rule::ALL[..=last] {
        assert_eq!(break_rule(rule), Some(vec![rule]));
    }
}

#[test]
fn a_command_that_does_not_flip_the_toggle_never_ends() {
    let driver = Driver::cold();
    let call = driver.call(Opcode::NOP, 0).with(CommandRegister::GO, true);
    let control = CommandRegister::GO.offset();
    driver.store(REGISTER_BAR, COMMAND_REGISTER + control, &call.0[control..]);
    assert_eq!((driver.finish(), driver.broken()), (None, vec![Rule::CommandProtocol]));
}

#[test]
fn a_blueflame_burst_must_ascend() {
    let broken = connected(|end| end.driver.store(UAR_BAR, BLUEFLAME + 8, [0; 8]));
    assert_eq!(broken, [Rule::BlueFlame]);
}

#[test]
fn a_flood_of_mistakes_keeps_only_the_first() {
    let broken = on(Driver::cold(), |driver| (0..1000).for_each(|_| _ = driver.read_register(0)));
    assert_eq!(broken.len(), 256);
}
