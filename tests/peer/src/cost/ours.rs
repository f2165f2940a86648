//! Our side of the measurement, through the public API.
//!
//! As in C, each post or poll is one call that is not inlined, its inputs are known only at run
//! time, and whole completions are stored for the caller.

use std::hint::black_box;
use std::mem::MaybeUninit;

use anyhow::Result;
use bareverbs::raw::{Raw, Sge};
use bareverbs::{
    Buf, Completions, Cq, CqConfig, Gather, Level, Lkey, Pool, QueuePair, Reliable, Remote,
    Request, Rkey, Safe, Scatter,
};

use super::{BATCH, BURST, Case, INLINE_BYTES, PAYLOAD_BYTES, Stack};
use crate::diff::ours::{config, connect};
use crate::kernel::{Kernel, Opening};

type Qp<L> = QueuePair<Reliable, L>;

/// What differs between the levels.
pub trait Posting: Level {
    const NAME: &str;
    /// Whether each request needs memory of its own. If not, all name the same, as C's do.
    const OWNS: bool;
    /// What the caller keeps for each request of a burst.
    type Slot;
    /// What a request is given.
    type Memory<'a>: Into<Gather<'a, Self>> + Into<Scatter<'a, Self>>;
    /// What the caller must keep of a completion.
    type Kept;

    fn keep(completion: Self::Completion) -> Self::Kept;
    fn slot(pool: &mut Pool) -> Result<Self::Slot>;

    /// # Safety
    ///
    /// It is taken once.
    unsafe fn take<'a>(slot: &Self::Slot) -> Self::Memory<'a>;

    fn send(qp: &mut Qp<Self>, request: Request<'_, Reliable, Self>) -> bool;
    fn send_all<'a>(
        qp: &mut Qp<Self>,
        requests: impl Iterator<Item = Request<'a, Reliable, Self>>,
    ) -> bool;
    fn recv(qp: &mut Qp<Self>, id: u64, memory: Self::Memory<'_>) -> bool;
}

impl Posting for Raw {
    const NAME: &str = "raw";
    const OWNS: bool = false;
    type Slot = Sge;
    type Memory<'a> = Sge;
    type Kept = ();

    fn keep(_: Self::Completion) {}

    fn slot(_: &mut Pool) -> Result<Sge> {
        Ok(Sge { address: 0x2000, len: PAYLOAD_BYTES as u32, lkey: Lkey(1) })
    }

    #[inline(always)]
    unsafe fn take<'a>(slot: &Sge) -> Self::Memory<'a> {
        *slot
    }

    #[inline(always)]
    fn send(qp: &mut Qp<Self>, request: Request<'_, Reliable, Self>) -> bool {
        // SAFETY: no card runs the request.
        unsafe { qp.post_send(request) }.is_ok()
    }

    #[inline(always)]
    fn send_all<'a>(
        qp: &mut Qp<Self>,
        requests: impl Iterator<Item = Request<'a, Reliable, Self>>,
    ) -> bool {
        // SAFETY: no card runs the requests.
        unsafe { qp.post_sends(requests) }.is_ok()
    }

    #[inline(always)]
    fn recv(qp: &mut Qp<Self>, id: u64, sge: Sge) -> bool {
        // SAFETY: no card runs the request.
        unsafe { qp.post_recv(id, sge) }.is_ok()
    }
}

impl Posting for Safe {
    const NAME: &str = "safe";
    const OWNS: bool = true;
    type Slot = MaybeUninit<Buf>;
    type Memory<'a> = Buf;
    type Kept = Option<Buf>;

    fn keep(completion: Self::Completion) -> Option<Buf> {
        completion.into_buf()
    }

    fn slot(pool: &mut Pool) -> Result<Self::Slot> {
        Ok(MaybeUninit::new(pool.take()?))
    }

    #[inline(always)]
    unsafe fn take<'a>(slot: &Self::Slot) -> Self::Memory<'a> {
        // SAFETY: the slot was made with a buffer, and the caller takes it once.
        unsafe { slot.assume_init_read() }
    }

    #[inline(always)]
    fn send(qp: &mut Qp<Self>, request: Request<'_>) -> bool {
        qp.post_send(request).is_ok()
    }

    #[inline(always)]
    fn send_all<'a>(qp: &mut Qp<Self>, requests: impl Iterator<Item = Request<'a>>) -> bool {
        qp.post_sends(requests).is_ok()
    }

    #[inline(always)]
    fn recv(qp: &mut Qp<Self>, id: u64, buf: Buf) -> bool {
        qp.post_recv(id, buf).is_ok()
    }
}

/// The inputs that every request of a burst shares.
struct Common {
    remote: Remote,
    signaled: bool,
    inline: Vec<u8>,
}

#[inline(never)]
unsafe fn write<L: Posting>(qp: &mut Qp<L>, id: u64, slot: &L::Slot, common: &Common) -> bool {
    // SAFETY: the caller passes each slot once.
    L::send(
        qp,
        Request::write(unsafe { L::take(slot) }, common.remote).id(id).signaled(common.signaled),
    )
}

#[inline(never)]
fn inline<L: Posting>(qp: &mut Qp<L>, id: u64, common: &Common) -> bool {
    L::send(qp, Request::send(&common.inline[..]).id(id).signaled(common.signaled))
}

#[inline(never)]
unsafe fn write_all<L: Posting>(
    qp: &mut Qp<L>,
    first: u64,
    slots: &[L::Slot],
    common: &Common,
) -> bool {
    let request = |(slot, id)| {
        // SAFETY: the caller passes each slot once.
        Request::write(unsafe { L::take(slot) }, common.remote).id(id).signaled(common.signaled)
    };
    L::send_all(qp, slots.iter().zip(first..).map(request))
}

