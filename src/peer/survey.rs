//! What one end could use, before the two have chosen: its ports, ranked by their distance from its accelerator.

use std::sync::Arc;

use anyhow::Result;
use backends::{Backend, Kind};

use super::Surroundings;
use crate::failure::{fail, failure};
use crate::machine::Machine;
use crate::machine::pairing::Pair;
use crate::plan::{Accelerator, Fabric, Placement, Transport};
use crate::verbs::path::Offer;
use crate::verbs::{Device, GidType, Port};

pub struct Survey {
    pub placement: Placement,
    pub fabric: Fabric,
    pub surroundings: Surroundings,
    pub machine: Machine,
    pub backend: Arc<dyn Backend>,
    pub nics: Vec<Arc<Device>>,
    pub offer: Offer,
    pub pairs: Vec<Pair>,
    /// Each of the backend's accelerators by the address that the machine knows it by.
    pub addresses: Vec<Option<String>>,
    /// The one that was asked for.
    named: Option<usize>,
}

impl Survey {
    pub fn new(placement: &Placement, fabric: Fabric, surroundings: &Surroundings) -> Result<Self> {
        let (backend, mut machine) = (backends::open(placement.kind())?, Machine::scan());
        let named = named_accelerator(&*backend, placement)?;
        let learn = |device: &backends::Device| device.pci.as_ref().map(|pci| machine.learn_gpu(backend.kind(), pci));
        let addresses = backend.devices().iter().map(learn).collect();
        let mut survey = Self {
            placement: placement.clone(),
            fabric,
            surroundings: surroundings.clone(),
            machine,
            backend,
            nics: Vec::new(),
            offer: Offer { gid_forced: placement.gid_index.is_some(), ..Offer::default() },
            pairs: Vec::new(),
            addresses,
            named,
        };
        if fabric.transport == Transport::Verbs {
            survey.find_ports()?;
        }
        Ok(survey)
    }

    fn find_ports(&mut self) -> Result<()> {
        let (mut ports, mut refusal) = (Vec::new(), None);
        let names = self.placement.nic.as_ref().map_or_else(Device::names, |nic| Ok(vec![nic.name.clone()]))?;
        for name in names {
            // One NIC that is broken, or not passed into a container, does not cost the others.
            match Device::open(&name).and_then(|device| Ok((device.ports()?, device))) {
                Ok((found, device)) => {
                    ports.extend(found);
                    self.nics.push(device);
                }
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        if let Some(error) = refusal.filter(|_| ports.is_empty()) {
            return Err(error);
        }
        ports.iter().for_each(|port| self.machine.learn_port(port));
        if self.backend.kind() != Kind::Host {
            self.learn_other_nics();
            self.pairs = self.machine.pairs(&self.surroundings.pairs)?;
        }
        self.offer.ports = self.usable(ports)?;
        Ok(())
    }

    /// Pairs must not depend on which NIC was asked for, even where sysfs does not list the others.
    fn learn_other_nics(&mut self) {
        let unknown: Vec<String> =
            Device::names().into_iter().flatten().filter(|name| self.machine.nic(name).is_none()).collect();
        let ports = unknown.iter().filter_map(|name| Device::open(name).ok()?.ports().ok()).flatten();
        ports.for_each(|port| self.machine.learn_port(&port));
    }

    fn usable(&self, mut ports: Vec<Port>) -> Result<Vec<Port>> {
        let list = |ports: &[Port]| {
            ports.iter().map(|port| format!("{} is {}", port.label(), port.state)).collect::<Vec<_>>().join(", ")
        };
        if let Some((name, number)) = self.placement.nic.as_ref().and_then(|nic| Some((&nic.name, nic.port?))) {
            let count = ports.len();
            ports.retain(|port| port.number == number);
            if ports.is_empty() {
                fail!(NoDevice, "{name} has no port {number}; it has {count}, counted from 1");
            }
        }
        if !ports.iter().any(Port::is_active) {
            let init = ports.iter().any(|port| port.state == "init");
            let next = if init { "start a subnet manager" } else { "check the cable, the switch and `ip link`" };
            fail!(PortDown, "no port is active: {}; {next}", list(&ports));
        }
        ports.retain(Port::is_active);
        for port in &mut ports {
            if port.addresses.iter().all(|address| address.kind == GidType::Ib)
                && let Some(interface) = self.machine.nic(&port.nic).and_then(|nic| nic.interface(port.number))
            {
                port.reach_through(&interface);
            }
            port.addresses.retain(|address| self.placement.gid_index.is_none_or(|index| address.index == index));
            port.rank = self.rank(&port.nic, self.accelerator_for(&port.nic));
        }
        if ports.iter().all(|port| port.addresses.is_empty()) {
            let which = self.placement.gid_index.map_or(String::new(), |index| format!(" at index {index}"));
            fail!(
                NoPath,
                "{} has no GID{which}; give its interface an address, or leave --gid-index out",
                ports[0].label()
            );
        }
        Ok(ports)
    }

    /// 0 for a pair, and then by distance.
    fn rank(&self, nic: &str, accelerator: usize) -> u8 {
        let Some(Some(gpu)) = self.addresses.get(accelerator) else { return 0 };
        let paired = self.pairs.iter().any(|pair| pair.gpu == *gpu && pair.nic == nic);
        if paired { 0 } else { 1 + self.machine.distance(gpu, nic) as u8 }
    }

    /// The one that was asked for, or else the nearest. NICs that tie take different ones.
    pub fn accelerator_for(&self, nic: &str) -> usize {
        let (count, turn) =
            (self.addresses.len(), self.machine.nics.iter().position(|known| known.name == nic).unwrap_or(0));
        let spread =
            |index: usize| if self.rank(nic, index) == 0 { index } else { (index + count - turn % count) % count };
        let nearest = || (0..count).min_by_key(|index| (self.rank(nic, *index), spread(*index)));
        self.named.or_else(nearest).unwrap_or(0)
    }

    pub fn named(&self) -> Option<usize> {
        self.named
    }
}

fn named_accelerator(backend: &dyn Backend, placement: &Placement) -> Result<Option<usize>> {
    let Some((memory, wanted)) =
        placement.memory.as_ref().and_then(|memory| Some((memory, memory.accelerator.as_ref()?)))
    else {
        return Ok(None);
    };
    let found = backend.devices().iter().find(|device| match wanted {
        Accelerator::Index(index) => device.index == *index,
        Accelerator::Pci(address) => device.pci.as_ref() == Some(address),
    });
    found.map(|device| Some(device.index)).ok_or_else(|| {
        let name = |device: &backends::Device| {
            format!("{}:{} ({})", memory.kind, device.index, device.pci.as_deref().unwrap_or("unknown address"))
        };
        let known: Vec<String> = backend.devices().iter().map(name).collect();
        failure!(
            NoDevice,
            "there is no {memory}; choose among {}, and check the variables that hide devices",
            known.join(", ")
        )
    })
}
