//! A protection domain, which ties memory regions to the queue pairs that may use them.

use std::ptr::NonNull;
use std::sync::Arc;

use anyhow::{Context, Result};
use rdma_sys::ibv_pd;

use super::data_direct::DataDirect;
use super::{Device, created, library};

pub struct ProtectionDomain {
    raw: NonNull<ibv_pd>,
    pub device: Arc<Device>,
    pub(super) data_direct: Option<&'static DataDirect>,
}

// SAFETY: libibverbs allows calls on one domain from any thread.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as for Send.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    /// With `data_direct`, its dma-bufs are registered through the NIC's direct path to the GPU.
    pub fn new(device: Arc<Device>, data_direct: bool) -> Result<Arc<Self>> {
        let data_direct = data_direct.then(|| DataDirect::load(&device)).transpose()?;
        // SAFETY: the context is open.
        let raw = created(unsafe { library::ibv_alloc_pd(device.raw()) });
        let raw = raw.with_context(|| format!("cannot allocate a protection domain on {}", device.name))?;
        Ok(Arc::new(Self { raw, device, data_direct }))
    }

    /// Another domain of the same device and kind.
    pub fn another(&self) -> Result<Arc<Self>> {
        Self::new(self.device.clone(), self.data_direct.is_some())
    }

    pub(super) fn raw(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: every child holds an Arc of this domain, so none is left.
        unsafe { library::ibv_dealloc_pd(self.raw()) };
    }
}
