//! An ID, from its creation to its end, and its options.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::Arc;

use bareverbs::backend::manager::{Key, Manager, Peer, Purpose};
use bareverbs::connect::{Address, Config};

use super::EventChannel;
use super::groups::Group;
use crate::abi::*;
use crate::call::{Fault, LACKING, Result, attempt, give, given, minus_one, require};
use crate::card::{Card, without_signals};
use crate::object::{Any, Handle, Kind, Object};
use crate::process::{Mutex, Process, lock};
use crate::verbs::{Context, Pd};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Stage {
    #[default]
    New,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    Connecting,
    /// The peer has accepted, and the program has yet to call `rdma_establish`.
    Answered,
    Requested,
    Accepted,
    Connected,
    Over,
}

#[derive(Default)]
pub struct State {
    pub stage: Stage,
    pub is_synchronous: bool,
    /// A listener on any IPv6 address refuses IPv4.
    pub is_ipv6_only: bool,
    /// What holds its port, from when it is bound.
    pub listener: Option<Key>,
    pub attempt: Option<Key>,
    pub local: Option<Address>,
    pub remote: Option<Address>,
    /// What the peer has said.
    pub peer: Option<Peer>,
    pub config: Config,
    /// Once they are settled: how many reads its QP answers at a time, and how many it sends.
    pub reads: Option<[u8; 2]>,
    pub groups: Vec<Group>,
    /// For a listener from `rdma_create_ep`, what the QP of each request is made with.
    pub for_requests: Option<(Handle<Pd>, ibv_qp_init_attr)>,
}

pub struct Id {
    /// It is locked first, and kept while an event is raised.
    pub(super) state: Mutex<State>,
    pub(super) channel: Mutex<Arc<Object<EventChannel>>>,
    pub(super) path: Cell<ibv_sa_path_rec>,
}

/// What all of a process's IDs share.
pub struct Common {
    pub context: Arc<Object<Context>>,
    /// For a program that gives none.
    pub pd: Arc<Object<Pd>>,
    pub card: &'static Card,
    pub manager: &'static dyn Manager,
}

impl Common {
    pub fn get() -> Result<&'static Self> {
        let mut common = lock(&Process::this().common);
        let open = || {
            let context = Object::<Context>::open()?;
            let manager = without_signals(|| context.card.device.manager())?;
            Result::<_>::Ok(&*Box::leak(Box::new(Self {
                pd: Object::<Pd>::create(&context)?,
                card: context.card,
                context,
                manager,
            })))
        };
        let found = common.map_or_else(open, Ok)?;
        Ok(common.insert(found))
    }
}

impl Kind for Id {
    type C = rdma_cm_id;
    const NAME: &str = "connection manager ID";

    fn close(this: &Object<Self>) -> Result<()> {
        this.release()
    }

    fn discard_events(this: &Object<Self>) {
        this.discard_events();
        if lock(&this.state).is_synchronous {
            _ = lock(&this.channel).end();
        }
    }

    fn at_exit(this: &Object<Self>) {
        _ = this.release();
    }
}

impl Object<Id> {
    pub(super) fn create(
        channel: Option<&Object<EventChannel>>,
        context: Opaque,
        space: u32,
    ) -> Result<Arc<Self>> {
        let qp_type = match space {
            RDMA_PS_TCP | RDMA_PS_IB => IBV_QPT_RC,
            RDMA_PS_UDP | RDMA_PS_IPOIB => IBV_QPT_UD,
            _ => return Err(Fault::invalid("there is no such port space")),
        };
        let state = Mutex::new(State { is_synchronous: channel.is_none(), ..State::default() });
        let channel = channel.map_or_else(Object::<EventChannel>::create, |it| Ok(it.share()))?;
        let c = rdma_cm_id {
            channel: channel.handle(),
            context,
            ps: space,
            qp_type,
            ..Default::default()
        };
        Ok(Self::new(Id { state, channel: Mutex::new(channel), path: Cell::default() }, &[], |_| c))
    }

