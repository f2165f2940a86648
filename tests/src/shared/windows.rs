//! Memory windows, and taking keys back.

use crate::harness::prelude::*;

/// Memory that peers reach only through a window, and a window on its bytes 8 to 16.
fn bound<L: Kit>(end: &mut End<L>, kind: WindowKind, access: Access) -> Outcome<(Exposed, Window)> {
    let window = end.pd.create_window(kind)?;
    let memory = end.pd.expose(32, Access::BIND)?;
    end.post(Request::bind(&window, memory.span(8, 8)?, access))?;
    assert_eq!(end.ok(0)?.opcode(), Opcode::Bind);
    Ok((memory, window))
}

#[track_caller]
fn write<L: Kit>(end: &mut End<L>, to: Remote, status: Status) -> Outcome {
    end.post(Request::write(end.data(&[1; 8]), to))?;
    end.ends(0, status).map(drop)
}

fn opens_only_its_span<L: Kit>(bed: &Bed, kind: WindowKind) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    let (memory, window) = bound(&mut b, kind, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    write(&mut a, window.remote(), Status::Success)?;
    a.post(Request::read(a.room(0, &[8]), window.remote()))?;
    assert_eq!(a.ok(0)?.data, [1; 8]);
    write(&mut a, window.remote().offset(1), Status::RemoteAccess)?;
    assert_eq!(contents(&memory), [[0; 8], [1; 8], [0; 8], [0; 8]].concat());
    Ok(())
}

#[apply(case)]
fn a_window_of_type_1_opens_only_its_span<L: Kit>(bed: &Bed) -> Outcome {
    opens_only_its_span::<L>(bed, WindowKind::Type1)
}

#[apply(case)]
fn a_window_of_type_2_opens_only_its_span<L: Kit>(bed: &Bed) -> Outcome {
    opens_only_its_span::<L>(bed, WindowKind::Type2)
}

#[apply(case)]
fn a_window_gives_only_its_own_rights(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let (_memory, window) = bound(&mut b, WindowKind::Type1, Access::REMOTE_READ)?;
    write(&mut a, window.remote(), Status::RemoteAccess)
}

#[apply(case)]
fn a_new_bind_of_type_1_ends_the_old_key(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let (memory, window) = bound(&mut b, WindowKind::Type1, Access::REMOTE_WRITE)?;
    let old = window.rkey();
    b.post(Request::bind(&window, memory.span(24, 8)?, Access::REMOTE_WRITE))?;
    b.ok(0)?;
    write(&mut a, window.remote(), Status::Success)?;
    assert_eq!(contents(&memory), [[0; 8], [0; 8], [0; 8], [1; 8]].concat());
    write(&mut a, Remote { rkey: old, ..window.remote() }, Status::RemoteAccess)
}

#[apply(case)]
fn no_window_works_on_a_closed_region(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let (memory, window) = bound(&mut b, WindowKind::Type1, Access::REMOTE_WRITE)?;
    if Habits::of(b.pd.device()).closes_under_windows {
        memory.close()?;
        return write(&mut a, window.remote(), Status::RemoteAccess);
    }
    let memory = memory.close().unwrap_err().handle;
    write(&mut a, window.remote(), Status::Success)?;
    assert_eq!(contents(&memory)[8..16], [1; 8]);
    window.close()?;
    Ok(memory.close()?)
}

#[apply(case)]
fn a_window_keeps_the_memory_of_a_dropped_region(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let (_, window) = bound(&mut b, WindowKind::Type1, Access::REMOTE_WRITE)?;
    write(&mut a, window.remote(), Status::Success)
}

#[apply(case)]
fn a_window_of_type_2_can_start_at_zero(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let (memory, window) =
        bound(&mut b, WindowKind::Type2, Access::REMOTE_WRITE | Access::ZERO_BASED)?;
    assert_eq!(window.remote().address, 0);
    write(&mut a, window.remote(), Status::Success)?;
    assert_eq!(contents(&memory)[8..16], [1; 8]);
    Ok(())
}

#[apply(case)]
fn a_window_of_type_2_serves_only_the_queue_pair_that_bound_it(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let (_memory, window) = bound(&mut b, WindowKind::Type2, Access::REMOTE_WRITE)?;
    let other = b.another(QpConfig::reliable())?;
    a.qp = a.another(QpConfig::reliable())?;
    join(&a.qp, &other)?;
    write(&mut a, window.remote(), Status::RemoteAccess)
}

#[apply(case)]
fn a_local_invalidation_ends_a_key_and_frees_the_window<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    let (memory, window) = bound(&mut b, WindowKind::Type2, Access::REMOTE_WRITE)?;
    let bind = Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_WRITE).id(1);
    b.post_all(vec![Request::invalidate(window.rkey()), bind])?;
    assert_eq!(b.ok(0)?.opcode(), Opcode::Invalidate);
    b.ok(1)?;
    write(&mut a, window.remote(), Status::Success)?;
    b.post(Request::invalidate(window.rkey()))?;
    b.ok(0)?;
    write(&mut a, window.remote(), Status::RemoteAccess)
}

