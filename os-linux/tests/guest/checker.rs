//! A peer for `verbs-check`, the libibverbs program whose README has the protocol. We drive and it
//! checks every byte; then it drives and we do.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Instant;
use std::{env, thread};

use bareverbs::raw::{Cq, Mr, QueuePair, Raw, Request, Sge};
use bareverbs::{
    Access, Acknowledged, Connected, Endpoint, Features, GRH_BYTES, Gather, Gid, Lid, Mtu, Pd, Psn,
    QpConfig, Qpn, Remote, Rkey, Srqn, Transport,
};

use crate::{PATIENCE, load, open, part, payload, store};

const QKEY: u32 = 0x1111_1111;
const REGION: usize = 256 << 10;
/// Around the sizes at which a request changes shape, or a message takes another packet.
const LENGTHS: [usize; 12] = [0, 1, 28, 29, 64, 255, 1023, 1024, 1025, 4096, 4097, 70_001];
const INLINE: usize = 64;

struct End {
    line: BufReader<TcpStream>,
    pd: Pd,
    cq: Cq,
    /// What the peer reads and writes.
    region: Mr,
    /// What our own requests use.
    local: Mr,
}

/// What the peer says of itself.
struct Greeting {
    sender: Endpoint,
    receiver: Endpoint,
    srqn: Srqn,
    region: Remote,
}

impl End {
    fn new() -> Self {
        let device = open();
        let (pd, cq) = (device.create_pd().unwrap(), device.create_raw_cq(64).unwrap());
        let mut rights = Access::REMOTE;
        rights.set(Access::REMOTE_ATOMIC, device.info().features.contains(Features::ATOMICS));
        let (region, local) = (
            pd.allocate(REGION, rights).unwrap(),
            pd.allocate(REGION, Access::LOCAL_WRITE).unwrap(),
        );
        let line = TcpStream::connect("127.0.0.1:18516").unwrap();
        line.set_read_timeout(Some(PATIENCE)).and(line.set_nodelay(true)).unwrap();
        Self { line: BufReader::new(line), pd, cq, region, local }
    }

    fn config<T: Transport>(config: QpConfig<T>) -> QpConfig<T> {
        let config = config.inline_bytes(INLINE as u32).send_sges(2).low_latency(true);
        env::var("GID")
            .ok()
            .and_then(|index| index.parse().ok())
            .map_or(config, |index| config.gid_index(index))
    }

    fn qp<T: Transport>(&self, config: QpConfig<T>) -> QueuePair<T> {
        self.pd.create_qp(&self.cq, &self.cq, Self::config(config)).unwrap()
    }

    fn say(&self, text: &str) {
        self.line.get_ref().write_all(format!("{text}\n").as_bytes()).unwrap();
    }

    fn hear(&mut self) -> String {
        let mut text = String::new();
        assert_ne!(self.line.read_line(&mut text).unwrap(), 0, "the peer hung up");
        text.trim().into()
    }

    #[track_caller]
    fn ask(&mut self, command: &str) {
        self.say(command);
        assert_eq!(self.hear(), "ok", "{command}");
    }

    fn greet(
        &mut self,
        transport: &str,
        ours: Endpoint,
        receiver: Qpn,
        Srqn(srqn): Srqn,
    ) -> Greeting {
        let routed = env::var("GID").is_ok_and(|index| !index.is_empty());
        let gid = if routed { u128::from_be_bytes(ours.gid.0) } else { 0 };
        let Remote { address, rkey: Rkey(rkey) } = self.region.remote();
        let (lid, mtu, sender, receiver, psn) =
            (ours.lid.0, ours.mtu.bytes(), ours.qpn.0, receiver.0, ours.psn.0);
        self.say(&format!(
            "verbs-check {transport} {lid:x} {gid:032x} {mtu:x} {sender:x} {receiver:x} {psn:x} {srqn:x} \
             {address:x} {rkey:x} {REGION:x}"
        ));
        let numbers: Vec<_> = self
            .hear()
            .split(' ')
            .skip(2)
            .map(|word| u128::from_str_radix(word, 16).unwrap())
            .collect();
        let [lid, gid, mtu, sender, receiver, psn, srqn, address, rkey, _] = numbers[..] else {
            panic!("{numbers:x?}")
        };
        let [sender, receiver] = [sender, receiver].map(|qpn| {
            let mut peer = Endpoint::new(
                Lid(lid as u16),
                Gid(gid.to_be_bytes()),
                Qpn(qpn as u32),
                Psn(psn as u32),
            );
            peer.mtu = Mtu::from_bytes(mtu as u32).unwrap();
            peer
        });
        Greeting {
            sender,
            receiver,
            srqn: Srqn(srqn as u32),
            region: Remote { address: address as u64, rkey: Rkey(rkey as u32) },
        }
    }

