//! An RDMA NIC and its ports.

use super::pci::Function;
use super::sysfs::{Folder, Sysfs};
use crate::verbs;

#[derive(Clone, Debug)]
pub struct Nic {
    pub name: String,
    pub folder: Folder,
    /// `None` for a NIC that is software.
    pub function: Option<Function>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug)]
pub struct Port {
    pub number: u8,
    pub folder: Folder,
    /// `active`, `down`, `init` or `armed`.
    pub state: Option<String>,
    pub link_layer: Option<String>,
    pub rate_gbps: Option<f64>,
    /// What libibverbs says of it, if that lists it.
    pub verbs: Option<verbs::Port>,
}

impl Nic {
    pub(super) fn read(folder: Folder) -> Option<Self> {
        let mut ports: Vec<Port> = folder.join("ports").children().filter_map(Port::read).collect();
        ports.sort_by_key(|port| port.number);
        let function = Function::read(&folder.join("device"));
        folder.exists().then(|| Self { name: folder.name(), function, ports, folder })
    }

    pub(super) fn unlisted(name: &str, sysfs: &Sysfs) -> Self {
        Self {
            name: name.into(),
            folder: sysfs.root.join("class/infiniband").join(name),
            function: None,
            ports: Vec::new(),
        }
    }

    pub(super) fn learn(&mut self, port: &verbs::Port) {
        let listed_rate = self.port(port.number).and_then(|listed| listed.rate_gbps);
        self.ports.retain(|listed| listed.number != port.number);
        self.ports.push(Port {
            number: port.number,
            folder: self.folder.join(&format!("ports/{}", port.number)),
            state: Some(port.state.clone()),
            link_layer: Some(port.link_layer.to_string()),
            rate_gbps: port.rate_gbps.or(listed_rate),
            verbs: Some(port.clone()),
        });
        self.ports.sort_by_key(|port| port.number);
    }

    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.iter().find(|port| port.number == number)
    }

    /// Its fastest port that is not known to be down.
    pub fn best_port(&self) -> Option<&Port> {
        self.ports.iter().filter(|port| port.may_be_up()).max_by_key(|port| port.megabits())
    }

    pub fn numa_node(&self) -> Option<u32> {
        self.function.as_ref()?.numa_node
    }

    /// The network interface of one port.
    pub fn interface(&self, port: u8) -> Option<String> {
        let by_gid = self
            .port(port)?
            .folder
            .join("gid_attrs/ndevs")
            .children()
            .find_map(|at| Folder(at.0.parent()?.into()).text(&at.name()));
        let of_port = |interface: &Folder| interface.number("dev_port").unwrap_or(0) + 1 == u64::from(port);
        by_gid.or_else(|| self.folder.join("device/net").children().find(of_port).map(|interface| interface.name()))
    }
}

impl Port {
    fn read(folder: Folder) -> Option<Self> {
        // As in `4: ACTIVE`.
        let state =
            folder.text("state").and_then(|text| Some(text.split_once(": ")?.1.to_lowercase().replace("_defer", "")));
        let (link_layer, rate_gbps) = (folder.text("link_layer"), folder.quantity("rate"));
        Some(Self { number: folder.name().parse().ok()?, state, link_layer, rate_gbps, verbs: None, folder })
    }

    pub fn may_be_up(&self) -> bool {
        self.state.as_ref().is_none_or(|state| state == "active")
    }

    pub fn megabits(&self) -> Option<u64> {
        self.rate_gbps.map(|gbps| (gbps * 1e3) as u64)
    }
}
