//! A failure of an earlier run stands until the measurements that showed it are repeated and are clean.

use std::collections::HashSet;

use super::counters::has_own_errors;
use super::hidden_links;
use super::incast;
use super::inventory::absence;
use super::leaves;
use super::paths::is_bad_path;
use super::unexplained::is_unexplained;
use crate::cluster::drift;
use crate::cluster::evidence::{Measurement, OpenFinding, Side, Stage};
use crate::cluster::fabric_record::FabricRecord;
use crate::cluster::judge::coverage::is_clear;
use crate::cluster::judge::fault::{Detail, Fault, Faults, LinkDetail, Place, Standing};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::GradedMeasurement;
use crate::cluster::judge::thresholds::{CONGESTED_SHARE, reaches_share};
use crate::cluster::verdict::{Cause, Grade, Part, Paths};
use crate::fabric::graph::End;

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
        if open.finding.host.is_none() && nics.is_empty() && open.shown_by.is_empty() && !open.finding.links.is_empty()
        {
            let detail = Detail::Carried { open, why: Standing::NotRepeated };
            return link_stands(graded, faults, open).then(|| Fault::new(place, Grade::Fail, Part::Fabric, detail));
        }
        let why = standing(graded, &failed, open, &nics)?;
        let covers = |fault: &&Fault| why == Standing::StillShort || fault.part == open.finding.part;
        let is_found_again = match nics.is_empty() {
            true => faults.all().any(|fault| fault.grade == Grade::Fail && fault.place == place),
            false => nics.iter().all(|nic| failed[*nic].iter().any(covers)),
        };
        (!is_found_again).then(|| Fault::new(place, Grade::Fail, open.finding.part, Detail::Carried { open, why }))
    };
    graded.evidence.open_findings.iter().filter(|open| !hidden_links::is_of_them(open)).filter_map(of_finding).collect()
}

pub(super) fn is_same_link(old: &[End; 2], new: &[End; 2]) -> bool {
    old.iter().all(|end| *end == End::default() || new.iter().any(|other| end.matches(other)))
}

/// A link is cleared by flows that cross it clean both ways, and by the counters that showed it. If it is not in the
/// graph any more, its cable was moved, and the same goes for all links of its switch.
fn link_stands(graded: &Graded, faults: &Faults, open: &OpenFinding) -> bool {
    let graph = graded.wiring.graph;
    let mut failed = faults.all().filter(|fault| fault.grade == Grade::Fail).flat_map(|fault| &fault.links);
    if failed.any(|new| open.finding.links.iter().any(|old| is_same_link(old, new))) {
        return false;
    }
    let loaded: HashSet<usize> = leaves::loads(graded).iter().map(|load| load.leaf).collect();
    let needs_the_soak = open.finding.cause == Some(Cause::Flapping) && !open.needs_counters;
    let was_soaked = |link: usize| {
        let soaked = graded.on_links.iter().filter(|it| it.is_of_soak() && it.is_clean());
        soaked.filter_map(GradedMeasurement::path).any(|path| path.round_trip().any(|crossing| crossing.link() == link))
    };
    let is_tested = |link: &usize| match graded.placed.paths {
        // What the switches said of it needs no flow to take it back.
        _ if open.needs_counters || matches!(open.finding.cause, Some(Cause::Degraded | Cause::Down)) => true,
        Paths::Spread => graph.links[*link].ends.iter().any(|end| loaded.contains(&end.switch)),
        _ => is_clear(graded, *link) && (!needs_the_soak || was_soaked(*link)),
    };
    let is_cleared = |old: &[End; 2]| {
        let like = |old: &[End; 2]| {
            Vec::from_iter((0..graph.links.len()).filter(|link| is_same_link(old, &graph.link_ends(*link))))
        };
        let its_switch = [End { port: None, address: None, ..old[0].clone() }, End::default()];
        let links = Some(like(old)).filter(|links| !links.is_empty()).unwrap_or_else(|| like(&its_switch));
        !links.is_empty() && links.iter().all(is_tested)
    };
    let has_counters = graded.evidence.fabric.as_ref().is_some_and(|fabric| fabric.port_errors.is_some());
    open.needs_counters && !has_counters || !open.finding.links.iter().all(is_cleared)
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
        let was_read = |fabric: &FabricRecord| {
            fabric.port_errors.is_some() || fabric.bit_errors.iter().any(|it| open.nics.contains(&it.nic))
        };
        let lacks_counters = open.needs_counters && !graded.evidence.fabric.as_ref().is_some_and(was_read);
        let lacks_its_port =
            open.finding.cause == Some(Cause::Miswired) && nics.iter().any(|nic| graded.wiring.switch(*nic).is_none());
        let lacks_links = open.finding.host.is_none()
            && open.finding.cause == Some(Cause::Changed)
            && drift::link_gbps(graded.evidence).is_none();
        let lacks_an_incast = || {
            let receivers = incast::receivers(graded);
            nics.iter().any(|nic| !receivers.contains(nic))
        };
        let is_unrepeated = lacks_counters || lacks_its_port || lacks_links || open.needs_incast && lacks_an_incast();
        return (hosts.any(|host| absence(host).is_some()) || is_unrepeated).then_some(Standing::NotRepeated);
    }
    let needs_load = open.finding.cause == Some(Cause::Congestion);
    let repeats: Vec<(&Measurement, Repeat)> =
        open.shown_by.iter().map(|shown| (shown, repeat(graded, failed, shown, nics, needs_load))).collect();
    let those = |repeat: Repeat| repeats.iter().filter(move |(_, own)| *own == repeat).map(|(shown, _)| *shown);
    // Among many flows under load, a few collide on any fabric.
    let is_telling = |repeat: Repeat| {
        those(repeat).any(|shown| matches!(shown.stage, Stage::Retest | Stage::Alone))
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
                && measured.measurement.flow_label == shown.flow_label
                && measured.is_of_soak() == (stage == Stage::Soak)
                && !(needs_load && measured.is_retest())
        }
    };
    let on_links = graded.on_links.iter().filter(|_| shown.stage.is_of_links());
    let new = graded
        .of_nic(subject)
        .chain(on_links)
        .filter(|measured| !measured.is_earlier && !measured.is_void())
        .filter(is_repeat);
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
        (Detail::Link(LinkDetail::BadRoutes { .. }), _) => {
            graded.placed.unexplained(graded).filter(|flows| graded.placed.is_bad_route(flows)).flatten().collect()
        }
        (Detail::Link(_) | Detail::Incast(_) | Detail::Drift(_) | Detail::NotMeasured(_), _) => Vec::new(),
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
            let is_meant =
                |it: &&GradedMeasurement| !matches!(fault.detail, Detail::BadPaths { .. }) || is_bad_path(it);
            unexplained
                .filter(is_on_it)
                .filter(is_meant)
                .filter(|measured| falls_short(graded, measured, &[]))
                .collect()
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
