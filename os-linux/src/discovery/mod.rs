//! Finding cards in sysfs, and saying why one cannot be driven.

mod scan;
#[cfg(all(test, feature = "mlx4", feature = "rxe"))]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};

use bareverbs::{Family, Guid};

use crate::families::Row;
use crate::{Error, PciAddress, Selector};
use scan::Scan;

/// Lists the machine's RDMA devices, and then the cards that the kernel offers no RDMA device for,
/// such as those bound to `vfio-pci`. It needs no permission, and opens no card. The kernel is asked
/// to load `ib_uverbs` if that is missing.
///
/// Cards that cannot be driven are listed too, each with its [`problem`](Card::problem).
///
/// ```no_run
/// let drivable = bareverbs_linux::devices()?.into_iter().filter(|card| card.problem().is_none());
/// for card in drivable {
///     println!("{} through {}", card.name(), card.via());
/// }
/// # Ok::<(), bareverbs_linux::Error>(())
/// ```
pub fn devices() -> Result<Vec<Card>, Error> {
    Scan::new(Path::new("/")).cards()
}

/// The card that `selector` names, or the first that the kernel offers and we can drive.
pub(crate) fn find(root: &Path, selector: Option<&Selector>) -> Result<Card, Error> {
    let scan = Scan::new(root);
    if let Some(&Selector::Vfio(address)) = selector
        && let Some(card) = scan.vfio_card(address)
    {
        return Ok(card);
    }
    let mut cards = scan.cards()?;
    let first = |test: &dyn Fn(&Card) -> bool| cards.iter().position(test);
    let found = match selector {
        Some(Selector::Name(name)) => first(&|card| card.name == *name)
            .or(first(&|card| card.name.eq_ignore_ascii_case(name))),
        Some(Selector::Guid(guid)) => first(&|card| card.guid == Some(*guid)),
        Some(Selector::Vfio(_)) => None,
        // Opening through VFIO resets the card, so that is never done unasked.
        None => first(&|card| card.via == Via::Uverbs && card.way.is_ok())
            .or(first(&|card| card.way.is_err())),
    };
    // A card whose RDMA module is missing has no name yet, and is most likely the one meant.
    let unnamed = |card: &Card| match (&card.way, selector) {
        (Err(Error::ModuleNotLoaded { .. }), Some(Selector::Name(name))) => {
            card.via == Via::Vfio
                && card.family.is_some_and(|family| name.starts_with(&family.to_string()))
        }
        _ => false,
    };
    match found.or(first(&unnamed)) {
        Some(index) => Ok(cards.swap_remove(index)),
        None => Err(Error::NoDevice {
            wanted: selector.map(Selector::to_string),
            present: cards.into_iter().map(|card| card.name).collect(),
        }),
    }
}

/// A way to a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Via {
    /// The kernel's driver owns the card, and creates queues for us.
    Uverbs,
    /// This program owns the card, behind the IOMMU.
    Vfio,
}

impl fmt::Display for Via {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Uverbs => "uverbs",
            Self::Vfio => "vfio",
        })
    }
}

/// A card that [`devices`] found.
#[derive(Clone, Debug)]
pub struct Card {
    name: String,
    via: Via,
    family: Option<Family>,
    guid: Option<Guid>,
    pci: Option<Function>,
    pub(crate) way: Result<Way, Error>,
}

/// A PCI function.
#[derive(Clone, Debug)]
struct Function {
    address: PciAddress,
    id: (u16, u16),
    driver: Option<String>,
}

/// What it takes to open a card.
#[derive(Clone, Debug)]
pub(crate) enum Way {
    Uverbs(UverbsNode),
    Vfio { address: PciAddress, group: PathBuf },
}

#[derive(Clone, Debug)]
pub(crate) struct UverbsNode {
    pub row: &'static Row,
    /// The version of the driver's own ABI.
    pub abi: u32,
    pub pci_id: Option<(u16, u16)>,
    pub path: PathBuf,
    /// The major and the minor number that the node must have.
    pub number: (u32, u32),
    /// The device's folder in sysfs.
    pub folder: PathBuf,
}

impl Card {
    /// The name to open it by: the kernel's, or `vfio:` and its PCI address.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The way to it that its name stands for.
    pub fn via(&self) -> Via {
        self.via
    }

    /// Its family, if this build has a driver for it.
    pub fn family(&self) -> Option<Family> {
        self.family
    }

    /// Its node GUID, if the kernel knows it.
    pub fn guid(&self) -> Option<Guid> {
        self.guid
    }

    /// The kernel driver that its PCI function is bound to.
    pub fn driver(&self) -> Option<&str> {
        self.pci.as_ref()?.driver.as_deref()
    }

    /// Where it is on the PCI bus. A software device is nowhere.
    pub fn pci_address(&self) -> Option<PciAddress> {
        self.pci.as_ref().map(|function| function.address)
    }

    /// Its PCI vendor and device ID.
    pub fn pci_id(&self) -> Option<(u16, u16)> {
        self.pci.as_ref().map(|function| function.id)
    }

    /// Why it cannot be opened, and what to do about that.
    pub fn problem(&self) -> Option<&Error> {
        self.way.as_ref().err()
    }
}
