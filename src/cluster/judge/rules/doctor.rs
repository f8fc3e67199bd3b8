//! What `doctor` adds: a fault of its own, a cause for a fault that was measured, or a note.

use std::collections::{BTreeMap, HashSet};

use super::inventory::absence;
use crate::checks::{Check, CheckId, Health, Subject};
use crate::cluster::evidence::{Kind, Side, SurveyedPort};
use crate::cluster::judge::fault::{Detail, Fault, Faults, Place};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::GradedMeasurement;
use crate::cluster::judge::notes::Note;
use crate::cluster::judge::thresholds::CLEARLY_BETTER;
use crate::cluster::verdict::{Grade, Part};

/// A check with what it bears on. `nics` is empty for a check of the whole host.
struct Concern<'a> {
    check: &'a Check,
    host: usize,
    nics: Vec<usize>,
}

/// A check that failed, which only warns where a measurement contradicts it. A NIC that has failed together with others is left to that finding.
pub fn failed_checks<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let failed_together = failed_together(graded, faults);
    let mut found = Vec::new();
    for Concern { check, host, nics } in concerns(graded).filter(|concern| concern.check.status == Health::Fail) {
        if nics.is_empty() {
            let proofs = graded.fleet.by_host[host].clone().map(|nic| proof(graded, faults, nic, check));
            let is_proven = !check.accelerator_only && proofs.min() == Some(Proof::Clean);
            found.push(fault_of(Place::Host(host), check, if is_proven { Proof::Clean } else { Proof::Short }));
        }
        // The survey itself says what there is to say of a port that is down or cannot be opened.
        for nic in nics.into_iter().filter(|nic| !failed_together.contains(nic)) {
            if graded.fleet.nics[nic].is_up() || !matches!(check.id, CheckId::Port | CheckId::Verbs) {
                let pci = if let Subject::Function(pci) = &check.subject { Some(pci) } else { None };
                let fault = fault_of(Place::Nic(nic), check, proof(graded, faults, nic, check));
                found.push(Fault { gpu: graded.fleet.nics[nic].place_of_gpu(pci), ..fault });
            }
        }
    }
    found
}

/// What the measurements say of the path that a check concerns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Proof {
    Short,
    None,
    Clean,
}

fn proof(graded: &Graded, faults: &Faults, nic: usize, check: &Check) -> Proof {
    let (baseline, memory) = (&graded.wire[graded.rail_of(nic)], graded.memory());
    let is_at_full_rate =
        |it: &GradedMeasurement| it.is_clean() && it.reading().gbps.is_some_and(|gbps| baseline.allows(gbps));
    let on_wire = Side::BOTH.iter().all(|side| graded.direction(nic, *side).any(is_at_full_rate));
    let inside = !matches!(check.subject, Subject::Port(..)) && graded.loopbacks(nic, memory).any(is_at_full_rate);
    let first = graded.loopback_gbps(nic, memory, 0).unwrap_or(0.0);
    let is_as_fast = |gpu| {
        graded
            .loopback_gbps(nic, memory, gpu)
            .is_some_and(|gbps| baseline.allows(gbps) || gbps * CLEARLY_BETTER >= first)
    };
    let further_gpus_too = !check.accelerator_only || graded.gpus(nic).skip(1).all(is_as_fast);
    let has_failed = faults.of(nic).iter().any(|fault| fault.grade == Grade::Fail && fault.part == part_of(check));
    if (on_wire || inside) && further_gpus_too && !has_failed {
        Proof::Clean
    } else if graded.evidence.error.is_some()
        || graded.fleet.nics[nic].is_in_use() && !matches!(check.subject, Subject::Port(..))
    {
        Proof::None
    } else {
        Proof::Short
    }
}

/// No good measurement takes back damaged data, a link that both its ends say is low or down, or a module's alarm.
fn is_beyond_doubt(check: &Check) -> bool {
    check.saw_damage || matches!(check.id, CheckId::PcieLink | CheckId::Bond | CheckId::Optics)
}

/// Adds each check to the faults that it may be the cause of, and makes notes of the warnings that are left.
pub(in crate::cluster::judge) fn attach_checks<'a>(graded: &Graded<'a>, faults: &mut Faults<'a>) -> Vec<Note<'a>> {
    let failed_together = failed_together(graded, faults);
    let mut notes: BTreeMap<String, (&Check, Vec<usize>)> = BTreeMap::new();
    for Concern { check, host, nics } in concerns(graded) {
        let (covered, apart): (Vec<usize>, Vec<usize>) = nics.iter().partition(|nic| failed_together.contains(nic));
        let attached = apart.into_iter().filter(|nic| attach(check, &mut faults.by_nic[*nic])).count();
        if check.status == Health::Warn && attached == 0 || !covered.is_empty() {
            notes.entry(check.id.to_string()).or_insert((check, Vec::new())).1.push(host);
        }
    }
    notes.into_values().map(|(check, hosts)| Note::Check { check, hosts }).collect()
}

