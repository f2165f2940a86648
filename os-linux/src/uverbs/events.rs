//! The files through which the kernel tells of asynchronous events and of completions.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Write};
use std::mem;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bareverbs::{Error, Event, QpEvent, Result};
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
#[derive(Debug, Default)]
struct Queue {
    number: u32,
    overran: bool,
    had_last_receive: bool,
}

#[derive(Debug, Default)]
struct Known {
    queues: HashMap<u64, Queue>,
    /// What was read while looking for a last receive, and is still the program's to take.
    read_ahead: VecDeque<AsyncEvent>,
}

impl Known {
    fn decode(&self, record: &AsyncEvent) -> Option<Event> {
        record.decode(|token| Some(self.queues.get(&token)?.number))
    }

    /// Reads the next record, and takes note of what it says about its queue.
    fn read(&mut self, file: &EventFile) -> Result<Option<AsyncEvent>> {
        let Some(record) = file.take::<AsyncEvent>()? else { return Ok(None) };
        match (self.decode(&record), self.queues.get_mut(&record.element)) {
            (Some(Event::CqError(_)), Some(queue)) => queue.overran = true,
            (Some(Event::Qp(_, QpEvent::LastReceive)), Some(queue)) => {
                queue.had_last_receive = true
            }
            _ => {}
        }
        Ok(Some(record))
    }
}

/// A context's asynchronous events. They name a queue by a token that is never used twice, so one
/// that is read just as its queue is destroyed cannot be taken for another's.
#[derive(Debug)]
pub struct Events {
    file: EventFile,
    /// Readable once something has been read ahead, until that has all been taken.
    ahead: File,
    /// Readable while either of those is.
    pub ready: EventFile,
    known: Mutex<Known>,
    next_token: AtomicU64,
}

impl Events {
    /// # Safety
    ///
    /// As for [`EventFile::new`].
    pub unsafe fn new(descriptor: u32) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        let file = unsafe { EventFile::new(descriptor) }?;
        let ahead = sys::counter().map_err(|error| refused("eventfd", &error))?;
        let ready = sys::any_of([&file.0, &ahead]).map_err(|error| refused("epoll", &error))?;
        let (ready, next_token) = (EventFile(ready), AtomicU64::new(1));
        Ok(Self { file, ahead, ready, known: Mutex::default(), next_token })
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn new_token(&self) -> u64 {
        self.next_token.fetch_add(1, Relaxed)
    }

    pub fn name(&self, token: u64, number: u32) {
        self.known().queues.insert(token, Queue { number, ..Queue::default() });
    }

    pub fn forget(&self, token: u64) {
        let known = &mut *self.known();
        known.queues.remove(&token);
        // A port's number may equal the token, but its events need no queue.
        known.read_ahead.retain(|it| it.element != token || it.decode(|_| None).is_some());
    }

    /// Whether an event that has been read said that the completion queue overran.
    pub fn overran(&self, token: u64) -> bool {
        self.known().queues.get(&token).is_some_and(|queue| queue.overran)
    }

    /// Whether the queue pair has had a last-receive event since this last said so. It reads what
    /// is waiting, and keeps it for [`next`](Self::next).
    pub fn take_last_receive(&self, token: u64) -> Result<bool> {
        let known = &mut *self.known();
        while let Some(record) = known.read(&self.file)? {
            known.read_ahead.push_back(record);
            (&self.ahead).write_all(1u64.as_bytes()).map_err(|error| refused("eventfd", &error))?;
        }
        Ok(known.queues.get_mut(&token).is_some_and(|it| mem::take(&mut it.had_last_receive)))
    }

    pub fn next(&self) -> Result<Option<Event>> {
        let known = &mut *self.known();
        loop {
            let earlier = known.read_ahead.pop_front();
            if known.read_ahead.is_empty() {
                // It fails only if the counter is zero already.
                _ = (&self.ahead).read(&mut [0; size_of::<u64>()]);
            }
            let record = if earlier.is_some() { earlier } else { known.read(&self.file)? };
            let Some(record) = record else { return Ok(None) };
            if let Some(event) = known.decode(&record) {
                return Ok(Some(event));
            }
        }
    }
}
