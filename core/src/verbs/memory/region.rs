//! Memory regions, at the raw level.

use core::mem;
use core::ptr::NonNull;

use crate::backend::{AnyMr, Backing, Counted, DmaBuffer, Keys, MrSpec};
use crate::sync::{Acquire, AtomicU32};
use crate::types::Sge;
use crate::{Access, CloseError, Error, Features, Lkey, Pd, Quantity, Remote, Result, Rkey, Span};

/// The most bytes in a message, and so in one entry of a gather or scatter list.
pub(crate) const MAX_MESSAGE: u32 = i32::MAX as u32;

#[derive(Debug)]
pub(crate) struct MrCore {
    object: AnyMr,
    /// The memory, if the region allocated it.
    memory: Option<DmaBuffer>,
    pub keys: Keys,
    pub spec: MrSpec,
    pub pd: Pd,
    /// How many binds, and sends from `Exposed` memory, name it that have not ended.
    pub posted: AtomicU32,
}

impl MrCore {
    /// How work requests and peers name its first byte.
    pub fn address(&self) -> u64 {
        self.spec.address
    }

    /// Refuses a range that is not inside the region.
    #[inline]
    pub fn contains(&self, offset: usize, len: usize) -> Result<()> {
        Quantity::RangeEnd.at_most((offset as u64).saturating_add(len as u64), self.spec.len as u64)
    }
}

impl Drop for MrCore {
    fn drop(&mut self) {
        if self.object.close().is_err() {
            mem::forget(self.memory.take());
        }
    }
}

/// A registered region of memory. Work requests and peers address it by its CPU address, unless it
/// was [given another](Pd::register_at).
///
/// # Old keys
///
/// A closed region's key returns in the end, and a peer that kept it can then use the new region
/// if their addresses overlap. [`Exposed`](crate::Exposed) memory has no such limit. This is how
/// many regions and windows are created before a key can return, if `free` is the
/// [profile](crate::Profile::regions)'s regions less those alive:
///
/// | Driver | At least | With the default profile and few alive |
/// |---|---|---|
/// | Ours, mlx4 | `free` × 2²⁴ ÷ the table's size | 8 million |
/// | Ours, mthca | `free` × 2³² ÷ the table's size; 2²³ on a one-port InfiniHost III Lx | 2 billion; 4 million |
/// | Ours, bnxt_re | `free` + 256 | 16,640 |
/// | Ours, mlx5 | 256 at worst, as the firmware chooses | 65,792 on the software card |
///
/// A window's key also returns to the same window after 256 binds.
///
/// Under Linux the kernel chooses. With default tables, a key returns after 8,192 have been closed
/// on mlx4 (a window's after 32), 32,768 on mthca and half a million on rxe. On mlx5 and
/// bnxt_re it may return at once.
#[derive(Debug)]
pub struct Mr(pub(crate) Counted<MrCore>);

fn cpu_address(pointer: NonNull<u8>) -> u64 {
    pointer.as_ptr().expose_provenance() as u64
}

impl Pd {
    /// Registers the caller's own memory, of any alignment.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until the region has been closed, or it and every window that
    /// was bound to it have been dropped. It is writable if `access` lets anyone write. Whatever
    /// `access` allows peers may happen at any time, so no Rust reference may rule that out.
    pub unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> Result<Mr> {
        let spec = self.describe(memory.cast(), memory.len(), access)?;
        // SAFETY: the caller keeps the memory valid.
        unsafe { self.create_region(spec, None) }
    }

    /// Does as [`register`](Self::register), but work requests and peers name the first byte by
    /// `address`. That must be as far into its page as the memory is.
    ///
    /// # Safety
    ///
    /// As for `register`.
    pub unsafe fn register_at(
        &self,
        memory: NonNull<[u8]>,
        address: u64,
        access: Access,
    ) -> Result<Mr> {
        let spec = self.describe(memory.cast(), memory.len(), access)?;
        let page = self.device().services().dma.source.page_size() as u64;
        if address % page != spec.address % page || address.checked_add(spec.len as u64).is_none() {
            return Err(Error::Invalid(
                "a region's address must have its memory's offset in a page, and leave room for its length",
            ));
        }
        // SAFETY: the caller keeps the memory valid.
        unsafe { self.create_region(MrSpec { address, ..spec }, None) }
    }

