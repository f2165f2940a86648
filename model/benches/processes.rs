//! Two processes on a shared fabric, beside TCP over loopback; and how connecting grows.
//!
//!     cargo bench -p bareverbs-model --bench processes [-- MODEL]
//!
//! Both ends of both stacks sleep in their waits. Each figure is the best of five turns.

use std::error::Error;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use bareverbs::connect::{Address, Config, State};
use bareverbs::{Access, Cq, Device, Pd, Pool, Profile, QpConfig, QueuePair, Remote, Request};
use bareverbs_model::shared::{self, Hub, HubOptions, VARIABLE};
use bareverbs_model::{Fabric, Model};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const PATIENCE: Duration = Duration::from_secs(60);
const TURNS: usize = 5;
const SMALL: usize = 64;
const LARGE: usize = 64 << 10;
const TRIPS: u32 = 5000;
const WRITES: u32 = 10_000;
const DEPTH: u32 = 16;

struct End {
    qp: QueuePair,
    cq: Cq,
    small: Pool,
    pd: Pd,
}

impl End {
    fn new(device: &Device) -> Outcome<Self> {
        let (pd, cq) = (device.create_pd()?, device.create_cq(2 * DEPTH)?);
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable().depth(DEPTH))?;
        let mut small = pd.create_pool(2 * DEPTH as usize, SMALL)?;
        qp.post_recv(1, small.take()?)?;
        Ok(Self { qp, cq, small, pd })
    }

    fn send(&mut self) -> Outcome {
        Ok(self.qp.post_send(Request::send(self.small.take()?))?)
    }

    fn receive(&mut self) -> Outcome {
        while self.cq.wait(PATIENCE)?.success()?.id() != 1 {}
        Ok(self.qp.post_recv(1, self.small.take()?)?)
    }
}

/// Follows the parent through its turns.
fn child(rdma: Address, tcp: &str) -> Outcome {
    let (device, mut tcp) = (shared::open()?, TcpStream::connect(tcp)?);
    tcp.set_nodelay(true)?;
    let mut end = End::new(&device)?;
    let (target, mut bytes) = (end.pd.expose(LARGE, Access::REMOTE_WRITE)?, vec![0; LARGE]);
    let _connection = device.connect(&end.qp, rdma, &target.remote().to_bytes())?.wait(PATIENCE)?;
    for _ in 0..TURNS {
        (0..TRIPS).try_for_each(|_| end.receive().and_then(|()| end.send()))?;
        end.receive()?;
        for _ in 0..TRIPS {
            tcp.read_exact(&mut bytes[..SMALL]).and_then(|()| tcp.write_all(&bytes[..SMALL]))?;
        }
        (0..WRITES).try_for_each(|_| tcp.read_exact(&mut bytes))?;
        tcp.write_all(&[0])?;
    }
    Ok(())
}

fn timed(best: &mut Duration, work: impl FnOnce() -> Outcome) -> Outcome {
    let start = Instant::now();
    work().map(|()| *best = start.elapsed().min(*best))
}

