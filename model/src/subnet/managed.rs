//! The InfiniBand side of the switch: routing, directed routes, and the agent on its port 0.

use alloc::vec;
use alloc::vec::Vec;

use bareverbs::layout::Layout;
use bareverbs::{Guid, Lid, Mtu};

use super::administrator::{Administrator, Member};
use super::counters::Counters;
use super::forwarding::{Forwarding, LINEAR_CAP, MULTICAST_CAP};
use super::mad::{
    Attribute, Class, Data, Mad, Method, NodeInfo, Notice, PortInfo, Refusal, Request, SwitchInfo,
    VERSION, description,
};
use super::settings::Settings;
use super::{Assignment, PortSet, PortState};
use crate::wire::{
    Bth, DEFAULT_PKEY, Deth, Envelope, Frame, GSI_QKEY, GSI_QPN, Headers, LinkLayer, Lrh,
    MANAGEMENT_LANE, Opcode, PERMISSIVE_LID, SMI_QPN, Transport, is_multicast_lid,
};

/// How many ports the switch has, besides port 0, which is the switch itself.
pub(crate) const SWITCH_PORTS: u8 = 36;
/// Locally administered, so that it belongs to no maker.
const GUID: Guid = Guid(0x0200_0000_0000_0100);
const NODE_TYPE_SWITCH: u8 = 2;
const PKEYS: u16 = 8;
/// Traps, SL mapping and a system image GUID.
const CAPABILITIES: u32 = 1 << 3 | 1 << 6 | 1 << 11;
const NOTICE_URGENT: u8 = 1;
const TRAP_LINK_STATE_CHANGED: u16 = 128;

#[derive(Debug)]
pub(crate) struct ManagedSwitch {
    /// By number, as far as any has been used.
    ports: Vec<Settings>,
    info: SwitchInfo,
    forwarding: Forwarding,
    built_in_manager: bool,
    administrator: Administrator,
    /// On a shared fabric, the one card's number among all.
    seat: Option<u8>,
    trap_due: bool,
    traps_sent: u64,
}

impl ManagedSwitch {
    pub(crate) fn new(built_in_manager: bool) -> Self {
        let mut own = Settings::new(Mtu::B4096, PKEYS);
        own.info.set(PortInfo::CAPABILITIES, CAPABILITIES);
        own.info.set(PortInfo::GUID_CAP, 1);
        own.state = PortState::Active;
        let info = SwitchInfo::ZERO
            .with(SwitchInfo::LINEAR_CAP, LINEAR_CAP)
            .with(SwitchInfo::MULTICAST_CAP, MULTICAST_CAP);
        let forwarding = Forwarding::default();
        let mut switch = Self {
            ports: vec![own],
            info,
            forwarding,
            built_in_manager,
            administrator: Administrator::default(),
            seat: None,
            trap_due: false,
            traps_sent: 0,
        };
        if let Some(assignment) = switch.assignment(0) {
            assignment.apply(&mut switch.ports[0]);
            switch.add_route(assignment.lid, 0);
        }
        switch
    }

    fn port(&mut self, number: u8) -> &mut Settings {
        let index = usize::from(number);
        if self.ports.len() <= index {
            self.ports.resize_with(index + 1, || Settings::new(Mtu::B4096, PKEYS));
        }
        &mut self.ports[index]
    }

    fn add_route(&mut self, lid: Lid, port: u8) {
        self.forwarding.set_unicast(lid, port);
        self.info.set(SwitchInfo::LINEAR_TOP, self.info.get(SwitchInfo::LINEAR_TOP).max(lid.0));
    }

    /// What the built-in manager gives the card behind `port`, if it is on.
    pub(crate) fn assignment(&self, port: u8) -> Option<Assignment> {
        let place = self.seat.filter(|_| port != 0).unwrap_or(port);
        self.built_in_manager.then(|| Assignment::behind(place))
    }

