//! All that the library keeps for a process. A forked child starts again with nothing.

use std::collections::{BTreeMap, VecDeque};
pub use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, MutexGuard, Once, OnceLock, PoisonError, mpsc};
use std::time::Duration;
use std::{mem, ptr, thread};

use crate::call::Result;
use crate::card::{Card, without_signals};
use crate::cm::Common;
use crate::object::{Any, Object};
use crate::verbs::Context;

/// How many destroyed objects stay allocated, so that a later use of one can be explained.
const QUARANTINE: usize = 4096;
const PARTING: Duration = Duration::from_secs(2);

/// The data path's lock. As in libibverbs it spins, but a software card may need the CPU meanwhile.
pub type Spin<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;

static THIS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
/// The open contexts. `fork` takes this lock, and so does whatever a child must not find half done.
pub static CONTEXTS: Spin<Vec<Arc<Object<Context>>>> = Spin::new(Vec::new());

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub struct Process {
    card: OnceLock<&'static Card>,
    serial: AtomicU64,
    objects: Mutex<BTreeMap<u64, Arc<dyn Any>>>,
    destroyed: Mutex<VecDeque<Arc<dyn Any>>>,
    pub common: Mutex<Option<&'static Common>>,
}

impl Process {
    pub fn this() -> &'static Self {
        static HOOKS: Once = Once::new();
        // SAFETY: the library is never unloaded, and the functions are safe to call at those times.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(in_child));
            libc::atexit(at_exit);
        });
        if THIS.load(Acquire).is_null() {
            let _only = CONTEXTS.lock();
            if THIS.load(Acquire).is_null() {
                THIS.store(Box::into_raw(Box::default()), Release);
            }
        }
        // SAFETY: it is never freed.
        unsafe { &*THIS.load(Acquire) }
    }

    #[inline]
    pub fn is_this_one(&self) -> bool {
        ptr::eq(self, THIS.load(Relaxed))
    }

    /// Its card, which is opened at the first call and stays open: so its addresses never change.
    pub fn card(&self) -> Result<&'static Card> {
        if let Some(card) = self.card.get() {
            return Ok(card);
        }
        let _only = CONTEXTS.lock();
        let card = self.card.get().copied().map_or_else(Card::open, Ok)?;
        Ok(self.card.get_or_init(|| card))
    }

    pub fn next_serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    pub fn add(&self, object: Arc<dyn Any>) {
        lock(&self.objects).insert(object.life().serial, object);
    }

    pub fn retire(&self, serial: u64) {
        let (object, destroyed) =
            (lock(&self.objects).remove(&serial), &mut *lock(&self.destroyed));
        destroyed.extend(object);
        destroyed.drain(..destroyed.len().saturating_sub(QUARANTINE));
    }

    /// The live objects that `wanted` picks, the newest first.
    pub fn objects(&self, wanted: impl Fn(&dyn Any) -> bool) -> Vec<Arc<dyn Any>> {
        lock(&self.objects).values().rev().filter(|it| wanted(&***it)).cloned().collect()
    }

    pub fn children(&self, parent: &dyn Any) -> Vec<Arc<dyn Any>> {
        self.objects(|it| it.life().has_parent(parent))
    }
}

extern "C" fn before_fork() {
    mem::forget(CONTEXTS.lock());
}

extern "C" fn after_fork() {
    // SAFETY: this thread has forgotten its guard.
    unsafe { CONTEXTS.force_unlock() };
}

/// The child has a copy of a software card that would speak in its parent's name, and no threads.
/// So nothing inherited may be used, or even dropped.
extern "C" fn in_child() {
    after_fork();
    THIS.store(ptr::null_mut(), Release);
    let contexts = mem::take(&mut *CONTEXTS.lock());
    contexts.iter().for_each(|context| context.disable());
    mem::forget(contexts);
}

/// Linux disconnects for a process that ends. A signal's handler may call `exit` while its thread has
/// one of our locks, so another thread does that, and is not waited for long.
extern "C" fn at_exit() {
    // SAFETY: it is null, or never freed.
    let this = unsafe { THIS.load(Acquire).as_ref() };
    let Some(this) = this.filter(|it| it.common.try_lock().is_ok_and(|it| it.is_some())) else {
        return;
    };
    let (done, is_done) = mpsc::channel();
    let disconnect = move || {
        this.objects(|_| true).iter().for_each(|it| it.at_exit());
        done.send(())
    };
    if without_signals(|| thread::Builder::new().spawn(disconnect)).is_ok() {
        _ = is_done.recv_timeout(PARTING);
    }
}
