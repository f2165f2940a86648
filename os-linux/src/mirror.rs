//! An `eventfd` that shows the events of a card that no kernel drives.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Wake, Waker};
use std::{fmt, io};

use bareverbs::{Device, Result};

use crate::error::refused;
use crate::{Background, sys};

type Boxed = Pin<Box<dyn Future<Output = ()> + Send>>;

/// A future that whoever wakes it polls: the reactor when an event comes, and the program when it
/// takes one.
struct Task {
    future: Mutex<Option<Boxed>>,
    is_woken: AtomicBool,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        let waker = Waker::from(self.clone());
        // Whoever has the lock looks at the flag again after releasing it.
        while self.is_woken.load(SeqCst) {
            let Ok(mut future) = self.future.try_lock() else { return };
            self.is_woken.store(false, SeqCst);
            future.take_if(|it| it.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
            drop(future);
            std::sync::atomic::fence(SeqCst);
        }
    }
}

pub struct Mirror {
    task: Arc<Task>,
    _background: Background,
}

/// Makes the file readable, or not.
pub type Show = Box<dyn Fn(bool) + Send>;

impl Mirror {
    /// Runs the future that `make` gives, and returns the file that it shows the events on.
    pub fn start<F: Future<Output = ()> + Send + 'static>(
        device: &Device,
        make: impl FnOnce(Show) -> Result<F>,
    ) -> Result<(OwnedFd, Self)> {
        let both = || -> io::Result<(File, File)> {
            sys::counter().and_then(|it| Ok((it.try_clone()?, it)))
        };
        let (shown, counter) = both().map_err(|error| refused("eventfd", &error))?;
        let future: Boxed = Box::pin(make(Box::new(move |has| sys::set_counter(&counter, has)))?);
        let _background = Background::start(device)?;
        let task =
            Arc::new(Task { future: Mutex::new(Some(future)), is_woken: AtomicBool::new(false) });
        task.clone().wake();
        Ok((shown.into(), Self { task, _background }))
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        let future = self.task.future.lock().unwrap_or_else(PoisonError::into_inner).take();
        drop(future);
    }
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mirror")
    }
}
