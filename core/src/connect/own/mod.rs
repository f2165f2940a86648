//! The InfiniBand connection manager, for a card that no kernel drives.
//!
//! [`Machine`] has the protocol and does no I/O itself, and [`Ports`] has the QPs. This joins the two.

mod active;
mod groups;
mod inbox;
mod machine;
mod messages;
mod passive;
mod ports;
mod receive;
mod retry;
mod table;

use core::task::Waker;
use core::time::Duration;

use inbox::{Arrival, Inbox};
use machine::{Io, Machine};
use messages::{Head, Kind, Reason, Verdict};
use ports::Ports;
use spin::mutex::SpinMutexGuard;
use table::Index;

use super::{Address, Config, Counters, Refusal};
use crate::backend::manager::{Key, Manager, Peer, Progress, Purpose, Tether, boxed_manager};
use crate::backend::{Lock, Private};
use crate::hal::{Directory, Platform, Published};
use crate::{CqHandle, Device, Error, Qpn, Result};

/// The most packets that one call handles, so that a flood cannot keep its caller.
const BUDGET: u32 = 256;
/// Another thread may take the packet that a sleeper waits for, with its interrupt.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);
/// How many ports are tried for a listener on a shared fabric, where other cards may have them.
const PORT_TRIES: u32 = 64;
/// How long a request waits for its sender's station.
const STATION_WAIT: Duration = Duration::from_secs(1);

struct Own {
    state: Lock<State>,
    inbox: Private<Inbox>,
    cq: CqHandle,
    directory: Option<&'static dyn Directory>,
}

struct State {
    machine: Private<Machine>,
    ports: Private<Ports>,
    /// A request whose sender's station is being asked for, and until when.
    parked: Private<Option<(Arrival, Duration)>>,
}

/// # Safety
///
/// The manager is dropped before the device is stopped.
#[inline(never)]
pub(super) unsafe fn start(device: &Device) -> Result<Private<dyn Manager>> {
    // SAFETY: the caller's duty is the same.
    let (device, platform) = unsafe { (&device.inner()?, device.platform()) };
    let directory = platform.and_then(Platform::directory);
    let (services, ports) = (*device.services(), Ports::new(device)?);
    let (private, clock) = (services.private, services.clock);
    let seed = clock.seed() ^ clock.now().as_nanos() as u64;
    let machine = private.boxed(Machine::new(private, device.info(), seed)?)?;
    let (inbox, cq) = (
        private.boxed(Inbox::new(
            services,
            ports.has_infiniband || device.info().family.keeps_qp1(),
        )?)?,
        ports.cq(),
    );
    let (pointer, state) =
        (Private::as_ptr(&inbox), State { machine, ports, parked: private.boxed(None)? });
    let manager = boxed_manager(private, Own { state: Lock::new(state), inbox, cq, directory })?;
    // SAFETY: the box stays in place, and the manager takes the reference back before it frees that.
    device.control().deliver_to(Some(unsafe { pointer.as_ref() }));
    Ok(manager)
}

impl State {
    fn split(&mut self) -> (&mut Machine, Io<'_>) {
        let now = self.ports.device().clock().now();
        (&mut self.machine, Io { wire: &mut *self.ports, now })
    }

    /// Handles what has come and what is due, and tells how long the caller may then sleep.
    fn run(&mut self, inbox: &Inbox) -> Result<Duration> {
        self.ports.arm()?;
        let (mut budget, mut has_worked) = (BUDGET, false);
        while budget != 0 {
            self.ports.device().control().service()?;
            let before = budget;
            if let Some((arrival, until)) = self.parked.take() {
                self.handle(&arrival, Some(until));
                budget -= u32::from(self.parked.is_none());
            }
            while budget != 0 {
                let Some(arrival) =
                    inbox.take().map_or_else(|| self.ports.receive(), |it| Ok(Some(it)))?
                else {
                    break;
                };
                self.handle(&arrival, None);
                budget -= 1;
            }
            let (machine, mut io) = self.split();
            has_worked |= machine.expire(&mut io);
            budget = budget.saturating_sub(machine.transmit(&mut io, false).into());
            if budget == before {
                break;
            }
        }
        let (is_parked, (machine, Io { now, .. })) = (self.parked.is_some(), self.split());
        Ok(match machine.deadline(now).saturating_sub(now) {
            _ if has_worked || budget != BUDGET => Duration::ZERO,
            idle if is_parked => idle.min(Duration::from_millis(1)),
            idle => idle,
        })
    }

