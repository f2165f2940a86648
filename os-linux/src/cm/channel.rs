//! An open `/dev/infiniband/rdma_cm`, and the IDs in it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::process;
use std::sync::Arc;

use bareverbs::backend::manager::Purpose;
use bareverbs::connect::{Address, Refusal};
use bareverbs::{Error, Guid, Result};
use zerocopy::{FromZeros, IntoBytes};

use crate::abi::cm::{
    self, Command, CreateId, DestroyId, Event, GetEvent, Header, MigrateId, Query, ResolveAddr,
};
use crate::error::{errno, refused};

const NODE: &str = "/dev/infiniband/rdma_cm";
/// How long the kernel may look for a neighbour, or for a path.
pub const RESOLVE_MILLIS: u32 = 4000;

#[derive(Debug)]
pub struct Channel {
    pub file: File,
    process: u32,
}

impl Channel {
    pub fn open() -> Result<Arc<Self>> {
        let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(NODE);
        let what = "opening /dev/infiniband/rdma_cm";
        let file = file.map_err(|error| match errno(&error) {
            libc::ENOENT => Error::kernel(
                what,
                libc::ENODEV,
                &"run `modprobe rdma_ucm`; in a container, also pass that node in",
            ),
            _ => refused(what, &error),
        })?;
        Ok(Arc::new(Self { file, process: process::id() }))
    }

    /// Whether this is not a forked child, which must leave its parent's IDs alone.
    pub fn is_ours(&self) -> bool {
        process::id() == self.process
    }

    fn send<C: Command>(&self, command: &C) -> io::Result<C::Reply> {
        let (mut reply, out) = (C::Reply::new_zeroed(), size_of::<C::Reply>() as u16);
        let header = Header { cmd: C::NUMBER, r#in: size_of::<C>() as u16, out };
        let mut message = [header.as_bytes(), command.as_bytes()].concat();
        if out != 0 {
            let address = reply.as_mut_bytes().as_mut_ptr().expose_provenance() as u64;
            message[size_of::<Header>() + C::RESPONSE_AT..][..8]
                .copy_from_slice(address.as_bytes());
        }
        (&self.file).write_all(&message).map(|()| reply)
    }

    pub fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.is_ours().then_some(()).ok_or(Error::DeviceGone)?;
        self.send(command).map_err(|error| match errno(&error) {
            libc::EADDRINUSE => Error::InUse("port"),
            libc::EADDRNOTAVAIL => Error::Invalid("that is not an address of this card"),
            libc::ENETUNREACH | libc::EHOSTUNREACH => Refusal::NoRoute.into(),
            _ => refused(C::NAME, &error),
        })
    }

    pub fn next_event(&self) -> Result<Option<Event>> {
        match self.call(&GetEvent::default()) {
            Err(Error::Kernel { errno: libc::EAGAIN, .. }) => Ok(None),
            event => event.map(Some),
        }
    }
}

/// One of the kernel's IDs. Dropping it tells a peer whatever it must be told (`cm_destroy_id`).
#[derive(Debug)]
pub struct Id {
    pub channel: Arc<Channel>,
    pub number: u32,
}

/// Where the kernel has put an ID.
pub struct Binding {
    /// Zero while it has no device.
    pub guid: Guid,
    pub port: u8,
    pub local: Address,
    pub remote: Address,
}

impl Id {
    /// Its events will have `uid`.
    pub fn new(
        channel: &Arc<Channel>,
        uid: u64,
        purpose: Purpose,
        address: &Address,
    ) -> Result<Self> {
        use bareverbs::backend::Service::{Datagram, Reliable};
        let service = if purpose == Purpose::Connection { Reliable } else { Datagram };
        let (ps, qp_type) = (purpose.space(address), crate::abi::attributes::qp_type(service));
        let number = channel.call(&CreateId { uid, ps, qp_type, ..Default::default() })?;
        Ok(Self { channel: channel.clone(), number })
    }

    /// Starts looking for the device, the local address and the neighbour that lead to `to`.
    pub fn resolve(
        &self,
        purpose: Purpose,
        pkey: u16,
        from: Option<Address>,
        to: &Address,
    ) -> Result<()> {
        let (src_addr, src_size) =
            from.map(|it| cm::encode(&it, purpose, pkey)).unwrap_or_default();
        let ((dst_addr, dst_size), timeout_ms) = (cm::encode(to, purpose, pkey), RESOLVE_MILLIS);
        let id = self.number;
        self.channel.call(&ResolveAddr {
            id,
            timeout_ms,
            src_size,
            dst_size,
            reserved: 0,
            src_addr,
            dst_addr,
        })
    }

    pub fn binding(&self) -> Result<Binding> {
        let found = self.channel.call(&Query { id: self.number, ..Default::default() })?;
        let [local, remote] = [found.src_addr, found.dst_addr].map(|it| cm::decode(&it));
        Ok(Binding {
            guid: Guid(u64::from_be(found.node_guid)),
            port: found.port_num,
            local,
            remote,
        })
    }

    /// Has its events go to another channel.
    pub fn migrate(&mut self, to: &Arc<Channel>) -> Result<()> {
        let fd = self.channel.file.as_raw_fd() as u32;
        to.call(&MigrateId { response: 0, id: self.number, fd }).map(|_| self.channel = to.clone())
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // It fails only for an ID that the kernel has destroyed already.
        _ = self.channel.call(&DestroyId { id: self.number, ..Default::default() });
    }
}
