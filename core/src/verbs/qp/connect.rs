//! Connecting in one call.

mod endpoint;
#[cfg(feature = "serde")]
mod serialize;

pub use endpoint::Endpoint;

use super::transitions;
use crate::backend::Service;
use crate::{
    Attribute, Connected, Error, Gid, GidEntry, GidKind, Lid, Mtu, Path, PortInfo, QpAttributes,
    QpControl, QpState, Result, RoceVersions, Route, Transport,
};

/// The most reads and atomics that a connection has in flight, unless told otherwise.
const READS: u8 = 16;
/// 0.64 ms before a send is tried again on a peer that had no receive.
const RNR_TIMER: u8 = 12;
/// 67 ms for an acknowledgement.
const TIMEOUT: u8 = 14;
/// The most retries. For a peer that has no receive, it means no limit.
const RETRIES: u8 = 7;

impl<T: Transport> QpControl<T> {
    /// The queue pair's address, as the table's entries for its latest and its earliest RoCE
    /// version. They are the same if there is no choice.
    ///
    /// A default is chosen once, because peers are told of it. If the port has lost it since, another
    /// is chosen only if it `may_move`.
    fn local_gids(&self, port: &PortInfo, may_move: bool) -> Result<[GidEntry; 2]> {
        let machine = self.machine();
        let (home, device) = (&machine.home, self.device());
        if home.gid_index.is_some() || !port.is_roce() {
            return device.require_gid(home.port, home.gid_index.unwrap_or(0)).map(|it| [it; 2]);
        }
        let chosen = machine.cached().gid;
        let is_chosen = |it: &GidEntry| chosen.is_none_or(|gid| it.gid == gid);
        let latest = match device.best_gid(home.port, port, &is_chosen)? {
            Some(entry) => entry,
            None if may_move || chosen.is_none() => device.routable_gid(home.port)?,
            None => {
                return Err(Error::Invalid(
                    "the port no longer has the GID of this queue pair's endpoint; trade endpoints again",
                ));
            }
        };
        machine.cached().gid = Some(latest.gid);
        let is_twin = |it: &GidEntry| it.gid == latest.gid && it.kind == GidKind::RoceV1;
        Ok([latest, device.best_gid(home.port, port, &is_twin)?.unwrap_or(latest)])
    }

    /// What a peer needs to know to reach this queue pair. Its port must be active. A reset
    /// changes it, so that stale packets are not taken for new ones.
    ///
    /// A queue pair with no GID index keeps the GID that it first chose until it is reset, or the
    /// port loses that address.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let machine = self.machine();
        let port = self.device().port(machine.home.port)?;
        port.require_active(machine.home.port)?;
        let [latest, earliest] = self.local_gids(&port, true)?;
        Ok(Endpoint {
            mtu: port.active_mtu,
            reads: self.device().info().limits.reads_in.min(READS),
            mac: port.mac,
            roce: RoceVersions::of(latest.kind) | RoceVersions::of(earliest.kind),
            is_guessed: false,
            ..Endpoint::new(port.lid, latest.gid, self.qpn(), machine.cached().psn)
        })
    }

    /// The way from this queue pair's port to a peer's. It has a global route on Ethernet, where the port
    /// [needs one](PortInfo::needs_route), and where the queue pair was given a GID index. It uses the latest RoCE version that both have.
    pub fn path_to(&self, peer: &Endpoint) -> Result<Path> {
        let home = &self.machine().home;
        let port = self.device().port(home.port)?;
        port.require_active(home.port)?;
        let mut path = Path::new(home.port, peer.lid);
        let (ethernet, has_gid) = (port.is_roce(), peer.gid != Gid::default());
        if ethernet && !has_gid {
            return Err(Error::Invalid("a peer on Ethernet must give its GID"));
        }
        if !ethernet && peer.lid == Lid(0) {
            return Err(Error::Invalid("a peer on InfiniBand must give its LID"));
        }
        if has_gid && (ethernet || port.needs_route || home.gid_index.is_some()) {
            // A datagram's receiver answers to wherever it came from.
            let may_move = T::SERVICE == Service::Datagram;
            let [latest, earliest] = self.local_gids(&port, may_move)?;
            let local = if peer.roce == RoceVersions::V1 { earliest } else { latest };
            require_version(local, peer)?;
            path = path.route(Route::new(peer.gid, local.index));
        }
        path.mac = peer.mac.filter(|_| ethernet);
        Ok(path)
    }

    /// Goes on to ready-to-send. Each step takes what it needs from `all`, and whatever it can
    /// from `chosen`. Both are checked before either is taken.
    pub(super) fn start(&self, all: &mut QpAttributes, chosen: &QpAttributes) -> Result<()> {
        use QpState::{Init, ReadyToReceive, ReadyToSend, Reset};
        let machine = self.machine();
        all.send_psn = Some(machine.cached().psn);
        all.update(chosen);
        let rule = |from, to| transitions::rule(machine.service, from, to).unwrap_or_default();
        let ((first_needs, first_takes), (second_needs, _)) =
            (rule(Init, ReadyToReceive), rule(ReadyToReceive, ReadyToSend));
        let first = first_needs | first_takes & chosen.given();
        let steps = [
            (Init, ReadyToReceive, first),
            (ReadyToReceive, ReadyToSend, second_needs | chosen.given() & !first),
        ];
        let each_step = |act: &dyn Fn(QpState, QpState, &QpAttributes) -> Result<()>| {
            steps.iter().try_for_each(|&(from, to, set)| {
                let mut changes = QpAttributes::new();
                changes.copy(all, set);
                act(from, to, &changes)
            })
        };
        each_step(&|from, to, changes| {
            transitions::check(self.device().info(), machine.service, (from, to), changes)
        })?;
        let state = machine.cached().state;
        match state {
            Reset => self.init()?,
            Init => {}
            state => return Err(Error::WrongState(state)),
        }
        each_step(&|_, to, changes| self.modify(to, changes))
    }
}

