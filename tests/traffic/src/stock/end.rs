//! Connections, made in either role.

use core::time::Duration;

use bareverbs::connect::{Connection, Pending};
use bareverbs::{
    Completion, Cq, Device, Error, ErrorKind, Pd, Pool, QpConfig, QueuePair, Request, Result,
};

use super::{PATIENCE, Role};

const DEPTH: u32 = 24;
const BUFFER_BYTES: usize = 128;

/// A QP with its receives posted.
#[derive(Debug)]
pub struct End {
    /// The QP.
    pub qp: QueuePair,
    sends: Cq,
    receives: Cq,
    pool: Pool,
    pub(super) pd: Pd,
}

impl End {
    /// Makes one that is not connected.
    pub fn new(device: &Device) -> Result<Self> {
        let (pd, sends, receives) =
            (device.create_pd()?, device.create_cq(DEPTH)?, device.create_cq(DEPTH)?);
        let mut qp = pd.create_qp(&sends, &receives, QpConfig::reliable().depth(DEPTH))?;
        let mut pool = pd.create_pool(DEPTH as usize + 1, BUFFER_BYTES)?;
        (0..DEPTH).try_for_each(|_| Ok::<_, Error>(qp.post_recv(0, pool.take()?)?))?;
        Ok(Self { qp, sends, receives, pool, pd })
    }

    /// Makes one, and starts to connect it.
    pub(super) fn start(device: &Device, role: &mut Role) -> Result<(Self, Pending<Connection>)> {
        let end = Self::new(device)?;
        let pending = match role {
            Role::Client(address, config) => device.connect_with(&end.qp, *address, b"", *config),
            Role::Server(listener) => listener.wait(PATIENCE)?.accept(&end.qp, b""),
            Role::Service(_) => Err(Error::Invalid("a datagram service takes no connection")),
        };
        Ok((end, pending?))
    }

    /// Makes one, and connects it.
    pub fn connect(device: &Device, role: &mut Role) -> Result<(Self, Connection)> {
        Self::start(device, role).and_then(|(end, mut pending)| Ok((end, pending.wait(PATIENCE)?)))
    }

    pub(super) fn perform(&mut self, request: Request<'_>) -> Result<Completion> {
        self.qp.post_send(request)?;
        self.sends.wait(PATIENCE)
    }

    /// Sends a message. A peer may leave as soon as it has its last, before acknowledging that.
    pub(super) fn send(&mut self, bytes: &[u8], may_be_last: bool) -> Result<()> {
        let buf = self.pool.take_with(bytes)?;
        let sent = self.perform(Request::send(buf))?;
        if may_be_last { Ok(()) } else { sent.check() }
    }

    /// Takes a message, which must have that size.
    pub(super) fn receive<const N: usize>(&mut self) -> Result<[u8; N]> {
        let completion = self.receives.wait(PATIENCE)?.success()?;
        completion.data().try_into().or(Err(Error::Invalid("a message has the wrong size")))
    }
}

/// Gives the peer some time to disconnect, and then does. A stock program that has exited does not
/// repeat a DREQ that is lost.
pub(super) fn part(connection: &Connection, time: Duration) -> Result<()> {
    match connection.wait_until_closed(time) {
        Err(error) if error.kind() == ErrorKind::TimedOut => connection.disconnect()?,
        outcome => outcome?,
    }
    connection.wait_until_closed(PATIENCE)
}
