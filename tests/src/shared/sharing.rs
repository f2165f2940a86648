//! Sending with no copy, and pools that threads share.

use std::thread;

use crate::harness::prelude::*;

#[apply(case)]
fn requests_share_a_frozen_buffer_which_returns_after_the_last(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let (mut pool, bytes) = (a.pd.create_pool(2, 200)?, pattern(1, 200));
    let frozen = pool.take_with(&bytes)?.freeze()?;
    let ranges = [0..200, 7..57, 199..200, 9..9];
    for (id, range) in (0..).zip(ranges.clone()) {
        a.post(Request::send(&frozen.slice(range)?).id(id).signaled(false))?;
    }
    drop(frozen.thaw().expect_err("the requests have it"));
    assert_eq!(pool.available(), 1);
    b.recv(0..4)?;
    for (id, range) in (0..).zip(ranges) {
        assert_eq!(b.ok(id)?.data, bytes[range]);
    }
    a.all_ok(0..4)?;
    assert_eq!((pool.available(), pool.count(), pool.buf_size()), (2, 2, 200));

    a.post(Request::send(&pool.take()?.freeze()?))?;
    drop(a.qp);
    assert_eq!(pool.available(), 2, "a QP that is dropped lets go");
    Ok(())
}

#[apply(case)]
fn a_frozen_buffer_checks_its_slices_and_is_found_by_its_bytes(bed: &Bed) -> Outcome {
    let (mut a, _b) = bed.pair::<Safe>()?;
    let mut pool = a.pd.create_pool(3, 64)?;
    let (plain, frozen) = (pool.take()?, pool.take_with(b"0123456789")?.freeze()?);
    assert_eq!(frozen.slice(2..)?.slice(..=2)?[..], *b"234");
    assert_eq!(frozen.slice(..11).err(), Some(too_large(Quantity::RangeEnd, 10u8)));
    assert_eq!(frozen.slice(11..).err(), Some(too_large(Quantity::RangeStart, 10u8)));
    assert_eq!(pool.frozen(&frozen[3..5]).as_deref(), Some(&b"34"[..]));
    assert!([&plain[..], b"other", &frozen[..0]].iter().all(|it| pool.frozen(it).is_none()));
    assert_matches!(plain.chain(pool.take()?).freeze(), Err(Error::Invalid(_)));

    let foreign = bed.a.create_pd()?.create_pool(1, 8)?.take()?.freeze()?;
    assert_matches!(
        a.post(Request::send(&foreign)),
        Err(Rejected { error: Error::Invalid(_), .. })
    );
    assert_eq!(frozen.thaw().expect("it is the only view")[..], *b"0123456789");
    Ok(())
}

#[apply(case)]
fn exposed_memory_is_sent_although_it_is_dropped_and_peers_lose_it_at_once(bed: &Bed) -> Outcome {
    let ((mut a, mut b), bytes) = (bed.pair::<Safe>()?, pattern(2, 100));
    let mut memory = a.pd.expose(100, Access::REMOTE_READ)?;
    let range = RemoteRange::from_bytes(memory.range().to_bytes())?;
    assert_eq!(range.slice(..101).err(), Some(too_large(Quantity::RangeEnd, 100u8)));
    memory.write(0, &bytes)?;
    a.post(Request::send(&memory.slice(10..30)?).id(0))?;
    let refused = memory.close().expect_err("the send has it");
    assert_eq!(refused.error, Error::InUse("region"));
    drop(refused);
    b.recv(0..1)?;
    assert_eq!(b.ok(0)?.data, bytes[10..30]);
    a.ok(0)?;
    b.post(Request::read(b.room(9, &[8]), range.start()).id(9))?;
    let failure = b.next()?.check();
    assert_matches!(failure, Err(Error::Failed { id: 9, opcode: Opcode::Read, .. }));
    Ok(())
}

#[apply(case)]
fn an_atomic_takes_a_larger_buffer_and_gives_a_number(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    let (mut word, mut pool) = (b.pd.expose(8, Access::REMOTE)?, a.pd.create_pool(3, 4096)?);
    word.store_u64(0, 40)?;
    a.post(Request::fetch_add(pool.take()?, word.remote(), 2))?;
    a.post(Request::compare_swap(pool.take_with(b"")?, word.remote(), 42, 1))?;
    a.post(Request::write(pool.take_with(&[0; 8])?, word.remote()))?;
    for old in [Some(40), Some(42), None] {
        assert_eq!(a.cq.wait(bed.patience)?.success()?.old_value(), old);
    }
    Ok(())
}

#[apply(case)]
fn threads_that_share_a_pool_never_have_the_same_buffer(bed: &Bed) -> Outcome {
    let mut pool = bed.a.create_pd()?.create_pool(3, 8)?;
    thread::scope(|scope| {
        for mark in 0..3 {
            let mut pool = pool.clone();
            scope.spawn(move || {
                for _ in 0..2000 {
                    let buf = pool.take_with(&[mark; 8]).expect("each thread has at most one");
                    assert_eq!(buf[..], [mark; 8]);
                }
            });
        }
    });
    assert_eq!(pool.available(), 3);
    Ok(())
}

#[apply(case)]
fn an_srq_has_room_for_each_receive_that_has_been_polled(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(bed)?;
    let mut srq = b.pd.create_srq(5)?;
    let qp = b.sharing(&srq, QpConfig::reliable())?;
    join(&a.qp, &qp)?;
    assert_eq!(srq.room(), 5);
    srq.post_all(b.inboxes(0..4))?;
    assert_eq!(srq.room(), 1);
    a.send(0..2)?;
    b.gets(0..2)?;
    assert_eq!(srq.room(), 3);
    srq.post_all(b.inboxes(4..7))?;
    assert_eq!(srq.room(), 0);
    a.all_ok(0..2)
}
