//! The requests and completions of Soft-RoCE, which have the CPU's own byte order.
//!
//! The data path writes these as C structures. A test holds the two declarations together.

use crate::decode::walk::{Catalog, Recipe, Walk, Walked, names, schemas};
use crate::layout::ByteOrder;
use crate::{codes, layouts};

/// More than any request has. It bounds the work that a wrong count makes.
const MAX_SEGMENTS: u32 = 255;

codes! {
    struct RequestOpcode(u32) {
        WRITE = 0;
        WRITE_IMMEDIATE = 1;
        SEND = 2;
        SEND_IMMEDIATE = 3;
        READ = 4;
        COMPARE_SWAP = 5;
        FETCH_ADD = 6;
        LOCAL_INVALIDATE = 7;
        BIND = 8;
        SEND_INVALIDATE = 9;
        FLUSH = 14;
        ATOMIC_WRITE = 15;
    }

    struct CompletionOpcode(u32) {
        SEND = 0;
        WRITE = 1;
        READ = 2;
        COMPARE_SWAP = 3;
        FETCH_ADD = 4;
        BIND = 5;
        LOCAL_INVALIDATE = 6;
        FLUSH = 8;
        ATOMIC_WRITE = 9;
        RECEIVE = 0x80;
        RECEIVE_WRITE = 0x81;
    }

    struct Status(u32) {
        OK = 0;
        LOCAL_LENGTH = 1;
        LOCAL_QP_OPERATION = 2;
        LOCAL_PROTECTION = 4;
        FLUSHED = 5;
        WINDOW_BIND = 6;
        BAD_RESPONSE = 7;
        LOCAL_ACCESS = 8;
        REMOTE_INVALID_REQUEST = 9;
        REMOTE_ACCESS = 10;
        REMOTE_OPERATION = 11;
        RETRY_EXCEEDED = 12;
        RNR_RETRY_EXCEEDED = 13;
        REMOTE_ABORTED = 16;
        FATAL = 19;
        GENERAL = 21;
    }
}

layouts! {
    struct Request[184, NATIVE] {
        TAG: u64 = quad(0x00);
        OPCODE: RequestOpcode = word(0x0c);
        FENCE: bool = word(0x10)[0];
        SIGNALED: bool = word(0x10)[1];
        SOLICITED: bool = word(0x10)[2];
        INLINE: bool = word(0x10)[3];
        IMMEDIATE: [u8; 4] = bytes(0x14);
        KEY_TO_INVALIDATE: u32 = word(0x14);
        REMOTE_ADDRESS: u64 = quad(0x18);
        RKEY: u32 = word(0x20);
        COMPARE_OR_ADD: u64 = quad(0x20);
        SWAP: u64 = quad(0x28);
        ATOMIC_RKEY: u32 = word(0x30);
        DESTINATION_QPN: u32 = word(0x18);
        QKEY: u32 = word(0x1c);
        PKEY_INDEX: u16 = half(0x20);
        AH: u32 = word(0x24);
        STATUS: Status = word(0x90);
        STATE: u32 = word(0x94);
        NEXT_ADDRESS: u64 = quad(0x98);
        MASK: u32 = word(0xa0);
        FIRST_PSN: u32 = word(0xa4);
        LAST_PSN: u32 = word(0xa8);
        ACK_LENGTH: u32 = word(0xac);
        SEQUENCE: u32 = word(0xb0);
        HAS_READ_CREDIT: u32 = word(0xb4);
    }

    struct Receive[16, NATIVE] {
        TAG: u64 = quad(0x00);
    }

    struct Transfer[24, NATIVE] {
        BYTES: u32 = word(0x00);
        BYTES_LEFT: u32 = word(0x04);
        CURRENT_SEGMENT: u32 = word(0x08);
        SEGMENTS: u32 = word(0x0c);
        SEGMENT_OFFSET: u32 = word(0x10);
    }

    struct Sge[16, NATIVE] {
        ADDRESS: u64 = quad(0x00);
        LENGTH: u32 = word(0x08);
        LKEY: u32 = word(0x0c);
    }

    struct Cqe[48, NATIVE] {
        TAG: u64 = quad(0x00);
        STATUS: Status = word(0x08);
        OPCODE: CompletionOpcode = word(0x0c);
        VENDOR_SYNDROME: u32 = word(0x10);
        BYTE_COUNT: u32 = word(0x14);
        IMMEDIATE: [u8; 4] = bytes(0x18);
        INVALIDATED_KEY: u32 = word(0x18);
        QPN: u32 = word(0x1c);
        SOURCE_QPN: u32 = word(0x20);
        HAS_GRH: bool = word(0x24)[0];
        HAS_IMMEDIATE: bool = word(0x24)[1];
        INVALIDATED: bool = word(0x24)[2];
        PKEY_INDEX: u16 = half(0x28);
        PORT: u8 = byte(0x2e);
    }
}

