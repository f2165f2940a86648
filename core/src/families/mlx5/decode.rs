//! The requests, entries, contexts and commands of mlx5.

use super::layout::*;
use crate::decode::walk::{Catalog, Recipe, Walk, Walked, names, schemas};
use crate::families::mellanox::decode::{SEGMENTS, gather, operands, scatter, segments};
use crate::layout::{ByteOrder, Layout, Schema};

pub(super) const CATALOG: Catalog = Catalog {
    order: ByteOrder::Big,
    recipes: &[
        Recipe::one("wqe", "a send queue's request, on RC or UC", |walk| request(walk, |_| Ok(()))),
        Recipe::one("xrc-wqe", "a send queue's request, on XRC", |walk| {
            request(walk, whole::<XrcSegment>)
        }),
        Recipe::one("ud-wqe", "a send queue's request, on UD, QP0 or QP1", |walk| {
            request(walk, whole::<DatagramSegment>)
        }),
        Recipe::one("recv-wqe", "a receive queue's request", scatter),
        Recipe::one("srq-wqe", "a shared receive queue's request", |walk| {
            walk.take::<SrqLinkSegment>().and_then(|()| scatter(walk))
        }),
        Recipe::one("cqe", "completions of 64 bytes each", completion).entries(64),
        Recipe::one("cqe128", "completions of 128 bytes each", |walk| {
            walk.raw("the first half", Cqe::SIZE).and_then(|()| completion(walk))
        })
        .entries(128),
        Recipe::one("eqe", "events of 64 bytes each", event).entries(64),
        Recipe::one("command", "a firmware command", command),
        Recipe::of::<QpContext>("qp", "a queue pair's context"),
        Recipe::of::<CqContext>("cq", "a completion queue's context"),
        Recipe::of::<EqContext>("eq", "an event queue's context"),
        Recipe::of::<KeyContext>("mkey", "a memory key's context"),
    ],
    ambiguous: &[("context", "say which context: qp, cq, eq or mkey")],
    layouts: &[
        SEGMENTS,
        schemas! {
            AdapterReply, AtomicCapabilities, Capabilities, CommandHead, CommandQueue, CommandSlot,
            ControlSegment, CqContext, CqDoorbell, CqRecord, Cqe, CreateCq, CreateEq, CreateKey,
            CreateQueue, CreateTir, CreateTis, CreateXrcSrq, DatagramSegment, EqContext, EqDoorbell,
            Eqe, EthernetCapabilities, EthernetPort, EthernetPortReply, EthernetSegment,
            FlowCapabilities, FlowCommand, FlowEntry, FlowGroup, GidReply, GroupCommand, Health,
            InfinibandPort, InitHca, IssiReply, KeyContext, MadCommand, MailboxBlock,
            ModifyEthernetPort, Path, PkeyReply, PortMtu, PortSpeed, PortStatus, QpCommand,
            QpContext, QueueRecord, QueueTable, ReplyHead, RoceCapabilities, SetRoceAddress,
            SrqLinkSegment, StationEntry, UmrSegment, Versions, WorkQueueContext, XrcSegment,
            XrcSrqContext,
        },
    ],
};

/// Takes a segment, if the request's own size leaves room for it.
fn whole<L: Layout>(walk: &mut Walk<'_, '_>) -> Walked {
    segments(walk, L::SIZE, |walk| walk.take::<L>())
}

