//! `ibv_post_send`.
//!
//! Sends, writes and reads of one entry on RC go straight to the core's fastest paths, where their
//! kind is a constant. Everything else takes one general path.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::{iter, ptr, slice};

use bareverbs::raw::{Raw, Request, SendQueue, Sge};
use bareverbs::{
    Acknowledged, Connected, Datagram, Gather, Qpn, Rejected, Reliable, Remote, Rkey, Srqn,
    Transport, Unreliable, Xrc,
};

use super::Qp;
use super::queues::Sends;
use crate::abi::*;
use crate::call::{Fault, LACKING, Result};
use crate::object::{Handle, Kind, Object, destroyed};

/// A list's first request that has not been posted, and why.
pub type Refused<T> = (*const T, Fault);

/// # Safety
///
/// Each link is null, or leads to a request that stays for `'a`.
#[inline]
pub unsafe fn list<'a, T: 'a>(
    first: *const T,
    next: fn(&T) -> *const T,
) -> impl Iterator<Item = &'a T> {
    // SAFETY: the caller vouches for them.
    iter::successors(unsafe { first.as_ref() }, move |it| unsafe { next(it).as_ref() })
}

/// # Safety
///
/// There are `count` entries, which stay for `'a`.
#[inline]
pub unsafe fn sges<'a>(first: *const Sge, count: c_int) -> Result<&'a [Sge]> {
    match usize::try_from(count) {
        Ok(0) => Ok(&[]),
        // SAFETY: the caller vouches for them.
        Ok(count) if !first.is_null() => Ok(unsafe { slice::from_raw_parts(first, count) }),
        _ => Err(Fault::invalid("the list of entries is a null pointer, or has a negative length")),
    }
}

/// # Safety
///
/// The entry's address is a pointer to that many bytes, which stay for `'a`.
#[inline]
unsafe fn bytes<'a>(sge: &Sge) -> &'a [u8] {
    let start = ptr::with_exposed_provenance(sge.address as usize);
    // SAFETY: the caller vouches for them.
    if sge.len == 0 { &[] } else { unsafe { slice::from_raw_parts(start, sge.len as usize) } }
}

pub fn carries_data(opcode: u32) -> bool {
    matches!(opcode, IBV_WR_RDMA_WRITE..=IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV)
}

impl ibv_send_wr {
    #[inline]
    fn remote(&self) -> Remote {
        // SAFETY: any bytes are such numbers.
        let Rdma { remote_addr, rkey } = unsafe { self.wr.rdma };
        Remote { address: remote_addr, rkey: Rkey(rkey) }
    }

    fn has(&self, flag: u32) -> bool {
        self.send_flags & flag != 0
    }

    fn wrong_opcode(&self) -> Fault {
        match self.opcode {
            opcode @ ..=IBV_WR_SEND_WITH_INV => Fault::invalid(format!(
                "this transport has no {}",
                super::names::opcode(opcode).to_string_lossy()
            )),
            _ => Fault::new(libc::EINVAL, format!("there is no opcode {} here", self.opcode)),
        }
    }
}

/// How a transport makes our request of C's. `data` is for those that send, and `sges` for the rest.
trait Builds: Transport {
    fn request<'a>(
        wr: &ibv_send_wr,
        data: Gather<'a, Raw>,
        sges: &'a [Sge],
    ) -> Result<Request<'a, Self>>;

    fn bind(wr: &ibv_send_wr, _: impl FnOnce(Request<'_, Self>) -> Result<()>) -> Result<()> {
        Err(wr.wrong_opcode())
    }
}

fn connected<'a, T: Connected>(wr: &ibv_send_wr, data: Gather<'a, Raw>) -> Result<Request<'a, T>> {
    Ok(match wr.opcode {
        IBV_WR_SEND => Request::send(data),
        IBV_WR_SEND_WITH_IMM => Request::send_with_immediate(data, u32::from_be(wr.imm_data)),
        IBV_WR_RDMA_WRITE => Request::write(data, wr.remote()),
        IBV_WR_RDMA_WRITE_WITH_IMM => {
            Request::write_with_immediate(data, wr.remote(), u32::from_be(wr.imm_data))
        }
        IBV_WR_LOCAL_INV => Request::invalidate(Rkey(wr.imm_data)),
        _ => return Err(wr.wrong_opcode()),
    })
}

