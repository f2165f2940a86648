//! Between a queue pair's attributes and its context in the card.

use super::addresses::{decode_rate, encode_rate};
use super::plan::{LOG_MAX_MESSAGE, rdb_address};
use super::queues::{index, log_segments};
use super::{Card, Qp};
use crate::backend::{Service, Transition};
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::qp::Role;
use crate::families::mellanox::attributes::{Fields, RouteFields, fields_of};
use crate::families::mthca::layout::{
    OptionalMask as Mask, Path as Route, QpContext as Context, QpMailbox, Variant,
};
use crate::{Attribute, Error, Mtu, Path, QpAttributes, QpState, Result, Srqn};

/// Log2 of the packets after which an acknowledgement is asked for, and of those in flight.
const ACK_FREQUENCY: u8 = 10;
const FLIGHT_LIMIT: u8 = 9;
/// The scheduling queue that Linux gives its users' reliable connections.
const SCHEDULE_RELIABLE: u8 = 2;
const MAX_MTU: Mtu = Mtu::B2048;

const FIELDS: Fields<Context, Route> = fields_of!(Context, Route);

pub fn stage(qp: &Qp, commands: &mut Commands, port: u8, step: &Transition<'_>) -> Result<()> {
    let card = qp.mapped.card();
    let (changes, mut mask, mut context) = (step.changes, Mask::ZERO, describe(card, qp));
    if let Some(mtu) = changes.mtu {
        let (attribute, asked, limit) = (Attribute::Mtu, mtu.bytes(), MAX_MTU.bytes());
        if asked > limit {
            return Err(Error::AttributeTooLarge { attribute, asked, limit });
        }
        context.set(Context::LOG_MAX_MESSAGE, LOG_MAX_MESSAGE);
    }
    if changes.reads_out.is_some_and(|depth| depth != 0) {
        context.set(Context::SEND_READS, true);
        context.set(Context::SEND_ATOMICS, true);
    }
    if qp.role == Role::User(Service::Reliable) && step.to == QpState::ReadyToReceive {
        let field = match card.family.variant() {
            Variant::Tavor => Context::TAVOR_SCHEDULE,
            Variant::Arbel => Context::ARBEL_SCHEDULE,
        };
        context.set(field, SCHEDULE_RELIABLE);
        mask.set(Mask::SCHEDULE_QUEUE, true);
    }

    let [mut primary, mut alternate] = [Route::ZERO; 2];
    if !matches!(qp.role, Role::User(_)) {
        primary.set(Route::PORT, port);
    } else if let Some(port) = changes.port {
        primary.set(Route::PORT, port);
        mask.set(Mask::PORT, true);
    }
    if let Some(path) = &changes.path {
        primary.set(Route::STATIC_RATE, encode_rate(card, commands, port, path.rate)?);
    }
    if let Some(Path { port, rate, .. }) = changes.alternate_path.map(|other| other.path) {
        alternate.set(Route::PORT, port);
        alternate.set(Route::STATIC_RATE, encode_rate(card, commands, port, rate)?);
    }
    if let Some(retries) = changes.rnr_retries {
        primary.set(Route::RNR_RETRY, retries);
        alternate.set(Route::RNR_RETRY, retries);
        mask.set(Mask::PRIMARY_RNR_RETRY, true);
        mask.set(Mask::RNR_RETRY, true);
    }
    FIELDS.write(&mut context, &mut mask, [primary, alternate], step);
    commands.stage(&mask.0);
    commands.put(QpMailbox::CONTEXT.offset(), &context.0);
    Ok(())
}

pub fn read(qp: &Qp, commands: &mut Commands) -> Result<(QpState, QpAttributes)> {
    let context: Context = commands.answer(QpMailbox::CONTEXT.offset());
    let mut path = |field| {
        let route: Route = context.get(field);
        let port = route.get(Route::PORT);
        let rate = decode_rate(qp.mapped.card(), commands, port, route.get(Route::STATIC_RATE))?;
        Ok::<_, Error>(Path { rate, ..FIELDS.route.read(&route, port) })
    };
    let paths = [path(Context::PRIMARY_PATH)?, path(Context::ALTERNATE_PATH)?];
    let rnr_retries = context.get(Context::PRIMARY_PATH).get(Route::RNR_RETRY);
    FIELDS.read(&context, (qp.role.transport(), qp.port()), paths, rnr_retries)
}

/// What every step repeats.
fn describe(card: &Card, qp: &Qp) -> Context {
    let mut context = Context::ZERO;
    context.set(Context::SERVICE, qp.role.service());
    context.set(Context::DESCRIPTOR_EVENTS, true);
    if !qp.role.is_connected() {
        context.set(Context::MTU, MAX_MTU.code());
        context.set(Context::LOG_MAX_MESSAGE, MAX_MTU.bytes().ilog2() as u8);
    }
    context.set(Context::UAR, card.family.figures.uar);
    context.set(Context::QPN, qp.qpn());
    context.set(Context::PD, qp.pd);
    context.set(Context::WQE_LKEY, qp.mapped.key());
    context.set(Context::ACK_FREQUENCY, ACK_FREQUENCY);
    context.set(Context::FLIGHT_LIMIT, FLIGHT_LIMIT);
    context.set(Context::SEND_WRITES, true);
    context.set(Context::SIGNAL_RECEIVES, true);
    context.set(Context::SEND_CQN, qp.send_cq);
    context.set(Context::RECEIVE_CQN, qp.recv_cq);
    context.set(Context::RDB_ADDRESS, rdb_address(&card.plan, qp.qpn().0));
    if let Some(srq) = qp.srq {
        context.set(Context::HAS_SRQ, true);
        context.set(Context::SRQN, Srqn(srq));
        context.set(Context::NO_CREDITS, true);
    }
    if card.family.variant() == Variant::Arbel {
        let (send, recv) = (qp.memory.geometry.send, qp.memory.geometry.recv);
        let log = |entries: u32| entries.checked_ilog2().unwrap_or(0) as u8;
        context.set(Context::LOG_SQ_SIZE, log(send.entries));
        context.set(Context::LOG_SQ_STRIDE, log_segments(send.log_stride));
        context.set(Context::LOG_RQ_SIZE, log(recv.entries));
        context.set(Context::LOG_RQ_STRIDE, log_segments(recv.log_stride));
        context.set(Context::SEND_OFFSET, send.offset as u32);
        context.set(Context::SEND_RECORD, index(&qp.memory.send_record));
        context.set(Context::RECEIVE_RECORD, index(&qp.memory.recv_record));
    }
    context
}
