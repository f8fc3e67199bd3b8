//! `accept`: a cluster in, a repair list out.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use backends::Kind;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::limit_flags::LimitFlags;
use super::output_flags::OutputFlags;
use super::report::Saved;
use crate::cluster::coordinator::Coordinator;
use crate::cluster::evidence::Evidence;
use crate::cluster::forecast::Forecast;
use crate::cluster::hosts::{self, HostList};
use crate::cluster::journal::{self, Journal};
use crate::cluster::launch::{Binary, Launch, Launcher, allocation};
use crate::cluster::limits::ClusterLimits;
use crate::cluster::resume::ResumeState;
use crate::cluster::settings::Settings;
use crate::cluster::verdict::Acceptance;
use crate::cluster::{campaign, job, judge};
use crate::failure::{Code, Failure, Status, fail, failure};
use crate::files::read_text;
use crate::plan::Test;
use crate::plan::units::{parse_duration, parse_size};
use crate::report::json::Head;
use crate::report::{Document, Output, print, render};
use crate::text::{say, warn};

const EXAMPLES: &str = "\
--out also takes .xml (JUnit), .prom (Prometheus) and .exclude (the hosts that Slurm should avoid).

Examples:
  rdma-gpu-bench accept --hosts 'gpu[001-128]' --mem rocm --out result.json --out sign-off.html
  salloc -N 64 --exclusive rdma-gpu-bench accept --mem cuda --exclude-nic mlx5_8
  rdma-gpu-bench accept --hostfile hosts --copy-binary --soak 2h --dry-run
  rdma-gpu-bench accept --retest result.json --out after-repairs.json

Exit status: 0 pass, 1 fail, 2 wrong usage, 3 incomplete, 130 interrupted.";

const MAX_HOST_FILE_MEBIBYTES: u64 = 64;
/// Every measurement is kept, and their number grows with the square of this.
const MAX_HOSTS_IN_ALL_PAIRS: usize = 1024;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    #[command(flatten)]
    hosts: HostFlags,
    #[command(flatten)]
    measuring: MeasuringFlags,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    launching: LaunchFlags,
    #[command(flatten)]
    output: OutputFlags,
    /// Where measurements go as they come [default: accept-TIME-PID.jsonl]
    #[arg(long, value_name = "FILE")]
    journal: Option<PathBuf>,
    /// Show the plan and its expected time, and contact no host
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Hosts")]
struct HostFlags {
    /// Names and Slurm ranges, as in 'gpu[001-128],root@spare1' [default: the Slurm job's nodes]
    #[arg(long, value_name = "LIST")]
    hosts: Vec<String>,
    /// A file of them, as Slurm, MPI or pdsh would take it
    #[arg(long, value_name = "FILE")]
    hostfile: Vec<PathBuf>,
    /// Hosts to leave out
    #[arg(long, value_name = "LIST")]
    exclude: Vec<String>,
    /// Test only what did not pass in this result or journal, with its settings and limits
    #[arg(long, value_name = "RESULT")]
    retest: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Measuring")]
struct MeasuringFlags {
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

#[derive(clap::Args)]
#[command(next_help_heading = "Launching")]
struct LaunchFlags {
    /// ssh, slurm, or 'COMMAND {host}', which is given the remote command as ssh is
    /// [default: slurm inside a job, else ssh]
    #[arg(long, value_name = "HOW")]
    launch: Option<Launcher>,
    /// Where rdma-gpu-bench is on the hosts [default: where it is here]
    #[arg(long, value_name = "PATH")]
    binary: Option<String>,
    /// Send this binary to each host, and remove it afterwards
    #[arg(long, conflicts_with = "binary")]
    copy_binary: bool,
    /// The network interface over which hosts set up their measurements [default: the one they are reached on]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Give up on a host that is silent for this long, or three times as long while logging in
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "20s")]
    timeout: Duration,
}

fn tests() -> impl TypedValueParser<Value = Test> {
    PossibleValuesParser::new(["bw", "lat"]).map(|name| if name == "bw" { Test::Bw } else { Test::Lat })
}

pub fn run(flags: Flags) -> Result<Status> {
    let output = flags.output.open::<Acceptance>()?;
    let (ResumeState { evidence, hosts, passed }, limits) = flags.resume_state()?;
    let names: Vec<String> = hosts.iter().map(|host| evidence.hosts[*host].name.clone()).collect();
    if evidence.settings.all_pairs && names.len() > MAX_HOSTS_IN_ALL_PAIRS {
        fail!(Usage, "--all-pairs takes at most {MAX_HOSTS_IN_ALL_PAIRS} hosts; run it on parts of the cluster");
    }
    limits.check_cover(&evidence.settings)?;
    let launch = flags.launching.launch(&names)?;
    job::check(&evidence.settings, launch.timeout)?;
    if flags.dry_run {
        let body = Forecast::new(names, launch.launcher.to_string(), evidence.settings);
        print(&render(&Document { head: Head::now::<Forecast>(), body }, output.stdout)?)?;
        return Ok(Status::Passed);
    }

    crate::interrupt::catch()?;
    let mut journal = open_journal(flags.journal, &output, evidence, limits)?;
    let outcome = campaign::run(&mut Coordinator::new(launch, hosts), &mut journal, &limits, &passed);
    let error = outcome.as_ref().err().map(Failure::of);
    let evidence = journal.end(error.clone());
    match error {
        Some(error) if error.code == Code::Usage => Err(error.into()),
        _ => {
            Ok(output.finish(judge::judge(evidence, limits))?.max(error.map_or(Status::Passed, |error| error.status())))
        }
    }
}

