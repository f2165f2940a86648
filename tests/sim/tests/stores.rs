//! The stores that the compiler makes of a BlueFlame push, which only a real card gets: a software
//! card gets calls. The window here is memory that traps, and each store is single-stepped.
//! `cargo xtask soak` runs this optimised, where a copy could be merged or reordered.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::alloc::GlobalAlloc;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bareverbs::hal::{Clock, DmaAlloc, Mmio, PciConfig, Platform};
use bareverbs::{Device, Profile, QpConfig, Request};
use bareverbs_model::{Fabric, Host, Model};

const DOORBELL_BAR: u8 = 2;
const PAGE: usize = 4096;
const TRAP_FLAG: i64 = 1 << 8;
/// What the page holds before each store. No store here ends with it.
const UNTOUCHED: u8 = 0xc3;

/// Each store's address, and the end of what it changed.
static STORES: [[AtomicUsize; 2]; 256] = [const { [const { AtomicUsize::new(0) }; 2] }; _];
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Opens the page for one instruction on a fault, and closes it again on the trap after that.
unsafe extern "C" fn step(signal: i32, info: *mut libc::siginfo_t, context: *mut c_void) {
    let [start, end] = &STORES[COUNT.load(SeqCst)];
    // SAFETY: the kernel gives both pointers, and only the window faults.
    unsafe {
        (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs[libc::REG_EFL as usize] ^=
            TRAP_FLAG;
        if signal == libc::SIGSEGV {
            start.store((*info).si_addr().addr(), SeqCst);
        }
        let page = ptr::with_exposed_provenance_mut::<[u8; PAGE]>(start.load(SeqCst) & !(PAGE - 1));
        if signal == libc::SIGSEGV {
            libc::mprotect(page.cast(), PAGE, libc::PROT_READ | libc::PROT_WRITE);
            return (*page).fill(UNTOUCHED);
        }
        let last = (*page).iter().rposition(|&byte| byte != UNTOUCHED);
        end.store(page.addr() + last.map_or(0, |last| last + 1), SeqCst);
        libc::mprotect(page.cast(), PAGE, libc::PROT_NONE);
    }
    COUNT.fetch_add(1, SeqCst);
}

/// A host whose doorbells can be reached by plain stores, which no card hears.
struct Trapping {
    host: Host,
    window: usize,
}

impl Trapping {
    fn new(host: Host) -> Self {
        let (size, flags) =
            (host.bar(DOORBELL_BAR).unwrap().size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and this program has no other test that the handlers could meet.
        let window = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (step as *const () as usize, libc::SA_SIGINFO);
            for signal in [libc::SIGSEGV, libc::SIGTRAP] {
                assert_eq!(libc::sigaction(signal, &action, ptr::null_mut()), 0);
            }
            libc::mmap(ptr::null_mut(), size, libc::PROT_NONE, flags, -1, 0)
        };
        assert_ne!(window, libc::MAP_FAILED);
        Self { host, window: window.expose_provenance() }
    }

    fn doorbells(&self) -> &dyn Mmio {
        self.host.bar(DOORBELL_BAR).unwrap()
    }
}

// SAFETY: every call goes on to the host.
unsafe impl Platform for Trapping {
    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        if index == DOORBELL_BAR { Some(self) } else { self.host.bar(index) }
    }

    fn config(&self) -> &dyn PciConfig {
        &self.host
    }

    fn dma(&self) -> &dyn DmaAlloc {
        &self.host
    }

    fn clock(&self) -> &dyn Clock {
        &self.host
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        self.host.private()
    }
}

// SAFETY: calls go on to the card, and the window is as large as its BAR and is never unmapped.
unsafe impl Mmio for Trapping {
    fn size(&self) -> usize {
        self.doorbells().size()
    }

    fn direct(&self) -> Option<NonNull<u8>> {
        NonNull::new(ptr::with_exposed_provenance_mut(self.window))
    }

    fn combine_writes(&self, _: Range<usize>) -> bool {
        true
    }

    fn read32(&self, offset: usize) -> u32 {
        self.doorbells().read32(offset)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.doorbells().write32(offset, value) }
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.doorbells().write64(offset, value) }
    }
}

#[test]
fn a_push_is_ascending_stores_of_one_width_that_cover_whole_blocks_once() -> bareverbs::Result<()> {
    let host = Fabric::new().add(Model::Mlx4).unwrap().host().unwrap();
    let device = Device::open_with(Trapping::new(host), &Profile::small())?;
    device.wait_until_active(1, Duration::from_secs(5))?;
    let (pd, cq) = (device.create_pd()?, device.create_cq(32)?);
    let mut qp =
        pd.create_qp(&cq, &cq, QpConfig::reliable().inline_bytes(200).low_latency(true))?;
    qp.connect(&qp.endpoint()?)?;
    for (len, pushed) in [(8, 64), (90, 128), (200, 256)] {
        COUNT.store(0, SeqCst);
        qp.post_send(Request::send(&[1; 200][..len]))?;
        let seen =
            STORES[..COUNT.load(SeqCst)].iter().map(|it| it[0].load(SeqCst)..it[1].load(SeqCst));
        let seen = Vec::from_iter(seen);
        let (first, width) = (seen[0].start, seen[0].len());
        let expected = (first..first + pushed).step_by(width).map(|start| start..start + width);
        assert!(width >= 8 && first % 64 == 0 && seen == Vec::from_iter(expected), "{seen:x?}");
    }
    Ok(())
}
