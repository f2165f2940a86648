//! The end that listens.

use core::cell::Cell;
use core::time::Duration;

use super::machine::{Entry, Io, Listening, Machine, Queue, Stage, TIME_WAIT};
use super::messages::*;
use super::table::{Chain, Index, Sort};
use crate::backend::manager::{Peer, PrivateData, Purpose, Terms, Tether};
use crate::connect::{Address, Config, Refusal};
use crate::{Error, Gid, Guid, Mtu, Path, Result};

/// The time that an MRA asks for, as a power of two of 4.096 µs: 17 s.
const MRA_TIME: u8 = 22;
/// How long a request stays in a backlog once its sender has stopped repeating it.
const OFFER_TIME: Duration = Duration::from_secs(40);
/// How long our cards may take to acknowledge: 134 ms, as a ConnectX says of itself.
const ACK_DELAY: u8 = 15;

/// What a REQ and a SIDR_REQ have in common.
struct Request {
    purpose: Purpose,
    /// The sender's card. A SIDR_REQ does not say, and has only its sender's address.
    guid: Guid,
    service: u64,
    addresses: Addresses,
    /// The GIDs of its sender and of its receiver.
    gids: [Gid; 2],
    data: PrivateData,
}

impl Request {
    fn read(mad: &Bytes) -> Self {
        let (req, sidr) = (Req(*mad), SidrReq(*mad));
        let addresses = sidr.get(SidrReq::ADDRESSES);
        match Head(*mad).get(Head::KIND) {
            Kind::REQ => Self {
                purpose: Purpose::Connection,
                guid: req.get(Req::GUID),
                service: req.get(Req::SERVICE),
                addresses: req.get(Req::ADDRESSES),
                gids: [req.get(Req::SENDER_GID), req.get(Req::RECEIVER_GID)],
                data: PrivateData::new(&req.get(Req::DATA)),
            },
            _ => Self {
                purpose: Purpose::Service,
                guid: Guid(0),
                service: sidr.get(SidrReq::SERVICE),
                addresses,
                gids: [addresses.get(Addresses::SOURCE), addresses.get(Addresses::DESTINATION)],
                data: PrivateData::new(&sidr.get(SidrReq::DATA)),
            },
        }
    }

    /// The sender's address and ours, if it is for that listener.
    fn addresses_for(&self, listener: &Listening) -> Option<[Address; 2]> {
        let (wanted, [from, to]) = (listener.address, self.gids);
        let [remote, local] = match wanted {
            Address::Ip(_) => self.addresses.ip(wanted.port())?,
            Address::Gid(_, port) => {
                [(from, self.addresses.get(Addresses::SOURCE_PORT)).into(), (to, port).into()]
            }
        };
        let is_any = wanted.is_unspecified() && (!wanted.gid().is_ipv4() || local.gid().is_ipv4());
        let is_wanted = is_any || wanted.gid() == local.gid();
        (is_wanted && listener.purpose == self.purpose).then_some([remote, local])
    }
}

/// The answer that refuses a REQ or a SIDR_REQ.
fn refusal(request: &Bytes, id: u32, (reason, verdict): (Reason, Verdict), data: &[u8]) -> Bytes {
    match Head(*request).get(Head::KIND) {
        Kind::SIDR_REQ => SidrRep::new(request, verdict).with(SidrRep::DATA, padded(data)).0,
        _ => {
            let rej = Rej::new(Head(*request).answer(Kind::REJ, id), Answered::REQ, reason);
            rej.with(Rej::DATA, padded(data)).0
        }
    }
}

impl Machine {
    /// Returns the listener's service ID, and its address.
    pub fn listen(
        &mut self,
        purpose: Purpose,
        address: Address,
        config: &Config,
    ) -> Result<(u64, Address)> {
        let first = self.random_port();
        let ports = match address.port() {
            0 => (first..=u16::MAX).chain(1024..=first),
            port => (port..=port).chain(port..=port),
        };
        let mut addresses = ports.map(|port| address.like(address.gid(), port));
        let free = addresses.find(|it| self.listener(purpose.service_id(it)).is_none());
        let address = free.ok_or(Error::InUse("port"))?;
        let (service, backlog) = (purpose.service_id(&address), Cell::new(Chain::EMPTY));
        let (config, waker) = (*config, Cell::new(None));
        let listener = Listening { service, purpose, address, config, backlog, waker };
        self.listeners.push(self.private, listener).map(|_| (service, address))
    }