impl<T: Connected> QpControl<T> {
    /// Connects to a peer, and makes the queue pair ready to send and receive.
    ///
    /// It uses the smaller of the two MTUs and up to 16 reads in flight. A packet is sent eight
    /// times, 67 ms apart, before the peer counts as gone. A peer that has no receive is tried for ever.
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        self.connect_with(peer, &QpAttributes::new())
    }

    /// Connects as [`connect`](Self::connect) does, but with the attributes in `chosen`.
    ///
    /// An MTU, a number of outstanding reads or a RoCE version that `peer` does not offer is refused.
    pub fn connect_with(&self, peer: &Endpoint, chosen: &QpAttributes) -> Result<()> {
        let (device, number) = (self.device(), self.machine().home.port);
        let (limits, port) = (&device.info().limits, device.port(number)?);
        let mtu = port.active_mtu;
        if let Some(asked) = chosen.mtu {
            if asked > mtu {
                // A port that is not active has no MTU to speak of.
                port.require_active(number)?;
            }
            within(Attribute::Mtu, asked.bytes(), mtu.bytes(), peer.stated_mtu().map(Mtu::bytes))?;
        }
        if let Some(asked) = chosen.reads_out {
            let theirs = peer.stated_reads().map(u32::from);
            within(Attribute::ReadsOut, asked.into(), limits.reads_out.into(), theirs)?;
        }
        if let Some(Path { port, route: Some(route), .. }) = chosen.path
            && route.gid == peer.gid
        {
            require_version(device.require_gid(port, route.gid_index)?, peer)?;
        }
        let defaults = &mut QpAttributes::new();
        defaults.path = Some(chosen.path.map_or_else(|| self.path_to(peer), Ok)?);
        defaults.mtu = Some(mtu.min(peer.mtu));
        (defaults.remote_qpn, defaults.recv_psn) = (Some(peer.qpn), Some(peer.psn));
        defaults.reads_in = Some(limits.reads_in.min(READS));
        defaults.reads_out = Some(limits.reads_out.min(peer.reads));
        (defaults.rnr_timer, defaults.timeout) = (Some(RNR_TIMER), Some(TIMEOUT));
        (defaults.retries, defaults.rnr_retries) = (Some(RETRIES), Some(RETRIES));
        self.start(defaults, chosen)
    }
}

/// Refuses a choice that is past our limit or the peer's, and names the lower of the two.
fn within(attribute: Attribute, asked: u32, ours: u32, theirs: Option<u32>) -> Result<()> {
    match theirs {
        Some(limit) if limit < ours && asked > limit => {
            Err(Error::BeyondPeer { attribute, asked, limit })
        }
        _ if asked > ours => Err(Error::AttributeTooLarge { attribute, asked, limit: ours }),
        _ => Ok(()),
    }
}

/// Refuses a local GID whose RoCE version the peer lacks.
fn require_version(local: GidEntry, peer: &Endpoint) -> Result<()> {
    match (local.kind, peer.roce) {
        (GidKind::RoceV1, RoceVersions::V2) => Err(Error::Invalid(
            "the peer's GID is RoCE v2 and ours is v1; choose GIDs of one version",
        )),
        (GidKind::RoceV2, RoceVersions::V1) => Err(Error::Invalid(
            "the peer's GID is RoCE v1 and ours is v2; choose GIDs of one version",
        )),
        _ => Ok(()),
    }
}
