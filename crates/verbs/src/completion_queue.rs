//! A completion queue and its completion channel.

use std::ptr::NonNull;
use std::sync::Arc;
use std::{io, ptr};

use rdma_sys::{ibv_comp_channel, ibv_cq};

use crate::claim::Claim;
use crate::{Device, created, library};

pub(super) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    pub channel: Option<Channel>,
    pub poller: Claim,
    _device: Arc<Device>,
}

pub(super) struct Channel(pub NonNull<ibv_comp_channel>);

// SAFETY: libibverbs allows calls on one queue from any thread.
unsafe impl Send for CompletionQueue {}

// SAFETY: as for Send.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// With `events`, it has a completion channel.
    pub fn new(device: &Arc<Device>, entries: i32, events: bool) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let channel = events.then(|| created(unsafe { library::ibv_create_comp_channel(device.raw()) }).map(Channel));
        let channel = channel.transpose()?;
        let notified = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.0.as_ptr());
        // SAFETY: the context is open, and the channel outlives the queue.
        let raw = created(unsafe { library::ibv_create_cq(device.raw(), entries, ptr::null_mut(), notified, 0) })?;
        Ok(Arc::new(Self { raw, channel, poller: Claim::default(), _device: device.clone() }))
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold an Arc of it, so none is left. Every event has been acknowledged.
        unsafe { library::ibv_destroy_cq(self.raw()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queue has been destroyed, or was never made.
        unsafe { library::ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}
