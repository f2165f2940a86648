//! What Linux adds to the verbs: descriptors for event loops, and XRC domains that processes share.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use bareverbs::{Cq, Device, Error, Level, Result, XrcDomain};

use crate::error::refused;

/// A file descriptor for `poll`, `epoll` or an async runtime to watch. It is readable while an event
/// may be waiting. Never read it: the queue or the device takes its own events, without blocking.
///
/// Only uverbs has such descriptors. Under VFIO, use the calls that wait with a timeout.
///
/// ```no_run
/// use bareverbs::Notify;
/// use bareverbs_linux::Channel;
/// # fn sleep_until_readable(_: &Channel) {}
///
/// let mut cq = bareverbs_linux::open("mlx4_0")?.create_cq(64)?;
/// let channel = Channel::of_cq(&cq)?;
/// loop {
///     cq.take_event()?;
///     cq.arm(Notify::Any)?;
///     // Whatever came before the arming raises no event, so it is polled now.
///     while let Some(completion) = cq.poll()? {
///         println!("{completion:?}");
///     }
///     sleep_until_readable(&channel);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Channel(OwnedFd);

impl Channel {
    /// The channel of a completion queue's events, which [`Cq::take_event`] takes.
    pub fn of_cq<L: Level>(cq: &Cq<L>) -> Result<Self> {
        let lacking =
            "only a completion queue with events, on a device opened through uverbs, has a channel";
        // SAFETY: the queue keeps its descriptor open.
        unsafe { Self::duplicate(cq.descriptor()?.ok_or(Error::Invalid(lacking))?) }
    }

    /// The channel of a device's asynchronous events, which [`Device::next_event`] takes.
    pub fn of_device(device: &Device) -> Result<Self> {
        let lacking = "only a device opened through uverbs has a channel";
        // SAFETY: the device keeps its descriptor open.
        unsafe { Self::duplicate(device.descriptor().ok_or(Error::Invalid(lacking))?) }
    }

    /// # Safety
    ///
    /// The descriptor stays open during the call.
    unsafe fn duplicate(descriptor: RawFd) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        descriptor
            .try_clone_to_owned()
            .map(Self)
            .map_err(|error| refused("a second descriptor", &error))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Joins the XRC domain that `file` stands for on this card, and creates it if there is none.
///
/// Every process that opens the same file gets the same domain, libibverbs programs included. The
/// file's contents are not used.
pub fn shared_xrc_domain(device: &Device, file: impl AsFd) -> Result<XrcDomain> {
    device.open_xrc_domain(Some(file.as_fd().as_raw_fd()))
}