/// `address` takes what the transport puts first in a request that sends something.
pub(super) fn request(walk: &mut Walk<'_, '_>, address: fn(&mut Walk<'_, '_>) -> Walked) -> Walked {
    use SendOpcode as O;
    let control: ControlSegment = walk.peek()?;
    let size = usize::from(control.get(ControlSegment::SIZE_UNITS)) * SEGMENT_SIZE;
    walk.expect("a request with that SIZE_UNITS", size)?;
    walk.take::<ControlSegment>()?;
    let opcode = control.get(ControlSegment::OPCODE);
    let operand_segments = match opcode {
        O::UMR => {
            whole::<UmrSegment>(walk)?;
            whole::<KeyContext>(walk)?;
            return gather(walk);
        }
        O::SEND | O::SEND_IMMEDIATE | O::SEND_INVALIDATE => 0,
        O::WRITE | O::WRITE_IMMEDIATE | O::READ => 1,
        O::COMPARE_SWAP | O::FETCH_ADD => 2,
        _ => return walk.raw("the request's other segments", walk.left()),
    };
    address(walk)?;
    segments(walk, operand_segments * SEGMENT_SIZE, |walk| operands(walk, opcode))?;
    gather(walk)
}

fn completion(walk: &mut Walk<'_, '_>) -> Walked {
    let hidden = match walk.peek::<Cqe>()?.get(Cqe::OPCODE) {
        CqeOpcode::SEND_ERROR => names!(Cqe: PATH_BITS, CHECKSUM, SLID, GRH, SL, SOURCE_QPN,
            FRAME_CHECKS, HAS_VLAN, VLAN, IMMEDIATE, PKEY, BYTE_COUNT, TIME),
        CqeOpcode::RECEIVE_ERROR | CqeOpcode::RESIZE | CqeOpcode::INVALID => names!(Cqe: PATH_BITS,
            CHECKSUM, SLID, GRH, SL, SOURCE_QPN, FRAME_CHECKS, HAS_VLAN, VLAN, IMMEDIATE,
            PKEY, BYTE_COUNT, TIME, SEND_OPCODE),
        CqeOpcode::SENT => {
            names!(Cqe: PATH_BITS, CHECKSUM, SLID, GRH, SL, SOURCE_QPN, FRAME_CHECKS,
            HAS_VLAN, VLAN, IMMEDIATE, PKEY, HARDWARE_SYNDROME, VENDOR_SYNDROME, SYNDROME)
        }
        CqeOpcode::SEND => {
            names!(Cqe: IMMEDIATE, HARDWARE_SYNDROME, VENDOR_SYNDROME, SYNDROME, SEND_OPCODE)
        }
        _ => names!(Cqe: PKEY, HARDWARE_SYNDROME, VENDOR_SYNDROME, SYNDROME, SEND_OPCODE),
    };
    walk.take_without::<Cqe>(hidden)
}

fn event(walk: &mut Walk<'_, '_>) -> Walked {
    let hidden = match walk.peek::<Eqe>()?.get(Eqe::TYPE) {
        EventType::COMMAND => {
            names!(Eqe: PORT_CHANGE, FAILED_CQ, FUNCTION, PAGES, PORT, CQ_SYNDROME, QUEUE_KIND, QUEUE)
        }
        EventType::PAGE_REQUEST => {
            names!(Eqe: PORT_CHANGE, SLOTS, FAILED_CQ, PORT, CQ_SYNDROME, QUEUE_KIND, QUEUE)
        }
        EventType::PORT_CHANGE => {
            names!(Eqe: SLOTS, FAILED_CQ, FUNCTION, PAGES, CQ_SYNDROME, QUEUE_KIND, QUEUE)
        }
        EventType::CQ_ERROR => {
            names!(Eqe: PORT_CHANGE, SLOTS, FUNCTION, PAGES, PORT, QUEUE_KIND, QUEUE)
        }
        _ => names!(Eqe: PORT_CHANGE, SLOTS, FAILED_CQ, FUNCTION, PAGES, PORT, CQ_SYNDROME),
    };
    walk.take_without::<Eqe>(hidden)
}

