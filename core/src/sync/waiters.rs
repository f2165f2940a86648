//! The tasks that wait for something. The list's nodes lie in their futures, so it needs no heap.
//!
//! Waking never waits for the lock: it leaves the work to the holder, so an interrupt handler may
//! wake. No waker is run or dropped under the lock.

use core::future::poll_fn;
use core::marker::PhantomPinned;
use core::pin::{Pin, pin};
use core::ptr::{self, NonNull};
use core::task::{Poll, Waker};
use core::{fmt, mem};

use super::{
    AcqRel, Acquire, AtomicPtr, AtomicU32, Handoff, Relaxed, Release, SeqCst, fence, light_fence,
};

const LOCKED: u32 = 1;
/// The lock's holder must look for waiters that are ready.
const LOOK: u32 = 2;
/// How many are taken off the list at a time.
const BATCH: usize = 8;

/// Tells whether a waiter should be woken. It runs under the lock, so it must be quick. It owns what
/// it looks at, because a future that is leaked stays on the list.
pub trait Condition: Fn() -> bool + Send + Sync + 'static {}
impl<F: Fn() -> bool + Send + Sync + 'static> Condition for F {}

type Link = Option<NonNull<Node<dyn Condition>>>;

#[derive(Default)]
struct Place {
    /// It has one exactly while it is on the list.
    waker: Option<Waker>,
    before: Link,
    after: Link,
}

struct Node<C: ?Sized> {
    place: Handoff<Place>,
    is_ready: C,
}

#[derive(Default)]
struct List {
    first: Link,
    last: Link,
}

// SAFETY: nodes are touched only under the list's lock, and their conditions are `Sync`.
unsafe impl Send for List {}
// SAFETY: as above.
unsafe impl Send for Place {}

/// For each of these to be sound, the caller has the lock, and the node is alive.
impl List {
    unsafe fn push(&mut self, node: NonNull<Node<dyn Condition>>, waker: Waker) {
        let before = self.last.replace(node);
        // SAFETY: the caller's duty covers it, and a node on the list is alive.
        unsafe {
            node.as_ref().place.with(|it| *it = Place { waker: Some(waker), before, after: None });
            match before {
                Some(before) => before.as_ref().place.with(|it| it.after = Some(node)),
                None => self.first = Some(node),
            }
        }
    }

    /// Takes a node off the list, if it is there, and returns its waker.
    unsafe fn remove(&mut self, node: &Node<dyn Condition>) -> Option<Waker> {
        // SAFETY: as in `push`.
        unsafe {
            let Place { waker, before, after } = node.place.with(mem::take);
            waker.as_ref()?;
            match before {
                Some(before) => before.as_ref().place.with(|it| it.after = after),
                None => self.first = after,
            }
            match after {
                Some(after) => after.as_ref().place.with(|it| it.before = before),
                None => self.last = before,
            }
            waker
        }
    }
}

/// A list of waiting tasks, oldest first.
pub struct Waiters {
    /// [`look`](Self::look) while anyone waits, and otherwise null. So a program that awaits nothing
    /// does not link it.
    look: AtomicPtr<()>,
    state: AtomicU32,
    list: Handoff<List>,
    takes_turns: bool,
}

impl Waiters {
    /// A list that wakes all that are ready.
    pub fn new() -> Self {
        Self {
            look: AtomicPtr::new(ptr::null_mut()),
            state: AtomicU32::new(0),
            list: Handoff::new(List::default()),
            takes_turns: false,
        }
    }

    /// One for waiters that want the same thing. It wakes the oldest, and that wakes the next as it leaves.
    pub fn in_turns() -> Self {
        Self { takes_turns: true, ..Self::new() }
    }

    /// Wakes those that a change has made ready.
    pub fn wake(&self) {
        // With the fence in `enlist`: we see the waiter, or it sees the change.
        fence(SeqCst);
        self.wake_after_seq_cst();
    }

    /// The same, after a change that was a `SeqCst` operation.
    #[inline]
    pub fn wake_after_seq_cst(&self) {
        light_fence();
        let look = self.look.load(SeqCst);
        if !look.is_null() {
            core::hint::cold_path();
            // SAFETY: no other pointer is ever stored there.
            unsafe { mem::transmute::<*mut (), fn(&Self)>(look)(self) }
        }
    }

