//! The datagram queue pair behind an exchange.

use super::message::{Kind, MAX_BYTES, Message};
use super::{Address, Config, Peer};
use crate::{
    AddressHandle, Cq, CqConfig, Datagram, Device, GRH_BYTES, Opcode, Path, Pd, Pool, Qpn,
    QueuePair, Request, Result, Source,
};

const SENDS: u32 = 16;
pub const RECEIVES: u32 = 8;

/// Where a message came from.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub source: Source,
    header: [u8; GRH_BYTES],
    mac: Option<[u8; 6]>,
}

#[derive(Debug)]
pub struct Socket {
    /// Dropped first, which ends the sends that use the handle.
    qp: QueuePair<Datagram>,
    cq: Cq,
    pool: Pool,
    /// The way that messages go at present.
    way: Option<(Path, AddressHandle)>,
    pd: Pd,
    config: Config,
    pub address: Address,
}

impl Socket {
    pub fn new(pd: &Pd, config: Config) -> Result<Self> {
        let (device, sizes) = (pd.device(), config.qp()?.send_depth(SENDS).recv_depth(RECEIVES));
        let cq = device.create_cq(CqConfig::new(SENDS + RECEIVES).without_events())?;
        let qp = pd.create_qp(&cq, &cq, sizes)?;
        let address = Address::of(&qp.endpoint()?, device.port(config.port)?.link_layer);
        let pool = pd.create_pool((SENDS + RECEIVES) as usize, MAX_BYTES)?;
        let mut socket = Self { qp, cq, pool, way: None, pd: pd.clone(), config, address };
        socket.start().map(|()| socket)
    }

    fn start(&mut self) -> Result<()> {
        self.qp.activate()?;
        (0..RECEIVES).try_for_each(|_| Ok(self.qp.post_recv(0, self.pool.take()?)?))
    }

    pub fn device(&self) -> &Device {
        self.pd.device()
    }

    /// Whether all that was sent has left the card.
    pub fn is_idle(&self) -> bool {
        self.qp.send_room() == SENDS
    }

    pub fn path_to(&self, server: &Address) -> Result<Path> {
        self.qp.path_to(&server.endpoint()?)
    }

    pub fn path_back(&self, origin: &Origin) -> Result<Path> {
        let path = self.device().reply_path(self.config.port, origin.source, &origin.header)?;
        Ok(Path { mac: origin.mac, ..path })
    }

    /// Sends a message to as many of `qpns` as there is room for now. That may be none.
    pub fn send(
        &mut self,
        (kind, token, sender): (Kind, u64, &Peer),
        path: &Path,
        qpns: &mut impl Iterator<Item = u32>,
    ) -> Result<()> {
        if self.way.as_ref().is_none_or(|(it, _)| it != path) && self.is_idle() {
            self.way = Some((*path, self.pd.create_address(path)?));
        }
        let Some((_, handle)) = self.way.as_ref().filter(|(it, _)| it == path) else {
            return Ok(());
        };
        let mut outcome = Ok(());
        let requests = qpns.take(self.qp.send_room() as usize).map_while(|qpn| {
            let mut buf = self.pool.take().map_err(|error| outcome = Err(error)).ok()?;
            outcome = Message::encode(kind, token, sender, &mut buf);
            outcome.ok().map(|()| Request::datagram(buf, handle.to(Qpn(qpn), self.config.key)))
        });
        self.qp.post_sends(requests)?;
        outcome
    }

    /// Takes the next message. Whatever else has come before it is thrown away.
    pub fn receive(&mut self) -> Result<Option<(Message, Origin)>> {
        for _ in 0..SENDS + RECEIVES {
            let Some(completion) = self.cq.poll()? else { break };
            let (is_receive, source) = (completion.opcode() == Opcode::Recv, completion.source());
            if let Err(error) = completion.check() {
                // A stranger's datagram that is too long stops the queue pair on some cards.
                drop(completion);
                self.restart()?;
                return if is_receive { Ok(None) } else { Err(error) };
            }
            let Some(buf) = completion.into_buf().filter(|_| is_receive) else { continue };
            let (message, header) = (Message::decode(&buf), *buf.route_header());
            self.qp.post_recv(0, buf)?;
            if let Some(message) = message {
                let mac = message.sender.as_ref().and_then(|sender| sender.endpoint.mac);
                return Ok(Some((message, Origin { source, header, mac })));
            }
        }
        Ok(None)
    }

    fn restart(&mut self) -> Result<()> {
        self.qp.reset(&mut self.cq)?;
        self.start()
    }
}
