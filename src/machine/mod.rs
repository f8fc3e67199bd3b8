//! What this machine holds. [`Machine`] is what sysfs says, which needs no root and no library. A [`probe::Probe`] adds
//! what libibverbs and the vendors' runtimes say.

pub mod ceiling;
pub mod config_space;
pub mod counters;
pub mod cpus;
pub mod left_out;
pub mod netdev;
pub mod nic;
pub mod pairing;
pub mod pci;
pub mod physical;
pub mod port;
pub mod probe;
pub mod route;
pub mod sysfs;
pub mod usage;
pub mod vpd;

use backends::Kind;
use nic::Nic;
use pairing::{Distance, Pair, PairMap};
use pci::Function;
use port::Port;
use sysfs::Sysfs;

use crate::text::natural_key;
use crate::verbs::PortAttributes;

/// The GPUs that reach their CPU's memory over a coherent link, by vendor and device: NVIDIA's GH200, GB200, GB300
/// and GB10, and AMD's MI300A.
const COHERENT_GPUS: [(u64, &[u64]); 2] =
    [(NVIDIA, &[0x2342, 0x2345, 0x2348, 0x2941, 0x31c2, 0x2e12]), (0x1002, &[0x74a0])];
const NVIDIA: u64 = 0x10de;

pub struct Machine {
    pub sysfs: Sysfs,
    pub is_virtual: bool,
    pub nics: Vec<Nic>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub kind: Kind,
    pub pci: String,
    /// `None` when only its runtime knows of it.
    pub function: Option<Function>,
    /// Its runtime runs and does not list it, as when a launcher hides it.
    pub is_hidden: bool,
}

impl Gpu {
    /// A NIC reaches its memory through the CPU's own fabric, so its PCIe link and its BAR carry no data.
    pub fn is_coherent(&self) -> bool {
        let Some(function) = &self.function else { return false };
        let id = |name| function.folder.number(name).unwrap_or(0);
        // A later superchip shows itself by a link of one lane to a root port of NVIDIA's own CPU.
        let is_under_grace = function.lineage()[0].number("vendor") == Some(NVIDIA) && function.bridges.len() == 1;
        COHERENT_GPUS.iter().any(|(vendor, devices)| *vendor == id("vendor") && devices.contains(&id("device")))
            || is_under_grace && function.hops()[0].best.is_some_and(|link| link.width == 1)
    }
}

impl Machine {
    pub fn scan() -> Self {
        let sysfs = Sysfs::new();
        let folders = sysfs.root.join("class/infiniband").children();
        let mut nics: Vec<Nic> = folders.filter_map(|folder| Nic::read(folder, &sysfs)).collect();
        nics.sort_by_cached_key(|nic| natural_key(&nic.name));
        let gpu = |folder| {
            let kind = pci::accelerator_kind(&folder)?;
            let function = Function::read(&folder)?;
            Some(Gpu { kind, pci: function.address.clone(), function: Some(function), is_hidden: false })
        };
        let gpus = sysfs.root.join("bus/pci/devices").children().filter_map(gpu).collect();
        Self { is_virtual: is_virtual(&sysfs), sysfs, nics, gpus }
    }

    /// Once all that libibverbs says is in, works out each port's addresses and rate, and which ports are the fabric.
    fn settle_ports(&mut self) {
        for at in 0..self.nics.len() {
            let nic = &self.nics[at];
            let settled = |mut port: Port| {
                port.interface = nic.interface(port.number);
                port.link_layer = nic.is_efa().then_some(crate::verbs::LinkLayer::Efa).or(port.link_layer);
                if port.is_infiniband() {
                    port.guid = nic.guid(&port);
                } else {
                    port.bond = nic.bond(port.number, &self.sysfs, &self.nics);
                    port.address = nic.address(&port);
                }
                port.rate_gbps = ceiling::port_gbps(self, nic, &port);
                port.verbs.iter_mut().for_each(|verbs| verbs.rate_gbps = port.rate_gbps);
                port
            };
            self.nics[at].ports = nic.ports.iter().cloned().map(settled).collect();
        }
        left_out::mark(self);
    }

    pub fn ports(&self) -> impl Iterator<Item = (&Nic, &Port)> {
        self.nics.iter().flat_map(|nic| nic.ports.iter().map(move |port| (nic, port)))
    }

    /// Those that are not left out, whether they are up or not.
    pub fn fabric_ports(&self) -> impl Iterator<Item = (&Nic, &Port)> {
        self.ports().filter(|(_, port)| port.left_out.is_none())
    }

    /// Takes in what libibverbs says of a port, which stands where sysfs is silent or differs.
    pub fn learn_port(&mut self, port: &PortAttributes) {
        if self.nic(&port.nic).is_none() {
            self.nics.push(Nic::unlisted(&port.nic, &self.sysfs));
            self.nics.sort_by_cached_key(|nic| natural_key(&nic.name));
        }
        self.nics.iter_mut().filter(|nic| nic.name == port.nic).for_each(|nic| nic.learn(port));
    }

    /// Takes in an accelerator that a runtime lists, and gives the address that it is known by here.
    pub fn learn_gpu(&mut self, kind: Kind, pci: &str) -> String {
        // The partitions of one card differ in the function's bits, and only the first is on the bus.
        let card = format!("{}.0", pci.rsplit_once('.').map_or(pci, |(device, _)| device));
        let function = [pci, &card].into_iter().find_map(|address| Function::read(&self.sysfs.pci(address)));
        let pci = function.as_ref().map_or(pci, |function| &function.address).to_owned();
        if self.gpu(&pci).is_none() {
            self.gpus.push(Gpu { kind, pci: pci.clone(), function, is_hidden: false });
            self.gpus.sort_by(|a, b| a.pci.cmp(&b.pci));
        }
        pci
    }

    pub fn nic(&self, name: &str) -> Option<&Nic> {
        self.nics.iter().find(|nic| nic.name == name)
    }

    pub fn gpu(&self, pci: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.pci == pci)
    }

    pub fn pairs(&self, map: &PairMap) -> anyhow::Result<Vec<Pair>> {
        pairing::pair(&self.gpus, &self.nics, map)
    }

    pub fn distance(&self, gpu: &str, nic: &str) -> Distance {
        self.gpu(gpu).zip(self.nic(nic)).map_or(Distance::Unknown, |(gpu, nic)| pairing::closeness(gpu, nic).0)
    }
}

fn is_virtual(sysfs: &Sysfs) -> bool {
    let board =
        ["sys_vendor", "product_name"].map(|name| sysfs.root.join("class/dmi/id").text(name).unwrap_or_default());
    let hypervisors = ["QEMU", "KVM", "VMware", "Virtual", "Xen", "OpenStack", "Google Compute", "Cloud Hypervisor"];
    let by_board = hypervisors.iter().any(|name| board.iter().any(|text| text.contains(name)));
    let by_cpu = || {
        let flags = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        flags.split_whitespace().any(|flag| flag == "hypervisor")
    };
    by_board || sysfs.root.text("hypervisor/type").is_some() || (sysfs.is_live() && by_cpu())
}

pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
