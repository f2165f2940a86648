//! What the stock programs do not show of the kernel's back end. Both ends are on one card.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::connect::{Address, Config, Pending, QKEY, Refusal, State};
use bareverbs::{
    Device, Error, Event, Features, LinkLayer, QpConfig, QpEvent, QpState, Request, Status,
};

use bareverbs_traffic::stock::{End, PATIENCE, Role};

use crate::Args;

/// A process that has this in its environment is a client to be killed.
const VICTIM: &str = "CM_PEER_VICTIM";
const VICTIMS_CONNECTIONS: usize = 20;

fn refusal<R>(pending: &mut Pending<R>) -> Result<Refusal> {
    match pending.wait(PATIENCE) {
        Err(Error::NotConnected(refusal)) => Ok(refusal),
        other => bail!("{:?} is no refusal", other.map(drop)),
    }
}

pub fn check(args: &Args, device: &Device) -> Result<()> {
    if std::env::var_os(VICTIM).is_some() {
        let connect = |_| End::connect(device, &mut Role::Client(args.address, args.config()));
        let _ends = (0..VICTIMS_CONNECTIONS).map(connect).collect::<Result<Vec<_>, _>>()?;
        println!("ready");
        std::thread::sleep(PATIENCE);
        bail!("nobody has killed it");
    }
    refusals(args, device).context("refusals")?;
    reuse(args, device).context("reuse")?;
    killed(args, device).context("a killed client")?;
    datagrams(args, device).context("datagrams")
}

fn other_port(address: Address, port: u16) -> Address {
    match address {
        Address::Ip(it) => (it.ip(), port).into(),
        Address::Gid(gid, _) => (gid, port).into(),
    }
}

fn refusals(args: &Args, device: &Device) -> Result<()> {
    let (client, server) = (End::new(device)?, End::new(device)?);
    let mut listener = device.listen(other_port(args.address, 0), args.config())?;
    let address = listener.address();
    ensure!(device.listen(address, args.config()).err() == Some(Error::InUse("port")));
    ensure!(
        refusal(&mut device.connect(&client.qp, other_port(address, 9), b"")?)?
            == Refusal::NobodyListens
    );

    let mut pending = device.connect(&client.qp, address, &[7; 56])?;
    let request = listener.wait(PATIENCE)?;
    ensure!((request.data(), request.local()) == (&[7; 56], address), "{request:?}");
    request.reject(&[8; 148])?;
    ensure!((refusal(&mut pending)?, pending.refusal_data()) == (Refusal::Rejected, &[8; 148][..]));

    let mut pending = device.connect(&client.qp, address, b"")?;
    drop(listener.wait(PATIENCE)?);
    ensure!(refusal(&mut pending)? == Refusal::Rejected);

    let pending = device.connect(&client.qp, address, b"")?;
    let request = listener.wait(PATIENCE)?;
    drop(pending);
    let outcome = request.accept(&server.qp, b"").and_then(|mut it| it.wait(PATIENCE));
    ensure!(matches!(outcome, Err(Error::NotConnected(_))), "{outcome:?}");
    ensure!(server.qp.state()? != QpState::ReadyToSend);
    Ok(())
}

/// The same two QPs connect again and again, with no pause.
fn reuse(args: &Args, device: &Device) -> Result<()> {
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(64)?);
    let [a, b] = [(); 2].map(|()| pd.create_qp(&cq, &cq, QpConfig::reliable()));
    let (mut a, mut b, mut pool) = (a?, b?, pd.create_pool(2, 8)?);
    let mut listener = device.listen(other_port(args.address, 0), args.config())?;
    for round in 0..10 {
        let mut connecting = device.connect_with(&a, listener.address(), b"", args.config())?;
        let mut accepting = listener.wait(PATIENCE)?.accept(&b, &[round; 196])?;
        let (client, server) = (connecting.wait(PATIENCE)?, accepting.wait(PATIENCE)?);
        ensure!(client.data() == [round; 196]);
        ensure!(
            [client.local(), client.peer()] == [server.peer(), server.local()],
            "{client:?} {server:?}"
        );
        b.post_recv(0, pool.take()?)?;
        drop(client);
        // Nothing but the wait is called.
        ensure!(cq.wait(PATIENCE)?.status() == Status::Flushed);
        server.wait_until_closed(PATIENCE)?;
        a.reset(&mut cq).and_then(|()| b.reset(&mut cq))?;
    }
    Ok(())
}

