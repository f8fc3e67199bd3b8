//! What a reader should know, though it is no fault.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::coverage::{self, FabricNote};
use super::fault::Faults;
use super::graded::Graded;
use super::measurement::{GradedMeasurement, Symptom};
use super::rules::{incast, paths};
use super::thresholds::FEWEST_FOR_A_SHARE;
use crate::checks::Check;
use crate::cluster::evidence::{Host, Kind};
use crate::machine::left_out::LeftOut;
use crate::plan::Op;

pub enum Note<'a> {
    /// `passed` of them ran again alone, and were clean.
    Accidents {
        measurements: usize,
        passed: usize,
        hosts: Vec<usize>,
    },
    /// Flows fell short beside others, and together carried this `share` of their NICs' rate.
    Collisions {
        short: usize,
        all: usize,
        share: f64,
        hosts: Vec<usize>,
    },
    Fabric(FabricNote),
    Unmeasured {
        measurements: usize,
        first_error: &'a str,
        hosts: Vec<usize>,
    },
    Staggered {
        measurements: usize,
        hosts: Vec<usize>,
    },
    OffCpu {
        measurements: usize,
        hosts: Vec<usize>,
    },
    Check {
        check: &'a Check,
        hosts: Vec<usize>,
    },
    /// By NIC, their names.
    UnreadCounters(BTreeMap<usize, BTreeSet<&'a str>>),
    UntestedGpus {
        gpus: usize,
        hosts: Vec<usize>,
    },
    LeftOut {
        reason: LeftOut,
        nics: BTreeSet<&'a str>,
        hosts: Vec<usize>,
    },
    /// They fell short in an incast beside other groups, and were not repeated alone.
    UnrepeatedIncasts(Vec<usize>),
    /// These hosts cannot write, so all were measured by reads.
    Reads(Vec<usize>),
    /// These hosts of the baseline.
    NotInThisRun(Vec<&'a str>),
    /// That of the baseline.
    OtherMemory(Kind),
    /// Sound PCIe links carry less than these rails' ports.
    HeldByPcie(Vec<usize>),
}

/// Of the measurements between NICs that have no fault.
pub fn of_measurements<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Note<'a>> {
    let rare = paths::accidents(graded, faults);
    let (collided, others): (Vec<_>, Vec<_>) = rare.iter().partition(|it| {
        it.shows(Symptom::Slow) && graded.may_have_collided(it) && it.ends().all(|nic| faults.is_clear(nic))
    });
    let collisions = collisions(graded, faults, &collided);
    let accidents = accidents(graded, if collisions.is_some() { &others } else { &rare });
    [collisions, accidents, unmeasured(graded, faults), staggered(graded), off_cpu(graded)]
        .into_iter()
        .flatten()
        .collect()
}

pub fn of_incasts<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Option<Note<'a>> {
    let blamed: BTreeSet<usize> = faults.all().flat_map(|fault| fault.place.nics(graded.fleet)).collect();
    let nics: Vec<usize> =
        incast::suspects(graded).into_iter().map(|(nic, _)| nic).filter(|nic| !blamed.contains(nic)).collect();
    (!nics.is_empty()).then_some(Note::UnrepeatedIncasts(nics))
}

/// Of what the run could not see.
pub fn of_coverage<'a>(graded: &Graded<'a>) -> Vec<Note<'a>> {
    let gpus = untested_gpus(graded);
    let hosts: Vec<usize> = (0..gpus.len()).filter(|host| gpus[*host] > 0).collect();
    let untested = (!hosts.is_empty()).then(|| Note::UntestedGpus { gpus: gpus.iter().sum(), hosts });
    let is_held = |rail: &usize| graded.expected[*rail].pcie_gbps.is_some() && graded.limits.expect_gbps.is_none();
    let held = Some(graded.rails().filter(is_held).collect::<Vec<_>>()).filter(|rails| !rails.is_empty());
    let reads = graded.evidence.settings.op() == Op::Read;
    let reads = Some(graded.evidence.hosts_without_writes()).filter(|hosts| reads && !hosts.is_empty());
    [unread_counters(graded), untested, held.map(Note::HeldByPcie), reads.map(Note::Reads)]
        .into_iter()
        .flatten()
        .chain(left_out(graded))
        .chain(coverage::notes(graded).into_iter().map(Note::Fabric))
        .collect()
}

