//! A cluster's limits, from flags and from a file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Deserializer};

use crate::cluster::limits::ClusterLimits;
use crate::failure::{fail, failure};
use crate::files::read_text;
use crate::plan::units::{parse_duration, parse_gbps};

/// The flags, which are also the keys of a limits file.
#[derive(clap::Args, Default, PartialEq, Deserialize)]
#[command(next_help_heading = "Limits")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct LimitFlags {
    /// The rate that was ordered, in Gb/s [default: what each rail's ports and PCIe links carry]
    #[arg(long, value_name = "GBPS", value_parser = parse_gbps)]
    #[serde(alias = "expect_gbps")]
    expect_gbps: Option<f64>,
    /// Fail under this share of the expected rate [default: 90]
    #[arg(long, value_name = "PERCENT")]
    #[serde(alias = "fail_percent")]
    fail_percent: Option<f64>,
    /// Warn under this share of the rail's median [default: 95]
    #[arg(long, value_name = "PERCENT")]
    #[serde(alias = "warn_percent")]
    warn_percent: Option<f64>,
    /// Fail above this many times the rail's median latency [default: 2]
    #[arg(long, value_name = "TIMES")]
    #[serde(alias = "latency_factor")]
    latency_factor: Option<f64>,
    /// Fail above this latency at p50, as in 8us
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    #[serde(alias = "max_latency", deserialize_with = "time")]
    max_latency: Option<Duration>,
    /// Fail a host with fewer NICs on the fabric
    #[arg(long, value_name = "N")]
    #[serde(alias = "expect_nics")]
    expect_nics: Option<usize>,
    /// Fail a host with fewer GPUs
    #[arg(long, value_name = "N")]
    #[serde(alias = "expect_gpus")]
    expect_gpus: Option<usize>,
    /// Fail a figure that has fallen further than this from the baseline's [default: 5]
    #[arg(long, value_name = "PERCENT", value_parser = |text: &str| text.trim_end_matches('%').parse::<f64>())]
    #[serde(alias = "max_drop")]
    pub max_drop: Option<f64>,
    /// A TOML file with these flags as its keys; a flag outranks it
    #[arg(long = "limits", value_name = "FILE")]
    #[serde(skip)]
    file: Option<PathBuf>,
}

fn time<'de, D: Deserializer<'de>>(text: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&String::deserialize(text)?).map(Some).map_err(serde::de::Error::custom)
}

impl LimitFlags {
    /// `limits`, changed by the file and then by the flags.
    pub fn apply(&self, limits: ClusterLimits) -> Result<ClusterLimits> {
        let file = self.file.as_deref().map(Self::read).transpose()?.unwrap_or_default();
        self.over(file.over(limits)).checked()
    }

    pub fn are_given(&self) -> bool {
        *self != Self::default()
    }

    /// Whether any is given but `--max-latency` and `--max-drop`, which a single run has too.
    pub fn need_a_cluster(&self) -> bool {
        *self != Self { max_latency: self.max_latency, max_drop: self.max_drop, ..Self::default() }
    }

    pub fn max_latency_us(&self) -> Option<f64> {
        self.max_latency.map(|time| time.as_nanos() as f64 / 1e3)
    }

    fn read(path: &Path) -> Result<Self> {
        let text = read_text(path, 1)?;
        let limits: Self = toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            // Quoted like this, a character that only looks like a space shows.
            let written: String = text.lines().nth(line - 1).unwrap_or_default().chars().take(80).collect();
            failure!(Usage, "{}, line {line}: {}; it reads {written:?}", path.display(), error.message())
        })?;
        if !limits.are_given() {
            fail!(Usage, "{} sets no limit; write one as in `expect-gbps = 400`", path.display());
        }
        Ok(limits)
    }

    fn over(&self, limits: ClusterLimits) -> ClusterLimits {
        ClusterLimits {
            expect_gbps: self.expect_gbps.or(limits.expect_gbps),
            fail_percent: self.fail_percent.unwrap_or(limits.fail_percent),
            warn_percent: self.warn_percent.unwrap_or(limits.warn_percent),
            latency_factor: self.latency_factor.unwrap_or(limits.latency_factor),
            max_latency_us: self.max_latency_us().or(limits.max_latency_us),
            max_drop_percent: self.max_drop.or(limits.max_drop_percent),
            expect_nics: self.expect_nics.or(limits.expect_nics),
            expect_gpus: self.expect_gpus.or(limits.expect_gpus),
        }
    }
}
