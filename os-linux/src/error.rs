//! Why a card cannot be found or opened, and what to do about it.

use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use bareverbs::ErrorKind;

use crate::PciAddress;

// Linux's numbers. This file is built without `libc` too, where no card can be opened.
const EPERM: i32 = 1;
const ENOENT: i32 = 2;
const EIO: i32 = 5;
const EAGAIN: i32 = 11;
const ENOMEM: i32 = 12;
const EACCES: i32 = 13;
const EFAULT: i32 = 14;
const EBUSY: i32 = 16;
const ENODEV: i32 = 19;
const EINVAL: i32 = 22;
const ENFILE: i32 = 23;
const EMFILE: i32 = 24;
const ENOSPC: i32 = 28;
const EOPNOTSUPP: i32 = 95;
const ENETUNREACH: i32 = 101;
const ETIMEDOUT: i32 = 110;
const EHOSTUNREACH: i32 = 113;

/// Why a card cannot be found or opened. Once it is open, its verbs return [`bareverbs::Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum Error {
    /// No card has that name.
    #[error("{}", no_device(wanted.as_deref(), present))]
    #[non_exhaustive]
    NoDevice { wanted: Option<String>, present: Vec<String> },
    /// The text cannot be the name of any card.
    #[error(
        "{name:?} is not a device: give a kernel name (mlx4_0), a GUID (0002:c903:0000:0001) or \
         vfio: and a PCI address (vfio:0000:03:00.0)"
    )]
    #[non_exhaustive]
    BadName { name: String },
    /// A kernel module is missing.
    #[error("{card} needs the kernel module {module}; run `modprobe {module}`")]
    #[non_exhaustive]
    ModuleNotLoaded { card: String, module: &'static str },
    /// This user may not open the card's node.
    #[error(
        "no permission to open {}; ask for read and write access to it, through its group or a \
         udev rule", node.display()
    )]
    #[non_exhaustive]
    NoPermission { node: PathBuf },
    /// The kernel has the card, but its node is absent or is some other file.
    #[error(
        "{} is not the character device {major}:{minor}; let udev create it, or pass it into the \
         container", node.display()
    )]
    #[non_exhaustive]
    NoNode { node: PathBuf, major: u32, minor: u32 },
    /// The kernel speaks another version of an interface.
    #[error(
        "{card} has version {found} of the {interface} ABI, but only {} to {} can be driven; use \
         another kernel, or a newer bareverbs", supported.start(), supported.end()
    )]
    #[non_exhaustive]
    UnsupportedAbi {
        card: String,
        interface: &'static str,
        found: u32,
        supported: RangeInclusive<u32>,
    },
    /// There is no driver here for that card, or for that way to it.
    #[error("{card} cannot be driven: {reason}")]
    #[non_exhaustive]
    UnsupportedCard { card: String, reason: &'static str },
    /// The card has another driver than `vfio-pci`, or none.
    #[error(
        "the card at {address} is bound to {}, not to vfio-pci; run `driverctl set-override \
         {address} vfio-pci`", driver.as_deref().unwrap_or("no driver")
    )]
    #[non_exhaustive]
    NotBoundToVfio { address: PciAddress, driver: Option<String> },
    /// Nothing would confine the card's DMA.
    #[error(
        "the card at {address} is behind no IOMMU; turn on VT-d or AMD-Vi in the firmware, and on \
         Intel boot with intel_iommu=on"
    )]
    #[non_exhaustive]
    NoIommu { address: PciAddress },
    /// The card's registers and commands are the kernel's, so it has no platform here.
    #[error(
        "the kernel drives {card}, so its registers and firmware commands never pass through this \
         process; bind it to vfio-pci, and name it as vfio: and its PCI address"
    )]
    #[non_exhaustive]
    KernelDriven { card: String },
    /// Someone else has the card, or a device that the IOMMU cannot tell from it.
    #[error("the card at {address} is busy: {reason}")]
    #[non_exhaustive]
    Busy { address: PciAddress, reason: &'static str },
    /// The kernel refused something for a reason of its own.
    #[error("cannot {action}: {}", io::Error::from_raw_os_error(*errno))]
    #[non_exhaustive]
    System { action: String, errno: i32 },
    /// A verb or the card's bring-up failed.
    #[error(transparent)]
    Verbs(#[from] bareverbs::Error),
}

fn no_device(wanted: Option<&str>, present: &[String]) -> String {
    let missing = match wanted {
        Some(name) => format!("there is no RDMA device {name:?}"),
        None => "there is no RDMA device to open".into(),
    };
    if present.is_empty() {
        format!(
            "{missing}; load a card's driver, or make a software device with `rdma link add rxe0 \
             type rxe netdev eth0`"
        )
    } else {
        format!("{missing}; this machine has {}", present.join(", "))
    }
}

impl Error {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Verbs(error) => error.kind(),
            Self::NoNode { .. } => ErrorKind::NoDevice,
            _ => ErrorKind::of_errno(self.errno()),
        }
    }

    /// The positive `errno` of the system call that failed, or the nearest to the failure.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NoDevice { .. }
            | Self::ModuleNotLoaded { .. }
            | Self::NotBoundToVfio { .. }
            | Self::NoIommu { .. } => ENODEV,
            Self::BadName { .. } => EINVAL,
            Self::NoPermission { .. } => EACCES,
            Self::NoNode { .. } => ENOENT,
            Self::UnsupportedAbi { .. }
            | Self::UnsupportedCard { .. }
            | Self::KernelDriven { .. } => EOPNOTSUPP,
            Self::Busy { .. } => EBUSY,
            Self::System { errno, .. } => *errno,
            Self::Verbs(error) => error.errno(),
        }
    }

    pub(crate) fn system(action: impl Into<String>, cause: &io::Error) -> Self {
        Self::System { action: action.into(), errno: errno(cause) }
    }

    /// The failure to open a card's node.
    pub(crate) fn opening(node: &Path, cause: &io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::PermissionDenied => Self::NoPermission { node: node.into() },
            _ => Self::system(format!("open {}", node.display()), cause),
        }
    }
}

