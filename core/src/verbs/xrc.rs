//! XRC domains, and the receiving ends of XRC connections.

use core::ops::Deref;

use super::qp::{Holder, QpStateMachine};
use crate::backend::{AnyQp, Counted, Id, Object, Owned, Service};
use crate::{CloseError, Device, Error, Features, QpConfig, QpControl, Qpn, Result, Xrc};

struct Core {
    object: Owned<dyn Object>,
    device: Device,
}

/// Joins XRC receivers to the shared receive queues that they may deliver to. Clones share it.
///
#[doc = crate::verbs::example!(domains)]
/// let domain = device.create_xrc_domain()?;
/// let receiver = domain.create_receiver(QpConfig::xrc())?;
/// let mut srq = pd.create_xrc_srq(&domain, &cq, 8)?;
/// srq.post(0, pd.create_pool(1, 64)?.take()?)?;
///
/// // On the peer, one sender reaches every shared queue of the domain, by its number.
/// let mut sender = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::xrc().inline_bytes(8))?;
/// receiver.connect(&sender.endpoint()?)?;
/// sender.connect(&receiver.endpoint()?)?;
/// sender.post_send(Request::send(b"hello").via(srq.number()))?;
///
/// assert_eq!(cq.wait(timeout)?.success()?.data(), b"hello");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct XrcDomain(Counted<Core>);

impl Device {
    /// Creates an XRC domain.
    pub fn create_xrc_domain(&self) -> Result<XrcDomain> {
        self.open_xrc_domain(None)
    }

    /// Creates an XRC domain, or joins the one that the open file `shared` stands for.
    #[doc(hidden)]
    pub fn open_xrc_domain(&self, shared: Option<i32>) -> Result<XrcDomain> {
        self.info().features.require(Features::XRC)?;
        let object = self.control().open_xrc_domain(shared)?;
        let core = Core { object, device: self.clone() };
        self.services().private.counted(core).map(XrcDomain)
    }
}

impl XrcDomain {
    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Creates the receiving end of a connection, ready to connect. The sizes in `config` are unused.
    pub fn create_receiver(&self, config: QpConfig<Xrc>) -> Result<XrcReceiver> {
        let receiver = self.receiver(None, config)?;
        if config.starts_in_reset { Ok(receiver) } else { receiver.init().map(|()| receiver) }
    }

    /// Takes a share of a receiver that another user of this domain created.
    pub fn open_receiver(&self, qpn: Qpn) -> Result<XrcReceiver> {
        self.receiver(Some(qpn), QpConfig::xrc())
    }

    fn receiver(&self, existing: Option<Qpn>, config: QpConfig<Xrc>) -> Result<XrcReceiver> {
        let device = self.device();
        let object = device.control().open_xrc_receiver(self.id(), existing)?;
        let mut home = config.home;
        if existing.is_some() {
            home.port = object.query()?.1.port.filter(|&port| port != 0).unwrap_or(home.port);
        }
        let mut machine =
            QpStateMachine::new(device, AnyQp::Foreign(object), Service::XrcReceive, home);
        machine.refresh = Some(AnyQp::query);
        let machine = device.services().private.boxed(machine)?;
        Ok(XrcReceiver { control: QpControl::new(Holder::Bare(machine)), _domain: self.clone() })
    }

    /// Leaves the domain, and reports what dropping it would not. Nothing here may still use it.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            Counted::get_mut(&mut this.0).ok_or(Error::InUse("XRC domain"))?.object.close()
        })
    }

    pub(super) fn id(&self) -> Id {
        self.0.object.id()
    }
}

/// A share of the receiving end of an XRC connection, which lives until its last share is dropped.
/// It has no queues. [`QpControl`], which it dereferences to, connects it.
#[derive(Debug)]
pub struct XrcReceiver {
    control: QpControl<Xrc>,
    _domain: XrcDomain,
}

impl XrcReceiver {
    /// Gives up this share, and reports what dropping it would not.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| this.machine().object.close())
    }
}

impl Deref for XrcReceiver {
    type Target = QpControl<Xrc>;

    fn deref(&self) -> &QpControl<Xrc> {
        &self.control
    }
}
