//! Requests that the card or the peer turns down.

use crate::harness::prelude::*;

/// The same key with another tag, which no live region has.
fn stale(remote: Remote) -> Remote {
    Remote { rkey: Rkey(remote.rkey.0 ^ 0x55), ..remote }
}

#[apply(case)]
fn a_bad_key_amid_unsignalled_writes_fails_one_and_flushes_the_rest<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<L>()?;
    let target = b.pd.expose(5, Access::REMOTE_WRITE)?;
    let write = |id| {
        let to = target.remote().offset(id);
        Request::write(a.data(&[1]), if id == 2 { stale(to) } else { to }).id(id).signaled(false)
    };
    a.post_all((0..5).map(write).collect())?;
    if L::IS_SAFE {
        a.all_ok(0..2)?;
    }
    let failed = a.ends(2, Status::RemoteAccess)?;
    assert_eq!((failed.opcode(), failed.bytes()), (Opcode::Write, 0));
    let error = failed.check().unwrap_err();
    assert_matches!(error, Error::Failed { qpn, status: Status::RemoteAccess, .. } if qpn == a.qp.qpn());
    assert_eq!(error.kind(), ErrorKind::RequestFailed);
    a.all_end(3..5, Status::Flushed)?;
    assert_eq!(contents(&target), [1, 1, 0, 0, 0]);
    assert_eq!((a.qp.state()?, a.qp.send_room()), (QpState::Error, 16));
    a.quiet()
}

#[apply(case)]
fn what_is_posted_after_an_error_is_flushed_too<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, _b) = bed.pair::<L>()?;
    a.qp.modify(QpState::Error, &none())?;
    a.send(0..2)?;
    a.all_end(0..2, Status::Flushed)?;
    a.post(a.message(2).signaled(false))?;
    a.ends(2, Status::Flushed)?;
    a.recv(3..5)?;
    a.all_end(3..5, Status::Flushed)
}

#[apply(case)]
fn a_flushed_receive_has_no_length<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::reliable().depth(3)).cq(7).connect::<L>(bed)?;
    // Every place in the completion queue has held a length.
    for id in 0..16 {
        a.talks_to(&mut b, id..id + 1)?;
    }
    b.recv(0..3)?;
    b.qp.modify(QpState::Error, &none())?;
    for id in 0..3 {
        let flushed = b.ends(id, Status::Flushed)?;
        assert_eq!((flushed.opcode(), flushed.bytes(), flushed.data.len()), (Opcode::Recv, 0, 0));
        assert_eq!(flushed.immediate(), None);
    }
    Ok(())
}

#[apply(case)]
fn a_poll_for_two_of_nine_leaves_the_rest_for_later<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<L>()?;
    let target = b.pd.expose(8, Access::REMOTE_WRITE)?;
    let write = |id| Request::write(a.data(b"x"), stale(target.remote())).id(id);
    a.post_all((0..9).map(write).collect())?;
    let first = a.cq.wait(PATIENCE)?;
    assert_eq!((first.as_ref().id(), first.as_ref().status()), (0, Status::RemoteAccess));
    a.qp.modify(QpState::Error, &none())?;
    let mut batch = Completions::<2, L>::new();
    let count = a.cq.poll_into(&mut batch)?;
    let ids: Vec<_> = batch.drain().map(|completion| completion.as_ref().id()).collect();
    assert!(count <= 2 && ids.iter().copied().eq(1..=count as u64), "{count}: {ids:?}");
    a.all_end(count as u64 + 1..9, Status::Flushed)?;
    a.quiet()
}

#[apply(case)]
fn a_peer_gets_only_what_a_region_allows(bed: &Bed) -> Outcome {
    for right in [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC] {
        let (mut a, b) = bed.pair::<Safe>()?;
        let memory = b.pd.expose(8, Access::REMOTE - right)?;
        a.post(match right {
            Access::REMOTE_WRITE => Request::write(a.data(b"x"), memory.remote()),
            Access::REMOTE_READ => Request::read(a.room(0, &[8]), memory.remote()),
            _ => Request::fetch_add(a.room(0, &[8]), memory.remote(), 1),
        })?;
        a.ends(0, Status::RemoteAccess)?;
        assert_eq!(memory.load_u64(0)?, 0);
    }
    Ok(())
}

#[apply(case)]
fn a_peer_gets_only_what_the_queue_pair_allows(bed: &Bed) -> Outcome {
    let (mut a, b) =
        Plan::of(QpConfig::reliable().access(Access::REMOTE_READ)).connect::<Safe>(bed)?;
    let memory = b.pd.expose(8, Access::REMOTE)?;
    a.post(Request::read(a.room(0, &[8]), memory.remote()))?;
    a.ok(0)?;
    a.post(Request::write(a.data(b"x"), memory.remote()))?;
    // The specification allows either.
    let status = a.next()?.status();
    assert!(matches!(status, Status::RemoteAccess | Status::RemoteInvalidRequest), "{status}");
    assert_eq!(memory.load_u64(0)?, 0);
    Ok(())
}

#[apply(case)]
fn a_write_one_byte_outside_a_region_fails(bed: &Bed) -> Outcome {
    for offset in [93, u64::MAX] {
        let (mut a, b) = bed.pair::<Safe>()?;
        let memory = b.pd.expose(100, Access::REMOTE_WRITE)?;
        a.post(Request::write(a.data(&[1; 8]), memory.remote().offset(offset)))?;
        a.ends(0, Status::RemoteAccess)?;
        assert_eq!(contents(&memory), [0; 100]);
    }
    Ok(())
}

