//! Safe wrappers for the runtime's queries. They return `None` for an attribute that this version lacks.

use std::ffi::c_void;

use super::api::*;
use crate::Result;
use crate::vendor::library::{call, text_in};

/// The value of one attribute. The buffer is far larger than any attribute needs, so that the stack is safe even if a
/// vendor's fork gives the same attribute number to a larger value.
#[repr(C, align(8))]
pub struct Answer([u8; 256]);

impl Answer {
    fn to(question: impl FnOnce(*mut c_void) -> u32) -> Option<Self> {
        let mut answer = Self([0; 256]);
        (question(answer.0.as_mut_ptr().cast()) == HSA_STATUS_SUCCESS).then_some(answer)
    }

    /// Reads an unsigned integer, an enum or a bool of any width. This works because the buffer starts zeroed and ROCm
    /// runs only on little-endian machines.
    pub fn number(self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0[index]))
    }

    pub fn text(self) -> String {
        text_in(&self.0)
    }
}

unsafe extern "C" fn collect(handle: Handle, list: *mut c_void) -> u32 {
    // SAFETY: both callers below pass a list that nothing else uses meanwhile.
    unsafe { &mut *list.cast::<Vec<Handle>>() }.push(handle);
    HSA_STATUS_SUCCESS
}

impl Api {
    pub fn agents(&self) -> Result<Vec<Handle>> {
        let mut agents = Vec::<Handle>::new();
        // SAFETY: the data pointer is the `Vec<Handle>` that `collect` expects.
        unsafe { call!(self, hsa_iterate_agents(collect, (&raw mut agents).cast())) }.map(|()| agents)
    }

    pub fn pools(&self, agent: Handle) -> Result<Vec<Handle>> {
        let mut pools = Vec::<Handle>::new();
        // SAFETY: the data pointer is the `Vec<Handle>` that `collect` expects.
        unsafe { call!(self, hsa_amd_agent_iterate_memory_pools(agent, collect, (&raw mut pools).cast())) }?;
        Ok(pools)
    }

    pub fn system_number(&self, attribute: u32) -> Option<u64> {
        // SAFETY: `Answer` is large enough for any attribute.
        Answer::to(|room| unsafe { (self.hsa_system_get_info)(attribute, room) }).map(Answer::number)
    }

    pub fn agent_info(&self, agent: Handle, attribute: u32) -> Option<Answer> {
        // SAFETY: `Answer` is large enough for any attribute.
        Answer::to(|room| unsafe { (self.hsa_agent_get_info)(agent, attribute, room) })
    }

    pub fn pool_number(&self, pool: Handle, attribute: u32) -> Option<u64> {
        // SAFETY: `Answer` is large enough for any attribute.
        Answer::to(|room| unsafe { (self.hsa_amd_memory_pool_get_info)(pool, attribute, room) }).map(Answer::number)
    }

    fn way_number(&self, agent: Handle, pool: Handle, attribute: u32) -> Option<u64> {
        // SAFETY: `Answer` is large enough for any attribute.
        let ask = |room| unsafe { (self.hsa_amd_agent_memory_pool_get_info)(agent, pool, attribute, room) };
        Answer::to(ask).map(Answer::number)
    }

    /// Whether `agent` can be given access to `pool`.
    pub fn reaches(&self, agent: Handle, pool: Handle) -> Option<bool> {
        let access = self.way_number(agent, pool, HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS)?;
        Some(access != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED.into())
    }

    /// The links from `agent` to `pool`. Empty for the agent's own pool, or if the runtime reports none.
    pub fn hops(&self, agent: Handle, pool: Handle) -> Vec<Hop> {
        let count = self.way_number(agent, pool, HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS).unwrap_or(0);
        let mut hops = vec![Hop::default(); count as usize];
        let attribute = HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO;
        let room = hops.as_mut_ptr().cast();
        // SAFETY: the call stores one entry for each hop, and `hops` has that many.
        if count > 0 && unsafe { (self.hsa_amd_agent_memory_pool_get_info)(agent, pool, attribute, room) } != 0 {
            hops.clear();
        }
        hops
    }

    /// Hygon's count of direct links between two cards.
    pub fn xhcl_links(&self, from: Handle, to: Handle) -> Option<u32> {
        let mut count = 0;
        // SAFETY: the call stores one count.
        unsafe { call!(self, optional hsa_ext_get_xhcl_link_count(from, to, &mut count)) }.ok().map(|()| count)
    }

    pub fn is_hygon(&self) -> bool {
        self.hsa_ext_get_xhcl_link_count.is_some()
    }

    pub fn exports(&self) -> bool {
        self.hsa_amd_portable_export_dmabuf.is_some()
            && self.system_number(HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED) != Some(0)
    }
}
