//! The attributes that all Mellanox families' queue pair contexts hold alike, though in other places.

use super::layout::{self, MigrationState, OptionalMask as Mask};
use super::states::{self, log_depth};
use crate::backend::{Service, Transition};
use crate::layout::{Field, Layout, Place, Value};
use crate::{
    Access, AlternatePath, Gid, Lid, Mtu, Path, Psn, QpAttributes, QpState, Qpn, Result, Route,
};

#[inline]
fn get<L: Layout, T: Value>(layout: &L, field: Field<L, T>) -> T {
    T::read(layout.as_ref(), field.place(), L::ORDER)
}

#[inline(always)]
fn set<L: Layout, T: Value>(layout: &mut L, field: Field<L, T>, value: T) {
    value.write(layout.as_mut(), field.place(), L::ORDER);
}

/// Where a family's route `R` keeps each part of a path.
pub struct RouteFields<R> {
    pub lid: Field<R, Lid>,
    pub path_bits: Field<R, u8>,
    pub service_level: Field<R, u8>,
    pub has_grh: Field<R, bool>,
    pub gid: Field<R, Gid>,
    pub gid_index: Field<R, u8>,
    pub hop_limit: Field<R, u8>,
    pub traffic_class: Field<R, u8>,
    pub flow_label: Field<R, u32>,
    /// Its width differs between the families.
    pub pkey_index: Place,
    pub timeout: Field<R, u8>,
}

/// Where a family's context `C` keeps each attribute.
pub struct Fields<C, R> {
    pub state: Field<C, layout::QpState>,
    pub migration: Field<C, MigrationState>,
    pub mtu: Field<C, u8>,
    pub qkey: Field<C, u32>,
    pub remote_qpn: Field<C, Qpn>,
    pub send_psn: Field<C, Psn>,
    pub recv_psn: Field<C, Psn>,
    pub retries: Field<C, u8>,
    pub rnr_timer: Field<C, u8>,
    pub log_reads_out: Field<C, u8>,
    pub log_reads_in: Field<C, u8>,
    pub remote_read: Field<C, bool>,
    pub remote_write: Field<C, bool>,
    pub remote_atomic: Field<C, bool>,
    pub primary: Field<C, R>,
    pub alternate: Field<C, R>,
    pub route: RouteFields<R>,
}

/// The [`Fields`] of a family's two layouts, in which all families use the same names.
macro_rules! fields_of {
    ($context:ident, $route:ident) => {
        Fields {
            state: $context::STATE,
            migration: $context::MIGRATION,
            mtu: $context::MTU,
            qkey: $context::QKEY,
            remote_qpn: $context::REMOTE_QPN,
            send_psn: $context::SEND_PSN,
            recv_psn: $context::RECEIVE_PSN,
            retries: $context::RETRY_COUNT,
            rnr_timer: $context::RNR_TIMER,
            log_reads_out: $context::LOG_INITIATOR_DEPTH,
            log_reads_in: $context::LOG_RESPONDER_DEPTH,
            remote_read: $context::REMOTE_READ,
            remote_write: $context::REMOTE_WRITE,
            remote_atomic: $context::REMOTE_ATOMIC,
            primary: $context::PRIMARY_PATH,
            alternate: $context::ALTERNATE_PATH,
            route: RouteFields {
                lid: $route::DLID,
                path_bits: $route::PATH_BITS,
                service_level: $route::SL,
                has_grh: $route::HAS_GRH,
                gid: $route::DGID,
                gid_index: $route::GID_INDEX,
                hop_limit: $route::HOP_LIMIT,
                traffic_class: $route::TRAFFIC_CLASS,
                flow_label: $route::FLOW_LABEL,
                pkey_index: $route::PKEY_INDEX.place(),
                timeout: $route::ACK_TIMEOUT,
            },
        }
    };
}
pub(crate) use fields_of;

impl<R: Layout> RouteFields<R> {
    #[inline]
    fn write(&self, route: &mut R, path: &Path) {
        set(route, self.lid, path.lid);
        set(route, self.path_bits, path.path_bits);
        set(route, self.service_level, path.service_level);
        if let Some(global) = path.route {
            set(route, self.has_grh, true);
            set(route, self.gid, global.gid);
            set(route, self.gid_index, global.gid_index as u8);
            set(route, self.hop_limit, global.hop_limit);
            set(route, self.traffic_class, global.traffic_class);
            set(route, self.flow_label, global.flow_label);
        }
    }

    /// The path in a route, but for its rate.
    #[inline]
    pub fn read(&self, route: &R, port: u8) -> Path {
        let mut path = Path::new(port, get(route, self.lid));
        path.service_level = get(route, self.service_level);
        path.path_bits = get(route, self.path_bits);
        path.route = get(route, self.has_grh).then(|| Route {
            gid: get(route, self.gid),
            gid_index: get(route, self.gid_index).into(),
            hop_limit: get(route, self.hop_limit),
            traffic_class: get(route, self.traffic_class),
            flow_label: get(route, self.flow_label),
        });
        path
    }
}

