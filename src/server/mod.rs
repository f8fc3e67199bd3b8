//! The server: its port, admitting clients, and the locks that their processes share.

pub mod listener;
pub mod locks;
mod log;
mod watchdog;

pub use log::log;
pub use watchdog::end_if_stuck;
