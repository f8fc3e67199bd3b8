//! What only the whole of a rail shows.

use std::collections::BTreeMap;

use super::inventory::shortfall;
use crate::cluster::evidence::{Kind, Side};
use crate::cluster::judge::baseline::Miss;
use crate::cluster::judge::fault::{Basis, Detail, Fault, Faults, Place, RailClue, Sighting};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{Flaw, GradedMeasurement, Symptom, typical};
use crate::cluster::judge::thresholds::{CLEARLY_BETTER, OTHERS_SLOW_SHARE, PARTNERS_TO_BLAME, is_half, reaches_share};
use crate::cluster::verdict::{Grade, Part};

/// NICs that are slow with everyone while all are busy and fine alone, on a rail where that is the exception.
pub fn slow_under_load<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let is_slow = |measured: &GradedMeasurement| measured.flaw() == Some(Flaw::fail(Symptom::Slow));
    let sighting = |nic: usize| {
        let sides = Side::BOTH.map(|side| graded.with_references(nic, side).filter(|measured| !measured.is_retest()));
        let slow =
            sides.into_iter().find(|side| side.clone().all(is_slow) && side.clone().count() >= PARTNERS_TO_BLAME);
        let (flawed, flaw) = typical(slow?)?;
        Some((nic, graded.sighting(flawed, flaw)))
    };
    let of_rail = |rail: usize| {
        let slow: BTreeMap<usize, Sighting> =
            sound_nics(graded, faults, rail).into_iter().filter_map(sighting).collect();
        let others =
            || graded.scheduled(rail, faults).filter(|measured| !measured.ends().any(|nic| slow.contains_key(&nic)));
        let is_usual = is_half(slow.len(), graded.fleet.rails[rail].nics.len())
            || reaches_share(
                others().filter(|measured| is_slow(measured)).count(),
                others().count(),
                OTHERS_SLOW_SHARE,
            );
        let may_be_unlucky =
            |nic: &usize| graded.along_rail(*nic).any(|it| is_slow(it) && graded.may_have_collided(it));
        let has_collisions = !slow.is_empty() && graded.has_collisions(rail, |nic| slow.contains_key(&nic));
        slow.into_iter().filter(|(nic, _)| !(is_usual || has_collisions && may_be_unlucky(nic))).collect::<Vec<_>>()
    };
    let fault = |(nic, seen)| {
        Fault::of_nic(nic, Grade::Warn, Part::Undetermined, Detail::SlowUnderLoad(seen)).basis(Basis::Load)
    };
    graded.rails().flat_map(of_rail).map(fault).collect()
}

/// A limit that is missed by NICs that are no worse than the rest, or loss that all of them see.
pub fn misses_its_limit<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    graded.rails().filter_map(|rail| of_rail(graded, faults, rail)).collect()
}

fn sound_nics(graded: &Graded, faults: &Faults, rail: usize) -> Vec<usize> {
    let nics = graded.fleet.rails[rail].nics.iter().copied();
    nics.filter(|&nic| faults.is_clear(nic) && graded.is_reference[nic] && !graded.is_lost(nic)).collect()
}

fn of_rail<'a>(graded: &Graded<'a>, faults: &Faults, rail: usize) -> Option<Fault<'a>> {
    let baseline = graded.wire[rail];
    let sound = sound_nics(graded, faults, rail);
    let missed = |measured: &GradedMeasurement| baseline.missed(measured.reading().gbps, measured.reading().latency_us);
    let always_missed = |nic: usize, side: Side| {
        let misses: Option<Vec<_>> =
            graded.direction(nic, side).filter(|measured| measured.is_clean()).map(missed).collect();
        Some((nic, misses?.pop()?))
    };
    // Where the rail's median misses, a NIC that gets over the limit by noise alone is no better than the rest.
    let is_like_its_rail = |nic: usize| {
        let best = graded.along_rail(nic).filter_map(|measured| measured.reading().gbps).reduce(f64::max)?;
        let miss = baseline
            .missed_by_rail()
            .filter(|miss| matches!(miss, Miss::Slow { gbps } if best < gbps * CLEARLY_BETTER));
        miss.map(|miss| (nic, miss))
    };
    let missing = sound.iter().filter_map(|nic| {
        Side::BOTH.iter().find_map(|side| always_missed(*nic, *side)).or_else(|| is_like_its_rail(*nic))
    });
    let (nics, mut misses): (Vec<usize>, Vec<_>) = missing.unzip();
    let Some(miss) = baseline.missed_by_rail().or(misses.pop()).filter(|_| !sound.is_empty()) else {
        let place = Place::Fabric { rail: Some(rail), nics: sound };
        return baseline
            .loss_is_usual
            .then(|| Fault::new(place, Grade::Warn, Part::Undetermined, Detail::RailLosesPackets));
    };
    let clue = clue(graded, rail, sound.len());
    let part = match clue {
        RailClue::PortsTooSlow(_) => Part::Port,
        RailClue::HostsAndOtherRailsAreFine => Part::Fabric,
        RailClue::FineAlone { .. } | RailClue::UnseenUplinks { .. } | RailClue::OnlyTwoHosts | RailClue::None => {
            Part::Undetermined
        }
    };
    let detail = Detail::RailMissesLimit { miss, baseline, hosts: sound.len(), clue };
    let grade = if matches!(clue, RailClue::UnseenUplinks { .. }) { Grade::Warn } else { Grade::Fail };
    Some(Fault::new(Place::Fabric { rail: Some(rail), nics }, grade, part, detail))
}

