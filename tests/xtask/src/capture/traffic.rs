//! One request of every kind, and the packets that InfiniBand prescribes for each.
//!
//! Nothing here comes from the model's own headers or opcodes.

use std::time::Duration;

use anyhow::{Result, ensure};
use bareverbs::*;

pub const PATIENCE: Duration = Duration::from_secs(5);
const MTU: Mtu = Mtu::B256;
/// Messages of one, two and three packets.
const LENGTHS: [usize; 3] = [101, 512, 700];
const LONGEST: usize = 700;
/// Near enough to the wrap for every queue pair to cross it.
const FIRST_PSN: u32 = 0xff_fffe;
const QKEY: u32 = 0x1122_3344;

// The top three bits of an opcode.
const RC: u8 = 0x00;
const UC: u8 = 0x20;
const UD: u8 = 0x60;
const XRC: u8 = 0xa0;

/// The low five bits for the first, a middle, the last and the only packet of a message.
type Opcodes = [u8; 4];
const SEND: Opcodes = [0x00, 0x01, 0x02, 0x04];
const SEND_IMMEDIATE: Opcodes = [0x00, 0x01, 0x03, 0x05];
const SEND_INVALIDATE: Opcodes = [0x00, 0x01, 0x16, 0x17];
const WRITE: Opcodes = [0x06, 0x07, 0x08, 0x0a];
const WRITE_IMMEDIATE: Opcodes = [0x06, 0x07, 0x09, 0x0b];
const READ_RESPONSE: Opcodes = [0x0d, 0x0e, 0x0f, 0x10];
const READ_REQUEST: u8 = 0x0c;
const ACKNOWLEDGE: u8 = 0x11;
const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
const COMPARE_SWAP: u8 = 0x13;
const FETCH_ADD: u8 = 0x14;

/// What a packet's base transport header must say.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub opcode: u8,
    pub qpn: u32,
    pub psn: u32,
}

/// The packets that a request calls for.
#[derive(Clone, Copy)]
enum Shape {
    Message(Opcodes, usize),
    Read(usize),
    Atomic(u8),
}

/// The packets so far, and where the present queue pair stands.
#[derive(Default)]
struct Ledger {
    packets: Vec<Packet>,
    transport: u8,
    requester: u32,
    responder: u32,
    psn: u32,
}

impl Ledger {
    fn begin(&mut self, transport: u8, requester: Qpn, responder: Qpn) {
        assert_ne!(requester, responder, "equal numbers would hide a mix-up");
        (self.transport, self.requester, self.responder) = (transport, requester.0, responder.0);
        self.psn = FIRST_PSN;
    }

    fn push(&mut self, operation: u8, qpn: u32, psn: u32) {
        self.packets.push(Packet { opcode: self.transport | operation, qpn, psn: psn % (1 << 24) });
    }

    fn cut(&mut self, [first, middle, last, only]: Opcodes, length: usize, qpn: u32) {
        let count = length.div_ceil(MTU.bytes() as usize);
        for index in 1..=count {
            let operation = match (index == 1, index == count) {
                (true, true) => only,
                (true, false) => first,
                (false, false) => middle,
                (false, true) => last,
            };
            self.push(operation, qpn, self.psn);
            self.psn += 1;
        }
    }

    fn add(&mut self, shape: Shape) {
        match shape {
            Shape::Message(opcodes, length) => {
                self.cut(opcodes, length, self.responder);
                if matches!(self.transport, RC | XRC) {
                    self.push(ACKNOWLEDGE, self.requester, self.psn - 1);
                }
            }
            Shape::Read(length) => {
                self.push(READ_REQUEST, self.responder, self.psn);
                self.cut(READ_RESPONSE, length, self.requester);
            }
            Shape::Atomic(operation) => {
                self.push(operation, self.responder, self.psn);
                self.push(ATOMIC_ACKNOWLEDGE, self.requester, self.psn);
                self.psn += 1;
            }
        }
    }
}

struct End {
    pd: Pd,
    cq: Cq,
    pool: Pool,
}

