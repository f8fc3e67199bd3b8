//! Every sentence of the judge: the evidence for a fault, what to do about it, and the notes.

mod actions;
mod drift;
mod fabric;
mod incast;
mod remarks;

use std::collections::BTreeMap;

pub use actions::action;
pub use remarks::remark;

use super::baseline::{Baseline, Miss};
use super::fault::{Absence, Clue, Detail, Fault, Gap, Place, RailClue, Shortfall, Sighting, Standing};
use super::graded::Graded;
use super::measurement::{Symptom, losses};
use crate::checks::Check;
use crate::cluster::evidence::{Failure, Kind, Side, Stage};
use crate::cluster::hosts::compress;
use crate::cluster::survey::InUse;
use crate::cluster::verdict::Grade;
use crate::plan::Op;
use crate::plan::units::show_number;
use crate::text::count;
use actions::is_on_infiniband;

const ONE_OF_TWO: &str = "it is one of these two or the path between them, and the evidence cannot tell which";

pub fn evidence(graded: &Graded, fault: &Fault) -> String {
    let dips = fault
        .measurement()
        .and_then(|seen| Some((graded.evidence.worst_dip_of(seen)?, graded.evidence.dips_of(seen).count())));
    let text = match dips {
        None => detail(graded, fault),
        Some((dip, 1)) => format!("{}; the dip came at {dip}", detail(graded, fault)),
        Some((dip, all)) => format!("{}; the worst of {all} dips came at {dip}", detail(graded, fault)),
    };
    let text = fault.checks.iter().fold(text, |text, check| format!("{text}; {}", of_check(check)));
    match fault.nics_cable(graded).filter(|_| !matches!(fault.detail, Detail::Carried { .. })) {
        Some([_, end]) => format!("{text}; it is cabled to {end}"),
        None => text,
    }
}

