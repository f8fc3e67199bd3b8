//! The two ends of a run.

pub mod candidates;
pub mod client;
pub mod endpoint;
pub mod loopback;
pub mod mesh;
mod monitor;
pub mod preflight;
mod reasons;
mod row;
pub mod server;
pub mod several;
mod transports;
