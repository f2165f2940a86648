//! The control path through the kernel's driver.
//!
//! What is the same for all families is done here. A family's [`Provider`] adds its own part to
//! the commands that create queues, and turns their memory into rings.

mod access;
mod control;
mod cq_events;
mod events;
mod gids;
mod handle;
mod interfaces;
mod memory;
mod neighbour;
mod objects;
mod placement;
mod provider;
mod session;
mod tables;
mod xrc;

use std::fs::File;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use bareverbs::Device;
pub use control::device;
pub use handle::{Handle, Kind};
pub use provider::{CqRings, Provider, QpParts, SrqCommand, SrqParts};
pub use session::{Node, Session};

use crate::Error;
use crate::discovery::UverbsNode;

pub fn open(found: &UverbsNode, guard_forks: bool) -> Result<Device, Error> {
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
    Ok((row.open)(Node { row, abi, pci_id, file, folder, guard_forks })?)
}