fn open_journal(path: Option<PathBuf>, output: &Output, evidence: Evidence, limits: ClusterLimits) -> Result<Journal> {
    let head = Head { kind: journal::KIND.into(), ..output.head.clone() };
    let usual = || format!("accept-{}-{}.jsonl", head.started.replace(['-', ':'], ""), std::process::id()).into();
    let path = path.unwrap_or_else(usual);
    let journal = Journal::create(&path, &head, evidence, limits)?;
    say(format_args!("the journal is {}", path.display()));
    Ok(journal)
}

impl Flags {
    fn resume_state(&self) -> Result<(ResumeState, ClusterLimits)> {
        let named = self.hosts.named()?;
        let excluded = list("--exclude", &self.hosts.exclude)?;
        let Some(path) = &self.hosts.retest else {
            let evidence = Evidence::new(self.measuring.over(Settings::default())?, &chosen(named, &excluded)?);
            return Ok((ResumeState::fresh(evidence), self.limits.apply(ClusterLimits::default())?));
        };
        let (evidence, limits) = Saved::open(path)?.evidence()?;
        let limits = self.limits.apply(limits)?;
        let settings = self.measuring.over(evidence.settings.clone())?;
        if let Some(flag) = changed_flag(&evidence.settings, &settings) {
            let path = path.display();
            fail!(Usage, "a retest keeps what passed in {path}, so it keeps that run's {flag}; start a new run");
        }
        let allowed = |host: &str| named.as_ref().is_none_or(|named| named.contains(host)) && !excluded.contains(host);
        let resume_state = ResumeState::after(judge::judge(Evidence { settings, ..evidence }, limits), &allowed);
        if resume_state.hosts.is_empty() {
            warn(format_args!("{} leaves nothing to retest on these hosts", path.display()));
        }
        Ok((resume_state, limits))
    }
}

/// A result names one set of stages and settings, which must be true of the measurements that a retest keeps.
fn changed_flag(old: &Settings, new: &Settings) -> Option<&'static str> {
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

fn list(flag: &str, texts: &[String]) -> Result<HostList> {
    let mut hosts = HostList::default();
    texts.iter().try_for_each(|text| hosts.add(text)).map_err(|why| failure!(Usage, "{flag}: {why}"))?;
    Ok(hosts)
}

fn chosen(named: Option<HostList>, excluded: &HostList) -> Result<Vec<String>> {
    let Some(hosts) = named.map_or_else(allocation, |named| Ok(Some(named)))? else {
        fail!(Usage, "no hosts; give --hosts or --hostfile, or run it inside a Slurm job");
    };
    let strangers: Vec<&str> =
        excluded.hosts().iter().map(String::as_str).filter(|host| !hosts.contains(host)).collect();
    if !strangers.is_empty() {
        warn(format_args!("--exclude names what is not among the hosts: {}", hosts::compress(strangers)));
    }
    let left: Vec<String> = hosts.hosts().iter().filter(|host| !excluded.contains(host)).cloned().collect();
    match (left.is_empty(), hosts.hosts().is_empty()) {
        (true, true) => fail!(Usage, "the list of hosts is empty"),
        (true, false) => fail!(Usage, "--exclude leaves the list of hosts empty"),
        _ => Ok(left),
    }
}

impl HostFlags {
    fn named(&self) -> Result<Option<HostList>> {
        let mut hosts = list("--hosts", &self.hosts)?;
        for path in &self.hostfile {
            let text = read_text(path, MAX_HOST_FILE_MEBIBYTES)?;
            hosts.add(&text).map_err(|why| failure!(Usage, "{}: {why}", path.display()))?;
        }
        Ok((!self.hosts.is_empty() || !self.hostfile.is_empty()).then_some(hosts))
    }
}

impl MeasuringFlags {
    fn over(&self, settings: Settings) -> Result<Settings> {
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

impl LaunchFlags {
    fn launch(&self, hosts: &[String]) -> Result<Launch> {
        if self.timeout < Duration::from_secs(1) {
            fail!(Usage, "--timeout is at least 1s");
        }
        let launcher = match &self.launch {
            Some(launcher) => launcher.clone(),
            None if allocation()?.is_some_and(|job| hosts.iter().all(|host| job.contains(host))) => Launcher::Slurm,
            None => Launcher::Ssh,
        };
        let own = std::env::current_exe().context("cannot find this binary")?;
        let binary = match &self.binary {
            Some(path) => Binary::At(path.clone()),
            None if self.copy_binary => Binary::Sent(read_binary(&own)?.into()),
            None => Binary::At(own.to_string_lossy().into_owned()),
        };
        Ok(Launch { launcher, binary, interface: self.interface.clone(), timeout: self.timeout })
    }
}

fn read_binary(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
