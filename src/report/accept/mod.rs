//! A cluster's verdict.

mod fabric_map;
mod forecast;
mod heat_map;
mod histogram;
mod junit;
mod node;
mod page;
mod prometheus;
mod repair_list;
mod terminal;

use std::collections::HashMap;

pub use node::reason;

use super::{Export, Report, Sheet};
use crate::cluster::drift::matching;
use crate::cluster::fabric_record::SourceKind;
use crate::cluster::hosts::{compress, node};
use crate::cluster::schedule::PARTNERS;
use crate::cluster::verdict::{Acceptance, Finding, Grade, Identity, NicVerdict, Part, Remark, Verdict};
use crate::fabric::graph::show_link;
use crate::failure::Status;
use crate::plan::units::show_size;
use crate::text::count;

const DIPS_SHOWN: usize = 20;

impl Report for Acceptance {
    const KIND: &'static str = "accept";
    const EXPORTS: &'static [Export<Self>] = &[
        Export { extension: "xml", write: junit::write },
        Export { extension: "prom", write: |result| Ok(prometheus::write(result)) },
        Export { extension: "exclude", write: |result| Ok(exclude_list(result)) },
        Export { extension: "md", write: repair_list::markdown },
        Export { extension: "csv", write: repair_list::csv },
    ];

    fn status(&self) -> Status {
        match self.verdict {
            Verdict::Pass => Status::Passed,
            Verdict::Fail => Status::Failed,
            Verdict::Incomplete => Status::Incomplete,
        }
    }

    fn text(&self) -> String {
        terminal::write(self)
    }

    /// A row for each NIC, and one for each finding that is no NIC's.
    fn sheet(&self) -> Sheet {
        let columns = [
            "host",
            "nic",
            "status",
            "rail",
            "pci",
            "part",
            "evidence",
            "action",
            "send_gbps",
            "receive_gbps",
            "latency_us",
            "host_loopback_gbps",
            "gpu_loopback_gbps",
            "cause",
            "gpus",
            "measured",
            "switch",
            "switch_port",
            "guid",
            "links",
            "labels",
            "serial",
            "slot",
            "seen",
        ];
        let cause = |finding: Option<&Finding>| [finding.and_then(|found| found.cause).map(<&str>::from).into()];
        let described = |finding: Option<&Finding>| {
            [
                finding.map(|found| found.part.into()),
                finding.map(|found| &*found.evidence),
                finding.map(|found| &*found.action),
            ]
            .map(Into::into)
        };
        let cabled = |finding: Option<&Finding>| [finding.and_then(links), finding.and_then(labels)].map(Into::into);
        let found_by = |identity: &Identity, finding: Option<&Finding>| {
            let seen = finding.and_then(|found| found.time).map(|time| time.to_string());
            [identity.serial.clone(), identity.slot.clone(), seen].map(Into::into)
        };
        let of_nic = |nic: &NicVerdict| {
            let names =
                [Some(&*nic.host), Some(&nic.nic), Some(nic.status.into()), Some(&nic.rail), nic.pci.as_deref()];
            let figures =
                [nic.send_gbps, nic.receive_gbps, nic.latency_us, nic.host_loopback_gbps, nic.gpu_loopback_gbps];
            names
                .map(Into::into)
                .into_iter()
                .chain(described(self.finding_of(nic)))
                .chain(figures.map(Into::into))
                .chain(cause(self.finding_of(nic)))
                .chain(
                    [
                        Some(nic.gpus.join(" ")).filter(|gpus| !gpus.is_empty()),
                        nic.measured.map(|time| time.to_string()),
                        nic.switch.clone(),
                        nic.switch_port.clone(),
                        nic.identity.guid.clone(),
                    ]
                    .map(Into::into),
                )
                .chain(cabled(self.finding_of(nic)))
                .chain(found_by(&nic.identity, self.finding_of(nic)))
                .collect()
        };
        let of_finding = |finding: &Finding| {
            let names = [
                finding.host.as_deref(),
                finding.nic.as_deref(),
                Some(finding.status.into()),
                None,
                finding.pci.as_deref(),
            ];
            names
                .map(Into::into)
                .into_iter()
                .chain(described(Some(finding)))
                .chain([None::<f64>; 5].map(Into::into))
                .chain(cause(Some(finding)))
                .chain([finding.gpu.clone(), None, None, None, finding.identity.guid.clone()].map(Into::into))
                .chain(cabled(Some(finding)))
                .chain(found_by(&finding.identity, Some(finding)))
                .collect()
        };
        Sheet::new(&columns, self.nics.iter().map(of_nic).chain(self.findings_of_no_nic().map(of_finding)))
    }

    fn html(&self) -> impl askama::Template {
        page::SignOff::new(self)
    }
}

