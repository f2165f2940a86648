//! Paths and address handles.

use std::cell::UnsafeCell;
use std::ffi::c_int;

use bareverbs::{AddressHandle, GRH_BYTES, Lid, Path, Qpn, Route, Source};

use super::{Context, Pd};
use crate::abi::*;
use crate::call::{Fault, Result, errno, give, given, minus_one, pointer};
use crate::object::{Handle, Kind, Object, destroyed};

impl From<&ibv_ah_attr> for Path {
    fn from(it: &ibv_ah_attr) -> Self {
        let mut path = Self::new(it.port_num, Lid(it.dlid));
        (path.service_level, path.path_bits, path.rate) = (it.sl, it.src_path_bits, it.static_rate);
        path.route = (it.is_global != 0).then(|| {
            let mut route = Route::new(it.grh.dgid.into(), it.grh.sgid_index.into());
            (route.hop_limit, route.traffic_class) = (it.grh.hop_limit, it.grh.traffic_class);
            route.flow_label = it.grh.flow_label;
            route
        });
        path
    }
}

impl From<Path> for ibv_ah_attr {
    fn from(path: Path) -> Self {
        let grh = path.route.map(
            |Route { gid, gid_index, hop_limit, traffic_class, flow_label, .. }| ibv_global_route {
                dgid: gid.into(),
                flow_label,
                sgid_index: gid_index as u8,
                hop_limit,
                traffic_class,
            },
        );
        Self {
            grh: grh.unwrap_or_default(),
            dlid: path.lid.0,
            sl: path.service_level,
            src_path_bits: path.path_bits,
            static_rate: path.rate,
            is_global: grh.is_some().into(),
            port_num: path.port,
        }
    }
}

/// It has no lock, since every datagram reads it.
pub struct Ah(UnsafeCell<Option<AddressHandle>>);

impl Kind for Ah {
    type C = ibv_ah;
    const NAME: &str = "address handle";

    fn close(this: &Object<Self>) -> Result<()> {
        // SAFETY: the program posts with it in no other thread meanwhile.
        unsafe { *this.0.get() = None };
        Ok(())
    }
}

impl Handle<Ah> {
    #[inline]
    pub fn address_handle<'a>(self) -> Result<&'a AddressHandle> {
        given((!self.is_null()).then_some(()))?;
        // SAFETY: the program does not destroy it during the post that it is for.
        unsafe { &*self.trusted().0.get() }.as_ref().ok_or_else(|| destroyed(Ah::NAME))
    }
}

fn create(pd: &Object<Pd>, path: &Path) -> Result<Handle<Ah>> {
    let ah = Ah(Some(pd.pd.get()?.create_address(path)?).into());
    Ok(Object::new(ah, &[&*pd.context, pd], |handle| ibv_ah {
        context: pd.context.handle(),
        pd: pd.handle(),
        handle,
    })
    .handle())
}

fn way_back(
    context: &Context,
    port: u8,
    wc: Option<&ibv_wc>,
    grh: Option<&[u8; GRH_BYTES]>,
) -> Result<Path> {
    let wc = given(wc)?;
    let mut source = Source::new(Qpn(wc.src_qp), Lid(wc.slid));
    (source.service_level, source.path_bits) = (wc.sl, wc.dlid_path_bits);
    source.has_route_header = wc.wc_flags & IBV_WC_GRH != 0;
    let grh = grh.or((!source.has_route_header).then_some(&[0; _]));
    Ok(context.card.device.reply_path(
        port,
        source,
        grh.ok_or(Fault::invalid("that completion needs its GRH"))?,
    )?)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Handle<Pd>, path: Option<&ibv_ah_attr>) -> Handle<Ah> {
    pointer("ibv_create_ah", || create(pd.get()?, &given(path)?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    context: Handle<Context>,
    port: u8,
    wc: Option<&ibv_wc>,
    grh: Option<&[u8; GRH_BYTES]>,
    into: Out<'_, ibv_ah_attr>,
) -> c_int {
    minus_one("ibv_init_ah_from_wc", || give(into, way_back(context.get()?, port, wc, grh)?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Handle<Pd>,
    wc: Option<&ibv_wc>,
    grh: Option<&[u8; GRH_BYTES]>,
    port: u8,
) -> Handle<Ah> {
    pointer("ibv_create_ah_from_wc", || {
        create(pd.get()?, &way_back(&pd.get()?.context, port, wc, grh)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(ah: Handle<Ah>) -> c_int {
    errno("ibv_destroy_ah", || ah.destroy())
}
