//! Between a queue pair's attributes and its context in the card. The fields that each command has
//! are those of Linux's `create_user_qp` and `__mlx5_ib_modify_qp`.

use super::card::{Card, Own};
use super::qp::{Qp, Role};
use super::survey::Survey;
use crate::backend::{QpSpec, Service, Transition};
use crate::driver::roce::Mac;
use crate::families::mellanox::attributes::{Fields, RouteFields, fields_of};
use crate::families::mlx5::layout::{
    Capabilities, MigrationState, NO_USER_INDEX, Opcode, OptionalMask as Mask, Path as Route,
    QpCommand, QpContext as Context, QpState as StateCode, ReceiveSource, SEGMENT_SIZE,
    ServiceType,
};
use crate::families::mlx5::queues::QpMemory;
use crate::families::mlx5::queues::address::{RATE_OFFSET, static_rate, udp_port};
use crate::{Gid, GidKind, Lid, Mtu, Path, QpAttributes, QpState, Result};

/// Log2 of the packets after which an acknowledgement is asked for.
const ACK_FREQUENCY: u8 = 8;
/// The [`Context::ATOMIC_MODE`] for InfiniBand's atomics, and the [`Context::CLOCK`] that every card has.
const INFINIBAND_ATOMICS: u8 = 1;
const DEFAULT_CLOCK: u8 = 1;

const FIELDS: Fields<Context, Route> = fields_of!(Context, Route);

/// What a queue pair keeps for life.
pub struct Fixed {
    role: Role,
    pd: u32,
    cqs: [u32; 2],
    srq: Option<u32>,
    /// For XRC, its domain.
    pub domain: u32,
}

impl Fixed {
    pub fn new(role: Role, spec: &QpSpec, own: Own) -> Self {
        let (pd, srq) = (spec.pd.number, spec.srq.map(|srq| srq.number));
        match spec.service {
            Service::XrcSend => Self {
                role,
                pd,
                cqs: [spec.send_cq.number, own.cq],
                ..Self::receiver(own.xrc_domain, own)
            },
            _ => Self { role, pd, cqs: [spec.send_cq.number, spec.recv_cq.number], srq, domain: 0 },
        }
    }

    pub fn receiver(domain: u32, own: Own) -> Self {
        let role = Role::User(Service::XrcReceive);
        Self { role, pd: own.pd, cqs: [own.cq; 2], srq: Some(own.xrc_srq), domain }
    }

    pub fn shares_receives(&self) -> bool {
        self.srq.is_some() && self.role != Role::User(Service::XrcSend)
    }

    fn transport(&self) -> Service {
        if let Role::User(service) = self.role { service } else { Service::Datagram }
    }

    /// What every command has.
    fn describe(&self, context: &mut Context) {
        let service = match self.role {
            Role::User(Service::Reliable) => ServiceType::RC,
            Role::User(Service::Unreliable) => ServiceType::UC,
            Role::User(Service::Datagram) => ServiceType::UD,
            Role::User(Service::XrcSend | Service::XrcReceive) => ServiceType::XRC,
            Role::Subnet => ServiceType::QP0,
            Role::General => ServiceType::QP1,
        };
        context.set(Context::SERVICE, service);
        context.set(Context::MIGRATION, MigrationState::MIGRATED);
        context.set(Context::PD, self.pd);
        context.set(Context::SEND_CQN, self.cqs[0]);
        context.set(Context::RECEIVE_CQN, self.cqs[1]);
    }

