//! Sends, writes, reads and atomics on a reliable connection.

use crate::harness::prelude::*;

/// Sizes on both sides of one and of several packets.
const SIZES: [usize; 8] = [0, 1, 255, 256, 257, 1024, 4097, 9000];

fn large() -> Plan {
    Plan::reliable().buffers(4, 9000).attributes(none().mtu(Mtu::B256))
}

#[apply(case)]
fn a_send_of_any_size_arrives_whole<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = large().connect::<L>(bed)?;
    for (id, len) in (0..).zip(SIZES) {
        let bytes = pattern(id, len);
        b.recv(id..id + 1)?;
        a.post(Request::send(a.data(&bytes)).id(!id))?;
        let (sent, got) = (a.ok(!id)?, b.ok(id)?);
        assert_eq!((sent.opcode(), sent.qpn()), (Opcode::Send, a.qp.qpn()));
        assert_eq!((got.opcode(), got.qpn()), (Opcode::Recv, b.qp.qpn()));
        assert_eq!((got.bytes() as usize, got.immediate(), got.invalidated()), (len, None, None));
        assert_eq!(got.data, bytes);
    }
    Ok(())
}

#[apply(case)]
fn every_mtu_of_the_port_carries_a_message(bed: &Bed) -> Outcome {
    let most = bed.a.port(bed.port)?.active_mtu.min(bed.b.port(bed.port)?.active_mtu);
    for mtu in Mtu::ALL.into_iter().filter(|&mtu| mtu <= most) {
        let (mut a, mut b) = large().attributes(none().mtu(mtu)).connect::<Safe>(bed)?;
        b.recv(0..1)?;
        a.post(Request::send(a.data(&pattern(1, 9000))))?;
        assert_eq!(b.ok(0)?.data, pattern(1, 9000), "{mtu}");
    }
    Ok(())
}

#[apply(case)]
fn an_immediate_comes_in_the_completion<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = large().connect::<L>(bed)?;
    b.recv(0..2)?;
    a.post(Request::send_with_immediate(a.data(&pattern(1, 600)), 0x0102_0304))?;
    a.post(Request::send_with_immediate(Gather::none(), 0))?;
    let (first, second) = (b.ok(0)?, b.ok(1)?);
    assert_eq!((first.immediate(), first.data), (Some(0x0102_0304), pattern(1, 600)));
    assert_eq!((second.immediate(), second.bytes()), (Some(0), 0));
    Ok(())
}

#[apply(case)]
fn a_write_changes_its_bytes_and_no_others<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = large().connect::<L>(bed)?;
    let target = b.pd.expose(13_000, Access::REMOTE_WRITE)?;
    let mut expected = contents(&target);
    b.recv(0..1)?;
    for (id, len) in (0..).zip(SIZES) {
        let (bytes, offset) = (pattern(id, len), 3999 - len % 7);
        a.post(Request::write(a.data(&bytes), target.remote().offset(offset as u64)).id(id))?;
        assert_eq!(a.ok(id)?.opcode(), Opcode::Write);
        expected[offset..][..len].copy_from_slice(&bytes);
        assert!(contents(&target) == expected, "{len} bytes");
    }
    b.quiet()
}

#[apply(case)]
fn a_write_with_an_immediate_uses_a_receive_but_not_its_memory<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = large().connect::<L>(bed)?;
    let target = b.pd.expose(700, Access::REMOTE_WRITE)?;
    L::receive(&mut b.qp, vec![(0, Scatter::none())])?;
    b.recv(1..2)?;
    for (id, len) in [(0, 700), (1, 5)] {
        let bytes = pattern(id, len);
        a.post(Request::write_with_immediate(a.data(&bytes), target.remote(), 0xa1b2_c3d4))?;
        let got = b.ok(id)?;
        assert_eq!((got.opcode(), got.immediate()), (Opcode::RecvWrite, Some(0xa1b2_c3d4)));
        assert_eq!((got.bytes() as usize, got.data.len()), (len, 0));
        assert_eq!(contents(&target)[..len], bytes);
        assert_eq!(a.ok(0)?.opcode(), Opcode::Write);
    }
    Ok(())
}

#[apply(case)]
fn a_read_of_any_size_brings_the_peers_bytes<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, b) = large().connect::<L>(bed)?;
    let (mut source, bytes) = (b.pd.expose(13_000, Access::REMOTE_READ)?, pattern(1, 13_000));
    source.write(0, &bytes)?;
    for (id, len) in (0..).zip(SIZES) {
        a.post(Request::read(a.room(id, &[len]), source.remote().offset(3999)).id(id))?;
        let read = a.ok(id)?;
        assert_eq!((read.opcode(), read.bytes() as usize), (Opcode::Read, len));
        assert_eq!(read.data, bytes[3999..][..len]);
    }
    Ok(())
}

#[apply(case)]
fn more_reads_than_may_be_in_flight_wait_their_turn<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, b) =
        Plan::reliable().attributes(none().reads_in(2).reads_out(2)).connect::<L>(bed)?;
    let (mut source, bytes) = (b.pd.expose(272, Access::REMOTE_READ)?, pattern(1, 272));
    source.write(0, &bytes)?;
    let read = |id| Request::read(a.room(id, &[256]), source.remote().offset(id)).id(id);
    a.post_all((0..16).map(read).collect())?;
    for id in 0..16 {
        assert_eq!(a.ok(id)?.data, bytes[id as usize..][..256]);
    }
    Ok(())
}

