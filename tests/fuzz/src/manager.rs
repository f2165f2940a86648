//! A program connects, finds and joins, while a stranger on each card sends the other altered copies
//! of the MADs that it has seen. So the copies have live IDs, and come from the right port.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arbitrary::{Arbitrary, Unstructured};
use bareverbs::connect::{
    Address, Config, Connection, Listener, Membership, Pending, QKEY, Service,
};
use bareverbs::{
    AddressHandle, Cq, Datagram, Device, Error, Pd, Pool, Profile, QpConfig, Qpn, QueuePair,
    Request, Result,
};
use bareverbs_model::{Fabric, Model, Resources};

const MAD_BYTES: usize = 256;
const GENERAL_QKEY: u32 = 0x8001_0000;

#[derive(Arbitrary, Debug)]
enum Step {
    Connect,
    Accept,
    Reject,
    Find,
    Answer,
    Join(u8),
    Poll,
    Disconnect(u8),
    Drop(u8),
    Pause(u8),
    /// Sends one of the latest MADs again, with some bytes changed. `to` may be the manager's own QP.
    Replay {
        which: u8,
        changes: [Option<(u8, u8)>; 3],
        to: Option<u8>,
    },
}

#[allow(dead_code, reason = "some are only kept")]
enum Held {
    Connecting(Pending<Connection>, QueuePair),
    Connected(Connection, QueuePair),
    Finding(Pending<Service>),
    Joining(Pending<Membership>),
    Joined(Membership),
}

struct Node {
    held: Vec<Held>,
    listeners: (Listener, Listener<Datagram>),
    stranger: QueuePair<Datagram>,
    datagrams: QueuePair<Datagram>,
    way: Option<AddressHandle>,
    pool: Pool,
    cq: Cq,
    pd: Pd,
}

fn address(device: &Device) -> Result<Address> {
    Ok((std::net::Ipv6Addr::from(device.routable_gid(1)?.gid).to_canonical(), 1).into())
}

impl Node {
    fn new(device: &Device) -> Result<Self> {
        device.wait_until_active(1, Duration::from_secs(5))?;
        let (pd, cq, config) =
            (device.create_pd()?, device.create_cq(256)?, Config::new().backlog(4));
        let listeners = (
            device.listen(address(device)?, config)?,
            device.listen_datagram(address(device)?, config)?,
        );
        let [stranger, datagrams] =
            [GENERAL_QKEY, QKEY].map(|it| pd.create_qp(&cq, &cq, QpConfig::datagram(it)));
        let (stranger, datagrams, pool) = (stranger?, datagrams?, pd.create_pool(16, MAD_BYTES)?);
        stranger.activate().and_then(|()| datagrams.activate())?;
        Ok(Self { held: Vec::new(), listeners, stranger, datagrams, way: None, pool, cq, pd })
    }

