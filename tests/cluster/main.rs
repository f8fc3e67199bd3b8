//! `accept` and `report`.

mod bad_input;
mod blame;
mod faults;
mod jobs;
mod keeping;
mod launching;
mod model;
mod reports;
#[path = "../../benches/simulation/mod.rs"]
mod simulation;
mod snapshots;
#[path = "../support/mod.rs"]
mod support;
