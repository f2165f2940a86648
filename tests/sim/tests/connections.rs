//! Two connection managers under loss, duplication, reordering and restarts; and many clients of one.
//!
//! `BAREVERBS_SEEDS` says how many seeds the simulation takes on each card.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bareverbs::connect::{Address, Config, Connection, Listener, Pending, Refusal, State};
use bareverbs::{
    Cq, Device, Error, Event, Pd, Profile, QpConfig, QpEvent, QpState, QueuePair, Request, Result,
    Status,
};
use bareverbs_model::{Card, Fabric, FabricOptions, Fault, Model, Resources, When};

const PORT: u16 = 7471;
/// Longer than any attempt or farewell may take.
const SETTLING: Duration = Duration::from_secs(40);

/// On Ethernet, card number `host` has an IPv4 address, and so needs ARP.
fn open(card: &Card, host: u8, profile: Profile) -> Device {
    let profile = profile.ipv4(Some(Ipv4Addr::new(192, 0, 2, host)));
    let device = Device::open_with(card.host().unwrap(), &profile).unwrap();
    device.wait_until_active(1, SETTLING).unwrap();
    device
}

fn address(device: &Device) -> Address {
    (Ipv6Addr::from(device.routable_gid(1).unwrap().gid).to_canonical(), PORT).into()
}

/// One end of an attempt, which its number names at both.
struct End {
    number: u32,
    is_client: bool,
    pending: Option<Pending<Connection>>,
    connection: Option<Connection>,
    qp: QueuePair,
}

/// Each is a client and a server.
struct Node {
    ends: Vec<End>,
    listener: Listener,
    /// The attempts that it has been offered since it started.
    offered: BTreeSet<u32>,
    cq: Cq,
    pd: Pd,
}

impl Node {
    fn new(card: &Card, host: u8) -> Self {
        let device = open(card, host, Profile::small().qps(64).regions(64));
        let listener = device.listen(address(&device), Config::new().backlog(4)).unwrap();
        let (cq, pd) = (device.create_cq(256).unwrap(), device.create_pd().unwrap());
        Self { ends: Vec::new(), listener, offered: BTreeSet::new(), cq, pd }
    }

    fn qp(&self) -> QueuePair {
        self.pd.create_qp(&self.cq, &self.cq, QpConfig::reliable().depth(1)).unwrap()
    }

    /// Answers a request or two, and takes the outcomes that there are.
    fn step(&mut self, random: &mut fastrand::Rng, outcomes: &mut Outcomes) {
        self.pd.device().service().unwrap();
        while let Some(request) = self.listener.poll().unwrap().filter(|_| self.ends.len() < 24) {
            let number = number_in(request.data());
            assert!(self.offered.insert(number), "attempt {number} was offered twice");
            if random.u8(..5) == 0 {
                request.reject(&number.to_be_bytes()).unwrap();
                continue;
            }
            let qp = self.qp();
            let pending = Some(request.accept(&qp, &number.to_be_bytes()).unwrap());
            self.ends.push(End { number, is_client: false, pending, connection: None, qp });
        }
        self.ends.retain_mut(|end| {
            let Some(outcome) = end.pending.as_mut().and_then(|it| it.poll().transpose()) else {
                return true;
            };
            let mut pending = end.pending.take().unwrap();
            assert!(pending.poll().is_err(), "attempt {} has two outcomes", end.number);
            match &outcome {
                Ok(connection) => assert_eq!(number_in(connection.data()), end.number),
                Err(Error::NotConnected(_)) => assert_ne!(end.qp.state(), Ok(QpState::ReadyToSend)),
                Err(error) => panic!("attempt {}: {error}", end.number),
            }
            if end.is_client {
                assert_eq!(
                    outcomes.insert(end.number, outcome.as_ref().map(drop).map_err(|&it| it)),
                    None
                );
            }
            end.connection = outcome.ok();
            end.connection.is_some()
        });
    }

    /// The open connections: each one's number, whether it is the client's, its QP and the peer's.
    fn open(&self) -> impl Iterator<Item = (u32, bool, u32, u32)> {
        let is_open = |end: &&End| end.connection.as_ref().unwrap().state() == Ok(State::Open);
        self.ends.iter().filter(is_open).map(|end| {
            let remote = end.qp.query().unwrap().1.remote_qpn.unwrap();
            (end.number, end.is_client, end.qp.qpn().0, remote.0)
        })
    }
}

