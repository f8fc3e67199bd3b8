//! Faults as a repair list, and a status for every NIC.

use std::cmp::Reverse;

use super::fault::Fault;
use super::trial::Trial;
use super::{Case, median};
use crate::cluster::evidence::{Kind, Reading, Side};
use crate::cluster::verdict::{Finding, Grade, NicVerdict, Part, RailSummary, Verdict};

impl Case<'_> {
    pub(super) fn findings(&self) -> (Vec<Finding>, Vec<NicVerdict>) {
        let finding = |fault: &Fault, host: Option<usize>, nic: Option<&String>, pci: Option<&String>| Finding {
            status: fault.grade,
            host: host.map(|host| self.evidence.hosts[host].name.clone()),
            nic: nic.cloned(),
            pci: pci.cloned(),
            part: fault.part,
            evidence: fault.evidence.clone(),
            action: fault.action.clone(),
        };
        let own = self.fleet.nics.iter().zip(&self.faults).enumerate().filter_map(|(index, (nic, fault))| {
            Some((
                Some(nic.host),
                vec![index],
                finding(fault.as_ref()?, Some(nic.host), Some(&nic.endpoint.nic), nic.pci.as_ref()),
            ))
        });
        let shared = self.shared.iter().map(|shared| {
            let rail = shared.rail.map(|rail| &self.fleet.rails[rail].name);
            (shared.host, shared.nics.clone(), finding(&shared.fault, shared.host, rail, None))
        });
        let mut all: Vec<_> = own.chain(shared).collect();
        all.sort_by_key(|(host, _, finding)| (Reverse(finding.status), *host));

        let mut nics: Vec<NicVerdict> = self.nics().map(|nic| self.figures(nic)).collect();
        for (index, (_, covered, finding)) in all.iter().enumerate().rev() {
            for &nic in covered {
                (nics[nic].status, nics[nic].finding) = (finding.status, Some(index));
            }
        }
        (all.into_iter().map(|(.., finding)| finding).collect(), nics)
    }

    fn figures(&self, index: usize) -> NicVerdict {
        let nic = &self.fleet.nics[index];
        let figure = |side, of: fn(&Reading) -> Option<f64>| {
            let is_telling = |trial: &&Trial| trial.is_clean() || !trial.is_void() && self.proven[trial.partner(index)];
            let trials = self.direction(index, side);
            let figures =
                |trials: &mut dyn Iterator<Item = &Trial>| median(trials.filter_map(|trial| of(trial.reading())));
            let is_faultless = |trial: &&Trial| {
                self.faults[trial.partner(index)].as_ref().is_none_or(|fault| fault.part == Part::Undetermined)
            };
            figures(&mut trials.clone().filter(is_telling)).or_else(|| figures(&mut trials.filter(is_faultless)))
        };
        NicVerdict {
            host: nic.endpoint.host.clone(),
            nic: nic.endpoint.nic.clone(),
            status: Grade::Pass,
            rail: self.fleet.rails[nic.rail].name.clone(),
            pci: nic.pci.clone(),
            finding: None,
            send_gbps: figure(Side::From, |reading| reading.gbps),
            receive_gbps: figure(Side::To, |reading| reading.gbps),
            latency_us: figure(Side::From, |reading| reading.latency_us),
            host_loopback_gbps: self.loopback_gbps(index, Kind::Host),
            gpu_loopback_gbps: self.loopback_gbps(index, self.memory()).filter(|_| self.memory() != Kind::Host),
        }
    }

    pub(super) fn verdict(&self, findings: &[Finding]) -> Verdict {
        match findings.iter().map(|finding| finding.status).max() {
            Some(Grade::Fail) => Verdict::Fail,
            Some(Grade::Untested) => Verdict::Incomplete,
            _ if self.evidence.error.is_some() || self.fleet.nics.is_empty() => Verdict::Incomplete,
            _ => Verdict::Pass,
        }
    }

    pub(super) fn rails(&self) -> Vec<RailSummary> {
        let rails = self.fleet.rails.iter().zip(&self.wire);
        rails
            .map(|(rail, yardstick)| RailSummary {
                name: rail.name.clone(),
                expected_gbps: yardstick.expected_gbps,
                median_gbps: yardstick.median_gbps,
                median_latency_us: yardstick.median_us,
            })
            .collect()
    }
}
