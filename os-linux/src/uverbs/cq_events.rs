//! A CQ's completion events: the kernel's, and those that a post to a failed QP raises in software.

use std::fs::File;
use std::mem;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use bareverbs::Result;

use super::events::EventFile;
use crate::error::refused;
use crate::sys;

#[derive(Debug)]
pub struct CqEvents {
    /// Each CQ has a channel to itself, so that its events need no sorting.
    pub kernel: EventFile,
    /// Whether an event that software has raised is waiting, for a family that raises any.
    is_raised: Option<Mutex<bool>>,
    /// An eventfd that is readable while `is_raised` holds, and a file that is while either it or the
    /// kernel's is. They are made for the first sleeper, so a CQ that is only polled needs neither.
    files: OnceLock<(File, EventFile)>,
}

impl CqEvents {
    pub fn new(kernel: EventFile, raises_in_software: bool) -> Self {
        Self { kernel, is_raised: raises_in_software.then(Mutex::default), files: OnceLock::new() }
    }

    fn is_raised(&self) -> Option<MutexGuard<'_, bool>> {
        Some(self.is_raised.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn signal(&self) {
        self.files.get().inspect(|(counter, _)| sys::set_counter(counter, true));
    }

    pub fn raise(&self) {
        if let Some(mut is_raised) = self.is_raised() {
            *is_raised = true;
            self.signal();
        }
    }

    /// Takes the events that have come, and counts them.
    pub fn take(&self) -> Result<u32> {
        let mut events = 0;
        while self.kernel.take::<u64>()?.is_some() {
            events += 1;
        }
        if let Some(mut is_raised) = self.is_raised()
            && mem::take(&mut *is_raised)
        {
            self.files.get().inspect(|(counter, _)| sys::set_counter(counter, false));
            events += 1;
        }
        Ok(events)
    }

    /// The descriptor of [`ready`](Self::ready), if that has been made.
    pub fn made(&self) -> Option<i32> {
        let file = self.files.get().map(|(_, ready)| ready);
        file.or(self.is_raised.is_none().then_some(&self.kernel)).map(EventFile::descriptor)
    }

    /// A file that is readable while an event may be waiting.
    pub fn ready(&self) -> Result<&EventFile> {
        let Some(is_raised) = self.is_raised() else { return Ok(&self.kernel) };
        if let Some((_, ready)) = self.files.get() {
            return Ok(ready);
        }
        let counter = sys::counter().map_err(|error| refused("eventfd", &error))?;
        let ready = self.kernel.or(&counter)?;
        let (_, ready) = self.files.get_or_init(|| (counter, ready));
        if *is_raised {
            self.signal();
        }
        Ok(ready)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Write, pipe};
    use std::os::fd::IntoRawFd;

    use super::*;

    #[test]
    fn the_file_is_readable_from_either_kind_of_event_until_that_is_taken() {
        let (reader, mut kernel) = pipe().unwrap();
        // SAFETY: the descriptor is new.
        let events =
            CqEvents::new(unsafe { EventFile::new(reader.into_raw_fd() as u32) }.unwrap(), true);
        let is_readable = || {
            let fd = events.ready().unwrap().descriptor();
            let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
            // SAFETY: it points to one entry.
            unsafe { libc::poll(&raw mut wanted, 1, 0) == 1 }
        };
        // The first comes before the files exist.
        for in_software in [true, true, false] {
            if in_software {
                events.raise()
            } else {
                kernel.write_all(&[0; 8]).unwrap()
            }
            assert!(is_readable());
            assert_eq!((events.take(), is_readable()), (Ok(1), false));
        }
    }
}
