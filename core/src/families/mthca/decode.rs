//! The requests, entries and contexts of mthca.
//!
//! A request holds neither its opcode nor its size, so the user names the first, and the second
//! is that of the input.

use super::layout::*;
use crate::decode::walk::{Catalog, Recipe, Walk, Walked, names, schemas};
use crate::families::hcr::decode::{LAYOUTS, event};
use crate::families::mellanox::decode::{SEGMENTS, gather, operands, scatter};
use crate::layout::{ByteOrder, Layout};

pub(super) const CATALOG: Catalog = Catalog {
    order: ByteOrder::Big,
    recipes: &[
        Recipe::one("send-wqe", "a send, on RC or UC", |walk| connected(walk, SendOpcode::SEND)),
        Recipe::one("rdma-wqe", "a write or a read", |walk| connected(walk, SendOpcode::WRITE)),
        Recipe::one("atomic-wqe", "an atomic", |walk| connected(walk, SendOpcode::FETCH_ADD)),
        Recipe::one("tavor-ud-wqe", "a send on Tavor's UD", datagram::<TavorDatagramSegment>),
        Recipe::one("arbel-ud-wqe", "a send on Arbel's UD", datagram::<ArbelDatagramSegment>),
        Recipe::one("mlx-wqe", "a send on QP0 or QP1", |walk| {
            walk.take::<MlxSegment>().and_then(|()| payload(walk))
        }),
        Recipe::one("recv-wqe", "a receive queue's request", receive),
        Recipe::one("srq-wqe", "a shared receive queue's request", receive),
        Recipe::one("cqe", "completions of 32 bytes each", completion).entries(Cqe::SIZE),
        Recipe::one("eqe", "events of 32 bytes each", event).entries(Eqe::SIZE),
        Recipe::of::<QpContext>("qp", "a queue pair's context"),
        Recipe::of::<CqContext>("cq", "a completion queue's context"),
        Recipe::of::<EqContext>("eq", "an event queue's context"),
        Recipe::of::<TavorSrqContext>("tavor-srq", "a shared receive queue's context on Tavor"),
        Recipe::of::<ArbelSrqContext>("arbel-srq", "a shared receive queue's context on Arbel"),
        Recipe::of::<Mpt>("mpt", "a memory key's context"),
    ],
    ambiguous: &[
        (
            "wqe",
            "an mthca request's opcode is in the request before it, so say which it is: send-wqe, \
             rdma-wqe, atomic-wqe, tavor-ud-wqe, arbel-ud-wqe, mlx-wqe or recv-wqe",
        ),
        ("ud-wqe", "Tavor and Arbel differ, so say which: tavor-ud-wqe or arbel-ud-wqe"),
        ("srq", "Tavor and Arbel differ, so say which: tavor-srq or arbel-srq"),
        ("context", "say which context: qp, cq, eq, tavor-srq, arbel-srq or mpt"),
    ],
    layouts: &[
        SEGMENTS,
        LAYOUTS,
        schemas! {
            AddressVector, ArbelCqDoorbell, ArbelDatagramSegment, ArbelSendDoorbell,
            ArbelSrqContext, ArmRecord, CqContext, Cqe, EqContext, InitHca, InitPort, MlxSegment,
            Mpt, NextSegment, Path, QpContext, QpMailbox, QueryDevice, QueryFirmware, QueryMemory,
            Record, SetPort, TavorAdapter, TavorCqDoorbell, TavorDatagramSegment, TavorEqDoorbell,
            TavorReceiveDoorbell, TavorSendDoorbell, TavorSrqContext,
        },
    ],
};

fn payload(walk: &mut Walk<'_, '_>) -> Walked {
    walk.at_most(MAX_WQE);
    gather(walk)
}

fn connected(walk: &mut Walk<'_, '_>, opcode: SendOpcode) -> Walked {
    walk.take::<NextSegment>()?;
    operands(walk, opcode)?;
    payload(walk)
}

fn datagram<L: Layout>(walk: &mut Walk<'_, '_>) -> Walked {
    walk.take::<NextSegment>()?;
    walk.take::<L>()?;
    payload(walk)
}

fn receive(walk: &mut Walk<'_, '_>) -> Walked {
    walk.take::<NextSegment>()?;
    if walk.left() == 0 { Ok(()) } else { scatter(walk) }
}

fn completion(walk: &mut Walk<'_, '_>) -> Walked {
    use LastPacket as P;
    let entry: Cqe = walk.peek()?;
    let hidden = match (entry.get(Cqe::OPCODE), entry.get(Cqe::LAST_PACKET)) {
        (CqeOpcode::SEND_ERROR | CqeOpcode::RECEIVE_ERROR, _) => names!(Cqe: SOURCE_QPN, SL,
            HAS_GRH, PATH_BITS, SLID, IMMEDIATE, PKEY_INDEX, BYTE_COUNT, SEND_OPCODE, LAST_PACKET,
            IS_SEND),
        _ if entry.get(Cqe::IS_SEND) => names!(Cqe: SOURCE_QPN, SL, HAS_GRH, PATH_BITS, SLID,
            IMMEDIATE, PKEY_INDEX, SYNDROME, VENDOR_SYNDROME, DOORBELLS, OPCODE, LAST_PACKET),
        (_, P::SEND_LAST | P::SEND_ONLY) => {
            names!(Cqe: IMMEDIATE, SYNDROME, VENDOR_SYNDROME, DOORBELLS, OPCODE, SEND_OPCODE)
        }
        _ => names!(Cqe: PKEY_INDEX, SYNDROME, VENDOR_SYNDROME, DOORBELLS, OPCODE, SEND_OPCODE),
    };
    walk.take_without::<Cqe>(hidden)
}

#[cfg(all(test, feature = "alloc"))]
mod tests {
    use crate::Family;
    use crate::decode::Error;
    use crate::decode::tests::lines;

    #[test]
    fn an_mthca_entry_shows_the_fields_of_its_kind() {
        let entries = "00000404 00000000 00000000 00000000 02b20001 00000000 00000a43 ff000000 \
                       00000404 00000000 00000405 00000002 cafef00d 00000010 00000040 05000000";
        assert_eq!(
            lines(Family::Mthca, "cqe", entries).unwrap(),
            [
                "Cqe QPN=0x404 SYNDROME=LOCAL_QP_OPERATION VENDOR_SYNDROME=0xb2 DOORBELLS=1 \
                 WQE_OFFSET=0xa43 OPCODE=SEND_ERROR",
                "Cqe QPN=0x404 SOURCE_QPN=0x405 SLID=2 IMMEDIATE=0xcafef00d BYTE_COUNT=0x10 \
                 WQE_OFFSET=0x40 LAST_PACKET=SEND_ONLY_IMMEDIATE",
            ]
        );
        assert_eq!(
            lines(Family::Mthca, "cqe", &entries[..80]),
            Err(Error::PartialEntry { bytes: 36, size: 32 })
        );
        assert!(matches!(lines(Family::Mthca, "wqe", entries), Err(Error::Ambiguous(_))));
    }
}
