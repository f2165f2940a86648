//! Shared receive queues.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;

use bareverbs::raw::{self, Raw};
use bareverbs::{Receiving, Reliable, SrqConfig, SrqHandle, Xrc};

use super::{Context, Cq, Pd};
use crate::abi::*;
use crate::call::{Fault, LACKING, Result, errno, give, given, only, pointer, require};
use crate::object::{Any, Handle, Kind, Object, destroyed};
use crate::process::Spin;

#[derive(Default)]
#[repr(u8)]
pub enum Shared {
    Basic(raw::Srq<Reliable>),
    Xrc(raw::Srq<Xrc>),
    #[default]
    None,
}

macro_rules! with_queue {
    ($shared:expr, $it:ident => $work:expr) => {
        match $shared {
            Shared::Basic($it) => Ok($work),
            Shared::Xrc($it) => Ok($work),
            Shared::None => Err(destroyed(Srq::NAME)),
        }
    };
}

pub struct Srq {
    pub queue: Spin<Shared>,
    pub context: Arc<Object<Context>>,
    /// With XRC, where its receives complete.
    cq: Option<Arc<Object<Cq>>>,
    number: u32,
    pub depth: u32,
}

impl Kind for Srq {
    type C = ibv_srq;
    const NAME: &str = "SRQ";

    fn close(this: &Object<Self>) -> Result<()> {
        let (queue, mut ring) =
            (&mut *this.queue.lock(), this.cq.as_ref().map(|it| it.ring.lock()));
        let closed = match (mem::take(queue), ring.as_mut().and_then(|it| it.as_mut())) {
            (Shared::Basic(srq), _) => {
                srq.close().map_err(|it| (Shared::Basic(it.handle), it.error))
            }
            (Shared::Xrc(srq), Some(cq)) => {
                srq.close(cq).map_err(|it| (Shared::Xrc(it.handle), it.error))
            }
            _ => Ok(()),
        };
        if let Err((kept, error)) = closed {
            *queue = kept;
            return Err(error.into());
        }
        this.context.card.srqs.remove(this.number, this);
        Ok(())
    }

    fn discard_events(this: &Object<Self>) {
        this.context.discard_events_of(this);
    }
}

impl Object<Srq> {
    /// It leaves the sizes that the queue really has in `settings`.
    pub fn create(settings: &mut ibv_srq_init_attr_ex) -> Result<Arc<Self>> {
        const XRC: u32 = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        let mask = settings.comp_mask;
        only(mask, IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | XRC)?;
        require(mask & IBV_SRQ_INIT_ATTR_PD != 0, "an SRQ needs a PD")?;
        let (pd, config) =
            (settings.pd.get()?, SrqConfig::new(settings.attr.max_wr).sges(settings.attr.max_sge));
        let (context, mut parents): (_, Vec<&dyn Any>) = (&pd.context, vec![&*pd.context, pd]);
        let (queue, cq) = match if mask & IBV_SRQ_INIT_ATTR_TYPE == 0 {
            IBV_SRQT_BASIC
        } else {
            settings.srq_type
        } {
            IBV_SRQT_BASIC => (Shared::Basic(pd.pd.get()?.create_raw_srq(config)?), None),
            IBV_SRQT_XRC => {
                require(mask & XRC == XRC, "an SRQ for XRC needs an XRC domain and a CQ")?;
                let (domain, cq) = (settings.xrcd.get()?, settings.cq.get()?);
                parents.extend([domain as &dyn Any, cq]);
                (
                    Shared::Xrc(pd.pd.get()?.create_xrc_srq(
                        &domain.domain()?,
                        &cq.handle.get()?,
                        config,
                    )?),
                    Some(cq.share()),
                )
            }
            _ => return Err(LACKING),
        };
        let number;
        (number, settings.attr.max_wr, settings.attr.max_sge) =
            with_queue!(&queue, it => (it.number().0, it.depth(), it.sges()))?;
        let srq = Srq {
            queue: Spin::new(queue),
            context: context.clone(),
            cq,
            number,
            depth: settings.attr.max_wr,
        };
        let (srq_context, pd) = (settings.srq_context, pd.handle());
        let this = Self::new(srq, &parents, |handle| ibv_srq {
            context: context.handle(),
            srq_context,
            pd,
            handle,
            ..Default::default()
        });
        context.card.srqs.add(number, &this);
        Ok(this)
    }

    pub fn for_transport<T: Receiving>(&self) -> Result<SrqHandle<T, Raw>> {
        match &*self.queue.lock() {
            Shared::Basic(queue) => Ok(queue.for_transport()),
            _ => Err(Fault::invalid("an SRQ for XRC serves only its XRC domain")),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(
    pd: Handle<Pd>,
    settings: Option<&mut ibv_srq_init_attr>,
) -> Handle<Srq> {
    pointer("ibv_create_srq", || {
        let ibv_srq_init_attr { srq_context, attr } = given(settings)?;
        let comp_mask = IBV_SRQ_INIT_ATTR_PD;
        let mut extended = ibv_srq_init_attr_ex {
            srq_context: *srq_context,
            attr: *attr,
            comp_mask,
            pd,
            ..Default::default()
        };
        let srq = Object::<Srq>::create(&mut extended)?;
        *attr = extended.attr;
        Ok(srq.handle())
    })
}

pub extern "C" fn create_extended(
    _: Handle<Context>,
    settings: Option<&mut ibv_srq_init_attr_ex>,
) -> Handle<Srq> {
    pointer("ibv_create_srq_ex", || Ok(Object::<Srq>::create(given(settings)?)?.handle()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(
    srq: Handle<Srq>,
    attributes: Option<&ibv_srq_attr>,
    mask: u32,
) -> c_int {
    errno("ibv_modify_srq", || {
        require(mask & IBV_SRQ_MAX_WR == 0, "an SRQ's depth cannot change")?;
        only(mask, IBV_SRQ_LIMIT)?;
        let (srq, limit) = (srq.get()?, given(attributes)?.srq_limit);
        if mask == 0 { Ok(()) } else { with_queue!(&*srq.queue.lock(), it => it.set_limit(limit)?) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Handle<Srq>, into: Out<'_, ibv_srq_attr>) -> c_int {
    errno("ibv_query_srq", || {
        give(
            into,
            with_queue!(&*srq.get()?.queue.lock(), it => ibv_srq_attr { max_wr: it.depth(), max_sge: it.sges(), srq_limit: it.limit()? })?,
        )
    })
}

pub extern "C" fn number(srq: Handle<Srq>, into: Out<'_, u32>) -> c_int {
    errno("ibv_get_srq_num", || give(into, srq.get()?.number))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(srq: Handle<Srq>) -> c_int {
    errno("ibv_destroy_srq", || srq.destroy())
}
