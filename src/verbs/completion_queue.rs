//! Completion queues, and polling them for work completions.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{io, mem};

use rdma_sys::{ibv_cq, ibv_wc, ibv_wc_status};

use super::{Connection, Device, created, library};

pub(super) struct CompletionQueue {
    raw: NonNull<ibv_cq>,
    _device: Arc<Device>,
}

// SAFETY: libibverbs allows calls on one queue from any thread.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for Send.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, entries: i32) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open, and the optional arguments are left out.
        let raw =
            created(unsafe { library::ibv_create_cq(device.raw(), entries, ptr::null_mut(), ptr::null_mut(), 0) })?;
        Ok(Arc::new(Self { raw, _device: device.clone() }))
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw.as_ptr()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold an Arc of it, so none is left.
        unsafe { library::ibv_destroy_cq(self.raw()) };
    }
}

/// One thread's way of polling its completion queue.
pub struct Poller {
    cq: *mut ibv_cq,
    call: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    entries: [WorkCompletion; Self::AT_ONCE],
    _connection: Arc<Connection>,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct WorkCompletion(ibv_wc);

// SAFETY: its pointer leads into the connection that it holds.
unsafe impl Send for Poller {}

impl Poller {
    pub const AT_ONCE: usize = 16;

    pub fn new(connection: &Arc<Connection>, thread: usize) -> Self {
        let cq = connection.completion_queues[thread].raw();
        // SAFETY: the queue and its context are alive, and a completion is plain numbers.
        let (call, entries) = unsafe { ((*(*cq).context).ops.poll_cq, mem::zeroed()) };
        Self { cq, call: call.expect("every provider can poll"), entries, _connection: connection.clone() }
    }

    /// `None` when the queue itself has failed.
    #[inline]
    pub fn poll(&mut self) -> Option<&[WorkCompletion]> {
        // SAFETY: the queue is alive, and there is room for that many completions.
        let count = unsafe { (self.call)(self.cq, Self::AT_ONCE as i32, self.entries.as_mut_ptr().cast()) };
        self.entries.get(..count as usize)
    }
}

impl WorkCompletion {
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The bytes that a receive took.
    #[inline]
    pub fn bytes(&self) -> u32 {
        self.0.byte_len
    }

    /// The status and the vendor's own code, unless it succeeded.
    #[inline]
    pub fn fault(&self) -> Option<(u32, u32)> {
        (self.0.status != ibv_wc_status::IBV_WC_SUCCESS).then_some((self.0.status, self.0.vendor_err))
    }
}
