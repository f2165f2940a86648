//! Connections, made in either role.

use std::time::Duration;

use anyhow::Result;
use bareverbs::connect::Connection;
use bareverbs::{Completion, Cq, Device, ErrorKind, Pool, QpConfig, QueuePair, Request};

use crate::{Args, PATIENCE};

const DEPTH: u32 = 32;
pub const BUFFER_BYTES: usize = 8192;

pub struct End {
    pub qp: QueuePair,
    sends: Cq,
    receives: Cq,
    pub pool: Pool,
}

impl End {
    pub fn new(device: &Device) -> Result<Self> {
        let (pd, sends, receives) =
            (device.create_pd()?, device.create_cq(DEPTH)?, device.create_cq(DEPTH)?);
        let mut qp = pd.create_qp(&sends, &receives, QpConfig::reliable().depth(DEPTH))?;
        let mut pool = pd.create_pool(2 * DEPTH as usize, BUFFER_BYTES)?;
        for _ in 0..DEPTH {
            qp.post_recv(0, pool.take()?)?;
        }
        Ok(Self { qp, sends, receives, pool })
    }

    pub fn perform(&mut self, request: Request<'_>) -> Result<Completion> {
        self.qp.post_send(request)?;
        Ok(self.sends.wait(PATIENCE)?)
    }

    pub fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let buf = self.pool.take_with(bytes)?;
        Ok(self.perform(Request::send(buf))?.check()?)
    }

    /// Sends to a peer that leaves as soon as it has the message, perhaps before its acknowledgement.
    pub fn send_last(&mut self, bytes: &[u8]) -> Result<()> {
        let buf = self.pool.take_with(bytes)?;
        self.perform(Request::send(buf)).map(drop)
    }

    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let completion = self.receives.wait(PATIENCE)?.success()?;
        Ok(completion.data().into())
    }
}

/// Makes `count` connections.
pub fn connect(args: &Args, device: &Device, count: usize) -> Result<Vec<(End, Connection)>> {
    let serves = args.serve.is_some();
    let mut listener = serves.then(|| device.listen(args.address, args.config())).transpose()?;
    args.announce(device)?;
    let start = |_| -> Result<_> {
        let end = End::new(device)?;
        let pending = match &mut listener {
            Some(listener) => listener.wait(PATIENCE)?.accept(&end.qp, b"")?,
            None => device.connect_with(&end.qp, args.address, b"", args.config())?,
        };
        Ok((end, pending))
    };
    let started = (0..count).map(start).collect::<Result<Vec<_>>>()?;
    let finish = |(end, mut pending): (End, bareverbs::connect::Pending<Connection>)| {
        let connection = pending.wait(PATIENCE)?;
        println!("{} is connected to {}", connection.local(), connection.peer());
        Ok((end, connection))
    };
    started.into_iter().map(finish).collect()
}

/// Gives the peer some time to disconnect, and then does. A stock program that has exited does not
/// repeat a DREQ that is lost.
pub fn part(connection: &Connection, time: Duration) -> Result<()> {
    match connection.wait_until_closed(time) {
        Err(error) if error.kind() == ErrorKind::TimedOut => connection.disconnect()?,
        outcome => outcome?,
    }
    Ok(connection.wait_until_closed(PATIENCE)?)
}
