//! Reading sysfs. A card may vanish at any moment, so an unreadable attribute is an absent one.

use std::ops::RangeInclusive;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{Card, Function, UverbsNode, Via, Way};
use crate::families::{FAMILIES, Hardware, Row};
use crate::selector::parse_guid;
use crate::{Error, PciAddress, Selector, abi};

const RDMA_DEVICES: &str = "sys/class/infiniband";
const UVERBS_DEVICES: &str = "sys/class/infiniband_verbs";
const PCI_FUNCTIONS: &str = "sys/bus/pci/devices";
const NODES: &str = "dev/infiniband";
const NO_FAMILY: &str = "this build of bareverbs has no driver for its family";

/// A view of the file system under `root`, which only tests move.
pub(super) struct Scan<'a> {
    root: &'a Path,
}

impl<'a> Scan<'a> {
    pub fn new(root: &'a Path) -> Self {
        Self { root }
    }

    pub fn cards(&self) -> Result<Vec<Card>, Error> {
        let names = self.names(RDMA_DEVICES)?;
        #[cfg(feature = "libc")]
        if !names.is_empty() {
            self.load_uverbs();
        }
        let nodes = self.names(UVERBS_DEVICES)?;
        let mut cards: Vec<_> =
            names.into_iter().map(|name| self.rdma_card(name, &nodes)).collect();
        for address in self.names(PCI_FUNCTIONS)?.iter().filter_map(|name| name.parse().ok()) {
            if cards.iter().all(|card| card.pci_address() != Some(address)) {
                cards.extend(self.other_card(address));
            }
        }
        Ok(cards)
    }

    /// Has the kernel load `ib_uverbs` if it is missing, as libibverbs does. Newer kernels' drivers
    /// do not depend on it. If that fails, each card says that it needs the module.
    #[cfg(feature = "libc")]
    fn load_uverbs(&self) {
        if self.root == Path::new("/") && !self.root.join(UVERBS_DEVICES).exists() {
            _ = crate::sys::netlink(libc::NETLINK_RDMA, &abi::netlink::ask_uverbs());
        }
    }

    /// The names in a folder, with `mlx4_2` before `mlx4_10`.
    fn names(&self, folder: &str) -> Result<Vec<String>, Error> {
        let folder = self.root.join(folder);
        let entries = match fs::read_dir(&folder) {
            Ok(entries) => entries,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            Err(error) => return Err(Error::system(format!("list {}", folder.display()), &error)),
        };
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
        names.sort_by_cached_key(|name| {
            (
                name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(),
                name.len(),
                name.clone(),
            )
        });
        Ok(names)
    }

    fn rdma_card(&self, name: String, nodes: &[String]) -> Card {
        let folder = self.root.join(RDMA_DEVICES).join(&name);
        let software = FAMILIES.iter().copied().find(|row| {
            matches!(row.hardware, Hardware::Software { attribute } if folder.join(attribute).exists())
        });
        // Older kernels give a software device its network card as a parent.
        let parent = folder.join("device");
        let address = link(&parent).filter(|_| software.is_none());
        let pci = address.and_then(|address| self.function(address.parse().ok()?));
        // A subfunction has no address. Its parent is a device that hangs from a PCI function.
        let host = || {
            let parent = fs::canonicalize(&parent).ok().filter(|_| pci.is_none())?;
            self.function(parent.parent()?.file_name()?.to_str()?.parse().ok()?)
        };
        let row = software.or_else(|| family_of(pci.as_ref()?)).or_else(|| family_of(&host()?));
        let way = match row {
            Some(row) => {
                self.uverbs_node(&name, row, pci.as_ref().map(|pci| pci.id), nodes).map(Way::Uverbs)
            }
            None => Err(Error::UnsupportedCard { card: name.clone(), reason: NO_FAMILY }),
        };
        let guid = text(&folder.join("node_guid")).and_then(|text| parse_guid(&text));
        Card { name, via: Via::Uverbs, family: row.map(|row| row.family), guid, pci, way }
    }

    fn uverbs_node(
        &self,
        name: &str,
        row: &'static Row,
        pci_id: Option<(u16, u16)>,
        nodes: &[String],
    ) -> Result<UverbsNode, Error> {
        let class = self.root.join(UVERBS_DEVICES);
        let missing = || Error::ModuleNotLoaded { card: name.into(), module: "ib_uverbs" };
        let version = |file: PathBuf, interface, supported: RangeInclusive<u32>| match text(&file)
            .and_then(|text| text.parse().ok())
            .ok_or_else(missing)?
        {
            found if supported.contains(&found) => Ok(found),
            found => Err(Error::UnsupportedAbi { card: name.into(), interface, found, supported }),
        };
        version(class.join("abi_version"), "uverbs", abi::verbs::VERSION..=abi::verbs::VERSION)?;
        let serves =
            |node: &&String| text(&class.join(node).join("ibdev")).as_deref() == Some(name);
        let node = nodes.iter().find(serves).ok_or_else(missing)?;
        let abi = version(class.join(node).join("abi_version"), row.module, row.abi.clone())?;
        let number = text(&class.join(node).join("dev")).and_then(|text| {
            let (major, minor) = text.split_once(':')?;
            major.parse().ok().zip(minor.parse().ok())
        });
        let number @ (major, minor) = number.ok_or_else(missing)?;
        let usual = self.root.join(NODES).join(node);
        let path =
            self.find_node(&usual, number).ok_or(Error::NoNode { node: usual, major, minor })?;
        require_access(&path)?;
        Ok(UverbsNode {
            row,
            abi,
            pci_id,
            path,
            number,
            folder: self.root.join(RDMA_DEVICES).join(name),
        })
    }