    pub fn stop_listening(&mut self, io: &mut Io<'_>, service: u64) {
        while let Some(index) = self.oldest_request(service) {
            self.refuse(io, index, (Reason::INVALID_SERVICE, Verdict::UNSUPPORTED), &[]);
        }
        self.listeners.remove(|it| it.service == service);
    }

    fn oldest_request(&self, service: u64) -> Option<Index> {
        self.listener(service)?.backlog.get().first()
    }

    pub fn take_request(&mut self, service: u64) -> Option<Index> {
        let index = self.oldest_request(service)?;
        self.settle(index);
        let entry = &mut self.table[index];
        (entry.stage, entry.is_held) = (Stage::Taken, true);
        Some(index)
    }

    /// Takes a REQ or a SIDR_REQ.
    pub fn on_request(&mut self, io: &mut Io<'_>, from: &Path, mad: &Bytes) {
        let (request, id) = (Request::read(mad), Head(*mad).get(Head::SENDER));
        if let Some(index) = self.by_request(request.guid, id, from)
            && self.on_duplicate(io, index, mad)
        {
            return self.counters.duplicates += 1;
        }
        let listener = self.listener(request.service);
        let found = listener.and_then(|it| Some((it, request.addresses_for(it)?)));
        let Some((listener, [remote, local])) = found else {
            self.counters.stray += 1;
            let nobody = (Reason::INVALID_SERVICE, Verdict::UNSUPPORTED);
            io.wire.send(from, &refusal(mad, 0, nobody, &[]));
            return;
        };
        let (config, waiting) = (listener.config, listener.backlog.get().len());
        let mut peer = Peer { data: request.data, ..Peer::new(local, remote, *from) };
        if waiting >= config.backlog {
            return self.counters.overflows += 1;
        }
        let mut stale = None;
        if request.purpose == Purpose::Connection {
            if !self.admit(io, &Req(*mad), &mut peer) {
                return;
            }
            stale = self.by_qp(request.guid, peer.qpn, from);
        }
        let entry = Entry {
            guid: request.guid,
            remote_id: Some(id),
            message: *mad,
            ..Entry::new(request.purpose, Stage::Offered, config, peer)
        };
        let Ok(index) = self.table.insert(entry) else { return self.counters.overflows += 1 };
        self.set_indexed(index, Sort::ByRequest, true);
        if let Some(stale) = stale {
            // The sender tries again under a new ID, so a duplicate of this must get the same answer.
            self.disconnect(stale, true);
            return self.refuse(io, index, (Reason::STALE, Verdict::REJECTED), &[]);
        }
        self.requeue(index, Some(Queue::Backlog(request.service)));
        self.table.set_timer(index, io.now + OFFER_TIME);
    }

    /// Completes `peer` from its REQ, or refuses that.
    fn admit(&mut self, io: &mut Io<'_>, req: &Req, peer: &mut Peer) -> bool {
        let (Some(mtu), Ok(ours)) =
            (Mtu::from_code(req.get(Req::MTU)), io.wire.mtu(peer.path.port))
        else {
            self.counters.malformed += 1;
            return false;
        };
        let rej = |reason| Rej::new(Head(req.0).answer(Kind::REJ, 0), Answered::REQ, reason);
        peer.qpn = req.get(Req::QPN);
        peer.terms = Terms {
            mtu,
            recv_psn: self.random_psn(),
            send_psn: req.get(Req::PSN),
            reads: [req.get(Req::READS_IN), req.get(Req::READS_OUT)],
            retries: req.get(Req::RETRIES),
            rnr_retries: req.get(Req::RNR_RETRIES),
            has_srq: req.get(Req::HAS_SRQ),
        };
        let rej = if req.get(Req::TRANSPORT) != 0 {
            rej(Reason::INVALID_TRANSPORT)
        } else if mtu > ours {
            rej(Reason::INVALID_MTU).with(Rej::DETAIL_BYTES, 1).with(Rej::MTU, ours.code())
        } else {
            if let Some(route) = &mut peer.path.route {
                route.hop_limit = req.get(Req::HOP_LIMIT).max(1);
                route.traffic_class = req.get(Req::TRAFFIC_CLASS);
                route.flow_label = req.get(Req::FLOW_LABEL);
            }
            return true;
        };
        io.wire.send(&peer.path, &rej.0);
        false
    }

