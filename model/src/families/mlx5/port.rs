//! The commands and firmware registers that are about the port.

use bareverbs::layout::Layout;
use bareverbs::{Gid, Mtu, layouts};

use super::command::Call;
use super::layout::*;
use super::{Card, Outcome, PORT, Refusal, limits};
use crate::function::require;
use crate::subnet::{PortInfo, PortState, RoceGid};

/// The register through which Linux changes the capability mask of a card with no virtual ports.
const PCAP: Register = Register(0x5001);
/// The link: four lanes of QDR, or 40GBASE-CR4.
const FOUR_LANES: u16 = 1 << 2;
const QDR: u16 = 1 << 2;
const ETHERNET_MODE: u32 = 1 << 6;
/// The bit of `MAD_IFC`'s modifier that turns the M_Key's check off.
const IGNORE_M_KEY: u16 = 1;

layouts! {
    /// The register `PVLC`.
    struct Lanes[0x10, Big] {
        MOST: u8 = word(0x04)[3:0];
    }

    /// The register [`PCAP`].
    struct PortCapabilities[0x14, Big] {
        MASK: u32 = word(0x10);
    }
}

const BAD_PARAMETER: Refusal = Refusal::Status(Status::BAD_PARAMETER);

impl Card {
    /// Runs a command, if it is one that is about the port.
    pub(super) fn port_command(&mut self, call: &mut Call) -> Option<Outcome> {
        let index = call.head.get(CommandHead::ARGUMENT) as u16;
        Some(match (call.opcode, self.chip.is_ethernet) {
            (Opcode::ACCESS_REG, _) => self.access_register(call),
            (Opcode::MAD_IFC, _) => self.process_mad(call),
            (Opcode::QUERY_HCA_VPORT_PKEY, _) => {
                let pkey = self.only_port().pkey(index).ok_or(BAD_PARAMETER);
                pkey.and_then(|pkey| call.reply(PkeyReply::ZERO.with(PkeyReply::PKEY, pkey)))
            }
            (Opcode::QUERY_HCA_VPORT_GID, false) => {
                let gid = u8::try_from(index)
                    .ok()
                    .and_then(|index| self.only_port().gid(index))
                    .ok_or(BAD_PARAMETER);
                gid.and_then(|gid| {
                    call.reply(GidReply::ZERO.with(GidReply::COUNT, 1).with(GidReply::GID, gid))
                })
            }
            (Opcode::QUERY_HCA_VPORT_CONTEXT, false) => call.reply(self.infiniband_port()),
            (Opcode::MODIFY_HCA_VPORT_CONTEXT, false) => self.modify_infiniband_port(call),
            (Opcode::QUERY_VPORT_STATE, true) => {
                let is_up = self.only_port().state() == PortState::Active;
                call.reply(ReplyHead::ZERO.with(ReplyHead::RESULT, is_up.into()))
            }
            (Opcode::QUERY_NIC_VPORT_CONTEXT, true) => call.reply(self.ethernet_port()),
            (Opcode::MODIFY_NIC_VPORT_CONTEXT, true) => self.modify_ethernet_port(call),
            (Opcode::SET_ROCE_ADDRESS, true) => self.set_roce_address(call),
            _ => return None,
        })
    }

    fn process_mad(&mut self, call: &mut Call) -> Outcome {
        let (function, port) = (&mut self.chip.function, call.number as u8);
        let mut mad = call.load::<MadCommand>(function)?.get(MadCommand::MAD);
        require!(function, port == PORT, BadParameter, "the card has no port {port}");
        let answered = self.only_port().process_mad(&mut mad, call.modifier & IGNORE_M_KEY == 0);
        let dropped = Status(self.chip.function.dropped_mad(Status::BAD_MAD.0));
        answered.or(Err(Refusal::Status(dropped)))?;
        call.reply(MadCommand::ZERO.with(MadCommand::MAD, mad))
    }

    fn infiniband_port(&mut self) -> InfinibandPort {
        use {InfinibandPort as V, PortInfo as P};
        let (node, port) = (self.chip.guid, self.only_port());
        let info = port.info();
        V::ZERO
            .with(V::HAS_QP0, true)
            .with(V::PHYSICAL_STATE, info.get(P::PHYSICAL_STATE))
            .with(V::LINK_STATE, info.get(P::STATE))
            .with(V::STATE, info.get(P::STATE))
            .with(V::SYSTEM_GUID, node)
            .with(V::NODE_GUID, node)
            .with(V::PORT_GUID, port.guid())
            .with(V::CAPABILITIES, info.get(P::CAPABILITIES))
            .with(V::CHANGED_CAPABILITIES, u32::MAX)
            .with(V::LID, info.get(P::LID))
            .with(V::LMC, info.get(P::LMC))
            .with(V::SUBNET_TIMEOUT, info.get(P::SUBNET_TIMEOUT))
            .with(V::SM_LID, info.get(P::SM_LID))
            .with(V::SM_SL, info.get(P::SM_SERVICE_LEVEL))
            .with(V::QKEY_VIOLATIONS, info.get(P::QKEY_VIOLATIONS))
            .with(V::PKEY_VIOLATIONS, info.get(P::PKEY_VIOLATIONS))
    }

    fn modify_infiniband_port(&mut self, call: &Call) -> Outcome {
        let (given, port): (InfinibandPort, _) =
            (call.load(&mut self.chip.function)?, self.only_port());
        let (old, changed) = (
            port.info().get(PortInfo::CAPABILITIES),
            given.get(InfinibandPort::CHANGED_CAPABILITIES),
        );
        port.set_capabilities(old & !changed | given.get(InfinibandPort::CAPABILITIES) & changed);
        Ok(())
    }

