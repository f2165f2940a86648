//! What Linux adds to the verbs: descriptors for event loops, and XRC domains that processes share.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use bareverbs::{Cq, Device, Error, Level, Result, XrcDomain};

use crate::error::refused;
use crate::mirror::Mirror;

/// A file descriptor for `poll`, `epoll` or an async runtime to watch. It is readable while an event
/// may be waiting. Never read it: the queue or the device takes its own events, without blocking.
///
/// Under VFIO and on a software card, a [`Background`](crate::Background) thread watches the card.
/// There a channel keeps its queue and its device open, so drop it before you close those.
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
pub struct Channel {
    descriptor: OwnedFd,
    _mirror: Option<Mirror>,
}

impl Channel {
    /// The channel of a completion queue's events, which [`Cq::take_event`] takes.
    pub fn of_cq<L: Level>(cq: &Cq<L>) -> Result<Self> {
        let lacking = Error::Invalid("only a completion queue with events has a channel");
        match cq.descriptor()? {
            // SAFETY: the queue keeps its descriptor open.
            Some(descriptor) => unsafe { Self::duplicate(descriptor) },
            None => Mirror::start(cq.device(), |show| cq.mirror_events(show).ok_or(lacking))
                .map(Self::mirrored),
        }
    }

    /// The channel of a device's asynchronous events, which [`Device::next_event`] takes.
    pub fn of_device(device: &Device) -> Result<Self> {
        match device.descriptor() {
            // SAFETY: the device keeps its descriptor open.
            Some(descriptor) => unsafe { Self::duplicate(descriptor) },
            None => Mirror::start(device, |show| Ok(device.clone().mirror_events(show)))
                .map(Self::mirrored),
        }
    }

    fn mirrored((descriptor, mirror): (OwnedFd, Mirror)) -> Self {
        Self { descriptor, _mirror: Some(mirror) }
    }

    /// # Safety
    ///
    /// The descriptor stays open during the call.
    unsafe fn duplicate(descriptor: RawFd) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        descriptor
            .try_clone_to_owned()
            .map(|descriptor| Self { descriptor, _mirror: None })
            .map_err(|error| refused("a second descriptor", &error))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }
}

/// Joins the XRC domain that `file` stands for on this card, and creates it if there is none.
///
/// Every process that opens the same file gets the same domain, libibverbs programs included. The
/// file's contents are not used.
pub fn shared_xrc_domain(device: &Device, file: impl AsFd) -> Result<XrcDomain> {
    device.open_xrc_domain(Some(file.as_fd().as_raw_fd()))
}
