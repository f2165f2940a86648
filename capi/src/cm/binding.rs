//! An ID's addresses: binding, listening and resolving.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use bareverbs::backend::manager::Peer;
use bareverbs::connect::Address;
use bareverbs::{Error, Lid};
use libc::{EADDRINUSE, EADDRNOTAVAIL};

use super::addresses::{self, Pointer, ip_of, is_local, or_loopback, source_for};
use super::events::complete;
use super::id::{Common, Id, Stage, State};
use crate::abi::*;
use crate::call::{Fault, Result, explain, minus_one, require};
use crate::card::Driver;
use crate::object::{Handle, Object};
use crate::process::lock;

/// The most requests that wait in a listener's channel, as in Linux. More are refused.
const BACKLOG: u32 = 1024;
/// How long a request may come before its listener. On a network, resolving its address takes time,
/// and programs such as perftest rely on that to start listening.
pub const GRACE: Duration = Duration::from_millis(250);

impl Object<Id> {
    /// Shows the program its addresses, and with a port also its card.
    pub(super) fn show(&self, state: &State, port: Option<u8>) -> Result<()> {
        let Common { context, card, pd, .. } = Common::get()?;
        let own = |port| {
            Result::<_>::Ok((
                card.device.routable_gid(port)?.gid.into(),
                card.device.pkey(port, 0)?.to_be(),
            ))
        };
        let own = port.map(own).transpose()?;
        self.write(|it| {
            for (address, place) in
                [(state.local, &mut it.route.source), (state.remote, &mut it.route.destination)]
            {
                address.inspect(|address| *place = addresses::write(address, it.ps).0);
            }
            if let Some((port, (sgid, pkey))) = port.zip(own) {
                (it.verbs, it.port_num, it.route.ibaddr.sgid, it.route.ibaddr.pkey) =
                    (context.handle(), port, sgid, pkey);
                it.pd = if it.pd.is_null() { pd.handle() } else { it.pd };
            }
        });
        Ok(())
    }

    /// Shows it the path. The peer's end of that is known only once the peer has been heard.
    pub(super) fn show_path(&self, peer: Option<&Peer>) -> Result<()> {
        /// With this selector, a figure is exact.
        const EXACTLY: u8 = 2;
        let (port, addresses) = self.read(|it| (it.port_num, it.route.ibaddr));
        let (info, route) =
            (Common::get()?.card.device.port(port)?, peer.and_then(|it| it.path.route));
        let dgid = route.map_or(addresses.dgid, |it| it.gid.into());
        self.path.set(ibv_sa_path_rec {
            dgid,
            sgid: addresses.sgid,
            dlid: peer.map_or(Lid(0), |it| it.path.lid).0.to_be(),
            slid: info.lid.0.to_be(),
            hop_limit: route.map_or(0, |it| it.hop_limit),
            traffic_class: route.map_or(0, |it| it.traffic_class),
            reversible: 1,
            numb_path: 1,
            pkey: addresses.pkey,
            sl: peer.map_or(0, |it| it.path.service_level),
            mtu_selector: EXACTLY,
            mtu: peer.map_or(info.active_mtu, |it| it.terms.mtu).code(),
            ..Default::default()
        });
        self.write(|it| {
            (it.route.ibaddr.dgid, it.route.path_rec, it.route.num_paths) =
                (dgid, self.path.as_ptr(), 1)
        });
        Ok(())
    }

    /// The card's port that has an address of ours, or that leads to a peer's.
    fn port_for(address: &Address) -> Result<u8> {
        let card = Common::get()?.card;
        match (card.driver, *address) {
            (Driver::Kernel, _) => {
                let (found, port) = bareverbs_linux::card_for(*address)?;
                let is_ours = found.guid() == Some(card.device.info().node_guid);
                is_ours.then_some(port).ok_or_else(|| {
                    Fault::new(
                        libc::ENODEV,
                        format!("the way to {address} is through {}", found.name()),
                    )
                })
            }
            (Driver::Software, Address::Ip(it)) if !it.ip().is_multicast() && !is_local(it) => {
                Err(Fault::new(
                    libc::EHOSTUNREACH,
                    format!(
                        "{} is not an address of this machine, which is all that the fabric reaches",
                        it.ip()
                    ),
                ))
            }
            _ => Ok(1),
        }
    }

    /// Takes the port by listening. Requests are refused until the program listens too.
    pub(super) fn bind(&self, state: &mut State, address: Address) -> Result<()> {
        state.require(&[Stage::New])?;
        let bound =
            Common::get()?.manager.listen(self.purpose(), address, &state.config.backlog(BACKLOG));
        let (key, bound) = bound.map_err(|error| match error {
            Error::InUse(_) => Fault::new(EADDRINUSE, format!("the port of {address} is in use")),
            Error::Invalid(why) => Fault::new(EADDRNOTAVAIL, format!("{address}: {why}")),
            error => error.into(),
        })?;
        (state.listener, state.local, state.stage) = (Some(key), Some(bound), Stage::Bound);
        let this = self.share();
        Common::get()?
            .card
            .watcher
            .schedule(Instant::now() + GRACE, move || this.advance(&mut lock(&this.state)));
        self.show(state, (!address.is_unspecified()).then(|| Self::port_for(&bound).unwrap_or(1)))
    }

