//! Real hosts as a testbed: gives their agents orders, and records what comes back.

mod agents;
mod batches;
mod clocks;
mod culprits;
mod gpu_workers;
mod kubernetes_job;
mod launched_server;
mod links;
mod pod_watch;
mod probers;
mod progress;
mod rank_table;
mod ranks;
mod reading;
mod rounds;
mod shared_launcher;
mod slurm_step;
mod soak_log;

pub use agents::{CheckTerms, Coordinator};
pub use launched_server::LaunchedServer;
pub(crate) use probers::Probers;
pub use ranks::ClusterRanks;
