//! What each stock program expects of its peer. The rig gives them the counts and sizes below.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bareverbs::connect::QKEY;
use bareverbs::{Device, QpConfig, Qpn, Request};

use crate::ends::{connect, part};
use crate::{Args, PATIENCE};

const ROUNDS: usize = 10;
const CONNECTIONS: usize = 4;
const MESSAGE_BYTES: usize = 100;
const MOMENT: Duration = Duration::from_secs(5);

/// On each connection the server sends some messages, the client as many, and the server disconnects.
pub fn ucmatose(args: &Args, device: &Device) -> Result<()> {
    let (mut ends, serves) = (connect(args, device, CONNECTIONS)?, args.serve.is_some());
    for sends in [serves, !serves] {
        for (end, _) in &mut ends {
            for _ in 0..ROUNDS {
                match (sends, serves) {
                    (true, true) => end.send(&[1; MESSAGE_BYTES])?,
                    (true, false) => end.send_last(&[1; MESSAGE_BYTES])?,
                    (false, _) => ensure!(end.receive()?.len() == MESSAGE_BYTES),
                }
            }
        }
    }
    let time = if serves { Duration::ZERO } else { PATIENCE };
    ends.iter().try_for_each(|(_, connection)| part(connection, time))
}

/// The client sends 16 bytes, and the server as many.
pub fn rdma_server(args: &Args, device: &Device) -> Result<()> {
    let (mut end, connection) = connect(args, device, 1)?.remove(0);
    if args.serve.is_some() {
        ensure!(end.receive()?.len() == 16);
        end.send_last(&[0; 16])?;
    } else {
        end.send_last(&[0; 16])?;
        ensure!(end.receive()?.len() == 16);
    }
    part(&connection, MOMENT)
}

/// The client finds the server and sends it some datagrams, with its QP's number as the immediate.
/// The server sends as many back.
pub fn udaddy(args: &Args, device: &Device) -> Result<()> {
    let (pd, mut sends, mut receives) =
        (device.create_pd()?, device.create_cq(32)?, device.create_cq(32)?);
    let mut qp = pd.create_qp(&sends, &receives, QpConfig::datagram(QKEY).depth(32))?;
    let mut pool = pd.create_pool(64, MESSAGE_BYTES)?;
    qp.activate()?;
    for _ in 0..32 {
        qp.post_recv(0, pool.take()?)?;
    }
    let mut receive_all = || -> Result<_> {
        let all = (0..ROUNDS).map(|_| receives.wait(PATIENCE)?.success());
        let last = all.collect::<Result<Vec<_>, _>>()?.pop().context("no datagram")?;
        ensure!(last.data().len() == MESSAGE_BYTES);
        Ok(last)
    };
    let (path, qpn, qkey) = if args.serve.is_some() {
        let mut listener = device.listen_datagram(args.address, args.config())?;
        args.announce(device)?;
        listener.wait(PATIENCE)?.accept(&qp, b"")?;
        let last = receive_all()?;
        let path =
            device.reply_path(1, last.source(), last.buf().context("no buffer")?.route_header())?;
        ensure!(last.immediate() == Some(last.source().qpn.0));
        (path, last.source().qpn, QKEY)
    } else {
        let service = device.find(&qp, args.address, b"", args.config())?.wait(PATIENCE)?;
        (*service.path(), service.qpn(), service.qkey())
    };
    let (handle, Qpn(own)) = (pd.create_address(&path)?, qp.qpn());
    for _ in 0..ROUNDS {
        let buf = pool.take_with(&[1; MESSAGE_BYTES])?;
        qp.post_send(Request::datagram_with_immediate(buf, handle.to(qpn, qkey), own))?;
        sends.wait(PATIENCE)?.check()?;
    }
    if args.serve.is_some() { Ok(()) } else { receive_all().map(drop) }
}