fn beside_tcp(model: Model) -> Outcome {
    let hub = Hub::new(HubOptions::new(model))?;
    let device = hub.card()?.open()?;
    let mut listener = device.listen((Ipv4Addr::LOCALHOST.octets(), 0), Config::new())?;
    let sockets = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let addresses = [listener.address().to_string(), sockets.local_addr()?.to_string()];
    let mut child = Command::new(std::env::current_exe()?)
        .args(addresses)
        .env(VARIABLE, hub.place())
        .spawn()?;
    let (mut tcp, mut end, request) =
        (sockets.accept()?.0, End::new(&device)?, listener.wait(PATIENCE)?);
    tcp.set_nodelay(true)?;
    let target = Remote::from_bytes(*request.data().first_chunk().ok_or("no data")?);
    let _connection = request.accept(&end.qp, b"")?.wait(PATIENCE)?;
    let (mut large, mut bytes) = (end.pd.create_pool(DEPTH as usize, LARGE)?, vec![0; LARGE]);

    let mut best = [Duration::MAX; 4];
    for _ in 0..TURNS {
        timed(&mut best[0], || {
            (0..TRIPS).try_for_each(|_| end.send().and_then(|()| end.receive()))
        })?;
        timed(&mut best[1], || {
            for write in 0..=WRITES {
                while end.qp.send_room() < if write < WRITES { 1 } else { DEPTH } {
                    end.cq.wait(PATIENCE)?.check()?;
                }
                if write < WRITES {
                    end.qp.post_send(Request::write(large.take()?, target))?;
                }
            }
            end.send()
        })?;
        timed(&mut best[2], || {
            let small = &mut bytes[..SMALL];
            Ok((0..TRIPS)
                .try_for_each(|_| tcp.write_all(small).and_then(|()| tcp.read_exact(small)))?)
        })?;
        timed(&mut best[3], || {
            (0..WRITES).try_for_each(|_| tcp.write_all(&bytes))?;
            Ok(tcp.read_exact(&mut [0])?)
        })?;
    }
    child.wait()?.success().then_some(()).ok_or("the other process has failed")?;
    let [trip, tcp_trip] = [best[0], best[2]].map(|it| (it / TRIPS).as_secs_f64() * 1e6);
    let [rate, tcp_rate] =
        [best[1], best[3]].map(|it| f64::from(WRITES) * LARGE as f64 / it.as_secs_f64() / 1e9);
    println!("{model}");
    println!(
        "  round trip of 64 bytes  {trip:6.1} us    TCP {tcp_trip:6.1}    {:.2} times TCP's",
        trip / tcp_trip
    );
    println!(
        "  writes of 64 KiB        {rate:6.2} GB/s  TCP {tcp_rate:6.2}    {:.2} times TCP's",
        rate / tcp_rate
    );
    Ok(())
}

/// The CPU time, and the server's private memory, that `count` connections take to open and close.
/// One thread runs both ends, and starts all attempts at once.
fn connections(model: Model, count: u32) -> Outcome<(f64, usize)> {
    let fabric = Fabric::new();
    let cards = [fabric.add(model)?, fabric.add(model)?];
    let profile = Profile::new().qps(count + 1);
    let [client, server] = [0, 1].map(|it| -> Outcome<_> {
        let device = Device::open_with(cards[it].host()?, &profile)?;
        device.wait_until_active(1, PATIENCE)?;
        let (pd, cq) = (device.create_pd()?, device.create_cq(2 * count)?);
        let qps = (0..count).map(|_| pd.create_qp(&cq, &cq, QpConfig::reliable().depth(1)));
        Ok((qps.collect::<Result<Vec<_>, _>>()?, device))
    });
    let ((client_qps, client), (server_qps, server)) = (client?, server?);
    let address = (server.routable_gid(1)?.gid, 1);
    let mut listener = server.listen(address, Config::new())?;
    let (start, before) = (cpu_time::ThreadTime::now(), cards[1].resources().private_bytes);
    let connecting = client_qps.iter().map(|qp| client.connect(qp, address, b""));
    let (mut pending, mut free) = (connecting.collect::<Result<Vec<_>, _>>()?, server_qps.iter());
    while free.len() != 0 {
        match listener.poll()?.and_then(|request| Some(request.accept(free.next()?, b""))) {
            Some(accepted) => pending.push(accepted?),
            None => client.service().map(|()| client.clock().pause(Duration::from_micros(100)))?,
        }
    }
    let mut open = Vec::new();
    for mut attempt in pending {
        open.push(loop {
            match attempt.poll()? {
                Some(connection) => break connection,
                None => client.service().and_then(|()| server.service())?,
            }
            client.clock().pause(Duration::from_micros(100));
        });
    }
    let memory = cards[1].resources().private_bytes - before;
    drop(open.split_off(count as usize));
    for connection in open {
        while connection.state()? != State::Closed {
            server.service().map(|()| client.clock().pause(Duration::from_micros(100)))?;
        }
    }
    Ok((start.elapsed().as_secs_f64(), memory))
}

fn main() -> Outcome {
    let args: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    if let [rdma, tcp] = &args[..] {
        return child(rdma.parse()?, tcp);
    }
    let model = args.first().map_or(Ok(Model::ALL[0]), |it| it.parse())?;
    beside_tcp(model)?;
    let ((few, few_bytes), (many, many_bytes)) =
        (connections(model, 1000)?, connections(model, 10_000)?);
    println!(
        "  1,000 and 10,000 connections: {few:.3} and {many:.3} CPU s, {:.1} times",
        many / few
    );
    println!(
        "  a server's memory for each:   {} and {} bytes",
        few_bytes / 1000,
        many_bytes / 10_000
    );
    Ok(())
}
