//! Messages that are longer than a port allows.

use bareverbs::mlx4::layout::QueryDevice;

use super::profiles::open_edited;
use crate::harness::prelude::*;

/// The region is far shorter, so a card that took the length would report its protection.
#[apply(case)]
fn a_raw_message_past_the_ports_longest_fails_for_its_length(lab: &Lab) -> Outcome {
    let (mut a, b) = lab.pair::<Raw>()?;
    let (region, target) = (a.pd.allocate(8, Access::empty())?, b.pd.expose(8, Access::REMOTE)?);
    let len = lab.a.port(lab.port)?.max_message_bytes + 4;
    match a.post(Request::write(raw::Sge { len, ..region.sge(0, 8)? }, target.remote())) {
        Ok(()) => _ = a.ends(0, Status::LocalLength)?,
        Err(refused) => assert!(len > i32::MAX as u32, "{refused}"),
    }
    Ok(())
}

/// Only mlx4's firmware reports the figure, so only there can a test make it small. The verbs
/// check it alike for all.
#[apply(case)]
fn a_safe_message_past_the_ports_longest_is_refused_by_name(lab: &Lab) -> Outcome {
    let shorten = |caps: &mut QueryDevice| caps.set(QueryDevice::LOG_MAX_MESSAGE, 12);
    let card = bareverbs_model::Model::Mlx4.into();
    let device = open_edited(lab, card, Profile::small(), "QUERY_DEV_CAP", shorten)??;
    let most = device.wait_until_active(1, PATIENCE)?.max_message_bytes as usize;
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(32)?);
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
    qp.connect(&qp.endpoint()?)?;
    let target = pd.expose(2 * most, Access::REMOTE_WRITE)?;
    let (mut long, mut short) = (pd.create_pool(1, most + 1)?, pd.create_pool(2, most)?);
    // The long buffer comes twice, since it must be as checked after a turn in its pool.
    for is_chain in [false, true, false] {
        let buf = if is_chain { short.take()?.chain(short.take_with(b"x")?) } else { long.take()? };
        let refused = qp.post_send(Request::write(buf, target.remote())).unwrap_err();
        assert_eq!(refused.error, too_large(Quantity::MessageBytes, most as u64));
    }
    qp.post_send(Request::write(long.take_with(&pattern(1, most))?, target.remote()))?;
    cq.wait(PATIENCE)?.check()?;
    assert_eq!(contents(&target)[..most], pattern(1, most));
    Ok(())
}