/// The layout of a command or its reply that is longer than its head.
fn body(opcode: Opcode, is_reply: bool) -> Option<&'static Schema> {
    use Opcode as O;
    Some(match (opcode, is_reply) {
        (O::QUERY_ISSI, true) => IssiReply::SCHEMA,
        (O::QUERY_ADAPTER, true) => AdapterReply::SCHEMA,
        (O::INIT_HCA, false) => InitHca::SCHEMA,
        (O::CREATE_MKEY, false) | (O::QUERY_MKEY, true) => CreateKey::SCHEMA,
        (O::CREATE_EQ, false) | (O::QUERY_EQ, true) => CreateEq::SCHEMA,
        (O::CREATE_CQ | O::MODIFY_CQ, false) | (O::QUERY_CQ, true) => CreateCq::SCHEMA,
        (O::CREATE_QP | O::RST2INIT_QP | O::INIT2INIT_QP | O::INIT2RTR_QP, false)
        | (O::RTR2RTS_QP | O::RTS2RTS_QP | O::SQERR2RTS_QP, false)
        | (O::QUERY_QP, true) => QpCommand::SCHEMA,
        (O::CREATE_RMP | O::CREATE_SQ | O::CREATE_RQ, false)
        | (O::MODIFY_RMP | O::MODIFY_SQ | O::MODIFY_RQ, false)
        | (O::QUERY_RMP | O::QUERY_SQ | O::QUERY_RQ, true) => CreateQueue::SCHEMA,
        (O::CREATE_XRC_SRQ, false) | (O::QUERY_XRC_SRQ, true) => CreateXrcSrq::SCHEMA,
        (O::ATTACH_TO_MCG | O::DETACH_FROM_MCG, false) => GroupCommand::SCHEMA,
        (O::MAD_IFC, _) => MadCommand::SCHEMA,
        (O::QUERY_HCA_VPORT_CONTEXT, true) | (O::MODIFY_HCA_VPORT_CONTEXT, false) => {
            InfinibandPort::SCHEMA
        }
        (O::QUERY_HCA_VPORT_GID, true) => GidReply::SCHEMA,
        (O::QUERY_HCA_VPORT_PKEY, true) => PkeyReply::SCHEMA,
        (O::QUERY_NIC_VPORT_CONTEXT, true) => EthernetPortReply::SCHEMA,
        (O::MODIFY_NIC_VPORT_CONTEXT, false) => ModifyEthernetPort::SCHEMA,
        (O::SET_ROCE_ADDRESS, false) => SetRoceAddress::SCHEMA,
        (O::CREATE_TIS, false) => CreateTis::SCHEMA,
        (O::CREATE_TIR, false) => CreateTir::SCHEMA,
        (O::CREATE_RQT | O::MODIFY_RQT, false) => QueueTable::SCHEMA,
        (O::CREATE_FLOW_TABLE | O::DESTROY_FLOW_TABLE | O::SET_FLOW_TABLE_ROOT, false)
        | (O::DESTROY_FLOW_GROUP | O::DELETE_FLOW_TABLE_ENTRY, false) => FlowCommand::SCHEMA,
        (O::CREATE_FLOW_GROUP, false) => FlowGroup::SCHEMA,
        (O::SET_FLOW_TABLE_ENTRY, false) => FlowEntry::SCHEMA,
        (O::SET_L2_TABLE_ENTRY | O::DELETE_L2_TABLE_ENTRY, false) => StationEntry::SCHEMA,
        _ => return None,
    })
}

/// The layout that follows the head of a command and of its reply.
fn page(head: &CommandHead) -> Option<&'static Schema> {
    Some(match head.get(CommandHead::OPCODE) {
        Opcode::QUERY_HCA_CAP | Opcode::SET_HCA_CAP => {
            match CapabilityPage(head.get(CommandHead::MODIFIER) / 2) {
                CapabilityPage::GENERAL => Capabilities::SCHEMA,
                CapabilityPage::ETHERNET => EthernetCapabilities::SCHEMA,
                CapabilityPage::ATOMIC => AtomicCapabilities::SCHEMA,
                CapabilityPage::ROCE => RoceCapabilities::SCHEMA,
                CapabilityPage::FLOW_TABLE => FlowCapabilities::SCHEMA,
                _ => return None,
            }
        }
        Opcode::ACCESS_REG => match Register(head.get(CommandHead::NUMBER) as u16) {
            Register::PAOS => PortStatus::SCHEMA,
            Register::PMTU => PortMtu::SCHEMA,
            Register::PTYS => PortSpeed::SCHEMA,
            _ => return None,
        },
        _ => return None,
    })
}

