//! Our side, through the public API at the raw level.

use std::net::Ipv6Addr;
use std::ptr::{self, NonNull};

use anyhow::{Result, ensure};
use bareverbs::backend::Service;
use bareverbs::raw::{self, Raw, Request};
use bareverbs::{
    Access, Acknowledged, AddressHandle, Connected, Datagram, Device, Endpoint, Gather, Gid, Lid,
    Lkey, Path, Pd, Psn, QpAttributes, QpConfig, Qpn, Receiving, Rejected, Reliable, Remote, Rkey,
    Scatter, SrqConfig, Srqn, Transport, Unreliable, Window, Xrc,
};

use crate::libibverbs::{Route, Sizes, Verb, Work};

enum Qp {
    Reliable(raw::QueuePair<Reliable>),
    Unreliable(raw::QueuePair<Unreliable>),
    Datagram(raw::QueuePair<Datagram>),
    Xrc(raw::QueuePair<Xrc>),
}

macro_rules! any_transport {
    ($value:expr, $qp:ident => $body:expr) => {
        match $value {
            Qp::Reliable($qp) => $body,
            Qp::Unreliable($qp) => $body,
            Qp::Datagram($qp) => $body,
            Qp::Xrc($qp) => $body,
        }
    };
}

enum Srq {
    Plain(raw::Srq),
    Xrc(raw::Srq<Xrc>),
}

/// What requests refer to.
pub struct Objects {
    region: raw::Mr,
    addresses: Vec<AddressHandle>,
    pub windows: Vec<Window>,
}

pub struct Ours {
    pub cq: raw::Cq,
    pub pd: Pd,
    pub objects: Objects,
    qps: Vec<Qp>,
    srqs: Vec<Srq>,
}

/// A request with its list in our types.
struct Listed<'a> {
    work: &'a Work,
    sges: Vec<raw::Sge>,
    parts: Vec<&'a [u8]>,
}

impl<'a> Listed<'a> {
    fn new(work: &'a Work) -> Self {
        let sges = work.list().iter().map(|sge| raw::Sge {
            address: sge.address,
            len: sge.len,
            lkey: Lkey(sge.lkey),
        });
        let parts = work.list().iter().filter(|_| work.has(Work::INLINE)).map(|sge| {
            // SAFETY: an inline request names bytes of the region, which nothing writes.
            unsafe {
                &*ptr::slice_from_raw_parts(
                    ptr::with_exposed_provenance(sge.address as usize),
                    sge.len as usize,
                )
            }
        });
        Self { work, sges: sges.collect(), parts: parts.collect() }
    }

    /// A list of one goes either way, because each has its own code.
    fn is_single(&self) -> bool {
        self.sges.len() == 1 && !self.work.id.is_multiple_of(4)
    }

    fn gather(&self) -> Gather<'_, Raw> {
        match (self.work.has(Work::INLINE), self.is_single()) {
            (true, true) => self.parts[0].into(),
            (true, false) => Gather::inline(&self.parts),
            (false, true) => self.sges[0].into(),
            (false, false) => self.sges[..].into(),
        }
    }

    fn scatter(&self) -> Scatter<'_, Raw> {
        if self.is_single() { self.sges[0].into() } else { self.sges[..].into() }
    }

    fn remote(&self) -> Remote {
        Remote { address: self.work.remote, rkey: Rkey(self.work.rkey) }
    }

    fn connected<T: Connected>(&'a self, objects: &'a Objects) -> Request<'a, T> {
        let work = self.work;
        match work.verb {
            Verb::Write => Request::write(self.gather(), self.remote()),
            Verb::WriteImmediate => {
                Request::write_with_immediate(self.gather(), self.remote(), work.immediate)
            }
            Verb::SendImmediate => Request::send_with_immediate(self.gather(), work.immediate),
            Verb::Invalidate => Request::invalidate(Rkey(work.rkey)),
            Verb::Bind => {
                let span = objects
                    .region
                    .span(work.remote as usize, work.swap as usize)
                    .expect("a bind is inside the region");
                Request::bind(
                    &objects.windows[work.object as usize],
                    span,
                    Access::from_bits_retain(work.access),
                )
            }
            _ => Request::send(self.gather()),
        }
    }

    fn acknowledged<T: Acknowledged>(&'a self, objects: &'a Objects) -> Request<'a, T> {
        let work = self.work;
        let request = match work.verb {
            Verb::Read => Request::read(self.scatter(), self.remote()),
            Verb::CompareSwap => {
                Request::compare_swap(self.scatter(), self.remote(), work.compare_add, work.swap)
            }
            Verb::FetchAdd => Request::fetch_add(self.scatter(), self.remote(), work.compare_add),
            Verb::SendInvalidate => Request::send_with_invalidate(self.gather(), Rkey(work.rkey)),
            _ => self.connected(objects),
        };
        request.fenced(work.has(Work::FENCED))
    }

    fn datagram(&'a self, objects: &'a Objects) -> Request<'a, Datagram> {
        let to =
            objects.addresses[self.work.object as usize].to(Qpn(self.work.number), self.work.rkey);
        match self.work.verb {
            Verb::SendImmediate => {
                Request::datagram_with_immediate(self.gather(), to, self.work.immediate)
            }
            _ => Request::datagram(self.gather(), to),
        }
    }
}

