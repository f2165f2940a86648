//! Between a queue pair's attributes and its context in the card.

use super::{Mlx4, Qp};
use crate::backend::{Service, Transition};
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::qp::Role;
use crate::families::mellanox::attributes::{Fields, RouteFields, fields_of};
use crate::families::mlx4::layout::{
    FIRST_QUEUE_UAR, FIRST_VLAN_INDEX, NO_COUNTER, OptionalMask as Mask, Path as Route,
    QpContext as Context, QpMailbox, RoceMode, SCHEDULE_DEFAULT, SCHEDULE_QP0, SEGMENT_SIZE,
    STATIC_RATE_OFFSET, ServiceType,
};
use crate::{GidKind, Lid, Mtu, Path, QpAttributes, QpState, Qpn, Result, Srqn};

/// Log2 of the packets after which an acknowledgement is asked for.
const ACK_FREQUENCY: u8 = 8;
/// Log2 of the longest datagram that the card takes, with its headers, and the same on QP0 and QP1.
const LOG_DATAGRAM: u8 = 13;
const LOG_MANAGEMENT: u8 = 11;

const FIELDS: Fields<Context, Route> = fields_of!(Context, Route);

pub fn stage(qp: &Qp, commands: &mut Commands, port: u8, step: &Transition<'_>) {
    let (card, mut context, mut mask) = (qp.mapped.card(), Context::ZERO, Mask::ZERO);
    describe(&mut context, qp, step.from == QpState::Reset);
    if step.changes.mtu.is_some() {
        context.set(Context::LOG_MAX_MESSAGE, card.plan.log_max_message);
    }
    if let Some(retries) = step.changes.rnr_retries {
        context.set(Context::RNR_RETRY, retries);
        mask.set(Mask::RNR_RETRY, true);
    }
    let routes = routes(&card.family, &mut mask, qp.role, port, step);
    FIELDS.write(&mut context, &mut mask, routes, step);
    if let Some((ports, _)) = card.roce(port) {
        on_ethernet(&mut context, &mut mask, (qp, port), ports.has_roce_v2, step);
    }
    commands.stage(&mask.0);
    commands.put(QpMailbox::CONTEXT.offset(), &context.0);
}

pub fn read(qp: &Qp, commands: &Commands) -> Result<(QpState, QpAttributes)> {
    let context: Context = commands.answer(QpMailbox::CONTEXT.offset());
    let paths = [Context::PRIMARY_PATH, Context::ALTERNATE_PATH].map(|field| {
        let route = context.get(field);
        let rate = route.get(Route::STATIC_RATE).saturating_sub(STATIC_RATE_OFFSET);
        let mut path = Path { rate, ..FIELDS.route.read(&route, route.get(Route::PORT_INDEX) + 1) };
        if let Some((_, roce)) = qp.mapped.card().roce(path.port).filter(|_| path.route.is_some()) {
            (path.service_level, path.mac) = (path.service_level >> 1, Some(route.get(Route::MAC)));
            path.vlan = route.get(Route::HAS_VLAN).then_some(roce.vlan);
        }
        path
    });
    FIELDS.read(&context, (qp.role.transport(), qp.port()), paths, context.get(Context::RNR_RETRY))
}

/// Adds what Linux's `_mlx4_set_path`, `__mlx4_ib_modify_qp` and `mlx4_en_fill_qp_context` do. The
/// port's MAC is the first of its table, so the path bits are zero.
#[inline(never)]
fn on_ethernet(
    context: &mut Context,
    mask: &mut Mask,
    (qp, port): (&Qp, u8),
    has_v2: bool,
    step: &Transition<'_>,
) {
    let (mut route, connects) =
        (context.get(Context::PRIMARY_PATH), step.to == QpState::ReadyToReceive);
    match (qp.role, &step.changes.path) {
        (Role::Frames, _) => {
            *mask = Mask::ZERO;
            context.set(Context::MTU, Context::MTU.max() as u8);
            context.set(Context::LOG_MAX_MESSAGE, Context::LOG_MAX_MESSAGE.max() as u8);
            context.set(Context::KEEP_VLAN, true);
            route.set(Route::SCHEDULE, SCHEDULE_DEFAULT);
            route.set(Route::PORT_INDEX, port - 1);
            route.set(Route::ETHERNET, true);
        }
        (Role::General, _) => route.set(Route::PRIORITY_OF_WQE, connects),
        (_, Some(path)) => {
            route.set(Route::ETHERNET, true);
            route.set(Route::MAC, path.mac.unwrap_or_default());
            route.set(Route::DLID, Lid(0));
            route.set(Route::PATH_BITS, 0);
            route.set(Route::SL, path.service_level << 1);
            route.set(Route::FORCE_PRIORITY, true);
            if path.vlan.is_some() {
                route.set(Route::HAS_VLAN, true);
                route.set(Route::FORCE_VLAN, true);
                route.set(Route::VLAN_INDEX, FIRST_VLAN_INDEX);
            }
            let kind = qp
                .mapped
                .card()
                .roce(port)
                .and_then(|(_, roce)| roce.gid(path.route?.gid_index))
                .map(|it| it.kind);
            if connects && kind == Some(GidKind::RoceV2) {
                context.set(Context::ROCE_MODE, RoceMode::V2);
            }
        }
        (Role::User(Service::Datagram), _) if connects => {
            route.set(Route::ETHERNET, true);
            route.set(Route::HAS_GRH, true);
            mask.set(Mask::PRIMARY_PATH, true);
        }
        _ => {}
    }
    if has_v2 && step.from == QpState::ReadyToReceive {
        context.set(Context::UDP_PORT, udp_port(qp.qpn(), step.all.remote_qpn.unwrap_or_default()));
    }
    context.set(Context::PRIMARY_PATH, route);
}

