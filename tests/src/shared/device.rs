//! What a device says about itself.

use crate::harness::prelude::*;

#[apply(case)]
fn an_active_port_describes_itself(bed: &Bed) -> Outcome {
    let (info, port) = (bed.a.info(), bed.a.port(bed.port)?);
    assert!(info.node_guid != Guid(0) && info.ports >= bed.port, "{info:?}");
    assert_eq!(port.state, PortState::Active);
    assert!(port.active_mtu <= port.max_mtu && port.lanes > 0 && port.lane_mbps > 0, "{port:?}");
    assert_eq!(port.lid != Lid(0), port.link_layer == LinkLayer::InfiniBand);
    assert_eq!(bed.a.pkey(bed.port, 0)? & 0x7fff, 0x7fff);
    let gid = bed.a.routable_gid(bed.port)?;
    assert_eq!(bed.a.gid(bed.port, gid.index)?, Some(gid));
    assert!(bed.a.gids(bed.port)?.any(|entry| entry == Ok(gid)) && gid.gid != Gid::default());
    Ok(())
}

#[apply(case)]
fn a_port_or_an_index_that_does_not_exist_is_refused_with_the_limit(bed: &Bed) -> Outcome {
    let (ports, port) = (bed.a.info().ports, bed.a.port(bed.port)?);
    assert_matches!(
        bed.a.port(0),
        Err(Error::TooSmall { what: Quantity::Port, asked: 0, limit: 1, .. })
    );
    assert_eq!(bed.a.port(ports + 1), Err(too_large(Quantity::Port, ports)));
    assert_eq!(bed.a.gid(bed.port, port.gids), Err(too_large(Quantity::GidIndex, port.gids - 1)));
    assert_eq!(
        bed.a.pkey(bed.port, port.pkeys),
        Err(too_large(Quantity::PkeyIndex, port.pkeys - 1))
    );
    Ok(())
}

#[apply(case)]
fn each_kind_of_object_is_either_offered_or_refused_by_name(bed: &Bed) -> Outcome {
    let mut a = Plan::reliable().end::<Safe>(bed, &bed.a)?;
    let mut memory = a.pd.expose(1, Access::REMOTE_READ)?;
    for (feature, outcome) in [
        (Features::UNRELIABLE, a.another(QpConfig::unreliable()).map(drop)),
        (Features::DATAGRAM, a.another(QpConfig::datagram(QKEY)).map(drop)),
        (Features::XRC, a.another(QpConfig::xrc()).map(drop)),
        (Features::XRC, bed.a.create_xrc_domain().map(drop)),
        (Features::SHARED_RECEIVE, a.pd.create_srq::<Reliable>(1).map(drop)),
        (Features::WINDOWS_TYPE_1, a.pd.create_window(WindowKind::Type1).map(drop)),
        (Features::WINDOWS_TYPE_2, a.pd.create_window(WindowKind::Type2).map(drop)),
        (Features::REREGISTER, memory.set_access(Access::REMOTE_WRITE)),
        (Features::CQ_RESIZE, a.cq.resize(200)),
    ] {
        let is_offered = bed.a.info().features.contains(feature);
        assert_eq!(outcome.err(), (!is_offered).then_some(Error::Unsupported(feature)));
    }
    Ok(())
}

#[apply(case)]
fn a_wait_for_an_event_that_does_not_come_ends(bed: &Bed) -> Outcome {
    let start = bed.a.clock().now();
    let refusal = std::iter::repeat_with(|| bed.a.wait_for_event(MOMENT)).find_map(Result::err);
    assert_matches!(refusal, Some(Error::Timeout { millis: 20, .. }));
    assert!(bed.a.clock().now() - start >= MOMENT);
    Ok(())
}
