//! Batches, signalling, full queues, and requests that are refused.

use crate::harness::prelude::*;

#[apply(case)]
fn batches_around_a_doorbells_limit_run_each_request_once<L: Kit>(bed: &Bed) -> Outcome {
    let plan = Plan::of(QpConfig::reliable().depth(513)).cq(1026).buffers(513, 24);
    let (mut a, mut b) = plan.connect::<L>(bed)?;
    for count in [255, 256, 257, 512, 513] {
        a.talks_to(&mut b, count << 16..(count << 16) + count)?;
    }
    a.quiet()?;
    b.quiet()
}

#[apply(case)]
fn an_empty_batch_does_nothing<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    a.talks_to(&mut b, 0..0)?;
    a.quiet()?;
    a.talks_to(&mut b, 0..1)
}

#[apply(case)]
fn a_raw_unsignalled_send_is_silent_and_keeps_its_place(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Raw>()?;
    b.recv(0..4)?;
    a.post_all((0..3).map(|id| a.message(id).signaled(false)).collect())?;
    b.gets(0..3)?;
    a.quiet()?;
    assert_eq!(a.qp.send_room(), 13);
    a.send(3..4)?;
    a.ok(3)?;
    assert_eq!(a.qp.send_room(), 16);
    a.quiet()
}

#[apply(case)]
fn every_safe_send_completes_even_if_none_is_signalled(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let spare = a.spare_buffers();
    // The queue signals the end of a batch, and the request that fills it.
    b.recv(0..3)?;
    a.post_all((0..3).map(|id| a.message(id).signaled(false)).collect())?;
    a.all_ok(0..3)?;
    b.gets(0..3)?;
    b.recv(3..19)?;
    for id in 3..19 {
        a.post(a.message(id).signaled(false))?;
    }
    a.all_ok(3..19)?;
    assert_eq!((a.spare_buffers(), a.qp.send_room()), (spare, 16));
    Ok(())
}

#[apply(case)]
fn a_safe_batch_that_is_cut_short_still_returns_its_buffers(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    b.recv(0..2)?;
    let mut batch: Vec<_> = (0..2).map(|id| a.message(id).signaled(false)).collect();
    batch.push(Request::send(&[0; 4096]));
    assert_eq!(a.post_all(batch).unwrap_err().index, 2);
    a.all_ok(0..2)
}

#[apply(case)]
fn a_full_send_queue_names_the_first_request_that_does_not_fit<L: Kit>(bed: &Bed) -> Outcome {
    for depth in [1, 5, 16, 31] {
        let (mut a, mut b) = Plan::of(QpConfig::reliable().send_depth(depth).recv_depth(32))
            .buffers(40, 24)
            .connect::<L>(bed)?;
        let count = u64::from(depth);
        b.recv(0..count + 1)?;
        let refused = a.send(0..count + 2).unwrap_err();
        assert_eq!(refused.index, depth as usize);
        assert_matches!(refused.error, Error::QueueFull { depth: named, .. } if named == depth);
        assert_eq!((refused.buf.is_some(), a.qp.send_room()), (L::IS_SAFE, 0));
        a.ok(0)?;
        a.send(count..count + 1)?;
        a.all_ok(1..count + 1)?;
        b.gets(0..count + 1)?;
    }
    Ok(())
}

#[apply(case)]
fn a_full_receive_queue_names_the_first_request_that_does_not_fit<L: Kit>(bed: &Bed) -> Outcome {
    for depth in [1, 5, 16] {
        let (mut a, mut b) = Plan::of(QpConfig::reliable().recv_depth(depth)).connect::<L>(bed)?;
        let count = u64::from(depth);
        let refused = b.recv(0..count + 2).unwrap_err();
        assert_eq!(refused.index, depth as usize);
        assert_matches!(refused.error, Error::QueueFull { depth: named, .. } if named == depth);
        assert_eq!((refused.buf.is_some(), b.qp.recv_room()), (L::IS_SAFE, 0));
        a.send(0..count)?;
        a.all_ok(0..count)?;
        b.gets(0..count)?;
        a.talks_to(&mut b, count..2 * count)?;
    }
    Ok(())
}

#[apply(case)]
fn a_list_with_too_many_entries_is_refused_where_it_stands<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().buffers(80, 24).connect::<L>(bed)?;
    let QpSizes { send_sges, recv_sges, .. } = a.qp.sizes();
    let inboxes = vec![b.inbox(0, 1), b.inbox(9, recv_sges as usize + 1), b.inbox(9, 1)];
    let refused = L::receive(&mut b.qp, inboxes).unwrap_err();
    assert_eq!((refused.index, refused.error), (1, too_large(Quantity::RecvSges, recv_sges)));

    let long = Request::send(a.parts(&vec![&b"x"[..]; send_sges as usize + 1]));
    let refused = a.post_all(vec![a.message(0), long, a.message(9)]).unwrap_err();
    assert_eq!((refused.index, refused.error), (1, too_large(Quantity::SendSges, send_sges)));
    a.ok(0)?;
    b.gets(0..1)?;
    a.talks_to(&mut b, 1..3)
}

