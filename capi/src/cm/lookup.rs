//! `rdma_getaddrinfo`.

use std::ffi::{c_char, c_int};
use std::net::Ipv6Addr;
use std::{iter, mem, ptr};

use bareverbs::connect::Address;
use libc::sockaddr_storage;

use super::addresses::{self, AF_IB, Pointer};
use crate::abi::*;
use crate::call::{Result, attempt, given, only, require};

/// One result, with the addresses that it points to.
#[repr(C)]
struct Entry(rdma_addrinfo, [sockaddr_storage; 2]);

/// What the C library finds, or its own code for a failure.
///
/// # Safety
///
/// Each of `node` and `service` is null or a C string.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &rdma_addrinfo,
) -> Result<Result<Vec<Address>, c_int>> {
    let flag = |ours, theirs| if hints.ai_flags & ours == 0 { 0 } else { theirs };
    let (is_by_gid, mut first) = (hints.ai_family == AF_IB, ptr::null_mut());
    // SAFETY: the structure is plain data, the caller vouches for the names, and the list is freed last.
    unsafe {
        let wanted = libc::addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            // A GID is written as an IPv6 address is.
            ai_family: if is_by_gid { libc::AF_INET6 } else { hints.ai_family },
            ai_socktype: libc::SOCK_STREAM,
            ..mem::zeroed()
        };
        match libc::getaddrinfo(node, service, &wanted, &mut first) {
            0 => {}
            code => return Ok(Err(code)),
        }
        let found = iter::successors(first.as_ref(), |it| it.ai_next.as_ref())
            .map(|it| Pointer(it.ai_addr).required());
        let by_gid = |it: Address| {
            if is_by_gid { Address::Gid(Ipv6Addr::from(it.gid()).into(), it.port()) } else { it }
        };
        let found = found.map(|it| it.map(by_gid)).collect::<Result<_>>();
        libc::freeaddrinfo(first);
        found.map(Ok)
    }
}

fn entry(
    hints: &rdma_addrinfo,
    ends: [Option<Address>; 2],
    ai_next: *mut rdma_addrinfo,
) -> *mut rdma_addrinfo {
    let is_datagram = hints.ai_qp_type == IBV_QPT_UD
        || matches!(hints.ai_port_space, RDMA_PS_UDP | RDMA_PS_IPOIB);
    let (usual_type, usual_space) =
        if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
    let or = |given, usual| if given == 0 { usual } else { given };
    let (ai_qp_type, ai_port_space) =
        (or(hints.ai_qp_type, usual_type), or(hints.ai_port_space, usual_space));
    let [source, peer] = ends.map(|it| {
        it.map_or((rdma_route::default().source, 0), |it| addresses::write(&it, ai_port_space))
    });
    let ai_family = if peer.1 == 0 { source } else { peer }.0.ss_family.into();
    let (ai_flags, ai_src_len, ai_dst_len) = (hints.ai_flags, source.1, peer.1);
    let c = rdma_addrinfo {
        ai_flags,
        ai_family,
        ai_qp_type,
        ai_port_space,
        ai_src_len,
        ai_dst_len,
        ai_next,
        ..Default::default()
    };
    let entry = Box::leak(Box::new(Entry(c, [source.0, peer.0])));
    let place =
        |len, at: usize| if len == 0 { ptr::null() } else { (&raw const entry.1[at]).cast() };
    (entry.0.ai_src_addr, entry.0.ai_dst_addr) = (place(ai_src_len, 0), place(ai_dst_len, 1));
    ptr::from_mut(entry).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&rdma_addrinfo>,
    into: Out<'_, *mut rdma_addrinfo>,
) -> c_int {
    let find = || {
        let has_name = !node.is_null() || !service.is_null();
        require(has_name || hints.is_some(), "there is no node, no service and no hint")?;
        let (into, hints) = (given(into)?, hints.copied().unwrap_or_default());
        only(hints.ai_flags & RAI_SA, 0)?;
        let hinted = |len, address| if len == 0 { Ok(None) } else { Pointer(address).read() };
        let (source, peer) = (
            hinted(hints.ai_src_len, hints.ai_src_addr)?,
            hinted(hints.ai_dst_len, hints.ai_dst_addr)?,
        );
        // SAFETY: the program has given C strings.
        let all = match has_name.then(|| unsafe { look_up(node, service, &hints) }).transpose()? {
            None => vec![[source, peer]],
            Some(Ok(all)) if hints.ai_flags & RAI_PASSIVE != 0 => {
                all.into_iter().map(|it| [Some(it), None]).collect()
            }
            Some(Ok(all)) => all.into_iter().map(|it| [source, Some(it)]).collect(),
            Some(Err(code)) => return Ok(code),
        };
        into.write(all.into_iter().rfold(ptr::null_mut(), |next, ends| entry(&hints, ends, next)));
        Ok(0)
    };
    attempt("rdma_getaddrinfo", find).unwrap_or(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_freeaddrinfo(mut next: *mut rdma_addrinfo) {
    while !next.is_null() {
        // SAFETY: each came from `entry`.
        next = unsafe { Box::from_raw(next.cast::<Entry>()) }.0.ai_next;
    }
}
