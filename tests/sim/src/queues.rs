//! Queue pairs and shared receive queues of any transport, as one type each.

use std::any::Any;

use bareverbs::{
    Access, Acknowledged, AddressHandle, Connected, Cq, Cqs, Datagram, Endpoint, Error, Gather, Pd,
    QpAttributes, QpConfig, QpSizes, QpState, Qpn, QueuePair, Receiving, Reliable, Remote, Request,
    Result, Rkey, Srq, SrqConfig, Srqn, Transport, Unreliable, Xrc, XrcDomain, XrcReceiver,
};

use crate::handles::Pane;
use crate::ledger::{Order, Verb};
use crate::memory::{Memory, Posted, Receives};

pub const QKEY: u32 = 0x1234_5678;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Rc,
    Uc,
    Ud,
    Xrc,
}

impl Kind {
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Xrc)
    }
}

pub enum Shared<L: Memory> {
    Rc(Srq<Reliable, L>),
    Uc(Srq<Unreliable, L>),
    Ud(Srq<Datagram, L>),
    Xrc(Srq<Xrc, L>, XrcDomain),
}

impl<L: Memory> Shared<L> {
    /// Only an XRC queue uses `cq`.
    pub fn new(kind: Kind, pd: &Pd, cq: &Cq<L>, config: SrqConfig) -> Result<Self> {
        Ok(match kind {
            Kind::Rc => Self::Rc(Srq::new(pd, config)?),
            Kind::Uc => Self::Uc(Srq::new(pd, config)?),
            Kind::Ud => Self::Ud(Srq::new(pd, config)?),
            Kind::Xrc => {
                let domain = pd.device().create_xrc_domain()?;
                Self::Xrc(pd.create_xrc_srq(&domain, cq, config)?, domain)
            }
        })
    }

    pub fn number(&self) -> Srqn {
        match self {
            Self::Rc(srq) => srq.number(),
            Self::Uc(srq) => srq.number(),
            Self::Ud(srq) => srq.number(),
            Self::Xrc(srq, _) => srq.number(),
        }
    }

    /// Its handles, each of which can be dropped alone.
    pub fn into_parts(self) -> Vec<Box<dyn Any>> {
        match self {
            Self::Xrc(srq, domain) => vec![Box::new(srq), Box::new(domain)],
            srq => vec![Box::new(srq)],
        }
    }

    pub fn post(&mut self, all: Receives<L>) -> Posted {
        match self {
            Self::Rc(srq) => L::share(srq, all),
            Self::Uc(srq) => L::share(srq, all),
            Self::Ud(srq) => L::share(srq, all),
            Self::Xrc(srq, _) => L::share(srq, all),
        }
    }
}

pub enum Qp<L: Memory> {
    Rc(QueuePair<Reliable, L>),
    Uc(QueuePair<Unreliable, L>),
    Ud(QueuePair<Datagram, L>),
    Xrc(QueuePair<Xrc, L>),
    XrcReceiver(XrcReceiver),
}

/// Runs `$body` on the queue pair of any transport; for an XRC receiver, `$bare` if there is one.
macro_rules! any {
    ($value:expr, $qp:ident => $body:expr) => {
        any!($value, $qp => $body, $qp => $body)
    };
    ($value:expr, $qp:ident => $body:expr, $receiver:pat => $bare:expr) => {
        match $value {
            Qp::Rc($qp) => $body,
            Qp::Uc($qp) => $body,
            Qp::Ud($qp) => $body,
            Qp::Xrc($qp) => $body,
            Qp::XrcReceiver($receiver) => $bare,
        }
    };
}

/// What a queue pair is asked to have.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub depths: [u32; 2],
    pub sges: [u32; 2],
    pub inline_bytes: u32,
    pub low_latency: bool,
}

impl Shape {
    fn of<T: Transport>(self, config: QpConfig<T>) -> QpConfig<T> {
        let config = config.send_depth(self.depths[0]).send_sges(self.sges[0]);
        let config = config.inline_bytes(self.inline_bytes).low_latency(self.low_latency);
        config.recv_depth(self.depths[1]).recv_sges(self.sges[1])
    }

    fn create<T: Receiving, L: Memory>(
        self,
        config: QpConfig<T>,
        (pd, [send, recv]): (&Pd, [&Cq<L>; 2]),
        srq: Option<&Srq<T, L>>,
    ) -> Result<QueuePair<T, L>> {
        match srq {
            Some(srq) => pd.create_qp_with_srq(send, recv, srq, self.of(config)),
            None => pd.create_qp(send, recv, self.of(config)),
        }
    }
}

