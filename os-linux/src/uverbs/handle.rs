//! The owner of one object in the kernel.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bareverbs::Result;
use bareverbs::backend::{Id, Object};

use super::Session;
use crate::abi::verbs::{
    CloseXrcd, DeallocMw, DeallocPd, DeregMr, DestroyAh, DestroyCq, DestroyQp, DestroySrq,
};

/// Which command destroys an object. A queue has the token by which its events name it.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Pd,
    XrcDomain,
    Region,
    Window,
    Address,
    Cq(u64),
    Qp(u64),
    Srq(u64),
}

/// Destroys its object on drop, so that a step that fails later leaves nothing behind.
#[derive(Debug)]
pub struct Handle {
    pub session: Arc<Session>,
    pub id: Id,
    kind: Kind,
    destroyed: AtomicBool,
}

impl Handle {
    /// Takes charge of the object with that handle, which the card knows by `number`.
    pub fn new(session: &Arc<Session>, kind: Kind, handle: u32, number: u32) -> Self {
        let this = Self {
            session: session.clone(),
            id: Id { number, handle },
            kind,
            destroyed: AtomicBool::new(false),
        };
        if let Some(token) = this.token() {
            session.events.name(token, number);
        }
        this
    }

    pub(super) fn token(&self) -> Option<u64> {
        match self.kind {
            Kind::Cq(token) | Kind::Qp(token) | Kind::Srq(token) => Some(token),
            _ => None,
        }
    }
}

impl Object for Handle {
    fn id(&self) -> Id {
        self.id
    }

    fn destroy(&self) -> Result<()> {
        let (session, handle) = (&self.session, self.id.handle);
        let destroy = || match self.kind {
            Kind::Pd => session.call(&DeallocPd { pd_handle: handle }),
            Kind::XrcDomain => session.call(&CloseXrcd { xrcd_handle: handle }),
            Kind::Region => session.call(&DeregMr { mr_handle: handle }),
            Kind::Window => session.call(&DeallocMw { mw_handle: handle }),
            Kind::Address => session.call(&DestroyAh { ah_handle: handle }),
            Kind::Cq(_) => {
                session.call(&DestroyCq { cq_handle: handle, ..Default::default() }).map(drop)
            }
            Kind::Qp(_) => {
                session.call(&DestroyQp { qp_handle: handle, ..Default::default() }).map(drop)
            }
            Kind::Srq(_) => {
                session.call(&DestroySrq { srq_handle: handle, ..Default::default() }).map(drop)
            }
        };
        self.token().map_or_else(destroy, |token| session.events.close(token, destroy))?;
        self.destroyed.store(true, Relaxed);
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !*self.destroyed.get_mut() {
            // If this fails too, the kernel destroys the object with the context.
            let _ = self.destroy();
        }
        if let Some(token) = self.token() {
            self.session.events.forget(token);
        }
    }
}
