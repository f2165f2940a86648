//! What posting and polling write to a card's registers.

use bareverbs_model::{Fault, When};

use crate::harness::prelude::*;

#[apply(case)]
fn a_batch_rings_one_doorbell_and_a_poll_at_most_one<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<L>()?;
    let (posted, stores) = lab.watches[1].stores(|| b.recv(0..16));
    posted?;
    assert!(stores.len() <= 1, "{stores:?}");
    let (posted, stores) = lab.watches[0].stores(|| a.send(0..16));
    posted?;
    assert_eq!(stores.len(), 1, "{stores:?}");
    let (polled, stores) = lab.watches[0].stores(|| a.ok(0));
    polled?;
    assert!(stores.len() <= 1, "{stores:?}");
    b.gets(0..16)
}

#[apply(case)]
fn a_request_that_is_refused_and_an_empty_poll_touch_no_register<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, _b) = lab.pair::<L>()?;
    let ((), stores) = lab.watches[0].stores(|| {
        assert!(a.post_all(vec![Request::send(&[0; 4096])]).is_err() && a.send(0..0).is_ok());
        assert!(matches!(a.cq.poll(), Ok(None)));
    });
    assert_eq!(stores, []);
    Ok(())
}

#[apply(case)]
fn a_pushed_request_is_ascending_stores_of_one_width_and_no_doorbell<L: Kit>(lab: &Lab) -> Outcome {
    let config = QpConfig::reliable().inline_bytes(90).low_latency(true);
    let (mut a, mut b) = Plan::of(config).connect::<L>(lab)?;
    let mut starts = Vec::new();
    for id in 0..3 {
        b.recv(id..id + 1)?;
        let (posted, stores) =
            lab.watches[0].stores(|| a.post(Request::send(&pattern(id, 90)[..])));
        posted?;
        assert_eq!(b.ok(id)?.data, pattern(id, 90));
        let (start, width) = (stores[0].offset, stores[0].width);
        let bytes = if lab.row.pushes { 128 } else { width };
        let expected = (start..start + bytes).step_by(width).map(|offset| (offset, width));
        assert!(stores.iter().map(|store| (store.offset, store.width)).eq(expected), "{stores:?}");
        starts.push(start);
    }
    assert_eq!(
        (starts[0] != starts[1], starts[0]),
        (lab.row.pushes, starts[2]),
        "two halves, in turn"
    );
    Ok(())
}

#[apply(case)]
fn queue_pairs_beyond_the_cards_push_registers_ring_the_doorbell(lab: &Lab) -> Outcome {
    let config = QpConfig::reliable().depth(1).inline_bytes(8).low_latency(true);
    let (mut a, b) = Plan::of(config).ends::<Safe>(lab)?;
    let (target, mut kept) = (b.pd.expose(40, Access::REMOTE_WRITE)?, Vec::new());
    for index in 0..40 {
        let (mut near, far) = (a.another(config)?, b.another(config)?);
        join(&near, &far)?;
        near.post_send(Request::write(&[1], target.remote().offset(index)))?;
        a.ok(0)?;
        kept.push(near);
    }
    assert_eq!(contents(&target), [1; 40]);
    Ok(())
}

/// The lab also checks that the card does not blame the next doorbell on the driver.
#[apply(case)]
fn a_request_that_the_card_could_not_fetch_does_not_pass_for_a_success(lab: &Lab) -> Outcome {
    for nth in 1..=3 {
        let (mut a, _b) = lab.pair::<Safe>()?;
        lab.cards[0].inject(Fault::Dma, When::Nth(nth));
        a.send(0..1)?;
        a.send(1..2)?;
        assert_eq!(lab.cards[0].faults_fired(), nth);
        // The peer has no receive, so neither can have succeeded.
        let Drained { succeeded, flushed, cause, .. } = a.qp.drain(&mut a.cq, drop)?;
        assert_eq!((succeeded, flushed + u32::from(cause.is_some())), (0, 2), "access {nth}");
    }
    Ok(())
}
