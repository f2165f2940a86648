//! What a card keeps for a queue pair, and how its context becomes the engine's attributes.
//!
//! Both families keep the context in mlx4's layout.

use alloc::boxed::Box;

use bareverbs::{Lid, Mtu};

use super::card::{Casualty, Family};
use super::keys::Asker;
use super::layout::{self, MigrationState, OptionalMask, QpContext, ServiceType};
use crate::families::mellanox::states::Transition;
use crate::transport::{Address, Attributes, Global, Path};

pub(crate) struct Qp<F: Family> {
    /// Every attribute as the transitions so far have left it.
    pub(crate) context: Box<QpContext>,
    /// On an XRC receiver, the domain is that of the shared queue which the packet names.
    pub(crate) asker: Asker,
    pub(crate) send: Option<F::SendQueue>,
    pub(crate) receive: Option<F::ReceiveQueue>,
    /// On an XRC receiver, the shared queue that the packet names.
    pub(crate) srqn: Option<u32>,
}

impl<F: Family> Qp<F> {
    /// The completion queues that it holds on to. An XRC receiver completes on its shared queues'.
    pub(crate) fn cqs(&self) -> impl Iterator<Item = u32> + use<F> {
        let is_xrc = self.context.get(QpContext::SERVICE) == ServiceType::XRC;
        let send = self.send.is_some().then(|| self.context.get(QpContext::SEND_CQN));
        send.into_iter().chain((!is_xrc).then(|| self.context.get(QpContext::RECEIVE_CQN)))
    }

    /// The shared receive queue that it holds on to.
    pub(crate) fn fixed_srq(&self) -> Option<u32> {
        self.context.get(QpContext::HAS_SRQ).then(|| self.context.get(QpContext::SRQN).0)
    }

    pub(crate) fn depends_on(&self, casualty: Casualty) -> bool {
        match casualty {
            Casualty::Qp(qpn) => qpn == self.asker.qpn,
            Casualty::Cq(cqn) => self.cqs().any(|own| own == cqn),
            Casualty::Srq(srqn) => self.srqn == Some(srqn),
        }
    }
}

/// Whether a context is that of a queue pair for Ethernet frames.
pub(crate) fn carries_frames(context: &QpContext) -> bool {
    context.get(QpContext::SERVICE) == ServiceType::MLX
        && context.get(QpContext::PRIMARY_PATH).get(layout::Path::ETHERNET)
}

/// Moves a context to its alternate path.
pub(crate) fn migrate(context: &mut QpContext) {
    context.set(QpContext::PRIMARY_PATH, context.get(QpContext::ALTERNATE_PATH));
    context.set(QpContext::MIGRATION, MigrationState::MIGRATED);
}

fn has_alternate(context: &QpContext) -> bool {
    let loaded = context.get(QpContext::ALTERNATE_PATH).get(layout::Path::DLID) != Lid(0);
    // A context that spreads frames has its hash key there.
    loaded
        && !carries_frames(context)
        && context.get(QpContext::MIGRATION) != MigrationState::MIGRATED
}

