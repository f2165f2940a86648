//! Decides what becomes of a MAD from a peer, and builds the headers of the answer.

use super::Agent;
use super::headers::{Bth, Deth, Grh, Lrh};
use super::layout::{AttributeId, Class, MAD_SIZE, Mad, Method, SmpPortInfo};
use crate::{Lid, PortEvent, Qpn, Result};

/// The LID that every port answers to.
pub const PERMISSIVE: Lid = Lid(0xffff);
const MANAGEMENT_LANE: u8 = 15;
const DEFAULT_PKEY: u16 = 0xffff;
/// The Q_Key of every QP1.
pub const GENERAL_QKEY: u32 = 0x8001_0000;
/// The status that says that no agent has this method and attribute.
const UNSUPPORTED: u16 = 0x0c;
const UD_SEND_ONLY: u8 = 0x64;
const NEXT_IS_BTH: u8 = 2;
const NEXT_IS_GRH: u8 = 3;
const ICRC_BYTES: usize = 4;

/// The most bytes of headers that an answer has.
pub const HEADER_BYTES: usize = Lrh::SIZE + Grh::SIZE + Bth::SIZE + Deth::SIZE;

/// The sender of a request, and how the request arrived. The answer goes back the same way.
pub struct Peer {
    pub lid: Lid,
    pub qpn: Qpn,
    /// The QP that received it: 0 or 1.
    pub local_qpn: Qpn,
    pub service_level: u8,
    /// The low bits of the LID that it was sent to.
    pub path_bits: u8,
    pub pkey_index: u16,
    pub grh: Option<Grh>,
}

impl Peer {
    pub fn on_qp0(&self) -> bool {
        self.local_qpn == Qpn(0)
    }

    /// The headers of a datagram to this peer, or `None` if no virtual lane leads there.
    #[inline(never)]
    pub(super) fn headers(
        &self,
        agent: &mut impl Agent,
        psn: u32,
    ) -> Result<Option<heapless::Vec<u8, HEADER_BYTES>>> {
        let (mut lane, mut pkey, mut qkey) = (MANAGEMENT_LANE, DEFAULT_PKEY, 0);
        if !self.on_qp0() {
            lane = agent.lane(self.service_level)?;
            pkey = agent.pkey(self.pkey_index)?;
            qkey = GENERAL_QKEY;
            if lane == MANAGEMENT_LANE {
                return Ok(None);
            }
        }
        let payload = Bth::SIZE + Deth::SIZE + MAD_SIZE + ICRC_BYTES;
        let grh = self.grh.map(|request| {
            request
                .with(Grh::LENGTH, payload as u16)
                .with(Grh::HOP_LIMIT, u8::MAX)
                .with(Grh::SOURCE, request.get(Grh::DESTINATION))
                .with(Grh::DESTINATION, request.get(Grh::SOURCE))
        });
        let grh = grh.as_ref().map_or(&[][..], |grh| &grh.0);
        // The card adds the port's own LID to the path bits.
        let source = if self.lid == PERMISSIVE { PERMISSIVE } else { Lid(self.path_bits.into()) };
        let lrh = Lrh::ZERO
            .with(Lrh::LANE, lane)
            .with(Lrh::SERVICE_LEVEL, self.service_level)
            .with(Lrh::NEXT_HEADER, if grh.is_empty() { NEXT_IS_BTH } else { NEXT_IS_GRH })
            .with(Lrh::DESTINATION, self.lid)
            .with(Lrh::WORDS, ((Lrh::SIZE + grh.len() + payload) / 4) as u16)
            .with(Lrh::SOURCE, source);
        let bth = Bth::ZERO
            .with(Bth::OPCODE, UD_SEND_ONLY)
            .with(Bth::PKEY, pkey)
            .with(Bth::DESTINATION, self.qpn)
            .with(Bth::PSN, psn);
        let deth = Deth::ZERO.with(Deth::QKEY, qkey).with(Deth::SOURCE, self.local_qpn);
        let mut headers = heapless::Vec::new();
        for part in &[&lrh.0, grh, &bth.0, &deth.0] {
            _ = headers.extend_from_slice(part);
        }
        Ok(Some(headers))
    }
}

