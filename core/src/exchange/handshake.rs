//! The four messages that connect two queue pairs. Only the client repeats; the server answers.

use core::ops::RangeInclusive;
use core::time::Duration;

use super::message::{Kind, Message};
use super::socket::{Origin, RECEIVES};
use super::{Address, Exchange, MAX_DATA, Peer};
use crate::backend::Deadline;
use crate::{Connected, Error, Path, QpAttributes, QpControl, QpState, Quantity, Reliable, Result};

/// How long a client waits before it says the same again.
const REPEAT: Duration = Duration::from_millis(50);
/// How long it waits between two searches for the server's queue pair.
const REPEAT_SEARCH: Duration = Duration::from_millis(500);
/// How often it says that it is ready. The last message cannot be acknowledged, so a server whose
/// answer was lost may have stopped listening.
const CONFIRMATIONS: u8 = 20;
/// How long a server remembers a client that it no longer hears.
const MEMORY: Duration = Duration::from_secs(10);
/// How often a wait looks for messages.
const POLL: Duration = Duration::from_micros(200);

const CONFIRMATION: &str = "the client's confirmation";

/// A client's side of a handshake.
#[derive(Debug)]
struct Call {
    path: Path,
    candidates: RangeInclusive<u32>,
    /// Those of them that this round has not sent to yet.
    left: RangeInclusive<u32>,
    next_round: Duration,
    confirmations: u8,
}

/// A connection in the making, from [`Exchange::accept`] or [`Exchange::connect`].
///
/// It goes on only while it is [waited for](Self::wait) or [polled](Self::poll). Both call
/// [`Device::service`](crate::Device::service). If it fails or is dropped half way, the queue pair
/// may be connected already: [reset](crate::QueuePair::reset) it before the next try.
#[derive(Debug)]
#[must_use = "a handshake does nothing until it is waited for or polled"]
pub struct Handshake<'a, T: Connected = Reliable> {
    exchange: &'a mut Exchange,
    qp: &'a QpControl<T>,
    attributes: Option<&'a QpAttributes>,
    own: Peer,
    /// Known once our queue pair is connected to it.
    peer: Option<Peer>,
    token: u64,
    /// `None` on a server.
    call: Option<Call>,
    /// When a server last heard its client.
    heard: Duration,
    is_confirmed: bool,
}

impl<'a, T: Connected> Handshake<'a, T> {
    pub(super) fn new(
        exchange: &'a mut Exchange,
        qp: &'a QpControl<T>,
        server: Option<Address>,
        data: &[u8],
    ) -> Result<Self> {
        let (asked, limit) = (data.len() as u64, MAX_DATA as u64);
        let too_long = Error::TooLarge { what: Quantity::MessageBytes, asked, limit };
        let own = Peer { data: data.try_into().or(Err(too_long))?, endpoint: qp.endpoint()? };
        match qp.state()? {
            QpState::Reset | QpState::Init => {}
            state => return Err(Error::WrongState(state)),
        }
        let now = exchange.socket.device().clock().now();
        let call = server.map(|server| -> Result<_> {
            let (path, candidates) = (exchange.socket.path_to(&server)?, server.candidates()?);
            Ok(Call {
                path,
                left: candidates.clone(),
                candidates,
                next_round: now,
                confirmations: 0,
            })
        });
        let noise = now.as_nanos() as u64 ^ u64::from(own.endpoint.qpn.0) << 40;
        let token =
            (exchange.last_token ^ noise).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        exchange.last_token = token;
        let mut this = Self {
            exchange,
            qp,
            attributes: None,
            own,
            peer: None,
            token,
            call: call.transpose()?,
            heard: now,
            is_confirmed: false,
        };
        // A request that has been waiting may be of a client that has given up. Others ask again.
        this.listen(|message| message.kind != Kind::REQUEST)?;
        Ok(this)
    }

    /// Connects with these attributes, as [`QpControl::connect_with`] does. The peer must be told
    /// of the first sequence number, so one that is chosen here is put in our endpoint. So is an
    /// MTU, and both ends then use the smaller.
    pub fn attributes(mut self, chosen: &'a QpAttributes) -> Self {
        let endpoint = &mut self.own.endpoint;
        endpoint.psn = chosen.send_psn.unwrap_or(endpoint.psn);
        endpoint.mtu = chosen.mtu.unwrap_or(endpoint.mtu);
        endpoint.reads = chosen.reads_in.unwrap_or(endpoint.reads);
        Self { attributes: Some(chosen), ..self }
    }

    /// Waits until both queue pairs are ready to send. After `timeout` the error says which message
    /// is missing, and waiting again goes on from there.
    pub fn wait(&mut self, timeout: Duration) -> Result<Peer> {
        let device = self.exchange.socket.device().clone();
        let deadline = Deadline::after(device.clock(), timeout);
        loop {
            let left = deadline.remaining(match (&self.call, &self.peer) {
                (None, None) => "a client",
                (None, Some(_)) => CONFIRMATION,
                (Some(_), None) => "the server's reply",
                (Some(_), Some(_)) => "the server's last message",
            });
            if let Some(peer) = self.poll()? {
                return Ok(peer);
            }
            device.clock().pause(left?.min(POLL));
        }
    }

