//! Where the two ends of a test are: the flags that `pingpong` and `bench` share.

use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bareverbs::{
    Connected, Device, Endpoint, LinkLayer, Mtu, Path, PortInfo, Profile, QpAttributes, QpConfig,
    QpControl, Transport,
};
use serde::Serialize;

use crate::cards::{self, Card, Links};
use crate::lab::{self, WithStrikes};
use crate::link::{Link, Listener};
use crate::messenger::{Messenger, next_client};
use crate::numbers::{self, MAX_BYTES, count};
use crate::output::Output;
use crate::route::{self, Network, Route, Way};

/// The card, its port and the peer.
#[derive(Debug, clap::Args)]
#[group(id = "place")]
#[command(next_help_heading = "Card and peer")]
#[command(mut_group("network", |group| group.requires("rdma_cm")))]
#[command(mut_group("way", |group| group.requires_all(["rdma_cm", "host"])))]
pub struct Args {
    /// The server to connect to. Without it, a real card waits for a client
    #[arg(value_parser = host)]
    host: Option<String>,
    /// A model, a kernel name (mlx4_0), a GUID, or vfio: and a PCI address [default: model:mlx4; with -R, by the route]
    #[arg(short, long, alias = "ib-dev")]
    device: Option<String>,
    /// Meet a bareverbs peer through the RDMA connection manager, in place of TCP
    #[arg(short = 'R', long = "rdma_cm", alias = "rdma-cm", conflicts_with_all = ["loopback", "gid_index", "sl"])]
    rdma_cm: bool,
    #[command(flatten)]
    way: Way,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    links: Links,
    /// Run both ends on one card
    #[arg(long, conflicts_with = "host")]
    loopback: bool,
    /// The server's port
    #[arg(short, long, default_value = "18515", value_parser = count::<u16>(1..=0xffff))]
    port: u16,
    /// The address that the server listens on
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0", conflicts_with = "host")]
    bind: IpAddr,
    /// The card's port [default: 1; with -R, by the route]
    #[arg(short, long, value_name = "N", value_parser = numbers::port)]
    ib_port: Option<u8>,
    /// The local GID [default: none on InfiniBand, the most routable on Ethernet]
    #[arg(short, long, alias = "gid-idx", value_name = "N", value_parser = numbers::limited::<u16>(0, "the index of the port's last GID"))]
    gid_index: Option<u16>,
    /// The service level: 0 to 15 on InfiniBand, 0 to 7 on Ethernet
    #[arg(short = 'l', long, value_name = "N", default_value = "0", value_parser = service_level)]
    sl: u8,
    /// How long a silent peer or card is waited for
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = count::<u64>(1..=86_400))]
    timeout: u64,
    #[command(flatten)]
    trace: crate::trace::Trace,
    #[command(flatten)]
    lab: lab::Args,
}

impl Args {
    /// Where the connection manager is to take us, if it is used.
    fn route(&self) -> Result<Option<Route>> {
        Ok(match &self.host {
            _ if !self.rdma_cm => None,
            Some(host) => Some(Route::client(route::find(host, self.port)?, self.way)),
            None => Some(Route::server((self.bind, self.port).into())),
        })
    }
}

fn host(text: &str) -> Result<String> {
    ensure!(!text.starts_with('-'), "it is neither a host nor a flag of this command");
    Ok(text.into())
}

fn service_level(text: &str) -> Result<u8> {
    let level = count(0..=15)(text).ok();
    level.context("give a service level: 0 to 15 on InfiniBand, or 0 to 7 on Ethernet")
}

/// Which ends of a test this process runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Both,
    Client,
    Server,
}

/// A card whose port is up, and how to use it.
#[derive(Debug)]
pub struct Site<'a> {
    pub card: Card,
    pub port: PortInfo,
    ib_port: u8,
    /// The path that the connection manager has found to the peer.
    found: OnceLock<Path>,
    args: &'a Args,
}

/// The cards of a test.
#[derive(Debug)]
pub struct Sites<'a> {
    pub role: Role,
    pub near: Site<'a>,
    /// A model's twin on the same fabric.
    twin: Option<Site<'a>>,
    route: Option<Route>,
}

impl<'a> Sites<'a> {
    /// Opens the cards, and runs `test` on them.
    pub fn run<R>(
        args: &'a Args,
        output: Output,
        test: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<WithStrikes<R>> {
        let (route, name) = (args.route()?, args.device.as_deref());
        let (name, port) = match &route {
            Some(route) => route.choose(name, args.ib_port)?,
            None => (name.unwrap_or(cards::default()).into(), args.ib_port.unwrap_or(1)),
        };
        let profile =
            route.as_ref().map_or(Profile::new(), |route| route.profile(args.network, port));
        let profile = args.links.of(profile);
        args.lab.run(&[&name], if args.loopback { 1 } else { 2 }, |fabric| {
            let open = || Card::open_with(&name, fabric, &args.trace, &profile);
            let sites = Self::open(args, open, port, route, output);
            let outcome = sites.and_then(|it| it.check(test(&it)));
            args.trace.finish(outcome)
        })
    }

    fn open(
        args: &'a Args,
        open: impl Fn() -> Result<Card>,
        port: u8,
        route: Option<Route>,
        output: Output,
    ) -> Result<Self> {
        let card = open()?;
        let role = match (&args.host, card.model()) {
            (Some(host), Some(_)) => anyhow::bail!(
                "{} runs both ends in this process and cannot reach {host:?}; name a real card \
                 with --device, or start both ends under `bareverbs run`",
                card.name
            ),
            (Some(_), None) => Role::Client,
            (None, None) if !args.loopback => Role::Server,
            (None, _) => Role::Both,
        };
        let twin = card.model().filter(|_| !args.loopback);
        let twin = twin.map(|_| Site::new(open()?, port, args)).transpose()?;
        card.wait_for_port(port, output)?;
        Ok(Self { role, near: Site::new(card, port, args)?, twin, route })
    }

    /// Where the other end runs, if it runs in this process.
    pub fn far(&self) -> &Site<'a> {
        self.twin.as_ref().unwrap_or(&self.near)
    }

