//! The end that asks: for a path, and then for a connection or a datagram service.

use core::time::Duration;

use super::machine::{Entry, Io, Machine, Origin, Stage};
use super::messages::*;
use super::retry::{LONGEST_PAUSE, RETRIES};
use super::table::{Index, Sort};
use crate::backend::manager::{Peer, PrivateData, Purpose, Terms, Tether};
use crate::connect::{Address, Config, Refusal};
use crate::mad::{Method, PERMISSIVE};
use crate::{Gid, Mtu, Path, Result, Route};

/// How long an answer to ARP counts as new, and how long it is waited for before asking again.
const ARP_INTERVAL: Duration = Duration::from_millis(250);
/// The ports that Linux also picks from.
const EPHEMERAL_PORTS: core::ops::Range<u16> = 32768..61000;

/// Where an attempt starts.
pub struct Departure {
    pub origin: Origin,
    /// The GID of the peer's port, or of the group.
    pub gid: Gid,
    /// On InfiniBand the way to the subnet administrator, and on Ethernet that to the peer.
    pub path: Path,
}

impl Machine {
    pub fn random_port(&mut self) -> u16 {
        EPHEMERAL_PORTS.start + (self.random() % EPHEMERAL_PORTS.len() as u64) as u16
    }

    /// Until its request is built, an entry keeps the program's data where the peer's will be.
    pub fn start(
        &mut self,
        io: &mut Io<'_>,
        (purpose, config): (Purpose, &Config),
        qp: Tether,
        (address, data): (Address, &[u8]),
        Departure { origin, gid, path }: Departure,
    ) -> Result<Index> {
        let source = config.source.map_or(origin.gid, |it| Address::from((it, 0)).gid());
        let local = address.like(source, self.random_port());
        let peer = Peer { data: PrivateData::new(data), ..Peer::new(local, address, path) };
        let entry = Entry::new(purpose, Stage::Locating, *config, peer);
        let index = self.table.insert(Entry { is_held: true, qp: Some(qp), origin, ..entry })?;
        if purpose == Purpose::Group {
            self.join(io, index, gid);
            return Ok(index);
        }
        let query = PathRecord(Head::query(Method::GET, Kind::PATH_RECORD, self.table.id(index)))
            .with(PathRecord::COMPONENTS, PathRecord::QUERY)
            .with(PathRecord::SERVICE, purpose.service_id(&address))
            .with(PathRecord::DESTINATION, gid)
            .with(PathRecord::SOURCE, origin.gid)
            .with(PathRecord::REVERSIBLE, true)
            .with(PathRecord::PATHS, 1)
            .with(PathRecord::PKEY, origin.pkey);
        self.ask(index, Stage::Locating, query.0);
        Ok(index)
    }

    /// The path with its station, if that is known. A station may have been replaced, so it is asked
    /// for again unless that has just been done.
    pub fn station(&mut self, io: &mut Io<'_>, path: &Path) -> Result<Option<Path>> {
        let gid = path.route.map(|route| route.gid).unwrap_or_default();
        let is_old = self.asked.is_none_or(|(it, at)| it != gid || at + ARP_INTERVAL <= io.now);
        if is_old {
            self.asked = Some((gid, io.now));
        }
        io.wire.neighbour(path, is_old)
    }

    /// Goes on with an attempt on Ethernet, if its peer's station is known. There is no administrator.
    pub fn find_station(&mut self, io: &mut Io<'_>, index: Index) {
        let entry = &mut self.table[index];
        let (to, has_asked) = (entry.to, core::mem::replace(&mut entry.retry.has_looked, true));
        let known = if has_asked { io.wire.neighbour(&to, false) } else { Ok(None) };
        match known.and_then(|it| it.map_or_else(|| self.station(io, &to), |it| Ok(Some(it)))) {
            Ok(None) => {}
            Err(error) => self.fail(io, index, error),
            Ok(Some(path)) => {
                let (entry, route) = (&self.table[index], path.route);
                // A peer takes permissive LIDs to mean a routed path (Linux, `cm_format_req`).
                let record = PathRecord(entry.message)
                    .with(PathRecord::SOURCE_LID, PERMISSIVE)
                    .with(PathRecord::DESTINATION_LID, PERMISSIVE)
                    .with(PathRecord::HOP_LIMIT, route.map_or(0, |it| it.hop_limit))
                    .with(PathRecord::MTU, entry.origin.mtu);
                self.request(index, path, &record);
            }
        }
    }