/// Where a queue pair's requests go.
pub struct Peer<'a> {
    pub memory: Remote,
    pub qpn: Qpn,
    pub address: Option<&'a AddressHandle>,
    pub srqn: Srqn,
    pub pane: Option<&'a Pane>,
}

impl<L: Memory> Qp<L> {
    /// With XRC, the end that is given a shared queue is the receiver.
    pub fn new(
        kind: Kind,
        shape: Shape,
        home: (&Pd, [&Cq<L>; 2]),
        shared: Option<&Shared<L>>,
    ) -> Result<Self> {
        macro_rules! receiving {
            ($kind:ident, $config:expr) => {{
                let srq = if let Some(Shared::$kind(srq)) = shared { Some(srq) } else { None };
                shape.create($config, home, srq).map(Self::$kind)
            }};
        }
        match (kind, shared) {
            (Kind::Rc, _) => receiving!(Rc, QpConfig::reliable()),
            (Kind::Uc, _) => receiving!(Uc, QpConfig::unreliable()),
            (Kind::Ud, _) => receiving!(Ud, QpConfig::datagram(QKEY)),
            (Kind::Xrc, Some(Shared::Xrc(_, domain))) => {
                domain.create_receiver(QpConfig::xrc()).map(Self::XrcReceiver)
            }
            (Kind::Xrc, _) => {
                home.0.create_qp(home.1[0], home.1[1], shape.of(QpConfig::xrc())).map(Self::Xrc)
            }
        }
    }

    pub fn qpn(&self) -> Qpn {
        any!(self, qp => qp.qpn())
    }

    /// Its halves and its control handle, each of which can be dropped alone.
    pub fn into_parts(self) -> Vec<Box<dyn Any>> {
        any!(self, qp => {
            let (send, recv, control) = qp.split();
            vec![Box::new(send), Box::new(recv), Box::new(control)]
        }, receiver => vec![Box::new(receiver)])
    }

    pub fn endpoint(&self) -> Result<Endpoint> {
        any!(self, qp => qp.endpoint())
    }

    pub fn state(&self) -> Result<QpState> {
        any!(self, qp => qp.state())
    }

    pub fn fail(&self) -> Result<()> {
        any!(self, qp => qp.modify(QpState::Error, &QpAttributes::new()))
    }

    pub fn sizes(&self) -> Option<QpSizes> {
        any!(self, qp => Some(qp.sizes()), _ => None)
    }

    /// How many more sends and receives it takes.
    pub fn room(&self) -> [usize; 2] {
        any!(self, qp => [qp.send_room() as usize, qp.recv_room() as usize], _ => [0; 2])
    }

    /// For datagrams, it returns the way to the peer.
    pub fn connect(
        &self,
        pd: &Pd,
        peer: &Endpoint,
        chosen: &QpAttributes,
    ) -> Result<Option<AddressHandle>> {
        match self {
            Self::Rc(qp) => qp.connect_with(peer, chosen)?,
            Self::Uc(qp) => qp.connect_with(peer, chosen)?,
            Self::Xrc(qp) => qp.connect_with(peer, chosen)?,
            Self::XrcReceiver(qp) => qp.connect_with(peer, chosen)?,
            Self::Ud(qp) => {
                qp.activate()?;
                return pd.create_address(&qp.path_to(peer)?).map(Some);
            }
        }
        Ok(None)
    }

    pub fn drain(&mut self, cqs: Cqs<'_, L>, each: impl FnMut(L::Completion)) -> Result<()> {
        any!(self, qp => qp.drain(cqs, each).map(drop), receiver => {
            // It has no request to hand back, so on a card that has gone there is nothing to do.
            let outcome = receiver.modify(QpState::Reset, &QpAttributes::new());
            if receiver.device().service().is_ok() { outcome } else { Ok(()) }
        })
    }

