//! Serves cards to virtual machines over vfio-user.
//!
//! Each card has a Unix socket, and takes one guest at a time. The guest is not trusted: a card
//! reaches only the memory that was shared with it, and a driver's mistake is an [`Event`].

mod backend;
mod clock;
mod interrupts;
mod memory;
mod message;
mod protocol;
mod socket;
mod wire;

use std::boxed::Box;
use std::path::Path;
use std::string::String;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::vec::Vec;
use std::{fmt, io, thread};

use crate::{Card, CardSpec, Command, Fabric, Violation};
use clock::Clock;
use socket::Socket;

/// Runs a fabric in real time, and serves its cards from background threads.
///
/// Dropping the server removes its sockets. A guest that is connected keeps its card until it leaves.
///
/// ```
/// use bareverbs_model::serve::{Event, Server};
/// use bareverbs_model::{Fabric, Model};
///
/// # let folder = tempfile::tempdir()?;
/// # let socket = folder.path().join("card.sock");
/// let mut server = Server::new(&Fabric::new(), |card, event| {
///     if let Event::Violation(violation) = event {
///         eprintln!("{}: {violation}", card.guid());
///     }
/// })?;
/// server.add(Model::Mlx4, &socket)?;
/// assert!(socket.exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Server {
    user: User,
    sockets: Vec<Socket>,
}

/// Something that happened to a served card, or to a wire.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A guest has begun to use it.
    Connected,
    /// The guest has left. The card is reset, and waits for the next.
    Disconnected,
    /// The guest's driver made a mistake.
    Violation(Violation),
    /// The card ran a firmware command.
    Command(Command),
    /// The virtual machine monitor asked for something that cannot be done, for this reason.
    Refused(String),
}

/// Why a card cannot be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServeError {
    /// The card cannot be built.
    #[error(transparent)]
    Card(#[from] crate::Error),
    /// Something listens at the path.
    #[error("a server is already listening there")]
    InUse,
    /// The path names something that a server must not remove.
    #[error("it exists and is not a socket")]
    NotASocket,
    /// The path does not fit a socket's address.
    #[error("the path has {0} bytes, and a socket's may have {max} at most", max = socket::MAX_PATH)]
    PathTooLong(usize),
    /// The system refused a socket or a thread.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Server {
    /// Starts `fabric`'s clock. The server's threads call `report`, one at a time, for each event;
    /// guests wait meanwhile.
    pub fn new(
        fabric: &Fabric,
        report: impl FnMut(&Card, Event) + Send + 'static,
    ) -> Result<Self, ServeError> {
        let reporter = Mutex::new(Reporter { cards: Vec::new(), report: Box::new(report) });
        let shared =
            Arc::new(Shared { clock: Clock::new(fabric), reporter, outlets: Mutex::default() });
        let user = User::new(&shared);
        thread::Builder::new()
            .name("fabric clock".into())
            .spawn(move || shared.clock.run(|| shared.pass_on()))?;
        Ok(Self { user, sockets: Vec::new() })
    }

    /// Adds a card to the fabric, and serves it at `socket`, to which only this user can connect.
    ///
    /// A socket that an earlier server left behind is replaced. Guests can connect once this returns.
    pub fn add(
        &mut self,
        card: impl Into<CardSpec>,
        socket: impl AsRef<Path>,
    ) -> Result<Card, ServeError> {
        let shared = &self.user.0;
        let socket = Socket::listen(socket.as_ref())?;
        let card = shared.clock.fabric.add(card)?;
        let seat = backend::Seat::new(User::new(shared), card.clone(), &socket)?;
        lock(&shared.reporter).cards.push(card.clone());
        thread::Builder::new().name("served card".into()).spawn(|| seat.serve())?;
        self.sockets.push(socket);
        Ok(card)
    }

    /// Leads an Ethernet cable from the fabric's switch to `socket`, for a QEMU stream netdev.
    ///
    /// It takes one peer at a time, whose coming, going and mistakes go to `report`. Frames that a
    /// peer is too slow to take are lost. The socket is like a card's.
    ///
    /// ```
    /// use bareverbs_model::serve::Server;
    /// use bareverbs_model::{Fabric, Model};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let (card, wire) = (folder.path().join("card.sock"), folder.path().join("wire.sock"));
    /// let mut server = Server::new(&Fabric::new(), |_, _| {})?;
    /// server.add(Model::BnxtRe, card)?;
    /// server.add_wire(wire, |event| eprintln!("{event:?}"))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn add_wire(
        &mut self,
        socket: impl AsRef<Path>,
        report: impl FnMut(Event) + Send + 'static,
    ) -> Result<(), ServeError> {
        let socket = Socket::listen(socket.as_ref())?;
        let wire = wire::Wire::new(User::new(&self.user.0), &socket)?;
        thread::Builder::new().name("wire in".into()).spawn(|| wire.serve(report))?;
        self.sockets.push(socket);
        Ok(())
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("sockets", &self.sockets).finish_non_exhaustive()
    }
}

/// What the server's threads share.
struct Shared {
    clock: Clock,
    reporter: Mutex<Reporter>,
    outlets: Mutex<Vec<wire::Outlet>>,
}

type Report = Box<dyn FnMut(&Card, Event) + Send>;

struct Reporter {
    cards: Vec<Card>,
    report: Report,
}

impl Shared {
    /// Does something to the fabric at the present time, and sees to what follows from it.
    fn access<T>(&self, action: impl FnOnce() -> T) -> T {
        self.clock.catch_up();
        let result = action();
        self.clock.reschedule();
        self.pass_on();
        result
    }

    /// Hands out what the fabric has made: frames for the wires, and the cards' logs.
    fn pass_on(&self) {
        lock(&self.outlets).iter().for_each(|outlet| outlet.drain(&self.clock.fabric));
        self.report_logs();
    }

    /// Empties the logs of all cards, since an access to one can make another work.
    fn report_logs(&self) {
        let Reporter { cards, report } = &mut *lock(&self.reporter);
        for card in cards {
            let commands = card.take_commands().into_iter().map(Event::Command);
            let violations = card.take_violations().into_iter().map(Event::Violation);
            commands.chain(violations).for_each(|event| report(card, event));
        }
    }

    fn report(&self, card: &Card, event: Event) {
        (lock(&self.reporter).report)(card, event);
    }
}

/// Keeps the clock running while it lives.
struct User(Arc<Shared>);

impl User {
    fn new(shared: &Arc<Shared>) -> Self {
        shared.clock.add_user();
        Self(shared.clone())
    }
}

impl Drop for User {
    fn drop(&mut self) {
        self.0.clock.remove_user();
    }
}

/// A panic ends one guest's connection, and must not take the other guests with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
