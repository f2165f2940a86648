//! Completion queues, and the channels that they share for their events.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use bareverbs::{CqConfig, CqHandle, Notify, raw};

use super::{Context, poll};
use crate::abi::*;
use crate::call::{Fault, Result, errno, given, only, pointer, require};
use crate::object::{Any, Handle, Kind, Object, Slot, destroyed};
use crate::process::{Mutex, Spin, lock};
use crate::queue::{Queue, receive};

/// A program that arms before it polls, as `ib_send_lat -e` does, falls a completion behind.
const LEAST_ENTRIES: u32 = 7;

pub struct Channel(Queue<Arc<Object<Cq>>>);

impl Kind for Channel {
    type C = ibv_comp_channel;
    const NAME: &str = "completion channel";

    fn close(this: &Object<Self>) -> Result<()> {
        this.0.close();
        Ok(())
    }
}

impl Object<Channel> {
    pub fn create(context: &Object<Context>) -> Result<Arc<Self>> {
        let queue = Queue::new()?;
        let c = ibv_comp_channel { context: context.handle(), fd: queue.fd(), refcnt: 0 };
        Ok(Self::new(Channel(queue), &[context], |_| c))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: Handle<Context>) -> Handle<Channel> {
    pointer("ibv_create_comp_channel", || Ok(Object::<Channel>::create(context.get()?)?.handle()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Handle<Channel>) -> c_int {
    errno("ibv_destroy_comp_channel", || channel.destroy())
}

pub struct Cq {
    pub ring: Spin<Option<raw::Cq>>,
    /// From `ibv_start_poll` to `ibv_end_poll`: the completion that is being read, and its time.
    pub current: Spin<(ibv_wc, u64)>,
    pub handle: Slot<CqHandle<raw::Raw>>,
    pub context: Arc<Object<Context>>,
    channel: Option<Arc<Object<Channel>>>,
    /// What shows its events to the watcher, if it has a channel.
    events: Mutex<Option<bareverbs_linux::Channel>>,
    number: u32,
}

impl Kind for Cq {
    type C = ibv_cq_ex;
    const NAME: &str = "CQ";

    fn close(this: &Object<Self>) -> Result<()> {
        this.unwatch();
        this.handle.take();
        this.context.card.cqs.remove(this.number, this);
        this.ring.lock().take();
        Ok(())
    }

    fn discard_events(this: &Object<Self>) {
        this.context.discard_events_of(this);
        this.channel.iter().for_each(|it| _ = it.0.remove(|cq| cq.handle() == this.handle()));
    }
}

impl Object<Cq> {
    pub fn create(context: &Object<Context>, settings: &ibv_cq_init_attr_ex) -> Result<Arc<Self>> {
        let &ibv_cq_init_attr_ex { cqe, cq_context, comp_vector, wc_flags, comp_mask, .. } =
            settings;
        only(comp_mask, IBV_CQ_INIT_ATTR_MASK_FLAGS)?;
        only(if comp_mask == 0 { 0 } else { settings.flags }, IBV_CREATE_CQ_ATTR_SINGLE_THREADED)?;
        only(wc_flags, IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)?;
        let (card, channel) = (context.card, settings.channel.optional()?);
        require(
            comp_vector < card.device.info().limits.completion_vectors,
            "there is no such completion vector",
        )?;
        require(cqe != 0, "a CQ cannot be empty")?;
        let mut config = CqConfig::new(cqe.max(LEAST_ENTRIES));
        config =
            if channel.is_some() { config.vector(comp_vector) } else { config.without_events() };
        if wc_flags & u64::from(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) != 0 {
            config = config.timestamps();
        }
        let ring = card.device.create_raw_cq(config)?;
        let (number, cqe) = (ring.number().0, ring.capacity() as c_int);
        let events = channel.map(|_| bareverbs_linux::Channel::of_cq(&ring)).transpose()?;
        events.iter().try_for_each(|it| card.watcher.watch(it, number.into()))?;
        let cq = Cq {
            handle: Slot::new(ring.handle()),
            ring: Spin::new(Some(ring)),
            current: Spin::default(),
            context: context.share(),
            channel: channel.map(Object::share),
            events: Mutex::new(events),
            number,
        };
        let parents: Vec<&dyn Any> =
            [context as _].into_iter().chain(channel.map(|it| it as _)).collect();
        let (context, channel) = (context.handle(), settings.channel);
        let this = Self::new(cq, &parents, |handle| ibv_cq_ex {
            context,
            channel,
            cq_context,
            handle,
            cqe,
            ..poll::table()
        });
        card.cqs.add(number, &this);
        Ok(this)
    }

    fn unwatch(&self) {
        let events = lock(&self.events).take();
        events.iter().for_each(|it| self.context.card.watcher.unwatch(it));
    }

    fn with<T>(&self, work: impl FnOnce(&mut raw::Cq) -> bareverbs::Result<T>) -> Result<T> {
        Ok(work(self.ring.lock().as_mut().ok_or_else(|| destroyed(Cq::NAME))?)?)
    }

    /// A queue that has failed raises one last event, so that the program polls and finds that out.
    pub fn pass_on_event(&self) {
        let has_event =
            self.with(raw::Cq::take_event).inspect_err(|_| self.unwatch()).unwrap_or(true);
        if let Some(channel) = self.channel.as_ref().filter(|_| has_event) {
            channel.0.push(self.share(), |cq| cq.life.is_alive());
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: Handle<Context>,
    cqe: u32,
    cq_context: Opaque,
    channel: Handle<Channel>,
    comp_vector: u32,
) -> Handle<Cq> {
    let settings =
        ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    pointer("ibv_create_cq", || Ok(Object::<Cq>::create(context.get()?, &settings)?.handle()))
}

pub extern "C" fn create_extended(
    context: Handle<Context>,
    settings: Option<&ibv_cq_init_attr_ex>,
) -> Handle<Cq> {
    pointer("ibv_create_cq_ex", || {
        Ok(Object::<Cq>::create(context.get()?, given(settings)?)?.handle())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Handle<Cq>, capacity: u32) -> c_int {
    errno("ibv_resize_cq", || {
        let cq = cq.get()?;
        let capacity = cq.with(|ring| ring.resize(capacity).map(|()| ring.capacity())).map_err(
            |mut fault: Fault| {
                // Linux says so for a size that the completions in the queue do not fit in.
                fault.errno = if fault.errno == libc::ENOMEM { libc::EINVAL } else { fault.errno };
                fault
            },
        )?;
        cq.write(|it| it.cqe = capacity as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Handle<Cq>) -> c_int {
    errno("ibv_destroy_cq", || cq.destroy())
}

/// With no channel, an event would go nowhere.
pub extern "C" fn arm(cq: Handle<Cq>, is_solicited_only: c_int) -> c_int {
    let notify = if is_solicited_only == 0 { Notify::Any } else { Notify::Solicited };
    errno("ibv_req_notify_cq", || {
        cq.get().and_then(|cq| cq.channel.as_ref().map_or(Ok(()), |_| cq.with(|it| it.arm(notify))))
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: Handle<Channel>,
    cq: &mut MaybeUninit<Handle<Cq>>,
    cq_context: &mut MaybeUninit<Opaque>,
) -> c_int {
    let deliver = |cq: Arc<Object<Cq>>| {
        cq.life.deliver();
        (cq.handle(), cq.read(|it| it.cq_context))
    };
    let Ok(found) = receive("ibv_get_cq_event", || Ok(&channel.get()?.0), deliver) else {
        return -1;
    };
    cq.write(found.0);
    cq_context.write(found.1);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: Handle<Cq>, events: u32) {
    cq.trusted().life.acknowledge(events);
}
