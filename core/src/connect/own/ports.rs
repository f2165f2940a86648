//! The datagram QPs that carry the connection manager's MADs: one for each port.
//!
//! On Ethernet that is QP1 itself. On InfiniBand, QP1 belongs to the driver, which passes our class
//! on to the [`Inbox`](super::inbox::Inbox). There we send from an ordinary QP, as any manager may
//! (IBTA volume 1, section 13.5.1), and the subnet administrator answers to that. mlx4 does so on
//! Ethernet too.

use core::net::Ipv6Addr;
use core::time::Duration;

use super::active::Departure;
use super::groups::infiniband_gid;
use super::inbox::Arrival;
use super::machine::{Origin, Wire};
use super::messages::Bytes;
use crate::backend::manager::{Purpose, Tether};
use crate::backend::{Deadline, Private};
use crate::connect::{Address, Config, Refusal};
use crate::mad::{GENERAL_QKEY, MAD_SIZE};
use crate::{
    Cq, CqHandle, Datagram, Device, Error, Gid, GidEntry, Lid, LinkLayer, Mtu, Notify, Opcode,
    Path, Pd, Pool, QpConfig, Qpn, QueuePair, Request, Result, Route,
};

/// The sends, and the receives, that each QP holds.
const DEPTH: u32 = 32;
const FLUSH_TIME: Duration = Duration::from_millis(10);

pub struct Ports {
    qps: Private<[Option<QueuePair<Datagram>>]>,
    pool: Pool,
    cq: Cq,
    is_armed: bool,
    pd: Pd,
    pub has_infiniband: bool,
    /// How many datagrams have had another size than a MAD's.
    pub malformed: u64,
}

impl Ports {
    #[inline(never)]
    pub fn new(device: &Device) -> Result<Private<Self>> {
        let (private, count) = (device.services().private, device.info().ports);
        let (pd, buffers) = (device.create_pd()?, 2 * DEPTH * u32::from(count));
        let mut this = private.boxed(Self {
            qps: private.slice(count.into(), |_| None)?,
            pool: pd.create_pool(buffers as usize, MAD_SIZE)?,
            cq: device.create_cq(buffers)?,
            is_armed: false,
            pd,
            has_infiniband: false,
            malformed: 0,
        })?;
        (1..=count).try_for_each(|port| this.create(port).and_then(|()| this.restart(port)))?;
        Ok(this)
    }

    #[inline(never)]
    fn create(&mut self, port: u8) -> Result<()> {
        let mut config = QpConfig::datagram(GENERAL_QKEY).depth(DEPTH).port(port);
        let is_ethernet = self.device().port(port)?.link_layer == LinkLayer::Ethernet;
        config.is_qp1 = is_ethernet && !self.device().info().family.keeps_qp1();
        self.has_infiniband |= !is_ethernet;
        self.qps[usize::from(port) - 1] = Some(self.pd.create_qp(&self.cq, &self.cq, config)?);
        Ok(())
    }

    /// Makes a port's QP ready, whatever has become of it.
    fn restart(&mut self, port: u8) -> Result<()> {
        let Some(qp) = &mut self.qps[usize::from(port) - 1] else { return Ok(()) };
        qp.reset(&mut self.cq)?;
        qp.activate()?;
        (0..DEPTH).try_for_each(|_| Ok(qp.post_recv(port.into(), self.pool.take()?)?))
    }

    pub fn device(&self) -> &Device {
        self.pd.device()
    }

    pub fn cq(&self) -> CqHandle {
        self.cq.handle()
    }

    /// Makes sure that the next packet raises an event. Whatever came before must be polled next.
    pub fn arm(&mut self) -> Result<()> {
        if self.cq.take_event()? || !self.is_armed {
            self.cq.arm(Notify::Any)?;
            self.is_armed = true;
        }
        Ok(())
    }

    pub fn receive(&mut self) -> Result<Option<Arrival>> {
        // Sends complete too, and a flood of malformed packets must not keep the caller here.
        for _ in 0..4 * DEPTH {
            let Some(completion) = self.cq.poll()? else { break };
            let (port, from) = (completion.id() as u8, completion.source());
            if completion.check().is_err() {
                // A datagram that is too long fails its receive, and on some cards the QP.
                self.malformed += 1;
                drop(completion);
                self.restart(port)?;
                continue;
            }
            let is_receive = completion.opcode() != Opcode::Send;
            let Some(buf) = completion.into_buf().filter(|_| is_receive) else { continue };
            let (grh, mad) = (*buf.route_header(), Bytes::try_from(&*buf));
            if let Some(qp) = &mut self.qps[usize::from(port) - 1] {
                qp.post_recv(port.into(), buf)?;
            }
            match mad {
                Ok(mad) => return Ok(Some(Arrival { port, from, grh, mad })),
                Err(_) => self.malformed += 1,
            }
        }
        Ok(None)
    }

