//! Where a device keeps its connection manager.

use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::Result;
use crate::backend::manager::Manager;
use crate::backend::{Lock, Private, Services};

type Boxed = Private<dyn Manager>;

/// A manager is started at its first use and reached through a vtable, so that a program which
/// never uses one links none of it.
#[derive(Default)]
pub(super) struct Managed {
    /// What `owner` holds, for those who must not wait for its lock.
    started: AtomicPtr<Boxed>,
    owner: Lock<Option<Private<Boxed>>>,
}

impl Managed {
    pub fn get(&self) -> Option<&dyn Manager> {
        // SAFETY: the box stays until this value is dropped or replaced.
        unsafe { self.started.load(Acquire).as_ref() }.map(|manager| &**manager)
    }

    pub fn get_or_start(
        &self,
        services: &Services,
        start: impl FnOnce() -> Result<Boxed>,
    ) -> Result<&dyn Manager> {
        let mut owner = self.owner.lock(services.clock);
        if let Some(manager) = self.get() {
            return Ok(manager);
        }
        let boxed = Private::as_ptr(owner.insert(services.private.boxed(start()?)?));
        self.started.store(boxed.as_ptr(), Release);
        // SAFETY: as in `get`.
        Ok(&**unsafe { boxed.as_ref() })
    }
}
