//! The client's and the server's half of a run, and the control messages between them.

mod channel;
pub mod client;
pub mod frame;
pub mod greeting;
pub mod ledger;
pub mod link;
pub mod listener;
pub mod loopback;
mod message;
mod reasons;
pub mod result;
mod round;
pub mod session;
pub mod site;
pub mod survey;

use crate::machine::Machine;
use crate::machine::pairing::PairMap;

/// What an end is told of its own machine.
#[derive(Clone)]
pub struct Surroundings {
    pub pairs: PairMap,
    /// What is wrong between this NIC and this GPU, or host memory.
    pub examine: fn(&Machine, nic: &str, gpu: Option<&str>) -> Vec<String>,
}

/// mlx5 would have the CPU copy small payloads out of completions, which crashes on device memory.
///
/// # Safety
/// The process has one thread, since this changes its environment.
pub unsafe fn spare_device_memory() {
    // SAFETY: the caller's promise.
    unsafe { std::env::set_var("MLX5_SCATTER_TO_CQE", "0") };
}
