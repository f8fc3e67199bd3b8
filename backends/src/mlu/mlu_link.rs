//! A card's MLU-Link ports, from the part of cndev.h that tells them.

use std::ffi::{CString, c_char, c_int};
use std::sync::LazyLock;

use crate::LinkPorts;
use crate::vendor::library::{Search, entry_points};

static SEARCH: Search = Search {
    variable: "RDMA_GPU_BENCH_CNDEV_LIBRARY",
    names: &["libcndev.so"],
    homes: &[("NEUWARE_HOME", "lib64")],
    folders: &["/usr/local/neuware/lib64"],
    package: "Cambricon's driver",
    landmark: "cndevInit",
};

const CNDEV_VERSION_5: c_int = 5;
const ENABLED: u32 = 1;

/// `cndevMLULinkStatus_t`, with room for the fields that later versions add.
#[derive(Default)]
#[repr(C)]
pub struct Status {
    version: c_int,
    is_active: u32,
    serdes_state: u32,
    later: [u32; 16],
}

entry_points! {
    required {
        cndevInit(c_int) -> u32;
        cndevGetDeviceHandleByPciBusId(*const c_char, *mut c_int) -> u32;
        cndevGetMLULinkPortNumber(c_int) -> c_int;
        cndevGetMLULinkStatus(*mut Status, c_int, c_int) -> u32;
    }
    optional {}
}

static CNDEV: LazyLock<Option<Api>> = LazyLock::new(|| {
    // SAFETY: it has no preconditions.
    SEARCH.load().and_then(Api::of).ok().filter(|api| unsafe { (api.cndevInit)(0) } == 0)
});

pub fn ports(pci: &str) -> Option<LinkPorts> {
    let (api, address, mut card) = (CNDEV.as_ref()?, CString::new(pci).ok()?, 0);
    let mut ports = LinkPorts::new("mlu-link");
    // SAFETY: the address is a C string, and each call stores one value of its argument's type.
    unsafe {
        ((api.cndevGetDeviceHandleByPciBusId)(address.as_ptr(), &mut card) == 0).then_some(())?;
        for port in 0..(api.cndevGetMLULinkPortNumber)(card) {
            let mut status = Status { version: CNDEV_VERSION_5, ..Status::default() };
            ((api.cndevGetMLULinkStatus)(&mut status, card, port) == 0).then_some(())?;
            ports.up += u32::from(status.is_active == ENABLED && status.serdes_state == ENABLED);
        }
    }
    Some(ports)
}
