//! The host's part in subnet management.
//!
//! The agents that a manager talks to are in the firmware, but their packets arrive on QP0 and QP1
//! like any other. The host passes each one in with `MAD_IFC`, and sends the answer back.

use super::layout::{MAD_IFC_RECEIVE_INFO, MAD_SIZE, MadModifier, MadReceiveInfo, Opcode};
use super::management::{Agent, Class, Mad, Method, PortAttribute, Subject};
use crate::{GRH_BYTES, Gid, Lid, PortEvent, Qpn, Result, layouts};

/// The LID that every port answers to.
pub const PERMISSIVE: Lid = Lid(0xffff);
const MANAGEMENT_LANE: u8 = 15;
const DEFAULT_PKEY: u16 = 0xffff;
/// The Q_Key of every QP1.
pub const GENERAL_QKEY: u32 = 0x8001_0000;
/// The status that says that no agent has this method and attribute.
const UNSUPPORTED: u16 = 0x0c;
const UD_SEND_ONLY: u8 = 0x64;
const NEXT_IS_TRANSPORT: u8 = 2;
const NEXT_IS_GLOBAL: u8 = 3;
const ICRC_BYTES: usize = 4;

layouts! {
    /// The local route header.
    struct LocalHeader[8, Big] {
        LANE: u8 = byte(0)[7:4];
        SL: u8 = byte(1)[7:4];
        NEXT: u8 = byte(1)[1:0];
        DLID: Lid = half(2);
        WORDS: u16 = half(4)[10:0];
        SLID: Lid = half(6);
    }

    /// The global route header.
    struct GlobalHeader[GRH_BYTES, Big] {
        PAYLOAD_BYTES: u16 = half(4);
        HOP_LIMIT: u8 = byte(7);
        FROM: Gid = bytes(8);
        TO: Gid = bytes(24);
    }

    /// The base and datagram transport headers.
    struct TransportHeader[20, Big] {
        OPCODE: u8 = byte(0);
        PKEY: u16 = half(2);
        TO: Qpn = word(4)[23:0];
        PSN: u32 = word(8)[23:0];
        QKEY: u32 = word(12);
        FROM: Qpn = word(16)[23:0];
    }
}

/// The most bytes of headers that an answer has.
pub const HEADER_BYTES: usize = LocalHeader::SIZE + GlobalHeader::SIZE + TransportHeader::SIZE;

/// The other end of an exchange.
pub struct Peer {
    pub lid: Lid,
    /// How its request arrived, which also says how the answer leaves.
    pub arrival: MadReceiveInfo,
}

impl Peer {
    pub fn on_qp0(&self) -> bool {
        self.arrival.get(MadReceiveInfo::QPN) == Qpn(0)
    }

    pub fn service_level(&self) -> u8 {
        self.arrival.get(MadReceiveInfo::SL)
    }

    /// The headers of a datagram to this peer, or `None` if no lane leads there.
    pub fn headers(
        &self,
        agent: &mut Agent<'_>,
        psn: u32,
    ) -> Result<Option<heapless::Vec<u8, HEADER_BYTES>>> {
        let arrival = &self.arrival;
        let service_level = self.service_level();
        let (mut lane, mut pkey, mut qkey) = (MANAGEMENT_LANE, DEFAULT_PKEY, 0);
        if !self.on_qp0() {
            lane = agent.lane(service_level)?;
            pkey = agent.pkey(arrival.get(MadReceiveInfo::PKEY_INDEX))?;
            qkey = GENERAL_QKEY;
            if lane == MANAGEMENT_LANE {
                return Ok(None);
            }
        }
        let payload = TransportHeader::SIZE + MAD_SIZE + ICRC_BYTES;
        let request = GlobalHeader(arrival.get(MadReceiveInfo::GRH));
        let global = request
            .with(GlobalHeader::PAYLOAD_BYTES, payload as u16)
            .with(GlobalHeader::HOP_LIMIT, u8::MAX)
            .with(GlobalHeader::FROM, request.get(GlobalHeader::TO))
            .with(GlobalHeader::TO, request.get(GlobalHeader::FROM));
        let global: &[u8] = if arrival.get(MadReceiveInfo::HAS_GRH) { &global.0 } else { &[] };
        // The card adds the port's own LID to the path bits.
        let path_bits = Lid(arrival.get(MadReceiveInfo::PATH_BITS).into());
        let local = LocalHeader::ZERO
            .with(LocalHeader::LANE, lane)
            .with(LocalHeader::SL, service_level)
            .with(
                LocalHeader::NEXT,
                if global.is_empty() { NEXT_IS_TRANSPORT } else { NEXT_IS_GLOBAL },
            )
            .with(LocalHeader::DLID, self.lid)
            .with(LocalHeader::WORDS, ((LocalHeader::SIZE + global.len() + payload) / 4) as u16)
            .with(LocalHeader::SLID, if self.lid == PERMISSIVE { PERMISSIVE } else { path_bits });
        let transport = TransportHeader::ZERO
            .with(TransportHeader::OPCODE, UD_SEND_ONLY)
            .with(TransportHeader::PKEY, pkey)
            .with(TransportHeader::TO, arrival.get(MadReceiveInfo::SOURCE_QPN))
            .with(TransportHeader::PSN, psn)
            .with(TransportHeader::QKEY, qkey)
            .with(TransportHeader::FROM, arrival.get(MadReceiveInfo::QPN));
        let mut headers = heapless::Vec::new();
        for part in &[&local.0, global, &transport.0] {
            _ = headers.extend_from_slice(part);
        }
        Ok(Some(headers))
    }
}

