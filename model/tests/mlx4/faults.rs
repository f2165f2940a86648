//! Each fault that a test can inject, the presets, and the command log.

use std::alloc::Layout;
use std::time::Duration;

use bareverbs::hal::{BusAddr, DmaError, Interrupt, Platform};
use bareverbs::mlx4::layout::*;
use bareverbs_model::{
    CardSpec, Fabric, FabricOptions, Fault, HostOptions, Model, Resources, When,
};

use crate::driver::*;
use crate::rings::*;

const WAIT: Duration = Duration::from_millis(8);

/// Whether a wait for an interrupt ends early.
fn is_interrupted(driver: &Driver) -> bool {
    let start = driver.host.clock().now();
    driver.host.wait_for_interrupt(WAIT);
    driver.host.clock().now() - start < WAIT
}

fn start_with_event(driver: &mut Driver) {
    let call = driver.call(Opcode::NOP, 0).with(CommandRegister::EVENT, true);
    driver.start(call.with(CommandRegister::TOKEN, 0x1234));
}

#[test]
fn only_the_nth_matching_command_fails() {
    let mut driver = Driver::cold();
    let fault = Fault::CommandStatus { opcode: Some(Opcode::NOP.0), status: 6 };
    driver.card.inject(fault, When::Nth(2));
    let opcodes = [Opcode::NOP, Opcode::QUERY_FW, Opcode::NOP, Opcode::NOP];
    assert_eq!(opcodes.map(|opcode| driver.command(opcode, 0, []).0), [0, 0, 6, 0]);
    assert_eq!(driver.card.faults_fired(), 1);
}

