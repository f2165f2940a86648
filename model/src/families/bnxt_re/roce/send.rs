//! Reading requests.

use bareverbs::layout::Layout;

use super::Roce;
use super::qp::Qp;
use crate::Rule;
use crate::families::bnxt_re::layout::{self, *};
use crate::families::bnxt_re::ring::Ring;
use crate::function::Function;
use crate::transport::{self, Datagram, Operation, Remote, Status};

pub(super) const HEADER_SIZE: usize = HEADER_SLOTS * SLOT_SIZE;

/// A copy of a request's place in its ring.
pub(super) struct Wqe {
    bytes: [u8; Self::MOST],
    room: usize,
}

impl Wqe {
    pub(super) const MOST: usize = HEADER_SIZE + VARIABLE_MAX_SGES * SLOT_SIZE;

    /// Consumes `entries` that are waiting, of no more than [`Self::MOST`] bytes together.
    #[inline]
    pub(super) fn take(
        function: &mut Function,
        ring: &mut Ring,
        entries: usize,
    ) -> Result<Self, Rule> {
        let mut wqe = Self { bytes: [0; _], room: entries * ring.stride as usize };
        let start = ring.consumed;
        ring.consumed += entries as u64;
        ring.read(function, start, &mut wqe.bytes[..wqe.room]).map(|()| wqe)
    }

    #[inline]
    pub(super) fn header<L: Layout>(&self) -> L {
        Layout::read_padded(&self.bytes)
    }

    /// What follows the header of a request of `slots` slots, if it can have that many.
    #[inline]
    pub(super) fn body(&self, slots: u8) -> Option<&[u8]> {
        self.bytes[..self.room].get(HEADER_SIZE..usize::from(slots) * SLOT_SIZE)
    }
}

/// The pieces that a request's body lists.
#[inline]
pub(super) fn pieces(body: &[u8]) -> impl Iterator<Item = transport::Sge> {
    body.as_chunks().0.iter().map(|&slot| Sge(slot)).map(|sge| transport::Sge {
        address: sge.get(Sge::ADDRESS),
        length: sge.get(Sge::LENGTH),
        key: sge.get(Sge::LKEY).0,
    })
}

fn operation(raw: &Wqe, opcode: WqeOpcode) -> Option<Operation> {
    let (rdma, atomic): (RdmaWqe, AtomicWqe) = (raw.header(), raw.header());
    let word = rdma.get(RdmaWqe::IMMEDIATE);
    let remote =
        Remote { address: rdma.get(RdmaWqe::REMOTE_ADDRESS), key: rdma.get(RdmaWqe::RKEY).0 };
    let target = Remote {
        address: atomic.get(AtomicWqe::REMOTE_ADDRESS),
        key: atomic.get(AtomicWqe::RKEY).0,
    };
    let operand = atomic.get(AtomicWqe::SWAP_OR_ADD);
    Some(match opcode {
        WqeOpcode::SEND => Operation::Send,
        WqeOpcode::SEND_IMMEDIATE => Operation::SendWithImmediate(word),
        WqeOpcode::SEND_INVALIDATE => Operation::SendWithInvalidate(word),
        WqeOpcode::WRITE => Operation::Write { remote, immediate: None },
        WqeOpcode::WRITE_IMMEDIATE => Operation::Write { remote, immediate: Some(word) },
        WqeOpcode::READ => Operation::Read(remote),
        WqeOpcode::COMPARE_SWAP => Operation::CompareSwap {
            remote: target,
            compare: atomic.get(AtomicWqe::COMPARE),
            swap: operand,
        },
        WqeOpcode::FETCH_ADD => Operation::FetchAdd { remote: target, add: operand },
        WqeOpcode::LOCAL_INVALIDATE => {
            Operation::LocalInvalidate(raw.header::<InvalidateWqe>().get(InvalidateWqe::KEY))
        }
        WqeOpcode::FAST_REGISTER | WqeOpcode::BIND => Operation::Local,
        _ => return None,
    })
}

/// Fills in `wqe`, or says what is wrong with the request. One that the card carries out itself
/// keeps its header as its inline data.
pub(super) fn parse(raw: &Wqe, wqe: &mut transport::SendWqe) -> Result<(), &'static str> {
    use WqeControl as C;
    let control = raw.header::<C>();
    wqe.signaled = control.get(C::SIGNALED);
    wqe.solicited = control.get(C::SOLICITED);
    wqe.fence = control.get(C::FENCE) || control.get(C::READ_FENCE);
    wqe.operation = operation(raw, control.get(C::OPCODE)).ok_or("it has no such opcode")?;
    match wqe.operation {
        Operation::Local => wqe.inline.extend_from_slice(&raw.bytes[..HEADER_SIZE]),
        Operation::LocalInvalidate(_) => {}
        Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => {
            wqe.sges.extend(pieces(&raw.bytes[HEADER_SIZE..][..Sge::SIZE]));
        }
        _ => {
            let body =
                raw.body(control.get(C::SIZE_SLOTS)).ok_or("its size does not fit its place")?;
            let length = raw.header::<layout::SendWqe>().get(layout::SendWqe::LENGTH);
            if control.get(C::INLINE) {
                let data = body.get(..length as usize).ok_or("its inline data exceeds its size")?;
                wqe.inline.extend_from_slice(data);
            } else {
                wqe.sges.extend(pieces(body));
            }
            // Drivers add in 32 bits, and the engine refuses what is too long.
            if wqe.length() as u32 != length {
                return Err("its length is not that of its pieces");
            }
        }
    }
    Ok(())
}

impl Roce {
    /// Where a datagram goes. Its address handle may have been destroyed since it was posted.
    pub(super) fn datagram(&mut self, qp: &Qp, raw: &Wqe) -> Result<Datagram, Status> {
        let header: layout::SendWqe = raw.header();
        let handle =
            *self.ahs.get(header.get(layout::SendWqe::AH)).ok_or(Status::LocalOperation)?;
        let address = self.address(&handle).filter(|_| handle.get(CreateAh::PD) == qp.pd());
        Ok(Datagram {
            address: address.ok_or(Status::LocalOperation)?,
            qpn: header.get(layout::SendWqe::DESTINATION_QPN),
            qkey: header.get(layout::SendWqe::QKEY),
        })
    }
}