#[apply(case)]
fn a_key_of_another_domain_fails_and_raises_an_event(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    let foreign = bed.b.create_pd()?.expose(8, Access::REMOTE_WRITE)?;
    a.post(Request::write(a.data(b"x"), foreign.remote()))?;
    a.ends(0, Status::RemoteAccess)?;
    bed.event(&bed.b, Event::Qp(b.qp.qpn(), QpEvent::AccessViolation))?;
    assert_eq!((b.qp.state()?, foreign.load_u64(0)?), (QpState::Error, 0));
    Ok(())
}

#[apply(case)]
fn a_misaligned_atomic_is_an_invalid_request(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Raw>()?;
    let memory = b.pd.expose(16, Access::REMOTE_ATOMIC)?;
    a.post(Request::fetch_add(a.room(0, &[8]), memory.remote().offset(4), 1))?;
    a.ends(0, Status::RemoteInvalidRequest)?;
    assert_eq!(contents(&memory), [0; 16]);
    Ok(())
}

#[apply(case)]
fn the_safe_level_refuses_a_misaligned_atomic(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let memory = b.pd.expose(16, Access::REMOTE_ATOMIC)?;
    a.post(Request::fetch_add(a.room(0, &[8]), memory.remote().offset(8), 1))?;
    a.ok(0)?;
    let at = memory.remote().offset(4);
    for request in [
        Request::fetch_add(a.room(0, &[8]), at, 1),
        Request::compare_swap(a.room(0, &[8]), at, 0, 1),
    ] {
        let refused = a.post(request).unwrap_err();
        assert!(refused.to_string().contains("aligned to 8") && refused.buf.is_some(), "{refused}");
    }
    a.talks_to(&mut b, 0..1)
}

#[apply(case)]
fn a_bad_local_key_fails_its_request(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Raw>()?;
    let region = a.pd.allocate(8, Access::empty())?;
    let sge = region.sge(0, 8)?;
    b.recv(0..2)?;
    a.post(Request::send(sge))?;
    a.ok(0)?;
    a.post(Request::send(raw::Sge { lkey: Lkey(sge.lkey.0 ^ 0x55), ..sge }))?;
    assert!(a.ends(0, Status::LocalProtection)?.vendor_code().is_some());
    b.ok(0)?;
    b.quiet()
}

#[apply(case)]
fn a_receive_into_memory_that_may_not_be_written_fails_both_ends(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Raw>()?;
    let region = b.pd.allocate(64, Access::empty())?;
    Raw::receive(&mut b.qp, vec![(0, region.sge(0, 64)?.into())])?;
    a.send(0..1)?;
    b.ends(0, Status::LocalProtection)?;
    a.ends(0, Status::RemoteOperation).map(drop)
}

#[apply(case)]
fn a_message_longer_than_its_receive_fails_both_ends<L: Kit>(bed: &Bed) -> Outcome {
    let mut a = Plan::reliable().end::<L>(bed, &bed.a)?;
    let mut b = Plan::reliable().buffers(2, 100).end::<L>(bed, &bed.b)?;
    join(&a.qp, &b.qp)?;
    b.recv(0..2)?;
    a.post(Request::send(a.data(&[1; 101])))?;
    assert_eq!(b.ends(0, Status::LocalLength)?.bytes(), 0);
    b.ends(1, Status::Flushed)?;
    a.ends(0, Status::RemoteInvalidRequest).map(drop)
}

#[apply(case)]
fn a_peer_with_no_receive_is_given_up_after_the_retries<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, _b) =
        Plan::reliable().attributes(none().rnr_retries(2).rnr_timer(1)).connect::<L>(bed)?;
    a.send(0..2)?;
    a.ends(0, Status::RnrRetryExceeded)?;
    a.ends(1, Status::Flushed).map(drop)
}

#[apply(case)]
fn a_peer_that_has_gone_is_given_up_after_the_retries<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, b) =
        Plan::reliable().attributes(none().retries(1).timeout(10)).connect::<L>(bed)?;
    drop(b);
    a.send(0..2)?;
    a.ends(0, Status::RetryExceeded)?;
    a.ends(1, Status::Flushed).map(drop)
}

/// Some cards take an entry of no bytes for one of 2 GiB, which would cover the buffers after it.
#[apply(case)]
fn a_buffer_with_no_room_takes_only_an_empty_message(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let mut pool = b.pd.create_pool(4, 0)?;
    b.qp.post_recvs([(0, pool.take()?), (1, pool.take()?)])?;
    a.post_all(vec![Request::send(Gather::none()), Request::send(a.data(&[1; 64]))])?;
    b.ok(0)?;
    b.ends(1, Status::LocalLength)?;
    assert_eq!(pool.take()?.route_header(), &[0; GRH_BYTES]);
    Ok(())
}

#[apply(case)]
fn a_refusal_has_a_kind_and_the_errno_of_libibverbs(bed: &Bed) -> Outcome {
    let (mut a, b) = Plan::of(QpConfig::reliable().recv_depth(1)).connect::<Safe>(bed)?;
    let mut pool = a.pd.create_pool(1, 8)?;
    let _only = pool.take()?;
    for (error, kind, errno) in [
        (a.recv(0..2).unwrap_err().error, ErrorKind::QueueFull, 12),
        (pool.take().unwrap_err(), ErrorKind::Exhausted, 12),
        (bed.a.create_cq(0).unwrap_err(), ErrorKind::InvalidInput, 22),
        (a.qp.modify(QpState::Init, &none()).unwrap_err(), ErrorKind::InvalidInput, 22),
        (b.pd.clone().close().unwrap_err().error, ErrorKind::InUse, 16),
        (a.cq.wait(MOMENT).unwrap_err(), ErrorKind::TimedOut, 110),
    ] {
        assert_eq!((error.kind(), error.errno()), (kind, errno), "{error}");
    }
    Ok(())
}
