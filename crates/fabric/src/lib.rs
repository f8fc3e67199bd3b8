//! The switches and the cables between them.
//!
//! The [`sources`] give a [`graph`] and the [`routes`] that flows take over it. [`placement`] chooses flows that cross
//! the links that are wanted. Only the sources touch the outside world. A NIC is known here by a number that the caller
//! chooses.

pub mod cabling;
pub mod graph;
pub mod host_names;
pub mod placement;
pub mod routes;
pub mod siblings;
pub mod sources;
pub mod subnet;
#[cfg(test)]
mod testing;
pub mod tiers;
pub mod traces;
pub mod union_find;