fn detail(graded: &Graded, fault: &Fault) -> String {
    let between =
        if matches!(fault.place, Place::Fabric { rail: None, .. }) { "between rails" } else { "between hosts" };
    match &fault.detail {
        Detail::HostAbsent(Absence::Lost(reason)) => reason.to_string(),
        Detail::HostAbsent(Absence::NeverAnswered) => "the run ended before it answered".into(),
        Detail::HostAbsent(Absence::NoUsableNic(why)) => {
            format!("no usable NIC: {}", why.unwrap_or("libibverbs lists none"))
        }
        Detail::FewerAccelerators { has, usual } => {
            format!("{} where the rest have {usual}", count(*has, "accelerator"))
        }
        Detail::OtherCount { noun, has, expected } => {
            let hidden = if fault.grade == Grade::Untested { ", and the rest were not passed in" } else { "" };
            format!("{} where {expected} are expected{hidden}", count(*has, noun))
        }
        Detail::GpuOffTheBus(_) => "the GPU has fallen off the bus".into(),
        Detail::Drift(found) => drift::evidence(graded, fault, found),
        Detail::NicMissing(survey) => {
            let names: Vec<&str> = survey.ports.iter().map(|port| port.nic.as_str()).collect();
            format!("missing: the other hosts have this NIC, and this one has only {}", names.join(", "))
        }
        Detail::NicWithoutVerbs => {
            "sysfs lists it and libibverbs cannot use it: its provider is missing, or it was not passed in".into()
        }
        Detail::HiddenGpus(gpus) => format!(
            "its GPU at {} is on the bus, and the runtime does not list it: the launcher hides it, or its driver has failed",
            gpus.join(" and ")
        ),
        Detail::RailDownEverywhere => "the port is down on every host, so its switch is off or it has no cable".into(),
        Detail::PortNotActive(Some(state)) => format!("the port is {state}"),
        Detail::PortNotActive(None) => "the port is in an unknown state".into(),
        Detail::PortUnderLimit(own) => format!("the port runs at {}", shortfall(own)),
        Detail::PortUnderItsRail { gbps, rail_gbps } => {
            format!("the port runs at {gbps} Gb/s, and cards like it at {rail_gbps}")
        }
        Detail::FailedCheck(check) => of_check(check),
        Detail::OverruledCheck(check) => format!("{}; yet the path measured at full rate", of_check(check)),

        Detail::InLoopback { seen, memory, also_alone } => {
            format!(
                "{} {}{}",
                sighting(seen),
                in_loopback(*memory),
                if *also_alone { ", even with the host otherwise idle" } else { "" }
            )
        }
        Detail::HoldsTheWireBack { seen, memory } => {
            format!("{} {}, and the same between hosts", sighting(seen), in_loopback(*memory))
        }
        Detail::InLoopbackUnderLoad { seen, memory } => {
            format!(
                "{} {} while the host's other NICs are busy, and fine alone",
                sighting(seen),
                in_loopback(Some(*memory))
            )
        }
        Detail::LoopbackUnmeasured { memory, error } => {
            format!("could not measure loopback on {memory} memory: {}", error.unwrap_or("no figure"))
        }
        Detail::LoopbackWorksNowhere => {
            "loopback works on none of its hosts, so a bad slot cannot be told from a bad cable".into()
        }

        Detail::CountersRose { measurements, totals } => {
            format!("its own error counters rose in {}: {}", count(*measurements, "measurement"), rises(totals))
        }
        Detail::ReceiversCountDamage { receivers } => {
            format!("{} count damaged packets when it sends", count(*receivers, "partner"))
        }

        Detail::WithReferences { seen, side, partners, partners_alone, clue: why } => format!(
            "{} {}, with {}, {}; {}",
            sighting(seen),
            direction(*side, seen.symptom == Symptom::Late || graded.evidence.settings.op() == Op::Read),
            count(*partners, "good partner"),
            if *partners_alone > 0 { "even with both hosts otherwise idle" } else { "not retested" },
            clue(*why)
        ),
        Detail::AcrossRails { seen, partners } => {
            format!("{} with {}, on its own rail and on others", sighting(seen), count(*partners, "good partner"))
        }
        Detail::AlwaysStalls { seen, partners } => {
            format!("{} in every measurement, with {}", sighting(seen), count(*partners, "partner"))
        }
        Detail::ReachesOtherRail(rail) => format!("it reaches rail {} and not its own", graded.fleet.rails[*rail].name),
        Detail::ComesAndGoes { seen, partners } => {
            let more = match (seen.symptom, seen.measurement.stage) {
                (Symptom::Corrupt, _) => "",
                (_, Stage::Soak) => ", during the soak",
                _ => "; it comes and goes, or depends on the path",
            };
            format!("at times {}, with {}{more}", sighting(seen), count(*partners, "good partner"))
        }
        Detail::SeenOnce(seen) | Detail::OneOfTwo(seen) => format!("{}; {ONE_OF_TWO}", on_path(seen)),
        Detail::SlowUnderLoad(seen) => {
            format!("{} with every partner while the cluster is busy, and fine alone", sighting(seen))
        }
        Detail::Incast(collapse) => incast::evidence(collapse, is_on_infiniband(graded, fault)),
        Detail::NotMeasured(missing) => gap(missing),

        Detail::RailMissesLimit { miss: missed, baseline, hosts, clue } => {
            format!("{} on {}; {}", miss(missed, baseline), count(*hosts, "host"), rail_clue(clue))
        }
        Detail::RailLosesPackets => {
            "most of its NICs lose packets with every partner, so no one of them is singled out".into()
        }
        Detail::Link(found) => fabric::evidence(graded, fault, found),
        Detail::BadPaths { seen, paths, hosts } => format!(
            "{} {between} fell short twice, as with {}; their ends, on {}, are fine with others{}",
            count(*paths, "path"),
            on_path(seen),
            host_list(graded, hosts.iter().copied()),
            if fault.links.is_empty() {
                String::new()
            } else {
                format!("; the candidates are {}", fabric::cables(&fault.links))
            }
        ),
        Detail::Congested { seen, short, all } => format!(
            "{short} of {all} measurements {between} fell short under load, as with {}; their ends are fine alone or with others",
            sighting(seen)
        ),

        Detail::AlikeOnRail { first, on_rail } => {
            let nics = fault.place.nics(graded.fleet);
            let hosts = host_list(graded, nics.iter().map(|nic| graded.host_of(*nic)));
            let meaning =
                if nics.len() == *on_rail { "so no one host can be blamed" } else { "which points at their switch" };
            format!(
                "{} of {on_rail} hosts alike ({hosts}), {meaning}. On the first: {}",
                nics.len(),
                detail(graded, first)
            )
        }
        Detail::AlikeOnHost { first, nics } => {
            format!("all {} alike. On the first: {}", count(*nics, "NIC"), detail(graded, first))
        }
        Detail::AlikeEverywhere(first) => {
            let nics = count(fault.place.nics(graded.fleet).len(), "NIC");
            format!(
                "the GPU paths of all {nics} are alike, so no one part is to blame. On the first: {}",
                detail(graded, first)
            )
        }
        Detail::Unconfirmed(seen) if graded.evidence.error.is_none() => {
            format!("too few good paths were left to confirm this: {}", detail(graded, seen))
        }
        Detail::Unconfirmed(seen) => format!("the run ended before this could be confirmed: {}", detail(graded, seen)),
        Detail::Carried { open, why } => {
            let why = match why {
                Standing::NotRepeated => "the measurements that showed it were not repeated",
                Standing::StillShort => "the measurements that showed it still fall short",
            };
            format!("found by an earlier run, and {why}: {}", open.finding.evidence)
        }
    }
}

