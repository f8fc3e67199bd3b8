//! A NIC passes only on evidence of its own, in each direction and in each stage that was asked for.

use super::inventory::absence;
use super::unexplained::{basis_of, is_unexplained};
use crate::cluster::evidence::Side;
use crate::cluster::judge::fault::{Detail, Fault, Faults, Gap};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{GradedMeasurement, partners, typical};
use crate::cluster::judge::thresholds::PARTNERS_TO_BLAME;
use crate::cluster::schedule::PARTNERS;
use crate::cluster::verdict::{Grade, Part};

/// Such a NIC is a candidate for the flaws that it took part in. Without any, it is untested.
pub fn without_a_clean_measurement<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let is_open =
        |nic: &usize| !faults.has_failed(*nic) && absence(&graded.evidence.hosts[graded.host_of(*nic)]).is_none();
    let of_nic = |nic: usize| {
        let unproven =
            Side::BOTH.into_iter().filter(|side| !graded.direction(nic, *side).any(GradedMeasurement::is_clean));
        let doubts = unproven
            .flat_map(|side| graded.direction(nic, side))
            .filter(|flawed| is_unexplained(graded, faults, flawed));
        match typical(doubts) {
            Some((flawed, flaw)) => {
                let detail = Detail::OneOfTwo(graded.sighting(flawed, flaw));
                Some(Fault::of_nic(nic, flaw.grade, Part::Undetermined, detail).basis(basis_of(flaw)))
            }
            None => Some(Fault::of_nic(
                nic,
                Grade::Untested,
                Part::Undetermined,
                Detail::NotMeasured(gap(graded, faults, nic)?),
            )),
        }
    };
    graded.nics().filter(is_open).filter_map(of_nic).collect()
}

fn gap<'a>(graded: &Graded<'a>, faults: &Faults, nic: usize) -> Option<Gap<'a>> {
    if graded.evidence.error.is_some() && !had_its_turns(graded, nic) {
        return Some(Gap::RunEndedEarly);
    }
    // A NIC with a warning has no clean measurement, and needs none.
    let is_enough = |measured: &GradedMeasurement| {
        measured.is_clean() || !faults.is_clear(nic) && !measured.is_void() && !faults.has_failed(measured.partner(nic))
    };
    let is_proven = |side: Side| {
        let across = |measured: &GradedMeasurement| measured.end(side) == nic && graded.crosses_rails(measured);
        graded.direction(nic, side).any(is_enough) || graded.of_nic(nic).any(|it| across(it) && it.is_clean())
    };
    if let Some(side) = Side::BOTH.into_iter().find(|side| !is_proven(*side)) {
        let error =
            graded.direction(nic, side).filter(|measured| measured.is_void()).find_map(GradedMeasurement::error);
        return Some(error.map_or(Gap::NoGoodPartner, Gap::Error));
    }
    let soak = || graded.of_nic(nic).filter(|measured| measured.is_of_soak());
    let error = soak().find_map(GradedMeasurement::error).filter(|_| soak().all(GradedMeasurement::is_void));
    error.map(Gap::SoakCouldNotRun).or_else(|| breaks_of_its_own(graded, faults, nic))
}

/// Measurements that broke off with two partners, or one in the soak. A break belongs to the end that has them with
/// more partners, and a partner that is lost or has failed explains it.
fn breaks_of_its_own<'a>(graded: &Graded<'a>, faults: &Faults, nic: usize) -> Option<Gap<'a>> {
    let is_sound = |other: usize| !graded.is_lost(other) && !faults.has_failed(other);
    let breaks = |nic: usize| {
        graded
            .of_nic(nic)
            .filter(move |measured| measured.broke_off() && !measured.is_loopback() && is_sound(measured.partner(nic)))
    };
    let spread = |nic: usize| partners(nic, breaks(nic)).len();
    let own_spread = spread(nic);
    let own: Vec<_> = breaks(nic).filter(|broken| spread(broken.partner(nic)) <= own_spread).collect();
    let counts =
        own.iter().any(|broken| broken.is_of_soak()) || partners(nic, own.iter().copied()).len() >= PARTNERS_TO_BLAME;
    counts.then(|| Gap::BrokeOff { measurements: own.len(), error: own.iter().find_map(|broken| broken.error()) })
}

/// In a run that ended early.
fn had_its_turns(graded: &Graded, nic: usize) -> bool {
    let settings = &graded.evidence.settings;
    let due = Side::BOTH.len() * PARTNERS.min(graded.fleet.rails[graded.rail_of(nic)].nics.len() - 1);
    let had_more_to_come = settings.all_pairs || settings.cross_rail || settings.soak_seconds.is_some();
    !had_more_to_come && graded.along_rail(nic).filter(|measured| !measured.is_void()).count() >= due
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::evidence::{Code, Reading};
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    #[test]
    fn a_nic_that_could_never_receive_is_untested_and_one_accident_is_nothing() {
        let mut cluster = Cluster::sound(5, 1);
        cluster.set(|flow| (flow.from, flow.to) == ((0, 0), (2, 0)), Reading::failed(Code::Connect, "a firewall"));
        assert_eq!(cluster.found_by(without_a_clean_measurement), NOTHING);
        cluster.set(|flow| flow.to == (2, 0) && flow.from != flow.to, Reading::failed(Code::Connect, "a firewall"));
        assert_eq!(cluster.found_by(without_a_clean_measurement), ["untested 2.0 undetermined missing"]);
    }

    #[test]
    fn of_two_hosts_both_are_candidates() {
        let mut cluster = Cluster::sound(2, 1);
        cluster.set(|flow| flow.is_sent_by((0, 0)), at(100.0));
        let found = cluster.found_by(without_a_clean_measurement);
        assert_eq!(found, ["fail 0.0 undetermined slow", "fail 1.0 undetermined slow"]);
    }
}
