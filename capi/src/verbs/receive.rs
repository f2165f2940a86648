//! `ibv_post_recv` and `ibv_post_srq_recv`.

use std::ffi::c_int;
use std::{iter, ptr};

use super::post::{is_posted, list, refuse, sges};
use super::queues::Receives;
use super::srq::Shared;
use super::{Qp, Srq};
use crate::abi::*;
use crate::call::Fault;
use crate::object::{Handle, Kind, destroyed};

type Bad<'a> = Out<'a, *const ibv_recv_wr>;

/// Posts a list to a queue of any type: first the receives of one entry that it starts with, which
/// is faster, and then the rest. The caller vouches for the list.
macro_rules! post_list {
    ($queue:expr, $first:expr) => {{
        let (mut next, mut start, mut fault) = ($first, $first, None);
        let mut outcome = $queue.post_all(iter::from_fn(|| {
            let wr = next.as_ref().filter(|it| it.num_sge == 1)?;
            next = wr.next;
            Some((wr.wr_id, *wr.sg_list))
        }));
        if outcome.is_ok() && !next.is_null() {
            start = next;
            outcome = $queue.post_all(iter::from_fn(|| {
                let wr = next.as_ref()?;
                let entries = sges(wr.sg_list, wr.num_sge).map_err(|it| fault = Some(it)).ok()?;
                next = wr.next;
                Some((wr.wr_id, entries))
            }));
        }
        match outcome {
            Ok(()) => fault.map_or(Ok(()), |fault| Err((next, fault))),
            Err(it) => Err((
                list(start, |it| it.next).nth(it.index).map_or(start, ptr::from_ref),
                it.error.into(),
            )),
        }
    }};
}

/// Posts a lone receive of one entry by the core's fastest path, and otherwise calls the general one.
/// A refusal changes nothing, so that can meet it again.
macro_rules! entry {
    ($name:ident($kind:ty): $lock:ident, $usual:path, $general:ident) => {
        /// # Safety
        ///
        /// The list is valid, and its memory stays until each receive has completed.
        pub unsafe extern "C" fn $name(
            queue: Handle<$kind>,
            first: *const ibv_recv_wr,
            bad: Bad<'_>,
        ) -> c_int {
            // SAFETY: the caller's duty covers it.
            unsafe {
                if let Some(wr) = first.as_ref().filter(|it| it.next.is_null() && it.num_sge == 1)
                    && let Some(mut locked) = queue.trusted().$lock.try_lock()
                    && let $usual(queue) = &mut *locked
                    && is_posted(queue.post(wr.wr_id, *wr.sg_list))
                {
                    return 0;
                }
                $general(queue, first, bad)
            }
        }
    };
}

entry!(post_recv(Qp): receives, Receives::Rc, post_to_qp);
entry!(post_srq_recv(Srq): queue, Shared::Basic, post_to_srq);

/// It is as unsafe as [`post_recv`].
#[inline(never)]
unsafe extern "C" fn post_to_qp(qp: Handle<Qp>, first: *const ibv_recv_wr, bad: Bad<'_>) -> c_int {
    // SAFETY: the caller's duty covers it.
    let outcome = unsafe {
        match &mut *qp.trusted().receives.lock() {
            Receives::Rc(queue) => post_list!(queue, first),
            Receives::Uc(queue) => post_list!(queue, first),
            Receives::Ud(queue) => post_list!(queue, first),
            _ => Err((
                first,
                Fault::invalid(
                    "the QP has been destroyed, or is one of XRC, which takes no receives",
                ),
            )),
        }
    };
    outcome.map_or_else(|it| refuse("ibv_post_recv", it, bad), |()| 0)
}

/// It is as unsafe as [`post_recv`].
#[inline(never)]
unsafe extern "C" fn post_to_srq(
    srq: Handle<Srq>,
    first: *const ibv_recv_wr,
    bad: Bad<'_>,
) -> c_int {
    // SAFETY: the caller's duty covers it.
    let outcome = unsafe {
        match &mut *srq.trusted().queue.lock() {
            Shared::Basic(queue) => post_list!(queue, first),
            Shared::Xrc(queue) => post_list!(queue, first),
            Shared::None => Err((first, destroyed(Srq::NAME))),
        }
    };
    outcome.map_or_else(|it| refuse("ibv_post_srq_recv", it, bad), |()| 0)
}
