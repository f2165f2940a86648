//! An ID's QP, SRQ and CQs.

use std::ffi::c_int;

use bareverbs::Access;
use bareverbs::backend::manager::Purpose;
use bareverbs::connect::QKEY;

use super::id::{Common, Id, State};
use crate::abi::*;
use crate::call::{Fault, Result, give, given, minus_one, require};
use crate::object::{Handle, Object};
use crate::process::lock;
use crate::verbs::{Channel, Cq, Pd, Qp, Srq};

/// The PSN that a datagram QP starts at, which nothing looks at.
const ANY_PSN: u32 = 0;

impl Object<Id> {
    /// The attributes of a QP's step to a state, and their mask (Linux, `rdma_init_qp_attr`).
    fn attributes(&self, state: &State, qp_state: u32) -> Result<(ibv_qp_attr, u32)> {
        let port_num = self.read(|it| it.port_num);
        require(port_num != 0, "the ID has no card yet")?;
        let it =
            ibv_qp_attr { qp_state, port_num, qkey: QKEY, sq_psn: ANY_PSN, ..Default::default() };
        let (it, mask) = match (self.purpose(), qp_state, state.peer) {
            (Purpose::Service, IBV_QPS_INIT, _) => {
                (it, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
            }
            (Purpose::Service, IBV_QPS_RTR, _) => (it, 0),
            (Purpose::Service, IBV_QPS_RTS, _) => (it, IBV_QP_SQ_PSN),
            (_, IBV_QPS_INIT, _) => {
                let has_atomics = Common::get()?
                    .card
                    .device
                    .info()
                    .features
                    .contains(bareverbs::Features::ATOMICS);
                let access = if has_atomics {
                    Access::REMOTE
                } else {
                    Access::REMOTE - Access::REMOTE_ATOMIC
                };
                (
                    ibv_qp_attr { qp_access_flags: access.bits(), ..it },
                    IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                )
            }
            (_, IBV_QPS_RTR | IBV_QPS_RTS, Some(peer)) => {
                let (terms, limits) = (peer.terms, Common::get()?.card.device.info().limits);
                let [answers, sends] = state.reads.unwrap_or([terms.reads[1], terms.reads[0]]);
                let it = ibv_qp_attr {
                    ah_attr: peer.path.into(),
                    path_mtu: terms.mtu.code().into(),
                    dest_qp_num: peer.qpn.0,
                    rq_psn: terms.recv_psn.0,
                    sq_psn: terms.send_psn.0,
                    max_dest_rd_atomic: answers.min(limits.reads_in),
                    max_rd_atomic: sends.min(terms.reads[0]).min(limits.reads_out),
                    min_rnr_timer: state.config.rnr_timer,
                    timeout: state.config.timeout,
                    retry_cnt: terms.retries,
                    rnr_retry: terms.rnr_retries,
                    ..it
                };
                let receiving = IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | IBV_QP_MAX_DEST_RD_ATOMIC
                    | IBV_QP_MIN_RNR_TIMER;
                let sending = IBV_QP_SQ_PSN
                    | IBV_QP_TIMEOUT
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY
                    | IBV_QP_MAX_QP_RD_ATOMIC;
                (it, if qp_state == IBV_QPS_RTR { receiving } else { sending })
            }
            _ => {
                return Err(Fault::invalid(
                    "the ID has attributes for INIT, and for RTR and RTS once the peer has been heard",
                ));
            }
        };
        Ok((it, mask | IBV_QP_STATE))
    }

    fn take_qp(&self, state: &State, qp: &Object<Qp>, steps: &[u32]) -> Result<()> {
        steps.iter().try_for_each(|&to| {
            self.attributes(state, to).and_then(|(it, mask)| qp.modify(&it, mask))
        })
    }

    pub(super) fn start_qp(&self, state: &State, qp: &Object<Qp>) -> Result<()> {
        self.take_qp(state, qp, &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS])
    }

    /// Flushes its QP, if it has one that can be.
    pub(super) fn stop_qp(&self) {
        let failed = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        _ = self.read(|it| it.qp).get().and_then(|qp| qp.modify(&failed, IBV_QP_STATE));
    }

    /// A CQ with a channel of its own, for a program that has given none.
    fn own_cq(&self, cqe: u32) -> Result<(Handle<Channel>, Handle<Cq>)> {
        let context = self.read(|it| it.verbs).get()?;
        let channel = Object::<Channel>::create(context)?.handle();
        let cq_context = std::ptr::with_exposed_provenance_mut(self.handle().address());
        let cq = Object::<Cq>::create(
            context,
            &ibv_cq_init_attr_ex { cqe: cqe.max(1), cq_context, channel, ..Default::default() },
        );
        Ok((channel, cq.inspect_err(|_| _ = channel.destroy())?.handle()))
    }

    /// Destroys the CQs of our making that nothing uses.
    fn destroy_cqs(&self) {
        let id = self.read(|it| *it);
        if id.send_cq.destroy().is_ok() {
            _ = id.send_cq_channel.destroy();
            self.write(|it| (it.send_cq_channel, it.send_cq) = (Handle::NULL, Handle::NULL));
        }
        if id.recv_cq.destroy().is_ok() {
            _ = id.recv_cq_channel.destroy();
            self.write(|it| (it.recv_cq_channel, it.recv_cq) = (Handle::NULL, Handle::NULL));
        }
    }

    /// The PD for a new queue: the program's, or else the ID's.
    fn pd_for(&self, given: Handle<Pd>) -> Result<Handle<Pd>> {
        let (context, own) = self.read(|it| (it.verbs, it.pd));
        require(
            !context.is_null(),
            "the ID has no card yet; bind it to an address, or resolve a peer's",
        )?;
        let pd = if given.is_null() { own } else { given };
        require(pd.get()?.context.handle() == context, "the PD is not of the ID's `verbs`")
            .map(|()| pd)
    }

