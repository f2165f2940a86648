//! Connecting, accepting, rejecting and disconnecting.

use std::ffi::c_int;
use std::slice;
use std::time::Instant;

use bareverbs::backend::manager::{Purpose, Step, Tether, check_data};
use bareverbs::connect::{QKEY, Refusal};
use bareverbs::{Error, Qpn};

use super::binding::GRACE;
use super::events::complete;
use super::id::{Common, Id, Stage, State};
use crate::abi::*;
use crate::call::{Fault, Result, give, minus_one, require};
use crate::object::{Handle, Object};
use crate::process::lock;

/// The most retries that three bits hold.
const RETRIES: u8 = 7;

/// What we ask a peer.
struct Request {
    qpn: Qpn,
    has_srq: bool,
    reads: [u8; 2],
    data: Vec<u8>,
    since: Instant,
}

/// # Safety
///
/// Unless it is null, it has that many bytes, which stay for `'a`.
unsafe fn bytes<'a>(start: *const u8, len: u8) -> &'a [u8] {
    // SAFETY: the caller vouches for them.
    if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, len.into()) } }
}

impl Object<Id> {
    /// What the manager is to tell the peer of our end. `wanted` is for figures that the program leaves to us.
    fn our_end(
        &self,
        state: &mut State,
        given: Option<&rdma_conn_param>,
        wanted: [u8; 2],
    ) -> Result<Tether> {
        let (device, id) = (&Common::get()?.card.device, self.read(|it| *it));
        let (qpn, has_srq) = match (id.qp.optional()?, given) {
            (Some(qp), _) => qp.read(|it| (it.qp_base.qp_num, !it.qp_base.srq.is_null())),
            (_, Some(given)) => (given.qp_num, given.srq != 0),
            _ => {
                return Err(Fault::invalid(
                    "an ID with no QP needs parameters, with a QP's number",
                ));
            }
        };
        require(qpn <= 0xff_ffff, "a QP's number has 24 bits")?;
        let limits = [device.info().limits.reads_in, device.info().limits.reads_out];
        let mut reads =
            given.map_or([RDMA_MAX_RESP_RES; 2], |it| [it.responder_resources, it.initiator_depth]);
        for ((reads, limit), wanted) in reads.iter_mut().zip(limits).zip(wanted) {
            *reads = if *reads == RDMA_MAX_RESP_RES { wanted.min(limit) } else { *reads };
            if *reads > limit && self.purpose() == Purpose::Connection {
                return Err(Fault::invalid(format!(
                    "{reads} reads at a time are asked for, and the card has {limit}"
                )));
            }
        }
        state.reads = Some(reads);
        state.config.retries = given.map_or(RETRIES, |it| it.retry_count.min(RETRIES));
        state.config.rnr_retries = given.map_or(RETRIES, |it| it.rnr_retry_count.min(RETRIES));
        Ok(Tether { has_srq, reads, ..Tether::loose(Qpn(qpn), id.port_num, QKEY) })
    }

    fn connect(&self, given: Option<&rdma_conn_param>, data: &[u8]) -> Result<bool> {
        let state = &mut *lock(&self.state);
        state.require(&[Stage::RouteResolved])?;
        check_data(self.purpose(), Step::Request, data)?;
        let Tether { qpn, has_srq, reads, .. } = self.our_end(state, given, [u8::MAX; 2])?;
        (state.stage, state.reads) = (Stage::Connecting, None);
        self.send_request(
            state,
            Request { qpn, has_srq, reads, data: data.into(), since: Instant::now() },
        );
        Ok(true)
    }

    fn send_request(&self, state: &mut State, request: Request) {
        let (Ok(Common { manager, card, .. }), Some(peer), Stage::Connecting) =
            (Common::get(), state.remote, state.stage)
        else {
            return;
        };
        let Request { qpn, has_srq, reads, ref data, since } = request;
        let end =
            Tether { has_srq, reads, ..Tether::loose(qpn, self.read(|it| it.port_num), QKEY) };
        match manager.start(self.purpose(), end, peer, data, &state.config) {
            Ok(key) => state.attempt = Some(key),
            Err(Error::NotConnected(Refusal::NobodyListens)) if since.elapsed() < GRACE => {
                let this = self.share();
                card.watcher.schedule(Instant::now() + GRACE / 50, move || {
                    this.send_request(&mut lock(&this.state), request)
                });
            }
            Err(error) => self.fail(state, error, None),
        }
        self.advance(state);
    }

