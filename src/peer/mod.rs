//! The client's and the server's half of a run, and the control messages between them.

pub mod result;
