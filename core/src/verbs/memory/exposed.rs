//! Memory that peers may read and write at any time.

use core::mem::{self, ManuallyDrop};
use core::ops::RangeBounds;
use core::ptr::NonNull;

use super::addresses;
use super::region::MrCore;
use crate::backend::{Counted, MrSpec};
use crate::hal::barrier;
use crate::queue::Hold;
use crate::raw::{Mr, Sge};
use crate::sync::{Relaxed, Release};
use crate::types::bounds;
use crate::verbs::post::Lent;
use crate::{Access, CloseError, Error, Features, Pd, Remote, RemoteRange, Result, Span};

/// Memory that peers may access.
///
/// A peer's write can land at any moment, so there is no slice of it, only loads, stores and
/// copies. There is no read-modify-write either: the CPU's need not be atomic against the card's.
/// An access is ordered after the reads before it, and a store after the stores before it, so a
/// version number or a flag can guard a copy.
///
/// Once it is closed or dropped, its [`Remote`] never works again. The address in that is not a
/// pointer, and the program gives no other memory the same one, even after it has opened the
/// device anew. Its next run starts from another [seed](crate::hal::Clock::seed).
///
#[doc = crate::verbs::example!(connected)]
/// # let mut peer_pool = peer_pd.create_pool(1, 5)?;
/// let inbox = pd.expose(4096, Access::REMOTE_WRITE)?;
///
/// // The peer has been told `inbox.remote()`.
/// peer_qp.post_send(Request::write(peer_pool.take_with(b"hello")?, inbox.remote().offset(100)))?;
/// peer_cq.wait(timeout)?.check()?;
///
/// let mut bytes = [0; 5];
/// inbox.read(100, &mut bytes)?;
/// assert_eq!(&bytes, b"hello");
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Exposed {
    region: Mr,
    /// A window or a send keeps its region alive. So if `region` has rights for peers, those use
    /// this second one, which has none and owns the memory.
    second: Option<Mr>,
}

/// The rights of the region whose key peers are told.
fn own_rights(access: Access) -> Access {
    let own = if access.intersects(Access::REMOTE) { access - Access::BIND } else { access };
    own | Access::LOCAL_WRITE
}

impl Pd {
    /// Allocates `len` zeroed bytes, from the start of a page, that peers may use as `access` says.
    /// With both [`BIND`](Access::BIND) and a remote right, it counts as two regions.
    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        let region = self.allocate_at(len, own_rights(access), &|spec| self.new_address(spec))?;
        let mut exposed = Exposed { region, second: None };
        exposed.allow_windows(access).map(|()| exposed)
    }

    fn new_address(&self, spec: &MrSpec) -> Result<u64> {
        let device = self.device();
        addresses::take(device.clock(), spec.len, device.control().placement(spec))
    }
}

/// Splits `len` bytes at `at` into the bytes before the first whole word, and the whole words.
fn words(at: NonNull<u8>, len: usize) -> (usize, usize) {
    let head = (at.addr().get().wrapping_neg() % size_of::<usize>()).min(len);
    (head, (len - head) / size_of::<usize>())
}

