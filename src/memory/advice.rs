//! What to do when a NIC refuses to register memory, or damages what it moves there.

use std::io;

use backends::Kind;
use nix::errno::Errno;

use crate::plan::Route;
use crate::verbs::memlock_advice;

pub fn after_refusal(kind: Kind, route: Route, error: &io::Error) -> String {
    let unsupported = [Errno::EOPNOTSUPP, Errno::EPROTONOSUPPORT].map(|errno| Some(errno as i32));
    let module = match kind {
        Kind::Cuda => "nvidia-peermem",
        Kind::Mlu => "cambricon-peermem",
        _ => "AMD's amdgpu-dkms (on Hygon, hycu)",
    };
    memlock_advice(error).unwrap_or_else(|| match route {
        Route::Host => "ask for a smaller --size or --span, and see the kernel's log".into(),
        Route::Peermem => format!("load {module}, built against this machine's RDMA stack"),
        Route::Dmabuf if unsupported.contains(&error.raw_os_error()) => {
            "it takes Linux 5.12, rdma-core 34 and a NIC driver that imports dma-bufs".into()
        }
        Route::Dmabuf => "check that the kernel has CONFIG_PCI_P2PDMA, and see its log".into(),
    })
}

pub fn after_damage(kind: Kind) -> &'static str {
    match kind {
        // The older peer client of the MLU370 folds every address into a window of 64 MiB.
        Kind::Mlu => {
            "try `--pool peerable`, or load cambricon-peermem; if the damage stays, do not use this card with this NIC"
        }
        _ => "do not use this GPU with this NIC; see the `acs` and `iommu` checks",
    }
}
