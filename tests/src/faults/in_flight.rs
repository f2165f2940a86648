//! Ending a queue pair while its packets are on their way.

use bareverbs_model::{Fault, When};

use crate::harness::prelude::*;
use crate::shared::datagrams;

#[apply(case)]
fn an_answer_to_a_dropped_queue_pair_completes_nothing_and_writes_nothing(lab: &Lab) -> Outcome {
    // The read is held before its first packet, or loses one of its packets, or none.
    for round in 0..12 {
        let (mut a, b) = lab.pair::<Safe>()?;
        let mut source = b.pd.expose(4096, Access::REMOTE_READ)?;
        source.write(0, &[1; 4096])?;
        let mut pool = a.pd.create_pool(1, 4096)?;
        lab.fabric.inject(Fault::PacketLoss, When::Nth(1 + round / 2));
        lab.fabric.hold(round % 2 == 0);
        a.post(Request::read(pool.take()?, source.remote()))?;
        a.qp = a.another(QpConfig::reliable())?;

        let mut buf = pool.take()?;
        buf.fill(7);
        lab.fabric.hold(false);
        lab.a.clock().pause(Duration::from_secs(3));
        assert_eq!(buf[..], [7; 4096]);
        a.quiet()?;
        lab.fabric.clear_faults();
    }
    Ok(())
}

#[apply(case)]
fn a_shared_receive_that_a_message_was_arriving_in_is_not_lost<L: Kit>(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = Plan::reliable().buffers(4, 600).ends::<L>(lab)?;
        let mut srq = Srq::new(&b.pd, 1.into())?;
        for closes in [false, true] {
            let (mut near, far) =
                (a.another(QpConfig::reliable())?, b.sharing(&srq, QpConfig::reliable())?);
            let chosen = none().mtu(Mtu::B256).timeout(0);
            near.connect_with(&far.endpoint()?, &chosen)?;
            far.connect_with(&near.endpoint()?, &chosen)?;
            L::share(&mut srq, b.inboxes(0..1))?;
            lab.fabric.inject(Fault::PacketLoss, When::Nth(3));
            L::post(&mut near, Request::send(a.data(&[1; 600])))?;
            b.quiet()?;
            // This makes the card slow to flush.
            lab.fabric.hold(true);
            if closes {
                far.close(&mut b.cq)?
            } else {
                drop(far)
            }
            lab.fabric.hold(false);
            b.quiet()?;
        }
        b.qp = b.sharing(&srq, QpConfig::reliable())?;
        join(&a.qp, &b.qp)?;
        L::share(&mut srq, b.inboxes(5..6))?;
        a.send(5..6)?;
        b.gets(5..6)
    })
}

/// A held fabric flushes within 10 ms, which is up to 5 s and then up to 100 s for this driver.
#[apply(case)]
fn a_card_that_is_slow_to_flush_loses_no_shared_receive(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = Plan::reliable().buffers(4, 600).ends::<Safe>(lab)?;
        let mut srq = b.pd.create_srq(1)?;
        for slowness in [500, 10_000] {
            let mut far = b.sharing(&srq, QpConfig::reliable())?;
            let chosen = none().mtu(Mtu::B256).timeout(0);
            a.qp.reset(&mut a.cq)?;
            a.qp.connect_with(&far.endpoint()?, &chosen)?;
            far.connect_with(&a.qp.endpoint()?, &chosen)?;
            srq.post_all(b.inboxes(0..1))?;
            lab.fabric.inject(Fault::PacketLoss, When::Nth(3));
            a.post(Request::send(a.data(&[1; 600])))?;
            b.quiet()?;
            lab.fabric.hold(true);
            lab.watches[1].seen().slowness = Some(slowness);
            let outcome = far.reset(&mut b.cq);
            lab.watches[1].seen().slowness = None;
            lab.fabric.hold(false);
            outcome?;
            // A card that takes longer still is stopped, and says so.
            let has_failed = slowness > 500 && lab.b.service() == Err(Error::DeviceGone);
            if has_failed {
                return Ok(());
            }
        }
        Ok(srq.post_all(b.inboxes(0..1))?)
    })
}

#[apply(case)]
fn an_xrc_receive_that_a_message_was_arriving_in_is_flushed(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = Plan::of(QpConfig::xrc()).buffers(4, 600).ends::<Safe>(lab)?;
        let domain = lab.b.create_xrc_domain()?;
        let mut srq = b.pd.create_xrc_srq(&domain, &b.cq, 1)?;
        for resets in [false, true] {
            let far = domain.create_receiver(QpConfig::xrc().port(lab.port))?;
            let chosen = none().mtu(Mtu::B256).timeout(0);
            a.qp.reset(&mut a.cq)?;
            a.qp.connect_with(&far.endpoint()?, &chosen)?;
            far.connect_with(&a.qp.endpoint()?, &chosen)?;
            srq.post_all(b.inboxes(7..8))?;
            lab.fabric.inject(Fault::PacketLoss, When::Nth(3));
            a.post(Request::send(a.data(&[1; 600])).via(srq.number()))?;
            b.quiet()?;
            lab.fabric.hold(true);
            if resets {
                far.modify(QpState::Reset, &none())?
            } else {
                drop(far)
            }
            lab.fabric.hold(false);
            b.ends(7, Status::Flushed)?;
        }
        Ok(())
    })
}

#[apply(case)]
fn a_send_queue_has_drained_only_once_what_it_began_has_been_answered(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Safe>()?;
    let drained = Event::Qp(a.qp.qpn(), QpEvent::Drained);
    a.send(0..1)?;
    a.qp.modify(QpState::SendDrained, &none().notify_drained(true))?;
    assert_eq!(lab.count(&lab.a, drained)?, 0);
    b.recv(0..1)?;
    lab.event(&lab.a, drained)?;
    a.ok(0).map(drop)
}

