//! vfio-user messages on a socket (QEMU's `docs/interop/vfio-user.rst`).
//!
//! The `vfio_user` crate's server allocates whatever size a header claims, and panics on a bad
//! greeting. So messages are read here.

use std::fs::File;
use std::io::{self, ErrorKind, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::vec::Vec;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

const HEADER_BYTES: usize = 16;
/// Room for the largest access, and for any greeting.
const MAX_BYTES: usize = 1 << 16;
/// The most descriptors that come with a message.
const MAX_FILES: usize = 16;
/// How long the rest of a message may take. A card's next guest waits meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) const VERSION: u16 = 1;

const REPLY: u32 = 1;
const NO_REPLY: u32 = 1 << 4;
const ERROR: u32 = 1 << 5;

/// Why a connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub(super) enum Broken {
    #[error("the guest has left")]
    Left,
    #[error("the first message is not a vfio-user greeting")]
    NoGreeting,
    #[error("the greeting is of version {0} of vfio-user, and this server speaks version 0")]
    Version(u16),
    #[error("the greeting does not end with a JSON object and one NUL")]
    Capabilities,
    #[error("a message claims {0} bytes, outside the limits of {HEADER_BYTES} and {MAX_BYTES}")]
    Size(u32),
    #[error("a message is too short for its command, {0}")]
    Short(u16),
    #[error("a message stopped half way for {PATIENCE:?}")]
    Stalled,
}

impl From<io::Error> for Broken {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::WouldBlock { Self::Stalled } else { Self::Left }
    }
}

/// The fields of a message, in the host's byte order.
pub(super) struct Fields<'a> {
    pub command: u16,
    pub rest: &'a [u8],
}

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Broken> {
        let (field, rest) = self.rest.split_first_chunk().ok_or(Broken::Short(self.command))?;
        self.rest = rest;
        Ok(*field)
    }

    pub fn u16(&mut self) -> Result<u16, Broken> {
        self.take().map(u16::from_ne_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Broken> {
        self.take().map(u32::from_ne_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Broken> {
        self.take().map(u64::from_ne_bytes)
    }
}

/// A command from the guest's monitor.
pub(super) struct Message {
    id: u16,
    flags: u32,
    pub command: u16,
    pub body: Vec<u8>,
    pub files: Vec<File>,
}

impl Message {
    /// Waits for the next message, for as long as it takes to begin.
    pub fn receive(stream: &UnixStream, is_first: bool) -> Result<Self, Broken> {
        let mut header = [0; HEADER_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            let into = &mut [IoSliceMut::new(&mut header)];
            net::recvmsg(stream, into, &mut control, RecvFlags::CMSG_CLOEXEC)
        });
        let count = received.or(Err(Broken::Left))?.bytes;
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                files.extend(descriptors.map(File::from));
            }
        }
        if count == 0 {
            return Err(Broken::Left);
        }
        read_rest(stream, &mut header[count..])?;

        let mut fields = Fields { command: 0, rest: &header };
        let (id, command, size, flags) =
            (fields.u16()?, fields.u16()?, fields.u32()?, fields.u32()?);
        if is_first && command != VERSION {
            return Err(Broken::NoGreeting);
        }
        if !(HEADER_BYTES..=MAX_BYTES).contains(&(size as usize)) {
            return Err(Broken::Size(size));
        }
        let mut body = std::vec![0; size as usize - HEADER_BYTES];
        read_rest(stream, &mut body)?;
        Ok(Self { id, flags, command, body, files })
    }

    /// Sends the reply's body or an `errno`, unless the monitor wants no reply.
    pub fn answer(
        &self,
        mut stream: &UnixStream,
        reply: Result<Vec<u8>, u32>,
    ) -> Result<(), Broken> {
        if self.flags & NO_REPLY != 0 {
            return Ok(());
        }
        let (flags, errno, body) = match reply {
            Ok(body) => (REPLY, 0, body),
            Err(errno) => (REPLY | ERROR, errno, Vec::new()),
        };
        let names = [self.id, self.command].map(u16::to_ne_bytes);
        let numbers = [(HEADER_BYTES + body.len()) as u32, flags, errno].map(u32::to_ne_bytes);
        Ok(stream.write_all(&[names.as_flattened(), numbers.as_flattened(), &body].concat())?)
    }
}

/// Reads more of a message. That has nearly always come, and then needs no timer.
fn read_rest(mut stream: &UnixStream, into: &mut [u8]) -> Result<(), Broken> {
    if into.is_empty() {
        return Ok(());
    }
    let count = match net::recv(stream, &mut *into, RecvFlags::DONTWAIT) {
        Ok((count, _)) => count,
        Err(Errno::AGAIN | Errno::INTR) => 0,
        Err(_) => return Err(Broken::Left),
    };
    if count < into.len() {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.read_exact(&mut into[count..])?;
        stream.set_read_timeout(None)?;
    }
    Ok(())
}
