//! The stock tools' TCP handshake, and what two bareverbs ends add to it.
//!
//! The client sends its address and the server answers with its own. Except with XRC, the client
//! then says `done` and both hang up. With XRC they stay connected, and trade `END` after the run.
//!
//! Two bareverbs ends instead trade their terms as lines of JSON, and wait for each other before
//! and after the run.

use anyhow::{Context, Result, ensure};
use bareverbs::RoceVersions;
use serde::{Deserialize, Serialize};

use super::address::{self, Address};
use super::end::End;
use super::{Terms, Transport};
use crate::link::{Link, malformed};
use crate::site::Role;

const DONE: &[u8] = b"done\0";
const END: &[u8] = b"END\0";

/// What the other end is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Peer {
    Bareverbs,
    /// `ibv_rc_pingpong` or its like.
    Stock,
}

#[derive(Debug, Serialize, Deserialize)]
struct Hello {
    terms: Terms,
    /// A card that has no kernel cannot look its peer's up.
    mac: Option<[u8; 6]>,
    /// The bits of its [`RoceVersions`].
    #[serde(default)]
    roce: u8,
}

/// Connects `end` to the peer. It keeps the link if the peer does, for [`finish`].
pub fn begin(end: &mut End<'_>, mut link: Link, role: Role) -> Result<Peer> {
    let (ours, is_xrc) = (end.address.encode(), end.plan.terms.transport == Transport::Xrc);
    if role == Role::Client {
        link.write(&ours)?;
    }
    let (mut theirs, peer) = read_address(&mut link, is_xrc)?;
    match (peer, role) {
        (Peer::Bareverbs, _) => {
            if role == Role::Server {
                link.write(&ours)?;
            }
            let Hello { mac, roce, .. } = agree(end, &mut link)?;
            (theirs.endpoint.mac, theirs.endpoint.roce) =
                (mac, RoceVersions::from_bits_truncate(roce));
            end.connect(&theirs, peer)?;
            link.write(DONE)?;
            expect(&mut link, DONE, "the peer's \"done\"")?;
        }
        // A stock client sends as soon as it has the answer.
        (Peer::Stock, Role::Server) => {
            end.connect(&theirs, peer)?;
            link.write(&ours)?;
            if !is_xrc {
                expect(&mut link, DONE, "the peer's \"done\"")?;
            }
        }
        (Peer::Stock, _) => {
            end.connect(&theirs, peer)?;
            if !is_xrc {
                link.write(DONE)?;
            }
        }
    }
    end.watch.link = (is_xrc || peer == Peer::Bareverbs).then_some(link);
    Ok(peer)
}

/// Waits until the peer has finished too, and so has accepted every message.
pub fn finish(link: &mut Link, role: Role) -> Result<()> {
    const WHAT: &str = "the peer's \"END\"";
    match role {
        Role::Client => link.write(END).and_then(|()| expect(link, END, WHAT)),
        _ => expect(link, END, WHAT).and_then(|()| link.write(END)),
    }
}

fn read_address(link: &mut Link, is_xrc: bool) -> Result<(Address, Peer)> {
    let text = link.read("the peer's address", address::MAX_BYTES, Address::may_hold)?;
    let form = if is_xrc { "LID:QPN:QPN:PSN:SRQN:GID" } else { "LID:QPN:PSN:GID" };
    let (theirs, peer) = Address::decode(&text)
        .with_context(|| malformed(&format!("{form} in hex and then a NUL"), &text))?;
    ensure!(
        theirs.xrc.is_some() == is_xrc,
        "only {} uses XRC; give both ends the same --transport",
        if is_xrc { "this end" } else { "the peer" }
    );
    Ok((theirs, peer))
}

fn agree(end: &End<'_>, link: &mut Link) -> Result<Hello> {
    let terms = end.plan.terms;
    link.greet("pingpong")?;
    link.send(&Hello {
        terms,
        mac: end.address.endpoint.mac,
        roce: end.address.endpoint.roce.bits(),
    })?;
    let theirs: Hello = link.receive("the peer's terms")?;
    ensure!(theirs.terms == terms, "the peer has `{}`, but this end has `{terms}`", theirs.terms);
    Ok(theirs)
}

fn expect(link: &mut Link, word: &[u8], what: &str) -> Result<()> {
    let got = link.read(what, word.len(), |byte| byte.is_ascii_alphabetic())?;
    ensure!(got == word, malformed(what, &got));
    Ok(())
}
