//! Starts an asynchronous copy, and waits for it on an HSA completion signal.

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::api::*;
use crate::vendor::library::call;
use crate::{Error, ErrorKind, Result};

/// A copy that takes longer than this is treated as hung.
const COPY_TIMEOUT: Duration = Duration::from_secs(60);

/// Set once a copy has timed out. The GPU may still carry it out, so no memory is freed from then on.
static ABANDONED: AtomicBool = AtomicBool::new(false);

pub fn check_none_abandoned() -> Result<()> {
    if ABANDONED.load(Ordering::Relaxed) {
        let seconds = COPY_TIMEOUT.as_secs();
        let message = format!("a copy did not end within {seconds} s; see what dmesg says of the GPU, and reset it");
        return Err(Error::new(ErrorKind::Failed, message));
    }
    Ok(())
}

/// An address, and the agent whose memory it is.
#[derive(Clone, Copy)]
pub struct End {
    pub address: u64,
    pub agent: Handle,
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub from: End,
    pub to: End,
    /// Must not be zero, because an empty copy never completes its signal.
    pub bytes: usize,
    /// The number of an SDMA engine. `None` leaves the choice to the runtime.
    pub engine: Option<u32>,
}

/// The completion signal of one copy at a time. Concurrent copies cannot share a signal, because without PCIe atomics
/// an engine overwrites the signal's value instead of decrementing it.
pub struct Signal {
    api: &'static Api,
    handle: Handle,
    /// The timeout of a single wait call: about a second, in the runtime's timestamp ticks.
    slice: u64,
    pending: bool,
}

impl Signal {
    pub fn new(api: &'static Api) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: the call stores one handle.
        unsafe { call!(api, hsa_signal_create(0, 0, ptr::null(), &mut handle)) }?;
        let slice = api.system_number(HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY).unwrap_or(0);
        Ok(Self { api, handle, slice, pending: false })
    }

    /// # Safety
    /// The previous copy has been waited for. The GPU has access to both ranges, and they stay allocated until this
    /// copy has been waited for.
    pub unsafe fn start(&mut self, transfer: &Transfer) -> Result<()> {
        check_none_abandoned()?;
        let Self { api, handle, .. } = &*self;
        let Transfer { from, to, bytes, engine } = *transfer;
        let (source, target) = (from.address as usize, to.address as usize);
        let none = ptr::null();
        // The final `true` forces a copy within one GPU onto the SDMA engine, instead of a shader.
        // SAFETY: the caller guarantees the ranges.
        unsafe {
            (api.hsa_signal_store_screlease)(*handle, 1);
            match engine {
                None => {
                    call!(api, hsa_amd_memory_async_copy(target, to.agent, source, from.agent, bytes, 0, none, *handle))
                }
                Some(engine) => call!(api, optional hsa_amd_memory_async_copy_on_engine(
                    target, to.agent, source, from.agent, bytes, 0, none, *handle, 1 << engine, true
                )),
            }
        }?;
        self.pending = true;
        Ok(())
    }

    /// Returns once the last copy has arrived. `state` says whether to spin or to sleep.
    pub fn wait(&mut self, state: u32) -> Result<()> {
        let mut since = None;
        while self.pending {
            check_none_abandoned()?;
            let wait = self.api.hsa_signal_wait_scacquire;
            // SAFETY: the signal is live.
            let value = unsafe { wait(self.handle, HSA_SIGNAL_CONDITION_LT, 1, self.slice, state) };
            self.pending = value > 0;
            if value < 0 {
                let message = format!("a copy failed with the signal value {value}; see what dmesg says of the GPU");
                return Err(Error::new(ErrorKind::Failed, message));
            }
            if self.pending && since.get_or_insert_with(Instant::now).elapsed() > COPY_TIMEOUT {
                ABANDONED.store(true, Ordering::Relaxed);
            }
        }
        Ok(())
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        let _ = self.wait(HSA_WAIT_STATE_BLOCKED);
        if !self.pending {
            // SAFETY: no copy refers to the signal, and this is its only owner.
            unsafe { (self.api.hsa_signal_destroy)(self.handle) };
        }
    }
}
