//! What threads share. Under `--cfg loom` the same code runs on loom's checked types.

mod waiters;

pub(crate) use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, fence,
};
use core::time::Duration;

#[cfg(loom)]
pub(crate) use loom::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize, fence,
};
use spin::mutex::{SpinMutex, SpinMutexGuard};
pub(crate) use waiters::{Condition, Waiters};

use crate::hal::Clock;

/// The common side of a [`CpuFence`](crate::hal::CpuFence): it only stops the compiler.
#[inline]
pub(crate) fn light_fence() {
    cfg_select! {
        // Loom has no fence that one thread runs for another.
        loom => { fence(SeqCst) }
        _ => { core::sync::atomic::compiler_fence(SeqCst) }
    }
}

/// A value that threads take turns with, under a protocol that its user states.
#[derive(Debug)]
pub(crate) struct Handoff<T>(
    #[cfg(not(loom))] core::cell::UnsafeCell<T>,
    #[cfg(loom)] loom::cell::UnsafeCell<T>,
);

// SAFETY: every access is `unsafe`, and its caller promises that it is that thread's turn.
unsafe impl<T: Send> Sync for Handoff<T> {}

impl<T> Handoff<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    /// # Safety
    ///
    /// It is this thread's turn: every other access happens before or after this one.
    #[inline]
    pub unsafe fn with<R>(&self, access: impl FnOnce(&mut T) -> R) -> R {
        cfg_select! {
            // SAFETY: the caller has the only access.
            loom => { self.0.with_mut(|value| access(unsafe { &mut *value })) }
            // SAFETY: the caller has the only access.
            _ => { access(unsafe { &mut *self.0.get() }) }
        }
    }
}

/// A lock that may be held across a firmware command or a system call: waiters pause on the
/// clock instead of spinning. Every holder's work has a deadline, so every wait ends.
#[derive(Debug, Default)]
pub struct Lock<T>(SpinMutex<T>);

impl<T> Lock<T> {
    /// An open lock.
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    /// Waits for the lock.
    pub fn lock(&self, clock: &dyn Clock) -> SpinMutexGuard<'_, T> {
        loop {
            if let Some(guard) = self.try_lock() {
                return guard;
            }
            clock.pause(Duration::from_micros(1));
        }
    }

    /// Takes the lock if it is free.
    #[inline(never)]
    pub fn try_lock(&self) -> Option<SpinMutexGuard<'_, T>> {
        self.0.try_lock()
    }

    /// The value, when nothing else can hold the lock.
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

/// The moment at which a wait gives up.
#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    clock: &'a dyn Clock,
    end: Duration,
    timeout: Duration,
    /// The time that was left at the last [`sleep`](Self::sleep).
    slept_at: Duration,
}

impl<'a> Deadline<'a> {
    /// The deadline `timeout` from now.
    pub fn after(clock: &'a dyn Clock, timeout: Duration) -> Self {
        Self { clock, end: clock.now().saturating_add(timeout), timeout, slept_at: Duration::ZERO }
    }

    /// The time left, or the error that says what did not happen in time.
    pub fn remaining(&self, what: &'static str) -> crate::Result<Duration> {
        let left = self.end.saturating_sub(self.clock.now());
        if left.is_zero() { Err(crate::Error::timeout(what, self.timeout)) } else { Ok(left) }
    }

    /// Lets `sleep` wait for an event, with the time `left`. A card that raises events without end
    /// cuts every such wait short, and a clock need only advance across a pause. So if no time has
    /// passed since the last call, this pauses instead.
    pub(crate) fn sleep(
        &mut self,
        left: Duration,
        sleep: impl FnOnce(Duration) -> crate::Result<()>,
    ) -> crate::Result<()> {
        const PAUSE: Duration = Duration::from_micros(20);
        if core::mem::replace(&mut self.slept_at, left) != left {
            return sleep(left);
        }
        self.clock.pause(left.min(PAUSE));
        Ok(())
    }

    /// Tries `ready` every `interval` until it gives a value. It always gets one try after the
    /// last pause, so a thread that was not scheduled for a while does not give up wrongly.
    pub fn wait_for<T>(
        &self,
        what: &'static str,
        interval: Duration,
        mut ready: impl FnMut() -> crate::Result<Option<T>>,
    ) -> crate::Result<T> {
        loop {
            let left = self.remaining(what);
            if let Some(value) = ready()? {
                return Ok(value);
            }
            self.clock.pause(left?.min(interval));
        }
    }
}

impl core::fmt::Debug for Deadline<'_> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_tuple("Deadline").field(&self.end).finish()
    }
}
