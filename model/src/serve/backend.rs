//! One card's side of the vfio-user protocol.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::string::String;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::vec::Vec;
use std::{format, io, mem, thread};

use vfio_bindings::bindings::vfio::{
    VFIO_PCI_BAR5_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX, VFIO_PCI_NUM_REGIONS,
    VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE, vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, ServerBackend, ServerRegion};

use super::interrupts::{self, Interrupts};
use super::memory::Memory;
use super::socket::{ACCEPT_RETRY, Socket};
use super::{Event, ServeError, Shared, User, lock};
use crate::{Bus, BusError, Card, Slot};

const CONFIG_SIZE: u64 = 4096;
/// A CPU's access is a few bytes, and QEMU reads configuration space whole.
const MAX_ACCESS: usize = CONFIG_SIZE as usize;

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
    protocol: vfio_user::Server,
    closed: Arc<AtomicBool>,
    backend: Backend,
}

struct Backend {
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
        let regions =
            (0..VFIO_PCI_NUM_REGIONS).map(|index| describe_region(&slot, index)).collect();
        let interrupts = interrupts::describe(slot.msix_vectors());
        let listener = socket.listener.try_clone()?;
        let protocol = vfio_user::Server::from_owned_fd(listener, true, interrupts, regions);
        let backend = Backend { card, slot, guest, connected: false, user };
        Ok(Self { protocol, closed: socket.closed.clone(), backend })
    }

    /// Serves one guest after another, until the socket is closed.
    pub(super) fn serve(self) {
        let Self { protocol, closed, mut backend } = self;
        backend.forget_guest();
        while !closed.load(Ordering::Acquire) {
            // `vfio_user` panics on a malformed greeting, which must end that connection only.
            match panic::catch_unwind(AssertUnwindSafe(|| protocol.run(&mut backend))) {
                Ok(Err(vfio_user::Error::SocketAccept(_))) if closed.load(Ordering::Acquire) => {}
                Ok(Err(vfio_user::Error::SocketAccept(error))) => {
                    backend.refuse(format!("cannot accept a guest: {error}"));
                    thread::sleep(ACCEPT_RETRY);
                }
                // Any other error is the connection breaking, which is one way to leave.
                Ok(_) => {}
                Err(_) => drop(backend.refuse("a message could not be handled".into())),
            }
            backend.forget_guest();
        }
    }
}

fn describe_region(slot: &Slot, index: u32) -> ServerRegion {
    let size = match index {
        ..=VFIO_PCI_BAR5_REGION_INDEX => slot.bar_size(index as u8),
        VFIO_PCI_CONFIG_REGION_INDEX => CONFIG_SIZE,
        _ => 0,
    };
    let flags =
        if size == 0 { 0 } else { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE };
    let argsz = size_of::<vfio_region_info>() as u32;
    let region_info = vfio_region_info { argsz, flags, index, size, ..Default::default() };
    ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None }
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

    fn refuse(&self, reason: String) -> io::Error {
        self.shared().report(&self.card, Event::Refused(reason));
        io::ErrorKind::InvalidInput.into()
    }

    fn refuse_access(&self, length: usize) -> io::Error {
        self.refuse(format!("an access of {length} bytes is past the limit of {MAX_ACCESS}"))
    }
}

/// `vfio_user` passes on only regions that were described, so `region` fits a byte. The card treats
/// one that is not its BAR like any address that it does not decode.
impl ServerBackend for Backend {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.greet();
        if data.len() > MAX_ACCESS {
            return Err(self.refuse_access(data.len()));
        }
        self.shared().access(|| match region {
            VFIO_PCI_CONFIG_REGION_INDEX => self.slot.config_read(offset, data),
            bar => self.slot.bar_read(bar as u8, offset, data),
        });
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        self.greet();
        if data.len() > MAX_ACCESS {
            return Err(self.refuse_access(data.len()));
        }
        self.shared().access(|| match region {
            VFIO_PCI_CONFIG_REGION_INDEX => self.slot.config_write(offset, data),
            bar => self.slot.bar_write(bar as u8, offset, data),
        });
        Ok(())
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        self.greet();
        // QEMU announces ROMs too, with no file. A card has no business there.
        let Some(file) = file else { return Ok(()) };
        let writable = flags.contains(DmaMapFlags::WRITE);
        let mapped = lock(&self.guest).memory.map(address, size, (file, offset), writable);
        mapped.map_err(|why| {
            self.refuse(format!("cannot use {size:#x} bytes at {address:#x}: {why}"))
        })
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        self.greet();
        let memory = &mut lock(&self.guest).memory;
        if flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            memory.unmap(0, u64::MAX);
        } else if size != 0 {
            memory.unmap(address, address.saturating_add(size - 1));
        }
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.greet();
        self.shared().access(|| self.slot.reset());
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        self.greet();
        let done = lock(&self.guest).interrupts.configure(index, flags, (start, count), files);
        done.map_err(|why| {
            self.refuse(format!(
                "cannot set interrupt {index}.{start} with flags {flags:#x}: {why}"
            ))
        })
    }
}
