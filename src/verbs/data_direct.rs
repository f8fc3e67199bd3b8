//! ConnectX-8's second PCIe function, which reaches a GPU directly: see mlx5dv_reg_dmabuf_mr(3).

use anyhow::Result;
use libloading::Library;
use rdma_sys::{ibv_device, ibv_mr, ibv_pd};

use super::Device;
use crate::failure::{fail, failure};

pub(super) struct DataDirect {
    pub register: unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, i32, i32, i32) -> *mut ibv_mr,
    _library: Library,
}

impl DataDirect {
    /// MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT.
    pub const ACCESS: i32 = 1;

    pub fn load(device: &Device) -> Result<Self> {
        let lacking = |error: libloading::Error| {
            failure!(
                Unsupported,
                "--use_data_direct needs libmlx5 of rdma-core 54 or later: {:#}",
                anyhow::Error::new(error)
            )
        };
        // SAFETY: libmlx5 is a provider of libibverbs, the signatures are those of mlx5dv.h, and the context is open.
        unsafe {
            let library = Library::new("libmlx5.so.1").map_err(lacking)?;
            let is_mlx5: unsafe extern "C" fn(*mut ibv_device) -> bool =
                *library.get("mlx5dv_is_supported").map_err(lacking)?;
            let register = *library.get("mlx5dv_reg_dmabuf_mr").map_err(lacking)?;
            if !is_mlx5((*device.raw()).device) {
                fail!(Unsupported, "--use_data_direct needs an mlx5 NIC, and {} is not one", device.name);
            }
            Ok(Self { register, _library: library })
        }
    }
}