    /// Gives the card a moment to finish its sends, before its QPs are destroyed.
    pub fn flush(&mut self) {
        let device = self.device().clone();
        let deadline = Deadline::after(device.clock(), FLUSH_TIME);
        _ = deadline.wait_for("", FLUSH_TIME / 100, || {
            self.receive()?;
            Ok(self.qps.iter().flatten().all(|qp| qp.send_room() == DEPTH).then_some(()))
        });
    }

    /// Whether an address is this card's. On InfiniBand, a program may say which IP address it has.
    pub fn has_address(&self, address: &Address) -> Result<bool> {
        let (device, mut has) = (self.device(), address.is_unspecified());
        has |= self.has_infiniband && matches!(address, Address::Ip(_));
        for port in 1..=device.info().ports {
            has = has
                || device
                    .best_gid(port, &device.port(port)?, &|it| it.gid == address.gid())?
                    .is_some();
        }
        Ok(has)
    }

    /// Finds where an attempt from `qp` starts.
    pub fn departure(
        &self,
        (purpose, config): (Purpose, &Config),
        qp: &Tether,
        address: &Address,
    ) -> Result<Departure> {
        let (device, port) = (self.device(), qp.port);
        let info = device.port(port)?;
        info.require_active(port)?;
        let (pkey, is_ethernet) =
            (device.pkey(port, qp.pkey_index)?, info.link_layer == LinkLayer::Ethernet);
        let (local, gid, path) = if is_ethernet {
            // With `via`, the IP addresses are only for the peer's listener.
            let source = config.source.filter(|_| config.via.is_none());
            let source = source.map(|it| Address::from((it, 0)).gid());
            let gid = config.via.unwrap_or(address.gid());
            let is_near = |gid: Gid| Ipv6Addr::from(gid).is_unicast_link_local();
            let reaches = |it: &GidEntry| {
                it.gid.is_ipv4() == gid.is_ipv4()
                    && (is_near(it.gid) == is_near(gid) || gid.is_multicast())
                    && source.is_none_or(|source| source == it.gid)
                    && qp.gid_index.is_none_or(|index| index == it.index)
            };
            let local = device.best_gid(port, &info, &reaches)?.ok_or(Refusal::NoRoute)?;
            let route =
                Route { traffic_class: config.traffic_class, ..Route::new(gid, local.index) };
            (local, gid, Path::new(port, Lid(0)).route(route))
        } else {
            let gid = match config.via {
                _ if purpose == Purpose::Group => infiniband_gid(address, pkey),
                _ if address.gid().is_ipv4() && config.via.zip(config.source).is_none() => {
                    return Err(Error::Invalid(
                        "InfiniBand cannot find an IPv4 address without a kernel; connect by GID, or set `via` and `source`",
                    ));
                }
                via => via.unwrap_or(address.gid()),
            };
            let path =
                Path { service_level: info.sm_service_level, ..Path::new(port, info.sm_lid) };
            (device.require_gid(port, qp.gid_index.unwrap_or(0))?, gid, path)
        };
        let (mtu, gid_index) = (info.active_mtu.code(), qp.gid_index);
        Ok(Departure {
            origin: Origin { gid: local.gid, pkey, mtu, gid_index, is_ethernet },
            gid,
            path,
        })
    }

    fn post(&mut self, to: &Path, mad: &Bytes) -> Result<bool> {
        let qp = self.qps.get_mut(usize::from(to.port).wrapping_sub(1)).and_then(Option::as_mut);
        let Some(qp) = qp.filter(|qp| qp.send_room() != 0) else { return Ok(false) };
        let (address, buf) = (self.pd.create_address(to)?, self.pool.take_with(mad)?);
        qp.post_send(Request::datagram(buf, address.to(Qpn(1), GENERAL_QKEY)).id(to.port.into()))?;
        Ok(true)
    }
}

impl Wire for Ports {
    fn send(&mut self, to: &Path, mad: &Bytes) -> bool {
        // Without its station, creating an address would wait for ARP.
        let sent =
            self.neighbour(to, false).and_then(|to| to.map_or(Ok(true), |to| self.post(&to, mad)));
        sent.unwrap_or(true)
    }

    fn neighbour(&mut self, path: &Path, ask: bool) -> Result<Option<Path>> {
        self.device().control().neighbour(path, ask)
    }

    fn mtu(&mut self, port: u8) -> Result<Mtu> {
        self.device().port(port).map(|info| info.active_mtu)
    }
}
