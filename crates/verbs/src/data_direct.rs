//! ConnectX-8's second PCIe function, which reaches a GPU directly: see mlx5dv_reg_dmabuf_mr(3).

use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use anyhow::Result;
use base::failure::{fail, failure};
use rdma_sys::{ibv_context, ibv_mr, ibv_pd};

use super::{Device, library};

/// The kernel keeps the path in a buffer of this size.
const MAX_PATH: usize = 256;

static MLX5: LazyLock<Result<DataDirect, String>> = LazyLock::new(|| {
    let library = library::MLX5.as_ref()?;
    // SAFETY: the signatures are those of mlx5dv.h, and the library stays loaded.
    let load = || unsafe {
        Ok::<_, libloading::Error>(DataDirect {
            sysfs_path: *library.get("mlx5dv_get_data_direct_sysfs_path")?,
            register: *library.get("mlx5dv_reg_dmabuf_mr")?,
        })
    };
    load().map_err(|error| format!("{:#}", anyhow::Error::new(error)))
});

pub(super) struct DataDirect {
    sysfs_path: unsafe extern "C" fn(*mut ibv_context, *mut c_char, usize) -> i32,
    pub register: unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, i32, i32, i32) -> *mut ibv_mr,
}

impl DataDirect {
    /// MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT.
    pub const ACCESS: i32 = 1;

    pub fn load(device: &Device) -> Result<&'static Self> {
        let lacking = |error| failure!(Unsupported, "Data Direct needs libmlx5 of rdma-core 54 or later: {error}");
        let library = MLX5.as_ref().map_err(lacking)?;
        // SAFETY: the context is open.
        if !unsafe { library::mlx5dv_is_supported((*device.raw()).device) } {
            fail!(Unsupported, "Data Direct needs an mlx5 NIC, and {} is not one", device.name);
        }
        Ok(library)
    }
}

impl Device {
    /// Where its Data Direct function is, below the root of sysfs. `None` if it has none.
    pub fn data_direct_path(&self) -> Option<String> {
        let library = DataDirect::load(self).ok()?;
        let mut path = [0u8; MAX_PATH + 1];
        // SAFETY: the context is open and mlx5's, and the buffer is longer than the length that is given.
        let code = unsafe { (library.sysfs_path)(self.raw(), path.as_mut_ptr().cast(), MAX_PATH) };
        let path = CStr::from_bytes_until_nul(&path).ok().filter(|_| code == 0)?.to_str().ok()?;
        Some(path.trim_start_matches('/').to_owned())
    }
}
