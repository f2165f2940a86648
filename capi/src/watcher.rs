//! The thread that turns the card's events into the program's, as the kernel does for libibverbs.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use bareverbs::Device;
use bareverbs_linux::Channel;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};

use crate::call::Result;
use crate::card::Card;
use crate::process::{Mutex, lock};
use crate::verbs::pass_on_events;

/// What `epoll` reports for each descriptor. A CQ's is its number.
const BELL: u64 = 1 << 32;
const DEVICE: u64 = 2 << 32;

type Job = Box<dyn FnOnce() + Send>;
/// By when each is due, and then in their order.
type Jobs = BTreeMap<(Instant, u64), Job>;

pub struct Watcher {
    epoll: OwnedFd,
    bell: OwnedFd,
    events: Channel,
    /// With how many there have been.
    jobs: Mutex<(Jobs, u64)>,
}

impl Watcher {
    pub fn new(device: &Device) -> Result<Self> {
        let this = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            events: Channel::of_device(device)?,
            jobs: Mutex::default(),
        };
        this.watch(&this.bell, BELL).and(this.watch(&this.events, DEVICE)).map(|()| this)
    }

    pub fn start(card: &'static Card) -> Result<()> {
        let builder = thread::Builder::new().name("bareverbs-events".into());
        Ok(builder.spawn(move || card.watcher.run(card)).map(drop)?)
    }

    pub fn watch(&self, file: impl AsFd, token: u64) -> Result<()> {
        Ok(epoll::add(&self.epoll, file, epoll::EventData::new_u64(token), epoll::EventFlags::IN)?)
    }

    /// Closing is not enough, since a forked child may have the file too.
    pub fn unwatch(&self, file: impl AsFd) {
        _ = epoll::delete(&self.epoll, file);
    }

    /// Has the thread do something, with no lock held.
    pub fn schedule(&self, due: Instant, job: impl FnOnce() + Send + 'static) {
        let (jobs, count) = &mut *lock(&self.jobs);
        *count += 1;
        jobs.insert((due, *count), Box::new(job));
        _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// The oldest job if it is due, or else when it will be.
    fn next_job(&self) -> Result<Job, Option<Instant>> {
        match lock(&self.jobs).0.first_entry() {
            Some(first) if first.key().0 <= Instant::now() => Ok(first.remove()),
            first => Err(first.map(|it| it.key().0)),
        }
    }

    fn run(&self, card: &'static Card) {
        let mut ready = Vec::with_capacity(64);
        loop {
            let time = match self.next_job() {
                Ok(job) => {
                    job();
                    Some(Duration::ZERO)
                }
                Err(due) => due.map(|it| it.saturating_duration_since(Instant::now())),
            };
            let time = time.and_then(|it| Timespec::try_from(it).ok());
            match epoll::wait(
                &self.epoll,
                rustix::buffer::spare_capacity(&mut ready),
                time.as_ref(),
            ) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => {
                    return crate::call::explain(format_args!(
                        "no more events can be delivered: {error}"
                    ));
                }
            }
            for event in ready.drain(..) {
                match event.data.u64() {
                    BELL => _ = rustix::io::read(&self.bell, &mut [0; 8]),
                    DEVICE if pass_on_events(card).is_err() => self.unwatch(&self.events),
                    DEVICE => {}
                    number => card.cqs.get(number as u32).iter().for_each(|cq| cq.pass_on_event()),
                }
            }
        }
    }
}
