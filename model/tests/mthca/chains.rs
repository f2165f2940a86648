//! Linked requests: doorbells, their limits, and what an error does to a chain.

use bareverbs::Lkey;
use bareverbs::mthca::layout::*;
use bareverbs_model::{Fault, Rule, When};

use crate::rings::*;
use crate::{ARBEL, BOTH, TAVOR};

fn succeeded(numbers: std::ops::Range<u32>) -> Vec<(u32, Option<Syndrome>)> {
    numbers.map(|number| (number % DEPTH, None)).collect()
}

/// A write that the peer refuses.
fn refused(end: &End) -> Request {
    end.access(SendOpcode::WRITE, 0, Lkey(1))
}

fn errors(end: &mut End) -> Vec<(u32, Syndrome, u16)> {
    let number = |entry: &Cqe| entry.get(Cqe::WQE_OFFSET) / STRIDE % DEPTH;
    let error = |entry: &Cqe| Some((number(entry), syndrome(entry)?, entry.get(Cqe::DOORBELLS)));
    end.poll().iter().filter_map(error).collect()
}

#[test]
fn a_request_that_is_both_linked_and_rung_runs_once() {
    for model in BOTH {
        let [mut a, b] = End::pair(model);
        let batch = vec![a.write_to(&b); 3];
        a.post(&batch);
        a.held(|a| (0..4).for_each(|_| a.post(&batch)));
        a.post(&batch);
        assert_eq!(a.results(), succeeded(0..18), "{model}");
    }
}

#[test]
fn a_linked_request_waits_for_its_doorbell() {
    for model in BOTH {
        let [mut a, b] = End::pair(model);
        let (batch, mut doorbell) = (vec![a.write_to(&b); 2], [0; 8]);
        a.held(|a| {
            a.post(&batch);
            doorbell = a.build(&batch);
        });
        assert_eq!(a.results(), succeeded(0..2), "{model}");
        a.driver.ring(SEND_DOORBELL, doorbell);
        assert_eq!(a.results(), succeeded(2..4), "{model}");
    }
}

#[test]
fn a_doorbell_takes_255_sends_on_arbel_and_256_receives_on_tavor() {
    for model in BOTH {
        let [mut a, mut b] = End::pair(model);
        let batch = vec![a.send(8); ARBEL_MAX_SENDS as usize];
        for round in 0..5 {
            b.post_receives(TAVOR_MAX_RECEIVES);
            a.post(&batch);
            a.post(&batch[..1]);
            let numbers = round * 256..(round + 1) * 256;
            assert_eq!(
                [a.results(), b.results()],
                [succeeded(numbers.clone()), succeeded(numbers)]
            );
        }
    }
}

#[test]
fn a_batch_that_arbel_cannot_count_is_refused() {
    let [mut a, b] = End::pair(ARBEL);
    a.post(&vec![a.write_to(&b); 256]);
    assert_eq!((a.driver.broken(), a.results()), (vec![Rule::BadIndex], vec![]));
}

#[test]
fn a_batch_on_tavor_may_fill_the_ring() {
    let [mut a, b] = End::pair(TAVOR);
    for round in 0..2 {
        a.post(&vec![a.write_to(&b); DEPTH as usize]);
        assert_eq!(a.results(), succeeded(round * DEPTH..(round + 1) * DEPTH));
    }
}

#[test]
fn a_fence_must_be_in_both_the_link_and_the_doorbell() {
    for (model, busy) in BOTH.into_iter().flat_map(|model| [(model, false), (model, true)]) {
        let [mut a, b] = End::pair(model);
        let read = a.access(SendOpcode::READ, b.buffer, b.driver.key());
        let fenced = Request { fence: true, ..a.write_to(&b) };
        let mistake = |a: &mut End| {
            a.post(&[read]);
            let doorbell = TavorSendDoorbell(a.build(&[fenced]));
            a.driver.ring(SEND_DOORBELL, doorbell.with(TavorSendDoorbell::FENCE, false));
        };
        if busy {
            a.held(mistake)
        } else {
            mistake(&mut a)
        }
        assert_eq!(a.driver.broken(), [Rule::BrokenLink], "{model}, busy: {busy}");
    }
}

#[test]
fn a_fenced_request_sees_what_an_earlier_read_brought() {
    for model in BOTH {
        let [mut a, b] = End::pair(model);
        b.driver.write(b.buffer, b"the peer");
        let read = a.access(SendOpcode::READ, b.buffer, b.driver.key());
        let back =
            Request { fence: true, ..a.access(SendOpcode::WRITE, b.buffer + 8, b.driver.key()) };
        a.held(|a| [read, back].into_iter().for_each(|request| a.post(&[request])));
        assert_eq!(b.driver.read(b.buffer + 8, 8), b"the peer", "{model}");
    }
}

#[test]
fn one_error_entry_on_tavor_stands_for_all_that_was_rung() {
    let [mut a, b] = End::pair(TAVOR);
    let (good, bad) = (a.write_to(&b), refused(&a));
    a.held(|a| {
        a.post(&[good.clone(), bad, good.clone()]);
        (0..40).for_each(|_| a.post(&[good.clone(), good.clone()]));
    });
    assert_eq!(errors(&mut a), [(1, Syndrome::REMOTE_ACCESS, 40)]);
    a.post(&[good.clone(), good]);
    assert_eq!(errors(&mut a), [(83, Syndrome::FLUSHED, 0)]);
}

#[test]
fn one_error_entry_on_tavor_stands_for_all_receives() {
    let [mut a, _b] = End::pair(TAVOR);
    [3, 4].into_iter().for_each(|count| a.post_receives(count));
    a.driver.must(Opcode::TO_ERR_QP, QPN.0, []);
    assert_eq!(errors(&mut a), [(0, Syndrome::FLUSHED, 6)]);
    a.post_receives(2);
    assert_eq!(errors(&mut a), [(7, Syndrome::FLUSHED, 1)]);
}

#[test]
fn arbel_gives_each_flushed_request_its_own_entry() {
    let [mut a, b] = End::pair(ARBEL);
    a.post(&[a.write_to(&b), refused(&a), a.write_to(&b)]);
    assert_eq!(errors(&mut a), [(1, Syndrome::REMOTE_ACCESS, 0), (2, Syndrome::FLUSHED, 0)]);
    a.post_receives(2);
    a.settle();
    assert_eq!(errors(&mut a), [(0, Syndrome::FLUSHED, 0), (1, Syndrome::FLUSHED, 0)]);
}

#[test]
fn an_injected_status_fails_its_request() {
    for model in BOTH {
        let [mut a, b] = End::pair(model);
        a.driver.card.inject(Fault::SendStatus(bareverbs::Status::RetryExceeded), When::Nth(2));
        a.post(&[a.write_to(&b), a.write_to(&b)]);
        assert_eq!(a.results(), [(0, None), (1, Some(Syndrome::RETRY_EXCEEDED))], "{model}");
    }
}

#[test]
fn counters_of_sixteen_bits_wrap() {
    let mut ends = End::apart(ARBEL, ServiceType::RC, 10);
    for end in &mut ends {
        (end.sent, end.received) = (0xfffe, 0xfffe);
        end.context =
            end.context.with(QpContext::SQ_COUNTER, 0xfffe).with(QpContext::RQ_COUNTER, 0xfffe);
    }
    let [mut a, mut b] = End::join(ends);
    for first in [0xfffe, 0x1_0001] {
        b.post_receives(3);
        a.post(&vec![a.send(8); 3]);
        assert_eq!(
            [a.results(), b.results()],
            [succeeded(first..first + 3), succeeded(first..first + 3)]
        );
    }
}
