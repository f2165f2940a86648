//! `bareverbs bench`: the rate, bandwidth and latency of one operation on a reliable connection.

mod report;
mod requester;
mod responder;
#[cfg(test)]
mod tests;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use bareverbs::{Endpoint, Features, Mtu, Remote};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::lab::WithStrikes;
use crate::link::Link;
use crate::numbers::{self, MAX_BYTES, count};
use crate::output::Output;
use crate::site::{self, Role, Site, Sites};
use report::{Report, Row};
use requester::Requester;
use responder::Responder;

const SIZES: [u32; 5] = [8, 64, 512, 4 << 10, 64 << 10];
const ATOMIC_BYTES: u32 = 8;
/// How often a client tells the server, which may see none of its requests, that it still runs.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// The command line of `bareverbs bench`. A server does what its client asks for.
#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The operation
    #[arg(long, default_value = "write", ignore_case = true)]
    op: Op,
    /// Message sizes, between commas [default: 8,64,512,4k,64k; for atomic, 8]
    #[arg(short, long, alias = "sizes", value_name = "BYTES", value_delimiter = ',', value_parser = numbers::size)]
    size: Vec<u32>,
    /// Requests for each size's rate, and again for its latency
    #[arg(short = 'n', long, value_name = "N", default_value = "1000", value_parser = count::<u32>(1..=u32::MAX.into()))]
    iters: u32,
    /// Requests in flight while the rate is measured [default: 32, or as many as fit 2 MiB]
    #[arg(short, long, value_name = "N", value_parser = numbers::depth)]
    tx_depth: Option<u32>,
    /// The path's MTU, at most [default: the port's]
    #[arg(short, long, value_name = "BYTES", value_parser = numbers::mtu)]
    mtu: Option<Mtu>,
    #[command(flatten)]
    place: site::Args,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Op {
    /// Send, into the peer's receives
    Send,
    /// RDMA write
    Write,
    /// RDMA read
    Read,
    /// Fetch-and-add
    Atomic,
}

/// What the responder must be ready for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Plan {
    op: Op,
    largest: u32,
    iters: u32,
    tx_depth: u32,
}

impl Plan {
    /// Refuses what the card cannot do, whether the user or a client asks for it.
    fn check(&self, site: &Site<'_>) -> Result<()> {
        let (Self { op, largest, tx_depth, .. }, info) = (*self, site.device().info());
        ensure!(
            op != Op::Atomic || info.features.contains(Features::ATOMICS),
            "this card has no atomics; it takes --op send, write, read"
        );
        ensure!(largest <= MAX_BYTES, "--size is {largest}, but the most is {MAX_BYTES}");
        site.check_sizes(site.port.active_mtu, largest)?;
        numbers::fit_depth("--tx-depth", Some(tx_depth), 1, largest, info.limits.queue_depth)
            .map(drop)
    }
}

/// What a client says after its plan and its endpoint.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Word {
    Running,
    Done,
}

pub fn run(args: &Args, output: Output) -> Result<WithStrikes<Report>> {
    let sizes = match (args.op, &args.size[..]) {
        (Op::Atomic, []) => &[ATOMIC_BYTES],
        (_, []) => &SIZES[..],
        (_, sizes) => sizes,
    };
    ensure!(
        args.op != Op::Atomic || sizes.iter().all(|&size| size == ATOMIC_BYTES),
        "an atomic is always {ATOMIC_BYTES} bytes; leave --size out"
    );
    Sites::run(&args.place, output, |sites| measure(sites, args, sizes, output))
}

fn measure(sites: &Sites<'_>, args: &Args, sizes: &[u32], output: Output) -> Result<Report> {
    let site = &sites.near;
    if sites.role == Role::Server {
        output.note(sites.describe())?;
        let (plan, mtu) = serve(site, sites.meet(output)?)?;
        return Ok(Report::new(sites, plan, mtu, Vec::new()));
    }
    let largest = sizes.iter().copied().max().unwrap_or(0);
    let limit = site.device().info().limits.queue_depth;
    let tx_depth = numbers::fit_depth("--tx-depth", args.tx_depth, 32, largest, limit)?;
    let plan = Plan { op: args.op, largest, iters: args.iters, tx_depth };
    let mtu = args.mtu.unwrap_or(site.port.active_mtu);
    site.check_sizes(mtu, largest).and_then(|()| plan.check(site))?;

    let mut requester = Requester::new(site, plan, mtu)?;
    output.note(sites.describe())?;
    let rows = if sites.role == Role::Both {
        let mut responder = Responder::new(sites.far(), plan, &requester.endpoint)?;
        requester.connect(site, &responder.endpoint, responder.target())?;
        sweep(&mut requester, Some(&mut responder), sizes)?
    } else {
        drive(site, &mut requester, sites.meet(output)?, sizes)?
    };
    Ok(Report::new(sites, plan, requester.endpoint.mtu, rows))
}

/// Measures against a server.
fn drive(
    site: &Site<'_>,
    requester: &mut Requester,
    mut link: Link,
    sizes: &[u32],
) -> Result<Vec<Row>> {
    link.greet("bench")?;
    link.send(&(requester.plan, requester.endpoint))?;
    let (endpoint, target): (Endpoint, Remote) = link.receive("the server's endpoint")?;
    requester.connect(site, &endpoint, target)?;
    requester.watch.link = Some(link);
    let rows = sweep(requester, None, sizes)?;
    requester.watch.link.as_mut().map_or(Ok(()), |link| link.send(&Word::Done))?;
    Ok(rows)
}

/// Answers one client until it is done.
fn serve(site: &Site<'_>, mut link: Link) -> Result<(Plan, Mtu)> {
    link.greet("bench")?;
    let (plan, endpoint): (Plan, Endpoint) = link.receive("the client's plan")?;
    plan.check(site).map_err(|error| error.context("the client asks for too much"))?;
    let mut responder = Responder::new(site, plan, &endpoint)?;
    link.send(&(responder.endpoint, responder.target()))?;
    thread::scope(|scope| {
        let client = scope.spawn(move || -> Result<()> {
            while link.receive::<Word>("a word from the client")? != Word::Done {}
            Ok(())
        });
        while plan.op == Op::Send && !client.is_finished() {
            responder.refill()?;
        }
        client.join().map_err(|_| anyhow!("the thread that listens to the client failed"))?
    })?;
    Ok((plan, endpoint.mtu.min(responder.endpoint.mtu)))
}

/// Measures each size, with a progress bar if standard error is a terminal.
fn sweep(
    requester: &mut Requester,
    mut local: Option<&mut Responder>,
    sizes: &[u32],
) -> Result<Vec<Row>> {
    let style = ProgressStyle::with_template("{msg:>16} {wide_bar} {percent:>3}%")?;
    let bar = ProgressBar::new(requester.requests_per_size() * sizes.len() as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let mut last_beat = Instant::now();
    let mut progress = |requests: u32, link: Option<&mut Link>| {
        bar.inc(requests.into());
        match link {
            Some(link) if last_beat.elapsed() >= HEARTBEAT => {
                last_beat = Instant::now();
                link.send(&Word::Running)
            }
            _ => Ok(()),
        }
    };
    let measure = |&size: &u32| {
        bar.set_message(format!("{size} bytes"));
        requester.measure(size, local.as_deref_mut(), &mut progress)
    };
    sizes.iter().map(measure).collect()
}
