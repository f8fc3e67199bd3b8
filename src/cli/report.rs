//! `report`: a saved result in another format, or judged anew.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::accept::fabric_flags::read_plan;
use super::limit_flags::LimitFlags;
use super::output_flags::OutputFlags;
use crate::cluster::evidence::Evidence;
use crate::cluster::limits::ClusterLimits;
use crate::cluster::traffic::result::TrafficResult;
use crate::cluster::verdict::Acceptance;
use crate::cluster::{cabling, hosts, journal, judge};
use crate::doctor::Diagnosis;
use crate::doctor::inventory::Inventory;
use crate::failure::{Status, fail, failure};
use crate::files::read_text;
use crate::measure::copy::CopyResult;
use crate::measure::result::RunResult;
use crate::plan::units::parse_gbps;
use crate::plan::{Limits, Test};
use crate::report::Report;
use crate::report::json::{self, Head};

const EXAMPLES: &str = "\
For a cluster, --out also takes .xml (JUnit), .prom (Prometheus) and .exclude (the hosts that Slurm should avoid).
Limits that are not given stay as they were. The exit status is that of the result.

Examples:
  rdma-gpu-bench report result.json --out sign-off.html
  rdma-gpu-bench report result.json --expect-gbps 400 --fail-percent 95
  rdma-gpu-bench report run.json --min-gbps 360 --max-latency 5us
  rdma-gpu-bench report accept-20270104T091500Z-4242.jsonl --out result.json";

/// All pairs of a thousand hosts come to about half of it.
const MAX_MEBIBYTES: u64 = 8192;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The JSON result of any command, or the journal of `accept`
    #[arg(value_name = "RESULT")]
    result: PathBuf,
    #[command(flatten)]
    limits: LimitFlags,
    /// For a cluster: hold its NICs' switch ports against this plan, as `accept --cabling` does
    #[arg(long, value_name = "FILE")]
    cabling: Option<PathBuf>,
    /// For a run: the least bandwidth, in each direction; for traffic, of each flow
    #[arg(long, value_name = "GBPS", value_parser = parse_gbps, help_heading = "Limits")]
    min_gbps: Option<f64>,
    /// For a run or traffic: the least bandwidth of the worst interval
    #[arg(long, value_name = "GBPS", value_parser = parse_gbps, help_heading = "Limits")]
    min_interval_gbps: Option<f64>,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn run(flags: Flags) -> Result<Status> {
    let saved = Saved::open(&flags.result)?;
    let of_a_run = flags.min_gbps.or(flags.min_interval_gbps).is_some();
    let of_a_cluster = flags.limits.are_given() || flags.cabling.is_some();
    match saved.head.kind.as_str() {
        kind if flags.cabling.is_some() && ![Acceptance::KIND, journal::KIND].contains(&kind) => {
            fail!(Usage, "--cabling needs a result of `accept`, and this is of kind {kind:?}")
        }
        RunResult::KIND if !flags.limits.need_a_cluster() => flags.show(&saved, flags.judge_run(saved.body()?)?),
        TrafficResult::KIND if !flags.limits.need_a_cluster() => {
            flags.show(&saved, flags.judge_traffic(saved.body()?)?)
        }
        Acceptance::KIND | journal::KIND if of_a_run => {
            fail!(Usage, "a cluster's limits are --expect-gbps and --fail-percent")
        }
        Acceptance::KIND if !of_a_cluster => flags.show(&saved, saved.acceptance()?),
        Acceptance::KIND | journal::KIND => {
            let (mut evidence, limits) = saved.evidence()?;
            if let Some(path) = &flags.cabling {
                evidence.cabling = read_plan(path)?;
                cabling::check(&evidence)?;
            }
            let limits = flags.limits.apply(limits)?;
            limits.check_cover(&evidence.settings)?;
            flags.show(&saved, judge::judge(evidence, limits))
        }
        kind if of_a_run || of_a_cluster => fail!(Usage, "these limits do not apply to a result of kind {kind:?}"),
        Inventory::KIND => flags.show(&saved, saved.body::<Inventory>()?),
        Diagnosis::KIND => flags.show(&saved, saved.body::<Diagnosis>()?),
        CopyResult::KIND => flags.show(&saved, saved.body::<CopyResult>()?),
        kind => fail!(Usage, "{} is of kind {kind:?}, which this version cannot show", flags.result.display()),
    }
}

