//! The faults that a host shows before any traffic.

use crate::cluster::evidence::{Host, PortState, Survey};
use crate::cluster::fleet::{Rail, kinds};
use crate::cluster::judge::fault::{Absence, Basis, Detail, Fault, Faults, Place, Shortfall};
use crate::cluster::judge::graded::Graded;
use crate::cluster::limits::ClusterLimits;
use crate::cluster::verdict::{Grade, Part};

/// A NIC that is missing or cannot be opened, and a port that is down or trained low.
pub fn ports<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let unused: Vec<bool> = graded.fleet.rails.iter().map(|rail| may_be_unused(graded, rail)).collect();
    graded.nics().filter_map(|nic| of_port(graded, nic, unused[graded.rail_of(nic)])).collect()
}

/// It is down on every host while another rail is up, so that nothing tells a dead switch from a port without a cable.
fn may_be_unused(graded: &Graded, rail: &Rail) -> bool {
    let ports = || rail.nics.iter().filter_map(|nic| graded.fleet.nics[*nic].port.as_ref());
    ports().count() > 1
        && ports().all(|port| port.link.state == Some(PortState::Down))
        && graded.fleet.rails.iter().any(|other| other.rate_gbps.is_some())
}

/// A NIC is untested as long as one of its GPUs is hidden.
pub fn hidden_gpus<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let of_nic = |nic: usize| {
        let port = graded.fleet.nics[nic]
            .port
            .as_ref()
            .filter(|port| !port.gpus.is_empty() && !port.hidden_gpus.is_empty())?;
        Some(Fault::of_nic(nic, Grade::Untested, Part::Host, Detail::HiddenGpus(&port.hidden_gpus)))
    };
    graded.nics().filter_map(of_nic).collect()
}

fn of_port<'a>(graded: &Graded<'a>, nic: usize, may_be_unused: bool) -> Option<Fault<'a>> {
    let limits = graded.limits;
    let rail = &graded.fleet.rails[graded.rail_of(nic)];
    let survey = graded.evidence.hosts[graded.host_of(nic)].survey.as_ref().filter(|survey| has_verbs(survey))?;
    let Some(port) = &graded.fleet.nics[nic].port else {
        return Some(Fault::of_nic(nic, Grade::Fail, Part::Slot, Detail::NicMissing(survey)));
    };
    if !port.usable {
        return Some(Fault::of_nic(nic, Grade::Untested, Part::Host, Detail::NicWithoutVerbs));
    }
    if may_be_unused {
        return Some(Fault::of_nic(nic, Grade::Untested, Part::Port, Detail::RailDownEverywhere));
    }
    if !port.link.is_active() {
        return Some(
            Fault::of_nic(nic, Grade::Fail, Part::Port, Detail::PortNotActive(port.link.state)).basis(Basis::Outward),
        );
    }
    if port.has_only_hidden_gpus() {
        let detail = Detail::HiddenGpus(&port.hidden_gpus);
        return Some(Fault::of_nic(nic, Grade::Untested, Part::Host, detail).basis(Basis::Unusable));
    }
    // Where no port of the rail is fast enough, the finding is the rail's.
    if let Some(own) =
        shortfall(port.link.rate_gbps, limits).filter(|_| shortfall(rail.top_rate_gbps, limits).is_none())
    {
        return Some(Fault::of_nic(nic, Grade::Fail, Part::Port, Detail::PortUnderLimit(own)));
    }
    let (gbps, rail_gbps) = port.link.rate_gbps.zip(rail.rate_gbps).filter(|(own, usual)| own < usual)?;
    let is_enough = limits.expect_gbps.is_some_and(|expected| gbps >= limits.least_of(expected));
    let grade = if is_enough { Grade::Warn } else { Grade::Fail };
    Some(Fault::of_nic(nic, grade, Part::Port, Detail::PortUnderItsRail { gbps, rail_gbps }))
}

pub fn shortfall(port_gbps: Option<f64>, limits: &ClusterLimits) -> Option<Shortfall> {
    let (gbps, expected_gbps) = port_gbps.filter(|gbps| *gbps > 0.0).zip(limits.expect_gbps)?;
    (gbps < limits.least_of(expected_gbps)).then_some(Shortfall { gbps, expected_gbps })
}