fn acknowledged<'a, T: Acknowledged>(
    wr: &ibv_send_wr,
    data: Gather<'a, Raw>,
    sges: &'a [Sge],
) -> Result<Request<'a, T>> {
    let atomic = || {
        // SAFETY: any bytes are such numbers.
        let Atomic { remote_addr, compare_add, swap, rkey } = unsafe { wr.wr.atomic };
        (Remote { address: remote_addr, rkey: Rkey(rkey) }, compare_add, swap)
    };
    let request = match wr.opcode {
        IBV_WR_RDMA_READ => Request::read(sges, wr.remote()),
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            Request::compare_swap(sges, atomic().0, atomic().1, atomic().2)
        }
        IBV_WR_ATOMIC_FETCH_AND_ADD => Request::fetch_add(sges, atomic().0, atomic().1),
        IBV_WR_SEND_WITH_INV => Request::send_with_invalidate(data, Rkey(wr.imm_data)),
        _ => connected(wr, data)?,
    };
    Ok(request.fenced(wr.has(IBV_SEND_FENCE)))
}

macro_rules! connected_transports {
    ($($type:ty: |$wr:ident, $data:ident, $sges:pat_param| $request:expr;)*) => {$(
        impl Builds for $type {
            fn request<'a>($wr: &ibv_send_wr, $data: Gather<'a, Raw>, $sges: &'a [Sge]) -> Result<Request<'a, Self>> {
                $request
            }

            fn bind(wr: &ibv_send_wr, post: impl FnOnce(Request<'_, Self>) -> Result<()>) -> Result<()> {
                wr.bind_mw.post(|window, span, access| post(Request::bind(window, span, access)))
            }
        }
    )*};
}

connected_transports! {
    Reliable: |wr, data, sges| acknowledged(wr, data, sges);
    Unreliable: |wr, data, _| connected(wr, data);
    Xrc: |wr, data, sges| Ok(acknowledged(wr, data, sges)?.via(Srqn(wr.remote_srqn)));
}

impl Builds for Datagram {
    fn request<'a>(
        wr: &ibv_send_wr,
        data: Gather<'a, Raw>,
        _: &'a [Sge],
    ) -> Result<Request<'a, Self>> {
        if !matches!(wr.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
            return Err(wr.wrong_opcode());
        }
        // SAFETY: the program has filled that part for this transport.
        let Ud { ah, remote_qpn, remote_qkey } = unsafe { wr.wr.ud };
        let to = ah.address_handle()?.to(Qpn(remote_qpn), remote_qkey);
        Ok(match wr.opcode {
            IBV_WR_SEND => Request::datagram(data, to),
            _ => Request::datagram_with_immediate(data, to, u32::from_be(wr.imm_data)),
        })
    }
}

