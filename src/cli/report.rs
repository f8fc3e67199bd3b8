//! `report`: a saved result in another format, or judged anew.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::output_flags::OutputFlags;
use crate::cluster::evidence::Evidence;
use crate::cluster::limits::{LimitFlags, Limits};
use crate::cluster::verdict::Acceptance;
use crate::cluster::{hosts, journal, judge, read_text};
use crate::failure::{Status, fail, failure};
use crate::measure::copy::CopyResult;
use crate::report::Report;
use crate::report::json::{self, Head};

const EXAMPLES: &str = "\
For a cluster, --out also takes .xml (JUnit), .prom (Prometheus) and .exclude (the hosts that Slurm should avoid).
Limits that are not given stay as they were. The exit status is that of the result.

Examples:
  rdma-gpu-bench report result.json --out sign-off.html
  rdma-gpu-bench report result.json --expect-gbps 400 --fail-percent 95
  rdma-gpu-bench report accept-20270104T091500Z-4242.jsonl --out result.json";

/// All pairs of a thousand hosts come to about a third of it.
const MAX_MEBIBYTES: u64 = 8192;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// The JSON result of any command, or the journal of `accept`
    #[arg(value_name = "RESULT")]
    file: PathBuf,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn run(flags: Flags) -> Result<Status> {
    let saved = Saved::open(&flags.file)?;
    match saved.head.kind.as_str() {
        Acceptance::KIND if !flags.limits.are_given() => flags.show(&saved, saved.acceptance()?),
        Acceptance::KIND | journal::KIND => {
            let (evidence, limits) = saved.evidence()?;
            let limits = flags.limits.apply(limits)?;
            limits.check_cover(&evidence.settings)?;
            flags.show(&saved, judge::judge(evidence, limits))
        }
        kind if flags.limits.are_given() => fail!(Usage, "these limits do not apply to a result of kind {kind:?}"),
        CopyResult::KIND => flags.show(&saved, saved.body::<CopyResult>()?),
        kind => fail!(Usage, "{} is of kind {kind:?}, which this version cannot show", flags.file.display()),
    }
}

impl Flags {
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
        self.check_hosts(&result.evidence).map(|()| result)
    }

    /// What a cluster's run learned, and the limits that it was judged under.
    pub fn evidence(&self) -> Result<(Evidence, Limits)> {
        if self.head.kind != journal::KIND {
            return self.acceptance().map(|result| (result.evidence, result.limits));
        }
        let (evidence, limits) = journal::read(&self.text).with_context(|| self.name())?;
        self.check_hosts(&evidence).map(|()| (evidence, limits))
    }

    /// They go on to ssh and into exclude lists, like those that are typed.
    fn check_hosts(&self, evidence: &Evidence) -> Result<()> {
        let checked = evidence.hosts.iter().try_for_each(|host| hosts::check(&host.name));
        checked.map_err(|why| failure!(Usage, "{}: {why}", self.name()))
    }
}
