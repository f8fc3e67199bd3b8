//! One entry of a completion queue.

use rdma_sys::{ibv_wc, ibv_wc_status};

use crate::WorkId;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct WorkCompletion(pub(super) ibv_wc);

impl WorkCompletion {
    #[inline]
    pub fn id(&self) -> WorkId {
        WorkId(self.0.wr_id)
    }

    /// The number of the queue pair that it is of.
    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    /// The bytes that a receive took.
    #[inline]
    pub fn bytes(&self) -> u32 {
        self.0.byte_len
    }

    /// The immediate data that a receive took.
    #[inline]
    pub fn immediate(&self) -> u32 {
        // SAFETY: both fields of the union are a plain word.
        u32::from_be(unsafe { self.0.imm_data_invalidated_rkey_union.imm_data })
    }

    /// The status and the vendor's own code, unless it succeeded.
    #[inline]
    pub fn fault(&self) -> Option<(u32, u32)> {
        (self.0.status != ibv_wc_status::IBV_WC_SUCCESS).then_some((self.0.status, self.0.vendor_err))
    }
}
