//! The requests, entries and contexts of mlx4.

use super::layout::*;
use crate::decode::walk::{Catalog, Recipe, Walk, Walked, names, schemas};
use crate::families::hcr::decode::{LAYOUTS, event};
use crate::families::mellanox::decode::{SEGMENTS, gather, operands, scatter, segments};
use crate::layout::ByteOrder;

pub(super) const CATALOG: Catalog = Catalog {
    order: ByteOrder::Big,
    recipes: &[
        Recipe::one("wqe", "a send queue's request, on RC, UC or XRC", connected),
        Recipe::one("ud-wqe", "a send queue's request, on UD", datagram),
        Recipe::one("mlx-wqe", "a send queue's request, on QP0 or QP1", special),
        Recipe::one("recv-wqe", "a receive queue's request", scatter),
        Recipe::one("srq-wqe", "a shared receive queue's request", |walk| {
            walk.take::<SrqLinkSegment>().and_then(|()| scatter(walk))
        }),
        Recipe::one("cqe", "completions of 32 bytes each", completion).entries(32),
        Recipe::one("cqe64", "completions of 64 bytes each", |walk| long(walk, completion))
            .entries(64),
        Recipe::one("eqe", "events of 32 bytes each", event).entries(32),
        Recipe::one("eqe64", "events of 64 bytes each", |walk| long(walk, event)).entries(64),
        Recipe::of::<QpContext>("qp", "a queue pair's context"),
        Recipe::of::<CqContext>("cq", "a completion queue's context"),
        Recipe::of::<EqContext>("eq", "an event queue's context"),
        Recipe::of::<SrqContext>("srq", "a shared receive queue's context"),
        Recipe::of::<Mpt>("mpt", "a memory key's context"),
    ],
    ambiguous: &[("context", "say which context: qp, cq, eq, srq or mpt")],
    layouts: &[
        SEGMENTS,
        LAYOUTS,
        schemas! {
            AddressVector, AtomicMaskSegment, BindSegment, ControlSegment, CqContext, CqDoorbell,
            CqRecord, Cqe, DatagramSegment, EqContext, EqDoorbell, FastRegisterSegment, InitHca,
            InvalidateSegment, MlxSegment, Mpt, Path, PortGuid, QpContext, QpMailbox, QueryDevice,
            QueryFirmware, QueryPort, ReceiveRecord, SendDoorbell, SetPort, SrqContext,
            SrqLinkSegment, StaticConfig, ConfigureDevice, MacEntry, PortGeneral, PortReceiver,
            RoceAddress, SteeringKey, VlanEntry,
        },
    ],
};

/// Ends the walk where the request's first segment says, and returns its opcode.
fn sized(walk: &mut Walk<'_, '_>) -> Result<SendOpcode, crate::decode::Error> {
    let control: ControlSegment = walk.peek()?;
    let size = usize::from(control.get(ControlSegment::SIZE_UNITS)) * SEGMENT_SIZE;
    walk.expect("a request with that SIZE_UNITS", size)?;
    Ok(control.get(ControlSegment::OPCODE))
}

pub(super) fn connected(walk: &mut Walk<'_, '_>) -> Walked {
    use SendOpcode as O;
    let opcode = sized(walk)?;
    walk.take::<ControlSegment>()?;
    match opcode {
        O::BIND => segments(walk, BindSegment::SIZE, |walk| walk.take::<BindSegment>()),
        O::FAST_REGISTER => {
            segments(walk, FastRegisterSegment::SIZE, |walk| walk.take::<FastRegisterSegment>())
        }
        O::LOCAL_INVALIDATE => {
            segments(walk, InvalidateSegment::SIZE, |walk| walk.take::<InvalidateSegment>())
        }
        O::WRITE | O::WRITE_IMMEDIATE | O::READ => {
            segments(walk, RemoteSegment::SIZE, |walk| operands(walk, opcode))
        }
        O::COMPARE_SWAP | O::FETCH_ADD | O::MASKED_FETCH_ADD => {
            segments(walk, 2 * SEGMENT_SIZE, |walk| operands(walk, opcode))
        }
        O::MASKED_COMPARE_SWAP => segments(walk, 3 * SEGMENT_SIZE, |walk| {
            operands(walk, opcode).and_then(|()| walk.take::<AtomicMaskSegment>())
        }),
        O::SEND | O::SEND_IMMEDIATE | O::SEND_INVALIDATE => Ok(()),
        _ => walk.raw("the request's other segments", walk.left()),
    }?;
    gather(walk)
}