    fn create_qp(&self, settings: &mut ibv_qp_init_attr_ex) -> Result<()> {
        let state = lock(&self.state);
        require(self.read(|it| it.qp).is_null(), "the ID has a QP already")?;
        settings.pd = self.pd_for(if settings.comp_mask & IBV_QP_INIT_ATTR_PD == 0 {
            Handle::NULL
        } else {
            settings.pd
        })?;
        settings.comp_mask |= IBV_QP_INIT_ATTR_PD;
        let steps: &[u32] = match (self.purpose(), settings.qp_type) {
            (Purpose::Connection, IBV_QPT_RC) => &[IBV_QPS_INIT],
            (Purpose::Service, IBV_QPT_UD) => &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS],
            (_, IBV_QPT_RC | IBV_QPT_UD) => {
                return Err(Fault::invalid("that transport is not the one of the ID's port space"));
            }
            _ => return Err(crate::call::LACKING),
        };
        let mut create = || {
            if settings.send_cq.is_null() {
                let made = self.own_cq(settings.cap.max_send_wr)?;
                self.write(|it| (it.send_cq_channel, it.send_cq) = made);
                settings.send_cq = made.1;
            }
            if settings.srq.is_null() {
                settings.srq = self.read(|it| it.srq);
            }
            if settings.recv_cq.is_null() {
                let depth =
                    settings.srq.optional()?.map_or(settings.cap.max_recv_wr, |it| it.depth);
                let made = self.own_cq(depth)?;
                self.write(|it| (it.recv_cq_channel, it.recv_cq) = made);
                settings.recv_cq = made.1;
            }
            let qp = Object::<Qp>::create(self.read(|it| it.verbs).get()?, settings)?;
            self.take_qp(&state, &qp, steps).inspect_err(|_| _ = qp.destroy()).map(|()| qp.handle())
        };
        let qp = create().inspect_err(|_| self.destroy_cqs())?;
        self.write(|it| (it.qp, it.pd) = (qp, settings.pd));
        Ok(())
    }

    pub(super) fn create_plain_qp(
        &self,
        pd: Handle<Pd>,
        settings: &mut ibv_qp_init_attr,
    ) -> Result<()> {
        let mut it =
            ibv_qp_init_attr_ex { comp_mask: IBV_QP_INIT_ATTR_PD, pd, ..(*settings).into() };
        self.create_qp(&mut it)?;
        (settings.cap, settings.send_cq, settings.recv_cq, settings.srq) =
            (it.cap, it.send_cq, it.recv_cq, it.srq);
        Ok(())
    }

    fn create_srq(&self, settings: &mut ibv_srq_init_attr_ex) -> Result<()> {
        require(self.read(|it| it.srq).is_null(), "the ID has an SRQ already")?;
        settings.pd = self.pd_for(if settings.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 {
            Handle::NULL
        } else {
            settings.pd
        })?;
        settings.comp_mask |= IBV_SRQ_INIT_ATTR_PD;
        let srq = Object::<Srq>::create(settings)?.handle();
        self.write(|it| (it.srq, it.pd) = (srq, settings.pd));
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(
    id: Handle<Id>,
    into: Option<&mut ibv_qp_attr>,
    mask: Out<'_, u32>,
) -> c_int {
    minus_one("rdma_init_qp_attr", || {
        let (id, into) = (id.get()?, given(into)?);
        let found = id.attributes(&lock(&id.state), into.qp_state)?;
        *into = found.0;
        give(mask, found.1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp(
    id: Handle<Id>,
    pd: Handle<Pd>,
    settings: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    minus_one("rdma_create_qp", || id.get()?.create_plain_qp(pd, given(settings)?))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(
    id: Handle<Id>,
    settings: Option<&mut ibv_qp_init_attr_ex>,
) -> c_int {
    minus_one("rdma_create_qp_ex", || id.get()?.create_qp(given(settings)?))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_destroy_qp(id: Handle<Id>) {
    minus_one("rdma_destroy_qp", || {
        let id = id.get()?;
        let (state, qp) = (lock(&id.state), id.read(|it| it.qp));
        id.write(|it| it.qp = Handle::NULL);
        drop(state);
        // The program may have destroyed it through libibverbs.
        qp.get().map_or(Ok(()), Object::destroy).map(|()| id.destroy_cqs())
    });
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq(
    id: Handle<Id>,
    pd: Handle<Pd>,
    settings: Option<&mut ibv_srq_init_attr>,
) -> c_int {
    minus_one("rdma_create_srq", || {
        let ibv_srq_init_attr { srq_context, attr } = given(settings)?;
        let comp_mask = IBV_SRQ_INIT_ATTR_PD;
        let mut extended = ibv_srq_init_attr_ex {
            srq_context: *srq_context,
            attr: *attr,
            comp_mask,
            pd,
            ..Default::default()
        };
        id.get()?.create_srq(&mut extended).map(|()| *attr = extended.attr)
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_srq_ex(
    id: Handle<Id>,
    settings: Option<&mut ibv_srq_init_attr_ex>,
) -> c_int {
    minus_one("rdma_create_srq_ex", || id.get()?.create_srq(given(settings)?))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn rdma_destroy_srq(id: Handle<Id>) {
    minus_one("rdma_destroy_srq", || {
        let id = id.get()?;
        id.read(|it| it.srq)
            .optional()?
            .map_or(Ok(()), Object::destroy)
            .map(|()| id.write(|it| it.srq = Handle::NULL))
    });
}
