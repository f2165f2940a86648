//! The synchronous shortcuts: `rdma_create_ep` and `rdma_get_request`.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use super::addresses::Pointer;
use super::events::{complete, take};
use super::id::{Id, Stage, rdma_destroy_id};
use super::queues::{rdma_destroy_qp, rdma_destroy_srq};
use crate::abi::*;
use crate::call::{Fault, attempt, given, minus_one, require};
use crate::object::{Handle, Object};
use crate::process::lock;
use crate::verbs::Pd;

/// Destroys an ID that the program is not to have, and keeps `errno`.
fn abandon(id: Handle<Id>) -> c_int {
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
    rdma_destroy_ep(id);
    minus_one("", || Err(Fault::plain(errno)))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_create_ep(
    into: Out<'_, Handle<Id>>,
    info: Option<&rdma_addrinfo>,
    pd: Handle<Pd>,
    mut settings: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    const CALL: &str = "rdma_create_ep";
    let create = || {
        let (into, info) = (given(into)?, given(info)?);
        let id = Object::<Id>::create(None, Opaque::default(), info.ai_port_space)?;
        if info.ai_qp_type != 0 {
            id.write(|it| it.qp_type = info.ai_qp_type);
        }
        settings.iter_mut().for_each(|it| it.qp_type = id.read(|it| it.qp_type));
        Ok((into, info, id.handle()))
    };
    let Ok((into, info, id)) = attempt(CALL, create) else { return -1 };
    let (source, peer) = (Pointer(info.ai_src_addr), Pointer(info.ai_dst_addr));
    let has_failed = if info.ai_flags & RAI_PASSIVE != 0 {
        let state = &mut *lock(&id.trusted().state);
        state.for_requests = settings.map(|it| (pd, *it));
        if !pd.is_null() {
            id.trusted().write(|it| it.pd = pd);
        }
        minus_one(CALL, || id.trusted().bind(state, source.required()?)) != 0
    } else {
        complete(CALL, id, |id| id.resolve_address(source.read()?, peer.required()?)) != 0
            || complete(CALL, id, Object::resolve_route) != 0
            || minus_one(CALL, || {
                settings.map_or(Ok(()), |it| id.trusted().create_plain_qp(pd, it))
            }) != 0
    };
    if has_failed {
        return abandon(id);
    }
    into.write(id);
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_ep(id: Handle<Id>) {
    if id.get().is_ok() {
        rdma_destroy_qp(id);
        rdma_destroy_srq(id);
    }
    rdma_destroy_id(id);
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_request(
    listener: Handle<Id>,
    into: &mut MaybeUninit<Handle<Id>>,
) -> c_int {
    const CALL: &str = "rdma_get_request";
    let check = || {
        let listener = listener.get()?;
        let state = lock(&listener.state);
        require(state.is_synchronous, "the listener has an event channel, where its requests are")?;
        state
            .require(&[Stage::Listening])
            .map(|()| (listener.read(|it| it.channel), state.for_requests))
    };
    let Ok((channel, for_requests)) = attempt(CALL, check) else { return -1 };
    let Ok(event) = take(CALL, channel) else { return -1 };
    // SAFETY: it is ours until it is acknowledged.
    let rdma_cm_event { id, event: kind, .. } = unsafe { *event };
    id.trusted().write(|it| it.event = event);
    if kind != RDMA_CM_EVENT_CONNECT_REQUEST {
        return minus_one(CALL, || Err(Fault::new(libc::EIO, "the listener has failed")));
    }
    // The new ID keeps the event, for which the listener need not wait.
    // SAFETY: as above.
    unsafe { super::events::give_to(event, id.trusted()) };
    let prepare = || {
        id.trusted().migrate(None)?;
        for_requests
            .map_or(Ok(()), |(pd, mut settings)| id.trusted().create_plain_qp(pd, &mut settings))
    };
    if minus_one(CALL, prepare) != 0 {
        return abandon(id);
    }
    into.write(id);
    0
}
