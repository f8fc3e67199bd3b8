//! A checked, immutable description of a run, and the units that it is typed in.

mod choice;
mod limits;
pub mod units;

pub use choice::{Accelerator, Connect, Memory, NicChoice, Notify, Op, Register, Route, Test, Transport, Verify};
pub use limits::Limits;