fn links(finding: &Finding) -> Option<String> {
    let links: Vec<String> = finding.links.iter().map(show_link).collect();
    (!links.is_empty()).then(|| links.join("; "))
}

/// The cabling plan's own columns.
fn labels(finding: &Finding) -> Option<String> {
    let labels: Vec<String> = finding.labels.iter().map(|(column, text)| format!("{column}: {text}")).collect();
    (!labels.is_empty()).then(|| labels.join(", "))
}

/// Where a finding between switches is.
fn between_switches(finding: &Finding) -> Option<String> {
    match &finding.links[..] {
        _ if finding.host.is_some() || finding.nic.is_some() => None,
        [] => None,
        [only] => Some(show_link(only)),
        several => Some(format!("{} between switches", count(several.len(), "link"))),
    }
}

/// For `sbatch --exclude`.
fn exclude_list(result: &Acceptance) -> String {
    let nodes: Vec<&str> = result.unfit_hosts().into_iter().map(node).collect();
    nodes.join(",") + if nodes.is_empty() { "" } else { "\n" }
}

/// Findings that differ only in their hosts, as one entry of the repair list.
struct Repair<'a> {
    /// Counted from 1.
    number: usize,
    finding: &'a Finding,
    hosts: Vec<&'a str>,
    /// Of its findings.
    indices: Vec<usize>,
}

impl Repair<'_> {
    fn hosts(&self) -> Option<String> {
        (!self.hosts.is_empty()).then(|| compress(self.hosts.iter().copied()))
    }

    fn gpu(&self) -> Option<String> {
        self.finding.gpu.as_ref().map(|gpu| format!("{}GPU {gpu}", if self.finding.nic.is_some() { "to " } else { "" }))
    }

    /// When it was seen, and what the part is known by if it is a single one.
    fn particulars(&self) -> Option<String> {
        let Identity { guid, serial, slot, cable_serial } = self.finding.identity.clone();
        let cable_serial = cable_serial.filter(|_| self.finding.part == Part::Cable);
        let of_one = [("slot", slot), ("serial", serial), ("GUID", guid), ("cable serial", cable_serial)];
        let seen = ("seen", self.finding.time.map(|time| time.to_the_second().to_string()));
        let known = of_one.into_iter().filter(|_| self.indices.len() == 1).chain([seen]);
        let known = Vec::from_iter(known.filter_map(|(name, value)| Some(format!("{name} {}", value?))));
        (!known.is_empty()).then(|| known.join(", "))
    }

    fn place(&self) -> Vec<String> {
        let place = [self.hosts(), self.nic(), self.finding.pci.clone(), self.gpu(), between_switches(self.finding)];
        place.into_iter().flatten().collect()
    }

    fn nic(&self) -> Option<String> {
        self.finding.nic.as_ref().map(|nic| if self.hosts.is_empty() { format!("rail {nic}") } else { nic.clone() })
    }
}

fn repairs(result: &Acceptance) -> Vec<Repair<'_>> {
    let mut repairs = Vec::<Repair>::new();
    let mut places = HashMap::new();
    for (index, finding) in result.findings.iter().enumerate() {
        let host = finding.host.as_ref().map(|_| String::new());
        let on_any_host = Finding { host, time: None, identity: Identity::default(), ..finding.clone() };
        let place = *places.entry(on_any_host).or_insert(repairs.len());
        if place == repairs.len() {
            repairs.push(Repair { number: place + 1, finding, hosts: Vec::new(), indices: Vec::new() });
        }
        repairs[place].hosts.extend(finding.host.as_deref());
        repairs[place].indices.push(index);
    }
    repairs
}

