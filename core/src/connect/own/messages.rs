//! The connection manager's messages (IBTA volume 1, chapter 12), the subnet administrator's records
//! (chapter 15) and the header that carries IP addresses (annex A11). Each message is a whole MAD.

use crate::backend::manager::ADDRESS_HEADER_BYTES;
use crate::connect::Address;
use crate::mad::{Class, MAD_SIZE, Method};
use crate::{Gid, Guid, Lid, Psn, Qpn, codes, layouts};

pub type Bytes = [u8; MAD_SIZE];

/// The version of both classes.
pub const VERSION: u8 = 2;
/// The bit of a [`Method`] that marks an answer.
pub const ANSWER: u8 = 0x80;

codes! {
    /// A message, or a record.
    pub struct Kind(u16) {
        REQ = 0x10;
        MRA = 0x11;
        REJ = 0x12;
        REP = 0x13;
        RTU = 0x14;
        DREQ = 0x15;
        DREP = 0x16;
        SIDR_REQ = 0x17;
        SIDR_REP = 0x18;
        PATH_RECORD = 0x35;
        MEMBER_RECORD = 0x38;
    }

    /// Why a REJ is sent.
    pub struct Reason(u16) {
        NO_RESOURCES = 3;
        TIMEOUT = 4;
        INVALID_ID = 6;
        INVALID_SERVICE = 8;
        INVALID_TRANSPORT = 9;
        STALE = 10;
        INVALID_MTU = 26;
        CONSUMER = 28;
    }

    /// What an MRA or a REJ answers.
    pub struct Answered(u8) {
        REQ = 0;
        REP = 1;
        NOTHING = 2;
    }

    /// The status of a SIDR_REP.
    pub struct Verdict(u8) {
        FOUND = 0;
        UNSUPPORTED = 1;
        REJECTED = 2;
    }
}