    pub(super) fn resolve_address(&self, source: Option<Address>, peer: Address) -> Result<bool> {
        let (state, peer, common) = (&mut *lock(&self.state), or_loopback(peer), Common::get()?);
        state.require(&[Stage::New, Stage::Bound])?;
        // Our end of a connection needs no port of its own, and the manager will choose one.
        let given = state.local.or(source).filter(|it| !it.is_unspecified());
        let is_alike =
            |it: &Address| ip_of(it).map(|it| it.is_ipv4()) == ip_of(&peer).map(|it| it.is_ipv4());
        require(
            given.is_none_or(|it| is_alike(&it)),
            "the two addresses are of different families",
        )?;
        let by = given.filter(|_| peer.gid().is_multicast()).unwrap_or(peer);
        let port = match Self::port_for(&by) {
            Ok(port) => port,
            Err(fault) => {
                self.raise(
                    RDMA_CM_EVENT_ADDR_ERROR,
                    -fault.report("rdma_resolve_addr"),
                    Parameters::default(),
                    &[],
                );
                return Ok(true);
            }
        };
        state.listener.take().into_iter().for_each(|it| common.manager.stop_listening(it));
        state.config.source = given.as_ref().and_then(ip_of);
        let number = state.local.or(source).map_or(0, |it| it.port());
        let local = match (state.config.source, peer) {
            (Some(ip), _) => (ip, number).into(),
            (_, Address::Ip(peer)) => (source_for(peer), number).into(),
            _ => Address::Gid(common.card.device.routable_gid(port)?.gid, number),
        };
        (state.local, state.remote, state.stage) =
            (Some(local), Some(peer), Stage::AddressResolved);
        self.show(state, Some(port))?;
        self.raise(RDMA_CM_EVENT_ADDR_RESOLVED, 0, Parameters::default(), &[]);
        Ok(true)
    }

    /// The manager asks for the path as it connects, and a failure shows then.
    pub(super) fn resolve_route(&self) -> Result<bool> {
        let state = &mut *lock(&self.state);
        state.require(&[Stage::AddressResolved])?;
        self.show_path(None)?;
        state.stage = Stage::RouteResolved;
        self.raise(RDMA_CM_EVENT_ROUTE_RESOLVED, 0, Parameters::default(), &[]);
        Ok(true)
    }

    /// Makes an ID of a peer's request, and tells the program.
    pub(super) fn offer(&self, state: &State, key: bareverbs::backend::manager::Key) -> Result<()> {
        let peer = Common::get()?.manager.peer(key)?;
        let channel = lock(&self.channel).clone();
        let is_unwanted = state.is_ipv6_only && ip_of(&peer.local).is_some_and(|it| it.is_ipv4());
        if state.stage != Stage::Listening || is_unwanted {
            return Err(Fault::plain(libc::ECONNREFUSED));
        }
        if channel.0.count(|it| it.is_request_of(self)) >= BACKLOG as usize {
            explain(format_args!(
                "a connection is refused, because {BACKLOG} requests wait for rdma_get_cm_event"
            ));
            return Err(Fault::plain(libc::ECONNREFUSED));
        }
        let (context, space, qp_type) = self.read(|it| (it.context, it.ps, it.qp_type));
        let id = Self::create(Some(&channel), context, space)?;
        id.write(|it| it.qp_type = qp_type);
        let new = &mut *lock(&id.state);
        (new.local, new.remote, new.peer, new.config) =
            (Some(peer.local), Some(peer.remote), Some(peer), state.config);
        id.show(new, Some(peer.path.port)).and_then(|()| id.show_path(Some(&peer)))?;
        (new.attempt, new.stage) = (Some(key), Stage::Requested);
        let c = rdma_cm_event {
            id: id.handle(),
            listen_id: self.handle(),
            event: RDMA_CM_EVENT_CONNECT_REQUEST,
            status: 0,
            param: id.parameters(&peer),
        };
        self.raise_for(c, peer.data.get());
        id.advance(new);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_bind_addr(id: Handle<Id>, address: Pointer) -> c_int {
    minus_one("rdma_bind_addr", || {
        id.get().and_then(|id| id.bind(&mut lock(&id.state), address.required()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: Handle<Id>, _backlog: c_int) -> c_int {
    minus_one("rdma_listen", || {
        let id = id.get()?;
        let state = &mut *lock(&id.state);
        if state.stage == Stage::New {
            id.bind(state, ([0; 4], 0).into())?;
        }
        state.require(&[Stage::Bound])?;
        state.stage = Stage::Listening;
        id.advance(state);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_resolve_addr(
    id: Handle<Id>,
    source: Pointer,
    peer: Pointer,
    _millis: c_int,
) -> c_int {
    complete("rdma_resolve_addr", id, |id| id.resolve_address(source.read()?, peer.required()?))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_resolve_route(id: Handle<Id>, _millis: c_int) -> c_int {
    complete("rdma_resolve_route", id, Object::resolve_route)
}
