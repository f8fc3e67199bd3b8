//! A shared receive queue, from which all queue pairs of a connection take their receives.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::{ibv_srq, ibv_srq_attr, ibv_srq_init_attr};

use super::{ProtectionDomain, created, library};

pub(super) struct SharedReceiveQueue {
    raw: NonNull<ibv_srq>,
    _domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs allows calls on one shared receive queue from any thread.
unsafe impl Send for SharedReceiveQueue {}
// SAFETY: as for Send.
unsafe impl Sync for SharedReceiveQueue {}

impl SharedReceiveQueue {
    pub fn new(domain: &Arc<ProtectionDomain>, max_wr: u32, max_sge: u32) -> io::Result<Arc<Self>> {
        let attr = ibv_srq_attr { max_wr, max_sge, srq_limit: 0 };
        let mut attributes = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is alive, and the queue keeps it so.
        let raw = created(unsafe { library::ibv_create_srq(domain.raw(), &mut attributes) })?;
        Ok(Arc::new(Self { raw, _domain: domain.clone() }))
    }

    pub fn raw(&self) -> *mut ibv_srq {
        self.raw.as_ptr()
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: each of its queue pairs holds an Arc of it, so none is left.
        unsafe { library::ibv_destroy_srq(self.raw()) };
    }
}
