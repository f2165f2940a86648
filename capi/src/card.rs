//! The one card that a process has, and its objects by their numbers.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, mem, ptr};

use bareverbs::{Device, Profile};
use bareverbs_linux::{Background, Options, Selector};
use bareverbs_model::{Model, shared};

use crate::call::{Fault, Result};
use crate::object::{Kind, Object};
use crate::process::{Mutex, lock};
use crate::variables::{ADDRESS, DEVICE};
use crate::verbs::{Cq, Qp, Regions, Srq, XrcFiles};
use crate::watcher::Watcher;

/// How long a port under VFIO may take to come up: the link trains, and opensm sweeps every 10 s.
const PORT_START: Duration = Duration::from_secs(60);

/// Who drives the card.
#[derive(Clone, Copy, PartialEq)]
pub enum Driver {
    /// We do, and it is a software card.
    Software,
    Vfio,
    Kernel,
}

/// Which card `bareverbs run` has chosen, if any.
pub fn chosen() -> Option<(Driver, String)> {
    match env::var(DEVICE).ok().filter(|name| !name.is_empty()) {
        Some(name) if matches!(name.parse(), Ok(Selector::Vfio(_))) => Some((Driver::Vfio, name)),
        Some(name) => Some((Driver::Kernel, name)),
        None => shared::is_present().then(|| (Driver::Software, String::new())),
    }
}

pub struct Card {
    pub device: Device,
    pub driver: Driver,
    pub watcher: Watcher,
    pub qps: Numbered<Qp>,
    pub cqs: Numbered<Cq>,
    pub srqs: Numbered<Srq>,
    pub regions: Regions,
    pub xrc_files: XrcFiles,
}

/// Runs `work` with every signal blocked, so that the threads that it starts take none of the program's.
pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: a set of signals is plain data, and the calls are given valid ones.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let outcome = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        outcome
    }
}

/// As libibverbs does, it takes the place of sysfs from `SYSFS_PATH`.
fn options() -> Options {
    let sysfs = env::var_os("SYSFS_PATH").map(PathBuf::from);
    sysfs.as_deref().and_then(Path::parent).into_iter().fold(Options::new(), Options::root)
}

/// Programs that have a CQ for each QP expect the larger tables that Linux's drivers set up.
/// Those for RoCE often look for a GID with an IPv4 address, and then listen there.
fn open_software() -> Result<Device, shared::SharedError> {
    let card = shared::card()?;
    let [.., high, low] = card.guid().0.to_be_bytes();
    let profile = Profile::new().cqs(16_000).ipv4(Some([127, 1, high, low].into()));
    let profile =
        if card.model() == Model::BnxtRe { profile } else { profile.multicast_groups(1024) };
    Ok(card.open_with(&profile)?)
}

impl Card {
    pub fn open() -> Result<&'static Self> {
        let absent = |error: shared::SharedError| Fault::new(libc::ENODEV, error.to_string());
        let (driver, name) = chosen().ok_or_else(|| absent(shared::SharedError::Absent))?;
        let profile = match env::var(ADDRESS).ok().and_then(|it| it.parse().ok()) {
            Some(IpAddr::V4(address)) => Profile::new().ipv4(Some(address)),
            Some(IpAddr::V6(address)) => Profile::new().ipv6(Some(address)),
            None => Profile::new(),
        };
        without_signals(|| {
            let device = match driver {
                Driver::Software => open_software().map_err(absent)?,
                _ => options().profile(profile).open(&name)?,
            };
            if driver != Driver::Kernel {
                mem::forget(Background::start(&device)?);
            }
            if driver == Driver::Vfio {
                // A program expects a port that is up, but may have its reasons to use one that is not.
                device
                    .wait_until_active(1, PORT_START)
                    .inspect_err(|it| crate::call::explain(it))
                    .ok();
            }
            // The events of its coming up are no news.
            while device.next_event()?.is_some() {}
            let card = Box::leak(Box::new(Self {
                watcher: Watcher::new(&device)?,
                device,
                driver,
                qps: Numbered::default(),
                cqs: Numbered::default(),
                srqs: Numbered::default(),
                regions: Regions::default(),
                xrc_files: XrcFiles::default(),
            }));
            Watcher::start(card).map(|()| &*card)
        })
    }
}

/// Finds the object that an event names.
pub struct Numbered<K: Kind>(Mutex<HashMap<u32, Arc<Object<K>>>>);

impl<K: Kind> Default for Numbered<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Kind> Numbered<K> {
    pub fn add(&self, number: u32, object: &Object<K>) {
        lock(&self.0).insert(number, object.share());
    }

    /// Another object may have been given the number already.
    pub fn remove(&self, number: u32, object: &Object<K>) {
        let mut all = lock(&self.0);
        if all.get(&number).is_some_and(|it| it.handle() == object.handle()) {
            all.remove(&number);
        }
    }

    pub fn get(&self, number: u32) -> Option<Arc<Object<K>>> {
        lock(&self.0).get(&number).cloned()
    }
}
