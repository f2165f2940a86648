//! Failures as `io::Error`s.

use std::io::{self, ErrorKind};

use bareverbs::{Error, Status};

/// Why a connection carries nothing more.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Failure {
    #[error("the connection was ended by the peer, or by a request of its own that failed")]
    Reset,
    #[error("the peer broke the stream's rules: {0}")]
    Protocol(&'static str),
    #[error("the connection's runtime has shut down")]
    Shutdown,
    #[error(transparent)]
    Verbs(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Failed { status: Status::Flushed, .. } | Error::WrongState(_) => Self::Reset,
            Error::Failed { status: Status::LocalLength, .. } => {
                Self::Protocol("a message is longer than was agreed")
            }
            error => Self::Verbs(error),
        }
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure {
            Failure::Reset => ErrorKind::ConnectionReset,
            Failure::Protocol(_) => ErrorKind::InvalidData,
            Failure::Shutdown => ErrorKind::ConnectionAborted,
            Failure::Verbs(error) => return verbs(error),
        };
        Self::new(kind, failure)
    }
}

/// The error itself stays inside, for `downcast`.
pub fn verbs(error: impl Into<Error>) -> io::Error {
    let error = error.into();
    let kind = match error {
        Error::Failed { status: Status::RetryExceeded | Status::RnrRetryExceeded, .. } => {
            ErrorKind::TimedOut
        }
        Error::Failed { status: Status::RemoteAccess, .. } => ErrorKind::PermissionDenied,
        Error::InUse("port") => ErrorKind::AddrInUse,
        Error::Failed { .. } => ErrorKind::ConnectionAborted,
        _ => io::Error::from_raw_os_error(error.errno()).kind(),
    };
    io::Error::new(kind, error)
}

pub fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, why.into())
}