type Outcomes = BTreeMap<u32, Result<()>>;

fn number_in(data: &[u8]) -> u32 {
    u32::from_be_bytes(*data.first_chunk().unwrap())
}

fn simulate(model: Model, seed: u64) -> Outcomes {
    let (fabric, mut random) =
        (Fabric::with(FabricOptions::new().seed(seed)), fastrand::Rng::with_seed(seed));
    let cards = [(); 2].map(|()| fabric.add(model).unwrap());
    let mut nodes = vec![Node::new(&cards[0], 1), Node::new(&cards[1], 2)];
    for fault in [Fault::PacketLoss, Fault::PacketDuplication, Fault::PacketReordering] {
        fabric.inject(fault, When::Rate(0.3 * random.f64()));
    }
    let (mut outcomes, mut abandoned, mut attempts) = (Outcomes::new(), BTreeSet::new(), 0u32);
    let mut abandon =
        |end: &End| end.is_client && end.pending.is_some() && abandoned.insert(end.number);
    // The attempts from before a restart, whose farewells may have been lost with the card.
    let mut orphans = 0;
    for _ in 0..400 {
        let side = random.usize(..2);
        let (to, node) = (address(nodes[1 - side].pd.device()), &mut nodes[side]);
        match random.u16(..400) {
            0 => {
                cards[side].set_cable(1, false).unwrap();
                nodes.remove(side).ends.iter().for_each(|end| _ = abandon(end));
                cards[side].set_cable(1, true).unwrap();
                nodes.insert(side, Node::new(&cards[side], side as u8 + 1));
                orphans = attempts;
            }
            1..80 if node.ends.len() < 16 => {
                let (qp, number) = (node.qp(), attempts);
                let pending =
                    Some(node.pd.device().connect(&qp, to, &number.to_be_bytes()).unwrap());
                node.ends.push(End { number, is_client: true, pending, connection: None, qp });
                attempts += 1;
            }
            80..140 if !node.ends.is_empty() => {
                let index = random.usize(..node.ends.len());
                match &node.ends[index].connection {
                    Some(connection) if random.bool() => connection.disconnect().unwrap(),
                    _ => _ = abandon(&node.ends.swap_remove(index)),
                }
            }
            140..220 => node.pd.device().clock().pause(Duration::from_millis(random.u64(..60))),
            _ => node.step(&mut random, &mut outcomes),
        }
    }
    fabric.clear_faults();
    let end = fabric.now() + SETTLING;
    while fabric.now() < end {
        nodes.iter_mut().for_each(|node| node.step(&mut random, &mut outcomes));
        nodes[0].pd.device().clock().pause(Duration::from_millis(200));
    }

    assert!(nodes.iter().flat_map(|node| &node.ends).all(|end| end.pending.is_none()));
    assert_eq!(outcomes.len() + abandoned.len(), attempts as usize);
    let later = |end: &(u32, bool, u32, u32)| end.0 >= orphans;
    let mirrored =
        |(number, is_client, own, remote): (u32, bool, u32, u32)| (number, !is_client, remote, own);
    let ours: BTreeSet<_> = nodes[0].open().filter(later).collect();
    assert_eq!(ours, nodes[1].open().filter(later).map(mirrored).collect(), "half a connection");
    drop(nodes);
    for card in cards {
        assert_eq!((card.take_violations(), card.resources()), (vec![], Resources::default()));
    }
    outcomes
}

#[test]
fn every_attempt_ends_exactly_once_and_both_ends_agree() {
    let seeds = std::env::var("BAREVERBS_SEEDS").map_or(4, |it| it.parse().unwrap());
    for &model in Model::ALL {
        let mut seen = BTreeMap::new();
        for seed in 0..seeds {
            let outcomes = std::panic::catch_unwind(|| simulate(model, seed));
            for outcome in outcomes.unwrap_or_else(|_| panic!("{model}, seed {seed}")).values() {
                *seen.entry(format!("{outcome:?}")).or_insert(0) += 1;
            }
        }
        println!("{model}: {seen:?}");
        let rejected = format!("{:?}", Err::<(), _>(Error::from(Refusal::Rejected)));
        assert!(seen.contains_key("Ok(())") && seen.contains_key(&rejected), "{model}: {seen:?}");
    }
}

