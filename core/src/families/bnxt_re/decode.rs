//! The requests, entries and firmware messages of bnxt_re.

use super::layout::*;
use crate::decode::walk::{Catalog, Recipe, Walk, Walked, names, schemas};
use crate::layout::{ByteOrder, Layout, Schema};

pub(super) const CATALOG: Catalog = Catalog {
    order: ByteOrder::Little,
    recipes: &[
        Recipe::one("wqe", "a request of any work queue but a raw send queue", |walk| {
            work(walk, SendWqe::SCHEMA)
        }),
        Recipe::one("ud-wqe", "the same as wqe", |walk| work(walk, SendWqe::SCHEMA)),
        Recipe::one("recv-wqe", "the same as wqe", |walk| work(walk, SendWqe::SCHEMA)),
        Recipe::one("srq-wqe", "the same as wqe", |walk| work(walk, SendWqe::SCHEMA)),
        Recipe::one("raw-wqe", "a request that sends a whole Ethernet frame", |walk| {
            work(walk, RawSendWqe::SCHEMA)
        }),
        Recipe::one("cqe", "completions of 32 bytes each", completion).entries(Cqe::SIZE),
        Recipe::one("eqe", "notifications and events of 16 bytes each", event)
            .entries(RingEntry::SIZE),
        Recipe::of::<QpAnswer>("qp", "a queue pair's state, as QUERY_QP answers"),
        Recipe::of::<SrqAnswer>("srq", "a shared receive queue's state, as QUERY_SRQ answers"),
        Recipe::one("command", "a RoCE command", command),
        Recipe::one("answer", "a RoCE command's answer", answer),
        Recipe::one("request", "a firmware request (HWRM)", request),
        Recipe::one("reply", "a firmware request's reply", reply),
    ],
    ambiguous: &[("context", "say which context: qp or srq; the card shows no other")],
    layouts: &[schemas! {
        AggregationCompletion, AllocateFilter, AllocateKey, AllocateRing, AllocateStatistics,
        AllocateVnic, AnswerHeader, AsyncEvent, AtomicWqe, BackingStoreNeeds, BindWqe,
        BufferDescriptor, CommandEvent, CommandHeader, CommandProducer, CommandQueueSetup,
        CommandWrapper, CompactPaging, ConfigureBackingStore, ConfigureFunction, ConfigurePhy,
        ConfigureVnic, CqErrorEvent, Cqe, CqeTrailer, CreateAh, CreateCq, CreateQp, CreateSrq,
        DatagramCqe, DeallocateKey, Doorbell, FastRegisterWqe, FilterReply, FrameCompletion,
        FrameDetails, FreeFilter, FreeRing, FunctionCapabilities, FunctionEvent, FunctionRequest,
        FunctionSettings, IdCommand, IdReply, IdRequest, InitializeFirmware, InvalidateWqe,
        LongPsnEntry, LongVersion, ModifyQp, MsnEntry, Notification, PageEntry, Paging,
        PhyCapabilities, PhyState, PortQueues, PsnEntry, QpAccess, QpAnswer, QpChanges,
        QpErrorEvent, RawCqe, RawSendWqe, RdmaWqe, ReceiveCqe, ReceiveWqe, RegionAccess,
        RegisterDriver, RegisterRegion, ReplyHeader, RequestDone, RequestHeader, ResetRequest,
        ResizeCq, ResourceLimits, RingEntry, RoceErrorCounters, RoceLimits, SendCqe, SendWqe,
        SetGid, SetReceiveMask, Sge, ShortRequest, SrqAnswer, Statistics, TerminalCqe,
        TransmitCompletion, TransmitOptions, VersionReply, VersionRequest, VnicCapabilities,
        WqeControl,
    }],
};

