//! The steps that both ends take after traffic: agree on what has landed, flush it, and check the payload.

use anyhow::Result;

use super::payload::{Payload, PayloadCheck};
use super::workers::Workers;
use crate::failure::fail;
use crate::plan::{Role, Test};
use crate::transport::{Guarantees, Queues};

/// No run posts this many requests, so a higher count is a lie that could overflow a sum.
const MAX_POSTED: u64 = 1 << 62;

/// The other end's part in a check, over whichever protocol the two speak.
pub trait CheckPeer {
    /// Returns once both ends have flushed.
    fn flushed(&self) -> Result<()>;

    fn exchange_checks(&self, own: &PayloadCheck) -> Result<PayloadCheck>;
}

/// Takes in the last of what the peer has posted on each queue pair. Gives how many messages each has brought to this end.
pub fn settle<Q: Queues>(workers: &mut Workers<Q>, role: Role, peer_posted: Vec<u64>) -> Result<Vec<u64>> {
    let row = workers.row;
    if peer_posted.len() != row.qps as usize || peer_posted.iter().any(|posted| *posted > MAX_POSTED) {
        fail!(Protocol, "the peer's count of its messages makes no sense");
    }
    if row.test == Test::Bw && row.receives(role) {
        workers.receive(Some(&peer_posted), &|| Ok(()))?;
    }
    Ok(if row.op.needs().returns_payload { workers.posted() } else { peer_posted })
}

/// Checks at both ends the messages that landed between two results of [`settle`].
pub fn check<Q: Queues>(
    workers: &mut Workers<Q>,
    payload: &Payload,
    guarantees: &Guarantees,
    [before, after]: [&[u64]; 2],
    role: Role,
    peer: &dyn CheckPeer,
) -> Result<PayloadCheck> {
    if guarantees.needs_flush {
        workers.flush()?;
    }
    peer.flushed()?;
    let own = payload.check(before.iter().zip(after).map(|(from, to)| *from..*to))?;
    let theirs = peer.exchange_checks(&own)?;
    Ok(own.with_peers(theirs, role))
}
