//! Which regions a window may be on, and which queue pairs it may serve.
//!
//! A bind runs some time after it is posted, and one that is flushed may have run or not. So a
//! window keeps the region of every bind until a later one is known to have replaced it, and a bind
//! keeps its window until it has ended.
//!
//! A bind ends in a poll, which an interrupt handler may make. So ending one waits for no lock and
//! frees no memory, unless a handle has been dropped meanwhile.

use core::cell::Cell;
use core::mem::{self, ManuallyDrop};
use core::ptr::NonNull;

use super::Bind;
use crate::backend::{Counted, List, Lock, Object, Owned};
use crate::memory::Inner;
use crate::queue::{Hold, Side};
use crate::sync::{AcqRel, Acquire, AtomicBool, AtomicU8, AtomicU32, Relaxed, Release};
use crate::verbs::MrCore;
use crate::verbs::cq::CqCore;
use crate::verbs::qp::QpCore;
use crate::{Error, Pd, Qpn, Result, WindowKind};

// How far a bind has come.
const POSTED: u8 = 0;
const SUCCEEDED: u8 = 1;
/// It failed or was flushed, and may have run all the same.
const UNSURE: u8 = 2;

/// One bind of a window. Its cells are under the window's lock.
struct Binding {
    window: NonNull<Inner<WindowCore>>,
    /// Its place among the window's binds, from 1.
    serial: u32,
    progress: AtomicU8,
    /// How many binds had been posted when it ended.
    posted_at_end: AtomicU32,
    qpn: Qpn,
    /// Where it completes, until its queue pair has gone.
    cq: Cell<Option<Counted<CqCore>>>,
    /// Its region, until it has been replaced.
    region: Cell<Option<Counted<MrCore>>>,
    /// The region, while the bind is posted.
    posted_on: NonNull<MrCore>,
    /// A bind of no bytes takes a window of type 1 off its region.
    is_empty: bool,
}

// SAFETY: the pointers are to values that are `Sync`, and that its hold keeps alive while they are used.
unsafe impl Send for Binding {}

fn peek<T>(cell: &Cell<Option<Counted<T>>>) -> Option<Counted<T>> {
    let value = cell.take();
    cell.set(value.clone());
    value
}

impl Binding {
    fn progress(&self) -> u8 {
        self.progress.load(Acquire)
    }

    fn is_after(&self, serial: u32) -> bool {
        self.serial.wrapping_sub(serial).cast_signed() > 0
    }

    /// Whether it is sure to have run after `other`. One queue pair runs its binds in order.
    fn follows(&self, other: &Self) -> bool {
        other.progress() != POSTED
            && (self.is_after(other.posted_at_end.load(Relaxed))
                || self.qpn == other.qpn && self.is_after(other.serial))
    }

    /// Whether the window may be on its region, now or later.
    fn matters(&self) -> bool {
        self.progress() == POSTED || peek(&self.region).is_some()
    }
}

#[derive(Default)]
pub(super) struct State {
    /// None once it has been destroyed. It goes before the regions.
    object: Option<Owned<dyn Object>>,
    /// The address of the bind that was posted last.
    pub address: u64,
    /// Newest first.
    bindings: List<Binding>,
}

impl State {
    /// Whether a window of type 2 may be bound through a QP that has gone.
    fn is_stale(&self) -> bool {
        // Such a window takes a bind only while it is free, so those before a success are over.
        let mut has_ended = false;
        let is_live = |it: &&Binding| !mem::replace(&mut has_ended, it.progress() == SUCCEEDED);
        self.bindings.iter().take_while(is_live).any(|it| it.matters() && peek(&it.cq).is_none())
    }
}

pub(super) struct WindowCore {
    state: Lock<State>,
    pub rkey: AtomicU32,
    posted: AtomicU32,
    /// The binds that have not ended, and the user's handle. The last of them destroys the window.
    users: AtomicU32,
    /// It is of type 2, and a queue pair that may have bound it has gone.
    is_orphaned: AtomicBool,
    /// Posting calls [`Bind::note`] from here, so that only programs that have windows link it.
    hold: unsafe fn(&Bind<'_>, &QpCore) -> Result<Hold>,
    pub kind: WindowKind,
    pub pd: Pd,
}

impl WindowCore {
    pub fn new(pd: &Pd, kind: WindowKind) -> Result<Counted<Self>> {
        let core = pd.device().services().private.counted(Self {
            state: Lock::default(),
            rkey: AtomicU32::new(0),
            posted: AtomicU32::new(0),
            users: AtomicU32::new(1),
            is_orphaned: AtomicBool::new(false),
            // SAFETY: the caller's duty is that of `Bind::hold`.
            hold: |bind, qp| unsafe { bind.note(qp) },
            kind,
            pd: pd.clone(),
        })?;
        core.create(&mut core.state())?;
        Ok(core)
    }

