//! Ending a queue pair while its packets are on their way.

use bareverbs_model::{Fault, Rule, When};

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
        assert!(pool.take().is_err(), "the buffer stays out until the next poll");
        assert!(a.cq.poll()?.is_none());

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

/// Safe code can do this, so the datagram may be lost but the card must not read freed memory.
#[apply(case)]
fn an_address_that_is_dropped_under_a_datagram_leaves_no_stray_access(lab: &Lab) -> Outcome {
    let (mut a, b) =
        (datagrams::ready::<Safe>(lab, &lab.a)?, datagrams::ready::<Safe>(lab, &lab.b)?);
    let handle = datagrams::address(&a, &b.qp)?;
    lab.fabric.hold(true);
    a.post(Request::datagram(a.data(b"x"), handle.to(b.qp.qpn(), QKEY)).id(7))?;
    drop(handle);
    lab.fabric.hold(false);
    assert_eq!(a.next()?.id(), 7);
    let violations = lab.cards[0].take_violations();
    assert!(violations.iter().all(|it| it.rule() != Rule::DmaUnmapped), "{violations:?}");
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
        // The completion queue is not polled, so the old one is still being destroyed.
        let (old, elsewhere) = (b.qp.qpn(), Cq::<L>::new(&lab.b, 8.into())?);
        b.qp = b.pd.create_qp(&elsewhere, &elsewhere, config)?;
        let raw = lab.b.create_raw_cq(8)?;
        let others = Vec::from_iter((0..64).map_while(|_| b.pd.create_qp(&raw, &raw, config).ok()));
        assert!(others.len() < 64 && others.iter().all(|qp| qp.qpn() != old));
        assert!(b.cq.poll()?.is_none());

        // Some cards change the bits of a number above those that they look up.
        b.qp = b.another(config)?;
        assert_eq!(b.qp.qpn().0 % 8, old.0 % 8);
        a.qp.reset(&mut a.cq)?;
        join(&a.qp, &b.qp)?;
        a.talks_to(&mut b, 0..2)?;
        b.quiet()
    })
}
