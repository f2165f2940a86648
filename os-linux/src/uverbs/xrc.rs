//! XRC domains, and shares of their receiving queue pairs.
//!
//! The kernel resets a receiver as its last share goes (`destroy_qp_common` in mlx4's qp.c), which
//! loses the shared receive that a message was arriving in. So the last share flushes it first.
//! Only in a domain that no other process can join is it known which share is the last.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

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

/// The receivers of this context's private domains, by domain and QPN, and how many shares each has.
///
/// All the shares of one use its creator's handle, since the kernel sends no events to a handle from
/// `OPEN_QP` (`ib_uverbs_open_qp` gives it no event file).
#[derive(Clone, Default)]
pub struct Receivers(Arc<Mutex<Shared>>);

type Shared = HashMap<(u32, u32), (Arc<Qp>, usize)>;

impl Receivers {
    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Creates a receiver, or takes a share of an `existing` one.
    pub fn open(
        &self,
        (session, provider): (&Arc<Session>, &Arc<dyn Provider>),
        domain: Id,
        existing: Option<Qpn>,
    ) -> Result<Share> {
        const UNKNOWN: Error =
            Error::Invalid("the XRC domain has no receive queue pair with that number");
        let private = (domain.number == PRIVATE).then(|| (self.clone(), domain.handle));
        if let (Some(Qpn(qpn)), Some(_)) = (existing, &private) {
            let mut receivers = self.lock();
            let (qp, shares) = receivers.get_mut(&(domain.handle, qpn)).ok_or(UNKNOWN)?;
            *shares += 1;
            return Ok(Share { qp: qp.clone(), private, has_events: true });
        }
        // Both commands take the domain in the place of a protection domain.
        let (user_handle, pd_handle) = (session.events.new_token(), domain.handle);
        let qp_type = qp_type(Service::XrcReceive);
        let reply = match existing {
            Some(Qpn(qpn)) => session
                .call(&OpenQp { user_handle, pd_handle, qpn, qp_type, ..Default::default() })
                .map_err(|error| match error {
                    Error::Kernel { errno: libc::EINVAL, .. } => UNKNOWN,
                    _ => error,
                }),
            None => provider.create_xrc_receiver(
                session,
                &CreateQp { user_handle, pd_handle, qp_type, ..Default::default() },
            ),
        }?;
        let handle = Handle::new(session, Kind::Qp(user_handle), reply.qp_handle, reply.qpn);
        let provider = provider.clone();
        let qp = Arc::new(Qp { handle, _memory: Box::new(()), provider, shares_receives: true });
        if private.is_some() {
            self.lock().insert((domain.handle, reply.qpn), (qp.clone(), 1));
        }
        Ok(Share { qp, private, has_events: existing.is_none() })
    }
}

pub struct Share {
    qp: Arc<Qp>,
    /// For a private domain: where its shares are counted, and the domain's handle.
    private: Option<(Receivers, u32)>,
    has_events: bool,
}

impl Share {
    fn reset(&self) -> Result<()> {
        /// How long the card gets to flush, where its event cannot be seen.
        const FLUSH_TIME: Duration = Duration::from_secs(1);
        let (events, none) = (&self.qp.handle.session.events, &QpAttributes::new());
        let step = |from, to| Transition { from, to, changes: none, all: none };
        // Another process may have reset it, so earlier events count only if it is still in error.
        // They are counted before the query: one that comes after it tells of a new failure.
        let token = self.qp.handle.token();
        let earlier = token.map_or(Ok(0), |token| events.last_receives(token))?;
        let from = self.qp.state()?;
        if let Some(token) = token.filter(|_| from != QpState::Error) {
            events.discard_last_receives(token, earlier);
        }
        if !self.has_events && !matches!(from, QpState::Reset | QpState::Init) {
            self.qp.send_modify(&step(from, QpState::Error))?;
            std::thread::sleep(FLUSH_TIME);
            return self.qp.send_modify(&step(QpState::Error, QpState::Reset));
        }
        self.qp.modify(&step(from, QpState::Reset))
    }
}

impl Object for Share {
    fn id(&self) -> Id {
        self.qp.id()
    }

    fn destroy(&self) -> Result<()> {
        let Some((receivers, domain)) = &self.private else { return self.qp.destroy() };
        let (mut receivers, name) = (receivers.lock(), (*domain, self.id().number));
        if let Some((_, shares @ 2..)) = receivers.get_mut(&name) {
            *shares -= 1;
            return Ok(());
        }
        let outcome = match self.reset() {
            Err(error @ Error::Timeout { .. }) => Err(error),
            // A card that refuses a reset may still allow this.
            _ => self.qp.destroy(),
        };
        if matches!(outcome, Ok(()) | Err(Error::DeviceGone)) {
            receivers.remove(&name);
        }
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