    /// Closes the queue pair in `place`. One that the card will not give up stays there.
    pub fn close(place: &mut Option<Self>, cqs: Cqs<'_, L>) -> Result<(), Error> {
        macro_rules! keeps {
            ($kind:ident, $outcome:expr) => {
                $outcome.map_err(|refused| {
                    *place = Some(Self::$kind(refused.handle));
                    refused.error
                })
            };
        }
        match place.take() {
            Some(Self::Rc(qp)) => keeps!(Rc, qp.close(cqs)),
            Some(Self::Uc(qp)) => keeps!(Uc, qp.close(cqs)),
            Some(Self::Ud(qp)) => keeps!(Ud, qp.close(cqs)),
            Some(Self::Xrc(qp)) => keeps!(Xrc, qp.close(cqs)),
            Some(Self::XrcReceiver(qp)) => keeps!(XrcReceiver, qp.close()),
            None => Ok(()),
        }
    }

    pub fn send(&mut self, orders: &mut [Order<L>], peer: &Peer) -> Posted {
        let orders = orders.iter_mut();
        match self {
            Self::Rc(qp) => L::send(qp, orders.map(|it| acknowledged(it, peer)).collect()),
            Self::Uc(qp) => L::send(qp, orders.map(|it| connected(it, peer)).collect()),
            Self::Ud(qp) => L::send(qp, orders.map(|it| datagram(it, peer)).collect()),
            Self::Xrc(qp) => {
                L::send(qp, orders.map(|it| acknowledged(it, peer).via(peer.srqn)).collect())
            }
            Self::XrcReceiver(_) => unreachable!("it has no send queue"),
        }
    }

    pub fn receive(&mut self, all: Receives<L>) -> Posted {
        match self {
            Self::Rc(qp) => L::receive(qp, all),
            Self::Uc(qp) => L::receive(qp, all),
            Self::Ud(qp) => L::receive(qp, all),
            _ => unreachable!("it has no receive queue"),
        }
    }
}

fn data<L: Memory>(order: &mut Order<L>) -> Gather<'_, L> {
    if order.is_inline { order.bytes[..].into() } else { L::gather(&mut order.loan.lent) }
}

fn place<L: Memory>(order: &Order<L>, peer: &Peer) -> Remote {
    let at = peer.memory.offset(order.offset as u64);
    if order.has_bad_key { Remote { rkey: Rkey(at.rkey.0 ^ 0x55), ..at } } else { at }
}

/// Gives the request that `build` makes what every request has.
fn common<'a, T: Transport, L: Memory>(
    order: &'a mut Order<L>,
    build: impl FnOnce(&'a mut Order<L>) -> Request<'a, T, L>,
) -> Request<'a, T, L> {
    let Order { id, signaled, solicited, .. } = *order;
    build(order).id(id).signaled(signaled).solicited(solicited)
}

fn datagram<'a, L: Memory>(order: &'a mut Order<L>, peer: &Peer<'a>) -> Request<'a, Datagram, L> {
    let to = peer.address.expect("it is connected").to(peer.qpn, QKEY);
    common(order, |order| match order.immediate {
        Some(word) => Request::datagram_with_immediate(data(order), to, word),
        None => Request::datagram(data(order), to),
    })
}

fn connected<'a, T: Connected, L: Memory>(
    order: &'a mut Order<L>,
    peer: &Peer<'a>,
) -> Request<'a, T, L> {
    let to = place(order, peer);
    common(order, |order| match (order.verb, order.immediate) {
        (Verb::Bind, _) => {
            let Pane { window, region } = peer.pane.expect("only an end with a window binds");
            Request::bind(window, region.span(0, 8).unwrap(), Access::REMOTE_READ)
        }
        (Verb::Send, None) => Request::send(data(order)),
        (Verb::Send, Some(word)) => Request::send_with_immediate(data(order), word),
        (_, None) => Request::write(data(order), to),
        (_, Some(word)) => Request::write_with_immediate(data(order), to, word),
    })
}

fn acknowledged<'a, T: Acknowledged, L: Memory>(
    order: &'a mut Order<L>,
    peer: &Peer<'a>,
) -> Request<'a, T, L> {
    let (at, fenced) = (place(order, peer), order.fenced);
    let request = match order.verb {
        Verb::Send | Verb::Write | Verb::Bind => connected(order, peer),
        verb => common(order, |order| {
            let into = L::scatter(&mut order.loan.lent);
            match verb {
                Verb::Add(add) => Request::fetch_add(into, at, add),
                Verb::Swap(compare, swap) => Request::compare_swap(into, at, compare, swap),
                _ => Request::read(into, at),
            }
        }),
    };
    request.fenced(fenced)
}
