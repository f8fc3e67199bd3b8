//! The part of each command's result that the judge needs: a thousand hosts send it to one.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::cluster::evidence::{Code, Counter, Failure, Kind, Port, Reading, Side, Survey, UnreadCounter};
use crate::doctor::inventory::{Inventory, Nic};
use crate::doctor::{Diagnosis, Health};
use crate::machine::counters::{Class, Counters, class_of};
use crate::measure::row::Figures;
use crate::peer::result::RunResult;

pub fn survey(inventory: Inventory, diagnosis: Diagnosis, memory: Kind) -> Survey {
    let ports = inventory.nics.iter().flat_map(|nic| ports(nic, &inventory)).collect();
    let listed = inventory.accelerators.iter().filter(|found| found.kind == memory.name() && found.index.is_some());
    let accelerators = (memory != Kind::Host).then(|| listed.clone().count());
    let mut facts = inventory.settings.clone();
    facts.insert("version of rdma-gpu-bench".into(), env!("CARGO_PKG_VERSION").into());
    facts.extend(listed.filter_map(|found| Some(("accelerators".into(), found.name.clone()?))));
    let checks = diagnosis.checks.into_iter().filter(|check| check.status >= Health::Warn).collect();
    Survey { ports, verbs_absent: inventory.verbs_absent, accelerators, facts, checks }
}

fn ports(nic: &Nic, inventory: &Inventory) -> Vec<Port> {
    let function = inventory.tree.iter().find(|function| Some(&function.pci) == nic.pci.as_ref());
    let link = function.and_then(|link| Some(format!("{} GT/s x{}", link.link_speed?, link.link_width?)));
    let facts = |mtu: Option<u32>| -> BTreeMap<String, String> {
        let mtu = mtu.map(|mtu| mtu.to_string());
        let facts = [("firmware", &nic.firmware), ("board", &nic.board), ("PCIe link", &link), ("MTU", &mtu)];
        facts.into_iter().filter_map(|(name, value)| Some((name.into(), value.clone()?))).collect()
    };
    let ports = nic.ports.iter().map(|port| Port {
        nic: if nic.ports.len() > 1 { format!("{}:{}", nic.name, port.port) } else { nic.name.clone() },
        pci: nic.pci.clone(),
        place: nic.place.clone(),
        usable: nic.usable,
        state: port.state.clone(),
        link_layer: port.link_layer.clone(),
        rate_gbps: port.rate_gbps,
        facts: facts(port.mtu.filter(|_| port.state.as_deref() == Some("active"))),
    });
    ports.collect()
}

/// One reading from the runs of one measurement, up to the first that fails, and whether the NIC is emulated.
pub fn reading(results: impl Iterator<Item = Result<RunResult>>) -> (Reading, Option<String>) {
    let (mut reading, mut emulated) = (Reading::default(), None);
    for result in results {
        match result {
            Ok(result) => {
                emulated = emulated.or(result.local.emulated.clone());
                add(&mut reading, result);
            }
            Err(error) => reading.error = Some(Box::new(Failure::new(Code::Other, format!("{error:#}")))),
        }
        if reading.error.is_some() {
            break;
        }
    }
    (reading, emulated)
}

fn add(reading: &mut Reading, result: RunResult) {
    for row in result.results {
        reading.verified = reading.verified.into_iter().chain(row.verified).min();
        match row.figures {
            Figures::Bw(figures) => {
                (reading.gbps, reading.worst_interval_gbps) = (Some(figures.gbps), figures.worst_interval_gbps);
            }
            Figures::Lat(figures) => reading.latency_us = Some(figures.latency_us.p50),
            Figures::Reg(_) => {}
        }
    }
    for (at, end) in [(Side::From, result.local), (Side::To, result.remote)] {
        let Counters { rose, unknown } = end.counters.unwrap_or_default();
        for unread in unknown.into_iter().map(|name| UnreadCounter { at, name }) {
            if matches!(class_of(&unread.name), Some(Class::Link | Class::Pcie))
                && !reading.unread_counters.contains(&unread)
            {
                reading.unread_counters.push(unread);
            }
        }
        for rise in rose {
            match reading.counters.iter_mut().find(|known| known.at == at && known.name == rise.name) {
                Some(known) => known.by = known.by.saturating_add(rise.by),
                None => reading.counters.push(Counter { at, name: rise.name, class: rise.class, by: rise.by }),
            }
        }
    }
    reading.error = result.error.map(Box::new);
}
