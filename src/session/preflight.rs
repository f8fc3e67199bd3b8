//! Trying an end's memory on its NIC before there is a peer.

use anyhow::Result;

use super::candidates::Candidates;
use super::endpoint::Endpoint;
use crate::machine::pairing::PairMap;
use crate::plan::{PathOptions, Placement, Role};
use crate::verbs::path;

/// Registers a buffer with the NIC that a peer like this end would be given.
pub fn check_registration(placement: &Placement, options: PathOptions, pairs: &PairMap) -> Result<()> {
    let candidates = Candidates::new(placement, options.clone(), pairs)?;
    let path = path::choose(&candidates.offer, &candidates.offer, &options)?;
    Endpoint::new(candidates, Some(&path), Role::Server, 1, &[])?.open_rdma(path).map(drop)
}
