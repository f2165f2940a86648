//! Extended reliable connections.

use crate::harness::prelude::*;

/// A sender, and a receiver that it is connected to. The far end's own queue pair is unused.
struct Link<L: Kit> {
    a: End<L, Xrc>,
    b: End<L, Xrc>,
    domain: XrcDomain,
    receiver: XrcReceiver,
}

impl<L: Kit> Link<L> {
    fn new(bed: &Bed) -> Result<Self> {
        let (a, b) = Plan::of(QpConfig::xrc().inline_bytes(16)).buffers(16, 5000).ends(bed)?;
        let domain = bed.b.create_xrc_domain()?;
        let receiver = domain.create_receiver(QpConfig::xrc().port(bed.port))?;
        join(&a.qp, &receiver).map(|()| Self { a, b, domain, receiver })
    }

    /// A shared queue with the receives `ids`.
    fn srq(&self, ids: std::ops::Range<u64>) -> Result<Srq<Xrc, L>> {
        let mut srq = self.b.pd.create_xrc_srq(&self.domain, &self.b.cq, 8)?;
        L::share(&mut srq, self.b.inboxes(ids))?;
        Ok(srq)
    }

    #[track_caller]
    fn send(&mut self, id: u64, srqn: Srqn, status: Status) -> Outcome {
        self.a.post(self.a.message(id).via(srqn))?;
        self.a.ends(id, status).map(drop)
    }
}

#[apply(case)]
fn each_message_goes_to_the_shared_queue_that_it_names<L: Kit>(bed: &Bed) -> Outcome {
    let mut link = Link::<L>::new(bed)?;
    let mut srqs = [link.srq(0..0)?, link.srq(0..0)?, link.srq(0..0)?];
    for first in (0..30).step_by(3) {
        for (id, srq) in (first..).zip(&mut srqs) {
            L::share(srq, link.b.inboxes(id..id + 1))?;
        }
        for id in [first + 2, first, first + 1] {
            link.send(id, srqs[id as usize % 3].number(), Status::Success)?;
            let got = link.b.ok(id)?;
            assert_eq!((got.qpn(), got.data), (link.receiver.qpn(), pattern(id, 24)));
        }
    }
    Ok(())
}

#[apply(case)]
fn writes_reads_and_atomics_use_the_domain_of_the_shared_queue<L: Kit>(bed: &Bed) -> Outcome {
    let mut link = Link::<L>::new(bed)?;
    let (srq, memory) = (link.srq(0..2)?, link.b.pd.expose(5008, Access::REMOTE)?);
    let (a, bytes) = (&mut link.a, pattern(1, 5000));
    let batch = [
        Request::write_with_immediate(a.data(&bytes), memory.remote(), 7),
        Request::read(a.room(1, &[5000]), memory.remote()).id(1),
        Request::fetch_add(a.room(2, &[8]), memory.remote().offset(5000), 3).id(2),
        Request::send_with_immediate(b"inline", 8).id(3),
    ];
    a.post_all(batch.map(|request| request.via(srq.number())).into())?;
    a.ok(0)?;
    assert_eq!((a.ok(1)?.data, a.ok(2)?.data, memory.load_u64(5000)?), (bytes, vec![0; 8], 3));
    let (written, sent) = (link.b.ok(0)?, link.b.ok(1)?);
    assert_eq!(
        (written.immediate(), sent.immediate(), &sent.data[..]),
        (Some(7), Some(8), &b"inline"[..])
    );
    Ok(())
}

#[apply(case)]
fn a_request_that_names_no_shared_queue_is_refused(bed: &Bed) -> Outcome {
    let mut a = Link::<Safe>::new(bed)?.a;
    assert!(a.post(a.message(0)).unwrap_err().to_string().contains("`via`"));
    let refused = a.post(a.message(0).via(Srqn(1 << 24))).unwrap_err();
    assert_eq!(refused.error, too_large(Quantity::QueueNumber, 0xff_ffffu32));
    Ok(())
}

#[apply(case)]
fn a_shared_queue_of_another_domain_is_out_of_reach(bed: &Bed) -> Outcome {
    let mut link = Link::<Safe>::new(bed)?;
    link.domain = bed.b.create_xrc_domain()?;
    let foreign = link.srq(0..1)?;
    link.send(0, foreign.number(), Status::RemoteInvalidRequest)?;
    link.b.quiet()
}