layouts! {
    /// What every message starts with. A request has no `RECEIVER`, and a record neither ID.
    pub struct Head[MAD_SIZE, Big] {
        BASE_VERSION: u8 = byte(0);
        CLASS: Class = byte(1);
        VERSION: u8 = byte(2);
        METHOD: Method = byte(3);
        STATUS: u16 = half(4);
        TRANSACTION: u64 = quad(8);
        KIND: Kind = half(16);
        SENDER: u32 = word(24);
        RECEIVER: u32 = word(28);
    }

    /// Its times are powers of two of 4.096 µs.
    pub struct Req[MAD_SIZE, Big] {
        SERVICE: u64 = quad(32);
        GUID: Guid = quad(40);
        QPN: Qpn = word(56)[31:8];
        READS_IN: u8 = byte(59);
        READS_OUT: u8 = byte(63);
        RECEIVER_TIME: u8 = byte(67)[7:3];
        /// Zero for RC.
        TRANSPORT: u8 = byte(67)[2:1];
        FLOW_CONTROL: bool = byte(67)[0];
        /// The PSN that the sender expects first.
        PSN: Psn = word(68)[31:8];
        SENDER_TIME: u8 = byte(71)[7:3];
        RETRIES: u8 = byte(71)[2:0];
        PKEY: u16 = half(72);
        MTU: u8 = byte(74)[7:4];
        RNR_RETRIES: u8 = byte(74)[2:0];
        MESSAGE_RETRIES: u8 = byte(75)[7:4];
        HAS_SRQ: bool = byte(75)[3];
        SENDER_LID: Lid = half(76);
        RECEIVER_LID: Lid = half(78);
        SENDER_GID: Gid = bytes(80);
        RECEIVER_GID: Gid = bytes(96);
        FLOW_LABEL: u32 = word(112)[31:12];
        RATE: u8 = word(112)[5:0];
        TRAFFIC_CLASS: u8 = byte(116);
        HOP_LIMIT: u8 = byte(117);
        SERVICE_LEVEL: u8 = byte(118)[7:4];
        SUBNET_LOCAL: bool = byte(118)[3];
        ACK_TIME: u8 = byte(119)[7:3];
        ADDRESSES: Addresses = bytes(164);
        DATA: [u8; 56] = bytes(200);
    }

    pub struct Mra[MAD_SIZE, Big] {
        ANSWERED: Answered = byte(32)[7:6];
        TIME: u8 = byte(33)[7:3];
    }

    pub struct Rej[MAD_SIZE, Big] {
        ANSWERED: Answered = byte(32)[7:6];
        DETAIL_BYTES: u8 = byte(33)[7:1];
        REASON: Reason = half(34);
        /// For a timeout, the sender's card.
        GUID: Guid = quad(36);
        /// For an MTU, one that would do.
        MTU: u8 = byte(36)[7:4];
        DATA: [u8; 148] = bytes(108);
    }

    pub struct Rep[MAD_SIZE, Big] {
        QPN: Qpn = word(36)[31:8];
        PSN: Psn = word(44)[31:8];
        READS_IN: u8 = byte(48);
        READS_OUT: u8 = byte(49);
        ACK_DELAY: u8 = byte(50)[7:3];
        FLOW_CONTROL: bool = byte(50)[0];
        RNR_RETRIES: u8 = byte(51)[7:5];
        HAS_SRQ: bool = byte(51)[4];
        GUID: Guid = quad(52);
        DATA: [u8; 196] = bytes(60);
    }

    pub struct Dreq[MAD_SIZE, Big] {
        RECEIVER_QPN: Qpn = word(32)[31:8];
    }

    pub struct SidrReq[MAD_SIZE, Big] {
        PKEY: u16 = half(28);
        SERVICE: u64 = quad(32);
        ADDRESSES: Addresses = bytes(40);
        DATA: [u8; 180] = bytes(76);
    }

    /// Its `SENDER` is that of the request.
    pub struct SidrRep[MAD_SIZE, Big] {
        VERDICT: Verdict = byte(28);
        QPN: Qpn = word(32)[31:8];
        SERVICE: u64 = quad(36);
        QKEY: u32 = word(44);
        DATA: [u8; 136] = bytes(120);
    }

    /// The start of a request's private data.
    pub struct Addresses[ADDRESS_HEADER_BYTES, Big] {
        /// Zero.
        VERSION: u8 = byte(0);
        /// 4 or 6. Linux takes any other for a request by GID (`cma_save_ip_info`).
        IP_VERSION: u8 = byte(1)[7:4];
        SOURCE_PORT: u16 = half(2);
        /// An IPv4 address follows twelve zeros.
        SOURCE: Gid = bytes(4);
        DESTINATION: Gid = bytes(20);
    }

    pub struct PathRecord[MAD_SIZE, Big] {
        /// Which of the fields a query has set.
        COMPONENTS: u64 = quad(48);
        SERVICE: u64 = quad(56);
        DESTINATION: Gid = bytes(64);
        SOURCE: Gid = bytes(80);
        DESTINATION_LID: Lid = half(96);
        SOURCE_LID: Lid = half(98);
        FLOW_LABEL: u32 = word(100)[27:8];
        HOP_LIMIT: u8 = byte(103);
        TRAFFIC_CLASS: u8 = byte(104);
        REVERSIBLE: bool = byte(105)[7];
        PATHS: u8 = byte(105)[6:0];
        PKEY: u16 = half(106);
        SERVICE_LEVEL: u8 = byte(109)[3:0];
        MTU: u8 = byte(110)[5:0];
        RATE: u8 = byte(111)[5:0];
    }

    pub struct MemberRecord[MAD_SIZE, Big] {
        COMPONENTS: u64 = quad(48);
        GROUP: Gid = bytes(56);
        MEMBER: Gid = bytes(72);
        QKEY: u32 = word(88);
        LID: Lid = half(92);
        TRAFFIC_CLASS: u8 = byte(95);
        PKEY: u16 = half(96);
        SERVICE_LEVEL: u8 = word(100)[31:28];
        FLOW_LABEL: u32 = word(100)[27:8];
        HOP_LIMIT: u8 = byte(103);
        IS_FULL_MEMBER: bool = byte(104)[0];
    }
}

