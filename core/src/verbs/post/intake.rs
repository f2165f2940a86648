//! Checking and writing receives, for a queue pair's own queue and for a shared one.

use core::marker::PhantomData;

use super::{Gather, Rejected, Scatter};
use crate::backend::Service;
use crate::queue::{Note, Payload, Receives, Window};
use crate::raw::Sge;
use crate::verbs::completion::Summary;
use crate::verbs::memory::buf::{Chain, Extent};
use crate::verbs::memory::region::MAX_MESSAGE;
use crate::{Buf, GRH_BYTES, Level, Opcode, Pd, Quantity, Result, Transport};

/// A ring of receives, with the poster's place in it.
pub(in crate::verbs) trait Offers {
    /// Whether posting is worth inlining into the caller.
    #[inline]
    fn is_inlined(&self) -> bool {
        true
    }

    /// Whether one more receive may be written, with no call to `reserve`.
    fn is_open(&self) -> bool;

    /// Makes sure that one more receive may be written.
    fn reserve(&mut self) -> Result<()>;

    /// Writes one receive, and rings for it if it is `alone`. `owning` says whether this queue's receives may have buffers.
    ///
    /// # Safety
    ///
    /// It is open, the list fits the ring, and its memory is the card's until it completes.
    unsafe fn push(&mut self, note: Note, owning: bool, sges: &[Sge], alone: bool);

    /// # Safety
    ///
    /// A receive has been written since the last ring.
    unsafe fn ring(&mut self);
}

impl<R: Receives> Offers for (&mut Window, &mut R) {
    #[inline]
    fn is_inlined(&self) -> bool {
        self.1.is_inlined()
    }

    #[inline]
    fn is_open(&self) -> bool {
        self.0.is_open()
    }

    fn reserve(&mut self) -> Result<()> {
        self.0.reserve(self.1)
    }

    #[inline]
    unsafe fn push(&mut self, note: Note, owning: bool, sges: &[Sge], alone: bool) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            let sequence = self.0.head();
            self.0.push(sequence, note, owning);
            if alone { self.1.post(sequence, sges) } else { self.1.write(sequence, sges) }
        }
    }

    #[inline]
    unsafe fn ring(&mut self) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.1.ring(self.0.head()) }
    }
}

/// Rings once for all that has been written, even if the caller's iterator unwinds.
struct Batch<O: Offers> {
    queue: O,
    written: usize,
}

impl<O: Offers> Drop for Batch<O> {
    #[inline]
    fn drop(&mut self) {
        if self.written != 0 {
            // SAFETY: a receive has been written since the last ring.
            unsafe { self.queue.ring() }
        }
    }
}

/// The checks on a queue's receives.
#[derive(Debug)]
pub(in crate::verbs) struct Intake<T, L> {
    /// The identity of the protection domain.
    pd: usize,
    sges: u32,
    types: PhantomData<(T, L)>,
}

impl<T: Transport, L: Level> Intake<T, L> {
    /// A datagram's route header lands before its buffer.
    const LEAD: u32 = if matches!(T::SERVICE, Service::Datagram) { GRH_BYTES as u32 } else { 0 };
    const EXTENT: Extent = Extent::Room { lead: Self::LEAD };

    pub fn new(pd: &Pd, sges: u32) -> Self {
        Self { pd: pd.identity(), sges, types: PhantomData }
    }

    #[inline]
    fn check(&self, payload: Payload<'_>) -> Result<u32> {
        if let Payload::List(sges) = payload {
            Quantity::RecvSges.at_most(sges.len() as u64, self.sges)?;
        }
        let bytes = payload.bytes();
        Quantity::MessageBytes.at_most(bytes, MAX_MESSAGE).map(|()| bytes as u32)
    }

    /// The memory and the size of a receive that can be written at once and is nothing rare.
    #[inline]
    pub fn plain<'a>(
        &self,
        queue: &impl Offers,
        Scatter(memory): &Scatter<'a, L>,
    ) -> Option<(Payload<'a>, u32)> {
        let payload = memory.plain(self.pd, Self::EXTENT).filter(|_| queue.is_open())?;
        Some((payload, self.check(payload).ok()?))
    }

    /// # Safety
    ///
    /// As for [`Offers::push`], and `payload` is the buffer's if there is one.
    #[inline]
    unsafe fn write(
        queue: &mut impl Offers,
        id: u64,
        buf: Option<Buf>,
        (payload, len): (Payload<'_>, u32),
        alone: bool,
    ) {
        let buf = buf.map(|mut buf| {
            buf.offer(Self::LEAD);
            buf.into_raw()
        });
        // SAFETY: the caller's duty is the same.
        unsafe {
            queue.push(
                Note { summary: Summary::new(id, len, Opcode::Recv), buf },
                L::SAFE,
                payload.sges(),
                alone,
            )
        }
    }

    /// Posts a receive that [`plain`](Self::plain) has passed.
    ///
    /// # Safety
    ///
    /// The ring takes lists of this size, and the memory of a raw receive is the card's until it
    /// completes.
    #[inline]
    pub unsafe fn submit(
        &self,
        mut queue: impl Offers,
        id: u64,
        into: Scatter<'_, L>,
        checked: (Payload<'_>, u32),
    ) {
        // SAFETY: the caller's duty covers what has not been checked.
        unsafe { Self::write(&mut queue, id, into.0.buf, checked, true) }
    }

    /// The memory and the size of any receive. Every kind of ring shares this code.
    fn check_any<'a>(
        &self,
        memory: &Gather<'a, L>,
        chain: &'a mut Chain,
    ) -> Result<(Payload<'a>, u32)> {
        let payload =
            memory.resolve(self.pd, Self::EXTENT, (Quantity::RecvSges, self.sges), chain)?;
        Ok((payload, self.check(payload)?))
    }

    /// Checks and writes any receive, the `index`th of its batch. It is as unsafe as `submit`.
    #[cold]
    #[inline(never)]
    unsafe fn write_any(
        &self,
        queue: &mut impl Offers,
        id: u64,
        memory: Gather<'_, L>,
        index: usize,
    ) -> Result<(), Rejected> {
        let mut chain = Chain::new();
        let checked = self.check_any(&memory, &mut chain);
        let checked = checked.and_then(|checked| queue.reserve().map(|()| checked));
        match checked {
            // SAFETY: the caller's duty covers what has not been checked.
            Ok(checked) => unsafe { Self::write(queue, id, memory.buf, checked, false) },
            Err(error) => return Err(Rejected { error, index, buf: memory.buf }),
        }
        Ok(())
    }

    /// Posts receives with one doorbell. It is as unsafe as `submit`.
    #[inline]
    pub unsafe fn submit_all<'a>(
        &self,
        queue: impl Offers,
        receives: impl Iterator<Item = (u64, impl Into<Scatter<'a, L>>)>,
    ) -> Result<(), Rejected> {
        let Batch { queue, written } = &mut Batch { queue, written: 0 };
        for (id, memory) in receives {
            let memory = memory.into();
            // SAFETY: the caller's duty covers what is not checked here.
            unsafe {
                match self.plain(queue, &memory) {
                    Some(checked) => Self::write(queue, id, memory.0.buf, checked, false),
                    None => self.write_any(queue, id, memory.0.rebuilt(), *written)?,
                }
            }
            *written += 1;
        }
        Ok(())
    }
}
