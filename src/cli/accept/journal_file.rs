//! Where the journal goes.

use std::path::PathBuf;

use anyhow::Result;

use crate::cluster::evidence::Evidence;
use crate::cluster::journal::{self, Journal};
use crate::cluster::limits::ClusterLimits;
use crate::report::Output;
use crate::report::json::Head;
use crate::text::say;

pub fn open_journal(
    path: Option<PathBuf>,
    output: &Output,
    evidence: Evidence,
    limits: ClusterLimits,
) -> Result<Journal> {
    let head = Head { kind: journal::KIND.into(), ..output.head.clone() };
    let usual = || format!("accept-{}-{}.jsonl", head.started.replace(['-', ':'], ""), std::process::id()).into();
    let path = path.unwrap_or_else(usual);
    let journal = Journal::create(&path, &head, evidence, limits)?;
    say(format_args!("the journal is {}", path.display()));
    Ok(journal)
}
