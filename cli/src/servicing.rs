//! A thread that calls `Device::service`. It leaves the reactor free, which `selftest` tries.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bareverbs::Device;

/// A port that is coming up needs an answer every few milliseconds.
const INTERVAL: Duration = Duration::from_millis(5);

/// Dropping it ends the thread.
#[derive(Debug)]
pub struct Servicing(Option<(Sender<()>, JoinHandle<()>)>);

impl Servicing {
    pub fn start(device: &Device) -> io::Result<Self> {
        let (device, (stop, stopped)) = (device.clone(), mpsc::channel());
        let thread = thread::Builder::new().spawn(move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // A card that has failed says so to whoever uses it next.
                _ = device.service();
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Servicing {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}
