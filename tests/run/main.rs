//! `server`, `client` and `loopback` when all goes well, on the model NIC.

mod choices;
mod figures;
mod output;
mod serving;
#[path = "../support/mod.rs"]
mod support;
