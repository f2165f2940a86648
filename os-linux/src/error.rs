//! Why a card cannot be found or opened, and what to do about it.

use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use crate::PciAddress;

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

/// The number of an error. One that `std` made up, such as a short write, counts as `EIO`.
pub(crate) fn errno(error: &io::Error) -> i32 {
    const EIO: i32 = 5;
    error.raw_os_error().unwrap_or(EIO)
}

/// The kernel's refusal of a verb.
pub(crate) fn refused(what: &'static str, error: &io::Error) -> bareverbs::Error {
    bareverbs::Error::Kernel { what, errno: errno(error) }
}