fn accepted(outcome: Result<(), Rejected>, all: usize) -> usize {
    outcome.map_or_else(|rejected| rejected.index, |()| all)
}

fn post<'a, T: Transport>(
    qp: &mut raw::QueuePair<T>,
    batch: &'a [Listed<'a>],
    request: impl Fn(&'a Listed<'a>) -> Request<'a, T>,
) -> usize {
    let flagged = |it: &'a Listed<'a>| {
        request(it)
            .id(it.work.id)
            .signaled(it.work.has(Work::SIGNALED))
            .solicited(it.work.has(Work::SOLICITED))
    };
    // SAFETY: no card runs these requests.
    let outcome = unsafe {
        match batch {
            [one] => qp.post_send(flagged(one)),
            _ => qp.post_sends(batch.iter().map(flagged)),
        }
    };
    accepted(outcome, batch.len())
}

pub fn config<T: Transport>(sizes: Sizes) -> QpConfig<T> {
    let Sizes { send_depth, recv_depth, send_sges, recv_sges, inline_bytes } = sizes;
    let config =
        QpConfig::default().send_depth(send_depth).recv_depth(recv_depth).low_latency(true);
    config.send_sges(send_sges).recv_sges(recv_sges).inline_bytes(inline_bytes)
}

/// Connects to a peer that is not there.
pub fn connect<T: Connected>(qp: &bareverbs::QpControl<T>, psn: u32) -> Result<()> {
    let peer =
        Endpoint::new(Lid(2), Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2).into(), Qpn(1), Psn(0));
    Ok(qp.connect_with(&peer, &QpAttributes::new().send_psn(Psn(psn)))?)
}

impl Ours {
    pub fn new(device: &Device, capacity: u32, memory: NonNull<[u8]>) -> Result<Self> {
        let pd = device.create_pd()?;
        // SAFETY: the memory is never freed, and no card touches it.
        let region = unsafe { pd.register(memory, Access::LOCAL_WRITE | Access::BIND) }?;
        let objects = Objects { region, addresses: Vec::new(), windows: Vec::new() };
        Ok(Self {
            cq: device.create_raw_cq(capacity)?,
            pd,
            objects,
            qps: Vec::new(),
            srqs: Vec::new(),
        })
    }

    pub fn create_srq(&mut self, xrc: bool, depth: u32, sges: u32) -> Result<()> {
        let config = SrqConfig::new(depth).sges(sges);
        self.srqs.push(match xrc {
            true => Srq::Xrc(self.pd.create_xrc_srq(
                &self.pd.device().create_xrc_domain()?,
                &self.cq,
                config,
            )?),
            false => Srq::Plain(self.pd.create_raw_srq(config)?),
        });
        Ok(())
    }

    /// Returns the sizes that it really has.
    pub fn create_qp(
        &mut self,
        service: Service,
        srq: Option<usize>,
        sizes: Sizes,
    ) -> Result<Sizes> {
        let (pd, cq) = (&self.pd, &self.cq);
        let qp = match (service, srq.map(|srq| &self.srqs[srq])) {
            (_, Some(Srq::Plain(srq))) => {
                Qp::Reliable(pd.create_qp_with_srq(cq, cq, srq, config(sizes))?)
            }
            (Service::Reliable, _) => Qp::Reliable(pd.create_qp(cq, cq, config(sizes))?),
            (Service::Unreliable, _) => Qp::Unreliable(pd.create_qp(cq, cq, config(sizes))?),
            (Service::Datagram, _) => Qp::Datagram(pd.create_qp(cq, cq, config(sizes))?),
            _ => Qp::Xrc(pd.create_qp(cq, cq, config(sizes))?),
        };
        let bareverbs::QpSizes {
            send_depth, recv_depth, send_sges, recv_sges, inline_bytes, ..
        } = any_transport!(&qp, qp => qp.sizes());
        self.qps.push(qp);
        Ok(Sizes { send_depth, recv_depth, send_sges, recv_sges, inline_bytes })
    }