#[test]
fn the_same_seed_gives_the_same_faults() {
    let run = |seed| {
        let card = Fabric::with(FabricOptions::new().seed(seed)).add(Model::Mlx4).unwrap();
        card.inject(Fault::CommandStatus { opcode: None, status: 1 }, When::Rate(0.5));
        let mut driver = Driver::with(&card, HostOptions::new());
        [Opcode::NOP; 64].map(|opcode| driver.command(opcode, 0, []))
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn a_hung_command_answers_late_with_its_own_token() {
    let mut driver = Driver::open();
    driver.card.inject(Fault::CommandHang { opcode: None }, When::Nth(1));
    start_with_event(&mut driver);
    driver.sleep(Duration::from_secs(100));
    assert_eq!((driver.finish(), driver.events()), (None, vec![]));
    driver.card.clear_faults();
    assert_eq!(driver.finish(), Some(Status::OK));
    assert_eq!(driver.events()[0].get(Eqe::TOKEN), 0x1234);
}

#[test]
fn a_failed_allocation_takes_nothing() {
    let driver = Driver::cold();
    let (card, layout) = (driver.card.clone(), Layout::new::<u64>());
    card.inject(Fault::Allocation, When::Always);
    assert_eq!(driver.host.dma().alloc(layout, BusAddr::MAX).unwrap_err(), DmaError::Exhausted);
    // SAFETY: the layout is not empty.
    assert!(unsafe { driver.host.private().alloc(layout) }.is_null());
    assert_eq!((card.resources().blocks, card.resources().block_bytes), (1, MEMORY));
    drop(driver);
    assert_eq!(card.resources(), Resources::default());
}

#[test]
fn an_injected_dma_fault_is_not_blamed_on_the_driver() {
    let mut driver = Driver::cold();
    driver.card.inject(Fault::Dma, When::Nth(1));
    assert_eq!(driver.command(Opcode::QUERY_FW, 0, []), Status::INTERNAL_ERROR);
    driver.must(Opcode::QUERY_FW, 0, []);
}

#[test]
fn a_removed_card_reads_as_all_ones_and_falls_silent() {
    let [mut a, b] = End::pair();
    b.driver.card.inject(Fault::Removal, When::Nth(2));
    assert_ne!(b.driver.read_register(COMMAND_REGISTER), u32::MAX);
    assert_eq!(b.driver.read_register(COMMAND_REGISTER), u32::MAX);
    assert_eq!(b.driver.host.config().read32(0), u32::MAX);
    a.post(SendOpcode::WRITE, &[&remote(b.buffer, KEY)]);
    a.driver.sleep(Duration::from_secs(1));
    assert_eq!(syndrome(&a.poll().unwrap()), Some(Syndrome::RETRY_EXCEEDED));
}

#[test]
fn a_failed_card_says_so_in_an_event_and_in_its_error_buffer() {
    let mut driver = Driver::open();
    driver.must(Opcode::QUERY_FW, 0, []);
    let errors = driver.load::<QueryFirmware>(driver.outbox).get(QueryFirmware::ERROR_BUFFER);
    assert_eq!(driver.read_register(errors as usize), 0);
    driver.card.fail();
    assert_ne!(driver.read_register(errors as usize), 0);
    assert_eq!(driver.event_types(), [EventType::DEVICE_FATAL]);
    assert_eq!(driver.command(Opcode::NOP, 0, []), Status::INTERNAL_ERROR);
}

#[test]
fn an_injected_status_fails_its_request_and_flushes_the_next() {
    let [mut a, b] = End::pair();
    a.driver.card.inject(Fault::SendStatus(bareverbs::Status::BadResponse), When::Nth(2));
    let results = [b.buffer; 3].map(|address| a.write_to(address, KEY, 8));
    assert_eq!(results, [None, Some(Syndrome::BAD_RESPONSE), Some(Syndrome::FLUSHED)]);
}

#[test]
fn a_malformed_entry_is_valid_by_its_owner_bit_alone() {
    let [mut a, _b] = End::pair();
    a.driver.card.inject(Fault::MalformedCqe, When::Nth(1));
    (0..2).for_each(|_| a.post(SendOpcode::NOP, &[]));
    let own: Vec<_> = a.poll_all().iter().map(|entry| entry.get(Cqe::QPN) == QPN).collect();
    assert_eq!(own, [false, true]);
}

#[test]
fn an_injected_overrun_fails_the_queue_and_its_users() {
    let [mut a, _b] = End::pair();
    a.driver.card.inject(Fault::CqOverrun, When::Nth(1));
    a.post(SendOpcode::NOP, &[]);
    assert_eq!(a.driver.event_types(), [EventType::CQ_ERROR, EventType::QP_FATAL]);
    assert_eq!((a.poll(), a.state()), (None, QpState::ERROR));
}

#[test]
fn an_interrupt_can_be_lost_or_spurious() {
    let mut driver = Driver::open();
    assert!(is_interrupted(&driver) && !is_interrupted(&driver));
    driver.card.inject(Fault::LostInterrupt, When::Nth(1));
    start_with_event(&mut driver);
    assert!(!is_interrupted(&driver));
    assert_eq!(driver.event_types(), [EventType::COMMAND]);
    driver.card.interrupt();
    assert!(is_interrupted(&driver));
    assert_eq!(driver.event_types(), []);
}

#[test]
fn a_spurious_interrupt_comes_with_the_nth_request() {
    let [mut a, _b] = End::pair();
    is_interrupted(&a.driver);
    a.driver.card.inject(Fault::SpuriousInterrupt, When::Nth(2));
    let interrupted = [(); 3].map(|()| {
        a.post(SendOpcode::NOP, &[]);
        is_interrupted(&a.driver)
    });
    assert_eq!((interrupted, a.driver.event_types()), ([false, true, false], vec![]));
}

#[test]
fn the_pin_stays_up_until_its_bit_is_cleared() {
    let card = Fabric::new().add(Model::Mlx4).unwrap();
    let mut driver = Driver::with(&card, HostOptions::new().interrupt(Interrupt::Pin));
    driver.bring_up(profile());
    driver.must(Opcode::QUERY_FW, 0, []);
    let clear = driver.load::<QueryFirmware>(driver.outbox).get(QueryFirmware::CLEAR_INTERRUPT);
    driver.must(Opcode::QUERY_ADAPTER, 0, []);
    let bit = 1u64 << driver.load::<QueryAdapter>(driver.outbox).get(QueryAdapter::INTERRUPT_PIN);
    driver.store(REGISTER_BAR, clear as usize, (!bit).to_be_bytes());
    assert!(is_interrupted(&driver) && is_interrupted(&driver));
    driver.store(REGISTER_BAR, clear as usize, bit.to_be_bytes());
    assert!(!is_interrupted(&driver));
}

#[test]
fn each_port_reports_its_own_cable() {
    let mut driver = Driver::open_on(&Fabric::new(), CardSpec::new(Model::Mlx4).ports(2));
    driver.must(Opcode::INIT_PORT, 2, []);
    driver.card.set_cable(1, false).unwrap();
    driver.card.set_cable(1, true).unwrap();
    let events = driver.events();
    let changes: Vec<_> =
        events.iter().map(|e| (e.get(Eqe::PORT), e.get(Eqe::PORT_CHANGE))).collect();
    assert_eq!(changes, [(2, PortChange::ACTIVE), (1, PortChange::DOWN), (1, PortChange::ACTIVE)]);
    assert!(driver.card.set_cable(3, false).is_err());
}

#[test]
fn an_idle_poll_skips_to_the_retransmission() {
    let [mut a, b] = End::pair();
    a.driver.card.fabric().inject(Fault::PacketLoss, When::Nth(1));
    a.post(SendOpcode::WRITE, &[&remote(b.buffer, KEY)]);
    assert_eq!(a.poll(), None);
    assert!(a.driver.host.wants_idle());
    a.driver.host.idle();
    assert_eq!(syndrome(&a.poll().unwrap()), None);
}

#[test]
fn narrow_port_counters_stop_at_their_limit_and_wide_ones_wrap() {
    let [mut a, b] = End::pair();
    let mut transmitted_packets_after = |preset| {
        a.driver.card.preset_counters(preset);
        (0..3).for_each(|_| assert_eq!(a.write_to(b.buffer, KEY, 8), None));
        let (narrow, wide) = (a.driver.ask(0x04, 0x12), a.driver.ask(0x04, 0x1d));
        let narrow = u32::from_be_bytes(narrow[96..100].try_into().unwrap());
        (narrow, u64::from_be_bytes(wide[88..96].try_into().unwrap()))
    };
    assert_eq!(transmitted_packets_after(0xffff_fffe), (u32::MAX, 0x1_0000_0001));
    assert_eq!(transmitted_packets_after(u64::MAX - 1), (1, 1));
}

#[test]
fn the_clock_can_start_anywhere() {
    let start = Duration::from_millis(u32::MAX.into());
    let fabric = Fabric::new();
    fabric.advance_to(start);
    assert!(Driver::open_on(&fabric, Model::Mlx4).host.clock().now() > start);
}

#[test]
fn the_log_keeps_the_latest_commands_with_their_mailboxes() {
    let mut driver = Driver::open_on(&Fabric::new(), CardSpec::new(Model::Mlx4).command_log(2));
    let entry = region(300, 0x1000, 0x20);
    driver.must(Opcode::SW2HW_MPT, 300, entry);
    driver.must(Opcode::QUERY_MPT, 300, []);
    let [create, query] = &driver.card.take_commands()[..] else { panic!("two are kept") };
    assert_eq!((create.name, create.input_modifier), (Some("SW2HW_MPT"), 300));
    assert_eq!((&create.inbox[..], &query.outbox[..]), (&entry.0[..], &entry.0[..]));
    assert_eq!(driver.card.take_commands(), []);
}
