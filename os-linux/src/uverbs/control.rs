//! The verbs that create things, as commands.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs::backend::manager::{Manager, boxed_manager};
use bareverbs::backend::{
    Backing, Control, CqSpec, Id, Keys, MrSpec, NewAddress, NewCq, NewMr, NewQp, NewSrq, NewWindow,
    Object, Owned, Placement, Private, QpObject, QpSpec, Setup, SrqSpec,
};
use bareverbs::{
    Device, DeviceInfo, Error, Event, Features, GidEntry, Lkey, Path, PortInfo, Qpn, Result, Rkey,
    Ticks, WindowKind,
};

use super::cq_events::CqEvents;
use super::events::EventFile;
use super::objects::{Cq, Mr, Qp, Srq, fork_guard};
use super::{Handle, Kind, Provider, QpParts, Session, SrqCommand, SrqParts, xrc};
use crate::abi::attributes::qp_type;
use crate::abi::framing::Ioctl;
use crate::abi::verbs::{
    AllocMw, CreateChannel, CreateCq, CreateQp, CreateSrq, MrReply, QueryDevice, QueryDeviceEx,
    RegMr,
};

/// What a command has in place of a descriptor when there is none.
const NO_FILE: i32 = -1;

/// Makes a device of a context and its family's side of it.
pub fn device(session: Arc<Session>, provider: impl Provider) -> Result<Device> {
    let mut info =
        session.call(&QueryDevice::default())?.decode(session.node.family, session.vectors);
    // Before Linux 5.11, a driver with nothing to add could lack this command.
    let more = session.call(&QueryDeviceEx::default()).unwrap_or_default();
    info.features.set(Features::ON_DEMAND, more.pages_on_demand());
    info.features.set(Features::DMA_BUF, provider.takes_dmabufs() && more.has_page_faults());
    info.set_clock(more.clock().filter(|_| provider.quirks().has_timestamps));
    provider.describe(&mut info);
    let (qp_key_bits, srq_key_bits) = provider.key_bits();
    let setup = Setup { info, services: session.services(), qp_key_bits, srq_key_bits, host: None };
    // The other port may work even if the first does not answer. The card then enforces the limit.
    let max_message_bytes = session.port(1).map_or(u32::MAX, |port| port.max_message_bytes);
    let (provider, receivers) = (Arc::new(provider), xrc::Receivers::default());
    Device::from_backend(Uverbs { provider, session, max_message_bytes, receivers }, setup)
}

struct Uverbs {
    provider: Arc<dyn Provider>,
    session: Arc<Session>,
    max_message_bytes: u32,
    receivers: xrc::Receivers,
}

impl Uverbs {
    fn own<T: Object, Erased: From<Owned<T>>>(&self, object: T) -> Result<Erased> {
        Owned::new(self.session.services().private, object).map(Erased::from)
    }

    fn register_dmabuf(&self, fd: i32, command: &RegMr) -> Result<MrReply> {
        let (range, buffer, mut keys) =
            ([command.hca_va, command.length], (fd, command.access_flags), MrReply::default());
        let method = Ioctl::register_dmabuf(
            self.session.node.driver_id,
            command.pd_handle,
            range,
            &buffer,
            &mut keys,
        );
        let mr_handle = self.session.invoke("REG_DMABUF_MR", method)?;
        Ok(MrReply { mr_handle, ..keys })
    }
}

// SAFETY: each object holds the memory of its rings, for which its provider vouches. The kernel
// finishes a destruction or a reset before it returns.
unsafe impl Control for Uverbs {
    fn port(&self, port: u8) -> Result<PortInfo> {
        self.session.port(port)
    }

    fn max_message_bytes(&self) -> u32 {
        self.max_message_bytes
    }

    fn gid(&self, port: u8, index: u16) -> Result<Option<GidEntry>> {
        self.session.gid(port, index)
    }