#[apply(case)]
fn fetch_and_add_returns_the_old_value_and_stores_the_sum<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<L>()?;
    let mut counter = b.pd.expose(24, Access::REMOTE_ATOMIC)?;
    for (old, add, new) in [(7, 5, 12), (0xffff_ffff, 1, 1 << 32), (2, u64::MAX, 1u64)] {
        counter.store_u64(8, old)?;
        a.post(Request::fetch_add(a.room(0, &[8]), counter.remote().offset(8), add))?;
        let done = a.ok(0)?;
        assert_eq!((done.opcode(), done.data), (Opcode::FetchAdd, old.to_ne_bytes().to_vec()));
        assert_eq!(contents(&counter), [0, new, 0].map(u64::to_ne_bytes).concat());
    }
    Ok(())
}

#[apply(case)]
fn compare_and_swap_stores_only_on_a_match<L: Kit>(bed: &Bed) -> Outcome {
    const OLD: u64 = 0x0102_0304_0506_0708;
    let (mut a, b) = bed.pair::<L>()?;
    let mut word = b.pd.expose(8, Access::REMOTE_ATOMIC)?;
    word.store_u64(0, OLD)?;
    for (compare, afterwards) in [(OLD.swap_bytes(), OLD), (OLD ^ 1 << 63, OLD), (OLD, 99)] {
        a.post(Request::compare_swap(a.room(0, &[8]), word.remote(), compare, 99))?;
        let done = a.ok(0)?;
        assert_eq!((done.opcode(), done.data), (Opcode::CompareSwap, OLD.to_ne_bytes().to_vec()));
        assert_eq!(word.load_u64(0)?, afterwards);
    }
    Ok(())
}

#[apply(case)]
fn several_entries_are_gathered_and_scattered_in_order<L: Kit>(bed: &Bed) -> Outcome {
    let config = QpConfig::reliable().send_sges(5).recv_sges(3);
    let (mut a, mut b) = Plan::of(config).attributes(none().mtu(Mtu::B256)).connect::<L>(bed)?;
    let bytes = pattern(1, 600);
    let parts = [&bytes[..1], &bytes[1..257], &[], &bytes[257..400], &bytes[400..]];
    let inbox = b.inbox(0, 3);
    L::receive(&mut b.qp, vec![inbox])?;
    a.post(Request::send(a.parts(&parts)))?;
    assert_eq!(b.ok(0)?.data, bytes);

    let memory = b.pd.expose(600, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    a.post(Request::write(a.parts(&parts), memory.remote()).id(1))?;
    a.post(Request::read(a.room(2, &[255, 1, 256, 88]), memory.remote()).id(2))?;
    a.all_ok(0..2)?;
    assert_eq!((a.ok(2)?.data, contents(&memory)), (bytes.clone(), bytes));
    Ok(())
}

#[apply(case)]
fn a_send_with_no_entry_is_empty_whatever_its_place_held<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) =
        Plan::of(QpConfig::reliable().depth(2).inline_bytes(64)).connect::<L>(bed)?;
    let bytes = pattern(1, 64);
    // Five is prime to every ring's size, so each kind of request follows each in one place.
    for id in 0..200 {
        let (data, len) = match id % 5 {
            0 => (a.data(&bytes), 64),
            1 => (Gather::none(), 0),
            2 => (Gather::from(&bytes[..]), 64),
            3 => (Gather::inline(&[&[], &[]]), 0),
            _ => (a.data(&[]), 0),
        };
        b.recv(id..id + 1)?;
        a.post(Request::send(data).id(id))?;
        assert_eq!((a.ok(id)?.bytes(), b.ok(id)?.data), (len as u32, bytes[..len].to_vec()));
    }
    Ok(())
}

/// The send names the memory that the read fills, so without the fence it carries the old bytes.
#[apply(case)]
fn a_fenced_send_waits_for_the_read_before_it(bed: &Bed) -> Outcome {
    let (mut a, mut b) = large().connect::<Raw>(bed)?;
    let relay = a.pd.allocate(9000, Access::LOCAL_WRITE)?;
    let mut source = b.pd.expose(9000, Access::REMOTE_READ)?;
    for (id, is_one_batch) in [(0, true), (1, false)] {
        source.write(0, &pattern(id + 1, 9000))?;
        b.recv(id..id + 1)?;
        let read = Request::read(relay.sge(0, 9000)?, source.remote());
        let send = Request::send(relay.sge(8000, 1000)?).fenced(true).id(1);
        if is_one_batch {
            a.post_all(vec![read, send])?;
        } else {
            a.post(read)?;
            a.post(send)?;
        }
        a.all_ok(0..2)?;
        assert_eq!(b.ok(id)?.data, pattern(id + 1, 9000)[8000..]);
    }
    Ok(())
}

#[apply(case)]
fn long_messages_cross_the_wrap_of_the_sequence_numbers<L: Kit>(bed: &Bed) -> Outcome {
    let attributes = none().mtu(Mtu::B256).send_psn(Psn(0xff_fff0));
    let (mut a, mut b) = large().attributes(attributes).connect::<L>(bed)?;
    let memory = b.pd.expose(9000, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    a.post(Request::write(a.data(&pattern(1, 9000)), memory.remote()))?;
    a.ok(0)?;
    assert_eq!(contents(&memory), pattern(1, 9000));

    let mut source = a.pd.expose(9000, Access::REMOTE_READ)?;
    source.write(0, &pattern(2, 9000))?;
    b.post(Request::read(b.room(0, &[9000]), source.remote()))?;
    assert_eq!(b.ok(0)?.data, pattern(2, 9000));
    a.talks_to(&mut b, 0..2)
}

#[apply(case)]
fn a_send_waits_for_a_late_receive<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    a.send(0..2)?;
    a.quiet()?;
    b.recv(0..2)?;
    a.all_ok(0..2)?;
    b.gets(0..2)
}
