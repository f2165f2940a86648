//! What a backend does for a whole device.

use core::any::Any;
use core::fmt;
use core::time::Duration;

use super::manager::{Inbox, Manager};
use super::{
    Allocator, CqSpec, Dma, Host, Id, MrSpec, NewAddress, NewCq, NewMr, NewQp, NewSrq, NewWindow,
    Object, Owned, Placement, Private, QpObject, QpSpec, SrqSpec,
};
use crate::hal::{Clock, CpuFence};
use crate::{
    DeviceInfo, Error, Event, Features, GidEntry, Path, PortInfo, Qpn, Result, Ticks, WindowKind,
};

/// What the verbs and the rings need from the system, whichever backend runs.
///
/// The references are `'static` for as long as the device lives, which outlasts all their users.
#[derive(Clone, Copy)]
pub struct Services {
    /// Memory for bookkeeping.
    pub private: Allocator,
    /// Memory for rings and buffers.
    pub dma: Dma,
    /// The clock behind every deadline.
    pub clock: &'static dyn Clock,
}

impl fmt::Debug for Services {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Services").finish_non_exhaustive()
    }
}

/// What a backend knows about a device once it has opened it.
#[derive(Debug)]
pub struct Setup {
    /// What the device is and can do. The verbs refuse whatever goes past it.
    pub info: DeviceInfo,
    /// The system's services.
    pub services: Services,
    /// The low bits of a completion's key that tell queue pairs apart.
    pub qp_key_bits: u32,
    /// The low bits of an XRC shared receive queue's number that tell them apart.
    pub srq_key_bits: u32,
    /// The platform that `services` refers to, if it is not really `'static`.
    pub host: Option<Host>,
}

/// The control path of one device.
///
/// The verbs check arguments against [`Setup::info`] and the state machine before they call, and
/// destroy every object before its parents and before the device. So an object may keep a plain
/// pointer to its backend, which does not move once it has been asked for anything.
///
/// A call that fails leaves nothing behind. [`Error::DeviceGone`] promises that the card no longer
/// touches memory, and counts as success when an object is stopped or destroyed.
///
/// # Safety
///
/// Rings stay valid until their object is dropped, and are the ones that the card uses for it. The
/// card touches no memory on behalf of an object that has been destroyed, or of a queue pair that
/// has been reset.
pub unsafe trait Control: Send + Sync + 'static {
    /// Reads a port's present state. Ports count from 1.
    fn port(&self, port: u8) -> Result<PortInfo>;

    /// The longest message, which is the same for every port. It asks neither card nor kernel.
    fn max_message_bytes(&self) -> u32 {
        u32::MAX
    }

    /// Reads an entry of a port's GID table, which may be empty.
    fn gid(&self, port: u8, index: u16) -> Result<Option<GidEntry>>;

    /// Calls `visit` with each entry of a GID table of `len` places that is not empty, in order,
    /// and with whether it is an address of the caller's network namespace.
    fn each_gid(&self, port: u8, len: u16, visit: &mut dyn FnMut(GidEntry, bool)) -> Result<()> {
        for index in 0..len {
            if let Some(entry) = self.gid(port, index)? {
                visit(entry, true);
            }
        }
        Ok(())
    }

    /// Reads an entry of a port's P_Key table.
    fn pkey(&self, port: u8, index: u16) -> Result<u16>;

    /// Reads the card's clock.
    fn read_clock(&self) -> Result<Ticks> {
        Err(Error::Unsupported(Features::TIMESTAMPS))
    }

    /// Creates a protection domain.
    fn create_pd(&self) -> Result<Owned<dyn Object>>;

    /// Which addresses a region from the device's own DMA allocator can have. By default its pages
    /// are cut from its bus addresses.
    fn placement(&self, spec: &MrSpec) -> Placement {
        Placement::whole(spec.bus.map_or(0, |bus| bus.0), spec.len)
    }

    /// Registers memory.
    ///
    /// # Safety
    ///
    /// The memory stays valid until the object is destroyed.
    unsafe fn register(&self, spec: &MrSpec) -> Result<NewMr>;

    /// Creates a completion queue.
    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq>;

    /// Creates a queue pair, in the reset state.
    fn create_qp(&self, spec: &QpSpec) -> Result<NewQp>;

    /// Creates a shared receive queue, plain or for XRC.
    fn create_srq(&self, _spec: &SrqSpec) -> Result<NewSrq> {
        Err(Error::Unsupported(Features::SHARED_RECEIVE))
    }

    /// Creates an address handle.
    fn create_address(&self, _pd: Id, _path: &Path) -> Result<NewAddress> {
        Err(Error::Unsupported(Features::DATAGRAM))
    }

    /// Creates a memory window.
    fn create_window(&self, _pd: Id, kind: WindowKind) -> Result<NewWindow> {
        Err(Error::Unsupported(kind.feature()))
    }

    /// Creates an XRC domain, or joins the one that the open file `shared` stands for.
    fn open_xrc_domain(&self, _shared: Option<i32>) -> Result<Owned<dyn Object>> {
        Err(Error::Unsupported(Features::XRC))
    }

    /// Creates an XRC receive queue pair in the reset state, or takes a share of an `existing` one.
    fn open_xrc_receiver(
        &self,
        _domain: Id,
        _existing: Option<Qpn>,
    ) -> Result<Owned<dyn QpObject>> {
        Err(Error::Unsupported(Features::XRC))
    }

    /// Does whatever the card expects of its host from time to time, without blocking.
    fn service(&self) -> Result<()> {
        Ok(())
    }

    /// Starts the kernel's connection manager. Without one, ours runs.
    fn manager(&self, _info: &DeviceInfo) -> Result<Option<Private<dyn Manager>>> {
        Ok(None)
    }

    /// From now on, gives `inbox` the connection manager's MADs that the driver's QP1s receive. The
    /// earlier one is not used once this has returned.
    fn deliver_to(&self, _inbox: Option<&'static dyn Inbox>) {}

    /// The same path on Ethernet with its next station, if that is known. If `ask`, it forgets the
    /// station and asks the network. It does not wait.
    fn neighbour(&self, path: &Path, _ask: bool) -> Result<Option<Path>> {
        Ok(Some(*path))
    }

    /// Takes the oldest asynchronous event, without blocking.
    fn next_event(&self) -> Result<Option<Event>>;

    /// Blocks until an event may be waiting or `timeout` passes. It may return sooner.
    fn wait_for_event(&self, timeout: Duration) -> Result<()>;

    /// Reads what the card has raised, and tells whether an asynchronous event may be waiting. It
    /// does not block.
    fn has_event(&self) -> bool;

    /// Blocks until the card may have raised anything more, or `timeout` passes. Events that have
    /// not been taken do not end it.
    fn sleep(&self, timeout: Duration);

    /// How often the card must be looked at, for news that raises no interrupt.
    fn watch_interval(&self) -> Duration {
        Duration::from_millis(100)
    }

    /// A file descriptor that is readable while an event may be waiting, where there are such.
    fn descriptor(&self) -> Option<i32> {
        None
    }

    /// As [`Platform::cpu_fence`](crate::hal::Platform::cpu_fence), for a backend with no platform.
    fn cpu_fence(&self) -> Option<CpuFence> {
        None
    }

    /// What a family's raw firmware commands go through. Only that family knows its type.
    fn firmware(&self) -> Option<&dyn Any> {
        None
    }

    /// Stops the card, with no objects left. It is called until it succeeds, and never after. If it
    /// never does, the backend and the platform are leaked instead of dropped.
    fn shut_down(&self) -> Result<()>;
}
