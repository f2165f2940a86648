//! Opening a card.

use std::fs::File;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use std::path::{Path, PathBuf};

use bareverbs::connect::Address;
use bareverbs::hal::Platform;
use bareverbs::{Device, Profile};

use crate::discovery::{self, UverbsNode, Way};
use crate::uverbs::Node;
use crate::{Card, Error, Selector, cm, fork, vfio};

/// Opens the card that `name` stands for: the kernel's name for it (`mlx4_0`, `rxe0`), its GUID, or
/// `vfio:` and its PCI address. Opening a card through VFIO resets it.
pub fn open(name: &str) -> Result<Device, Error> {
    Options::new().open(name)
}

/// Opens the kernel's device that the route to `address` starts at, and tells which port of it does.
/// It waits for the kernel to find the neighbour, for up to 4 seconds. An unspecified address gives the
/// first device.
///
/// ```no_run
/// use bareverbs::{QpConfig, connect::Address};
///
/// let server: Address = "192.0.2.1:7471".parse()?;
/// let (device, port) = bareverbs_linux::open_for(server)?;
/// let (pd, cq) = (device.create_pd()?, device.create_cq(32)?);
/// let qp = pd.create_qp(&cq, &cq, QpConfig::reliable().port(port))?;
/// let connection = device.connect(&qp, server, b"")?.wait(std::time::Duration::from_secs(10))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn open_for(address: impl Into<Address>) -> Result<(Device, u8), Error> {
    Options::new().open_for(address)
}

/// Finds the card and the port that [`open_for`] would, and does not open it. For an unspecified
/// address, such as a listener's, that is the first card that can be driven.
pub fn card_for(address: impl Into<Address>) -> Result<(Card, u8), Error> {
    Options::new().card_for(&address.into())
}

/// When to keep the memory that a card uses out of forked children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ForkProtection {
    /// Under VFIO, and on kernels that do not give a child its own copy of pinned pages.
    #[default]
    WhereNeeded,
    /// On every kernel. That also spares `fork` the copying.
    Always,
}

/// How to open a card.
///
/// ```no_run
/// use bareverbs_linux::{ForkProtection, Options};
///
/// let device = Options::new().fork_protection(ForkProtection::Always).open_first()?;
/// # Ok::<(), bareverbs_linux::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Options {
    fork_protection: ForkProtection,
    profile: Profile,
    root: Option<PathBuf>,
}

impl Options {
    /// The defaults, which [`open`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses when rings and registered memory are kept out of forked children. Whole pages go
    /// missing there, so memory that a child needs should not share a page with a region.
    #[must_use]
    pub fn fork_protection(mut self, when: ForkProtection) -> Self {
        self.fork_protection = when;
        self
    }

    /// Chooses how many objects a card that is opened through VFIO has room for. Under uverbs the
    /// kernel has chosen.
    #[must_use]
    pub fn profile(mut self, profile: Profile) -> Self {
        self.profile = profile;
        self
    }

    /// Looks for `sys` and `dev` in another folder, where a test stands in for the kernel.
    #[doc(hidden)]
    #[must_use]
    pub fn root(mut self, folder: &Path) -> Self {
        self.root = Some(folder.into());
        self
    }

    /// Opens the card that `name` stands for, as [`open`] does.
    pub fn open(&self, name: &str) -> Result<Device, Error> {
        self.open_selected(Some(&name.parse()?))
    }

    /// Opens the device that leads to `address`, as [`open_for`] does.
    pub fn open_for(&self, address: impl Into<Address>) -> Result<(Device, u8), Error> {
        let (card, port) = self.card_for(&address.into())?;
        Ok((self.open_by(card.way?)?, port))
    }

    fn card_for(&self, address: &Address) -> Result<(Card, u8), Error> {
        let routed = (!address.is_unspecified()).then(|| cm::card_for(address)).transpose()?;
        let card = self.find(routed.map(|(guid, _)| Selector::Guid(guid)).as_ref())?;
        Ok((card, routed.map_or(1, |(_, port)| port)))
    }

    /// Opens the first of the kernel's RDMA devices that can be driven.
    pub fn open_first(&self) -> Result<Device, Error> {
        self.open_selected(None)
    }

    /// Takes the card that `name` stands for through VFIO, and leaves it to the caller to bring up:
    /// for instance behind a [`Traced`](bareverbs::trace::Traced).
    ///
    /// ```no_run
    /// use bareverbs::{Device, trace::Traced};
    ///
    /// let platform = bareverbs_linux::Options::new().platform("vfio:0000:03:00.0")?;
    /// let device = Device::open(Traced::new(platform, |record| eprintln!("{}", record.json())))?;
    /// # Ok::<(), bareverbs_linux::Error>(())
    /// ```
    pub fn platform(&self, name: &str) -> Result<impl Platform + use<>, Error> {
        let selector = name.parse()?;
        match self.find(Some(&selector))?.way? {
            Way::Uverbs(_) => Err(Error::KernelDriven { card: selector.to_string() }),
            Way::Vfio { address, group } => vfio::Function::open(address, &group),
        }
    }

    fn find(&self, selector: Option<&Selector>) -> Result<Card, Error> {
        discovery::find(self.root.as_deref().unwrap_or(Path::new("/")), selector)
    }

    fn open_selected(&self, selector: Option<&Selector>) -> Result<Device, Error> {
        self.open_by(self.find(selector)?.way?)
    }

    fn open_by(&self, way: Way) -> Result<Device, Error> {
        match way {
            Way::Uverbs(node) => open_node(
                &node,
                self.fork_protection == ForkProtection::Always || !fork::kernel_copies(),
            ),
            Way::Vfio { address, group } => {
                Ok(Device::open_with(vfio::Function::open(address, &group)?, &self.profile)?)
            }
        }
    }
}

/// Opens a device's node, checks that it is the right one, and hands it to its family.
fn open_node(found: &UverbsNode, guard_forks: bool) -> Result<Device, Error> {
    let UverbsNode { row, abi, pci_id, ref path, number: (major, minor), ref folder } = *found;
    let file = File::options()
        .read(true)
        .write(true)
        .open(path)
        .map_err(|error| Error::opening(path, &error))?;
    let node = file.metadata().map_err(|error| Error::opening(path, &error))?;
    if !node.file_type().is_char_device() || node.rdev() != libc::makedev(major, minor) {
        return Err(Error::NoNode { node: path.clone(), major, minor });
    }
    let folder = File::open(folder).map_err(|error| Error::opening(folder, &error))?;
    Ok((row.open)(Node {
        family: row.family,
        driver_id: row.driver_id,
        abi,
        pci_id,
        file,
        folder,
        guard_forks,
    })?)
}