    /// Registers memory without pinning it, which needs [`Features::ON_DEMAND`]. The card finds
    /// each page when it first uses it, so the range may be far larger than the memory behind it,
    /// and the locked-memory limit does not apply. A request that meets a missing page waits for it.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), of whatever is mapped in the range at any time.
    pub unsafe fn register_on_demand(&self, memory: NonNull<[u8]>, access: Access) -> Result<Mr> {
        self.device().info().features.require(Features::ON_DEMAND)?;
        let spec = self.describe(memory.cast(), memory.len(), access)?;
        // SAFETY: the caller keeps the memory valid.
        unsafe { self.create_region(MrSpec { backing: Backing::OnDemand, ..spec }, None) }
    }

    /// For `bareverbs_linux::register_dmabuf`.
    #[doc(hidden)]
    pub fn register_dmabuf(&self, fd: i32, offset: u64, len: usize, access: Access) -> Result<Mr> {
        self.device().info().features.require(Features::DMA_BUF)?;
        let spec = self.describe(NonNull::dangling(), len, access)?;
        Quantity::RangeEnd.at_most(offset.saturating_add(len as u64), i64::MAX as u64)?;
        let spec = MrSpec { address: offset, backing: Backing::DmaBuf(fd), ..spec };
        // SAFETY: the kernel keeps the buffer for as long as the region.
        unsafe { self.create_region(spec, None) }
    }

    /// Allocates `len` zeroed bytes of DMA memory and registers them. They are freed with the region.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Mr> {
        self.allocate_at(len, access, &|spec| Ok(cpu_address(spec.start)))
    }

    /// The same, at the address that `place` chooses.
    pub(super) fn allocate_at(
        &self,
        len: usize,
        access: Access,
        place: &dyn Fn(&MrSpec) -> Result<u64>,
    ) -> Result<Mr> {
        let spec = self.describe(NonNull::dangling(), len, access)?;
        let memory = self.device().services().dma.pages(len)?;
        let spec = MrSpec { start: memory.cpu(), bus: Some(memory.bus()), ..spec };
        let spec = MrSpec { address: place(&spec)?, ..spec };
        // SAFETY: the region owns the memory.
        unsafe { self.create_region(spec, Some(memory)) }
    }

    fn describe(&self, start: NonNull<u8>, len: usize, mut access: Access) -> Result<MrSpec> {
        let info = self.device().info();
        let fits = (usize::MAX - start.addr().get()).min(isize::MAX as usize) as u64;
        Quantity::RegionBytes.within(len as u64, 1, info.limits.region_bytes.min(fits))?;
        if !(Access::all() - Access::ZERO_BASED).contains(access) {
            return Err(Error::Invalid("a region can have only local, remote and bind rights"));
        }
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE;
        }
        Ok(MrSpec {
            pd: self.id(),
            start,
            address: cpu_address(start),
            len,
            bus: None,
            access,
            backing: Backing::Pinned,
        })
    }

    /// # Safety
    ///
    /// The memory stays valid until the region is destroyed.
    unsafe fn create_region(&self, spec: MrSpec, memory: Option<DmaBuffer>) -> Result<Mr> {
        // SAFETY: the caller's duty is the same.
        let new = unsafe { self.device().control().register(&spec) }?;
        let (pd, posted) = (self.clone(), AtomicU32::new(0));
        let core = MrCore { object: new.object, memory, keys: new.keys, spec, pd, posted };
        self.device().services().private.counted(core).map(Mr)
    }
}

impl Mr {
    /// The registered memory. That of a dma-buf is empty here, since the CPU has no address for it.
    #[inline]
    pub fn memory(&self) -> NonNull<[u8]> {
        let MrSpec { start, len, backing, .. } = self.0.spec;
        NonNull::slice_from_raw_parts(start, if let Backing::DmaBuf(_) = backing { 0 } else { len })
    }

    /// What it may be used for.
    pub fn access(&self) -> Access {
        self.0.spec.access
    }

    /// The key for local requests.
    #[inline]
    pub fn lkey(&self) -> Lkey {
        self.0.keys.local
    }

