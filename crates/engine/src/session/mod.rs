//! The two ends of a run.

mod answer;
pub mod client;
mod connection;
mod controls;
mod diagnosis;
mod expectation;
mod link;
pub mod loopback;
mod merge;
pub mod nics;
pub mod preflight;
mod reasons;
mod repeats;
pub mod server;
