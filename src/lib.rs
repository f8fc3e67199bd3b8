//! The `rdma-gpu-bench` command. This crate offers no Rust API: what is public serves its own binary and benches.

mod cli;
mod comparing;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
#[doc(hidden)]
pub mod report;

#[doc(hidden)]
pub use cli::main;