#[apply(case)]
fn a_receiver_lives_until_its_last_share_is_given_up(bed: &Bed) -> Outcome {
    let mut link = Link::<Safe>::new(bed)?;
    let (srq, qpn) = (link.srq(0..2)?, link.receiver.qpn());
    let second = link.domain.open_receiver(qpn)?;
    let (state, found) = second.query()?;
    assert_eq!(
        (second.qpn(), state, found.remote_qpn),
        (qpn, QpState::ReadyToSend, Some(link.a.qp.qpn()))
    );
    assert!(bed.b.create_xrc_domain()?.open_receiver(qpn).is_err());
    std::mem::replace(&mut link.receiver, second).close()?;
    link.receiver.modify(QpState::ReadyToSend, &none().rnr_timer(3))?;
    link.send(0, srq.number(), Status::Success)?;
    link.b.gets(0..1)?;
    link.receiver.close()?;
    assert!(link.domain.open_receiver(qpn).is_err());
    let domain = link.domain.close().unwrap_err().handle;
    srq.close(&mut link.b.cq)?;
    Ok(domain.close()?)
}

#[apply(case)]
fn completions_of_a_destroyed_shared_queue_harm_nothing<L: Kit>(bed: &Bed) -> Outcome {
    let mut link = Link::<L>::new(bed)?;
    let mut stays = link.srq(0..0)?;
    for closes in [false, true, false] {
        let goes = link.srq(10..13)?;
        L::share(&mut stays, link.b.inboxes(0..2))?;
        for id in 0..2 {
            link.send(10 + id, goes.number(), Status::Success)?;
            link.send(id, stays.number(), Status::Success)?;
        }
        if closes {
            goes.close(&mut link.b.cq)?
        } else {
            drop(goes)
        }
        link.b.gets(0..2)?;
    }
    link.b.quiet()
}

#[apply(case)]
fn an_xrc_shared_queue_raises_its_limit_event(bed: &Bed) -> Outcome {
    let mut link = Link::<Safe>::new(bed)?;
    let srq = link.srq(0..2)?;
    srq.set_limit(2)?;
    link.send(0, srq.number(), Status::Success)?;
    Ok(bed.event(&bed.b, Event::SrqLimit(srq.number()))?)
}

#[apply(case)]
fn a_send_to_an_empty_xrc_shared_queue_waits_for_a_receive(bed: &Bed) -> Outcome {
    let mut link = Link::<Safe>::new(bed)?;
    let mut srq = link.srq(0..0)?;
    link.a.post(link.a.message(0).via(srq.number()))?;
    link.a.quiet()?;
    srq.post_all(link.b.inboxes(0..1))?;
    link.a.ok(0)?;
    link.b.gets(0..1)
}

/// The pauses try to catch a card that runs in its own time in mid-message.
#[apply(case)]
fn an_xrc_shared_queue_keeps_its_receive_when_a_receiver_goes_in_mid_message(bed: &Bed) -> Outcome {
    const SIZE: usize = 4 << 20;
    let (mut a, mut b) = Plan::of(QpConfig::xrc()).ends::<Safe>(bed)?;
    let domain = bed.b.create_xrc_domain()?;
    let mut srq = b.pd.create_xrc_srq(&domain, &b.cq, 1)?;
    let (mut source, mut pool) = (a.pd.create_pool(1, SIZE)?, b.pd.create_pool(1, SIZE)?);
    for millis in [Some(0), Some(2), Some(10), None] {
        let receiver = domain.create_receiver(QpConfig::xrc().port(bed.port))?;
        join(&a.qp, &receiver)?;
        poll_for(&bed.b, MOMENT, || b.cq.poll())?;
        if let Ok(buf) = pool.take() {
            srq.post(0, buf)?;
        }
        let Some(millis) = millis else {
            a.post(Request::send(Gather::none()).via(srq.number()))?;
            b.ok(0)?;
            break;
        };
        a.post(Request::send(source.take()?).via(srq.number()))?;
        bed.a.clock().pause(Duration::from_millis(millis));
        a.qp.reset(&mut a.cq)?;
    }
    Ok(())
}