/// `of` is what differs, or `None` for the count of NICs.
pub fn difference(of: Option<&str>, hosts: usize, all: usize, value: &str, usual: &str) -> String {
    let have = if hosts == 1 { "has" } else { "have" };
    match of {
        Some(what) => format!("{what} is {value} on {hosts} of {all} hosts, and {usual} on most"),
        None => format!("{hosts} of {all} {have} {value} where most have {usual}"),
    }
}

fn host_list(graded: &Graded, hosts: impl Iterator<Item = usize>) -> String {
    compress(hosts.map(|host| graded.evidence.hosts[host].name.as_str()))
}

fn of_check(check: &Check) -> String {
    format!("doctor's {} check of {}: {}", check.id, check.subject, check.evidence)
}

fn shortfall(Shortfall { gbps, expected_gbps }: &Shortfall) -> String {
    format!("{gbps} Gb/s, and {expected_gbps} is expected")
}

fn in_loopback(memory: Option<Kind>) -> String {
    match memory {
        None => "in loopback".into(),
        Some(Kind::Host) => "in loopback on host memory".into(),
        Some(memory) => format!("in loopback on {memory} memory and not on host memory"),
    }
}

fn direction(side: Option<Side>, reads: bool) -> &'static str {
    match (side, reads) {
        (None, _) => "in both directions",
        (Some(Side::From), true) => "when it reads",
        (Some(Side::To), true) => "when it is read",
        (Some(Side::From), _) => "when it sends",
        (Some(Side::To), _) => "when it receives",
    }
}

fn clue(clue: Clue) -> &'static str {
    match clue {
        Clue::HostMemoryIsFine => "host memory is fine",
        Clue::PassedChecksums => "a cable's errors would not pass its checksums",
        Clue::PartnersReachOthers => "its partners reach others",
        Clue::LinkCountsErrors => "its own link counts errors",
        Clue::PcieCountsErrors => "its PCIe link counts errors",
        Clue::LoopbackIsFine => "loopback is fine",
        Clue::LoopbackIsBetter => "the fault in its loopback does not explain that",
        Clue::LoopbackIsLowToo => "loopback is low too",
        Clue::LoopbackCannotTell => "loopback does not tell the cable from the slot",
        Clue::SharesALink => "those flows all took one link between switches, which no other flow could clear",
        Clue::MayBeItsRoute => {
            "a bad link on the subnet's route to it would look the same, and no source tells the routes"
        }
    }
}

fn rail_clue(clue: &RailClue) -> String {
    match clue {
        RailClue::PortsTooSlow(best) => format!("no port of the rail runs at more than {}", shortfall(best)),
        RailClue::FineAlone { gbps } => format!(
            "a pair alone reaches {}, so something shared is full: the switches' uplinks, or every host's PCIe",
            show_number(*gbps)
        ),
        RailClue::UnseenUplinks { gbps } => format!(
            "a pair alone reaches {}, and loopback is as slow, so the NICs share links to host memory that the hypervisor hides",
            show_number(*gbps)
        ),
        RailClue::OnlyTwoHosts => ONE_OF_TWO.into(),
        RailClue::HostsAndOtherRailsAreFine => "loopback and other rails are fine, so no one host can be blamed".into(),
        RailClue::None => "the evidence cannot tell a setting of every host from the fabric".into(),
    }
}

