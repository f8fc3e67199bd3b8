//! The control protocol of client and server. Every release speaks version 1 of it.

pub mod capability;
pub mod channel;
pub mod frame;
pub mod greeting;
pub mod message;
mod steps;
pub mod wire;
