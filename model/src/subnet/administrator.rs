//! The built-in manager's subnet administrator: paths, and multicast groups (IBTA volume 1, chapter 15).

use alloc::vec::Vec;

use bareverbs::{Gid, Guid, Lid, Mtu, codes, layouts};

use super::PortSet;
use super::mad::{Mad, Method, RESPONSE_TIME, Refusal};
use crate::wire::{DEFAULT_PKEY, FIRST_MULTICAST_LID};

const VERSION: u8 = 2;
const MOST_GROUPS: usize = super::forwarding::MULTICAST_CAP as usize;
/// IP over InfiniBand's broadcast group and its Q_Key, which opensm also makes by itself.
const BROADCAST: (u128, u32) = (0xff12_401b_ffff_0000_0000_0000_ffff_ffff, 0x0b1b);
/// The selector which says that a figure is exact.
const EXACTLY: u8 = 0x80;
/// The code of 10 Gb/s, which every link has, and the life of a packet: 17 ms.
const RATE: u8 = 3;
const PACKET_LIFE: u8 = 12;

const NO_RESOURCES: Refusal = Refusal(0x100);
const INVALID: Refusal = Refusal(0x200);
const NO_RECORDS: Refusal = Refusal(0x300);
const TOO_FEW_COMPONENTS: Refusal = Refusal(0x600);

codes! {
    struct Kind(u16) {
        CLASS_PORT_INFO = 0x01;
        PATH = 0x35;
        MEMBER = 0x38;
    }
}

layouts! {
    struct Query[256, Big] {
        KIND: Kind = half(16);
        COMPONENTS: u64 = quad(48);
        INFO_BASE_VERSION: u8 = byte(56);
        INFO_CLASS_VERSION: u8 = byte(57);
        INFO_RESPONSE_TIME: u8 = byte(63)[4:0];
        PATH: PathRecord = bytes(56);
        MEMBER: MemberRecord = bytes(56);
    }

    struct PathRecord[64, Big] {
        SERVICE: u64 = quad(0);
        DESTINATION: Gid = bytes(8);
        SOURCE: Gid = bytes(24);
        DESTINATION_LID: Lid = half(40);
        SOURCE_LID: Lid = half(42);
        REVERSIBLE: bool = byte(49)[7];
        PKEY: u16 = half(50);
        MTU: u8 = byte(54);
        RATE: u8 = byte(55);
        PACKET_LIFE: u8 = byte(56);
    }

    struct MemberRecord[52, Big] {
        GROUP: Gid = bytes(0);
        MEMBER: Gid = bytes(16);
        QKEY: u32 = word(32);
        LID: Lid = half(36);
        MTU: u8 = byte(38);
        PKEY: u16 = half(40);
        RATE: u8 = byte(42);
        PACKET_LIFE: u8 = byte(43);
        SCOPE: u8 = byte(48)[7:4];
    }
}

/// The components of a path query that are its two GIDs.
const PATH_GIDS: u64 = 0b1100;
/// Those that name a member: both GIDs, and the sort of membership. The next is the Q_Key.
const MEMBERSHIP: u64 = 1 << 16 | 0b11;
const HAS_QKEY: u64 = 0b100;

#[derive(Debug)]
struct Group {
    gid: Gid,
    qkey: u32,
    members: PortSet,
}

/// A port whose link is up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    /// The switch's port that leads to it.
    pub number: u8,
    pub lid: Lid,
    pub guid: Guid,
    pub mtu: Mtu,
}

#[derive(Debug, Default)]
pub(super) struct Administrator {
    ports: Vec<Member>,
    /// Each process of a shared fabric has an administrator, and so they agree.
    pub has_one_group_lid: bool,
    /// In the order of their LIDs. The place of one with no members is free.
    groups: Vec<Group>,
}

impl Administrator {
    pub(super) fn add_port(&mut self, port: Member) {
        self.ports.retain(|it| it.lid != port.lid);
        self.ports.push(port);
    }

    pub(super) fn remove_port(&mut self, number: u8) {
        self.ports.retain(|port| port.number != number);
        self.groups.iter_mut().for_each(|group| group.members = group.members.without(number));
    }