/// Handles a datagram from `peer`. If it returns true, `mad` is to be sent to `peer`; both may have
/// changed. `tell` hears what the datagram did to the port.
pub fn handle(
    agent: &mut Agent<'_>,
    peer: &mut Peer,
    mad: &mut Mad,
    tell: &mut dyn FnMut(PortEvent),
) -> Result<bool> {
    let (class, method, subject) =
        (mad.get(Mad::CLASS), mad.get(Mad::METHOD), mad.get(Mad::SUBJECT));
    let subnet = matches!(class, Class::SUBNET | Class::DIRECTED);
    if mad.get(Mad::BASE_VERSION) != 1 || subnet != peer.on_qp0() {
        return Ok(false);
    }
    if method == Method::TRAP && peer.lid == Lid(0) {
        return address_manager(agent, peer);
    }
    let asks = matches!(method, Method::GET | Method::SET);
    let for_agent = asks || subnet && method == Method::TRAP_REPRESS;
    if !for_agent || class == Class::DIRECTED && !ends_here(mad, agent.port) {
        return Ok(false);
    }
    let known = match class {
        Class::SUBNET | Class::DIRECTED => subject != Subject::MANAGER,
        Class::PERFORMANCE | Class::VENDOR_1 | Class::VENDOR_2 | Class::CONGESTION => true,
        _ => false,
    };
    if known {
        let sets = subnet && method == Method::SET;
        let before = if sets && subject == Subject::PORT { Some(agent.port()?) } else { None };
        let wanted = PortAttribute(mad.get(Mad::DATA));
        pass_in(agent, peer, mad)?;
        if sets && mad.get(Mad::STATUS) == 0 {
            report(subject, before.as_ref(), &wanted, tell);
        }
    } else {
        mad.set(Mad::METHOD, Method::RESPONSE);
        mad.set(Mad::STATUS, UNSUPPORTED);
    }
    if class == Class::DIRECTED {
        mad.set(Mad::RETURNING, true);
    }
    Ok(asks)
}

/// Whether a directed route ends at this card, which as no switch cannot pass it on. If so, notes
/// the port for the way back, and leaves the hop as the answer needs it.
fn ends_here(mad: &mut Mad, port: u8) -> bool {
    let (hop, hops) = (mad.get(Mad::HOP), mad.get(Mad::HOPS));
    if mad.get(Mad::RETURNING) || hop != hops || mad.get(Mad::FINAL_LID) != PERMISSIVE {
        return false;
    }
    // The path ends the datagram.
    let Some(last) = mad.0.get_mut(Mad::RETURN_PATH.offset() + usize::from(hops)) else {
        return false;
    };
    if hops != 0 {
        *last = port;
    }
    true
}

fn pass_in(agent: &mut Agent<'_>, peer: &Peer, mad: &mut Mad) -> Result<()> {
    let modifier = MadModifier::ZERO
        .with(MadModifier::SOURCE_LID, peer.lid)
        .with(MadModifier::PORT, agent.port);
    let command = Opcode::MAD_IFC.on(u32::from_be_bytes(modifier.0)).variant(MAD_IFC_RECEIVE_INFO);
    agent.commands.stage(&mad.0);
    agent.commands.put(MAD_SIZE, &peer.arrival.0);
    agent
        .commands
        .fetch(agent.commands.staged(command))
        .map(|()| agent.commands.copy_answer(0, &mut mad.0))
}

/// The firmware's traps arrive from LID zero, and go on to the subnet manager if there is one.
fn address_manager(agent: &mut Agent<'_>, peer: &mut Peer) -> Result<bool> {
    let (port, qpn) = (agent.port()?, peer.arrival.get(MadReceiveInfo::QPN));
    peer.lid = port.get(PortAttribute::SM_LID);
    peer.arrival = MadReceiveInfo::ZERO;
    peer.arrival.set(MadReceiveInfo::QPN, qpn);
    peer.arrival.set(MadReceiveInfo::SOURCE_QPN, qpn);
    peer.arrival.set(MadReceiveInfo::SL, port.get(PortAttribute::SM_SL));
    Ok(peer.lid != Lid(0))
}

/// Tells what a successful `SET` has changed.
fn report(
    subject: Subject,
    before: Option<&PortAttribute>,
    after: &PortAttribute,
    tell: &mut dyn FnMut(PortEvent),
) {
    match (subject, before) {
        (Subject::PKEYS, _) => tell(PortEvent::PkeysChanged),
        (Subject::GUIDS, _) => tell(PortEvent::GidsChanged),
        (_, Some(before)) => {
            let moved = |field| before.get::<Lid>(field) != after.get(field);
            let prefix = PortAttribute::GID_PREFIX;
            let changes = [
                (moved(PortAttribute::LID), PortEvent::LidChanged),
                (moved(PortAttribute::SM_LID), PortEvent::SmChanged),
                (before.get(prefix) != after.get(prefix), PortEvent::GidsChanged),
                (after.get(PortAttribute::REREGISTER), PortEvent::Reregister),
            ];
            changes.into_iter().filter(|&(changed, _)| changed).for_each(|(_, event)| tell(event));
        }
        _ => {}
    }
}
