//! What the library's rings have shown, and which to run next. The judge and the planner both ask this.
//!
//! Every rank of a ring sees its slowest link, so one ring names nobody. A ring that meets its bar proves all its hosts.
//! One that misses it is laid at a host only if all the others have been proved.

mod results;
mod search;
mod variables;

pub use results::{Group, Outcome, Rings, Tried};
pub use search::Conclusion;
pub use variables::{Change, Variable};