/// Posts any list, with one doorbell. It is as unsafe as [`post_send`].
#[inline(never)]
unsafe fn post_any<T: Builds>(
    queue: &mut SendQueue<T>,
    first: *const ibv_send_wr,
    flags: u32,
) -> Result<(), Refused<ibv_send_wr>> {
    const KNOWN: u32 = IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE;
    let mut staged = queue.stage();
    // SAFETY: the program vouches for its lists, and for its memory until each request has completed.
    let mut post = |wr: &ibv_send_wr| unsafe {
        if wr.send_flags & !KNOWN != 0 {
            return Err(LACKING);
        }
        let mut add = |request: Request<'_, T>| {
            let is_signaled = (wr.send_flags | flags) & IBV_SEND_SIGNALED != 0;
            Ok(staged.add(
                request.id(wr.wr_id).signaled(is_signaled).solicited(wr.has(IBV_SEND_SOLICITED)),
            )?)
        };
        match wr.opcode {
            IBV_WR_BIND_MW => return T::bind(wr, add),
            IBV_WR_LOCAL_INV => return add(T::request(wr, Gather::none(), &[])?),
            _ => {}
        }
        match (sges(wr.sg_list, wr.num_sge)?, wr.has(IBV_SEND_INLINE) && carries_data(wr.opcode)) {
            ([sge], true) => add(T::request(wr, bytes(sge).into(), &[])?),
            (all @ [_, _, ..], true) => {
                let parts: Vec<_> = all.iter().map(|it| bytes(it)).collect();
                add(T::request(wr, Gather::inline(&parts), &[])?)
            }
            (all, _) => add(T::request(wr, all.into(), all)?),
        }
    };
    // SAFETY: as above.
    unsafe { list(first, |it| it.next) }
        .try_for_each(|wr| post(wr).map_err(|fault| (ptr::from_ref(wr), fault)))
}

/// A usual request with that opcode, which is a send, a write or a read of one entry. It is as unsafe
/// as [`post_send`].
#[inline(always)]
unsafe fn usual<const OPCODE: u32, const INLINE: bool>(
    wr: &ibv_send_wr,
    flags: u32,
) -> Request<'static, Reliable> {
    // SAFETY: the caller's duty covers it.
    let (sge, inline) = unsafe { (*wr.sg_list, || bytes(&*wr.sg_list)) };
    let request = match (OPCODE, INLINE) {
        (IBV_WR_SEND, false) => Request::send(sge),
        (IBV_WR_SEND, true) => Request::send(inline()),
        (IBV_WR_RDMA_WRITE, false) => Request::write(sge, wr.remote()),
        (IBV_WR_RDMA_WRITE, true) => Request::write(inline(), wr.remote()),
        _ => Request::read(sge, wr.remote()),
    };
    request.id(wr.wr_id).signaled((wr.send_flags | flags) & IBV_SEND_SIGNALED != 0)
}

/// Posts the usual requests with that opcode that a list starts with, and then the rest. It is as
/// unsafe as [`post_send`].
#[inline(never)]
unsafe fn post_run<const OPCODE: u32>(
    queue: &mut SendQueue<Reliable>,
    first: *const ibv_send_wr,
    flags: u32,
) -> Result<(), Refused<ibv_send_wr>> {
    let mut next = first;
    // SAFETY: the caller's duty covers it.
    unsafe {
        let outcome = queue.post_all(iter::from_fn(|| {
            let wr = next.as_ref().filter(|it| {
                it.opcode == OPCODE && it.num_sge == 1 && !it.has(!IBV_SEND_SIGNALED)
            })?;
            next = wr.next;
            Some(usual::<OPCODE, false>(wr, flags))
        }));
        match outcome {
            Ok(()) if next.is_null() => Ok(()),
            Ok(()) => post_any(queue, next, flags),
            Err(it) => Err((
                list(first, |it| it.next).nth(it.index).map_or(first, ptr::from_ref),
                it.error.into(),
            )),
        }
    }
}

impl Object<Qp> {
    /// It is as unsafe as [`post_send`].
    #[inline(always)]
    unsafe fn post_list(
        &self,
        sends: &mut Sends,
        first: *const ibv_send_wr,
    ) -> Result<(), Refused<ibv_send_wr>> {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match (sends, first.as_ref().map(|it| it.opcode)) {
                (Sends::Rc(queue), Some(IBV_WR_RDMA_WRITE)) => {
                    post_run::<IBV_WR_RDMA_WRITE>(queue, first, self.flags)
                }
                (Sends::Rc(queue), Some(IBV_WR_SEND)) => {
                    post_run::<IBV_WR_SEND>(queue, first, self.flags)
                }
                (Sends::Rc(queue), Some(IBV_WR_RDMA_READ)) => {
                    post_run::<IBV_WR_RDMA_READ>(queue, first, self.flags)
                }
                (Sends::Rc(queue), _) => post_any(queue, first, self.flags),
                (Sends::Uc(queue), _) => post_any(queue, first, self.flags),
                (Sends::Ud(queue), _) => post_any(queue, first, self.flags),
                (Sends::Xrc(queue), _) => post_any(queue, first, self.flags),
                (Sends::None, _) if self.life.is_alive() => {
                    Err((first, Fault::invalid("an XRC receiver sends nothing")))
                }
                (Sends::None, _) => Err((first, destroyed(Qp::NAME))),
            }
        }
    }

    /// Posts a list of our own making. It is as unsafe as [`post_send`].
    pub unsafe fn post(&self, first: &ibv_send_wr) -> Result<()> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.post_list(&mut self.sends.lock(), first) }.map_err(|it| it.1)
    }
}