    /// How many of the two ends the near card holds.
    pub fn ends_on_near_card(&self) -> u32 {
        if self.role == Role::Both && self.twin.is_none() { 2 } else { 1 }
    }

    /// Says in a line what is being used.
    pub fn describe(&self) -> String {
        let Card { name, .. } = &self.near.card;
        let ends = match self.role {
            Role::Both if self.twin.is_some() => "two cards in this process",
            Role::Both => "both ends on one card",
            Role::Client => "the client",
            Role::Server => "the server",
        };
        match self.near.card.software() {
            Some(card) => {
                format!("{name}, a software model ({}): {ends}", card.model().description())
            }
            None => format!("{name}, port {}: {ends}", self.near.ib_port),
        }
    }

    /// Connects to the server, or waits for a client.
    pub fn meet(&self, output: Output) -> Result<Link> {
        let (args, timeout) = (self.near.args, self.near.timeout());
        if let Some(route) = &self.route {
            return self.near.meet(route, output).map(|peer| Link::over(peer, timeout));
        }
        if let Some(host) = &args.host {
            return Link::connect(host, args.port, timeout);
        }
        let listener = Listener::bind((args.bind, args.port).into())?;
        output.note(format_args!("Waiting for a client on TCP port {}", args.port))?;
        listener.accept(timeout)
    }

    /// Fails if a model caught its driver in a mistake, which is then the cause of anything else.
    fn check<T>(&self, outcome: Result<T>) -> Result<T> {
        self.near.card.check().and(self.far().card.check()).and(outcome)
    }
}

impl<'a> Site<'a> {
    pub fn new(card: Card, ib_port: u8, args: &'a Args) -> Result<Self> {
        let port = card.device.wait_until_active(ib_port, card.port_start())?;
        let site = Self { card, port, ib_port, found: OnceLock::new(), args };
        args.gid_index.map_or(Ok(()), |index| site.check_gid(index)).map(|()| site)
    }

    /// Meets the peer through the connection manager, whose path the test's QPs then take.
    fn meet(&self, route: &Route, output: Output) -> Result<Messenger> {
        let (device, port, timeout) = (self.device(), self.ib_port, self.timeout());
        let peer = if self.args.host.is_some() {
            Messenger::connect(device, port, route, timeout)?
        } else {
            let incoming = next_client(&mut route.listen(&self.card, port, output)?)?;
            let came_by = incoming.port();
            ensure!(came_by == port, "a client came by port {came_by}; give --ib-port {came_by}");
            Messenger::accept(device, incoming, timeout)?
        };
        let path = peer.path()?;
        self.found.get_or_init(|| path);
        Ok(peer)
    }

    /// Refuses an index with no GID. Most of a table is empty, so its size is no range to state.
    fn check_gid(&self, index: u16) -> Result<()> {
        let (device, port) = (self.device(), self.ib_port);
        if index < self.port.gids && device.gid(port, index)?.is_some() {
            return Ok(());
        }
        let used = device.gids(port)?.map(|entry| entry.map(|entry| entry.index.to_string()));
        let used = used.collect::<Result<Vec<_>, _>>()?;
        let used = if used.is_empty() { "none".into() } else { used.join(", ") };
        let advice = match self.port.link_layer {
            LinkLayer::Ethernet => "each IP address of its interface adds some",
            _ => "InfiniBand needs none",
        };
        anyhow::bail!(
            "port {port} has no GID at index {index}; GID indexes in use: {used} ({advice})"
        )
    }

    pub fn device(&self) -> &Device {
        &self.card.device
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.args.timeout)
    }

    /// Whether packets carry GIDs, as they must on Ethernet.
    pub fn is_routed(&self) -> bool {
        self.args.gid_index.is_some() || self.port.link_layer == LinkLayer::Ethernet
    }

    /// Refuses an MTU that the port cannot carry.
    pub fn check_mtu(&self, mtu: Mtu) -> Result<()> {
        let most = self.port.active_mtu;
        ensure!(mtu <= most, "--mtu is {mtu}, but this port takes 256 to {most}");
        Ok(())
    }

    /// Refuses a message that is too large for the port, or for this program.
    pub fn check_size(&self, size: u32) -> Result<()> {
        let most = self.port.max_message_bytes.min(MAX_BYTES);
        ensure!(size <= most, "--size is {size}, but this port takes 0 to {most}");
        Ok(())
    }

    /// Puts a queue pair on this port.
    pub fn place<T: Transport>(&self, config: QpConfig<T>) -> QpConfig<T> {
        let config = config.port(self.ib_port);
        self.args.gid_index.map_or(config, |index| config.gid_index(index))
    }

    pub fn path<T: Transport>(&self, qp: &QpControl<T>, peer: &Endpoint) -> Result<Path> {
        if let Some(path) = self.found.get() {
            return Ok(*path);
        }
        let mut path = qp.path_to(peer).context("there is no path to the peer")?;
        path.service_level = self.args.sl;
        Ok(path)
    }

    pub fn connect<T: Connected>(
        &self,
        qp: &QpControl<T>,
        peer: &Endpoint,
        chosen: QpAttributes,
    ) -> Result<()> {
        let chosen = chosen.path(self.path(qp, peer)?);
        qp.connect_with(peer, &chosen).context("cannot connect the queue pair")
    }
}
