//! What a subnet manager sets on any port, a card's or a switch's, and the port state machine.

use alloc::vec;
use alloc::vec::Vec;

use bareverbs::layout::Field;
use bareverbs::{Lid, Mtu};

use super::counters::Counters;
use super::mad::{Attribute, Data, Mad, Method, PortInfo, RESPONSE_TIME, Refusal, Request};
use crate::wire::{DEFAULT_PKEY, FIRST_MULTICAST_LID};

pub(super) const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
const WIDTH_4X: u8 = 2;
const WIDTHS_1X_4X: u8 = 3;
const SPEED_QDR: u8 = 4;
const SPEEDS_UP_TO_QDR: u8 = 7;
const EIGHT_LANES: u8 = 4;
const ARBITRATION_ENTRIES: usize = 8;
const PKEYS_PER_BLOCK: usize = 32;

const PHYSICAL_POLLING: u8 = 2;
const PHYSICAL_DISABLED: u8 = 3;
const PHYSICAL_LINK_UP: u8 = 5;

/// How far a port has come. Only management packets pass in `Init`, and `Armed` only receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PortState {
    Down = 1,
    Init,
    Armed,
    Active,
}

#[derive(Debug)]
pub(super) struct Settings {
    /// Its two state fields are filled in when it is read.
    pub info: PortInfo,
    pub state: PortState,
    /// A subnet manager has switched the port off.
    pub disabled: bool,
    /// A subnet manager has taken the link down, for it to train again.
    pub retrain: bool,
    pub pkeys: Vec<u16>,
    pub counters: Counters,
    sl_to_vl: [u8; 8],
    /// The tables of low and of high priority.
    arbitration: [[u8; 2 * ARBITRATION_ENTRIES]; 2],
}

impl Settings {
    pub(super) fn new(mtu: Mtu, pkeys: u16) -> Self {
        let info = PortInfo::ZERO
            .with(PortInfo::GID_PREFIX, LINK_LOCAL_PREFIX)
            .with(PortInfo::WIDTH_ENABLED, WIDTHS_1X_4X)
            .with(PortInfo::WIDTH_SUPPORTED, WIDTHS_1X_4X)
            .with(PortInfo::WIDTH_ACTIVE, WIDTH_4X)
            .with(PortInfo::SPEED_ENABLED, SPEEDS_UP_TO_QDR)
            .with(PortInfo::SPEED_SUPPORTED, SPEEDS_UP_TO_QDR)
            .with(PortInfo::SPEED_ACTIVE, SPEED_QDR)
            .with(PortInfo::DOWN_DEFAULT_STATE, PHYSICAL_POLLING)
            .with(PortInfo::NEIGHBOUR_MTU, mtu.code())
            .with(PortInfo::MTU_CAP, mtu.code())
            .with(PortInfo::VL_CAP, EIGHT_LANES)
            .with(PortInfo::OPERATIONAL_VLS, 1)
            .with(PortInfo::VL_HIGH_CAP, ARBITRATION_ENTRIES as u8)
            .with(PortInfo::VL_LOW_CAP, ARBITRATION_ENTRIES as u8)
            .with(PortInfo::RESPONSE_TIME, RESPONSE_TIME);
        let mut pkeys = vec![0; pkeys.max(1).into()];
        pkeys[0] = DEFAULT_PKEY;
        Self {
            info,
            state: PortState::Down,
            disabled: false,
            retrain: false,
            pkeys,
            counters: Counters::default(),
            sl_to_vl: [0; 8],
            arbitration: [[0; _]; 2],
        }
    }

    pub(super) fn lid(&self) -> Lid {
        self.info.get(PortInfo::LID)
    }

    /// Follows the physical link: up leads to `Init`, and a subnet manager does the rest.
    pub(super) fn set_link(&mut self, up: bool) {
        self.counters.link_downed += u64::from(!up && self.state != PortState::Down);
        self.state = if up { PortState::Init } else { PortState::Down };
    }

    pub(super) fn count_violation(&mut self, counter: Field<PortInfo, u16>) {
        self.info.set(counter, self.info.get(counter).saturating_add(1));
    }

    /// The M_Key check. A Get with the wrong key passes unless protection is 2 or more.
    pub(super) fn admits(&mut self, mad: &Mad) -> bool {
        let open =
            mad.get(Mad::METHOD) == Method::GET && self.info.get(PortInfo::M_KEY_PROTECTION) < 2;
        let admitted = open || self.knows_key(mad);
        if !admitted {
            self.count_violation(PortInfo::M_KEY_VIOLATIONS);
        }
        admitted
    }

    fn knows_key(&self, mad: &Mad) -> bool {
        [0, mad.get(Mad::M_KEY)].contains(&self.info.get(PortInfo::M_KEY))
    }

    /// Whether the answer to `mad` must not show the M_Key.
    pub(super) fn hides_key_from(&self, mad: &Mad) -> bool {
        self.info.get(PortInfo::M_KEY_PROTECTION) != 0 && !self.knows_key(mad)
    }