impl Flags {
    fn judge_run(&self, mut run: RunResult) -> Result<RunResult> {
        let max_latency_us = self.limits.max_latency_us();
        let given = [(self.min_gbps.or(self.min_interval_gbps), Test::Bw), (max_latency_us, Test::Lat)];
        for (_, test) in given.iter().filter(|(limit, _)| limit.is_some()) {
            if !run.results.iter().any(|row| row.test() == *test || (row.test(), *test) == (Test::Transfer, Test::Bw)) {
                fail!(Usage, "a limit covers no row, because the run has no {test} test");
            }
        }
        run.limits = self.over(run.limits);
        run.results.iter_mut().for_each(|row| row.judge(&run.limits));
        Ok(run)
    }

    fn judge_traffic(&self, mut traffic: TrafficResult) -> Result<TrafficResult> {
        if self.limits.max_latency_us().is_some() && traffic.probe.is_none() {
            fail!(Usage, "--max-latency covers nothing, because the traffic had no --probe");
        }
        traffic.limits = self.over(traffic.limits);
        traffic.judge();
        Ok(traffic)
    }

    fn over(&self, limits: Limits) -> Limits {
        Limits {
            min_gbps: self.min_gbps.or(limits.min_gbps),
            min_interval_gbps: self.min_interval_gbps.or(limits.min_interval_gbps),
            max_latency_us: self.limits.max_latency_us().or(limits.max_latency_us),
        }
    }

    fn show<R: Report>(&self, saved: &Saved, body: R) -> Result<Status> {
        let mut output = self.output.open::<R>()?;
        output.head = Head { kind: R::KIND.into(), ..saved.head.clone() };
        output.finish(body)
    }
}

/// A result or a journal that this version can read.
pub struct Saved<'a> {
    path: &'a Path,
    head: Head,
    text: String,
}

impl<'a> Saved<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let text = read_text(path, MAX_MEBIBYTES)?;
        // A journal's head is its first line. A result's is the whole of it, on one line or on many.
        let first_line = text.trim_start().lines().next().unwrap_or_default();
        let is_whole = serde_json::from_str::<serde::de::IgnoredAny>(first_line).is_ok();
        let head = Head::read(if is_whole { first_line } else { &text }).with_context(|| path.display().to_string())?;
        Ok(Self { path, head, text })
    }

    fn name(&self) -> String {
        self.path.display().to_string()
    }

    fn body<R: Report>(&self) -> Result<R> {
        Ok(json::read(&self.text).with_context(|| self.name())?.body)
    }

    fn acceptance(&self) -> Result<Acceptance> {
        let result: Acceptance = self.body()?;
        self.check(&result.evidence).map(|()| result)
    }

    /// What a cluster's run learned, and the limits that it was judged under.
    pub fn evidence(&self) -> Result<(Evidence, ClusterLimits)> {
        if self.head.kind != journal::KIND {
            return self.acceptance().map(|result| (result.evidence, result.limits));
        }
        let (evidence, limits) = journal::read(&self.text).with_context(|| self.name())?;
        self.check(&evidence).map(|()| (evidence, limits))
    }

    /// Its hosts go on to ssh and into exclude lists, like those that are typed.
    fn check(&self, evidence: &Evidence) -> Result<()> {
        if evidence.fabric.as_ref().is_some_and(|fabric| !fabric.is_whole()) {
            fail!(Usage, "{}: its `fabric` speaks of a switch or a link that it does not list", self.name());
        }
        let checked = evidence.hosts.iter().try_for_each(|host| hosts::check(&host.name));
        checked.map_err(|why| failure!(Usage, "{}: {why}", self.name()))
    }
}
