//! Safe forms of the runtime's questions. An attribute that this version lacks is `None`.

use std::ffi::c_void;

use super::api::*;
use crate::Result;
use crate::vendor::library::{call, text_in};

/// The answer to one question. It has room for any attribute that is asked for, so that a vendor's fork which gives
/// a number another meaning cannot overwrite the stack.
#[repr(C, align(8))]
pub struct Answer([u8; 256]);

impl Answer {
    fn to(question: impl FnOnce(*mut c_void) -> u32) -> Option<Self> {
        let mut answer = Self([0; 256]);
        (question(answer.0.as_mut_ptr().cast()) == HSA_STATUS_SUCCESS).then_some(answer)
    }

    /// An unsigned integer, an enum or a bool, of any width: ROCm runs on little-endian machines only.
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
        // SAFETY: `collect` gets the list that it expects.
        unsafe { call!(self, hsa_iterate_agents(collect, (&raw mut agents).cast())) }.map(|()| agents)
    }

    pub fn pools(&self, agent: Handle) -> Result<Vec<Handle>> {
        let mut pools = Vec::<Handle>::new();
        // SAFETY: `collect` gets the list that it expects.
        unsafe { call!(self, hsa_amd_agent_iterate_memory_pools(agent, collect, (&raw mut pools).cast())) }?;
        Ok(pools)
    }

    pub fn system_number(&self, attribute: u32) -> Option<u64> {
        // SAFETY: the answer has room.
        Answer::to(|room| unsafe { (self.hsa_system_get_info)(attribute, room) }).map(Answer::number)
    }

    pub fn agent_info(&self, agent: Handle, attribute: u32) -> Option<Answer> {
        // SAFETY: the answer has room.
        Answer::to(|room| unsafe { (self.hsa_agent_get_info)(agent, attribute, room) })
    }

    pub fn pool_number(&self, pool: Handle, attribute: u32) -> Option<u64> {
        // SAFETY: the answer has room.
        Answer::to(|room| unsafe { (self.hsa_amd_memory_pool_get_info)(pool, attribute, room) }).map(Answer::number)
    }

    fn way_number(&self, agent: Handle, pool: Handle, attribute: u32) -> Option<u64> {
        // SAFETY: the answer has room.
        let ask = |room| unsafe { (self.hsa_amd_agent_memory_pool_get_info)(agent, pool, attribute, room) };
        Answer::to(ask).map(Answer::number)
    }

    /// Whether `agent` can be given access to `pool`.
    pub fn reaches(&self, agent: Handle, pool: Handle) -> Option<bool> {
        let access = self.way_number(agent, pool, HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS)?;
        Some(access != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED.into())
    }

    /// The links from `agent` to `pool`. There are none to its own, or where the runtime does not say.
    pub fn hops(&self, agent: Handle, pool: Handle) -> Vec<Hop> {
        let count = self.way_number(agent, pool, HSA_AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS).unwrap_or(0);
        let mut hops = vec![Hop::default(); count as usize];
        let (attribute, room) = (HSA_AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO, hops.as_mut_ptr().cast());
        // SAFETY: it stores one entry a hop.
        if count > 0 && unsafe { (self.hsa_amd_agent_memory_pool_get_info)(agent, pool, attribute, room) } != 0 {
            hops.clear();
        }
        hops
    }

    /// Hygon's count of direct links between two cards.
    pub fn xhcl_links(&self, from: Handle, to: Handle) -> Option<u32> {
        let mut count = 0;
        // SAFETY: it stores one count.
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
