//! A card whose completions cannot be true.
//!
//! No family's layout is known here. An entry is found as the bytes of the ring that a request
//! changes, and each of its bytes is then falsified in turn.

use std::collections::HashSet;
use std::ops::Range;

use bareverbs_model::{Fault, When};

use crate::harness::prelude::*;

/// Every family's entry has its fields within one aligned run of this many bytes.
const ENTRY: usize = 32;
const ROOM: usize = 32;

/// A connection whose near end has requests outstanding, and one entry that has not been polled.
struct Scene {
    a: End<Safe>,
    srq: Option<Srq>,
    _b: End<Safe>,
    entry: Range<usize>,
    before: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Finished {
    Send,
    Receive,
    SharedReceive,
    FlushedReceive,
}

fn read(range: &Range<usize>) -> Vec<u8> {
    // SAFETY: every range here is part of a live ring.
    unsafe { peek(range) }
}

impl Scene {
    /// The sends 0 to 2 and the receives 10 to 12 are posted, and one of them has finished.
    fn new(lab: &Lab, finished: Finished) -> Outcome<Self> {
        let plan = Plan::of(QpConfig::reliable().depth(4)).cq(15).buffers(4, ROOM);
        let (mut a, mut b) = plan.ends::<Safe>(lab)?;
        let (cq, blocks) = lab.watches[0].blocks(|| lab.a.create_cq(15));
        a.cq = cq?;
        let config = QpConfig::reliable().depth(4);
        let mut srq =
            (finished == Finished::SharedReceive).then(|| a.pd.create_srq(4)).transpose()?;
        a.qp = match &srq {
            Some(srq) => a.sharing(srq, config)?,
            None => a.another(config)?,
        };
        join(&a.qp, &b.qp)?;

        let first = Habits::of(&lab.a).cqe_fields;
        let places =
            blocks.iter().flat_map(|block| block.clone().skip(first).step_by(ENTRY).take(4));
        let places: Vec<_> = places.map(|at| (at..at + ENTRY, read(&(at..at + ENTRY)))).collect();
        match &mut srq {
            Some(srq) => srq.post_all(a.inboxes(10..13))?,
            None => a.recv(10..13)?,
        }
        match finished {
            Finished::FlushedReceive => a.qp.modify(QpState::Error, &none())?,
            Finished::Send => b.recv(0..1)?,
            _ => b.send(10..11)?,
        }
        if finished != Finished::FlushedReceive {
            a.send(0..3)?;
        }
        lab.a.clock().pause(Duration::from_micros(100));
        let (entry, before) =
            places.into_iter().find(|(at, old)| read(at) != *old).expect("an entry");
        Ok(Self { a, srq, _b: b, entry, before })
    }

