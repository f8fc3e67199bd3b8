//! Figures that have fallen from the baseline's by more than `--max-drop`.

use std::collections::{BTreeMap, HashSet};

use crate::cluster::drift::{self, EarlierNic, Figure, SavedBaseline, matching};
use crate::cluster::evidence::{Kind, Measurement, Side};
use crate::cluster::judge::Analysis;
use crate::cluster::judge::fault::{Basis, Detail, Drift, Fault, Faults, Place};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::GradedMeasurement;
use crate::cluster::judge::thresholds::{CLEARLY_LATER, MEASUREMENTS_OF_A_DROP, TRIES_OF_A_DROP, is_most};
use crate::cluster::schedule::Flow;
use crate::cluster::verdict::{Grade, Part};
use crate::statistics::median;

/// One figure of one NIC, then and now.
#[derive(Clone, Copy, Debug)]
pub struct Fall<'a> {
    pub figure: Figure,
    pub then: f64,
    /// The median of its measurements, or in loopback the best.
    pub now: f64,
    /// `now` as a share of `then`, or for latency the inverse.
    share: f64,
    /// Its best now, as a share of `then` or of its rail's median then if that is less. Noise in neither run lowers it.
    surest_share: f64,
    pub measurements: usize,
    pub best: &'a Measurement,
    gpu: usize,
}

/// What most NICs of the cluster or of a rail have lost is one finding, and then each NIC is judged alone.
pub fn than_the_baseline<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let Some(baseline) = &graded.evidence.baseline else { return Vec::new() };
    let earlier = earlier_nics(graded, baseline);
    let settled = faults.all().filter(|fault| fault.grade > Grade::Warn);
    let mut blamed: HashSet<usize> = settled.flat_map(|fault| fault.place.nics(graded.fleet)).collect();
    let (mut found, mut explained) = (Vec::new(), HashSet::new());
    for figure in Figure::ALL.into_iter().filter(|figure| is_comparable(graded, baseline, *figure)) {
        let least = least_share(graded, figure);
        let open = graded.nics().filter(|nic| !blamed.contains(nic) && !explained.contains(nic));
        let falls: BTreeMap<usize, Fall> =
            open.filter_map(|nic| Some((nic, fall(graded, baseline, earlier[nic]?, nic, figure, &blamed)?))).collect();
        let mut left = falls.clone();
        let rails = graded.rails().map(Some).filter(|_| graded.fleet.rails.len() > 1);
        for rail in [None].into_iter().chain(rails) {
            let is_in = |nic: &usize| rail.is_none_or(|rail| graded.rail_of(*nic) == rail);
            let all = falls.keys().filter(|nic| is_in(nic)).count();
            let mut low = Vec::from_iter(
                left.iter().filter(|(nic, it)| is_in(nic) && it.share < least).map(|(nic, it)| (*nic, *it)),
            );
            if low.len() < MEASUREMENTS_OF_A_DROP || !is_most(low.len(), all) {
                continue;
            }
            low.sort_by(|a, b| a.1.share.total_cmp(&b.1.share));
            let typical = low[low.len() / 2].1;
            // A NIC that has lost much more than the rest has a fault of its own.
            low.retain(|(_, it)| it.surest_share >= typical.share * least || figure == Figure::Latency);
            low.iter().for_each(|(nic, _)| _ = (left.remove(nic), explained.insert(*nic)));
            if graded.evidence.hosts.len() == 1 {
                found.extend(low.into_iter().map(|(nic, fall)| of_nic(nic, Grade::Fail, fall)));
            } else {
                let place = Place::Fabric { rail, nics: low.into_iter().map(|(nic, _)| nic).collect() };
                found.push(Fault::new(
                    place,
                    Grade::Fail,
                    Part::Undetermined,
                    Detail::Drift(Drift::AllSlower { typical, all }),
                ));
            }
        }
        // A NIC's latency depends on its partners, which may be others now.
        for (nic, fall) in left.into_iter().filter(|(_, it)| it.surest_share < least && figure != Figure::Latency) {
            let is_sure = fall.measurements >= MEASUREMENTS_OF_A_DROP || fall.surest_share < least * least;
            found.push(of_nic(nic, if is_sure { Grade::Fail } else { Grade::Warn }, fall));
            blamed.insert(nic);
        }
    }
    let links = between_switches(graded, baseline).filter(|_| explained.is_empty());
    found.into_iter().chain(links).collect()
}

/// The loopbacks whose drop a further measurement could take back.
pub(in crate::cluster) fn loopbacks_to_confirm(Analysis { graded, faults }: &Analysis) -> Vec<Flow> {
    let flow = |fault: Fault| match fault.detail {
        Detail::Drift(Drift::Slower(fall)) if fall.measurements < TRIES_OF_A_DROP => fall.best.flow(graded.fleet),
        _ => None,
    };
    than_the_baseline(graded, faults).into_iter().filter_map(flow).filter(|flow| flow.from == flow.to).collect()
}

