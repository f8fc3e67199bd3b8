//! A link that stops for a moment in every measurement keeps a good average.

use crate::cluster::evidence::Side;
use crate::cluster::judge::fault::{Basis, Detail, Fault, Faults};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{Flaw, GradedMeasurement, Symptom, partners};
use crate::cluster::judge::thresholds::MEASUREMENTS_WITH_ERRORS;
use crate::cluster::verdict::{Grade, Part};

pub fn every_time<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let measured = |nic, side| graded.direction(nic, side).filter(|it| it.reading().worst_interval_gbps.is_some());
    let always = |nic, side| measured(nic, side).all(GradedMeasurement::stalls);
    let of_nic = |nic: usize| {
        let stalled = || Side::BOTH.into_iter().filter(|side| always(nic, *side)).flat_map(|side| measured(nic, side));
        let own = || stalled().filter(|it| !faults.has_failed(it.partner(nic)));
        let first = own().next().filter(|_| own().count() >= MEASUREMENTS_WITH_ERRORS)?;
        let is_steady_with_others = |other: &usize| Side::BOTH.iter().all(|side| !always(*other, *side));
        let partners = partners(nic, own());
        let part = if partners.iter().any(is_steady_with_others) { Part::Cable } else { Part::Undetermined };
        let detail =
            Detail::AlwaysStalls { seen: graded.sighting(first, Flaw::fail(Symptom::Dip)), partners: partners.len() };
        Some(Fault::of_nic(nic, Grade::Fail, part, detail).basis(Basis::Outward))
    };
    graded.nics().filter(|nic| !graded.is_lost(*nic) && !faults.has_failed(*nic)).filter_map(of_nic).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::evidence::Reading;
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    #[test]
    fn a_stall_with_every_partner_fails_and_one_with_some_does_not() {
        let mut cluster = Cluster::sound(5, 1);
        let stalled = Reading { worst_interval_gbps: Some(0.0), ..at(380.0) };
        cluster.set(|flow| flow.is_sent_by((1, 0)) && flow.to.0 < 4, stalled.clone());
        assert_eq!(cluster.found_by(every_time), NOTHING);
        cluster.set(|flow| flow.is_sent_by((1, 0)), stalled);
        assert_eq!(cluster.findings(), ["fail 1.0 cable flapping"]);
    }
}
