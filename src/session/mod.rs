//! The two ends of a run.

pub mod candidates;
pub mod client;
pub mod endpoint;
pub mod loopback;
mod monitor;
pub mod preflight;
mod reasons;
mod row;
pub mod server;
pub mod several;
mod transports;