fn of_nic(nic: usize, grade: Grade, fall: Fall) -> Fault {
    let (part, basis) = match fall.figure {
        Figure::HostLoopback => (Part::Slot, Basis::Own),
        Figure::GpuLoopback => (Part::GpuPath, Basis::Own),
        Figure::Send | Figure::Receive | Figure::Latency => (Part::Cable, Basis::Outward),
    };
    Fault { gpu: fall.gpu, ..Fault::of_nic(nic, grade, part, Detail::Drift(Drift::Slower(fall))).basis(basis) }
}

/// Loopback on host memory is the same whatever memory the rest of a run is on.
fn is_comparable(graded: &Graded, baseline: &SavedBaseline, figure: Figure) -> bool {
    let mut settings = graded.evidence.settings.clone();
    if figure == Figure::HostLoopback {
        settings.memory = baseline.settings.memory;
    }
    baseline.flags_unlike(&settings).is_empty()
}

fn least_share(graded: &Graded, figure: Figure) -> f64 {
    let least = 1.0 - graded.limits.max_drop() / 100.0;
    if figure == Figure::Latency { least.min(1.0 / CLEARLY_LATER) } else { least }
}

/// By NIC.
fn earlier_nics<'a>(graded: &Graded<'a>, baseline: &'a SavedBaseline) -> Vec<Option<&'a EarlierNic>> {
    let matches = matching::of(&graded.evidence.hosts, baseline);
    let of_nic = |nic: usize| {
        let pairs = &matches[graded.host_of(nic)].as_ref()?.nics;
        let name = &graded.fleet.nics[nic].port.as_ref()?.nic;
        pairs.iter().find(|(_, now)| now.is_some_and(|port| port.nic == *name)).map(|(then, _)| *then)
    };
    graded.nics().map(of_nic).collect()
}

fn fall<'a>(
    graded: &Graded<'a>,
    baseline: &SavedBaseline,
    earlier: &EarlierNic,
    nic: usize,
    figure: Figure,
    blamed: &HashSet<usize>,
) -> Option<Fall<'a>> {
    let then = figure.of(&earlier.verdict)?;
    let value = |measured: &GradedMeasurement| match figure {
        Figure::Latency => measured.reading().latency_us,
        _ => measured.reading().gbps,
    };
    let share = |now: f64, then: f64| if figure == Figure::Latency { then / now } else { now / then };
    let best_of = |all: &[&GradedMeasurement<'a>]| {
        let shares = all.iter().filter_map(|it| Some((value(it)?, it.measurement)));
        shares.max_by(|a, b| share(a.0, then).total_cmp(&share(b.0, then)))
    };
    let is_telling = |it: &&GradedMeasurement| {
        let has_collided = !it.is_clean() && graded.may_have_collided(it);
        value(it).is_some() && !it.is_void() && !has_collided && !blamed.contains(&it.partner(nic))
    };
    let through = |memory, gpu| Vec::from_iter(graded.loopbacks_through(nic, memory, gpu).filter(is_telling));
    let all = match figure {
        Figure::HostLoopback => through(Kind::Host, 0),
        // The baseline has the slowest of its GPUs.
        Figure::GpuLoopback => {
            let tried = graded
                .gpus(nic)
                .map(|gpu| through(graded.memory(), gpu))
                .filter_map(|all| Some((best_of(&all)?.0, all)));
            tried.min_by(|a, b| a.0.total_cmp(&b.0))?.1
        }
        Figure::Send | Figure::Latency => graded.direction(nic, Side::From).filter(is_telling).collect(),
        Figure::Receive => graded.direction(nic, Side::To).filter(is_telling).collect(),
    };
    let (best_value, best) = best_of(&all)?;
    let now = if all[0].is_loopback() { best_value } else { median(all.iter().filter_map(|it| value(it)))? };
    let of_its_rail = baseline.rails.get(&earlier.verdict.rail).and_then(|medians| medians.get(&figure));
    Some(Fall {
        figure,
        then,
        now,
        share: share(now, then),
        surest_share: share(best_value, of_its_rail.map_or(then, |median| median.min(then))),
        measurements: all.len(),
        best,
        gpu: all[0].gpu,
    })
}

/// The NICs are as fast as they were, and the flows across the fabric are not.
fn between_switches<'a>(graded: &Graded<'a>, baseline: &SavedBaseline) -> Option<Fault<'a>> {
    let (then, now) = baseline.link_gbps.zip(drift::link_gbps(graded.evidence))?;
    let has_fallen = is_comparable(graded, baseline, Figure::Send) && now < then * least_share(graded, Figure::Send);
    let place = Place::Fabric { rail: None, nics: Vec::new() };
    has_fallen.then(|| Fault::new(place, Grade::Fail, Part::Fabric, Detail::Drift(Drift::LinksSlower { then, now })))
}