    /// The character device with that number. A container may have it under another name, and udev
    /// links each from `/dev/char` (rdma-core, `open_cdev`).
    fn find_node(&self, usual: &Path, (major, minor): (u32, u32)) -> Option<PathBuf> {
        let linked = self.root.join(format!("dev/char/{major}:{minor}"));
        let others = self.names(NODES).unwrap_or_default();
        let others = others.iter().map(|name| self.root.join(NODES).join(name));
        let mut places = [usual.into(), linked].into_iter().chain(others);
        // Opening reports a plain file in the usual place.
        let found = places.find(|path| device_number(path) == Some((major, minor)));
        found.or(usual.is_file().then(|| usual.into()))
    }

    fn folder(&self, address: PciAddress) -> PathBuf {
        self.root.join(PCI_FUNCTIONS).join(address.to_string())
    }

    fn function(&self, address: PciAddress) -> Option<Function> {
        let folder = self.folder(address);
        let id = |name| hex(&folder.join(name))?.try_into().ok();
        Some(Function {
            address,
            id: (id("vendor")?, id("device")?),
            driver: link(&folder.join("driver")),
        })
    }

    /// A function that has no RDMA device, if it is an RDMA card at all.
    fn other_card(&self, address: PciAddress) -> Option<Card> {
        /// InfiniBand as a kind of network, and as a kind of serial bus.
        const INFINIBAND_CLASSES: [u32; 2] = [0x0207, 0x0c06];
        let mut card = self.vfio_card(address)?;
        let Some(row) = family_of(card.pci.as_ref()?) else {
            let class = hex(&self.folder(address).join("class"))? >> 8;
            return INFINIBAND_CLASSES.contains(&class).then_some(card);
        };
        if matches!(row.hardware, Hardware::Pci { driver, .. } if card.driver() == Some(driver)) {
            let module = row.module;
            let loaded = self.root.join("sys/module").join(module).exists();
            let reason = "its kernel driver offers no RDMA device for it here; see `dmesg`";
            let name = format!("the card at {address}");
            card.way = Err(match loaded {
                true => Error::UnsupportedCard { card: name, reason },
                false => Error::ModuleNotLoaded { card: name, module },
            });
        }
        Some(card)
    }

    /// Any PCI function, as a card to open through VFIO.
    pub fn vfio_card(&self, address: PciAddress) -> Option<Card> {
        let function = self.function(address)?;
        let family = family_of(&function).map(|row| row.family);
        let name = Selector::Vfio(address).to_string();
        let way = match family {
            Some(_) => self.vfio_group(&name, &function).map(|group| Way::Vfio { address, group }),
            None => Err(Error::UnsupportedCard { card: name.clone(), reason: NO_FAMILY }),
        };
        Some(Card { name, via: Via::Vfio, family, guid: None, pci: Some(function), way })
    }

    fn vfio_group(&self, name: &str, function: &Function) -> Result<PathBuf, Error> {
        let (address, folder) = (function.address, self.folder(function.address));
        if link(&folder.join("physfn")).is_some() {
            let reason = "it is a virtual function, which only its kernel driver can bring up";
            return Err(Error::UnsupportedCard { card: name.into(), reason });
        }
        // Without an IOMMU, binding to vfio-pci fails, so that advice would not help.
        let group = link(&folder.join("iommu_group")).ok_or(Error::NoIommu { address })?;
        if function.driver.as_deref() != Some("vfio-pci") {
            return Err(Error::NotBoundToVfio { address, driver: function.driver.clone() });
        }
        let nodes = self.root.join("dev/vfio");
        if nodes.join(format!("noiommu-{group}")).exists() {
            return Err(Error::NoIommu { address });
        }
        let node = nodes.join(group);
        require_access(&node).map(|()| node)
    }
}

fn family_of(function: &Function) -> Option<&'static Row> {
    FAMILIES.iter().copied().find(|row| match row.hardware {
        Hardware::Pci { driver, has_id } => {
            function.driver.as_deref() == Some(driver) || has_id(function.id.0, function.id.1)
        }
        Hardware::Software { .. } => false,
    })
}

/// The major and the minor number of a character device (Linux, `new_decode_dev`).
fn device_number(node: &Path) -> Option<(u32, u32)> {
    let node = fs::metadata(node).ok().filter(|node| node.file_type().is_char_device())?;
    let number = node.rdev() as u32;
    Some((number >> 8 & 0xfff, number & 0xff | number >> 12 & 0xf_ff00))
}

fn require_access(node: &Path) -> Result<(), Error> {
    cfg_select! {
        feature = "libc" => { crate::sys::may_open(node) }
        _ => { fs::metadata(node).map(drop) }
    }
    .map_err(|error| Error::opening(node, &error))
}

fn text(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().into())
}

fn hex(file: &Path) -> Option<u32> {
    u32::from_str_radix(text(file)?.strip_prefix("0x")?, 16).ok()
}

/// The last name of a symbolic link's target.
fn link(file: &Path) -> Option<String> {
    Some(fs::read_link(file).ok()?.file_name()?.to_str()?.into())
}
