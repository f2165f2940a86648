//! `bareverbs bench`: the rate, bandwidth and latency of one operation on reliable connections.

mod args;
mod plan;
mod progress;
mod report;
mod requester;
mod responder;
#[cfg(test)]
mod tests;

use std::thread;

use anyhow::{Result, anyhow};
use bareverbs::{Endpoint, Mtu, Remote};
use serde::{Deserialize, Serialize};

use crate::failure;
use crate::lab::WithStrikes;
use crate::link::Link;
use crate::output::Output;
use crate::site::{Role, Site, Sites};
pub use args::Args;
use plan::{Plan, Stage};
use progress::Progress;
use report::{Report, Row};
use requester::Requester;
use responder::Responder;

/// What a client says after its plan and its endpoints.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Word {
    Running,
    /// Another plan follows.
    Next,
    Done,
}

pub fn run(args: &Args, output: Output) -> Result<WithStrikes<Report>> {
    args.check()?;
    Sites::run(&args.place, output, |sites| measure(sites, args, output))
}

fn measure(sites: &Sites<'_>, args: &Args, output: Output) -> Result<Report> {
    let site = &sites.near;
    if sites.role == Role::Server {
        output.note(sites.describe())?;
        let (plan, mtu) = serve(site, sites.meet(output)?)?;
        return Ok(Report::new(sites, args, plan, mtu, Vec::new()));
    }
    let stages = Stage::all(args, site, sites.ends_on_near_card())?;
    let first = Requester::new(site, args, stages[0].plan)?;
    output.note(sites.describe())?;
    let peer = match sites.role {
        Role::Both => Peer::Here(sites.far()),
        _ => Peer::Server(sites.meet(output)?),
    };
    let (mtu, rows) = drive(site, args, &stages, first, peer)?;
    Ok(Report::new(sites, args, stages[0].plan, mtu, rows))
}

/// Where the responder is.
enum Peer<'a> {
    Here(&'a Site<'a>),
    Server(Link),
}

/// Measures each stage on connections of its own. `first` is the first stage's requester.
fn drive(
    site: &Site<'_>,
    args: &Args,
    stages: &[Stage],
    first: Requester,
    peer: Peer<'_>,
) -> Result<(Mtu, Vec<Row>)> {
    let (far, mut link) = match peer {
        Peer::Here(far) => (Some(far), None),
        Peer::Server(mut link) => (None, Some(link.greet("bench").map(|()| link)?)),
    };
    let mut progress = Progress::new(stages.iter().map(|stage| stage.sizes.len()).sum())?;
    let (mut mtu, mut rows, mut first) = (first.mtu, Vec::new(), Some(first));
    for (index, Stage { plan, sizes }) in stages.iter().enumerate() {
        let mut requester = first.take().map_or_else(|| Requester::new(site, args, *plan), Ok)?;
        let mut local =
            far.map(|far| Responder::new(far, *plan, &requester.endpoints)).transpose()?;
        if let Some(responder) = &local {
            requester.connect(site, &responder.endpoints, responder.target())?;
        }
        if let Some(link) = &mut link {
            send_endpoints(link, &requester.endpoints, |first| (plan, first))?;
            let (first, target): (Endpoint, Remote) = link.receive("the server's endpoint")?;
            requester.connect(site, &more_endpoints(link, first, plan.qps)?, target)?;
        }
        (mtu, requester.watch.link) = (requester.mtu, link);
        for &size in sizes {
            progress.begin(size);
            let row = requester.measure(size, local.as_mut(), &mut progress).map_err(|error| {
                failure::explain(error, || {
                    requester.first_error().or_else(|| local.as_mut()?.first_error())
                })
            });
            rows.push(row?);
        }
        link = requester.watch.link.take();
        let word = if index + 1 == stages.len() { Word::Done } else { Word::Next };
        link.as_mut().map_or(Ok(()), |link| link.send(&word))?;
    }
    Ok((mtu, rows))
}

/// Answers one client until it is done, and gives its first plan.
fn serve(site: &Site<'_>, mut link: Link) -> Result<(Plan, Mtu)> {
    link.greet("bench")?;
    let mut first_plan = None;
    loop {
        let (plan, first): (Plan, Endpoint) = link.receive("the client's plan")?;
        plan.check(site, 1).map_err(|error| error.context("the client asks for too much"))?;
        let mut responder =
            Responder::new(site, plan, &more_endpoints(&mut link, first, plan.qps)?)?;
        send_endpoints(&mut link, &responder.endpoints, |first| (first, responder.target()))?;
        let word = respond(&mut responder, &mut link);
        let served = *first_plan.get_or_insert((plan, first.mtu.min(responder.endpoints[0].mtu)));
        if word.map_err(|error| failure::explain(error, || responder.first_error()))? == Word::Done
        {
            return Ok(served);
        }
    }
}

/// Keeps receives posted until the client has finished with this plan.
fn respond(responder: &mut Responder, link: &mut Link) -> Result<Word> {
    thread::scope(|scope| {
        let client = scope.spawn(|| -> Result<Word> {
            loop {
                match link.receive("a word from the client")? {
                    Word::Running => {}
                    word => return Ok(word),
                }
            }
        });
        while responder.takes_sends() && !client.is_finished() {
            responder.refill()?;
        }
        client.join().map_err(|_| anyhow!("the thread that listens to the client failed"))?
    })
}

/// Sends a line for each endpoint. `with` adds to the first.
fn send_endpoints<T: Serialize>(
    link: &mut Link,
    endpoints: &[Endpoint],
    with: impl FnOnce(Endpoint) -> T,
) -> Result<()> {
    link.send(&with(endpoints[0]))?;
    endpoints[1..].iter().try_for_each(|endpoint| link.send(endpoint))
}

fn more_endpoints(link: &mut Link, first: Endpoint, count: u32) -> Result<Vec<Endpoint>> {
    let more = (1..count).map(|_| link.receive("the peer's next endpoint"));
    [Ok(first)].into_iter().chain(more).collect()
}
