//! A run that was cut short blames nothing that it did not confirm.

use super::fault::{Detail, Fault, Faults, RailClue};
use super::graded::Graded;
use super::measurement::Symptom;
use super::thresholds::PARTNERS_TO_BLAME;
use crate::cluster::verdict::{Grade, Part};

/// Turns each fault that a further measurement could have cleared into a part that is untested.
pub fn withdraw<'a>(graded: &Graded<'a>, faults: &mut Faults<'a>) {
    if graded.evidence.error.is_none() {
        return;
    }
    for fault in std::mem::replace(faults, Faults::none(graded.fleet)).into_all() {
        faults.add(if is_confirmed(&fault) { fault } else { fault.unconfirmed() });
    }
}

fn is_confirmed(fault: &Fault) -> bool {
    match fault.detail {
        _ if fault.grade == Grade::Untested || fault.is_damage() => true,
        Detail::InLoopback { also_alone, .. } => also_alone || fault.part == Part::Port,
        Detail::WithReferences { partners_alone, .. } => partners_alone >= PARTNERS_TO_BLAME,
        Detail::ComesAndGoes { seen, .. } => matches!(seen.symptom, Symptom::Dip | Symptom::Dead),
        Detail::RailMissesLimit { clue, .. } => matches!(clue, RailClue::PortsTooSlow(_)),
        Detail::LoopbackUnmeasured { .. }
        | Detail::HoldsTheWireBack { .. }
        | Detail::AcrossRails { .. }
        | Detail::AlwaysStalls { .. }
        | Detail::OneOfTwo(_)
        | Detail::SlowUnderLoad(_)
        | Detail::Congested { .. } => false,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Cluster, at};
    use crate::cluster::evidence::{Code, Failure};

    #[test]
    fn a_slow_nic_is_blamed_only_once_it_was_slow_alone_with_two_partners() {
        let mut cluster = Cluster::sound(5, 1);
        cluster.evidence.error = Some(Failure::new(Code::Interrupted, "interrupted"));
        cluster.set(|flow| flow.is_sent_by((1, 0)), at(200.0));
        cluster.retest((1, 0), (0, 0), at(200.0));
        assert_eq!(cluster.findings(), ["untested 1.0 undetermined missing"]);
        cluster.retest((1, 0), (2, 0), at(200.0));
        assert_eq!(cluster.findings(), ["fail 1.0 cable slow"]);
    }
}
