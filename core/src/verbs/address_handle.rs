//! The handle that datagrams are sent through.

use core::mem::{self, ManuallyDrop};
use core::ptr::NonNull;

use crate::backend::{Counted, Object, Owned};
use crate::queue::{Action, Address, Hold};
use crate::{CloseError, Path, Pd, Qpn, Result};

/// A handle that a card or a kernel keeps, and looks up when it sends.
#[derive(Debug)]
struct Kept {
    object: Owned<dyn Object>,
    _pd: Pd,
}

unsafe fn end(kept: NonNull<()>, _succeeded: bool) {
    // SAFETY: the hold had a count of its own.
    drop(ManuallyDrop::into_inner(unsafe { Counted::<Kept>::from_raw(kept.cast()) }));
}

/// A path in the form that the card wants in each datagram.
///
/// It may be dropped at any time. The datagrams that have been posted with it keep it alive until
/// they have completed and been polled, since some cards look it up only when they send.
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
    kept: Option<Counted<Kept>>,
    address: Address,
    _pd: Pd,
}

impl Pd {
    /// Prepares a path for this domain's datagram queue pairs.
    pub fn create_address(&self, path: &Path) -> Result<AddressHandle> {
        path.check(self.device())?;
        let new = self.device().control().create_address(self.id(), path)?;
        let private = self.device().services().private;
        let kept = new.object.map(|object| private.counted(Kept { object, _pd: self.clone() }));
        let kept = kept.transpose()?;
        // SAFETY: each copy that is ended has a count, which any thread may give up.
        let hold =
            kept.as_ref().map(|kept| unsafe { Hold::new(Counted::as_raw(kept).cast(), end) });
        let address = Address { vector: new.vector, pd: self.identity(), hold };
        Ok(AddressHandle { kept, address, _pd: self.clone() })
    }
}

impl AddressHandle {
    /// The queue pair at the far end, which takes datagrams that carry `qkey`.
    #[inline]
    pub fn to(&self, qpn: Qpn, qkey: u32) -> Destination<'_> {
        Destination { address: &self.address, qpn, qkey }
    }

    /// Every queue pair in the multicast group at the far end.
    #[inline]
    pub fn to_group(&self, qkey: u32) -> Destination<'_> {
        self.to(Qpn(0xff_ffff), qkey)
    }

    /// Destroys the handle, and reports what dropping it would not. If datagrams still use it, the
    /// last of them destroys it instead.
    #[allow(clippy::result_large_err, reason = "the handle comes back")]
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            this.kept.as_mut().and_then(Counted::get_mut).map_or(Ok(()), |kept| kept.object.close())
        })
    }

    /// What a datagram needs to keep the handle alive, unless its WQE has the whole address.
    #[inline]
    pub(crate) fn hold(address: &Address) -> Option<Hold> {
        let hold = address.hold?;
        // SAFETY: the address lies in a handle, which has a count. This copy gets one of its own.
        mem::forget(Counted::clone(&*unsafe { Counted::<Kept>::from_raw(hold.object.cast()) }));
        Some(hold)
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    address: &'a Address,
    qpn: Qpn,
    qkey: u32,
}

impl<'a> Destination<'a> {
    #[inline]
    pub(super) fn action(self, immediate: Option<u32>) -> Action<'a> {
        Action::Datagram { immediate, qpn: self.qpn, qkey: self.qkey, to: self.address }
    }
}
