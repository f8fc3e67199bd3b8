//! `compare`: whether a change helped.

use std::path::PathBuf;

use anyhow::Result;
use base::failure::{Status, fail};
use cluster::collective::result::CollectiveResult;
use cluster::traffic::result::TrafficResult;
use engine::measure::comparison::Comparison;
use engine::measure::copy::CopyResult;
use engine::measure::result::RunResult;
use judge::limits::ClusterLimits;

use super::limit_flags::parse_percent;
use super::output_flags::OutputFlags;
use super::saved::Saved;
use crate::comparing::{Comparable, compare};
use crate::report::Report;

const EXAMPLES: &str = "\
Examples:
  rdma-gpu-bench client node2 --repeat 5 --label before --out a.json
  rdma-gpu-bench compare a.json b.json --out both.html --out junit.xml

Exit status: 1 where B is worse than A by over --max-drop and noise does not account for it; else 3 where B ended early or has a damaged payload; and else 0.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The earlier result of client, loopback, copy, traffic or collective, as JSON
    a: PathBuf,
    /// The later one, of the same kind
    b: PathBuf,
    /// Fail a figure that is worse by more than this [default: 5]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    max_drop: Option<f64>,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn run(flags: Flags) -> Result<Status> {
    let output = flags.output.open::<Comparison>()?;
    output.spare("A", Some(&flags.a))?;
    output.spare("B", Some(&flags.b))?;
    let max_drop = ClusterLimits { max_drop_percent: flags.max_drop, ..ClusterLimits::default() }.checked()?.max_drop();
    let [a, b] = [Saved::open(&flags.a)?, Saved::open(&flags.b)?];
    output.finish(match a.head.kind.as_str() {
        RunResult::KIND => of_saved::<RunResult>(&a, (&b, &b.body()?), max_drop)?,
        CopyResult::KIND => of_saved::<CopyResult>(&a, (&b, &b.body()?), max_drop)?,
        TrafficResult::KIND => of_saved::<TrafficResult>(&a, (&b, &b.body()?), max_drop)?,
        CollectiveResult::KIND => of_saved::<CollectiveResult>(&a, (&b, &b.body()?), max_drop)?,
        kind => fail!(
            Usage,
            "{} is of kind {kind:?}; compare takes results of client, loopback, copy, traffic and collective, and a \
             cluster's go to `report --baseline`",
            a.name()
        ),
    })
}

/// Refuses two results that have no row in common.
pub fn of_saved<R: Comparable>(a: &Saved, (b, later): (&Saved, &R), max_drop: f64) -> Result<Comparison> {
    let comparison = compare([(&a.head, &a.body()?), (&b.head, later)], [a.name(), b.name()], max_drop);
    if comparison.rows.is_empty() {
        fail!(Usage, "no row of {} has the operation, test and size of one of {}", a.name(), b.name());
    }
    Ok(comparison)
}
