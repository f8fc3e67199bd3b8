//! Cambricon cards, on the cn driver API.
//!
//! Its header does not promise that a copy has arrived when the call returns, so `cnCtxSync` follows.

mod api;
mod discovery;

use std::ptr;
use std::sync::{LazyLock, OnceLock};

use crate::vendor::driver_api::{Handle, export_pages};
use crate::vendor::library::call;
use crate::vendor::{Block, Details, Queue, Runtime, advised};
use crate::{CopyRequest, Device, DmaBuf, Error, ErrorKind, Kind, Result};
use api::*;

const POOLS: [&str; 2] = ["device", "peerable"];
const PEERABLE: usize = 1;

pub static RUNTIME: LazyLock<Result<Mlu>> = LazyLock::new(Mlu::start);

pub struct Mlu {
    api: Api,
    cards: Vec<u64>,
    /// One a card, made on first use: the driver cannot copy between two contexts of one card.
    contexts: Vec<OnceLock<Result<Handle>>>,
    devices: Vec<Device>,
}

impl Mlu {
    fn start() -> Result<Self> {
        let api = Api::load()?;
        let cards = discovery::start(&api)?;
        let devices = (0..cards.len()).map(|index| discovery::describe(&api, &cards, index)).collect::<Result<_>>()?;
        Ok(Self { api, contexts: vec![OnceLock::new(); cards.len()], cards, devices })
    }

    fn context(&self, device: usize) -> Result<Handle> {
        let create = || {
            let mut context = Handle::default();
            // SAFETY: it stores one handle.
            unsafe { call!(self.api, cnCtxCreate(&mut context, CONTEXT_SPINS, self.cards[device])) }
                .map_err(|error| advised(error.kind(), &error, "see in cnmon what holds the card"))?;
            Ok(context)
        };
        self.contexts[device].get_or_init(create).clone()
    }

    /// Makes the card's context this thread's.
    fn enter(&self, device: usize) -> Result<()> {
        let context = self.context(device)?;
        // SAFETY: the context is never destroyed.
        unsafe { call!(self.api, cnCtxSetCurrent(context)) }
    }
}

impl Runtime for Mlu {
    const KIND: Kind = Kind::Mlu;

    fn details(&self) -> Details {
        discovery::runtime_details(&self.api)
    }

    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn allocate(&self, device: usize, pool: Option<usize>, bytes: u64) -> Result<u64> {
        self.enter(device)?;
        let (mut address, mut pointer) = (0, 0);
        // SAFETY: each stores one address.
        unsafe {
            match pool {
                None => call!(self.api, optional cnMallocHost(&mut pointer, bytes)).map(|()| pointer as u64),
                Some(PEERABLE) => call!(self.api, optional cnMallocPeerAble(&mut address, bytes)).map(|()| address),
                Some(_) => call!(self.api, cnMalloc(&mut address, bytes)).map(|()| address),
            }
        }
    }

    unsafe fn free(&self, block: &Block) -> Result<()> {
        self.enter(block.device)?;
        // SAFETY: the caller gives the block up.
        unsafe {
            match block.pool {
                Some(_) => call!(self.api, cnFree(block.address)),
                None => call!(self.api, optional cnFreeHost(block.address as usize)),
            }
        }
    }

    unsafe fn write(&self, device: usize, address: u64, data: &[u8]) -> Result<()> {
        self.enter(device)?;
        // SAFETY: the caller vouches for the range, and the copy ends while `data` is borrowed.
        unsafe {
            call!(self.api, cnMemcpyHtoD(address, data.as_ptr(), data.len() as u64))?;
            call!(self.api, cnCtxSync())
        }
    }

    unsafe fn read(&self, device: usize, address: u64, data: &mut [u8]) -> Result<()> {
        self.enter(device)?;
        // SAFETY: as in `write`.
        unsafe {
            call!(self.api, cnMemcpyDtoH(data.as_mut_ptr(), address, data.len() as u64))?;
            call!(self.api, cnCtxSync())
        }
    }

    fn export_dmabuf(&self, block: &Block, _: bool) -> Result<DmaBuf> {
        if block.pool == Some(PEERABLE) {
            let message = "Cambricon offers no dma-buf of the peerable pool; use the default pool";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if !discovery::exports(&self.api, self.cards[block.device]) {
            let advice = "update Cambricon's driver and CNToolkit";
            let message = format!("the driver cannot export a dma-buf of mlu:{}; {advice}", block.device);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.enter(block.device)?;
        let kind = CN_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: for this kind of handle the call stores a new descriptor.
        unsafe {
            export_pages(
                block,
                |fd, address, bytes| call!(self.api, optional cnMemGetHandleForAddressRange(fd, address, bytes, kind, 0)),
            )
        }
    }

    unsafe fn queue(&'static self, source: Block, target: Block, request: &CopyRequest) -> Result<Box<dyn Queue>> {
        let way = match (source.pool, target.pool) {
            (None, _) => Way::In,
            (_, None) => Way::Out,
            _ if source.device == target.device => Way::Within,
            _ => Way::Peer { from: self.context(source.device)?, to: self.context(target.device)? },
        };
        Ok(Box::new(Copies { mlu: self, way, source, target, bytes: request.bytes }))
    }
}

#[derive(Clone, Copy)]
enum Way {
    In,
    Out,
    Within,
    Peer { from: Handle, to: Handle },
}

/// Blocking copies, one after the other.
struct Copies {
    mlu: &'static Mlu,
    way: Way,
    source: Block,
    target: Block,
    bytes: u64,
}

impl Copies {
    fn copy_once(&self) -> Result<()> {
        let (api, source, target, bytes) = (&self.mlu.api, self.source.address, self.target.address, self.bytes);
        let pinned = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: the blocks hold `bytes` and outlive the queue, and `way` says where each is.
        unsafe {
            match self.way {
                Way::In => call!(api, cnMemcpyHtoD(target, pinned(source), bytes)),
                Way::Out => call!(api, cnMemcpyDtoH(pinned(target), source, bytes)),
                Way::Within => call!(api, optional cnMemcpyDtoD(target, source, bytes)),
                Way::Peer { from, to } => call!(api, optional cnMemcpyPeer(target, to, source, from, bytes)),
            }
        }
    }
}

impl Queue for Copies {
    fn method(&self) -> String {
        match self.way {
            Way::In => "cnMemcpyHtoD",
            Way::Out => "cnMemcpyDtoH",
            Way::Within => "cnMemcpyDtoD",
            Way::Peer { .. } => "cnMemcpyPeer",
        }
        .into()
    }

    fn copy(&mut self, times: u64) -> Result<()> {
        self.mlu.enter(self.source.device)?;
        let copied = (0..times).try_for_each(|_| self.copy_once());
        // SAFETY: the context is current.
        copied.and(unsafe { call!(self.mlu.api, cnCtxSync()) })
    }
}
