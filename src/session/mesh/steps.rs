//! The steps that a coordinator takes all ranks through, and their answers. The two are one release.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::machine::counters::Counters;
use crate::measure::mesh::rounds::Amount;
use crate::measure::mesh::{Streamed, Window};
use crate::measure::row::Probe;
use crate::plan::{PathOptions, Placement, Role, Sweep};
use crate::protocol::wire;
use crate::verbs::path::Offer;

/// It is answered with [`Answer::Opened`].
#[derive(Serialize, Deserialize)]
pub struct RankPlan {
    pub placement: Placement,
    pub options: PathOptions,
}

/// What a rank's peers must know of it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "(wire::Offer, Vec<u16>)", into = "(wire::Offer, Vec<u16>)")]
pub struct Introduction {
    pub offer: Offer,
    pub pkeys: Vec<u16>,
}

/// One end of a connection between two ranks.
#[derive(Serialize, Deserialize)]
pub struct LinkPlan {
    pub purpose: Purpose,
    pub posts: bool,
    pub peer: Introduction,
    /// Of one row.
    pub sweep: Sweep,
    pub seed: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Flow,
    /// Those that a rank posts to are in the order of the barrier's steps, and so are the others.
    Barrier,
    Probe,
}

/// Lists are in the order of a rank's links, or of those among them that are flows.
#[derive(Serialize, Deserialize)]
pub enum Step {
    Create(Vec<LinkPlan>),
    /// The peers' addresses.
    Connect(Vec<wire::RdmaAddress>),
    /// Measure the probe while nothing else is sent.
    Idle,
    /// From this time of the host's monotonic clock.
    Stream {
        at: Duration,
        window: Window,
        probes: bool,
    },
    /// By flow.
    Rounds {
        amounts: Vec<Amount>,
        count: u32,
    },
    /// By flow, what has been posted on each queue pair, or nothing where it failed.
    Check(Vec<Option<Vec<u64>>>),
}

/// `posted` is by flow that the rank posts to.
#[derive(Serialize, Deserialize)]
pub enum Answer {
    Opened(Introduction),
    Created(Vec<wire::RdmaAddress>),
    Connected {
        emulated: Option<String>,
        warnings: Vec<String>,
    },
    Idled,
    Streamed {
        streamed: Streamed,
        posted: Vec<Vec<u64>>,
        probe: Option<Box<Probe>>,
        counters: Counters,
    },
    Timed {
        nanoseconds: Vec<u64>,
        posted: Vec<Vec<u64>>,
    },
    /// By flow, the first byte that was wrong at this end.
    Checked(Vec<Option<String>>),
    /// No answer yet: the rank is alive, and its step goes on.
    Working,
}

impl LinkPlan {
    pub fn role(&self) -> Role {
        if self.posts { Role::Client } else { Role::Server }
    }
}

impl From<(wire::Offer, Vec<u16>)> for Introduction {
    fn from((offer, pkeys): (wire::Offer, Vec<u16>)) -> Self {
        Self { offer: offer.into(), pkeys }
    }
}

impl From<Introduction> for (wire::Offer, Vec<u16>) {
    fn from(own: Introduction) -> Self {
        (own.offer.into(), own.pkeys)
    }
}