/// A request. `send` is the header that the queue's sends have.
fn work(walk: &mut Walk<'_, '_>, send: &'static Schema) -> Walked {
    use WqeOpcode as O;
    let control: WqeControl = walk.peek()?;
    let slots = usize::from(control.get(WqeControl::SIZE_SLOTS));
    let (header, slots) = match control.get(WqeControl::OPCODE) {
        O::SEND | O::SEND_IMMEDIATE | O::SEND_INVALIDATE => (send, slots),
        O::WRITE | O::WRITE_IMMEDIATE | O::READ => (RdmaWqe::SCHEMA, slots),
        O::RECEIVE => (ReceiveWqe::SCHEMA, slots),
        O::COMPARE_SWAP | O::FETCH_ADD => (AtomicWqe::SCHEMA, HEADER_SLOTS + 1),
        O::LOCAL_INVALIDATE => return walk.take::<InvalidateWqe>(),
        O::FAST_REGISTER => {
            return walk.take_without::<FastRegisterWqe>(names!(WqeControl: SIZE_SLOTS));
        }
        O::BIND => return walk.take_without::<BindWqe>(names!(WqeControl: SIZE_SLOTS)),
        _ => return walk.take::<WqeControl>(),
    };
    // Every header that may have inline data has its length in the same place.
    let length = walk.peek::<SendWqe>().map_or(0, |it| it.get(SendWqe::LENGTH) as usize);
    walk.expect("a request with that opcode and SIZE_SLOTS", slots * SLOT_SIZE)?;
    walk.part(header, &[])?;
    if control.get(WqeControl::INLINE) {
        walk.raw("inline data", length.min(walk.left()))?;
        return walk.raw("padding", walk.left());
    }
    (0..walk.left() / Sge::SIZE).try_for_each(|_| walk.take::<Sge>())
}

fn completion(walk: &mut Walk<'_, '_>) -> Walked {
    use CqeTrailer as T;
    let other = names!(T: SEND_STATUS, RECEIVE_STATUS, FROM_SRQ, HAS_IMMEDIATE, INVALIDATED,
        IS_WRITE, NETWORK, HAS_VLAN, TAG, SOURCE_QPN_HIGH, PAYLOAD_OFFSET);
    match walk.peek::<Cqe>()?.get(Cqe::TRAILER).get(T::KIND) {
        CqeKind::SEND => walk.take_without::<SendCqe>(names!(T: RESIZE_TOGGLE, RECEIVE_STATUS,
            FROM_SRQ, HAS_IMMEDIATE, INVALIDATED, IS_WRITE, NETWORK, HAS_VLAN, TAG,
            SOURCE_QPN_HIGH, PAYLOAD_OFFSET)),
        CqeKind::RECEIVE => walk.take_without::<ReceiveCqe>(
            names!(T: RESIZE_TOGGLE, SEND_STATUS, NETWORK, HAS_VLAN, SOURCE_QPN_HIGH, PAYLOAD_OFFSET),
        ),
        CqeKind::DATAGRAM => walk.take_without::<DatagramCqe>(
            names!(T: RESIZE_TOGGLE, SEND_STATUS, INVALIDATED, IS_WRITE, PAYLOAD_OFFSET),
        ),
        CqeKind::RAW => walk.take_without::<RawCqe>(names!(T: RESIZE_TOGGLE, SEND_STATUS,
            HAS_IMMEDIATE, INVALIDATED, IS_WRITE, NETWORK, SOURCE_QPN_HIGH)),
        CqeKind::TERMINAL => walk.take_without::<TerminalCqe>(other),
        _ => walk.take_without::<Cqe>(other),
    }
}

