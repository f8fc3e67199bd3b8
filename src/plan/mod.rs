//! A checked, immutable description of a run, and the units that it is typed in.

mod cadence;
mod choice;
mod layout;
mod limits;
mod row;
mod run;
pub mod units;

pub use cadence::Cadence;
pub use choice::{Accelerator, Connect, Memory, NicChoice, Notify, Op, Register, Route, Test, Transport, Verify};
pub use layout::Layout;
pub use limits::Limits;
pub use row::{Length, MAX_BATCH, MAX_DEPTH, MAX_QPS, MAX_THREADS, Role, RowPlan, Tuning};
pub use run::{Fabric, Placement, Plan, Step};