pub(super) const CATALOG: Catalog = Catalog {
    order: ByteOrder::NATIVE,
    recipes: &[
        Recipe::one("wqe", "a send queue's request", request),
        Recipe::one("ud-wqe", "the same as wqe", request),
        Recipe::one("recv-wqe", "a receive queue's request", receive),
        Recipe::one("srq-wqe", "a shared receive queue's request", receive),
        Recipe::one("cqe", "completions of 48 bytes each", completion).entries(Cqe::SIZE),
        Recipe::one("cqe64", "completions with the ring's stride of 64 bytes", completion)
            .entries(64),
    ],
    ambiguous: &[],
    layouts: &[schemas![Receive, Request, Sge, Transfer]],
};

fn request(walk: &mut Walk<'_, '_>) -> Walked {
    use {Request as R, RequestOpcode as O};
    let request: R = walk.peek()?;
    walk.take_without::<R>(match request.get(R::OPCODE) {
        O::WRITE | O::WRITE_IMMEDIATE | O::READ | O::ATOMIC_WRITE => names!(R: KEY_TO_INVALIDATE,
            COMPARE_OR_ADD, SWAP, ATOMIC_RKEY, DESTINATION_QPN, QKEY, PKEY_INDEX, AH),
        O::COMPARE_SWAP | O::FETCH_ADD => {
            names!(R: IMMEDIATE, KEY_TO_INVALIDATE, RKEY, DESTINATION_QPN, QKEY, PKEY_INDEX, AH)
        }
        O::SEND | O::SEND_IMMEDIATE => {
            names!(R: KEY_TO_INVALIDATE, REMOTE_ADDRESS, RKEY, COMPARE_OR_ADD, SWAP, ATOMIC_RKEY)
        }
        _ => names!(R: IMMEDIATE, REMOTE_ADDRESS, RKEY, COMPARE_OR_ADD, SWAP, ATOMIC_RKEY,
            DESTINATION_QPN, QKEY, PKEY_INDEX, AH),
    })?;
    transfer(walk, request.get(R::INLINE))
}

fn receive(walk: &mut Walk<'_, '_>) -> Walked {
    walk.take::<Receive>().and_then(|()| transfer(walk, false))
}

fn transfer(walk: &mut Walk<'_, '_>, is_inline: bool) -> Walked {
    let transfer: Transfer = walk.peek()?;
    walk.take::<Transfer>()?;
    if is_inline {
        return walk.raw("inline data", transfer.get(Transfer::BYTES) as usize);
    }
    (0..transfer.get(Transfer::SEGMENTS).min(MAX_SEGMENTS)).try_for_each(|_| walk.take::<Sge>())
}

fn completion(walk: &mut Walk<'_, '_>) -> Walked {
    walk.take_without::<Cqe>(match walk.peek::<Cqe>()?.get(Cqe::INVALIDATED) {
        true => names!(Cqe: IMMEDIATE),
        false => names!(Cqe: INVALIDATED_KEY),
    })
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;
    use crate::families::rxe::layout as c;

    #[test]
    fn the_layouts_are_those_of_the_data_path() {
        let operands = offset_of!(c::Request, operands);
        for (declared, written) in [
            (Request::OPCODE.offset(), offset_of!(c::Request, opcode)),
            (Request::INLINE.offset(), offset_of!(c::Request, flags)),
            (Request::IMMEDIATE.offset(), offset_of!(c::Request, word)),
            (Request::RKEY.offset(), operands + offset_of!(c::RemoteOperands, rkey)),
            (Request::SWAP.offset(), operands + offset_of!(c::AtomicOperands, swap)),
            (Request::ATOMIC_RKEY.offset(), operands + offset_of!(c::AtomicOperands, rkey)),
            (Request::AH.offset(), operands + offset_of!(c::DatagramOperands, address_number)),
            (Request::NEXT_ADDRESS.offset(), offset_of!(c::Request, remote_address)),
            (Request::SIZE, offset_of!(c::Request, transfer)),
            (Receive::SIZE, offset_of!(c::Receive, transfer)),
            (Transfer::SIZE, size_of::<c::Transfer>()),
            (Sge::LKEY.offset(), offset_of!(c::Segment, lkey)),
            (Cqe::QPN.offset(), offset_of!(c::Completion, qpn)),
            (Cqe::HAS_GRH.offset(), offset_of!(c::Completion, flags)),
            (Cqe::SIZE, size_of::<c::Completion>()),
        ] {
            assert_eq!(declared, written);
        }
    }
}
