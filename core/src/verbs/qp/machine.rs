//! A queue pair as the control path sees it: its state, its attributes and its groups.

use core::ops::DerefMut;

use super::config::Home;
use super::transitions;
use crate::backend::{AnyQp, List, Lock, Service, Transition, stopped};
use crate::queue::WorkQueue;
use crate::{Device, Error, Features, Gid, Lid, Psn, QpAttributes, QpState, Qpn, Result};

type Query = fn(&AnyQp) -> Result<(QpState, QpAttributes)>;

/// What we remember of a QP, so that most steps need not query the card.
#[derive(Debug)]
pub(in crate::verbs) struct CachedAttrs {
    /// The state that it was last put or found in.
    pub state: QpState,
    /// Every attribute set since the last reset.
    attributes: QpAttributes,
    /// The first sequence number that it will send.
    pub psn: Psn,
    /// The default GID that has been chosen for it since the last reset.
    pub gid: Option<Gid>,
    groups: List<(Gid, Lid)>,
    /// Set by the first join, so that only programs that join link the code that leaves.
    leave: Option<fn(&QpStateMachine) -> Result<()>>,
}

/// The `queues` that its methods take are the queue pair's own, which posting reads the state from.
#[derive(Debug)]
pub(in crate::verbs) struct QpStateMachine {
    pub object: AnyQp,
    cached: Lock<CachedAttrs>,
    /// For a QP that other users may also modify: how to read what they have done. It is a
    /// pointer, so that only programs with such a QP link the query.
    pub refresh: Option<Query>,
    pub service: Service,
    pub home: Home,
    pub device: Device,
}

impl QpStateMachine {
    pub fn new(device: &Device, object: AnyQp, service: Service, home: Home) -> Self {
        let psn = Self::fresh_psn(device, Psn(object.id().number));
        let cached = CachedAttrs {
            state: QpState::Reset,
            attributes: QpAttributes::new(),
            psn,
            gid: None,
            groups: List::default(),
            leave: None,
        };
        Self {
            object,
            cached: Lock::new(cached),
            refresh: None,
            service,
            home,
            device: device.clone(),
        }
    }

