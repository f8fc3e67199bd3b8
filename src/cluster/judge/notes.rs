//! What a reader should know, though it is no fault.

use std::collections::{BTreeMap, BTreeSet};

use super::fault::Faults;
use super::graded::Graded;
use super::measurement::GradedMeasurement;
use super::rules::inventory::absence;
use super::rules::paths;
use crate::checks::Check;

pub enum Note<'a> {
    /// `passed` of them ran again alone, and were clean.
    Accidents {
        measurements: usize,
        passed: usize,
        hosts: Vec<usize>,
    },
    Unmeasured {
        measurements: usize,
        first_error: &'a str,
        hosts: Vec<usize>,
    },
    Staggered {
        measurements: usize,
        hosts: Vec<usize>,
    },
    Check {
        check: &'a Check,
        hosts: Vec<usize>,
    },
    /// By NIC, their names.
    UnreadCounters(BTreeMap<usize, BTreeSet<&'a str>>),
    IdleAccelerators {
        idle: usize,
        all: usize,
        hosts: Vec<usize>,
    },
}

/// Of the measurements between NICs that have no fault.
pub fn of_measurements<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Note<'a>> {
    [accidents(graded, faults), unmeasured(graded, faults), staggered(graded)].into_iter().flatten().collect()
}

/// Of what the run could not see.
pub fn of_coverage<'a>(graded: &Graded<'a>) -> Vec<Note<'a>> {
    unread_counters(graded).into_iter().chain(idle_accelerators(graded)).collect()
}

fn accidents<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Option<Note<'a>> {
    let rare = paths::accidents(graded, faults);
    let passed = rare.iter().filter(|first| graded.repeat_of(first).is_some_and(GradedMeasurement::is_clean)).count();
    (!rare.is_empty()).then(|| Note::Accidents { measurements: rare.len(), passed, hosts: graded.hosts_of(&rare) })
}

fn unmeasured<'a>(graded: &Graded<'a>, faults: &Faults) -> Option<Note<'a>> {
    let is_sound = |nic: usize| faults.is_clear(nic) && !graded.is_lost(nic);
    let void: Vec<_> =
        graded.measurements.iter().filter(|measured| measured.is_void() && measured.ends().all(is_sound)).collect();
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

/// Each NIC uses one accelerator, so a host with more of those has some that nothing touched.
fn idle_accelerators<'a>(graded: &Graded<'a>) -> impl Iterator<Item = Note<'a>> {
    let mut idle: BTreeMap<(usize, usize), Vec<usize>> = BTreeMap::new();
    for (host, record) in graded.evidence.hosts.iter().enumerate().filter(|(_, host)| absence(host).is_none()) {
        let up = graded.fleet.nics[graded.fleet.by_host[host].clone()].iter().filter(|nic| nic.is_up()).count();
        if let Some(all) = record.survey.as_ref().and_then(|survey| survey.accelerators).filter(|all| *all > up) {
            idle.entry((all - up, all)).or_default().push(host);
        }
    }
    idle.into_iter().map(|((idle, all), hosts)| Note::IdleAccelerators { idle, all, hosts })
}