    fn look(&self) {
        if self.state.fetch_or(LOCKED | LOOK, AcqRel) & LOCKED == 0 {
            self.unlock();
        }
    }

    fn locked<R>(&self, access: impl FnOnce(&mut List) -> R) -> R {
        while self.state.fetch_or(LOCKED, Acquire) & LOCKED != 0 {
            cfg_select! {
                loom => { loom::thread::yield_now() }
                _ => { core::hint::spin_loop() }
            }
        }
        let result = self.with_list(access);
        self.unlock();
        result
    }

    /// The caller has the lock.
    fn with_list<R>(&self, access: impl FnOnce(&mut List) -> R) -> R {
        let access = |list: &mut List| (access(list), list.first.is_some());
        // SAFETY: the lock has one holder.
        let (result, is_used) = unsafe { self.list.with(access) };
        let look = if is_used { Self::look as fn(&Self) as *mut () } else { ptr::null_mut() };
        self.look.store(look, Relaxed);
        result
    }

    /// Releases the lock, and does the waking that has been asked for meanwhile.
    fn unlock(&self) {
        while self.state.compare_exchange(LOCKED, 0, Release, Relaxed).is_err() {
            self.state.swap(LOCKED, Acquire);
            let ready = self.with_list(|list| self.take_ready(list));
            let has_more = self.state.swap(0, AcqRel) & LOOK != 0 || ready.is_full();
            ready.into_iter().for_each(Waker::wake);
            if !has_more || self.state.fetch_or(LOCKED | LOOK, AcqRel) & LOCKED != 0 {
                return;
            }
        }
    }

    fn take_ready(&self, list: &mut List) -> heapless::Vec<Waker, BATCH> {
        let (mut ready, mut next) = (heapless::Vec::new(), list.first);
        while let Some(node) =
            next.filter(|_| ready.len() < if self.takes_turns { 1 } else { BATCH })
        {
            // SAFETY: we have the lock, and a node leaves the list before it is dropped.
            unsafe {
                let node = node.as_ref();
                next = node.place.with(|it| it.after);
                if (node.is_ready)() {
                    ready.extend(list.remove(node));
                }
            }
        }
        ready
    }

    /// Calls `attempt` until it gives a value: at each poll, and after each wake that finds `is_ready` true.
    pub async fn wait_for<T, C: Condition>(
        &self,
        is_ready: C,
        mut attempt: impl FnMut(&C, &Waker) -> Option<T>,
    ) -> T {
        let node = Node { place: Handoff::new(Place::default()), is_ready };
        let waiter = pin!(Waiter { waiters: self, node, _pinned: PhantomPinned });
        let waiter = waiter.into_ref();
        poll_fn(|context| {
            waiter.enlist(context.waker());
            attempt(&waiter.node.is_ready, context.waker()).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Waits until `is_ready` is true.
    pub async fn until(&self, is_ready: impl Condition) {
        self.wait_for(is_ready, |is_ready, _| is_ready().then_some(())).await;
    }
}

impl fmt::Debug for Waiters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Waiters")
    }
}

struct Waiter<'a, C: Condition> {
    waiters: &'a Waiters,
    node: Node<C>,
    _pinned: PhantomPinned,
}

impl<C: Condition> Waiter<'_, C> {
    fn enlist(self: Pin<&Self>, waker: &Waker) {
        let (node, waker): (&Node<dyn Condition>, _) = (&self.node, waker.clone());
        // SAFETY: we have the lock, and the node is pinned and leaves the list in `drop`.
        let _old = self.waiters.locked(|list| unsafe {
            if node.place.with(|it| it.waker.is_some()) {
                return node.place.with(|it| it.waker.replace(waker));
            }
            list.push(node.into(), waker);
            None
        });
        fence(SeqCst);
    }
}

impl<C: Condition> Drop for Waiter<'_, C> {
    fn drop(&mut self) {
        // SAFETY: we have the lock.
        let _waker = self.waiters.locked(|list| unsafe { list.remove(&self.node) });
        if self.waiters.takes_turns {
            self.waiters.wake();
        }
    }
}
