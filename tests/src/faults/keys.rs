//! When keys come back, and who can end them, where our own drivers choose.

use std::collections::HashSet;

use crate::harness::prelude::*;

#[apply(case)]
fn a_card_that_is_opened_again_gives_out_no_old_remote_address(lab: &Lab) -> Outcome {
    let card = lab.fabric.add(lab.row.card)?;
    let mut addresses = HashSet::new();
    for _ in 0..10 {
        let device = Device::open_with(card.host()?, &Profile::small())?;
        let memory = device.create_pd()?.expose(8, Access::REMOTE_WRITE)?;
        assert!(addresses.insert(memory.remote().address));
    }
    Ok(())
}

/// The profile has room for one region, which is the worst case.
#[apply(case)]
fn a_regions_key_does_not_return_among_the_next_256(lab: &Lab) -> Outcome {
    lab.again(Profile::small().regions(1), |lab| {
        let pd = lab.a.create_pd()?;
        let key = |_| Ok(pd.allocate(8, Access::REMOTE_WRITE)?.rkey());
        let keys: Vec<_> = (0..700).map(key).collect::<Result<_>>()?;
        for run in keys.windows(257) {
            assert!(!run[1..].contains(&run[0]), "{:?} came back", run[0]);
        }
        Ok(())
    })
}

#[apply(case)]
fn a_regions_key_waits_for_every_free_entry_of_the_table(lab: &Lab) -> Outcome {
    let (pd, mut keys) = (lab.a.create_pd()?, HashSet::new());
    for count in 0..1000 {
        assert!(keys.insert(pd.allocate(8, Access::REMOTE_WRITE)?.rkey()), "after {count}");
    }
    Ok(())
}

#[apply(case)]
fn no_key_of_a_closed_window_goes_to_the_next_windows_or_regions(lab: &Lab) -> Outcome {
    let (_a, mut b) = lab.pair::<Safe>()?;
    let (memory, mut keys) = (b.pd.expose(8, Access::BIND)?, HashSet::new());
    for count in 0..150 {
        // So the window's entry is not the only free one when it goes.
        let earlier = (count % 2 == 0).then(|| b.pd.allocate(8, Access::empty())).transpose()?;
        let window = b.pd.create_window(WindowKind::Type1)?;
        drop(earlier);
        for _ in 0..2 {
            b.post(Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_WRITE))?;
            b.ok(0)?;
            assert!(keys.insert(window.rkey()), "window {count}");
        }
        window.close()?;
        assert!(keys.insert(b.pd.allocate(8, Access::REMOTE_WRITE)?.rkey()), "region {count}");
    }
    Ok(())
}

/// `memory` can still be read, through a new connection to `server`'s domain.
fn is_readable(lab: &Lab, server: &End<Safe>, memory: &Exposed) -> Outcome {
    let mut client = Plan::reliable().end::<Safe>(lab, &lab.a)?;
    let qp = server.another(QpConfig::reliable())?;
    join(&client.qp, &qp)?;
    client.post(Request::read(client.room(0, &[8]), memory.remote()))?;
    client.ok(0).map(drop)
}

#[apply(case)]
fn a_peer_that_invalidates_a_regions_key_fails_alone(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Safe>()?;
    let memory = b.pd.expose(8, Access::REMOTE_READ)?;
    b.recv(0..1)?;
    let request = Request::send_with_invalidate(a.data(b"x"), memory.remote().rkey);
    a.post(request).map_err(|rejected| rejected.error)?;
    assert_ne!(a.next()?.status(), Status::Success);
    is_readable(lab, &b, &memory)
}

#[apply(case)]
fn a_local_invalidation_of_a_regions_key_fails_and_leaves_the_region(lab: &Lab) -> Outcome {
    let (_a, mut b) = lab.pair::<Safe>()?;
    let memory = b.pd.expose(8, Access::REMOTE_READ)?;
    b.post(Request::invalidate(memory.remote().rkey))?;
    assert_ne!(b.next()?.status(), Status::Success);
    is_readable(lab, &b, &memory)
}

#[apply(case)]
fn a_peer_cannot_invalidate_a_window_that_serves_another(lab: &Lab) -> Outcome {
    for kind in [WindowKind::Type1, WindowKind::Type2] {
        let (mut a, mut b) = lab.pair::<Safe>()?;
        let (window, memory) = (b.pd.create_window(kind)?, b.pd.expose(8, Access::BIND)?);
        b.post(Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_READ))?;
        b.ok(0)?;

        let mut stranger = Plan::reliable().end::<Safe>(lab, &lab.a)?;
        let mut qp = b.another(QpConfig::reliable())?;
        join(&stranger.qp, &qp)?;
        Safe::receive(&mut qp, b.inboxes(0..1))?;
        stranger.post(Request::send_with_invalidate(stranger.data(b"x"), window.rkey()))?;
        assert_ne!(stranger.next()?.status(), Status::Success);

        a.post(Request::read(a.room(0, &[8]), window.remote()))?;
        a.ok(0)?;
    }
    Ok(())
}