    /// Makes this one part of a shared fabric, whose ports are `seats`. Ours is behind `card`.
    pub(crate) fn share(&mut self, seat: u8, seats: &[(Guid, Mtu)], [card, uplink]: [u8; 2]) {
        self.seat = Some(seat);
        for (number, &(guid, mtu)) in (1..).zip(seats) {
            let (port, lid) =
                (if number == seat { card } else { uplink }, Assignment::behind(number).lid);
            self.add_route(lid, port);
            self.administrator.add_port(Member { number: port, lid, guid, mtu });
        }
        self.administrator.has_one_group_lid = true;
    }

    /// Tells the built-in manager what is behind a port whose link has come up.
    pub(crate) fn introduce(&mut self, port: u8, guid: Guid, mtu: Mtu) {
        if self.seat.is_none() {
            let lid = Assignment::behind(port).lid;
            self.administrator.add_port(Member { number: port, lid, guid, mtu });
        }
    }

    pub(crate) fn set_link(&mut self, port: u8, up: bool) {
        self.port(port).set_link(up);
        self.info.set(SwitchInfo::PORT_STATE_CHANGED, true);
        self.trap_due = true;
        if let Some(assignment) = self.assignment(port).filter(|_| up) {
            self.port(port).state = PortState::Active;
            if self.seat.is_none() {
                self.add_route(assignment.lid, port);
            }
        }
        if self.seat.is_none() {
            self.administrator.remove_port(port);
        }
    }

    pub(crate) fn is_disabled(&self, port: u8) -> bool {
        self.ports.get(usize::from(port)).is_some_and(|port| port.disabled)
    }

    /// A port whose link a subnet manager has asked to train again.
    #[inline]
    pub(crate) fn take_retraining(&mut self) -> Option<u8> {
        (1..)
            .zip(&mut self.ports[1..])
            .find_map(|(number, port)| core::mem::take(&mut port.retrain).then_some(number))
    }

    /// Decides where a frame that came in by `arrival` goes, and tells whether it was rewritten:
    /// a request for the switch becomes its response.
    pub(crate) fn route(&mut self, arrival: u8, frame: &mut Frame) -> (PortSet, bool) {
        let Some(lrh) = Lrh::read_from(frame.bytes()) else { return Default::default() };
        let mut rewritten = false;
        let lid = lrh.get(Lrh::DESTINATION);
        let needed =
            if lrh.get(Lrh::LANE) == MANAGEMENT_LANE { PortState::Init } else { PortState::Armed };
        let (multicast, ingress) = (is_multicast_lid(lid), self.port(arrival));
        ingress.counters.received.count(frame, multicast);
        let wanted = if ingress.state < needed {
            PortSet::default()
        } else if multicast {
            // The built-in manager routes no groups: cards drop what they have not joined.
            if self.built_in_manager { PortSet::ALL } else { self.forwarding.multicast(lid) }
                .without(arrival)
        } else if lid == PERMISSIVE_LID || lid == self.ports[0].lid() {
            self.receive(arrival, frame)
                .inspect(|_| rewritten = true)
                .map(PortSet::of)
                .unwrap_or_default()
        } else {
            self.unicast(lid).map(PortSet::of).unwrap_or_default()
        };
        let open = wanted.without(0).fold(PortSet::default(), |open, number| {
            match self.ports.get_mut(usize::from(number)) {
                Some(port) if port.state >= needed => {
                    port.counters.transmitted.count(frame, multicast);
                    open.with(number)
                }
                _ => open,
            }
        });
        (open, rewritten)
    }

    fn unicast(&self, lid: Lid) -> Option<u8> {
        self.forwarding.unicast(lid).filter(|_| lid.0 <= self.info.get(SwitchInfo::LINEAR_TOP))
    }

