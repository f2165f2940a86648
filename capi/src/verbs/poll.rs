//! Polling, in both of C's ways.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::slice;

use bareverbs::raw::{self, Completion, Completions};
use bareverbs::{Opcode, Status};

use super::Cq;
use crate::abi::*;
use crate::call::{Fault, explain};
use crate::object::{Handle, Kind, Object, destroyed, inherited};

const BATCH: usize = 16;

#[inline(always)]
fn convert(from: &Completion, into: &mut MaybeUninit<ibv_wc>) {
    let opcode = match from.opcode() {
        Opcode::Send => IBV_WC_SEND,
        Opcode::Write => IBV_WC_RDMA_WRITE,
        Opcode::Read => IBV_WC_RDMA_READ,
        Opcode::CompareSwap => IBV_WC_COMP_SWAP,
        Opcode::FetchAdd => IBV_WC_FETCH_ADD,
        Opcode::Bind => IBV_WC_BIND_MW,
        Opcode::Invalidate => IBV_WC_LOCAL_INV,
        Opcode::RecvWrite => IBV_WC_RECV_RDMA_WITH_IMM,
        _ => IBV_WC_RECV,
    };
    let (wr_id, byte_len, qp_num) = (from.id(), from.bytes(), from.qpn().0);
    let wc = into.write(ibv_wc { wr_id, opcode, byte_len, qp_num, ..Default::default() });
    if !from.is_plain() {
        add_details(from, wc);
    }
}

#[inline(never)]
fn add_details(from: &Completion, wc: &mut ibv_wc) {
    if from.status() != Status::Success {
        return fail(from, wc);
    }
    let source = from.source();
    (wc.src_qp, wc.slid, wc.sl, wc.dlid_path_bits) =
        (source.qpn.0, source.lid.0, source.service_level, source.path_bits);
    (wc.imm_data, wc.wc_flags) = match (from.immediate(), from.invalidated()) {
        (Some(immediate), _) => (immediate.to_be(), IBV_WC_WITH_IMM),
        (_, Some(rkey)) => (rkey.0, IBV_WC_WITH_INV),
        _ => (0, 0),
    };
    wc.wc_flags |= if source.has_route_header { IBV_WC_GRH } else { 0 };
}

#[cold]
fn fail(from: &Completion, wc: &mut ibv_wc) {
    let status = from.status();
    wc.vendor_err = from.vendor_code().unwrap_or(0);
    wc.status = match status {
        Status::LocalLength => IBV_WC_LOC_LEN_ERR,
        Status::LocalOperation => IBV_WC_LOC_QP_OP_ERR,
        Status::LocalProtection => IBV_WC_LOC_PROT_ERR,
        Status::Flushed => IBV_WC_WR_FLUSH_ERR,
        Status::WindowBind => IBV_WC_MW_BIND_ERR,
        Status::BadResponse => IBV_WC_BAD_RESP_ERR,
        Status::LocalAccess => IBV_WC_LOC_ACCESS_ERR,
        Status::RemoteInvalidRequest => IBV_WC_REM_INV_REQ_ERR,
        Status::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
        Status::RemoteOperation => IBV_WC_REM_OP_ERR,
        Status::RetryExceeded => IBV_WC_RETRY_EXC_ERR,
        Status::RnrRetryExceeded => IBV_WC_RNR_RETRY_EXC_ERR,
        Status::RemoteAborted => IBV_WC_REM_ABORT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    };
    let (id, qpn, opcode) = (from.id(), from.qpn(), from.opcode());
    match (status, opcode) {
        (Status::Flushed, _) => {}
        (Status::LocalLength, Opcode::Recv) => explain(format_args!(
            "receive {id} of QP {qpn} was too short for the message that came"
        )),
        _ => explain(format_args!("request {id} ({opcode:?}) of QP {qpn} has failed: {status}")),
    }
}

/// What has come before an error is still given. The error is then only explained.
#[cold]
fn stop(count: usize, fault: impl Into<Fault>) -> c_int {
    let errno = fault.into().report("ibv_poll_cq");
    if count == 0 { -errno } else { count as c_int }
}

/// It is as unsafe as [`poll_cq`].
#[inline(never)]
unsafe extern "C" fn poll_any(
    cq: Handle<Cq>,
    room: c_int,
    into: *mut MaybeUninit<ibv_wc>,
) -> c_int {
    let mut ring = cq.trusted().ring.lock();
    let Some(ring) = &mut *ring else { return stop(0, destroyed(Cq::NAME)) };
    let (mut count, room) = (0, room.max(0) as usize);
    while count < room {
        // SAFETY: the program has room for that many.
        let into = unsafe { slice::from_raw_parts_mut(into.add(count), room - count) };
        let (found, outcome) = match into.len() {
            BATCH.. => fill::<BATCH>(ring, into),
            _ => fill::<1>(ring, into),
        };
        count += found;
        match outcome {
            Ok(true) => {}
            Ok(false) => break,
            Err(error) => return stop(count, error),
        }
    }
    count as c_int
}

/// Returns how many it has found, and whether those were all `N`.
#[inline(always)]
fn fill<const N: usize>(
    ring: &mut raw::Cq,
    into: &mut [MaybeUninit<ibv_wc>],
) -> (usize, bareverbs::Result<bool>) {
    let mut batch = Completions::<N>::new();
    let outcome = ring.poll_into(&mut batch);
    batch.iter().zip(into).for_each(|(completion, wc)| convert(completion, wc));
    (batch.len(), outcome.map(|count| count == N))
}

