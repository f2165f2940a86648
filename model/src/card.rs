//! A test's handle on one card.

use alloc::vec::Vec;
use core::mem;

use bareverbs::Guid;

use crate::function::{FrontEnd, Function};
use crate::switch::{Direction, Fare};
use crate::world::World;
use crate::{CardSpec, Command, Error, Fabric, Fault, Model, Violation, When};

/// One card on a [`Fabric`]. Clones are the same card.
///
/// A driver reaches it through a [`host`](Self::host) in this process, or through a
/// [slot](Self::connect) from outside. This handle watches that driver, and injects faults.
///
/// ```
/// use bareverbs::hal::Platform;
/// use bareverbs_model::{Fabric, Model, Rule};
///
/// let card = Fabric::new().add(Model::Mlx4)?;
/// let host = card.host()?;
/// assert_eq!(host.config().read32(0), 0x1003_15b3);
///
/// host.bar(0).unwrap().read32(0x1234);
/// assert_eq!(card.take_violations()[0].rule(), Rule::RegisterAccess);
/// # Ok::<(), bareverbs_model::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Card {
    pub(crate) fabric: Fabric,
    pub(crate) index: usize,
    pub(crate) guid: Guid,
    pub(crate) spec: CardSpec,
}

impl Card {
    /// The kind of card.
    pub fn model(&self) -> Model {
        self.spec.model
    }

    /// Its node GUID.
    pub fn guid(&self) -> Guid {
        self.guid
    }

    /// The fabric that it is on.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// The driver's mistakes since the last call, oldest first. Those past 256 are dropped.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.function(|function| mem::take(&mut function.log.violations))
    }

    /// The firmware commands since the last call, oldest first, up to the
    /// [latest few](CardSpec::command_log).
    pub fn take_commands(&self) -> Vec<Command> {
        self.function(|function| mem::take(&mut function.log.commands).into())
    }

    /// Arms a fault. Of packets, it counts those that this card sends.
    pub fn inject(&self, fault: Fault, when: When) {
        self.fabric.world().inject(self.index, fault, when);
    }

    /// Disarms this card's faults, lets a hung command go on, and puts a removed card back, powered
    /// off and on.
    pub fn clear_faults(&self) {
        self.fabric.change(|world| world.clear_faults(Some(self.index)));
    }

    /// Each of this card's faults that has ever struck, and how often.
    ///
    /// ```
    /// use bareverbs_model::{Fabric, Fault, Model, When};
    ///
    /// let card = Fabric::new().add(Model::MthcaArbel)?;
    /// card.inject(Fault::Removal, When::Nth(20));
    /// card.inject(Fault::CqOverrun, When::Always);
    /// assert!(card.open().is_err());
    /// assert_eq!(card.strikes(), [(Fault::Removal, 1)]);
    /// # Ok::<(), bareverbs_model::Error>(())
    /// ```
    pub fn strikes(&self) -> Vec<(Fault, u64)> {
        self.fabric.world().strikes(Some(self.index))
    }

    /// The sum of those counts.
    pub fn faults_fired(&self) -> u64 {
        self.strikes().iter().map(|&(_, times)| times).sum()
    }

    /// Pulls the card out: reads give all ones, writes are dropped, and DMA stops.
    ///
    /// ```
    /// # let card = bareverbs_model::Fabric::new().add(bareverbs_model::Model::Mlx4)?;
    /// let device = card.open()?;
    /// card.remove();
    /// assert_eq!(device.create_cq(16).err(), Some(bareverbs::Error::DeviceGone));
    /// # Ok::<(), bareverbs_model::Error>(())
    /// ```
    pub fn remove(&self) {
        self.function(|function| function.removed = true);
    }

    /// Makes the card report a fatal error, and do nothing more until it is reset.
    pub fn fail(&self) {
        self.access(|front| {
            front.fail();
            true
        });
    }

    /// Sends an interrupt for no reason.
    pub fn interrupt(&self) {
        self.fabric.change(|world| world.card(self.index).function().signal(0));
    }

    /// Plugs or unplugs the cable of a port, counted from 1.
    ///
    /// ```
    /// # let card = bareverbs_model::Fabric::new().add(bareverbs_model::Model::Mlx4)?;
    /// let device = card.open()?;
    /// card.set_cable(1, false)?;
    /// assert_eq!(device.port(1)?.state, bareverbs::PortState::Down);
    /// # Ok::<(), bareverbs_model::Error>(())
    /// ```
    pub fn set_cable(&self, port: u8, plugged: bool) -> Result<(), Error> {
        self.fabric.change(|world| {
            let jack = world.card(self.index).port(port).map(|port| port.jack());
            let jack = jack.ok_or(Error::Port { port, last: self.spec.ports })?;
            world.switch.set_cable(jack, plugged);
            world.run();
            Ok(())
        })
    }

    /// Sets the counters that the card alone keeps, so that a test can see them wrap or stick: each
    /// port's packets and words, and the message number that each present queue pair acknowledges
    /// with. Each takes as many low bits as it has, and starts from zero again when it is reset.
    ///
    /// The rest start where the driver says: ring indices at
    /// [`Profile::first_index`](bareverbs::Profile::first_index), and packet sequence numbers at a
    /// queue pair's own. [`Fabric::advance_to`] moves the clock, and with it the timestamps.
    ///
    /// ```
    /// # let card = bareverbs_model::Fabric::new().add(bareverbs_model::Model::Mlx4)?;
    /// let device = card.open()?;
    /// card.preset_counters(u64::MAX - 2); // Every one is three short of zero.
    /// # Ok::<(), bareverbs_model::Error>(())
    /// ```
    pub fn preset_counters(&self, value: u64) {
        self.fabric.world().card(self.index).preset_counters(value);
    }

    /// Sends a packet from a port, as if the card had built it. `packet` runs from the first header
    /// to the end of the padded payload; the CRCs are added. A port that is down drops it.
    pub fn send_packet(&self, port: u8, packet: &[u8]) -> Result<(), Error> {
        self.fabric.change(|world| {
            let jack = world.card(self.index).port(port).map(|port| port.jack());
            let jack = jack.ok_or(Error::Port { port, last: self.spec.ports })?;
            let mut frame = world.switch.frame();
            frame.resize(packet.len() + size_of::<u32>())[..packet.len()].copy_from_slice(packet);
            world.switch.send(jack, frame, Direction::Out, Fare::Free);
            world.run();
            Ok(())
        })
    }

    /// Reserves the card for one host or slot.
    pub(crate) fn take(&self, world: &mut World) -> Result<(), Error> {
        match mem::replace(&mut world.seats[self.index].taken, true) {
            true => Err(Error::InUse),
            false => Ok(()),
        }
    }

    pub(crate) fn function<T>(&self, action: impl FnOnce(&mut Function) -> T) -> T {
        action(self.fabric.world().card(self.index).function())
    }

    /// Touches the card, and runs the fabric if `access` says so.
    pub(crate) fn access(&self, access: impl FnOnce(&mut (dyn FrontEnd + 'static)) -> bool) {
        self.fabric.change(|world| {
            if access(world.card(self.index)) {
                world.run();
            }
        });
    }
}
