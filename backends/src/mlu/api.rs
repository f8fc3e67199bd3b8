//! The part of cn_api.h (CNDrv 2.15.5) that is used. A device handle has 64 bits, unlike CUDA's.

use std::ffi::{c_char, c_int};

use crate::vendor::driver_api::{Handle, describe};
use crate::vendor::library::{Search, entry_points};
use crate::{Error, ErrorKind, Result};

pub static SEARCH: Search = Search {
    variable: "RDMA_GPU_BENCH_MLU_LIBRARY",
    names: &["libcndrv.so", "libcndrv.so.2"],
    homes: &[("NEUWARE_HOME", "lib64")],
    folders: &["/usr/local/neuware/lib64"],
    package: "Cambricon's CNToolkit",
    landmark: "cnInit",
};

pub const CN_ERROR_SYSTEM_DRIVER_MISMATCH: u32 = 100_009;
const CN_ERROR_SYSTEM_OUT_OF_MEMORY: u32 = 100_010;
pub const CN_ERROR_COMPAT_NOT_SUPPORT_ON_SYSTEM: u32 = 100_013;
const CN_OPS_ERROR_NOT_SUPPORTED: u32 = 100_050;
const CN_MEMORY_ERROR_OUT_OF_MEMORY: u32 = 100_100;
const CN_MEMORY_ERROR_OUT_OF_PROCESS_MAX_MEMORY: u32 = 100_101;

pub const ATTRIBUTE_DMA_BUF_SUPPORTED: u32 = 0x313;
pub const CN_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: u32 = 1;
pub const CONTEXT_SPINS: u32 = 0;

entry_points! {
    required {
        cnInit(u32) -> u32;
        cnGetErrorName(u32, *mut *const c_char) -> u32;
        cnGetErrorString(u32, *mut *const c_char) -> u32;
        cnDeviceGetCount(*mut c_int) -> u32;
        cnDeviceGet(*mut u64, c_int) -> u32;
        cnDeviceGetName(*mut u8, u32, u64) -> u32;
        cnDeviceGetAttribute(*mut c_int, u32, u64) -> u32;
        cnCtxCreate(*mut Handle, u32, u64) -> u32;
        cnCtxSetCurrent(Handle) -> u32;
        cnCtxSync() -> u32;
        cnMalloc(*mut u64, u64) -> u32;
        cnFree(u64) -> u32;
        cnMemcpyHtoD(u64, *const u8, u64) -> u32;
        cnMemcpyDtoH(*mut u8, u64, u64) -> u32;
    }
    optional {
        cnGetLibVersion(*mut c_int, *mut c_int, *mut c_int) -> u32;
        cnGetDriverVersion(*mut c_int, *mut c_int, *mut c_int) -> u32;
        cnDeviceGetPCIBusId(*mut u8, c_int, u64) -> u32;
        cnDeviceTotalMem(*mut u64, u64) -> u32;
        cnDeviceCanPeerAble(*mut c_int, u64, u64) -> u32;
        cnMallocPeerAble(*mut u64, u64) -> u32;
        cnMallocHost(*mut usize, u64) -> u32;
        cnFreeHost(usize) -> u32;
        cnMemcpyDtoD(u64, u64, u64) -> u32;
        cnMemcpyPeer(u64, Handle, u64, Handle, u64) -> u32;
        cnMemGetHandleForAddressRange(*mut c_int, u64, usize, u32, u64) -> u32;
    }
}

impl Api {
    pub fn check(&self, call: &str, status: u32) -> Result<()> {
        let kind = match status {
            0 => return Ok(()),
            CN_ERROR_SYSTEM_OUT_OF_MEMORY
            | CN_MEMORY_ERROR_OUT_OF_MEMORY
            | CN_MEMORY_ERROR_OUT_OF_PROCESS_MAX_MEMORY => ErrorKind::OutOfMemory,
            CN_OPS_ERROR_NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::Failed,
        };
        Err(Error::new(kind, describe(call, status, self.cnGetErrorName, self.cnGetErrorString)))
    }
}
