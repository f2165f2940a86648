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

use bareverbs::{Error, Event, PortEvent, QpEvent, Result};
use zerocopy::{FromBytes, IntoBytes};

use super::readiness::Readiness;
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

    /// A file that is readable while this one or `other` is.
    pub fn or(&self, other: &File) -> Result<Self> {
        sys::any_of([&self.0, other]).map(Self).map_err(|error| refused("epoll", &error))
    }

    /// Tells whether it is readable, and waits up to `timeout` for that.
    pub fn wait(&self, timeout: Duration) -> bool {
        sys::wait_readable(&self.0, timeout)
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
    /// Its last-receive events that no reset has used yet.
    last_receives: u32,
    /// It is being destroyed, or has been, so its number may be another queue's by now.
    is_closed: bool,
    /// Whether it has had a last-receive event since its reset, where the kernel may repeat that.
    has_failed: Option<bool>,
}

#[derive(Debug, Default)]
struct Known {
    queues: HashMap<u64, Queue>,
    /// What was read while looking for a last receive, and is still the program's to take.
    read_ahead: VecDeque<AsyncEvent>,
    /// How many of those the last sweep for queues that have gone left.
    kept: usize,
    /// How many changes of a GID table have been read.
    gid_changes: u64,
}

impl Known {
    fn decode(&self, record: &AsyncEvent) -> Option<Event> {
        record.decode(|token| Some(self.queues.get(&token).filter(|it| !it.is_closed)?.number))
    }

