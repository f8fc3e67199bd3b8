//! The part of each result that the judge needs: a thousand hosts send it to one.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::checks::Health;
use crate::cluster::evidence::{Counter, Kind, Port, Reading, Side, Survey, SurveyedPort, UnreadCounter};
use crate::cluster::protocol::RELEASE;
use crate::doctor::diagnose;
use crate::doctor::inventory::{Inventory, ListedNic};
use crate::machine::counters::{Class, Counters, class_of};
use crate::machine::pairing::PairMap;
use crate::machine::probe::{Open, Probe};
use crate::measure::result::RunResult;
use crate::measure::row::Figures;

/// What `devices` and `doctor` say of this host.
pub fn survey(memory: Kind, pairs: &PairMap) -> Result<Survey> {
    let probe = Probe::new(Some(memory), Open::All, pairs)?;
    let inventory = Inventory::of(&probe);
    let ports = inventory.nics.iter().flat_map(|nic| ports(nic, &inventory)).collect();
    let mut facts = inventory.settings;
    facts.insert("version of rdma-gpu-bench".into(), RELEASE.into());
    facts.extend(probe.cards().map(|(_, card, _)| ("accelerators".into(), card.name.clone())));
    Ok(Survey {
        ports,
        verbs_absent: inventory.verbs_absent,
        accelerators: (memory != Kind::Host).then(|| probe.cards().count()),
        facts,
        checks: diagnose(&probe, &[], pairs).checks.into_iter().filter(|check| check.status >= Health::Warn).collect(),
    })
}

fn ports(nic: &ListedNic, inventory: &Inventory) -> Vec<SurveyedPort> {
    let function = inventory.tree.iter().find(|function| Some(&function.pci) == nic.pci.as_ref());
    let link = function.and_then(|link| Some(format!("{} GT/s x{}", link.link_speed?, link.link_width?)));
    let facts = |port: &Port| -> BTreeMap<String, String> {
        let mtu = port.mtu.filter(|_| port.is_active()).map(|mtu| mtu.to_string());
        let facts = [("firmware", &nic.firmware), ("board", &nic.board), ("PCIe link", &link), ("MTU", &mtu)];
        facts.into_iter().filter_map(|(name, value)| Some((name.into(), value.clone()?))).collect()
    };
    let ports = nic.ports.iter().map(|port| SurveyedPort {
        nic: if nic.ports.len() > 1 { format!("{}:{}", nic.name, port.number) } else { nic.name.clone() },
        pci: nic.pci.clone(),
        place: nic.place.clone(),
        usable: nic.usable,
        link: port.clone(),
        facts: facts(port),
    });
    ports.collect()
}

pub fn reading(result: &RunResult) -> Reading {
    let mut reading = Reading { error: result.error.clone().map(Box::new), ..Reading::default() };
    for row in &result.results {
        reading.verified = reading.verified.into_iter().chain(row.verified).min();
        match &row.figures {
            Figures::Bw(figures) => {
                reading.gbps = Some(figures.gbps);
                reading.worst_interval_gbps = figures.worst_interval_gbps;
            }
            Figures::Lat(figures) => reading.latency_us = Some(figures.latency_us.p50),
            Figures::Reg(_) => {}
        }
    }
    for (at, end) in [(Side::From, &result.local), (Side::To, &result.remote)] {
        let Counters { rose, unknown } = end.counters.clone().unwrap_or_default();
        let matters = |name: &String| matches!(class_of(name), Some(Class::Link | Class::Pcie));
        reading.unread_counters.extend(unknown.into_iter().filter(matters).map(|name| UnreadCounter { at, name }));
        reading.counters.extend(rose.into_iter().map(|rise| Counter {
            at,
            name: rise.name,
            class: rise.class,
            by: rise.by,
        }));
    }
    reading
}