    /// A sequence number that stale packets of an earlier connection are unlikely to have.
    fn fresh_psn(device: &Device, last: Psn) -> Psn {
        let mixed = (device.clock().now().subsec_nanos() ^ last.0)
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9);
        Psn(mixed >> 8)
    }

    pub fn qpn(&self) -> Qpn {
        Qpn(self.object.id().number)
    }

    pub fn cached(&self) -> impl DerefMut<Target = CachedAttrs> {
        self.cached.lock(self.device.clock())
    }

    /// The local GID of its connection, if it has one.
    pub fn gid_index(&self) -> Option<u16> {
        Some(self.cached().attributes.path?.route?.gid_index)
    }

    /// Asks the card. Not every driver can tell the path MTU back.
    pub fn query(&self) -> Result<(QpState, QpAttributes)> {
        let (state, mut found) = self.object.query()?;
        let cached = self.cached();
        found.mtu = found.mtu.or(cached.attributes.mtu);
        found.reads_in = found.reads_in.or(cached.attributes.reads_in);
        Ok((state, found))
    }

    /// Leaves the reset state.
    pub fn init(&self, queues: &[WorkQueue]) -> Result<()> {
        self.modify(
            queues,
            QpState::Init,
            &self.home.attributes(self.service, self.device.info().features),
        )
    }

    pub fn modify(&self, queues: &[WorkQueue], to: QpState, changes: &QpAttributes) -> Result<()> {
        let mut cached = self.cached();
        // The card leaves these states by itself, and another user may have moved a shared queue pair.
        let is_sending = matches!(cached.state, QpState::ReadyToSend | QpState::SendDrained);
        if let Some(refresh) = self.refresh {
            (cached.state, cached.attributes) = refresh(&self.object)?;
        } else if is_sending && !matches!(to, QpState::Reset | QpState::Error) {
            cached.state = self.object.state()?;
        }
        let from = cached.state;
        transitions::check(self.device.info(), self.service, (from, to), changes)?;
        let mut all = if to == QpState::Reset { QpAttributes::new() } else { cached.attributes };
        all.update(changes);
        self.check_places(changes, &all)?;

        self.object.modify(&Transition { from, to, changes, all: &all })?;
        cached.state = to;
        // An assignment would bring `memmove` into a small image.
        cached.attributes.copy(&all, u32::MAX);
        cached.gid = cached.gid.filter(|_| to != QpState::Reset);
        cached.psn = match to {
            QpState::Reset => Self::fresh_psn(&self.device, cached.psn),
            _ => changes.send_psn.unwrap_or(cached.psn),
        };
        for queue in queues {
            queue.set_connection(cached.psn, all.mtu);
            queue.set_state(to);
        }
        Ok(())
    }

    /// Refuses paths and partitions that the ports do not have.
    fn check_places(&self, changes: &QpAttributes, all: &QpAttributes) -> Result<()> {
        if let (Some(port), Some(index @ 1..)) = (all.port, changes.pkey_index) {
            self.device.pkey(port, index)?;
        }
        if let Some(path) = changes.path {
            if all.port.is_some_and(|port| port != path.port) {
                return Err(Error::Invalid(
                    "the path starts at another port than the queue pair's",
                ));
            }
            path.check(&self.device)?;
        }
        if let Some(alternate) = changes.alternate_path {
            alternate.path.check(&self.device)?;
            self.device.pkey(alternate.path.port, alternate.pkey_index)?;
        }
        Ok(())
    }

    /// Makes sure that the card no longer touches the queue pair's memory.
    pub fn stop(&self, queues: &[WorkQueue], shares_receives: bool) -> Result<()> {
        let state = self.cached().state;
        if shares_receives && !matches!(state, QpState::Reset | QpState::Init) {
            // A reset alone would lose a shared receive that a message was arriving in.
            stopped(self.modify(queues, QpState::Error, &QpAttributes::new()))?;
        }
        if state != QpState::Reset {
            stopped(self.modify(queues, QpState::Reset, &QpAttributes::new()))?;
        }
        queues.iter().for_each(|queue| queue.set_state(QpState::Reset));
        Ok(())
    }

    /// Destroys a queue pair that could not be stopped. It then counts as reset.
    pub fn abort(&self, queues: &[WorkQueue]) -> Result<()> {
        self.object.close()?;
        self.cached().state = QpState::Reset;
        queues.iter().for_each(|queue| queue.set_state(QpState::Reset));
        Ok(())
    }

    pub fn attach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.device.info().features.require(Features::MULTICAST)?;
        if !group.is_multicast() {
            return Err(Error::Invalid("that GID is not a multicast address"));
        }
        let mut cached = self.cached();
        match cached.groups.iter().find(|joined| joined.0 == group) {
            Some(joined) if joined.1 == lid => return Ok(()),
            Some(_) => {
                return Err(Error::Invalid("the queue pair is in that group under another LID"));
            }
            None => {}
        }
        cached.groups.push(self.device.services().private, (group, lid))?;
        cached.leave = Some(Self::detach_each);
        self.object.attach(group, lid).inspect_err(|_| {
            cached.groups.remove(|joined| joined.0 == group);
        })
    }

    pub fn is_attached(&self, group: Gid) -> bool {
        self.cached().groups.iter().any(|joined| joined.0 == group)
    }

    pub fn detach(&self, group: Gid, lid: Lid) -> Result<()> {
        let mut cached = self.cached();
        if !cached.groups.iter().any(|&joined| joined == (group, lid)) {
            return Err(Error::Invalid("the queue pair is not in that multicast group"));
        }
        stopped(self.object.detach(group, lid))?;
        cached.groups.remove(|joined| joined.0 == group);
        Ok(())
    }

    pub fn detach_all(&self) -> Result<()> {
        let leave = self.cached().leave;
        leave.map_or(Ok(()), |leave| leave(self))
    }

    fn detach_each(&self) -> Result<()> {
        loop {
            let first = self.cached().groups.first().copied();
            let Some((group, lid)) = first else { return Ok(()) };
            self.detach(group, lid)?;
        }
    }
}
