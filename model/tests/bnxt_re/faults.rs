//! Each fault that a test can inject into this card.

use std::time::Duration;

use bareverbs::bnxt_re::layout::*;
use bareverbs::hal::Platform;
use bareverbs_model::{Fault, When};

use crate::driver::*;
use crate::rings::*;

const WAIT: Duration = Duration::from_secs(1);

fn health(driver: &Driver) -> u32 {
    driver.host.bar(REGISTER_BAR).unwrap().read32(HEALTH_REGISTER)
}

#[test]
fn a_request_and_a_command_of_one_number_fail_separately() {
    let mut driver = Driver::open();
    let (kind, opcode) = (RequestKind::FUNC_QCFG, Opcode::DESTROY_AH);
    assert_eq!(kind.0, u16::from(opcode.0));
    let fault = |opcode, status| Fault::CommandStatus { opcode: Some(opcode), status };
    driver.card.inject(fault(COMMAND_BIT | kind.0, 7), When::Nth(1));
    driver.card.inject(fault(kind.0, 0x10), When::Nth(2));
    let statuses = [kind; 2].map(|kind| driver.request(kind, []).unwrap());
    assert_eq!(statuses, [RequestStatus::OK, RequestStatus::BUSY]);
    assert_eq!(driver.status(opcode, id(0)), CommandStatus::INTERNAL_ERROR);
    assert_eq!(driver.card.take_commands().pop().unwrap().name, Some("DESTROY_AH"));
}

#[test]
fn a_hung_request_or_command_answers_late() {
    let mut driver = Driver::open();
    driver.card.inject(Fault::CommandHang { opcode: None }, When::Nth(1));
    assert_eq!(driver.request(RequestKind::VER_GET, []), None);
    driver.card.clear_faults();
    driver.sleep(WAIT);
    assert_eq!(driver.reply(), Some(RequestStatus::OK));

    driver.card.inject(Fault::CommandHang { opcode: None }, When::Nth(1));
    assert_eq!(driver.command(Opcode::QUERY_VERSION, []), None);
    driver.card.clear_faults();
    driver.sleep(WAIT);
    assert_eq!(driver.event_kinds(), [EntryKind::COMMAND]);
}

#[test]
fn an_injected_dma_fault_is_not_blamed_on_the_driver() {
    let mut driver = Driver::open();
    driver.card.inject(Fault::Dma, When::Nth(1));
    assert_eq!(driver.request(RequestKind::VER_GET, []), None);
    driver.demand(RequestKind::VER_GET, []);
}

#[test]
fn a_removed_card_reads_as_all_ones_and_falls_silent() {
    let [mut a, b] = End::pair(RC);
    b.driver.card.inject(Fault::Removal, When::Nth(2));
    assert_eq!([(); 2].map(|()| health(&b.driver)), [HEALTHY.into(), u32::MAX]);
    a.post(rdma(WqeOpcode::WRITE, b.target(), 8), 8);
    a.driver.sleep(WAIT);
    assert_eq!(send_status(&a.poll().unwrap()), SendStatus::RETRIES);
}

#[test]
fn a_failed_card_says_so_in_an_event_and_in_its_health_register() {
    let mut driver = Driver::open();
    driver.card.fail();
    assert_ne!(health(&driver), u32::from(HEALTHY));
    assert_eq!(driver.event_kinds(), [EntryKind::FUNCTION]);
    assert_eq!(driver.request(RequestKind::VER_GET, []), None);
}

#[test]
fn an_injected_status_fails_its_request_and_its_queue_pair() {
    let [mut a, b] = End::pair(RC);
    a.driver.card.inject(Fault::SendStatus(bareverbs::Status::BadResponse), When::Nth(2));
    let results = [b.target(); 2].map(|target| a.write_to(target, 8));
    assert_eq!(results, [SendStatus::OK, SendStatus::BAD_RESPONSE]);
    assert_eq!(a.poll_kinds(), [CqeKind::TERMINAL]);
}

#[test]
fn a_malformed_entry_is_valid_by_its_phase_alone() {
    let [mut a, b] = End::pair(RC);
    a.driver.card.inject(Fault::MalformedCqe, When::Nth(1));
    let handles = [(); 2].map(|()| {
        a.post(rdma(WqeOpcode::WRITE, b.target(), 8), 8);
        SendCqe(a.poll().unwrap().0).get(SendCqe::QP_HANDLE) == a.creation.get(CreateQp::HANDLE)
    });
    assert_eq!(handles, [false, true]);
}

#[test]
fn an_overrun_fails_the_queue_and_its_users() {
    for injected in [true, false] {
        let [mut a, b] = End::pair(RC);
        if injected {
            a.driver.card.inject(Fault::CqOverrun, When::Nth(CQ_DEPTH as u64 / 2));
        }
        for _ in 0..if injected { CQ_DEPTH / 2 } else { CQ_DEPTH } {
            assert_eq!(a.state(), QpState::RTS);
            a.post(rdma(WqeOpcode::WRITE, b.target(), 8), 8);
        }
        let events = a.driver.events().into_iter().map(CommandEvent);
        let opcodes: Vec<_> = events.map(|event| event.get(CommandEvent::OPCODE)).collect();
        assert_eq!(
            (opcodes, a.state()),
            (vec![Opcode::CQ_ERROR, Opcode::QP_ERROR], QpState::ERROR)
        );
    }
}

#[test]
fn an_interrupt_can_be_lost_or_spurious() {
    let mut driver = Driver::open();
    let is_interrupted = |driver: &Driver| {
        let start = driver.host.clock().now();
        driver.host.wait_for_interrupt(WAIT);
        driver.host.clock().now() - start < WAIT
    };
    assert!(!is_interrupted(&driver));
    driver.must(Opcode::QUERY_VERSION, []);
    assert!(is_interrupted(&driver) && !is_interrupted(&driver));
    driver.card.inject(Fault::LostInterrupt, When::Nth(1));
    driver.must(Opcode::QUERY_VERSION, []);
    assert!(!is_interrupted(&driver));
    driver.card.interrupt();
    assert!(is_interrupted(&driver));
}

#[test]
fn the_cable_is_reported_each_way() {
    let mut driver = Driver::open();
    [false, true].into_iter().for_each(|plugged| driver.card.set_cable(1, plugged).unwrap());
    let events =
        driver.events().into_iter().map(|entry| AsyncEvent(entry).get(AsyncEvent::LINK_UP));
    assert_eq!(events.collect::<Vec<_>>(), [false, true]);
}

#[test]
fn an_idle_poll_skips_to_the_retransmission() {
    let [mut a, b] = End::pair(RC);
    a.driver.card.fabric().inject(Fault::PacketLoss, When::Nth(1));
    a.post(rdma(WqeOpcode::WRITE, b.target(), 8), 8);
    assert_eq!(a.poll(), None);
    a.driver.host.idle();
    assert_eq!(send_status(&a.poll().unwrap()), SendStatus::OK);
}