/// It is as unsafe as [`poll_cq`], with room for one.
#[inline(never)]
unsafe extern "C" fn poll_one(cq: Handle<Cq>, _: c_int, into: *mut MaybeUninit<ibv_wc>) -> c_int {
    if let Some(mut ring) = cq.trusted().ring.try_lock()
        && let Some(ring) = &mut *ring
    {
        return match &ring.poll() {
            Ok(Some(completion)) => {
                // SAFETY: the caller has room for it.
                convert(completion, unsafe { &mut *into });
                1
            }
            Ok(None) => 0,
            Err(error) => stop(0, *error),
        };
    }
    // SAFETY: the caller's duty is the same.
    unsafe { poll_any(cq, 1, into) }
}

/// # Safety
///
/// The program has room for that many completions.
pub unsafe extern "C" fn poll_cq(
    cq: Handle<Cq>,
    room: c_int,
    into: *mut MaybeUninit<ibv_wc>,
) -> c_int {
    let is_idle = || {
        cq.trusted()
            .ring
            .try_lock()
            .is_some_and(|mut ring| ring.as_mut().is_some_and(raw::Cq::is_idle))
    };
    // SAFETY: the caller's duty is the same.
    unsafe {
        match room {
            1 => poll_one(cq, room, into),
            _ if is_idle() => 0,
            _ => poll_any(cq, room, into),
        }
    }
}

/// A software card's peers need a CPU too, which a program that spins would keep from them.
pub unsafe extern "C" fn poll_and_yield(
    cq: Handle<Cq>,
    room: c_int,
    into: *mut MaybeUninit<ibv_wc>,
) -> c_int {
    // SAFETY: the caller's duty is the same.
    let count = unsafe { poll_cq(cq, room, into) };
    if count == 0 {
        rustix::thread::sched_yield();
    }
    count
}

impl Object<Cq> {
    /// # Safety
    ///
    /// This thread is between `ibv_start_poll` and `ibv_end_poll`.
    #[expect(clippy::mut_from_ref, reason = "the thread has the lock")]
    unsafe fn current(&self) -> &mut (ibv_wc, u64) {
        // SAFETY: the caller has the lock.
        unsafe { &mut *self.current.as_mut_ptr() }
    }
}

unsafe extern "C" fn start(cq: Handle<Cq>, settings: &u32) -> c_int {
    let this = cq.trusted();
    if this.life.is_inherited() {
        return inherited().report("ibv_start_poll");
    }
    if *settings != 0 {
        return Fault::invalid("the mask has an unknown bit").report("ibv_start_poll");
    }
    let guard = this.current.lock();
    // SAFETY: this thread has the lock.
    let outcome = unsafe { next(cq) };
    if outcome == 0 {
        mem::forget(guard);
    } else if this.context.card.driver == crate::card::Driver::Software {
        drop(guard);
        rustix::thread::sched_yield();
    }
    outcome
}

unsafe extern "C" fn next(cq: Handle<Cq>) -> c_int {
    let (cq, mut wc) = (cq.trusted(), MaybeUninit::uninit());
    match cq.ring.lock().as_mut().map(raw::Cq::poll) {
        Some(Ok(Some(completion))) => {
            convert(&completion, &mut wc);
            // SAFETY: it has just been written, and the caller has started a poll.
            let (wc, _) = unsafe {
                *cq.current() = (wc.assume_init(), completion.timestamp().map_or(0, |it| it.0));
                &*cq.current()
            };
            cq.write(|it| (it.status, it.wr_id) = (wc.status, wc.wr_id));
            0
        }
        Some(Ok(None)) => libc::ENOENT,
        Some(Err(error)) => Fault::from(error).report("ibv_next_poll"),
        None => destroyed(Cq::NAME).report("ibv_next_poll"),
    }
}

unsafe extern "C" fn end(cq: Handle<Cq>) {
    // SAFETY: `start` has forgotten its guard.
    unsafe { cq.trusted().current.force_unlock() }
}

/// The functions of an extended CQ.
pub fn table() -> ibv_cq_ex {
    macro_rules! reader {
        ($type:ty, |$it:ident| $field:expr) => {{
            unsafe extern "C" fn read(cq: Handle<Cq>) -> $type {
                // SAFETY: the program reads only during a poll.
                let $it = unsafe { cq.trusted().current() };
                $field.into()
            }
            read as _
        }};
    }
    ibv_cq_ex {
        start_poll: start as _,
        next_poll: next as _,
        end_poll: end as _,
        read_opcode: reader!(u32, |it| it.0.opcode),
        read_vendor_err: reader!(u32, |it| it.0.vendor_err),
        read_byte_len: reader!(u32, |it| it.0.byte_len),
        read_imm_data: reader!(u32, |it| it.0.imm_data),
        read_qp_num: reader!(u32, |it| it.0.qp_num),
        read_src_qp: reader!(u32, |it| it.0.src_qp),
        read_wc_flags: reader!(u32, |it| it.0.wc_flags),
        read_slid: reader!(u32, |it| it.0.slid),
        read_sl: reader!(u8, |it| it.0.sl),
        read_dlid_path_bits: reader!(u8, |it| it.0.dlid_path_bits),
        read_completion_ts: reader!(u64, |it| it.1),
        ..Default::default()
    }
}
