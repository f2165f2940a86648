//! An open card.

use core::fmt;
use core::mem::{self, ManuallyDrop, MaybeUninit};
use core::time::Duration;

use super::managed::Managed;
use super::reactor::Tasks;
use crate::backend::manager::Manager;
use crate::backend::{
    AnyControl, Control, Counted, Deadline, Host, Lock, Private, Services, Setup, stopped,
};
use crate::hal::{Clock, CpuFence, Platform, Region};
use crate::queue::{Table, Tables};
use crate::{
    CloseError, DeviceInfo, Error, Event, Features, GidEntry, PortInfo, QpEvent, Quantity, Result,
    Ticks,
};

/// How often a wait looks at a port that is not active yet.
const PORT_POLL: Duration = Duration::from_millis(1);

/// Stops the card on drop, and frees what it was using only if that worked.
struct Backend {
    control: ManuallyDrop<AnyControl>,
    is_down: bool,
    /// It is a copy of another device's, which stops and frees it.
    is_borrowed: bool,
    host: Option<Host>,
}

impl Backend {
    fn shut_down(&mut self) -> Result<()> {
        if !self.is_down {
            stopped(self.control.shut_down())?;
            self.is_down = true;
        }
        Ok(())
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        match self.shut_down() {
            Ok(()) if self.is_borrowed => {}
            // SAFETY: it is dropped once, here.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.control) },
            Err(_) => mem::forget(self.host.take()),
        }
    }
}

struct Core {
    /// First, because it has objects on the card.
    manager: Managed,
    info: DeviceInfo,
    services: Services,
    tables: Tables,
    /// Keeps an XRC shared queue's number from being reused before its completions are gone.
    xrc_gate: Lock<()>,
    /// The platform, if empty polls must call it.
    idler: Option<&'static dyn Platform>,
    cpu_fence: Option<CpuFence>,
    tasks: Tasks,
    /// Last, because it owns the allocator of the others.
    backend: Backend,
}

/// An open card. Clones share it, and it is stopped when the last of them and of all that was
/// created from it has been dropped.
///
/// ```
/// use std::time::Duration;
///
/// use bareverbs::{Device, PortState};
/// use bareverbs_model::{Fabric, Model};
///
/// // A software card. A board passes its own platform, and Linux has `bareverbs_linux::open`.
/// let device = Device::open(Fabric::new().add(Model::Mlx4)?.host()?)?;
/// let port = device.wait_until_active(1, Duration::from_secs(10))?;
/// assert_eq!(port.state, PortState::Active);
/// println!("{} has LID {}", device.info().node_guid, port.lid);
/// device.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Device(Counted<Core>);

impl Device {
    /// Takes charge of a card that a backend has opened. On failure the card is shut down.
    #[doc(hidden)]
    pub fn from_backend<C: Control>(control: C, setup: Setup) -> Result<Self> {
        let control = match setup.services.private.boxed(MaybeUninit::<C>::uninit()) {
            Ok(mut room) => {
                room.write(control);
                // SAFETY: the cast keeps the address and the layout, and the value is now there.
                unsafe { room.unsize::<dyn Control>(|pointer| pointer.cast::<C>()) }
            }
            Err(error) => {
                match stopped(control.shut_down()) {
                    Ok(()) => drop(control),
                    Err(_) => mem::forget((control, setup)),
                }
                return Err(error);
            }
        };
        Self::new(AnyControl::Foreign(control), setup)
    }

    /// A second handle to the card, which does not keep it open. So the device's own connection
    /// manager can use the verbs.
    ///
    /// # Safety
    ///
    /// It is dropped, with all that is made from it, before this device is stopped.
    pub(crate) unsafe fn inner(&self) -> Result<Self> {
        let Core { info, services, tables, cpu_fence, .. } = &*self.0;
        let tables = Tables {
            qps: Table::new(services.private, tables.qps.key_bits())?,
            xrc_srqs: Table::new(services.private, 0)?,
        };
        // SAFETY: the copy is only borrowed from, and never dropped.
        let control = ManuallyDrop::new(unsafe { core::ptr::read(self.control()) });
        let core = Core {
            manager: Managed::default(),
            info: *info,
            services: *services,
            tables,
            xrc_gate: Lock::default(),
            idler: None,
            cpu_fence: *cpu_fence,
            tasks: Tasks::new(),
            backend: Backend { control, is_down: true, is_borrowed: true, host: None },
        };
        services.private.counted(core).map(Self)
    }

