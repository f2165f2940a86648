//! Ethernet ports: their commands, and what their tables mean to a queue pair.

mod steering;

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::net::Ipv6Addr;

use bareverbs::layout::Layout;
use bareverbs::{Gid, LinkLayer, Qpn};

use super::qp_commands::members;
use super::{Card, limits};
use crate::families::hcr::Outcome;
use crate::families::hcr::command::Call;
use crate::families::hcr::layout::*;
use crate::families::hcr::qp::carries_frames;
use crate::function::require;
use crate::subnet::RoceGid;
use crate::transport::{Attributes, State};

/// The most addresses in a port's multicast filter.
const MAX_FILTERED_GROUPS: usize = 4096;
/// The size of the answer to `DUMP_ETH_STATS`.
const STATISTICS_BYTES: usize = 0xa00;

type Mac = [u8; 6];

#[derive(Default)]
struct Port {
    /// The driver has made it an Ethernet port.
    is_chosen: bool,
    has_roce_v2: bool,
    longest_frame: u16,
    macs: Vec<MacEntry>,
    vlans: Vec<VlanEntry>,
    /// Empty until the driver has given it.
    vlan_filter: Vec<u8>,
    takes_all_groups: bool,
    groups: BTreeSet<Mac>,
    receiver: Option<PortReceiver>,
    /// Who takes the frames that no entry steers: those for groups, and for stations.
    promiscuous: [Option<Qpn>; 2],
}

#[derive(Default)]
pub(super) struct Ethernet {
    ports: [Port; 2],
    udp_port: u16,
    /// The default queue pair of each one that spreads frames.
    spreading: BTreeMap<Qpn, Qpn>,
}

impl Ethernet {
    fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).checked_sub(1)?).filter(|port| port.is_chosen)
    }

    pub(super) fn is_chosen(&self, port: u8) -> bool {
        self.port(port).is_some()
    }

    /// The port exists.
    pub(super) fn choose_infiniband(&mut self, port: u8) {
        self.ports[usize::from(port) - 1] = Port::default();
    }

    /// Sees the context of each new queue pair.
    pub(super) fn note_spreading(&mut self, qpn: Qpn, context: &QpContext) {
        match carries_frames(context) && context.get(QpContext::SPREADS) {
            true if self.spreading.len() < usize::from(u16::MAX) => {
                self.spreading.insert(qpn, context.get(QpContext::DEFAULT_QPN))
            }
            _ => self.spreading.remove(&qpn),
        };
    }
}

fn table<L: Layout>(card: &mut Card, call: &mut Call) -> Outcome<Vec<L>> {
    let bytes = call.read(&mut card.hca.chip.function, PORT_TABLE_ENTRIES * L::SIZE)?;
    Ok(bytes.chunks(L::SIZE).filter_map(L::read_from).collect())
}

impl Card {
    /// Runs a command, if it is one that Ethernet ports add or change.
    pub(super) fn ethernet_command(&mut self, call: &mut Call) -> Option<Outcome> {
        Some(match (call.opcode, call.variant) {
            (Opcode::SET_PORT, SET_ETHERNET_PORT) => self.set_ethernet_port(call),
            (Opcode::INIT_PORT, _) => self.enable_port(call.modifier),
            (Opcode::SENSE_PORT, _) => self.named_port(call.modifier).map(|port| {
                let is_ethernet = port.jack().layer() == LinkLayer::Ethernet;
                call.output =
                    if is_ethernet { Sensed::ETHERNET } else { Sensed::INFINIBAND }.0.into();
            }),
            (Opcode::CONFIG_DEV, 0) => self.configure(call),
            (Opcode::SET_VLAN_FLTR | Opcode::SET_MCAST_FLTR, _) => self.set_filter(call),
            (Opcode::DUMP_ETH_STATS, _) => {
                call.reply(&mut self.hca.chip.function, [0; STATISTICS_BYTES])
            }
            _ => return None,
        })
    }

    fn ethernet_port(&mut self, number: u32) -> Outcome<&mut Port> {
        let index = self.named_port(number)?.number() - 1;
        Ok(&mut self.hca.objects.own.ethernet.ports[usize::from(index)])
    }