#[apply(case)]
fn a_datagram_reaches_its_peer_though_its_address_handle_has_gone<L: Kit>(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) =
            (datagrams::ready::<L>(lab, &lab.a)?, datagrams::ready::<L>(lab, &lab.b)?);
        for (id, closes) in [(0, false), (1, true)] {
            b.recv(id..id + 1)?;
            let handle = datagrams::address(&a, &b.qp)?;
            lab.fabric.hold(true);
            a.post(Request::datagram(a.data(b"for b"), handle.to(b.qp.qpn(), QKEY)).id(id))?;
            if closes {
                handle.close()?
            } else {
                drop(handle)
            }
            let _elsewhere = datagrams::address(&a, &a.qp)?;
            lab.fabric.hold(false);
            a.ok(id)?;
            assert_eq!(b.ok(id)?.data, b"for b");
        }
        Ok(())
    })
}

#[apply(case)]
fn an_address_handle_is_freed_once_its_datagrams_have_ended<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, b) = (datagrams::ready::<L>(lab, &lab.a)?, datagrams::ready::<L>(lab, &lab.b)?);
    let before = lab.cards[0].resources();
    let post = |a: &mut End<L, Datagram>, signaled| -> Outcome {
        let handle = datagrams::address(a, &b.qp)?;
        Ok(a.post(Request::datagram(b"x", handle.to(b.qp.qpn(), QKEY)).signaled(signaled))?)
    };
    post(&mut a, true)?;
    a.ok(0)?;
    let idle = lab.cards[0].resources();
    assert!(idle == before || Habits::of(&lab.a).stores_addresses, "{idle:?}");

    // One at a time, in a batch of completions, and by a reset.
    for signaled in [false, true] {
        post(&mut a, signaled)?;
    }
    a.all_ok(0..1)?;
    poll_for(&lab.a, MOMENT, || a.cq.poll())?;
    assert_eq!(lab.cards[0].resources(), idle);
    (0..3).try_for_each(|_| post(&mut a, true))?;
    let mut batch = Completions::<4, L>::new();
    until(&lab.a, || a.cq.poll_into(&mut batch).map(|_| batch.len() == 3))?;
    assert_eq!(lab.cards[0].resources(), idle);
    post(&mut a, true)?;
    a.qp.reset(&mut a.cq)?;
    assert_eq!(lab.cards[0].resources(), idle);
    Ok(())
}

#[apply(case)]
fn a_window_lives_until_its_bind_has_ended<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<L>()?;
    let (window, memory) = (b.pd.create_window(WindowKind::Type1)?, b.pd.expose(8, Access::BIND)?);
    lab.fabric.hold(true);
    b.post(Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_WRITE))?;
    let remote = window.remote();
    let (window, memory) = (window.close().unwrap_err(), memory.close().unwrap_err());
    assert_eq!([window.error.kind(), memory.error.kind()], [ErrorKind::InUse; 2]);
    drop(window);
    let _next = b.pd.create_window(WindowKind::Type1)?;
    lab.fabric.hold(false);
    b.ok(0)?;
    a.post(Request::write(a.data(&[1; 8]), remote))?;
    a.ends(0, Status::RemoteAccess)?;
    assert_eq!(contents(&memory.handle), [0; 8]);
    Ok(memory.handle.close()?)
}

/// The lab checks that no region was freed under the window, or never.
#[apply(case)]
fn a_window_keeps_each_region_that_it_may_be_on<L: Kit>(lab: &Lab) -> Outcome {
    for flushes in [false, true] {
        let (_a, mut b) = lab.pair::<L>()?;
        let window = b.pd.create_window(WindowKind::Type1)?;
        let bind = |b: &mut End<L>, id| -> Outcome {
            let memory = b.pd.expose(8, Access::BIND)?;
            Ok(b.post(Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_READ).id(id))?)
        };
        bind(&mut b, 0)?;
        b.ok(0)?;
        let on_one = lab.cards[1].resources().blocks;
        lab.fabric.hold(true);
        (1..4).try_for_each(|id| bind(&mut b, id))?;
        if flushes {
            b.qp.modify(QpState::Error, &none())?;
        }
        lab.fabric.hold(false);
        b.all_end(1..4, if flushes { Status::Flushed } else { Status::Success })?;
        assert!(
            flushes || lab.cards[1].resources().blocks == on_one,
            "the older regions are freed"
        );
    }
    Ok(())
}

/// The card has few numbers, so the old one's soon comes round again.
#[apply(case)]
fn a_number_is_taken_again_only_once_its_old_entries_have_gone<L: Kit>(lab: &Lab) -> Outcome {
    let config = QpConfig::reliable().depth(2);
    lab.again(Profile::small(), |lab| {
        let (mut a, mut b) = Plan::of(config).connect::<L>(lab)?;
        b.recv(50..52)?;
        a.send(50..52)?;
        a.all_ok(50..52)?;
        let (old, raw) = (b.qp.qpn(), lab.b.create_raw_cq(8)?);
        let others = Vec::from_iter((0..64).map_while(|_| b.pd.create_qp(&raw, &raw, config).ok()));
        assert!(others.len() < 64);
        drop(b.qp);

        // Some cards change the bits of a number above those that they look up.
        b.qp = b.pd.create_qp(&b.cq, &b.cq, config.port(lab.port))?;
        assert_eq!(b.qp.qpn().0 % 8, old.0 % 8);
        a.qp.reset(&mut a.cq)?;
        join(&a.qp, &b.qp)?;
        a.talks_to(&mut b, 0..2)?;
        b.quiet()
    })
}
