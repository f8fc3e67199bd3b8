//! Faults that spoil their own baseline, because most NICs of a rail have them or the rail has only two.
//! These rules hold figures against the expected rate, and not against the median.

use crate::cluster::evidence::{Kind, Side};
use crate::cluster::judge::fault::{Detail, Fault, Faults, Sighting};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{GradedMeasurement, Symptom, partners};
use crate::cluster::judge::thresholds::{CLEARLY_BETTER, PARTNERS_TO_BLAME};
use crate::cluster::verdict::{Grade, Part};
use crate::machine::ceiling::best_of_like;

/// A NIC that is as slow in loopback as between hosts, where the same loopback is fast elsewhere: on other hosts, or
/// on its own host's memory.
pub fn loopback_holds_the_wire_back<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    graded.rails().flat_map(|rail| held_back(graded, faults, rail)).collect()
}

fn best<'g, 'a: 'g>(measurements: impl Iterator<Item = &'g GradedMeasurement<'a>>) -> Option<f64> {
    measurements.filter_map(|measured| measured.reading().gbps).reduce(f64::max)
}

fn held_back<'a>(graded: &Graded<'a>, faults: &Faults<'a>, rail: usize) -> Vec<Fault<'a>> {
    let (baseline, memory) = (graded.wire[rail], graded.memory());
    let nics = || graded.fleet.rails[rail].nics.iter().copied();
    let inside = |nic, memory| best(graded.loopbacks(nic, memory));
    let outside = |nic| best(graded.along_rail(nic));
    let is_enough = |gbps: Option<f64>| gbps.is_some_and(|gbps| baseline.allows(gbps));
    // A loopback that is as slow on a NIC that reaches its rate between hosts holds nothing back.
    let harmless = nics().filter(|nic| is_enough(outside(*nic))).filter_map(|nic| inside(nic, memory)).reduce(f64::min);
    let elsewhere = best_of_like(nics().filter_map(|nic| inside(nic, memory)));
    let of_nic = |nic: usize| {
        let (own, wire) = inside(nic, memory).zip(outside(nic)).filter(|_| !faults.has_failed(nic))?;
        let are_alike = own <= wire * CLEARLY_BETTER && wire <= own * CLEARLY_BETTER;
        if baseline.allows(own.max(wire)) || !are_alike || harmless.is_some_and(|gbps| gbps <= own * CLEARLY_BETTER) {
            return None;
        }
        let is_better = |gbps: Option<f64>| is_enough(gbps) && gbps > Some(own * CLEARLY_BETTER);
        let (part, memory) = match memory != Kind::Host && is_better(inside(nic, Kind::Host)) {
            true => (Part::GpuPath, Some(memory)),
            false => is_better(elsewhere).then_some((Part::Slot, None))?,
        };
        let measurement = graded.loopbacks(nic, graded.memory()).find(|it| it.reading().gbps == Some(own))?.measurement;
        let seen = Sighting { measurement, symptom: Symptom::Slow, baseline };
        Some(Fault::of_nic(nic, Grade::Fail, part, Detail::HoldsTheWireBack { seen, memory }))
    };
    nics().filter_map(of_nic).collect()
}

/// On a rail of two, a NIC that falls short with NICs of other rails too, which do not with anyone else.
pub fn short_across_rails<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let on_wire = |nic: usize, side: Side| {
        graded
            .of_nic(nic)
            .filter(move |it| !it.is_loopback() && !it.is_void() && !it.is_of_soak() && it.end(side) == nic)
    };
    let meets_the_limit = |measured: &GradedMeasurement| {
        let allows = |gbps| measured.ends().any(|nic| graded.wire[graded.rail_of(nic)].allows(gbps));
        measured.reading().gbps.is_some_and(allows)
    };
    let of_side = |nic: usize, side: Side| {
        let is_short = |measured: &GradedMeasurement| {
            measured.shows(Symptom::Dead) || measured.reading().gbps.is_some() && !meets_the_limit(measured)
        };
        // A partner vouches only if it crosses rails at full rate itself, since rails may be joined thinly or not at all.
        let vouches = |other: &usize| {
            on_wire(*other, side.other()).any(|measured| graded.crosses_rails(measured) && meets_the_limit(measured))
        };
        let partners = partners(nic, on_wire(nic, side)).into_iter().filter(vouches).count();
        let flawed =
            on_wire(nic, side).next().filter(|_| partners >= PARTNERS_TO_BLAME && on_wire(nic, side).all(is_short))?;
        let symptom = if flawed.shows(Symptom::Dead) { Symptom::Dead } else { Symptom::Slow };
        let seen = Sighting { measurement: flawed.measurement, symptom, baseline: graded.wire[graded.rail_of(nic)] };
        let is_fine_inside = graded.loopbacks(nic, graded.memory()).any(|loopback| loopback.outdoes(flawed, symptom));
        let part = if is_fine_inside { Part::Cable } else { Part::Undetermined };
        Some(Fault::of_nic(nic, Grade::Fail, part, Detail::AcrossRails { seen, partners }))
    };
    let small = graded.fleet.rails.iter().filter(|rail| rail.nics.len() <= PARTNERS_TO_BLAME);
    let nics = small.flat_map(|rail| rail.nics.iter().copied()).filter(|nic| !faults.has_failed(*nic));
    nics.filter_map(|nic| Side::BOTH.into_iter().find_map(|side| of_side(nic, side))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::evidence::Stage;
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    #[test]
    fn a_slow_majority_is_its_slots_unless_such_a_loopback_is_harmless() {
        let mut cluster = Cluster::sound(7, 1);
        cluster.set(|flow| flow.from == flow.to && flow.from.0 > 1, at(200.0));
        assert_eq!(cluster.findings(), NOTHING);
        cluster.set(|flow| flow.from.0 > 1 || flow.to.0 > 1, at(200.0));
        assert_eq!(cluster.findings(), [2, 3, 4, 5, 6].map(|host| format!("fail {host}.0 slot slow")));
    }

    #[test]
    fn slow_gpu_paths_everywhere_are_one_finding_and_a_slow_fabric_is_not_theirs() {
        let mut cluster = Cluster::on(Kind::Rocm, 4, 2);
        cluster.set(|flow| flow.from != flow.to, at(120.0));
        assert_eq!(cluster.found_by(loopback_holds_the_wire_back), NOTHING);
        cluster.set(|flow| flow.memory == Kind::Rocm, at(120.0));
        assert_eq!(cluster.findings(), ["fail fabric gpu-path slow"]);
    }

    #[test]
    fn other_rails_tell_two_hosts_apart_unless_they_are_isolated() {
        let mut cluster = Cluster::sound(2, 3);
        for (from, to) in (0..3).flat_map(|from| (0..3).map(move |to| (from, to))).filter(|(from, to)| from != to) {
            cluster.add(Stage::CrossRail, (0, from), (1, to), at(392.0));
            cluster.add(Stage::CrossRail, (1, from), (0, to), at(392.0));
        }
        cluster.set(|flow| flow.from != flow.to && [flow.from, flow.to].contains(&(1, 2)), at(100.0));
        assert_eq!(cluster.findings(), ["fail 1.2 cable slow"]);
        cluster.set(|flow| flow.stage == Stage::CrossRail, at(100.0));
        assert_eq!(cluster.found_by(short_across_rails), NOTHING);
    }
}
