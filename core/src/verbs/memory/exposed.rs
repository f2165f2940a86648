//! Memory that peers may read and write at any time.

use core::ptr::NonNull;

use crate::hal::barrier;
use crate::raw::Mr;
use crate::{Access, CloseError, Error, Pd, Remote, Result, Span};

/// Memory that peers may access.
///
/// A peer's write can land at any moment, so there is no slice of it, only loads, stores and
/// copies. There is no read-modify-write either: the CPU's need not be atomic against the card's.
/// An access is ordered after the reads before it, and a store after the stores before it, so a
/// version number or a flag can guard a copy.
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
pub struct Exposed(Mr);

impl Pd {
    /// Allocates `len` zeroed bytes, from the start of a page, that peers may use as `access` says.
    pub fn expose(&self, len: usize, access: Access) -> Result<Exposed> {
        self.allocate(len, access | Access::LOCAL_WRITE).map(Exposed)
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
        self.0.memory().len()
    }

    /// How a peer names the first byte.
    #[inline]
    pub fn remote(&self) -> Remote {
        self.0.remote()
    }

    /// The `len` bytes from `offset`, to bind a window to.
    pub fn span(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        self.0.span(offset, len)
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Result<NonNull<u8>> {
        self.0.0.contains(offset, len)?;
        // SAFETY: the range is inside the allocation.
        Ok(unsafe { self.0.memory().cast().add(offset) })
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

    /// Changes what peers may do. The key may change. After an error from the card, the memory
    /// can still be read and written here. It is refused while a window that was bound to it lives.
    pub fn set_access(&mut self, access: Access) -> Result<()> {
        let pd = self.0.0.pd.clone();
        // SAFETY: the region owns the memory, and this type allows for any access by a peer.
        unsafe { self.0.reregister(&pd, None, access | Access::LOCAL_WRITE) }
    }

    /// Takes the memory away from peers and frees it, and reports what dropping it would not.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| this.0.finish())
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