    pub(crate) fn new(control: AnyControl, setup: Setup) -> Result<Self> {
        let Setup { mut info, services, qp_key_bits, srq_key_bits, host } = setup;
        // A device reports only what the verbs take too. Soft-RoCE offers an SRQ of a million.
        let limits = &mut info.limits;
        limits.srq_depth = limits.srq_depth.min(super::srq::MAX_DEPTH);
        for sges in [&mut limits.send_sges, &mut limits.recv_sges, &mut limits.srq_sges] {
            *sges = (*sges).min(super::memory::buf::MAX_SGES as u32);
        }
        // SAFETY: the reference is kept beside the host, and dropped before it.
        let platform = host.as_ref().map(|host| unsafe { host.platform() });
        let idler = platform.filter(|it| it.wants_idle());
        let cpu_fence = platform.map_or_else(|| control.cpu_fence(), Platform::cpu_fence);
        let backend = Backend {
            control: ManuallyDrop::new(control),
            is_down: false,
            is_borrowed: false,
            host,
        };
        let tables = Tables {
            qps: Table::new(services.private, qp_key_bits)?,
            xrc_srqs: Table::new(services.private, srq_key_bits)?,
        };
        let core = Core {
            manager: Managed::default(),
            info,
            services,
            tables,
            xrc_gate: Lock::default(),
            idler,
            cpu_fence,
            tasks: Tasks::new(),
            backend,
        };
        services.private.counted(core).map(Self)
    }

    /// The private memory that [`new`](Self::new) takes, in a region.
    pub(crate) fn private_bytes([qp_key_bits, srq_key_bits]: [u32; 2]) -> usize {
        let (qps, srqs) = (Table::empty_bytes(qp_key_bits), Table::empty_bytes(srq_key_bits));
        [Counted::<Core>::BYTES, qps, srqs].map(Region::footprint).iter().sum()
    }

    /// What the device is and can do.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Reads a port's present state. Ports count from 1.
    pub fn port(&self, port: u8) -> Result<PortInfo> {
        Quantity::Port.within(port, 1, self.info().ports)?;
        self.control().port(port)
    }

    /// Waits until a port carries traffic, and answers the subnet manager meanwhile. After
    /// `timeout`, the error says whether the link or the manager is missing.
    pub fn wait_until_active(&self, port: u8, timeout: Duration) -> Result<PortInfo> {
        let deadline = Deadline::after(self.clock(), timeout);
        loop {
            self.service()?;
            let info = self.port(port)?;
            match (info.require_active(port), deadline.remaining("a port")) {
                (Err(_), Ok(left)) => self.clock().pause(left.min(PORT_POLL)),
                (active, _) => return active.map(|()| info),
            }
        }
    }

    /// Reads an entry of a port's GID table, which may be empty.
    pub fn gid(&self, port: u8, index: u16) -> Result<Option<GidEntry>> {
        Quantity::GidIndex.at_most(index, self.port(port)?.gids.saturating_sub(1))?;
        self.control().gid(port, index)
    }

    /// The entries of a port's GID table that are not empty.
    pub fn gids(&self, port: u8) -> Result<impl Iterator<Item = Result<GidEntry>>> {
        let indices = 0..self.port(port)?.gids;
        Ok(indices.filter_map(move |index| self.control().gid(port, index).transpose()))
    }

    /// The GID that the most peers can reach: RoCE v2 before v1, a routable address before a
    /// link-local one, and IPv4 before IPv6. On InfiniBand it is the first.
    ///
    /// On Linux, the addresses of the calling thread's network namespace come before all others.
    pub fn routable_gid(&self, port: u8) -> Result<GidEntry> {
        let info = self.port(port)?;
        if !info.is_roce() {
            return self.require_gid(port, 0);
        }
        self.best_gid(port, &info, &|_| true)?.ok_or(Error::NoGid { port, index: 0 })
    }

    /// The most routable of the GIDs that are wanted, and the first among equals.
    pub(crate) fn best_gid(
        &self,
        port: u8,
        info: &PortInfo,
        is_wanted: &dyn Fn(&GidEntry) -> bool,
    ) -> Result<Option<GidEntry>> {
        let rank = |(entry, is_ours): (GidEntry, bool)| (is_ours, entry.reach());
        let mut best = None;
        self.control().each_gid(port, info.gids, &mut |entry, is_ours| {
            if is_wanted(&entry) && best.is_none_or(|best| rank(best) < rank((entry, is_ours))) {
                best = Some((entry, is_ours));
            }
        })?;
        Ok(best.map(|(entry, _)| entry))
    }

