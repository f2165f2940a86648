//! Events that wait for the program, behind a descriptor that it can poll and make non-blocking.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::ReadWriteFlags;

use crate::call::{Result, attempt};
use crate::process::{Mutex, lock};

unsafe extern "C-unwind" {
    /// `pthread_cancel` unwinds from it.
    fn read(fd: c_int, into: *mut u64, len: usize) -> isize;
}

pub struct Queue<T> {
    /// A semaphore that counts the events. It is closed with its object.
    counter: Mutex<Option<OwnedFd>>,
    events: Mutex<VecDeque<T>>,
}

impl<T> Queue<T> {
    pub fn new() -> Result<Self> {
        let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?;
        Ok(Self { counter: Mutex::new(Some(counter)), events: Mutex::default() })
    }

    pub fn fd(&self) -> c_int {
        lock(&self.counter).as_ref().map_or(-1, AsRawFd::as_raw_fd)
    }

    pub fn close(&self) -> VecDeque<T> {
        lock(&self.counter).take();
        std::mem::take(&mut lock(&self.events))
    }

    /// Adds an event if its object still lives. That is asked under the lock that `remove` takes.
    pub fn push(&self, event: T, is_alive: impl FnOnce(&T) -> bool) {
        let mut events = lock(&self.events);
        if let Some(counter) = lock(&self.counter).as_ref().filter(|_| is_alive(&event)) {
            events.push_back(event);
            _ = rustix::io::write(counter, &1u64.to_ne_bytes());
        }
    }

    pub fn count(&self, is_wanted: impl Fn(&T) -> bool) -> usize {
        lock(&self.events).iter().filter(|it| is_wanted(it)).count()
    }

    /// Takes some events out. A count that a reader has taken already makes it read again.
    pub fn remove(&self, is_wanted: impl Fn(&T) -> bool) -> VecDeque<T> {
        let mut events = lock(&self.events);
        let removed: VecDeque<_>;
        (removed, *events) = events.drain(..).partition(is_wanted);
        for counter in lock(&self.counter).iter().cycle().take(removed.len()) {
            let into = &mut [0; 8];
            _ = rustix::io::preadv2(
                counter,
                &mut [IoSliceMut::new(into)],
                u64::MAX,
                ReadWriteFlags::NOWAIT,
            );
        }
        removed
    }
}

/// Waits for an event of the queue that `find` gives, and returns what `deliver` makes of it under
/// the queue's lock. The error is `errno`.
///
/// It blocks in one `read`, so signals, `O_NONBLOCK` and `pthread_cancel` act as on the kernel's
/// own descriptors. No frame may then hold anything to drop.
pub fn receive<'a, T: 'a, R>(
    call: &str,
    find: impl Fn() -> Result<&'a Queue<T>> + Copy,
    deliver: impl FnOnce(T) -> R + Copy,
) -> Result<R, c_int> {
    loop {
        let fd = attempt(call, || find().map(Queue::fd))?;
        // SAFETY: the number has that many bytes.
        if unsafe { read(fd, &mut 0, size_of::<u64>()) } < 0 {
            return Err(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO));
        }
        if let Some(delivered) =
            attempt(call, || Ok(lock(&find()?.events).pop_front().map(deliver)))?
        {
            return Ok(delivered);
        }
    }
}