/// Handles a datagram from `peer`. If it returns true, `mad` is to be sent to `peer`; both may have
/// changed. `tell` hears what the datagram did to the port.
#[inline(never)]
pub(super) fn handle(
    agent: &mut impl Agent,
    peer: &mut Peer,
    mad: &mut Mad,
    tell: &mut dyn FnMut(PortEvent),
) -> Result<bool> {
    let (class, method, attribute) =
        (mad.get(Mad::CLASS), mad.get(Mad::METHOD), mad.get(Mad::ATTRIBUTE));
    let subnet = matches!(class, Class::SUBNET | Class::DIRECTED);
    if mad.get(Mad::BASE_VERSION) != 1 || subnet != peer.on_qp0() {
        return Ok(false);
    }
    if method == Method::TRAP && peer.lid == Lid(0) {
        return address_manager(agent, peer);
    }
    let asks = matches!(method, Method::GET | Method::SET);
    let for_agent = asks || subnet && method == Method::TRAP_REPRESS;
    if !for_agent || class == Class::DIRECTED && !ends_here(mad, agent.port()) {
        return Ok(false);
    }
    let known = if subnet { attribute != AttributeId::MANAGER } else { agent.serves(class) };
    if known {
        let sets = subnet && method == Method::SET;
        let before = if sets && attribute == AttributeId::PORT {
            Some(agent.smp_port_info()?)
        } else {
            None
        };
        let wanted = SmpPortInfo(mad.get(Mad::DATA));
        agent.process(mad, Some(peer))?;
        if sets && mad.get(Mad::STATUS) == 0 {
            report(attribute, before.as_ref(), &wanted, tell);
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

/// Whether a directed route ends at this card. Only a switch could pass it on. If it does end here,
/// the port is added to the return path, and the hop pointer is already right for the answer.
fn ends_here(mad: &mut Mad, port: u8) -> bool {
    let (hop, hops) = (mad.get(Mad::HOP), mad.get(Mad::HOPS));
    if mad.get(Mad::RETURNING) || hop != hops || mad.get(Mad::FINAL_LID) != PERMISSIVE {
        return false;
    }
    // The return path is the last field, so a hop count that is too large finds no byte.
    let Some(last) = mad.0.get_mut(Mad::RETURN_PATH.offset() + usize::from(hops)) else {
        return false;
    };
    if hops != 0 {
        *last = port;
    }
    true
}

/// The firmware's traps arrive from LID zero, and go on to the subnet manager if there is one.
fn address_manager(agent: &mut impl Agent, peer: &mut Peer) -> Result<bool> {
    let (port, qpn) = (agent.smp_port_info()?, peer.local_qpn);
    let (lid, service_level) = (port.get(SmpPortInfo::SM_LID), port.get(SmpPortInfo::SM_SL));
    *peer =
        Peer { lid, qpn, local_qpn: qpn, service_level, path_bits: 0, pkey_index: 0, grh: None };
    Ok(peer.lid != Lid(0))
}

/// Tells what a successful `SET` has changed.
fn report(
    attribute: AttributeId,
    before: Option<&SmpPortInfo>,
    after: &SmpPortInfo,
    tell: &mut dyn FnMut(PortEvent),
) {
    match (attribute, before) {
        (AttributeId::PKEYS, _) => tell(PortEvent::PkeysChanged),
        (AttributeId::GUIDS, _) => tell(PortEvent::GidsChanged),
        (_, Some(before)) => {
            use SmpPortInfo as P;
            let changes = [
                (before.get(P::LID) != after.get(P::LID), PortEvent::LidChanged),
                (before.get(P::SM_LID) != after.get(P::SM_LID), PortEvent::SmChanged),
                (before.get(P::GID_PREFIX) != after.get(P::GID_PREFIX), PortEvent::GidsChanged),
                (after.get(P::REREGISTER), PortEvent::Reregister),
            ];
            changes.iter().filter(|(changed, _)| *changed).for_each(|&(_, event)| tell(event));
        }
        _ => {}
    }
}