    pub(super) fn purpose(&self) -> Purpose {
        if self.read(|it| it.qp_type) == IBV_QPT_UD {
            Purpose::Service
        } else {
            Purpose::Connection
        }
    }

    /// Stops listening, refuses, disconnects and leaves its groups.
    fn release(&self) -> Result<()> {
        let state = &mut *lock(&self.state);
        state.stage = Stage::Over;
        if state.listener.or(state.attempt).is_some() || !state.groups.is_empty() {
            let manager = Common::get()?.manager;
            state.listener.take().into_iter().for_each(|it| manager.stop_listening(it));
            state.attempt.take().into_iter().for_each(|it| manager.release(it));
            state.groups.drain(..).for_each(|it| it.leave(manager));
        }
        Ok(())
    }
}

impl State {
    pub fn require(&self, stages: &[Stage]) -> Result<()> {
        match stages.contains(&self.stage) {
            true => Ok(()),
            false => Err(Fault::invalid(format!(
                "the ID must be {:?}, and is {:?}",
                stages[0], self.stage
            ))),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_id(
    channel: Handle<EventChannel>,
    into: Out<'_, Handle<Id>>,
    context: Opaque,
    space: u32,
) -> c_int {
    minus_one("rdma_create_id", || {
        let into = given(into)?;
        give(Some(into), Object::<Id>::create(channel.optional()?, context, space)?.handle())
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_destroy_id(id: Handle<Id>) -> c_int {
    minus_one("rdma_destroy_id", || {
        id.get().iter().for_each(|it| it.forget_event());
        id.destroy()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: Handle<Id>,
    level: u32,
    name: u32,
    value: *const u8,
    len: usize,
) -> c_int {
    minus_one("rdma_set_option", || {
        let (state, sized) = (&mut *lock(&id.get()?.state), |size| {
            require(len == size && !value.is_null(), "the option has another size")
        });
        // SAFETY: it has that size.
        let byte = || sized(1).map(|()| unsafe { *value });
        match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => state.config.traffic_class = byte()?,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                require(byte()? <= 31, "the longest timeout is 31")?;
                state.config.timeout = byte()?;
            }
            // A port can always be used again at once.
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => sized(size_of::<c_int>())?,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                // SAFETY: it has that size.
                let is_set = sized(size_of::<c_int>())
                    .map(|()| unsafe { value.cast::<c_int>().read_unaligned() } != 0)?;
                state.is_ipv6_only = is_set;
            }
            _ => return Err(LACKING),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(count: Out<'_, c_int>) -> *mut usize {
    attempt("rdma_get_devices", || {
        crate::verbs::list_of(Some(Common::get()?.context.handle().address()), count)
    })
    .unwrap_or_default()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_free_devices(list: Opaque) {
    // SAFETY: it came from `list_of`.
    unsafe { libc::free(list) }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: Handle<Id>) -> u16 {
    lock(&id.trusted().state).local.map_or(0, |it| it.port().to_be())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: Handle<Id>) -> u16 {
    lock(&id.trusted().state).remote.map_or(0, |it| it.port().to_be())
}

/// There are no sockets of ours, so every descriptor is the kernel's. `rping` calls this.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rpoll(all: Opaque, count: libc::nfds_t, timeout: c_int) -> c_int {
    unsafe extern "C-unwind" {
        fn poll(all: Opaque, count: libc::nfds_t, timeout: c_int) -> c_int;
    }
    // SAFETY: the caller's duty is the same.
    unsafe { poll(all, count, timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rselect(
    count: c_int,
    read: Opaque,
    write: Opaque,
    except: Opaque,
    timeout: Opaque,
) -> c_int {
    unsafe extern "C-unwind" {
        fn select(
            count: c_int,
            read: Opaque,
            write: Opaque,
            except: Opaque,
            timeout: Opaque,
        ) -> c_int;
    }
    // SAFETY: the caller's duty is the same.
    unsafe { select(count, read, write, except, timeout) }
}
