//! The rules. Each is a function from the graded evidence, and the faults found so far, to further faults.

pub mod carried;
pub mod changes;
pub mod counters;
pub mod doctor;
pub mod hidden_links;
pub mod incast;
pub mod inventory;
pub mod leaves;
pub mod links;
pub mod loopback;
pub mod majority;
pub mod miswiring;
pub mod node;
pub mod paths;
pub mod rail;
pub mod slower;
pub mod stalls;
pub mod switches;
pub mod unexplained;
pub mod unproven;
pub mod wire;

use super::fault::{Fault, Faults};
use super::graded::Graded;

/// It judges all its subjects before any of its faults is added, so their order does not matter.
pub type Rule = for<'a> fn(&Graded<'a>, &Faults<'a>) -> Vec<Fault<'a>>;
