//! What the kernel's events mean for one attempt. The kernel never touches our QP: we ask it for
//! the attributes, and apply them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bareverbs::backend::manager::{
    ADDRESS_HEADER_BYTES, Peer, PrivateData, Progress, Purpose, Tether,
};
use bareverbs::connect::{Address, Config, Refusal};
use bareverbs::{Error, Guid, Lid, Mtu, Psn, QpState, Qpn, Result};

use super::channel::{Channel, Id, RESOLVE_MILLIS};
use crate::abi::cm::{
    self, Accept, Connect, Disconnect, Event, InitQpAttr, JoinGroup, Parameters, ResolveRoute,
    SetOption, event,
};

/// The reason of a REJ that says that the peer has not yet let go of our QP's last connection.
const STALE: i32 = 10;
/// How long we wait before each new try after that.
const STALE_PAUSES: [u64; 6] = [10, 30, 100, 300, 1000, 3000];

/// What we send, and from where.
#[derive(Debug)]
pub struct Request {
    pub config: Config,
    pub data: Vec<u8>,
    pub source: Option<Address>,
    pub pkey: u16,
    /// The card that the QP is on.
    pub guid: Guid,
}

#[derive(Debug)]
pub struct Attempt {
    pub uid: u64,
    pub id: Id,
    pub purpose: Purpose,
    pub progress: Result<Progress>,
    pub qp: Option<Tether>,
    pub peer: Peer,
    pub request: Request,
    /// Whether the QP has left INIT, or has been attached to its group.
    is_connected: bool,
    is_passive: bool,
    tries: usize,
    /// When it is to start again.
    pub restart: Option<Instant>,
}

/// A peer that gives up before its request has been accepted raises no event. The kernel then only
/// refuses the commands that accept.
fn left(error: Error) -> Error {
    if matches!(error, Error::Kernel { errno: libc::EINVAL, .. }) {
        Refusal::Abandoned.into()
    } else {
        error
    }
}

impl Attempt {
    pub fn new(uid: u64, id: Id, purpose: Purpose, peer: Peer, request: Request) -> Self {
        Self {
            uid,
            id,
            purpose,
            progress: Ok(Progress::Waiting),
            qp: None,
            peer,
            request,
            is_connected: false,
            is_passive: false,
            tries: 0,
            restart: None,
        }
    }

    fn qp(&self) -> Result<&Tether> {
        self.qp.as_ref().ok_or(Error::Invalid("the attempt has no queue pair"))
    }

    /// Takes the first step of an attempt that we begin.
    pub fn start(&mut self) -> Result<()> {
        let (Request { config, source, pkey, .. }, id) = (&self.request, self.id.number);
        if config.traffic_class != 0 {
            let optval = (&raw const config.traffic_class).expose_provenance() as u64;
            self.id.channel.call(&SetOption {
                optval,
                id,
                level: 0,
                optname: cm::OPTION_TOS,
                optlen: 1,
            })?;
        }
        let to = &self.peer.remote;
        match source.filter(|_| self.purpose == Purpose::Group) {
            // A group needs only a device, which an address of our own gives with no route.
            Some(source) => {
                let (addr, addr_size) = cm::encode(&source, self.purpose, *pkey);
                self.id.channel.call(&cm::Bind { id, addr_size, reserved: 0, addr })?;
                self.on_address()
            }
            None => self.id.resolve(self.purpose, *pkey, *source, to),
        }
    }

    /// Starts again under a new ID.
    pub fn start_again(&mut self, channel: &Arc<Channel>) {
        self.restart = None;
        let started = Id::new(channel, self.uid, self.purpose, &self.peer.remote).and_then(|id| {
            self.id = id;
            self.start()
        });
        started.unwrap_or_else(|error| self.fail(error));
    }

    /// Takes an event, and tells whether the peer has ended the connection by it.
    pub fn handle(&mut self, event: &Event) -> bool {
        let is_group = matches!(event.event, event::MULTICAST_JOIN | event::MULTICAST_ERROR);
        if event.id != self.id.number && !is_group || self.progress.is_err() {
            return false;
        }
        let was = self.progress;
        self.step(event).unwrap_or_else(|error| self.fail(error));
        let has_ended =
            self.progress == Ok(Progress::Closed) && self.purpose == Purpose::Connection;
        has_ended && matches!(was, Ok(Progress::Waiting | Progress::Open))
    }

