//! Whether each port is InfiniBand or Ethernet.
//!
//! No command sets that: it follows from the form of the `SET_PORT` that comes before `INIT_PORT`.

use core::time::Duration;

use crate::backend::{Allocator, Deadline, Private};
use crate::driver::roce::{Mac, RocePort};
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::ethernet::EthernetPorts;
use crate::families::hcr::firmware::plan::{MAX_PORTS, Port, check_ports};
use crate::families::hcr::management::MadIfc;
use crate::families::mlx4::layout::{
    FRAME_OVERHEAD, Opcode, QueryDevice as Caps, QueryPort, Sensed, SetPort, Status,
};
use crate::logging::{note, step};
use crate::mad::{Agent, SmpPortInfo};
use crate::{Error, LinkLayer, Profile, Result};

/// How long a port is sensed for, and how often (iPXE, `hermon_set_port_type`).
const SENSE_TIME: Duration = Duration::from_millis(500);
const SENSE_INTERVAL: Duration = Duration::from_millis(50);
/// ConnectX and ConnectX-2 have device numbers from here on. They can sense without saying so
/// (Linux, `MLX4_PCI_DEV_FORCE_SENSE_PORT`).
const FIRST_OLD_DEVICE: u16 = 0x6340;

pub struct Survey {
    pub ports: heapless::Vec<Port, MAX_PORTS>,
    macs: [Mac; MAX_PORTS],
    /// The largest MTU that all the Ethernet ports take.
    most_mtu: u16,
}

#[inline(never)]
pub fn survey(commands: &mut Commands, caps: &Caps, profile: &Profile) -> Result<Survey> {
    step!("choosing each port's link layer");
    check_ports(caps.get(Caps::PORTS))?;
    let mut survey = Survey {
        ports: heapless::Vec::new(),
        macs: [[0; _]; _],
        most_mtu: u16::MAX - FRAME_OVERHEAD,
    };
    for ((number, mac), chosen) in
        (1..=caps.get(Caps::PORTS)).zip(&mut survey.macs).zip(profile.link_layers)
    {
        let port: QueryPort = commands.query(Opcode::QUERY_PORT.on(number.into()))?;
        let mut can = [
            port.get(QueryPort::INFINIBAND),
            port.get(QueryPort::ETHERNET) && caps.get(Caps::ROCE),
        ];
        if let Some(first) = survey.ports.first().filter(|_| !caps.get(Caps::MIXED_PORTS)) {
            can[usize::from(!first.is_ethernet)] = false;
        }
        let chosen = chosen.map(|it| it == LinkLayer::Ethernet);
        let is_ethernet = match (can, chosen) {
            (_, Some(chosen)) if can[usize::from(chosen)] => chosen,
            (_, Some(_)) => {
                return Err(Error::Invalid(
                    "a port cannot have the link layer that was chosen: it lacks that one, RoCE, or the means to differ from the other port",
                ));
            }
            // Ports keep their numbers, so one that is of no use hides the next too.
            ([false, false], _) => break,
            ([true, true], _) => sense(commands, caps, &port, number)?
                .unwrap_or(port.get(QueryPort::PREFERS_ETHERNET)),
            ([_, ethernet], _) => ethernet,
        };
        note!("port {} is on {}", number, if is_ethernet { "Ethernet" } else { "InfiniBand" });
        if is_ethernet {
            (*mac, survey.most_mtu) =
                (port.get(QueryPort::MAC), survey.most_mtu.min(port.get(QueryPort::ETHERNET_MTU)));
        }
        let (gids, pkeys) = (port.get(QueryPort::LOG_GIDS), port.get(QueryPort::LOG_PKEYS));
        _ = survey
            .ports
            .push(Port { is_ethernet, ..Port::new(gids, pkeys, port.get(QueryPort::MTU)) });
    }
    if survey.ports.is_empty() {
        return Err(Error::Invalid(
            "this ConnectX is only an Ethernet card: its firmware offers no RoCE",
        ));
    }
    Ok(survey)
}

/// Whether the cable leads to Ethernet, if the card can tell.
fn sense(
    commands: &mut Commands,
    caps: &Caps,
    port: &QueryPort,
    number: u8,
) -> Result<Option<bool>> {
    let is_old = commands.function.config().identity().is_some_and(|it| it.1 >= FIRST_OLD_DEVICE);
    if !(port.get(QueryPort::WANTS_SENSING)
        && caps.get(Caps::MIXED_PORTS)
        && (caps.get(Caps::SENSES_PORTS) || is_old))
    {
        return Ok(None);
    }
    let sensed =
        Deadline::after(commands.function.clock(), SENSE_TIME).wait_for("", SENSE_INTERVAL, || {
            let sensed = Sensed(commands.run(Opcode::SENSE_PORT.on(number.into()), 0)? as u8);
            Ok((sensed != Sensed::NOTHING).then_some(sensed == Sensed::ETHERNET))
        });
    // A refusal, or finding nothing, costs only the answer.
    sensed.map(Some).or_else(|error| commands.function.running().map(|()| None).or(Err(error)))
}

impl Survey {
    /// The Ethernet ports as a profile sets them up, if there are any.
    #[inline(never)]
    pub fn ethernet(
        &self,
        private: Allocator,
        caps: &Caps,
        profile: &Profile,
    ) -> Result<Option<Private<EthernetPorts>>> {
        let Some(first) = self.ports.iter().position(|it| it.is_ethernet) else { return Ok(None) };
        Profile::within("ethernet_mtu", profile.ethernet_mtu.into(), self.most_mtu.into())?;
        let addressed = usize::from(profile.addressed_port).checked_sub(1).unwrap_or(first);
        if addressed >= self.ports.len() {
            return Err(Error::Invalid(
                "the profile's `addressed_port` is not one of the card's ports",
            ));
        }
        let mut ethernet = private.boxed(EthernetPorts {
            ports: [None; _],
            has_roce_v2: caps.get(Caps::ROCE_V2),
            longest_frame: profile.ethernet_mtu + FRAME_OVERHEAD,
        })?;
        for (index, ((port, &mac), place)) in
            self.ports.iter().zip(&self.macs).zip(&mut ethernet.ports).enumerate()
        {
            if port.is_ethernet {
                let roce = place.insert(RocePort::new(mac, profile)?);
                if index != addressed {
                    roce.addresses[1..].fill(None);
                }
            }
        }
        Ok(Some(ethernet))
    }
}

/// Offers the subnet the port's largest MTU, with as many lanes as its buffers then allow.
pub fn set_infiniband(commands: &mut Commands, number: u8, port: &Port) -> Result<()> {
    let capabilities =
        MadIfc { commands, port: number }.smp_port_info()?.get(SmpPortInfo::CAPABILITIES);
    let mut request = SetPort::ZERO;
    request.set(SetPort::SET_MTU, true);
    request.set(SetPort::MTU, port.mtu);
    request.set(SetPort::SET_VLS, true);
    request.set(SetPort::CAPABILITIES, capabilities);
    let too_many = |error| Status::BAD_SIZE.caused(error) || Status::EXCEEDS_LIMIT.caused(error);
    let mut lanes = 8;
    loop {
        request.set(SetPort::VLS, lanes);
        match commands.send(Opcode::SET_PORT.on(number.into()), &request.0) {
            Err(error) if lanes > 1 && too_many(error) => lanes /= 2,
            outcome => return outcome,
        }
    }
}