    fn set(&self, index: usize, value: u8) {
        // SAFETY: the entry is part of a live ring, and the index is inside it.
        unsafe { poke(self.entry.start + index, &[value]) }
    }
}

/// Polls until nothing is left, keeping every buffer, and returns the errors and statuses seen.
#[track_caller]
fn survive(a: &mut End<Safe>, posted: &[u64], total: usize) -> Outcome<Vec<Result<Status>>> {
    let (mut seen, mut kept) = (Vec::new(), Vec::new());
    while let Some(polled) = a.cq.poll().transpose() {
        assert!(seen.len() < 64, "polling does not end");
        seen.push(polled.as_ref().map(|it| it.status()).map_err(|error| *error));
        kept.extend(polled);
    }
    assert_eq!(a.spare_buffers() + posted.len(), total, "a buffer went back without a completion");
    a.qp.drain(&mut a.cq, |completion| kept.push(completion))?;
    let mut ids = HashSet::new();
    for done in &kept {
        assert!(posted.contains(&done.id()) && ids.insert(done.id()), "{done:?} in {kept:?}");
        assert!(done.status() == Status::Success || done.bytes() == 0, "{done:?}");
        assert!(done.buf().is_some_and(|buf| buf.len() <= ROOM), "{done:?}");
        assert!(done.opcode() != Opcode::Recv || done.bytes() as usize == done.data().len());
    }
    Ok(seen)
}

fn falsify_each_byte(lab: &Lab, finished: Finished) -> Outcome<Vec<Result<Status>>> {
    let posted = &[0, 1, 2, 10, 11, 12][if finished == Finished::FlushedReceive { 3 } else { 0 }..];
    let mut seen = Vec::new();
    for (index, flip) in
        (0..ENTRY).flat_map(|index| [0x01, 0x0a, 0x40, 0xff].map(|flip| (index, flip)))
    {
        let mut scene = Scene::new(lab, finished)?;
        scene.set(index, read(&scene.entry)[index] ^ flip);
        seen.extend(survive(&mut scene.a, posted, 8)?);
        let Scene { mut a, srq, .. } = scene;
        a.qp = a.another(QpConfig::reliable().depth(0))?;
        drop(srq);
        while a.cq.poll().transpose().is_some() {}
        assert_eq!(a.spare_buffers(), 8, "byte {index} ^ {flip:#x}");
    }
    Ok(seen)
}

/// Whether the driver has complained in those words.
fn says(seen: &[Result<Status>], words: &str) -> bool {
    seen.iter().any(|it| matches!(it, Err(Error::BadCard { what, .. }) if what.contains(words)))
}

#[apply(case)]
fn a_send_completion_for_an_unknown_queue_pair_or_request_is_an_error(lab: &Lab) -> Outcome {
    let seen = falsify_each_byte(lab, Finished::Send)?;
    assert!(says(&seen, "unknown queue pair") && says(&seen, "not outstanding"), "{seen:?}");
    Ok(())
}

#[apply(case)]
fn a_receive_that_is_longer_than_its_buffer_is_malformed(lab: &Lab) -> Outcome {
    let seen = falsify_each_byte(lab, Finished::Receive)?;
    assert!(says(&seen, "unknown queue pair") && seen.contains(&Ok(Status::Malformed)), "{seen:?}");
    Ok(())
}

#[apply(case)]
fn a_shared_receive_that_was_never_posted_is_an_error(lab: &Lab) -> Outcome {
    let seen = falsify_each_byte(lab, Finished::SharedReceive)?;
    assert!(says(&seen, "not outstanding") && seen.contains(&Ok(Status::Malformed)), "{seen:?}");
    Ok(())
}

#[apply(case)]
fn a_failed_completion_has_no_length_whatever_its_entry_says(lab: &Lab) -> Outcome {
    assert!(falsify_each_byte(lab, Finished::FlushedReceive)?.contains(&Ok(Status::Flushed)));
    Ok(())
}

#[apply(case)]
fn an_entry_that_is_whole_but_for_its_valid_bit_is_not_polled_or_waited_for(lab: &Lab) -> Outcome {
    let mut deciding = 0;
    for index in 0..ENTRY {
        let mut scene = Scene::new(lab, Finished::Receive)?;
        let written = read(&scene.entry)[index];
        scene.set(index, scene.before[index]);
        if let Ok(None) = scene.a.cq.poll() {
            deciding += 1;
            // The card takes it for waiting, and so answers each arming with an event at once.
            assert!(matches!(scene.a.cq.wait(MOMENT), Err(Error::Timeout { .. })));
            scene.set(index, written);
            scene.a.gets(10..11)?;
        }
    }
    assert_eq!(deciding, 1);
    Ok(())
}

#[apply(case)]
fn random_entries_amid_traffic_lose_no_buffer_and_return_none_twice(lab: &Lab) -> Outcome {
    let mut errors = 0;
    lab.cards[0].inject(Fault::MalformedCqe, When::Rate(0.4));
    for _ in 0..50 {
        let (mut a, mut b) = Plan::reliable().buffers(8, ROOM).connect::<Safe>(lab)?;
        a.recv(8..16)?;
        b.recv(0..8)?;
        a.send(0..8)?;
        b.send(8..16)?;
        errors +=
            survive(&mut a, &Vec::from_iter(0..16), 16)?.iter().filter(|it| it.is_err()).count();
        assert_eq!(a.spare_buffers(), 16);
    }
    // Fewer entries are struck where one entry covers many sends.
    let least = if Habits::of(&lab.a).merges_sends { 25 } else { 100 };
    assert!(errors > least, "{errors}");
    Ok(())
}

/// Each round's entry has other random bytes.
#[apply(case)]
fn a_random_entry_is_an_error_of_the_poll_that_meets_it(lab: &Lab) -> Outcome {
    let mut unnoticed = Vec::new();
    for round in 0..40 {
        let (mut a, b) = lab.pair::<Safe>()?;
        let target = b.pd.expose(1, Access::REMOTE_WRITE)?;
        lab.cards[0].inject(Fault::MalformedCqe, When::Nth(1));
        a.post(Request::write(a.data(b"x"), target.remote()))?;
        if !matches!(a.next(), Err(Error::BadCard { .. })) {
            unnoticed.push(round);
        }
    }
    assert_eq!(unnoticed, [0; 0]);
    Ok(())
}
