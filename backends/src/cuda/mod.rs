//! NVIDIA GPUs, on the driver API and each GPU's primary context.

mod api;
mod discovery;

use std::ffi::c_int;
use std::sync::{LazyLock, OnceLock};

use crate::vendor::driver_api::{Handle, export_pages};
use crate::vendor::library::call;
use crate::vendor::{Block, Details, Queue, Runtime, advised};
use crate::{CopyRequest, Device, DmaBuf, Error, ErrorKind, Kind, Result};
use api::*;

pub static RUNTIME: LazyLock<Result<Cuda>> = LazyLock::new(Cuda::start);

pub struct Cuda {
    api: Api,
    cards: Vec<c_int>,
    /// Made on first use: a context takes a fraction of a second and hundreds of megabytes of the card.
    contexts: Vec<OnceLock<Result<Handle>>>,
    devices: Vec<Device>,
}

impl Cuda {
    fn start() -> Result<Self> {
        let api = Api::load()?;
        let cards = discovery::start(&api)?;
        let devices = (0..cards.len()).map(|index| discovery::describe(&api, &cards, index)).collect::<Result<_>>()?;
        Ok(Self { api, contexts: vec![OnceLock::new(); cards.len()], cards, devices })
    }

    fn context(&self, device: usize) -> Result<Handle> {
        let retain = || {
            let mut context = Handle::default();
            // SAFETY: it stores one handle.
            unsafe { call!(self.api, cuDevicePrimaryCtxRetain(&mut context, self.cards[device])) }
                .map_err(|error| advised(error.kind(), &error, "see in nvidia-smi what holds the GPU"))?;
            Ok(context)
        };
        self.contexts[device].get_or_init(retain).clone()
    }

    /// Makes the GPU's context this thread's.
    fn enter(&self, device: usize) -> Result<()> {
        let context = self.context(device)?;
        // SAFETY: the context is never released.
        unsafe { call!(self.api, cuCtxSetCurrent(context)) }
    }

    /// Without this the driver would stage a copy between the two through host memory.
    fn allow_peer(&self, device: usize, peer: usize) -> Result<()> {
        let context = self.context(peer)?;
        self.enter(device)?;
        // SAFETY: the context is never released.
        match unsafe { (self.api.cuCtxEnablePeerAccess)(context, 0) } {
            CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => self.api.check("cuCtxEnablePeerAccess", status),
        }
    }
}

impl Runtime for Cuda {
    const KIND: Kind = Kind::Cuda;

    fn details(&self) -> Details {
        discovery::runtime_details(&self.api)
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn allocate(&self, device: usize, pool: Option<usize>, bytes: u64) -> Result<u64> {
        self.enter(device)?;
        if pool.is_none() {
            let mut address = 0;
            // SAFETY: it stores one pointer.
            unsafe { call!(self.api, cuMemHostAlloc(&mut address, bytes as usize, CU_MEMHOSTALLOC_PORTABLE)) }?;
            return Ok(address as u64);
        }
        let mut address = 0;
        // SAFETY: it stores one address.
        unsafe { call!(self.api, cuMemAlloc_v2(&mut address, bytes as usize)) }?;
        // SAFETY: the attribute is an unsigned int. NVIDIA asks for it on memory that a NIC shares; a refusal does
        // no harm, since every copy here waits for its stream.
        unsafe { (self.api.cuPointerSetAttribute)(&1, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address) };
        Ok(address)
    }

    unsafe fn free(&self, block: &Block) -> Result<()> {
        self.enter(block.device)?;
        // SAFETY: the caller gives the block up.
        unsafe {
            match block.pool {
                Some(_) => call!(self.api, cuMemFree_v2(block.address)),
                None => call!(self.api, cuMemFreeHost(block.address as usize)),
            }
        }
    }

    // The default stream would make the threads of a run wait for each other.
    unsafe fn write(&self, device: usize, address: u64, data: &[u8]) -> Result<()> {
        self.enter(device)?;
        // SAFETY: the caller vouches for the range, and the copy ends while `data` is borrowed.
        unsafe {
            call!(self.api, cuMemcpyHtoDAsync_v2(address, data.as_ptr(), data.len(), CU_STREAM_PER_THREAD))?;
            call!(self.api, cuStreamSynchronize(CU_STREAM_PER_THREAD))
        }
    }

    unsafe fn read(&self, device: usize, address: u64, data: &mut [u8]) -> Result<()> {
        self.enter(device)?;
        // SAFETY: as in `write`.
        unsafe {
            call!(self.api, cuMemcpyDtoHAsync_v2(data.as_mut_ptr(), address, data.len(), CU_STREAM_PER_THREAD))?;
            call!(self.api, cuStreamSynchronize(CU_STREAM_PER_THREAD))
        }
    }

    fn export_dmabuf(&self, block: &Block, pcie_mapping: bool) -> Result<DmaBuf> {
        if !discovery::exports(&self.api, self.cards[block.device]) {
            let advice = "that takes NVIDIA's open kernel module, CUDA 11.7 and Linux 5.12, or newer ones";
            let message = format!("the driver cannot export a dma-buf of cuda:{}; {advice}", block.device);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.enter(block.device)?;
        // The flag 1 is CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE, since CUDA 12.8.
        let (kind, flags) = (CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, u64::from(pcie_mapping));
        // SAFETY: for this kind of handle the call stores a new descriptor.
        unsafe {
            export_pages(
                block,
                |fd, address, bytes| call!(self.api, optional cuMemGetHandleForAddressRange(fd, address, bytes, kind, flags)),
            )
        }
    }

    unsafe fn queue(&'static self, source: Block, target: Block, request: &CopyRequest) -> Result<Box<dyn Queue>> {
        if source.device != target.device {
            self.allow_peer(source.device, target.device)?;
            self.allow_peer(target.device, source.device)?;
        }
        self.enter(source.device)?;
        let mut handle = Handle::default();
        // SAFETY: it stores one handle.
        unsafe { call!(self.api, cuStreamCreate(&mut handle, CU_STREAM_NON_BLOCKING)) }?;
        Ok(Box::new(Stream { cuda: self, handle, source, target, bytes: request.bytes as usize }))
    }
}

/// In the source's context, so that a copy between GPUs is a write.
struct Stream {
    cuda: &'static Cuda,
    handle: Handle,
    source: Block,
    target: Block,
    bytes: usize,
}

impl Queue for Stream {
    fn method(&self) -> String {
        "cuMemcpyAsync".into()
    }

    fn copy(&mut self, times: u64) -> Result<()> {
        let Self { cuda, handle, source, target, bytes } = *self;
        cuda.enter(source.device)?;
        // SAFETY: the blocks outlive the queue, and the wait follows even where a copy was refused.
        unsafe {
            let enqueue = |_| call!(cuda.api, cuMemcpyAsync(target.address, source.address, bytes, handle));
            let queued = (0..times).try_for_each(enqueue);
            queued.and(call!(cuda.api, cuStreamSynchronize(handle)))
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.cuda.enter(self.source.device).is_ok() {
            // SAFETY: the stream is idle, and this is its only owner.
            unsafe { (self.cuda.api.cuStreamDestroy_v2)(self.handle) };
        }
    }
}
