//! The `rdma-gpu-bench` command. This crate offers no Rust API: what is public serves its own binary and benches.

mod cli;
#[doc(hidden)]
pub mod cluster;
mod doctor;
mod failure;
mod interrupt;
mod machine;
#[doc(hidden)]
pub mod measure;
mod peer;
mod perftest;
#[doc(hidden)]
pub mod plan;
#[doc(hidden)]
pub mod report;
mod text;
mod verbs;

#[doc(hidden)]
pub use cli::main;
