//! What traces gave, and what can keep them from giving a graph.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// What one NIC learned of its paths to another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Traced {
    /// The far NIC answered, so that each list of hops is as long as its path.
    pub arrived: bool,
    /// By flow label, the router that answered at each hop.
    pub labels: Vec<(u32, Vec<Option<IpAddr>>)>,
}

/// By the NICs that they go from and to.
pub type Traces = std::collections::BTreeMap<(usize, usize), Traced>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// Few traces were answered at every hop.
    Silence,
    /// Switches answer from the port that their answer leaves by, which says nothing of the probe's way.
    AnswersByTheWayBack,
    /// Leaves reach each other in one hop and by no cable, as through the tunnels of EVPN.
    Overlay,
}