    fn run<T: Transport>(&mut self, qp: &mut QueuePair<T>, request: Request<'_, T>) {
        unsafe { qp.post_send(request.signaled(true)) }.unwrap();
        self.cq.wait(PATIENCE).unwrap().check().unwrap();
    }

    /// Calls `each` with messages of every length up to `most`: inline where that fits, and in two pieces.
    fn messages(&mut self, most: usize, mut each: impl FnMut(&mut Self, Message<'_>)) {
        let shapes = LENGTHS
            .into_iter()
            .filter(|&len| len <= most)
            .flat_map(|len| [(len, false), (len, true)]);
        for (seed, (len, immediate)) in (0x1234_5678_9abc_u64..).zip(shapes) {
            let (bytes, offset) = (payload(seed, len), seed as usize % 61 * 67);
            store(part(self.local.memory(), 3, len), &bytes);
            let pieces = [
                self.local.sge(3, len / 3).unwrap(),
                self.local.sge(3 + len / 3, len - len / 3).unwrap(),
            ];
            let data =
                || if immediate && len <= INLINE { bytes[..].into() } else { pieces[..].into() };
            let immediate = immediate.then_some(seed as u32);
            let words = format!(
                "{} {offset:x} {len:x} {seed:x}",
                if immediate.is_some() { "-imm" } else { "" }
            );
            each(self, Message { data: &data, immediate, offset, len, words });
        }
    }

    fn sends_and_writes<T: Connected>(
        &mut self,
        qp: &mut QueuePair<T>,
        peer: &Greeting,
        aim: Aim<T>,
    ) {
        self.messages(usize::MAX, |end, message| {
            end.ask(&format!("post {:x} {:x}", message.offset, message.len));
            let request = match message.immediate {
                Some(word) => Request::send_with_immediate((message.data)(), word),
                None => Request::send((message.data)()),
            };
            end.run(qp, aim(request, peer.srqn));
            end.ask(&format!("sent{}", message.words));
        });
        self.messages(usize::MAX, |end, message| {
            // A place that the sends have not filled with these very bytes.
            let (offset, to) = (message.offset, peer.region.offset(message.offset as u64));
            end.ask(&format!("fill {offset:x} {:x} 0", message.len));
            let request = match message.immediate {
                Some(word) => {
                    end.ask("post 0 0");
                    Request::write_with_immediate((message.data)(), to, word)
                }
                None => Request::write((message.data)(), to),
            };
            end.run(qp, aim(request, peer.srqn));
            end.ask(&format!("written{}", message.words));
        });
    }

    fn reads_and_atomics<T: Acknowledged>(
        &mut self,
        qp: &mut QueuePair<T>,
        peer: &Greeting,
        aim: Aim<T>,
    ) {
        for (seed, len) in (1..).zip(LENGTHS) {
            self.ask(&format!("fill 5 {len:x} {seed:x}"));
            self.run(
                qp,
                aim(
                    Request::read(self.local.sge(1, len).unwrap(), peer.region.offset(5)),
                    peer.srqn,
                ),
            );
            assert!(
                load(part(self.local.memory(), 1, len)) == payload(seed, len),
                "a read of {len} bytes"
            );
        }
        if self.pd.device().info().features.contains(Features::ATOMICS) {
            self.ask("fill 8 8 0");
            let start = u64::from_ne_bytes(payload(0, 8).try_into().unwrap());
            let (old, at, next) =
                (self.local.sge(0, 8).unwrap(), peer.region.offset(8), start.wrapping_add(5));
            let steps = [
                (Request::fetch_add(old, at, 5), start, next),
                (Request::compare_swap(old, at, start, 1), next, next),
                (Request::compare_swap(old, at, next, 7), next, 7),
            ];
            for (request, before, after) in steps {
                self.run(qp, aim(request, peer.srqn));
                assert_eq!(load(part(self.local.memory(), 0, 8)), before.to_ne_bytes());
                self.ask(&format!("word 8 {after:x}"));
            }
        }
    }

    /// Hands the turn over, and does as the peer says. Each receive starts with `header` more bytes.
    fn answer(&mut self, header: usize, mut post: impl FnMut(&[Sge])) {
        self.ask("turn");
        let (mut expected, mut checks) = (vec![0; REGION], 0);
        loop {
            let text = self.hear();
            let mut words = text.split(' ');
            let command = words.next().unwrap();
            let mut number =
                || words.next().map_or(0, |word| u64::from_str_radix(word, 16).unwrap());
            let (offset, second, seed) = (number() as usize, number(), number());
            let len = second as usize;
            match command {
                "done" => break,
                "word" => expected[offset..][..8].copy_from_slice(&second.to_ne_bytes()),
                "post" => {
                    let both =
                        [self.local.sge(0, header).unwrap(), self.region.sge(offset, len).unwrap()];
                    post(&both[usize::from(header == 0)..]);
                }
                _ => expected[offset..][..len].copy_from_slice(&payload(seed, len)),
            }
            if command == "fill" {
                store(part(self.region.memory(), offset, len), &expected[offset..][..len]);
            } else if command.starts_with("sent") || command.ends_with("-imm") {
                let completion = self.cq.wait(PATIENCE).unwrap();
                completion.check().unwrap();
                assert_eq!(completion.bytes() as usize, header + len, "{text}");
                assert_eq!(
                    completion.immediate(),
                    command.ends_with("-imm").then_some(seed as u32),
                    "{text}"
                );
            }
            // Nothing tells when a write on UC has landed.
            let started = Instant::now();
            while load(self.region.memory()) != expected {
                assert!(
                    command == "written" && started.elapsed() < PATIENCE,
                    "wrong bytes after `{text}`"
                );
                thread::yield_now();
            }
            checks += 1;
            self.say("ok");
        }
        self.say("ok");
        assert!(checks > 10, "the peer hardly drove");
        println!("the region was right after each of {checks} commands");
    }
}

struct Message<'a> {
    data: &'a dyn Fn() -> Gather<'a, Raw>,
    immediate: Option<u32>,
    offset: usize,
    len: usize,
    /// The end of the command that checks it.
    words: String,
}

