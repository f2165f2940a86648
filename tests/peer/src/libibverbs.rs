//! The C side: libibverbs, through `c/verbs.c`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use bareverbs::backend::Service;

use crate::cost::BURST;

/// The most entries in a request's list.
pub const SGES: usize = 32;

/// `enum ibv_wr_opcode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub enum Verb {
    #[default]
    Write,
    WriteImmediate,
    Send,
    SendImmediate,
    Read,
    CompareSwap,
    FetchAdd,
    Invalidate,
    Bind,
    SendInvalidate,
}

/// Which of libibverbs' calls a burst makes.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Way {
    /// `ibv_post_send` and `ibv_poll_cq`.
    Classic,
    /// `ibv_wr_*` and `ibv_start_poll`, reading only a completion's identifier and status.
    Extended,
    /// The same, in a thread domain and on a CQ for one thread, so that nothing is locked.
    Unlocked,
}

/// `struct ibv_sge`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub lkey: u32,
}

/// A send or a receive, which either stack can post.
#[derive(Clone, Debug, Default)]
#[repr(C)]
pub struct Work {
    pub id: u64,
    /// The remote address, or a bind's offset in its region.
    pub remote: u64,
    pub compare_add: u64,
    /// Also a bind's length.
    pub swap: u64,
    pub verb: Verb,
    pub flags: u32,
    pub immediate: u32,
    /// Also a datagram's Q_Key.
    pub rkey: u32,
    /// The index of the address handle or the window.
    pub object: u32,
    /// A datagram's queue pair, or an XRC request's shared queue.
    pub number: u32,
    pub access: u32,
    pub count: u32,
    pub sges: [Sge; SGES],
}

impl Work {
    pub const FENCED: u32 = 1;
    pub const SIGNALED: u32 = 1 << 1;
    pub const SOLICITED: u32 = 1 << 2;
    pub const INLINE: u32 = 1 << 3;

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    pub fn list(&self) -> &[Sge] {
        &self.sges[..self.count as usize]
    }

    pub fn bytes(&self) -> u32 {
        self.list().iter().map(|sge| sge.len).sum()
    }
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Route {
    pub gid: [u8; 16],
    pub flow_label: u32,
    pub lid: u16,
    pub port: u8,
    pub service_level: u8,
    pub path_bits: u8,
    pub rate: u8,
    pub routed: bool,
    pub gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Sizes {
    pub send_depth: u32,
    pub recv_depth: u32,
    pub send_sges: u32,
    pub recv_sges: u32,
    pub inline_bytes: u32,
}

/// `struct ibv_wc`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Wc {
    pub id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_code: u32,
    pub bytes: u32,
    pub word: u32,
    pub qpn: u32,
    pub source_qpn: u32,
    pub flags: u32,
    pub pkey_index: u16,
    pub lid: u16,
    pub service_level: u8,
    pub path_bits: u8,
}

impl Wc {
    pub const ROUTED: u32 = 1;
    pub const IMMEDIATE: u32 = 1 << 1;
    pub const INVALIDATED: u32 = 1 << 3;
}

type Handle = *mut c_void;

macro_rules! calls {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        struct Calls {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: libloading::Library,
        }

        /// Loads the library. The stand-in kernel has started, because libibverbs looks only once.
        pub fn load(path: &Path) -> Result<()> {
            // SAFETY: the library is ours, and these are the signatures in its source.
            let calls = unsafe {
                let library = libloading::Library::new(path)?;
                Calls { $($name: *library.get(concat!("peer_", stringify!($name)).as_bytes())?,)* _library: library }
            };
            CALLS.get_or_init(|| calls);
            Ok(())
        }
    };
}

calls! {
    open(*const c_char, Way, c_int, *mut u8, usize) -> Handle;
    create_srq(Handle, c_int, c_int, u32, u32) -> c_int;
    create_qp(Handle, c_int, c_int, c_int, &mut Sizes) -> c_int;
    restart(Handle, c_int, u32) -> c_int;
    create_address(Handle, c_int, &Route) -> c_int;
    create_window(Handle, c_int, c_int) -> c_int;
    post_sends(Handle, c_int, *const Work, c_int) -> c_int;
    post_receives(Handle, c_int, c_int, *const Work, c_int) -> c_int;
    poll(Handle, c_int, *mut Wc) -> c_int;
    arm(Handle, c_int) -> c_int;
    resize(Handle, c_int) -> c_int;
    take_event(Handle) -> c_int;
    burst_sends(Handle, &Work, c_int) -> c_int;
    burst_receives(Handle, &Work) -> c_int;
    burst_shared(Handle, &Work) -> c_int;
    burst_successes(Handle) -> c_int;
    burst_polls(Handle, c_int, *mut Wc) -> c_int;
    burst_idle(Handle, *mut Wc) -> c_int;
}

