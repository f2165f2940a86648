//! `bareverbs rping`: librdmacm's `rping`, with its flags.

mod protocol;

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bareverbs::Device;
use bareverbs::connect::{Incoming, Listener};
use bareverbs_model::Fabric;
use serde::Serialize;

use crate::cards::{Card, Links};
use crate::messenger::{Messenger, next_client};
use crate::numbers::{self, count};
use crate::output::{self, Output};
use crate::route::{self, Network, Route, Way};
use crate::site::Role;
use crate::trace::Trace;
use protocol::{MAX_PING, Pinger};

/// How many clients a persistent server has at once.
const MAX_CLIENTS: usize = 32;

/// The command line of `bareverbs rping`. Short flags and defaults are the stock tool's, but for `-d`.
#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(group = clap::ArgGroup::new("role").required(true))]
#[command(mut_arg("source", |arg| arg.short('I')))]
pub struct Args {
    /// Wait for a client
    #[arg(short, long, group = "role", conflicts_with = "way")]
    server: bool,
    /// Connect to the server at --address
    #[arg(short, long, group = "role", requires = "address")]
    client: bool,
    /// The server's address. A server's RoCE card under VFIO takes it [default: any]
    #[arg(short, long)]
    address: Option<String>,
    /// The server's port
    #[arg(short, long, default_value = "7174", value_parser = count::<u16>(1..=0xffff))]
    port: u16,
    /// How many pings a client sends; 0 is no end
    #[arg(short = 'C', long, value_name = "N", default_value = "0", value_parser = count::<u32>(0..=u32::MAX.into()))]
    count: u32,
    /// Bytes in a client's ping, up to 65535. A stock server needs as many
    #[arg(short = 'S', long, value_name = "BYTES", default_value = "64", value_parser = size)]
    size: u32,
    #[command(flatten)]
    links: Links,
    /// Print each ping, and the driver's log
    #[arg(short, long)]
    verbose: bool,
    /// The stock tool's flag for checking what comes back, which we do unasked
    #[arg(short = 'V', long = "validate")]
    _validate: bool,
    /// Serve any number of clients, 32 at a time
    #[arg(short = 'P', long, conflicts_with = "client")]
    persistent: bool,
    /// A kernel name (mlx5_0), a GUID, or vfio: and a PCI address [default: by the route to --address]
    #[arg(short, long)]
    device: Option<String>,
    /// The card's port [default: by the route, or 1]
    #[arg(short, long, value_name = "N", value_parser = numbers::port)]
    ib_port: Option<u8>,
    /// How long a silent peer or card is waited for
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = count::<u64>(1..=86_400))]
    timeout: u64,
    #[command(flatten)]
    way: Way,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    trace: Trace,
}

fn size(text: &str) -> Result<u32> {
    let size = numbers::size(text).ok().filter(|size| (1..=MAX_PING).contains(size));
    size.with_context(|| format!("give a number of bytes such as 4096 or 4k, from 1 to {MAX_PING}"))
}

#[derive(Debug, Serialize)]
pub struct Report {
    device: String,
    model: bool,
    role: Role,
    peer: String,
    pings: u64,
    seconds: f64,
}

pub fn run(args: &Args, output: Output) -> Result<Report> {
    let address = match &args.address {
        Some(host) => route::find(host, args.port)?,
        None => (Ipv4Addr::UNSPECIFIED, args.port).into(),
    };
    let route = if args.server { Route::server(address) } else { Route::client(address, args.way) };
    let (name, port) = route.choose(args.device.as_deref(), args.ib_port)?;
    let card = Card::open_with(
        &name,
        &Fabric::new(),
        &args.trace,
        &args.links.of(route.profile(args.network, port)),
    )?;
    card.wait_for_port(port, output)?;
    let outcome = meet(args, &card, port, &route, output);
    args.trace.finish(card.check().and(outcome))
}

fn meet(args: &Args, card: &Card, port: u8, route: &Route, output: Output) -> Result<Report> {
    let timeout = Duration::from_secs(args.timeout);
    let pinger = Pinger { timeout, shown: args.verbose.then_some(output) };
    let (role, mut messenger) = if args.server {
        let mut listener = route.listen(card, port, output)?;
        if args.persistent {
            return serve_all(&card.device, listener, pinger).map(|never| match never {});
        }
        (Role::Server, Messenger::accept(&card.device, next_client(&mut listener)?, timeout)?)
    } else {
        (Role::Client, Messenger::connect(&card.device, port, route, timeout)?)
    };
    let start = Instant::now();
    let pings = match role {
        Role::Server => pinger.answer(&mut messenger),
        _ => pinger.ping(&mut messenger, args.size, args.count),
    }?;
    Ok(Report {
        device: card.name.clone(),
        model: card.software().is_some(),
        role,
        peer: messenger.peer().to_string(),
        pings,
        seconds: start.elapsed().as_secs_f64(),
    })
}

/// Gives each client a thread. One that fails ends no other.
fn serve_all(
    device: &Device,
    mut listener: Listener,
    pinger: Pinger,
) -> Result<std::convert::Infallible> {
    let device = Arc::new(device.clone());
    let serve = move |device: &Device, incoming: Incoming| {
        pinger.answer(&mut Messenger::accept(device, incoming, pinger.timeout)?)
    };
    loop {
        let incoming = next_client(&mut listener)?;
        let peer = incoming.peer();
        if Arc::strong_count(&device) > MAX_CLIENTS {
            output::complain(&format!("refused {peer}: {MAX_CLIENTS} clients are the limit"));
            continue;
        }
        let device = device.clone();
        let thread = thread::Builder::new().spawn(move || {
            if let Err(error) = serve(&device, incoming) {
                output::complain(&format!("error: client {peer}: {error:#}"));
            }
        });
        thread.context("cannot start a thread")?;
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, pings, seconds, .. } = self;
        match self.role {
            Role::Server => write!(f, "{pings} pings from {peer} answered in {seconds:.3} s"),
            _ => write!(f, "{pings} pings to {peer} came back unchanged in {seconds:.3} s"),
        }
    }
}
