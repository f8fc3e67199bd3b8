//! A rank: one NIC's ends of any number of flows, on a thread that takes orders for as long as it is kept.
//!
//! It keeps its device, its memory's registration route and its queue pairs until it is told otherwise.

mod control;
mod ends;
mod flow_end;
mod handle;
mod orders;
mod peers;
mod phase;
mod recorder;
mod rounds;
mod service;

pub use ends::Budget;
pub use handle::RankHandle;
pub use orders::{
    Amount, Answer, Arming, EndAddress, EndPlan, Figures, FlowId, Introduction, Order, Outcome, Part, RoundPart,
    Settled, Start,
};
pub use peers::{Peers, Site};