    /// The context of `CREATE_QP`, but for its page size. `rings` has the memory and the UAR.
    pub fn creation(&self, survey: &Survey, rings: Option<(&QpMemory, u32)>) -> Context {
        let mut context = Context::ZERO;
        self.describe(&mut context);
        context.set(Context::CLOCK, if survey.has_own_clock() { 0 } else { DEFAULT_CLOCK });
        if survey.caps.get(Capabilities::CQE_VERSION) != 0 {
            context.set(Context::USER_INDEX, NO_USER_INDEX);
        }
        context.set(Context::XRCD, self.domain);
        context.set(Context::SRQN, self.srq.unwrap_or(0));
        context.set(
            Context::RECEIVES,
            self.srq.map_or(ReceiveSource::NONE, |_| ReceiveSource::SHARED),
        );
        context.set(Context::NO_SQ, true);
        let Some((memory, uar)) = rings else { return context };
        context.set(Context::UAR, uar);
        context.set(Context::RECORD, memory.record.bus().0);
        if let Some(log) = memory.geometry.send.blocks.checked_ilog2() {
            context.set(Context::NO_SQ, false);
            context.set(Context::LOG_SQ_SIZE, log as u8);
        }
        if let Some(recv) = memory.geometry.recv {
            context.set(Context::RECEIVES, ReceiveSource::OWN);
            context.set(Context::LOG_RQ_SIZE, recv.log_entries);
            context.set(Context::LOG_RQ_STRIDE, recv.log_stride - SEGMENT_SIZE.ilog2() as u8);
        }
        context
    }
}

/// For a step's primary and alternate path on Ethernet: the next station, and the RoCE version.
pub type Ways = [Option<(Mac, GidKind)>; 2];

fn paths<'a>(step: &Transition<'a>) -> [Option<&'a Path>; 2] {
    [step.changes.path.as_ref(), step.changes.alternate_path.as_ref().map(|it| &it.path)]
}

/// Finds the next stations, which may take some seconds.
pub fn ways(card: &Card, step: &Transition<'_>) -> Result<Ways> {
    let mut ways = [None; 2];
    if !card.survey.is_ethernet() {
        return Ok(ways);
    }
    for (way, path) in ways.iter_mut().zip(&paths(step)) {
        if let Some((path, kind)) = path.map(|path| card.resolve(path)).transpose()? {
            *way = path.mac.map(|mac| (mac, kind));
        }
    }
    Ok(ways)
}

/// The command for a step, and the optional attributes that it takes (Linux, `opt_mask`).
fn command(from: QpState, to: QpState, service: Service) -> Result<(Opcode, u32)> {
    use QpState::*;
    const RELIABLE: u64 =
        Mask::REMOTE_READ.mask() | Mask::REMOTE_ATOMIC.mask() | Mask::RNR_TIMER.mask();
    const ANY: u64 = Mask::REMOTE_WRITE.mask() | Mask::QKEY.mask() | RELIABLE;
    const EARLY: u64 = ANY & !Mask::RNR_TIMER.mask() | Mask::PKEY_INDEX.mask();
    const LATE: u64 = ANY | Mask::ALTERNATE_PATH.mask() | Mask::MIGRATION.mask();
    let (opcode, optional) = match (from, to) {
        (Reset, Init) => (Opcode::RST2INIT_QP, 0),
        (Init, Init) => (Opcode::INIT2INIT_QP, EARLY | Mask::SCHEDULE_QUEUE.mask()),
        (Init, ReadyToReceive) => (Opcode::INIT2RTR_QP, EARLY | Mask::ALTERNATE_PATH.mask()),
        (ReadyToReceive, ReadyToSend) => (Opcode::RTR2RTS_QP, LATE),
        (ReadyToSend, ReadyToSend) => (Opcode::RTS2RTS_QP, LATE),
        (SendError, ReadyToSend) => (Opcode::SQERR2RTS_QP, ANY),
        _ => return Err(crate::Error::IllegalTransition { from, to }),
    };
    Ok((
        opcode,
        (optional & if service == Service::Unreliable { !RELIABLE } else { u64::MAX }) as u32,
    ))
}

