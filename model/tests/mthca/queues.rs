//! Completion queues, event queues, shared receive queues and datagrams.

use bareverbs::mthca::layout::*;
use bareverbs_model::{Fault, Model, When};

use crate::driver::*;
use crate::rings::*;
use crate::{BOTH, TAVOR};

const COMPLETION: [EventType; 1] = [EventType::COMPLETION];

fn small(model: Model) -> [End; 2] {
    End::join(End::apart(model, ServiceType::RC, 3))
}

fn complete(a: &mut End, b: &End, count: u32) {
    (0..count).for_each(|_| a.post(&[a.write_to(b)]));
}

fn acknowledge(end: &End) {
    if end.driver.is_tavor() {
        end.driver.ring_eq(TavorEqCommand::DISARM_CQ, CQN);
    }
}

#[test]
fn a_receive_names_its_last_packet_and_its_sender() {
    for model in BOTH {
        let [mut a, mut b] = End::pair(model);
        a.driver.write(a.buffer, [7; 3000]);
        b.post_receives(2);
        a.post(&[a.send(1024), a.send(3000)]);
        let summary = |entry: &Cqe| {
            (entry.get(Cqe::LAST_PACKET), entry.get(Cqe::BYTE_COUNT), entry.get(Cqe::SLID))
        };
        let expected =
            [(LastPacket::SEND_ONLY, 1024, a.lid()), (LastPacket::SEND_LAST, 3000, a.lid())];
        assert_eq!(b.poll().iter().map(summary).collect::<Vec<_>>(), expected);
        assert_eq!(b.driver.read(b.buffer, 3001), [&[7; 3000][..], &[0]].concat());
    }
}

#[test]
fn a_completion_queue_keeps_one_entry_free_and_then_overruns() {
    for model in BOTH {
        let [mut a, b] = small(model);
        complete(&mut a, &b, 7);
        assert_eq!(a.driver.event_types(), []);
        complete(&mut a, &b, 1);
        let events = a.driver.events();
        let summary = |event: &Eqe| (event.get(Eqe::TYPE), event.get(Eqe::QUEUE));
        let expected = [(EventType::CQ_ERROR, CQN), (EventType::QP_FATAL, QPN.0)];
        assert_eq!(events.iter().map(summary).collect::<Vec<_>>(), expected);
        assert_eq!(events[0].get(Eqe::CQ_SYNDROME), CqErrorSyndrome::OVERRUN);
        assert_eq!(a.results().len(), 7);
    }
}

#[test]
fn an_arm_is_answered_once_and_misses_no_entry() {
    for model in BOTH {
        let [mut a, b] = small(model);
        for sequence in (1..40).map(|events| events % 4) {
            let late = sequence % 2 == 0;
            complete(&mut a, &b, late.into());
            a.arm(sequence, false);
            complete(&mut a, &b, 2 * u32::from(!late));
            assert_eq!(a.driver.event_types(), COMPLETION, "{model}");
            // The event has not been acknowledged, so this arm asks for no other.
            a.arm(sequence, false);
            complete(&mut a, &b, 1);
            assert_eq!(a.driver.event_types(), [], "{model}");
            acknowledge(&a);
            a.poll();
        }
    }
}

#[test]
fn an_arm_for_solicited_entries_waits_for_one_or_for_an_error() {
    for model in BOTH {
        let [mut a, mut b] = small(model);
        b.post_receives(3);
        b.arm(1, true);
        a.post(&[a.send(8)]);
        assert_eq!(b.driver.event_types(), []);
        let doorbell = a.build(&[a.send(8)]);
        a.edit(a.slot(SEND_OFFSET, 1), |header| header.with(NextSegment::SOLICITED, true));
        a.driver.ring(SEND_DOORBELL, doorbell);
        assert_eq!(b.driver.event_types(), COMPLETION);
        acknowledge(&b);
        b.poll();
        b.arm(2, true);
        b.driver.must(Opcode::TO_ERR_QP, QPN.0, []);
        assert_eq!(b.driver.event_types(), COMPLETION);
    }
}

#[test]
fn tavor_shows_which_event_queue_has_interrupted_until_that_is_cleared() {
    let driver = Driver::alone(TAVOR);
    assert_eq!(driver.read_register(TAVOR_EVENT_CAUSE + LOW_WORD), 1 << EQN);
    driver.store(REGISTER_BAR, TAVOR_EVENT_CAUSE_CLEAR + LOW_WORD, (1u32 << EQN).to_be_bytes());
    assert_eq!(driver.read_register(TAVOR_EVENT_CAUSE + LOW_WORD), 0);
}

fn resize(end: &mut End, log_size: u8) -> (Status, CqContext) {
    let ring = end.driver.flagged(1 << log_size);
    let context = end.cq.with(CqContext::START, ring).with(CqContext::LOG_SIZE, log_size);
    end.driver.write(end.driver.inbox, context);
    let call = end.driver.call(Opcode::MODIFY_CQ, CQN);
    (end.driver.run(call.with(CommandRegister::OP_MODIFIER, MODIFY_CQ_RESIZE)), context)
}

