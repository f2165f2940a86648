//! Creating and destroying queue pairs, and their multicast groups.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;

use bareverbs::{
    Datagram, Gid, Lid, QpConfig, QpSizes, Receiving, Reliable, Transport, Unreliable, Xrc,
};

use super::builder::{self, Batch};
use super::queues::{self, Control, Parts, Receives, Sends, Variant, with_control};
use super::{Context, Cq, Pd, Srq};
use crate::abi::*;
use crate::call::{Fault, LACKING, Result, errno, given, only, pointer, require};
use crate::object::{Any, Handle, Kind, Object, destroyed};
use crate::process::{Mutex, Spin, lock};

const LEAST_SENDS: u32 = 4;

pub struct Qp {
    pub sends: Spin<Sends>,
    /// `IBV_SEND_SIGNALED` if every send has that flag, and otherwise zero.
    pub flags: u32,
    pub receives: Spin<Receives>,
    /// It is locked first.
    pub control: Mutex<Control>,
    /// What `ibv_wr_start` and those that follow build, if it was created for them.
    pub batch: Option<Spin<Batch>>,
    pub cap: ibv_qp_cap,
    pub context: Arc<Object<Context>>,
    groups: Mutex<Vec<Gid>>,
}

impl Kind for Qp {
    type C = ibv_qp_ex;
    const NAME: &str = "QP";

    fn close(this: &Object<Self>) -> Result<()> {
        let control = &mut *lock(&this.control);
        match mem::take(control) {
            Control::XrcReceiver(receiver) => receiver.close().map_err(|it| {
                *control = Control::XrcReceiver(it.handle);
                it.error
            })?,
            other => {
                *control = other;
                this.stop(control, true)?;
            }
        }
        this.context.card.qps.remove(this.read(|it| it.qp_base.qp_num), this);
        Ok(())
    }

    fn discard_events(this: &Object<Self>) {
        this.context.discard_events_of(this);
    }
}

fn config<T: Transport>(cap: &ibv_qp_cap) -> QpConfig<T> {
    let config = QpConfig::default().send_depth(cap.max_send_wr).recv_depth(cap.max_recv_wr);
    config
        .send_sges(cap.max_send_sge)
        .recv_sges(cap.max_recv_sge)
        .inline_bytes(cap.max_inline_data)
        .start_in_reset()
}

/// The objects that a QP with queues is made of.
struct Makings<'a> {
    pd: &'a Object<Pd>,
    cqs: [&'a Object<Cq>; 2],
    srq: Option<&'a Object<Srq>>,
}

impl Makings<'_> {
    fn alone<T: Variant>(&self, cap: &ibv_qp_cap) -> Result<(QpSizes, Parts)> {
        let [send, recv] = self.cqs.map(|it| it.handle.get());
        let qp = self.pd.pd.get()?.create_qp(&send?, &recv?, config::<T>(cap))?;
        Ok((qp.sizes(), T::split(qp)))
    }

    fn create<T: Variant + Receiving>(&self, cap: &ibv_qp_cap) -> Result<(QpSizes, Parts)> {
        let Some(srq) = self.srq else { return self.alone::<T>(cap) };
        let [send, recv] = self.cqs.map(|it| it.handle.get());
        let qp = self.pd.pd.get()?.create_qp_with_srq(
            &send?,
            &recv?,
            &srq.for_transport()?,
            config::<T>(cap),
        )?;
        Ok((qp.sizes(), T::split(qp)))
    }
}

impl From<ibv_qp_init_attr> for ibv_qp_init_attr_ex {
    fn from(
        ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }: ibv_qp_init_attr,
    ) -> Self {
        Self { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all, ..Default::default() }
    }
}

impl Object<Qp> {
    /// It leaves the sizes that the QP really has in `settings`.
    pub fn create(
        context: &Object<Context>,
        settings: &mut ibv_qp_init_attr_ex,
    ) -> Result<Arc<Self>> {
        let (mask, qp_type, mut cap) = (settings.comp_mask, settings.qp_type, settings.cap);
        // C's providers round a send queue up, and programs rely on the slack.
        let most = context.card.device.info().limits.queue_depth;
        if (1..most).contains(&cap.max_send_wr) {
            cap.max_send_wr = cap.max_send_wr.next_power_of_two().max(LEAST_SENDS).min(most);
        }
        let cap = &cap;
        let known = IBV_QP_INIT_ATTR_PD
            | IBV_QP_INIT_ATTR_XRCD
            | IBV_QP_INIT_ATTR_CREATE_FLAGS
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        only(mask, known)?;
        only(if mask & IBV_QP_INIT_ATTR_CREATE_FLAGS == 0 { 0 } else { settings.create_flags }, 0)?;
        if qp_type == IBV_QPT_XRC_RECV {
            require(mask & IBV_QP_INIT_ATTR_XRCD != 0, "an XRC receiver needs an XRC domain")?;
            let domain = settings.xrcd.get()?;
            let receiver = domain.domain()?.create_receiver(QpConfig::xrc().start_in_reset())?;
            return domain.publish(receiver, settings.qp_context);
        }
        require(mask & IBV_QP_INIT_ATTR_PD != 0, "a QP needs a PD")?;
        let is_xrc = qp_type == IBV_QPT_XRC_SEND;
        let (pd, send_cq) = (settings.pd.get()?, settings.send_cq.get()?);
        let (recv_cq, srq) = if is_xrc {
            (send_cq, None)
        } else {
            (settings.recv_cq.get()?, settings.srq.optional()?)
        };
        let is_extended = mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
        if is_extended {
            only(
                settings.send_ops_flags,
                builder::operations(qp_type, context.card.device.info().features),
            )?;
        }
        let makings = Makings { pd, cqs: [send_cq, recv_cq], srq };
        let (sizes, parts) = match qp_type {
            IBV_QPT_RC => makings.create::<Reliable>(cap),
            IBV_QPT_UC => makings.create::<Unreliable>(cap),
            IBV_QPT_UD => makings.create::<Datagram>(cap),
            IBV_QPT_XRC_SEND => makings.alone::<Xrc>(cap),
            _ => Err(LACKING),
        }?;
        settings.cap = ibv_qp_cap {
            max_send_wr: sizes.send_depth,
            max_recv_wr: sizes.recv_depth,
            max_send_sge: sizes.send_sges,
            max_recv_sge: sizes.recv_sges,
            max_inline_data: sizes.inline_bytes,
        };
        let c = ibv_qp {
            qp_context: settings.qp_context,
            pd: pd.handle(),
            send_cq: send_cq.handle(),
            recv_cq: if is_xrc { Handle::NULL } else { recv_cq.handle() },
            srq: srq.map_or(Handle::NULL, Object::handle),
            qp_type,
            ..Default::default()
        };
        let mut parents: Vec<&dyn Any> = vec![pd, send_cq, recv_cq];
        parents.extend(srq.map(|it| it as &dyn Any));
        let flags = if settings.sq_sig_all == 0 { 0 } else { IBV_SEND_SIGNALED };
        Self::publish(context, parts, (c, settings.cap), (flags, is_extended), parents)
    }

