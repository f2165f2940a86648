//! Protection domains.

use super::memory::window::StaleQpns;
use crate::backend::{Counted, Id, Lock, Object, Owned};
use crate::{CloseError, Device, Error, Result};

struct Core {
    object: Owned<dyn Object>,
    device: Device,
    stale_qpns: Lock<StaleQpns>,
}

/// A protection domain: a queue pair can use only the memory, windows and addresses of its own.
/// Clones share it, and it is freed after the last of them and of all that was created from it.
///
#[doc = crate::verbs::example!()]
/// let pd = device.create_pd()?;
/// let pool = pd.create_pool(4, 1024)?;
///
/// let refused = pd.close().unwrap_err();
/// assert_eq!(refused.error, Error::InUse("protection domain"));
/// drop(pool);
/// refused.handle.close()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pd(Counted<Core>);

impl Device {
    /// Creates a protection domain.
    pub fn create_pd(&self) -> Result<Pd> {
        let object = self.control().create_pd()?;
        let core = Core { object, device: self.clone(), stale_qpns: Lock::default() };
        self.services().private.counted(core).map(Pd)
    }
}

impl Pd {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Frees the domain, and reports what dropping it would not. Nothing else may still use it.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            Counted::get_mut(&mut this.0).ok_or(Error::InUse("protection domain"))?.object.close()
        })
    }

    pub(super) fn stale_qpns(&self) -> impl core::ops::DerefMut<Target = StaleQpns> {
        self.0.stale_qpns.lock(self.device().clock())
    }

    pub(crate) fn id(&self) -> Id {
        self.0.object.id()
    }

    /// A number that is not zero, and that no other live domain of any device has.
    #[inline]
    pub(crate) fn identity(&self) -> usize {
        Counted::identity(&self.0)
    }
}
