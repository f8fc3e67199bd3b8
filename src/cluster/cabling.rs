//! A cabling plan, held against a fleet.

use std::collections::HashMap;

use anyhow::Result;

use super::evidence::{Evidence, SurveyedPort};
use super::fleet::Fleet;
use super::wiring::Wiring;
use crate::fabric::cabling::{PlannedCable, host_key, is_same_port, is_same_switch};
use crate::fabric::graph::End;
use crate::failure::failure;

/// So many NICs are not all plugged into switches that the plan has never heard of.
const ROWS_OF_ANOTHER_CLUSTER: usize = 4;

/// The rows of a plan, by the hosts of a run.
pub struct Cabling<'a> {
    by_host: Vec<Vec<&'a PlannedCable>>,
    fleet: &'a Fleet,
    evidence: &'a Evidence,
}

/// What became of one row.
pub enum Comparison {
    AsPlanned,
    /// This NIC is elsewhere.
    Differs(usize),
    /// The host has no such NIC.
    NoSuchNic,
    /// No source tells where it is.
    Unchecked,
}

fn is_called(port: &SurveyedPort, name: &str) -> bool {
    let names = [Some(&port.nic), port.link.interface.as_ref(), port.pci.as_ref()];
    let name = name.replace("/P", ":");
    names.into_iter().flatten().any(|own| own.eq_ignore_ascii_case(&name) || name.strip_suffix(":1") == Some(own))
}

impl<'a> Cabling<'a> {
    pub fn of(fleet: &'a Fleet, evidence: &'a Evidence) -> Self {
        let mut by_host = vec![Vec::new(); evidence.hosts.len()];
        if !evidence.cabling.is_empty() {
            let hosts: HashMap<String, usize> =
                evidence.hosts.iter().map(|host| host_key(&host.name)).zip(0..).collect();
            for row in &evidence.cabling {
                hosts.get(&host_key(&row.host)).iter().for_each(|host| by_host[**host].push(row));
            }
        }
        Self { by_host, fleet, evidence }
    }

    /// Each row that is about a host of the run, with that host.
    pub fn rows(&self) -> impl Iterator<Item = (usize, &'a PlannedCable)> {
        self.by_host.iter().enumerate().flat_map(|(host, rows)| rows.iter().map(move |row| (host, *row)))
    }

    fn is_about(&self, row: &PlannedCable, nic: usize) -> bool {
        let nic = &self.fleet.nics[nic];
        let is_its = |name: &String| match &nic.port {
            Some(port) => is_called(port, name),
            None => *name == self.fleet.rails[nic.rail].name,
        };
        row.nic.as_ref().is_none_or(is_its)
    }

    /// The plan's own columns for a NIC, or for a whole host: those on which all its rows agree.
    pub fn labels(&self, host: usize, nic: Option<usize>) -> std::collections::BTreeMap<String, String> {
        let rows = self.by_host[host].iter().filter(|row| nic.is_none_or(|nic| self.is_about(row, nic)));
        let mut labels: std::collections::BTreeMap<String, String> =
            rows.clone().flat_map(|row| row.labels.clone()).collect();
        labels.retain(|column, text| rows.clone().all(|row| row.labels.get(column).is_none_or(|other| other == text)));
        labels
    }