impl Exposed {
    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.region.memory().len()
    }

    /// How a peer names the first byte.
    #[inline]
    pub fn remote(&self) -> Remote {
        self.region.remote()
    }

    /// How a peer names all its bytes.
    pub fn range(&self) -> RemoteRange {
        RemoteRange { start: self.remote(), len: self.size() as u64 }
    }

    /// Some of its bytes, to send or to write with no copy. If it has a remote right, it counts as
    /// two regions from the first call on.
    pub fn slice(&mut self, range: impl RangeBounds<usize>) -> Result<ExposedSlice<'_>> {
        let (offset, len) = bounds(range, self.size() as u64, |it| it as u64)?;
        if self.second.is_none() && self.region.access().intersects(Access::REMOTE) {
            self.add_region(Access::LOCAL_WRITE)?;
        }
        let region = self.second.as_ref().unwrap_or(&self.region);
        Ok(ExposedSlice { sge: region.sge(offset as usize, len as usize)?, region: &region.0 })
    }

    /// The `len` bytes from `offset`, to bind a window to.
    pub fn span(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        self.second.as_ref().unwrap_or(&self.region).span(offset, len)
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Result<NonNull<u8>> {
        self.region.0.contains(offset, len)?;
        // SAFETY: the range is inside the allocation.
        Ok(unsafe { self.region.memory().cast().add(offset) })
    }

    #[inline]
    fn number<N>(&self, offset: usize) -> Result<NonNull<N>> {
        if !offset.is_multiple_of(size_of::<N>()) {
            return Err(Error::Invalid("a number's offset must be a multiple of its size"));
        }
        self.at(offset, size_of::<N>()).map(NonNull::cast)
    }

    /// Copies bytes out, from `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let from = self.at(offset, into.len())?;
        let (head, count) = words(from, into.len());
        let tail = head + count * size_of::<usize>();
        // SAFETY: every access is inside the range, and the words are aligned.
        unsafe {
            for (index, word) in into[head..tail].as_chunks_mut().0.iter_mut().enumerate() {
                *word = from.add(head).cast::<usize>().add(index).read_volatile().to_ne_bytes();
            }
            for index in (0..head).chain(tail..into.len()) {
                into[index] = from.add(index).read_volatile();
            }
        }
        barrier::after_ownership();
        Ok(())
    }

    /// Copies bytes in, at `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.at(offset, bytes.len())?;
        let (head, count) = words(to, bytes.len());
        let tail = head + count * size_of::<usize>();
        barrier::before_handover();
        // SAFETY: every access is inside the range, the words are aligned, and no other thread
        // has access.
        unsafe {
            for (index, &word) in bytes[head..tail].as_chunks().0.iter().enumerate() {
                to.add(head).cast::<usize>().add(index).write_volatile(usize::from_ne_bytes(word));
            }
            for index in (0..head).chain(tail..bytes.len()) {
                to.add(index).write_volatile(bytes[index]);
            }
        }
        Ok(())
    }

    /// Changes what peers may do. Tell them [`remote`](Self::remote) again afterwards: the key may
    /// change, and if a right is added the address does, so that no old [`Remote`] gains it.
    ///
    /// After an error from the card, the memory can still be read and written here. It is refused
    /// while a window that was bound to it lives, or a send from it has not been polled.
    pub fn set_access(&mut self, access: Access) -> Result<()> {
        let pd = self.region.0.pd.clone();
        pd.device().info().features.require(Features::REREGISTER)?;
        if let Some(second) = &mut self.second {
            self.region.rejoin(second)?;
            self.second = None;
        }
        let rights = own_rights(access);
        if self.region.access().contains(rights & Access::REMOTE) {
            // SAFETY: the region owns the memory, and this type allows for any access by a peer.
            unsafe { self.region.reregister(&pd, None, rights) }?;
        } else {
            self.move_to(pd.new_address(&self.region.0.spec)?, rights)?;
        }
        self.allow_windows(access)
    }

    /// Replaces the region, which owns the memory, by one at another address.
    fn move_to(&mut self, address: u64, rights: Access) -> Result<()> {
        // SAFETY: the old region is closed, or gets the memory back, or the new one is leaked.
        let mut new = unsafe { self.region.split(address, rights) }?;
        if let Err(error) = self.region.finish() {
            if self.region.rejoin(&mut new).is_err() {
                mem::forget(new);
            }
            return Err(error);
        }
        self.region = new;
        Ok(())
    }

    /// Makes the second region, if `access` needs one.
    fn allow_windows(&mut self, access: Access) -> Result<()> {
        if access.contains(Access::BIND) && !self.region.access().contains(Access::BIND) {
            self.add_region(Access::BIND | Access::LOCAL_WRITE)?;
        }
        Ok(())
    }

    fn add_region(&mut self, rights: Access) -> Result<()> {
        // SAFETY: `drop` closes the first region before it lets go of the second.
        self.second = Some(unsafe { self.region.split(self.region.0.address(), rights) }?);
        Ok(())
    }

    /// Takes the memory away from peers and frees it, and reports what dropping it would not.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            // This is refused while a window or a send has it, so it goes first.
            this.second.as_mut().map_or(Ok(()), Mr::finish)?;
            this.region.finish()
        })
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if self.second.is_some() && self.region.finish().is_err() {
            // Peers may still reach the memory.
            mem::forget(self.second.take());
        }
    }
}

/// Some bytes of [`Exposed`] memory, for a send or a write. The request keeps the memory allocated.
///
/// The card reads them at any time until the request completes, so what is stored meanwhile may
/// or may not be sent.
#[derive(Debug)]
pub struct ExposedSlice<'a> {
    region: &'a Counted<MrCore>,
    sge: Sge,
}

impl Lent for ExposedSlice<'_> {
    fn sge(&self, pd: usize) -> Option<Sge> {
        (self.region.pd.identity() == pd).then_some(self.sge)
    }

    fn hold(&self) -> Hold {
        unsafe fn end(region: NonNull<()>, _: bool) {
            // SAFETY: the hold has a count of its own, and ends once.
            let region =
                ManuallyDrop::into_inner(unsafe { Counted::<MrCore>::from_raw(region.cast()) });
            region.posted.fetch_sub(1, Release);
        }
        self.region.posted.fetch_add(1, Relaxed);
        // SAFETY: any thread may give up that count.
        unsafe { Hold::new(Counted::as_raw(&ManuallyDrop::new(self.region.clone())).cast(), end) }
    }
}

macro_rules! numbers {
    ($($number:ident: $load:ident, $store:ident;)*) => {
        impl Exposed {$(
            /// Loads the number at `offset`, a multiple of its size, in the CPU's byte order. It
            /// takes one access if the CPU is that wide.
            #[inline]
            pub fn $load(&self, offset: usize) -> Result<$number> {
                // SAFETY: the place is inside the allocation, and aligned.
                let value = unsafe { self.number::<$number>(offset)?.read_volatile() };
                barrier::after_ownership();
                Ok(value)
            }

            #[doc = concat!("Stores a number as [`", stringify!($load), "`](Self::", stringify!($load), ") loads it.")]
            #[inline]
            pub fn $store(&mut self, offset: usize, value: $number) -> Result<()> {
                let place = self.number::<$number>(offset)?;
                barrier::before_handover();
                // SAFETY: the place is inside the allocation and aligned, and no other thread has access.
                unsafe { place.write_volatile(value) };
                Ok(())
            }
        )*}
    };
}
numbers! {
    u32: load_u32, store_u32;
    u64: load_u64, store_u64;
}