impl<C: Layout, R: Layout + Value> Fields<C, R> {
    /// Writes what a step changes. The two `routes` already hold their ports and rates.
    #[inline]
    pub fn write(&self, context: &mut C, mask: &mut Mask, routes: [R; 2], step: &Transition<'_>) {
        let (changes, [mut primary, mut alternate]) = (step.changes, routes);
        macro_rules! optional {
            ($($value:expr => $place:expr, $field:expr, $bit:ident;)*) => {$(
                if let Some(value) = $value {
                    set($place, $field, value);
                    mask.set(Mask::$bit, true);
                }
            )*};
        }
        set(context, self.state, states::encode(step.to));
        set(context, self.migration, MigrationState::MIGRATED);
        let access = states::remote_access(step);
        let allows = |right| access.map(|access| access.contains(right));
        optional! {
            changes.migration.map(states::encode_migration) => context, self.migration, MIGRATION;
            changes.qkey => context, self.qkey, QKEY;
            changes.retries => context, self.retries, RETRY_COUNT;
            changes.rnr_timer => context, self.rnr_timer, RNR_TIMER;
            changes.reads_out.map(log_depth) => context, self.log_reads_out, INITIATOR_DEPTH;
            changes.reads_in.map(log_depth) => context, self.log_reads_in, RESPONDER_DEPTH;
            allows(Access::REMOTE_READ) => context, self.remote_read, REMOTE_READ;
            allows(Access::REMOTE_WRITE) => context, self.remote_write, REMOTE_WRITE;
            allows(Access::REMOTE_ATOMIC) => context, self.remote_atomic, REMOTE_ATOMIC;
            changes.timeout => &mut primary, self.route.timeout, ACK_TIMEOUT;
        }
        if let Some(index) = changes.pkey_index {
            index.write(primary.as_mut(), self.route.pkey_index, R::ORDER);
            mask.set(Mask::PKEY_INDEX, true);
        }
        if let Some(mtu) = changes.mtu {
            set(context, self.mtu, mtu.code());
        }
        set(context, self.remote_qpn, changes.remote_qpn.unwrap_or_default());
        set(context, self.send_psn, changes.send_psn.unwrap_or_default());
        set(context, self.recv_psn, changes.recv_psn.unwrap_or_default());

        if let Some(path) = &changes.path {
            self.route.write(&mut primary, path);
            mask.set(Mask::PRIMARY_PATH, true);
        }
        if let Some(AlternatePath { path, pkey_index, timeout }) = &changes.alternate_path {
            self.route.write(&mut alternate, path);
            pkey_index.write(alternate.as_mut(), self.route.pkey_index, R::ORDER);
            set(&mut alternate, self.route.timeout, *timeout);
            mask.set(Mask::ALTERNATE_PATH, true);
        }
        set(context, self.primary, primary);
        set(context, self.alternate, alternate);
    }

    /// The state and attributes in a context, given its two `paths` and its `rnr_retries`. `port` is
    /// the one last set.
    #[inline]
    pub fn read(
        &self,
        context: &C,
        (service, port): (Service, u8),
        paths: [Path; 2],
        rnr_retries: u8,
    ) -> Result<(QpState, QpAttributes)> {
        let state = states::decode(get(context, self.state))?;
        let (primary, alternate) = (get(context, self.primary), get(context, self.alternate));
        let pkey_index = |route: &R| u16::read(route.as_ref(), self.route.pkey_index, R::ORDER);
        let [path, other] =
            paths.map(|path| Some(path).filter(|path| path.lid.0 != 0 || path.route.is_some()));
        let mut found = QpAttributes::new()
            // A migration may have changed it since.
            .port(path.map_or(port, |path| path.port))
            .pkey_index(pkey_index(&primary))
            .send_psn(get(context, self.send_psn));
        if service == Service::Datagram {
            return Ok((state, found.qkey(get(context, self.qkey))));
        }
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, get(context, self.remote_read));
        access.set(Access::REMOTE_WRITE, get(context, self.remote_write));
        access.set(Access::REMOTE_ATOMIC, get(context, self.remote_atomic));
        found.access = Some(access);
        found.path = path;
        found.mtu = Mtu::from_code(get(context, self.mtu));
        found.remote_qpn = Some(get(context, self.remote_qpn));
        found.recv_psn = Some(get(context, self.recv_psn));
        found.migration = Some(states::decode_migration(get(context, self.migration)));
        found.alternate_path = other.map(|path| {
            AlternatePath::new(path, pkey_index(&alternate), get(&alternate, self.route.timeout))
        });
        if service != Service::Unreliable {
            found.reads_in = Some(1 << get(context, self.log_reads_in));
            found.reads_out = Some(1 << get(context, self.log_reads_out));
            found.rnr_timer = Some(get(context, self.rnr_timer));
            found.timeout = Some(get(&primary, self.route.timeout));
            found.retries = Some(get(context, self.retries));
            found.rnr_retries = Some(rnr_retries);
        }
        Ok((state, found))
    }
}
