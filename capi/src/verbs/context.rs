//! An open device, with the tables through which `verbs.h` calls us.

use std::ffi::c_int;
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::events::AsyncEvent;
use super::{cq, device, keys, poll, post, qp, query, receive, srq, window, xrc};
use crate::abi::*;
use crate::call::{Result, given, minus_one, pointer};
use crate::card::{Card, Driver};
use crate::object::{Any, Handle, Kind, Object, Slot, inherited};
use crate::process::{CONTEXTS, Process};
use crate::queue::Queue;

pub struct Context {
    pub card: &'static Card,
    pub events: Queue<AsyncEvent>,
    /// Programs duplicate `cmd_fd` before they find that they cannot import it.
    commands: Slot<File>,
}

impl Kind for Context {
    type C = verbs_context;
    const NAME: &str = "context";
    const OFFSET: usize = offset_of!(verbs_context, context);

    /// As with the kernel, what the program has not destroyed goes with it. Each object has its
    /// context as a parent, and users go before what they use.
    fn close(this: &Object<Self>) -> Result<()> {
        let mut left = Process::this().children(this);
        left.sort_by_key(|it| {
            ["QP", "memory window"].iter().position(|&name| name == it.name()).unwrap_or(2)
        });
        left.iter().try_for_each(|it| it.end())?;
        CONTEXTS.lock().retain(|it| it.handle() != this.handle());
        this.events.close();
        this.commands.take();
        Ok(())
    }
}

impl Object<Context> {
    pub fn open() -> Result<Arc<Self>> {
        let (card, events, commands) =
            (Process::this().card()?, Queue::new()?, File::open("/dev/null")?);
        let mut ops = ibv_context_ops {
            alloc_mw: window::allocate as _,
            bind_mw: window::bind as _,
            dealloc_mw: window::free as _,
            poll_cq: poll::poll_cq as _,
            req_notify_cq: cq::arm as _,
            post_srq_recv: receive::post_srq_recv as _,
            post_send: post::post_send as _,
            post_recv: receive::post_recv as _,
            ..Default::default()
        };
        if card.driver == Driver::Software {
            ops.poll_cq = poll::poll_and_yield as _;
            (ops.post_send, ops.post_recv) = (keys::post_send as _, keys::post_recv as _);
            ops.post_srq_recv = keys::post_srq_recv as _;
        }
        let context = ibv_context {
            device: given(device::listed())?,
            ops,
            cmd_fd: commands.as_raw_fd(),
            async_fd: events.fd(),
            num_comp_vectors: card.device.info().limits.completion_vectors as c_int,
            abi_compat: usize::MAX,
            ..Default::default()
        };
        let this = Self::new(Context { card, events, commands: Slot::new(commands) }, &[], |_| {
            verbs_context {
                query_port: query::port as _,
                query_rt_values: query::clock as _,
                create_cq_ex: cq::create_extended as _,
                query_device_ex: query::extended_device as _,
                open_qp: xrc::open_qp as _,
                create_qp_ex: qp::create_extended as _,
                get_srq_num: srq::number as _,
                create_srq_ex: srq::create_extended as _,
                open_xrcd: xrc::open as _,
                close_xrcd: xrc::close as _,
                sz: size_of::<verbs_context>(),
                context,
                ..Default::default()
            }
        });
        CONTEXTS.lock().push(this.clone());
        Ok(this)
    }

    /// In a forked child, has the data path fail. So that path need not ask whose it is.
    pub fn disable(&self) {
        extern "C" fn post(_: Opaque, first: Opaque, bad: Out<'_, Opaque>) -> c_int {
            bad.map(|bad| bad.write(first));
            inherited().report("posting")
        }
        extern "C" fn poll(_: Opaque, _: c_int, _: Opaque) -> c_int {
            -inherited().report("ibv_poll_cq")
        }
        self.write(|verbs_context { context: ibv_context { ops, .. }, .. }| {
            (ops.post_send, ops.post_recv, ops.post_srq_recv) = (post as _, post as _, post as _);
            ops.poll_cq = poll as _;
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: Option<&ibv_device>) -> Handle<Context> {
    pointer("ibv_open_device", || given(device).and_then(|_| Ok(Object::open()?.handle())))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Handle<Context>) -> c_int {
    minus_one("ibv_close_device", || match context.get() {
        Ok(context) => context.end(),
        Err(_) => context.destroy(),
    })
}