static CALLS: OnceLock<Calls> = OnceLock::new();

/// A context with one domain, one region and one completion queue. Its other objects go by index.
pub struct Peer {
    calls: &'static Calls,
    handle: Handle,
}

/// Makes a call on the context.
macro_rules! call {
    ($peer:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: the context is open, indices are those of its objects, every pointer comes with
        // its true length, and no card runs what is posted.
        unsafe { ($peer.calls.$name)($peer.handle, $($argument),*) }
    };
}

fn check(status: c_int, what: &str) -> Result<()> {
    ensure!(status == 0, "libibverbs cannot {what}: {}", std::io::Error::last_os_error());
    Ok(())
}

impl Peer {
    pub fn open(name: &str, way: Way, capacity: u32, memory: NonNull<[u8]>) -> Result<Self> {
        let (calls, name) =
            (CALLS.get().context("the library is not loaded")?, CString::new(name)?);
        // SAFETY: the name is terminated, and the memory is only named to the stand-in kernel.
        let handle = unsafe {
            (calls.open)(name.as_ptr(), way, capacity as _, memory.as_ptr().cast(), memory.len())
        };
        check(handle.is_null().into(), "open the device").map(|()| Self { calls, handle })
    }

    pub fn create_srq(&self, index: usize, xrc: bool, depth: u32, sges: u32) -> Result<()> {
        check(call!(self.create_srq(index as _, xrc.into(), depth, sges)), "create a shared queue")
    }

    /// Returns the sizes that it really has.
    pub fn create_qp(
        &self,
        index: usize,
        service: Service,
        srq: Option<usize>,
        mut sizes: Sizes,
    ) -> Result<Sizes> {
        let kind = crate::kernel::qp_type(service).into();
        let status =
            call!(self.create_qp(index as _, kind, srq.map_or(-1, |srq| srq as _), &mut sizes));
        check(status, "create a queue pair").map(|()| sizes)
    }

    /// Takes a queue pair through reset to ready-to-send.
    pub fn restart(&self, qp: usize, psn: u32) -> Result<()> {
        check(call!(self.restart(qp as _, psn)), "modify a queue pair")
    }

    pub fn create_address(&self, index: usize, route: &Route) -> Result<()> {
        check(call!(self.create_address(index as _, route)), "create an address handle")
    }

    pub fn create_window(&self, index: usize, kind: u8) -> Result<()> {
        check(call!(self.create_window(index as _, kind.into())), "create a window")
    }

    /// Returns how many were accepted.
    pub fn post_sends(&self, qp: usize, works: &[Work]) -> usize {
        call!(self.post_sends(qp as _, works.as_ptr(), works.len() as _)) as usize
    }

    /// Returns how many were accepted.
    pub fn post_receives(&self, queue: usize, shared: bool, works: &[Work]) -> usize {
        call!(self.post_receives(queue as _, shared.into(), works.as_ptr(), works.len() as _))
            as usize
    }

    pub fn poll(&self, limit: usize) -> Result<Vec<Wc>> {
        let mut found = vec![Wc::default(); limit];
        let count = call!(self.poll(limit as _, found.as_mut_ptr()));
        found.truncate(count.try_into().context("libibverbs cannot poll")?);
        Ok(found)
    }

    pub fn arm(&self, solicited: bool) -> Result<()> {
        check(call!(self.arm(solicited.into())), "arm")
    }

    pub fn resize(&self, capacity: u32) -> Result<()> {
        check(call!(self.resize(capacity as _)), "resize")
    }

    pub fn take_event(&self) -> Result<()> {
        check(call!(self.take_event()), "take an event")
    }

    /// Posts a burst of sends, `batch` to a call, and returns how many.
    pub fn burst_sends(&self, work: &Work, batch: usize) -> usize {
        call!(self.burst_sends(work, batch as _)) as usize
    }

    pub fn burst_receives(&self, work: &Work) -> usize {
        call!(self.burst_receives(work)) as usize
    }

    /// Posts a burst of receives to the first SRQ, 16 to a call, and returns how many.
    pub fn burst_shared(&self, work: &Work) -> usize {
        call!(self.burst_shared(work)) as usize
    }

    /// Polls a burst, one to a call, and returns how many succeeded.
    pub fn burst_successes(&self) -> usize {
        call!(self.burst_successes()) as usize
    }

    /// Polls a burst, `limit` to a call, and returns how many came. `limit` divides the burst.
    pub fn burst_polls(&self, limit: usize, into: &mut [Wc; BURST]) -> usize {
        call!(self.burst_polls(limit as _, into.as_mut_ptr())) as usize
    }

    /// Polls a burst's number of times, and returns how many completions came.
    pub fn burst_idle(&self, into: &mut [Wc; BURST]) -> usize {
        call!(self.burst_idle(into.as_mut_ptr())) as usize
    }
}
