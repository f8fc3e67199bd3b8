//! Many faults of one kind in one place have one cause.

use super::Case;
use super::fault::{Basis, Fault, SharedFault};
use super::loopback::SHARED_UPLINK;
use crate::cluster::count;
use crate::cluster::fleet::commonest;
use crate::cluster::hosts::compress;
use crate::cluster::verdict::{Grade, Part};

/// So many neighbours on one rail do not fail by chance.
const A_SWITCH: usize = 4;
/// Nor do all the NICs of a host that has this many.
const A_HOST: usize = 3;

const WHOLE_RAIL: &str = "Check the rail's switches and the settings that all hosts share. \
                          If the NIC is not meant for the fabric, leave it out with --exclude-nic.";
const ONE_SWITCH: &str = "Check the switch that they share on this rail, and its uplinks, before any of their cables.";

impl Case<'_> {
    pub(super) fn merge(&mut self) {
        (0..self.fleet.rails.len()).for_each(|rail| self.merge_rail(rail));
        (0..self.fleet.by_host.len()).for_each(|host| self.merge_host(host));
    }

    /// Takes the faults of `nics` away, and gives the first of the gravest.
    fn take_faults(&mut self, nics: &[usize]) -> Option<Fault> {
        nics.iter().rev().filter_map(|nic| self.faults[*nic].take()).max_by_key(Fault::weight)
    }

    /// The kind of a fault that a switch could cause.
    fn outward_kind(&self, nic: usize) -> Option<(Grade, Part)> {
        let fault = self.faults[nic].as_ref()?;
        let faces_out = fault.basis == Basis::Outward || fault.basis == Basis::Load && fault.part != Part::Host;
        faces_out.then_some((fault.grade, fault.part))
    }

    /// Runs of neighbours that are alike, and the majority of a rail wherever it stands in the list.
    fn merge_rail(&mut self, rail: usize) {
        let heard = |nic: &usize| self.fleet.nics[*nic].port.is_some() && !self.is_lost(*nic);
        let nics: Vec<usize> = self.fleet.rails[rail].nics.iter().copied().filter(heard).collect();
        let kind = |nic: &usize| self.outward_kind(*nic);
        let Some(usual) = commonest(nics.iter().filter_map(kind)) else { return };
        let (usual, rest): (Vec<usize>, Vec<usize>) = nics.iter().partition(|nic| kind(nic) == Some(usual));
        let is_most = usual.len() >= A_SWITCH && usual.len() > rest.len() || usual.len() > 2 && rest.is_empty();
        let runs = nics.chunk_by(|a, b| kind(a) == kind(b)).filter(|run| run.len() >= A_SWITCH);
        let runs = runs.filter(|run| kind(&run[0]).is_some_and(|_| !is_most || kind(&run[0]) != kind(&usual[0])));
        let mut groups: Vec<Vec<usize>> = runs.map(Vec::from).collect();
        groups.extend(is_most.then_some(usual));
        for group in groups {
            let Some(fault) = self.take_faults(&group) else { continue };
            let fault = self.fault_of_switch(fault, &group, nics.len());
            self.shared.push(SharedFault::of_rail(Some(rail), group, fault));
        }
    }

    fn fault_of_switch(&self, first: Fault, group: &[usize], on_rail: usize) -> Fault {
        let (part, cause, action) = match group.len() == on_rail {
            true => (Part::Undetermined, "so no one host can be blamed", WHOLE_RAIL),
            false => (Part::Fabric, "which points at their switch", ONE_SWITCH),
        };
        let (alike, hosts) = (group.len(), compress(group.iter().map(|nic| self.host_name(*nic))));
        let evidence = format!("{alike} of {on_rail} hosts alike ({hosts}), {cause}. On the first: {}", first.evidence);
        Fault::new(first.grade, part, evidence).action(action)
    }

    fn merge_host(&mut self, host: usize) {
        let nics: Vec<usize> = self.fleet.by_host[host].clone().collect();
        let kind = |nic: &usize| self.faults[*nic].as_ref().map(|fault| (fault.grade, fault.part, fault.basis));
        let Some((grade, part, basis)) = nics.first().and_then(kind) else { return };
        if nics.len() < 2 || nics.iter().any(|nic| kind(nic) != kind(&nics[0]) || self.fleet.nics[*nic].port.is_none())
        {
            return;
        }
        let is_shared = match part {
            _ if grade == Grade::Untested || basis == Basis::Load => true,
            Part::Cable => nics.len() >= A_HOST && basis == Basis::Outward,
            Part::Slot => nics.len() >= A_HOST,
            _ => false,
        };
        let Some(first) = is_shared.then(|| self.take_faults(&nics)).flatten() else { return };
        let evidence = format!("all {} alike. On the first: {}", count(nics.len(), "NIC"), first.evidence);
        let fault = match (grade, basis) {
            (Grade::Untested, _) => first,
            (_, Basis::Load) => Fault::new(Grade::Fail, Part::Host, evidence).action(SHARED_UPLINK),
            _ => Fault::new(grade, Part::Host, evidence),
        };
        self.shared.push(SharedFault::of_host(host, nics, fault));
    }
}
