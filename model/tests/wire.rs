//! The Ethernet cable out of a server, as a QEMU stream netdev sees it.
#![cfg(all(feature = "serve", target_os = "linux"))]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use bareverbs_model::Fabric;
use bareverbs_model::serve::{Event, Server};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

/// A switch with two wires, `a` and `b`.
struct Bench {
    _server: Server,
    fabric: Fabric,
    events: Receiver<Event>,
    folder: TempDir,
}

impl Bench {
    fn new() -> Self {
        let (fabric, (sender, events)) = (Fabric::new(), mpsc::channel());
        let mut server = Server::new(&fabric, |_, _| {}).unwrap();
        let folder = tempfile::tempdir().unwrap();
        for name in ["a", "b"] {
            let sender = sender.clone();
            server.add_wire(folder.path().join(name), move |e| drop(sender.send(e))).unwrap();
        }
        Self { _server: server, fabric, events, folder }
    }

    fn event(&self) -> Event {
        self.events.recv_timeout(PATIENCE).unwrap()
    }

    fn connect(&self, name: &str) -> UnixStream {
        let peer = UnixStream::connect(self.folder.path().join(name)).unwrap();
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        peer.set_write_timeout(Some(PATIENCE)).unwrap();
        assert!(matches!(self.event(), Event::Connected));
        peer
    }
}

fn framed(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

/// A broadcast of an experimental EtherType, as it is on the socket.
fn broadcast(source: u8, length: usize) -> Vec<u8> {
    framed(&[&[0xff; 6][..], &[2, 0, 0, 0, 0, source, 0x88, 0xb5], &vec![source; length]].concat())
}

#[track_caller]
fn expect(mut peer: &UnixStream, bytes: &[u8]) {
    let mut found = vec![0; bytes.len()];
    peer.read_exact(&mut found).unwrap();
    assert_eq!(found, bytes);
}

#[test]
fn frames_cross_unchanged_both_ways_however_they_are_cut() {
    let bench = Bench::new();
    let (mut a, mut b) = (bench.connect("a"), bench.connect("b"));
    let (there, back) = (broadcast(1, 50), broadcast(2, 9000));
    there.chunks(3).for_each(|piece| a.write_all(piece).unwrap());
    expect(&b, &there);
    b.write_all(&back.repeat(2)).unwrap();
    expect(&a, &back.repeat(2));
}

#[test]
fn a_peer_that_sends_too_long_a_frame_is_dropped_and_the_next_is_served() {
    let bench = Bench::new();
    let (mut a, b) = (bench.connect("a"), bench.connect("b"));
    a.write_all(&[0xff; 4]).unwrap();
    assert!(matches!(bench.event(), Event::Refused(why) if why.contains("past the limit")));
    assert!(matches!(bench.event(), Event::Disconnected));
    bench.connect("a").write_all(&broadcast(1, 50)).unwrap();
    expect(&b, &broadcast(1, 50));
}

#[test]
fn neither_junk_nor_a_peer_that_never_reads_holds_the_switch_up() {
    let bench = Bench::new();
    let (mut a, _deaf) = (bench.connect("a"), bench.connect("b"));
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut junk = vec![0; random.usize(..100)];
        random.fill(&mut junk);
        a.write_all(&[framed(&junk), broadcast(1, 1500)].concat()).unwrap();
    }
    drop(a);
    assert!(matches!(bench.event(), Event::Disconnected));
    assert!(bench.fabric.statistics().packets >= 3000);
}
