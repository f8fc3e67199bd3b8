//! Plumbing that every crate of the program may use. It knows nothing of RDMA.

pub mod failure;
pub mod files;
pub mod hosts;
pub mod interrupt;
pub mod net;
pub mod process;
pub mod spawn;
pub mod statistics;
pub mod text;
pub mod time;
pub mod unauthenticated;
pub mod words;

/// The version of this release.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
