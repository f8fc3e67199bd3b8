//! The two ends of a run.

pub mod client;
mod connection;
mod link;
pub mod loopback;
mod merge;
pub mod nics;
pub mod preflight;
mod reasons;
pub mod server;
