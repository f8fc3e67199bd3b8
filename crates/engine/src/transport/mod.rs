//! The ways of connecting a flow, and what each guarantees.

mod guarantees;
mod interface;
pub mod rdma;
pub mod tcp;

pub use guarantees::Guarantees;
pub use interface::{Address, Connect, Connected, Granted, RdmaAddress, Transport};
