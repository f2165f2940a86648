//! An end's address, in the text that the stock tools exchange.
//!
//! It is hex fields between colons, and then a NUL: `LID:QPN:PSN:GID`, or for XRC
//! `LID:RECEIVER:SENDER:PSN:SRQN:GID`. There is no room in it for a flag, but its readers take
//! digits in either case. So a bareverbs end chooses a PSN that starts with `ba` and writes that
//! as `Ba`, which no `printf` does.

use bareverbs::{Endpoint, Gid, Lid, Psn, Qpn, Srqn};

use super::handshake::Peer;

/// The bytes in the longer form.
pub const MAX_BYTES: usize = 66;
const MARK: &str = "Ba";
const MARKED_PSN: u32 = 0xba_0000;
const FREE_PSN_BITS: u32 = 0xffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The queue pair that receives, and the first PSN that this end sends.
    pub endpoint: Endpoint,
    /// For XRC, the queue pair that sends, and the shared queue that messages go to.
    pub xrc: Option<(Qpn, Srqn)>,
}

impl Address {
    /// The address of one of our ends.
    pub fn marked(mut endpoint: Endpoint, xrc: Option<(Qpn, Srqn)>) -> Self {
        endpoint.psn = Psn(MARKED_PSN | endpoint.psn.0 & FREE_PSN_BITS);
        Self { endpoint, xrc }
    }

    /// The text of a [`marked`](Self::marked) address.
    pub fn encode(&self) -> Vec<u8> {
        let Endpoint { lid: Lid(lid), qpn: Qpn(qpn), psn, gid, .. } = self.endpoint;
        let psn = format!("{MARK}{:04x}", psn.0 & FREE_PSN_BITS);
        let middle = match self.xrc {
            Some((Qpn(sender), Srqn(srqn))) => format!("{sender:06x}:{psn}:{srqn:06x}"),
            None => psn,
        };
        format!("{lid:04x}:{qpn:06x}:{middle}:{:032x}\0", u128::from_be_bytes(gid.0)).into()
    }

    /// Whether a byte can stand before the NUL.
    pub fn may_hold(byte: u8) -> bool {
        byte.is_ascii_hexdigit() || byte == b':'
    }

    /// Reads either form, and tells who wrote it.
    pub fn decode(bytes: &[u8]) -> Option<(Self, Peer)> {
        let text = bytes.strip_suffix(b"\0").filter(|it| it.iter().copied().all(Self::may_hold))?;
        let fields: Vec<_> = str::from_utf8(text).ok()?.split(':').collect();
        let hex = |text: &str, digits| {
            u128::from_str_radix(text, 16).ok().filter(|_| text.len() == digits)
        };
        let number = |text| hex(text, 6).map(|number| number as u32);
        let (lid, qpn, psn, gid, xrc) = match fields[..] {
            [lid, qpn, psn, gid] => (lid, qpn, psn, gid, None),
            [lid, qpn, sender, psn, srqn, gid] => {
                (lid, qpn, psn, gid, Some((Qpn(number(sender)?), Srqn(number(srqn)?))))
            }
            _ => return None,
        };
        let (lid, gid) = (Lid(hex(lid, 4)? as u16), Gid(hex(gid, 32)?.to_be_bytes()));
        let endpoint = Endpoint::new(lid, gid, Qpn(number(qpn)?), Psn(number(psn)?));
        let peer = if psn.starts_with(MARK) { Peer::Bareverbs } else { Peer::Stock };
        Some((Self { endpoint, xrc }, peer))
    }
}