    /// Handles a datagram for the switch, and returns the port by which the rewritten frame leaves.
    fn receive(&mut self, arrival: u8, frame: &mut Frame) -> Option<u8> {
        let packet = frame.parse(LinkLayer::InfiniBand).ok()?;
        let (lrh, mut headers, mut mad) =
            (packet.envelope.lrh()?, packet.headers, Mad::read_from(packet.payload)?);
        let qpn = if mad.is_subnet_class() { SMI_QPN } else { GSI_QPN };
        if (headers.bth.get(Bth::TRANSPORT), headers.bth.get(Bth::DESTINATION))
            != (Transport::UD, qpn)
            || packet.envelope.is_management() != mad.is_subnet_class()
        {
            return None;
        }
        let (departure, source, destination) = if mad.get(Mad::CLASS) == Class::DIRECTED_ROUTE {
            (self.follow_route(arrival, &mut mad)?, PERMISSIVE_LID, PERMISSIVE_LID)
        } else {
            self.answer(arrival, &mut mad)?;
            (arrival, self.ports[0].lid(), lrh.get(Lrh::SOURCE))
        };
        headers.bth.set(Bth::DESTINATION, headers.deth.get(Deth::SOURCE));
        headers.deth = Deth::ZERO
            .with(Deth::SOURCE, qpn)
            .with(Deth::QKEY, if qpn == GSI_QPN { GSI_QKEY } else { 0 });
        let envelope =
            Envelope::local(lrh.with(Lrh::SOURCE, source).with(Lrh::DESTINATION, destination));
        frame.build(&envelope, headers, Mad::SIZE).copy_from_slice(&mad.0);
        Some(departure)
    }

    /// Moves a directed-route packet one hop along, or answers it at the end of its path.
    ///
    /// The hop pointer of a packet on a link is the number of that link, counted from 1.
    fn follow_route(&mut self, arrival: u8, mad: &mut Mad) -> Option<u8> {
        let (hop, count) =
            (usize::from(mad.get(Mad::HOP_POINTER)), usize::from(mad.get(Mad::HOP_COUNT)));
        let (initial, mut back) = (mad.get(Mad::INITIAL_PATH), mad.get(Mad::RETURN_PATH));
        if !(1..=count).contains(&hop) || count >= initial.len() {
            return None;
        }
        if mad.get(Mad::RETURNING) {
            mad.set(Mad::HOP_POINTER, hop as u8 - 1);
            return (hop > 1).then_some(back[hop - 1]);
        }
        back[hop] = arrival;
        mad.set(Mad::RETURN_PATH, back);
        if hop < count {
            mad.set(Mad::HOP_POINTER, hop as u8 + 1);
            return Some(initial[hop + 1]);
        }
        (mad.get(Mad::ROUTE_DESTINATION) == PERMISSIVE_LID).then_some(())?;
        self.answer(arrival, mad).map(|()| arrival)
    }

    fn answer(&mut self, arrival: u8, mad: &mut Mad) -> Option<()> {
        if self.built_in_manager && mad.get(Mad::CLASS) == Class::ADMINISTRATION {
            return self.administrator.answer(mad);
        }
        if !mad.is_request() || (mad.is_subnet_class() && !self.ports[0].admits(mad)) {
            return None;
        }
        let hide_key = self.ports[0].hides_key_from(mad);
        mad.answer(|mad| match mad.get(Mad::CLASS) {
            Class::SUBNET | Class::DIRECTED_ROUTE => {
                self.serve(&mad.request(), arrival, hide_key).map(|data| mad.set(Mad::DATA, data))
            }
            Class::PERFORMANCE => {
                self.named_port(Counters::selected_port(mad))?.counters.serve(mad)
            }
            _ => Err(Refusal::UNSUPPORTED),
        });
        Some(())
    }

    fn named_port(&mut self, number: u8) -> Result<&mut Settings, Refusal> {
        if number <= SWITCH_PORTS { Ok(self.port(number)) } else { Err(Refusal::INVALID_VALUE) }
    }

    fn serve(&mut self, request: &Request, arrival: u8, hide_key: bool) -> Result<Data, Refusal> {
        match request.attribute {
            Attribute::NODE_DESCRIPTION => request.read_only(description("bareverbs model switch")),
            Attribute::NODE_INFO => request.read_only(node_info(arrival).0),
            Attribute::GUID_INFO => request.read_only(core::array::from_fn(|index| {
                GUID.0
                    .to_be_bytes()
                    .get(index)
                    .copied()
                    .filter(|_| request.modifier == 0)
                    .unwrap_or(0)
            })),
            Attribute::SWITCH_INFO => self.serve_switch_info(request),
            Attribute::LINEAR_FORWARDING => self.forwarding.serve_linear(request),
            Attribute::MULTICAST_FORWARDING => self.forwarding.serve_multicast(request),
            // This table alone has its port in the upper half of the modifier.
            Attribute::PKEY_TABLE => {
                self.named_port((request.modifier >> 16) as u8)?.serve(request, arrival, hide_key)
            }
            _ => {
                let answer = self.named_port(request.port())?.serve(request, arrival, hide_key);
                // Port 0 has no link to take down.
                self.ports[0].state = PortState::Active;
                answer
            }
        }
    }

