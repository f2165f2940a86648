//! One `epoll` over a context's event files, for its reactor.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use crate::sys;

/// A program that awaits nothing never has the `epoll`.
#[derive(Debug, Default)]
pub struct Readiness {
    set: OnceLock<io::Result<File>>,
    /// The files in the set, and whether each has had an event since it was last read.
    files: Mutex<HashMap<RawFd, bool>>,
}

impl Readiness {
    fn files(&self) -> MutexGuard<'_, HashMap<RawFd, bool>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether [`wait`](Self::wait) has seen an event of that file, which is watched from now on.
    /// A file that cannot be watched always may have one.
    pub fn has_fired(&self, file: RawFd) -> bool {
        let set = self.set.get_or_init(|| sys::any_of([])).as_ref();
        let add = || !set.is_ok_and(|set| sys::watch_edges(set, file).is_ok());
        *self.files().entry(file).or_insert_with(add)
    }

    /// Takes note that a file is about to be read.
    pub fn clear(&self, file: RawFd) {
        self.set.get().inspect(|_| _ = self.files().entry(file).and_modify(|it| *it = false));
    }

    /// Takes note that a file is about to be closed.
    pub fn forget(&self, file: RawFd) {
        if let (Some(Ok(set)), Some(_)) = (self.set.get(), self.files().remove(&file)) {
            sys::unwatch(set, file);
        }
    }

    /// Takes note of the events that have come, and waits up to `timeout` for one.
    pub fn wait(&self, timeout: Duration) {
        let Some(Ok(set)) = self.set.get() else { return std::thread::sleep(timeout) };
        sys::each_edge(set, timeout, |file| {
            _ = self.files().entry(file).and_modify(|it| *it = true)
        });
    }
}
