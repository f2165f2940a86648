//! One context in the kernel, and the commands that are sent to it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::process;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bareverbs::backend::{Allocator, Dma, Services};
use bareverbs::hal::{BusAddr, Heap};
use bareverbs::{Error, Family, Result};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::events::Events;
use super::gids::GidCache;
use super::memory::Pages;
use crate::abi::framing::{Ioctl, IoctlHeader, Message};
use crate::abi::verbs::{Command, ContextReply, GetContext, QueryPort};
use crate::error::{errno, refused};
use crate::sys::{self, Mapping, Registers, SystemClock};

/// A device's node, open but with no context yet.
#[derive(Debug)]
pub struct Node {
    pub family: Family,
    /// The kernel's `rdma_driver_id`, which it checks in every ioctl.
    pub driver_id: u32,
    /// The version of the driver's own ABI.
    pub abi: u32,
    /// The vendor and the device, if it is a PCI function.
    pub pci_id: Option<(u16, u16)>,
    pub(crate) file: File,
    pub(crate) folder: File,
    pub(crate) guard_forks: bool,
}

#[derive(Clone, Copy, Debug)]
enum Envelope {
    Ioctl,
    Write,
}

impl Node {
    /// Takes a context, with the driver's part of the request, and returns its part of the reply.
    pub fn into_session<Out: FromBytes + IntoBytes>(
        self,
        driver: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<(Arc<Session>, Out)> {
        let is_unknown =
            |error: &io::Error| matches!(errno(error), libc::ENOTTY | libc::EPROTONOSUPPORT);
        let by_command = |envelope| {
            self.send(envelope, &GetContext::default(), driver).map(|reply| (envelope, reply))
        };
        // Linux 5.6 brought the method, and 5.0 the ioctl that carries commands.
        let (envelope, (reply, out)) = match self.context_by_method(driver.as_bytes()) {
            Err(error) if is_unknown(&error) => match by_command(Envelope::Ioctl) {
                Err(error) if is_unknown(&error) => by_command(Envelope::Write),
                result => result,
            },
            result => result.map(|reply| (Envelope::Ioctl, reply)),
        }
        .map_err(|error| refused(GetContext::NAME, &error))?;
        // SAFETY: the kernel has just made the descriptor for us.
        let events = unsafe { Events::new(reply.async_fd) }?;
        let (vectors, process, gone) =
            (reply.num_comp_vectors, process::id(), AtomicBool::new(false));
        let gids = GidCache::default();
        Ok((Arc::new(Session { node: self, envelope, events, gids, vectors, process, gone }), out))
    }

    /// Does in two methods what the command GET_CONTEXT does in one.
    fn context_by_method<Out: FromBytes + IntoBytes>(
        &self,
        driver: &[u8],
    ) -> io::Result<(ContextReply, Out)> {
        let (id, mut vectors, mut out) = (self.driver_id, 0, Out::new_zeroed());
        self.ioctl(&mut Ioctl::get_context(id, &mut vectors, driver, out.as_mut_bytes()))?;
        let mut events = Ioctl::open_events(id);
        self.ioctl(&mut events)?;
        Ok((ContextReply { async_fd: events.handle(), num_comp_vectors: vectors }, out))
    }

    fn send<C: Command, Out: FromBytes + IntoBytes>(
        &self,
        envelope: Envelope,
        command: &C,
        driver: &(impl IntoBytes + Immutable + ?Sized),
    ) -> io::Result<(C::Reply, Out)> {
        let (mut reply, mut out) = (C::Reply::new_zeroed(), Out::new_zeroed());
        let mut message = Message {
            command: C::NUMBER,
            request: command.as_bytes(),
            reply: reply.as_mut_bytes(),
            driver_request: driver.as_bytes(),
            driver_reply: out.as_mut_bytes(),
        };
        loop {
            match self.deliver(envelope, &mut message) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result.map(|()| (reply, out)),
            }
        }
    }

    fn ioctl(&self, argument: &mut Ioctl<'_>) -> io::Result<()> {
        let code = libc::_IOWR::<IoctlHeader>(Ioctl::CODE.0, Ioctl::CODE.1);
        // SAFETY: the argument borrows the buffers that it names, at their full sizes.
        sys::checked(unsafe { libc::ioctl(self.file.as_raw_fd(), code, &raw mut *argument) })
            .map(drop)
    }

    fn deliver(&self, envelope: Envelope, message: &mut Message<'_>) -> io::Result<()> {
        match envelope {
            Envelope::Ioctl => self.ioctl(&mut Ioctl::command(self.driver_id, message)),
            Envelope::Write => message.write(|frame| (&self.file).write(frame).map(drop)),
        }
    }
}

/// A context. Closing it destroys whatever is left in it.
#[derive(Debug)]
pub struct Session {
    pub(super) node: Node,
    envelope: Envelope,
    pub(super) events: Events,
    pub(super) gids: GidCache,
    /// How many completion vectors the device has.
    pub(super) vectors: u32,
    process: u32,
    gone: AtomicBool,
}

