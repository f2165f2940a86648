//! Joining and leaving multicast groups.

use core::net::Ipv6Addr;

use super::machine::{Entry, Io, Machine, Stage};
use super::messages::{Head, Kind, MemberRecord as Record};
use super::table::Index;
use crate::backend::manager::{GROUP_QKEY, Purpose};
use crate::connect::{Address, Refusal};
use crate::mad::Method;
use crate::{Gid, Path, Route};

/// The GID of the group with that address on InfiniBand. An IP group is in the partition and has
/// link-local scope, as in RFC 4391, but with the signature of Linux's `cma_set_mgid`.
pub fn infiniband_gid(address: &Address, pkey: u16) -> Gid {
    let bits = Ipv6Addr::from(address.gid()).to_bits();
    let (signature, group_bits): (u128, _) = match address {
        Address::Gid(gid, _) => return *gid,
        Address::Ip(it) if it.is_ipv4() => (0x4001, 28),
        // The subnet administrator has assigned it.
        Address::Ip(_) if bits >> 96 & 0xfff0_ffff == 0xff10_a01b => return address.gid(),
        Address::Ip(_) => (0x6001, 80),
    };
    let prefix = (0xff12 << 16 | signature) << 16 | u128::from(pkey | 0x8000);
    Ipv6Addr::from_bits(prefix << 80 | bits & ((1 << group_bits) - 1)).into()
}

fn group_of(entry: &Entry) -> Option<(u8, Gid)> {
    (entry.purpose == Purpose::Group)
        .then(|| (entry.to.port, Record(entry.message).get(Record::GROUP)))
}

impl Machine {
    /// Another entry in that stage for the same group and port. The administrator knows only ports.
    fn fellow(&self, index: Index, stages: &[Stage]) -> Option<Index> {
        let group = group_of(&self.table[index]);
        let is_fellow = |it: &Entry| stages.contains(&it.stage) && group_of(it) == group;
        self.table.indices().find(|&it| it != index && self.table.get(it).is_some_and(is_fellow))
    }

    pub fn join(&mut self, io: &Io<'_>, index: Index, group: Gid) {
        let entry = &self.table[index];
        let record = Record(Head::query(Method::SET, Kind::MEMBER_RECORD, self.table.id(index)))
            .with(Record::COMPONENTS, Record::JOIN)
            .with(Record::GROUP, group)
            .with(Record::MEMBER, entry.origin.gid)
            .with(Record::QKEY, GROUP_QKEY)
            .with(Record::PKEY, entry.origin.pkey)
            .with(Record::IS_FULL_MEMBER, true);
        if entry.origin.is_ethernet {
            return self.attach(io, index, entry.to, group);
        }
        self.ask(index, Stage::Asking, record.0);
        // A request to leave that is sent again would undo this one.
        while let Some(leaving) = self.fellow(index, &[Stage::Closing]) {
            self.forget(leaving);
        }
    }

    /// Takes the subnet administrator's answer to a request to join.
    pub fn on_joined(&mut self, io: &Io<'_>, index: Index, record: &Record) {
        if Head(record.0).get(Head::STATUS) != 0 {
            return self.fail(io, index, Refusal::NoRoute);
        }
        let entry = &self.table[index];
        let group = Record(entry.message).get(Record::GROUP);
        let route = Route {
            hop_limit: record.get(Record::HOP_LIMIT),
            traffic_class: record.get(Record::TRAFFIC_CLASS),
            flow_label: record.get(Record::FLOW_LABEL),
            ..Route::new(group, entry.origin.gid_index.unwrap_or(0))
        };
        let mut path = Path::new(entry.to.port, record.get(Record::LID)).route(route);
        path.service_level = record.get(Record::SERVICE_LEVEL);
        self.attach(io, index, path, group);
    }

    fn attach(&mut self, io: &Io<'_>, index: Index, path: Path, group: Gid) {
        let entry = &mut self.table[index];
        entry.peer.path = path;
        entry.failure = entry.qp.as_ref().and_then(|it| it.attach(group, path.lid).err());
        // Even after a failure the port is a member, until the entry is released.
        self.open(io, index);
    }

    pub fn leave(&mut self, index: Index) {
        let entry = &self.table[index];
        if let (Ok(_), Stage::Open, Some(qp), Path { route: Some(route), lid, .. }) =
            (entry.progress(), entry.stage, &entry.qp, entry.peer.path)
        {
            qp.detach(route.gid, lid);
        }
        let members = [Stage::Asking, Stage::Open];
        let is_member = !entry.origin.is_ethernet && members.contains(&entry.stage);
        if is_member && self.fellow(index, &members).is_none() {
            let record = Record(entry.message).with(Record::COMPONENTS, Record::LEAVE);
            self.ask(index, Stage::Closing, Head(record.0).with(Head::METHOD, Method::DELETE).0);
        }
    }
}
