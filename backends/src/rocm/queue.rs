//! Back-to-back copies between two blocks, whole or striped over SDMA engines.

use std::env;

use super::api::*;
use super::signal::{End, Signal, Transfer};
use crate::vendor::library::call;
use crate::vendor::{Queue, advised};
use crate::{CopyRequest, Error, ErrorKind, Place, Result};

/// Copies in flight on each engine: enough that it never waits for the CPU.
const DEPTH: usize = 16;
/// Engines copy aligned ranges faster.
const STRIPE_ALIGNMENT: usize = 256;

pub struct Stripes {
    stripes: Vec<Transfer>,
    signals: Vec<Signal>,
}

impl Stripes {
    /// # Safety
    /// The GPUs have access to `request.bytes` at both ends, which outlive the queue.
    pub unsafe fn new(api: &'static Api, from: End, to: End, cpu: Handle, request: &CopyRequest) -> Result<Self> {
        let whole = Transfer { from, to, bytes: request.bytes as usize, engine: None };
        let stripes = match request.engines {
            None => vec![whole],
            Some(count) => split(whole, &engines(api, &whole, cpu, request, count)?),
        };
        let signals = (0..DEPTH * stripes.len()).map(|_| Signal::new(api)).collect::<Result<_>>()?;
        Ok(Self { stripes, signals })
    }
}

/// Splits a copy into aligned stripes, one for each engine. A small copy may leave some engines unused.
fn split(whole: Transfer, engines: &[u32]) -> Vec<Transfer> {
    let stride = whole.bytes.div_ceil(engines.len()).next_multiple_of(STRIPE_ALIGNMENT);
    let stripe = |(offset, engine): (usize, &u32)| {
        let shifted = |end: End| End { address: end.address + offset as u64, ..end };
        let bytes = stride.min(whole.bytes - offset);
        Transfer { from: shifted(whole.from), to: shifted(whole.to), bytes, engine: Some(*engine) }
    };
    (0..whole.bytes).step_by(stride).zip(engines).map(stripe).collect()
}

fn engines(api: &Api, whole: &Transfer, cpu: Handle, request: &CopyRequest, count: u32) -> Result<Vec<u32>> {
    let unsupported = |message: String| Err(Error::new(ErrorKind::Unsupported, message));
    let between_gpus = request.from != request.to && request.from != Place::Host && request.to != Place::Host;
    // If one of these variables is 0, the runtime accepts a choice of engine but silently copies with a shader.
    for (variable, applies) in [("HSA_ENABLE_SDMA", true), ("HSA_ENABLE_PEER_SDMA", between_gpus)] {
        if applies && env::var_os(variable).is_some_and(|value| value == "0") {
            return unsupported(format!("{variable}=0 turns the SDMA engines off; unset it to choose among them"));
        }
    }
    // The runtime reports no engines for a copy within one GPU. Ask about a copy from the host instead, since every
    // engine can make both.
    let from = if request.from == request.to { cpu } else { whole.from.agent };
    let mut idle = 0;
    // SAFETY: the call stores one mask.
    unsafe { call!(api, optional hsa_amd_memory_copy_engine_status(whole.to.agent, from, &mut idle)) }.map_err(
        |error| advised(ErrorKind::Unsupported, &error, "a choice of engines takes ROCm 5.6, and idle engines"),
    )?;
    let mut engines: Vec<u32> = (0..u32::BITS).filter(|engine| idle >> engine & 1 == 1).collect();
    if request.to == Place::Host {
        // Prefer engine 1 for device-to-host copies, as the runtime does. That leaves engine 0 for host-to-device.
        engines.sort_by_key(|engine| *engine != 1);
    }
    let offered = engines.len();
    if !(1..=offered).contains(&(count as usize)) {
        return unsupported(format!("the runtime offers {offered} SDMA engines here, not {count}; use 1 to {offered}"));
    }
    engines.truncate(count as usize);
    Ok(engines)
}

impl Queue for Stripes {
    fn method(&self) -> String {
        let engines: Vec<_> = self.stripes.iter().filter_map(|stripe| Some(stripe.engine?.to_string())).collect();
        if engines.is_empty() {
            return "hsa_amd_memory_async_copy".into();
        }
        format!("hsa_amd_memory_async_copy_on_engine {}", engines.join("+"))
    }

    fn copy(&mut self, times: u64) -> Result<()> {
        let slots = (0..self.signals.len()).cycle();
        let started = (0..times).flat_map(|_| &self.stripes).zip(slots).try_for_each(|(stripe, slot)| {
            self.signals[slot].wait(HSA_WAIT_STATE_ACTIVE)?;
            // SAFETY: the signal is idle, the ranges outlive the queue, and every signal is waited for below.
            unsafe { self.signals[slot].start(stripe) }
        });
        self.signals.iter_mut().map(|signal| signal.wait(HSA_WAIT_STATE_ACTIVE)).fold(started, Result::and)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_cover_each_byte_once_and_none_is_empty() {
        let end = |address| End { address, agent: Handle::default() };
        for bytes in [1, 255, 256, 257, 1000, 4096, (1 << 20) + 1] {
            for engines in [&[0][..], &[1, 0], &[2, 3, 4]] {
                let mut covered = 0;
                for stripe in split(Transfer { from: end(0), to: end(1 << 30), bytes, engine: None }, engines) {
                    assert_eq!((stripe.from.address, stripe.to.address), (covered, (1 << 30) + covered));
                    assert!(stripe.bytes > 0);
                    covered += stripe.bytes as u64;
                }
                assert_eq!(covered, bytes as u64);
            }
        }
    }
}
