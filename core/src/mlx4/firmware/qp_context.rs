//! Between a queue pair's attributes and its context in the card.

use super::plan::Plan;
use crate::backend::{Service, Transition};
use crate::mellanox::commands::Commands;
use crate::mellanox::pages::PageList;
use crate::mellanox::states::{self, log_depth};
use crate::mlx4::layout::{
    FIRST_QUEUE_UAR, MigrationState, NO_COUNTER, NOTIFY_DRAINED, Opcode, OptionalMask as Mask,
    Path as Route, QpContext as Context, QpMailbox, RESET_WITHOUT_MAILBOX, SCHEDULE_DEFAULT,
    SCHEDULE_QP0, SEGMENT_SIZE, STATIC_RATE_OFFSET, ServiceType,
};
use crate::mlx4::queues::QpMemory;
use crate::{Access, AlternatePath, Mtu, Path, QpAttributes, QpState, Qpn, Result, Srqn};

/// Log2 of the packets after which an acknowledgement is asked for.
const ACK_FREQUENCY: u8 = 8;
/// Log2 of the longest datagram that the card takes, with its headers, and the same on QP0 and QP1.
const LOG_DATAGRAM: u8 = 13;
const LOG_MANAGEMENT: u8 = 11;

/// What a queue pair is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    User(Service),
    /// QP0.
    Subnet,
    /// QP1.
    General,
}

/// What a queue pair keeps for life.
pub struct Fixed {
    pub role: Role,
    pub qpn: Qpn,
    pub pd: u32,
    pub send_cq: u32,
    pub recv_cq: u32,
    pub srq: Option<u32>,
    pub domain: u16,
}

pub fn reset(commands: &mut Commands, qpn: Qpn) -> Result<()> {
    commands.take_back(Opcode::TO_RST_QP.on(qpn.0).variant(RESET_WITHOUT_MAILBOX))
}

impl Fixed {
    /// Takes a step to any state but reset. The card reads only the fields that the step needs and
    /// those that the mask names.
    pub fn modify(
        &self,
        commands: &mut Commands,
        plan: &Plan,
        rings: (&QpMemory, &PageList),
        port: u8,
        step: &Transition<'_>,
    ) -> Result<()> {
        let (opcode, changes) = (states::opcode(step.from, step.to)?, step.changes);
        let (mut context, mut mask) = (Context::ZERO, Mask::ZERO);
        context.set(Context::STATE, states::encode(step.to));
        self.describe(&mut context, rings, step.from == QpState::Reset);
        if let Some(mtu) = changes.mtu {
            context.set(Context::MTU, mtu.code());
            context.set(Context::LOG_MAX_MESSAGE, plan.log_max_message);
        }
        self.set_paths(&mut context, &mut mask, plan, port, step);
        set_attributes(&mut context, &mut mask, step);

        let notify = if changes.notify_drained == Some(true) { NOTIFY_DRAINED } else { 0 };
        commands.stage(&mask.0);
        commands.put(QpMailbox::CONTEXT.offset(), &context.0);
        commands.order(commands.staged(opcode.on(self.qpn.0 | notify)))
    }

    fn is_connected(&self) -> bool {
        matches!(self.role, Role::User(service) if service != Service::Datagram)
    }

    fn describe(
        &self,
        context: &mut Context,
        (memory, list): (&QpMemory, &PageList),
        first_step: bool,
    ) {
        let (service, log_datagram) = match self.role {
            Role::User(Service::Reliable) => (ServiceType::RC, None),
            Role::User(Service::Unreliable) => (ServiceType::UC, None),
            Role::User(Service::XrcSend | Service::XrcReceive) => (ServiceType::XRC, None),
            Role::User(Service::Datagram) => (ServiceType::UD, Some(LOG_DATAGRAM)),
            Role::Subnet | Role::General => (ServiceType::MLX, Some(LOG_MANAGEMENT)),
        };
        context.set(Context::SERVICE, service);
        if let Some(log) = log_datagram {
            context.set(Context::MTU, Mtu::B4096.code());
            context.set(Context::LOG_MAX_MESSAGE, log);
        }
        context.set(Context::QPN, self.qpn);
        context.set(Context::PD, self.pd);
        context.set(Context::UAR, FIRST_QUEUE_UAR);
        context.set(Context::SEND_CQN, self.send_cq);
        context.set(Context::RECEIVE_CQN, self.recv_cq);
        context.set(Context::ACK_FREQUENCY, ACK_FREQUENCY);
        let log_segment = SEGMENT_SIZE.ilog2() as u8;
        context.set(Context::LOG_SQ_SIZE, memory.geometry.send.log_entries);
        context.set(Context::LOG_SQ_STRIDE, memory.geometry.send.log_stride - log_segment);
        if let Some(recv) = memory.geometry.recv {
            context.set(Context::LOG_RQ_SIZE, recv.log_entries);
            context.set(Context::LOG_RQ_STRIDE, recv.log_stride - log_segment);
        }
        if let Some(srq) = self.srq {
            context.set(Context::HAS_SRQ, true);
            context.set(Context::SRQN, Srqn(srq));
            context.set(Context::NO_CREDITS, true);
        }
        if first_step {
            context.set(Context::XRCD, self.domain);
            context.set(Context::RECORD, memory.record.as_ref().map_or(0, |record| record.bus().0));
            context.set(Context::LOG_PAGE_SIZE, list.log_page_size());
            context.set(Context::MTT_OFFSET, list.offset());
        }
    }

