//! Bytes that travel in the descriptor.

use crate::harness::prelude::*;

/// With and without BlueFlame, and over more than one pass of the ring.
#[apply(case)]
fn every_inline_length_arrives_exactly<L: Kit>(bed: &Bed) -> Outcome {
    for low_latency in [false, true] {
        let config = QpConfig::reliable().depth(4).inline_bytes(90).low_latency(low_latency);
        let (mut a, mut b) = Plan::of(config).buffers(4, 1024).connect::<L>(bed)?;
        let target = b.pd.expose(1024, Access::REMOTE_WRITE)?;
        for len in 0..=a.qp.sizes().inline_bytes as usize {
            let (bytes, other) = (pattern(len as u64, len), pattern(!len as u64, len));
            let (first, rest) = bytes.split_at(len / 3);
            let (second, third) = rest.split_at(rest.len() / 2);
            b.recv(0..2)?;
            a.post(Request::send(&bytes[..]).signaled(false))?;
            a.post(Request::write(&other[..], target.remote()).id(1).signaled(false))?;
            a.post(Request::send(Gather::inline(&[&[], first, second, &[], third])).id(2))?;
            a.all_ok(if L::IS_SAFE { 0 } else { 2 }..3)?;
            assert_eq!((b.ok(0)?.data, b.ok(1)?.data), (bytes.clone(), bytes));
            assert_eq!(contents(&target)[..len], other);
        }
    }
    Ok(())
}

#[apply(case)]
fn inline_bytes_are_copied_before_the_post_returns<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::reliable().inline_bytes(16)).connect::<L>(bed)?;
    let mut bytes = *b"as it was posted";
    a.post(Request::send(&bytes))?;
    bytes.fill(0);
    std::hint::black_box(&bytes);
    b.recv(0..1)?;
    assert_eq!(b.ok(0)?.data, b"as it was posted");
    Ok(())
}

#[apply(case)]
fn the_inline_limit_is_accepted_and_one_byte_more_is_refused<L: Kit>(bed: &Bed) -> Outcome {
    for asked in [1, 29, 61, 91] {
        let config = QpConfig::reliable().inline_bytes(asked);
        let (mut a, mut b) = Plan::of(config).buffers(2, 1024).connect::<L>(bed)?;
        let limit = a.qp.sizes().inline_bytes;
        assert!(limit >= asked, "{limit} is less than {asked}");
        let bytes = pattern(1, limit as usize + 1);
        let refused = a.post(Request::send(&bytes[..])).unwrap_err();
        assert_eq!(refused.error, too_large(Quantity::InlineBytes, limit));
        b.recv(0..1)?;
        a.post(Request::send(&bytes[1..]))?;
        assert_eq!(b.ok(0)?.data, bytes[1..]);
    }
    Ok(())
}

#[apply(case)]
fn the_largest_inline_size_is_named_and_works(bed: &Bed) -> Outcome {
    let plan = |bytes| Plan::of(QpConfig::reliable().inline_bytes(bytes)).buffers(2, 4096);
    let refusal = plan(1 << 20).ends::<Safe>(bed).err();
    let Some(Error::TooLarge { what: Quantity::InlineBytes, limit, .. }) = refusal else {
        panic!("{refusal:?} does not name the limit");
    };
    let (mut a, mut b) = plan(limit as u32).connect::<Safe>(bed)?;
    b.recv(0..1)?;
    a.post(Request::send(&pattern(1, limit as usize)[..]))?;
    assert_eq!(b.ok(0)?.data, pattern(1, limit as usize));
    Ok(())
}

#[apply(case)]
fn a_batch_stops_at_an_inline_send_that_is_too_large<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::reliable().inline_bytes(8)).connect::<L>(bed)?;
    let limit = a.qp.sizes().inline_bytes;
    let large = vec![0; limit as usize + 1];
    b.recv(0..3)?;
    let batch = vec![Request::send(b"first"), Request::send(&large[..]), Request::send(b"third")];
    let refused = a.post_all(batch).unwrap_err();
    assert_eq!((refused.index, refused.error), (1, too_large(Quantity::InlineBytes, limit)));
    assert_eq!(b.ok(0)?.data, b"first");
    a.ok(0)?;
    b.quiet()
}

/// A card that reads ahead must not take what a long request left behind for part of a new one.
#[apply(case)]
fn long_and_short_requests_share_the_ring_over_many_passes<L: Kit>(bed: &Bed) -> Outcome {
    let config = QpConfig::reliable().depth(7).send_sges(6).inline_bytes(90);
    let (mut a, mut b) = Plan::of(config).buffers(42, 96).connect::<L>(bed)?;
    let len = |id: u64| if id % 150 > 70 { 6 } else { [90, 1, 30, 6, 84][id as usize % 5] };
    for first in (0..420).step_by(7) {
        b.recv(first..first + 7)?;
        for id in first..first + 7 {
            let bytes = pattern(id, len(id));
            let parts: Vec<_> = bytes.chunks(15).collect();
            let data = if id % 3 == 0 { a.parts(&parts) } else { Gather::inline(&parts) };
            a.post(Request::send(data).id(id))?;
        }
        a.all_ok(first..first + 7)?;
        for id in first..first + 7 {
            assert_eq!(b.ok(id)?.data, pattern(id, len(id)));
        }
    }
    Ok(())
}
