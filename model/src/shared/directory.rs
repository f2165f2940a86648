//! The seats of a shared fabric: who has which, who is alive, and who listens where.

use std::collections::HashMap;
use std::fs::File;
use std::net::{IpAddr, UdpSocket};
use std::string::{String, ToString};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::{format, process};

use bareverbs::Gid;
use bareverbs::hal::{Directory, Published};

use super::hub::Settings;
use super::memory::{MAX_LISTENERS, Memory};
use super::{MAX_CARDS, SharedError};

/// One process's view of a fabric.
pub(super) struct View {
    pub memory: Memory,
    pub settings: Settings,
    /// The seats that this process has.
    ours: AtomicU64,
}

impl View {
    /// Closing any descriptor of a file gives up all of a process's locks on it. So a process opens
    /// each fabric once, and keeps that for as long as it has a seat.
    pub fn of(place: &str) -> Result<Arc<Self>, SharedError> {
        type Views = HashMap<(u32, String), Arc<View>>;
        static VIEWS: LazyLock<Mutex<Views>> = LazyLock::new(Mutex::default);
        let mut views = VIEWS.lock().unwrap_or_else(PoisonError::into_inner);
        // Those of a parent stay, since a forked child must not close their files.
        views.retain(|key, view| key.0 != process::id() || Arc::strong_count(view) > 1);
        let key = (process::id(), place.to_string());
        if let Some(view) = views.get(&key) {
            return Ok(view.clone());
        }
        let path = place.split_once('#').map(|it| it.0).filter(|it| it.starts_with("/proc/"));
        let unreachable = |why: String| SharedError::Unreachable(why);
        let path = path.ok_or_else(|| unreachable(format!("{place:?} is not a fabric's place")))?;
        let file = File::options().read(true).write(true).open(path).map_err(|error| {
            unreachable(format!(
                "the `bareverbs run` that held it has ended, or is another user's ({error})"
            ))
        })?;
        let settings = Settings::read(&Memory::settings(&file).unwrap_or_default(), place)?;
        let view = Arc::new(Self { memory: Memory::map(file)?, settings, ours: AtomicU64::new(0) });
        Ok(views.entry(key).or_insert(view).clone())
    }

    /// Whether a seat has a holder that lives. That of one which has died is cleared.
    pub fn is_alive(&self, seat: usize) -> bool {
        let holder = &self.memory.seat(seat).holder;
        let known = holder.load(SeqCst);
        let is_alive =
            known != 0 && (self.ours.load(SeqCst) >> seat & 1 != 0 || self.memory.is_locked(seat));
        // A new holder has another number.
        is_alive || known != 0 && holder.compare_exchange(known, 0, SeqCst, SeqCst).is_err()
    }
}

/// A seat that this process has, until this is dropped.
pub(super) struct Place {
    pub view: Arc<View>,
    pub seat: usize,
    /// Its number in the order of joining.
    pub number: u64,
}

impl Place {
    /// Seats are taken in turn, so that a dead process's address is used again as late as can be.
    pub fn take(view: Arc<View>) -> Result<Self, SharedError> {
        let number = view.memory.next_join();
        let claim = |&seat: &usize| {
            let is_new = view.ours.fetch_or(1 << seat, SeqCst) >> seat & 1 == 0;
            let is_locked = is_new && view.memory.set_locked(seat, true);
            if is_new && !is_locked {
                view.ours.fetch_and(!(1 << seat), SeqCst);
            }
            is_locked
        };
        let mut seats = (0..MAX_CARDS).map(|step| (number as usize - 1 + step) % MAX_CARDS);
        let seat = seats.find(claim).ok_or(SharedError::Full)?;
        let own = view.memory.seat(seat);
        own.services.iter().for_each(|service| service.store(0, SeqCst));
        for ring in (0..MAX_CARDS).map(|from| view.memory.ring(from, seat)) {
            ring.finish(ring.written());
        }
        own.holder.store((number as u32).max(1), SeqCst);
        Ok(Self { view, seat, number })
    }

    /// The living seats that have a listener for that service.
    fn listeners(&self, service: u32) -> impl Iterator<Item = usize> {
        (0..MAX_CARDS).filter(move |&seat| {
            let it = self.view.memory.seat(seat);
            let listens = || it.services.iter().any(|it| it.load(SeqCst) == service);
            it.holder.load(SeqCst) != 0 && listens() && self.view.is_alive(seat)
        })
    }

    /// Changes the first of our services that is `old`.
    fn replace(&self, old: u32, new: u32) -> bool {
        let mut services = self.view.memory.seat(self.seat).services.iter();
        services.any(|it| it.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.view.memory.seat(self.seat).holder.store(0, SeqCst);
        self.view.memory.set_locked(self.seat, false);
        self.view.ours.fetch_and(!(1 << self.seat), SeqCst);
    }
}

impl Directory for Place {
    /// Binding a socket tells, and sends nothing. A machine without IPv6 still has its loopback here.
    fn is_local(&self, address: IpAddr) -> bool {
        address.is_unspecified()
            || address.is_loopback()
            || !address.is_multicast() && UdpSocket::bind((address, 0)).is_ok()
    }

    /// It is written before the others are read, so of two that race at most one has it.
    fn publish(&self, service: u32, gid: Gid) -> Published {
        let (bits, [high, low]) =
            (u128::from_be_bytes(gid.0), &self.view.memory.seat(self.seat).gid);
        high.store((bits >> 64) as u64, SeqCst);
        low.store(bits as u64, SeqCst);
        if !self.replace(0, service) {
            return Published::Full(MAX_LISTENERS as u32);
        }
        if self.listeners(service).any(|seat| seat != self.seat) {
            self.withdraw(service);
            return Published::InUse;
        }
        Published::Yes
    }

    fn withdraw(&self, service: u32) {
        self.replace(service, 0);
    }

    fn find(&self, service: u32) -> Option<Gid> {
        let halves = &self.view.memory.seat(self.listeners(service).next()?).gid;
        let bits = halves.iter().fold(0, |bits, half| bits << 64 | u128::from(half.load(SeqCst)));
        Some(Gid(bits.to_be_bytes()))
    }
}
