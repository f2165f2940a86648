//! Unreliable connections.

use crate::harness::prelude::*;

fn plan() -> Plan<Unreliable> {
    Plan::of(QpConfig::unreliable().inline_bytes(16))
        .buffers(8, 3000)
        .attributes(none().mtu(Mtu::B256))
}

#[apply(case)]
fn sends_and_writes_arrive_with_and_without_immediates<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = plan().connect::<L>(bed)?;
    let (target, bytes) = (b.pd.expose(6000, Access::REMOTE_WRITE)?, pattern(1, 6000));
    b.recv(0..3)?;
    a.post_all(vec![
        Request::send(a.data(&bytes[..3000])),
        Request::send_with_immediate(b"inline", 5).id(1),
        Request::write(a.data(&bytes[..3000]), target.remote()).id(2),
        Request::write_with_immediate(a.data(&bytes[3000..]), target.remote().offset(3000), 6)
            .id(3),
    ])?;
    a.all_ok(0..4)?;
    let (long, short, written) = (b.ok(0)?, b.ok(1)?, b.ok(2)?);
    assert_eq!((long.immediate(), &long.data[..]), (None, &bytes[..3000]));
    assert_eq!((short.immediate(), &short.data[..]), (Some(5), &b"inline"[..]));
    assert_eq!((written.immediate(), written.opcode()), (Some(6), Opcode::RecvWrite));
    assert_eq!(contents(&target), bytes);
    Ok(())
}

#[apply(case)]
fn a_message_that_finds_no_receive_is_lost_and_the_next_arrives(bed: &Bed) -> Outcome {
    let (mut a, mut b) = plan().connect::<Safe>(bed)?;
    let target = b.pd.expose(8, Access::REMOTE_WRITE)?;
    a.post(Request::send(a.data(&[0; 3000])))?;
    a.post(Request::write(&[1; 8], target.remote()).id(1))?;
    a.all_ok(0..2)?;
    // Once the write has landed, the send before it has been dropped.
    until(&bed.b, || Ok(target.load_u64(0)? != 0))?;
    a.talks_to(&mut b, 2..4)
}

#[apply(case)]
fn a_write_with_a_bad_key_succeeds_for_the_sender_and_changes_nothing(bed: &Bed) -> Outcome {
    let (mut a, mut b) = plan().connect::<Safe>(bed)?;
    let target = b.pd.expose(8, Access::REMOTE_READ)?;
    a.post(Request::write(&[1; 8], target.remote()))?;
    a.ok(0)?;
    a.talks_to(&mut b, 1..2)?;
    assert_eq!(target.load_u64(0)?, 0);
    Ok(())
}

#[apply(case)]
fn attributes_of_reliable_connections_are_named_and_refused(bed: &Bed) -> Outcome {
    let (a, b) = plan().ends::<Safe>(bed)?;
    let refusal = a.qp.connect_with(&b.qp.endpoint()?, &none().retries(1)).unwrap_err();
    assert_matches!(refusal, Error::UnexpectedAttribute { attribute: Attribute::Retries, .. });
    Ok(())
}
