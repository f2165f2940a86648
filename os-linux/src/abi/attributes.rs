//! Paths, rights and queue pair attributes, to and from the kernel's form.

use bareverbs::backend::{Service, Transition};
use bareverbs::{
    Access, AlternatePath, Error, Gid, Lid, Migration, Mtu, Path, Psn, QpAttributes, QpState, Qpn,
    Quantity, Result, Route,
};

use super::verbs::{AhPath, GlobalRoute, ModifyQp, QpPath, QpQueryReply};

/// The bits of `ib_qp_attr_mask`.
pub mod mask {
    pub const STATE: u32 = 1;
    pub const NOTIFY_DRAINED: u32 = 1 << 2;
    pub const ACCESS: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    pub const PATH: u32 = 1 << 7;
    pub const MTU: u32 = 1 << 8;
    pub const TIMEOUT: u32 = 1 << 9;
    pub const RETRIES: u32 = 1 << 10;
    pub const RNR_RETRIES: u32 = 1 << 11;
    pub const RECV_PSN: u32 = 1 << 12;
    pub const READS_OUT: u32 = 1 << 13;
    pub const ALTERNATE_PATH: u32 = 1 << 14;
    pub const RNR_TIMER: u32 = 1 << 15;
    pub const SEND_PSN: u32 = 1 << 16;
    pub const READS_IN: u32 = 1 << 17;
    pub const MIGRATION: u32 = 1 << 18;
    pub const REMOTE_QPN: u32 = 1 << 20;
}

/// Every attribute that a query can ask for.
pub const EVERYTHING: u32 = (mask::REMOTE_QPN << 1) - 1;

/// In the order of `ib_mig_state`.
const MIGRATIONS: [Migration; 3] = [Migration::Migrated, Migration::Rearm, Migration::Armed];

/// The transport's `ib_uverbs_qp_type`.
pub fn qp_type(service: Service) -> u8 {
    match service {
        Service::Reliable => 2,
        Service::Unreliable => 3,
        Service::Datagram => 4,
        Service::XrcSend => 9,
        Service::XrcReceive => 10,
    }
}

impl QpPath {
    pub fn encode(path: &Path) -> Result<Self> {
        let mut encoded = Self {
            dlid: path.lid.0,
            sl: path.service_level,
            src_path_bits: path.path_bits,
            static_rate: path.rate,
            port_num: path.port,
            ..Self::default()
        };
        if let Some(route) = path.route {
            // A GID table can be longer than this field can count.
            Quantity::GidIndex.at_most(route.gid_index, u8::MAX)?;
            encoded.is_global = 1;
            encoded.dgid = route.gid.0;
            encoded.sgid_index = route.gid_index as u8;
            encoded.hop_limit = route.hop_limit;
            encoded.traffic_class = route.traffic_class;
            encoded.flow_label = route.flow_label;
        }
        Ok(encoded)
    }

    fn decode(&self) -> Path {
        AhPath::from(*self).decode()
    }
}

impl AhPath {
    pub fn decode(&self) -> Path {
        let mut path = Path::new(self.port_num, Lid(self.dlid));
        path.service_level = self.sl;
        path.path_bits = self.src_path_bits;
        path.rate = self.static_rate;
        let mut route = Route::new(Gid(self.grh.dgid), self.grh.sgid_index.into());
        route.hop_limit = self.grh.hop_limit;
        route.traffic_class = self.grh.traffic_class;
        route.flow_label = self.grh.flow_label;
        path.route = (self.is_global != 0).then_some(route);
        path
    }
}

impl From<QpPath> for AhPath {
    fn from(path: QpPath) -> Self {
        let QpPath { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = path;
        let QpPath { dlid, sl, src_path_bits, static_rate, is_global, port_num, .. } = path;
        let grh =
            GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class, reserved: 0 };
        Self { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num, reserved: 0 }
    }
}

