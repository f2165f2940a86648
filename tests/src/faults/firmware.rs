//! Verbs whose firmware commands or allocations fail.

use bareverbs_model::{Fault, When};

use crate::cards::Row;
use crate::harness::prelude::*;

const REFUSAL: Fault = Fault::CommandStatus { opcode: None, status: 3 };

/// Runs `verb` with a failure at its first step, then at its second, and so on until none is left.
/// Each failure must be reported. It returns what the verb made at last.
#[track_caller]
fn despite<T>(lab: &Lab, fault: Fault, verb: impl FnMut() -> Result<T>) -> Result<T> {
    let (outcome, struck) = until_done(lab, fault, verb);
    assert!(!struck, "{fault:?} went unreported");
    outcome
}

/// The same until the verb succeeds. It also tells whether the fault struck that last run.
fn until_done<T>(
    lab: &Lab,
    fault: Fault,
    mut verb: impl FnMut() -> Result<T>,
) -> (Result<T>, bool) {
    let card = &lab.cards[0];
    for step in 1.. {
        let before = card.faults_fired();
        card.inject(fault, When::Nth(step));
        let outcome = verb();
        card.clear_faults();
        let struck = card.faults_fired() != before;
        if outcome.is_ok() || !struck {
            return (outcome, struck);
        }
    }
    unreachable!("a verb has fewer steps than that")
}

/// There are enough objects that the card's tables have to grow, and later shrink, by a chunk.
#[apply(case)]
fn creating_survives_a_failure_at_each_step_as_the_tables_grow(lab: &Lab) -> Outcome {
    for fault in [Fault::Allocation, REFUSAL] {
        let (mut a, mut b) = Plan::reliable().cq(1000).ends::<Raw>(lab)?;
        let config = QpConfig::reliable().depth(1);
        let mut memory = vec![0u8; 200_000];
        let mut kept = Vec::new();
        for index in 0..70 {
            let span = std::ptr::NonNull::from(&mut memory[index * 997..][..1 + index * 1777]);
            // SAFETY: the vector outlives the regions, which no request uses.
            let region = despite(lab, fault, || unsafe { a.pd.register(span, Access::REMOTE) })?;
            kept.push((region, despite(lab, fault, || a.another(config))?));
            if index % 3 == 0 {
                kept.swap_remove(index / 4);
            }
        }
        drop(kept);
        join(&a.qp, &b.qp)?;
        a.talks_to(&mut b, 0..2)?;
    }
    Ok(())
}

#[apply(case)]
fn every_other_kind_of_object_survives_a_failure_at_each_step(lab: &Lab) -> Outcome {
    let offers = |feature| lab.a.info().features.contains(feature);
    for fault in [Fault::Allocation, REFUSAL] {
        let pd = despite(lab, fault, || lab.a.create_pd())?;
        let cq = despite(lab, fault, || lab.a.create_cq(100))?;
        despite(lab, fault, || pd.create_pool(4, 64))?;
        let srq: Srq<Datagram> = despite(lab, fault, || pd.create_srq(8))?;
        let config = QpConfig::datagram(QKEY).port(lab.port);
        let qp = despite(lab, fault, || pd.create_qp_with_srq(&cq, &cq, &srq, config))?;
        let path = qp.path_to(&qp.endpoint()?)?;
        despite(lab, fault, || pd.create_address(&path))?;
        if offers(Features::MULTICAST) {
            let (gid, lid) = crate::shared::datagrams::group(lab, 1)?;
            despite(lab, fault, || qp.attach(gid, lid))?;
        }
        if offers(Features::WINDOWS_TYPE_1) {
            despite(lab, fault, || pd.create_window(WindowKind::Type1))?;
        }
        if offers(Features::XRC) {
            let domain = despite(lab, fault, || lab.a.create_xrc_domain())?;
            despite(lab, fault, || domain.create_receiver(QpConfig::xrc()))?;
            despite(lab, fault, || pd.create_xrc_srq(&domain, &cq, 8))?;
        }
    }
    Ok(())
}

#[apply(case)]
fn a_resize_that_fails_at_any_step_leaves_the_old_ring_in_use<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<L>()?;
    for (fault, capacity) in [(Fault::Allocation, 3000), (REFUSAL, 40)] {
        a.recv(0..4)?;
        b.send(0..4)?;
        b.all_ok(0..4)?;
        let before = a.cq.capacity();
        // A failure in giving the old ring back comes too late to fail the resize.
        let (outcome, _) = until_done(lab, fault, || {
            a.cq.resize(capacity).inspect_err(|_| assert_eq!(a.cq.capacity(), before))
        });
        outcome?;
        assert!(a.cq.capacity() != before && a.cq.capacity() >= capacity);
        a.gets(0..4)?;
        b.talks_to(&mut a, 0..16)?;
    }
    Ok(())
}

