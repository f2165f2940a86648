//! Finds the first error. Once a queue pair has failed, all that it reports is flushes.

use anyhow::{Error, anyhow};
use bareverbs::{Completion, Cq, Event, QpEvent, Rejected, Status};

/// The error that an asynchronous event stands for, if it ends a run.
pub fn of_event(event: Event) -> Option<Error> {
    Some(match event {
        Event::Qp(qpn, QpEvent::InvalidRequest) => anyhow!(
            "queue pair {qpn} failed on an invalid request from the peer, such as a packet of \
             another MTU"
        ),
        Event::Qp(qpn, QpEvent::AccessViolation) => {
            anyhow!("queue pair {qpn} failed on a request from the peer that broke an access rule")
        }
        Event::Qp(qpn, QpEvent::Fatal) => {
            anyhow!("the card reported a fatal error of queue pair {qpn}")
        }
        Event::CqError(cqn) => anyhow!("completion queue {cqn} overran, or could not be written"),
        Event::SrqError(srqn) => anyhow!("shared receive queue {srqn} failed"),
        Event::DeviceFatal => bareverbs::Error::DeviceGone.into(),
        _ => return None,
    })
}

/// Polls up to the first request that failed for a reason of its own.
pub fn first_failed(cq: &mut Cq) -> Option<Completion> {
    let mut polled = std::iter::from_fn(|| cq.poll().ok().flatten());
    polled.find(|done| !matches!(done.status(), Status::Success | Status::Flushed))
}

/// Puts what `first_error` finds in place of a flush, or beside any other `error`.
pub fn explain(error: Error, first_error: impl FnOnce() -> Option<Error>) -> Error {
    use bareverbs::Error::{Failed, WrongState};
    let verb = error.downcast_ref().or(error.downcast_ref().map(|it: &Rejected| &it.error));
    let is_effect = matches!(verb, Some(Failed { status: Status::Flushed, .. } | WrongState(_)));
    match first_error() {
        Some(cause) if is_effect => cause,
        Some(cause) if !format!("{error:#}").contains(&cause.to_string()) => {
            anyhow!("{error:#}; and {cause:#}")
        }
        _ => error,
    }
}