#[apply(case)]
fn the_most_entries_that_a_queue_reports_all_work<L: Kit>(bed: &Bed) -> Outcome {
    let limits = bed.a.info().limits;
    let config = QpConfig::reliable()
        .depth(2)
        .send_sges(limits.send_sges.min(64))
        .recv_sges(limits.recv_sges.min(64));
    let (mut a, mut b) = Plan::of(config).buffers(64, 8).connect::<L>(bed)?;
    let QpSizes { send_sges, recv_sges, .. } = a.qp.sizes();
    let (gathered, scattered) = (send_sges.min(64) as usize, recv_sges.min(64) as usize);
    let part = (8 * scattered / gathered).min(8);
    let (bytes, inbox) = (pattern(1, part * gathered), b.inbox(0, scattered));
    L::receive(&mut b.qp, vec![inbox])?;
    a.post(Request::send(a.parts(&bytes.chunks(part).collect::<Vec<_>>())))?;
    assert_eq!(b.ok(0)?.data, bytes);
    Ok(())
}

#[apply(case)]
fn an_entry_of_two_gib_is_refused(bed: &Bed) -> Outcome {
    let (mut a, _b) = bed.pair::<Raw>()?;
    let region = a.pd.allocate(8, Access::LOCAL_WRITE)?;
    let huge = raw::Sge { len: 1 << 31, ..region.sge(0, 8)? };
    let refusal = too_large(Quantity::MessageBytes, i32::MAX as u32);
    assert_eq!(a.post(Request::send(huge)).unwrap_err().error, refusal);
    assert_eq!(Raw::receive(&mut a.qp, vec![(0, huge.into())]).unwrap_err().error, refusal);
    Ok(())
}

#[apply(case)]
fn an_atomic_needs_eight_bytes_and_an_sge_no_more<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<L>()?;
    let word = b.pd.expose(8, Access::REMOTE_ATOMIC)?;
    let what = Quantity::AtomicBytes;
    let mut add = |len| a.post(Request::fetch_add(a.room(0, &[len]), word.remote(), 1));
    add(8)?;
    if !L::IS_SAFE {
        assert_eq!(add(9).unwrap_err().error, too_large(what, 8u8));
    }
    let (mut tight, _peer) = Plan::reliable().buffers(1, 7).connect::<L>(bed)?;
    let refusal = tight.post(Request::fetch_add(tight.room(0, &[7]), word.remote(), 1));
    assert_matches!(refusal.unwrap_err().error, Error::TooSmall { asked: 7, limit: 8, .. });
    a.ok(0)?;
    assert_eq!(word.load_u64(0)?, 1);
    Ok(())
}

#[apply(case)]
fn a_send_before_the_connection_is_refused_but_a_receive_is_kept<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<L>(bed)?;
    assert_eq!(a.send(0..1).unwrap_err().error, Error::WrongState(QpState::Init));
    b.recv(0..1)?;
    join(&a.qp, &b.qp)?;
    a.send(0..1)?;
    b.gets(0..1)
}

#[apply(case)]
fn a_buffer_of_another_domain_comes_back_beside_the_error(bed: &Bed) -> Outcome {
    let (mut a, _b) = bed.pair::<Safe>()?;
    let foreign = bed.a.create_pd()?.create_pool(1, 8)?.take_with(b"foreign")?;
    let refused = a.qp.post_send(Request::send(foreign)).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);
    let refused = a.qp.post_recv(0, refused.buf.unwrap()).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);
    assert_eq!(&refused.buf.unwrap()[..], b"foreign");
    Ok(())
}

#[apply(case)]
fn a_queue_pair_may_lack_either_queue<L: Kit>(bed: &Bed) -> Outcome {
    let mut a = Plan::of(QpConfig::reliable().recv_depth(0)).end::<L>(bed, &bed.a)?;
    let mut b = Plan::of(QpConfig::reliable().send_depth(0)).end::<L>(bed, &bed.b)?;
    join(&a.qp, &b.qp)?;
    let (no_recv, no_send) = (a.recv(0..1).unwrap_err().error, b.send(0..1).unwrap_err().error);
    assert_eq!([no_recv.kind(), no_send.kind()], [ErrorKind::InvalidInput; 2]);
    a.talks_to(&mut b, 0..3)
}

#[apply(case)]
fn what_a_batch_posted_before_its_iterator_unwound_is_sent(bed: &Bed) -> Outcome {
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

    let (mut a, mut b) = bed.pair::<Safe>()?;
    b.recv(0..2)?;
    let unwinds = std::iter::from_fn(|| resume_unwind(Box::new(())));
    let batch = a.messages(0..2).into_iter().chain(unwinds);
    assert!(catch_unwind(AssertUnwindSafe(|| a.qp.post_sends(batch))).is_err());
    a.all_ok(0..2)?;
    b.gets(0..2)
}
