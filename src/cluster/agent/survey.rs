//! Surveys this host.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::checks::Health;
use crate::checks::physical::{Readings, lossless_dscps, lossless_priorities};
use crate::cluster::evidence::Kind;
use crate::cluster::protocol::{RELEASE, SurveyScope};
use crate::cluster::survey::{GpuRoute, Survey, SurveyedGpu, SurveyedPort};
use crate::doctor::diagnose;
use crate::doctor::inventory::{Inventory, ListedNic};
use crate::machine::Gpu;
use crate::machine::nic::{Access, Nic};
use crate::machine::pairing::{Distance, PairMap};
use crate::machine::physical::FecCounts;
use crate::machine::port::Port;
use crate::machine::probe::{Open, Probe};
use crate::verbs::GidType;

pub fn survey(SurveyScope { memory, traffic_class }: SurveyScope, pairs: &PairMap) -> Result<Survey> {
    let probe = Probe::new(Some(memory), Open::All, pairs)?;
    let inventory = Inventory::of(&probe);
    let (diagnosis, readings) = diagnose(&probe, &[], pairs, Some(traffic_class.unwrap_or(0)));
    let nics = probe.machine.nics.iter().zip(&inventory.nics);
    let mut ports: Vec<SurveyedPort> =
        nics.flat_map(|(nic, listed)| ports(&probe, nic, listed, &inventory, &readings)).collect();
    share_out_cards_without_an_address(&probe, &mut ports);
    let is_meant = |gpu: &&Gpu| (memory == Kind::Host || gpu.kind == memory) && !probe.is_of_another_container(gpu);
    let gpus = probe.machine.gpus.iter().filter(is_meant);
    let mut facts = inventory.settings;
    facts.insert("version of rdma-gpu-bench".into(), RELEASE.into());
    facts.extend(probe.cards().map(|(_, card, _)| ("accelerators".into(), card.name.clone())));
    Ok(Survey {
        ports,
        verbs_absent: inventory.verbs_absent,
        accelerators: (memory != Kind::Host).then(|| probe.cards().count()),
        gpus: gpus.map(|gpu| SurveyedGpu { kind: gpu.kind, pci: gpu.pci.clone() }).collect(),
        product: facts.get("product").cloned(),
        facts,
        checks: diagnosis.checks.into_iter().filter(|check| check.status >= Health::Warn).collect(),
    })
}

fn ports(
    probe: &Probe,
    nic: &Nic,
    listed: &ListedNic,
    inventory: &Inventory,
    readings: &Readings,
) -> Vec<SurveyedPort> {
    let function = inventory.tree.iter().find(|function| Some(&function.pci) == listed.pci.as_ref());
    let link = function.and_then(|link| Some(format!("{} GT/s x{}", link.link_speed?, link.link_width?)));
    let facts = |port: &Port| -> BTreeMap<String, String> {
        let mtu = port.mtu.filter(|_| port.is_active()).map(|mtu| mtu.to_string());
        let control = readings.get(nic, port).and_then(|layer| layer.flow_control.as_ref().ok());
        let (pfc, dscps) = (control.map(lossless_priorities), control.map(lossless_dscps));
        let facts = [
            ("firmware", &listed.firmware),
            ("board", &listed.board),
            ("PCIe link", &link),
            ("MTU", &mtu),
            ("PFC", &pfc),
            ("lossless DSCP", &dscps),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((name.into(), value.clone()?))).collect()
    };
    let (gpus, hidden_gpus) = if nic.access == Access::Usable { gpus_of(probe, nic) } else { Default::default() };
    let ports = nic.ports.iter().map(|port| SurveyedPort {
        nic: if nic.ports.len() > 1 { format!("{}:{}", nic.name, port.number) } else { nic.name.clone() },
        pci: listed.pci.clone(),
        place: listed.place.clone(),
        usable: listed.usable,
        link: port.clone(),
        card: Some(nic.card.clone()).filter(|card| !card.is_empty()),
        bond_members: port.bond.as_ref().filter(|bond| bond.spreads).map(|bond| bond.members.len() as u32),
        has_flow_labels: port.bond.is_none()
            && port.address.is_some()
            && nic.gid_table(port).iter().flatten().any(|gid| gid.kind == GidType::RoceV2),
        lacks_writes: port.verbs.as_ref().and_then(|verbs| verbs.efa).is_some_and(|efa| !efa.writes),
        counts_fec: readings
            .get(nic, port)
            .and_then(|layer| layer.fec.as_ref().ok())
            .is_some_and(|fec| fec.counts != FecCounts::default()),
        host_route: probe.machine.route(nic, None),
        gpus: gpus.clone(),
        hidden_gpus: hidden_gpus.clone(),
        facts: facts(port),
    });
    ports.collect()
}

/// The GPUs that are paired with the NIC: those that can be used, and those that are hidden. A NIC that has neither
/// borrows the nearest.
fn gpus_of(probe: &Probe, nic: &Nic) -> (Vec<GpuRoute>, Vec<String>) {
    let Some(kind) = probe.wanted else { return Default::default() };
    let own = probe.pairs.iter().filter(|pair| pair.nic == nic.name).filter_map(|pair| probe.machine.gpu(&pair.gpu));
    let (mut hidden, listed): (Vec<&Gpu>, Vec<&Gpu>) =
        own.filter(|gpu| gpu.kind == kind).partition(|gpu| gpu.is_hidden);
    let mut routes: Vec<GpuRoute> = listed.iter().filter_map(|gpu| route(probe, nic, gpu)).collect();
    routes.sort_by_key(|route| (route.distance, route.index));
    // A hidden GPU that lies farther off than its own has only fallen to it for want of its proper NIC.
    hidden.retain(|gpu| routes.last().is_none_or(|own| probe.machine.distance(&gpu.pci, &nic.name) <= own.distance));
    if routes.is_empty() && hidden.is_empty() {
        let nearest = probe.nearest_card(&nic.name, kind).and_then(|index| probe.gpu_of(kind, index));
        routes.extend(nearest.and_then(|gpu| route(probe, nic, gpu)));
    }
    (routes, hidden.iter().map(|gpu| gpu.pci.clone()).collect())
}

fn route(probe: &Probe, nic: &Nic, gpu: &Gpu) -> Option<GpuRoute> {
    let card = probe.card(gpu)?;
    Some(GpuRoute {
        pci: gpu.pci.clone(),
        index: card.index,
        distance: probe.machine.distance(&gpu.pci, &nic.name),
        is_exclusive: card.is_exclusive,
        route: probe.machine.route(nic, Some(gpu)),
    })
}

/// They are in no pair, and each is measured all the same.
fn share_out_cards_without_an_address(probe: &Probe, ports: &mut [SurveyedPort]) {
    for (kind, card, _) in probe.cards().filter(|(.., gpu)| gpu.is_none()) {
        let usable =
            ports.iter_mut().filter(|port| port.usable && port.link.is_active() && port.link.left_out.is_none());
        let Some(port) = usable.min_by_key(|port| port.gpus.len()) else { return };
        port.gpus.push(GpuRoute {
            pci: format!("{kind}:{}", card.index),
            index: card.index,
            distance: Distance::Unknown,
            is_exclusive: card.is_exclusive,
            route: Vec::new(),
        });
    }
}
