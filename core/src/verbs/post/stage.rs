//! Requests that are written now and rung for later, and descriptors as bytes.

use core::fmt;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::{Lane, Poster, Request, SendQueue};
use crate::families::dispatch;
use crate::queue::{Action, Cursor, DESCRIPTOR_UNIT, Descriptors, Outline, Recording, Work};
use crate::raw::Raw;
use crate::verbs::memory::buf::Chain;
use crate::{Error, Quantity, Reliable, Result, Transport};

/// No send queue has larger entries.
const MAX_DESCRIPTOR: usize = 1024;

/// The bytes that a card reads for one request, from [`SendQueue::describe`]. It dereferences to
/// them, so they can be changed with the family's layouts, or [decoded](crate::decode).
///
/// On mthca, a request's opcode, fence and size lie in the entry before it. A descriptor has its
/// own in those fields of its first segment.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct Descriptor {
    bytes: [u8; MAX_DESCRIPTOR],
    len: usize,
}

impl Deref for Descriptor {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl DerefMut for Descriptor {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for Descriptor {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Descriptor {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl PartialEq for Descriptor {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Descriptor {}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Descriptor({})", crate::layout::Hex(self))
    }
}

/// Requests that are in a send queue's ring, and whose doorbell has not rung. It rings at
/// [`ring`](Self::ring), or when this is dropped, because a request cannot be taken back.
///
/// A card that is idle leaves them alone until then. An mlx4 or mthca that is still working through
/// earlier requests may go on to these, and Arbel's doorbell rings by itself for every 255.
///
#[doc = crate::verbs::example!(domains)]
/// # let peer_qp = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable())?;
/// # let target = peer_pd.expose(2, Access::REMOTE)?;
/// # let mut cq = device.create_raw_cq(64)?;
/// # let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
/// # peer_qp.connect(&qp.endpoint()?)?;
/// # qp.connect(&peer_qp.endpoint()?)?;
/// use bareverbs::layout::Layout;
/// use bareverbs::mlx4::layout::{ControlSegment, SendOpcode};
///
/// // The driver's own descriptor, changed to an opcode that no card has.
/// let mut wrong = qp.describe_send(&Request::write(b"no", target.remote()))?;
/// let control = ControlSegment::read_padded(&wrong).with(ControlSegment::OPCODE, SendOpcode(0x1f));
/// wrong[..ControlSegment::SIZE].copy_from_slice(&control.0);
///
/// let mut staged = qp.stage_sends();
/// // SAFETY: neither names local memory, and `staged` is not forgotten.
/// unsafe {
///     staged.add(Request::write(b"hi", target.remote()).id(1))?;
///     staged.add_descriptor(2, &wrong)?;
/// }
/// assert!(cq.poll()?.is_none());
///
/// staged.ring();
/// assert_eq!(cq.wait(timeout)?.status(), Status::Success);
/// assert_eq!(cq.wait(timeout)?.status(), Status::LocalOperation);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it rings the doorbell"]
pub struct Staged<'a, T: Transport = Reliable> {
    queue: &'a mut SendQueue<T, Raw>,
    first: u32,
}

impl<T: Transport> SendQueue<T, Raw> {
    /// Starts writing requests without ringing the doorbell. [`Staged`] has an example.
    pub fn stage(&mut self) -> Staged<'_, T> {
        Staged { first: self.lane.poster.cursor.head(), queue: self }
    }

    /// Checks a request as a post would, and returns its descriptor instead of posting it.
    ///
    /// The request's identifier is not in it. A window's key does not advance when the descriptor of
    /// its bind is posted.
    pub fn describe(&self, request: &Request<'_, T, Raw>) -> Result<Descriptor> {
        let mut chain = Chain::new();
        let (payload, _) =
            self.lane.poster.limits.any(Poster::<T, Raw>::RULES, &request.wr, &mut chain)?;
        let work = &request.wr.with_next_key();
        let mut descriptor = Descriptor { bytes: [0; _], len: 0 };
        dispatch!(SendRing, &self.lane.ring, ring => {
            Quantity::BufferBytes.at_most(*ring.sizes().end() as u64, MAX_DESCRIPTOR as u64)?;
            let into = NonNull::from(&mut descriptor.bytes).cast();
            // SAFETY: the request has been checked, and the room is aligned, zero and large enough.
            descriptor.len = unsafe { ring.encode(work, payload, into) };
        });
        Ok(descriptor)
    }
}

impl<T: Transport> Staged<'_, T> {
    /// Checks a request and writes it to the ring.
    ///
    /// # Safety
    ///
    /// As for a raw [`SendQueue`]'s `post`, from now on. This value is not forgotten.
    pub unsafe fn add(&mut self, request: Request<'_, T, Raw>) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        Ok(unsafe { self.queue.lane.submit_any(request.wr, false) }?)
    }

    /// Writes a descriptor to the ring, whose completion carries `id`.
    ///
    /// Only its size is checked: a multiple of 16 bytes that fits the queue's entries. What belongs
    /// to the ring is filled in: on mlx4 the owner bit and the size, on mlx5 the index, the QP's number
    /// and the size, on mthca the links, and on Soft-RoCE the tag.
    /// The completion's opcode and size are read from the bytes, and an opcode
    /// that the verbs do not have completes as a send.
    ///
    /// # Safety
    ///
    /// Whatever the card does for these bytes is sound, until the request has completed or the queue
    /// pair is reset or closed. This value is not forgotten.
    pub unsafe fn add_descriptor(&mut self, id: u64, bytes: &[u8]) -> Result<()> {
        let Lane { ring, poster, .. } = &mut self.queue.lane;
        let cursor = &mut poster.cursor;
        dispatch!(SendRing, ring, ring => {
            let (least, most) = ring.sizes().into_inner();
            Quantity::BufferBytes.within(bytes.len() as u64, least as u64, most as u64)?;
            if !bytes.len().is_multiple_of(DESCRIPTOR_UNIT) {
                return Err(Error::Invalid("a descriptor's size must be a multiple of 16 bytes"));
            }
            cursor.reserve(ring)?;
            let Outline { opcode, len, signaled } = ring.outline(bytes, T::SERVICE);
            let mut work = Work::new(id, Action::Send);
            work.set(Work::SIGNALED, signaled);
            // SAFETY: the cursor is open, the size fits, and the caller vouches for the rest.
            unsafe {
                let sequence = cursor.record(ring, &work, Recording { len, opcode, buf: None });
                ring.write_descriptor(sequence, bytes, T::SERVICE);
            }
        });
        Ok(())
    }

    /// How many requests have been added.
    pub fn len(&self) -> usize {
        self.queue.lane.poster.cursor.head().wrapping_sub(self.first) as usize
    }

    /// Whether none has. Then no doorbell rings.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Rings the doorbell once, for all that has been added.
    pub fn ring(self) {}
}

impl<T: Transport> Drop for Staged<'_, T> {
    fn drop(&mut self) {
        if !self.is_empty() {
            let Lane { ring, poster, .. } = &mut self.queue.lane;
            // SAFETY: a request has been written since the last ring.
            dispatch!(SendRing, ring, ring => unsafe { poster.cursor.ring(ring) });
        }
    }
}
