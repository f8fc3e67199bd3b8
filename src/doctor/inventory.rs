//! What a machine holds, by sysfs, libibverbs and the vendors' runtimes together: the result of `devices`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::machine::pairing::Pair;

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
