//! `bareverbs pingpong`: round trips between two ends, with every byte checked.

mod address;
mod end;
mod handshake;
mod payload;
mod queues;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bareverbs::Mtu;
use serde::{Deserialize, Serialize};

use crate::failure;
use crate::lab::WithStrikes;
use crate::link::Link;
use crate::numbers::{self, count};
use crate::output::Output;
use crate::site::{self, Role, Site, Sites};
use end::End;
use handshake::Peer;
use payload::Leg;

/// The command line of `bareverbs pingpong`. Short flags and defaults are `ibv_rc_pingpong`'s.
#[derive(Debug, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The transport
    #[arg(long, default_value = "rc", ignore_case = true)]
    transport: Transport,
    /// Bytes in a message, such as 4096 or 4k [default: 4096; for UD, 1024]
    #[arg(short, long, value_name = "BYTES", value_parser = numbers::size)]
    size: Option<u32>,
    /// Round trips [default: 1000; for XRC between two processes, 5]
    #[arg(short = 'n', long, value_name = "N", value_parser = count::<u32>(1..=u32::MAX.into()))]
    iters: Option<u32>,
    /// The path's MTU. UD always has the port's
    #[arg(short, long, value_name = "BYTES", default_value = "1024", value_parser = numbers::mtu)]
    mtu: Mtu,
    /// Receives to keep posted [default: 500, or as many as fit 2 MiB]
    #[arg(short, long, value_name = "N", value_parser = numbers::depth)]
    rx_depth: Option<u32>,
    /// Take receives from a shared receive queue, as XRC always does
    #[arg(long)]
    srq: bool,
    /// Sleep on completion events instead of polling
    #[arg(short, long)]
    events: bool,
    /// The stock tools' flag for checking payloads, which we do unasked.
    #[arg(short = 'c', long = "chk", hide = true)]
    _check: bool,
    #[command(flatten)]
    place: site::Args,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Transport {
    /// Reliable connection
    Rc,
    /// Unreliable connection
    Uc,
    /// Unreliable datagrams
    Ud,
    /// Extended reliable connection
    Xrc,
}

/// What both ends must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Terms {
    transport: Transport,
    size: u32,
    iters: u32,
    /// In bytes. UD has no path MTU.
    mtu: Option<u32>,
}

/// What one end does.
#[derive(Clone, Copy, Debug, Serialize)]
struct Plan {
    #[serde(flatten)]
    terms: Terms,
    rx_depth: u32,
    srq: bool,
    events: bool,
}

impl Plan {
    /// Fills in the defaults, and refuses what the card cannot do.
    fn new(args: &Args, site: &Site<'_>, role: Role) -> Result<Self> {
        let Args { transport, events, .. } = *args;
        let (is_ud, is_xrc) = (transport == Transport::Ud, transport == Transport::Xrc);
        let size = args.size.unwrap_or(if is_ud { 1024 } else { 4096 });
        let iters = args.iters.unwrap_or(if is_xrc && role != Role::Both { 5 } else { 1000 });
        if is_ud {
            let most = site.port.active_mtu.bytes();
            ensure!(size <= most, "--size is {size}, but UD takes 0 to {most}, this port's MTU");
        } else {
            site.check_mtu(args.mtu).and_then(|()| site.check_size(size))?;
        }
        let (srq, info) = (args.srq || is_xrc, site.device().info());
        queues::check_support(info.features, transport, srq)?;
        let limit = if srq { info.limits.srq_depth } else { info.limits.queue_depth };
        let limit = limit.min(info.limits.cq_capacity);
        let rx_depth = numbers::fit_depth("--rx-depth", args.rx_depth, 500, size, limit)?;
        let terms = Terms { transport, size, iters, mtu: (!is_ud).then(|| args.mtu.bytes()) };
        Ok(Self { terms, rx_depth, srq, events })
    }
}

/// How a run went.
#[derive(Debug)]
struct Outcome {
    peer: Peer,
    verified: u32,
    elapsed: Duration,
}

#[derive(Debug, Serialize)]
pub struct Report {
    device: String,
    model: bool,
    role: Role,
    peer: Peer,
    #[serde(flatten)]
    plan: Plan,
    verified: u32,
    seconds: f64,
    round_trip_us: f64,
    bytes_per_second: f64,
}

