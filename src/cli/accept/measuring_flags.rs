//! What to measure.

use std::time::Duration;

use anyhow::Result;
use backends::Kind;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::cluster::hosts;
use crate::cluster::settings::Settings;
use crate::failure::{fail, failure};
use crate::plan::Test;
use crate::plan::units::{parse_duration, parse_size};

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
pub struct MeasuringFlags {
    /// host, rocm, mlu or cuda; each NIC uses the accelerator nearest to it [default: host]
    #[arg(long, value_name = "KIND")]
    mem: Option<Kind>,
    /// The rails to test, by what most hosts call their NICs, as in 'mlx5_[0-7]' [default: all]
    #[arg(long, value_name = "LIST")]
    nic: Vec<String>,
    /// Rails to leave out, such as a front-end NIC's
    #[arg(long, value_name = "LIST")]
    exclude_nic: Vec<String>,
    /// Write bandwidth, read latency, or both [default: bw,lat]
    #[arg(long, value_delimiter = ',', value_parser = tests())]
    test: Vec<Test>,
    /// Of each test of each measurement [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Of a message in the bandwidth test [default: 1M]
    #[arg(long, value_parser = parse_size)]
    size: Option<u64>,
    /// Requests in flight on each queue pair in the bandwidth test [default: 128]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,
    /// Queue pairs in the bandwidth test [default: 4]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    qps: Option<u32>,
    /// The traffic class that production uses
    #[arg(long)]
    tclass: Option<u8>,
    /// The service level that production uses
    #[arg(long, value_parser = clap::value_parser!(u8).range(..16))]
    sl: Option<u8>,
    /// Pair each NIC with every other of its rail, not with three
    #[arg(long)]
    all_pairs: bool,
    /// Also pair each NIC with every other rail
    #[arg(long)]
    cross_rail: bool,
    /// Also keep all NICs busy for this long, and judge the worst interval and the counters
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    soak: Option<Duration>,
}

fn tests() -> impl TypedValueParser<Value = Test> {
    PossibleValuesParser::new(["bw", "lat"]).map(|name| if name == "bw" { Test::Bw } else { Test::Lat })
}

impl MeasuringFlags {
    pub fn over(&self, settings: Settings) -> Result<Settings> {
        let rails = |flag: &str, lists: &[String], usual: Vec<String>| match hosts::expand(&lists.join(",")) {
            _ if lists.is_empty() => Ok(usual),
            Ok(names) if names.is_empty() => fail!(Usage, "{flag} is empty"),
            names => names.map_err(|why| failure!(Usage, "{flag}: {why}")),
        };
        let tests = [Test::Bw, Test::Lat].into_iter().filter(|test| self.test.contains(test));
        if self.duration.is_some_and(|duration| duration.subsec_nanos() % 1_000_000 != 0) {
            fail!(Usage, "--duration is a whole number of milliseconds");
        }
        Ok(Settings {
            memory: self.mem.unwrap_or(settings.memory),
            tests: if self.test.is_empty() { settings.tests } else { tests.collect() },
            seconds: self.duration.map_or(settings.seconds, |duration| duration.as_secs_f64()),
            size: self.size.unwrap_or(settings.size),
            depth: self.depth.or(settings.depth),
            qps: self.qps.or(settings.qps),
            tclass: self.tclass.or(settings.tclass),
            sl: self.sl.or(settings.sl),
            nics: rails("--nic", &self.nic, settings.nics)?,
            excluded_nics: rails("--exclude-nic", &self.exclude_nic, settings.excluded_nics)?,
            all_pairs: self.all_pairs || settings.all_pairs,
            cross_rail: self.cross_rail || settings.cross_rail,
            soak_seconds: self.soak.map(|soak| soak.as_secs_f64()).or(settings.soak_seconds),
        })
    }
}

/// A result names one set of stages and settings, which must be true of the measurements that a retest keeps.
pub fn changed_flag(old: &Settings, new: &Settings) -> Option<&'static str> {
    let changes = [
        ("--mem", old.memory != new.memory),
        ("--size", old.size != new.size),
        ("--test", old.tests != new.tests),
        ("--all-pairs", old.all_pairs != new.all_pairs),
        ("--cross-rail", old.cross_rail != new.cross_rail),
        ("--soak", old.soak_seconds != new.soak_seconds),
        ("--duration", old.seconds != new.seconds),
        ("--depth", old.depth != new.depth),
        ("--qps", old.qps != new.qps),
        ("--tclass", old.tclass != new.tclass),
        ("--sl", old.sl != new.sl),
    ];
    changes.into_iter().find_map(|(flag, is_changed)| is_changed.then_some(flag))
}
