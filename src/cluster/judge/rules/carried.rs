//! A failure of an earlier run stands until the measurements that showed it are repeated and are clean.

use super::counters::has_own_errors;
use super::inventory::absence;
use super::unexplained::is_unexplained;
use crate::cluster::evidence::{Measurement, OpenFinding, Side, Stage};
use crate::cluster::judge::fault::{Detail, Fault, Faults, Place, Standing};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::GradedMeasurement;
use crate::cluster::judge::thresholds::{CONGESTED_SHARE, reaches_share};
use crate::cluster::verdict::{Cause, Grade};

/// What became of one measurement that showed a failure.
#[derive(Clone, Copy, PartialEq)]
enum Repeat {
    Clean,
    StillShort,
    Missing,
}

/// The failures of earlier runs that are neither cleared nor found again.
pub fn not_cleared<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let mut failed: Vec<Vec<&Fault>> = vec![Vec::new(); graded.fleet.nics.len()];
    for fault in faults.all().filter(|fault| fault.grade == Grade::Fail) {
        fault.place.nics(graded.fleet).into_iter().for_each(|nic| failed[nic].push(fault));
    }
    let of_finding = |open: &'a OpenFinding| {
        let nics: Vec<usize> = open.nics.iter().filter_map(|id| graded.fleet.find(id)).collect();
        let place = place_of(graded, open, &nics)?;
        let why = standing(graded, &failed, open, &nics)?;
        let covers = |fault: &&Fault| why == Standing::StillShort || fault.part == open.finding.part;
        let is_found_again = match nics.is_empty() {
            true => faults.all().any(|fault| fault.grade == Grade::Fail && fault.place == place),
            false => nics.iter().all(|nic| failed[*nic].iter().any(covers)),
        };
        (!is_found_again).then(|| Fault::new(place, Grade::Fail, open.finding.part, Detail::Carried { open, why }))
    };
    graded.evidence.open_findings.iter().filter_map(of_finding).collect()
}

/// `None` for a NIC that has gone from a host that was surveyed again. Whatever took its place is judged anew.
fn place_of(graded: &Graded, open: &OpenFinding, nics: &[usize]) -> Option<Place> {
    let Some(name) = &open.finding.host else {
        let rail = graded.fleet.rails.iter().position(|rail| Some(&rail.name) == open.finding.nic.as_ref());
        return Some(Place::Fabric { rail, nics: nics.into() });
    };
    match open.finding.nic {
        Some(_) => nics.first().copied().map(Place::Nic),
        None => graded.evidence.hosts.iter().position(|host| host.name == *name).map(Place::Host),
    }
}

fn standing(graded: &Graded, failed: &[Vec<&Fault>], open: &OpenFinding, nics: &[usize]) -> Option<Standing> {
    if open.shown_by.is_empty() {
        // A survey showed it, and a host that was reached has a new one.
        let mut hosts = graded.evidence.hosts.iter().filter(|host| Some(&host.name) == open.finding.host.as_ref());
        return hosts.any(|host| absence(host).is_some()).then_some(Standing::NotRepeated);
    }
    let needs_load = open.finding.cause == Some(Cause::Congestion);
    let repeats: Vec<(&Measurement, Repeat)> =
        open.shown_by.iter().map(|shown| (shown, repeat(graded, failed, shown, nics, needs_load))).collect();
    let those = |repeat: Repeat| repeats.iter().filter(move |(_, own)| *own == repeat).map(|(shown, _)| *shown);
    // Among many flows under load, a few collide on any fabric.
    let is_telling = |repeat: Repeat| {
        those(repeat).any(|shown| shown.stage == Stage::Retest)
            || reaches_share(those(repeat).count(), repeats.len(), CONGESTED_SHARE)
    };
    let is_untried = |(nic, side): (&usize, Side)| {
        let is_its = |shown: &Measurement| *shown.end(side) == *graded.fleet.nics[*nic].id;
        those(Repeat::Missing).any(is_its) && !those(Repeat::Clean).any(is_its)
    };
    let has_gaps = match nics.is_empty() || needs_load {
        true => is_telling(Repeat::Missing),
        false => nics.iter().flat_map(|nic| Side::BOTH.map(|side| (nic, side))).any(is_untried),
    };
    if is_telling(Repeat::StillShort) { Some(Standing::StillShort) } else { has_gaps.then_some(Standing::NotRepeated) }
}