    /// Reads an entry of a port's P_Key table.
    pub fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        Quantity::PkeyIndex.at_most(index, self.port(port)?.pkeys.saturating_sub(1))?;
        self.control().pkey(port, index)
    }

    /// Does what a card that no kernel drives expects of its host, such as answering the subnet
    /// manager and peers that [connect](crate::connect). It waits for no packet, and does nothing
    /// where a kernel drives the card.
    pub fn service(&self) -> Result<()> {
        self.control().service()?;
        self.started_manager().map_or(Ok(()), |manager| manager.service().map(drop))
    }

    /// Runs the connection manager, and tells for how much of `timeout` a wait may then sleep. The
    /// wait itself reports a card that has failed.
    pub(crate) fn before_sleep(&self, timeout: Duration) -> Duration {
        match self.started_manager().map(Manager::service) {
            Some(Ok(idle)) => idle.min(timeout),
            _ => timeout,
        }
    }

    pub(crate) fn started_manager(&self) -> Option<&dyn Manager> {
        self.0.manager.get()
    }

    /// The connection manager, which `start` makes if there is none yet.
    pub(crate) fn manager_or(
        &self,
        start: impl FnOnce() -> Result<Private<dyn Manager>>,
    ) -> Result<&dyn Manager> {
        self.0.manager.get_or_start(self.services(), start)
    }

    /// Takes the oldest asynchronous event, without blocking.
    pub fn next_event(&self) -> Result<Option<Event>> {
        let event = match (self.control().next_event(), self.started_manager()) {
            (Ok(None), Some(manager)) => {
                Ok(manager.next_ended().map(|qpn| Event::Qp(qpn, QpEvent::Disconnected)))
            }
            (event, _) => event,
        };
        self.tasks().note_take();
        event
    }

    /// Takes the oldest asynchronous event, and waits up to `timeout` for one.
    pub fn wait_for_event(&self, timeout: Duration) -> Result<Event> {
        let mut deadline = Deadline::after(self.clock(), timeout);
        loop {
            let left = deadline.remaining("an event");
            if let Some(event) = self.next_event()? {
                return Ok(event);
            }
            deadline.sleep(left?, |left| self.control().wait_for_event(self.before_sleep(left)))?;
        }
    }

    /// Reads the card's own clock, by which it [stamps](crate::CqConfig::timestamps) completions.
    pub fn read_clock(&self) -> Result<Ticks> {
        let clock = self.info().clock.ok_or(Error::Unsupported(Features::TIMESTAMPS))?;
        self.control().read_clock().map(|ticks| Ticks(ticks.0 & clock.last().0))
    }

    /// The clock behind this device's deadlines. A software card's time is virtual.
    pub fn clock(&self) -> &dyn Clock {
        self.0.services.clock
    }

    /// Stops the card, and reports what dropping it would not. Nothing else may still use it.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            let core = Counted::get_mut(&mut this.0).ok_or(Error::InUse("device"))?;
            core.manager = Managed::default();
            core.backend.shut_down()
        })
    }

    /// A file descriptor that is readable while an event may be waiting, where there are such.
    #[doc(hidden)]
    pub fn descriptor(&self) -> Option<i32> {
        self.control().descriptor()
    }

    pub(crate) fn require_gid(&self, port: u8, index: u16) -> Result<GidEntry> {
        self.gid(port, index)?.ok_or(Error::NoGid { port, index })
    }

    /// Refuses an object of another device.
    pub(crate) fn require_same(&self, other: &Self) -> Result<()> {
        if self == other {
            Ok(())
        } else {
            Err(Error::Invalid("those belong to different devices"))
        }
    }

    pub(crate) fn control(&self) -> &AnyControl {
        &self.0.backend.control
    }

    pub(crate) fn services(&self) -> &Services {
        &self.0.services
    }

    pub(super) fn tasks(&self) -> &Tasks {
        &self.0.tasks
    }

    pub(crate) fn tables(&self) -> &Tables {
        &self.0.tables
    }

    pub(crate) fn xrc_gate(&self) -> impl Sized {
        self.0.xrc_gate.lock(self.clock())
    }

    pub(crate) fn cpu_fence(&self) -> Option<CpuFence> {
        self.0.cpu_fence
    }

    /// # Safety
    ///
    /// The reference is not used once the device has been stopped.
    pub(crate) unsafe fn platform(&self) -> Option<&'static dyn Platform> {
        // SAFETY: the host is dropped after that.
        self.0.backend.host.as_ref().map(|host| unsafe { host.platform() })
    }

    pub(crate) fn idler(&self) -> Option<&dyn Platform> {
        self.0.idler
    }
}

impl PartialEq for Device {
    /// Whether both came from one opening of a card.
    fn eq(&self, other: &Self) -> bool {
        Counted::identity(&self.0) == Counted::identity(&other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({} {})", self.info().family, self.info().node_guid)
    }
}