/// "32 NICs on 8 hosts: 30 pass, 2 fail", and what else the verdict rests on or leaves out.
fn tally(result: &Acceptance) -> String {
    let counts = Grade::ALL.iter().map(|status| (result.count(*status), status)).filter(|(count, _)| *count > 0);
    let counts: Vec<String> = counts.map(|(count, status)| format!("{count} {status}")).collect();
    let all = format!("{} on {}", count(result.nics.len(), "NIC"), count(result.evidence.hosts.len(), "host"));
    let nics = if counts.is_empty() { all } else { format!("{all}: {}", counts.join(", ")) };
    let between =
        result.findings_of_no_nic().filter(|found| found.status == Grade::Fail && found.host.is_none()).count();
    let fabric = (between > 0).then(|| format!("{} in the fabric between them", count(between, "failure")));
    let failed = result.findings.iter().filter(|found| found.status == Grade::Fail && found.host.is_some());
    let beside = Some(failed.count()).filter(|failures| *failures > 0 && result.count(Grade::Fail) == 0);
    let beside = beside.map(|failures| format!("{} of other parts", count(failures, "failure")));
    let gpus =
        (result.untested_gpus > 0).then(|| format!("{} found and not tested", count(result.untested_gpus, "GPU")));
    [Some(nics), fabric, beside, gpus].into_iter().flatten().collect::<Vec<_>>().join("; ")
}

/// What a reader must know before trusting the figures.
fn caveats(result: &Acceptance) -> Vec<String> {
    let evidence = &result.evidence;
    let early = evidence.error.as_ref().map(|error| format!("The run ended early: {error}."));
    let emulated = evidence.hosts.iter().find_map(|host| host.emulated.as_ref());
    let emulated = emulated.map(|what| format!("These are not figures of hardware: {what}."));
    let carried = || result.nics.iter().filter(|nic| nic.carried);
    let earlier = (!evidence.earlier_measurements.is_empty()).then(|| {
        let since = carried().filter_map(|nic| nic.measured).min();
        let since = since.map_or(String::new(), |time| format!(", the oldest measured at {}", time.to_the_second()));
        format!("This is a retest: figures from earlier runs stand for {}{since}.", count(carried().count(), "NIC"))
    });
    [early, emulated, earlier].into_iter().flatten().chain(doubts_of_the_baseline(result)).collect()
}

/// Signs that it may be the wrong file.
fn doubts_of_the_baseline(result: &Acceptance) -> Vec<String> {
    let evidence = &result.evidence;
    let Some(baseline) = &evidence.baseline else { return Vec::new() };
    let known = matching::of(&evidence.hosts, baseline).iter().flatten().count();
    let surveyed = evidence.hosts.iter().filter(|host| host.survey.is_some()).count();
    let last = result.nics.iter().filter_map(|nic| nic.measured).max();
    let is_later = last.zip(baseline.started.parse().ok()).is_some_and(|(last, started)| last < started);
    let doubts = [
        (known < surveyed).then(|| format!("The baseline has only {known} of the {}.", count(surveyed, "host"))),
        (baseline.verdict != Verdict::Pass).then(|| format!("The baseline's own verdict was {}.", baseline.verdict)),
        is_later.then(|| "The baseline is of a later run than this result.".into()),
    ];
    doubts.into_iter().flatten().collect()
}