    /// Turns a query into its answer. An answer gets none.
    pub(super) fn answer(&mut self, mad: &mut Mad) -> Option<()> {
        const ANSWER: u8 = 0x80;
        let (method, mut query) = (mad.get(Mad::METHOD), Query(mad.0));
        (method.0 & ANSWER == 0).then_some(())?;
        let outcome = match (method, query.get(Query::KIND)) {
            _ if mad.get(Mad::CLASS_VERSION) != VERSION => Err(Refusal::BAD_VERSION),
            (Method::GET, Kind::CLASS_PORT_INFO) => {
                query.set(Query::INFO_BASE_VERSION, 1);
                query.set(Query::INFO_CLASS_VERSION, VERSION);
                query.set(Query::INFO_RESPONSE_TIME, RESPONSE_TIME);
                Ok(())
            }
            (Method::GET, Kind::PATH) => self.path(&query).map(|it| query.set(Query::PATH, it)),
            (Method::SET | Method::DELETE, Kind::MEMBER) => {
                self.member(&query, method == Method::SET).map(|it| query.set(Query::MEMBER, it))
            }
            _ => Err(Refusal::UNSUPPORTED),
        };
        let answered = if method == Method::SET { Method::GET } else { method };
        *mad = Mad(query.0)
            .with(Mad::METHOD, Method(answered.0 | ANSWER))
            .with(Mad::STATUS, outcome.err().map_or(0, |refusal| refusal.0));
        Some(())
    }

    /// The port with that GID, whose prefix is always the link-local one.
    fn port(&self, gid: Gid) -> Option<Member> {
        let is_its = |guid: Guid| 0xfe80 << 112 | u128::from(guid.0) == u128::from_be_bytes(gid.0);
        self.ports.iter().find(|port| is_its(port.guid)).copied()
    }

    fn path(&self, query: &Query) -> Result<PathRecord, Refusal> {
        use PathRecord as R;
        if query.get(Query::COMPONENTS) & PATH_GIDS != PATH_GIDS {
            return Err(TOO_FEW_COMPONENTS);
        }
        let asked = query.get(Query::PATH);
        let [to, from] = [R::DESTINATION, R::SOURCE].map(|field| self.port(asked.get(field)));
        let (to, from) = to.zip(from).ok_or(NO_RECORDS)?;
        Ok(R::ZERO
            .with(R::SERVICE, asked.get(R::SERVICE))
            .with(R::DESTINATION, asked.get(R::DESTINATION))
            .with(R::SOURCE, asked.get(R::SOURCE))
            .with(R::DESTINATION_LID, to.lid)
            .with(R::SOURCE_LID, from.lid)
            .with(R::REVERSIBLE, true)
            .with(R::PKEY, DEFAULT_PKEY)
            .with(R::MTU, EXACTLY | to.mtu.min(from.mtu).code())
            .with(R::RATE, EXACTLY | RATE)
            .with(R::PACKET_LIFE, EXACTLY | PACKET_LIFE))
    }

    fn member(&mut self, query: &Query, joins: bool) -> Result<MemberRecord, Refusal> {
        use MemberRecord as R;
        let (components, asked) = (query.get(Query::COMPONENTS), query.get(Query::MEMBER));
        let (gid, qkey) =
            (asked.get(R::GROUP), (components & HAS_QKEY != 0).then(|| asked.get(R::QKEY)));
        if components & MEMBERSHIP != MEMBERSHIP {
            return Err(TOO_FEW_COMPONENTS);
        }
        let Member { number: port, .. } =
            self.port(asked.get(R::MEMBER)).filter(|_| gid.0[0] == 0xff).ok_or(INVALID)?;
        let is_live = |group: &Group| group.members != PortSet::default();
        let index = match self.groups.iter().position(|it| it.gid == gid && is_live(it)) {
            Some(index) => index,
            None if !joins => return Err(INVALID),
            None => {
                let given = (u128::from_be_bytes(gid.0) == BROADCAST.0).then_some(BROADCAST.1);
                let qkey = given.or(qkey).ok_or(TOO_FEW_COMPONENTS)?;
                let group = Group { gid, qkey, members: PortSet::default() };
                let index =
                    self.groups.iter().position(|it| !is_live(it)).unwrap_or(self.groups.len());
                match self.groups.get_mut(index) {
                    Some(free) => *free = group,
                    None if index == MOST_GROUPS => return Err(NO_RESOURCES),
                    None => self.groups.push(group),
                }
                index
            }
        };
        let group = &mut self.groups[index];
        if joins && qkey.is_some_and(|qkey| qkey != group.qkey) {
            return Err(INVALID);
        }
        group.members = if joins { group.members.with(port) } else { group.members.without(port) };
        Ok(asked
            .with(R::QKEY, group.qkey)
            .with(
                R::LID,
                Lid(FIRST_MULTICAST_LID.0 + if self.has_one_group_lid { 0 } else { index as u16 }),
            )
            .with(R::MTU, EXACTLY | Mtu::B2048.code())
            .with(R::PKEY, DEFAULT_PKEY)
            .with(R::RATE, EXACTLY | RATE)
            .with(R::PACKET_LIFE, EXACTLY | PACKET_LIFE)
            .with(R::SCOPE, gid.0[1] & 0xf))
    }
}