fn collisions<'a>(graded: &Graded<'a>, faults: &Faults, collided: &[&GradedMeasurement]) -> Option<Note<'a>> {
    let share = |measured: &GradedMeasurement| Some(measured.reading().gbps? / graded.baseline(measured).median_gbps?);
    let is_like = |it: &&GradedMeasurement| {
        !it.is_retest() && graded.may_have_collided(it) && it.ends().all(|nic| faults.is_clear(nic))
    };
    let shares: Vec<f64> = graded.measurements.iter().filter(is_like).filter_map(share).collect();
    let (short, all) = (collided.len(), shares.len());
    (short >= FEWEST_FOR_A_SHARE).then(|| Note::Collisions {
        short,
        all,
        share: shares.iter().sum::<f64>() / all.max(1) as f64,
        hosts: graded.hosts_of(collided),
    })
}

fn accidents<'a>(graded: &Graded<'a>, rare: &[&GradedMeasurement]) -> Option<Note<'a>> {
    let passed = rare.iter().filter(|first| graded.repeat_of(first).is_some_and(GradedMeasurement::is_clean)).count();
    (!rare.is_empty()).then(|| Note::Accidents { measurements: rare.len(), passed, hosts: graded.hosts_of(rare) })
}

fn unmeasured<'a>(graded: &Graded<'a>, faults: &Faults) -> Option<Note<'a>> {
    let is_sound = |nic: usize| faults.is_clear(nic) && !graded.is_lost(nic);
    let void: Vec<_> = graded
        .measurements
        .iter()
        .filter(|measured| measured.broke_off() && measured.is_void() && measured.ends().all(is_sound))
        .collect();
    let first_error = void.iter().find_map(|measured| measured.error())?;
    Some(Note::Unmeasured { measurements: void.len(), first_error, hosts: graded.hosts_of(&void) })
}

fn staggered<'a>(graded: &Graded<'a>) -> Option<Note<'a>> {
    let is_staggered =
        |measured: &&GradedMeasurement| measured.is_clean() && !measured.is_retest() && !measured.is_under_load();
    let staggered: Vec<_> = graded.measurements.iter().filter(is_staggered).collect();
    (!staggered.is_empty())
        .then(|| Note::Staggered { measurements: staggered.len(), hosts: graded.hosts_of(&staggered) })
}

fn off_cpu<'a>(graded: &Graded<'a>) -> Option<Note<'a>> {
    let starved = || graded.measurements.iter().filter(|measured| measured.reading().off_cpu_share.is_some());
    let hosts: Vec<usize> = starved().map(|measured| graded.host_of(measured.from)).collect();
    (!hosts.is_empty()).then_some(Note::OffCpu { measurements: hosts.len(), hosts })
}

/// A counter that cannot rise is not a clean one.
fn unread_counters<'a>(graded: &Graded<'a>) -> Option<Note<'a>> {
    let mut unread: BTreeMap<usize, BTreeSet<&str>> = BTreeMap::new();
    for measured in &graded.measurements {
        for counter in &measured.reading().unread_counters {
            unread.entry(measured.end(counter.at)).or_default().insert(&counter.name);
        }
    }
    (!unread.is_empty()).then_some(Note::UnreadCounters(unread))
}

/// By host, how many of its GPUs no measurement went through.
pub fn untested_gpus(graded: &Graded) -> Vec<usize> {
    let of_host = |(host, nics): (&Host, &Range<usize>)| {
        let Some(survey) = &host.survey else { return 0 };
        let measured: BTreeSet<&String> = nics.clone().flat_map(|nic| graded.measured_gpus(nic)).collect();
        match survey.accelerators.filter(|_| survey.gpus.is_empty() && measured.is_empty()) {
            // Release 0.1.0 named no GPU, and used one for each NIC.
            Some(all) => all.saturating_sub(nics.clone().filter(|nic| graded.fleet.nics[*nic].is_up()).count()),
            None => survey.gpus.iter().filter(|gpu| !measured.contains(&gpu.pci)).count(),
        }
    };
    graded.evidence.hosts.iter().zip(&graded.fleet.by_host).map(of_host).collect()
}

/// The ports that were not tested because they are not the fabric.
fn left_out<'a>(graded: &Graded<'a>) -> impl Iterator<Item = Note<'a>> {
    let mut reasons: BTreeMap<LeftOut, (BTreeSet<&str>, Vec<usize>)> = BTreeMap::new();
    for (host, record) in graded.evidence.hosts.iter().enumerate() {
        let tested = &graded.fleet.nics[graded.fleet.by_host[host].clone()];
        for port in record.survey.iter().flat_map(|survey| &survey.ports) {
            if let Some(reason) = port.link.left_out.filter(|_| !tested.iter().any(|nic| nic.id.nic == port.nic)) {
                let (nics, hosts) = reasons.entry(reason).or_default();
                nics.insert(&port.nic);
                hosts.push(host);
            }
        }
    }
    reasons.into_iter().map(|(reason, (nics, hosts))| Note::LeftOut { reason, nics, hosts })
}
