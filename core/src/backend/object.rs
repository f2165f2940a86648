//! What a backend does for each object, and the owner that destroys it.

use core::any::Any;
use core::fmt;
use core::mem::{self, ManuallyDrop};
use core::ops::Deref;
use core::time::Duration;

use super::{Allocator, Keys, MrSpec, NewRing, Private, Transition};
use crate::hal::Clock;
use crate::sync::{AtomicBool, Deadline, Relaxed};
use crate::{Error, Features, Gid, Lid, QpAttributes, QpState, Result};

/// How a backend finds an object that is named in a later call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Id {
    /// The card's number for it, by which completions and events name it.
    pub number: u32,
    /// The kernel's handle, or whatever else the backend wants to be reminded of.
    pub handle: u32,
}

/// Something that lives in a card or a kernel. Dropping the value frees its memory.
pub trait Object: Any + Send + Sync {
    /// Its name in later calls.
    fn id(&self) -> Id;

    /// Takes it away from the card. It is called until it succeeds, and never after.
    fn destroy(&self) -> Result<()>;
}

/// A memory region.
pub trait MrObject: Object {
    /// Changes the region from `old` to `new`. On failure it can at least still be destroyed.
    ///
    /// # Safety
    ///
    /// The new memory stays valid until the object is destroyed or changed again.
    unsafe fn reregister(&self, _old: &MrSpec, _new: &MrSpec) -> Result<Keys> {
        Err(Error::Unsupported(Features::REREGISTER))
    }
}

/// A completion queue.
pub trait CqObject: Object {
    /// How many completion events have come since the last call. It does not block. A queue that
    /// has overrun, or a device that has gone, is an error where the backend knows of it.
    fn take_events(&self) -> Result<u32>;

    /// Whether [`take_events`](Self::take_events) may have anything to say, as far as
    /// [`Control::has_event`](super::Control::has_event) has found. It is quick.
    fn has_events(&self) -> bool;

    /// Says, before an arming, whether the program will take the event itself. It may do so in an
    /// interrupt handler, which must then be run even if another call has read the event first.
    fn watch(&self, _is_watched: bool) {}

    /// Raises a completion event in software, as the card would. It does not block. Only a family
    /// whose flushes are made in software is asked.
    fn raise(&self) {}

    /// Blocks until a completion event may have come or `timeout` passes. It may return sooner,
    /// and does so at once if an event has not been taken yet.
    fn wait(&self, timeout: Duration) -> Result<()>;

    /// A file descriptor that is readable while an event may be waiting, where there are such.
    fn descriptor(&self) -> Result<Option<i32>> {
        Ok(None)
    }

    /// Moves the card to a new ring. Both rings stay valid until [`resized`](Self::resized) is
    /// called, or the object is dropped. After an error the old ring is still the queue's; if the
    /// card may yet use the new one, the backend keeps that too.
    fn resize(&self, _capacity: u32) -> Result<NewRing> {
        Err(Error::Unsupported(Features::CQ_RESIZE))
    }

    /// Says that the card and the poller have both left the old ring.
    fn resized(&self) {}
}

/// A queue pair.
pub trait QpObject: Object {
    /// Takes a step that the state machine allows.
    fn modify(&self, step: &Transition<'_>) -> Result<()>;

    /// Reads the state and the attributes from the card.
    fn query(&self) -> Result<(QpState, QpAttributes)>;

    /// Reads the state alone.
    fn state(&self) -> Result<QpState> {
        self.query().map(|(state, _)| state)
    }

    /// Joins a multicast group that it is not in yet.
    fn attach(&self, _group: Gid, _lid: Lid) -> Result<()> {
        Err(Error::Unsupported(Features::MULTICAST))
    }

    /// Leaves a multicast group that it is in.
    fn detach(&self, _group: Gid, _lid: Lid) -> Result<()> {
        Err(Error::Unsupported(Features::MULTICAST))
    }
}

/// Gives a Mellanox card time to flush the shared receive that a message was arriving in, between
/// a queue pair's error state and its reset. `is_flushed` tells whether its last-receive event has come.
///
/// If that takes longer than the 5 seconds that Linux allows (`ipoib_cm_dev_stop`), twice over, the
/// reset must not go ahead.
pub fn await_last_receive(
    clock: &dyn Clock,
    mut is_flushed: impl FnMut() -> Result<bool>,
) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(10);
    const INTERVAL: Duration = Duration::from_micros(200);
    let what = "the card to give back a queue pair's last shared receive";
    Deadline::after(clock, TIMEOUT).wait_for(what, INTERVAL, || Ok(is_flushed()?.then_some(())))
}

/// A shared receive queue.
pub trait SrqObject: Object {
    /// Asks for one event when fewer than `limit` receives are left. Zero asks for none.
    fn set_limit(&self, limit: u32) -> Result<()>;

    /// The limit, which is zero once its event has come.
    fn limit(&self) -> Result<u32>;
}

/// Treats a card that has gone as one that has done what was asked: it has stopped.
pub(crate) fn stopped(result: Result<()>) -> Result<()> {
    if matches!(result, Err(Error::DeviceGone)) { Ok(()) } else { result }
}

/// Destroys its object on drop. If that fails the card may still use the object's memory, so it
/// is leaked.
pub struct Owned<T: Object + ?Sized> {
    object: ManuallyDrop<Private<T>>,
    destroyed: AtomicBool,
}

impl<T: Object> Owned<T> {
    /// Takes charge of a live object. If there is no memory for that, it is destroyed.
    pub fn new(allocator: Allocator, object: T) -> Result<Self> {
        match allocator.boxed(mem::MaybeUninit::<T>::uninit()) {
            Ok(mut room) => {
                room.write(object);
                // SAFETY: the cast keeps the address and the layout, and the value is now there.
                let object = unsafe { room.unsize(|pointer| pointer.cast::<T>()) };
                Ok(Self { object: ManuallyDrop::new(object), destroyed: AtomicBool::new(false) })
            }
            Err(error) => {
                if stopped(object.destroy()).is_err() {
                    mem::forget(object);
                }
                Err(error)
            }
        }
    }
}

impl<T: Object + ?Sized> Owned<T> {
    /// Destroys the object now, if that has not been done. The caller is its only user.
    pub(crate) fn close(&self) -> Result<()> {
        if !self.destroyed.load(Relaxed) {
            stopped(self.object.destroy())?;
            self.destroyed.store(true, Relaxed);
        }
        Ok(())
    }
}

impl<T: Object + ?Sized> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.object
    }
}

impl<T: Object + ?Sized> fmt::Debug for Owned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id().fmt(f)
    }
}

impl<T: Object + ?Sized> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.close().is_ok() {
            // SAFETY: it is dropped once, here.
            unsafe { ManuallyDrop::drop(&mut self.object) }
        }
    }
}

macro_rules! erasable {
    ($($kind:ident),*) => {$(
        impl<T: $kind> From<Owned<T>> for Owned<dyn $kind> {
            fn from(owned: Owned<T>) -> Self {
                let mut owned = ManuallyDrop::new(owned);
                // SAFETY: the box is taken once from an owner that is never dropped, and the
                // closure only coerces its pointer.
                let object = unsafe { ManuallyDrop::take(&mut owned.object).unsize::<dyn $kind>(|pointer| pointer) };
                Self { object: ManuallyDrop::new(object), destroyed: AtomicBool::new(false) }
            }
        }
    )*};
}
erasable!(Object, MrObject, CqObject, QpObject, SrqObject);
