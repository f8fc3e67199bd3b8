//! What is left lies between NICs that are fine with others: in the fabric, or in chance.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::unexplained::{is_unexplained, repeatable};
use crate::cluster::evidence::Stage;
use crate::cluster::judge::fault::{Detail, Fault, Faults, Place};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{GradedMeasurement, Symptom, typical};
use crate::cluster::judge::thresholds::{BADLY_CONGESTED_SHARE, CONGESTED_SHARE, FEWEST_FOR_A_SHARE, reaches_share};
use crate::cluster::verdict::{Grade, Part};

/// The unexplained flaws of one rail or, without a rail, of the paths from one rail to another.
struct Leftovers<'g, 'a> {
    rail: Option<usize>,
    flawed: Vec<&'g GradedMeasurement<'a>>,
}

/// Paths that are bad twice, or else so many bad flows that the fabric is congested.
pub fn between_sound_nics<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    leftovers(graded, faults).filter_map(|leftovers| leftovers.fault(graded, faults)).collect()
}

/// It fell short in a retest, and not for sharing a link.
pub fn is_bad_path(repeat: &GradedMeasurement) -> bool {
    repeat.is_retest() && repeat.flaw().is_some() && (repeat.had_the_fabric() || repeat.shows(Symptom::Dead))
}

/// The leaves that all of these flows between leaves start or end at, if there are any.
pub fn common_leaves(graded: &Graded, flows: &[&GradedMeasurement]) -> Option<BTreeSet<usize>> {
    let leaves = |measured: &&GradedMeasurement| -> BTreeSet<usize> {
        let ends = measured.ends().filter(|_| graded.wiring.are_apart(measured.from, measured.to));
        ends.filter_map(|nic| graded.wiring.leaf(nic)).collect()
    };
    flows.iter().map(leaves).reduce(|a, b| &a & &b).filter(|common| !common.is_empty())
}

/// The flaws that are too rare to be a fault.
pub fn accidents<'g, 'a>(graded: &'g Graded<'a>, faults: &'g Faults<'a>) -> Vec<&'g GradedMeasurement<'a>> {
    leftovers(graded, faults)
        .filter(|leftovers| leftovers.fault(graded, faults).is_none())
        .flat_map(|rare| rare.flawed)
        .collect()
}

fn leftovers<'g, 'a>(graded: &'g Graded<'a>, faults: &'g Faults<'a>) -> impl Iterator<Item = Leftovers<'g, 'a>> {
    let mut by_rail: BTreeMap<Option<usize>, Vec<_>> = BTreeMap::new();
    for flawed in repeatable(graded, faults) {
        by_rail.entry((!graded.crosses_rails(flawed)).then(|| graded.rail_of(flawed.from))).or_default().push(flawed);
    }
    by_rail.into_iter().map(|(rail, flawed)| Leftovers { rail, flawed })
}

impl<'a> Leftovers<'_, 'a> {
    fn fault(&self, graded: &Graded<'a>, faults: &Faults) -> Option<Fault<'a>> {
        let congestion = [true, false].into_iter().filter_map(|in_soak| self.congestion(graded, faults, in_soak));
        self.bad_paths(graded, faults).or_else(|| congestion.max_by_key(Fault::weight))
    }

    fn place(&self) -> Place {
        Place::Fabric { rail: self.rail, nics: Vec::new() }
    }

    /// Pairs that fall short again, alone and on new queue pairs.
    fn bad_paths(&self, graded: &Graded<'a>, faults: &Faults) -> Option<Fault<'a>> {
        let mut paths = HashSet::new();
        let repeats = self.flawed.iter().filter_map(|first| graded.repeat_of(first));
        let lasting: Vec<_> = repeats
            .filter(|repeat| {
                is_bad_path(repeat) && is_unexplained(graded, faults, repeat) && paths.insert((repeat.from, repeat.to))
            })
            .collect();
        let (flawed, flaw) = typical(lasting.iter().copied())?;
        let detail = Detail::BadPaths {
            seen: graded.sighting(flawed, flaw),
            paths: lasting.len(),
            hosts: graded.hosts_of(&lasting),
        };
        let links = common_leaves(graded, &lasting)
            .into_iter()
            .flatten()
            .flat_map(|leaf| graded.wiring.uplinks(leaf))
            .collect();
        Some(Fault { links, ..Fault::new(self.place(), flaw.grade, Part::Fabric, detail) })
    }

    /// Latency is left out: it rises under load on a fabric that is in order. So are flows that may have shared a link.
    /// The soak is counted apart.
    fn congestion(&self, graded: &Graded<'a>, faults: &Faults, in_soak: bool) -> Option<Fault<'a>> {
        let soaked = graded.measurements.iter().filter(|measured| measured.is_of_soak() && !measured.is_void());
        let soaked = soaked.filter(|measured| measured.ends().all(|nic| faults.is_clear(nic)));
        let all = match self.rail {
            None => {
                graded.measurements.iter().filter(|measured| measured.measurement.stage == Stage::CrossRail).count()
            }
            Some(rail) if in_soak => soaked.filter(|measured| graded.rail_of(measured.from) == rail).count(),
            Some(rail) => graded.scheduled(rail, faults).count(),
        };
        // A soak repeats earlier rounds, so it is not for sharing links that its flows alone fall short.
        let may_collide = !in_soak || self.rail.is_none_or(|rail| graded.has_collisions(rail, |_| false));
        let counted = || {
            self.flawed.iter().copied().filter(|flawed| {
                let has_collided = may_collide && flawed.shows(Symptom::Slow) && graded.may_have_collided(flawed);
                flawed.is_of_soak() == in_soak && !flawed.shows(Symptom::Late) && !has_collided
            })
        };
        let (flawed, flaw) = typical(counted())?;
        let short = counted().count();
        let all = all.max(short);
        let grade = if reaches_share(short, all, BADLY_CONGESTED_SHARE) { flaw.grade } else { Grade::Warn };
        let detail = Detail::Congested { seen: graded.sighting(flawed, flaw), short, all };
        (short >= FEWEST_FOR_A_SHARE && reaches_share(short, all, CONGESTED_SHARE))
            .then(|| Fault::new(self.place(), grade, Part::Fabric, detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    #[test]
    fn a_path_fails_only_if_it_is_slow_again_alone() {
        for (gbps_alone, found) in [(392.0, &NOTHING[..]), (200.0, &["fail rail 0 fabric slow"])] {
            let mut cluster = Cluster::sound(8, 1);
            cluster.set(|flow| (flow.from, flow.to) == ((0, 0), (5, 0)), at(200.0));
            cluster.retest((0, 0), (5, 0), at(gbps_alone));
            assert_eq!(cluster.found_by(between_sound_nics), found);
        }
    }

    #[test]
    fn many_collisions_are_congestion() {
        let mut cluster = Cluster::sound(8, 1);
        cluster.set(|flow| flow.to.0 == (flow.from.0 + 3) % 8, at(200.0));
        assert_eq!(cluster.found_by(between_sound_nics), ["warn rail 0 fabric congestion"]);
    }
}