/// The command for a step to any state but reset and error.
#[inline(never)]
pub fn step(
    qp: &Qp,
    fixed: &Fixed,
    step: &Transition<'_>,
    ways: &Ways,
) -> Result<(Opcode, QpCommand)> {
    let (opcode, optional) = command(step.from, step.to, fixed.transport())?;
    let (mut context, mut mask, changes) = (Context::ZERO, Mask::ZERO, step.changes);
    fixed.describe(&mut context);
    context.set(Context::ACK_FREQUENCY, ACK_FREQUENCY);
    context.set(Context::RNR_RETRY, changes.rnr_retries.unwrap_or(0));
    let most = qp.handle.card.survey.caps.get(Capabilities::LOG_MAX_MESSAGE);
    let (mtu, log_message) = match fixed.role {
        Role::Subnet | Role::General => (Mtu::B256.code(), Mtu::B256.bytes().ilog2() as u8),
        Role::User(Service::Datagram) => (Mtu::B4096.code(), Mtu::B4096.bytes().ilog2() as u8),
        Role::User(_) => (0, changes.mtu.map_or(0, |_| most)),
    };
    context.set(Context::MTU, mtu);
    context.set(Context::LOG_MAX_MESSAGE, log_message);
    if let (QpState::Reset, Some(memory)) = (step.from, &qp.memory) {
        context.set(Context::RECORD, memory.geometry.recv.map_or(0, |_| memory.record.bus().0));
    }

    let mut routes = [Route::ZERO; 2];
    for (route, path) in routes.iter_mut().zip(&paths(step)) {
        if let Some(path) = path {
            route.set(Route::PORT, path.port);
            route.set(Route::STATIC_RATE, static_rate(path.rate));
        }
    }
    if changes.port.is_some() || !matches!(fixed.role, Role::User(_)) {
        routes[0].set(Route::PORT, 1);
        mask.set(Mask::SCHEDULE_QUEUE, changes.port.is_some());
    }
    FIELDS.write(&mut context, &mut mask, routes, step);
    // The command says which state comes next.
    context.set(Context::STATE, StateCode::RESET);
    if context.get(Context::REMOTE_ATOMIC) {
        context.set(Context::ATOMIC_MODE, INFINIBAND_ATOMICS);
    }
    let flow = u64::from(qp.handle.number) * u64::from(step.all.remote_qpn.unwrap_or_default().0);
    for (&field, &way) in [Context::PRIMARY_PATH, Context::ALTERNATE_PATH].iter().zip(ways) {
        if let Some(way) = way {
            context.set(field, on_ethernet(context.get(field), way, flow));
        }
    }
    let mask = Mask((u32::from_be_bytes(mask.0) & optional).to_be_bytes());
    Ok((opcode, QpCommand::ZERO.with(QpCommand::OPTIONAL, mask).with(QpCommand::CONTEXT, context)))
}

/// Turns a route for InfiniBand into one for Ethernet. A connection with no flow label gets one from
/// the product of its two QPs' numbers, which is the same at both ends (`rdma_calc_flow_label`).
fn on_ethernet(route: Route, (mac, kind): (Mac, GidKind), mut flow: u64) -> Route {
    let ethernet = route
        .with(Route::HAS_GRH, false)
        .with(Route::DLID, Lid(0))
        .with(Route::PATH_BITS, 0)
        .with(Route::SL, 0)
        .with(Route::PRIORITY, route.get(Route::SL))
        .with(Route::MAC, mac);
    if kind != GidKind::RoceV2 {
        return ethernet;
    }
    flow ^= flow >> 20;
    flow ^= flow >> 40;
    let label = Some(route.get(Route::FLOW_LABEL)).filter(|&label| label != 0);
    let label = label.unwrap_or((flow & Route::FLOW_LABEL.max()) as u32);
    ethernet
        .with(Route::DSCP, route.get(Route::TRAFFIC_CLASS) >> 2)
        .with(Route::UDP_PORT, udp_port(label))
}

pub fn read(context: Context, fixed: &Fixed, is_ethernet: bool) -> Result<(QpState, QpAttributes)> {
    if context.get(Context::STATE) == StateCode::RESET {
        return Ok((QpState::Reset, QpAttributes::new()));
    }
    let paths = [Context::PRIMARY_PATH, Context::ALTERNATE_PATH].map(|field| {
        let mut route = context.get(field);
        let is_roce = is_ethernet && route.get(Route::DGID) != Gid::default();
        if is_roce {
            route = route.with(Route::HAS_GRH, true).with(Route::SL, route.get(Route::PRIORITY));
        }
        let rate = route.get(Route::STATIC_RATE).saturating_sub(RATE_OFFSET);
        Path { rate, mac: is_roce.then(|| route.get(Route::MAC)), ..FIELDS.route.read(&route, 1) }
    });
    FIELDS.read(&context, (fixed.transport(), 1), paths, context.get(Context::RNR_RETRY))
}