    /// A port of the wrong kind for its cable finds no link.
    fn enable_port(&mut self, number: u32) -> Outcome {
        let is_ethernet = self.ethernet_port(number)?.is_chosen;
        let port = self.named_port(number)?;
        port.set_enabled(is_ethernet == (port.jack().layer() == LinkLayer::Ethernet));
        Ok(())
    }

    fn configure(&mut self, call: &mut Call) -> Outcome {
        let settings: ConfigureDevice = call.load(&mut self.hca.chip.function)?;
        if settings.get(ConfigureDevice::SET_ROCE_UDP_PORT) {
            self.require_roce_v2()?;
            self.hca.objects.own.ethernet.udp_port = settings.get(ConfigureDevice::ROCE_UDP_PORT);
        }
        Ok(())
    }

    fn require_roce_v2(&mut self) -> Outcome {
        let has = self.hca.profile.own.caps.get(QueryDevice::ROCE_V2);
        require!(self.hca.chip, has, BadParameter, "this card has no RoCE v2");
        Ok(())
    }

    fn set_ethernet_port(&mut self, call: &mut Call) -> Outcome {
        let (number, setting) = (call.modifier & 0xff, PortSetting((call.modifier >> 8) as u8));
        self.ethernet_port(number)?.is_chosen = true;
        match setting {
            PortSetting::GENERAL => self.set_general(number, call)?,
            PortSetting::RECEIVER => {
                self.ethernet_port(number)?.receiver =
                    Some(call.load(&mut self.hca.chip.function)?);
            }
            PortSetting::MAC_TABLE => {
                let macs: Vec<MacEntry> = table(self, call)?;
                let first = macs.iter().find(|it| it.get(MacEntry::VALID));
                self.named_port(number)?.set_mac(first.map_or([0; _], |it| it.get(MacEntry::MAC)));
                self.ethernet_port(number)?.macs = macs;
            }
            PortSetting::VLAN_TABLE => self.ethernet_port(number)?.vlans = table(self, call)?,
            PortSetting::GID_TABLE => {
                let gids =
                    call.read(&mut self.hca.chip.function, PORT_TABLE_ENTRIES * size_of::<Gid>())?;
                let address = |&gid| RoceAddress::ZERO.with(RoceAddress::GID, Gid(gid));
                let addresses: Vec<_> = gids.as_chunks().0.iter().map(address).collect();
                self.set_gids(number, &addresses)?;
            }
            PortSetting::ROCE_ADDRESSES => {
                self.require_roce_v2()?;
                let addresses = table(self, call)?;
                self.set_gids(number, &addresses)?;
            }
            // The model has one traffic class.
            PortSetting::PRIORITIES | PortSetting::SCHEDULER => {}
            _ => call.unknown(&mut self.hca.chip.function)?,
        }
        Ok(())
    }

    fn set_general(&mut self, number: u32, call: &mut Call) -> Outcome {
        use PortGeneral as G;
        let general: G = call.load(&mut self.hca.chip.function)?;
        if general.get(G::SET_LONGEST_FRAME) {
            let bytes = general.get(G::LONGEST_FRAME);
            let fits = bytes <= limits::MAX_ETHERNET_MTU + FRAME_OVERHEAD;
            require!(self.hca.chip, fits, BadParameter, "frames of {bytes} bytes");
            self.ethernet_port(number)?.longest_frame = bytes;
        }
        if general.get(G::SET_ROCE_MODE) {
            self.require_roce_v2()?;
            self.ethernet_port(number)?.has_roce_v2 = general.get(G::ROCE_MODE) == RoceMode::V2;
        }
        Ok(())
    }

    fn set_gids(&mut self, number: u32, addresses: &[RoceAddress]) -> Outcome {
        for (index, address) in addresses.iter().enumerate() {
            let (gid, v2) =
                (address.get(RoceAddress::GID), address.get(RoceAddress::VERSION) == RoceMode::V2);
            let entry = (gid != Gid::default()).then_some(RoceGid { gid, v2 });
            let is_ipv6 = v2 && Ipv6Addr::from(gid).to_ipv4_mapped().is_none();
            let agrees = entry.is_none() || address.get(RoceAddress::IS_IPV6) == is_ipv6;
            require!(self.hca.chip, agrees, BadParameter, "{gid} is of the other IP version");
            self.named_port(number)?.set_roce_gid(index as u8, entry);
        }
        Ok(())
    }

