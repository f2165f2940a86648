//! Access that was taken from a peer does not come back.

use crate::harness::prelude::*;

/// A key has few bits and does return, so the test gives the old address the new region's key.
#[apply(case)]
fn the_address_of_closed_exposed_memory_names_no_later_memory(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    let mut addresses = Vec::new();
    for _ in 0..20 {
        let address = b.pd.expose(8, Access::REMOTE_WRITE)?.remote().address;
        assert!(!addresses.contains(&address), "{address:#x} came twice");
        addresses.push(address);
    }
    let new = b.pd.expose(8, Access::REMOTE_WRITE)?;
    a.post(Request::write(a.data(b"x"), Remote { address: addresses[19], ..new.remote() }))?;
    a.ends(0, Status::RemoteAccess)?;
    assert_eq!(new.load_u64(0)?, 0);
    Ok(())
}

#[apply(case)]
fn every_page_of_exposed_memory_is_where_its_remote_address_says(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    for len in [8, 4096, 4104, 200_000, 5 << 20] {
        let memory = b.pd.expose(len, Access::REMOTE_WRITE)?;
        let offsets = [0, len / 3, len / 2, len - 8].map(|offset| offset / 8 * 8);
        for (mark, offset) in (1u64..).zip(offsets) {
            let place = memory.remote().offset(offset as u64);
            a.post(Request::write(a.data(&mark.to_ne_bytes()), place))?;
            a.ok(0)?;
            assert_eq!(memory.load_u64(offset)?, mark, "byte {offset} of {len}");
        }
    }
    Ok(())
}

#[apply(case)]
fn a_right_that_is_given_anew_does_not_reach_the_old_remote(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    let mut memory = b.pd.expose(4, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    let old = memory.remote();
    memory.set_access(Access::REMOTE_READ)?;
    assert_eq!(memory.remote().address, old.address);
    memory.set_access(Access::REMOTE_WRITE)?;
    a.post(Request::write(a.data(b"kept"), memory.remote()))?;
    a.ok(0)?;
    a.post(Request::write(a.data(b"lost"), old))?;
    a.ends(0, Status::RemoteAccess)?;
    assert_eq!(contents(&memory), b"kept");
    Ok(())
}

/// Drops `memory` under a window. The window must go on working, and the memory's own key must not.
fn outlives(mut a: End<Safe>, mut b: End<Safe>, memory: Exposed) -> Outcome {
    let (window, own) = (b.pd.create_window(WindowKind::Type1)?, memory.remote());
    b.post(Request::bind(&window, memory.span(8, 8)?, Access::REMOTE_READ))?;
    b.ok(0)?;
    assert_eq!(window.remote().address, own.address + 8);
    let is_refused = !Habits::of(b.pd.device()).closes_under_windows;
    let memory = if is_refused { memory.close().unwrap_err().handle } else { memory };
    a.post(Request::write(a.data(b"windowed"), own.offset(8)))?;
    a.ok(0)?;
    drop(memory);
    a.post(Request::read(a.room(0, &[8]), window.remote()))?;
    assert_eq!(a.ok(0)?.data, b"windowed");
    a.post(Request::write(a.data(b"lost"), own))?;
    a.ends(0, Status::RemoteAccess).map(drop)
}

#[apply(case)]
fn a_window_does_not_keep_the_remote_of_dropped_memory_alive(bed: &Bed) -> Outcome {
    let (a, b) = bed.pair::<Safe>()?;
    let memory = b.pd.expose(16, Access::BIND | Access::REMOTE_WRITE)?;
    outlives(a, b, memory)
}

#[apply(case)]
fn a_window_does_not_keep_a_remote_alive_after_the_rights_have_changed(bed: &Bed) -> Outcome {
    for first in [Access::BIND, Access::REMOTE_WRITE, Access::BIND | Access::REMOTE_READ] {
        let (a, b) = bed.pair::<Safe>()?;
        let mut memory = b.pd.expose(16, first)?;
        memory.set_access(Access::BIND | Access::REMOTE_WRITE)?;
        outlives(a, b, memory)?;
    }
    Ok(())
}
