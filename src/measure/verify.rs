//! The steps that both ends take after traffic: agree on what has landed, flush it, and check the payload.

use anyhow::Result;

use super::payload::{Payload, PayloadCheck};
use super::workers::Workers;
use crate::failure::fail;
use crate::plan::{Role, RowPlan, Test};
use crate::transport::{Guarantees, Queues};

/// No run posts this many requests, so a higher count is a lie that could overflow a sum.
const MAX_POSTED: u64 = 1 << 62;

/// The messages on each queue pair since the row began, at a moment when none is in flight.
#[derive(Clone)]
pub struct Counts {
    /// What this end has posted, and what its peer has.
    pub own: Vec<u64>,
    pub peers: Vec<u64>,
    /// What this end's receives have taken, where they show that some of the peer's were lost.
    pub received: Option<Vec<u64>>,
}

impl Counts {
    pub fn none(row: &RowPlan) -> Self {
        let zeros = vec![0; row.qps as usize];
        Self { own: zeros.clone(), peers: zeros.clone(), received: row.counts_loss().then_some(zeros) }
    }

    /// How many slots of this end's target have been gone through. A send that is lost takes none.
    pub fn landed(&self, row: &RowPlan) -> &[u64] {
        match (row.op.needs(), &self.received) {
            (needs, _) if needs.returns_payload => &self.own,
            (needs, Some(received)) if needs.consumes_receive => received,
            _ => &self.peers,
        }
    }
}

/// The other end's part in a check, over whichever protocol the two speak.
pub trait CheckPeer {
    /// Returns once both ends have flushed.
    fn flushed(&self) -> Result<()>;

    fn exchange_checks(&self, own: &PayloadCheck) -> Result<PayloadCheck>;
}

/// Takes in the last of what the peer has posted on each queue pair.
pub fn settle<Q: Queues>(workers: &mut Workers<Q>, role: Role, peer_posted: Vec<u64>) -> Result<Counts> {
    let row = workers.row;
    if peer_posted.len() != row.qps as usize || peer_posted.iter().any(|posted| *posted > MAX_POSTED) {
        fail!(Protocol, "the peer's count of its messages makes no sense");
    }
    if row.test == Test::Bw && row.receives(role) {
        workers.receive(Some(&peer_posted), &|| Ok(()))?;
    }
    Ok(Counts {
        own: workers.posted(),
        peers: peer_posted,
        received: row.counts_loss().then(|| workers.received_by_queue()),
    })
}

/// Checks at both ends the messages that landed between two results of [`settle`].
pub fn check<Q: Queues>(
    workers: &mut Workers<Q>,
    payload: &Payload,
    guarantees: &Guarantees,
    [before, after]: [&Counts; 2],
    role: Role,
    peer: &dyn CheckPeer,
) -> Result<PayloadCheck> {
    if guarantees.needs_flush {
        workers.flush()?;
    }
    peer.flushed()?;
    let own = payload.check(before, after)?;
    let theirs = peer.exchange_checks(&own)?;
    Ok(own.with_peers(theirs, role))
}