#[cold]
pub fn refuse<T>(call: &str, (request, fault): Refused<T>, bad: Out<'_, *const T>) -> c_int {
    bad.map(|bad| bad.write(request));
    fault.report(call)
}

/// Whether a post has succeeded. A raw one's refusal has nothing to drop.
#[inline(always)]
pub fn is_posted(outcome: Result<(), Rejected>) -> bool {
    ManuallyDrop::new(outcome).is_ok()
}

/// It is as unsafe as [`post_send`].
#[inline(never)]
unsafe extern "C" fn post_all(
    qp: Handle<Qp>,
    first: *const ibv_send_wr,
    bad: Out<'_, *const ibv_send_wr>,
) -> c_int {
    let qp = qp.trusted();
    // SAFETY: the caller's duty is the same.
    let outcome = unsafe { qp.post_list(&mut qp.sends.lock(), first) };
    outcome.map_or_else(|it| refuse("ibv_post_send", it, bad), |()| 0)
}

/// Posts a usual request that is alone. A refusal changes nothing, so the general path can meet it
/// again. It is as unsafe as [`post_send`].
#[inline(never)]
unsafe extern "C" fn post_alone<const OPCODE: u32, const INLINE: bool>(
    qp: Handle<Qp>,
    wr: &ibv_send_wr,
    bad: Out<'_, *const ibv_send_wr>,
) -> c_int {
    // SAFETY: the caller's duty covers it.
    unsafe {
        if let Some(mut sends) = qp.trusted().sends.try_lock()
            && let Sends::Rc(queue) = &mut *sends
            && is_posted(queue.post(usual::<OPCODE, INLINE>(wr, qp.trusted().flags)))
        {
            return 0;
        }
        post_all(qp, wr, bad)
    }
}

/// # Safety
///
/// The list is valid, and its memory stays until each request has completed.
pub unsafe extern "C" fn post_send(
    qp: Handle<Qp>,
    first: *const ibv_send_wr,
    bad: Out<'_, *const ibv_send_wr>,
) -> c_int {
    // SAFETY: the caller's duty is the same.
    unsafe {
        let Some(wr) = first.as_ref().filter(|it| it.next.is_null() && it.num_sge == 1) else {
            return post_all(qp, first, bad);
        };
        match (wr.send_flags & !IBV_SEND_SIGNALED, wr.opcode) {
            (0, IBV_WR_RDMA_WRITE) => post_alone::<IBV_WR_RDMA_WRITE, false>(qp, wr, bad),
            (0, IBV_WR_SEND) => post_alone::<IBV_WR_SEND, false>(qp, wr, bad),
            (0, IBV_WR_RDMA_READ) => post_alone::<IBV_WR_RDMA_READ, false>(qp, wr, bad),
            (IBV_SEND_INLINE, IBV_WR_RDMA_WRITE) => {
                post_alone::<IBV_WR_RDMA_WRITE, true>(qp, wr, bad)
            }
            (IBV_SEND_INLINE, IBV_WR_SEND) => post_alone::<IBV_WR_SEND, true>(qp, wr, bad),
            _ => post_all(qp, first, bad),
        }
    }
}
