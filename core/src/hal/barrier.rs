//! Device barriers, named for their purpose.
//!
//! Rust's atomic fences order CPUs among themselves, which on Arm and RISC-V is weaker than what
//! a device needs. These match the kernel's `dma_wmb`, `dma_rmb` and `wmb`.

/// Declares a barrier by its instruction on each architecture. An empty instruction only stops
/// the compiler from moving memory accesses across it.
macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident: x86 $x86:literal, aarch64 $a64:literal, arm $arm:literal,
     riscv $riscv:literal, powerpc $ppc:literal) => {
        $(#[$doc])*
        #[inline]
        pub fn $name() {
            cfg_select! {
                any(target_arch = "x86_64", target_arch = "x86") => { barrier!(@run $x86) }
                target_arch = "aarch64" => { barrier!(@run $a64) }
                target_arch = "arm" => { barrier!(@run $arm) }
                any(target_arch = "riscv64", target_arch = "riscv32") => { barrier!(@run $riscv) }
                any(target_arch = "powerpc64", target_arch = "powerpc") => { barrier!(@run $ppc) }
                _ => { core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst) }
            }
        }
    };
    (@run $instruction:literal) => {
        // SAFETY: a barrier changes no register and no memory.
        unsafe { core::arch::asm!($instruction, options(nostack, preserves_flags)) }
    };
}

barrier! {
    /// Makes earlier writes to DMA memory visible to the card before later writes, to memory or
    /// to a register, that hand it over.
    before_handover: x86 "", aarch64 "dmb oshst", arm "dmb sy", riscv "fence ow, ow", powerpc "sync"
}

barrier! {
    /// Keeps later accesses to DMA memory from happening before the read that showed that the
    /// card had finished with it.
    after_ownership: x86 "", aarch64 "dmb oshld", arm "dmb sy", riscv "fence ir, iorw", powerpc "lwsync"
}

barrier! {
    /// Finishes earlier reads of DMA memory before a later write lets the card overwrite it.
    before_release: x86 "", aarch64 "dmb osh", arm "dmb sy", riscv "fence rw, ow", powerpc "lwsync"
}

barrier! {
    /// Orders writes to a write-combining window against all other writes, and pushes them out.
    flush_combined: x86 "sfence", aarch64 "dsb st", arm "dsb sy", riscv "fence ow, ow", powerpc "sync"
}
