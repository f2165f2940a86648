//! The kernel's connection manager, `rdma_cm`, with no librdmacm.
//!
//! A thread takes the events of a device's attempts, so that a peer's disconnecting flushes its QP
//! whatever the program is doing. Each listener has a channel of its own, which only the program
//! reads: so the kernel keeps the backlog.

mod attempt;
mod channel;
mod route;

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use attempt::{Attempt, Request};
use bareverbs::backend::manager::{Key, Manager, Peer, Progress, Purpose, Tether};
use bareverbs::connect::{Address, Config};
use bareverbs::{Error, Guid, Lid, LinkLayer, Path, Qpn, Result};
use channel::{Channel, Id};
pub use route::card_for;

use crate::abi::cm::{self, Bind, Listen, Reject, event};
use crate::error::refused;
use crate::sys;
use crate::uverbs::Session;

const ATTEMPTS: usize = 0;
const LISTENERS: usize = 1;
const UNKNOWN: Error = Error::Invalid("the connection manager has no such key");

#[derive(Debug)]
struct Listening {
    id: Id,
    purpose: Purpose,
    config: Config,
}

#[derive(Debug, Default)]
struct State {
    last_key: u64,
    listeners: HashMap<u64, Arc<Listening>>,
    attempts: HashMap<u64, Attempt>,
    /// The attempts that are to start again, by their time.
    restarts: BTreeSet<(Instant, u64)>,
    /// The connections that peers have ended, which the program has not heard of.
    ended: BTreeSet<u64>,
    /// The futures that wait for an attempt, and those that wait for a listener.
    wakers: [HashMap<u64, Waker>; 2],
    is_stopping: bool,
}

#[derive(Debug)]
struct Shared {
    session: Arc<Session>,
    channel: Arc<Channel>,
    state: Mutex<State>,
    changed: Condvar,
    /// A counter that wakes the thread.
    bell: File,
}

#[derive(Debug)]
pub struct Kernel {
    shared: Arc<Shared>,
    guid: Guid,
    thread: Option<JoinHandle<()>>,
}

impl State {
    fn new_key(&mut self) -> u64 {
        self.last_key += 1;
        self.last_key
    }

    fn attempt(&mut self, Key(key): Key) -> Result<&mut Attempt> {
        self.attempts.get_mut(&key).ok_or(UNKNOWN)
    }
}

impl Shared {
    /// A forked child may have been given the lock in its locked state.
    fn state(&self) -> Result<MutexGuard<'_, State>> {
        self.channel.is_ours().then_some(()).ok_or(Error::DeviceGone)?;
        Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Handles one event or one restart. If there is none, it tells how long it may sleep.
    fn step(&self) -> Result<Option<Duration>> {
        let (event, mut guard) = (self.channel.next_event()?, self.state()?);
        let state = &mut *guard;
        let key = if let Some(event) = event {
            if let Some(attempt) = state.attempts.get_mut(&event.uid) {
                if attempt.handle(&event) {
                    state.ended.insert(event.uid);
                    self.session.announce_event();
                }
                state.restarts.extend(attempt.restart.map(|time| (time, event.uid)));
            }
            event.uid
        } else {
            let Some(&(time, key)) = state.restarts.first() else { return Ok(Some(Duration::MAX)) };
            if let Some(left) = time.checked_duration_since(Instant::now()) {
                return Ok(Some(left));
            }
            state.restarts.pop_first();
            state.attempts.get_mut(&key).into_iter().for_each(|it| it.start_again(&self.channel));
            key
        };
        let waker = state.wakers[ATTEMPTS].remove(&key);
        drop(guard);
        self.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
        Ok(None)
    }

    /// Wakes the futures whose listeners have a request, and returns the files of the others. It
    /// returns `None` once the thread is to end.
    fn watch_listeners(&self) -> Option<Vec<RawFd>> {
        sys::set_counter(&self.bell, false);
        let mut state = self.state().ok().filter(|state| !state.is_stopping)?;
        let State { listeners, wakers: [_, wakers], .. } = &mut *state;
        let file = |key: &u64| listeners.get(key).map(|it| &it.id.channel.file);
        let has_request =
            |key: &u64| file(key).is_none_or(|it| sys::wait_readable(it, Duration::ZERO));
        let asked: Vec<_> = wakers.extract_if(|key, _| has_request(key)).collect();
        let files = wakers.keys().filter_map(file).map(File::as_raw_fd).collect();
        drop(state);
        asked.into_iter().for_each(|(_, waker)| waker.wake());
        Some(files)
    }

    /// If the channel fails, so does every attempt.
    fn run(&self) {
        while let Some(listeners) = self.watch_listeners() {
            let own = [&self.channel.file, &self.bell].map(File::as_raw_fd);
            match self.step() {
                Ok(None) => {}
                Ok(Some(sleep)) => sys::wait_any_readable(own.into_iter().chain(listeners), sleep),
                Err(error) => {
                    let wakers = self.state().map(|mut state| {
                        state.attempts.values_mut().for_each(|it| it.progress = Err(error));
                        std::mem::take(&mut state.wakers)
                    });
                    wakers.into_iter().flatten().flatten().for_each(|(_, waker)| waker.wake());
                    return self.changed.notify_all();
                }
            }
        }
    }
}