    fn set_paths(
        &self,
        context: &mut Context,
        mask: &mut Mask,
        plan: &Plan,
        port: u8,
        step: &Transition<'_>,
    ) {
        let changes = step.changes;
        let mut primary = Route::ZERO;
        if let Some(path) = &changes.path {
            primary = encode_path(plan, path, port);
            mask.set(Mask::PRIMARY_PATH, true);
            mask.set(Mask::SCHEDULE_QUEUE, true);
        } else if changes.port.is_some() && step.to == QpState::SendDrained {
            // The port shares its byte with the service level, which has to stay.
            let level = step.all.path.map_or(0, |path| path.service_level);
            primary = schedule(SCHEDULE_DEFAULT, port).with(Route::SL, level);
            mask.set(Mask::SCHEDULE_QUEUE, true);
        } else if step.to == QpState::ReadyToReceive {
            primary = schedule(
                if self.role == Role::Subnet { SCHEDULE_QP0 } else { SCHEDULE_DEFAULT },
                port,
            );
        }
        if step.to == QpState::ReadyToReceive {
            primary.set(Route::COUNTER, NO_COUNTER);
        }
        if let Some(index) = changes.pkey_index {
            primary.set(Route::PKEY_INDEX, index as u8);
            mask.set(Mask::PKEY_INDEX, true);
        }
        if let Some(timeout) = changes.timeout {
            primary.set(Route::ACK_TIMEOUT, timeout);
            mask.set(Mask::ACK_TIMEOUT, true);
        }
        context.set(Context::PRIMARY_PATH, primary);
        if let Some(AlternatePath { path, pkey_index: index, timeout }) = &changes.alternate_path {
            let route = encode_path(plan, path, path.port).with(Route::PKEY_INDEX, *index as u8);
            context.set(Context::ALTERNATE_PATH, route.with(Route::ACK_TIMEOUT, *timeout));
            mask.set(Mask::ALTERNATE_PATH, true);
        }
    }

    /// The state and attributes in a context. `port` is the one last set.
    pub fn decode(&self, context: &Context, port: u8) -> Result<(QpState, QpAttributes)> {
        let (state, primary) =
            (states::decode(context.get(Context::STATE))?, context.get(Context::PRIMARY_PATH));
        let path =
            Some(decode_path(&primary)).filter(|path| path.lid.0 != 0 || path.route.is_some());
        let mut found = QpAttributes::new()
            // A migration may have changed it since.
            .port(path.map_or(port, |path| path.port))
            .pkey_index(primary.get(Route::PKEY_INDEX).into())
            .send_psn(context.get(Context::SEND_PSN));
        if !self.is_connected() {
            return Ok((state, found.qkey(context.get(Context::QKEY))));
        }
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, context.get(Context::REMOTE_READ));
        access.set(Access::REMOTE_WRITE, context.get(Context::REMOTE_WRITE));
        access.set(Access::REMOTE_ATOMIC, context.get(Context::REMOTE_ATOMIC));
        found.access = Some(access);
        found.path = path;
        found.mtu = Mtu::from_code(context.get(Context::MTU));
        found.remote_qpn = Some(context.get(Context::REMOTE_QPN));
        found.recv_psn = Some(context.get(Context::RECEIVE_PSN));
        found.migration = Some(states::decode_migration(context.get(Context::MIGRATION)));
        let alternate = context.get(Context::ALTERNATE_PATH);
        let (index, timeout) =
            (alternate.get(Route::PKEY_INDEX).into(), alternate.get(Route::ACK_TIMEOUT));
        let alternate = AlternatePath::new(decode_path(&alternate), index, timeout);
        found.alternate_path = Some(alternate).filter(|alternate| alternate.path.lid.0 != 0);
        if self.role != Role::User(Service::Unreliable) {
            found.reads_in = Some(1 << context.get(Context::LOG_RESPONDER_DEPTH));
            found.reads_out = Some(1 << context.get(Context::LOG_INITIATOR_DEPTH));
            found.rnr_timer = Some(context.get(Context::RNR_TIMER));
            found.timeout = Some(primary.get(Route::ACK_TIMEOUT));
            found.retries = Some(context.get(Context::RETRY_COUNT));
            found.rnr_retries = Some(context.get(Context::RNR_RETRY));
        }
        Ok((state, found))
    }
}

