//! The barriers between the CPU and a NIC, instruction for instruction those of rdma-core's util/udma_barrier.h.
//! Rust's own fences order accesses among CPUs only.

use std::arch::asm;

macro_rules! barriers {
    ($($(#[$about:meta])* $name:ident: x86_64 $x86:literal, aarch64 $arm:literal;)+) => {$(
        $(#[$about])*
        #[inline(always)]
        pub fn $name() {
            // SAFETY: a barrier changes no register and no memory.
            #[cfg(target_arch = "x86_64")]
            unsafe { asm!($x86, options(nostack, preserves_flags)) };
            // SAFETY: as above.
            #[cfg(target_arch = "aarch64")]
            unsafe { asm!($arm, options(nostack, preserves_flags)) };
        }
    )+};
}

barriers! {
    /// `udma_to_device_barrier`: the NIC sees earlier stores to memory before later ones.
    to_device: x86_64 "", aarch64 "dmb oshst";
    /// `udma_from_device_barrier`: later loads see all that the NIC wrote before what earlier ones saw.
    from_device: x86_64 "lfence", aarch64 "dmb oshld";
    /// `mmio_wc_start` and `mmio_flush_writes`: earlier stores have left the CPU, even those that combine.
    flush_writes: x86_64 "sfence", aarch64 "dsb st";
}

/// Whether this CPU's barriers are known here.
pub const ARE_KNOWN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
