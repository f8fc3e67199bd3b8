//! What `doctor` adds: a cause for a fault that was measured, a fault of its own, or a note.

use std::collections::{BTreeMap, HashSet};

use super::Case;
use super::fault::Fault;
use super::inventory::absence;
use crate::cluster::evidence::{Kind, Port};
use crate::cluster::verdict::{Grade, Part, Remark};
use crate::doctor::{Check, Health};

impl Case<'_> {
    pub(super) fn heed_doctor(&mut self) {
        let failures = self.shared.iter().filter(|shared| shared.fault.grade == Grade::Fail);
        let failed_together: HashSet<usize> = failures.flat_map(|shared| shared.nics.iter().copied()).collect();
        let mut notes: BTreeMap<&str, (&Check, Vec<String>)> = BTreeMap::new();
        for (host, record) in self.evidence.hosts.iter().enumerate().filter(|(_, host)| absence(host).is_none()) {
            for check in record.survey.iter().flat_map(|survey| &survey.checks) {
                let Some(nics) = self.nics_concerned(host, check) else { continue };
                let (covered, apart): (Vec<usize>, Vec<usize>) =
                    nics.iter().partition(|nic| failed_together.contains(nic));
                let taken_up = apart.into_iter().filter(|nic| self.heed(*nic, check)).count();
                if check.status == Health::Warn && taken_up == 0 || !covered.is_empty() {
                    notes.entry(&check.id).or_insert((check, Vec::new())).1.push(record.name.clone());
                } else if nics.is_empty() {
                    self.blame_host(host, fault_of(check));
                }
            }
        }
        self.notes.extend(notes.into_values().map(|(check, mut hosts)| {
            hosts.dedup();
            Remark { text: format!("on {}, {}; {}", hosts[0], evidence_of(check), check.action), hosts }
        }));
    }

    /// Empty for a check of the whole host, and none for one that bears on nothing that was tested.
    fn nics_concerned(&self, host: usize, check: &Check) -> Option<Vec<usize>> {
        let is_concerned = |nic: &usize| self.fleet.nics[*nic].port.as_ref().is_some_and(|port| concerns(check, port));
        let nics: Vec<usize> = self.fleet.by_host[host].clone().filter(is_concerned).collect();
        let is_beside_the_point = check.accelerator_only && self.memory() == Kind::Host;
        (!is_beside_the_point && nics.is_empty() == check.nics.is_empty()).then_some(nics)
    }

    /// Whether the NIC now has a fault that speaks of the check.
    fn heed(&mut self, nic: usize, check: &Check) -> bool {
        match &mut self.faults[nic] {
            Some(known) if known.part == Part::Port && known.grade == Grade::Fail && check.id == "port" => {}
            Some(known) if known.grade == Grade::Fail || check.status == Health::Warn => {
                known.evidence += &format!("; {}", evidence_of(check));
            }
            _ if check.status == Health::Fail => self.blame(nic, fault_of(check)),
            _ => return false,
        }
        true
    }
}

fn names_a_port(check: &Check) -> bool {
    check.subject.rsplit_once(':').is_some_and(|(device, _)| check.nics.iter().any(|nic| nic == device))
}

fn concerns(check: &Check, port: &Port) -> bool {
    let is_of_another_port = names_a_port(check) && port.nic != port.device() && check.subject != port.nic;
    check.nics.iter().any(|nic| nic == port.device()) && !is_of_another_port
}

fn evidence_of(check: &Check) -> String {
    format!("doctor's {} check of {}: {}", check.id, check.subject, check.evidence)
}

fn fault_of(check: &Check) -> Fault {
    // These stand in the way of a test, and say nothing of the hardware.
    if check.subject == "host" && ["runtime", "memlock", "nofile"].contains(&check.id.as_str()) {
        return Fault::untested(Part::Host, evidence_of(check)).action(&check.action);
    }
    let part = match check {
        Check { accelerator_only: true, .. } => Part::GpuPath,
        _ if names_a_port(check) => Part::Port,
        _ if check.nics.is_empty() || check.subject == "host" => Part::Host,
        _ => Part::Slot,
    };
    Fault::new(Grade::Fail, part, evidence_of(check)).action(&check.action)
}