pub fn run(args: &Args, output: Output) -> Result<WithStrikes<Report>> {
    Sites::run(&args.place, output, |sites| bounce(sites, args, output))
}

fn bounce(sites: &Sites<'_>, args: &Args, output: Output) -> Result<Report> {
    let Sites { role, near, .. } = sites;
    let plan = Plan::new(args, near, *role)?;
    let outcome = End::new(near, plan).and_then(|end| {
        output.note(sites.describe())?;
        match role {
            Role::Both => run_both(end, End::new(sites.far(), plan)?),
            role => run_one(end, sites.meet(output)?, *role),
        }
    });
    let Outcome { peer, verified, elapsed } = outcome?;
    let (seconds, iters) = (elapsed.as_secs_f64(), f64::from(plan.terms.iters));
    Ok(Report {
        device: near.card.name.clone(),
        model: near.card.software().is_some(),
        role: *role,
        peer,
        plan,
        verified,
        seconds,
        round_trip_us: seconds * 1e6 / iters,
        bytes_per_second: 2.0 * f64::from(plan.terms.size) * iters / seconds,
    })
}

/// Runs both ends in turn, on one thread.
fn run_both(mut near: End<'_>, mut far: End<'_>) -> Result<Outcome> {
    near.connect(&far.address, Peer::Bareverbs)?;
    far.connect(&near.address, Peer::Bareverbs)?;
    let elapsed = rounds(near.plan.terms.iters, |round| {
        let outcome = (near.send(Leg::Ping, round))
            .and_then(|()| far.receive(Leg::Ping, round))
            .and_then(|()| far.send(Leg::Pong, round))
            .and_then(|()| near.receive(Leg::Pong, round));
        outcome
            .map_err(|it| failure::explain(it, || near.first_error().or_else(|| far.first_error())))
    })?;
    Ok(Outcome { peer: Peer::Bareverbs, verified: near.verified.min(far.verified), elapsed })
}

/// Runs one end against the peer at the other end of `link`.
fn run_one(mut end: End<'_>, link: Link, role: Role) -> Result<Outcome> {
    let peer = handshake::begin(&mut end, link, role)?;
    play(end, peer, role)
}

/// Runs an end that has been connected.
fn play(mut end: End<'_>, peer: Peer, role: Role) -> Result<Outcome> {
    // In the stock XRC tool it is the server that begins.
    let begins = (role == Role::Client) != (end.plan.terms.transport == Transport::Xrc);
    let elapsed = rounds(end.plan.terms.iters, |round| {
        let outcome = if begins {
            end.send(Leg::Ping, round).and_then(|()| end.receive(Leg::Pong, round))
        } else {
            end.receive(Leg::Ping, round).and_then(|()| end.send(Leg::Pong, round))
        };
        let outcome = outcome.map_err(|error| failure::explain(error, || end.first_error()));
        outcome.map_err(|error| if round == 1 { end.advise(error) } else { error })
    })?;
    end.watch.link.as_mut().map_or(Ok(()), |link| handshake::finish(link, role))?;
    Ok(Outcome { peer, verified: end.verified, elapsed })
}

fn rounds(iters: u32, mut each: impl FnMut(u32) -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    for round in 1..=iters {
        each(round).with_context(|| format!("round trip {round} of {iters}"))?;
    }
    Ok(start.elapsed())
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "rc",
            Self::Uc => "uc",
            Self::Ud => "ud",
            Self::Xrc => "xrc",
        })
    }
}

impl fmt::Display for Terms {
    /// As the flags that ask for them.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transport, size, iters, mtu } = self;
        write!(f, "--transport {transport} --size {size} --iters {iters}")?;
        mtu.map_or(Ok(()), |mtu| write!(f, " --mtu {mtu}"))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verified, seconds, round_trip_us, .. } = self;
        let Terms { transport, size, iters, .. } = self.plan.terms;
        let (transport, mbit) =
            (transport.to_string().to_uppercase(), self.bytes_per_second * 8e-6);
        write!(f, "{iters} round trips of {size} bytes over {transport} in {seconds:.3} s: ")?;
        writeln!(f, "{round_trip_us:.2} us each, {mbit:.2} Mbit/s")?;
        match self.peer {
            Peer::Bareverbs => writeln!(f, "{verified} verified, byte for byte"),
            Peer::Stock => writeln!(f, "{verified} verified: a stock peer's payload is its own"),
        }
    }
}
