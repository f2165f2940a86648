//! Send queues: reading requests, and checking the sequence numbers that the driver worked out.

use bareverbs::layout::Layout;
use bareverbs::{Psn, layouts};

use super::Roce;
use super::qp::{Qp, WQE_SIZE};
use crate::Rule;
use crate::families::bnxt_re::layout::{self, *};
use crate::families::bnxt_re::ring::Ring;
use crate::function::{Function, require};
use crate::transport::{self, Datagram, Operation, PSN_MASK, Remote, Status, packet_count};

const HEADER_SIZE: usize = HEADER_SLOTS * SLOT_SIZE;

layouts! {
    /// A request's place in its ring.
    pub(super) struct Wqe[WQE_SIZE, Little] {
        CONTROL: WqeControl = bytes(0);
    }
}

impl Wqe {
    #[inline]
    pub(super) fn header<L: Layout>(&self) -> L {
        Layout::read_padded(&self.0)
    }

    /// What follows the header of a request of `slots` slots, if it can have that many.
    #[inline]
    pub(super) fn body(&self, slots: u8) -> Option<&[u8]> {
        self.0.get(HEADER_SIZE..usize::from(slots) * SLOT_SIZE)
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

pub(super) struct SendQueue {
    pub(super) ring: Ring,
    pub(super) completed: u64,
    /// Where the next request's packets start.
    psn: u32,
}

impl SendQueue {
    pub(super) fn new(ring: Ring) -> Self {
        Self { ring, completed: 0, psn: 0 }
    }

    pub(super) fn restart(&mut self) {
        self.ring.restart();
        self.completed = 0;
    }

    pub(super) fn start_at(&mut self, psn: Psn) {
        self.psn = psn.0 & PSN_MASK;
    }

    /// The index after the last request that has ended.
    #[inline]
    pub(super) fn consumer(&self) -> u16 {
        self.ring.index(self.completed) as u16
    }

    #[inline]
    pub(super) fn produce(
        &mut self,
        function: &mut Function,
        doorbell: Doorbell,
    ) -> Result<(), Rule> {
        self.ring.produce(function, doorbell, self.completed)
    }
}

impl Qp {
    /// Checks the search entry of the request that was just read, by which a real card resends.
    #[inline]
    pub(super) fn check_psns(
        &mut self,
        function: &mut Function,
        wqe: &transport::SendWqe,
    ) -> Result<(), Rule> {
        let (queue, qpn) = (&mut self.send, self.qpn);
        let packets = match wqe.operation {
            Operation::Local | Operation::LocalInvalidate(_) => 0,
            _ => packet_count(wqe.length() as u32, self.settings.mtu()),
        };
        let expected = [queue.psn, queue.psn.wrapping_add(packets) & PSN_MASK].map(Psn);
        queue.psn = expected[1].0;
        let index = queue.ring.index(queue.ring.consumed - 1) as usize;
        let offset = queue.ring.entries as usize * WQE_SIZE + index * LongPsnEntry::SIZE;
        let bus = { queue.ring.pages }.locate(function, offset as u64)?;
        let entry: LongPsnEntry = function.load(bus)?;
        let found = [PsnEntry::FIRST_PSN, PsnEntry::NEXT_PSN]
            .map(|it| entry.get(LongPsnEntry::PSNS).get(it));
        let start = entry.get(LongPsnEntry::START);
        require!(
            function,
            found == expected && [index as u16, (index * FIXED_WQE_SLOTS) as u16].contains(&start),
            PsnSearch,
            "WQE {index} of QP {qpn} is noted at {start} with {found:?}, not {expected:?}"
        );
        Ok(())
    }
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
    let control = raw.get(Wqe::CONTROL);
    wqe.signaled = control.get(C::SIGNALED);
    wqe.solicited = control.get(C::SOLICITED);
    wqe.fence = control.get(C::FENCE) || control.get(C::READ_FENCE);
    wqe.operation = operation(raw, control.get(C::OPCODE)).ok_or("it has no such opcode")?;
    match wqe.operation {
        Operation::Local => wqe.inline.extend_from_slice(&raw.0[..HEADER_SIZE]),
        Operation::LocalInvalidate(_) => {}
        Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => {
            wqe.sges.extend(pieces(&raw.0[HEADER_SIZE..][..Sge::SIZE]));
        }
        _ => {
            let body =
                raw.body(control.get(C::SIZE_SLOTS)).ok_or("its size is not 2 to 8 slots")?;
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