pub(super) fn event(walk: &mut Walk<'_, '_>) -> Walked {
    use CommandEvent as C;
    let entry: C = walk.peek()?;
    match (entry.get(C::KIND), entry.get(C::OPCODE)) {
        (EntryKind::COMMAND, Opcode::QP_ERROR) => walk.take::<QpErrorEvent>(),
        (EntryKind::COMMAND, Opcode::CQ_ERROR) => walk.take::<CqErrorEvent>(),
        (EntryKind::COMMAND, Opcode::QUERY_VERSION) => {
            walk.take_without::<C>(names!(C: ID, NOTIFICATIONS))
        }
        (EntryKind::COMMAND, _) => walk.take_without::<C>(names!(C: FIRMWARE, INTERFACE)),
        (EntryKind::CQ | EntryKind::SRQ, _) => walk.take::<Notification>(),
        (EntryKind::REQUEST_DONE, _) => walk.take::<RequestDone>(),
        (EntryKind::ASYNC_EVENT, _) => walk.take::<AsyncEvent>(),
        (EntryKind::FUNCTION, _) => walk.take::<FunctionEvent>(),
        (EntryKind::TRANSMITTED, _) => walk.take::<TransmitCompletion>(),
        (EntryKind::RECEIVED, _) => walk.take::<FrameCompletion>(),
        (EntryKind::AGGREGATED, _) => walk.take::<AggregationCompletion>(),
        _ => walk.take::<RingEntry>(),
    }
}

pub(super) fn command(walk: &mut Walk<'_, '_>) -> Walked {
    use Opcode as O;
    if walk.peek::<CommandWrapper>()?.get(CommandWrapper::SIGNATURE) == WRAPPER_SIGNATURE {
        walk.take::<CommandWrapper>()?;
    }
    let layout = match walk.peek::<CommandHeader>()?.get(CommandHeader::OPCODE) {
        O::CREATE_QP => CreateQp::SCHEMA,
        O::MODIFY_QP => ModifyQp::SCHEMA,
        O::CREATE_SRQ => CreateSrq::SCHEMA,
        O::CREATE_CQ => CreateCq::SCHEMA,
        O::RESIZE_CQ => ResizeCq::SCHEMA,
        O::ALLOCATE_MRW => AllocateKey::SCHEMA,
        O::DEALLOCATE_KEY => DeallocateKey::SCHEMA,
        O::REGISTER_MR => RegisterRegion::SCHEMA,
        O::ADD_GID | O::MODIFY_GID => SetGid::SCHEMA,
        O::CREATE_AH => CreateAh::SCHEMA,
        O::INITIALIZE_FW => InitializeFirmware::SCHEMA,
        O::DESTROY_QP | O::QUERY_QP | O::DESTROY_SRQ | O::QUERY_SRQ | O::DESTROY_CQ => {
            IdCommand::SCHEMA
        }
        O::DEREGISTER_MR | O::DELETE_GID | O::DESTROY_AH | O::QUERY_ROCE_STATS => IdCommand::SCHEMA,
        _ => CommandHeader::SCHEMA,
    };
    walk.part(layout, &[])
}

pub(super) fn answer(walk: &mut Walk<'_, '_>) -> Walked {
    match walk.peek::<AnswerHeader>()?.get(AnswerHeader::OPCODE) {
        Opcode::QUERY_QP => walk.take::<QpAnswer>(),
        Opcode::QUERY_SRQ => walk.take::<SrqAnswer>(),
        Opcode::QUERY_FUNC => walk.take::<RoceLimits>(),
        Opcode::QUERY_ROCE_STATS => walk.take::<RoceErrorCounters>(),
        _ => walk.take::<AnswerHeader>(),
    }
}

