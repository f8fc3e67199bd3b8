//! The flaws that no fault accounts for: those that come and go, and those that were seen once.

use std::collections::HashSet;

use super::paths::is_bad_path;
use crate::cluster::judge::fault::{Basis, Detail, Fault, Faults};
use crate::cluster::judge::graded::{Graded, Measurements};
use crate::cluster::judge::measurement::{Flaw, GradedMeasurement, Symptom, partners, typical};
use crate::cluster::judge::thresholds::{CLEARLY_BETTER, PARTNERS_TO_BLAME};
use crate::cluster::verdict::{Grade, Part};

/// A flaw that no retest can take back, with two partners that have no trouble with anyone else.
pub fn comes_and_goes<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let along_rail = |nic| {
        graded.of_nic(nic).filter(|flawed| is_unexplained(graded, faults, flawed) && !graded.crosses_rails(flawed))
    };
    let repeats = repeatable(graded, faults).filter_map(|flawed| graded.repeat_of(flawed));
    let with_bad_paths: HashSet<usize> =
        repeats.filter(|repeat| is_bad_path(repeat)).map(|repeat| graded.rail_of(repeat.from)).collect();
    let has_collisions: Vec<bool> = graded.rails().map(|rail| graded.has_collisions(rail, |_| false)).collect();
    // Another flow on its path, or a bad link that only some paths take, comes and goes too.
    let may_be_the_paths = |flawed: &GradedMeasurement| {
        let has_a_path = flawed.measurement.round.is_some() && !graded.wiring.share_no_link(flawed.from, flawed.to);
        let may_have_collided = !flawed.shows(Symptom::Dead)
            && has_collisions[graded.rail_of(flawed.from)]
            && graded.may_have_collided(flawed);
        has_a_path
            && !cannot_be_taken_back(flawed)
            && (may_have_collided || with_bad_paths.contains(&graded.rail_of(flawed.from)))
    };
    let of_nic = |nic: usize| {
        let has_trouble_only_here =
            |other| graded.is_reference[other] && along_rail(other).all(|flawed| flawed.partner(other) == nic);
        let own =
            || along_rail(nic).filter(|flawed| has_trouble_only_here(flawed.partner(nic)) && !may_be_the_paths(flawed));
        // A link that was dead and then works has not been mended, but flaps.
        let is_lasting = |flawed: &&GradedMeasurement| {
            !is_repeatable(flawed) || flawed.shows(Symptom::Dead) || lasts_the_soak(graded, nic, flawed)
        };
        let lasting = || own().filter(is_lasting);
        let (flawed, flaw) =
            typical(lasting().filter(|flawed| flawed.shows(Symptom::Corrupt))).or_else(|| typical(lasting()))?;
        let partners = partners(nic, own().filter(|other| other.shows(flaw.symptom))).len();
        let part = match flaw.symptom {
            Symptom::Corrupt => Part::Slot,
            _ if flawed.is_of_soak() => Part::Cable,
            _ => Part::Undetermined,
        };
        let detail = Detail::ComesAndGoes { seen: graded.sighting(flawed, flaw), partners };
        (partners >= PARTNERS_TO_BLAME).then(|| Fault::of_nic(nic, flaw.grade, part, detail).basis(basis_of(flaw)))
    };
    graded.nics().filter_map(of_nic).collect()
}

/// The same with one partner, so that both ends are candidates.
pub fn seen_once<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let of_nic = |nic: usize| {
        let events =
            graded.of_nic(nic).filter(|flawed| cannot_be_taken_back(flawed) && is_unexplained(graded, faults, flawed));
        let (flawed, flaw) =
            events.filter_map(|flawed| Some((flawed, flawed.flaw()?))).max_by_key(|(_, flaw)| *flaw)?;
        let detail = Detail::SeenOnce(graded.sighting(flawed, flaw));
        Some(Fault::of_nic(nic, flaw.grade, Part::Undetermined, detail).basis(basis_of(flaw)))
    };
    graded.nics().filter_map(of_nic).collect()
}

/// A switch can cause any flaw between hosts but a damaged payload, which the link's checksums would catch.
pub fn basis_of(flaw: Flaw) -> Basis {
    if flaw.symptom == Symptom::Corrupt { Basis::Own } else { Basis::Outward }
}