impl Session {
    /// Runs a command that has no part for the driver.
    pub fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.call_driver(command, &()).map(|(reply, ())| reply)
    }

    /// Runs a command with the driver's part, and returns both parts of the reply. Drivers do not
    /// check lengths, so the types must be those of their headers.
    pub fn call_driver<C: Command, Out: FromBytes + IntoBytes>(
        &self,
        command: &C,
        driver: &(impl IntoBytes + Immutable + ?Sized),
    ) -> Result<(C::Reply, Out)> {
        self.check_process()?;
        self.node
            .send(self.envelope, command, driver)
            .map_err(|error| self.failure(C::NAME, &error))
    }

    /// Whether the driver has a command at all. `command` must name no object that exists. The kernel
    /// refuses a command that the driver lacks before it looks at the request.
    pub fn offers(&self, command: &impl Command) -> bool {
        !matches!(self.call(command), Err(Error::Kernel { errno: libc::EOPNOTSUPP, .. }))
    }

    /// A forked child shares the context, and must not destroy what its parent is using.
    fn check_process(&self) -> Result<()> {
        if process::id() == self.process { Ok(()) } else { Err(Error::DeviceGone) }
    }

    /// Starts a call of one of the driver's own methods.
    pub fn method<'a>(&self, object: u16, method: u16) -> Ioctl<'a> {
        Ioctl::method(object, method, self.node.driver_id)
    }

    /// Runs a [`method`](Self::method), and returns the handle in its first attribute.
    pub fn invoke(&self, name: &'static str, mut method: Ioctl<'_>) -> Result<u32> {
        self.check_process()?;
        self.node.ioctl(&mut method).map_err(|error| self.failure(name, &error))?;
        Ok(method.handle())
    }

    /// As [`call_driver`](Self::call_driver), for a command that pins about `bytes`.
    pub fn call_pinning<C: Command, Out: FromBytes + IntoBytes>(
        &self,
        command: &C,
        driver: &(impl IntoBytes + Immutable + ?Sized),
        bytes: usize,
    ) -> Result<(C::Reply, Out)> {
        self.call_driver(command, driver).map_err(|error| match error {
            // A limit of zero is a lack of permission.
            Error::Kernel { errno: libc::ENOMEM | libc::EPERM, .. } => {
                sys::lock_limit("VmPin", bytes).map_or(error, |cause| Error::dma(bytes, cause))
            }
            _ => error,
        })
    }

    /// Sends a command in place of a doorbell: one system call, and no answer.
    pub fn ring(&self, command: &impl Command) {
        if let Err(error) = self.node.send::<_, ()>(self.envelope, command, &()) {
            self.failure("a doorbell", &error);
        }
    }

    /// Tells a device that has gone from one that has only refused.
    pub(super) fn failure(&self, what: &'static str, error: &io::Error) -> Error {
        let suspect = matches!(errno(error), libc::EIO | libc::ENOENT | libc::ENODEV);
        if suspect && self.probe() { Error::DeviceGone } else { refused(what, error) }
    }

    /// Asks whether the device has gone. None has a port 0, and the kernel knows that without the card.
    pub(super) fn probe(&self) -> bool {
        let answer = self.node.send::<_, ()>(self.envelope, &QueryPort::default(), &());
        let gone = answer.is_err_and(|error| errno(&error) == libc::EIO);
        self.gone.fetch_or(gone, Relaxed) || gone
    }

    /// Fails once any call has found that the device has gone.
    pub(super) fn check_present(&self) -> Result<()> {
        if self.gone.load(Relaxed) { Err(Error::DeviceGone) } else { Ok(()) }
    }

    /// Wakes whoever waits for the device's events, for one that is not the kernel's.
    pub fn announce_event(&self) {
        // It fails only if the counter is full, and so readable.
        _ = self.events.announce();
    }

    /// One of the device's attributes in sysfs.
    pub fn attribute(&self, name: &str) -> Result<String> {
        sys::attribute(&self.node.folder, name)
            .map_err(|error| self.failure("reading the device's attributes", &error))
    }

    /// Maps memory that the driver offers at `offset`.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mapping> {
        Mapping::device(self.node.file.as_fd(), offset, len)
            .map_err(|error| self.failure("mmap", &error))
    }

    /// As [`map`](Self::map), for memory that the driver refuses to let a process write.
    pub fn map_read_only(&self, offset: u64, len: usize) -> Result<Mapping> {
        Mapping::device_read_only(self.node.file.as_fd(), offset, len)
            .map_err(|error| self.failure("mmap", &error))
    }

    /// Maps the page of registers that the driver offers at `offset`.
    pub fn map_registers(&self, offset: u64) -> Result<Registers> {
        Registers::map(self.node.file.as_fd(), offset, sys::page_size())
            .map_err(|error| self.failure("mmap", &error))
    }

    pub fn services(&self) -> Services {
        let source = Pages::get(self.node.guard_forks);
        Services {
            private: Allocator(&Heap),
            dma: Dma { source, limit: BusAddr::MAX },
            clock: &SystemClock,
        }
    }
}