    fn step(&mut self, event: &Event) -> Result<()> {
        let (is_waiting, status) = (self.progress == Ok(Progress::Waiting), event.status);
        match event.event {
            event::ADDR_RESOLVED => self.on_address(),
            event::ROUTE_RESOLVED => {
                let conn_param = self.parameters(&self.request_data(), self.qp()?.reads)?;
                self.id.channel.call(&Connect {
                    conn_param,
                    id: self.id.number,
                    ..Default::default()
                })
            }
            event::CONNECT_RESPONSE => {
                self.hear(event);
                self.ask_terms().and_then(|()| self.connect_qp())?;
                if self.qp()?.qp.is_some() {
                    self.confirm()?;
                }
                self.open()
            }
            event::ESTABLISHED if self.purpose == Purpose::Service => {
                self.hear(event);
                self.open()
            }
            event::ESTABLISHED if is_waiting => self.open(),
            event::MULTICAST_JOIN => self.attach(event),
            event::ROUTE_ERROR if status == -libc::ETIMEDOUT => {
                Err(Refusal::NoAdministrator.into())
            }
            event::ADDR_ERROR | event::ROUTE_ERROR => Err(Refusal::NoRoute.into()),
            event::MULTICAST_ERROR if is_waiting => Err(Refusal::NoRoute.into()),
            event::UNREACHABLE if status > 0 => {
                self.peer.data = PrivateData::new(&event.data(self.purpose));
                Err(Refusal::of_status(status as u8).into())
            }
            event::UNREACHABLE | event::CONNECT_ERROR => Err(Refusal::NoAnswer.into()),
            event::REJECTED if is_waiting => self.on_refusal(event),
            event::REJECTED | event::DISCONNECTED => {
                self.disconnect();
                self.progress = Ok(Progress::Closed);
                Ok(())
            }
            event::DEVICE_REMOVAL => Err(Error::DeviceGone),
            _ => Ok(()),
        }
    }

    /// With no parameters this sends the RTU, and no event follows.
    pub fn confirm(&self) -> Result<()> {
        self.id.channel.call(&Accept { id: self.id.number, ..Default::default() })
    }

    fn open(&mut self) -> Result<()> {
        self.progress = Ok(Progress::Open);
        Ok(())
    }

    fn fail(&mut self, error: Error) {
        self.disconnect();
        self.progress = Err(error);
    }

    fn on_address(&mut self) -> Result<()> {
        let (binding, id) = (self.id.binding()?, self.id.number);
        if (binding.guid, binding.port) != (self.request.guid, self.qp()?.port) {
            return Err(Error::Invalid(
                "the route to that address starts at another card or port than the queue pair's; use `bareverbs_linux::open_for`, or set `source`",
            ));
        }
        self.peer.local = binding.local;
        if self.purpose != Purpose::Group {
            return self.id.channel.call(&ResolveRoute { id, timeout_ms: RESOLVE_MILLIS });
        }
        let (addr, addr_size) = cm::encode(&self.peer.remote, self.purpose, self.request.pkey);
        let join = JoinGroup { response: 0, uid: self.uid, id, addr_size, join_flags: 0, addr };
        self.id.channel.call(&join).map(drop)
    }

    /// The kernel puts the addresses before the data only for IP. By GID we do, so that a listener
    /// never takes the data for them (`cma_save_ip_info`).
    fn request_data(&self) -> Vec<u8> {
        let Peer { local, remote, .. } = &self.peer;
        let header = [&[0, 0][..], &local.port().to_be_bytes(), &local.gid().0, &remote.gid().0];
        let header = if matches!(remote, Address::Gid(..)) { &header[..] } else { &[] };
        [&header.concat()[..], &self.request.data].concat()
    }

    fn parameters(&self, data: &[u8], [reads_in, reads_out]: [u8; 2]) -> Result<Parameters> {
        let (qp, config) = (self.qp()?, &self.request.config);
        let (private_data, private_data_len) = cm::data(data);
        Ok(Parameters {
            qp_num: qp.qpn.0,
            qkey: qp.qkey,
            private_data,
            private_data_len,
            srq: qp.has_srq.into(),
            responder_resources: reads_in,
            initiator_depth: reads_out,
            flow_control: 1,
            retry_count: config.retries,
            rnr_retry_count: config.rnr_retries,
            valid: 1,
        })
    }

