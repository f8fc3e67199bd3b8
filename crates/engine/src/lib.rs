//! Moves data and measures it.
//!
//! A [`step`] is a set of flows that start together. Each NIC that takes part is a [`rank`], which connects its ends of
//! the flows through a [`transport`] and runs the loops of [`measure`] on them. A [`session`] joins the ranks of a client
//! and a server.

pub mod doctor;
pub mod endpoint;
pub mod measure;
pub mod memory;
pub mod probe;
pub mod protocol;
pub mod rank;
pub mod server;
pub mod session;
pub mod step;
pub mod transport;
