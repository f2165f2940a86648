//! A queue pair's context, to and from the layout in which both families keep it.

use bareverbs::layout::Field;
use bareverbs::mthca::layout::{Path, QpContext};

use crate::families::hcr::layout::Path as KeptPath;
pub(super) use crate::families::hcr::layout::QpContext as Kept;

/// Two flags that only mlx4 has lend their places to two that only mthca has.
pub(super) const SEND_READS: Field<Kept, bool> = Kept::FAST_REGISTER;
pub(super) const SEND_ATOMICS: Field<Kept, bool> = Kept::INLINE_RECEIVE;

/// Declares two functions that copy the fields which both layouts have, one for each direction.
macro_rules! alike {
    ($keep:ident, $restore:ident, $Own:ident, $Kept:ident: $($field:ident)+) => {
        fn $keep(own: &$Own) -> $Kept {
            $Kept::ZERO$(.with($Kept::$field, own.get($Own::$field)))+
        }

        fn $restore(own: $Own, kept: &$Kept) -> $Own {
            own$(.with($Own::$field, kept.get($Kept::$field)))+
        }
    };
}

alike! {
    keep_route, restore_route, Path, KeptPath:
    PKEY_INDEX HAS_GRH PATH_BITS DLID ACK_TIMEOUT GID_INDEX STATIC_RATE HOP_LIMIT SL TRAFFIC_CLASS
    FLOW_LABEL DGID
}

alike! {
    keep_fields, restore_fields, QpContext, Kept:
    STATE SERVICE MIGRATION PD MTU LOG_MAX_MESSAGE UAR QPN REMOTE_QPN LOG_INITIATOR_DEPTH RETRY_COUNT
    SEND_PSN LOG_RESPONDER_DEPTH REMOTE_READ REMOTE_WRITE REMOTE_ATOMIC RNR_TIMER RECEIVE_PSN QKEY
    HAS_SRQ SRQN
}

/// All but the completion queues, which are kept by their index.
pub(super) fn keep(own: &QpContext) -> Kept {
    let path = |path: Path| {
        keep_route(&path).with(KeptPath::PORT_INDEX, path.get(Path::PORT).saturating_sub(1))
    };
    let primary = own.get(QpContext::PRIMARY_PATH);
    keep_fields(own)
        .with(Kept::PRIMARY_PATH, path(primary))
        .with(Kept::ALTERNATE_PATH, path(own.get(QpContext::ALTERNATE_PATH)))
        .with(Kept::RNR_RETRY, primary.get(Path::RNR_RETRY))
        .with(SEND_READS, own.get(QpContext::SEND_READS))
        .with(SEND_ATOMICS, own.get(QpContext::SEND_ATOMICS))
}

/// `own`, with all that has changed since it was kept.
pub(super) fn restore(own: QpContext, kept: &Kept) -> QpContext {
    let path = |path: KeptPath| {
        restore_route(Path::ZERO, &path)
            .with(Path::PORT, path.get(KeptPath::PORT_INDEX) + 1)
            .with(Path::RNR_RETRY, kept.get(Kept::RNR_RETRY))
    };
    restore_fields(own, kept)
        .with(QpContext::PRIMARY_PATH, path(kept.get(Kept::PRIMARY_PATH)))
        .with(QpContext::ALTERNATE_PATH, path(kept.get(Kept::ALTERNATE_PATH)))
        .with(QpContext::SEND_READS, kept.get(SEND_READS))
        .with(QpContext::SEND_ATOMICS, kept.get(SEND_ATOMICS))
}
