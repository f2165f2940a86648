//! The rules that are mthca's own, and its own ways to break the others.

use bareverbs::mthca::layout::*;
use bareverbs_model::{Fabric, Model, Rule};

use crate::driver::*;
use crate::queues::datagram;
use crate::rings::*;
use crate::{ARBEL, BOTH, TAVOR};

#[track_caller]
fn breaks(models: &[Model], rule: Rule, mistake: impl Fn(&mut End, &mut End)) {
    for &model in models {
        let [mut a, mut b] = End::pair(model);
        mistake(&mut a, &mut b);
        assert_eq!(a.driver.broken(), [rule], "{model}");
    }
}

#[test]
fn a_ring_must_lie_in_a_live_region_of_its_domain() {
    breaks(&BOTH, Rule::RingKey, |a, _| {
        a.driver.command(
            Opcode::SW2HW_CQ,
            CQN + 1,
            a.cq.with(CqContext::CQN, CQN + 1).with(CqContext::PD, PD + 1),
        );
    });
    breaks(&BOTH, Rule::RingKey, |a, b| {
        a.driver.must(Opcode::HW2SW_MPT, KEY_INDEX + 1, []);
        a.post(&[a.write_to(b)]);
        assert_eq!(a.driver.event_types(), [EventType::QP_FATAL]);
    });
    breaks(&BOTH, Rule::ObjectInUse, |a, _| _ = a.driver.command(Opcode::HW2SW_MPT, KEY_INDEX, []));
}

#[test]
fn an_entry_must_be_flagged_at_first_and_before_it_is_freed() {
    breaks(&BOTH, Rule::EntryOwnership, |a, _| {
        let unflagged = a.driver.allocate(PAGE);
        let queue = a.driver.event_queue(unflagged);
        a.driver.command(Opcode::SW2HW_EQ, EQN + 1, queue);
    });
    for model in BOTH {
        let [mut a, b] = End::join(End::apart(model, ServiceType::RC, 1));
        for _ in 0..2 {
            a.post(&[a.write_to(&b)]);
            a.consume(1);
        }
        a.post(&[a.write_to(&b)]);
        assert_eq!(a.driver.broken(), [Rule::EntryOwnership]);
    }
}

#[test]
fn a_request_must_be_linked_even_if_the_card_was_idle() {
    breaks(&BOTH, Rule::BrokenLink, |a, b| {
        a.post(&[a.write_to(b)]);
        let doorbell = a.build(&[a.write_to(b)]);
        a.edit(a.slot(SEND_OFFSET, 0), |link| link.with(NextSegment::NEXT_SIZE_UNITS, 0));
        a.driver.ring(SEND_DOORBELL, doorbell);
    });
    breaks(&BOTH, Rule::BrokenLink, |a, b| {
        a.post_receives(2);
        a.edit(a.slot(0, 0), |link| link.with(NextSegment::NEXT_SIZE_UNITS, 0));
        b.post(&[b.send(8)]);
    });
}

#[test]
fn a_record_must_be_marked_as_its_queues_and_be_written_before_the_doorbell() {
    let post_with = |change: fn(Record) -> Record| {
        move |a: &mut End, b: &mut End| {
            let (doorbell, record) = (a.build(&[a.write_to(b)]), a.record(RecordKind::SEND));
            a.driver.write(record, change(a.driver.load(record)));
            a.driver.ring(SEND_DOORBELL, doorbell);
        }
    };
    breaks(&[ARBEL], Rule::WrongRecord, post_with(|record| record.with(Record::QUEUE, 1)));
    breaks(
        &[ARBEL],
        Rule::WrongRecord,
        post_with(|record| record.with(Record::KIND, RecordKind::RECEIVE)),
    );
    breaks(&[ARBEL], Rule::BadIndex, post_with(|record| record.with(Record::COUNT, 0)));
    breaks(&[ARBEL], Rule::ArmRecord, |a, _| a.ring_cq(TavorCqCommand::ARM_ANY, 0));
}

#[test]
fn a_page_of_records_may_be_lent_again_but_no_other() {
    breaks(&[ARBEL], Rule::IcmLayout, |a, _| {
        a.driver.lend_records();
        let record = a.driver.record(a.driver.table(0), PAGE);
        a.driver.command(Opcode::MAP_ICM, 1, record);
    });
}

#[test]
fn each_variant_has_only_its_own_doorbells_and_commands() {
    breaks(&[ARBEL], Rule::RegisterAccess, |a, _| a.driver.ring(RECEIVE_DOORBELL, [0; 8]));
    breaks(&[ARBEL], Rule::RegisterAccess, |a, _| a.driver.ring_eq(TavorEqCommand::ARM, 0));
    breaks(&[ARBEL], Rule::UnknownCommand, |a, _| _ = a.driver.command(Opcode::QUERY_DDR, 0, []));
    breaks(&[TAVOR], Rule::UnknownCommand, |a, _| _ = a.driver.command(Opcode::MAP_ICM, 1, []));
    breaks(&[TAVOR], Rule::BadIndex, |a, _| a.ring_cq(TavorCqCommand::CONSUME, 0));
}

#[test]
fn a_doorbell_may_come_in_two_halves_with_nothing_between() {
    breaks(&BOTH, Rule::RegisterAccess, |a, b| {
        let doorbell = a.build(&[a.write_to(b)]);
        a.driver.ring(SEND_DOORBELL, &doorbell[..4]);
        a.driver.ring(SEND_DOORBELL + 4, &doorbell[4..]);
        assert_eq!(a.results(), [(0, None)]);
        a.driver.ring(SEND_DOORBELL, &doorbell[..4]);
        a.driver.ring(CQ_DOORBELL, [0; 8]);
    });
}

#[test]
fn every_transition_repeats_what_is_fixed() {
    breaks(&BOTH, Rule::BadParameter, |a, _| {
        a.context.set(QpContext::SEND_CQN, 0);
        a.driver.command(Opcode::RTS2RTS_QP, QPN.0, a.mailbox());
    });
}

#[test]
fn a_page_list_may_not_lie_in_another_table() {
    breaks(&BOTH, Rule::IcmLayout, |a, _| {
        let multicast = a.driver.profile().get(InitHca::MULTICAST_BASE);
        a.driver.command(Opcode::WRITE_MTT, 2, WriteMtt::ZERO.with(WriteMtt::ADDRESS, multicast));
    });
}

#[test]
fn tavors_tables_must_lie_in_its_own_memory() {
    let mut driver = Driver::booted(&Fabric::new().add(TAVOR).unwrap());
    driver.command(Opcode::INIT_HCA, 0, driver.profile().with(InitHca::MPT_BASE, 0));
    assert_eq!(driver.broken(), [Rule::IcmUnmapped]);
}

#[test]
fn arbel_wants_a_gid_that_ends_in_two_where_there_is_no_grh() {
    for (model, expected) in [(TAVOR, &[][..]), (ARBEL, &[Rule::MalformedWqe])] {
        let [mut a, _b] = End::join(End::apart(model, ServiceType::UD, 4));
        a.post(&[datagram(&a, |vector| vector.with(AddressVector::DGID_LAST_WORD, 0))]);
        assert_eq!(a.driver.broken(), expected);
    }
}
