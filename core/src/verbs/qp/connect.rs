//! Connecting in one call.

use super::{Attribute, transitions};
use crate::{
    Connected, Error, Gid, Lid, LinkLayer, Mtu, Path, Psn, QpAttributes, QpControl, QpState, Qpn,
    Result, Route, Transport,
};

/// The most reads and atomics that a connection has in flight, unless told otherwise.
const READS: u8 = 16;
/// 0.64 ms before a send is tried again on a peer that had no receive.
const RNR_TIMER: u8 = 12;
/// 67 ms for an acknowledgement.
const TIMEOUT: u8 = 14;
/// The most retries. For a peer that has no receive, it means no limit.
const RETRIES: u8 = 7;

/// What a peer needs to know to reach a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Endpoint {
    /// Its port's LID. Unused on Ethernet.
    pub lid: Lid,
    /// Its port's GID.
    pub gid: Gid,
    /// Its number.
    pub qpn: Qpn,
    /// The first sequence number that it sends.
    pub psn: Psn,
    /// Its port's MTU.
    pub mtu: Mtu,
    /// How many reads and atomics it answers at a time.
    pub reads: u8,
    /// Its port's Ethernet address, where a peer cannot find that out by itself.
    pub mac: Option<[u8; 6]>,
}

crate::layouts! {
    /// An [`Endpoint`] as it is sent.
    struct Wire[Endpoint::BYTES, Big] {
        VERSION: u8 = byte(0);
        MTU: u8 = byte(1);
        LID: Lid = half(2);
        QPN: Qpn = word(4);
        PSN: Psn = word(8);
        GID: Gid = bytes(12);
        READS: u8 = byte(28);
        MAC: [u8; 6] = bytes(30);
    }
}

impl Endpoint {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 36;
    const VERSION: u8 = 1;

    /// A peer known only by what `ibv_rc_pingpong` and its like exchange. It is taken to have an
    /// MTU of 1024, and to answer one read at a time.
    pub fn new(lid: Lid, gid: Gid, qpn: Qpn, psn: Psn) -> Self {
        Self { lid, gid, qpn, psn, mtu: Mtu::B1024, reads: 1, mac: None }
    }

    /// The form to send to a peer, the same on every CPU and in every release.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let wire = Wire::ZERO
            .with(Wire::VERSION, Self::VERSION)
            .with(Wire::MTU, self.mtu.code())
            .with(Wire::LID, self.lid)
            .with(Wire::QPN, self.qpn)
            .with(Wire::PSN, self.psn)
            .with(Wire::GID, self.gid)
            .with(Wire::READS, self.reads)
            .with(Wire::MAC, self.mac.unwrap_or_default());
        wire.0
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wire = Wire(bytes.try_into().map_err(|_| Error::Invalid("an endpoint has 36 bytes"))?);
        if wire.get(Wire::VERSION) != Self::VERSION {
            return Err(Error::Invalid("an endpoint starts with the version 1"));
        }
        Ok(Self {
            mtu: Mtu::from_code(wire.get(Wire::MTU))
                .ok_or(Error::Invalid("an endpoint's MTU has a code from 1 to 5"))?,
            reads: wire.get(Wire::READS),
            mac: Some(wire.get(Wire::MAC)).filter(|&mac| mac != [0; 6]),
            ..Self::new(
                wire.get(Wire::LID),
                wire.get(Wire::GID),
                wire.get(Wire::QPN),
                wire.get(Wire::PSN),
            )
        })
    }
}

impl<T: Transport> QpControl<T> {
    fn local_gid(&self) -> Result<crate::GidEntry> {
        let home = &self.machine().home;
        match home.gid_index {
            Some(index) => self.device().require_gid(home.port, index),
            None => self.device().routable_gid(home.port),
        }
    }

    /// What a peer needs to know to reach this queue pair. Its port must be active. A reset
    /// changes it, so that stale packets are not taken for new ones.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let machine = self.machine();
        let port = self.device().port(machine.home.port)?;
        port.require_active(machine.home.port)?;
        Ok(Endpoint {
            mtu: port.active_mtu,
            reads: self.device().info().limits.reads_in.min(READS),
            mac: port.mac,
            ..Endpoint::new(port.lid, self.local_gid()?.gid, self.qpn(), machine.psn())
        })
    }

    /// The way from this queue pair's port to a peer's. It has a global route on Ethernet, and
    /// where the queue pair was given a GID index.
    pub fn path_to(&self, peer: &Endpoint) -> Result<Path> {
        let home = &self.machine().home;
        let port = self.device().port(home.port)?;
        port.require_active(home.port)?;
        let mut path = Path::new(home.port, peer.lid);
        let (ethernet, has_gid) =
            (port.link_layer == LinkLayer::Ethernet, peer.gid != Gid::default());
        if ethernet && !has_gid {
            return Err(Error::Invalid("a peer on Ethernet must give its GID"));
        }
        if !ethernet && peer.lid == Lid(0) {
            return Err(Error::Invalid("a peer on InfiniBand must give its LID"));
        }
        if has_gid && (ethernet || home.gid_index.is_some()) {
            path = path.route(Route::new(peer.gid, self.local_gid()?.index));
        }
        path.mac = peer.mac.filter(|_| ethernet);
        Ok(path)
    }

    /// Goes on to ready-to-send. Each step takes what it needs from `all`, and whatever it can
    /// from `chosen`. Both are checked before either is taken.
    pub(super) fn start(&self, all: &mut QpAttributes, chosen: &QpAttributes) -> Result<()> {
        use QpState::{Init, ReadyToReceive, ReadyToSend, Reset};
        let machine = self.machine();
        all.send_psn = Some(machine.psn());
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
        match machine.last_state() {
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
    pub fn connect_with(&self, peer: &Endpoint, chosen: &QpAttributes) -> Result<()> {
        let limits = &self.device().info().limits;
        let port = self.device().port(self.machine().home.port)?;
        let mtu = port.active_mtu;
        if let Some(asked) = chosen.mtu.filter(|&asked| asked > mtu) {
            // A port that is not active has no MTU to speak of.
            port.require_active(self.machine().home.port)?;
            return Err(Error::AttributeTooLarge {
                attribute: Attribute::Mtu,
                asked: asked.bytes(),
                limit: mtu.bytes(),
            });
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
