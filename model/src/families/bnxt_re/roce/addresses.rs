//! Source addresses, and the address handles that datagrams name.

use core::net::Ipv6Addr;

use bareverbs::Gid;

use super::Roce;
use crate::Rule;
use crate::families::bnxt_re::backing_store::Kind;
use crate::families::bnxt_re::layout::{CreateAh, Network, SetGid};
use crate::families::bnxt_re::{Card, Chip, Outcome};
use crate::function::require;
use crate::subnet::RoceGid;
use crate::transport::{Address, Global};

fn gid_of(entry: &SetGid) -> Gid {
    let mut bytes = entry.get(SetGid::REVERSED_GID);
    bytes.reverse();
    Gid(bytes)
}

/// One of the card's entries serves both versions of RoCE, and the engine has one for each.
fn engine_index(index: u32, v2: bool) -> u8 {
    (2 * index + u32::from(v2)) as u8
}

impl Roce {
    /// Where packets go. A queue pair's path has the same parts as an address handle.
    pub(super) fn address(&mut self, path: &CreateAh) -> Option<Address> {
        use CreateAh as A;
        let index = path.get(A::SGID_INDEX).into();
        let source = self.gids.get(index)?;
        let global = Global {
            dgid: path.get(A::DGID),
            sgid_index: engine_index(index, path.get(A::NETWORK) != Network::V1),
            hop_limit: path.get(A::HOP_LIMIT),
            traffic_class: path.get(A::TRAFFIC_CLASS),
            flow_label: path.get(A::FLOW_LABEL),
        };
        let vlan = source.get(SetGid::TAGGED).then(|| source.get(SetGid::VLAN));
        Some(Address { global: Some(global), mac: path.get(A::DMAC), vlan, ..Address::default() })
    }
}

impl Card {
    /// Tells the port of a change in the table. It takes its station address from the latest entry.
    pub(super) fn show_gid(&mut self, index: u32, entry: Option<&SetGid>) {
        let port = self.only_port();
        for v2 in [false, true] {
            let shown = entry.map(|entry| RoceGid { gid: gid_of(entry), v2 });
            port.set_roce_gid(engine_index(index, v2), shown);
        }
        if let Some([b, a, d, c, f, e]) = entry.map(|entry| entry.get(SetGid::SWAPPED_MAC)) {
            port.set_mac([a, b, c, d, e, f]);
        }
    }

    pub(super) fn add_gid(&mut self, command: SetGid) -> Outcome<u32> {
        let index = self.chip.state.roce.gids.insert(command)?;
        self.show_gid(index, Some(&command));
        Ok(index)
    }

    pub(super) fn modify_gid(&mut self, command: SetGid) -> Outcome<u32> {
        let index = command.get(SetGid::INDEX).into();
        *self.chip.state.roce.gids.named(&mut self.chip.function, index)? = command;
        self.show_gid(index, Some(&command));
        Ok(index)
    }

    pub(super) fn delete_gid(&mut self, index: u32) -> Outcome {
        self.chip.state.roce.gids.remove(&mut self.chip.function, index)?;
        self.show_gid(index, None);
        Ok(())
    }
}

impl Chip {
    /// Checks that a path's source exists, and suits the way that its packets are carried.
    pub(super) fn check_source(&mut self, path: &CreateAh) -> Result<(), Rule> {
        let (function, network) = (&mut self.function, path.get(CreateAh::NETWORK));
        let entry = self.state.roce.gids.named(function, path.get(CreateAh::SGID_INDEX).into())?;
        let source = gid_of(entry);
        let is_ipv4 = Ipv6Addr::from(source).to_ipv4_mapped().is_some();
        let v2 = if is_ipv4 { Network::V2_IPV4 } else { Network::V2_IPV6 };
        let suits = network == Network::V1 || network == v2;
        require!(function, suits, BadParameter, "{network:?} from {source}");
        Ok(())
    }

    pub(super) fn create_ah(&mut self, command: CreateAh) -> Outcome<u32> {
        self.check_pd(command.get(CreateAh::PD))?;
        self.check_source(&command)?;
        let (store, ahs) = (&mut self.state.store, &mut self.state.roce.ahs);
        store.claim(&mut self.function, Kind::Region, ahs.vacancy()?)?;
        Ok(ahs.insert(command)?)
    }

    pub(super) fn destroy_ah(&mut self, id: u32) -> Outcome {
        self.state.roce.ahs.remove(&mut self.function, id)?;
        self.state.store.release(&mut self.function, Kind::Region, id);
        Ok(())
    }
}
