//! Our side of the measurement, through the public API.
//!
//! As in C, each post or poll is one call that is not inlined, its inputs are known only at run
//! time, and whole completions are stored for the caller.

use std::hint::black_box;
use std::mem::MaybeUninit;

use anyhow::Result;
use bareverbs::raw::{Raw, Sge};
use bareverbs::{
    Buf, Completions, Cq, CqConfig, Gather, Level, Lkey, Pd, Pool, QueuePair, Reliable, Remote,
    Request, Rkey, Safe, Scatter, Srq, SrqConfig,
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
    fn slot(pool: &mut Pool) -> bareverbs::Result<Self::Slot>;
    fn create_srq(pd: &Pd, depth: u32) -> bareverbs::Result<Srq<Reliable, Self>>;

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
    fn recv_all<'a>(
        srq: &mut Srq<Reliable, Self>,
        receives: impl Iterator<Item = (u64, Self::Memory<'a>)>,
    ) -> bool;
}

impl Posting for Raw {
    const NAME: &str = "raw";
    const OWNS: bool = false;
    type Slot = Sge;
    type Memory<'a> = Sge;
    type Kept = ();

    fn keep(_: Self::Completion) {}

    #[inline(always)]
    fn slot(_: &mut Pool) -> bareverbs::Result<Sge> {
        Ok(black_box(Sge { address: 0x2000, len: PAYLOAD_BYTES as u32, lkey: Lkey(1) }))
    }

