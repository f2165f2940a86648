//! Memory that peers may read and write at any time.

use core::mem;
use core::ptr::NonNull;

use super::addresses;
use crate::backend::MrSpec;
use crate::hal::barrier;
use crate::raw::Mr;
use crate::{Access, CloseError, Error, Features, Pd, Remote, Result, Span};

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
    /// A window keeps its region alive. So if `region` has rights for peers, windows are bound to
    /// this second one, which has none and owns the memory.
    for_windows: Option<Mr>,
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
        let mut exposed = Exposed { region, for_windows: None };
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

    /// The `len` bytes from `offset`, to bind a window to.
    pub fn span(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        self.for_windows.as_ref().unwrap_or(&self.region).span(offset, len)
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
    /// while a window that was bound to it lives.
    pub fn set_access(&mut self, access: Access) -> Result<()> {
        let pd = self.region.0.pd.clone();
        pd.device().info().features.require(Features::REREGISTER)?;
        if let Some(for_windows) = &mut self.for_windows {
            self.region.rejoin(for_windows)?;
            self.for_windows = None;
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
            let (address, rights) = (self.region.0.address(), Access::BIND | Access::LOCAL_WRITE);
            // SAFETY: `drop` closes the first region before it lets go of the second.
            self.for_windows = Some(unsafe { self.region.split(address, rights) }?);
        }
        Ok(())
    }

    /// Takes the memory away from peers and frees it, and reports what dropping it would not.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            // This is refused while a window is bound, so it goes first.
            this.for_windows.as_mut().map_or(Ok(()), Mr::finish)?;
            this.region.finish()
        })
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if self.for_windows.is_some() && self.region.finish().is_err() {
            // Peers may still reach the memory.
            mem::forget(self.for_windows.take());
        }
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
