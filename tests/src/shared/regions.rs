//! Registering memory, changing a region, and the safe types over it.

use std::ptr::NonNull;

use crate::harness::prelude::*;

#[apply(case)]
fn the_callers_own_memory_works_at_any_offset_and_length(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Raw>()?;
    for (offset, len) in [(1, 1), (4095, 2), (7, 4096), (65_535, 140_000)] {
        let (source, mut target) = (pattern(1, offset + len), vec![0; offset + len + 2]);
        // SAFETY: both outlive their regions, and are not used while those live.
        let (from, to) = unsafe {
            let from = a.pd.register(NonNull::from(&source[offset..]), Access::empty())?;
            (
                from,
                b.pd.register(
                    NonNull::from(&mut target[offset + 1..][..len]),
                    Access::REMOTE_WRITE,
                )?,
            )
        };
        assert!(to.access().contains(Access::LOCAL_WRITE));
        a.post(Request::write(from.sge(0, len)?, to.remote()))?;
        a.ok(0)?;
        from.close()?;
        to.close()?;
        assert!(
            target == [&vec![0; offset + 1], &source[offset..], &[0]].concat(),
            "{offset}, {len}"
        );
    }
    Ok(())
}

#[apply(case)]
fn the_key_of_a_closed_region_opens_no_later_one(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    let old = b.pd.expose(8, Access::REMOTE_WRITE)?;
    let rkey = old.remote().rkey;
    a.post(Request::write(a.data(b"x"), old.remote()))?;
    a.ok(0)?;
    old.close()?;
    let new = b.pd.expose(8, Access::REMOTE_WRITE)?;
    a.post(Request::write(a.data(b"x"), Remote { rkey, ..new.remote() }))?;
    a.ends(0, Status::RemoteAccess)?;
    assert_eq!(new.load_u64(0)?, 0);
    Ok(())
}

#[apply(case)]
fn sizes_and_ranges_that_cannot_be_are_refused(bed: &Bed) -> Outcome {
    let pd = bed.a.create_pd()?;
    let empty = pd.expose(0, Access::REMOTE_READ).unwrap_err();
    assert_matches!(empty, Error::TooSmall { what: Quantity::RegionBytes, asked: 0, limit: 1, .. });
    let huge = pd.expose(usize::MAX, Access::REMOTE_READ);
    assert!(matches!(huge, Err(Error::TooLarge { what: Quantity::RegionBytes, .. })), "{huge:?}");
    assert!(matches!(pd.expose(1, Access::ZERO_BASED), Err(Error::Invalid(_))));
    assert!(matches!(
        pd.create_pool(0, 1),
        Err(Error::TooSmall { what: Quantity::BufferCount, .. })
    ));
    assert!(matches!(
        pd.create_pool(1, usize::MAX),
        Err(Error::TooLarge { what: Quantity::BufferBytes, .. })
    ));

    let (region, mut memory) = (pd.allocate(16, Access::empty())?, pd.expose(16, Access::REMOTE)?);
    let outside = Some(too_large(Quantity::RangeEnd, 16u8));
    assert_eq!((region.sge(9, 8).err(), memory.write(16, &[0]).err()), (outside, outside));
    assert_eq!(memory.read(1, &mut [0; 16]).err(), outside);
    assert!(region.sge(usize::MAX, 2).is_err() && memory.load_u64(16).is_err());
    assert!(matches!(memory.store_u64(4, 0), Err(Error::Invalid(_))));
    Ok(())
}

#[apply(case)]
fn exposed_memory_is_copied_exactly_at_every_alignment(bed: &Bed) -> Outcome {
    let mut memory = bed.a.create_pd()?.expose(40, Access::REMOTE_READ)?;
    let mut expected = vec![0; 40];
    for (offset, len) in (0..9).flat_map(|offset| (0..32).map(move |len| (offset, len))) {
        let (bytes, mut back) = (pattern((offset * 32 + len) as u64, len), vec![0; len]);
        memory.write(offset, &bytes)?;
        memory.read(offset, &mut back)?;
        expected[offset..][..len].copy_from_slice(&bytes);
        assert_eq!((&contents(&memory), back), (&expected, bytes));
    }
    memory.store_u32(4, 0x0102_0304)?;
    assert_eq!(
        (memory.load_u32(4)?, &contents(&memory)[4..8]),
        (0x0102_0304, &0x0102_0304u32.to_ne_bytes()[..])
    );
    Ok(())
}

#[apply(case)]
fn a_pool_lends_each_buffer_once_and_takes_chains_back_whole(bed: &Bed) -> Outcome {
    let mut pool = bed.a.create_pd()?.create_pool(3, 4)?;
    assert_eq!(pool.take_with(b"large").err(), Some(too_large(Quantity::BufferBytes, 4u8)));
    for _ in 0..2 {
        let mut chain =
            pool.take_with(b"a")?.chain(pool.take_with(b"bb")?).chain(pool.take_with(b"")?);
        assert_matches!(pool.take(), Err(Error::Exhausted { limit: 3, .. }));
        assert!(chain.parts().eq([&b"a"[..], b"bb", b""]));
        let rest = chain.unchain().unwrap();
        assert_eq!((chain.parts().count(), &rest[..], rest.capacity()), (1, &b"bb"[..], 4));
    }
    Ok(())
}

#[apply(case)]
fn new_rights_take_effect_and_the_bytes_stay(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    let mut memory = b.pd.expose(4, Access::REMOTE_WRITE)?;
    a.post(Request::write(a.data(b"kept"), memory.remote()))?;
    a.ok(0)?;
    memory.set_access(Access::REMOTE_READ)?;
    a.post(Request::read(a.room(1, &[4]), memory.remote()).id(1))?;
    assert_eq!(a.ok(1)?.data, b"kept");
    a.post(Request::write(a.data(b"lost"), memory.remote()))?;
    a.ends(0, Status::RemoteAccess)?;
    assert_eq!(contents(&memory), b"kept");
    Ok(())
}

#[apply(case)]
fn a_region_moves_to_another_domain_and_to_other_memory(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    let (mut first, mut second) = (vec![0; 4], vec![0; 20_000]);
    let old_pd = bed.b.create_pd()?;
    // SAFETY: both vectors outlive the region, and are not used while it lives.
    let mut region =
        unsafe { old_pd.register(NonNull::from(&mut first[..]), Access::REMOTE_WRITE) }?;
    for (memory, offset) in [(None, 0), (Some(NonNull::from(&mut second[..])), 19_996)] {
        // SAFETY: as above, and no request is outstanding.
        unsafe { region.reregister(&b.pd, memory, Access::REMOTE_WRITE) }?;
        a.post(Request::write(a.data(b"here"), region.remote().offset(offset)))?;
        a.ok(0)?;
    }
    old_pd.close()?;
    region.close()?;
    assert_eq!((&first[..], &second[19_996..]), (&b"here"[..], &b"here"[..]));
    Ok(())
}
