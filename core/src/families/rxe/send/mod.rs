//! The send queue.

mod descriptor;

use core::ptr::NonNull;
use core::sync::atomic::Ordering::Release;

use super::layout::{
    AtomicOperands, DatagramOperands, Operands, RemoteOperands, Request, RequestCode, Segment,
    Transfer,
};
use super::queues::{Doorbells, Queue, address_number};
use crate::Remote;
use crate::queue::{self, Action, Payload, Target, Work};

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
    /// The doorbell is a system call, which dwarfs the rest.
    #[inline]
    fn is_inlined(&self) -> bool {
        false
    }

    fn open(&mut self, _head: u32, room: u32) -> u32 {
        room
    }

    /// The kernel has moved its own index up to ours.
    fn reset(&mut self) {}
}

impl queue::Sends for SendRing {
    unsafe fn write(
        &mut self,
        sequence: u32,
        work: &Work<'_>,
        payload: Payload<'_>,
        note: impl FnOnce(),
    ) {
        note();
        // SAFETY: the caller has checked that the ring has room, and that the payload fits an entry.
        unsafe { fill(self.take_entry(), sequence, work, payload) }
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
#[inline]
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

#[inline]
fn request(sequence: u32, work: &Work<'_>, payload: Payload<'_>) -> Request {
    let (opcode, word) = match work.action {
        Action::Send => (RequestCode::Send, 0),
        Action::SendImmediate(value) => (RequestCode::SendImmediate, value.to_be()),
        Action::SendInvalidate(rkey) => (RequestCode::SendInvalidate, rkey.0),
        Action::Write(_) => (RequestCode::Write, 0),
        Action::WriteImmediate(_, value) => (RequestCode::WriteImmediate, value.to_be()),
        Action::Read(_) => (RequestCode::Read, 0),
        Action::CompareSwap { .. } => (RequestCode::CompareSwap, 0),
        Action::FetchAdd { .. } => (RequestCode::FetchAdd, 0),
        // There are no windows here, so the verbs have refused a bind.
        Action::Bind(_) => (RequestCode::Bind, 0),
        Action::Invalidate(rkey) => (RequestCode::Invalidate, rkey.0),
    };
    let (mut operands, mut remote_address) = (Operands { none: [0; _] }, 0);
    let atomic = |at: Remote, compare_or_add, swap| AtomicOperands {
        address: at.address,
        compare_or_add,
        swap,
        rkey: at.rkey.0,
    };
    match work.action {
        Action::Write(at) | Action::WriteImmediate(at, _) | Action::Read(at) => {
            operands.remote = RemoteOperands { address: at.address, rkey: at.rkey.0 };
            remote_address = at.address;
        }
        Action::CompareSwap { at, compare, swap } => {
            (operands.atomic, remote_address) = (atomic(at, compare, swap), at.address)
        }
        Action::FetchAdd { at, add } => {
            (operands.atomic, remote_address) = (atomic(at, add, 0), at.address)
        }
        _ => {}
    }
    if let Target::Datagram(to) = work.target {
        let address_number = address_number(&to.address.vector);
        operands.datagram =
            DatagramOperands { qpn: to.qpn.0, qkey: to.qkey, pkey_index: 0, address_number };
    }
    let flag = |set: bool, flag: u32| if set { flag } else { 0 };
    let flags = flag(work.fenced, Request::FENCED)
        | flag(work.signaled, Request::SIGNALED)
        | flag(work.solicited, Request::SOLICITED)
        | flag(payload.is_inline() && !payload.is_none(), Request::INLINE);
    let segments = match payload {
        Payload::One(_) => 1,
        Payload::List(sges) => sges.len(),
        Payload::Inline(_) | Payload::InlineList(_) => 0,
    };
    Request {
        tag: sequence.into(),
        reserved: 0,
        opcode,
        flags,
        word,
        operands,
        status_and_state: 0,
        remote_address,
        progress: [0; _],
        transfer: Transfer::new(payload.bytes() as u32, segments),
    }
}
