//! `accept` and `report`.

mod bad_input;
mod blame;
mod efa_hosts;
mod fat_trees;
mod faults;
mod fleets;
mod jobs;
mod keeping;
mod launching;
mod model;
mod one_switch;
mod properties;
mod reports;
mod retests;
#[path = "../../benches/simulation/mod.rs"]
mod simulation;
mod snapshots;
#[path = "../support/mod.rs"]
mod support;
mod topology_files;
mod traffic;
mod wiring;