    /// Does what is due, without waiting for the peer. Once both queue pairs are ready to send it
    /// returns the peer, and does so on every later call.
    ///
    /// A server whose client falls silent half way fails after 10 s. No other limit applies.
    pub fn poll(&mut self) -> Result<Option<Peer>> {
        self.exchange.socket.device().service()?;
        self.listen(|_| true)?;
        if self.is_confirmed {
            return Ok(self.peer.clone().filter(|_| self.exchange.socket.is_idle()));
        }
        if self.call.is_none() && self.peer.is_some() && self.is_forgotten(self.heard) {
            return Err(Error::timeout(CONFIRMATION, MEMORY));
        }
        self.speak().map(|()| None)
    }

    fn now(&self) -> Duration {
        self.exchange.socket.device().clock().now()
    }

    fn is_forgotten(&self, heard: Duration) -> bool {
        self.now().saturating_sub(heard) > MEMORY
    }

    /// Acts on the messages that have come. A flood of them cannot keep it from returning.
    fn listen(&mut self, is_wanted: fn(&Message) -> bool) -> Result<()> {
        for _ in 0..RECEIVES {
            let Some((message, origin)) = self.exchange.socket.receive()? else { break };
            match self.call {
                _ if !is_wanted(&message) => {}
                Some(_) => self.hear_server(message, &origin)?,
                None => self.hear_client(message, &origin)?,
            }
        }
        Ok(())
    }

    fn connect(&mut self, peer: Peer) -> Result<()> {
        let mut chosen = self.attributes.copied().unwrap_or_default();
        // The peer has been told of the chosen MTU, and takes the smaller too.
        chosen.mtu = chosen.mtu.map(|mtu| mtu.min(peer.endpoint.mtu));
        self.qp.connect_with(&peer.endpoint, &chosen)?;
        self.peer = Some(peer);
        Ok(())
    }

    /// Sends a client's next messages, if it is time.
    fn speak(&mut self) -> Result<()> {
        let now = self.now();
        let Some(call) = self.call.as_mut().filter(|call| now >= call.next_round) else {
            return Ok(());
        };
        if call.confirmations == CONFIRMATIONS {
            self.is_confirmed = true;
            return Ok(());
        }
        let kind = if self.peer.is_some() { Kind::READY } else { Kind::REQUEST };
        self.exchange.socket.send((kind, self.token, &self.own), &call.path, &mut call.left)?;
        if call.left.is_empty() {
            let is_search = call.candidates.start() != call.candidates.end();
            call.next_round = now.saturating_add(if is_search { REPEAT_SEARCH } else { REPEAT });
            call.left = call.candidates.clone();
            call.confirmations += u8::from(kind == Kind::READY);
        }
        Ok(())
    }

    fn hear_server(&mut self, message: Message, origin: &Origin) -> Result<()> {
        if message.token != self.token {
            return Ok(());
        }
        match (message.kind, message.sender, self.peer.is_some()) {
            (Kind::REPLY, Some(server), false) => {
                self.connect(server)?;
                if let Some(call) = &mut self.call {
                    call.candidates = origin.source.qpn.0..=origin.source.qpn.0;
                    (call.left, call.next_round) = (call.candidates.clone(), Duration::ZERO);
                }
            }
            (Kind::DONE, Some(_), true) => self.is_confirmed = true,
            (Kind::REFUSE, Some(_), false) => return Err(Error::Refused("this endpoint")),
            (Kind::REFUSE, None, false) => return Err(Error::Refused("version 1 of the exchange")),
            _ => {}
        }
        Ok(())
    }

    fn hear_client(
        &mut self,
        Message { kind, token, sender }: Message,
        origin: &Origin,
    ) -> Result<()> {
        let is_ours = self.peer.is_some() && token == self.token;
        let mut served = self.exchange.served.iter();
        let is_old = served.any(|&(it, at)| it == token && !self.is_forgotten(at));
        if is_ours {
            self.heard = self.now();
        }
        match (kind, sender) {
            (Kind::REQUEST, Some(_)) if is_ours => self.answer(Kind::REPLY, token, origin),
            (Kind::REQUEST, Some(client)) if self.peer.is_none() && !is_old => {
                (self.token, self.heard) = (token, self.now());
                if let Err(error) = self.connect(client) {
                    self.tell(Kind::REFUSE, token, origin);
                    return Err(error);
                }
                self.answer(Kind::REPLY, token, origin)
            }
            (Kind::READY, Some(_)) if is_ours => {
                if !is_old {
                    let served = &mut self.exchange.served;
                    if served.is_full() {
                        served.pop_front();
                    }
                    _ = served.push_back((token, self.heard));
                }
                self.is_confirmed = true;
                self.answer(Kind::DONE, token, origin)
            }
            (Kind::READY, Some(_)) if is_old => {
                self.tell(Kind::DONE, token, origin);
                Ok(())
            }
            (Kind::REQUEST, None) => {
                self.tell(Kind::REFUSE, token, origin);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn answer(&mut self, kind: Kind, token: u64, to: &Origin) -> Result<()> {
        let (socket, mut qpn) = (&mut self.exchange.socket, core::iter::once(to.source.qpn.0));
        socket.send((kind, token, &self.own), &socket.path_back(to)?, &mut qpn)
    }

    /// Answers one who is not our client. That it cannot be reached does not end the handshake.
    fn tell(&mut self, kind: Kind, token: u64, to: &Origin) {
        _ = self.answer(kind, token, to);
    }
}