    fn accept(&self, given: Option<&rdma_conn_param>, data: &[u8]) -> Result<bool> {
        let state = &mut *lock(&self.state);
        state.require(&[Stage::Requested])?;
        check_data(self.purpose(), Step::Accept, data)?;
        let (key, peer) = crate::call::given(state.attempt.zip(state.peer))?;
        let end = self.our_end(state, given, [peer.terms.reads[1], peer.terms.reads[0]])?;
        let is_connection = self.purpose() == Purpose::Connection;
        if let Some(qp) = self.read(|it| it.qp).optional()?.filter(|_| is_connection) {
            self.start_qp(state, qp)?;
        }
        Common::get()?
            .manager
            .accept(key, end, data, &state.config)
            .inspect_err(|_| self.stop_qp())?;
        state.stage = if is_connection { Stage::Accepted } else { Stage::Over };
        self.advance(state);
        Ok(is_connection)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_connect(id: Handle<Id>, given: Option<&rdma_conn_param>) -> c_int {
    // SAFETY: the program has that data.
    let data = given.map(|it| unsafe { bytes(it.private_data, it.private_data_len) });
    complete("rdma_connect", id, |id| id.connect(given, data.unwrap_or_default()))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_accept(id: Handle<Id>, given: Option<&rdma_conn_param>) -> c_int {
    // SAFETY: the program has that data.
    let data = given.map(|it| unsafe { bytes(it.private_data, it.private_data_len) });
    complete("rdma_accept", id, |id| id.accept(given, data.unwrap_or_default()))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: Handle<Id>) -> c_int {
    minus_one("rdma_establish", || {
        let state = &mut *lock(&id.get()?.state);
        state.require(&[Stage::Answered])?;
        Common::get()?.manager.confirm(crate::call::given(state.attempt)?)?;
        state.stage = Stage::Connected;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: Handle<Id>, data: *const u8, len: u8) -> c_int {
    minus_one("rdma_reject", || {
        // SAFETY: the program has that data.
        let (id, data, manager) = (id.get()?, unsafe { bytes(data, len) }, Common::get()?.manager);
        let state = &mut *lock(&id.state);
        state.require(&[Stage::Requested, Stage::Answered])?;
        check_data(id.purpose(), Step::Reject, data)?;
        match (state.stage, crate::call::given(state.attempt)?) {
            (Stage::Requested, key) => manager.reject(key, data)?,
            (_, key) => manager.disconnect(key)?,
        }
        state.stage = Stage::Over;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject_ece(id: Handle<Id>, data: *const u8, len: u8) -> c_int {
    // SAFETY: the caller's duty is the same.
    unsafe { rdma_reject(id, data, len) }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_disconnect(id: Handle<Id>) -> c_int {
    complete("rdma_disconnect", id, |id| {
        let state = &mut *lock(&id.state);
        let key =
            state.attempt.filter(|_| state.peer.is_some() && id.purpose() == Purpose::Connection);
        let key = key.ok_or(Fault::plain(libc::EINVAL))?;
        state.require(&[Stage::Connected, Stage::Accepted, Stage::Answered, Stage::Over])?;
        id.stop_qp();
        Common::get()?.manager.disconnect(key)?;
        // If the peer has disconnected first, its event may have been taken already.
        Ok(state.stage != Stage::Over || lock(&id.channel).0.count(|_| true) != 0)
    })
}

/// A REP is sent again until its answer comes, so a lost one needs no help from the program.
#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: Handle<Id>, event: u32) -> c_int {
    minus_one("rdma_notify", || match (event, lock(&id.get()?.state).stage) {
        (IBV_EVENT_COMM_EST, Stage::Connected) => Err(Fault::plain(libc::EISCONN)),
        (IBV_EVENT_COMM_EST, Stage::Accepted) => Ok(()),
        _ => Err(Fault::plain(libc::EINVAL)),
    })
}

/// Enhanced connection establishment trades a vendor's options, of which our QPs have none.
#[unsafe(no_mangle)]
extern "C" fn rdma_get_remote_ece(_: Handle<Id>, into: Out<'_, [u32; 3]>) -> c_int {
    minus_one("rdma_get_remote_ece", || give(into, [0; 3]))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_set_local_ece(_: Handle<Id>, ece: Option<&[u32; 3]>) -> c_int {
    minus_one("rdma_set_local_ece", || crate::call::only(crate::call::given(ece)?[1], 0))
}