    pub fn compare(&self, wiring: &Wiring, host: usize, row: &PlannedCable) -> Comparison {
        let nics: Vec<usize> = self.fleet.by_host[host].clone().filter(|nic| self.is_about(row, *nic)).collect();
        if nics.is_empty() {
            let ports =
                self.evidence.hosts[host].survey.as_ref().map(|survey| &survey.ports).filter(|it| !it.is_empty());
            let lacks_it =
                ports.zip(row.nic.as_ref()).is_some_and(|(ports, name)| !ports.iter().any(|it| is_called(it, name)));
            return if lacks_it { Comparison::NoSuchNic } else { Comparison::Unchecked };
        }
        let is_planned = |row: &PlannedCable, nic: usize| {
            // A bond has a cable for each member, and only one of them is known.
            let is_a_bond = self.fleet.nics[nic].port.as_ref().is_some_and(|port| port.bond_members.is_some());
            let [_, End { switch, port, switch_id, .. }] = wiring.cable(nic).filter(|_| !is_a_bond)?;
            let is_its_switch = |planned: &String| {
                let by_id = switch_id.as_ref().is_some_and(|id| id.eq_ignore_ascii_case(planned));
                Some(by_id || is_same_switch(planned, switch.as_ref()?))
            };
            let is_its_port = |planned: &String| Some(is_same_port(planned, port.as_ref()?));
            Some(
                row.switch.as_ref().map_or(Some(true), is_its_switch)?
                    && row.port.as_ref().map_or(Some(true), is_its_port)?,
            )
        };
        let verdicts: Vec<Option<bool>> = nics.iter().map(|nic| is_planned(row, *nic)).collect();
        match () {
            _ if row.switch.is_none() && row.port.is_none() || verdicts.contains(&Some(true)) => Comparison::AsPlanned,
            _ if verdicts.contains(&None) => Comparison::Unchecked,
            // A row without a NIC is about one that no other row accounts for.
            _ => {
                let is_stray = |nic: &&usize| {
                    !self.by_host[host].iter().any(|it| it.switch.is_some() && is_planned(it, **nic) == Some(true))
                };
                Comparison::Differs(*nics.iter().find(is_stray).unwrap_or(&nics[0]))
            }
        }
    }

    /// The plan says where the NIC belongs, and that could be checked.
    pub fn speaks_for(&self, wiring: &Wiring, nic: usize) -> bool {
        let host = self.fleet.nics[nic].host;
        let mut rows = self.by_host[host]
            .iter()
            .filter(|row| row.switch.is_some() && row.nic.is_some() && self.is_about(row, nic));
        rows.any(|row| !matches!(self.compare(wiring, host, row), Comparison::Unchecked))
    }

    /// Refuses a plan that has nothing in common with the cluster. The message names a line.
    fn check(&self, wiring: &Wiring) -> Result<(), String> {
        let Some(first) = self.evidence.cabling.first() else { return Ok(()) };
        let foreign = |row: &PlannedCable, what: String| {
            Err(format!("line {}: {what}, so the plan is of another cluster", row.line))
        };
        if self.rows().next().is_none() {
            return foreign(first, format!("neither {:?} nor any host below it is among those of the run", first.host));
        }
        let named: Vec<_> = self.rows().filter(|(_, row)| row.nic.is_some()).collect();
        let is_unknown =
            |(host, row): &(usize, &PlannedCable)| matches!(self.compare(wiring, *host, row), Comparison::NoSuchNic);
        if named.len() >= ROWS_OF_ANOTHER_CLUSTER && named.iter().all(is_unknown) {
            return foreign(named[0].1, "no host has the NIC that its row names".into());
        }
        let planned: Vec<(&PlannedCable, &String)> =
            self.rows().filter_map(|(_, row)| Some((row, row.switch.as_ref()?))).collect();
        let seen = || {
            wiring
                .graph
                .switches
                .iter()
                .filter(|it| !it.is_group && it.name.is_some())
                .flat_map(|it| it.name.iter().chain(&it.id))
        };
        let names: std::collections::BTreeSet<&String> = planned.iter().map(|(_, name)| *name).collect();
        let is_known = names.iter().any(|name| seen().any(|seen| is_same_switch(name, seen)));
        match seen().next().filter(|_| planned.len() >= ROWS_OF_ANOTHER_CLUSTER && !is_known) {
            Some(example) => {
                foreign(planned[0].0, format!("none of its switches is here, where one is called {example:?}"))
            }
            None => Ok(()),
        }
    }
}

/// Refuses a plan that is of another cluster, as far as the evidence shows so far.
pub fn check(evidence: &Evidence) -> Result<()> {
    if evidence.cabling.is_empty() {
        return Ok(());
    }
    let fleet = Fleet::of(evidence);
    Cabling::of(&fleet, evidence)
        .check(&Wiring::of(&fleet, evidence))
        .map_err(|why| failure!(Usage, "--cabling: {why}"))
}