    /// Takes the subnet administrator's answer.
    pub fn on_path(&mut self, io: &Io<'_>, index: Index, record: &PathRecord) {
        use PathRecord as R;
        /// The status with which it asks for patience.
        const BUSY: u16 = 1;
        let entry = &self.table[index];
        match Head(record.0).get(Head::STATUS) {
            0 if Mtu::from_code(record.get(R::MTU)).is_some() => {}
            BUSY => return,
            _ => return self.fail(io, index, Refusal::NoRoute),
        }
        let mut path = Path::new(entry.to.port, record.get(R::DESTINATION_LID));
        path.service_level = record.get(R::SERVICE_LEVEL);
        let (hop_limit, traffic_class) = (record.get(R::HOP_LIMIT), entry.config.traffic_class);
        path.route =
            entry.origin.gid_index.or((hop_limit > 1).then_some(0)).map(|gid_index| Route {
                gid: record.get(R::DESTINATION),
                gid_index,
                hop_limit: hop_limit.max(1),
                traffic_class,
                flow_label: record.get(R::FLOW_LABEL),
            });
        self.request(index, path, record);
    }

    /// Sends the request itself.
    fn request(&mut self, index: Index, path: Path, record: &PathRecord) {
        use PathRecord as R;
        let (psn, entry) = (self.random_psn(), &self.table[index]);
        let (Some(qp), Peer { local, remote, data, .. }) = (&entry.qp, &entry.peer) else { return };
        let (config, addresses) = (&entry.config, Addresses::new(local, remote));
        let service = entry.purpose.service_id(remote);
        let message = if entry.purpose == Purpose::Service {
            let request = SidrReq(self.message(index, Kind::SIDR_REQ))
                .with(SidrReq::PKEY, entry.origin.pkey)
                .with(SidrReq::SERVICE, service)
                .with(SidrReq::ADDRESSES, addresses);
            request.with(SidrReq::DATA, padded(data.get())).0
        } else {
            let mut req = Req(self.message(index, Kind::REQ));
            req.set(Req::SERVICE, service);
            req.set(Req::GUID, self.guid);
            req.set(Req::QPN, qp.qpn);
            req.set(Req::READS_IN, qp.reads[0]);
            req.set(Req::READS_OUT, qp.reads[1]);
            req.set(Req::RECEIVER_TIME, LONGEST_PAUSE);
            req.set(Req::SENDER_TIME, LONGEST_PAUSE);
            req.set(Req::MESSAGE_RETRIES, RETRIES);
            req.set(Req::FLOW_CONTROL, true);
            req.set(Req::PSN, psn);
            req.set(Req::RETRIES, config.retries);
            req.set(Req::RNR_RETRIES, config.rnr_retries);
            req.set(Req::ACK_TIME, config.timeout);
            req.set(Req::HAS_SRQ, qp.has_srq);
            req.set(Req::PKEY, entry.origin.pkey);
            req.set(Req::MTU, record.get(R::MTU).min(entry.origin.mtu));
            req.set(Req::SENDER_LID, record.get(R::SOURCE_LID));
            req.set(Req::RECEIVER_LID, record.get(R::DESTINATION_LID));
            req.set(Req::SENDER_GID, record.get(R::SOURCE));
            req.set(Req::RECEIVER_GID, record.get(R::DESTINATION));
            req.set(Req::FLOW_LABEL, record.get(R::FLOW_LABEL));
            req.set(Req::RATE, record.get(R::RATE));
            req.set(Req::TRAFFIC_CLASS, config.traffic_class);
            req.set(Req::HOP_LIMIT, record.get(R::HOP_LIMIT));
            req.set(Req::SERVICE_LEVEL, path.service_level);
            req.set(Req::SUBNET_LOCAL, record.get(R::HOP_LIMIT) <= 1);
            req.set(Req::ADDRESSES, addresses);
            req.with(Req::DATA, padded(data.get())).0
        };
        let entry = &mut self.table[index];
        (entry.to, entry.peer.path, entry.peer.data) = (path, path, PrivateData::new(&[]));
        self.ask(index, Stage::Asking, message);
    }

