//! The faults that a host shows before any traffic.

use super::Case;
use super::fault::{Basis, Fault, SharedFault};
use crate::cluster::count;
use crate::cluster::evidence::{Host, Survey};
use crate::cluster::fleet::commonest;
use crate::cluster::verdict::{Grade, Part};

impl Case<'_> {
    pub(super) fn judge_inventory(&mut self) {
        self.blame_each(Self::fault_of_port);
    }

    fn fault_of_port(&self, nic: usize) -> Option<Fault> {
        let (nic, rail) = (&self.fleet.nics[nic], &self.fleet.rails[self.rail_of(nic)]);
        let survey = self.evidence.hosts[nic.host].survey.as_ref().filter(|survey| has_verbs(survey))?;
        let Some(port) = &nic.port else {
            let evidence = format!("missing: the other hosts have this NIC, and this one has only {}", names(survey));
            let action =
                "Look for it with lspci. If it is there, see why its driver failed; if not, reseat or replace it.";
            return Some(Fault::new(Grade::Fail, Part::Slot, evidence).action(action));
        };
        if !port.usable {
            let reason = "sysfs lists it and libibverbs does not: its provider or its device file is missing";
            return Some(Fault::untested(Part::Host, reason.into()));
        }
        if !port.is_active() {
            let state = port.state.as_deref().unwrap_or("in an unknown state");
            let fault = Fault::new(Grade::Fail, Part::Port, format!("the port is {state}")).basis(Basis::Outward);
            let unmanaged = matches!(state, "init" | "armed");
            return Some(if unmanaged {
                fault.action("The link is up: see that a subnet manager reaches it.")
            } else {
                fault
            });
        }
        // Where no port of the rail is fast enough, the finding is the rail's.
        if let Some(shortfall) = self.shortfall(port.rate_gbps).filter(|_| self.shortfall(rail.top_rate_gbps).is_none())
        {
            return Some(Fault::new(Grade::Fail, Part::Port, format!("the port runs at {shortfall}")));
        }
        let (rate, usual) = port.rate_gbps.zip(rail.rate_gbps).filter(|(rate, usual)| rate < usual)?;
        let limit = self.limits.expect_gbps.unwrap_or(usual) * self.limits.fail_percent / 100.0;
        let grade = if rate < limit || self.limits.expect_gbps.is_none() { Grade::Fail } else { Grade::Warn };
        Some(Fault::new(grade, Part::Port, format!("the port runs at {rate} Gb/s, and its rail at {usual}")))
    }

    /// In words, a port's rate at which no measurement can meet `--expect-gbps`.
    pub(super) fn shortfall(&self, rate_gbps: Option<f64>) -> Option<String> {
        let (rate, expected) = rate_gbps.filter(|rate| *rate > 0.0).zip(self.limits.expect_gbps)?;
        (rate < expected * self.limits.fail_percent / 100.0).then(|| format!("{rate} Gb/s, and {expected} is expected"))
    }

    /// The faults of whole hosts.
    pub(super) fn judge_hosts(&mut self) {
        let hosts = &self.evidence.hosts;
        let usual_accelerators = commonest(hosts.iter().filter_map(|host| host.survey.as_ref()?.accelerators));
        for (host, record) in hosts.iter().enumerate() {
            let accelerators = record.survey.as_ref().and_then(|survey| survey.accelerators).zip(usual_accelerators);
            if let Some(reason) = absence(record) {
                self.blame_host(host, Fault::untested(Part::Host, reason));
            } else if let Some((has, usual)) = accelerators.filter(|(has, usual)| has < usual) {
                let evidence = format!("{} where the rest have {usual}", count(has, "accelerator"));
                let action = "Find the missing one with `devices` and lspci, and reseat or replace it.";
                self.blame_host(host, Fault::new(Grade::Fail, Part::GpuPath, evidence).action(action));
            }
        }
    }

    pub(super) fn blame_host(&mut self, host: usize, fault: Fault) {
        self.shared.push(SharedFault::of_host(host, self.fleet.by_host[host].clone(), fault));
    }
}

/// Why none of a host's NICs can have a verdict.
pub fn absence(host: &Host) -> Option<String> {
    match (&host.lost, &host.survey) {
        (Some(reason), _) => Some(reason.clone()),
        (None, None) => Some("the run ended before it answered".into()),
        (None, Some(survey)) if has_verbs(survey) => None,
        (None, Some(survey)) => {
            Some(format!("no usable NIC: {}", survey.verbs_absent.as_deref().unwrap_or("libibverbs lists none")))
        }
    }
}

fn has_verbs(survey: &Survey) -> bool {
    survey.ports.iter().any(|port| port.usable)
}

fn names(survey: &Survey) -> String {
    survey.ports.iter().map(|port| port.nic.as_str()).collect::<Vec<_>>().join(", ")
}