    pub fn state(&self) -> impl core::ops::DerefMut<Target = State> {
        self.state.lock(self.pd.device().clock())
    }

    /// Gives it a window on the card, if it has none.
    fn create(&self, state: &mut State) -> Result<()> {
        if state.object.is_none() {
            let (pd, kind) = (self.pd.id(), self.kind);
            let new = self.pd.device().control().create_window(pd, kind)?;
            self.rkey.store(new.rkey.0, Relaxed);
            state.object = Some(new.object);
        }
        Ok(())
    }

    /// Takes the window away from the card, and then lets go of its regions. No bind is posted.
    pub fn destroy(&self, state: &mut State) -> Result<()> {
        state.object.as_ref().map_or(Ok(()), Owned::close)?;
        *state = State::default();
        self.forget_orphaning();
        Ok(())
    }

    /// Whether a bind has not completed. One whose CQE waits to be polled has.
    pub fn is_busy(&self) -> bool {
        let mut before = self.posted.load(Relaxed).wrapping_add(1);
        while self.users.load(Acquire) != 1 {
            let is_next = |it: &&Binding| {
                it.progress() == POSTED && before.wrapping_sub(it.serial).cast_signed() > 0
            };
            let next =
                self.state().bindings.iter().find(is_next).map(|it| (it.serial, peek(&it.cq)));
            let Some((serial, cq)) = next else { break };
            before = serial;
            cq.inspect(|cq| cq.end_completed_holds());
        }
        self.users.load(Acquire) != 1
    }

    /// Gives up one use. The last destroys the window, and the last bind renews an orphaned one.
    pub fn leave(&self) {
        match self.users.fetch_sub(1, AcqRel) {
            // If the card keeps the window, it refuses to free the regions too.
            1 => _ = self.destroy(&mut self.state()),
            2 if self.is_orphaned.load(Acquire) => self.renew(&mut self.state()),
            _ => {}
        }
    }

    /// Replaces a window of type 2 that may be bound to a queue pair that has gone. A card compares
    /// only the number (IBTA 10.6.7.2.2), which the next queue pair may get.
    fn renew(&self, state: &mut State) {
        if state.bindings.iter().any(|it| it.progress() == POSTED) {
            return;
        }
        if state.is_stale() {
            if self.destroy(state).is_err() {
                return;
            }
            // If this fails, the next bind tries again.
            _ = self.create(state);
        }
        self.forget_orphaning();
    }

    /// Takes note that no QP that has gone can have it bound.
    fn forget_orphaning(&self) {
        if self.is_orphaned.swap(false, Relaxed) {
            self.pd.allow_qpns_of(self.identity());
        }
    }

    fn identity(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// Takes note that a QP that was given binds of this window, of type 2, is going.
    fn orphan(&self, state: &mut State, qpn: Qpn) {
        self.is_orphaned.store(true, Release);
        self.renew(state);
        let is_still_bound = self.is_orphaned.load(Relaxed) && state.is_stale();
        if is_still_bound && self.pd.avoid_qpn(qpn, self.identity()).is_err() {
            // With no memory to remember the number, the outstanding bind has to fail instead.
            _ = state.object.as_ref().map(Owned::close);
        }
    }

    /// Refuses a bind that would find the window still bound to a QP that has gone.
    fn require_renewed(&self, qpn: Qpn) -> Result<()> {
        if !self.is_orphaned.load(Acquire) {
            return Ok(());
        }
        self.is_busy();
        let state = &mut *self.state();
        self.renew(state);
        // On the QP of an outstanding bind, it runs only if that bind has found the window free.
        let is_behind = |it: &Binding| it.progress() == POSTED && it.qpn == qpn;
        let may_run = !state.is_stale() || state.bindings.iter().any(is_behind);
        if may_run { Ok(()) } else { Err(Error::InUse("window")) }
    }

    fn is_bound_by(&self, qpn: Qpn) -> bool {
        self.state().bindings.iter().any(|it| it.qpn == qpn && peek(&it.cq).is_some())
    }
}

impl Bind<'_> {
    /// Notes a bind that is about to be posted, and returns its request's hold.
    ///
    /// # Safety
    ///
    /// The caller is the queue pair's poster, and gives the hold to its next request.
    pub(in crate::verbs) unsafe fn hold(&self, qp: &QpCore) -> Result<Hold> {
        // SAFETY: the caller's duty is the same.
        unsafe { (self.window.core.hold)(self, qp) }
    }

