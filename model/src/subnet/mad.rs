//! The layouts of management datagrams and of their attributes.

use bareverbs::{Guid, Lid, codes, layouts};

/// The attribute that a subnet management packet carries.
pub(super) type Data = [u8; 64];

codes! {
    pub(super) struct Class(u8) {
        SUBNET = 0x01;
        ADMINISTRATION = 0x03;
        PERFORMANCE = 0x04;
        DIRECTED_ROUTE = 0x81;
    }

    pub(super) struct Method(u8) {
        GET = 0x01;
        SET = 0x02;
        TRAP = 0x05;
        TRAP_REPRESS = 0x07;
        DELETE = 0x15;
        GET_RESPONSE = 0x81;
    }

    pub(super) struct Attribute(u16) {
        NOTICE = 0x02;
        NODE_DESCRIPTION = 0x10;
        NODE_INFO = 0x11;
        SWITCH_INFO = 0x12;
        GUID_INFO = 0x14;
        PORT_INFO = 0x15;
        PKEY_TABLE = 0x16;
        SL_TO_VL = 0x17;
        VL_ARBITRATION = 0x18;
        LINEAR_FORWARDING = 0x19;
        MULTICAST_FORWARDING = 0x1b;
        VENDOR_PORT_INFO = 0xff90;
    }

    pub(super) struct PerformanceAttribute(u16) {
        CLASS_PORT_INFO = 0x01;
        PORT_COUNTERS = 0x12;
        PORT_COUNTERS_EXTENDED = 0x1d;
    }

    /// Why a request was not carried out.
    pub(super) struct Refusal(u16) {
        BAD_VERSION = 0x04;
        UNSUPPORTED = 0x0c;
        INVALID_VALUE = 0x1c;
    }
}

layouts! {
    /// A management datagram, with the fields of both subnet classes and the performance class.
    pub(super) struct Mad[256, Big] {
        BASE_VERSION: u8 = byte(0);
        CLASS: Class = byte(1);
        CLASS_VERSION: u8 = byte(2);
        METHOD: Method = byte(3);
        /// On a directed route: the packet is on its way back.
        RETURNING: bool = half(4)[15];
        STATUS: u16 = half(4)[14:0];
        HOP_POINTER: u8 = byte(6);
        HOP_COUNT: u8 = byte(7);
        TRANSACTION: u64 = quad(8);
        ATTRIBUTE: Attribute = half(16);
        PERFORMANCE_ATTRIBUTE: PerformanceAttribute = half(16);
        MODIFIER: u32 = word(20);
        M_KEY: u64 = quad(24);
        ROUTE_SOURCE: Lid = half(32);
        ROUTE_DESTINATION: Lid = half(34);
        DATA: Data = bytes(64);
        PERFORMANCE_DATA: [u8; 72] = bytes(64);
        INITIAL_PATH: [u8; 64] = bytes(128);
        RETURN_PATH: [u8; 64] = bytes(192);
    }

    pub(super) struct NodeInfo[64, Big] {
        BASE_VERSION: u8 = byte(0);
        CLASS_VERSION: u8 = byte(1);
        NODE_TYPE: u8 = byte(2);
        PORTS: u8 = byte(3);
        SYSTEM_GUID: Guid = quad(4);
        NODE_GUID: Guid = quad(12);
        PORT_GUID: Guid = quad(20);
        PARTITION_CAP: u16 = half(28);
        DEVICE_ID: u16 = half(30);
        REVISION: u32 = word(32);
        LOCAL_PORT: u8 = byte(36);
        VENDOR_ID: u32 = word(36)[23:0];
    }

    pub(crate) struct PortInfo[64, Big] {
        M_KEY: u64 = quad(0);
        GID_PREFIX: u64 = quad(8);
        LID: Lid = half(16);
        SM_LID: Lid = half(18);
        CAPABILITIES: u32 = word(20);
        M_KEY_LEASE: u16 = half(26);
        LOCAL_PORT: u8 = byte(28);
        WIDTH_ENABLED: u8 = byte(29);
        WIDTH_SUPPORTED: u8 = byte(30);
        WIDTH_ACTIVE: u8 = byte(31);
        SPEED_SUPPORTED: u8 = byte(32)[7:4];
        STATE: u8 = byte(32)[3:0];
        PHYSICAL_STATE: u8 = byte(33)[7:4];
        DOWN_DEFAULT_STATE: u8 = byte(33)[3:0];
        M_KEY_PROTECTION: u8 = byte(34)[7:6];
        LMC: u8 = byte(34)[2:0];
        SPEED_ACTIVE: u8 = byte(35)[7:4];
        SPEED_ENABLED: u8 = byte(35)[3:0];
        NEIGHBOUR_MTU: u8 = byte(36)[7:4];
        SM_SERVICE_LEVEL: u8 = byte(36)[3:0];
        VL_CAP: u8 = byte(37)[7:4];
        VL_HIGH_LIMIT: u8 = byte(38);
        VL_HIGH_CAP: u8 = byte(39);
        VL_LOW_CAP: u8 = byte(40);
        INIT_TYPE_REPLY: u8 = byte(41)[7:4];
        MTU_CAP: u8 = byte(41)[3:0];
        STALL_LIMITS: u8 = byte(42);
        OPERATIONAL_VLS: u8 = byte(43)[7:4];
        ENFORCEMENT: u8 = byte(43)[3:0];
        M_KEY_VIOLATIONS: u16 = half(44);
        PKEY_VIOLATIONS: u16 = half(46);
        QKEY_VIOLATIONS: u16 = half(48);
        GUID_CAP: u8 = byte(50);
        REREGISTER: bool = byte(51)[7];
        SUBNET_TIMEOUT: u8 = byte(51)[4:0];
        RESPONSE_TIME: u8 = byte(52)[4:0];
        ERROR_THRESHOLDS: u8 = byte(53);
    }

    pub(super) struct SwitchInfo[64, Big] {
        LINEAR_CAP: u16 = half(0);
        MULTICAST_CAP: u16 = half(4);
        LINEAR_TOP: u16 = half(6);
        DEFAULT_PORT: u8 = byte(8);
        DEFAULT_MULTICAST_PORTS: u16 = half(9);
        LIFETIME: u8 = byte(11)[7:3];
        PORT_STATE_CHANGED: bool = byte(11)[2];
    }

    /// The attribute of a trap.
    pub(super) struct Notice[64, Big] {
        GENERIC: bool = byte(0)[7];
        TYPE: u8 = byte(0)[6:0];
        PRODUCER: u32 = word(0)[23:0];
        TRAP: u16 = half(4);
        ISSUER: Lid = half(6);
        SUBJECT: Lid = half(10);
    }

    pub(super) struct ClassPortInfo[72, Big] {
        BASE_VERSION: u8 = byte(0);
        CLASS_VERSION: u8 = byte(1);
        EXTENDED_COUNTERS: bool = half(2)[9];
        RESPONSE_TIME: u8 = byte(7)[4:0];
    }

    pub(super) struct PortCounters[72, Big] {
        PORT: u8 = byte(1);
        SELECT: u16 = half(2);
        LINK_DOWNED: u8 = byte(7);
        RECEIVE_ERRORS: u16 = half(8);
        TRANSMIT_DISCARDS: u16 = half(14);
        MANAGEMENT_DROPPED: u16 = half(22);
        TRANSMITTED_WORDS: u32 = word(24);
        RECEIVED_WORDS: u32 = word(28);
        TRANSMITTED_PACKETS: u32 = word(32);
        RECEIVED_PACKETS: u32 = word(36);
    }

    pub(super) struct PortCountersExtended[72, Big] {
        PORT: u8 = byte(1);
        SELECT: u16 = half(2);
        TRANSMITTED_WORDS: u64 = quad(8);
        RECEIVED_WORDS: u64 = quad(16);
        TRANSMITTED_PACKETS: u64 = quad(24);
        RECEIVED_PACKETS: u64 = quad(32);
        TRANSMITTED_UNICAST: u64 = quad(40);
        RECEIVED_UNICAST: u64 = quad(48);
        TRANSMITTED_MULTICAST: u64 = quad(56);
        RECEIVED_MULTICAST: u64 = quad(64);
    }
}

