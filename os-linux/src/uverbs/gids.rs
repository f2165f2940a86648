//! A copy of each Ethernet port's GID table. Reading one from sysfs opens a file for each of its up
//! to 1,024 places, so the copy is kept until the kernel reports a change. It reports none on
//! InfiniBand (`config_non_roce_gid_cache`).

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, PoisonError};

use bareverbs::{GidEntry, Result};

use super::Session;
use super::interfaces::{Interface, Interfaces};

/// An entry of a GID table, as one network namespace sees it.
#[derive(Clone, Copy, Debug)]
pub struct LocalGid {
    pub entry: GidEntry,
    /// Its interface, if that is in the namespace. A sandbox may forbid asking.
    pub interface: Result<Option<Interface>>,
}

type Table = Arc<[LocalGid]>;

/// What a copy depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Version {
    /// How many changes the kernel had reported before the table was read.
    changes: u64,
    /// The reader's network namespace, which a thread can change. Unknown without `/proc`.
    namespace: Option<u64>,
}

/// The copies, by port.
#[derive(Debug, Default)]
pub struct GidCache(Mutex<HashMap<u8, (Version, Table)>>);

impl Session {
    /// The entries of a port's GID table that are not empty.
    pub(super) fn gid_table(&self, port: u8) -> Result<Table> {
        let version = Version {
            changes: self.events.gid_changes()?,
            namespace: fs::metadata("/proc/thread-self/ns/net").ok().map(|it| it.ino()),
        };
        let mut copies = self.gids.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, table)) = copies.get(&port).filter(|(it, _)| *it == version) {
            return Ok(table.clone());
        }
        let mut entries = Vec::new();
        for index in 0..self.port(port)?.gids {
            if let Some(entry) = self.gid(port, index)? {
                entries.push((entry, self.gid_interface(port, index)?));
            }
        }
        // An interface has an address before the table does, so they are read in this order.
        let interfaces = Interfaces::read();
        let local = |(entry, name): (GidEntry, String)| LocalGid {
            entry,
            interface: interfaces.as_ref().map(|it| it.owner(&name, entry.gid)).map_err(|&it| it),
        };
        let table: Table = entries.into_iter().map(local).collect();
        if interfaces.is_ok() {
            copies.insert(port, (version, table.clone()));
        }
        Ok(table)
    }
}