/// Whether one of the NIC's faults now speaks of the check.
fn attach<'a>(check: &'a Check, faults: &mut [Fault<'a>]) -> bool {
    let same_part = faults.iter().position(|fault| fault.part == part_of(check));
    let Some(fault) = faults.get_mut(same_part.unwrap_or(0)) else { return false };
    let says_it_already = match fault.detail {
        Detail::FailedCheck(own) | Detail::OverruledCheck(own) => std::ptr::eq(own, check),
        _ if check.saw_damage => fault.is_damage(),
        _ => fault.part == Part::Port && fault.grade > Grade::Warn && check.id == CheckId::Port,
    };
    if !says_it_already {
        fault.checks.push(check);
    }
    true
}

fn failed_together(graded: &Graded, faults: &Faults) -> HashSet<usize> {
    let measured = faults
        .shared
        .iter()
        .filter(|fault| fault.grade == Grade::Fail && !matches!(fault.detail, Detail::FailedCheck(_)));
    measured.flat_map(|fault| fault.place.nics(graded.fleet)).collect()
}

/// The checks that bear on anything that was tested.
fn concerns<'a>(graded: &Graded<'a>) -> impl Iterator<Item = Concern<'a>> {
    let hosts = graded.evidence.hosts.iter().enumerate().filter(|(_, host)| absence(host).is_none());
    let checks = hosts.flat_map(|(host, record)| {
        record.survey.iter().flat_map(|survey| &survey.checks).map(move |check| (host, check))
    });
    let applicable = checks.filter(|(_, check)| !check.accelerator_only || graded.memory() != Kind::Host);
    applicable.filter_map(|(host, check)| {
        let is_concerned =
            |nic: &usize| graded.fleet.nics[*nic].port.as_ref().is_some_and(|port| bears_on(check, port));
        let nics: Vec<usize> = graded.fleet.by_host[host].clone().filter(is_concerned).collect();
        (nics.is_empty() == check.nics.is_empty()).then_some(Concern { check, host, nics })
    })
}

fn bears_on(check: &Check, port: &SurveyedPort) -> bool {
    let own = port.choice();
    let is_of_another_port =
        matches!(check.subject, Subject::Port(_, number) if own.port.is_some_and(|own| own != number));
    check.nics.contains(&own.name) && !is_of_another_port
}

/// These stand in the way of a test, and say nothing of the hardware.
fn only_hinders(check: &Check) -> bool {
    check.id == CheckId::Verbs
        || check.subject == Subject::Host && matches!(check.id, CheckId::Runtime | CheckId::Memlock | CheckId::Nofile)
}

fn part_of(check: &Check) -> Part {
    match check.subject {
        _ if only_hinders(check) => Part::Host,
        _ if check.accelerator_only => Part::GpuPath,
        _ if check.nics.is_empty() => Part::Host,
        Subject::Host => Part::Host,
        Subject::Port(..) if matches!(check.id, CheckId::Optics | CheckId::BitErrors) => Part::Cable,
        Subject::Port(..) => Part::Port,
        Subject::Nic(_) | Subject::Function(_) => Part::Slot,
    }
}

fn fault_of(place: Place, check: &Check, proof: Proof) -> Fault<'_> {
    let (grade, detail) = match proof {
        _ if is_beyond_doubt(check) => (Grade::Fail, Detail::FailedCheck(check)),
        Proof::Clean => (Grade::Warn, Detail::OverruledCheck(check)),
        Proof::Short if !only_hinders(check) => (Grade::Fail, Detail::FailedCheck(check)),
        Proof::Short | Proof::None => (Grade::Untested, Detail::FailedCheck(check)),
    };
    Fault::new(place, grade, part_of(check), detail)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::evidence::{Code, Reading};
    use crate::cluster::judge::testing::{Cluster, NOTHING, at, check};

    #[test]
    fn a_failed_check_is_laid_at_its_part_and_only_warns_where_the_path_measured_clean() {
        let mut cluster = Cluster::sound(3, 2);
        cluster.survey(0).checks = vec![check(CheckId::Gid, "nic1:1", Health::Warn, &["nic1"])];
        assert_eq!(cluster.found_by(failed_checks), NOTHING);
        cluster.survey(0).checks[0].status = Health::Fail;
        cluster.survey(1).checks = vec![check(CheckId::Memlock, "host", Health::Fail, &[])];
        assert_eq!(cluster.found_by(failed_checks), ["warn 0.1 port setting", "warn host 1 host setting"]);
        cluster.set(|flow| flow.from != flow.to, Reading::failed(Code::Completion, ""));
        cluster.set(|flow| flow.from.0 == 1, Reading::failed(Code::Registration, ""));
        assert_eq!(cluster.found_by(failed_checks), ["fail 0.1 port setting", "untested host 1 host setting"]);
    }

    #[test]
    fn a_check_explains_a_fault_of_its_part_and_stands_beside_one_of_another() {
        let mut cluster = Cluster::sound(5, 1);
        cluster.survey(1).checks = vec![check(CheckId::PcieLink, "0000:0c:00.0", Health::Fail, &["nic0"])];
        cluster.set(|flow| flow.is_sent_by((1, 0)), at(200.0));
        assert_eq!(cluster.findings(), ["fail 1.0 cable slow", "fail 1.0 slot degraded"]);
        cluster.set(|flow| flow.from == (1, 0), at(200.0));
        assert_eq!(cluster.findings(), ["fail 1.0 slot slow"]);
    }
}
