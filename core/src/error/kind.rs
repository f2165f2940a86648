//! Errors as a program sorts them: by kind, or by the number that C's verbs would give.

use self::errno::*;
use super::Error;
use crate::hal::DmaError;
use crate::types::connection::Refusal;

/// Linux's error numbers, as in `asm-generic/errno.h`.
pub(crate) mod errno {
    pub const EPERM: u8 = 1;
    pub const EIO: u8 = 5;
    pub const ENXIO: u8 = 6;
    pub const EBADF: u8 = 9;
    pub const EAGAIN: u8 = 11;
    pub const ENOMEM: u8 = 12;
    pub const EACCES: u8 = 13;
    pub const EFAULT: u8 = 14;
    pub const EBUSY: u8 = 16;
    pub const ENODEV: u8 = 19;
    pub const EINVAL: u8 = 22;
    pub const ENFILE: u8 = 23;
    pub const EMFILE: u8 = 24;
    pub const ENOSPC: u8 = 28;
    pub const ENODATA: u8 = 61;
    pub const EOPNOTSUPP: u8 = 95;
    pub const ENETDOWN: u8 = 100;
    pub const ENETUNREACH: u8 = 101;
    pub const ETIMEDOUT: u8 = 110;
    pub const ECONNREFUSED: u8 = 111;
    pub const EHOSTUNREACH: u8 = 113;
}

/// What sort of failure an [`Error`] is. It does not depend on who noticed: this crate, a kernel or
/// the card's firmware.
///
/// ```
/// use std::time::Duration;
///
/// use bareverbs::ErrorKind;
/// # let device = bareverbs_model::Fabric::new().add(bareverbs_model::Model::ALL[0])?.open()?;
///
/// let mut cq = device.create_cq(16)?;
/// match cq.wait(Duration::from_millis(1)) {
///     Ok(completion) => println!("{completion:?}"),
///     Err(error) if error.kind() == ErrorKind::TimedOut => println!("nothing yet"),
///     Err(error) => return Err(error.into()),
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is out of range, or does not suit the object or its state.
    InvalidInput,
    /// The work queue is full. Poll its CQ, then post again.
    QueueFull,
    /// Memory, or objects of some sort, have run out.
    Exhausted,
    /// The card, its driver or the kernel cannot do that.
    Unsupported,
    /// Something else holds the object, or depends on it.
    InUse,
    /// A right or a privilege is missing.
    PermissionDenied,
    /// A deadline passed.
    TimedOut,
    /// The port has no link or no address, or there is no route to the peer.
    Unreachable,
    /// The peer turned the request down.
    Refused,
    /// A work request completed with an error.
    RequestFailed,
    /// The card or its driver failed at something, or reported what cannot be true.
    DeviceFault,
    /// There is no such device, or there is none any more.
    NoDevice,
}

impl ErrorKind {
    /// The kind of one of Linux's error numbers.
    #[doc(hidden)]
    pub fn of_errno(errno: i32) -> Self {
        match u8::try_from(errno).unwrap_or(EIO) {
            EINVAL | EFAULT => Self::InvalidInput,
            // A cgroup's limit on RDMA objects is `EAGAIN` (Linux, `rdmacg_try_charge`).
            ENOMEM | ENOSPC | ENFILE | EMFILE | EAGAIN => Self::Exhausted,
            EOPNOTSUPP => Self::Unsupported,
            EBUSY => Self::InUse,
            EPERM | EACCES => Self::PermissionDenied,
            ETIMEDOUT => Self::TimedOut,
            ENETDOWN | ENETUNREACH | EHOSTUNREACH | ENODATA => Self::Unreachable,
            ECONNREFUSED => Self::Refused,
            ENODEV => Self::NoDevice,
            _ => Self::DeviceFault,
        }
    }
}

impl Error {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        // These share their number with failures of another kind.
        match self {
            Self::QueueFull { .. } => ErrorKind::QueueFull,
            Self::Failed { .. } => ErrorKind::RequestFailed,
            Self::DeviceGone | Self::FirmwareFailed { .. } => ErrorKind::NoDevice,
            // Linux says `EPERM` for a command that the firmware does not know.
            Self::Command { errno: EPERM, .. } => ErrorKind::Unsupported,
            _ => ErrorKind::of_errno(self.errno()),
        }
    }

    /// The positive `errno` that libibverbs or Linux gives for the same failure, or the nearest
    /// where they have no such failure. The numbers are Linux's on every platform.
    ///
    /// A value past a limit is always `EINVAL`, as Linux says when a queue is created. For a work
    /// request with too many SGEs or inline bytes, C's providers differ: some say `ENOMEM`.
    pub fn errno(&self) -> i32 {
        i32::from(match *self {
            Self::Kernel { errno, .. } => return errno,
            Self::Command { errno, .. } => errno,
            Self::TooLarge { .. }
            | Self::TooSmall { .. }
            | Self::Invalid(_)
            | Self::WrongState(_)
            | Self::IllegalTransition { .. }
            | Self::MissingAttribute { .. }
            | Self::UnexpectedAttribute { .. }
            | Self::AttributeTooLarge { .. }
            | Self::BeyondPeer { .. }
            | Self::ProfileTooLarge { .. } => EINVAL,
            Self::Dma { cause: DmaError::Unmappable, .. } => EFAULT,
            // As `mlx4_post_send` for a full queue, and `ib_umem_get` past the locked-memory limit.
            Self::QueueFull { .. }
            | Self::Exhausted { .. }
            | Self::NoRoom { .. }
            | Self::NoPages { .. }
            | Self::Dma { .. }
            | Self::OutOfMemory { .. } => ENOMEM,
            Self::Unsupported(_) | Self::AccessNotLimited { .. } | Self::UndrivableCard { .. } => {
                EOPNOTSUPP
            }
            Self::InUse(_) | Self::OwnedElsewhere => EBUSY,
            Self::NotConnected(Refusal::NoRoute | Refusal::NoAnswer | Refusal::NoAdministrator) => {
                EHOSTUNREACH
            }
            Self::Refused(_) | Self::NotConnected(_) => ECONNREFUSED,
            Self::PortDown { .. } | Self::NoSubnetManager { .. } => ENETDOWN,
            // As `ibv_query_gid_ex`.
            Self::NoGid { .. } => ENODATA,
            Self::UnknownCard { .. } | Self::MissingBar { .. } | Self::NoRegisters => ENODEV,
            Self::Timeout { .. } => ETIMEDOUT,
            // Once a card is removed, uverbs answers every command so (`ib_uverbs_remove_one`).
            Self::DeviceGone | Self::FirmwareFailed { .. } | Self::NoDma => EIO,
            Self::Failed { .. } | Self::BadCard { .. } | Self::CqOverrun | Self::Unstoppable => EIO,
        })
    }
}