pub(super) fn command(walk: &mut Walk<'_, '_>) -> Walked {
    let head: CommandHead = walk.peek()?;
    let page = page(&head).filter(|_| head.get(CommandHead::OPCODE) != Opcode::QUERY_HCA_CAP);
    message(walk, CommandHead::SCHEMA, body(head.get(CommandHead::OPCODE), false), page)
}

/// The reply to the command with that `head`.
#[cfg(feature = "json")]
pub(super) fn reply(walk: &mut Walk<'_, '_>, head: &CommandHead) -> Walked {
    let page = page(head).filter(|_| head.get(CommandHead::OPCODE) != Opcode::SET_HCA_CAP);
    message(walk, ReplyHead::SCHEMA, body(head.get(CommandHead::OPCODE), true), page)
}

/// A `body` includes the head, whose fields it leaves unnamed. A `page` follows the head.
fn message(
    walk: &mut Walk<'_, '_>,
    head: &'static Schema,
    body: Option<&'static Schema>,
    page: Option<&'static Schema>,
) -> Walked {
    walk.part(body.unwrap_or(head), &[])?;
    page.map_or(Ok(()), |page| walk.part(page, &[]))
}

#[cfg(all(test, feature = "alloc"))]
mod tests {
    use crate::Family;
    use crate::decode::tests::lines;

    const FAILED_WRITE: &str = "Cqe VENDOR_SYNDROME=0x88 SYNDROME=REMOTE_ACCESS SEND_OPCODE=WRITE \
                                QPN=0x1a7 WQE_INDEX=0x12 SIGNATURE=0xd3 OPCODE=SEND_ERROR SOLICITED";

    #[test]
    fn an_error_is_read_as_libmlx5_prints_it() {
        let log = "mlx5: node-07.cluster: got completion with error:\n\
                   00000000 00000000 00000000 00000000\n00000000 00000000 00000000 00000000\n\
                   00000000 00000000 00000000 00000000\n00000000 00008813 080001a7 0012d3d2\n";
        assert_eq!(lines(Family::Mlx5, "cqe", log).unwrap(), [FAILED_WRITE]);
    }

    #[test]
    fn an_error_is_read_as_each_kernel_prints_it() {
        let starts = [
            ("mlx5_0:dump_cqe:275:(pid 0): dump error cqe", ""),
            (
                "infiniband mlx5_0: dump_cqe:272:(pid 412): WC error: 10, Message: remote access error",
                "cqe_dump: ",
            ),
        ];
        for (first, prefix) in starts {
            let mut log = std::format!("[  812.334051] {first}\n");
            for row in 0..3 {
                log +=
                    &std::format!("[  812.33406{row}] {prefix}000000{row}0:{}\n", " 00".repeat(16));
            }
            log += &std::format!(
                "[  812.334070] {prefix}00000030: 00 00 00 00 00 00 88 13 08 00 01 a7 00 12 d3 d2"
            );
            assert_eq!(lines(Family::Mlx5, "CQE", &log).unwrap(), [FAILED_WRITE], "{log}");
        }
    }

    #[test]
    fn a_request_is_walked_as_far_as_its_size() {
        let write = "00000708 00004803 00000008 00000000  00000000 00001000 00000207 00000000 \
                     80000002 68690000 00000000 00000000  ffffffff";
        assert_eq!(
            lines(Family::Mlx5, "wqe", write).unwrap(),
            [
                "ControlSegment INDEX=7 OPCODE=WRITE QPN=0x48 SIZE_UNITS=3 FENCE=NONE SIGNALED",
                "RemoteSegment ADDRESS=0x1000 RKEY=0x207",
                "InlineSegment INLINE LENGTH=2",
                "inline data 6869",
                "padding 00000000000000000000",
                "the rest ffffffff",
            ]
        );
    }
}
