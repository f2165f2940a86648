//! What the kernel says of a device, a port and an event, in the verbs' own terms.

use std::net::Ipv6Addr;

use bareverbs::{
    CardClock, Cqn, DeviceInfo, Event, Family, Features, Gid, GidEntry, GidKind, Guid, Lid,
    LinkLayer, Mtu, PortEvent, PortInfo, PortState, QpEvent, Qpn, Srqn,
};

use super::verbs::{AsyncEvent, DeviceReply, DeviceReplyEx, PortReply};

impl DeviceReply {
    /// Features that the kernel has no flag for are left to the family.
    pub fn decode(&self, family: Family, completion_vectors: u32) -> DeviceInfo {
        const FLAGS: [(u32, Features); 5] = [
            (1 << 4, Features::PATH_MIGRATION),
            (1 << 17, Features::WINDOWS_TYPE_1),
            (1 << 20, Features::XRC),
            (1 << 21, Features::INVALIDATE),
            (1 << 23 | 1 << 24, Features::WINDOWS_TYPE_2),
        ];
        let mut info = DeviceInfo::blank(family);
        info.vendor_id = self.vendor_id;
        info.part_id = self.vendor_part_id;
        info.hardware_version = self.hw_ver;
        info.firmware_version = [32, 16, 0].map(|shift| (self.fw_ver >> shift) as u16);
        info.node_guid = Guid(u64::from_be_bytes(self.node_guid));
        info.system_guid = Guid(u64::from_be_bytes(self.sys_image_guid));
        info.ports = self.phys_port_cnt;
        for (flags, feature) in FLAGS {
            info.features.set(feature, self.device_cap_flags & flags != 0);
        }
        info.features.set(Features::ATOMICS, self.atomic_cap != 0);
        info.features.set(Features::SHARED_RECEIVE, self.max_srq != 0);
        info.features.set(Features::MULTICAST, self.max_mcast_grp != 0);

        let limits = &mut info.limits;
        limits.pds = self.max_pd;
        limits.regions = self.max_mr;
        limits.region_bytes = self.max_mr_size;
        limits.cqs = self.max_cq;
        limits.cq_capacity = self.max_cqe;
        limits.completion_vectors = completion_vectors;
        limits.qps = self.max_qp;
        limits.queue_depth = self.max_qp_wr;
        limits.send_sges = self.max_sge;
        limits.recv_sges = self.max_sge;
        limits.reads_out = self.max_qp_init_rd_atom.try_into().unwrap_or(u8::MAX);
        limits.reads_in = self.max_qp_rd_atom.try_into().unwrap_or(u8::MAX);
        limits.srqs = self.max_srq;
        limits.srq_depth = self.max_srq_wr;
        limits.srq_sges = self.max_srq_sge;
        limits.multicast_groups = self.max_mcast_grp;
        limits.group_members = self.max_mcast_qp_attach;
        info
    }
}

impl DeviceReplyEx {
    pub fn clock(&self) -> Option<CardClock> {
        CardClock::new(self.hca_core_clock.try_into().ok()?, self.timestamp_mask.count_ones() as u8)
    }

    /// Whether the card can tell the kernel of a page that is missing.
    pub fn has_page_faults(&self) -> bool {
        const SUPPORTED: u64 = 1;
        self.odp_caps.general_caps & SUPPORTED != 0
    }

    /// Whether a reliable connection can send, receive, write and read with pages that are missing.
    pub fn pages_on_demand(&self) -> bool {
        const TRANSFERS: u32 = 0b1111;
        let [reliable, ..] = self.odp_caps.per_transport_caps;
        self.has_page_faults() && reliable & TRANSFERS == TRANSFERS
    }
}

