//! The server's peers. They are always at the safe level, and wait for each request to end.

use std::time::Duration;

use bareverbs::{
    Access, Acknowledged, Cq, Datagram, Device, Exposed, Pd, Pool, QpConfig, QueuePair, Remote,
    Request, Rkey, Safe, Srqn, Status,
};

use crate::memory::Memory;
use crate::queues::{Kind, QKEY, Qp, Shape};

/// More than the server can have queued at once.
const DATAGRAMS: u32 = 24;
/// How many receives a connection holds.
pub const RECEIVES: u32 = 4;

/// What a client asks of the server. Each moves one word.
#[derive(Clone, Copy, Debug)]
pub enum Ask {
    Read(Remote),
    Write(Remote, u64),
    Add(Remote, u64),
    Send(u64, Option<Rkey>),
}

pub struct Client {
    /// It has the same number on each client, so only an address handle tells them apart.
    pub mailbox: QueuePair<Datagram>,
    /// What the server writes to.
    pub target: Exposed,
    mail: Cq,
    sends: Cq,
    receives: Cq,
    pool: Pool,
    pub pd: Pd,
}

pub fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(*bytes.first_chunk().expect("a word should have come"))
}

impl Client {
    pub fn new(device: Device) -> Self {
        let pd = device.create_pd().unwrap();
        let [mail, sends, receives] = [(); 3].map(|()| device.create_cq(64).unwrap());
        let mut pool = pd.create_pool(64, 8).unwrap();
        let config = QpConfig::datagram(QKEY).send_depth(1).recv_depth(DATAGRAMS);
        let mut mailbox = pd.create_qp(&mail, &mail, config).unwrap();
        let all = (0..DATAGRAMS).map(|_| (0, pool.take().unwrap().into())).collect();
        Safe::receive(&mut mailbox, all).unwrap();
        mailbox.activate().unwrap();
        let target = pd.expose(8, Access::REMOTE_WRITE).unwrap();
        Self { mailbox, target, mail, sends, receives, pool, pd }
    }

    pub fn create_qp(&self, kind: Kind) -> Qp<Safe> {
        let depths = [1, if kind == Kind::Xrc { 0 } else { RECEIVES }];
        let shape = Shape { depths, sges: [1; 2], inline_bytes: 0, low_latency: false };
        Qp::new(kind, shape, (&self.pd, [&self.sends, &self.receives]), None).unwrap()
    }

    pub fn close_qp(&mut self, mut qp: Option<Qp<Safe>>) {
        Qp::close(&mut qp, (&mut self.sends, &mut self.receives).into()).unwrap();
    }

    /// Posts a receive for one of the server's sends.
    pub fn receive(&mut self, qp: &mut Qp<Safe>) {
        while self.receives.poll().unwrap().is_some() {}
        qp.receive(vec![(0, self.pool.take().unwrap().into())]).unwrap();
    }

    /// The word of each datagram that has come.
    pub fn take_mail(&mut self) -> Vec<u64> {
        let mut words = Vec::new();
        while let Some(done) = self.mail.poll().unwrap() {
            words.push(word(done.success().unwrap().data()));
            Safe::receive(&mut self.mailbox, vec![(0, self.pool.take().unwrap().into())]).unwrap();
        }
        words
    }

    fn request<T: Acknowledged>(&mut self, ask: Ask) -> Request<'static, T> {
        let word = if let Ask::Write(_, word) | Ask::Send(word, _) = ask { word } else { 0 };
        let buf = self.pool.take_with(&word.to_ne_bytes()).unwrap();
        match ask {
            Ask::Read(from) => Request::read(buf, from),
            Ask::Write(to, _) => Request::write(buf, to),
            Ask::Add(at, add) => Request::fetch_add(buf, at, add),
            Ask::Send(_, None) => Request::send(buf),
            Ask::Send(_, Some(rkey)) => Request::send_with_invalidate(buf, rkey),
        }
    }

    /// Runs a request, and returns the word that its buffer then holds. Only XRC uses `srqn`.
    pub fn ask(&mut self, qp: &mut Qp<Safe>, ask: Ask, srqn: Srqn) -> Result<u64, Status> {
        match qp {
            Qp::Rc(qp) => Safe::send(qp, vec![self.request(ask)]).unwrap(),
            Qp::Xrc(qp) => Safe::send(qp, vec![self.request(ask).via(srqn)]).unwrap(),
            _ => unreachable!("a client's connections are reliable"),
        }
        let done = self.sends.wait(Duration::from_millis(100));
        let done = done.unwrap_or_else(|_| panic!("the server never takes {ask:?}"));
        match done.status() {
            Status::Success => Ok(word(done.data())),
            status => Err(status),
        }
    }
}