/// The source port that both ends of a connection come to (Linux, `mlx4_qp_roce_entropy`).
fn udp_port(own: Qpn, peer: Qpn) -> u16 {
    const DYNAMIC_PORTS: u16 = 0xc000;
    let mixed = if own == peer { own.0 } else { own.0 ^ peer.0 };
    (mixed ^ mixed >> u16::BITS) as u16 | DYNAMIC_PORTS
}

fn describe(context: &mut Context, qp: &Qp, first_step: bool) {
    let (memory, list, service) = (&qp.memory, &qp.mapped.pages.list, qp.role.service());
    context.set(Context::SERVICE, service);
    if !qp.role.is_connected() {
        let log = if service == ServiceType::UD { LOG_DATAGRAM } else { LOG_MANAGEMENT };
        context.set(Context::MTU, Mtu::B4096.code());
        context.set(Context::LOG_MAX_MESSAGE, log);
    }
    context.set(Context::QPN, qp.qpn());
    context.set(Context::PD, qp.pd);
    context.set(Context::UAR, FIRST_QUEUE_UAR);
    context.set(Context::SEND_CQN, qp.send_cq);
    context.set(Context::RECEIVE_CQN, qp.recv_cq);
    context.set(Context::ACK_FREQUENCY, ACK_FREQUENCY);
    let log_segment = SEGMENT_SIZE.ilog2() as u8;
    context.set(Context::LOG_SQ_SIZE, memory.geometry.send.log_entries);
    context.set(Context::LOG_SQ_STRIDE, memory.geometry.send.log_stride - log_segment);
    if let Some(recv) = memory.geometry.recv {
        context.set(Context::LOG_RQ_SIZE, recv.log_entries);
        context.set(Context::LOG_RQ_STRIDE, recv.log_stride - log_segment);
    }
    if let Some(srq) = qp.srq {
        context.set(Context::HAS_SRQ, true);
        context.set(Context::SRQN, Srqn(srq));
        context.set(Context::NO_CREDITS, true);
    }
    if first_step {
        context.set(Context::XRCD, qp.domain);
        context.set(Context::RECORD, memory.record.as_ref().map_or(0, |record| record.bus().0));
        context.set(Context::LOG_PAGE_SIZE, list.log_page_size());
        context.set(Context::MTT_OFFSET, list.offset());
    }
}

/// The primary and the alternate route, with their scheduling queues, ports and rates.
fn routes(mlx4: &Mlx4, mask: &mut Mask, role: Role, port: u8, step: &Transition<'_>) -> [Route; 2] {
    let schedule = |queue, port: u8| {
        Route::ZERO.with(Route::SCHEDULE, queue).with(Route::PORT_INDEX, port.wrapping_sub(1))
    };
    let paced = |path: &Path, port| {
        let rate = mlx4.rate(path.rate);
        let code = if rate == 0 { 0 } else { rate + STATIC_RATE_OFFSET };
        schedule(SCHEDULE_DEFAULT, port).with(Route::STATIC_RATE, code)
    };
    let mut primary = Route::ZERO;
    if let Some(path) = &step.changes.path {
        primary = paced(path, port);
        mask.set(Mask::SCHEDULE_QUEUE, true);
    } else if step.changes.port.is_some() && step.to == QpState::SendDrained {
        // The port shares its byte with the service level, which has to stay.
        let level = step.all.path.map_or(0, |path| path.service_level);
        primary = schedule(SCHEDULE_DEFAULT, port).with(Route::SL, level);
        mask.set(Mask::SCHEDULE_QUEUE, true);
    } else if step.to == QpState::ReadyToReceive {
        primary =
            schedule(if role == Role::Subnet { SCHEDULE_QP0 } else { SCHEDULE_DEFAULT }, port);
    }
    if step.to == QpState::ReadyToReceive {
        primary.set(Route::COUNTER, NO_COUNTER);
    }
    let alternate = step.changes.alternate_path.as_ref().map(|it| paced(&it.path, it.path.port));
    [primary, alternate.unwrap_or(Route::ZERO)]
}