struct Script {
    a: End,
    b: End,
    /// In the second end.
    memory: Exposed,
    gid_index: Option<u16>,
    ledger: Ledger,
}

/// Runs every kind of request that the cards offer, one at a time, from the first to the second.
pub fn run(devices: &[Device; 2], gid_index: Option<u16>) -> Result<Vec<Packet>> {
    let end = |device: &Device| -> Result<End> {
        let pd = device.create_pd()?;
        Ok(End { cq: device.create_cq(1024)?, pool: pd.create_pool(128, LONGEST)?, pd })
    };
    let (a, b) = (end(&devices[0])?, end(&devices[1])?);
    let memory = b.pd.expose(LONGEST, Access::REMOTE)?;
    let _other_numbers: Vec<QueuePair> = (0..9)
        .map(|_| b.pd.create_qp(&b.cq, &b.cq, QpConfig::reliable().depth(1)))
        .collect::<Result<_, _>>()?;
    let mut script = Script { a, b, memory, gid_index, ledger: Ledger::default() };
    let features = devices[0].info().features;
    script.reliable(features)?;
    script.datagrams()?;
    if features.contains(Features::UNRELIABLE) {
        let (mut near, _far) = script.pair(UC, QpConfig::unreliable())?;
        script.messages(&mut near, |request| request)?;
    }
    if features.contains(Features::XRC) {
        script.xrc()?;
    }
    Ok(script.ledger.packets)
}

impl Script {
    fn place<T: Transport>(&self, config: QpConfig<T>) -> QpConfig<T> {
        self.gid_index.map_or(config, |index| config.gid_index(index))
    }

    fn queue_pairs<T: Receiving>(
        &mut self,
        config: QpConfig<T>,
    ) -> Result<(QueuePair<T>, QueuePair<T>)> {
        let config = self.place(config.depth(32));
        let create = |end: &End| end.pd.create_qp(&end.cq, &end.cq, config);
        Ok((create(&self.a)?, create(&self.b)?))
    }

    fn stock<T: Receiving>(&mut self, qp: &mut QueuePair<T>) -> Result<()> {
        (0..16).try_for_each(|id| Ok(qp.post_recv(id, self.b.pool.take()?)?))
    }

    fn connect<T: Connected>(
        &mut self,
        kind: u8,
        a: &QpControl<T>,
        b: &QpControl<T>,
    ) -> Result<()> {
        let chosen = QpAttributes::new().mtu(MTU).send_psn(Psn(FIRST_PSN));
        for (qp, peer) in [(a, b), (b, a)] {
            let mut peer = peer.endpoint()?;
            peer.psn = Psn(FIRST_PSN);
            qp.connect_with(&peer, &chosen)?;
        }
        self.ledger.begin(kind, a.qpn(), b.qpn());
        Ok(())
    }

    fn pair<T: Connected + Receiving>(
        &mut self,
        kind: u8,
        config: QpConfig<T>,
    ) -> Result<(QueuePair<T>, QueuePair<T>)> {
        let (near, mut far) = self.queue_pairs(config)?;
        self.connect(kind, &near, &far)?;
        self.stock(&mut far).map(|()| (near, far))
    }

    fn data(&mut self, length: usize) -> Result<Buf> {
        Ok(self.a.pool.take_with(&vec![b'.'; length])?)
    }

    /// Posts a request, waits until it is done, and notes its packets.
    fn post<T: Transport>(
        &mut self,
        qp: &mut QueuePair<T>,
        request: Request<'_, T>,
        shape: Shape,
    ) -> Result<Status> {
        qp.post_send(request)?;
        self.ledger.add(shape);
        Ok(self.a.cq.wait(PATIENCE)?.status())
    }

    fn each<'a, T: Transport>(
        &mut self,
        qp: &mut QueuePair<T>,
        requests: impl IntoIterator<Item = (Request<'a, T>, Shape)>,
    ) -> Result<()> {
        for (request, shape) in requests {
            let status = self.post(qp, request, shape)?;
            ensure!(status == Status::Success, "a request failed: {status}");
        }
        Ok(())
    }

