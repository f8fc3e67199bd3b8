//! An RDMA NIC and its ports.

use super::pci::Function;
use super::port::Port;
use super::sysfs::{Folder, Sysfs};
use crate::verbs::PortAttributes;

#[derive(Clone, Debug)]
pub struct Nic {
    pub name: String,
    pub folder: Folder,
    /// `None` for a NIC that is software.
    pub function: Option<Function>,
    pub ports: Vec<Port>,
}

impl Nic {
    pub(super) fn read(folder: Folder) -> Option<Self> {
        let mut ports: Vec<Port> = folder.join("ports").children().filter_map(|folder| Port::read(&folder)).collect();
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

    pub(super) fn learn(&mut self, port: &PortAttributes) {
        let listed_rate = self.port(port.number).and_then(|listed| listed.rate_gbps);
        self.ports.retain(|listed| listed.number != port.number);
        self.ports.push(Port {
            number: port.number,

            state: Some(port.state),
            link_layer: Some(port.link_layer),
            rate_gbps: port.rate_gbps.or(listed_rate),
            mtu: Some(port.mtu),
            verbs: Some(port.clone()),
        });
        self.ports.sort_by_key(|port| port.number);
    }

    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.iter().find(|port| port.number == number)
    }

    pub fn port_folder(&self, number: u8) -> Folder {
        self.folder.join(&format!("ports/{number}"))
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
            .port_folder(port)
            .join("gid_attrs/ndevs")
            .children()
            .find_map(|at| Folder(at.0.parent()?.into()).text(&at.name()));
        let of_port = |interface: &Folder| interface.number("dev_port").unwrap_or(0) + 1 == u64::from(port);
        by_gid.or_else(|| self.folder.join("device/net").children().find(of_port).map(|interface| interface.name()))
    }
}