fn killed(args: &Args, device: &Device) -> Result<()> {
    let mut listener =
        device.listen(args.address, args.config().backlog(VICTIMS_CONNECTIONS as u32))?;
    let mut command = Command::new(std::env::current_exe()?);
    let mut victim =
        command.args(std::env::args().skip(1)).env(VICTIM, "").stdout(Stdio::piped()).spawn()?;
    let mut served = Vec::new();
    for _ in 0..VICTIMS_CONNECTIONS {
        let end = End::new(device)?;
        let connection = listener.wait(PATIENCE)?.accept(&end.qp, b"")?.wait(PATIENCE)?;
        served.push((end, connection));
    }
    let mut lines = BufReader::new(victim.stdout.take().context("no pipe")?).lines();
    ensure!(lines.any(|line| line.is_ok_and(|line| line == "ready")));
    victim.kill().and_then(|()| victim.wait())?;
    while !served.is_empty() {
        if let Event::Qp(qpn, QpEvent::Disconnected) = device.wait_for_event(PATIENCE)? {
            let index =
                served.iter().position(|it| it.0.qp.qpn() == qpn).context("a second event")?;
            let (end, connection) = served.swap_remove(index);
            ensure!((connection.state()?, end.qp.state()?) == (State::Closed, QpState::Error));
        }
    }
    Ok(())
}

fn datagrams(args: &Args, device: &Device) -> Result<()> {
    let (pd, cq) = (device.create_pd()?, device.create_cq(64)?);
    let qp = pd.create_qp(&cq, &cq, QpConfig::datagram(QKEY))?;
    qp.activate()?;
    let mut listener = device.listen_datagram(other_port(args.address, 0), args.config())?;
    let find = |address| device.find(&qp, address, &[1; 180], Config::new());
    ensure!(refusal(&mut find(other_port(args.address, 9))?)? == Refusal::NobodyListens);
    let mut pending = find(listener.address())?;
    listener.wait(PATIENCE)?.reject(&[2; 136])?;
    ensure!((refusal(&mut pending)?, pending.refusal_data()) == (Refusal::Rejected, &[2; 136][..]));
    let (mut pending, request) = (find(listener.address())?, listener.wait(PATIENCE)?);
    ensure!(request.data() == [1; 180], "{request:?}");
    request.accept(&qp, &[3; 136])?;
    let service = pending.wait(PATIENCE)?;
    ensure!((service.qpn(), service.qkey(), service.data()) == (qp.qpn(), QKEY, &[3; 136][..]));

    let by_gid: Address = "gid:[ff12:bb01:ffff::1:2]:0".parse()?;
    let Address::Ip(own) = args.address else {
        let refused = device.join(&qp, by_gid, Config::new()).err();
        ensure!(refused.is_some_and(|it| it.to_string().contains("set `source`")), "{refused:?}");
        return Ok(());
    };
    let by_ip = if own.is_ipv4() { "239.1.2.3:0" } else { "[ff0e::1:2]:0" }.parse()?;
    let is_infiniband = device.port(1)?.link_layer == LinkLayer::InfiniBand;
    let mut groups = [by_ip].into_iter().chain(is_infiniband.then_some(by_gid));
    groups.try_for_each(|group| multicast(device, group, Config::new().source(own.ip())))
}

/// A member hears what it sends to its group.
fn multicast(device: &Device, group: Address, config: Config) -> Result<()> {
    let (pd, mut cq) = (device.create_pd()?, device.create_cq(64)?);
    let mut qp = pd.create_qp(&cq, &cq, QpConfig::datagram(QKEY))?;
    qp.activate()?;
    let joining = device.join(&qp, group, config);
    if !device.info().features.contains(Features::MULTICAST) {
        ensure!(joining.err() == Some(Error::Unsupported(Features::MULTICAST)));
        return Ok(());
    }
    let membership = joining?.wait(PATIENCE)?;
    let (handle, mut pool) = (pd.create_address(membership.path())?, pd.create_pool(4, 8)?);
    qp.post_recv(1, pool.take()?)?;
    qp.post_send(Request::datagram(pool.take_with(b"to all")?, handle.to_group(QKEY)))?;
    loop {
        let completion = cq.wait(Duration::from_secs(10))?.success()?;
        if completion.id() == 1 {
            ensure!(completion.data() == b"to all");
            return Ok(());
        }
    }
}
