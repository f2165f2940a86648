//! The send queue.

mod descriptor;

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Release;

use super::layout::{
    AtomicOperands, DatagramOperands, Operands, RemoteOperands, Request, RequestCode, Segment,
    Transfer,
};
use super::queues::{Doorbells, Queue, address_number};
use crate::Qpn;
use crate::queue::{self, Action, Payload, Work};

#[derive(Debug)]
pub struct SendRing {
    queue: Queue,
    producer: u32,
    doorbells: &'static dyn Doorbells,
    handle: u32,
}

impl SendRing {
    pub(super) fn new(queue: Queue, doorbells: &'static dyn Doorbells, handle: u32) -> Self {
        Self { queue, producer: 0, doorbells, handle }
    }

    #[inline]
    fn take_entry(&mut self) -> NonNull<Request> {
        let entry = self.queue.entry(self.producer);
        self.producer = self.queue.wrap(self.producer + 1);
        entry
    }
}

impl queue::Ring for SendRing {
    fn open(&mut self, _head: u32, room: u32) -> u32 {
        room
    }

    /// The kernel has moved its own index up to ours.
    fn reset(&mut self) {}

    unsafe fn write(&mut self, sequence: u32, work: &Work<'_>, payload: Payload<'_>, alone: bool) {
        // SAFETY: the caller has checked that the ring has room, and that the payload fits an entry.
        unsafe {
            fill(self.take_entry(), sequence, work, payload);
            if alone {
                self.ring(sequence.wrapping_add(1));
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, _head: u32) {
        self.queue.header().producer.store(self.producer, Release);
        self.doorbells.send(self.handle);
    }
}

/// # Safety
///
/// The request and its payload fit `entry`, which the kernel does not read yet.
unsafe fn fill(entry: NonNull<Request>, sequence: u32, work: &Work<'_>, payload: Payload<'_>) {
    // SAFETY: the caller vouches for the room.
    unsafe {
        entry.write(request(sequence, work, payload));
        let mut after = entry.add(1).cast::<u8>();
        let mut append = |bytes: &[u8]| {
            after.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            after = after.add(bytes.len());
        };
        match payload {
            Payload::Inline(bytes) => append(bytes),
            Payload::InlineList(parts) => parts.iter().for_each(|part| append(part)),
            Payload::One(sge) => after.cast::<Segment>().write((&sge).into()),
            Payload::List(sges) => {
                for (index, sge) in sges.iter().enumerate() {
                    after.cast::<Segment>().add(index).write(sge.into());
                }
            }
        }
    }
}

fn request(sequence: u32, work: &Work<'_>, payload: Payload<'_>) -> Request {
    let action = &work.action;
    let (opcode, word) = match *action {
        Action::Send | Action::Datagram { immediate: None, .. } | Action::Recv => {
            (RequestCode::Send, 0)
        }
        Action::SendImmediate(_) | Action::Datagram { .. } => {
            (RequestCode::SendImmediate, action.word().to_be())
        }
        Action::SendInvalidate(rkey) => (RequestCode::SendInvalidate, rkey.0),
        Action::Write(_) => (RequestCode::Write, 0),
        Action::WriteImmediate(value, _) => (RequestCode::WriteImmediate, value.to_be()),
        Action::Read(_) => (RequestCode::Read, 0),
        Action::CompareSwap { .. } => (RequestCode::CompareSwap, 0),
        Action::FetchAdd { .. } => (RequestCode::FetchAdd, 0),
        // There are no windows here, so the verbs have refused a bind.
        Action::Bind { .. } => (RequestCode::Bind, 0),
        Action::Invalidate(rkey) => (RequestCode::Invalidate, rkey.0),
    };
    let mut operands = Operands { none: [0; _] };
    let (address, rkey) = action.remote().map_or((0, 0), |at| (at.address, at.rkey.0));
    match *action {
        Action::CompareSwap { compare, swap, .. } => {
            operands.atomic = AtomicOperands { address, compare_or_add: compare, swap, rkey }
        }
        Action::FetchAdd { add, .. } => {
            operands.atomic = AtomicOperands { address, compare_or_add: add, swap: 0, rkey }
        }
        Action::Datagram { qpn: Qpn(qpn), qkey, to, .. } => {
            let address_number = address_number(&to.vector);
            operands.datagram = DatagramOperands { qpn, qkey, pkey_index: 0, address_number };
        }
        _ => operands.remote = RemoteOperands { address, rkey },
    }
    let flag = |set: bool, flag: u32| if set { flag } else { 0 };
    let flags = flag(work.is_fenced(), Request::FENCED)
        | flag(work.is_signaled(), Request::SIGNALED)
        | flag(work.is_solicited(), Request::SOLICITED)
        | flag(payload.is_inline() && !payload.is_none(), Request::INLINE);
    Request {
        tag: sequence.into(),
        reserved: 0,
        opcode,
        flags,
        word,
        operands,
        status_and_state: 0,
        remote_address: address,
        progress: [0; _],
        transfer: Transfer::new(payload.bytes() as u32, payload.sges().len()),
    }
}
