//! Failures of requests, queues and whole cards, and the interrupts that tell of them.

use bareverbs_model::{Card, Fault, When};

use crate::harness::prelude::*;
use crate::shared::datagrams;

#[apply(case)]
fn each_failure_that_a_card_reports_keeps_its_meaning(lab: &Lab) -> Outcome {
    for status in [
        Status::LocalLength,
        Status::LocalOperation,
        Status::LocalProtection,
        Status::WindowBind,
        Status::BadResponse,
        Status::RemoteInvalidRequest,
        Status::RemoteAccess,
        Status::RemoteOperation,
        Status::RetryExceeded,
        Status::RnrRetryExceeded,
        Status::General,
    ] {
        let (mut a, _b) = lab.pair::<Safe>()?;
        lab.cards[0].inject(Fault::SendStatus(status), When::Nth(1));
        a.send(0..2)?;
        a.ends(0, status)?;
        a.ends(1, Status::Flushed)?;
    }
    Ok(())
}

#[apply(case)]
fn a_datagram_queue_whose_send_failed_goes_on_receiving_and_can_be_started_again(
    lab: &Lab,
) -> Outcome {
    let (mut a, mut b) =
        (datagrams::ready::<Safe>(lab, &lab.a)?, datagrams::ready::<Safe>(lab, &lab.b)?);
    let (out, back) = (datagrams::address(&a, &b.qp)?, datagrams::address(&b, &a.qp)?);
    let (to_a, to_b) = (back.to(a.qp.qpn(), QKEY), out.to(b.qp.qpn(), QKEY));
    a.recv(7..8)?;
    b.recv(7..8)?;
    lab.cards[0].inject(Fault::SendStatus(Status::LocalProtection), When::Nth(1));
    a.post_all((0..2).map(|id| Request::datagram(b"lost", to_b).id(id)).collect())?;
    a.ends(0, Status::LocalProtection)?;
    if !Habits::of(&lab.a).has_send_error_state {
        assert_eq!(a.qp.state()?, QpState::Error);
        assert_eq!(a.qp.drain(&mut a.cq, drop)?.flushed, 2);
        return Ok(());
    }
    a.ends(1, Status::Flushed)?;
    assert_eq!(a.qp.state()?, QpState::SendError);
    b.post(Request::datagram(b"in", to_a))?;
    b.ok(0)?;
    assert_eq!(a.ok(7)?.data, b"in");
    a.qp.modify(QpState::ReadyToSend, &none())?;
    a.post(Request::datagram(b"out", to_b))?;
    assert_eq!(b.ok(7)?.data, b"out");
    Ok(())
}

#[apply(case)]
fn the_first_packet_at_a_queue_pair_that_only_receives_raises_one_event(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
    let peer = a.qp.endpoint()?;
    let receiving = none().path(b.qp.path_to(&peer)?).mtu(peer.mtu).remote_qpn(peer.qpn);
    b.qp.modify(QpState::ReadyToReceive, &receiving.recv_psn(peer.psn).reads_in(1).rnr_timer(1))?;
    a.qp.connect(&b.qp.endpoint()?)?;
    a.talks_to(&mut b, 0..3)?;
    let count = lab.count(&lab.b, Event::Qp(b.qp.qpn(), QpEvent::Established))?;
    assert_eq!(count, usize::from(Habits::of(&lab.b).reports_established));
    Ok(())
}

#[apply(case)]
fn an_overrun_fails_the_queue_pair_and_its_buffers_still_come_back(lab: &Lab) -> Outcome {
    let (mut a, b) = lab.pair::<Safe>()?;
    let (target, spare) = (b.pd.expose(1, Access::REMOTE_WRITE)?, a.spare_buffers());
    lab.cards[0].inject(Fault::CqOverrun, When::Nth(2));
    a.post_apart((0..3).map(|id| Request::write(a.data(b"x"), target.remote()).id(id)).collect())?;
    lab.event(&lab.a, Event::CqError(a.cq.number()))?;
    lab.event(&lab.a, Event::Qp(a.qp.qpn(), QpEvent::Fatal))?;
    assert_eq!(a.cq.wait(PATIENCE)?.success()?.id(), 0);
    assert_eq!(a.cq.wait(PATIENCE).err(), Some(Error::CqOverrun));
    assert_eq!(a.qp.drain(&mut a.cq, drop)?.flushed, 2);
    assert_eq!(a.spare_buffers(), spare);
    Ok(())
}

#[apply(case)]
fn a_card_that_fails_or_is_pulled_out_under_traffic_ends_each_wait_and_returns_each_buffer(
    lab: &Lab,
) -> Outcome {
    for end in [Card::fail, Card::remove] {
        lab.again(lab.row.profile, |lab| {
            let (mut a, mut b) = lab.pair::<Safe>()?;
            let spare = a.spare_buffers();
            b.recv(0..1)?;
            a.recv(10..12)?;
            a.send(0..3)?;
            b.gets(0..1)?;
            end(&lab.cards[0]);
            lab.event(&lab.a, Event::DeviceFatal)?;
            assert_eq!(a.cq.wait(PATIENCE)?.success()?.id(), 0);
            assert_eq!(a.cq.wait(PATIENCE).err(), Some(Error::DeviceGone));
            assert_eq!(lab.a.create_cq(1).err(), Some(Error::DeviceGone));
            a.send(3..4)?;
            assert_eq!(a.qp.drain(&mut a.cq, drop)?.flushed, 5);
            assert_eq!((a.spare_buffers(), lab.a.next_event()), (spare, Err(Error::DeviceGone)));
            a.qp.close(&mut a.cq)?;
            Ok(a.cq.close()?)
        })?;
    }
    Ok(())
}

#[apply(case)]
fn a_wait_outlasts_interrupts_that_are_lost_or_have_no_cause(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Safe>()?;
    lab.cards[1].interrupt();
    assert!(matches!(b.cq.wait(MOMENT), Err(Error::Timeout { .. })));
    lab.cards[1].inject(Fault::LostInterrupt, When::Always);
    // The send is waiting to be tried again, so it lands while the receiver sleeps.
    a.send(0..1)?;
    b.recv(0..1)?;
    b.cq.arm(Notify::Any)?;
    b.cq.wait_for_event(Duration::from_secs(1))?;
    b.gets(0..1)
}
