//! What a machine holds, by sysfs, libibverbs and the vendors' runtimes together: the result of `devices`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::stock::Stock;
use crate::machine::pairing::Pair;
use crate::machine::{self, Gpu, host_name, nic, pci};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Inventory {
    pub host: String,
    /// `bios`, `kernel`, `numa_nodes`, `numa_balancing`, `governor`: those that could be read.
    pub settings: BTreeMap<String, String>,
    pub nics: Vec<Nic>,
    /// Why libibverbs lists nothing.
    pub verbs_absent: Option<String>,
    pub accelerators: Vec<Accelerator>,
    pub runtimes: Vec<Runtime>,
    pub pairs: Vec<Pair>,
    /// The PCI functions from each root down to the NICs and accelerators, parents first.
    pub tree: Vec<Function>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Nic {
    pub name: String,
    pub pci: Option<String>,
    /// Its place in the PCI tree, the same on machines that are built alike.
    pub place: Option<String>,
    pub numa_node: Option<u32>,
    pub firmware: Option<String>,
    pub board: Option<String>,
    /// libibverbs lists it, so a run can use it.
    pub usable: bool,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Port {
    pub port: u8,
    /// `active`, `down`, `init` or `armed`.
    pub state: Option<String>,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: Option<String>,
    pub rate_gbps: Option<f64>,
    pub mtu: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Accelerator {
    /// `rocm`, `mlu` or `cuda`.
    pub kind: String,
    /// Null when it is on the bus but its runtime does not list it.
    pub index: Option<usize>,
    pub pci: Option<String>,
    pub name: Option<String>,
    pub numa_node: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub pools: Vec<String>,
    pub details: BTreeMap<String, String>,
    pub links: Vec<Link>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Link {
    /// The other card's index.
    pub to: usize,
    pub kind: String,
    pub count: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Runtime {
    pub kind: String,
    /// Why it cannot be used.
    pub absent: Option<String>,
    pub details: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Function {
    pub pci: String,
    /// The bridge above it, or the root bus as `pciDDDD:BB`.
    pub parent: String,
    /// Its link as it is trained now, in GT/s and lanes.
    pub link_speed: Option<f64>,
    pub link_width: Option<u32>,
}

impl Inventory {
    pub fn of(stock: &Stock) -> Self {
        let machine = &stock.machine;
        let mut accelerators: Vec<Accelerator> =
            stock.cards().map(|(kind, device, gpu)| Accelerator::listed(kind, device, gpu)).collect();
        let unlisted = machine.gpus.iter().filter(|gpu| stock.card(gpu).is_none());
        accelerators.extend(unlisted.map(|gpu| Accelerator::on_bus(gpu.kind, Some(gpu))));
        let runtime = |(kind, runtime): &(backends::Kind, super::stock::Runtime)| Runtime {
            kind: kind.to_string(),
            absent: runtime.as_ref().err().map(ToString::to_string),
            details: runtime.as_ref().map(|backend| named(backend.details())).unwrap_or_default(),
        };
        Self {
            host: host_name(),
            settings: super::host::settings(machine),
            nics: machine.nics.iter().map(|nic| Nic::of(nic, stock)).collect(),
            verbs_absent: stock.verbs_absent.clone(),
            accelerators,
            runtimes: stock.runtimes.iter().map(runtime).collect(),
            pairs: stock.pairs.clone(),
            tree: tree(machine),
        }
    }
}

fn named(details: Vec<(&str, String)>) -> BTreeMap<String, String> {
    details.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

impl Nic {
    fn of(nic: &nic::Nic, stock: &Stock) -> Self {
        let port = |port: &nic::Port| Port {
            port: port.number,
            state: port.state.clone(),
            link_layer: port.link_layer.clone(),
            rate_gbps: port.rate_gbps,
            mtu: port.verbs.as_ref().map(|port| port.mtu),
        };
        let device = stock.device(&nic.name).and_then(|device| device.as_ref().ok());
        Self {
            name: nic.name.clone(),
            pci: nic.function.as_ref().map(|function| function.address.clone()),
            place: nic.function.as_ref().map(pci::Function::place),
            numa_node: nic.numa_node(),
            firmware: nic.folder.text("fw_ver").or(device.map(|device| device.firmware())),
            board: nic.folder.text("board_id"),
            usable: device.is_some(),
            ports: nic.ports.iter().map(port).collect(),
        }
    }
}

impl Accelerator {
    fn on_bus(kind: backends::Kind, gpu: Option<&Gpu>) -> Self {
        let numa_node = gpu.and_then(|gpu| gpu.function.as_ref()?.numa_node);
        Self { kind: kind.to_string(), pci: gpu.map(|gpu| gpu.pci.clone()), numa_node, ..Self::default() }
    }

    fn listed(kind: backends::Kind, device: &backends::Device, gpu: Option<&Gpu>) -> Self {
        Self {
            index: Some(device.index),
            name: Some(device.name.clone()),
            memory_bytes: device.memory_bytes,
            pools: device.pools.clone(),
            details: named(device.details.clone()),
            links: device
                .links
                .iter()
                .map(|link| Link { to: link.to, kind: link.kind.into(), count: link.count })
                .collect(),
            ..Self::on_bus(kind, gpu)
        }
    }
}

fn tree(machine: &machine::Machine) -> Vec<Function> {
    let nics = machine.nics.iter().filter_map(|nic| nic.function.as_ref());
    let mut by_path = BTreeMap::new();
    for leaf in nics.chain(machine.gpus.iter().filter_map(|gpu| gpu.function.as_ref())) {
        for (folder, parent) in leaf.lineage().into_iter().zip([&leaf.bus].into_iter().chain(&leaf.bridges)) {
            by_path.entry(folder.0.clone()).or_insert_with(|| {
                let (link_speed, link_width) =
                    pci::Link::read(&folder, "current").map(|link| (link.speed, link.width)).unzip();
                Function { pci: folder.name(), parent: parent.clone(), link_speed, link_width }
            });
        }
    }
    by_path.into_values().collect()
}
