//! A switch, the cards on it, and their shared clock.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use crate::lock::{Guard, Lock};
use crate::switch::Switch;
use crate::time::nanoseconds;
use crate::world::World;
use crate::{Captured, Card, CardSpec, Error, Fault, FaultSpec, Statistics, Time, When};

/// How a [`Fabric`] is built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct FabricOptions {
    seed: u64,
    subnet_manager: bool,
    queue_depth: Option<usize>,
    time: Time,
}

impl FabricOptions {
    /// Seed zero, with a subnet manager.
    pub const fn new() -> Self {
        Self { seed: 0, subnet_manager: true, queue_depth: None, time: Time::Auto }
    }

    /// The seed of every random fault. The same seed and the same accesses give the same run.
    pub const fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether the switch brings ports up itself. Without that they wait for a real manager.
    pub const fn subnet_manager(self, subnet_manager: bool) -> Self {
        Self { subnet_manager, ..self }
    }

    /// Whether the clock is virtual or real. By default that depends on the program's threads.
    pub const fn time(self, time: Time) -> Self {
        Self { time, ..self }
    }

    /// The packets in flight from each port. A microcontroller saves memory with 2 to 4.
    pub const fn queue_depth(self, packets: usize) -> Self {
        Self { queue_depth: Some(packets), ..self }
    }
}

impl Default for FabricOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// A switch, the cards on it, and their shared clock. Clones are the same fabric.
///
/// In [virtual time](Time) nothing runs in the background. A [`Host`](crate::Host) steps the fabric
/// whenever its driver rings, polls or sleeps; whoever holds a [`Slot`](crate::Slot) passes the time in.
///
/// ```
/// use bareverbs_model::{Fabric, FabricOptions, Fault, Model, When};
///
/// let fabric = Fabric::with(FabricOptions::new().seed(7));
/// let (a, b) = (fabric.add(Model::Mlx4)?, fabric.add(Model::Mlx4)?);
/// fabric.inject(Fault::PacketLoss, When::Rate(0.01));
/// assert_ne!(a.guid(), b.guid());
/// # Ok::<(), bareverbs_model::Error>(())
/// ```
#[derive(Clone)]
pub struct Fabric(pub(crate) Arc<Lock<World>>);

impl Fabric {
    /// An empty fabric with the default options.
    pub fn new() -> Self {
        Self::with(FabricOptions::new())
    }

    /// An empty fabric.
    pub fn with(options: FabricOptions) -> Self {
        let mut switch = Switch::new(options.seed, options.subnet_manager);
        if let Some(depth) = options.queue_depth {
            switch.set_queue_depth(depth);
        }
        Self(Arc::new(Lock::new(World::new(switch, options.seed, options.time))))
    }

    /// Builds a card, and cables each of its ports to the switch.
    pub fn add(&self, spec: impl Into<CardSpec>) -> Result<Card, Error> {
        let spec = spec.into();
        let (index, guid) = self.world().add(&spec)?;
        Ok(Card { fabric: self.clone(), index, guid, spec })
    }

    /// The fabric's time since the fabric was built.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.world().now)
    }

    /// Does a bounded amount of what is due now, and tells whether there was anything to do.
    pub fn step(&self) -> bool {
        self.change(World::step)
    }

    /// Moves the clock on to `time`, running what falls due on the way. It never goes back.
    ///
    /// The work of one call is bounded; what is left shows in [`next_deadline`](Self::next_deadline).
    pub fn advance_to(&self, time: Duration) {
        self.change(|world| world.advance(nanoseconds(time), |_| false));
    }

    /// When there is next something to do, if no driver acts first. It may lie in the past.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.world().next_deadline().map(Duration::from_nanos)
    }

    /// Stops or restarts all packets, so that a test can catch requests in flight.
    ///
    /// Doorbells are remembered and firmware commands still run. A queue pair that has failed needs
    /// no packet to be flushed, but a Mellanox card takes up to 10 ms of virtual time over that.
    pub fn hold(&self, held: bool) {
        self.change(|world| {
            world.held = held;
            world.run();
        });
    }

    /// Arms a fault for the whole fabric. Packets are counted together, whoever sends them. Any
    /// other fault is armed in each card, present or future, and each counts for itself.
    pub fn inject(&self, fault: Fault, when: When) {
        self.arm(FaultSpec::new(fault, when));
    }

    /// The same for a [`FaultSpec`], which may name one card.
    pub fn arm(&self, spec: FaultSpec) {
        self.world().arm(spec);
    }

    /// Disarms every fault, as [`Card::clear_faults`] does a card's.
    pub fn clear_faults(&self) {
        self.change(|world| world.clear_faults(None));
    }

    /// Each fault that has ever struck, in any card or packet, and how often.
    pub fn strikes(&self) -> Vec<(Fault, u64)> {
        self.world().strikes(None)
    }

    /// Shows each packet to `tap`, in place of any earlier one. It must not call back into the fabric.
    /// If it panics the process ends, because a driver may be in the middle of a call.
    ///
    /// ```
    /// use bareverbs_model::{Fabric, Model};
    ///
    /// let (fabric, (sender, lengths)) = (Fabric::new(), std::sync::mpsc::channel());
    /// fabric.set_tap(move |packet| _ = sender.send(packet.bytes.len()));
    /// fabric.add(Model::BnxtRe)?.send_packet(1, &[0xff; 60])?;
    /// assert_eq!(lengths.try_recv(), Ok(64));
    /// # Ok::<(), bareverbs_model::Error>(())
    /// ```
    pub fn set_tap(&self, tap: impl FnMut(&Captured<'_>) + Send + 'static) {
        self.world().switch.set_tap(Some(Box::new(tap)));
    }

    /// Drops the tap.
    pub fn clear_tap(&self) {
        self.world().switch.set_tap(None);
    }

    /// What the switch has counted.
    pub fn statistics(&self) -> Statistics {
        self.world().switch.statistics()
    }

    pub(crate) fn world(&self) -> Guard<'_, World> {
        let mut world = self.0.lock();
        world.now = world.now.saturating_add(world.pace.enter());
        world
    }

    /// In real time, has the next timer run even if no driver calls.
    pub(crate) fn schedule(&self, world: &mut World) {
        #[cfg(feature = "std")]
        if world.pace.time == Time::Virtual && world.switch.is_sharing() {
            // Bring-up is over, and with it the seconds of waiting that virtual time has spared.
            world.pace.time = Time::Real;
            world.pace.enter();
            let date = std::time::UNIX_EPOCH.elapsed().map_or(0, nanoseconds);
            world.switch.epoch = date.saturating_sub(world.now);
        }
        if world.pace.is_real() {
            let uplink = world.switch.uplink_traffic();
            let needs_thread =
                uplink.map(|(_, is_held_up)| if is_held_up { world.now } else { u64::MAX });
            let deadline = world.next_deadline().into_iter().chain(needs_thread).min();
            deadline.into_iter().for_each(|deadline| world.pace.schedule(&self.0, deadline));
        }
    }

    /// Does something that may cause an interrupt, and wakes the threads that wait for one.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut World) -> T) -> T {
        let mut world = self.world();
        let result = change(&mut world);
        self.schedule(&mut world);
        if world.sleepers != 0 {
            self.0.wake();
        }
        result
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}