/// How it was measured and judged.
fn method(result: &Acceptance) -> Vec<String> {
    let settings = &result.evidence.settings;
    let limits = &result.limits;
    let test = |test: &crate::plan::Test| match test {
        crate::plan::Test::Lat => format!("{} latency", settings.latency_op()),
        _ => format!("{} {}s", show_size(settings.size), settings.op()),
    };
    let tests: Vec<String> = settings.tests.iter().map(test).collect();
    let schedules = [
        Some(match result.evidence.hosts.len() {
            ..=1 => "loopback only".into(),
            _ if settings.all_pairs => "all pairs".into(),
            hosts => format!("{} for each NIC", count(PARTNERS.min(hosts - 1), "partner")),
        }),
        settings.cross_rail.then(|| "cross-rail".into()),
        (!result.evidence.incast_measurements.is_empty()).then(|| "incast".into()),
        settings.soak_seconds.map(|seconds| format!("a soak of {seconds} s")),
    ];
    let lists =
        [&result.evidence.measurements, &result.evidence.link_measurements, &result.evidence.incast_measurements];
    let measurements = count(lists.map(Vec::len).iter().sum(), "measurement");
    let schedules = schedules.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let expected = limits.expect_gbps.map_or("the expected rate".into(), |gbps| format!("{gbps} Gb/s"));
    let latency = limits.max_latency_us.map_or(String::new(), |most| format!(" or {most} µs"));
    let latency = match settings.tests.contains(&crate::plan::Test::Lat) {
        true => format!(", or over {} times the median latency{latency}", limits.latency_factor),
        false => String::new(),
    };
    let against = result.evidence.baseline.as_ref().map(|baseline| {
        format!("Fail over {}% under the baseline {}, of {}.", limits.max_drop(), baseline.file, baseline.started)
    });
    let lines = [
        format!(
            "{measurements} on {} memory: {}, {} s each; {schedules}.",
            settings.memory,
            tests.join(" and "),
            settings.seconds
        ),
        format!(
            "Fail under {}% of {expected}{latency}; warn under {}% of the median.",
            limits.fail_percent, limits.warn_percent
        ),
    ];
    lines.into_iter().chain(against).collect()
}

/// The costliest dips of the soak, in the order of their times.
fn dips(result: &Acceptance) -> Vec<String> {
    let mut dips = Vec::from_iter(&result.evidence.dips);
    dips.sort_by(|a, b| b.dip.cost().total_cmp(&a.dip.cost()));
    let more = dips.split_off(DIPS_SHOWN.min(dips.len())).len();
    dips.sort_by_key(|it| it.dip.started);
    let lines = dips.iter().map(|dip| format!("{} to {}: {dip}", dip.from, dip.to));
    lines.chain((more > 0).then(|| format!("and {more} smaller ones, which the JSON lists"))).collect()
}

/// Which sources told of the switches, and how much of them was judged.
fn sources(result: &Acceptance) -> Vec<String> {
    let name = |kind| match kind {
        SourceKind::Lldp => "LLDP",
        SourceKind::Traces => "Traces",
        SourceKind::Ibnetdiscover => "ibnetdiscover",
        SourceKind::ForwardingTables => "Forwarding tables",
        SourceKind::PortCounters => "Port counters",
        SourceKind::TopologyFile => "--topology",
    };
    let sources = result.evidence.fabric.iter().flat_map(|fabric| &fabric.sources);
    let lines =
        sources.map(|it| format!("{}: {}{}", name(it.kind), if it.used { "" } else { "not used: " }, it.detail));
    let coverage = result.coverage.as_ref().filter(|coverage| coverage.links > 0);
    let crossed =
        coverage.map(|it| format!("Crossed both ways: {} of {} between switches", it.crossed, count(it.links, "link")));
    lines.chain(crossed).collect()
}

fn remark(Remark { text, hosts }: &Remark) -> String {
    if hosts.is_empty() { text.clone() } else { format!("{text} ({})", compress(hosts.iter().map(String::as_str))) }
}

fn rails(result: &Acceptance) -> Sheet {
    let mut counts: HashMap<(&str, Grade), u64> = HashMap::new();
    for nic in &result.nics {
        *counts.entry((&nic.rail, nic.status)).or_default() += 1;
    }
    let rows = result.rails.iter().map(|rail| {
        let figures = [rail.port_gbps, rail.expected_gbps, rail.median_gbps, rail.median_latency_us].map(Into::into);
        let counts = Grade::ALL.map(|status| counts.get(&(rail.name.as_str(), status)).copied().unwrap_or(0).into());
        [rail.name.as_str().into()].into_iter().chain(figures).chain(counts).collect()
    });
    Sheet::new(
        &["rail", "port Gb/s", "expected Gb/s", "median Gb/s", "median µs", "pass", "warn", "fail", "untested"],
        rows,
    )
}