impl Kernel {
    pub fn new(session: &Arc<Session>, guid: Guid) -> Result<Self> {
        let failed = |error| refused("the connection manager's thread", &error);
        let (channel, session, bell) =
            (Channel::open()?, session.clone(), sys::counter().map_err(failed)?);
        let (state, changed) = (Mutex::default(), Condvar::new());
        let shared = Arc::new(Shared { session, channel, state, changed, bell });
        let (builder, theirs) =
            (thread::Builder::new().name("bareverbs-cm".into()), shared.clone());
        let thread = builder.spawn(move || theirs.run()).map_err(failed)?;
        Ok(Self { shared, guid, thread: Some(thread) })
    }

    /// The address that an attempt starts from, unless the route is to decide.
    fn source(
        &self,
        purpose: Purpose,
        qp: &Tether,
        to: &Address,
        config: &Config,
    ) -> Result<Option<Address>> {
        let session = &self.shared.session;
        let own = |index| session.gid(qp.port, index)?.ok_or(Error::no_gid(qp.port, index));
        let is_ethernet = session.port(qp.port)?.link_layer == LinkLayer::Ethernet;
        let ip = match (to, config.source, qp.gid_index) {
            (Address::Gid(..), ..) if is_ethernet => {
                return Err(Error::Invalid("on Ethernet, Linux connects only by IP address"));
            }
            // The request copies the broadcast group of the source's interface (`cma_join_ib_multicast`).
            (Address::Gid(..), None, _) if purpose == Purpose::Group => {
                return Err(Error::Invalid(
                    "Linux joins a group only from an address of IP over InfiniBand; set `source`",
                ));
            }
            (Address::Gid(..), _, index) if purpose != Purpose::Group => {
                return Ok(Some((own(index.unwrap_or(0))?.gid, 0).into()));
            }
            (_, None, Some(index)) if is_ethernet => Ipv6Addr::from(own(index)?.gid).to_canonical(),
            (_, None, _) => return Ok(None),
            (_, Some(source), _) => source.to_canonical(),
        };
        let mut source = SocketAddr::from((ip, 0));
        if let (SocketAddr::V6(source), Address::Ip(SocketAddr::V6(to))) = (&mut source, to) {
            source.set_scope_id(to.scope_id());
        }
        Ok(Some(source.into()))
    }

    fn request(&self, config: Config) -> Request {
        Request { config, data: Vec::new(), source: None, pkey: 0xffff, guid: self.guid }
    }
}

impl Manager for Kernel {
    fn listen(
        &self,
        purpose: Purpose,
        address: Address,
        config: &Config,
    ) -> Result<(Key, Address)> {
        let key = self.shared.state()?.new_key();
        let id = Id::new(&Channel::open()?, key, purpose, &address)?;
        let (addr, addr_size) = cm::encode(&address, purpose, 0xffff);
        let foreign = Error::Invalid("that is not an address of this card");
        match id.channel.call(&Bind { id: id.number, addr_size, reserved: 0, addr }) {
            Err(Error::Kernel { errno: libc::ENODEV | libc::ENOENT, .. }) => Err(foreign),
            outcome => outcome,
        }?;
        let binding = id.binding()?;
        if ![Guid(0), self.guid].contains(&binding.guid) {
            return Err(foreign);
        }
        id.channel.call(&Listen { id: id.number, backlog: config.backlog })?;
        self.shared
            .state()?
            .listeners
            .insert(key, Arc::new(Listening { id, purpose, config: *config }));
        Ok((Key(key), binding.local))
    }

    fn stop_listening(&self, Key(key): Key) {
        let take = |state: &mut State| {
            (state.listeners.remove(&key), state.wakers[LISTENERS].remove(&key))
        };
        if let Ok((_, Some(_))) = self.shared.state().map(|mut state| take(&mut state)) {
            sys::set_counter(&self.shared.bell, true);
        }
    }