fn set_attributes(context: &mut Context, mask: &mut Mask, step: &Transition<'_>) {
    let changes = step.changes;
    macro_rules! optional {
        ($($value:expr => $field:ident, $bit:ident;)*) => {$(
            if let Some(value) = $value {
                context.set(Context::$field, value);
                mask.set(Mask::$bit, true);
            }
        )*};
    }
    context.set(Context::MIGRATION, MigrationState::MIGRATED);
    optional! {
        changes.migration.map(states::encode_migration) => MIGRATION, MIGRATION;
        changes.qkey => QKEY, QKEY;
        changes.retries => RETRY_COUNT, RETRY_COUNT;
        changes.rnr_retries => RNR_RETRY, RNR_RETRY;
        changes.rnr_timer => RNR_TIMER, RNR_TIMER;
        changes.reads_out.map(log_depth) => LOG_INITIATOR_DEPTH, INITIATOR_DEPTH;
        changes.reads_in.map(log_depth) => LOG_RESPONDER_DEPTH, RESPONDER_DEPTH;
    }
    let access = states::remote_access(step);
    let allows = |right| access.map(|access| access.contains(right));
    optional! {
        allows(Access::REMOTE_READ) => REMOTE_READ, REMOTE_READ;
        allows(Access::REMOTE_WRITE) => REMOTE_WRITE, REMOTE_WRITE;
        allows(Access::REMOTE_ATOMIC) => REMOTE_ATOMIC, REMOTE_ATOMIC;
    }
    context.set(Context::REMOTE_QPN, changes.remote_qpn.unwrap_or_default());
    context.set(Context::SEND_PSN, changes.send_psn.unwrap_or_default());
    context.set(Context::RECEIVE_PSN, changes.recv_psn.unwrap_or_default());
}

fn schedule(queue: u8, port: u8) -> Route {
    Route::ZERO.with(Route::SCHEDULE, queue).with(Route::PORT_INDEX, port.wrapping_sub(1))
}

fn encode_path(plan: &Plan, path: &Path, port: u8) -> Route {
    let rate = plan.rate(path.rate);
    let mut route = schedule(SCHEDULE_DEFAULT, port)
        .with(Route::SL, path.service_level)
        .with(Route::DLID, path.lid)
        .with(Route::PATH_BITS, path.path_bits)
        .with(Route::STATIC_RATE, if rate == 0 { 0 } else { rate + STATIC_RATE_OFFSET });
    if let Some(global) = path.route {
        route.set(Route::HAS_GRH, true);
        route.set(Route::GID_INDEX, global.gid_index as u8);
        route.set(Route::HOP_LIMIT, global.hop_limit);
        route.set(Route::TRAFFIC_CLASS, global.traffic_class);
        route.set(Route::FLOW_LABEL, global.flow_label);
        route.set(Route::DGID, global.gid);
    }
    route
}

fn decode_path(route: &Route) -> Path {
    let mut path = Path::new(route.get(Route::PORT_INDEX) + 1, route.get(Route::DLID));
    path.service_level = route.get(Route::SL);
    path.path_bits = route.get(Route::PATH_BITS);
    path.rate = route.get(Route::STATIC_RATE).saturating_sub(STATIC_RATE_OFFSET);
    path.route = route.get(Route::HAS_GRH).then(|| crate::Route {
        gid: route.get(Route::DGID),
        gid_index: route.get(Route::GID_INDEX).into(),
        hop_limit: route.get(Route::HOP_LIMIT),
        traffic_class: route.get(Route::TRAFFIC_CLASS),
        flow_label: route.get(Route::FLOW_LABEL),
    });
    path
}
