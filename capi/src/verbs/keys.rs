//! On a software card, says what is wrong with a request's local keys as it is posted.
//!
//! The request is posted all the same, so that the program sees what a card would show it.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ops::Range;

use bareverbs::Access;
use bareverbs::raw::{self, Sge};

use super::post::{self, list, sges};
use super::{Pd, Qp, Srq, receive};
use crate::abi::*;
use crate::call::explain;
use crate::object::{Handle, Object};
use crate::process::{Mutex, lock};

struct Region {
    pd: usize,
    addresses: Range<u64>,
    is_writable: bool,
}

/// Every region, by its local key.
#[derive(Default)]
pub struct Regions(Mutex<HashMap<u32, Region>>);

impl Regions {
    pub fn add(&self, pd: &Object<Pd>, region: &raw::Mr, len: usize) {
        let (start, is_writable) =
            (region.remote().address, region.access().contains(Access::LOCAL_WRITE));
        let entry =
            Region { pd: pd.handle().address(), addresses: start..start + len as u64, is_writable };
        lock(&self.0).insert(region.lkey().0, entry);
    }

    pub fn remove(&self, lkey: u32) {
        lock(&self.0).remove(&lkey);
    }

    fn check(&self, call: &str, id: u64, pd: Handle<Pd>, sges: &[Sge], is_written: bool) {
        for &Sge { address, len, lkey } in sges.iter().filter(|it| it.len != 0) {
            let why = match lock(&self.0).get(&lkey.0) {
                None => "no region has that key; it may have been deregistered".into(),
                Some(it) if it.pd != pd.address() => {
                    "its region is of another protection domain".into()
                }
                Some(Region { addresses: Range { start, end }, .. })
                    if address < *start || address.saturating_add(len.into()) > *end =>
                {
                    format!(
                        "{len} bytes at {address:#x} are not inside its region, which is from {start:#x} to {end:#x}"
                    )
                }
                Some(it) if is_written && !it.is_writable => {
                    "its region lacks IBV_ACCESS_LOCAL_WRITE".into()
                }
                Some(_) => continue,
            };
            return explain(format_args!(
                "{call}: request {id} cannot use the key {:#x}: {why}",
                lkey.0
            ));
        }
    }

    unsafe fn check_receives(&self, call: &str, pd: Handle<Pd>, first: *const ibv_recv_wr) {
        // SAFETY: the caller vouches for the lists.
        unsafe {
            for wr in list(first, |it| it.next) {
                self.check(
                    call,
                    wr.wr_id,
                    pd,
                    sges(wr.sg_list, wr.num_sge).unwrap_or_default(),
                    true,
                );
            }
        }
    }
}

pub unsafe extern "C" fn post_send(
    qp: Handle<Qp>,
    first: *const ibv_send_wr,
    bad: Out<'_, *const ibv_send_wr>,
) -> c_int {
    let (regions, pd) = (&qp.trusted().context.card.regions, qp.trusted().read(|it| it.qp_base.pd));
    // SAFETY: the caller's duty is the same.
    unsafe {
        for wr in list(first, |it| it.next) {
            let is_written = (IBV_WR_RDMA_READ..=IBV_WR_ATOMIC_FETCH_AND_ADD).contains(&wr.opcode);
            if is_written || post::carries_data(wr.opcode) && wr.send_flags & IBV_SEND_INLINE == 0 {
                regions.check(
                    "ibv_post_send",
                    wr.wr_id,
                    pd,
                    sges(wr.sg_list, wr.num_sge).unwrap_or_default(),
                    is_written,
                );
            }
        }
        post::post_send(qp, first, bad)
    }
}

pub unsafe extern "C" fn post_recv(
    qp: Handle<Qp>,
    first: *const ibv_recv_wr,
    bad: Out<'_, *const ibv_recv_wr>,
) -> c_int {
    let (regions, pd) = (&qp.trusted().context.card.regions, qp.trusted().read(|it| it.qp_base.pd));
    // SAFETY: the caller's duty is the same.
    unsafe {
        regions.check_receives("ibv_post_recv", pd, first);
        receive::post_recv(qp, first, bad)
    }
}

pub unsafe extern "C" fn post_srq_recv(
    srq: Handle<Srq>,
    first: *const ibv_recv_wr,
    bad: Out<'_, *const ibv_recv_wr>,
) -> c_int {
    let (regions, pd) = (&srq.trusted().context.card.regions, srq.trusted().read(|it| it.pd));
    // SAFETY: the caller's duty is the same.
    unsafe {
        regions.check_receives("ibv_post_srq_recv", pd, first);
        receive::post_srq_recv(srq, first, bad)
    }
}
