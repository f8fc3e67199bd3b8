//! Protection domains, and buffers registered in them.

use std::io;
use std::mem::ManuallyDrop;
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyhow::{Context, Result};
use backends::{Buffer, DmaBuf};
use rdma_sys::*;
use serde::{Deserialize, Serialize};

use super::data_direct::DataDirect;
use super::{Device, created};

/// The largest base page of any platform: a part of a dma-buf must start on one.
const PART_ALIGNMENT: u64 = 64 << 10;

pub struct Domain {
    raw: NonNull<ibv_pd>,
    pub device: Arc<Device>,
    data_direct: Option<DataDirect>,
}

// SAFETY: libibverbs allows calls on one domain from any thread.
unsafe impl Send for Domain {}
// SAFETY: as for Send.
unsafe impl Sync for Domain {}

impl Domain {
    /// With `data_direct`, its dma-bufs are registered through the NIC's direct path to the GPU.
    pub fn new(device: Arc<Device>, data_direct: bool) -> Result<Arc<Self>> {
        let data_direct = data_direct.then(|| DataDirect::load(&device)).transpose()?;
        // SAFETY: the context is open.
        let raw = created(unsafe { ibv_alloc_pd(device.raw()) });
        let raw = raw.with_context(|| format!("cannot allocate a protection domain on {}", device.name))?;
        Ok(Arc::new(Self { raw, device, data_direct }))
    }

    pub(super) fn raw(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every child holds an Arc of this domain, so none is left.
        unsafe { ibv_dealloc_pd(self.raw()) };
    }
}

/// How a NIC addresses a registered buffer: `keys[n]` opens any message that starts in its nth `step` bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Keys {
    pub address: u64,
    pub step: NonZeroU64,
    pub keys: Vec<u32>,
}

/// The start of one message.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub address: u64,
    pub key: u32,
}

impl Keys {
    pub fn whole(Place { address, key }: Place) -> Self {
        Self { address, step: NonZeroU64::MAX, keys: vec![key] }
    }

    /// A peer's keys may be short. The NIC then refuses the request, as it does any wrong key.
    #[inline]
    pub fn place(&self, offset: u64) -> Place {
        let part = if offset < self.step.get() { 0 } else { offset / self.step };
        Place { address: self.address.wrapping_add(offset), key: self.keys.get(part as usize).copied().unwrap_or(0) }
    }
}

pub struct Registration {
    regions: Vec<NonNull<ibv_mr>>,
    pub local: Keys,
    pub remote: Keys,
    buffer: ManuallyDrop<Arc<dyn Buffer>>,
    _domain: Arc<Domain>,
}

// SAFETY: the regions are only ever deregistered, which any thread may do.
unsafe impl Send for Registration {}
// SAFETY: as for Send.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers the whole buffer, by its address unless `dmabuf` is given, for messages of up to `message` bytes.
    pub fn new(
        domain: &Arc<Domain>,
        buffer: &Arc<dyn Buffer>,
        dmabuf: Option<&DmaBuf>,
        message: u64,
        relaxed_ordering: bool,
    ) -> io::Result<Self> {
        let (address, bytes) = (buffer.address(), buffer.bytes());
        let (step, reach) = split(bytes, message, domain.device.attributes.max_mr_size)?;
        let mut access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE
            | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE
            | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        if relaxed_ordering {
            access |= ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING;
        }
        let keys = Keys { address, step, keys: Vec::new() };
        let (buffer, _domain) = (ManuallyDrop::new(buffer.clone()), domain.clone());
        let mut whole = Self { regions: Vec::new(), local: keys.clone(), remote: keys, buffer, _domain };
        for offset in (0..bytes).step_by(step.get() as usize) {
            let (start, length) = (address + offset, reach.min(bytes - offset) as usize);
            // SAFETY: the range is inside the buffer, which this registration keeps alive.
            let region = created(unsafe {
                match dmabuf {
                    Some(export) => {
                        let (offset, fd) = (export.offset + offset, export.fd.as_raw_fd());
                        match &domain.data_direct {
                            Some(direct) => (direct.register)(
                                domain.raw(),
                                offset,
                                length,
                                start,
                                fd,
                                access.0 as i32,
                                DataDirect::ACCESS,
                            ),
                            None => ibv_reg_dmabuf_mr(domain.raw(), offset, length, start, fd, access.0 as i32),
                        }
                    }
                    // Plain ibv_reg_mr would drop relaxed ordering.
                    None => {
                        let pointer = ptr::with_exposed_provenance_mut(start as usize);
                        ibv_reg_mr_iova2(domain.raw(), pointer, length, start, access.0)
                    }
                }
            })?;
            whole.regions.push(region);
            // SAFETY: the region was just made.
            let region = unsafe { region.as_ref() };
            whole.local.keys.push(region.lkey);
            whole.remote.keys.push(region.rkey);
        }
        Ok(whole)
    }
}

/// The distance between regions, and their length. They overlap by a message, so that none straddles two.
fn split(bytes: u64, message: u64, max_region: u64) -> io::Result<(NonZeroU64, u64)> {
    if bytes <= max_region {
        return Ok((NonZeroU64::MAX, bytes));
    }
    let step = max_region.saturating_sub(message) / PART_ALIGNMENT * PART_ALIGNMENT;
    let too_large = || io::Error::other(format!("the NIC registers at most {max_region} bytes at once"));
    Ok((NonZeroU64::new(step).ok_or_else(too_large)?, max_region))
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: each region is deregistered once.
        let stuck = self.regions.iter().filter(|region| unsafe { ibv_dereg_mr(region.as_ptr()) } != 0).count();
        // Memory that a NIC can still write is leaked, never handed back.
        if stuck == 0 {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.buffer) };
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_message_lies_inside_the_region_of_its_key(offset in 0..1u64 << 32, message in 1..1u64 << 29) {
            let (step, reach) = split(1 << 33, message, 1 << 30).unwrap();
            let keys = Keys { address: 0, step, keys: (0..32).collect() };
            let start = u64::from(keys.place(offset).key) * step.get();
            prop_assert!(reach <= 1 << 30 && start <= offset && offset + message <= start + reach);
        }
    }
}
