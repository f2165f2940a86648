//! Requests that wait for their doorbell, and descriptors as bytes.
//!
//! Adding is sound because each request names memory as a posted one of the harness does.

use bareverbs::decode::{Decoder, Value};

use super::datagrams::{address, ready};
use crate::harness::prelude::*;

/// Posts a request by way of its descriptor.
fn post_bytes<T: Transport>(
    end: &mut End<Raw, T>,
    id: u64,
    request: raw::Request<T>,
) -> Result<()> {
    let descriptor = end.qp.describe_send(&request)?;
    // SAFETY: see above.
    unsafe { end.qp.stage_sends().add_descriptor(id, &descriptor) }
}

#[apply(case)]
fn staged_requests_run_when_their_doorbell_rings(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Raw>()?;
    b.recv(0..5)?;
    let (first, second) = (a.message(0), a.qp.describe_send(&a.message(1))?);
    let mut staged = a.qp.stage_sends();
    // SAFETY: see above.
    unsafe { staged.add(first).and_then(|()| staged.add_descriptor(1, &second))? };
    assert_eq!(staged.len(), 2);
    b.quiet()?;
    staged.ring();
    b.gets(0..2)?;
    a.qp.stage_sends().ring();
    let dropped = a.message(2);
    // SAFETY: see above.
    unsafe { a.qp.stage_sends().add(dropped)? };
    a.send(3..5)?;
    b.gets(2..5)?;
    a.all_ok(0..5)
}

#[apply(case)]
fn descriptors_of_any_size_go_round_the_ring_among_posted_requests(bed: &Bed) -> Outcome {
    let config = QpConfig::reliable().depth(4).inline_bytes(90).send_sges(3);
    let (mut a, mut b) = Plan::of(config).buffers(8, 5000).connect::<Raw>(bed)?;
    for id in 0..300 {
        let bytes = pattern(id, if id % 50 == 1 { 5000 } else { id as usize * 7 % 91 });
        let (front, back) = bytes.split_at(bytes.len() / 2);
        let data = if id % 2 == 0 { bytes[..].into() } else { a.parts(&[front, back]) };
        b.recv(id..id + 1)?;
        match id % 3 {
            0 => a.post(Request::send(data).id(id))?,
            _ => post_bytes(&mut a, id, Request::send(data))?,
        }
        assert_eq!((b.ok(id)?.data, a.ok(id)?.bytes() as usize), (bytes.clone(), bytes.len()));
    }
    Ok(())
}

#[apply(case)]
fn a_descriptor_completes_as_its_request_would(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Raw>()?;
    let memory = b.pd.expose(16, Access::REMOTE)?;
    let at = memory.remote();
    let write = Request::write(a.data(&[7; 16]), at).signaled(false);
    post_bytes(&mut a, 0, write)?;
    let read = Request::read(a.room(1, &[16]), at).fenced(true);
    post_bytes(&mut a, 1, read)?;
    let read = a.ok(1)?;
    assert_eq!((read.opcode(), read.data), (Opcode::Read, vec![7; 16]));
    let add = Request::fetch_add(a.room(2, &[8]), at, 1);
    post_bytes(&mut a, 2, add)?;
    let added = a.ok(2)?;
    assert_eq!((added.opcode(), added.data), (Opcode::FetchAdd, vec![7; 8]));

    let (mut a, mut b) = (ready::<Raw>(bed, &bed.a)?, ready::<Raw>(bed, &bed.b)?);
    let handle = address(&a, &b.qp)?;
    b.recv(0..1)?;
    post_bytes(&mut a, 0, Request::datagram(b"datagram", handle.to(b.qp.qpn(), QKEY)))?;
    assert_eq!((&b.ok(0)?.data[..], a.ok(0)?.bytes()), (&b"datagram"[..], 8));
    Ok(())
}

#[apply(case)]
fn the_card_runs_what_is_changed_in_a_decoded_descriptor(bed: &Bed) -> Outcome {
    let (mut a, b) = Plan::of(QpConfig::reliable().inline_bytes(16)).connect::<Raw>(bed)?;
    let (memory, family) = (b.pd.expose(4, Access::REMOTE)?, bed.a.info().family);
    let mut descriptor = a.qp.describe_send(&Request::write(b"ours", memory.remote()))?;
    let decoder = Decoder::new(family, Habits::of(&bed.a).write_decoder)?;
    let parts: Vec<_> = decoder.decode(&descriptor)?.parts().collect();
    let key = Value::Number(memory.remote().rkey.0.into());
    assert_eq!(parts.iter().find_map(|part| part.get("RKEY")), Some(key));
    assert!(parts.iter().all(|part| part.unknown_bits().next().is_none()), "{parts:?}");
    let data = parts.iter().find(|part| part.name() == "inline data").expect("it has data");
    let (offset, bytes) = (data.offset(), data.bytes());
    assert_eq!(bytes, b"ours");

    descriptor[offset..][..4].copy_from_slice(b"mine");
    // SAFETY: it names no local memory.
    unsafe { a.qp.stage_sends().add_descriptor(9, &descriptor)? };
    assert_eq!((a.ok(9)?.opcode(), &contents(&memory)[..]), (Opcode::Write, &b"mine"[..]));
    Ok(())
}

#[apply(case)]
fn what_does_not_fit_is_not_staged(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::reliable().send_depth(1)).connect::<Raw>(bed)?;
    b.recv(0..1)?;
    let long = a.qp.describe_send(&Request::send(&[0; 4096])).unwrap_err();
    assert!(matches!(long, Error::TooLarge { what: Quantity::InlineBytes, .. }), "{long}");
    let descriptor = a.qp.describe_send(&a.message(0))?;
    let mut staged = a.qp.stage_sends();
    // SAFETY: see above.
    let mut add = |bytes: &[u8]| unsafe { staged.add_descriptor(0, bytes) };
    assert!(matches!(add(&[]), Err(Error::TooSmall { .. })));
    assert!(matches!(add(&[0; 2048]), Err(Error::TooLarge { .. })));
    assert!(matches!(add(&descriptor[..descriptor.len() - 1]), Err(Error::Invalid(_))));
    add(&descriptor)?;
    assert_matches!(add(&descriptor), Err(Error::QueueFull { depth: 1, .. }));
    staged.ring();
    a.ok(0)?;
    b.gets(0..1)
}
