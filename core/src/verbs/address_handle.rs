//! The handle that datagrams are sent through.

use crate::backend::{AddressVector, Object, Owned};
use crate::driver::lean::in_full;
use crate::{CloseError, Path, Pd, Qpn, Result};

/// A path in the form that the card wants in each datagram.
///
/// Keep it until the sends that use it have completed: some cards look it up only then.
///
#[doc = crate::verbs::example!(domains)]
/// const QKEY: u32 = 0x1234;
/// # let mut peer_qp = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::datagram(QKEY))?;
/// # peer_qp.post_recv(0, peer_pd.create_pool(1, 64)?.take()?)?;
/// # peer_qp.activate()?;
/// let mut qp = pd.create_qp(&cq, &cq, QpConfig::datagram(QKEY).inline_bytes(8))?;
/// qp.activate()?;
///
/// let endpoint = peer_qp.endpoint()?;
/// let address = pd.create_address(&qp.path_to(&endpoint)?)?;
/// qp.post_send(Request::datagram(b"hello", address.to(endpoint.qpn, QKEY)))?;
/// cq.wait(timeout)?.check()?;
///
/// let received = peer_cq.wait(timeout)?.success()?;
/// assert_eq!((received.data(), received.source().qpn), (&b"hello"[..], qp.qpn()));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct AddressHandle {
    object: Option<Owned<dyn Object>>,
    pub(crate) vector: AddressVector,
    pub(crate) pd: Pd,
}

impl Pd {
    /// Prepares a path for this domain's datagram queue pairs.
    pub fn create_address(&self, path: &Path) -> Result<AddressHandle> {
        path.check(self.device())?;
        let new =
            in_full!(Control, self.device().control(), it => it.create_address(self.id(), path))?;
        Ok(AddressHandle { object: new.object, vector: new.vector, pd: self.clone() })
    }
}

impl AddressHandle {
    /// The queue pair at the far end, which takes datagrams that carry `qkey`.
    #[inline]
    pub fn to(&self, qpn: Qpn, qkey: u32) -> Destination<'_> {
        Destination { address: self, qpn, qkey }
    }

    /// Every queue pair in the multicast group at the far end.
    #[inline]
    pub fn to_group(&self, qkey: u32) -> Destination<'_> {
        self.to(Qpn(0xff_ffff), qkey)
    }

    /// Destroys the handle, and reports what dropping it would not.
    #[allow(clippy::result_large_err, reason = "the handle comes back")]
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| this.object.as_ref().map_or(Ok(()), Owned::close))
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    pub(crate) address: &'a AddressHandle,
    pub(crate) qpn: Qpn,
    pub(crate) qkey: u32,
}
