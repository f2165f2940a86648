//! Memory windows: keys for part of a region, which a send queue gives out and takes back.

mod binding;
mod stale;

pub(in crate::verbs) use binding::BoundWindows;
use binding::WindowCore;
pub(in crate::verbs) use stale::StaleQpns;

use super::region::MrCore;
use crate::backend::Counted;
use crate::queue::Bound;
use crate::sync::Relaxed;
use crate::{Access, CloseError, Error, Pd, Quantity, Remote, Result, Rkey, WindowKind};

/// Part of a region, from [`Exposed::span`](crate::Exposed::span) or [`Mr::span`](crate::raw::Mr::span).
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub(crate) region: &'a Counted<MrCore>,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

/// A memory window, which [`Request::bind`](crate::Request::bind) puts over part of a region. It
/// keeps that region's memory from being freed.
///
/// Dropping it ends its key. A bind that has not completed yet keeps it alive until that bind has
/// been polled or its queue pair stopped. [`close`](Self::close) says so instead.
///
#[doc = crate::verbs::example!(connected)]
/// # let mut peer_pool = peer_pd.create_pool(1, 5)?;
/// let mut memory = pd.expose(4096, Access::BIND)?;
/// memory.write(100, b"hello")?;
/// let window = pd.create_window(WindowKind::Type2)?;
/// qp.post_send(Request::bind(&window, memory.span(100, 5)?, Access::REMOTE_READ))?;
/// cq.wait(timeout)?.check()?;
///
/// // The peer can read those five bytes, until the key is taken back.
/// peer_qp.post_send(Request::read(peer_pool.take()?, window.remote()))?;
/// assert_eq!(peer_cq.wait(timeout)?.success()?.data(), b"hello");
///
/// qp.post_send(Request::invalidate(window.rkey()))?;
/// cq.wait(timeout)?.check()?;
/// peer_qp.post_send(Request::read(peer_pool.take()?, window.remote()))?;
/// assert_eq!(peer_cq.wait(timeout)?.status(), Status::RemoteAccess);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Window {
    core: Counted<WindowCore>,
}

impl Pd {
    /// Creates a window that is bound to nothing.
    pub fn create_window(&self, kind: WindowKind) -> Result<Window> {
        self.device().info().features.require(kind.feature())?;
        WindowCore::new(self, kind).map(|core| Window { core })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // This ends the binds that have completed, so that none of them keeps the key alive.
        self.core.is_busy();
        self.core.leave();
    }
}

impl Window {
    /// Its type.
    pub fn kind(&self) -> WindowKind {
        self.core.kind
    }

    /// How a peer names the first byte of the bind that was posted last. Each bind has a new key.
    pub fn remote(&self) -> Remote {
        let state = self.core.state();
        Remote { address: state.address, rkey: self.rkey() }
    }

    /// Frees the window, and reports what dropping it would not. It is refused while one of its
    /// binds has not completed.
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |Self { core }| {
            if core.is_busy() {
                Err(Error::InUse("window"))
            } else {
                core.destroy(&mut core.state())
            }
        })
    }

    /// The key of the bind that was posted last.
    pub fn rkey(&self) -> Rkey {
        Rkey(self.core.rkey.load(Relaxed))
    }

    /// Has the next bind take this key, as C's programs choose it. Until then, `rkey` means nothing.
    #[doc(hidden)]
    pub fn choose_next_key(&mut self, Rkey(key): Rkey) -> Result<()> {
        let index = self.rkey().0 & !0xff;
        self.core.rkey.store(index | key.wrapping_sub(1) & 0xff, Relaxed);
        let foreign = Error::Invalid("a bind can change only the low byte of its window's key");
        if key & !0xff == index { Ok(()) } else { Err(foreign) }
    }

    /// Only the low byte of a key is its user's to choose.
    pub(crate) fn next_rkey(&self) -> Rkey {
        let Rkey(key) = self.rkey();
        Rkey(key & !0xff | key.wrapping_add(1) & 0xff)
    }
}

/// A request that puts a window over part of a region.
#[derive(Clone, Copy)]
pub(in crate::verbs) struct Bind<'a> {
    pub window: &'a Window,
    pub region: &'a Counted<MrCore>,
    pub access: Access,
    pub to: Bound,
}

impl Bind<'_> {
    /// Refuses a bind that a queue pair of the domain with that identity cannot run.
    pub(crate) fn check(&self, pd: usize) -> Result<()> {
        let rights = match self.window.kind() {
            WindowKind::Type1 => Access::REMOTE,
            WindowKind::Type2 => Access::REMOTE | Access::ZERO_BASED,
        };
        let region = self.region.spec.access;
        let fault = if self.window.core.pd.identity() != pd || self.region.pd.identity() != pd {
            "the window, the region and the queue pair must share a protection domain"
        } else if !rights.contains(self.access) {
            "a window can have only remote rights, and only one of type 2 can be zero-based"
        } else if !region.contains(Access::BIND) {
            "the region lacks the right `BIND`"
        } else if self.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
            && !region.contains(Access::LOCAL_WRITE)
        {
            "a window that peers may write needs a region with `LOCAL_WRITE`"
        } else {
            let most = self.region.pd.device().info().family.window_bytes();
            return Quantity::WindowBytes.at_most(self.to.len, most);
        };
        Err(Error::Invalid(fault))
    }

    /// Takes note that the bind has been posted.
    pub(crate) fn commit(&self) {
        let mut state = self.window.core.state();
        state.address = if self.access.contains(Access::ZERO_BASED) { 0 } else { self.to.address };
        self.window.core.rkey.store(self.to.rkey.0, Relaxed);
    }
}