#[apply(case)]
fn a_send_with_invalidate_ends_the_key_and_says_so<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    let (_memory, window) = bound(&mut b, WindowKind::Type2, Access::REMOTE_WRITE)?;
    write(&mut a, window.remote(), Status::Success)?;
    b.recv(0..1)?;
    a.post(Request::send_with_invalidate(a.data(b"done"), window.rkey()))?;
    let got = b.ok(0)?;
    assert_eq!(
        (got.invalidated(), got.immediate(), &got.data[..]),
        (Some(window.rkey()), None, &b"done"[..])
    );
    assert_eq!(a.ok(0)?.opcode(), Opcode::Send);
    write(&mut a, window.remote(), Status::RemoteAccess)
}

#[apply(case)]
fn a_window_of_type_2_that_is_in_use_cannot_be_bound_again(bed: &Bed) -> Outcome {
    let (_a, mut b) = bed.pair::<Safe>()?;
    let (memory, window) = bound(&mut b, WindowKind::Type2, Access::REMOTE_WRITE)?;
    b.post(Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_WRITE))?;
    b.ends(0, Status::WindowBind).map(drop)
}

#[apply(case)]
fn a_bind_that_cannot_work_is_refused_before_it_is_posted(bed: &Bed) -> Outcome {
    let (mut a, _b) = bed.pair::<Safe>()?;
    let window = a.pd.create_window(WindowKind::Type1)?;
    let key = window.rkey();
    for (region, access, reason) in [
        (a.pd.allocate(8, Access::LOCAL_WRITE)?, Access::REMOTE_READ, "lacks the right `BIND`"),
        (a.pd.allocate(8, Access::BIND)?, Access::REMOTE_WRITE, "with `LOCAL_WRITE`"),
        (a.pd.allocate(8, Access::BIND)?, Access::ZERO_BASED, "only one of type 2"),
        (
            bed.a.create_pd()?.allocate(8, Access::BIND)?,
            Access::REMOTE_READ,
            "share a protection domain",
        ),
    ] {
        let refused = a.post(Request::bind(&window, region.span(0, 8)?, access)).unwrap_err();
        assert!(refused.to_string().contains(reason), "{refused}");
    }
    assert_eq!((window.rkey(), a.qp.send_room()), (key, 16));
    Ok(())
}

#[apply(case)]
fn a_window_whose_bind_has_not_been_polled_is_revoked_at_once(bed: &Bed) -> Outcome {
    for closes in [false, true] {
        let (mut a, mut b) = bed.pair::<Safe>()?;
        let (window, memory) =
            (b.pd.create_window(WindowKind::Type1)?, b.pd.expose(8, Access::BIND)?);
        a.recv(0..1)?;
        b.post(Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_WRITE).signaled(false))?;
        b.send(0..1)?;
        a.gets(0..1)?;
        let remote = window.remote();
        write(&mut a, remote, Status::Success)?;
        if closes {
            window.close()?
        } else {
            drop(window)
        }
        write(&mut a, remote, Status::RemoteAccess)?;
    }
    Ok(())
}

#[apply(case)]
fn a_window_of_type_2_is_freed_with_its_queue_pair(bed: &Bed) -> Outcome {
    for closes in [false, true] {
        let (mut a, mut b) = bed.pair::<Safe>()?;
        let (memory, window) = bound(&mut b, WindowKind::Type2, Access::REMOTE_WRITE)?;
        let old = window.remote();
        // The next queue pair may get the same number.
        if closes {
            b.qp.close(&mut b.cq)?
        } else {
            drop(b.qp)
        }
        assert!(b.cq.poll()?.is_none());
        b.qp = b.pd.create_qp(&b.cq, &b.cq, QpConfig::reliable().port(bed.port))?;
        a.qp.reset(&mut a.cq)?;
        join(&a.qp, &b.qp)?;
        write(&mut a, old, Status::RemoteAccess)?;
        assert_eq!(contents(&memory), [0; 32]);

        a.qp.reset(&mut a.cq)?;
        b.qp.reset(&mut b.cq)?;
        join(&a.qp, &b.qp)?;
        b.post(Request::bind(&window, memory.span(8, 8)?, Access::REMOTE_WRITE))?;
        b.ok(0)?;
        write(&mut a, window.remote(), Status::Success)?;
        write(&mut a, old, Status::RemoteAccess)?;
    }
    Ok(())
}

#[apply(case)]
fn a_window_of_type_2_that_has_moved_on_outlives_its_first_queue_pair(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let (memory, window) = bound(&mut b, WindowKind::Type2, Access::REMOTE_WRITE)?;
    b.post(Request::invalidate(window.rkey()))?;
    b.ok(0)?;
    let (near, far) = (a.another(QpConfig::reliable())?, b.another(QpConfig::reliable())?);
    join(&near, &far)?;
    let first = (std::mem::replace(&mut a.qp, near), std::mem::replace(&mut b.qp, far));
    b.post(Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_WRITE))?;
    let remote = window.remote();
    drop(first);
    b.ok(0)?;
    write(&mut a, remote, Status::Success)
}