/// Of four cards with 250 clients each, one loses its cable and one is closed.
#[test]
fn a_server_of_a_thousand_clients_gets_back_all_that_the_dead_ones_held() -> Result<()> {
    const EACH: usize = 250;
    for &model in Model::ALL {
        let fabric = Fabric::new();
        let cards = [(); 5].map(|()| fabric.add(model).unwrap());
        let server = open(&cards[0], 1, Profile::new().qps(1001));
        let mut listener = server.listen(address(&server), Config::new())?;
        let (pd, mut cq) = (server.create_pd()?, server.create_cq(2000)?);
        let (mut pool, config) = (pd.create_pool(2000, 8)?, QpConfig::reliable().depth(1));

        let mut clients = Vec::new();
        for (host, card) in (2..).zip(&cards[1..]) {
            let device = open(card, host, Profile::new());
            let (pd, cq) = (device.create_pd()?, device.create_cq(2 * EACH as u32)?);
            let start = |_| {
                let qp = pd.create_qp(&cq, &cq, config)?;
                Ok((device.connect(&qp, address(&server), b"")?, None, qp))
            };
            clients.push((0..EACH).map(start).collect::<Result<Vec<_>>>()?);
        }
        let (mut served, mut accepting) = (BTreeMap::new(), Vec::new());
        while served.len() < 4 * EACH {
            while let Some(request) = listener.poll()? {
                let mut qp = pd.create_qp(&cq, &cq, config)?;
                qp.post_recv(0, pool.take()?)?;
                accepting.push((request.accept(&qp, b"")?, qp));
            }
            for (pending, connection, _) in clients.iter_mut().flatten().filter(|it| it.1.is_none())
            {
                *connection = pending.poll()?;
            }
            for (mut pending, qp) in std::mem::take(&mut accepting) {
                match pending.poll()? {
                    Some(connection) => _ = served.insert(qp.qpn(), (qp, connection)),
                    None => accepting.push((pending, qp)),
                }
            }
            server.clock().pause(Duration::from_millis(1));
        }
        assert!(pd.create_qp(&cq, &cq, config).is_err(), "{model}: the numbers are all in use");

        cards[1].set_cable(1, false).unwrap();
        drop(clients.remove(0));
        let leaving = clients[0][0].2.device().clone();
        drop(clients.remove(0));
        let deadline = fabric.now() + SETTLING;
        while served.len() > 3 * EACH {
            assert!(fabric.now() < deadline, "{model}: {} are left", served.len());
            leaving.service()?;
            match server.wait_for_event(Duration::from_millis(1)) {
                Ok(Event::Qp(qpn, QpEvent::Disconnected)) => drop(served.remove(&qpn).unwrap()),
                Ok(_) | Err(Error::Timeout { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        // The dead show only when they are spoken to. A write of no bytes needs no key.
        for (qp, _) in served.values_mut() {
            qp.post_send(Request::write(
                bareverbs::Gather::none(),
                bareverbs::Remote::from_bytes([0; 12]),
            ))?;
        }
        let mut answered = 0;
        while served.len() > answered {
            let completion = cq.wait(SETTLING)?;
            match completion.status() {
                Status::Success => answered += 1,
                _ => drop(served.remove(&completion.qpn()).unwrap()),
            }
        }
        assert_eq!(answered, 2 * EACH, "{model}");
        let qps = std::iter::from_fn(|| pd.create_qp(&cq, &cq, config).ok()).collect::<Vec<_>>();
        let bufs = std::iter::from_fn(|| pool.take().ok()).collect::<Vec<_>>();
        assert_eq!((qps.len(), bufs.len()), (2 * EACH, 2000 - 2 * EACH), "{model}");
        drop((qps, bufs, served, clients, leaving, listener, pool, cq, pd, server));
        for card in cards {
            assert_eq!((card.take_violations(), card.resources()), (vec![], Resources::default()));
        }
    }
    Ok(())
}
