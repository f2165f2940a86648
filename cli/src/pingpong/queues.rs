//! The queues of one end: all that differs between the transports.

use anyhow::{Context, Result, ensure};
use bareverbs::{
    AddressHandle, Buf, Cq, Datagram, Features, Gid, Mtu, Pd, QpAttributes, QpConfig, Qpn,
    QueuePair, Receiving, Reliable, Request, Srq, Srqn, Unreliable, Xrc, XrcReceiver,
};

use super::address::Address;
use super::{Plan, Transport};
use crate::site::Site;

/// The key that `ibv_ud_pingpong` sends and expects.
const QKEY: u32 = 0x1111_1111;

/// Refuses a transport that the card lacks, and names those that it has.
pub fn check_support(features: Features, transport: Transport, srq: bool) -> Result<()> {
    let has = |transport: &Transport| {
        features.contains(match transport {
            Transport::Rc => Features::empty(),
            Transport::Uc => Features::UNRELIABLE,
            Transport::Ud => Features::DATAGRAM,
            Transport::Xrc => Features::XRC,
        })
    };
    let all = <Transport as clap::ValueEnum>::value_variants().iter();
    let valid: Vec<_> = all.filter(|it| has(it)).map(ToString::to_string).collect();
    ensure!(
        has(&transport),
        "this card has no {transport}; it takes --transport {}",
        valid.join(", ")
    );
    ensure!(!srq || features.contains(Features::SHARED_RECEIVE), "this card does not take --srq");
    Ok(())
}

/// A queue pair, and the shared queue that it may take its receives from.
#[derive(Debug)]
pub struct Pair<T: Receiving> {
    qp: QueuePair<T>,
    srq: Option<Srq<T>>,
}

impl<T: Receiving> Pair<T> {
    fn new(pd: &Pd, [sends, receives]: [&Cq; 2], plan: Plan, config: QpConfig<T>) -> Result<Self> {
        let config = config.send_depth(1).recv_depth(plan.rx_depth);
        let srq = plan.srq.then(|| pd.create_srq(plan.rx_depth)).transpose()?;
        let qp = match &srq {
            Some(srq) => pd.create_qp_with_srq(sends, receives, srq, config)?,
            None => pd.create_qp(sends, receives, config)?,
        };
        Ok(Self { qp, srq })
    }

    fn offer(&mut self, buf: Buf) -> Result<()> {
        Ok(match &mut self.srq {
            Some(srq) => srq.post(0, buf),
            None => self.qp.post_recv(0, buf),
        }?)
    }
}

#[derive(Debug)]
pub enum Queues {
    Rc(Pair<Reliable>),
    Uc(Pair<Unreliable>),
    Ud { pair: Pair<Datagram>, pd: Pd, to: Option<(AddressHandle, Qpn)> },
    Xrc { sender: QueuePair<Xrc>, receiver: XrcReceiver, srq: Srq<Xrc>, to: Srqn },
}

impl Queues {
    pub fn new(site: &Site<'_>, pd: &Pd, cqs: [&Cq; 2], plan: Plan) -> Result<Self> {
        Ok(match plan.terms.transport {
            Transport::Rc => Self::Rc(Pair::new(pd, cqs, plan, site.place(QpConfig::reliable()))?),
            Transport::Uc => {
                Self::Uc(Pair::new(pd, cqs, plan, site.place(QpConfig::unreliable()))?)
            }
            Transport::Ud => {
                let pair = Pair::new(pd, cqs, plan, site.place(QpConfig::datagram(QKEY)))?;
                Self::Ud { pair, pd: pd.clone(), to: None }
            }
            Transport::Xrc => {
                let ([sends, receives], config) = (cqs, site.place(QpConfig::xrc()));
                let domain = site.device().create_xrc_domain()?;
                Self::Xrc {
                    sender: pd.create_qp(sends, sends, config.send_depth(1))?,
                    receiver: domain.create_receiver(config)?,
                    srq: pd.create_xrc_srq(&domain, receives, plan.rx_depth)?,
                    to: Srqn(0),
                }
            }
        })
    }

    pub fn address(&self, site: &Site<'_>) -> Result<Address> {
        let (mut endpoint, xrc) = match self {
            Self::Rc(pair) => (pair.qp.endpoint()?, None),
            Self::Uc(pair) => (pair.qp.endpoint()?, None),
            Self::Ud { pair, .. } => (pair.qp.endpoint()?, None),
            Self::Xrc { sender, receiver, srq, .. } => {
                (receiver.endpoint()?, Some((sender.qpn(), srq.number())))
            }
        };
        // A stock tool that is given a GID uses it, and then needs one of its own.
        if !site.is_routed() {
            endpoint.gid = Gid::default();
        }
        Ok(Address::marked(endpoint, xrc))
    }

    pub fn connect(
        &mut self,
        site: &Site<'_>,
        plan: Plan,
        ours: &Address,
        theirs: &Address,
    ) -> Result<()> {
        let mut chosen = QpAttributes::new().send_psn(ours.endpoint.psn);
        chosen.mtu = plan.terms.mtu.and_then(Mtu::from_bytes);
        let peer = &theirs.endpoint;
        match self {
            Self::Rc(pair) => site.connect(&pair.qp, peer, chosen),
            Self::Uc(pair) => site.connect(&pair.qp, peer, chosen),
            Self::Ud { pair, pd, to } => {
                *to = Some((pd.create_address(&site.path(&pair.qp, peer)?)?, peer.qpn));
                Ok(pair.qp.activate()?)
            }
            Self::Xrc { sender, receiver, to, .. } => {
                let mut their_sender = *peer;
                (their_sender.qpn, *to) = theirs.xrc.context("the peer does not use XRC")?;
                site.connect(receiver, &their_sender, chosen)?;
                site.connect(sender, peer, chosen)
            }
        }
    }

    /// Posts a receive.
    pub fn offer(&mut self, buf: Buf) -> Result<()> {
        match self {
            Self::Rc(pair) => pair.offer(buf),
            Self::Uc(pair) => pair.offer(buf),
            Self::Ud { pair, .. } => pair.offer(buf),
            Self::Xrc { srq, .. } => Ok(srq.post(0, buf)?),
        }
    }

    /// Posts a send.
    pub fn send(&mut self, buf: Buf) -> Result<()> {
        Ok(match self {
            Self::Rc(pair) => pair.qp.post_send(Request::send(buf)),
            Self::Uc(pair) => pair.qp.post_send(Request::send(buf)),
            Self::Ud { pair, to, .. } => {
                let (address, qpn) = to.as_ref().context("there is no peer yet")?;
                pair.qp.post_send(Request::datagram(buf, address.to(*qpn, QKEY)))
            }
            Self::Xrc { sender, to, .. } => sender.post_send(Request::send(buf).via(*to)),
        }?)
    }
}
