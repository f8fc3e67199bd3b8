//! The faults that a host shows before any traffic.

use crate::cluster::evidence::{Host, Survey};
use crate::cluster::fleet::commonest;
use crate::cluster::judge::fault::{Absence, Basis, Detail, Fault, Faults, Place, Shortfall};
use crate::cluster::judge::graded::Graded;
use crate::cluster::limits::ClusterLimits;
use crate::cluster::verdict::{Grade, Part};

/// A NIC that is missing or cannot be opened, and a port that is down or trained low.
pub fn ports<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    graded.nics().filter_map(|nic| of_port(graded, nic)).collect()
}

fn of_port<'a>(graded: &Graded<'a>, nic: usize) -> Option<Fault<'a>> {
    let limits = graded.limits;
    let rail = &graded.fleet.rails[graded.rail_of(nic)];
    let survey = graded.evidence.hosts[graded.host_of(nic)].survey.as_ref().filter(|survey| has_verbs(survey))?;
    let Some(port) = &graded.fleet.nics[nic].port else {
        return Some(Fault::of_nic(nic, Grade::Fail, Part::Slot, Detail::NicMissing(survey)));
    };
    if !port.usable {
        return Some(Fault::of_nic(nic, Grade::Untested, Part::Host, Detail::NicWithoutVerbs));
    }
    if !port.link.is_active() {
        return Some(
            Fault::of_nic(nic, Grade::Fail, Part::Port, Detail::PortNotActive(port.link.state)).basis(Basis::Outward),
        );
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

/// A host that could not be tested, or has fewer accelerators than the rest.
pub fn hosts<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let hosts = &graded.evidence.hosts;
    let accelerators = |host: &Host| host.survey.as_ref()?.accelerators;
    let usual = commonest(hosts.iter().filter_map(accelerators));
    let of_host = |(host, record): (usize, &'a Host)| {
        if let Some(absence) = absence(record) {
            return Some(Fault::new(Place::Host(host), Grade::Untested, Part::Host, Detail::HostAbsent(absence)));
        }
        let (has, usual) = accelerators(record).zip(usual).filter(|(has, usual)| has < usual)?;
        Some(Fault::new(Place::Host(host), Grade::Fail, Part::GpuPath, Detail::FewerAccelerators { has, usual }))
    };
    hosts.iter().enumerate().filter_map(of_host).collect()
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
    use crate::cluster::evidence::PortState;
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
