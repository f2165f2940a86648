//! The verbs on things that exist, as commands. In each, the handle goes before the memory.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bareverbs::backend::{
    Backing, CqObject, Id, Keys, MrObject, MrSpec, NewRing, Object, QpObject, SrqObject,
    Transition, await_last_receive,
};
use bareverbs::hal::DmaError;
use bareverbs::{Error, Gid, Lid, Lkey, QpAttributes, QpState, Result, Rkey};

use super::cq_events::CqEvents;
use super::{CqRings, Handle, Provider, Session};
use crate::abi::attributes::EVERYTHING;
use crate::abi::verbs::{
    AttachGroup, DetachGroup, ModifyQp, ModifySrq, QueryQp, QuerySrq, ReregMr,
};
use crate::fork::Guard;
use crate::sys::SystemClock;

macro_rules! objects {
    ($($name:ident),*) => {$(
        impl Object for $name {
            fn id(&self) -> Id {
                self.handle.id
            }

            fn destroy(&self) -> Result<()> {
                self.handle.destroy()
            }
        }
    )*};
}
objects!(Mr, Cq, Qp, Srq);

pub struct Mr {
    pub handle: Handle,
    pub guard: Mutex<Option<Guard>>,
}

/// Keeps a region out of forked children, if this context does so and the allocator has not.
pub fn fork_guard(session: &Session, spec: &MrSpec) -> Result<Option<Guard>> {
    let is_pinned = spec.backing == Backing::Pinned;
    let guard = (session.node.guard_forks && is_pinned && spec.bus.is_none())
        .then(|| Guard::new(spec.start, spec.len));
    guard.transpose().map_err(|_| Error::dma(spec.len, DmaError::Unmappable))
}

impl MrObject for Mr {
    unsafe fn reregister(&self, old: &MrSpec, new: &MrSpec) -> Result<Keys> {
        let session = &self.handle.session;
        let moves = (old.start, old.len) != (new.start, new.len);
        let flag = |set: bool, flag| if set { flag } else { 0 };
        let start = new.start.as_ptr().expose_provenance() as u64;
        let command = ReregMr {
            mr_handle: self.handle.id.handle,
            flags: ReregMr::ACCESS
                | flag(moves, ReregMr::MEMORY)
                | flag(old.pd != new.pd, ReregMr::PD),
            start,
            length: new.len as u64,
            hca_va: start,
            pd_handle: new.pd.handle,
            access_flags: new.access.bits(),
            ..Default::default()
        };
        let guard = fork_guard(session, new)?;
        let (keys, ()) = session.call_pinning(&command, &(), if moves { new.len } else { 0 })?;
        *self.guard.lock().unwrap_or_else(PoisonError::into_inner) = guard;
        Ok(Keys { local: Lkey(keys.lkey), remote: Rkey(keys.rkey) })
    }
}

pub struct Cq {
    pub handle: Handle,
    pub rings: Mutex<Box<dyn CqRings>>,
    pub events: Option<CqEvents>,
}

impl Drop for Cq {
    fn drop(&mut self) {
        let file = self.events.as_ref().and_then(CqEvents::made);
        file.inspect(|&file| self.handle.session.events.readiness.forget(file));
    }
}

impl CqObject for Cq {
    fn take_events(&self) -> Result<u32> {
        if self.handle.token().is_some_and(|token| self.handle.session.events.overran(token)) {
            return Err(Error::CqOverrun);
        }
        let Some(events) = &self.events else { return Ok(0) };
        events.made().inspect(|&file| self.handle.session.events.readiness.clear(file));
        events.take()
    }

    fn has_events(&self) -> bool {
        let readiness = &self.handle.session.events.readiness;
        self.descriptor().ok().flatten().is_none_or(|file| readiness.has_fired(file))
    }

    fn raise(&self) {
        self.events.iter().for_each(CqEvents::raise);
    }

    fn wait(&self, timeout: Duration) -> Result<()> {
        self.events.iter().try_for_each(|events| events.ready().map(|file| _ = file.wait(timeout)))
    }

