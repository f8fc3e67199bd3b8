//! The control protocol of client and server.

pub mod channel;
pub mod frame;
pub mod greeting;
pub mod message;