/// A GPU server's NICs often share their way to host memory, which its GPUs do not need, and a hypervisor hides that.
fn shares_unseen_uplinks(graded: &Graded, rail: usize) -> bool {
    let is_such_a_host = |nic: &usize| {
        let has_gpus =
            graded.evidence.hosts[graded.host_of(*nic)].survey.as_ref().is_some_and(|it| !it.gpus.is_empty());
        has_gpus && graded.fleet.nics[*nic].port.iter().flat_map(|port| &port.host_route).all(|link| !link.is_real)
    };
    let (inside, outside) = (graded.loopback_baseline(rail, Kind::Host).median_gbps, graded.wire[rail].median_gbps);
    graded.memory() == Kind::Host
        && graded.limits.expect_gbps.is_none()
        && inside.zip(outside).is_some_and(|(inside, outside)| inside <= outside * CLEARLY_BETTER)
        && graded.fleet.rails[rail].nics.iter().all(is_such_a_host)
}

fn clue(graded: &Graded, rail: usize, hosts: usize) -> RailClue {
    let baseline = &graded.wire[rail];
    let is_better =
        |gbps: &f64| baseline.allows(*gbps) && baseline.median_gbps.is_some_and(|usual| *gbps > usual * CLEARLY_BETTER);
    let alone = graded.fleet.rails[rail]
        .nics
        .iter()
        .flat_map(|nic| graded.along_rail(*nic))
        .filter(|measured| measured.is_alone());
    let best_alone = alone.filter_map(|measured| measured.reading().gbps).reduce(f64::max);
    let hosts_are_fine = graded.loopback_baseline(rail, graded.memory()).median_gbps.filter(is_better).is_some();
    let another_rail_is_fine = graded.wire.iter().any(|other| other.is_measured() && other.missed_by_rail().is_none());
    if let Some(shortfall) = shortfall(graded.fleet.rails[rail].top_rate_gbps, graded.limits) {
        RailClue::PortsTooSlow(shortfall)
    } else if let Some(gbps) = best_alone.filter(is_better) {
        if shares_unseen_uplinks(graded, rail) {
            RailClue::UnseenUplinks { gbps }
        } else {
            RailClue::FineAlone { gbps }
        }
    } else if hosts <= PARTNERS_TO_BLAME {
        RailClue::OnlyTwoHosts
    } else if hosts_are_fine && another_rail_is_fine {
        RailClue::HostsAndOtherRailsAreFine
    } else {
        RailClue::None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    #[test]
    fn a_nic_that_is_slow_only_under_load_warns_unless_many_flows_are() {
        let mut cluster = Cluster::sound(8, 1);
        cluster.set(|flow| flow.is_sent_by((1, 0)), at(200.0));
        cluster.retest((1, 0), (0, 0), at(392.0));
        assert_eq!(cluster.found_by(slow_under_load), ["warn 1.0 undetermined congestion"]);
        cluster.set(|flow| flow.from.0 > 1 && flow.to.0 == (flow.from.0 + 1) % 8, at(200.0));
        assert_eq!(cluster.found_by(slow_under_load), NOTHING);
    }

    #[test]
    fn a_rail_that_is_slow_beside_a_sound_one_is_the_fabrics() {
        let mut cluster = Cluster::sound(5, 2);
        cluster.set(|flow| flow.from.1 == 1 && flow.from != flow.to, at(365.0));
        assert_eq!(cluster.found_by(misses_its_limit), NOTHING);
        cluster.set(|flow| flow.from.1 == 1 && flow.from != flow.to, at(280.0));
        assert_eq!(cluster.found_by(misses_its_limit), ["fail rail 1 fabric slow"]);
        cluster.retest((0, 1), (1, 1), at(392.0));
        assert_eq!(cluster.found_by(misses_its_limit), ["fail rail 1 undetermined congestion"]);
    }
}