    fn messages<T: Connected>(
        &mut self,
        qp: &mut QueuePair<T>,
        address: impl Fn(Request<'_, T>) -> Request<'_, T>,
    ) -> Result<()> {
        let to = self.memory.remote();
        for length in LENGTHS {
            let requests = [
                (Request::send(self.data(length)?), SEND),
                (Request::send_with_immediate(self.data(length)?, 7), SEND_IMMEDIATE),
                (Request::write(self.data(length)?, to), WRITE),
                (Request::write_with_immediate(self.data(length)?, to, 7), WRITE_IMMEDIATE),
            ];
            self.each(qp, requests.map(|(it, kind)| (address(it), Shape::Message(kind, length))))?;
        }
        Ok(())
    }

    fn reliable(&mut self, features: Features) -> Result<()> {
        let (mut near, mut far) = self.pair(RC, QpConfig::reliable())?;
        self.messages(&mut near, |request| request)?;
        let at = self.memory.remote();
        for length in LENGTHS {
            let read = Request::read(self.data(length)?, at);
            self.each(&mut near, [(read, Shape::Read(length))])?;
        }
        let atomics = [
            (Request::compare_swap(self.data(8)?, at, 1, 2), Shape::Atomic(COMPARE_SWAP)),
            (Request::fetch_add(self.data(8)?, at, 1), Shape::Atomic(FETCH_ADD)),
        ];
        self.each(&mut near, atomics)?;
        for length in LENGTHS.into_iter().filter(|_| features.contains(Features::WINDOWS_TYPE_2)) {
            let memory = self.b.pd.expose(8, Access::BIND)?;
            let window = self.b.pd.create_window(WindowKind::Type2)?;
            far.post_send(Request::bind(&window, memory.span(0, 8)?, Access::REMOTE_READ))?;
            while self.b.cq.wait(PATIENCE)?.opcode() != Opcode::Bind {}
            let send = Request::send_with_invalidate(self.data(length)?, window.rkey());
            self.each(&mut near, [(send, Shape::Message(SEND_INVALIDATE, length))])?;
        }
        // A refusal has the opcode of an acknowledgement.
        let outside = Request::write(self.data(8)?, at.offset(LONGEST as u64));
        let status = self.post(&mut near, outside, Shape::Message(WRITE, 8))?;
        ensure!(status == Status::RemoteAccess, "a write out of bounds ended with: {status}");
        Ok(())
    }

    fn datagrams(&mut self) -> Result<()> {
        let (mut near, mut far) = self.queue_pairs(QpConfig::datagram(QKEY))?;
        near.activate_with(&QpAttributes::new().send_psn(Psn(FIRST_PSN)))?;
        far.activate()?;
        self.stock(&mut far)?;
        self.ledger.begin(UD, near.qpn(), far.qpn());
        let address = self.a.pd.create_address(&near.path_to(&far.endpoint()?)?)?;
        let to = address.to(far.qpn(), QKEY);
        for length in [40, 101] {
            let requests = [
                (Request::datagram(self.data(length)?, to), SEND),
                (Request::datagram_with_immediate(self.data(length)?, to, 7), SEND_IMMEDIATE),
            ];
            self.each(&mut near, requests.map(|(it, kind)| (it, Shape::Message(kind, length))))?;
        }
        Ok(())
    }

    fn xrc(&mut self) -> Result<()> {
        let (config, domain) =
            (self.place(QpConfig::xrc()), self.b.pd.device().create_xrc_domain()?);
        let mut near = self.a.pd.create_qp(&self.a.cq, &self.a.cq, config)?;
        let far = domain.create_receiver(config)?;
        let mut srq: Srq<Xrc> = self.b.pd.create_xrc_srq(&domain, &self.b.cq, 16)?;
        (0..16).try_for_each(|id| anyhow::Ok(srq.post(id, self.b.pool.take()?)?))?;
        self.connect(XRC, &near, &far)?;
        let srqn = srq.number();
        self.messages(&mut near, |request| request.via(srqn))?;
        let read = Request::read(self.data(LONGEST)?, self.memory.remote()).via(srqn);
        self.each(&mut near, [(read, Shape::Read(LONGEST))])
    }
}
