//! From the manager's news to the program's events.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use bareverbs::Error;
use bareverbs::backend::manager::{Key, Peer, Progress, Purpose};
use bareverbs::connect::Refusal;

use super::id::{Common, Id, Stage, State};
use crate::abi::*;
use crate::call::{Result, explain};
use crate::object::Object;
use crate::process::lock;

/// How long after a connection's end its QP may be used again.
const TIME_WAIT: Duration = Duration::from_secs(1);

/// Any thread that calls the manager may wake, with any ID's lock. So the watcher does the work.
struct Wakes(Arc<Object<Id>>, &'static Common);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.1
            .card
            .watcher
            .schedule(Instant::now(), move || self.0.advance(&mut lock(&self.0.state)));
    }
}

/// The reason in a REJ message (IBTA volume 1, section 12.6.7.2).
fn reason(refusal: Refusal) -> Option<u16> {
    match refusal {
        Refusal::Abandoned => Some(4),
        Refusal::NobodyListens => Some(8),
        Refusal::Rejected => Some(28),
        Refusal::Other(reason) => Some(reason),
        _ => None,
    }
}

impl Object<Id> {
    /// Takes all that the manager has for it, and asks to be woken for more.
    pub(super) fn advance(&self, state: &mut State) {
        let Ok(common @ Common { manager, .. }) = Common::get() else { return };
        let waker = Waker::from(Arc::new(Wakes(self.share(), common)));
        if let Some(listener) = state.listener {
            manager.watch_listener(listener, waker.clone());
            loop {
                match manager.next_request(listener, Duration::ZERO) {
                    Ok(Some(key)) => {
                        self.offer(state, key).unwrap_or_else(|_| manager.release(key))
                    }
                    Ok(None) => break,
                    Err(error) => break self.fail(state, error, None),
                }
            }
        }
        if let Some(key) = state.attempt.filter(|_| state.stage != Stage::Over) {
            manager.watch(key, waker.clone());
            let (progress, peer) =
                (manager.progress(key, Progress::Waiting, Duration::ZERO), manager.peer(key));
            match progress.and_then(|progress| Ok((progress, peer?))) {
                Ok((progress, peer)) => self.step(state, key, progress, &peer),
                Err(error) => self.fail(state, error, peer.as_ref().ok()),
            }
        }
        self.advance_groups(state, *manager, &waker);
    }

    fn step(&self, state: &mut State, key: Key, progress: Progress, peer: &Peer) {
        if progress == Progress::Waiting {
            return;
        }
        match state.stage {
            Stage::Connecting => {
                if let Err(fault) = self.answered(state, key, peer) {
                    self.raise(
                        RDMA_CM_EVENT_CONNECT_ERROR,
                        -fault.report("rdma_connect"),
                        Parameters::default(),
                        &[],
                    );
                    _ = Common::get().map(|it| it.manager.disconnect(key));
                    return state.stage = Stage::Over;
                }
            }
            Stage::Accepted => {
                state.stage = Stage::Connected;
                self.raise(RDMA_CM_EVENT_ESTABLISHED, 0, Parameters::default(), &[]);
            }
            _ => {}
        }
        if progress == Progress::Closed && matches!(state.stage, Stage::Answered | Stage::Connected)
        {
            state.stage = Stage::Over;
            self.raise(RDMA_CM_EVENT_DISCONNECTED, 0, Parameters::default(), &[]);
            let this = self.share();
            let exit = move || {
                (
                    lock(&this.state),
                    this.raise(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, Parameters::default(), &[]),
                )
                    .1
            };
            _ = Common::get().map(|it| it.card.watcher.schedule(Instant::now() + TIME_WAIT, exit));
        }
    }

    /// Takes the peer's acceptance of our request.
    fn answered(&self, state: &mut State, key: Key, peer: &Peer) -> Result<()> {
        (state.peer, state.local) = (Some(*peer), Some(peer.local));
        self.show(state, None)?;
        let event = if self.purpose() == Purpose::Service {
            state.stage = Stage::Over;
            RDMA_CM_EVENT_ESTABLISHED
        } else if let Some(qp) = self.show_path(Some(peer)).and(self.read(|it| it.qp).optional())? {
            self.start_qp(state, qp)?;
            Common::get()?.manager.confirm(key)?;
            state.stage = Stage::Connected;
            RDMA_CM_EVENT_ESTABLISHED
        } else {
            state.stage = Stage::Answered;
            RDMA_CM_EVENT_CONNECT_RESPONSE
        };
        self.raise(event, 0, self.parameters(peer), peer.data.get());
        Ok(())
    }

    /// What an event says of the peer. Its figures for reads are turned into what it asks of us.
    pub(super) fn parameters(&self, peer: &Peer) -> Parameters {
        let (mut parameters, terms, qp_num) = (Parameters::default(), &peer.terms, peer.qpn.0);
        match self.purpose() {
            Purpose::Connection => {
                parameters.conn = rdma_conn_param {
                    responder_resources: terms.reads[1],
                    initiator_depth: terms.reads[0],
                    flow_control: 1,
                    retry_count: terms.retries,
                    rnr_retry_count: terms.rnr_retries,
                    srq: terms.has_srq.into(),
                    qp_num,
                    ..Default::default()
                };
            }
            _ => {
                parameters.ud = rdma_ud_param {
                    ah_attr: peer.path.into(),
                    qp_num,
                    qkey: peer.qkey,
                    ..Default::default()
                }
            }
        }
        parameters
    }

    /// Ends an attempt with the event and the status that Linux gives (`cma_ib_handler`, `cma_sidr_rep_handler`).
    pub(super) fn fail(&self, state: &mut State, error: Error, peer: Option<&Peer>) {
        if std::mem::replace(&mut state.stage, Stage::Over) == Stage::Over {
            return;
        }
        let refusal = if let Error::NotConnected(refusal) = error { Some(refusal) } else { None };
        let (event, status) = match (refusal.and_then(reason), self.purpose()) {
            (Some(reason), Purpose::Connection) => (RDMA_CM_EVENT_REJECTED, reason.into()),
            (Some(reason), _) => (RDMA_CM_EVENT_UNREACHABLE, if reason == 8 { 1 } else { 2 }),
            _ if refusal.is_some() => (RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
            _ if error == Error::DeviceGone => (RDMA_CM_EVENT_DEVICE_REMOVAL, 0),
            _ => (RDMA_CM_EVENT_CONNECT_ERROR, -error.errno()),
        };
        if refusal != Some(Refusal::Rejected) {
            explain(format_args!(
                "there is no connection with {}: {error}",
                state.remote.map_or("anyone".into(), |it| it.to_string())
            ));
        }
        if event == RDMA_CM_EVENT_REJECTED {
            self.stop_qp();
        }
        let data = peer.filter(|_| refusal == Some(Refusal::Rejected)).map(|it| it.data.get());
        self.raise(event, status, Parameters::default(), data.unwrap_or_default());
    }
}