fn repeat(graded: &Graded, failed: &[Vec<&Fault>], shown: &Measurement, nics: &[usize], needs_load: bool) -> Repeat {
    let Some((from, to)) = graded.fleet.find(&shown.from).zip(graded.fleet.find(&shown.to)) else {
        return Repeat::Missing;
    };
    let subject = if nics.contains(&to) && !nics.contains(&from) { to } else { from };
    let is_repeat = |measured: &&GradedMeasurement| match shown.stage {
        // A soak takes hours, so any partner will do.
        Stage::Soak if !nics.is_empty() => measured.is_of_soak() && (measured.from == subject) == (from == subject),
        stage => {
            (measured.from, measured.to, measured.measurement.memory) == (from, to, shown.memory)
                && measured.gpu == graded.fleet.nics[from].place_of_gpu(shown.gpu.as_ref())
                && measured.is_of_soak() == (stage == Stage::Soak)
                && !(needs_load && measured.is_retest())
        }
    };
    let new = graded.of_nic(subject).filter(|measured| !measured.is_earlier && !measured.is_void()).filter(is_repeat);
    let new: Vec<&GradedMeasurement> = new.collect();
    // Only the last ran in the company that it had at first.
    let new = if needs_load { &new[new.len().saturating_sub(1)..] } else { &new[..] };
    let is_others_doing = |measured: &GradedMeasurement| {
        measured.ends().any(|end| !nics.contains(&end) && failed[end].iter().any(|fault| !fault.is_of_the_fabric()))
    };
    match new {
        _ if new.iter().any(|measured| !falls_short(graded, measured, nics)) => Repeat::Clean,
        [] => Repeat::Missing,
        // A NIC that is now known to be at fault takes the blame from the fabric, and cannot vouch for another NIC.
        _ if new.iter().all(|measured| is_others_doing(measured)) => {
            if nics.is_empty() {
                Repeat::Clean
            } else {
                Repeat::Missing
            }
        }
        _ => Repeat::StillShort,
    }
}

/// It fails in any way that could be the doing of `nics`.
fn falls_short(graded: &Graded, measured: &GradedMeasurement, nics: &[usize]) -> bool {
    let reading = measured.reading();
    measured.flaw().is_some_and(|flaw| flaw.grade == Grade::Fail)
        || !measured.is_loopback() && graded.baseline(measured).missed(reading.gbps, reading.latency_us).is_some()
        || measured.stalls()
        || measured.ends().any(|nic| nics.contains(&nic) && has_own_errors(graded, measured, nic))
}

/// The measurements that a retest must repeat to clear `fault`. Those that ran alone say the most, unless the
/// fault needs load.
pub fn shown_by<'a>(graded: &Graded<'a>, faults: &Faults<'a>, fault: &Fault<'a>) -> Vec<&'a Measurement> {
    let nics = fault.place.nics(graded.fleet);
    let mut shown: Vec<&GradedMeasurement> = match (&fault.first().detail, &fault.place) {
        (detail, _) if detail.is_of_the_survey() => Vec::new(),
        (Detail::ReceiversCountDamage { .. }, _) => {
            let sent = nics.iter().flat_map(|nic| graded.direction(*nic, Side::From));
            sent.filter(|measured| has_own_errors(graded, measured, measured.to)).collect()
        }
        (Detail::LoopbackUnmeasured { memory, .. }, _) => {
            nics.iter().flat_map(|nic| graded.loopbacks_through(*nic, *memory, fault.gpu)).collect()
        }
        (_, Place::Fabric { rail, .. }) if nics.is_empty() => {
            let is_on_it = |measured: &&GradedMeasurement| {
                *rail == Some(graded.rail_of(measured.from)).filter(|_| !graded.crosses_rails(measured))
            };
            let unexplained = graded.measurements.iter().filter(|measured| is_unexplained(graded, faults, measured));
            unexplained.filter(is_on_it).filter(|measured| falls_short(graded, measured, &[])).collect()
        }
        _ => {
            let once =
                |nic: usize| graded.of_nic(nic).filter(move |it| it.from == nic).chain(graded.direction(nic, Side::To));
            let soaked = |nic: usize| graded.of_nic(nic).filter(move |it| it.to == nic && it.is_of_soak());
            let own = nics.iter().flat_map(|nic| once(*nic).chain(soaked(*nic)));
            // A search for a swapped cable tries other rails, which a sound NIC need not reach.
            let own = own.filter(|measured| !(measured.is_retest() && graded.crosses_rails(measured)));
            own.filter(|measured| !measured.is_void() && falls_short(graded, measured, &nics)).collect()
        }
    };
    shown.sort_by_key(|measured| std::ptr::from_ref(*measured));
    shown.dedup_by_key(|measured| std::ptr::from_ref(*measured));
    let has_a_sound_partner =
        |it: &GradedMeasurement| it.ends().all(|end| nics.contains(&end) || !faults.has_failed(end));
    let had_the_right_company = |it: &GradedMeasurement| it.is_retest() != (fault.cause() == Cause::Congestion);
    for is_better in [&has_a_sound_partner as &dyn Fn(&GradedMeasurement) -> bool, &had_the_right_company] {
        if shown.iter().any(|measured| is_better(measured)) {
            shown.retain(|measured| is_better(measured));
        }
    }
    shown.iter().map(|measured| measured.measurement).collect()
}
