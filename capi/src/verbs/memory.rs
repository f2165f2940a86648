//! Protection domains and memory regions.

use std::ffi::c_int;
use std::fs;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs::{Access, raw};

use super::Context;
use crate::abi::*;
use crate::call::{Fault, LACKING, Result, attempt, errno, pointer, require};
use crate::card::Driver;
use crate::object::{Handle, Kind, Object, Slot};

pub struct Pd {
    pub context: Arc<Object<Context>>,
    pub pd: Slot<bareverbs::Pd>,
}

impl Kind for Pd {
    type C = ibv_pd;
    const NAME: &str = "PD";

    /// A request in flight, or a window that was bound, may keep it on the card for longer.
    fn close(this: &Object<Self>) -> Result<()> {
        this.pd.take();
        Ok(())
    }
}

impl Object<Pd> {
    pub fn create(context: &Object<Context>) -> Result<Arc<Self>> {
        let pd = Pd { pd: Slot::new(context.card.device.create_pd()?), context: context.share() };
        Ok(Self::new(pd, &[context], |handle| ibv_pd { context: context.handle(), handle }))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: Handle<Context>) -> Handle<Pd> {
    pointer("ibv_alloc_pd", || Ok(Object::<Pd>::create(context.get()?)?.handle()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Handle<Pd>) -> c_int {
    errno("ibv_dealloc_pd", || pd.destroy())
}

pub struct Mr {
    context: Arc<Object<Context>>,
    pub region: Slot<raw::Mr>,
}

impl Kind for Mr {
    type C = ibv_mr;
    const NAME: &str = "memory region";

    fn close(this: &Object<Self>) -> Result<()> {
        this.region.close(raw::Mr::close)?;
        this.context.card.regions.remove(this.read(|it| it.lkey));
        Ok(())
    }
}

/// The rights among a region's flags. The rest are hints, or are looked at by the caller.
fn rights(flags: u32) -> Result<Access> {
    let other = IBV_ACCESS_ZERO_BASED
        | IBV_ACCESS_ON_DEMAND
        | IBV_ACCESS_HUGETLB
        | IBV_ACCESS_OPTIONAL_RANGE;
    if flags & (IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT) != 0 {
        return Err(LACKING);
    }
    let access = Access::from_bits(flags & !other)
        .ok_or(Fault::invalid("the access flags have an unknown bit"))?;
    let is_written = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    require(
        !is_written || access.contains(Access::LOCAL_WRITE),
        "memory that peers may write needs IBV_ACCESS_LOCAL_WRITE too",
    )?;
    Ok(access)
}

/// Finds what pinning would. A software card pins nothing, and would crash on such memory later.
fn require_mapped(start: usize, len: usize, access: Access) -> Result<()> {
    // A window may let peers write (Linux, `ib_access_writable`).
    let rights = if access.intersects(Access::LOCAL_WRITE | Access::BIND) { "rw" } else { "r" };
    let (mut next, maps) = (start, fs::read("/proc/self/maps")?);
    for line in String::from_utf8_lossy(&maps).lines() {
        let Some(((low, high), rest)) =
            line.split_once(' ').and_then(|it| Some((it.0.split_once('-')?, it.1)))
        else {
            continue;
        };
        let [low, high] = [low, high].map(|it| usize::from_str_radix(it, 16).unwrap_or(0));
        if (low..high).contains(&next) && rest.starts_with(rights) {
            next = high;
        }
    }
    match next - start >= len {
        true => Ok(()),
        false => Err(Fault::new(
            libc::EFAULT,
            format!("the memory at {next:#x} is not mapped with the rights \"{rights}\""),
        )),
    }
}

impl Pd {
    fn memory(&self, start: Opaque, len: usize, access: Access) -> Result<NonNull<[u8]>> {
        require(len != 0, "a region cannot be empty")?;
        require(start.addr().checked_add(len).is_some(), "the region goes past the end of memory")?;
        let start = NonNull::new(start.cast())
            .ok_or(Fault::new(libc::EFAULT, "the address is a null pointer"))?;
        if self.context.card.driver == Driver::Software {
            require_mapped(start.addr().get(), len, access)?;
        }
        Ok(NonNull::slice_from_raw_parts(start, len))
    }
}

fn publish(pd: &Object<Pd>, region: raw::Mr, addr: Opaque, length: usize) -> Handle<Mr> {
    let (context, lkey, rkey) = (&pd.context, region.lkey().0, region.rkey().0);
    context.card.regions.add(pd, &region, length);
    let mr = Mr { context: context.clone(), region: Slot::new(region) };
    let c = |handle| ibv_mr {
        context: context.handle(),
        pd: pd.handle(),
        addr,
        length,
        handle,
        lkey,
        rkey,
    };
    Object::new(mr, &[&**context, pd], c).handle()
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: Handle<Pd>,
    start: Opaque,
    len: usize,
    iova: u64,
    flags: u32,
) -> Handle<Mr> {
    pointer("ibv_reg_mr", || {
        let (pd, access) = (pd.get()?, rights(flags)?);
        let (domain, iova) =
            (pd.pd.get()?, if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 });
        let is_pinned = flags & IBV_ACCESS_ON_DEMAND == 0;
        if !is_pinned
            && (pd.context.card.driver != Driver::Kernel
                || start.is_null()
                || iova != start.addr() as u64)
        {
            return Err(LACKING);
        }
        let memory = pd.memory(start, len, access)?;
        // SAFETY: the program keeps the memory until it has deregistered it.
        let region = unsafe {
            if is_pinned {
                domain.register_at(memory, iova, access)
            } else {
                domain.register_on_demand(memory, access)
            }
        }?;
        Ok(publish(pd, region, start, len))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: Handle<Pd>,
    start: Opaque,
    len: usize,
    iova: u64,
    flags: u32,
) -> Handle<Mr> {
    // SAFETY: the caller's duty is the same.
    unsafe { ibv_reg_mr_iova2(pd, start, len, iova, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: Handle<Pd>,
    start: Opaque,
    len: usize,
    flags: u32,
) -> Handle<Mr> {
    // SAFETY: the caller's duty is the same.
    unsafe { ibv_reg_mr_iova2(pd, start, len, start.addr() as u64, flags) }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: Handle<Pd>,
    offset: u64,
    len: usize,
    iova: u64,
    fd: c_int,
    flags: u32,
) -> Handle<Mr> {
    pointer("ibv_reg_dmabuf_mr", || {
        let pd = pd.get()?;
        if iova != offset || pd.context.card.driver != Driver::Kernel {
            return Err(LACKING);
        }
        // SAFETY: the program keeps it open during the call.
        let buffer = (fd >= 0)
            .then(|| unsafe { BorrowedFd::borrow_raw(fd) })
            .ok_or(Fault::plain(libc::EBADF))?;
        let region =
            bareverbs_linux::register_dmabuf(&pd.pd.get()?, buffer, offset, len, rights(flags)?)?;
        Ok(publish(pd, region, std::ptr::without_provenance_mut(offset as usize), len))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: Handle<Mr>,
    changes: u32,
    pd: Handle<Pd>,
    start: Opaque,
    len: usize,
    flags: u32,
) -> c_int {
    /// The old region is as it was.
    const ERR_INPUT: c_int = -1;
    /// It can only be deregistered.
    const ERR_CMD: c_int = -4;
    let (changes_to, mut failure) = (|bit| changes & bit != 0, ERR_INPUT);
    let all = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    let change = || {
        let mr = mr.get()?;
        require(changes != 0 && changes & !all == 0, "the flags must name what is to change")?;
        require(
            flags == 0 || changes_to(IBV_REREG_MR_CHANGE_ACCESS),
            "there are access flags, but no change of them",
        )?;
        let old = mr.read(|it| *it);
        let pd = if changes_to(IBV_REREG_MR_CHANGE_PD) { pd } else { old.pd }.get()?;
        let is_moved = changes_to(IBV_REREG_MR_CHANGE_TRANSLATION);
        let (addr, length) = if is_moved { (start, len) } else { (old.addr, old.length) };
        mr.region.with(|region| {
            let access = if changes_to(IBV_REREG_MR_CHANGE_ACCESS) {
                rights(flags)?
            } else {
                region.access()
            };
            let memory = pd.memory(addr, length, access)?;
            failure = ERR_CMD;
            // SAFETY: the program keeps the memory, and has no request outstanding that uses it.
            unsafe { region.reregister(&pd.pd.get()?, is_moved.then_some(memory), access) }?;
            mr.context.card.regions.remove(old.lkey);
            mr.context.card.regions.add(pd, region, length);
            mr.write(|it| {
                *it = ibv_mr {
                    pd: pd.handle(),
                    addr,
                    length,
                    lkey: region.lkey().0,
                    rkey: region.rkey().0,
                    ..old
                }
            });
            mr.life.set_parents(&[&*mr.context, pd]);
            Result::<_>::Ok(())
        })
    };
    attempt("ibv_rereg_mr", change).map_or(failure, |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Handle<Mr>) -> c_int {
    errno("ibv_dereg_mr", || mr.destroy())
}
