//! The `ibv_wr_*` calls of an extended QP.
//!
//! They build a list, which `ibv_wr_complete` posts. A card may run a WQE as soon as it is written,
//! so only that lets `ibv_wr_abort` take requests back.

use std::ffi::c_int;
use std::{mem, ptr, slice};

use bareverbs::raw::Sge;
use bareverbs::{Features, Lkey};

use super::queues::Sends;
use super::{Ah, Mw, Qp};
use crate::abi::*;
use crate::call::{Fault, Result, require};
use crate::object::{Handle, inherited};

/// The bits of `send_ops_flags` that such a QP can have. Each is that of its opcode.
pub fn operations(qp_type: u32, features: Features) -> u32 {
    let bits = |opcodes: &[u32]| opcodes.iter().fold(0, |bits, opcode| bits | 1 << opcode);
    let sends = bits(&[IBV_WR_SEND, IBV_WR_SEND_WITH_IMM]);
    let connected = sends
        | bits(&[IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_LOCAL_INV, IBV_WR_BIND_MW]);
    let optional = [
        (Features::ATOMICS, bits(&[IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD])),
        (Features::INVALIDATE, bits(&[IBV_WR_LOCAL_INV, IBV_WR_SEND_WITH_INV])),
        (Features::WINDOWS_TYPE_2, bits(&[IBV_WR_BIND_MW])),
    ];
    let possible = match qp_type {
        IBV_QPT_UD => sends,
        IBV_QPT_UC => connected,
        _ => (2 << IBV_WR_SEND_WITH_INV) - 1,
    };
    optional.iter().filter(|it| !features.contains(it.0)).fold(possible, |bits, it| bits & !it.1)
}

#[derive(Default)]
pub struct Batch {
    /// Until they are posted, `sg_list` is an index in `sges`.
    requests: Vec<ibv_send_wr>,
    /// Until then, the address of an inline request's entry is an index in `inline`.
    sges: Vec<Sge>,
    inline: Vec<u8>,
    fault: Option<Fault>,
}

/// The batch that this thread has started, unless the QP is a parent's. All the calls below are as
/// unsafe as this.
///
/// # Safety
///
/// The thread is between `ibv_wr_start` and the batch's end.
unsafe fn batch<'a>(qp: Handle<Qp>) -> Option<&'a mut Batch> {
    let batch = qp.trusted().batch.as_ref().filter(|_| !qp.trusted().life.is_inherited());
    // SAFETY: the caller has the lock.
    batch.map(|it| unsafe { &mut *it.as_mut_ptr() })
}

impl Batch {
    /// Changes the latest request. A failure is kept for `ibv_wr_complete`.
    fn set(
        &mut self,
        change: impl FnOnce(&mut ibv_send_wr, &mut Vec<Sge>, &mut Vec<u8>) -> Result<()>,
    ) {
        let wr = self.requests.last_mut().ok_or(Fault::invalid("a setter came before any request"));
        if let Err(fault) = wr.and_then(|wr| change(wr, &mut self.sges, &mut self.inline)) {
            self.fault.get_or_insert(fault);
        }
    }

    /// Links the requests, unless the queue cannot take them all.
    fn link(&mut self, room: u32) -> Result<*const ibv_send_wr> {
        self.fault.take().map_or(Ok(()), Err)?;
        if self.requests.len() > room as usize {
            return Err(Fault::plain(libc::ENOMEM));
        }
        let mut next = ptr::null();
        for wr in self.requests.iter_mut().rev() {
            if wr.send_flags & IBV_SEND_INLINE != 0 {
                self.sges[wr.sg_list.addr()].address +=
                    self.inline.as_ptr().expose_provenance() as u64;
            }
            (wr.sg_list, wr.next) = (self.sges.as_ptr().wrapping_add(wr.sg_list.addr()), next);
            next = wr;
        }
        Ok(next)
    }
}

extern "C" fn start(qp: Handle<Qp>) {
    if let Some(batch) = qp.trusted().batch.as_ref().filter(|_| !qp.trusted().life.is_inherited()) {
        mem::forget(batch.lock());
    }
}

