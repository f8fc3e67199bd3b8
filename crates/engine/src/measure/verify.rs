//! What both ends count after traffic, and what their checks of the payload find.

use anyhow::Result;
use base::failure::fail;
use plan::{FlowSpec, Role};
use serde::{Deserialize, Serialize};

/// No run posts this many requests, so a higher count is a lie that could overflow a sum.
const MAX_POSTED: u64 = 1 << 62;

/// The messages on each queue pair since the flow was connected, at a moment when none is in flight.
#[derive(Clone)]
pub struct Counts {
    /// What this end has posted, and what its peer has.
    pub own: Vec<u64>,
    pub peers: Vec<u64>,
    /// What this end's receives have taken, where they show that some of the peer's were lost.
    pub received: Option<Vec<u64>>,
}

/// How many bytes were compared, and the first that was wrong.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PayloadCheck {
    pub bytes: u64,
    pub mismatch: Option<String>,
}

impl Counts {
    pub fn none(spec: &FlowSpec) -> Self {
        let zeros = vec![0; spec.qps as usize];
        Self { own: zeros.clone(), peers: zeros.clone(), received: spec.counts_loss().then_some(zeros) }
    }

    /// How many slots of this end's target have been gone through. A send that is lost takes none.
    pub fn landed(&self, spec: &FlowSpec) -> &[u64] {
        match (spec.op.needs(), &self.received) {
            (needs, _) if needs.returns_payload => &self.own,
            (needs, Some(received)) if needs.consumes_receive => received,
            _ => &self.peers,
        }
    }
}

/// Refuses a peer's count of what it has posted on each queue pair, unless it can be true.
pub fn check_posted(spec: &FlowSpec, posted: &[u64]) -> Result<()> {
    if posted.len() != spec.qps as usize || posted.iter().any(|posted| *posted > MAX_POSTED) {
        fail!(Protocol, "the peer's count of its messages makes no sense");
    }
    Ok(())
}

impl PayloadCheck {
    /// This check, which is `role`'s, and its peer's as one.
    pub fn with_peers(self, peer: PayloadCheck, role: Role) -> Self {
        let on = |role: Role, mismatch: Option<String>| Some(format!("in the {role}'s memory, {}", mismatch?));
        Self {
            bytes: self.bytes.saturating_add(peer.bytes),
            mismatch: on(role, self.mismatch).or(on(role.other(), peer.mismatch)),
        }
    }
}
