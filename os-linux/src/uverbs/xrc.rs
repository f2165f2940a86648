//! XRC domains, and shares of their receiving queue pairs.
//!
//! The kernel resets a receiver as its last share goes (`destroy_qp_common` in mlx4's qp.c), which
//! loses the shared receive that a message was arriving in. So the last share flushes it first.
//! Only in a domain that no other process can join is it known which share is the last.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bareverbs::backend::{Id, Object, QpObject, Service, Transition};
use bareverbs::{Error, QpAttributes, QpState, Qpn, Result};

use super::objects::Qp;
use super::{Handle, Kind, Provider, Session};
use crate::abi::attributes::qp_type;
use crate::abi::verbs::{CreateQp, OpenQp, OpenXrcd};

/// The [`Id::number`] of a domain that no file stands for. The card's own number is never needed.
const PRIVATE: u32 = 1;

pub fn open_domain(session: &Arc<Session>, shared: Option<i32>) -> Result<Handle> {
    let command =
        OpenXrcd { fd: shared.unwrap_or(-1), oflags: libc::O_CREAT, ..Default::default() };
    let number = if shared.is_none() { PRIVATE } else { 0 };
    session.call(&command).map(|handle| Handle::new(session, Kind::XrcDomain, handle, number))
}

/// How many shares this context has of each receiver.
#[derive(Clone, Default)]
pub struct Shares(Arc<Mutex<HashMap<u32, usize>>>);

impl Shares {
    fn lock(&self) -> MutexGuard<'_, HashMap<u32, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Creates a receiver, or takes a share of an `existing` one.
    pub fn open(
        &self,
        (session, provider): (&Arc<Session>, &Arc<dyn Provider>),
        domain: Id,
        existing: Option<Qpn>,
    ) -> Result<Share> {
        let mut counts = self.lock();
        // Both commands take the domain in the place of a protection domain.
        let (user_handle, pd_handle) = (session.events.new_token(), domain.handle);
        let qp_type = qp_type(Service::XrcReceive);
        let reply = match existing {
            Some(Qpn(qpn)) => session
                .call(&OpenQp { user_handle, pd_handle, qpn, qp_type, ..Default::default() })
                .map_err(|error| match error {
                    Error::Kernel { errno: libc::EINVAL, .. } => {
                        Error::Invalid("the XRC domain has no receive queue pair with that number")
                    }
                    _ => error,
                }),
            None => {
                session.call(&CreateQp { user_handle, pd_handle, qp_type, ..Default::default() })
            }
        }?;
        let handle = Handle::new(session, Kind::Qp(user_handle), reply.qp_handle, reply.qpn);
        let provider = provider.clone();
        let qp = Qp { handle, _memory: Box::new(()), provider, shares_receives: true };
        if existing.is_some() && qp.state()? == QpState::Error {
            // The event went to the shares that there were at the time.
            session.events.note_last_receive(user_handle);
        }
        *counts.entry(reply.qpn).or_default() += 1;
        Ok(Share { qp, shares: self.clone(), is_private: domain.number == PRIVATE })
    }
}

pub struct Share {
    qp: Qp,
    shares: Shares,
    is_private: bool,
}

impl Share {
    fn reset(&self) -> Result<()> {
        let (handle, none) = (&self.qp.handle, &QpAttributes::new());
        let events = &handle.session.events;
        // Another share may have reset it since this one's last event.
        let flushed = handle.token().filter(|&token| events.take_last_receive(token) == Ok(true));
        let from = self.qp.state()?;
        if let Some(token) = flushed.filter(|_| from == QpState::Error) {
            events.note_last_receive(token);
        }
        self.qp.modify(&Transition { from, to: QpState::Reset, changes: none, all: none })
    }
}

impl Object for Share {
    fn id(&self) -> Id {
        self.qp.id()
    }

    fn destroy(&self) -> Result<()> {
        let (mut counts, qpn) = (self.shares.lock(), self.id().number);
        let others = counts.remove(&qpn).map_or(0, |count| count - 1);
        let outcome = match (others == 0 && self.is_private).then(|| self.reset()) {
            Some(Err(error @ Error::Timeout { .. })) => Err(error),
            // A card that refuses a reset may still allow this.
            _ => self.qp.destroy(),
        };
        let left = others + usize::from(outcome.is_err());
        counts.extend((left != 0).then_some((qpn, left)));
        outcome
    }
}

impl QpObject for Share {
    fn modify(&self, step: &Transition<'_>) -> Result<()> {
        if step.to == QpState::Reset { self.reset() } else { self.qp.modify(step) }
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        self.qp.query()
    }
}
