//! The Ethernet side of the switch: a learning bridge.

use alloc::collections::BTreeMap;

use bareverbs::layout::Layout;

use crate::subnet::PortSet;
use crate::wire::{Ethernet, is_group_mac};

/// A full table is emptied: flooding loses nothing, and the stations that are alive return.
const MAX_STATIONS: usize = 1024;

#[derive(Debug, Default)]
pub(super) struct Bridge {
    /// The port behind each address, which is kept as a number because that compares faster.
    stations: BTreeMap<u64, u8>,
}

fn number([a, b, c, d, e, f]: [u8; 6]) -> u64 {
    u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
}

impl Bridge {
    pub(super) fn route(&mut self, arrival: u8, frame: &[u8]) -> PortSet {
        let Some(header) = Ethernet::read_from(frame) else { return PortSet::default() };
        let source = header.get(Ethernet::SOURCE);
        if self.stations.len() == MAX_STATIONS {
            self.stations.clear();
        }
        if !is_group_mac(source) {
            self.stations.insert(number(source), arrival);
        }
        let known = self.stations.get(&number(header.get(Ethernet::DESTINATION)));
        known.map_or(PortSet::ALL, |&port| PortSet::of(port)).without(arrival)
    }

    pub(super) fn forget(&mut self, port: u8) {
        self.stations.retain(|_, behind| *behind != port);
    }
}
