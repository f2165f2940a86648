//! A thread that runs a device's reactor.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bareverbs::{Device, Reactor, Result};

use crate::error::refused;

/// The longest that the thread sleeps, and so that stopping it takes.
const NAP: Duration = Duration::from_millis(100);

static THREADS: Mutex<Vec<Running>> = Mutex::new(Vec::new());

struct Running {
    device: Device,
    users: usize,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

/// Keeps a thread running the [`Reactor`] of any device, a software card's too. The device's futures
/// then sleep on any executor, and nothing else need call [`Device::service`].
///
/// All of one device's share a thread, which ends with the last of them. Each keeps the device open.
///
/// ```no_run
/// # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
/// let device = bareverbs_linux::open("mlx5_0")?;
/// let _background = bareverbs_linux::Background::start(&device)?;
/// let mut cq = device.create_cq(64)?;
/// println!("{:?}", cq.next().await?);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "dropping it stops the thread"]
pub struct Background(Device);

impl Background {
    /// Starts the thread, unless the device has one. It fails if the program runs the reactor itself.
    pub fn start(device: &Device) -> Result<Self> {
        let mut threads = THREADS.lock().unwrap_or_else(PoisonError::into_inner);
        match threads.iter_mut().find(|it| it.device == *device) {
            Some(running) => running.users += 1,
            None => threads.push(Running::start(device)?),
        }
        Ok(Self(device.clone()))
    }
}

impl Running {
    fn start(device: &Device) -> Result<Self> {
        let (reactor, stop) = (device.reactor()?, Arc::<AtomicBool>::default());
        let ((started, has_started), stopped) = (mpsc::channel(), stop.clone());
        let builder = thread::Builder::new().name("bareverbs-reactor".into());
        let thread = builder.spawn(move || run(reactor, started, &stopped));
        let thread = thread.map_err(|error| refused("the reactor's thread", &error))?;
        // A software card's time is real from a second thread's first call on.
        _ = has_started.recv();
        Ok(Self { device: device.clone(), users: 1, stop, thread })
    }
}

fn run(mut reactor: Reactor, started: mpsc::Sender<()>, stop: &AtomicBool) {
    // A card that has failed says so to whoever uses it next.
    _ = reactor.turn();
    drop(started);
    while !stop.load(Relaxed) {
        if reactor.turn_and_sleep(NAP).is_err() {
            thread::park_timeout(NAP);
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let mut threads = THREADS.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(place) = threads.iter().position(|it| it.device == self.0) else { return };
        threads[place].users -= 1;
        if threads[place].users == 0 {
            // The lock is kept, so that the next `start` finds the reactor free.
            let Running { stop, thread, .. } = threads.swap_remove(place);
            stop.store(true, Relaxed);
            if thread.thread().id() != thread::current().id() {
                thread.thread().unpark();
                _ = thread.join();
            }
        }
    }
}
