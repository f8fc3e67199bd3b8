//! The `rdma-gpu-bench` command. This crate offers no Rust API: what is public serves its own binary and benches.

mod checks;
mod cli;
#[doc(hidden)]
pub mod cluster;
mod doctor;
#[doc(hidden)]
pub mod fabric;
mod failure;
mod files;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod interrupt;
mod machine;
#[doc(hidden)]
pub mod measure;
mod memory;
mod net;
mod perftest;
#[doc(hidden)]
pub mod plan;
mod process;
mod protocol;
#[doc(hidden)]
pub mod report;
mod server;
mod session;
mod spawn;
mod statistics;
mod strangers;
mod text;
#[doc(hidden)]
pub mod time;
mod transport;
mod verbs;
mod words;

#[doc(hidden)]
pub use cli::main;