    fn take(
        &mut self,
        step: &Step,
        peer: Address,
        seen: &Mutex<Vec<[u8; MAD_BYTES]>>,
    ) -> Result<()> {
        let (device, count) = (self.pd.device().clone(), self.held.len().max(1));
        let qp = || self.pd.create_qp(&self.cq, &self.cq, QpConfig::reliable().depth(1));
        match *step {
            Step::Connect => {
                let qp = qp()?;
                self.held.push(Held::Connecting(device.connect(&qp, peer, b"hello")?, qp));
            }
            Step::Accept => {
                let (qp, Some(request)) = (qp()?, self.listeners.0.poll()?) else { return Ok(()) };
                self.held.push(Held::Connecting(request.accept(&qp, b"welcome")?, qp));
            }
            Step::Reject => self.listeners.0.poll()?.map_or(Ok(()), |it| it.reject(b"no"))?,
            Step::Find => self.held.push(Held::Finding(device.find(
                &self.datagrams,
                peer,
                b"",
                Config::new(),
            )?)),
            Step::Answer => {
                self.listeners.1.poll()?.map_or(Ok(()), |it| it.accept(&self.datagrams, b""))?
            }
            Step::Join(group) => {
                let group =
                    (std::net::IpAddr::from([0xff0e, 0, 0, 0, 0, 0, 0, u16::from(group % 4)]), 0);
                self.held.push(Held::Joining(device.join(
                    &self.datagrams,
                    group,
                    Config::new(),
                )?));
            }
            Step::Poll => {
                self.held = std::mem::take(&mut self.held).into_iter().filter_map(poll).collect()
            }
            Step::Disconnect(which) => {
                if let Some(Held::Connected(connection, _)) =
                    self.held.get(usize::from(which) % count)
                {
                    connection.disconnect()?;
                }
            }
            Step::Drop(which) => {
                (!self.held.is_empty()).then(|| self.held.remove(usize::from(which) % count));
            }
            Step::Pause(time) => {
                device.clock().pause(Duration::from_millis(u64::from(time).pow(2) / 4))
            }
            Step::Replay { which, changes, to } => {
                let mad = seen.lock().unwrap().iter().rev().nth(usize::from(which % 16)).copied();
                let (Some(mut mad), Some(way)) = (mad, &self.way) else { return Ok(()) };
                changes.into_iter().flatten().for_each(|(at, value)| mad[usize::from(at)] = value);
                // The manager's QP was the first on its card, and so is a little before the stranger's.
                let qpn = to
                    .map_or(1, |back| self.stranger.qpn().0.saturating_sub((back % 2 + 1).into()));
                let request =
                    Request::datagram(self.pool.take_with(&mad)?, way.to(Qpn(qpn), GENERAL_QKEY));
                self.stranger.post_send(request)?;
            }
        }
        while self.cq.poll()?.is_some() || device.next_event()?.is_some() {}
        device.service()
    }
}

fn poll(held: Held) -> Option<Held> {
    Some(match held {
        Held::Connecting(mut pending, qp) => match pending.poll().ok()? {
            Some(connection) => Held::Connected(connection, qp),
            None => Held::Connecting(pending, qp),
        },
        Held::Finding(mut pending) => {
            pending.poll().ok()?.is_none().then_some(Held::Finding(pending))?
        }
        Held::Joining(mut pending) => {
            pending.poll().ok()?.map_or(Held::Joining(pending), Held::Joined)
        }
        other => other,
    })
}

pub fn run(bytes: &[u8]) {
    let (mut input, fabric) = (Unstructured::new(bytes), Fabric::new());
    let model = *input.choose(Model::ALL).unwrap_or(&Model::ALL[0]);
    let cards = [(); 2].map(|()| fabric.add(model).unwrap());
    let seen = Arc::new(Mutex::new(Vec::new()));
    let tapped = seen.clone();
    fabric.set_tap(move |packet| {
        // After the MAD come the invariant CRC and, on InfiniBand, the variant one.
        let trailer =
            if packet.layer == bareverbs_model::wire::LinkLayer::InfiniBand { 6 } else { 4 };
        let mad = packet.bytes[..packet.bytes.len().saturating_sub(trailer)].last_chunk();
        tapped.lock().unwrap().extend(mad);
    });
    let profile = Profile::small().qps(16).multicast_groups(4);
    let mut nodes = cards.each_ref().map(|card| {
        Node::new(&Device::open_with(card.host().unwrap(), &profile).unwrap()).unwrap()
    });
    let peers = [1, 0].map(|side| {
        (address(nodes[side].pd.device()).unwrap(), nodes[side].stranger.endpoint().unwrap())
    });
    for (node, (_, endpoint)) in nodes.iter_mut().zip(&peers) {
        node.way = Some(node.pd.create_address(&node.stranger.path_to(endpoint).unwrap()).unwrap());
    }
    let next = || (!input.is_empty()).then(|| input.arbitrary::<(bool, Step)>().ok())?;
    for (side, step) in std::iter::from_fn(next).take(200) {
        let outcome = nodes[usize::from(side)].take(&step, peers[usize::from(side)].0, &seen);
        assert!(
            !matches!(outcome, Err(Error::DeviceGone | Error::BadCard { .. })),
            "{step:?}: {outcome:?}"
        );
    }
    drop(nodes);
    for card in cards {
        assert_eq!((card.take_violations(), card.resources()), (vec![], Resources::default()));
    }
}
