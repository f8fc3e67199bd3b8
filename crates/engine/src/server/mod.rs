//! The server: its port, admitting clients, and the locks that their processes share.

pub mod listener;
pub mod locks;
mod watchdog;

pub use watchdog::end_if_stuck;