    /// Reads the next record, and takes note of what it says about its queue.
    fn read(&mut self, file: &EventFile) -> Result<Option<AsyncEvent>> {
        while let Some(record) = file.take::<AsyncEvent>()? {
            match (self.decode(&record), self.queues.get_mut(&record.element)) {
                (Some(Event::Port(_, PortEvent::GidsChanged)), _) => self.gid_changes += 1,
                (Some(Event::CqError(_)), Some(queue)) => queue.overran = true,
                (Some(Event::Qp(_, QpEvent::LastReceive)), Some(queue)) => {
                    if queue.has_failed.as_mut().is_some_and(|it| mem::replace(it, true)) {
                        continue;
                    }
                    queue.last_receives = queue.last_receives.saturating_add(1);
                }
                _ => {}
            }
            return Ok(Some(record));
        }
        Ok(None)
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
    pub readiness: Readiness,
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
        let (ready, next_token) = (file.or(&ahead)?, AtomicU64::new(1));
        Ok(Self {
            file,
            ahead,
            ready,
            readiness: Readiness::default(),
            known: Mutex::default(),
            next_token,
        })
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

    /// Runs `destroy`, and discards the queue's events from before the kernel frees its number.
    pub fn close(&self, token: u64, destroy: impl FnOnce() -> Result<()>) -> Result<()> {
        let mark = |is_closed| {
            self.known().queues.entry(token).and_modify(|queue| queue.is_closed = is_closed);
        };
        mark(true);
        destroy().inspect_err(|_| mark(false))
    }

    /// Lets one last-receive event pass from now on, for a QP that is in the reset state.
    pub fn allow_one_last_receive(&self, token: u64) -> Result<()> {
        let known = &mut *self.known();
        self.read_ahead(known)?;
        known.queues.entry(token).and_modify(|queue| queue.has_failed = Some(false));
        Ok(())
    }

    /// Reads what is waiting, and keeps it for [`next`](Self::next).
    fn read_ahead(&self, known: &mut Known) -> Result<()> {
        while let Some(record) = known.read(&self.file)? {
            known.read_ahead.push_back(record);
            self.announce()?;
        }
        Ok(())
    }

    /// Makes [`ready`](Self::ready) readable, until [`next`](Self::next) has nothing more.
    pub fn announce(&self) -> Result<()> {
        (&self.ahead).write_all(1u64.as_bytes()).map_err(|error| refused("eventfd", &error))
    }

    pub fn forget(&self, token: u64) {
        let known = &mut *self.known();
        known.queues.remove(&token);
        // `next` skips the events of a queue that has gone. They are swept out only once the list has
        // doubled, so that closing N queues takes time in step with N.
        if known.read_ahead.len() > 2 * known.kept {
            let mut records = mem::take(&mut known.read_ahead);
            // A port's number may equal a token, but its events need no queue.
            records.retain(|it| {
                known.queues.contains_key(&it.element) || it.decode(|_| None).is_some()
            });
            (known.kept, known.read_ahead) = (records.len(), records);
        }
    }

    /// Whether an event that has been read said that the completion queue overran.
    pub fn overran(&self, token: u64) -> bool {
        self.known().queues.get(&token).is_some_and(|queue| queue.overran)
    }

    /// Whether the queue pair has had a last-receive event since this last said so.
    pub fn take_last_receive(&self, token: u64) -> Result<bool> {
        let known = &mut *self.known();
        self.read_ahead(known)?;
        Ok(known.queues.get_mut(&token).is_some_and(|it| mem::take(&mut it.last_receives) != 0))
    }

    /// How many last-receive events of the queue pair have come, and have not been taken.
    pub fn last_receives(&self, token: u64) -> Result<u32> {
        let known = &mut *self.known();
        self.read_ahead(known)?;
        Ok(known.queues.get(&token).map_or(0, |queue| queue.last_receives))
    }

    /// Discards the oldest `count` of those.
    pub fn discard_last_receives(&self, token: u64, count: u32) {
        if let Some(queue) = self.known().queues.get_mut(&token) {
            queue.last_receives = queue.last_receives.saturating_sub(count);
        }
    }

    /// How many changes of any port's GID table the kernel has reported so far.
    pub fn gid_changes(&self) -> Result<u64> {
        let known = &mut *self.known();
        self.read_ahead(known)?;
        Ok(known.gid_changes)
    }

    pub fn next(&self) -> Result<Option<Event>> {
        let known = &mut *self.known();
        loop {
            let earlier = known.read_ahead.pop_front();
            if known.read_ahead.is_empty() {
                sys::set_counter(&self.ahead, false);
            }
            let record = if earlier.is_some() { earlier } else { known.read(&self.file)? };
            let Some(record) = record else { return Ok(None) };
            if let Some(event) = known.decode(&record) {
                return Ok(Some(event));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{PipeWriter, pipe};
    use std::os::fd::IntoRawFd;

    use bareverbs::Qpn;

    use super::*;

    const ACCESS_ERROR: u32 = 3;
    const LAST_WQE_REACHED: u32 = 16;

    /// The events of a context with the QPs 7 and 8, whose tokens are 1 and 2. A pipe stands in for
    /// the kernel.
    fn context() -> (Events, PipeWriter) {
        let (reader, kernel) = pipe().unwrap();
        // SAFETY: the descriptor is new.
        let events = unsafe { Events::new(reader.into_raw_fd() as u32) }.unwrap();
        [7, 8].into_iter().for_each(|qpn| events.name(events.new_token(), qpn));
        (events, kernel)
    }

    fn raise(mut kernel: &PipeWriter, element: u64, event_type: u32) {
        kernel.write_all(AsyncEvent { element, event_type, reserved: 0 }.as_bytes()).unwrap();
    }

    fn waiting(events: &Events) -> Vec<Event> {
        std::iter::from_fn(|| events.next().unwrap()).collect()
    }

    #[test]
    fn what_was_read_ahead_for_a_queue_is_gone_before_the_kernel_frees_its_number() {
        let (events, kernel) = context();
        [1, 2].into_iter().for_each(|token| raise(&kernel, token, ACCESS_ERROR));
        events.read_ahead(&mut events.known()).unwrap();
        assert_eq!(events.close(2, || Err(Error::InUse("queue"))), Err(Error::InUse("queue")));
        let take_meanwhile = || {
            assert_eq!(waiting(&events), [Event::Qp(Qpn(8), QpEvent::AccessViolation)]);
            Ok(())
        };
        events.close(1, take_meanwhile).unwrap();
    }

    #[test]
    fn the_events_of_queues_that_have_gone_are_never_seen_and_do_not_pile_up() {
        let (events, kernel) = context();
        raise(&kernel, 1, ACCESS_ERROR);
        for qpn in 100..1100 {
            let token = events.new_token();
            events.name(token, qpn);
            raise(&kernel, token, LAST_WQE_REACHED);
            assert_eq!(events.take_last_receive(token), Ok(true));
            events.forget(token);
            assert!(events.known().read_ahead.len() <= 3);
        }
        assert_eq!(waiting(&events), [Event::Qp(Qpn(7), QpEvent::AccessViolation)]);
    }

    #[test]
    fn discarding_the_last_receives_that_were_counted_keeps_a_later_one() {
        let (events, kernel) = context();
        for comes_later in [false, true] {
            raise(&kernel, 1, LAST_WQE_REACHED);
            let counted = events.last_receives(1).unwrap();
            if comes_later {
                raise(&kernel, 1, LAST_WQE_REACHED);
                events.read_ahead(&mut events.known()).unwrap();
            }
            events.discard_last_receives(1, counted);
            assert_eq!(events.take_last_receive(1), Ok(comes_later));
        }
    }

    #[test]
    fn a_repeated_last_receive_is_dropped_and_that_of_the_next_failure_is_not() {
        let (events, kernel) = context();
        for _ in 0..2 {
            events.allow_one_last_receive(1).unwrap();
            (0..2).for_each(|_| raise(&kernel, 1, LAST_WQE_REACHED));
        }
        assert_eq!(waiting(&events), [Event::Qp(Qpn(7), QpEvent::LastReceive); 2]);
    }
}