    pub(super) fn publish<'a>(
        context: &'a Object<Context>,
        (sends, receives, control): Parts,
        (c, cap): (ibv_qp, ibv_qp_cap),
        (flags, is_extended): (u32, bool),
        mut parents: Vec<&'a dyn Any>,
    ) -> Result<Arc<Self>> {
        let qp_num = with_control!(&control, it => it.qpn().0)?;
        let qp = Qp {
            sends: Spin::new(sends),
            flags,
            receives: Spin::new(receives),
            control: Mutex::new(control),
            batch: is_extended.then(Spin::default),
            cap,
            context: context.share(),
            groups: Mutex::default(),
        };
        parents.push(context);
        let c = |handle| ibv_qp_ex {
            qp_base: ibv_qp { context: context.handle(), handle, qp_num, ..c },
            ..builder::table()
        };
        let this = Self::new(qp, &parents, c);
        context.card.qps.add(qp_num, &this);
        Ok(this)
    }

    /// Resets it, and with `destroys` also destroys it. That needs every part, and both CQs.
    pub(super) fn stop(&self, control: &mut Control, destroys: bool) -> Result<()> {
        let (sends, receives) = (&mut *self.sends.lock(), &mut *self.receives.lock());
        let (send, recv) = self.read(|it| (it.qp_base.send_cq, it.qp_base.recv_cq));
        let mut cqs: Vec<_> = [send, recv].into_iter().filter(|it| !it.is_null()).collect();
        // Every thread takes two CQs' locks in the same order.
        cqs.sort_by_key(|it| it.address());
        cqs.dedup();
        let mut guards: Vec<_> = cqs.iter().map(|it| it.trusted().ring.lock()).collect();
        let mut rings = guards.iter_mut().filter_map(|it| it.as_mut());
        let cqs = match (rings.next().ok_or_else(|| destroyed(Cq::NAME))?, rings.next()) {
            (one, None) => one.into(),
            (one, Some(other)) => (one, other).into(),
        };
        let outcome;
        ((*sends, *receives, *control), outcome) = queues::stop(
            (mem::take(sends), mem::take(receives), mem::take(control)),
            cqs,
            destroys,
        );
        outcome
    }

    pub fn set_attached(&self, group: Gid, lid: Lid, is_attached: bool) -> Result<()> {
        let Control::Ud(control) = &*lock(&self.control) else {
            return Err(Fault::invalid("only a UD QP can be in a multicast group"));
        };
        if is_attached { control.attach(group, lid) } else { control.detach(group, lid) }?;
        let mut groups = lock(&self.groups);
        groups.retain(|&it| it != group);
        groups.extend(is_attached.then_some(group));
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: Handle<Pd>, settings: Option<&mut ibv_qp_init_attr>) -> Handle<Qp> {
    pointer("ibv_create_qp", || {
        let settings = given(settings)?;
        let mut extended =
            ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..(*settings).into() };
        let qp = Object::<Qp>::create(&pd.get()?.context, &mut extended)?;
        settings.cap = extended.cap;
        Ok(qp.handle())
    })
}

pub extern "C" fn create_extended(
    context: Handle<Context>,
    settings: Option<&mut ibv_qp_init_attr_ex>,
) -> Handle<Qp> {
    pointer("ibv_create_qp_ex", || {
        Ok(Object::<Qp>::create(context.get()?, given(settings)?)?.handle())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Handle<Qp>) -> Handle<Qp> {
    if qp.trusted().batch.is_some() { qp } else { Handle::NULL }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(qp: Handle<Qp>) -> c_int {
    errno("ibv_destroy_qp", || match qp.get().map(|it| lock(&it.groups).len()) {
        Ok(count @ 1..) => Err(Fault::new(
            libc::EBUSY,
            format!("the QP is still attached to multicast groups ({count})"),
        )),
        _ => qp.destroy(),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: Handle<Qp>, group: Option<&ibv_gid>, lid: u16) -> c_int {
    errno("ibv_attach_mcast", || qp.get()?.set_attached((*given(group)?).into(), Lid(lid), true))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: Handle<Qp>, group: Option<&ibv_gid>, lid: u16) -> c_int {
    errno("ibv_detach_mcast", || qp.get()?.set_attached((*given(group)?).into(), Lid(lid), false))
}

/// Zero says that a program must not poll on the data itself.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: Handle<Qp>, _: u32, _: u32) -> c_int {
    0
}
