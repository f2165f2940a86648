//! Memory that the library allocates for a program, and the call that registers in every way.

use std::ops::Range;

use memmap2::{MmapMut, MmapOptions};

use super::memory::{ibv_reg_dmabuf_mr, ibv_reg_mr_iova2};
use super::{Mr, Pd};
use crate::abi::*;
use crate::call::{Result, attempt, errno, give, given, only, require};
use crate::object::{Handle, Kind, Object, Slot};

pub struct Buffer {
    pages: Slot<MmapMut>,
    addresses: Range<usize>,
}

impl Kind for Buffer {
    type C = ();
    const NAME: &str = "buffer";

    fn close(this: &Object<Self>) -> Result<()> {
        this.pages.take();
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_buf(pd: Handle<Pd>, len: usize, into: Out<'_, Handle<Buffer>>) -> Opaque {
    let allocate = || {
        let (pd, into, mut pages) =
            (pd.get()?, given(into)?, MmapOptions::new().len(len).map_anon()?);
        let start = pages.as_mut_ptr();
        let buffer =
            Buffer { pages: Slot::new(pages), addresses: start.addr()..start.addr() + len };
        give(Some(into), Object::new(buffer, &[&*pd.context, pd], |_| ()).handle())
            .map(|()| start.cast())
    };
    attempt("ibv_alloc_buf", allocate).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_buf(buffer: Handle<Buffer>) {
    errno("ibv_free_buf", || buffer.destroy());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_ex(
    pd: Handle<Pd>,
    settings: Option<&ibv_mr_init_attr>,
) -> Handle<Mr> {
    const OF_FILE: u32 = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET;
    let has = |it: &ibv_mr_init_attr, bits| it.comp_mask & u64::from(bits) != 0;
    let check = || {
        let it = given(settings)?;
        only(
            it.comp_mask,
            IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_ADDR | OF_FILE | IBV_REG_MR_MASK_BUF,
        )?;
        require(
            has(it, IBV_REG_MR_MASK_ADDR) != has(it, IBV_REG_MR_MASK_FD),
            "a region needs an address or a file, and not both",
        )?;
        if has(it, IBV_REG_MR_MASK_BUF) {
            let (buffer, pd) = (it.buf.get()?, pd.get()?);
            let is_inside = buffer.addresses.contains(&it.addr.addr())
                && it.length <= buffer.addresses.end - it.addr.addr();
            require(
                !has(it, OF_FILE) && is_inside && buffer.life.has_parent(pd),
                "the region must be inside its buffer, and of the same PD",
            )?;
        }
        Ok(it)
    };
    let Ok(it) = attempt("ibv_reg_mr_ex", check) else { return Handle::NULL };
    let or = |bit, given, usual| if has(it, bit) { given } else { usual };
    // SAFETY: the caller's duty is the same.
    unsafe {
        if has(it, IBV_REG_MR_MASK_ADDR) {
            return ibv_reg_mr_iova2(
                pd,
                it.addr,
                it.length,
                or(IBV_REG_MR_MASK_IOVA, it.iova, it.addr.addr() as u64),
                it.access,
            );
        }
        let offset = or(IBV_REG_MR_MASK_FD_OFFSET, it.fd_offset, 0);
        ibv_reg_dmabuf_mr(
            pd,
            offset,
            it.length,
            or(IBV_REG_MR_MASK_IOVA, it.iova, 0),
            it.fd,
            it.access,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_buf_mr(
    pd: Handle<Pd>,
    buf: Handle<Buffer>,
    addr: Opaque,
    length: usize,
    access: u32,
) -> Handle<Mr> {
    let comp_mask = (IBV_REG_MR_MASK_BUF | IBV_REG_MR_MASK_ADDR).into();
    // SAFETY: the caller's duty is the same.
    unsafe {
        ibv_reg_mr_ex(
            pd,
            Some(&ibv_mr_init_attr { length, access, comp_mask, addr, buf, ..Default::default() }),
        )
    }
}