    /// Gives the machine a packet. A request must first have a way back, which it may have been
    /// waiting for, `until` some time.
    fn handle(&mut self, arrival: &Arrival, until: Option<Duration>) {
        let Arrival { port, from, grh, mad } = arrival;
        let path = self.ports.device().reply_path(*port, *from, grh);
        let (machine, mut io) = self.split();
        let Ok(path) = path else { return machine.counters.malformed += 1 };
        let (now, known) = (io.now, io.wire.neighbour(&path, false));
        let kind = Head(*mad).get(Head::KIND);
        match known {
            Ok(Some(path)) => machine.handle(&mut io, &path, mad),
            Ok(None) if matches!(kind, Kind::REQ | Kind::SIDR_REQ) => {
                _ = machine.station(&mut io, &path);
                let until = until.unwrap_or(now + STATION_WAIT);
                let is_lost = until <= now || self.parked.replace((*arrival, until)).is_some();
                self.machine.counters.overflows += u64::from(is_lost);
            }
            // The stations of connections are in their entries. A DREQ's sender tries again.
            Ok(None) => {
                machine.handle(&mut io, &path, mad);
                _ = machine.station(&mut io, &path);
            }
            Err(_) => machine.counters.stray += 1,
        }
    }
}

impl Own {
    fn device(&self) -> &Device {
        self.cq.device()
    }

    /// The directory of a shared fabric, if the address is one of its host's.
    fn directory_of(&self, address: &Address) -> Option<&dyn Directory> {
        let Address::Ip(address) = address else { return None };
        self.directory.filter(|it| it.is_local(address.ip()))
    }

    /// Does something to the machine, and sends what comes of it. A card that has failed shows later.
    fn change<T>(&self, change: impl FnOnce(&mut Machine, &mut Io<'_>) -> T) -> T {
        let mut state = self.lock();
        let (machine, mut io) = state.split();
        let outcome = change(machine, &mut io);
        _ = state.run(&self.inbox);
        self.unlock(state);
        outcome
    }

    fn lock(&self) -> SpinMutexGuard<'_, State> {
        self.state.lock(self.device().clock())
    }

    /// Releases the lock after the machine has run, and wakes the futures that have news.
    fn unlock<'a>(&'a self, mut state: SpinMutexGuard<'a, State>) {
        while let Some(waker) = state.machine.next_waker() {
            drop(state);
            waker.wake();
            state = self.lock();
        }
    }

    /// Runs the machine and looks at it. If that finds nothing, it sleeps for up to `timeout`.
    fn look<T>(
        &self,
        timeout: Duration,
        look: impl FnOnce(&mut Machine) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut state = self.lock();
        let (idle, found) = (state.run(&self.inbox), look(&mut state.machine));
        self.unlock(state);
        if found.is_none() {
            let time = idle?.min(timeout).min(LONGEST_SLEEP);
            (!time.is_zero()).then(|| self.cq.sleep(time)).transpose()?;
        }
        Ok(found)
    }
}

fn index(Key(key): Key) -> Index {
    key as Index
}

impl Manager for Own {
    fn listen(
        &self,
        purpose: Purpose,
        address: Address,
        config: &Config,
    ) -> Result<(Key, Address)> {
        let state = &mut *self.lock();
        let directory = self.directory_of(&address);
        if directory.is_none() && !state.ports.has_address(&address)? {
            return Err(Error::Invalid("that is not an address of this card"));
        }
        // On Ethernet the first GID is link-local, which every other card has one of too.
        let gid = directory.map(|_| self.device().require_gid(1, 0)).transpose()?;
        for _ in 0..if address.port() == 0 { PORT_TRIES } else { 1 } {
            let (service, bound) = state.machine.listen(purpose, address, config)?;
            let published = directory.zip(gid).map(|(it, gid)| it.publish(service as u32, gid.gid));
            if published.is_none_or(|it| it == Published::Yes) {
                return Ok((Key(service), bound));
            }
            let (machine, mut io) = state.split();
            machine.stop_listening(&mut io, service);
            if let Some(Published::Full(limit)) = published {
                return Err(Error::Exhausted { what: "listeners of one process", limit });
            }
        }
        Err(Error::InUse("port"))
    }