#[test]
fn a_resized_queue_goes_on_from_its_index_which_on_tavor_is_modulo_the_old_size() {
    for (model, log_size) in BOTH.into_iter().flat_map(|model| [(model, 2), (model, 5)]) {
        for before in 0..20 {
            let [mut a, b] = small(model);
            for _ in 0..before {
                complete(&mut a, &b, 1);
                a.poll();
            }
            complete(&mut a, &b, 2);
            assert_eq!(resize(&mut a, 1).0, Status::BAD_SIZE);
            let (status, context) = resize(&mut a, log_size);
            assert_eq!((status, a.results().len()), (Status::OK, 2));
            (a.cq, a.polled) = (context, if model == TAVOR { a.polled % 8 } else { a.polled });
            complete(&mut a, &b, 3);
            let numbers: Vec<_> = a.results().iter().map(|result| result.0 - before).collect();
            assert_eq!(numbers, [2, 3, 4], "{model} after {before}");
        }
    }
}

#[test]
fn a_shared_queue_reports_its_limit_once_and_is_not_flushed() {
    for model in BOTH {
        let mut ends = End::apart(model, ServiceType::RC, 10);
        ends[1].share();
        let [mut a, mut b] = End::join(ends);
        [2, 4].into_iter().for_each(|count| b.post_receives(count));
        let arm = b.driver.call(Opcode::ARM_SRQ, SRQN.0).with(CommandRegister::INPUT, 4);
        assert_eq!(b.driver.run(arm), Status::OK);
        for expected in [&[][..], &[], &[EventType::SRQ_LIMIT], &[]] {
            a.post(&[a.send(8)]);
            assert_eq!(b.driver.event_types(), expected, "{model}");
        }
        b.driver.must(Opcode::TO_ERR_QP, QPN.0, []);
        assert_eq!(b.driver.event_types(), [EventType::LAST_WQE]);
        assert_eq!(b.results(), [(0, None), (1, None), (2, None), (3, None)]);
    }
}

/// A datagram whose address vector is where the variant wants it.
pub fn datagram(end: &End, change: impl FnOnce(AddressVector) -> AddressVector) -> Request {
    use {AddressVector as V, ArbelDatagramSegment as A, TavorDatagramSegment as T};
    let dlid = end.context.get(QpContext::PRIMARY_PATH).get(Path::DLID);
    let vector = V::ZERO.with(V::PORT, 1).with(V::PD, PD).with(V::MAX_MESSAGE, MESSAGE_2048);
    let vector = change(vector.with(V::DLID, dlid).with(V::DGID_LAST_WORD, NO_GRH_LAST_WORD));
    let place = end.buffer + (PAGE - V::SIZE) as u64;
    end.driver.write(place, vector);
    let segment = match end.driver.is_tavor() {
        true => A(T::ZERO.with(T::LKEY, end.driver.key()).with(T::ADDRESS, place).0),
        false => A::ZERO.with(A::ADDRESS, vector),
    };
    let segments = [&segment.with(A::QPN, QPN).with(A::QKEY, QKEY).0[..], &end.data(100)].concat();
    Request { segments, ..end.send(100) }
}

#[test]
fn a_datagram_needs_an_address_vector_of_its_own_domain() {
    for model in BOTH {
        let [mut a, mut b] = End::join(End::apart(model, ServiceType::UD, 4));
        b.post_receives(2);
        a.post(&[datagram(&a, |vector| vector)]);
        a.post(&[datagram(&a, |vector| vector.with(AddressVector::PD, PD + 1))]);
        assert_eq!(a.results(), [(0, None), (1, Some(Syndrome::LOCAL_QP_OPERATION))], "{model}");
        let summary = |entry: &Cqe| (entry.get(Cqe::SOURCE_QPN), entry.get(Cqe::BYTE_COUNT));
        assert_eq!(b.poll().iter().map(summary).collect::<Vec<_>>(), [(QPN, 140)]);
    }
}

#[test]
fn a_query_returns_what_the_transitions_gave() {
    for model in BOTH {
        let [mut a, _b] = End::pair(model);
        a.driver.must(Opcode::QUERY_QP, QPN.0, []);
        let found = a.driver.load::<QpMailbox>(a.driver.outbox).get(QpMailbox::CONTEXT);
        let expected = a.context.with(QpContext::STATE, QpState::RTS).with(QpContext::QPN, QPN);
        assert_eq!(found.with(QpContext::ALTERNATE_PATH, Path::ZERO), expected);
    }
}

#[test]
fn injected_faults_reach_commands_and_entries() {
    for model in BOTH {
        let [mut a, b] = End::pair(model);
        let card = a.driver.card.clone();
        card.inject(Fault::CommandStatus { opcode: None, status: 1 }, When::Nth(1));
        assert_eq!(a.driver.command(Opcode::NOP, 0, []), Status::INTERNAL_ERROR);
        card.inject(Fault::MalformedCqe, When::Nth(1));
        complete(&mut a, &b, 2);
        assert_eq!(
            a.poll().iter().map(|entry| entry.get(Cqe::QPN) == QPN).collect::<Vec<_>>(),
            [false, true]
        );
        card.inject(Fault::CqOverrun, When::Nth(1));
        complete(&mut a, &b, 1);
        assert_eq!(a.driver.event_types(), [EventType::CQ_ERROR, EventType::QP_FATAL]);
        card.fail();
        assert_eq!(a.driver.event_types(), [EventType::DEVICE_FATAL]);
        assert_eq!(card.faults_fired(), 3);
    }
}
