//! Where some hosts are not like the rest.

use std::collections::BTreeMap;

use super::wording;
use crate::cluster::evidence::Evidence;
use crate::cluster::fleet::Fleet;
use crate::cluster::verdict::Remark;
use crate::statistics::commonest;
use crate::text::count;

/// Each host's value of one thing.
type Values<'a> = Vec<(&'a str, String)>;

pub fn of(fleet: &Fleet, evidence: &Evidence) -> Vec<Remark> {
    let mut nics = Values::new();
    let mut facts = BTreeMap::<String, Values>::new();
    for (host, own) in evidence.hosts.iter().zip(&fleet.by_host) {
        let Some(survey) = &host.survey else { continue };
        let ports =
            || fleet.nics[own.clone()].iter().filter_map(|nic| Some((&fleet.rails[nic.rail].name, nic.port.as_ref()?)));
        nics.push((&host.name, count(ports().count(), "NIC")));
        let of_ports = ports()
            .flat_map(|(rail, port)| port.facts.iter().map(move |(name, value)| (format!("{name} on {rail}"), value)));
        for (name, value) in survey.facts.iter().map(|(name, value)| (name.clone(), value)).chain(of_ports) {
            facts.entry(name).or_default().push((&host.name, value.clone()));
        }
    }
    let of_facts = facts.iter().flat_map(|(name, values)| exceptions(values, Some(name)));
    exceptions(&nics, None).into_iter().chain(of_facts).collect()
}

fn exceptions(values: &Values, of: Option<&str>) -> Vec<Remark> {
    let Some(usual) = commonest(values.iter().map(|(_, value)| value)) else { return Vec::new() };
    let mut others: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for (host, value) in values.iter().filter(|(_, value)| value != usual) {
        others.entry(value).or_default().push(host.to_string());
    }
    let remark = |(value, hosts): (&str, Vec<String>)| Remark {
        text: wording::difference(of, hosts.len(), values.len(), value, usual),
        hosts,
    };
    others.into_iter().map(remark).collect()
}