/// Names the shared receive queue, on the transport that has to.
type Aim<T> = for<'a> fn(Request<'a, T>, Srqn) -> Request<'a, T>;

fn connected<T: Connected>(transport: &str, config: QpConfig<T>) -> (End, QueuePair<T>, Greeting) {
    let mut end = End::new();
    let mut qp = end.qp(config);
    let peer = end.greet(transport, qp.endpoint().unwrap(), qp.qpn(), Srqn(0));
    qp.connect(&peer.receiver).unwrap();
    end.sends_and_writes(&mut qp, &peer, |request, _| request);
    (end, qp, peer)
}

#[test]
#[ignore = "needs a guest"]
fn rc() {
    let (mut end, mut qp, peer) = connected("rc", QpConfig::reliable());
    end.reads_and_atomics(&mut qp, &peer, |request, _| request);
    end.answer(0, |sges| unsafe { qp.post_recv(0, sges) }.unwrap());
}

#[test]
#[ignore = "needs a guest"]
fn uc() {
    let (mut end, mut qp, _) = connected("uc", QpConfig::unreliable());
    end.answer(0, |sges| unsafe { qp.post_recv(0, sges) }.unwrap());
}

#[test]
#[ignore = "needs a guest"]
fn ud() {
    let mut end = End::new();
    let mut qp = end.qp(QpConfig::datagram(QKEY).recv_sges(2));
    qp.activate().unwrap();
    let ours = qp.endpoint().unwrap();
    let peer = end.greet("ud", ours, qp.qpn(), Srqn(0)).receiver;
    let address = end.pd.create_address(&qp.path_to(&peer).unwrap()).unwrap();
    end.messages(ours.mtu.min(peer.mtu).bytes() as usize, |end, message| {
        end.ask(&format!("post {:x} {:x}", message.offset, message.len));
        let to = address.to(peer.qpn, QKEY);
        let request = match message.immediate {
            Some(word) => Request::datagram_with_immediate((message.data)(), to, word),
            None => Request::datagram((message.data)(), to),
        };
        end.run(&mut qp, request);
        end.ask(&format!("sent{}", message.words));
    });
    end.answer(GRH_BYTES, |sges| unsafe { qp.post_recv(0, sges) }.unwrap());
}

#[test]
#[ignore = "needs a guest"]
fn xrc() {
    let mut end = End::new();
    let domain = end.pd.device().create_xrc_domain().unwrap();
    let mut srq = end.pd.create_xrc_srq(&domain, &end.cq, 4).unwrap();
    let (mut qp, receiver) =
        (end.qp(QpConfig::xrc()), domain.create_receiver(End::config(QpConfig::xrc())).unwrap());
    let peer = end.greet("xrc", qp.endpoint().unwrap(), receiver.qpn(), srq.number());
    qp.connect(&peer.receiver).unwrap();
    receiver.connect(&peer.sender).unwrap();
    end.sends_and_writes(&mut qp, &peer, |request, srqn| request.via(srqn));
    end.reads_and_atomics(&mut qp, &peer, |request, srqn| request.via(srqn));
    end.answer(0, |sges| unsafe { srq.post(0, sges) }.unwrap());
}
