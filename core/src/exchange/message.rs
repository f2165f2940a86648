//! The messages, which are the same on every CPU and in every release.

use super::{MAX_DATA, Peer};
use crate::{Buf, Endpoint, Result};

const MAGIC: [u8; 4] = *b"BVEX";
const VERSION: u8 = 1;
/// The size of the longest message.
pub const MAX_BYTES: usize = Header::SIZE + Endpoint::BYTES + MAX_DATA;

crate::codes! {
    /// What a message says.
    pub struct Kind(u8) {
        /// The client asks for a connection.
        REQUEST = 1;
        /// The server's queue pair is connected.
        REPLY = 2;
        /// The client's is too.
        READY = 3;
        /// The server has heard that.
        DONE = 4;
        /// The server does not take the request.
        REFUSE = 5;
    }
}

crate::layouts! {
    /// What precedes the sender's endpoint and data. All but the length is the same in every
    /// version, so that any request can be refused.
    struct Header[16, Big] {
        MAGIC: [u8; 4] = bytes(0);
        VERSION: u8 = byte(4);
        KIND: Kind = byte(5);
        DATA_BYTES: u16 = half(6);
        TOKEN: u64 = quad(8);
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Message {
    pub kind: Kind,
    /// Chosen by the client, and different for each of its handshakes.
    pub token: u64,
    /// `None` if the message is of another version.
    pub sender: Option<Peer>,
}

impl Message {
    /// `None` for bytes that are no message.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, body) = bytes.split_first_chunk().map(|(&it, body)| (Header(it), body))?;
        if header.get(Header::MAGIC) != MAGIC {
            return None;
        }
        let mut sender = None;
        if header.get(Header::VERSION) == VERSION {
            let (endpoint, rest) = body.split_at_checked(Endpoint::BYTES)?;
            let data = rest.get(..header.get(Header::DATA_BYTES).into())?.try_into().ok()?;
            sender = Some(Peer { endpoint: Endpoint::from_bytes(endpoint).ok()?, data });
        }
        Some(Self { kind: header.get(Header::KIND), token: header.get(Header::TOKEN), sender })
    }

    /// Makes `buf` a message from `sender`.
    pub fn encode(kind: Kind, token: u64, sender: &Peer, buf: &mut Buf) -> Result<()> {
        let data = if matches!(kind, Kind::REQUEST | Kind::REPLY) { sender.data() } else { &[] };
        let header = Header::ZERO
            .with(Header::MAGIC, MAGIC)
            .with(Header::VERSION, VERSION)
            .with(Header::KIND, kind)
            .with(Header::DATA_BYTES, data.len() as u16)
            .with(Header::TOKEN, token);
        buf.set_len(Header::SIZE + Endpoint::BYTES + data.len())?;
        let endpoint = sender.endpoint.to_bytes();
        let bytes = header.0.iter().chain(&endpoint).chain(data);
        buf.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        Ok(())
    }
}
