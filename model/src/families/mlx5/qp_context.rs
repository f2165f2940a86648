//! How a step changes a queue pair's context, and how that becomes the engine's attributes.

use bareverbs::layout::{Field, Value};
use bareverbs::{Gid, Lid, Mtu};

use super::layout::{
    MigrationState, OptionalMask as M, Path as P, QpCommand, QpContext as C, ReceiveSource,
    ServiceType,
};
use super::{Chip, PORT};
use crate::families::mellanox::states::Transition;
use crate::transport::{Address, Attributes, Global, Path, State};

/// Copies the fields from `given`, if the step `takes` them.
fn copy<T: Value>(into: &mut C, given: &C, takes: bool, fields: &[Field<C, T>]) {
    fields.iter().filter(|_| takes).for_each(|&field| into.set(field, given.get(field)));
}

fn has_alternate(context: &C) -> bool {
    context.get(C::ALTERNATE_PATH).get(P::DLID) != Lid(0)
        && context.get(C::MIGRATION) != MigrationState::MIGRATED
}

/// The context on its alternate path.
pub(super) fn migrated(context: C) -> C {
    context
        .with(C::PRIMARY_PATH, context.get(C::ALTERNATE_PATH))
        .with(C::MIGRATION, MigrationState::MIGRATED)
}

/// The context after a step, which takes only its own fields from the command.
pub(super) fn merge(mut context: C, command: &QpCommand, step: &Transition) -> C {
    let (given, mask) =
        (&command.get(QpCommand::CONTEXT), step.takes(command.get(QpCommand::OPTIONAL)));
    let starts = step.from == Some(State::Reset);
    if starts {
        let blank = C::ZERO.with(C::MIGRATION, MigrationState::MIGRATED);
        copy(&mut context, &blank, true, &[C::PRIMARY_PATH, C::ALTERNATE_PATH]);
        copy(&mut context, &blank, true, &[C::MIGRATION]);
    }
    let early = |bit| starts || mask.get(bit);
    let (old, new) = (context.get(C::PRIMARY_PATH), given.get(C::PRIMARY_PATH));
    let mut path = if mask.get(M::PRIMARY_PATH) { new } else { old };
    path.set(P::PKEY_INDEX, if early(M::PKEY_INDEX) { new } else { old }.get(P::PKEY_INDEX));
    path.set(P::ACK_TIMEOUT, if mask.get(M::ACK_TIMEOUT) { new } else { old }.get(P::ACK_TIMEOUT));
    // A step to RTR names a port only if it has a path.
    path.set(P::PORT, if starts || new.get(P::PORT) != 0 { new } else { old }.get(P::PORT));
    context.set(C::PRIMARY_PATH, path);

    let it = &mut context;
    copy(it, given, starts, &[C::PD]);
    copy(it, given, early(M::QKEY), &[C::QKEY]);
    for (bit, right) in [
        (M::REMOTE_READ, C::REMOTE_READ),
        (M::REMOTE_WRITE, C::REMOTE_WRITE),
        (M::REMOTE_ATOMIC, C::REMOTE_ATOMIC),
    ] {
        copy(it, given, early(bit), &[right]);
    }
    copy(it, given, early(M::REMOTE_ATOMIC), &[C::ATOMIC_MODE]);
    copy(it, given, step.connects(), &[C::MTU, C::LOG_MAX_MESSAGE, C::LOG_RESPONDER_DEPTH]);
    copy(it, given, step.connects(), &[C::REMOTE_QPN]);
    copy(it, given, step.connects(), &[C::RECEIVE_PSN]);
    copy(it, given, step.starts_sending(), &[C::LOG_INITIATOR_DEPTH, C::RETRY_COUNT, C::RNR_RETRY]);
    copy(it, given, step.starts_sending(), &[C::SEND_PSN]);
    copy(it, given, mask.get(M::RNR_TIMER), &[C::RNR_TIMER]);
    copy(it, given, mask.get(M::ALTERNATE_PATH), &[C::ALTERNATE_PATH]);
    match given.get(C::MIGRATION) {
        _ if !mask.get(M::MIGRATION) => context,
        MigrationState::MIGRATED if has_alternate(&context) => migrated(context),
        // The handshake with the peer that arms a path is taken as done at once.
        MigrationState::REARM => context.with(C::MIGRATION, MigrationState::ARMED),
        state => context.with(C::MIGRATION, state),
    }
}

impl Chip {
    fn path(&self, path: P) -> Path {
        let (dgid, sgid_index) = (path.get(P::DGID), path.get(P::GID_INDEX));
        let [hop_limit, traffic_class] = [P::HOP_LIMIT, P::TRAFFIC_CLASS].map(|it| path.get(it));
        let is_routed =
            if self.is_ethernet { dgid != Gid::default() } else { path.get(P::HAS_GRH) };
        let global = Global {
            dgid,
            sgid_index,
            hop_limit,
            traffic_class,
            flow_label: path.get(P::FLOW_LABEL),
        };
        let address = Address {
            dlid: path.get(P::DLID),
            path_bits: path.get(P::PATH_BITS),
            sl: path.get(if self.is_ethernet { P::PRIORITY } else { P::SL }),
            global: is_routed.then_some(global),
            mac: path.get(P::MAC),
            vlan: self.objects.ethernet.vlan(sgid_index),
        };
        Path {
            port: PORT,
            pkey_index: path.get(P::PKEY_INDEX),
            ack_timeout: path.get(P::ACK_TIMEOUT),
            address,
        }
    }

    /// `current` with everything that a context decides.
    pub(super) fn attributes(&self, context: &C, mut current: Attributes) -> Attributes {
        if matches!(context.get(C::SERVICE), ServiceType::RC | ServiceType::UC | ServiceType::XRC) {
            current.max_message = 1 << context.get(C::LOG_MAX_MESSAGE);
        }
        let [max_reads_out, max_reads_in] =
            [C::LOG_INITIATOR_DEPTH, C::LOG_RESPONDER_DEPTH].map(|it| 1 << context.get(it));
        let [retry_count, rnr_retry, min_rnr_timer] =
            [C::RETRY_COUNT, C::RNR_RETRY, C::RNR_TIMER].map(|it| context.get(it));
        Attributes {
            path: self.path(context.get(C::PRIMARY_PATH)),
            alternate: has_alternate(context).then(|| self.path(context.get(C::ALTERNATE_PATH))),
            mtu: Mtu::from_code(context.get(C::MTU)).unwrap_or(current.mtu),
            shared_receives: context.get(C::RECEIVES) == ReceiveSource::SHARED,
            block_multicast_loopback: context.get(C::BLOCK_LOOPBACK),
            remote_atomic: context.get(C::REMOTE_ATOMIC) && context.get(C::ATOMIC_MODE) != 0,
            remote_read: context.get(C::REMOTE_READ),
            remote_write: context.get(C::REMOTE_WRITE),
            remote_qpn: context.get(C::REMOTE_QPN),
            recv_psn: context.get(C::RECEIVE_PSN),
            send_psn: context.get(C::SEND_PSN),
            qkey: context.get(C::QKEY),
            max_reads_out,
            max_reads_in,
            retry_count,
            rnr_retry,
            min_rnr_timer,
            ..current
        }
    }
}