    unsafe fn note(&self, qp: &QpCore) -> Result<Hold> {
        let (window, queue) = (&self.window.core, qp.queue(Side::Send));
        let (private, qpn) = (qp.pd.device().services().private, queue.qpn);
        window.require_renewed(qpn)?;
        // SAFETY: the caller is the poster.
        unsafe { queue.allow_holds(private) }?;
        if !window.is_bound_by(qpn) {
            qp.windows.lock(qp.pd.device().clock()).add(window, qpn)?;
        }
        let state = &mut *window.state();
        window.create(state)?;
        state.bindings.retain(Binding::matters);
        let binding = Binding {
            window: Counted::as_raw(window),
            serial: window.posted.fetch_add(1, AcqRel).wrapping_add(1),
            progress: AtomicU8::new(POSTED),
            posted_at_end: AtomicU32::new(0),
            qpn,
            cq: Cell::new(Some(qp.cq(Side::Send).clone())),
            region: Cell::new(Some(self.region.clone())),
            posted_on: NonNull::from(&**self.region),
            is_empty: self.to.len == 0 && window.kind == WindowKind::Type1,
        };
        let binding = NonNull::from(state.bindings.push(private, binding)?);
        self.region.posted.fetch_add(1, Relaxed);
        window.users.fetch_add(1, Relaxed);
        mem::forget(window.clone());
        // SAFETY: the binding stays on its list until it has ended, and the count keeps that alive.
        Ok(unsafe { Hold::new(binding.cast(), end) })
    }
}

/// # Safety
///
/// `binding` is that of a hold from [`Bind::hold`], which ends only here.
unsafe fn end(binding: NonNull<()>, succeeded: bool) {
    // SAFETY: a binding that is posted keeps its place and its region, and has a count of its window.
    let (binding, window) = unsafe {
        let binding = binding.cast::<Binding>().as_ref();
        binding.posted_on.as_ref().posted.fetch_sub(1, Release);
        (binding, ManuallyDrop::into_inner(Counted::from_raw(binding.window)))
    };
    binding.posted_at_end.store(window.posted.fetch_add(0, AcqRel), Relaxed);
    // If another thread has the lock, the window's next bind or its end lets go of these instead.
    let state = window.state.try_lock().filter(|_| succeeded);
    if let Some(state) = &state {
        let replaced = state.bindings.iter().filter(|other| binding.follows(other));
        replaced.chain(binding.is_empty.then_some(binding)).for_each(|it| it.region.set(None));
    }
    // From here on, another thread may free the binding.
    binding.progress.store(if succeeded { SUCCEEDED } else { UNSURE }, Release);
    drop(state);
    window.leave();
}

/// The windows that a queue pair has bound.
#[derive(Debug, Default)]
pub(in crate::verbs) struct BoundWindows {
    windows: List<Counted<WindowCore>>,
    /// How many more may be added before those that have moved on are taken out.
    credit: usize,
    /// Set by the first bind, so that only programs that bind link the code that frees.
    release: Option<fn(&mut Self, Qpn)>,
}

impl BoundWindows {
    fn add(&mut self, window: &Counted<WindowCore>, qpn: Qpn) -> Result<()> {
        if self.credit == 0 {
            self.windows.retain(|window| window.is_bound_by(qpn));
            self.credit = self.windows.iter().count() + 1;
        }
        self.windows.push(window.pd.device().services().private, window.clone())?;
        self.credit -= 1;
        self.release = Some(Self::release_each);
        Ok(())
    }

    /// Tells each window that the queue pair is going. All its requests have ended.
    pub fn release(&mut self, qpn: Qpn) {
        if let Some(release) = self.release.take() {
            release(self, qpn);
        }
    }

    fn release_each(&mut self, qpn: Qpn) {
        for window in mem::take(&mut self.windows).iter() {
            let state = &mut *window.state();
            state.bindings.iter().filter(|it| it.qpn == qpn).for_each(|it| it.cq.set(None));
            if window.kind == WindowKind::Type2 {
                window.orphan(state, qpn);
            }
        }
    }
}
