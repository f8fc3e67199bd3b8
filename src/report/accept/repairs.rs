//! Findings as the entries of a repair list.

use std::collections::HashMap;

use base::hosts::compress;
use base::text::count;
use fabric::graph::show_link;
use judge::verdict::{Acceptance, Finding, Identity, Part};

pub(super) fn links(finding: &Finding) -> Option<String> {
    let links: Vec<String> = finding.links.iter().map(show_link).collect();
    (!links.is_empty()).then(|| links.join("; "))
}

/// The cabling plan's own columns.
pub(super) fn labels(finding: &Finding) -> Option<String> {
    let labels: Vec<String> = finding.labels.iter().map(|(column, text)| format!("{column}: {text}")).collect();
    (!labels.is_empty()).then(|| labels.join(", "))
}

/// Where a finding between switches is.
pub(super) fn between_switches(finding: &Finding) -> Option<String> {
    match &finding.links[..] {
        _ if finding.host.is_some() || finding.nic.is_some() => None,
        [] => None,
        [only] => Some(show_link(only)),
        several => Some(format!("{} between switches", count(several.len(), "link"))),
    }
}

/// Findings that differ only in their hosts, as one entry of the repair list.
pub(super) struct Repair<'a> {
    /// Counted from 1.
    pub number: usize,
    pub finding: &'a Finding,
    pub hosts: Vec<&'a str>,
    /// Of its findings.
    pub indices: Vec<usize>,
}

impl Repair<'_> {
    pub fn hosts(&self) -> Option<String> {
        (!self.hosts.is_empty()).then(|| compress(self.hosts.iter().copied()))
    }

    pub fn gpu(&self) -> Option<String> {
        self.finding.gpu.as_ref().map(|gpu| format!("{}GPU {gpu}", if self.finding.nic.is_some() { "to " } else { "" }))
    }

    /// When it was seen, and what the part is known by if it is a single one.
    pub fn particulars(&self) -> Option<String> {
        let Identity { guid, serial, slot, cable_serial } = self.finding.identity.clone();
        let cable_serial = cable_serial.filter(|_| self.finding.part == Part::Cable);
        let of_one = [("slot", slot), ("serial", serial), ("GUID", guid), ("cable serial", cable_serial)];
        let seen = ("seen", self.finding.time.map(|time| time.to_the_second().to_string()));
        let known = of_one.into_iter().filter(|_| self.indices.len() == 1).chain([seen]);
        let known = Vec::from_iter(known.filter_map(|(name, value)| Some(format!("{name} {}", value?))));
        (!known.is_empty()).then(|| known.join(", "))
    }

    pub fn place(&self) -> Vec<String> {
        let place = [self.hosts(), self.nic(), self.finding.pci.clone(), self.gpu(), between_switches(self.finding)];
        place.into_iter().flatten().collect()
    }

    pub fn nic(&self) -> Option<String> {
        self.finding.nic.as_ref().map(|nic| if self.hosts.is_empty() { format!("rail {nic}") } else { nic.clone() })
    }
}

/// Two swapped cables are one repair, which the first of their findings stands for.
pub(super) fn first_of_its_swap(result: &Acceptance, index: usize) -> Option<usize> {
    let (own, other) = (&result.findings[index], result.findings[index].swapped_with.as_ref()?);
    let is_it = |it: &Finding| {
        (it.host.as_ref(), it.nic.as_ref(), it.cause) == (Some(&other.host), Some(&other.nic), own.cause)
    };
    result.findings[..index].iter().position(is_it)
}

pub(super) fn repairs(result: &Acceptance) -> Vec<Repair<'_>> {
    let mut repairs = Vec::<Repair>::new();
    let mut places = HashMap::new();
    for (index, finding) in result.findings.iter().enumerate() {
        let first = first_of_its_swap(result, index);
        if let Some(swap) = first.and_then(|first| repairs.iter_mut().find(|it| it.indices.contains(&first))) {
            swap.indices.push(index);
            continue;
        }
        let host = finding.host.as_ref().map(|_| String::new());
        let on_any_host = Finding { host, time: None, identity: Identity::default(), ..finding.clone() };
        let place = *places.entry(on_any_host).or_insert(repairs.len());
        if place == repairs.len() {
            repairs.push(Repair { number: place + 1, finding, hosts: Vec::new(), indices: Vec::new() });
        }
        repairs[place].hosts.extend(finding.host.as_deref());
        repairs[place].indices.push(index);
    }
    repairs
}
