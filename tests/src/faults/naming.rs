//! An event names only the object that raised it, although its number is given out again at once.

use bareverbs_model::{Fault, When};

use crate::harness::prelude::*;
use crate::shared::datagrams;

/// The events that wait at `device`.
fn waiting(device: &Device) -> Result<Vec<Event>> {
    std::iter::from_fn(|| device.next_event().transpose()).collect()
}

/// Runs `body` twice: the driver has read the event from the card before its object goes, or has not.
fn read_or_not(device: &Device, body: impl Fn(&dyn Fn() -> Result<()>) -> Outcome) -> Outcome {
    body(&|| device.service())?;
    body(&|| Ok(()))
}

#[apply(case)]
fn the_failure_of_a_closed_qp_does_not_name_the_next(lab: &Lab) -> Outcome {
    read_or_not(&lab.b, |read| {
        let (mut a, mut b) = lab.pair::<Safe>()?;
        let readonly = b.pd.expose(1, Access::REMOTE_READ)?;
        a.post(Request::write(a.data(b"x"), readonly.remote()))?;
        a.ends(0, Status::RemoteAccess)?;
        read()?;
        b.qp.close(&mut b.cq)?;
        let _next = b.pd.create_qp(&b.cq, &b.cq, QpConfig::reliable())?;
        assert_eq!(waiting(&lab.b)?, []);
        Ok(())
    })
}

/// On Mellanox cards, only a datagram QP has just the number of the one before it.
#[apply(case)]
fn the_last_receive_of_a_closed_qp_goes_with_it_and_leaves_anothers(lab: &Lab) -> Outcome {
    read_or_not(&lab.b, |read| {
        let mut b = datagrams::ready::<Safe>(lab, &lab.b)?;
        let srq = b.pd.create_srq(1)?;
        let sharer = |b: &End<Safe, Datagram>| b.sharing(&srq, QpConfig::datagram(QKEY));
        let (closed, kept) = (sharer(&b)?, sharer(&b)?);
        for qp in [&closed, &kept] {
            qp.activate()?;
            qp.modify(QpState::Error, &none())?;
        }
        b.quiet()?;
        read()?;
        closed.close(&mut b.cq)?;
        let _next = sharer(&b)?;
        assert_eq!(waiting(&lab.b)?, [Event::Qp(kept.qpn(), QpEvent::LastReceive)]);
        Ok(())
    })
}

#[apply(case)]
fn the_overrun_of_a_closed_cq_does_not_name_the_next(lab: &Lab) -> Outcome {
    read_or_not(&lab.a, |read| {
        let (mut a, b) = lab.pair::<Safe>()?;
        let target = b.pd.expose(1, Access::REMOTE_WRITE)?;
        lab.cards[0].inject(Fault::CqOverrun, When::Nth(1));
        a.post(Request::write(a.data(b"x"), target.remote()))?;
        a.quiet()?;
        read()?;
        a.qp.close(&mut a.cq)?;
        a.cq.close()?;
        let mut next = lab.a.create_cq(1)?;
        assert_eq!((waiting(&lab.a)?, next.take_event()), (vec![], Ok(false)));
        Ok(())
    })
}

#[apply(case)]
fn the_limit_of_a_closed_srq_does_not_name_the_next(lab: &Lab) -> Outcome {
    read_or_not(&lab.b, |read| {
        let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
        let mut srq = b.pd.create_srq(4)?;
        let far = b.sharing(&srq, QpConfig::reliable())?;
        join(&a.qp, &far)?;
        srq.post_all(b.inboxes(0..2))?;
        srq.set_limit(2)?;
        a.send(0..1)?;
        b.gets(0..1)?;
        read()?;
        far.close(&mut b.cq)?;
        srq.close()?;
        let _next = b.pd.create_srq::<Reliable>(4)?;
        assert_eq!(waiting(&lab.b)?, []);
        Ok(())
    })
}

#[apply(case)]
fn each_failure_of_a_qp_that_shares_its_receives_raises_one_last_receive(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
    let (srq, readonly) = (b.pd.create_srq(1)?, b.pd.expose(1, Access::REMOTE_READ)?);
    b.qp = b.sharing(&srq, QpConfig::reliable())?;
    for _ in 0..2 {
        join(&a.qp, &b.qp)?;
        a.post(Request::write(a.data(b"x"), readonly.remote()))?;
        a.ends(0, Status::RemoteAccess)?;
        a.qp.reset(&mut a.cq)?;
        b.qp.reset(&mut b.cq)?;
        assert_eq!(lab.count(&lab.b, Event::Qp(b.qp.qpn(), QpEvent::LastReceive))?, 1);
    }
    Ok(())
}
