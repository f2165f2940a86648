//! A card as something outside this process sees it.

use alloc::boxed::Box;

use crate::bus::Unplugged;
use crate::foreign::Foreign;
use crate::{Bus, Card, Error, Time};

/// A card plugged into a user's [`Bus`], such as a virtual machine.
///
/// Call [`Fabric::advance_to`](crate::Fabric::advance_to) with the real time before each access,
/// and at each [deadline](crate::Fabric::next_deadline). No access panics or takes unbounded time,
/// whatever its arguments. Dropping the slot resets the card and frees it for the next.
///
/// ```
/// use bareverbs_model::{Bus, BusError, Fabric, Model};
///
/// struct NoMemory;
///
/// impl Bus for NoMemory {
///     fn read(&mut self, _: u64, _: &mut [u8]) -> Result<(), BusError> {
///         Err(BusError::Unmapped)
///     }
///     fn write(&mut self, _: u64, _: &[u8]) -> Result<(), BusError> {
///         Err(BusError::Unmapped)
///     }
///     fn set_intx(&mut self, _: bool) {}
///     fn send_msix(&mut self, _: u16) {}
/// }
///
/// let slot = Fabric::new().add(Model::Mlx4)?.connect(NoMemory)?;
/// let mut vendor = [0; 2];
/// slot.config_read(0, &mut vendor);
/// assert_eq!(u16::from_le_bytes(vendor), 0x15b3);
/// # Ok::<(), bareverbs_model::Error>(())
/// ```
#[derive(Debug)]
pub struct Slot(Card);

impl Card {
    /// Plugs the card into `bus`, freshly powered on.
    pub fn connect(&self, bus: impl Bus) -> Result<Slot, Error> {
        let mut world = self.fabric.world();
        self.take(&mut world)?;
        if world.pace.time == Time::Auto {
            // A slot's holder passes the time in.
            world.pace.time = Time::Virtual;
        }
        let front = world.card(self.index);
        front.reset_function();
        front.function().bus = Box::new(Foreign(bus));
        let function = front.function();
        (function.synchronous, function.is_cut_off) = (false, false);
        function.root_payload = function.is_harsh.then(|| function.config.payload());
        Ok(Slot(self.clone()))
    }
}

impl Slot {
    /// Reads configuration space, which has 4096 bytes.
    pub fn config_read(&self, offset: u64, into: &mut [u8]) {
        self.0.fabric.world().card(self.0.index).config_read(offset, into);
    }

    /// Writes configuration space.
    pub fn config_write(&self, offset: u64, from: &[u8]) {
        self.0.access(|front| {
            front.config_write(offset, from);
            true
        });
    }

    /// Reads the BAR whose lower register is number `bar`.
    pub fn bar_read(&self, bar: u8, offset: u64, into: &mut [u8]) {
        self.0.fabric.change(|world| world.card(self.0.index).bar_read(bar, offset, into));
    }

    /// Writes a BAR, and does a bounded amount of the work that this starts.
    pub fn bar_write(&self, bar: u8, offset: u64, from: &[u8]) {
        self.0.access(|front| front.bar_write(bar, offset, from));
    }

    /// The size of a BAR in bytes, or zero if there is none.
    pub fn bar_size(&self, bar: u8) -> u64 {
        self.0.function(|function| function.config.bar_size(bar).into())
    }

    /// The size of the MSI-X table.
    pub fn msix_vectors(&self) -> u16 {
        self.0.function(|function| function.config.header.msix_vectors)
    }

    /// Resets the function, as at power-on.
    pub fn reset(&self) {
        self.0.access(|front| {
            front.reset_function();
            true
        });
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.reset();
        let mut world = self.0.fabric.world();
        world.card(self.0.index).function().bus = Box::new(Unplugged);
        world.seats[self.0.index].taken = false;
    }
}
