//! Multicast groups, by address.

use std::ffi::c_int;
use std::task::Waker;
use std::time::Duration;

use bareverbs::backend::manager::{Key, Manager, Progress, Purpose, Tether};
use bareverbs::connect::{Address, QKEY};
use bareverbs::{Path, Qpn};

use super::addresses::{Pointer, ip_of};
use super::events::complete;
use super::id::{Common, Id, Stage, State};
use crate::abi::*;
use crate::call::{Fault, Result, given, minus_one, only, require};
use crate::object::{Handle, Object};
use crate::process::lock;
use crate::verbs::Qp;

/// The destination of a datagram to a group.
const MULTICAST_QPN: u32 = 0xff_ffff;

pub struct Group {
    address: Address,
    key: Key,
    context: Opaque,
    only_sends: bool,
    has_outcome: bool,
    attached: Option<(std::sync::Arc<Object<Qp>>, Path)>,
}

fn set_attached(qp: &Object<Qp>, path: &Path, is_attached: bool) -> Result<()> {
    qp.set_attached(path.route.map(|it| it.gid).unwrap_or_default(), path.lid, is_attached)
}

impl Group {
    pub fn leave(self, manager: &dyn Manager) {
        // The QP may have been destroyed.
        self.attached.iter().for_each(|(qp, path)| _ = set_attached(qp, path, false));
        manager.release(self.key);
    }
}

impl Object<Id> {
    pub(super) fn advance_groups(&self, state: &mut State, manager: &dyn Manager, waker: &Waker) {
        for group in state.groups.iter_mut().filter(|it| !it.has_outcome) {
            manager.watch(group.key, waker.clone());
            let progress = manager.progress(group.key, Progress::Waiting, Duration::ZERO);
            if progress == Ok(Progress::Waiting) {
                continue;
            }
            let mut ud = rdma_ud_param {
                private_data: group.context.cast(),
                qp_num: MULTICAST_QPN,
                qkey: QKEY,
                ..Default::default()
            };
            let joined =
                progress.and(manager.peer(group.key)).map_err(Fault::from).and_then(|peer| {
                    ud.ah_attr = peer.path.into();
                    let qp = self.read(|it| it.qp).optional()?.filter(|_| !group.only_sends);
                    qp.map_or(Ok(()), |qp| {
                        set_attached(qp, &peer.path, true)
                            .map(|()| group.attached = Some((qp.share(), peer.path)))
                    })
                });
            let (event, status) = joined.map_or_else(
                |it| (RDMA_CM_EVENT_MULTICAST_ERROR, -it.report("rdma_join_multicast")),
                |()| (RDMA_CM_EVENT_MULTICAST_JOIN, 0),
            );
            group.has_outcome = true;
            self.raise(event, status, Parameters { ud }, &[]);
        }
    }

    fn join(&self, address: Address, only_sends: bool, context: Opaque) -> Result<bool> {
        let (state, port) = (&mut *lock(&self.state), self.read(|it| it.port_num));
        state.require(&[Stage::Bound, Stage::AddressResolved])?;
        require(
            port != 0 && self.purpose() == Purpose::Service,
            "only a datagram ID that has a card can join a group",
        )?;
        require(address.gid().is_multicast(), "that is not a multicast address")?;
        let mut config = state.config;
        config.source = state.local.filter(|it| !it.is_unspecified()).as_ref().and_then(ip_of);
        let key = Common::get()?.manager.start(
            Purpose::Group,
            Tether::loose(Qpn(0), port, QKEY),
            address,
            &[],
            &config,
        )?;
        state.groups.push(Group {
            address,
            key,
            context,
            only_sends,
            has_outcome: false,
            attached: None,
        });
        self.advance(state);
        Ok(true)
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_join_multicast(
    id: Handle<Id>,
    address: Pointer,
    context: Opaque,
) -> c_int {
    complete("rdma_join_multicast", id, |id| id.join(address.required()?, false, context))
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_join_multicast_ex(
    id: Handle<Id>,
    settings: Option<&rdma_cm_join_mc_attr_ex>,
    context: Opaque,
) -> c_int {
    complete("rdma_join_multicast_ex", id, |id| {
        let &rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr } = given(settings)?;
        only(comp_mask, RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS)?;
        require(comp_mask & RDMA_CM_JOIN_MC_ATTR_ADDRESS != 0, "joining needs an address")?;
        let flags = if comp_mask & RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS == 0 { 0 } else { join_flags };
        require(flags <= RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, "there is no such way to join")?;
        id.join(Pointer(addr).required()?, flags != 0, context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_leave_multicast(id: Handle<Id>, address: Pointer) -> c_int {
    minus_one("rdma_leave_multicast", || {
        let (groups, gid) = (&mut lock(&id.get()?.state).groups, address.required()?.gid());
        let place = groups.iter().position(|it| it.address.gid() == gid);
        let place = place.ok_or(Fault::new(libc::EADDRNOTAVAIL, "the ID is not in that group"))?;
        groups.remove(place).leave(Common::get()?.manager);
        Ok(())
    })
}