unsafe extern "C" fn abort(qp: Handle<Qp>) {
    // SAFETY: `start` has forgotten its guard.
    unsafe {
        let Some((Batch { requests, sges, inline, fault }, lock)) =
            batch(qp).zip(qp.trusted().batch.as_ref())
        else {
            return;
        };
        (_, _, _, *fault) = (requests.clear(), sges.clear(), inline.clear(), None);
        lock.force_unlock();
    }
}

unsafe extern "C" fn complete(qp: Handle<Qp>) -> c_int {
    type Post =
        unsafe extern "C" fn(Handle<Qp>, *const ibv_send_wr, Out<'_, *const ibv_send_wr>) -> c_int;
    // SAFETY: the caller has started a batch, and vouches for its memory. The table has such a function.
    unsafe {
        let Some(batch) = batch(qp) else { return inherited().report("ibv_wr_complete") };
        let room = match &*qp.trusted().sends.lock() {
            Sends::Rc(queue) => queue.room(),
            Sends::Uc(queue) => queue.room(),
            Sends::Ud(queue) => queue.room(),
            Sends::Xrc(queue) => queue.room(),
            Sends::None => u32::MAX,
        };
        let post = mem::transmute::<Function, Post>(
            qp.trusted().context.read(|it| it.context.ops.post_send),
        );
        let errno = batch
            .link(room)
            .map_or_else(|fault| fault.report("ibv_wr_complete"), |first| post(qp, first, None));
        abort(qp);
        errno
    }
}

macro_rules! requests {
    ($($name:ident($($argument:ident: $type:ty),*) => $opcode:ident { $($field:ident: $value:expr),* })*) => {$(
        unsafe extern "C" fn $name(qp: Handle<Qp>, $($argument: $type),*) {
            let (wr_id, flags) = qp.trusted().read(|it| (it.wr_id, it.wr_flags));
            let wr = ibv_send_wr { wr_id, opcode: $opcode, send_flags: flags & !IBV_SEND_INLINE, $($field: $value,)* ..Default::default() };
            // SAFETY: the caller has started a batch.
            unsafe { batch(qp) }.into_iter().for_each(|it| it.requests.push(wr));
        }
    )*};
}

requests! {
    send() => IBV_WR_SEND {}
    send_imm(immediate: u32) => IBV_WR_SEND_WITH_IMM { imm_data: immediate }
    send_inv(rkey: u32) => IBV_WR_SEND_WITH_INV { imm_data: rkey }
    local_inv(rkey: u32) => IBV_WR_LOCAL_INV { imm_data: rkey }
    read(rkey: u32, remote_addr: u64) => IBV_WR_RDMA_READ { wr: Target { rdma: Rdma { remote_addr, rkey } } }
    write(rkey: u32, remote_addr: u64) => IBV_WR_RDMA_WRITE { wr: Target { rdma: Rdma { remote_addr, rkey } } }
    write_imm(rkey: u32, remote_addr: u64, immediate: u32) => IBV_WR_RDMA_WRITE_WITH_IMM {
        wr: Target { rdma: Rdma { remote_addr, rkey } }, imm_data: immediate
    }
    compare_swap(rkey: u32, remote_addr: u64, compare_add: u64, swap: u64) => IBV_WR_ATOMIC_CMP_AND_SWP {
        wr: Target { atomic: Atomic { remote_addr, compare_add, swap, rkey } }
    }
    fetch_add(rkey: u32, remote_addr: u64, compare_add: u64) => IBV_WR_ATOMIC_FETCH_AND_ADD {
        wr: Target { atomic: Atomic { remote_addr, compare_add, swap: 0, rkey } }
    }
    bind(mw: Handle<Mw>, rkey: u32, info: &ibv_mw_bind_info) => IBV_WR_BIND_MW { bind_mw: Bind { mw, rkey, bind_info: *info } }
}

unsafe extern "C" fn set_ud_addr(
    qp: Handle<Qp>,
    ah: Handle<Ah>,
    remote_qpn: u32,
    remote_qkey: u32,
) {
    // SAFETY: the caller has started a batch.
    let Some(batch) = (unsafe { batch(qp) }) else { return };
    batch
        .set(|wr, _, _| ah.address_handle().map(|_| wr.wr.ud = Ud { ah, remote_qpn, remote_qkey }));
}

unsafe extern "C" fn set_xrc_srqn(qp: Handle<Qp>, srqn: u32) {
    // SAFETY: the caller has started a batch.
    let Some(batch) = (unsafe { batch(qp) }) else { return };
    batch.set(|wr, _, _| {
        wr.remote_srqn = srqn;
        Ok(())
    });
}

unsafe extern "C" fn set_sge_list(qp: Handle<Qp>, count: usize, first: *const Sge) {
    // SAFETY: the caller has started a batch.
    let Some(batch) = (unsafe { batch(qp) }) else { return };
    batch.set(|wr, sges, _| {
        if count > qp.trusted().cap.max_send_sge as usize {
            let most = qp.trusted().cap.max_send_sge;
            return Err(Fault::new(
                libc::ENOMEM,
                format!("the list has {count} entries, and the QP takes {most}"),
            ));
        }
        (wr.sg_list, wr.num_sge) = (ptr::without_provenance(sges.len()), count as c_int);
        wr.send_flags &= !IBV_SEND_INLINE;
        // SAFETY: the program has that many.
        unsafe { super::post::sges(first, wr.num_sge) }.map(|it| sges.extend(it))
    });
}

unsafe extern "C" fn set_sge(qp: Handle<Qp>, lkey: u32, address: u64, len: u32) {
    // SAFETY: the caller's duty is the same.
    unsafe { set_sge_list(qp, 1, &Sge { address, len, lkey: Lkey(lkey) }) }
}

unsafe extern "C" fn set_inline_data_list(
    qp: Handle<Qp>,
    count: usize,
    first: *const ibv_data_buf,
) {
    // SAFETY: the caller has started a batch, and has that many parts.
    let (Some(batch), parts) = (unsafe {
        (batch(qp), if count == 0 { &[] } else { slice::from_raw_parts(first, count) })
    }) else {
        return;
    };
    batch.set(|wr, sges, inline| {
        require(super::post::carries_data(wr.opcode), "only a send or a write can be inline")?;
        let (len, most) = (
            parts.iter().fold(0usize, |len, it| len.saturating_add(it.length)),
            qp.trusted().cap.max_inline_data,
        );
        if len > most as usize {
            return Err(Fault::new(
                libc::ENOMEM,
                format!("{len} bytes are inline, and the QP takes {most}"),
            ));
        }
        (wr.sg_list, wr.num_sge) = (ptr::without_provenance(sges.len()), 1);
        wr.send_flags |= IBV_SEND_INLINE;
        sges.push(Sge { address: inline.len() as u64, len: len as u32, lkey: Lkey(0) });
        for part in parts.iter().filter(|it| it.length != 0) {
            // SAFETY: the program has those bytes.
            inline.extend(unsafe { slice::from_raw_parts(part.addr, part.length) });
        }
        Ok(())
    });
}

unsafe extern "C" fn set_inline_data(qp: Handle<Qp>, addr: *const u8, length: usize) {
    // SAFETY: the caller's duty is the same.
    unsafe { set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) }
}

/// The functions of an extended QP.
pub fn table() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_atomic_cmp_swp: compare_swap as _,
        wr_atomic_fetch_add: fetch_add as _,
        wr_bind_mw: bind as _,
        wr_local_inv: local_inv as _,
        wr_rdma_read: read as _,
        wr_rdma_write: write as _,
        wr_rdma_write_imm: write_imm as _,
        wr_send: send as _,
        wr_send_imm: send_imm as _,
        wr_send_inv: send_inv as _,
        wr_set_ud_addr: set_ud_addr as _,
        wr_set_xrc_srqn: set_xrc_srqn as _,
        wr_set_inline_data: set_inline_data as _,
        wr_set_inline_data_list: set_inline_data_list as _,
        wr_set_sge: set_sge as _,
        wr_set_sge_list: set_sge_list as _,
        wr_start: start as _,
        wr_complete: complete as _,
        wr_abort: abort as _,
        ..Default::default()
    }
}