    fn stop_listening(&self, Key(service): Key) {
        let _waker = self.lock().machine.listener(service).and_then(|it| it.waker.take());
        self.directory.iter().for_each(|it| it.withdraw(service as u32));
        self.change(|machine, io| machine.stop_listening(io, service));
    }

    fn next_request(&self, Key(service): Key, timeout: Duration) -> Result<Option<Key>> {
        self.look(timeout, |machine| machine.take_request(service).map(|it| Key(it.into())))
    }

    fn watch_listener(&self, Key(service): Key, waker: Waker) {
        let _old = self.lock().machine.listener(service).map(|it| it.waker.replace(Some(waker)));
    }

    fn start(
        &self,
        purpose: Purpose,
        qp: Tether,
        address: Address,
        data: &[u8],
        config: &Config,
    ) -> Result<Key> {
        let mut config = *config;
        if let (Some(directory), Address::Ip(to)) = (self.directory_of(&address), address) {
            let gid = directory.find(purpose.service_id(&address) as u32);
            config = config.via(gid.ok_or(Refusal::NobodyListens)?);
            config.source = config.source.or(Some(to.ip()));
        }
        let how = (purpose, &config);
        let departure = self.lock().ports.departure(how, &qp, &address)?;
        let started = self.change(|it, io| it.start(io, how, qp, (address, data), departure));
        started.map(|index| Key(index.into()))
    }

    fn accept(&self, request: Key, qp: Tether, data: &[u8], config: &Config) -> Result<()> {
        self.change(|machine, io| machine.accept(io, index(request), qp, (data, config)))
    }

    fn confirm(&self, key: Key) -> Result<()> {
        self.change(|machine, io| machine.confirm(io, index(key)));
        Ok(())
    }

    fn reject(&self, request: Key, data: &[u8]) -> Result<()> {
        let why = (Reason::CONSUMER, Verdict::REJECTED);
        self.change(|machine, io| machine.refuse(io, index(request), why, data));
        Ok(())
    }

    fn disconnect(&self, key: Key) -> Result<()> {
        self.change(|machine, _| machine.disconnect(index(key), false));
        Ok(())
    }

    fn progress(&self, key: Key, known: Progress, timeout: Duration) -> Result<Progress> {
        let news =
            |it: &mut Machine| Some(it.table[index(key)].progress()).filter(|&it| it != Ok(known));
        self.look(timeout, news)?.unwrap_or(Ok(known))
    }

    fn watch(&self, key: Key, waker: Waker) {
        let _old = self.lock().machine.table[index(key)].waker.replace(waker);
    }

    fn peer(&self, key: Key) -> Result<Peer> {
        Ok(self.lock().machine.table[index(key)].peer)
    }

    fn release(&self, key: Key) {
        let _waker = self.change(|machine, io| {
            let waker = machine.table[index(key)].waker.take();
            machine.release(io, index(key));
            waker
        });
    }

    fn next_ended(&self) -> Option<Qpn> {
        self.state.try_lock()?.machine.next_ended()
    }

    fn has_ended(&self) -> bool {
        self.state.try_lock().is_none_or(|state| state.machine.ended.len() != 0)
    }

    fn service(&self) -> Result<Duration> {
        // The other thread's work may be news for this one.
        let busy = Ok(Duration::from_micros(100));
        let Some(mut state) = self.state.try_lock() else { return busy };
        let idle = state.run(&self.inbox);
        self.unlock(state);
        idle
    }

    fn counters(&self) -> Option<Counters> {
        let state = self.lock();
        let mut counters = state.machine.counters;
        counters.malformed += state.ports.malformed;
        counters.overflows += self.inbox.dropped();
        Some(counters)
    }
}

impl Drop for Own {
    /// Each peer that has not been told of its connection's end is told once.
    fn drop(&mut self) {
        self.device().control().deliver_to(None);
        let state = self.state.get_mut();
        loop {
            state.ports.flush();
            let (machine, mut io) = state.split();
            if !machine.transmit(&mut io, true) {
                break;
            }
        }
    }
}
