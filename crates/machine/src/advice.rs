//! What to do when a NIC refuses to register memory.

use std::io;

use backends::Kind;
use nix::errno::Errno;
use plan::Route;
use verbs::memlock_advice;

pub fn after_refusal(kind: Kind, route: Route, error: &io::Error) -> String {
    let unsupported = [Errno::EOPNOTSUPP, Errno::EPROTONOSUPPORT].map(|errno| Some(errno as i32));
    let module = kind.descriptor().peer_memory_module;
    memlock_advice(error).unwrap_or_else(|| match route {
        Route::Host => "ask for a smaller --size or --span, and see the kernel's log".into(),
        Route::Peermem => format!("load {module}, built against this machine's RDMA stack"),
        Route::Dmabuf if unsupported.contains(&error.raw_os_error()) => {
            "it takes Linux 5.12, rdma-core 34 and a NIC driver that imports dma-bufs".into()
        }
        Route::Dmabuf => "check that the kernel has CONFIG_PCI_P2PDMA, and see its log".into(),
    })
}
