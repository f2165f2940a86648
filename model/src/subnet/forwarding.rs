//! The switch's forwarding tables. They grow as they are set, so a small subnet stays small.

use alloc::vec::Vec;

use bareverbs::Lid;

use super::SWITCH_PORTS;
use super::mad::{Data, Refusal, Request};
use super::settings::{serve_bytes, serve_table};
use crate::wire::FIRST_MULTICAST_LID;

pub(super) const LINEAR_CAP: u16 = FIRST_MULTICAST_LID.0;
pub(super) const MULTICAST_CAP: u16 = 1024;
const NO_ROUTE: u8 = 0xff;
const LIDS_PER_BLOCK: usize = 64;
const GROUPS_PER_BLOCK: usize = 32;
/// The multicast table is set in slices of this many ports.
const PORTS_PER_SLICE: usize = 16;
const SLICES: usize = (SWITCH_PORTS as usize + 1).div_ceil(PORTS_PER_SLICE);

/// Some of the switch's ports. As an iterator it yields their numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PortSet(u64);

impl PortSet {
    pub(crate) const ALL: Self = Self(((1 << SWITCH_PORTS) - 1) << 1);

    pub(crate) fn of(port: u8) -> Self {
        Self::default().with(port)
    }

    pub(crate) fn with(self, port: u8) -> Self {
        Self(self.0 | 1u64.unbounded_shl(port.into()))
    }

    pub(crate) fn contains(self, port: u8) -> bool {
        self.with(port) == self
    }

    pub(crate) fn without(self, port: u8) -> Self {
        Self(self.0 & !Self::of(port).0)
    }
}

impl Iterator for PortSet {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        let port = (self.0 != 0).then(|| self.0.trailing_zeros() as u8)?;
        *self = self.without(port);
        Some(port)
    }
}

#[derive(Debug, Default)]
pub(super) struct Forwarding {
    linear: Vec<u8>,
    multicast: [Vec<u16>; SLICES],
}

/// Block `index` of `table`, which grows to hold it.
fn block<T: Copy>(table: &mut Vec<T>, index: usize, size: usize, empty: T) -> &mut [T] {
    table.resize(table.len().max((index + 1) * size), empty);
    &mut table[index * size..][..size]
}

impl Forwarding {
    pub(super) fn unicast(&self, lid: Lid) -> Option<u8> {
        self.linear.get(usize::from(lid.0)).copied().filter(|&port| port <= SWITCH_PORTS)
    }

    pub(super) fn set_unicast(&mut self, lid: Lid, port: u8) {
        block(&mut self.linear, lid.0.into(), 1, NO_ROUTE)[0] = port;
    }

    pub(super) fn multicast(&self, lid: Lid) -> PortSet {
        let group = usize::from(lid.0 - FIRST_MULTICAST_LID.0);
        let masks = self.multicast.iter().rev().map(|slice| slice.get(group).copied().unwrap_or(0));
        PortSet(masks.fold(0, |ports, mask| ports << PORTS_PER_SLICE | u64::from(mask)))
    }

    pub(super) fn serve_linear(&mut self, request: &Request) -> Result<Data, Refusal> {
        let index = request.modifier as usize;
        if index >= usize::from(LINEAR_CAP) / LIDS_PER_BLOCK {
            return Err(Refusal::INVALID_VALUE);
        }
        Ok(serve_bytes(block(&mut self.linear, index, LIDS_PER_BLOCK, NO_ROUTE), request))
    }

    /// The modifier has the slice in its top four bits and the block in its low nine.
    pub(super) fn serve_multicast(&mut self, request: &Request) -> Result<Data, Refusal> {
        let (slice, index) = (request.modifier as usize >> 28, request.modifier as usize & 0x1ff);
        let table = self
            .multicast
            .get_mut(slice)
            .filter(|_| index < usize::from(MULTICAST_CAP) / GROUPS_PER_BLOCK);
        let block = block(table.ok_or(Refusal::INVALID_VALUE)?, index, GROUPS_PER_BLOCK, 0);
        Ok(serve_table(block, request, u16::from_be_bytes, u16::to_be_bytes))
    }
}