#[apply(case)]
fn a_connection_that_the_firmware_refuses_at_any_step_can_be_made_again(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
    let peer = b.qp.endpoint()?;
    despite(lab, REFUSAL, || a.qp.reset(&mut a.cq).and_then(|()| a.qp.connect(&peer)))?;
    b.qp.connect(&a.qp.endpoint()?)?;
    a.talks_to(&mut b, 0..2)
}

#[apply(case)]
fn a_close_that_the_firmware_refuses_hands_back_a_handle_that_works(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Safe>()?;
    let memory = a.pd.expose(4, Access::REMOTE_WRITE)?;
    a.recv(0..1)?;
    lab.cards[0].inject(REFUSAL, When::Always);
    let memory = memory.close().unwrap_err().handle;
    a.qp = a.qp.close(&mut a.cq).unwrap_err().handle;
    lab.cards[0].clear_faults();

    b.post(Request::write_with_immediate(b.data(b"open"), memory.remote(), 1))?;
    assert_eq!((a.ok(0)?.immediate(), contents(&memory)), (Some(1), b"open".to_vec()));
    memory.close()?;
    Ok(a.qp.close(&mut a.cq)?)
}

#[apply(case)]
fn a_command_that_hangs_under_traffic_times_out_and_the_buffers_come_back(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair::<Safe>()?;
    let spare = a.spare_buffers();
    a.recv(0..4)?;
    lab.cards[0].inject(Fault::CommandHang { opcode: None }, When::Always);
    assert!(matches!(a.qp.state(), Err(Error::Timeout { .. })));
    lab.event(&lab.a, Event::DeviceFatal)?;
    assert_eq!(a.qp.drain(&mut a.cq, drop)?.flushed, 4);
    assert_eq!(a.spare_buffers(), spare);
    Ok(())
}

#[apply(case)]
fn a_resize_whose_command_hangs_times_out_and_what_was_waiting_is_kept(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = lab.pair::<Safe>()?;
        a.recv(0..2)?;
        b.send(0..2)?;
        b.all_ok(0..2)?;
        lab.cards[0].inject(Fault::CommandHang { opcode: None }, When::Always);
        assert!(matches!(a.cq.resize(1000), Err(Error::Timeout { .. })));
        a.gets(0..2)
    })
}

/// The lab checks that the card has named no violation.
#[apply(case)]
fn any_post_arm_or_poll_is_allowed_once_a_hung_command_has_stopped_the_card(lab: &Lab) -> Outcome {
    for answers_late in [false, true] {
        Lab::run(Row { loopback: false, ..lab.row }, |lab| {
            let config = QpConfig::reliable().depth(8).inline_bytes(8).low_latency(true);
            let (mut a, mut b) = Plan::of(config).connect::<Safe>(lab)?;
            let mut srq = a.pd.create_srq::<Reliable>(4)?;
            let mut datagrams = crate::shared::datagrams::ready::<Safe>(lab, &lab.a)?;
            let address = crate::shared::datagrams::address(&datagrams, &datagrams.qp)?;
            a.recv(0..2)?;
            b.send(0..1)?;
            b.ok(0)?;
            lab.cards[0].inject(Fault::CommandHang { opcode: None }, When::Always);
            assert!(matches!(a.qp.state(), Err(Error::Timeout { .. })));
            if answers_late {
                lab.cards[0].clear_faults();
            }

            a.post(Request::send(b"pushed"))?;
            a.send(1..8)?;
            a.recv(2..8)?;
            srq.post_all(a.inboxes(8..12))?;
            datagrams.post(Request::datagram(b"lost", address.to(datagrams.qp.qpn(), QKEY)))?;
            a.cq.arm(Notify::Any)?;
            a.gets(0..1)?;
            // The peer knows nothing of it, and goes on sending.
            b.send(1..2)?;
            b.ends(1, Status::RetryExceeded)?;
            a.cq.arm(Notify::Solicited)?;
            assert_eq!(a.qp.drain(&mut a.cq, drop)?.flushed, 15);
            Ok(())
        })?;
    }
    Ok(())
}
