//! Memory windows.

use std::ffi::c_int;

use bareverbs::{Access, Rkey, Span, Window, WindowKind, raw};

use super::{Pd, Qp};
use crate::abi::*;
use crate::call::{Fault, Result, errno, pointer, require};
use crate::object::{Handle, Kind, Object, Slot};

pub struct Mw(Slot<(Window, Option<raw::Mr>)>);

impl Kind for Mw {
    type C = ibv_mw;
    const NAME: &str = "memory window";

    /// A bind that has not completed keeps it on the card until then.
    fn close(this: &Object<Self>) -> Result<()> {
        this.0.take();
        Ok(())
    }
}

pub extern "C" fn allocate(pd: Handle<Pd>, kind: u32) -> Handle<Mw> {
    pointer("ibv_alloc_mw", || {
        let pd = pd.get()?;
        let window = pd.pd.get()?.create_window(match kind {
            IBV_MW_TYPE_1 => WindowKind::Type1,
            IBV_MW_TYPE_2 => WindowKind::Type2,
            _ => return Err(Fault::invalid("a window is of type 1 or 2")),
        })?;
        let (rkey, context) = (window.rkey().0, pd.context.handle());
        let c = |handle| ibv_mw { context, pd: pd.handle(), rkey, handle, kind };
        Ok(Object::new(Mw(Slot::new((window, None))), &[&*pd.context, pd], c).handle())
    })
}

pub extern "C" fn free(window: Handle<Mw>) -> c_int {
    errno("ibv_dealloc_mw", || window.destroy())
}

pub extern "C" fn bind(qp: Handle<Qp>, mw: Handle<Mw>, bind: &ibv_mw_bind) -> c_int {
    errno("ibv_bind_mw", || {
        let (qp, window) = (qp.get()?, mw.get()?);
        let rkey = window.read(|it| it.rkey & !0xff | it.rkey.wrapping_add(1) & 0xff);
        let (ibv_mw_bind { wr_id, send_flags, bind_info }, opcode) = (*bind, IBV_WR_BIND_MW);
        let bind_mw = Bind { mw, rkey, bind_info };
        // SAFETY: a bind has no list.
        unsafe {
            qp.post(&ibv_send_wr { wr_id, opcode, send_flags, bind_mw, ..Default::default() })
        }?;
        window.write(|it| it.rkey = rkey);
        Ok(())
    })
}

impl Bind {
    /// Gives `post` the parts of the request.
    pub fn post(&self, post: impl FnOnce(&Window, Span<'_>, Access) -> Result<()>) -> Result<()> {
        let (mw, ibv_mw_bind_info { mr, addr, length, mw_access_flags }) =
            (self.mw.get()?, self.bind_info);
        // A card looks only at these.
        let access =
            Access::from_bits_retain(mw_access_flags) & (Access::REMOTE | Access::ZERO_BASED);
        mw.0.with(|(window, nowhere)| {
            window.choose_next_key(Rkey(self.rkey))?;
            let Some(mr) = mr.optional()?.filter(|_| length != 0) else {
                require(length == 0, "a bind of some bytes needs a region")?;
                // A bind of no bytes frees the window, but a card's descriptor still names a region.
                let create = || {
                    Result::<_>::Ok(mw.read(|it| it.pd).get()?.pd.get()?.allocate(1, Access::BIND)?)
                };
                let region = nowhere.take().map_or_else(create, Ok)?;
                return post(window, nowhere.insert(region).span(0, 0)?, Access::empty());
            };
            mr.region.with(|region| {
                let offset = addr
                    .checked_sub(region.remote().address)
                    .and_then(|it| usize::try_from(it).ok());
                let offset =
                    offset.ok_or(Fault::invalid("the window starts outside its region"))?;
                post(window, region.span(offset, length.try_into().unwrap_or(usize::MAX))?, access)
            })
        })
    }
}