/// The context after a transition, which takes only its own fields from `given`.
pub(crate) fn merge(
    mut context: QpContext,
    given: &QpContext,
    transition: &Transition,
    named: OptionalMask,
) -> QpContext {
    use {OptionalMask as M, QpContext as C, layout::Path as P};
    let takes = transition.takes(named);
    let (old_path, new_path) = (context.get(C::PRIMARY_PATH), given.get(C::PRIMARY_PATH));
    let mut path = if takes.get(M::PRIMARY_PATH) { new_path } else { old_path };
    for (attribute, field) in [
        (M::PKEY_INDEX, P::PKEY_INDEX),
        (M::ACK_TIMEOUT, P::ACK_TIMEOUT),
        (M::SCHEDULE_QUEUE, P::SCHEDULE),
    ] {
        path.set(field, if takes.get(attribute) { new_path } else { old_path }.get(field));
    }
    context.set(C::PRIMARY_PATH, path);
    macro_rules! take {
        ($($condition:expr => $($field:ident),+;)*) => {$(
            if $condition {
                $(context.set(C::$field, given.get(C::$field));)+
            }
        )*};
    }
    take! {
        transition.connects() => MTU, LOG_MAX_MESSAGE, REMOTE_QPN, RECEIVE_PSN, ROCE_MODE;
        transition.starts_sending() => SEND_PSN, UDP_PORT;
        takes.get(M::ALTERNATE_PATH) => ALTERNATE_PATH;
        takes.get(M::REMOTE_READ) => REMOTE_READ;
        takes.get(M::REMOTE_WRITE) => REMOTE_WRITE;
        takes.get(M::REMOTE_ATOMIC) => REMOTE_ATOMIC;
        takes.get(M::QKEY) => QKEY;
        takes.get(M::RNR_TIMER) => RNR_TIMER;
        takes.get(M::INITIATOR_DEPTH) => LOG_INITIATOR_DEPTH;
        takes.get(M::RESPONDER_DEPTH) => LOG_RESPONDER_DEPTH;
        takes.get(M::RETRY_COUNT) => RETRY_COUNT;
        takes.get(M::RNR_RETRY) => RNR_RETRY;
    }
    if takes.get(M::MIGRATION) {
        match given.get(C::MIGRATION) {
            MigrationState::MIGRATED if has_alternate(&context) => migrate(&mut context),
            // The handshake with the peer that arms a path is taken as done at once.
            MigrationState::REARM => context.set(C::MIGRATION, MigrationState::ARMED),
            state => context.set(C::MIGRATION, state),
        }
    }
    context
}

fn path(path: layout::Path) -> Path {
    use layout::Path as P;
    let global = path.get(P::HAS_GRH).then(|| Global {
        dgid: path.get(P::DGID),
        sgid_index: path.get(P::GID_INDEX),
        hop_limit: path.get(P::HOP_LIMIT),
        traffic_class: path.get(P::TRAFFIC_CLASS),
        flow_label: path.get(P::FLOW_LABEL),
    });
    let (dlid, path_bits, sl) = (path.get(P::DLID), path.get(P::PATH_BITS), path.get(P::SL));
    Path {
        port: path.get(P::PORT_INDEX) + 1,
        pkey_index: path.get(P::PKEY_INDEX).into(),
        ack_timeout: path.get(P::ACK_TIMEOUT),
        address: Address { dlid, path_bits, sl, global, ..Address::default() },
    }
}

/// `current` with everything that a context decides.
pub(crate) fn attributes(context: &QpContext, current: Attributes) -> Attributes {
    use QpContext as C;
    let is_connected = !matches!(context.get(C::SERVICE), ServiceType::UD | ServiceType::MLX);
    let longest = 1 << context.get(C::LOG_MAX_MESSAGE);
    Attributes {
        max_message: if is_connected { longest } else { current.max_message },
        path: path(context.get(C::PRIMARY_PATH)),
        alternate: has_alternate(context).then(|| path(context.get(C::ALTERNATE_PATH))),
        mtu: Mtu::from_code(context.get(C::MTU)).unwrap_or(current.mtu),
        remote_qpn: context.get(C::REMOTE_QPN),
        send_psn: context.get(C::SEND_PSN),
        recv_psn: context.get(C::RECEIVE_PSN),
        qkey: context.get(C::QKEY),
        remote_read: context.get(C::REMOTE_READ),
        remote_write: context.get(C::REMOTE_WRITE),
        remote_atomic: context.get(C::REMOTE_ATOMIC),
        max_reads_out: 1 << context.get(C::LOG_INITIATOR_DEPTH),
        max_reads_in: 1 << context.get(C::LOG_RESPONDER_DEPTH),
        retry_count: context.get(C::RETRY_COUNT),
        rnr_retry: context.get(C::RNR_RETRY),
        min_rnr_timer: context.get(C::RNR_TIMER),
        shared_receives: context.get(C::HAS_SRQ) || context.get(C::SERVICE) == ServiceType::XRC,
        ..current
    }
}