    fn ethernet_port(&mut self) -> EthernetPortReply {
        use EthernetPort as E;
        let (guid, ethernet) = (self.chip.guid, &self.chip.objects.ethernet);
        let port = E::ZERO
            .with(E::ROCE, ethernet.has_roce)
            .with(E::MTU, ethernet.frame_bytes)
            .with(E::MAC, self.chip.mac());
        let port = [E::SYSTEM_GUID, E::NODE_GUID, E::PORT_GUID]
            .into_iter()
            .fold(port, |port, field| port.with(field, guid));
        EthernetPortReply::ZERO.with(EthernetPortReply::PORT, port)
    }

    /// Of the settings, only whether the port carries RoCE has an effect.
    fn modify_ethernet_port(&mut self, call: &Call) -> Outcome {
        let command: ModifyEthernetPort = call.load(&mut self.chip.function)?;
        if command.get(ModifyEthernetPort::SET_ROCE) {
            self.chip.objects.ethernet.has_roce =
                command.get(ModifyEthernetPort::PORT).get(EthernetPort::ROCE);
        }
        Ok(())
    }

    /// The port takes its station address for RoCE from the latest entry.
    fn set_roce_address(&mut self, call: &Call) -> Outcome {
        use SetRoceAddress as A;
        let (function, ethernet) = (&mut self.chip.function, &mut self.chip.objects.ethernet);
        let address: A = call.load(function)?;
        let (index, gid, v2) =
            (address.get(A::INDEX), address.get(A::GID), address.get(A::VERSION) == 2);
        require!(
            function,
            index < limits::ROCE_GIDS.into(),
            BadParameter,
            "the table has no GID {index}"
        );
        let entry = (gid != Gid::default()).then_some(RoceGid { gid, v2 });
        let is_ipv6 = core::net::Ipv6Addr::from(gid).to_ipv4_mapped().is_none();
        require!(
            function,
            entry.is_none() || !v2 || address.get(A::IS_IPV6) == is_ipv6,
            BadParameter,
            "{gid} is of the other IP version"
        );
        ethernet.vlans[usize::from(index)] = address.get(A::HAS_VLAN).then(|| address.get(A::VLAN));
        self.only_port().set_roce_gid(index as u8, entry);
        entry.into_iter().for_each(|_| self.only_port().set_mac(address.get(A::MAC)));
        Ok(())
    }

    fn access_register(&mut self, call: &mut Call) -> Outcome {
        let (given, writes) = (call.input[HEAD_BYTES..].to_vec(), call.modifier != READ_REGISTER);
        let (is_ethernet, frame_bytes) =
            (self.chip.is_ethernet, &mut self.chip.objects.ethernet.frame_bytes);
        let Some(port) = self.engine.port_mut(PORT) else { return Err(BAD_PARAMETER) };
        let has_link = port.state() != PortState::Down;
        match Register(call.number as u16) {
            Register::HOST_ENDIANNESS | Register::PPCNT | Register::PFCC => Ok(()),
            Register::PVLC => call.reply_at(
                HEAD_BYTES,
                Lanes::ZERO.with(Lanes::MOST, port.info().get(PortInfo::VL_CAP)),
            ),
            PCAP if writes => {
                port.set_capabilities(
                    PortCapabilities::read_padded(&given).get(PortCapabilities::MASK),
                );
                Ok(())
            }
            Register::NODE_DESCRIPTION => {
                given
                    .first_chunk()
                    .filter(|_| writes)
                    .into_iter()
                    .for_each(|&text| port.set_description(text));
                call.reply_at(HEAD_BYTES, port.description())
            }
            Register::PAOS => {
                let status = PortStatus::read_padded(&given);
                if writes && status.get(PortStatus::SET_WANTED) {
                    port.set_enabled(status.get(PortStatus::WANTED) == LinkStatus::UP);
                }
                let [wanted, link] = [port.is_enabled(), has_link]
                    .map(|it| if it { LinkStatus::UP } else { LinkStatus::DOWN });
                call.reply_at(
                    HEAD_BYTES,
                    status.with(PortStatus::WANTED, wanted).with(PortStatus::LINK, link),
                )
            }
            Register::PMTU => {
                let mtu = PortMtu::read_padded(&given);
                if writes {
                    *frame_bytes = Some(mtu.get(PortMtu::WANTED))
                        .filter(|&it| it <= limits::MAX_FRAME)
                        .ok_or(BAD_PARAMETER)?;
                }
                let infiniband = [Mtu::B4096, port.active_mtu()].map(|it| it.bytes() as u16);
                let [most, active] =
                    if is_ethernet { [limits::MAX_FRAME, *frame_bytes] } else { infiniband };
                call.reply_at(
                    HEAD_BYTES,
                    mtu.with(PortMtu::MAX, most)
                        .with(PortMtu::WANTED, active)
                        .with(PortMtu::ACTIVE, active),
                )
            }
            Register::PTYS => {
                let (asked, mode) =
                    (PortSpeed::read_padded(&given), if has_link { ETHERNET_MODE } else { 0 });
                let speed = match is_ethernet {
                    true => asked
                        .with(PortSpeed::MODES, ETHERNET_MODE)
                        .with(PortSpeed::WANTED_MODES, ETHERNET_MODE)
                        .with(PortSpeed::MODE, mode),
                    false => asked.with(PortSpeed::WIDTH, FOUR_LANES).with(PortSpeed::SPEED, QDR),
                };
                call.reply_at(HEAD_BYTES, speed)
            }
            // Any user can have Linux ask for some, through `ethtool`.
            _ => Err(BAD_PARAMETER),
        }
    }
}