/// A host that could not be tested, or has fewer accelerators than the rest of its kind.
pub fn hosts<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let hosts = &graded.evidence.hosts;
    // One that is only hidden is still there.
    let accelerators =
        |host: usize| hosts[host].survey.as_ref().and_then(|it| Some(it.accelerators?.max(it.gpus.len())));
    let mut usual = vec![None; hosts.len()];
    for kind in &graded.fleet.kinds {
        let counted = kind.iter().copied().filter(|host| accelerators(*host).is_some()).collect();
        let count = |host| accelerators(host).unwrap_or(0);
        for build in kinds::by_count(counted, &count, &|host| hosts[host].survey.as_ref()?.product.as_deref()) {
            let due = kinds::usual_count(&build.iter().copied().map(count).collect::<Vec<_>>());
            build.iter().for_each(|host| usual[*host] = Some(due));
        }
    }
    let of_host = |(host, record): (usize, &'a Host)| {
        if let Some(absence) = absence(record) {
            return Some(Fault::new(Place::Host(host), Grade::Untested, Part::Host, Detail::HostAbsent(absence)));
        }
        let (has, usual) = accelerators(host).zip(usual[host]).filter(|(has, usual)| has < usual)?;
        Some(Fault::new(Place::Host(host), Grade::Fail, Part::GpuPath, Detail::FewerAccelerators { has, usual }))
    };
    hosts.iter().enumerate().filter_map(of_host).collect()
}

/// Fewer NICs or GPUs than the user expects fail, and more warn. A GPU that no longer answers fails.
pub fn counts<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let mut found = Vec::new();
    for (host, record) in graded.evidence.hosts.iter().enumerate() {
        let Some(survey) = &record.survey else { continue };
        let mut add = |grade, part, detail| found.push(Fault::new(Place::InHost(host), grade, part, detail));
        let lost = survey.gpus.iter().filter(|gpu| gpu.is_off_the_bus);
        lost.for_each(|gpu| add(Grade::Fail, Part::GpuPath, Detail::GpuOffTheBus(gpu)));
        let nics =
            graded.fleet.nics[graded.fleet.by_host[host].clone()].iter().filter(|nic| nic.port.is_some()).count();
        let counts = [
            ("NIC", Part::Slot, nics, graded.limits.expect_nics),
            ("GPU", Part::GpuPath, survey.gpus_present(), graded.limits.expect_gpus),
        ];
        for (noun, part, has, expected) in counts {
            let Some(expected) = expected.filter(|expected| *expected != has) else { continue };
            let grade = match has {
                _ if has > expected => Grade::Warn,
                _ if survey.is_of_a_part() => Grade::Untested,
                _ => Grade::Fail,
            };
            add(grade, part, Detail::OtherCount { noun, has, expected });
        }
    }
    found
}

pub fn absence(host: &Host) -> Option<Absence<'_>> {
    match (&host.lost, &host.survey) {
        (Some(reason), _) => Some(Absence::Lost(reason)),
        (None, None) => Some(Absence::NeverAnswered),
        (None, Some(survey)) if has_verbs(survey) => None,
        (None, Some(survey)) => Some(Absence::NoUsableNic(survey.verbs_absent.as_deref())),
    }
}

fn has_verbs(survey: &Survey) -> bool {
    survey.ports.iter().any(|port| port.usable)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::judge::testing::{Cluster, NOTHING};

    #[test]
    fn each_state_of_a_port_has_its_part_and_cause() {
        let mut cluster = Cluster::sound(6, 2);
        assert_eq!(cluster.found_by(ports), NOTHING);
        cluster.survey(0).ports.pop();
        cluster.survey(1).ports[0].usable = false;
        cluster.survey(2).ports[0].link.state = Some(PortState::Down);
        cluster.survey(3).ports[0].link.rate_gbps = Some(200.0);
        let found =
            ["fail 0.1 slot missing", "untested 1.0 host setting", "fail 2.0 port down", "fail 3.0 port degraded"];
        assert_eq!(cluster.found_by(ports), found);
    }

    #[test]
    fn a_slower_port_that_meets_what_was_ordered_only_warns() {
        let mut cluster = Cluster::sound(4, 1);
        cluster.survey(3).ports[0].link.rate_gbps = Some(200.0);
        cluster.limits.expect_gbps = Some(200.0);
        assert_eq!(cluster.found_by(ports), ["warn 3.0 port degraded"]);
    }

    #[test]
    fn a_lost_host_is_untested_and_one_that_lacks_a_gpu_fails() {
        let mut cluster = Cluster::sound(4, 1);
        (0..4).for_each(|host| cluster.survey(host).accelerators = Some(8));
        assert_eq!(cluster.found_by(hosts), NOTHING);
        cluster.survey(1).accelerators = Some(7);
        cluster.evidence.hosts[2].lost = Some("it died".into());
        assert_eq!(cluster.found_by(hosts), ["fail host 1 gpu-path missing", "untested host 2 host missing"]);
    }
}