impl PortReply {
    pub fn decode(&self) -> PortInfo {
        const ETHERNET: u8 = 2;
        const GRH_REQUIRED: u8 = 1;
        /// No command can name a later entry, so a longer table is cut here.
        const USABLE_GIDS: u32 = 256;
        let ethernet = self.link_layer == ETHERNET;
        let mut port =
            PortInfo::blank(if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand });
        port.state = PortState::from_code(self.state);
        port.max_mtu = Mtu::from_code(self.max_mtu).unwrap_or(port.max_mtu);
        port.active_mtu = Mtu::from_code(self.active_mtu).unwrap_or(port.active_mtu);
        port.lid = Lid(self.lid);
        port.lmc = self.lmc;
        port.sm_lid = Lid(self.sm_lid);
        port.sm_service_level = self.sm_sl;
        port.set_link(self.active_width, self.active_speed.into());
        port.needs_route = !ethernet && self.flags & GRH_REQUIRED != 0;
        port.capabilities = self.port_cap_flags;
        port.max_message_bytes = self.max_msg_sz;
        port.gids = self.gid_tbl_len.min(USABLE_GIDS) as u16;
        port.pkeys = self.pkey_tbl_len;
        port
    }
}

/// Reads a GID table's entry from sysfs's text for it and for its type. A hole is `None`.
pub fn gid_entry(index: u16, gid: &str, kind: &str, link_layer: LinkLayer) -> Option<GidEntry> {
    let gid = Gid::from(gid.parse::<Ipv6Addr>().ok()?);
    let kind = match link_layer {
        LinkLayer::InfiniBand => GidKind::InfiniBand,
        _ if kind == "RoCE v2" => GidKind::RoceV2,
        _ => GidKind::RoceV1,
    };
    // An unused InfiniBand entry still has the subnet's prefix.
    let telling = if kind == GidKind::InfiniBand { &gid.0[8..] } else { &gid.0[..] };
    telling.iter().any(|&byte| byte != 0).then(|| GidEntry::new(index, gid, kind))
}

impl AsyncEvent {
    /// The event, unless it is of an unknown kind or `number` no longer knows its queue.
    pub fn decode(&self, number: impl Fn(u64) -> Option<u32>) -> Option<Event> {
        let queue = || number(self.element);
        let qp = |event| queue().map(|qpn| Event::Qp(Qpn(qpn), event));
        let port = |event| Some(Event::Port(self.element as u8, event));
        // In the order of `ib_event_type`.
        match self.event_type {
            0 => queue().map(Cqn).map(Event::CqError),
            1 => qp(QpEvent::Fatal),
            2 => qp(QpEvent::InvalidRequest),
            3 => qp(QpEvent::AccessViolation),
            4 => qp(QpEvent::Established),
            5 => qp(QpEvent::Drained),
            6 => qp(QpEvent::PathMigrated),
            7 => qp(QpEvent::MigrationFailed),
            8 => Some(Event::DeviceFatal),
            9 => port(PortEvent::Active),
            10 => port(PortEvent::Down),
            11 => port(PortEvent::LidChanged),
            12 => port(PortEvent::PkeysChanged),
            13 => port(PortEvent::SmChanged),
            14 => queue().map(Srqn).map(Event::SrqError),
            15 => queue().map(Srqn).map(Event::SrqLimit),
            16 => qp(QpEvent::LastReceive),
            17 => port(PortEvent::Reregister),
            18 => port(PortEvent::GidsChanged),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_for_a_queue_that_is_gone_or_of_an_unknown_kind_is_dropped() {
        let decode = |element, event_type| {
            AsyncEvent { element, event_type, reserved: 0 }
                .decode(|token| (token == 1).then_some(0x48))
        };
        assert_eq!(decode(1, 16), Some(Event::Qp(Qpn(0x48), QpEvent::LastReceive)));
        assert_eq!(decode(2, 16), None);
        assert_eq!(decode(2, 10), Some(Event::Port(2, PortEvent::Down)));
        assert_eq!(decode(1, 99), None);
    }

    #[test]
    fn a_bare_prefix_is_a_hole_on_infiniband_and_an_address_on_ethernet() {
        let gid = (0xfe80u128 << 112).to_be_bytes();
        let entry = |link| gid_entry(0, "fe80:0000:0000:0000:0000:0000:0000:0000", "RoCE v2", link);
        assert_eq!(entry(LinkLayer::InfiniBand), None);
        assert_eq!(entry(LinkLayer::Ethernet), Some(GidEntry::new(0, Gid(gid), GidKind::RoceV2)));
    }
}