    fn next_request(&self, Key(key): Key, timeout: Duration) -> Result<Option<Key>> {
        let listener = self.shared.state()?.listeners.get(&key).ok_or(UNKNOWN)?.clone();
        let Listening { id: Id { ref channel, .. }, purpose, config } = *listener;
        if !timeout.is_zero() {
            sys::wait_readable(&channel.file, timeout);
        }
        while let Some(event) = channel.next_event()? {
            if event.event == event::DEVICE_REMOVAL && event.uid == key {
                return Err(Error::DeviceGone);
            }
            if event.event != event::CONNECT_REQUEST {
                continue;
            }
            // An unspecified address listens on every card. Dropping another card's request refuses it.
            let id = Id { channel: channel.clone(), number: event.id };
            let Some(binding) = id.binding().ok().filter(|it| it.guid == self.guid) else {
                continue;
            };
            let peer = Peer::new(binding.local, binding.remote, Path::new(binding.port, Lid(0)));
            let state = &mut *self.shared.state()?;
            let key = state.new_key();
            let attempt = Attempt::new(key, id, purpose, peer, self.request(config));
            let attempt = state.attempts.entry(key).or_insert(attempt);
            attempt.hear(&event);
            if purpose == Purpose::Connection {
                attempt.progress = attempt.ask_terms().and(attempt.progress);
            }
            return Ok(Some(Key(key)));
        }
        Ok(None)
    }

    fn watch_listener(&self, Key(key): Key, waker: Waker) {
        let old = self.shared.state().map(|mut state| state.wakers[LISTENERS].insert(key, waker));
        if matches!(old, Ok(None)) {
            sys::set_counter(&self.shared.bell, true);
        }
    }

    fn start(
        &self,
        purpose: Purpose,
        qp: Tether,
        address: Address,
        data: &[u8],
        config: &Config,
    ) -> Result<Key> {
        if config.via.is_some() {
            return Err(Error::Invalid("Linux finds the peer's GID by itself, and takes no `via`"));
        }
        let (source, pkey) = (
            self.source(purpose, &qp, &address, config)?,
            self.shared.session.pkey(qp.port, qp.pkey_index)?,
        );
        let request = Request { data: data.into(), source, pkey, ..self.request(*config) };
        let state = &mut *self.shared.state()?;
        let (key, peer) =
            (state.new_key(), Peer::new(address, address, Path::new(qp.port, Lid(0))));
        let id = Id::new(&self.shared.channel, key, purpose, &address)?;
        let mut attempt = Attempt::new(key, id, purpose, peer, request);
        attempt.qp = Some(qp);
        attempt.start()?;
        state.attempts.insert(key, attempt);
        Ok(Key(key))
    }

    fn accept(&self, request: Key, qp: Tether, data: &[u8], config: &Config) -> Result<()> {
        let mut state = self.shared.state()?;
        let attempt = state.attempt(request)?;
        attempt.request.config = *config;
        attempt.accept(&self.shared.channel, qp, data)
    }

    fn confirm(&self, key: Key) -> Result<()> {
        self.shared.state()?.attempt(key)?.confirm()
    }

    fn reject(&self, request: Key, data: &[u8]) -> Result<()> {
        let mut state = self.shared.state()?;
        let (id, (private_data, private_data_len)) = (&state.attempt(request)?.id, cm::data(data));
        match id.channel.call(&Reject {
            id: id.number,
            private_data_len,
            private_data,
            ..Default::default()
        }) {
            // The peer has given up.
            Err(Error::Kernel { errno: libc::EINVAL, .. }) => Ok(()),
            outcome => outcome,
        }
    }

    fn disconnect(&self, key: Key) -> Result<()> {
        self.shared.state()?.attempt(key).map(Attempt::disconnect)
    }

    fn progress(&self, key: Key, known: Progress, timeout: Duration) -> Result<Progress> {
        let is_known =
            |state: &mut State| state.attempt(key).is_ok_and(|it| it.progress == Ok(known));
        let waited =
            self.shared.changed.wait_timeout_while(self.shared.state()?, timeout, is_known);
        waited.unwrap_or_else(PoisonError::into_inner).0.attempt(key)?.progress
    }

    fn watch(&self, Key(key): Key, waker: Waker) {
        drop(self.shared.state().map(|mut state| state.wakers[ATTEMPTS].insert(key, waker)));
    }

    fn peer(&self, key: Key) -> Result<Peer> {
        self.shared.state()?.attempt(key).map(|attempt| attempt.peer)
    }

    fn release(&self, Key(key): Key) {
        let Ok(mut state) = self.shared.state() else { return };
        state.ended.remove(&key);
        let (attempt, _waker) = (state.attempts.remove(&key), state.wakers[ATTEMPTS].remove(&key));
        drop(state);
        attempt.into_iter().for_each(|mut attempt| attempt.disconnect());
    }

    fn next_ended(&self) -> Option<Qpn> {
        let state = &mut *self.shared.state().ok()?;
        std::iter::from_fn(|| state.ended.pop_first()).find_map(|key| {
            let qp = state.attempts.get(&key)?.qp.as_ref()?;
            qp.is_current().then_some(qp.qpn)
        })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // A forked child has no such thread, and shares the descriptor with its parent.
        if self.shared.state().map(|mut state| state.is_stopping = true).is_ok() {
            sys::set_counter(&self.shared.bell, true);
            // A waker may have dropped the device's last handle, on that very thread.
            let other = self.thread.take().filter(|it| it.thread().id() != thread::current().id());
            other.map(JoinHandle::join);
        }
    }
}