fn gap(gap: &Gap) -> String {
    match gap {
        Gap::RunEndedEarly => "the run ended before it was tested in full".into(),
        Gap::InUse(InUse::Gpu) => "a job is using its GPU, so only a few bytes went through it".into(),
        Gap::InUse(InUse::Unknown) => {
            "nvidia-smi does not say whether a job is using its GPU, so only a few bytes went through it".into()
        }
        Gap::HiddenLinks(links) => format!(
            "no flow has crossed {} between switches both ways, since the routes there may lead only to NICs that had not passed",
            count(*links, "link")
        ),
        Gap::BesideAJob => "its loopback was slow beside a job, which may be the cause".into(),
        Gap::InUse(InUse::Traffic) => "it carries traffic, so only a few bytes went through it".into(),
        Gap::Error(error) => format!("could not measure with another host: {error}"),
        Gap::NoGoodPartner => "no good partner on its rail to measure with".into(),
        Gap::SoakCouldNotRun(error) => format!("the soak could not run: {error}"),
        Gap::BrokeOff { measurements, error } => {
            format!(
                "{} broke off, the first because: {}",
                count(*measurements, "measurement"),
                error.unwrap_or("no figure")
            )
        }
    }
}

fn miss(miss: &Miss, baseline: &Baseline) -> String {
    match *miss {
        Miss::Slow { gbps } => rate(gbps, baseline),
        Miss::Late { latency_us, limit_us } => {
            format!("a read latency of {} µs, over the limit of {}", show_number(latency_us), show_number(limit_us))
        }
    }
}

fn rate(gbps: f64, baseline: &Baseline) -> String {
    let shown = show_number(gbps);
    // Of the figure as it is shown, and rounded down, so that a miss never reads as the limit itself.
    let share = |whole: f64| (100.0 * shown.parse().unwrap_or(gbps) / whole + 1e-9).floor();
    match (baseline.expected_gbps.filter(|_| !baseline.allows(gbps)), baseline.median_gbps) {
        (Some(expected), _) => format!("{shown} Gb/s, {}% of the expected {}", share(expected), show_number(expected)),
        (_, Some(like)) if baseline.is_of_like_nics => {
            format!("{shown} Gb/s, {}% of the {} that NICs like it reach", share(like), show_number(like))
        }
        (_, Some(median)) => {
            format!("{shown} Gb/s, {}% of the rail's median of {}", share(median), show_number(median))
        }
        _ => format!("{shown} Gb/s"),
    }
}

fn rises(counters: &BTreeMap<&str, u64>) -> String {
    counters.iter().map(|(name, by)| format!("{name} +{by}")).collect::<Vec<_>>().join(", ")
}

fn on_path(seen: &Sighting) -> String {
    format!("{} from {} to {}", sighting(seen), seen.measurement.from, seen.measurement.to)
}

/// The symptom, with its figures.
fn sighting(Sighting { measurement, symptom, baseline }: &Sighting) -> String {
    let reading = &measurement.reading;
    // What follows an error's first clause is advice, and a finding has its own.
    let cause = |error: &Failure| {
        let end = ["; ", ": check ", ". Check "].iter().filter_map(|mark| error.message.find(mark)).min();
        format!(" ({})", &error.message[..end.unwrap_or(error.message.len())])
    };
    let error = reading.error.as_deref().map_or(String::new(), cause);
    match symptom {
        Symptom::Slow => rate(reading.gbps.unwrap_or_default(), baseline),
        Symptom::Dip => format!("dips to {}", rate(reading.worst_interval_gbps.unwrap_or_default(), baseline)),
        Symptom::Late => {
            let usual = baseline.median_us.map(|median| format!(" (the rail's median is {})", show_number(median)));
            format!(
                "a read latency of {} µs{}",
                show_number(reading.latency_us.unwrap_or_default()),
                usual.unwrap_or_default()
            )
        }
        Symptom::Lossy => {
            format!("lost packets ({})", rises(&losses(reading).map(|lost| (lost.name.as_str(), lost.by)).collect()))
        }
        Symptom::Dead => format!("no traffic{error}"),
        Symptom::Corrupt => format!("a damaged payload{error}"),
    }
}
