//! The judge of a cluster that is in use. It has the parts, the claims and the findings of `accept`, and these differ:
//! its measurements are probes that run side by side, and its findings open and close over time.

mod blame;
mod episodes;
mod outliers;
mod result;
mod symptoms;

pub use blame::{Losses, Sample, Shown, blame, grade_burst, grade_losses};
pub use episodes::{Episodes, Seen, Sign, WatchFinding};
pub use outliers::{BUSY_SHARE, outliers};
pub use result::{Counted, HostState, NicState, Probes, WatchResult, WatchedHost, WatchedNic};
pub use symptoms::{SignKind, Symptom};
