//! Reaching a peer through the connection manager: its address, and the card that leads there.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use bareverbs::Profile;
use bareverbs::connect::{Config, Listener};

use crate::cards::{self, Card};
use crate::numbers::count;
use crate::output::Output;

/// Half a second for each try, so that a peer in a busy virtual machine is not given up.
const PACKET_TIMEOUT: u8 = 17;

/// What a client may have to say of its way to the server.
#[derive(Clone, Copy, Debug, clap::Args)]
#[group(id = "way")]
pub struct Way {
    /// The client's own address. A RoCE card under VFIO takes it
    #[arg(long, alias = "source_ip", value_name = "ADDRESS")]
    source: Option<IpAddr>,
    /// Under VFIO on InfiniBand, the GID of the port that has the server's IP address
    #[arg(long, value_name = "GID")]
    via: Option<Ipv6Addr>,
}

/// The network of a RoCE card that has no kernel to know it.
#[derive(Clone, Copy, Debug, clap::Args)]
#[group(id = "network")]
pub struct Network {
    /// Under VFIO on Ethernet, the router and the length of our subnet's prefix, as in 192.0.2.1/24
    #[arg(long, value_name = "ADDRESS/LENGTH", value_parser = gateway)]
    gateway: Option<(IpAddr, u8)>,
    /// Under VFIO on Ethernet, the VLAN
    #[arg(long, value_name = "N", value_parser = count::<u16>(1..=4094))]
    vlan: Option<u16>,
}

fn gateway(text: &str) -> Result<(IpAddr, u8)> {
    let parsed = text.split_once('/').and_then(|(address, length)| {
        let address: IpAddr = address.trim().trim_matches(['[', ']']).parse().ok()?;
        let most = if address.is_ipv4() { 32 } else { 128 };
        Some((address, length.trim().parse().ok().filter(|&it| it <= most)?))
    });
    parsed.context("give an address and a prefix of at most 32 or 128 bits, as in 192.0.2.1/24")
}

/// Where a server listens, or where a client goes.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub address: SocketAddr,
    own: Option<IpAddr>,
    via: Option<Ipv6Addr>,
}

/// The addresses of a host that a user has named.
pub fn look_up(host: &str, port: u16) -> Result<impl Iterator<Item = SocketAddr>> {
    let host = host.trim().trim_start_matches('[').trim_end_matches(']');
    ensure!(host.matches(':').count() != 1, "{host:?} is not a host; give the port with --port");
    (host, port).to_socket_addrs().with_context(|| format!("cannot find the host {host:?}"))
}

/// A server listens on IPv4 by default, so that comes first.
pub fn find(host: &str, port: u16) -> Result<SocketAddr> {
    let address = look_up(host, port)?.min_by_key(SocketAddr::is_ipv6);
    address.with_context(|| format!("the host {host:?} has no address"))
}

impl Route {
    pub fn server(address: SocketAddr) -> Self {
        Self { address, own: Some(address.ip()).filter(|it| !it.is_unspecified()), via: None }
    }

    pub fn client(address: SocketAddr, Way { source, via }: Way) -> Self {
        Self { address, own: source, via }
    }

    /// The card to open, and its port, where the user has not named them.
    pub fn choose(&self, name: Option<&str>, port: Option<u8>) -> Result<(String, u8)> {
        let (name, routed): (String, _) = match name {
            Some(name) => (name.into(), 1),
            None if cards::default() == cards::SHARED => (cards::SHARED.into(), 1),
            None => cards::leading_to(self.address).with_context(|| {
                format!(
                    "found no card for {}; name one with --device, or start both ends under \
                     `bareverbs run`",
                    self.address.ip()
                )
            })?,
        };
        ensure!(
            cards::model(&name)?.is_none(),
            "{name} reaches only this process; start both ends under `bareverbs run --device {name}`"
        );
        Ok((name, port.unwrap_or(routed)))
    }

    /// Gives our address to a card that has no kernel to hold one.
    pub fn profile(&self, Network { gateway, vlan }: Network, port: u8) -> Profile {
        let profile = match self.own {
            Some(IpAddr::V4(own)) => Profile::new().ipv4(Some(own)),
            Some(IpAddr::V6(own)) if !own.is_unicast_link_local() => Profile::new().ipv6(Some(own)),
            _ => Profile::new(),
        };
        let profile = profile.addressed_port(port);
        gateway.map_or(profile, |(router, length)| profile.gateway(router, length)).vlan(vlan)
    }

    pub fn config(&self) -> Config {
        let mut config = Config::new().timeout(PACKET_TIMEOUT);
        (config.source, config.via) = (self.own, self.via.map(Into::into));
        config
    }

    /// Starts to listen, and says how to get here.
    pub fn listen(&self, card: &Card, port: u8, output: Output) -> Result<Listener> {
        let (address, name) = (self.address, &card.name);
        let listener = card.device.listen(address, self.config());
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        if card.is_under_vfio() {
            let gid = Ipv6Addr::from(card.device.routable_gid(port)?.gid).to_canonical();
            output.note(format_args!("Port {port} answers to {gid}"))?;
        }
        output.note(format_args!("Waiting for a client of {name} on {address}"))?;
        Ok(listener)
    }
}