    fn each_gid(&self, port: u8, _: u16, visit: &mut dyn FnMut(GidEntry, bool)) -> Result<()> {
        for local in self.session.gid_table(port)?.iter() {
            visit(local.entry, matches!(local.interface, Ok(Some(_))));
        }
        Ok(())
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16> {
        self.session.pkey(port, index)
    }

    fn read_clock(&self) -> Result<Ticks> {
        let hidden = Error::Invalid("this kernel lets no program read the card's clock");
        self.session.check_present().and_then(|()| self.provider.clock().ok_or(hidden)?.read())
    }

    fn create_pd(&self) -> Result<Owned<dyn Object>> {
        self.own(self.provider.create_pd()?)
    }

    fn placement(&self, spec: &MrSpec) -> Placement {
        super::placement::of(self.provider.quirks(), spec)
    }

    unsafe fn register(&self, spec: &MrSpec) -> Result<NewMr> {
        let guard = fork_guard(&self.session, spec)?;
        let start = spec.start.as_ptr().expose_provenance() as u64;
        let command = RegMr {
            start,
            length: spec.len as u64,
            hca_va: spec.address,
            pd_handle: spec.pd.handle,
            access_flags: spec.access.bits(),
            ..Default::default()
        };
        let reply = match spec.backing {
            Backing::Pinned => self.provider.register(&self.session, &command),
            Backing::OnDemand => self
                .session
                .call(&RegMr { access_flags: command.access_flags | RegMr::ON_DEMAND, ..command }),
            Backing::DmaBuf(fd) => self.register_dmabuf(fd, &command),
        }?;
        let handle = Handle::new(&self.session, Kind::Region, reply.mr_handle, reply.lkey);
        let keys = Keys { local: Lkey(reply.lkey), remote: Rkey(reply.rkey) };
        Ok(NewMr { object: self.own(Mr { handle, guard: Mutex::new(guard) })?, keys })
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<NewCq> {
        // SAFETY: the kernel makes the descriptor for us.
        let channel = |_| unsafe { EventFile::new(self.session.call(&CreateChannel::default())?) };
        let channel = spec.vector.map(channel).transpose()?;
        let (handle, rings, ring) = self.provider.create_cq(
            CreateCq {
                user_handle: self.session.events.new_token(),
                cqe: spec.capacity,
                comp_vector: spec.vector.unwrap_or(0),
                comp_channel: channel.as_ref().map_or(NO_FILE, EventFile::descriptor),
                ..Default::default()
            },
            spec,
        )?;
        let raises_in_software = self.provider.quirks().flushes_in_software;
        let events = channel.map(|channel| CqEvents::new(channel, raises_in_software));
        Ok(NewCq { object: self.own(Cq { handle, rings: Mutex::new(rings), events })?, ring })
    }

    fn create_qp(&self, spec: &QpSpec) -> Result<NewQp> {
        let command = CreateQp {
            user_handle: self.session.events.new_token(),
            pd_handle: spec.pd.handle,
            send_cq_handle: spec.send_cq.handle,
            recv_cq_handle: spec.recv_cq.handle,
            srq_handle: spec.srq.map_or(0, |srq| srq.handle),
            is_srq: spec.srq.is_some().into(),
            max_send_wr: spec.sizes.send_depth,
            max_recv_wr: spec.sizes.recv_depth,
            max_send_sge: spec.sizes.send_sges,
            max_recv_sge: spec.sizes.recv_sges,
            max_inline_data: spec.sizes.inline_bytes,
            qp_type: qp_type(spec.service),
            ..Default::default()
        };
        let QpParts { handle, memory, key, rings } = self.provider.create_qp(command, spec)?;
        let (provider, shares_receives) = (self.provider.clone(), spec.srq.is_some());
        let qp = Qp { handle, _memory: memory, provider, shares_receives };
        Ok(NewQp { object: self.own(qp)?, key, rings })
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<NewSrq> {
        let plain = CreateSrq {
            user_handle: self.session.events.new_token(),
            pd_handle: spec.pd.handle,
            max_wr: spec.depth,
            max_sge: spec.sges.max(1),
            ..Default::default()
        };
        let command =
            SrqCommand { plain, xrc: spec.xrc.map(|(domain, cq)| (domain.handle, cq.handle)) };
        let SrqParts { handle, memory, ring, sges } = self.provider.create_srq(command, spec)?;
        Ok(NewSrq {
            object: self.own(Srq { handle, _memory: memory, provider: self.provider.clone() })?,
            ring,
            sges,
        })
    }

    fn create_address(&self, pd: Id, path: &Path) -> Result<NewAddress> {
        self.provider.create_address(pd, path)
    }

    fn create_window(&self, pd: Id, kind: WindowKind) -> Result<NewWindow> {
        let mw_type = if kind == WindowKind::Type1 { 1 } else { 2 };
        let reply =
            self.session.call(&AllocMw { pd_handle: pd.handle, mw_type, ..Default::default() })?;
        let handle = Handle::new(&self.session, Kind::Window, reply.mw_handle, reply.rkey);
        Ok(NewWindow { object: self.own(handle)?, rkey: Rkey(reply.rkey) })
    }

    fn open_xrc_domain(&self, shared: Option<i32>) -> Result<Owned<dyn Object>> {
        self.own(xrc::open_domain(&self.session, shared)?)
    }

    fn open_xrc_receiver(&self, domain: Id, existing: Option<Qpn>) -> Result<Owned<dyn QpObject>> {
        self.own(self.receivers.open((&self.session, &self.provider), domain, existing)?)
    }

    fn service(&self) -> Result<()> {
        self.session.check_present()
    }

    fn manager(&self, info: &DeviceInfo) -> Result<Option<Private<dyn Manager>>> {
        let manager = crate::cm::Kernel::new(&self.session, info.node_guid)?;
        boxed_manager(self.session.services().private, manager).map(Some)
    }

    fn next_event(&self) -> Result<Option<Event>> {
        match self.session.events.next()? {
            // The kernel says this on removal too, and then leaves the file open and silent.
            Some(Event::DeviceFatal) => {
                self.session.probe();
                Ok(Some(Event::DeviceFatal))
            }
            None => self.session.check_present().map(|()| None),
            event => Ok(event),
        }
    }

    fn wait_for_event(&self, timeout: Duration) -> Result<()> {
        self.session.events.ready.wait(timeout);
        Ok(())
    }

    fn has_event(&self) -> bool {
        let events = &self.session.events;
        // From now on that file ends a sleep too.
        events.readiness.has_fired(events.ready.descriptor());
        events.readiness.wait(Duration::ZERO);
        events.ready.wait(Duration::ZERO)
    }

    fn sleep(&self, timeout: Duration) {
        self.session.events.readiness.wait(timeout);
    }

    fn descriptor(&self) -> Option<i32> {
        Some(self.session.events.ready.descriptor())
    }

    fn cpu_fence(&self) -> Option<bareverbs::hal::CpuFence> {
        crate::sys::cpu_fence()
    }

    /// The card is the kernel's, and the context ends with its file.
    fn shut_down(&self) -> Result<()> {
        Ok(())
    }
}