    /// The key for peers.
    #[inline]
    pub fn rkey(&self) -> Rkey {
        self.0.keys.remote
    }

    /// How a peer names its first byte.
    #[inline]
    pub fn remote(&self) -> Remote {
        Remote { address: self.0.address(), rkey: self.rkey() }
    }

    /// The entry for `len` bytes from `offset`.
    #[inline]
    pub fn sge(&self, offset: usize, len: usize) -> Result<Sge> {
        self.0.contains(offset, len)?;
        Quantity::MessageBytes.at_most(len as u64, MAX_MESSAGE)?;
        Ok(Sge { address: self.0.address() + offset as u64, len: len as u32, lkey: self.lkey() })
    }

    /// The `len` bytes from `offset`, to bind a window to.
    pub fn span(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        self.0.contains(offset, len).map(|()| Span { region: &self.0, offset, len })
    }

    /// Changes the region's protection domain and rights in place, and with `memory` also what it
    /// covers. Its keys may change. After an error from the card, it can only be dropped.
    ///
    /// It is refused while a window that was bound to the region lives.
    ///
    /// # Safety
    ///
    /// As for [`Pd::register`], with the new memory and rights; after an error, the old ones too.
    /// No request that uses the region is outstanding.
    pub unsafe fn reregister(
        &mut self,
        pd: &Pd,
        memory: Option<NonNull<[u8]>>,
        access: Access,
    ) -> Result<()> {
        let core = Counted::get_mut(&mut self.0).ok_or(Error::InUse("region"))?;
        pd.device().info().features.require(Features::REREGISTER)?;
        pd.device().require_same(core.pd.device())?;
        if core.spec.backing != Backing::Pinned {
            return Err(Error::Invalid("only a region of pinned memory can be changed in place"));
        }
        let new = match memory {
            Some(memory) => pd.describe(memory.cast(), memory.len(), access)?,
            None => MrSpec {
                address: core.spec.address,
                bus: core.spec.bus,
                ..pd.describe(core.spec.start, core.spec.len, access)?
            },
        };
        // SAFETY: the caller keeps the memory valid.
        core.keys = unsafe { core.object.reregister(&core.spec, &new) }?;
        (core.spec, core.pd) = (new, pd.clone());
        Ok(())
    }

    /// Registers the same memory again, at `address`. The new region takes over the memory,
    /// if this one allocated it.
    ///
    /// # Safety
    ///
    /// The new region outlives the card's use of this one, or gives the memory back first.
    pub(super) unsafe fn split(&mut self, address: u64, access: Access) -> Result<Self> {
        Counted::get_mut(&mut self.0).ok_or(Error::InUse("region"))?;
        let spec = self.0.pd.describe(self.0.spec.start, self.0.spec.len, access)?;
        let spec = MrSpec { address, bus: self.0.spec.bus, ..spec };
        // SAFETY: the memory is this region's until it becomes the new one's.
        let mut other = unsafe { self.0.pd.create_region(spec, None) }?;
        // SAFETY: the caller's duty covers it.
        unsafe { self.swap_memory(&mut other) }.map(|()| other)
    }

    /// Undoes [`split`](Self::split), and closes `other`.
    pub(super) fn rejoin(&mut self, other: &mut Self) -> Result<()> {
        Counted::get_mut(&mut other.0).ok_or(Error::InUse("region"))?;
        other.finish()?;
        // SAFETY: the card has let go of `other`, which is the one that gives up the memory.
        unsafe { self.swap_memory(other) }
    }

    /// # Safety
    ///
    /// The memory still outlives the card's use of each region.
    unsafe fn swap_memory(&mut self, other: &mut Self) -> Result<()> {
        let both = Counted::get_mut(&mut self.0).zip(Counted::get_mut(&mut other.0));
        let (own, other) = both.ok_or(Error::InUse("region"))?;
        mem::swap(&mut own.memory, &mut other.memory);
        Ok(())
    }

    /// Deregisters the memory, and reports what dropping the region would not. It is refused
    /// while a window is bound to it, or a bind that names it has not been polled.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| this.finish())
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        if self.0.posted.load(Acquire) != 0 {
            return Err(Error::InUse("region"));
        }
        self.0.object.close()
    }
}