    /// Takes note of what a request, or the answer to one, says.
    pub fn hear(&mut self, event: &Event) {
        let (mut data, connection) = (&event.data(self.purpose)[..], event.connection());
        self.is_passive = event.event == event::CONNECT_REQUEST;
        if let (true, Address::Gid(gid, _)) = (self.is_passive, self.peer.remote)
            && let Some((header, rest)) = data.split_first_chunk::<ADDRESS_HEADER_BYTES>()
        {
            // A SIDR_REQ has no GID but the one in this header.
            let [_, _, high, low, source @ ..] = *header;
            let sender = bareverbs::Gid(std::array::from_fn(|index| source[index]));
            let gid = if self.purpose == Purpose::Service { sender } else { gid };
            (self.peer.remote, data) = (Address::Gid(gid, u16::from_be_bytes([high, low])), rest);
        }
        (self.peer.data, self.peer.qpn) = (PrivateData::new(data), Qpn(connection.qp_num));
        if self.purpose == Purpose::Connection {
            // The kernel has swapped the peer's two figures, to say what they ask of us.
            let terms = &mut self.peer.terms;
            terms.reads = [connection.initiator_depth, connection.responder_resources];
            terms.retries =
                if self.is_passive { connection.retry_count } else { self.request.config.retries };
            (terms.rnr_retries, terms.has_srq) = (connection.rnr_retry_count, connection.srq != 0);
        } else if !self.is_passive {
            (self.peer.path, self.peer.qkey) =
                (event.datagram().ah_attr.decode(), event.datagram().qkey);
        }
    }

    /// Asks for what the two ends have agreed on, beyond what the event has said.
    pub fn ask_terms(&mut self) -> Result<()> {
        let ask = |state: QpState| {
            self.id
                .channel
                .call(&InitQpAttr { response: 0, id: self.id.number, qp_state: state as u32 })
                .map_err(left)
        };
        let (receiving, sending) = (ask(QpState::ReadyToReceive)?, ask(QpState::ReadyToSend)?);
        let (Peer { path, qpn, terms, .. }, mtu) =
            (&mut self.peer, Mtu::from_code(receiving.path_mtu as u8));
        (*path, *qpn) = (receiving.ah_attr.decode(), Qpn(receiving.dest_qp_num));
        terms.mtu = mtu.ok_or(Error::bad_card("an unknown MTU", receiving.path_mtu))?;
        (terms.recv_psn, terms.send_psn) =
            (Psn(receiving.rq_psn & 0xff_ffff), Psn(sending.sq_psn & 0xff_ffff));
        Ok(())
    }

    fn connect_qp(&mut self) -> Result<()> {
        self.qp()?.connect(&self.peer, &self.request.config)?;
        self.is_connected = true;
        Ok(())
    }

    /// Answers a request, whose later events go to `channel`.
    pub fn accept(&mut self, channel: &Arc<Channel>, qp: Tether, data: &[u8]) -> Result<()> {
        self.progress?;
        let ([ours_in, ours_out], [theirs_in, theirs_out]) =
            (self.qp.insert(qp).reads, self.peer.terms.reads);
        let reads = [ours_in.min(theirs_out), ours_out.min(theirs_in)];
        let accept = Accept {
            uid: self.uid,
            conn_param: self.parameters(data, reads)?,
            id: self.id.number,
            ..Default::default()
        };
        self.id.migrate(channel)?;
        if self.purpose == Purpose::Connection {
            self.connect_qp()?;
        }
        self.id.channel.call(&accept).map_err(left).inspect_err(|&error| self.fail(error))
    }

    fn on_refusal(&mut self, event: &Event) -> Result<()> {
        let pause =
            STALE_PAUSES.get(self.tries).filter(|_| event.status == STALE && !self.is_passive);
        if let Some(&pause) = pause {
            (self.tries, self.restart) =
                (self.tries + 1, Some(Instant::now() + Duration::from_millis(pause)));
            return Ok(());
        }
        self.peer.data = PrivateData::new(&event.data(self.purpose));
        Err(Refusal::of_reason(event.status as u16).into())
    }

    fn attach(&mut self, event: &Event) -> Result<()> {
        self.peer.path = event.datagram().ah_attr.decode();
        let (gid, lid) = self.group();
        self.qp()?.attach(gid, lid)?;
        self.is_connected = true;
        self.open()
    }

    fn group(&self) -> (bareverbs::Gid, Lid) {
        (self.peer.path.route.map(|route| route.gid).unwrap_or_default(), self.peer.path.lid)
    }

    /// Takes the QP out of its connection or its group. For a connection the kernel then sends a
    /// DREQ, or the DREP that the peer waits for.
    pub fn disconnect(&mut self) {
        let (Some(qp), true) = (&self.qp, std::mem::take(&mut self.is_connected)) else {
            return;
        };
        if self.purpose == Purpose::Group {
            let (gid, lid) = self.group();
            return qp.detach(gid, lid);
        }
        qp.fail();
        _ = self.id.channel.call(&Disconnect { id: self.id.number });
        if self.progress == Ok(Progress::Open) {
            self.progress = Ok(Progress::Closing);
        }
    }
}