    /// Serves the attributes that every port has. `arrival` is the port that the request came in by.
    pub(super) fn serve(
        &mut self,
        request: &Request,
        arrival: u8,
        hide_key: bool,
    ) -> Result<Data, Refusal> {
        match request.attribute {
            Attribute::PORT_INFO => {
                let new = request.value.map(PortInfo);
                new.as_ref().map_or(Ok(()), |new| self.set_info(new))?;
                let key = if hide_key { 0 } else { self.info.get(PortInfo::M_KEY) };
                // Linux learns of a request to reregister from the response.
                let reregister = new.is_some_and(|new| new.get(PortInfo::REREGISTER));
                let info = self
                    .current_info()
                    .with(PortInfo::LOCAL_PORT, arrival)
                    .with(PortInfo::M_KEY, key);
                Ok(info.with(PortInfo::REREGISTER, reregister).0)
            }
            Attribute::PKEY_TABLE => {
                let block =
                    self.pkeys.chunks_mut(PKEYS_PER_BLOCK).nth(request.modifier as u16 as usize);
                Ok(serve_table(
                    block.ok_or(Refusal::INVALID_VALUE)?,
                    request,
                    u16::from_be_bytes,
                    u16::to_be_bytes,
                ))
            }
            Attribute::SL_TO_VL => Ok(serve_bytes(&mut self.sl_to_vl, request)),
            // Blocks 1 and 3 start the two tables, which are too short to reach 2 and 4.
            Attribute::VL_ARBITRATION => match request.modifier >> 16 {
                1 => Ok(serve_bytes(&mut self.arbitration[0], request)),
                3 => Ok(serve_bytes(&mut self.arbitration[1], request)),
                _ => Err(Refusal::INVALID_VALUE),
            },
            // Mellanox's extension, all zeros: FDR-10 is neither supported nor active.
            Attribute::VENDOR_PORT_INFO => Ok([0; _]),
            _ => Err(Refusal::UNSUPPORTED),
        }
    }

    pub(super) fn current_info(&self) -> PortInfo {
        let physical = match self.state {
            PortState::Down if self.disabled => PHYSICAL_DISABLED,
            PortState::Down => PHYSICAL_POLLING,
            _ => PHYSICAL_LINK_UP,
        };
        self.info.with(PortInfo::STATE, self.state as u8).with(PortInfo::PHYSICAL_STATE, physical)
    }

    /// Applies all of a Set, or none of it.
    fn set_info(&mut self, new: &PortInfo) -> Result<(), Refusal> {
        use PortInfo as P;
        use PortState::{Active, Armed, Down, Init};
        let state = match (new.get(P::STATE), self.state) {
            (0, unchanged) => unchanged,
            (code, _) if code == Down as u8 => Down,
            (code, Init | Armed) if code == Armed as u8 => Armed,
            (code, Armed | Active) if code == Active as u8 => Active,
            _ => return Err(Refusal::INVALID_VALUE),
        };
        let physical = new.get(P::PHYSICAL_STATE);
        if physical > PHYSICAL_DISABLED
            || new.get(P::LID).max(new.get(P::SM_LID)) >= FIRST_MULTICAST_LID
            || new.get(P::NEIGHBOUR_MTU) > self.info.get(P::MTU_CAP)
            || new.get(P::OPERATIONAL_VLS) > self.info.get(P::VL_CAP)
        {
            return Err(Refusal::INVALID_VALUE);
        }

        let info = &mut self.info;
        [P::M_KEY, P::GID_PREFIX].into_iter().for_each(|field| info.set(field, new.get(field)));
        [P::LID, P::SM_LID].into_iter().for_each(|field| info.set(field, new.get(field)));
        info.set(P::M_KEY_LEASE, new.get(P::M_KEY_LEASE));
        for field in
            [P::M_KEY_PROTECTION, P::LMC, P::SM_SERVICE_LEVEL, P::VL_HIGH_LIMIT, P::INIT_TYPE_REPLY]
                .into_iter()
                .chain([P::STALL_LIMITS, P::ENFORCEMENT, P::SUBNET_TIMEOUT, P::ERROR_THRESHOLDS])
        {
            info.set(field, new.get(field));
        }
        // In the remaining fields zero means "no change", but a counter can only be set to zero.
        for field in [P::DOWN_DEFAULT_STATE, P::NEIGHBOUR_MTU, P::OPERATIONAL_VLS] {
            if new.get(field) != 0 {
                info.set(field, new.get(field));
            }
        }
        for (enabled, supported) in
            [(P::WIDTH_ENABLED, P::WIDTH_SUPPORTED), (P::SPEED_ENABLED, P::SPEED_SUPPORTED)]
        {
            if let choice @ 1.. = new.get(enabled) & info.get(supported) {
                info.set(enabled, choice);
            }
        }
        for counter in [P::M_KEY_VIOLATIONS, P::PKEY_VIOLATIONS, P::QKEY_VIOLATIONS] {
            if new.get(counter) == 0 {
                info.set(counter, 0);
            }
        }

        if physical != 0 {
            self.disabled = physical == PHYSICAL_DISABLED;
            self.retrain = true;
            self.set_link(false);
        } else if state == Down && self.state != Down {
            // Over a trained link, `Down` leads straight to `Init`. opensm assigns a LID in such a
            // Set, and ignores the response if it says `Down`.
            self.retrain = true;
            self.state = Init;
        } else {
            self.state = state;
        }
        Ok(())
    }
}

/// Gets or sets a block of a table whose entries take `N` bytes each.
pub(super) fn serve_table<T: Copy, const N: usize>(
    block: &mut [T],
    request: &Request,
    decode: fn([u8; N]) -> T,
    encode: fn(T) -> [u8; N],
) -> Data {
    let mut data: Data = [0; _];
    if let Some(value) = &request.value {
        block
            .iter_mut()
            .zip(value.as_chunks().0)
            .for_each(|(entry, bytes)| *entry = decode(*bytes));
    }
    block.iter().zip(data.as_chunks_mut().0).for_each(|(entry, bytes)| *bytes = encode(*entry));
    data
}

pub(super) fn serve_bytes(block: &mut [u8], request: &Request) -> Data {
    serve_table(block, request, u8::from_be_bytes, u8::to_be_bytes)
}