/// The flawed measurements between hosts that no fault accounts for, and that a retest could clear.
pub fn repeatable<'g, 'a>(graded: &'g Graded<'a>, faults: &'g Faults) -> impl Measurements<'g, 'a> {
    graded.measurements.iter().filter(|flawed| is_unexplained(graded, faults, flawed) && is_repeatable(flawed))
}

pub fn is_unexplained(graded: &Graded, faults: &Faults, measured: &GradedMeasurement) -> bool {
    let Some(flaw) = measured.flaw().filter(|_| !measured.is_loopback()) else { return false };
    // A NIC that is a little slow falls under the limit now and then.
    let is_near_the_limit =
        || measured.reading().gbps.is_some_and(|gbps| graded.baseline(measured).allows(gbps * CLEARLY_BETTER));
    let explains = |fault: &Fault| match flaw.symptom {
        Symptom::Corrupt => fault.is_damage(),
        _ if measured.broke_off() && fault.grade == Grade::Untested => true,
        _ => fault.grade >= flaw.grade || flaw.symptom == Symptom::Slow && is_near_the_limit(),
    };
    // Between two reference peers, a figure a little under the median is noise.
    let is_noise = flaw == Flaw::warn(Symptom::Slow) && measured.ends().all(|nic| graded.is_reference[nic]);
    let is_comparable = measured.measurement.memory == graded.memory() || flaw.symptom == Symptom::Corrupt;
    is_comparable && !is_noise && !measured.ends().any(|nic| faults.on_wire(nic).any(explains))
}

/// A retest cannot take back a damaged payload, nor a dip or an outage that a soak saw once in hours.
/// A flow that is steadily slow may only have shared its path with another.
fn cannot_be_taken_back(flawed: &GradedMeasurement) -> bool {
    flawed.shows(Symptom::Corrupt) || flawed.is_of_soak() && (flawed.shows(Symptom::Dip) || flawed.shows(Symptom::Dead))
}

fn is_repeatable(flawed: &GradedMeasurement) -> bool {
    !flawed.is_retest() && !cannot_be_taken_back(flawed)
}

/// In one direction the whole soak was flawed, which is no accident of one path.
fn lasts_the_soak(graded: &Graded, nic: usize, flawed: &GradedMeasurement) -> bool {
    let is_alike = |other: &&GradedMeasurement| other.is_of_soak() && (other.from == nic) == (flawed.from == nic);
    flawed.is_of_soak() && !graded.of_nic(nic).filter(is_alike).any(GradedMeasurement::is_clean)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::evidence::{Code, Reading, Stage};
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    #[test]
    fn dips_with_two_partners_are_the_nics_and_a_steadily_slow_flow_is_not() {
        let mut cluster = Cluster::sound(5, 1);
        for partner in [0, 2, 3] {
            cluster.add(Stage::Soak, (1, 0), (partner, 0), at(392.0));
        }
        let is_hit = |flow: &crate::cluster::judge::testing::TestFlow| flow.stage == Stage::Soak && flow.to != (3, 0);
        cluster.set(is_hit, at(200.0));
        assert_eq!(cluster.found_by(comes_and_goes), NOTHING);
        cluster.set(is_hit, Reading { worst_interval_gbps: Some(0.0), ..at(385.0) });
        assert_eq!(cluster.found_by(comes_and_goes), ["fail 1.0 cable flapping"]);
    }

    #[test]
    fn dead_with_two_partners_and_then_fine_flaps_and_with_one_is_an_accident() {
        let mut cluster = Cluster::sound(6, 1);
        for (partner, found) in [(0, &NOTHING[..]), (2, &["fail 1.0 undetermined flapping"])] {
            cluster.set(|flow| (flow.from, flow.to) == ((1, 0), (partner, 0)), Reading::failed(Code::Completion, ""));
            cluster.retest((1, 0), (partner, 0), at(392.0));
            assert_eq!(cluster.findings(), found);
        }
    }

    #[test]
    fn one_damaged_payload_makes_both_ends_candidates_and_one_slow_flow_neither() {
        let mut cluster = Cluster::sound(4, 1);
        cluster.set(|flow| (flow.from, flow.to) == ((0, 0), (2, 0)), at(200.0));
        assert_eq!(cluster.found_by(seen_once), NOTHING);
        cluster.set(|flow| (flow.from, flow.to) == ((0, 0), (2, 0)), Reading::failed(Code::Mismatch, ""));
        assert_eq!(cluster.found_by(seen_once), ["fail 0.0 undetermined corrupt", "fail 2.0 undetermined corrupt"]);
    }
}
