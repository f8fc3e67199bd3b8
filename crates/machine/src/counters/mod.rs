//! A port's error, retransmit and congestion counters.

mod rise;
mod sampler;
mod snapshot;

pub use rise::{Counters, Rise, show_rises};
pub use sampler::Sampler;
pub use snapshot::{AER_FILES, Snapshot, aer_total, bytes_each_way};
pub use verbs::counter_names::{Class, Meaning};
