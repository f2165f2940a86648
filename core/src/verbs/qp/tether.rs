//! A connection manager's hold on a user's QP.

use super::QpCore;
use crate::backend::manager::{Tether, Tethered, reads};
use crate::backend::{Counted, Service};
use crate::types::connection::Config;
use crate::{Error, Gid, Lid, QpAttributes, QpControl, QpState, Result, Transport};

struct Hold {
    core: Counted<QpCore>,
    era: u32,
}

impl<T: Transport> QpControl<T> {
    /// Readies the QP for an attempt. An earlier attempt to connect it loses its hold.
    pub(crate) fn tether(&self, config: &Config) -> Result<Tether> {
        let core = self.lease().ok_or(Error::Invalid("an XRC receiver has no address"))?.core();
        let (device, home, state) = (self.device(), core.machine.home, core.machine.cached().state);
        let era = match (T::SERVICE, state) {
            (Service::Datagram, _) => *core.era.lock(device.clock()),
            (_, QpState::Init) => core.next_era(),
            (_, QpState::Reset) => self.init().map(|()| core.next_era())?,
            (_, state) => return Err(Error::WrongState(state)),
        };
        let has_srq = core.srq.is_some();
        let hold = device.services().private.boxed(Hold { core, era })?;
        Ok(Tether {
            // SAFETY: the coercion keeps the address.
            qp: Some(unsafe { hold.unsize::<dyn Tethered>(|pointer| pointer) }),
            qpn: self.qpn(),
            port: home.port,
            pkey_index: home.pkey_index,
            gid_index: home.gid_index,
            qkey: home.qkey,
            has_srq,
            reads: reads(config, &device.info().limits),
        })
    }
}

impl Hold {
    fn act(&self, action: impl FnOnce(&QpCore) -> Result<()>) -> Result<()> {
        let era = self.core.era.lock(self.core.pd.device().clock());
        if *era != self.era {
            return Err(Error::Invalid(
                "the queue pair has been reset, dropped or given to another attempt",
            ));
        }
        action(&self.core)
    }
}

impl Tethered for Hold {
    fn start(&self, receiving: &QpAttributes, sending: &QpAttributes) -> Result<()> {
        self.act(|core| {
            core.machine.modify(&core.queues, QpState::ReadyToReceive, receiving)?;
            core.machine.modify(&core.queues, QpState::ReadyToSend, sending)
        })
    }

    /// A card that cannot do this has failed, which the program hears of in other ways.
    fn fail(&self) {
        _ = self.act(|core| {
            let failed = core.machine.modify(&core.queues, QpState::Error, &QpAttributes::new());
            failed.map(|()| core.failed())
        });
    }

    fn is_current(&self) -> bool {
        self.core.era.try_lock().is_none_or(|era| *era == self.era)
    }

    fn attach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.act(|core| match core.machine.is_attached(group) {
            true => Err(Error::Invalid("the queue pair is already in that multicast group")),
            false => core.machine.attach(group, lid),
        })
    }

    /// A reset leaves a QP in its groups, and dropping it has left them already.
    fn detach(&self, group: Gid, lid: Lid) {
        _ = self.core.machine.detach(group, lid);
    }
}