pub(super) fn datagram(walk: &mut Walk<'_, '_>) -> Walked {
    let opcode = sized(walk)?;
    walk.take_without::<ControlSegment>(names!(ControlSegment: XRC_SRQN))?;
    segments(walk, DatagramSegment::SIZE, |walk| walk.take::<DatagramSegment>())?;
    match opcode {
        SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE => gather(walk),
        _ => walk.raw("the request's other segments", walk.left()),
    }
}

pub(super) fn special(walk: &mut Walk<'_, '_>) -> Walked {
    sized(walk)?;
    walk.take::<MlxSegment>()?;
    gather(walk)
}

fn completion(walk: &mut Walk<'_, '_>) -> Walked {
    let entry: Cqe = walk.peek()?;
    let hidden = match (entry.get(Cqe::OPCODE), entry.get(Cqe::IS_SEND)) {
        (CqeOpcode::ERROR | CqeOpcode::RESIZE, _) => names!(Cqe: HAS_VLAN, IMMEDIATE, PKEY_INDEX,
            HAS_GRH, PATH_BITS, SOURCE_QPN, SL, VLAN, SLID, TIME_HIGH, IP_STATUS, BYTE_COUNT,
            TIME_LOW, SEND_OPCODE),
        (_, true) => names!(Cqe: HAS_VLAN, IMMEDIATE, PKEY_INDEX, HAS_GRH, PATH_BITS, SOURCE_QPN,
            XRC_SRQN, SL, VLAN, SLID, IP_STATUS, VENDOR_SYNDROME, SYNDROME, OPCODE),
        (CqeOpcode::SEND, _) => names!(Cqe: IMMEDIATE, VENDOR_SYNDROME, SYNDROME, SEND_OPCODE),
        _ => names!(Cqe: PKEY_INDEX, VENDOR_SYNDROME, SYNDROME, SEND_OPCODE),
    };
    walk.take_without::<Cqe>(hidden)
}

/// An entry of 64 bytes, whose second half is one of 32.
fn long(walk: &mut Walk<'_, '_>, half: fn(&mut Walk<'_, '_>) -> Walked) -> Walked {
    walk.raw("the first half", 32).and_then(|()| half(walk))
}

#[cfg(all(test, feature = "alloc"))]
mod tests {
    use crate::Family;
    use crate::decode::tests::lines;
    use std::string::ToString;

    #[test]
    fn an_mlx4_request_is_walked_as_far_as_its_size() {
        let write = "80000008 00000004 0000000c 00000000  00000000 00001000 00000207 00000001 \
                     80000002 68690000 00000000 00000000  00000040 00000105 00000000 00002000 ffffffff";
        assert_eq!(
            lines(Family::Mlx4, "WQE", write).unwrap(),
            [
                "ControlSegment OWNER OPCODE=WRITE SIZE_UNITS=4 COMPLETION=3",
                "RemoteSegment ADDRESS=0x1000 RKEY=0x207 byte[0x1f]=0x01",
                "InlineSegment INLINE LENGTH=2",
                "inline data 6869",
                "padding 00000000000000000000",
                "DataSegment BYTE_COUNT=0x40 LKEY=0x105 ADDRESS=0x2000",
                "the rest ffffffff",
            ]
        );
        assert_eq!(
            lines(Family::Mlx4, "wqe", &write[..71 + 1]).unwrap_err().to_string(),
            "the input has 32 bytes, but a request with that SIZE_UNITS needs 64"
        );
        assert_eq!(
            lines(Family::Mlx4, "wqe", "0000001f 00000001 00000000 00000000").unwrap(),
            ["ControlSegment OPCODE=0x1f SIZE_UNITS=1"]
        );
    }
}
