//! Event channels, and how a synchronous ID waits on its own.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::Id;
use crate::abi::*;
use crate::call::{Fault, Result, attempt, given, minus_one, pointer, require};
use crate::object::{Any, Handle, Kind, Object};
use crate::process::lock;
use crate::queue::{Queue, receive};

#[repr(C)]
pub struct Event {
    c: rdma_cm_event,
    /// What `private_data` points to.
    data: Box<[u8]>,
    /// Whose destruction waits for it to be acknowledged. For a request, that is the listener.
    owner: Arc<Object<Id>>,
}

pub struct EventChannel(pub(super) Queue<Box<Event>>);

impl Kind for EventChannel {
    type C = rdma_event_channel;
    const NAME: &str = "event channel";

    fn close(this: &Object<Self>) -> Result<()> {
        this.0.close();
        Ok(())
    }
}

impl Object<EventChannel> {
    pub fn create() -> Result<Arc<Self>> {
        let queue = Queue::new()?;
        let fd = queue.fd();
        Ok(Self::new(EventChannel(queue), &[], |_| rdma_event_channel { fd }))
    }
}

impl Object<Id> {
    /// Adds an event to its channel. The caller has its state, so that it does not migrate meanwhile.
    pub(super) fn raise(&self, event: u32, status: c_int, param: Parameters, data: &[u8]) {
        self.raise_for(
            rdma_cm_event { id: self.handle(), listen_id: Handle::NULL, event, status, param },
            data,
        );
    }

    pub(super) fn raise_for(&self, mut c: rdma_cm_event, data: &[u8]) {
        let data = Box::<[u8]>::from(data);
        if !data.is_empty() {
            // Both kinds of parameters start with these.
            (c.param.conn.private_data, c.param.conn.private_data_len) =
                (data.as_ptr(), data.len() as u8);
        }
        lock(&self.channel)
            .0
            .push(Box::new(Event { c, data, owner: self.share() }), |_| self.life.is_alive());
    }

    /// Takes its waiting events off its channel.
    fn take_events(&self) -> impl Iterator<Item = Box<Event>> {
        let channel = lock(&self.channel).clone();
        channel.0.remove(|it| it.owner.handle() == self.handle()).into_iter()
    }

    /// Requests that the program has not heard of are refused.
    pub(super) fn discard_events(&self) {
        self.take_events()
            .filter(|it| !it.c.listen_id.is_null())
            .for_each(|it| _ = it.c.id.trusted().end());
    }

    /// Moves it and its waiting events to a channel, or to one of its own.
    pub(super) fn migrate(&self, channel: Option<&Object<EventChannel>>) -> Result<()> {
        let new = channel.map_or_else(Object::<EventChannel>::create, |it| Ok(it.share()))?;
        let mut state = lock(&self.state);
        let events: Vec<_> = self.take_events().collect();
        let old = std::mem::replace(&mut *lock(&self.channel), new.clone());
        self.write(|it| it.channel = new.handle());
        for event in events {
            // A request's new ID has not been seen yet, and comes along.
            *lock(&event.c.id.trusted().channel) = new.clone();
            event.c.id.trusted().write(|it| it.channel = new.handle());
            new.0.push(event, |_| true);
        }
        if std::mem::replace(&mut state.is_synchronous, channel.is_none()) {
            old.end()
        } else {
            Ok(())
        }
    }

    /// Acknowledges the event that a synchronous call has left in it.
    pub(super) fn forget_event(&self) {
        let event = self.read(|it| it.event);
        self.write(|it| it.event = std::ptr::null_mut());
        if !event.is_null() {
            // SAFETY: only `take` puts one there.
            unsafe { rdma_ack_cm_event(event) };
        }
    }
}

/// Waits for an event, and gives it to the program. It may be cancelled, as [`receive`] may.
pub(super) fn take(call: &str, channel: Handle<EventChannel>) -> Result<*mut rdma_cm_event, c_int> {
    let deliver = |event: Box<Event>| {
        event.owner.life.deliver();
        Box::into_raw(event).cast()
    };
    receive(call, || Ok(&channel.get()?.0), deliver)
}

/// Starts an operation. On a synchronous ID it then waits for its event, and fails if that says so.
pub(super) fn complete(
    call: &str,
    id: Handle<Id>,
    start: impl FnOnce(&Object<Id>) -> Result<bool>,
) -> c_int {
    let started = attempt(call, || {
        let id = id.get()?;
        let waits = start(id)? && lock(&id.state).is_synchronous;
        waits.then(|| id.forget_event());
        Ok(waits.then(|| id.read(|it| it.channel)))
    });
    let event = match started.and_then(|it| it.map(|channel| take(call, channel)).transpose()) {
        Ok(Some(event)) => event,
        outcome => return outcome.map_or(-1, |_| 0),
    };
    id.trusted().write(|it| it.event = event);
    // SAFETY: it is ours until it is acknowledged.
    minus_one(call, || match unsafe { ((*event).event, (*event).status) } {
        (_, 0) => Ok(()),
        (RDMA_CM_EVENT_REJECTED, _) => Err(Fault::plain(libc::ECONNREFUSED)),
        (_, status) => Err(Fault::plain(status.abs())),
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> Handle<EventChannel> {
    pointer("rdma_create_event_channel", || {
        crate::card::chosen().ok_or(Fault::new(
            libc::ENODEV,
            "there is no card; start the program with `bareverbs run`",
        ))?;
        Ok(Object::<EventChannel>::create()?.handle())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: Handle<EventChannel>) {
    minus_one("rdma_destroy_event_channel", || channel.destroy());
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_cm_event(
    channel: Handle<EventChannel>,
    into: Option<&mut MaybeUninit<*mut rdma_cm_event>>,
) -> c_int {
    const CALL: &str = "rdma_get_cm_event";
    attempt(CALL, || given(into))
        .and_then(|into| take(CALL, channel).map(|event| _ = into.write(event)))
        .map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    minus_one("rdma_ack_cm_event", || {
        require(!event.is_null(), "the event is a null pointer")?;
        // SAFETY: it came from `take`, and is acknowledged once.
        unsafe { Box::from_raw(event.cast::<Event>()) }.owner.life.acknowledge(1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: Handle<Id>, channel: Handle<EventChannel>) -> c_int {
    minus_one("rdma_migrate_id", || {
        let (id, channel) = (id.get()?, channel.optional()?);
        require(
            channel.is_some() || !lock(&id.state).is_synchronous,
            "the ID is synchronous already",
        )?;
        id.forget_event();
        id.migrate(channel)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_write_cm_event(id: Handle<Id>, event: u32, status: c_int, arg: u64) -> c_int {
    minus_one("rdma_write_cm_event", || {
        let (id, mut param) = (id.get()?, Parameters::default());
        require(event == RDMA_CM_EVENT_USER, "a program can write only RDMA_CM_EVENT_USER")?;
        let _state = lock(&id.state);
        param.arg = arg;
        id.raise(event, status, param, &[]);
        Ok(())
    })
}

impl Event {
    pub(super) fn is_request_of(&self, listener: &Object<Id>) -> bool {
        self.c.listen_id == listener.handle()
    }
}

/// Makes another ID the one whose destruction waits for an event.
///
/// # Safety
///
/// It came from [`take`], and has not been acknowledged.
pub(super) unsafe fn give_to(event: *mut rdma_cm_event, owner: &Object<Id>) {
    owner.life.deliver();
    // SAFETY: the caller vouches for it.
    std::mem::replace(unsafe { &mut (*event.cast::<Event>()).owner }, owner.share())
        .life
        .acknowledge(1);
}