/// Keeps the error inside, under the nearest of `std`'s kinds.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::NoDevice => io::ErrorKind::NotFound,
            ErrorKind::QueueFull => io::ErrorKind::WouldBlock,
            _ => Self::from_raw_os_error(error.errno()).kind(),
        };
        Self::new(kind, error)
    }
}

/// The number of an error. One that `std` made up, such as a short write, counts as `EIO`.
pub(crate) fn errno(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or(EIO)
}

/// The kernel's refusal of a verb.
pub(crate) fn refused(what: &'static str, error: &io::Error) -> bareverbs::Error {
    bareverbs::Error::kernel(what, errno(error), advice(errno(error)))
}

/// What Linux means by an `errno` from a verb.
fn advice(errno: i32) -> &'static &'static str {
    match errno {
        EPERM | EACCES => &"it needs a privilege or a right that is missing",
        EIO => &"the card failed the command; see `dmesg`",
        EAGAIN | ENOMEM | ENOSPC => {
            &"memory, or the card's or the cgroup's share of such objects, has run out"
        }
        EFAULT => {
            &"the memory is not mapped, is not writable, or is of a kind that cannot be pinned"
        }
        EBUSY => &"the object is still in use",
        EINVAL => &"the driver does not accept those arguments",
        ENFILE | EMFILE => {
            &"too many files are open; raise `ulimit -n`, or create queues without events"
        }
        EOPNOTSUPP => &"the driver does not support it",
        ENETUNREACH | ETIMEDOUT | EHOSTUNREACH => {
            &"the peer's address cannot be reached on the network"
        }
        _ => &"see `dmesg`",
    }
}

#[cfg(all(test, feature = "libc"))]
mod tests {
    use super::*;

    fn from_kernel(errno: i32) -> bareverbs::Error {
        refused("CREATE_CQ", &io::Error::from_raw_os_error(errno))
    }

    #[test]
    fn a_kernels_refusal_keeps_its_number_and_has_a_kind_and_advice() {
        for (errno, kind, advice) in [
            (libc::EPERM, ErrorKind::PermissionDenied, "privilege"),
            (libc::EIO, ErrorKind::DeviceFault, "failed the command"),
            (libc::EAGAIN, ErrorKind::Exhausted, "cgroup"),
            (libc::ENOSPC, ErrorKind::Exhausted, "has run out"),
            (libc::EMFILE, ErrorKind::Exhausted, "ulimit -n"),
            (libc::EFAULT, ErrorKind::InvalidInput, "not mapped"),
            (libc::EINVAL, ErrorKind::InvalidInput, "arguments"),
            (libc::EBUSY, ErrorKind::InUse, "in use"),
            (libc::EOPNOTSUPP, ErrorKind::Unsupported, "not support"),
            (libc::ETIMEDOUT, ErrorKind::TimedOut, "cannot be reached"),
            (libc::EHOSTUNREACH, ErrorKind::Unreachable, "cannot be reached"),
            (libc::ENODEV, ErrorKind::NoDevice, "dmesg"),
            // One of the kernel's own, which some drivers let out.
            (524, ErrorKind::DeviceFault, "dmesg"),
        ] {
            let error = from_kernel(errno);
            assert_eq!((error.errno(), error.kind()), (errno, kind));
            assert!(error.to_string().contains(advice), "{error}");
        }
    }

    #[test]
    fn an_io_error_has_the_nearest_kind_and_gives_ours_back() {
        let timeout = bareverbs::Error::timeout("a completion", std::time::Duration::ZERO);
        for (error, kind) in [
            (Error::NoDevice { wanted: None, present: vec![] }, io::ErrorKind::NotFound),
            (Error::BadName { name: "".into() }, io::ErrorKind::InvalidInput),
            (Error::NoPermission { node: "uverbs0".into() }, io::ErrorKind::PermissionDenied),
            (Error::KernelDriven { card: "a card".into() }, io::ErrorKind::Unsupported),
            (timeout.into(), io::ErrorKind::TimedOut),
            (from_kernel(libc::EBUSY).into(), io::ErrorKind::ResourceBusy),
        ] {
            let converted = io::Error::from(error.clone());
            assert_eq!(converted.kind(), kind, "{error}");
            assert_eq!(converted.downcast::<Error>().unwrap(), error);
        }
    }
}