#[inline(never)]
unsafe fn recv<L: Posting>(qp: &mut Qp<L>, id: u64, slot: &L::Slot) -> bool {
    // SAFETY: the caller passes each slot once.
    L::recv(qp, id, unsafe { L::take(slot) })
}

type Polled<L> = bareverbs::Result<Option<<L as Level>::Completion>>;

#[inline(never)]
fn poll_one<L: Level>(cq: &mut Cq<L>) -> Polled<L> {
    cq.poll()
}

/// Returns how many it stored, or a negative number, as C does.
#[inline(never)]
fn poll_many<L: Level>(cq: &mut Cq<L>, into: &mut Completions<BATCH, L>) -> isize {
    cq.poll_into(into).map_or(-1, |count| count as isize)
}

pub struct Ours<L: Posting> {
    qps: Vec<Qp<L>>,
    cq: Cq<L>,
    pool: Pool,
    common: Common,
    slots: Vec<L::Slot>,
    /// The burst that was polled last is in one of these.
    polled: Vec<Completions<BATCH, L>>,
    singles: Vec<(u64, L::Kept)>,
}

impl<L: Posting> Ours<L> {
    /// Runs `post` on each run of `batch` slots, and uses them up.
    #[inline(always)]
    fn burst(
        &mut self,
        qp: usize,
        batch: usize,
        post: impl Fn(&mut Qp<L>, u64, &[L::Slot], &Common) -> bool,
    ) -> usize {
        let (qp, common, mut accepted) = (&mut self.qps[qp], black_box(&self.common), true);
        let all = &self.slots[..BURST];
        for (index, own) in all.chunks_exact(batch).enumerate() {
            let slots = if L::OWNS { own } else { &all[..batch] };
            accepted &= post(qp, (index * batch) as u64, slots, common);
        }
        self.slots.clear();
        if accepted { BURST } else { 0 }
    }
}

impl<L: Posting> Stack for Ours<L> {
    const NAME: &str = L::NAME;

    fn open(kernel: &Kernel, case: Case) -> Result<(Self, Opening)> {
        let (device, card) = kernel.open()?;
        let (pd, cq) = (device.create_pd()?, Cq::new(&device, CqConfig::new(case.capacity()))?);
        let mut qps = Vec::new();
        for _ in 0..case.qps() {
            let qp = pd.create_qp(&cq, &cq, config(case.sizes()))?;
            connect(&qp, 0)?;
            qps.push(qp);
        }
        let common = Common {
            remote: Remote { address: 0x1000, rkey: Rkey(2) },
            signaled: true,
            inline: vec![0; INLINE_BYTES],
        };
        let polled = (0..BURST / BATCH).map(|_| Completions::new()).collect();
        Ok((
            Self {
                qps,
                cq,
                pool: pd.create_pool(2 * BURST, PAYLOAD_BYTES)?,
                common,
                slots: Vec::new(),
                polled,
                singles: Vec::with_capacity(BURST),
            },
            card,
        ))
    }

    fn prepare(&mut self) -> Result<()> {
        while self.slots.len() < BURST {
            self.slots.push(L::slot(&mut self.pool)?);
        }
        Ok(())
    }

    fn write(&mut self, qp: usize) -> usize {
        // SAFETY: a burst passes each slot once.
        self.burst(qp, 1, |qp, id, slots, common| unsafe { write(qp, id, &slots[0], common) })
    }

    fn write_one(&mut self, qp: usize, id: u64) -> bool {
        // SAFETY: the slot is passed once.
        let post = |slot| unsafe { write(&mut self.qps[qp], id, &slot, &self.common) };
        self.slots.pop().is_some_and(post)
    }

    fn inline(&mut self) -> usize {
        let (qp, common) = (&mut self.qps[0], black_box(&self.common));
        if (0..BURST as u64).fold(true, |accepted, id| accepted & inline(qp, id, common)) {
            BURST
        } else {
            0
        }
    }

    fn write16(&mut self) -> usize {
        // SAFETY: a burst passes each slot once.
        self.burst(0, black_box(BATCH), |qp, first, slots, common| unsafe {
            write_all(qp, first, slots, common)
        })
    }

    fn recv(&mut self) -> usize {
        // SAFETY: a burst passes each slot once.
        self.burst(0, 1, |qp, id, slots, _| unsafe { recv(qp, id, &slots[0]) })
    }

    fn poll1(&mut self) -> usize {
        let places = &mut self.singles.spare_capacity_mut()[..BURST];
        for place in places {
            let Ok(Some(completion)) = poll_one(&mut self.cq) else { return 0 };
            place.write((completion.as_ref().id(), L::keep(completion)));
        }
        // SAFETY: it was empty, and that many have just been written.
        unsafe { self.singles.set_len(BURST) };
        BURST
    }

    fn poll16(&mut self) -> usize {
        self.polled.iter_mut().map(|into| poll_many(&mut self.cq, into)).sum::<isize>() as usize
    }

    fn idle(&mut self) -> usize {
        let into = &mut self.polled[0];
        (0..BURST).map(|_| poll_many(&mut self.cq, into)).sum::<isize>() as usize
    }

    fn take_ids(&mut self) -> Vec<Option<u64>> {
        let id = |it: L::Completion| it.as_ref().check().ok().map(|()| it.as_ref().id());
        if !self.singles.is_empty() {
            return self.singles.drain(..).map(|(id, _)| Some(id)).collect();
        }
        self.polled.iter_mut().flat_map(Completions::drain).map(id).collect()
    }
}