impl ModifyQp {
    pub fn encode(qp_handle: u32, step: &Transition<'_>) -> Result<Self> {
        /// The value to send, with its bit set if there is one.
        fn given<T: Default>(attr_mask: &mut u32, bit: u32, value: Option<T>) -> T {
            *attr_mask |= if value.is_some() { bit } else { 0 };
            value.unwrap_or_default()
        }

        let new = step.changes;
        let path = new.path.as_ref().map(QpPath::encode).transpose()?;
        let second = new.alternate_path;
        let second_path = second.map(|second| QpPath::encode(&second.path)).transpose()?;
        let set = &mut { mask::STATE };
        Ok(Self {
            qp_handle,
            qp_state: step.to as u8,
            port_num: given(set, mask::PORT, new.port),
            pkey_index: given(set, mask::PKEY_INDEX, new.pkey_index),
            qp_access_flags: given(set, mask::ACCESS, new.access.map(|access| access.bits())),
            qkey: given(set, mask::QKEY, new.qkey),
            dest: given(set, mask::PATH, path),
            path_mtu: given(set, mask::MTU, new.mtu.map(Mtu::code)),
            dest_qp_num: given(set, mask::REMOTE_QPN, new.remote_qpn).0,
            rq_psn: given(set, mask::RECV_PSN, new.recv_psn).0,
            sq_psn: given(set, mask::SEND_PSN, new.send_psn).0,
            max_dest_rd_atomic: given(set, mask::READS_IN, new.reads_in),
            max_rd_atomic: given(set, mask::READS_OUT, new.reads_out),
            min_rnr_timer: given(set, mask::RNR_TIMER, new.rnr_timer),
            timeout: given(set, mask::TIMEOUT, new.timeout),
            retry_cnt: given(set, mask::RETRIES, new.retries),
            rnr_retry: given(set, mask::RNR_RETRIES, new.rnr_retries),
            alt_dest: given(set, mask::ALTERNATE_PATH, second_path),
            alt_port_num: second.map_or(0, |second| second.path.port),
            alt_pkey_index: second.map_or(0, |second| second.pkey_index),
            alt_timeout: second.map_or(0, |second| second.timeout),
            path_mig_state: given(set, mask::MIGRATION, new.migration.map(|state| state as u8)),
            en_sqd_async_notify: given(set, mask::NOTIFY_DRAINED, new.notify_drained).into(),
            attr_mask: *set,
            ..Self::default()
        })
    }
}

impl QpQueryReply {
    pub fn decode(&self) -> Result<(QpState, QpAttributes)> {
        const PSN: u32 = 0xff_ffff;
        let unknown = Error::bad_card("a queue pair state", self.qp_state.into());
        let state = *QpState::ALL.get(usize::from(self.qp_state)).ok_or(unknown)?;
        let mut path = self.dest.decode();
        // `bnxt_re_query_qp` leaves the path's port at zero.
        path.port = if path.port == 0 { self.port_num.max(1) } else { path.port };
        let mut found = QpAttributes::new()
            .port(self.port_num)
            .pkey_index(self.pkey_index)
            .access(Access::from_bits_truncate(self.qp_access_flags))
            .qkey(self.qkey)
            .path(path)
            .remote_qpn(Qpn(self.dest_qp_num))
            .recv_psn(Psn(self.rq_psn & PSN))
            .send_psn(Psn(self.sq_psn & PSN))
            .reads_in(self.max_dest_rd_atomic)
            .reads_out(self.max_rd_atomic)
            .rnr_timer(self.min_rnr_timer)
            .timeout(self.timeout)
            .retries(self.retry_cnt)
            .rnr_retries(self.rnr_retry)
            .alternate_path(AlternatePath::new(
                self.alt_dest.decode(),
                self.alt_pkey_index,
                self.alt_timeout,
            ));
        found.mtu = Mtu::from_code(self.path_mtu);
        found.migration = MIGRATIONS.get(usize::from(self.path_mig_state)).copied();
        Ok((state, found))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(to: QpState, changes: &QpAttributes) -> Result<ModifyQp> {
        ModifyQp::encode(5, &Transition { from: QpState::Init, to, changes, all: changes })
    }

    #[test]
    fn a_step_names_exactly_the_attributes_that_it_sets() {
        let path = Path::new(2, Lid(9)).route(Route::new(Gid([3; 16]), 255));
        let changes = QpAttributes::new()
            .path(path)
            .mtu(Mtu::B1024)
            .remote_qpn(Qpn(0x12_3456))
            .recv_psn(Psn(0))
            .reads_in(0)
            .rnr_timer(12);
        let command = encode(QpState::ReadyToReceive, &changes).unwrap();
        // The mask that the verbs specification requires of an RC queue pair for this step.
        assert_eq!(command.attr_mask, 0x12_9181);
        assert_eq!((command.qp_state, command.path_mtu, command.dest_qp_num), (2, 3, 0x12_3456));
        assert_eq!(command.dest.decode(), path);
        assert_eq!(encode(QpState::Error, &QpAttributes::new()).unwrap().attr_mask, 1);
    }

    #[test]
    fn a_gid_index_that_the_command_cannot_hold_is_refused_not_cut() {
        let path = Path::new(1, Lid(0)).route(Route::new(Gid([3; 16]), 256));
        let refusal = Quantity::GidIndex.at_most(256u16, u8::MAX).unwrap_err();
        assert_eq!(encode(QpState::ReadyToReceive, &QpAttributes::new().path(path)), Err(refusal));
    }
}
