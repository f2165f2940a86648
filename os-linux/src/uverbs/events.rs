//! The files through which the kernel tells of asynchronous events and of completions.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bareverbs::{Error, Event, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::verbs::AsyncEvent;
use crate::error::{errno, refused};
use crate::sys;

/// A file that gives one record for each read.
#[derive(Debug)]
pub struct EventFile(File);

impl EventFile {
    /// # Safety
    ///
    /// The descriptor is new: nothing else will close it.
    pub unsafe fn new(descriptor: u32) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        let file = unsafe { sys::new_file(descriptor as i32) };
        file.and_then(|file| sys::set_nonblocking(&file).map(|()| Self(file)))
            .map_err(|error| refused("fcntl", &error))
    }

    pub fn take<Record: FromBytes + IntoBytes>(&self) -> Result<Option<Record>> {
        let mut record = Record::new_zeroed();
        match (&self.0).read_exact(record.as_mut_bytes()) {
            Ok(()) => Ok(Some(record)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) if errno(&error) == libc::EIO => Err(Error::DeviceGone),
            Err(error) => Err(refused("reading an event", &error)),
        }
    }

    pub fn wait(&self, timeout: Duration) {
        sys::wait_readable(&self.0, timeout);
    }

    pub fn descriptor(&self) -> i32 {
        self.0.as_raw_fd()
    }
}

/// What is known of a queue that events may name.
#[derive(Debug)]
struct Queue {
    number: u32,
    overran: bool,
}

/// A context's asynchronous events. They name a queue by a token that is never used twice, so one
/// that is read just as its queue is destroyed cannot be taken for another's.
#[derive(Debug)]
pub struct Events {
    pub file: EventFile,
    queues: Mutex<HashMap<u64, Queue>>,
    next_token: AtomicU64,
}

impl Events {
    /// # Safety
    ///
    /// As for [`EventFile::new`].
    pub unsafe fn new(descriptor: u32) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        let file = unsafe { EventFile::new(descriptor) }?;
        Ok(Self { file, queues: Mutex::default(), next_token: AtomicU64::new(1) })
    }

    fn queues(&self) -> MutexGuard<'_, HashMap<u64, Queue>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn new_token(&self) -> u64 {
        self.next_token.fetch_add(1, Relaxed)
    }

    pub fn name(&self, token: u64, number: u32) {
        self.queues().insert(token, Queue { number, overran: false });
    }

    pub fn forget(&self, token: u64) {
        self.queues().remove(&token);
    }

    /// Whether an event that has been taken said that the completion queue overran.
    pub fn overran(&self, token: u64) -> bool {
        self.queues().get(&token).is_some_and(|queue| queue.overran)
    }

    pub fn next(&self) -> Result<Option<Event>> {
        while let Some(record) = self.file.take::<AsyncEvent>()? {
            let mut queues = self.queues();
            let Some(event) = record.decode(|token| Some(queues.get(&token)?.number)) else {
                continue;
            };
            if let (Event::CqError(_), Some(queue)) = (event, queues.get_mut(&record.element)) {
                queue.overran = true;
            }
            return Ok(Some(event));
        }
        Ok(None)
    }
}
