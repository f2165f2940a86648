//! An Ethernet cable out of the fabric, to a QEMU stream netdev.
//!
//! Each frame on the socket follows its length, which has four bytes with the high one first.

use std::io::{BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::string::String;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::vec::Vec;
use std::{format, io, thread};

use super::socket::{ACCEPT_RETRY, Socket};
use super::{Event, ServeError, User, lock};
use crate::subnet::Jack;
use crate::switch::{Direction, Fare};
use crate::wire::LinkLayer;
use crate::{Error, Fabric};

/// The longest frame that QEMU sends.
const MAX_FRAME: usize = (64 + 4) << 10;
/// The frames that may wait for a slow peer. More are lost, as at a full port of a real switch.
const BACKLOG: usize = 1024;

/// The way to a peer that is connected.
pub(super) struct Outlet {
    jack: Jack,
    frames: SyncSender<Vec<u8>>,
}

impl Outlet {
    /// Passes on what the switch has for the peer, without waiting for it.
    pub(super) fn drain(&self, fabric: &Fabric) {
        let switch = &mut fabric.world().switch;
        while let Some(frame) = switch.receive(self.jack) {
            let length = (frame.bytes().len() as u32).to_be_bytes();
            let _ = self.frames.try_send([&length, frame.bytes()].concat());
            switch.recycle(frame);
        }
    }
}

/// A port of the switch at its socket.
pub(super) struct Wire {
    user: User,
    jack: Jack,
    listener: UnixListener,
    closed: Arc<AtomicBool>,
}

impl Wire {
    pub(super) fn new(user: User, socket: &Socket) -> Result<Self, ServeError> {
        let listener = socket.listener.try_clone()?.into();
        let jack = user.0.clock.fabric.world().switch.attach_outside(LinkLayer::Ethernet);
        let jack = jack.ok_or(Error::SwitchFull)?;
        let wire = Self { user, jack, listener, closed: socket.closed.clone() };
        wire.plug(None);
        Ok(wire)
    }

    /// Serves one peer after another, until the socket is closed.
    pub(super) fn serve(self, mut report: impl FnMut(Event)) {
        loop {
            let accepted = self.listener.accept();
            if self.closed.load(Ordering::Acquire) {
                return;
            }
            match accepted.and_then(|(peer, _)| self.connect(&peer).map(|()| peer)) {
                Ok(peer) => {
                    report(Event::Connected);
                    self.take_frames(&peer).into_iter().for_each(|why| report(Event::Refused(why)));
                    self.plug(None);
                    // This ends a write that waits for the peer. It fails only if the peer has
                    // gone.
                    let _ = peer.shutdown(Shutdown::Both);
                    report(Event::Disconnected);
                }
                Err(error) => {
                    report(Event::Refused(format!("cannot accept a peer: {error}")));
                    thread::sleep(ACCEPT_RETRY);
                }
            }
        }
    }

    fn plug(&self, frames: Option<SyncSender<Vec<u8>>>) {
        let (shared, jack) = (&self.user.0, self.jack);
        let mut outlets = lock(&shared.outlets);
        shared.clock.fabric.world().switch.set_cable(jack, frames.is_some());
        outlets.retain(|outlet| outlet.jack != jack);
        outlets.extend(frames.map(|frames| Outlet { jack, frames }));
    }

    fn connect(&self, peer: &UnixStream) -> io::Result<()> {
        let (mut peer, (sender, frames)) =
            (peer.try_clone()?, mpsc::sync_channel::<Vec<u8>>(BACKLOG));
        let write = move || frames.iter().try_for_each(|frame| peer.write_all(&frame));
        thread::Builder::new().name("wire out".into()).spawn(write)?;
        self.plug(Some(sender));
        Ok(())
    }

    /// Sends the peer's frames into the switch until it leaves, or returns why it must.
    fn take_frames(&self, peer: &UnixStream) -> Option<String> {
        let (shared, mut peer) = (&self.user.0, BufReader::new(peer));
        let (mut length, mut bytes) = ([0; 4], Vec::new());
        loop {
            peer.read_exact(&mut length).ok()?;
            let length = u32::from_be_bytes(length) as usize;
            if length > MAX_FRAME {
                return Some(format!("a frame of {length} bytes is past the limit of {MAX_FRAME}"));
            }
            bytes.resize(length, 0);
            peer.read_exact(&mut bytes).ok()?;
            shared.access(|| {
                shared.clock.fabric.change(|world| {
                    let mut frame = world.switch.frame();
                    frame.fill(&bytes);
                    world.switch.send(self.jack, frame, Direction::Out, Fare::Free);
                    world.run();
                });
            });
        }
    }
}
