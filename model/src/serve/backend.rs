//! A card at its socket, and what a guest's commands do to it.

use std::fs::File;
use std::os::unix::net::UnixListener;
use std::panic::{self, AssertUnwindSafe};
use std::string::{String, ToString};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::vec::Vec;
use std::{format, mem, thread};

use vfio_bindings::bindings::vfio::{VFIO_PCI_BAR5_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX};

use super::interrupts::{self, Interrupts};
use super::memory::Memory;
use super::message::Broken;
use super::socket::{ACCEPT_RETRY, Socket};
use super::{Event, ServeError, Shared, User, lock, protocol};
use crate::{Bus, BusError, Card, Slot};

pub(super) const CONFIG_SIZE: u64 = 4096;

/// A command that was refused, and reported as an [`Event::Refused`].
pub(super) struct Refused;

/// The guest's memory and interrupts.
#[derive(Default)]
struct Guest {
    memory: Memory,
    interrupts: Interrupts,
}

struct GuestBus(Arc<Mutex<Guest>>);

impl Bus for GuestBus {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), BusError> {
        lock(&self.0).memory.read(address, into)
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), BusError> {
        lock(&self.0).memory.write(address, from)
    }

    fn set_intx(&mut self, asserted: bool) {
        lock(&self.0).interrupts.set_intx(asserted);
    }

    fn send_msix(&mut self, vector: u16) {
        lock(&self.0).interrupts.send_msix(vector);
    }
}

/// A card at its socket.
pub(super) struct Seat {
    listener: UnixListener,
    closed: Arc<AtomicBool>,
    backend: Backend,
}

pub(super) struct Backend {
    card: Card,
    slot: Slot,
    guest: Arc<Mutex<Guest>>,
    /// A connection that asks for nothing, such as another server's test of the socket, is no guest.
    connected: bool,
    user: User,
}

impl Seat {
    pub(super) fn new(user: User, card: Card, socket: &Socket) -> Result<Self, ServeError> {
        let guest = Arc::<Mutex<Guest>>::default();
        let slot = card.connect(GuestBus(guest.clone()))?;
        let listener = socket.listener.try_clone()?.into();
        let backend = Backend { card, slot, guest, connected: false, user };
        Ok(Self { listener, closed: socket.closed.clone(), backend })
    }

    /// Serves one guest after another, until the socket is closed.
    pub(super) fn serve(self) {
        let Self { listener, closed, mut backend } = self;
        backend.forget_guest();
        while !closed.load(Ordering::Acquire) {
            match listener.accept() {
                Ok((stream, _)) => {
                    let converse = AssertUnwindSafe(|| protocol::converse(&stream, &mut backend));
                    // A bug in a card must end that connection only.
                    match panic::catch_unwind(converse) {
                        Ok(Broken::Left) => {}
                        Ok(broken) => _ = backend.refuse(broken.to_string()),
                        Err(_) => _ = backend.refuse("a message could not be handled".into()),
                    }
                }
                Err(_) if closed.load(Ordering::Acquire) => {}
                Err(error) => {
                    backend.refuse(format!("cannot accept a guest: {error}"));
                    thread::sleep(ACCEPT_RETRY);
                }
            }
            backend.forget_guest();
        }
    }
}

impl Backend {
    fn shared(&self) -> &Shared {
        &self.user.0
    }

    /// Resets the card before its memory goes, so that it never finds that memory missing.
    fn forget_guest(&mut self) {
        self.shared().access(|| self.slot.reset());
        let interrupts = Interrupts::new(self.slot.msix_vectors());
        *lock(&self.guest) = Guest { memory: Memory::default(), interrupts };
        if mem::take(&mut self.connected) {
            self.shared().report(&self.card, Event::Disconnected);
        }
    }

    fn greet(&mut self) {
        if !mem::replace(&mut self.connected, true) {
            self.shared().report(&self.card, Event::Connected);
        }
    }

    pub(super) fn refuse(&self, reason: String) -> Refused {
        self.shared().report(&self.card, Event::Refused(reason));
        Refused
    }

    pub(super) fn region_size(&self, region: u32) -> u64 {
        match region {
            ..=VFIO_PCI_BAR5_REGION_INDEX => self.slot.bar_size(region as u8),
            VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_SIZE,
            _ => 0,
        }
    }

    pub(super) fn describe_interrupt(&self, index: u32) -> (u32, u32) {
        interrupts::describe(self.slot.msix_vectors(), index)
    }

    /// `region` is one of VFIO's, and so fits a byte. The card treats one that is not its BAR like
    /// any address that it does not decode.
    pub(super) fn read(&mut self, region: u32, offset: u64, data: &mut [u8]) {
        self.greet();
        self.shared().access(|| match region {
            VFIO_PCI_CONFIG_REGION_INDEX => self.slot.config_read(offset, data),
            bar => self.slot.bar_read(bar as u8, offset, data),
        });
    }

    pub(super) fn write(&mut self, region: u32, offset: u64, data: &[u8]) {
        self.greet();
        self.shared().access(|| match region {
            VFIO_PCI_CONFIG_REGION_INDEX => self.slot.config_write(offset, data),
            bar => self.slot.bar_write(bar as u8, offset, data),
        });
    }

    pub(super) fn map(
        &mut self,
        address: u64,
        size: u64,
        (file, offset): (Option<File>, u64),
        writable: bool,
    ) -> Result<(), Refused> {
        self.greet();
        // QEMU announces ROMs too, with no file. A card has no business there.
        let Some(file) = file else { return Ok(()) };
        let mapped = lock(&self.guest).memory.map(address, size, (file, offset), writable);
        mapped.map_err(|why| {
            self.refuse(format!("cannot use {size:#x} bytes at {address:#x}: {why}"))
        })
    }

    pub(super) fn unmap(&mut self, address: u64, size: u64) {
        self.greet();
        if size != 0 {
            lock(&self.guest).memory.unmap(address, address.saturating_add(size - 1));
        }
    }

    pub(super) fn unmap_all(&mut self) {
        self.greet();
        lock(&self.guest).memory.unmap(0, u64::MAX);
    }

    pub(super) fn reset(&mut self) {
        self.greet();
        self.shared().access(|| self.slot.reset());
    }

    pub(super) fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        (start, count): (u32, u32),
        files: Vec<File>,
    ) -> Result<(), Refused> {
        self.greet();
        let done = lock(&self.guest).interrupts.configure(index, flags, (start, count), files);
        done.map_err(|why| {
            self.refuse(format!(
                "cannot set interrupt {index}.{start} with flags {flags:#x}: {why}"
            ))
        })
    }
}