    /// Takes the first answer to a REQ that accepts it.
    pub fn on_rep(&mut self, io: &mut Io<'_>, index: Index, rep: &Rep) {
        let (guid, qpn, head) = (rep.get(Rep::GUID), rep.get(Rep::QPN), Head(rep.0));
        // The peer has given the QP a new use, and its DREQ for the old one has not come yet. The
        // new PSNs keep the two apart, so there is no need to refuse as `cm_rep_handler` does.
        if let Some(stale) = self.by_qp(guid, qpn, &self.table[index].to) {
            self.disconnect(stale, true);
        }
        let (id, entry) = (self.table.id(index), &mut self.table[index]);
        let (req, Some(qp)) = (Req(entry.message), &entry.qp) else { return };
        entry.peer.qpn = qpn;
        entry.peer.terms = Terms {
            mtu: Mtu::from_code(req.get(Req::MTU)).unwrap_or(Mtu::B256),
            recv_psn: req.get(Req::PSN),
            send_psn: rep.get(Rep::PSN),
            reads: [rep.get(Rep::READS_IN), rep.get(Rep::READS_OUT)],
            retries: entry.config.retries,
            rnr_retries: rep.get(Rep::RNR_RETRIES),
            has_srq: rep.get(Rep::HAS_SRQ),
        };
        let is_loose = qp.qp.is_none();
        if let Err(error) = qp.connect(&entry.peer, &entry.config) {
            let rej = Rej::new(head.answer(Kind::REJ, id), Answered::REP, Reason::NO_RESOURCES);
            io.wire.send(&entry.to, &rej.0);
            return self.fail(io, index, error);
        }
        (entry.guid, entry.remote_id) = (guid, Some(head.get(Head::SENDER)));
        entry.peer.data = PrivateData::new(&rep.get(Rep::DATA));
        if !is_loose {
            self.confirm(io, index);
        }
        self.set_indexed(index, Sort::ByQp, true);
        self.open(io, index);
    }

    /// Sends the RTU, which is of the same transaction as our REQ.
    pub fn confirm(&mut self, io: &mut Io<'_>, index: Index) {
        let rtu = Head(self.message(index, Kind::REQ)).with(Head::KIND, Kind::RTU);
        self.table[index].is_confirmed = true;
        io.wire.send(&self.table[index].to, &rtu.0);
    }

    /// Takes the refusal of a REQ. Two reasons are worth another try, under a new ID.
    pub fn on_refusal(&mut self, io: &Io<'_>, index: Index, rej: &Rej) {
        let (reason, entry) = (rej.get(Rej::REASON), &mut self.table[index]);
        let (refusal, mut req) = (Refusal::of_reason(reason.0), Req(entry.message));
        match (reason, req.get(Req::MTU)) {
            (Reason::STALE, _) => entry.retry.refusal = Some(refusal),
            (Reason::INVALID_MTU, mtu @ 2..) => {
                let offered = Some(rej.get(Rej::MTU)).filter(|it| (1..mtu).contains(it));
                req.set(Req::MTU, offered.unwrap_or(mtu - 1));
            }
            _ => {
                entry.peer.data = PrivateData::new(&rej.get(Rej::DATA));
                return self.fail(io, index, refusal);
            }
        }
        self.table.renumber(index);
        let (id, entry) = (self.table.id(index), &mut self.table[index]);
        (entry.message, entry.remote_id) = (Head(req.0).with(Head::SENDER, id).0, None);
        self.settle(index);
        self.pause(io, index);
    }

    pub fn on_sidr_rep(&mut self, io: &Io<'_>, index: Index, rep: &SidrRep) {
        let peer = &mut self.table[index].peer;
        (peer.qpn, peer.qkey) = (rep.get(SidrRep::QPN), rep.get(SidrRep::QKEY));
        peer.data = PrivateData::new(&rep.get(SidrRep::DATA));
        match rep.get(SidrRep::VERDICT) {
            Verdict::FOUND => self.end(io, index),
            Verdict(status) => self.fail(io, index, Refusal::of_status(status)),
        }
    }
}
