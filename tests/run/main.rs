//! `server`, `client` and `loopback` when all goes well, on the model NIC and on the real providers.

mod choices;
mod comparing;
mod efa;
mod figures;
mod help;
mod loads;
mod mlx5;
mod output;
mod serving;
mod slow;
#[path = "../support/mod.rs"]
mod support;