    fn descriptor(&self) -> Result<Option<i32>> {
        self.events.as_ref().map(|events| Ok(events.ready()?.descriptor())).transpose()
    }

    fn resize(&self, capacity: u32) -> Result<NewRing> {
        self.rings.lock().unwrap_or_else(PoisonError::into_inner).resize(&self.handle, capacity)
    }

    fn resized(&self) {
        self.rings.lock().unwrap_or_else(PoisonError::into_inner).resized(&self.handle);
    }
}

pub struct Qp {
    pub handle: Handle,
    pub _memory: Box<dyn Any + Send + Sync>,
    pub provider: Arc<dyn Provider>,
    pub shares_receives: bool,
}

impl Qp {
    pub(super) fn send_modify(&self, step: &Transition<'_>) -> Result<()> {
        let command = ModifyQp::encode(self.handle.id.handle, step)?;
        if step.to == QpState::Reset && self.provider.quirks().needs_second_reset {
            self.handle.session.call(&command)?;
        }
        self.provider.modify_qp(&self.handle, step, command)
    }

    /// Has a card that flushes in its own time give back the shared receive that a message was
    /// arriving in, which a reset would lose.
    fn flush_shared_receive(&self, from: QpState) -> Result<()> {
        let session = &self.handle.session;
        let is_late = self.provider.quirks().flushes_late;
        let Some(token) = self.handle.token().filter(|_| is_late) else { return Ok(()) };
        if !matches!(from, QpState::Reset | QpState::Init | QpState::Error) {
            let none = &QpAttributes::new();
            self.modify(&Transition { from, to: QpState::Error, changes: none, all: none })?;
        }
        if !matches!(from, QpState::Reset | QpState::Init) {
            await_last_receive(&SystemClock, || session.events.take_last_receive(token))?;
        }
        Ok(())
    }
}

impl QpObject for Qp {
    fn modify(&self, step: &Transition<'_>) -> Result<()> {
        let session = &self.handle.session;
        if (step.from, step.to) == (QpState::Reset, QpState::Init)
            && self.shares_receives
            && self.provider.quirks().repeats_last_receive
            && let Some(token) = self.handle.token()
        {
            session.events.allow_one_last_receive(token)?;
        }
        if step.to == QpState::Reset && self.shares_receives {
            self.flush_shared_receive(step.from)?;
        }
        self.modify_with_checked_access(step)
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        let command = QueryQp {
            qp_handle: self.handle.id.handle,
            attr_mask: EVERYTHING,
            ..Default::default()
        };
        let (state, mut attributes) = self.handle.session.call(&command)?.decode()?;
        self.provider.correct_query(&mut attributes);
        Ok((state, attributes))
    }

    fn attach(&self, group: Gid, Lid(mlid): Lid) -> Result<()> {
        let Handle { session, id, .. } = &self.handle;
        self.provider.join(*id, group)?;
        let command = AttachGroup { gid: group.0, qp_handle: id.handle, mlid, reserved: 0 };
        session.call(&command).inspect_err(|_| self.provider.leave(*id, group))
    }

    fn detach(&self, group: Gid, Lid(mlid): Lid) -> Result<()> {
        let Handle { session, id, .. } = &self.handle;
        session.call(&DetachGroup { gid: group.0, qp_handle: id.handle, mlid, reserved: 0 })?;
        self.provider.leave(*id, group);
        Ok(())
    }
}

pub struct Srq {
    pub handle: Handle,
    pub _memory: Box<dyn Any + Send + Sync>,
    pub provider: Arc<dyn Provider>,
}

impl SrqObject for Srq {
    fn set_limit(&self, srq_limit: u32) -> Result<()> {
        let command = ModifySrq {
            srq_handle: self.handle.id.handle,
            attr_mask: ModifySrq::LIMIT,
            max_wr: 0,
            srq_limit,
        };
        self.provider.modify_srq(&self.handle, &command)
    }

    fn limit(&self) -> Result<u32> {
        let command = QuerySrq { srq_handle: self.handle.id.handle, ..Default::default() };
        Ok(self.handle.session.call(&command)?.srq_limit)
    }
}