/// The layouts of a request and of its reply.
fn exchange(kind: RequestKind) -> [&'static Schema; 2] {
    use RequestKind as K;
    fn of<Q: Layout, A: Layout>() -> [&'static Schema; 2] {
        [Q::SCHEMA, A::SCHEMA]
    }
    match kind {
        K::VER_GET => of::<VersionRequest, VersionReply>(),
        K::FUNC_RESET => of::<ResetRequest, ReplyHeader>(),
        K::FUNC_QCAPS => of::<FunctionRequest, FunctionCapabilities>(),
        K::FUNC_QCFG => of::<FunctionRequest, FunctionSettings>(),
        K::FUNC_CFG => of::<ConfigureFunction, ReplyHeader>(),
        K::FUNC_DRV_RGTR => of::<RegisterDriver, ReplyHeader>(),
        K::FUNC_RESOURCE_QCAPS => of::<FunctionRequest, ResourceLimits>(),
        K::FUNC_BACKING_STORE_QCAPS => of::<RequestHeader, BackingStoreNeeds>(),
        K::FUNC_BACKING_STORE_CFG => of::<ConfigureBackingStore, ReplyHeader>(),
        K::PORT_PHY_CFG => of::<ConfigurePhy, ReplyHeader>(),
        K::PORT_PHY_QCFG => of::<IdRequest, PhyState>(),
        K::PORT_PHY_QCAPS => of::<IdRequest, PhyCapabilities>(),
        K::QUEUE_QPORTCFG => of::<IdRequest, PortQueues>(),
        K::VNIC_ALLOC => of::<AllocateVnic, IdReply>(),
        K::VNIC_CFG => of::<ConfigureVnic, ReplyHeader>(),
        K::VNIC_QCAPS => of::<IdRequest, VnicCapabilities>(),
        K::VNIC_RSS_COS_LB_CTX_ALLOC => of::<RequestHeader, IdReply>(),
        K::RING_ALLOC => of::<AllocateRing, IdReply>(),
        K::RING_FREE => of::<FreeRing, ReplyHeader>(),
        K::CFA_L2_FILTER_ALLOC => of::<AllocateFilter, FilterReply>(),
        K::CFA_L2_FILTER_FREE => of::<FreeFilter, ReplyHeader>(),
        K::CFA_L2_SET_RX_MASK => of::<SetReceiveMask, ReplyHeader>(),
        K::STAT_CTX_ALLOC => of::<AllocateStatistics, IdReply>(),
        K::FUNC_DRV_UNRGTR | K::VNIC_FREE | K::VNIC_RSS_COS_LB_CTX_FREE | K::STAT_CTX_FREE => {
            of::<IdRequest, ReplyHeader>()
        }
        _ => of::<RequestHeader, ReplyHeader>(),
    }
}

pub(super) fn request(walk: &mut Walk<'_, '_>) -> Walked {
    if walk.peek::<ShortRequest>()?.get(ShortRequest::SIGNATURE) == SHORT_SIGNATURE {
        return walk.take::<ShortRequest>();
    }
    walk.part(exchange(walk.peek::<RequestHeader>()?.get(RequestHeader::KIND))[0], &[])
}

/// A refusal has only its header, and so for us has a reply that older firmware ends early.
pub(super) fn reply(walk: &mut Walk<'_, '_>) -> Walked {
    let header: ReplyHeader = walk.peek()?;
    let (length, [_, layout]) =
        (header.get(ReplyHeader::LENGTH).into(), exchange(header.get(ReplyHeader::KIND)));
    walk.expect("a reply with that LENGTH", length)?;
    let is_whole = header.get(ReplyHeader::STATUS) == RequestStatus::OK && length >= layout.size;
    walk.part(if is_whole { layout } else { ReplyHeader::SCHEMA }, &[])
}

#[cfg(all(test, feature = "alloc"))]
mod tests {
    use crate::Family;
    use crate::decode::tests::lines;

    #[test]
    fn a_bnxt_re_request_has_the_header_of_its_opcode() {
        let read = "06010300 00000000 10000000 00000000 00100000 00000000 07020000 00000000 \
                    00200000 00000000 05010000 10000000";
        assert_eq!(
            lines(Family::BnxtRe, "wqe", read).unwrap(),
            [
                "RdmaWqe CONTROL={ OPCODE=READ SIGNALED SIZE_SLOTS=3 } LENGTH=0x10 \
                 REMOTE_ADDRESS=0x1000 RKEY=0x207",
                "Sge ADDRESS=0x2000 LKEY=0x105 LENGTH=0x10",
            ]
        );
    }
}