    fn create_srq(pd: &Pd, depth: u32) -> bareverbs::Result<Srq<Reliable, Self>> {
        pd.create_raw_srq(SrqConfig::new(depth))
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

    #[inline(always)]
    fn recv_all<'a>(
        srq: &mut Srq<Reliable, Self>,
        receives: impl Iterator<Item = (u64, Self::Memory<'a>)>,
    ) -> bool {
        // SAFETY: no card runs the requests.
        unsafe { srq.post_all(receives) }.is_ok()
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

    #[inline(always)]
    fn slot(pool: &mut Pool) -> bareverbs::Result<Self::Slot> {
        Ok(MaybeUninit::new(pool.take()?))
    }

    fn create_srq(pd: &Pd, depth: u32) -> bareverbs::Result<Srq<Reliable, Self>> {
        pd.create_srq(SrqConfig::new(depth))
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

    #[inline(always)]
    fn recv_all<'a>(
        srq: &mut Srq<Reliable, Self>,
        receives: impl Iterator<Item = (u64, Self::Memory<'a>)>,
    ) -> bool {
        srq.post_all(receives).is_ok()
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

#[inline(never)]
unsafe fn recv_all<L: Posting>(srq: &mut Srq<Reliable, L>, first: u64, slots: &[L::Slot]) -> bool {
    // SAFETY: the caller passes each slot once.
    L::recv_all(srq, slots.iter().zip(first..).map(|(slot, id)| (id, unsafe { L::take(slot) })))
}

#[inline(never)]
fn take_and_recv<L: Posting>(qp: &mut Qp<L>, id: u64, pool: &mut Pool) -> bool {
    // SAFETY: the slot is new, and is taken once.
    L::slot(pool).is_ok_and(|slot| L::recv(qp, id, unsafe { L::take(&slot) }))
}

#[inline(never)]
fn take_and_send<L: Posting>(qp: &mut Qp<L>, id: u64, pool: &mut Pool, common: &Common) -> bool {
    let Ok(slot) = L::slot(pool) else { return false };
    // SAFETY: the slot is new, and is taken once.
    L::send(qp, Request::send(unsafe { L::take(&slot) }).id(id).signaled(common.signaled))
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
    srq: Option<Srq<Reliable, L>>,
    cq: Cq<L>,
    pool: Pool,
    common: Common,
    slots: Vec<L::Slot>,
    /// The burst that was polled last is in one of these.
    polled: Vec<Completions<BATCH, L>>,
    singles: Vec<(u64, L::Kept)>,
}

/// Runs `post` on each run of `batch` slots, and uses them up.
#[inline(always)]
fn burst<L: Posting>(
    slots: &mut Vec<L::Slot>,
    batch: usize,
    mut post: impl FnMut(u64, &[L::Slot]) -> bool,
) -> usize {
    let (all, mut accepted) = (&slots[..BURST], true);
    for (index, own) in all.chunks_exact(batch).enumerate() {
        accepted &= post((index * batch) as u64, if L::OWNS { own } else { &all[..batch] });
    }
    slots.clear();
    if accepted { BURST } else { 0 }
}

/// Runs `call` on each identifier of a burst.
#[inline(always)]
fn each_id(mut call: impl FnMut(u64) -> bool) -> usize {
    if (0..BURST as u64).fold(true, |all, id| all & call(id)) { BURST } else { 0 }
}

impl<L: Posting> Stack for Ours<L> {
    const NAME: &str = L::NAME;

    fn open(kernel: &Kernel, case: Case) -> Result<(Self, Opening)> {
        let (device, card) = kernel.open()?;
        let (pd, cq) =
            (device.create_pd()?, Cq::new(&device, CqConfig::new(case.capacity(L::OWNS)))?);
        let srq = case.srq_depth().map(|depth| L::create_srq(&pd, depth)).transpose()?;
        let mut qps = Vec::new();
        for _ in 0..case.qps() {
            let qp = match &srq {
                Some(srq) => pd.create_qp_with_srq(&cq, &cq, srq, config(case.sizes()))?,
                None => pd.create_qp(&cq, &cq, config(case.sizes()))?,
            };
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
                srq,
                cq,
                pool: pd.create_pool(case.outstanding(), PAYLOAD_BYTES)?,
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

    fn write(&mut self) -> usize {
        let (qp, common) = (&mut self.qps[0], black_box(&self.common));
        // SAFETY: a burst passes each slot once.
        burst::<L>(&mut self.slots, 1, |id, slots| unsafe { write(qp, id, &slots[0], common) })
    }

    fn write_one(&mut self, qp: usize, id: u64) -> bool {
        // SAFETY: the slot is new, and is passed once.
        let post = |slot| unsafe { write(&mut self.qps[qp], id, &slot, &self.common) };
        L::slot(&mut self.pool).is_ok_and(post)
    }

    fn inline(&mut self) -> usize {
        let (qp, common) = (&mut self.qps[0], black_box(&self.common));
        each_id(|id| inline(qp, id, common))
    }

    fn write16(&mut self) -> usize {
        let (qp, common) = (&mut self.qps[0], black_box(&self.common));
        // SAFETY: a burst passes each slot once.
        burst::<L>(&mut self.slots, black_box(BATCH), |first, slots| unsafe {
            write_all(qp, first, slots, common)
        })
    }

    fn recv(&mut self) -> usize {
        let qp = &mut self.qps[0];
        // SAFETY: a burst passes each slot once.
        burst::<L>(&mut self.slots, 1, |id, slots| unsafe { recv(qp, id, &slots[0]) })
    }

    fn srq16(&mut self) -> usize {
        let Some(srq) = &mut self.srq else { return 0 };
        // SAFETY: a burst passes each slot once.
        burst::<L>(&mut self.slots, black_box(BATCH), |first, slots| unsafe {
            recv_all(srq, first, slots)
        })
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

    fn take_and_recv(&mut self) -> usize {
        let qp = &mut self.qps[0];
        each_id(|id| take_and_recv(qp, id, &mut self.pool))
    }

    fn take_and_send(&mut self) -> usize {
        let (qp, common) = (&mut self.qps[0], black_box(&self.common));
        each_id(|id| take_and_send(qp, id, &mut self.pool, common))
    }

    fn poll_and_drop(&mut self) -> usize {
        each_id(|_| matches!(poll_one(&mut self.cq), Ok(Some(it)) if it.as_ref().check().is_ok()))
    }

    fn take_ids(&mut self) -> Vec<Option<u64>> {
        let id = |it: L::Completion| it.as_ref().check().ok().map(|()| it.as_ref().id());
        if !self.singles.is_empty() {
            return self.singles.drain(..).map(|(id, _)| Some(id)).collect();
        }
        self.polled.iter_mut().flat_map(Completions::drain).map(id).collect()
    }
}