/// The version of the base format, and of every class that is served.
pub(super) const VERSION: u8 = 1;
/// How long an agent may take, as a power of two of 4.096 µs: a second, for a card whose host relays.
pub(super) const RESPONSE_TIME: u8 = 18;

/// A Get or a Set of a subnet attribute.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub attribute: Attribute,
    pub modifier: u32,
    /// The new value, for a Set.
    pub value: Option<Data>,
}

impl Request {
    /// The port that the modifier names, for the attributes that have it in the low byte.
    pub(super) fn port(&self) -> u8 {
        self.modifier as u8
    }

    /// Answers for an attribute that cannot be set.
    pub(super) fn read_only(&self, data: Data) -> Result<Data, Refusal> {
        if self.value.is_some() { Err(Refusal::UNSUPPORTED) } else { Ok(data) }
    }
}

impl Mad {
    pub(super) fn is_request(&self) -> bool {
        matches!(self.get(Self::METHOD), Method::GET | Method::SET)
    }

    pub(super) fn is_subnet_class(&self) -> bool {
        matches!(self.get(Self::CLASS), Class::SUBNET | Class::DIRECTED_ROUTE)
    }

    pub(super) fn request(&self) -> Request {
        let value = (self.get(Self::METHOD) == Method::SET).then(|| self.get(Self::DATA));
        Request { attribute: self.get(Self::ATTRIBUTE), modifier: self.get(Self::MODIFIER), value }
    }

    /// Turns a request into its response; `serve` fills in the attribute.
    pub(super) fn answer(&mut self, serve: impl FnOnce(&mut Self) -> Result<(), Refusal>) {
        let known =
            (self.get(Self::BASE_VERSION), self.get(Self::CLASS_VERSION)) == (VERSION, VERSION);
        let result = if known { serve(self) } else { Err(Refusal::BAD_VERSION) };
        self.set(Self::METHOD, Method::GET_RESPONSE);
        self.set(Self::STATUS, result.err().map_or(0, |refusal| refusal.0));
        self.set(Self::RETURNING, self.get(Self::CLASS) == Class::DIRECTED_ROUTE);
    }
}

/// A node description: text, padded with zeros.
pub(super) fn description(text: &str) -> Data {
    core::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}
