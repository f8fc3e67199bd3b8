//! Machines as they are really built, on model NICs and GPUs. Each passes `doctor` and `accept` with no flag that
//! concerns its hardware, and fails for a fault that is planted in it.

mod lost_cpu;
mod machines;
#[path = "../cluster/model.rs"]
#[allow(dead_code, reason = "tests/cluster uses the rest")]
mod model;
#[path = "../cluster/one_switch.rs"]
mod one_switch;
mod slow;
#[path = "../support/mod.rs"]
mod support;
#[path = "../machine/tree.rs"]
#[allow(dead_code, reason = "tests/machine uses the rest")]
mod tree;
