//! What two `rping`s say, after rdma-core's `librdmacm/examples/rping.c`.
//!
//! The client shows a buffer with a C string in it, and the server reads that. The client then shows
//! a second buffer, and the server writes the string there. To show one is to send its address, key
//! and length, big-endian. The server answers each with a message of the same size.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::{Access, Exposed, Pool, Remote, Request};

use crate::link::{gave_up, hung_up};
use crate::messenger::{Heard, Messenger};
use crate::output::{Output, printable};

pub const MAX_PING: u32 = 65_535;
const MESSAGE: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Pinger {
    pub timeout: Duration,
    /// Where each ping is printed, if it is.
    pub shown: Option<Output>,
}

impl Pinger {
    /// Plays the client, with no end if `count` is 0.
    pub fn ping(self, peer: &mut Messenger, size: u32, count: u32) -> Result<u64> {
        let mut source = peer.pd().expose(size as usize, Access::REMOTE_READ)?;
        let sink = peer.pd().expose(size as usize, Access::REMOTE_WRITE)?;
        for round in (0..).take_while(|&round| count == 0 || round < count.into()) {
            let (ping, mut pong) = (text(round, size as usize), vec![0; size as usize]);
            source.write(0, &ping)?;
            let shown = [&source, &sink].iter().try_for_each(|it| self.show(peer, it, size));
            shown.with_context(|| format!("ping {round}"))?;
            sink.read(0, &mut pong)?;
            if let Some(at) = ping.iter().zip(&pong).position(|(sent, got)| sent != got) {
                bail!("ping {round} came back changed, from byte {at} on");
            }
            self.print("ping data", &pong)?;
        }
        Ok(count.into())
    }

    fn show(self, peer: &mut Messenger, buffer: &Exposed, size: u32) -> Result<()> {
        const WHAT: &str = "the server's answer";
        peer.send(&[&buffer.remote().to_bytes()[..], &size.to_be_bytes()].concat())?;
        self.hear(peer, WHAT)?.map(drop).ok_or_else(|| hung_up(WHAT))
    }

    /// Plays the server until the client leaves, and counts its pings.
    pub fn answer(self, peer: &mut Messenger) -> Result<u64> {
        let (mut pool, mut pings) = (peer.pd().create_pool(1, MAX_PING as usize)?, 0);
        while let Some(source) = self.hear(peer, "the client's next ping")? {
            self.echo(peer, &mut pool, source).with_context(|| format!("ping {pings}"))?;
            pings += 1;
        }
        Ok(pings)
    }

    fn echo(
        self,
        peer: &mut Messenger,
        pool: &mut Pool,
        (source, len): (Remote, u32),
    ) -> Result<()> {
        const WHAT: &str = "the client's second buffer";
        ensure!(len <= MAX_PING, "it has {len} bytes, and the limit is {MAX_PING}");
        let mut buf = pool.take()?;
        buf.set_len(len as usize)?;
        let read = peer.perform(Request::read(buf, source))?.success().context("cannot read it")?;
        let mut buf = read.into_buf().context("a read came back without its buffer")?;
        self.print("server ping data", &buf)?;
        peer.send(&[0; MESSAGE])?;
        let (sink, room) = self.hear(peer, WHAT)?.ok_or_else(|| hung_up(WHAT))?;
        let string = buf.iter().position(|&byte| byte == 0).map_or(buf.len(), |nul| nul + 1);
        buf.set_len(string.min(room as usize))?;
        peer.perform(Request::write(buf, sink))?.check().context("cannot write it back")?;
        peer.send(&[0; MESSAGE])
    }

    /// The buffer that the next message shows, or `None` if the peer has left.
    fn hear(self, peer: &mut Messenger, what: &str) -> Result<Option<(Remote, u32)>> {
        let message = match peer.receive(self.timeout)? {
            Heard::Message(message) => message,
            Heard::Nothing => return Err(gave_up(what, self.timeout)),
            Heard::HungUp => return Ok(None),
        };
        let shown = message.split_first_chunk().and_then(|(remote, len)| {
            Some((Remote::from_bytes(*remote), u32::from_be_bytes(len.try_into().ok()?)))
        });
        let len = message.len();
        shown
            .map(Some)
            .with_context(|| format!("the peer is no rping: it sent {len} bytes, not {MESSAGE}"))
    }

    fn print(self, label: &str, ping: &[u8]) -> Result<()> {
        let Some(output) = self.shown else { return Ok(()) };
        let string = ping.split(|&byte| byte == 0).next().unwrap_or_default();
        output.note(format_args!("{label}: {}", printable(&String::from_utf8_lossy(string))))
    }
}

/// A heading, the characters from `A` to `z` from a start that moves with each round, and a NUL.
fn text(round: u64, size: usize) -> Vec<u8> {
    let letters = b'A'..=b'z';
    let filler = letters.clone().cycle().skip((round % letters.len() as u64) as usize);
    format!("rdma-ping-{round}: ").bytes().chain(filler).take(size - 1).chain([0]).collect()
}
