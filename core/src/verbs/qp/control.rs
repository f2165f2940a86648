//! The handle that moves a queue pair through its states.

use core::marker::PhantomData;

use super::{Lease, QpStateMachine};
use crate::backend::Private;
use crate::queue::WorkQueue;
use crate::{
    Datagram, Device, Error, Gid, Lid, QpAttributes, QpState, Qpn, Reliable, Result, Transport,
};

#[derive(Debug)]
pub(in crate::verbs) enum Holder {
    Queues(Lease),
    /// The receiving end of XRC has no queues.
    Bare(Private<QpStateMachine>),
}

/// Connects, modifies and queries a queue pair, while other threads may be posting to its halves.
/// A [`QueuePair`](crate::QueuePair) dereferences to one.
#[derive(Debug)]
pub struct QpControl<T: Transport = Reliable> {
    holder: Holder,
    transport: PhantomData<T>,
}

impl<T: Transport> QpControl<T> {
    pub(in crate::verbs) fn new(holder: Holder) -> Self {
        Self { holder, transport: PhantomData }
    }

    pub(super) fn lease(&self) -> Option<&Lease> {
        match &self.holder {
            Holder::Queues(lease) => Some(lease),
            Holder::Bare(_) => None,
        }
    }

    pub(in crate::verbs) fn machine(&self) -> &QpStateMachine {
        match &self.holder {
            Holder::Queues(lease) => &lease.machine,
            Holder::Bare(machine) => machine,
        }
    }

    fn queues(&self) -> &[WorkQueue] {
        self.lease().map_or(&[], |lease| &lease.queues)
    }

    /// The queue pair's number.
    pub fn qpn(&self) -> Qpn {
        self.machine().qpn()
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.machine().device
    }

    /// Asks the card for the state.
    pub fn state(&self) -> Result<QpState> {
        self.machine().object.state().inspect(|&state| self.found_in(state))
    }

    /// Asks the card for the state and the attributes.
    pub fn query(&self) -> Result<(QpState, QpAttributes)> {
        self.machine().query().inspect(|&(state, _)| self.found_in(state))
    }

    fn found_in(&self, state: QpState) {
        if let Some(lease) = self.lease().filter(|_| state == QpState::Error) {
            lease.failed();
        }
    }

    /// Takes one step of the state machine. An error names the attribute that is missing or wrong.
    ///
    /// A queue pair that has queues is reset by [`QueuePair::reset`](crate::QueuePair::reset).
    pub fn modify(&self, to: QpState, changes: &QpAttributes) -> Result<()> {
        if to == QpState::Reset && self.lease().is_some() {
            return Err(Error::Invalid("a reset must empty the queues: use `QueuePair::reset`"));
        }
        self.machine().modify(self.queues(), to, changes).map(|()| self.found_in(to))
    }

    /// Takes a queue pair that has been reset to the state that it was created in, where it takes
    /// receives.
    pub fn init(&self) -> Result<()> {
        self.machine().init(self.queues())
    }
}

impl QpControl<Datagram> {
    /// Makes the queue pair ready to send and receive.
    pub fn activate(&self) -> Result<()> {
        self.activate_with(&QpAttributes::new())
    }

    /// Does as [`activate`](Self::activate), but with the attributes in `chosen`.
    pub fn activate_with(&self, chosen: &QpAttributes) -> Result<()> {
        self.start(&mut QpAttributes::new(), chosen)
    }

    /// Receives what is sent to a multicast group. Joining twice changes nothing. The subnet's
    /// switches must forward the group here, which is the subnet manager's task.
    pub fn attach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.machine().attach(group, lid)
    }

    /// Leaves a multicast group. Dropping or closing the queue pair leaves them all.
    pub fn detach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.machine().detach(group, lid)
    }
}