    fn serve_switch_info(&mut self, request: &Request) -> Result<Data, Refusal> {
        use SwitchInfo as S;
        if let Some(new) = request.value.map(SwitchInfo) {
            if new.get(S::LINEAR_TOP) >= LINEAR_CAP {
                return Err(Refusal::INVALID_VALUE);
            }
            let info = &mut self.info;
            [S::LINEAR_TOP, S::DEFAULT_MULTICAST_PORTS]
                .into_iter()
                .for_each(|field| info.set(field, new.get(field)));
            [S::DEFAULT_PORT, S::LIFETIME]
                .into_iter()
                .for_each(|field| info.set(field, new.get(field)));
            // Writing one clears it.
            if new.get(S::PORT_STATE_CHANGED) {
                info.set(S::PORT_STATE_CHANGED, false);
            }
        }
        Ok(self.info.0)
    }

    /// The trap that tells a subnet manager of a changed link, and the port that it leaves by.
    #[inline]
    pub(crate) fn take_trap(&mut self) -> Option<(u8, Frame)> {
        core::mem::take(&mut self.trap_due).then(|| self.trap())?
    }

    #[cold]
    fn trap(&mut self) -> Option<(u8, Frame)> {
        let own = self.ports[0].info;
        let (lid, manager) = (own.get(PortInfo::LID), own.get(PortInfo::SM_LID));
        let port = self.unicast(manager).filter(|&port| port != 0)?;
        self.traps_sent += 1;
        let notice = Notice::ZERO
            .with(Notice::GENERIC, true)
            .with(Notice::TYPE, NOTICE_URGENT)
            .with(Notice::PRODUCER, NODE_TYPE_SWITCH.into())
            .with(Notice::TRAP, TRAP_LINK_STATE_CHANGED)
            .with(Notice::ISSUER, lid)
            .with(Notice::SUBJECT, lid);
        let mad = Mad::ZERO
            .with(Mad::BASE_VERSION, VERSION)
            .with(Mad::CLASS, Class::SUBNET)
            .with(Mad::CLASS_VERSION, VERSION)
            .with(Mad::METHOD, Method::TRAP)
            .with(Mad::TRANSACTION, self.traps_sent)
            .with(Mad::ATTRIBUTE, Attribute::NOTICE)
            .with(Mad::M_KEY, own.get(PortInfo::M_KEY))
            .with(Mad::DATA, notice.0);
        let lrh = Lrh::ZERO
            .with(Lrh::LANE, MANAGEMENT_LANE)
            .with(Lrh::SOURCE, lid)
            .with(Lrh::DESTINATION, manager);
        let bth =
            Bth::ZERO.with(Bth::TRANSPORT, Transport::UD).with(Bth::OPCODE, Opcode::SEND_ONLY);
        let headers = Headers::new(bth.with(Bth::PKEY, DEFAULT_PKEY));
        let mut frame = Frame::default();
        frame.build(&Envelope::local(lrh), headers, Mad::SIZE).copy_from_slice(&mad.0);
        Some((port, frame))
    }
}

fn node_info(arrival: u8) -> NodeInfo {
    NodeInfo::ZERO
        .with(NodeInfo::BASE_VERSION, VERSION)
        .with(NodeInfo::CLASS_VERSION, VERSION)
        .with(NodeInfo::NODE_TYPE, NODE_TYPE_SWITCH)
        .with(NodeInfo::PORTS, SWITCH_PORTS)
        .with(NodeInfo::SYSTEM_GUID, GUID)
        .with(NodeInfo::NODE_GUID, GUID)
        .with(NodeInfo::PORT_GUID, GUID)
        .with(NodeInfo::PARTITION_CAP, PKEYS)
        .with(NodeInfo::LOCAL_PORT, arrival)
}