    pub fn restart(&mut self, qp: usize, psn: u32) -> Result<()> {
        any_transport!(&mut self.qps[qp], qp => qp.reset(&mut self.cq))?;
        match &self.qps[qp] {
            Qp::Reliable(qp) => connect(qp, psn),
            Qp::Unreliable(qp) => connect(qp, psn),
            Qp::Xrc(qp) => connect(qp, psn),
            Qp::Datagram(qp) => Ok(qp.activate_with(&QpAttributes::new().send_psn(Psn(psn)))?),
        }
    }

    pub fn create_address(
        &mut self,
        route: &Route,
        link: Option<super::random::Link>,
    ) -> Result<()> {
        let mut path = Path::new(route.port, Lid(route.lid));
        (path.service_level, path.path_bits, path.rate) =
            (route.service_level, route.path_bits, route.rate);
        (path.mac, path.vlan) = link.map_or((None, None), |(mac, vlan)| (Some(mac), vlan));
        let mut global = bareverbs::Route::new(Gid(route.gid), route.gid_index.into());
        (global.hop_limit, global.traffic_class, global.flow_label) =
            (route.hop_limit, route.traffic_class, route.flow_label);
        path.route = route.routed.then_some(global);
        self.objects.addresses.push(self.pd.create_address(&path)?);
        Ok(())
    }

    /// Takes up to `limit` completions, by each of our ways to poll.
    pub fn poll(&mut self, limit: usize) -> Result<Vec<raw::Completion>> {
        let mut all = Vec::new();
        while limit - all.len() >= 16 && self.poll_batch::<16>(&mut all)? {}
        while limit - all.len() >= 3 && self.poll_batch::<3>(&mut all)? {}
        while all.len() < limit
            && let Some(completion) = self.cq.poll()?
        {
            all.push(completion);
        }
        Ok(all)
    }

    /// Returns whether more may be waiting.
    fn poll_batch<const N: usize>(&mut self, all: &mut Vec<raw::Completion>) -> Result<bool> {
        let mut batch = raw::Completions::<N>::new();
        self.cq.poll_into(&mut batch)?;
        all.extend_from_slice(&batch);
        ensure!(batch.is_full() || self.cq.poll()?.is_none(), "a batch left a completion behind");
        Ok(batch.is_full())
    }

    pub fn send_room(&self, qp: usize) -> u32 {
        any_transport!(&self.qps[qp], qp => qp.send_room())
    }

    /// Returns how many were accepted.
    pub fn post_sends(&mut self, qp: usize, works: &[Work]) -> usize {
        let (batch, objects) = (&works.iter().map(Listed::new).collect::<Vec<_>>(), &self.objects);
        match &mut self.qps[qp] {
            Qp::Reliable(qp) => post(qp, batch, |it| it.acknowledged(objects)),
            Qp::Unreliable(qp) => post(qp, batch, |it| it.connected(objects)),
            Qp::Datagram(qp) => post(qp, batch, |it| it.datagram(objects)),
            Qp::Xrc(qp) => post(qp, batch, |it| it.acknowledged(objects).via(Srqn(it.work.number))),
        }
    }

    /// Returns how many were accepted.
    pub fn post_receives(&mut self, queue: usize, shared: bool, works: &[Work]) -> usize {
        fn own<'a, T: Receiving>(
            qp: &mut raw::QueuePair<T>,
            receives: impl Iterator<Item = (u64, Scatter<'a, Raw>)>,
        ) -> Result<(), Rejected> {
            // SAFETY: no card runs these requests.
            unsafe { qp.post_recvs(receives) }
        }
        let batch: Vec<_> = works.iter().map(Listed::new).collect();
        let receives = batch.iter().map(|it| (it.work.id, it.scatter()));
        let outcome = if shared {
            // SAFETY: as above.
            unsafe {
                match &mut self.srqs[queue] {
                    Srq::Plain(srq) => srq.post_all(receives),
                    Srq::Xrc(srq) => srq.post_all(receives),
                }
            }
        } else {
            match &mut self.qps[queue] {
                Qp::Reliable(qp) => own(qp, receives),
                Qp::Unreliable(qp) => own(qp, receives),
                Qp::Datagram(qp) => own(qp, receives),
                Qp::Xrc(_) => return 0,
            }
        };
        accepted(outcome, works.len())
    }
}