    fn set_filter(&mut self, call: &mut Call) -> Outcome {
        if call.opcode == Opcode::SET_VLAN_FLTR {
            let filter = call.read(&mut self.hca.chip.function, VLAN_FILTER_BYTES)?.to_vec();
            self.ethernet_port(call.modifier)?.vlan_filter = filter;
            return Ok(());
        }
        let port = self.ethernet_port(call.modifier)?;
        match GroupFilter(call.variant) {
            GroupFilter::ADD => {
                let [top, _, mac @ ..] = call.input.to_be_bytes();
                port.groups.retain(|_| top >> 7 == 0);
                crate::families::hcr::has_room(port.groups.len(), MAX_FILTERED_GROUPS)?;
                port.groups.insert(mac);
            }
            mode @ (GroupFilter::DISABLE | GroupFilter::ENABLE) => {
                port.takes_all_groups = mode == GroupFilter::DISABLE;
            }
            _ => call.unknown(&mut self.hca.chip.function)?,
        }
        Ok(())
    }

    /// The form of `WRITE_MCG` that Linux's `mlx4_WRITE_PROMISC` sends.
    pub(super) fn set_promiscuous(&mut self, call: &mut Call) -> Outcome {
        let entry =
            call.read(&mut self.hca.chip.function, MulticastEntry::SIZE + MulticastMember::SIZE)?;
        let first = members(entry).next().map(|member| member.get(MulticastMember::QPN));
        self.ethernet_port(call.modifier >> 16)?.promiscuous[(call.modifier >> 1 & 1) as usize] =
            first;
        Ok(())
    }

    /// Reads a path on Ethernet, and checks it on the way to RTR.
    pub(super) fn refine(
        &mut self,
        to: State,
        context: &QpContext,
        attributes: &mut Attributes,
    ) -> Outcome {
        let (path, number) = (context.get(QpContext::PRIMARY_PATH), attributes.path.port);
        let (chip, ethernet, qpn) =
            (&mut self.hca.chip, &self.hca.objects.own.ethernet, context.get(QpContext::QPN));
        let (port, service) = (ethernet.port(number), context.get(QpContext::SERVICE));
        attributes.strips_vlan = !context.get(QpContext::KEEP_VLAN);
        let is_checked = to == State::Rtr && service != ServiceType::MLX;
        let agrees = !is_checked || path.get(Path::ETHERNET) == port.is_some();
        require!(chip, agrees, BadParameter, "QP {qpn} has a path for the other kind of port");
        let Some(port) = port else { return Ok(()) };

        let vlan = port.vlans.get(usize::from(path.get(Path::VLAN_INDEX)));
        let vlan = vlan.filter(|it| it.get(VlanEntry::VALID) && path.get(Path::HAS_VLAN));
        let address = &mut attributes.path.address;
        (address.mac, address.vlan) = (path.get(Path::MAC), vlan.map(|it| it.get(VlanEntry::VLAN)));
        (address.sl, address.path_bits) = (address.sl >> 1, 0);
        if !is_checked {
            return Ok(());
        }
        let source = port.macs.get(usize::from(path.get(Path::PATH_BITS)));
        let has_source =
            source.is_some_and(|it| it.get(MacEntry::VALID)) && path.get(Path::HAS_GRH);
        require!(chip, has_source, BadParameter, "QP {qpn} names no entry of the MAC table");
        let has_vlan = vlan.is_some() == path.get(Path::HAS_VLAN);
        require!(chip, has_vlan, BadParameter, "QP {qpn} names no entry of the VLAN table");
        let gid = self.engine.port(number).and_then(|it| it.roce_gid(path.get(Path::GID_INDEX)));
        if let Some(gid) = gid.filter(|_| service != ServiceType::UD) {
            let is_v2 = context.get(QpContext::ROCE_MODE) == RoceMode::V2;
            require!(
                chip,
                is_v2 == gid.v2,
                BadParameter,
                "QP {qpn} has another version of RoCE than its GID"
            );
            let is_ready = !is_v2 || port.has_roce_v2 && ethernet.udp_port == ROCE_UDP_PORT;
            require!(
                chip,
                is_ready,
                CommandOrder,
                "QP {qpn} uses RoCE v2, which has not been set up"
            );
        }
        Ok(())
    }
}
