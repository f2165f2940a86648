//! Ports and their tables. The tables are read from sysfs, which every kernel has them in.

use std::io;

use bareverbs::{Error, GidEntry, LinkLayer, PortInfo, Result};

use super::Session;
use crate::abi::replies::gid_entry;
use crate::abi::verbs::QueryPort;
use crate::error::errno;
use crate::sys;

impl Session {
    pub fn port(&self, port_num: u8) -> Result<PortInfo> {
        Ok(self.call(&QueryPort { port_num, ..Default::default() })?.decode())
    }

    /// An attribute of a port. One of a hole in a table cannot be read, and is empty.
    fn port_attribute(&self, port: u8, path: &str) -> Result<String> {
        match sys::attribute(&self.node.folder, &format!("ports/{port}/{path}")) {
            Err(error) if errno(&error) == libc::EINVAL => Ok(String::new()),
            result => result.map_err(|error| match error.kind() {
                // The folder goes before the context does.
                io::ErrorKind::NotFound
                    if sys::attribute(&self.node.folder, "node_guid").is_err() =>
                {
                    Error::DeviceGone
                }
                _ => self.failure("reading a port's table", &error),
            }),
        }
    }

    pub fn link_layer(&self, port: u8) -> Result<LinkLayer> {
        let ethernet = self.port_attribute(port, "link_layer")? == "Ethernet";
        Ok(if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand })
    }

    pub fn gid(&self, port: u8, index: u16) -> Result<Option<GidEntry>> {
        let kind = self.port_attribute(port, &format!("gid_attrs/types/{index}"))?;
        if kind.is_empty() {
            return Ok(None);
        }
        let gid = self.port_attribute(port, &format!("gids/{index}"))?;
        Ok(gid_entry(index, &gid, &kind, self.link_layer(port)?))
    }

    /// The name of the network interface that a RoCE GID belongs to, in whichever namespace that is.
    pub(super) fn gid_interface(&self, port: u8, index: u16) -> Result<String> {
        self.port_attribute(port, &format!("gid_attrs/ndevs/{index}"))
    }

    pub fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        let text = self.port_attribute(port, &format!("pkeys/{index}"))?;
        let unreadable = Error::bad_card("no P_Key at index", index.into());
        u16::from_str_radix(text.trim_start_matches("0x"), 16).map_err(|_| unreadable)
    }
}