impl PathRecord {
    /// The service, both GIDs, reversibility, the number of paths and the P_Key.
    pub const QUERY: u64 = 0b11_1000_0000_1111;
}

impl MemberRecord {
    /// Both GIDs and the sort of membership.
    pub const LEAVE: u64 = 1 << 16 | 0b11;
    /// Those, and what creates the group if need be: its Q_Key, traffic class, P_Key, SL and flow label.
    pub const JOIN: u64 = Self::LEAVE | 0b11_0000_1100_0100;
}

impl Head {
    fn of(class: Class, method: Method, kind: Kind, transaction: u64) -> Self {
        Self::ZERO
            .with(Self::BASE_VERSION, 1)
            .with(Self::CLASS, class)
            .with(Self::VERSION, VERSION)
            .with(Self::METHOD, method)
            .with(Self::TRANSACTION, transaction)
            .with(Self::KIND, kind)
    }

    /// A message from one ID to another.
    pub fn message(kind: Kind, transaction: u64, [sender, receiver]: [u32; 2]) -> Bytes {
        let head = Self::of(Class::CONNECTION, Method::SEND, kind, transaction);
        head.with(Self::SENDER, sender).with(Self::RECEIVER, receiver).0
    }

    /// A query for the subnet administrator, whose answer will bring the ID back.
    pub fn query(method: Method, kind: Kind, id: u32) -> Bytes {
        Self::of(Class::ADMINISTRATION, method, kind, id.into()).0
    }

    /// The answer to this message, from that ID.
    pub fn answer(&self, kind: Kind, sender: u32) -> Bytes {
        Self::message(kind, self.get(Self::TRANSACTION), [sender, self.get(Self::SENDER)])
    }
}

impl Rej {
    pub fn new(head: Bytes, answered: Answered, reason: Reason) -> Self {
        Self(head).with(Self::ANSWERED, answered).with(Self::REASON, reason)
    }
}

impl SidrRep {
    /// The answer to that request.
    pub fn new(request: &Bytes, verdict: Verdict) -> Self {
        let (head, service) = (Head(*request), SidrReq(*request).get(SidrReq::SERVICE));
        let ids = [head.get(Head::SENDER), 0];
        Self(Head::message(Kind::SIDR_REP, head.get(Head::TRANSACTION), ids))
            .with(Self::VERDICT, verdict)
            .with(Self::SERVICE, service)
    }
}

impl Addresses {
    pub fn new(source: &Address, destination: &Address) -> Self {
        let (version, mask) = match destination {
            Address::Gid(..) => (0, u128::MAX),
            Address::Ip(address) if address.is_ipv4() => (4, u32::MAX.into()),
            Address::Ip(_) => (6, u128::MAX),
        };
        let field = |it: &Address| Gid((u128::from_be_bytes(it.gid().0) & mask).to_be_bytes());
        Self::ZERO
            .with(Self::IP_VERSION, version)
            .with(Self::SOURCE_PORT, source.port())
            .with(Self::SOURCE, field(source))
            .with(Self::DESTINATION, field(destination))
    }

    /// The IP addresses of the sender and of the service with that port, if it has them.
    pub fn ip(&self, port: u16) -> Option<[Address; 2]> {
        let address = |field, port| {
            let Gid(bytes @ [.., a, b, c, d]) = self.get(field);
            match (self.get(Self::VERSION), self.get(Self::IP_VERSION)) {
                (0, 4) => Some(Address::Ip(([a, b, c, d], port).into())),
                (0, 6) => Some(Address::Ip((bytes, port).into())),
                _ => None,
            }
        };
        Some([
            address(Self::SOURCE, self.get(Self::SOURCE_PORT))?,
            address(Self::DESTINATION, port)?,
        ])
    }
}

/// Private data, with zeros after it.
pub fn padded<const N: usize>(data: &[u8]) -> [u8; N] {
    core::array::from_fn(|index| data.get(index).copied().unwrap_or(0))
}
