//! What each stock program expects of its peer.

use core::time::Duration;

use bareverbs::connect::{Address, QKEY};
use bareverbs::{Access, Device, Error, Exposed, QpConfig, Remote, Request, Result};

use super::end::{End, part};
use super::{PATIENCE, Role};

const ROUNDS: usize = 10;
const MESSAGE_BYTES: usize = 100;
const PING_BYTES: usize = 5000;
const MOMENT: Duration = Duration::from_secs(5);

fn require(holds: bool, what: &'static str) -> Result<()> {
    holds.then_some(()).ok_or(Error::Invalid(what))
}

impl Role {
    fn serves(&self) -> bool {
        !matches!(self, Self::Client(..))
    }
}

/// The client shows a string, which the server reads, and then the place where it writes that back.
pub fn rping(device: &Device, role: &mut Role) -> Result<Address> {
    let (mut end, connection) = End::connect(device, role)?;
    if role.serves() {
        let mut pool = end.pd.create_pool(1, PING_BYTES)?;
        let shown = |end: &mut End| {
            end.receive().map(|[remote @ .., _, _, _, _]: [u8; 16]| Remote::from_bytes(remote))
        };
        for round in 1..=ROUNDS {
            let read = Request::read(pool.take()?, shown(&mut end)?);
            let ping = end.perform(read)?.success()?.into_buf();
            let ping = ping.filter(|it| it.starts_with(b"rdma-ping-"));
            end.send(&[0; 16], false)?;
            let write =
                Request::write(ping.ok_or(Error::Invalid("that is no ping"))?, shown(&mut end)?);
            end.perform(write)?.check()?;
            end.send(&[0; 16], round == ROUNDS)?;
        }
    } else {
        let [source, sink] =
            [Access::REMOTE_READ, Access::REMOTE_WRITE].map(|it| end.pd.expose(PING_BYTES, it));
        let (mut source, sink) = (source?, sink?);
        let mut show = |memory: &Exposed| {
            let mut message = [0; 16];
            message[..12].copy_from_slice(&memory.remote().to_bytes());
            message[12..].copy_from_slice(&(PING_BYTES as u32).to_be_bytes());
            end.send(&message, false).and_then(|()| end.receive::<16>())
        };
        for round in 0..ROUNDS {
            let (mut ping, mut pong) = ([b'a' + round as u8; PING_BYTES], [1; PING_BYTES]);
            ping[PING_BYTES - 1] = 0;
            source.write(0, &ping)?;
            show(&source).and_then(|_| show(&sink))?;
            sink.read(0, &mut pong)?;
            require(ping == pong, "a ping came back changed")?;
        }
    }
    part(&connection, if role.serves() { MOMENT } else { Duration::ZERO })
        .map(|()| connection.peer())
}

/// On each of four connections the server sends some messages, the client as many, and the server
/// disconnects.
pub fn ucmatose(device: &Device, role: &mut Role) -> Result<Address> {
    // The first shows that the server listens, and the others are made side by side.
    let first = End::connect(device, role)?;
    let [a, b, c] = [(); 3]
        .map(|()| End::start(device, role))
        .map(|started| started.and_then(|(end, mut pending)| Ok((end, pending.wait(PATIENCE)?))));
    let (mut ends, serves) = ([first, a?, b?, c?], role.serves());
    for sends in [serves, !serves] {
        for (end, _) in &mut ends {
            (0..ROUNDS).try_for_each(|_| match sends {
                true => end.send(&[1; MESSAGE_BYTES], !serves),
                false => end.receive::<MESSAGE_BYTES>().map(drop),
            })?;
        }
    }
    let time = if serves { Duration::ZERO } else { PATIENCE };
    ends.iter().try_for_each(|(_, connection)| part(connection, time)).map(|()| ends[0].1.peer())
}

/// The client sends 16 bytes, and the server as many.
pub fn rdma_server(device: &Device, role: &mut Role) -> Result<Address> {
    let (mut end, connection) = End::connect(device, role)?;
    for sends in [!role.serves(), role.serves()] {
        if sends { end.send(&[0; 16], true) } else { end.receive::<16>().map(drop) }?;
    }
    part(&connection, MOMENT).map(|()| connection.peer())
}

/// The client finds the server and sends it some datagrams, with its QP's number as the immediate.
/// The server sends as many back.
pub fn udaddy(device: &Device, role: &mut Role) -> Result<Address> {
    let (pd, mut sends, mut receives) =
        (device.create_pd()?, device.create_cq(32)?, device.create_cq(32)?);
    let mut qp = pd.create_qp(&sends, &receives, QpConfig::datagram(QKEY).depth(32))?;
    let mut pool = pd.create_pool(64, MESSAGE_BYTES)?;
    qp.activate()?;
    (0..32).try_for_each(|_| Ok::<_, Error>(qp.post_recv(0, pool.take()?)?))?;
    let mut receive = || {
        let datagram = receives.wait(PATIENCE)?.success()?;
        require(datagram.data().len() == MESSAGE_BYTES, "a datagram has the wrong size")
            .map(|()| datagram)
    };
    let (peer, path, qpn, qkey) = match role {
        Role::Service(listener) => {
            let request = listener.wait(PATIENCE)?;
            let peer = request.peer();
            request.accept(&qp, b"")?;
            (1..ROUNDS).try_for_each(|_| receive().map(drop))?;
            let last = receive()?;
            let (from, buf) =
                (last.source(), last.buf().ok_or(Error::Invalid("it has no buffer"))?);
            require(last.immediate() == Some(from.qpn.0), "a datagram names another QP")?;
            (peer, device.reply_path(1, from, buf.route_header())?, from.qpn, QKEY)
        }
        Role::Client(address, config) => {
            let service = device.find(&qp, *address, b"", *config)?.wait(PATIENCE)?;
            (*address, *service.path(), service.qpn(), service.qkey())
        }
        Role::Server(_) => return Err(Error::Invalid("udaddy takes no connection")),
    };
    let handle = pd.create_address(&path)?;
    for _ in 0..ROUNDS {
        let buf = pool.take_with(&[1; MESSAGE_BYTES])?;
        qp.post_send(Request::datagram_with_immediate(buf, handle.to(qpn, qkey), qp.qpn().0))?;
        sends.wait(PATIENCE)?.check()?;
    }
    let answers = if role.serves() { 0 } else { ROUNDS };
    (0..answers).try_for_each(|_| receive().map(drop)).map(|()| peer)
}