    /// Answers a request with the ID of an earlier one. It returns false if that is not a repeat:
    /// a peer that has started again may use its old IDs.
    fn on_duplicate(&mut self, io: &mut Io<'_>, index: Index, mad: &Bytes) -> bool {
        let (id, entry) = (self.table.id(index), &self.table[index]);
        match entry.stage {
            Stage::Offered | Stage::Taken => {
                if entry.purpose == Purpose::Connection {
                    let mra = Mra(Head(*mad).answer(Kind::MRA, id)).with(Mra::TIME, MRA_TIME);
                    io.wire.send(&entry.to, &mra.with(Mra::ANSWERED, Answered::REQ).0);
                }
                self.table.set_timer(index, io.now + OFFER_TIME);
            }
            Stage::Open if entry.since + TIME_WAIT < io.now => {
                self.end(io, index);
                self.forget(index);
                return false;
            }
            Stage::Over if entry.has_answer => {
                io.wire.send(&entry.to, &entry.message);
                self.linger(io, index);
            }
            // It has missed our REP, and the REJ that took it back.
            Stage::Closing | Stage::Over if entry.failure.is_some() => self.send_timeout(io, index),
            _ => {}
        }
        true
    }

    pub fn accept(
        &mut self,
        io: &mut Io<'_>,
        index: Index,
        qp: Tether,
        (data, config): (&[u8], &Config),
    ) -> Result<()> {
        self.table[index].progress()?;
        let (id, entry) = (self.table.id(index), &self.table[index]);
        if entry.purpose == Purpose::Service {
            let rep = SidrRep::new(&entry.message, Verdict::FOUND)
                .with(SidrRep::QPN, qp.qpn)
                .with(SidrRep::QKEY, qp.qkey)
                .with(SidrRep::DATA, padded(data));
            self.answer(io, index, rep.0);
            return Ok(());
        }
        let terms = &entry.peer.terms;
        qp.connect(&entry.peer, config)?;
        let rep = Rep(Head(entry.message).answer(Kind::REP, id))
            .with(Rep::QPN, qp.qpn)
            .with(Rep::PSN, terms.recv_psn)
            .with(Rep::READS_IN, qp.reads[0].min(terms.reads[1]))
            .with(Rep::READS_OUT, qp.reads[1].min(terms.reads[0]))
            .with(Rep::ACK_DELAY, ACK_DELAY)
            .with(Rep::FLOW_CONTROL, true)
            .with(Rep::RNR_RETRIES, config.rnr_retries)
            .with(Rep::HAS_SRQ, qp.has_srq)
            .with(Rep::GUID, self.guid)
            .with(Rep::DATA, padded(data));
        self.table[index].qp = Some(qp);
        self.set_indexed(index, Sort::ByQp, true);
        self.ask(index, Stage::Replied, rep.0);
        Ok(())
    }

    /// Refuses a request that has not been answered. If its sender has given up, that is enough.
    pub fn refuse(&mut self, io: &mut Io<'_>, index: Index, why: (Reason, Verdict), data: &[u8]) {
        let entry = &self.table[index];
        if matches!(entry.stage, Stage::Offered | Stage::Taken) {
            let answer = refusal(&entry.message, self.table.id(index), why, data);
            self.table[index].failure = Some(Refusal::Rejected.into());
            self.answer(io, index, answer);
        }
    }

    /// Sends an answer that is not acknowledged, and keeps it in case the request comes again.
    fn answer(&mut self, io: &mut Io<'_>, index: Index, answer: Bytes) {
        let entry = &mut self.table[index];
        (entry.message, entry.has_answer) = (answer, true);
        io.wire.send(&entry.to, &answer);
        self.end(io, index);
    }
}
