//! `accept` and `report`.

mod bad_input;
mod blame;
#[path = "../../benches/simulation/mod.rs"]
mod simulation;
#[path = "../support/mod.rs"]
mod support;
