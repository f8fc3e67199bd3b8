//! Real hosts as a testbed: gives their agents orders, and records what comes back.

mod agents;
mod clocks;
mod links;
mod progress;
mod rank_table;
mod ranks;
mod reading;
mod rounds;
mod slurm_step;
mod soak_log;

pub use agents::{CheckTerms, Coordinator};
pub use ranks::ClusterRanks;
