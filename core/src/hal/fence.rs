//! A memory fence that one CPU runs for all, so that the others need none.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::compiler_fence;

/// A way to make every CPU that runs this program pass a full memory fence, such as Linux's
/// `membarrier`.
///
/// A thread that drops a queue pair takes its CQEs out of a ring that another thread may be polling.
/// With this, the dropping thread pays for keeping the two apart. Without it, each poll runs a fence.
#[derive(Clone, Copy, Debug)]
pub struct CpuFence(fn() -> bool);

impl CpuFence {
    /// The fence that `run` carries out. It returns false if it could not.
    ///
    /// # Safety
    ///
    /// When `run` returns true, every other thread of the program has passed a sequentially
    /// consistent fence since the call began, or has not run since then.
    pub const unsafe fn new(run: fn() -> bool) -> Self {
        Self(run)
    }

    /// The fence of a system with one CPU, which has nothing to do.
    ///
    /// # Safety
    ///
    /// Only one CPU ever uses the device.
    pub const unsafe fn one_cpu() -> Self {
        Self(|| true)
    }

    pub(crate) fn run(self) -> bool {
        compiler_fence(SeqCst);
        let has_run = (self.0)();
        compiler_fence(SeqCst);
        has_run
    }
}
