//! A machine as sysfs, libibverbs and the vendors' runtimes each see it. Any of the three may be broken.

use std::sync::Arc;

use anyhow::Result;
use backends::{Backend, Kind};

use super::pairing::{Pair, PairMap};
use super::{Gpu, Machine};
use crate::failure::Failure;
use crate::verbs::Device;

/// Which NICs to open through libibverbs.
#[derive(Clone, Copy)]
pub enum Open<'a> {
    None,
    /// Also those that sysfs does not list, so that pairs do not depend on which NIC was asked for.
    Named(&'a str),
    All,
}

pub struct Probe {
    pub machine: Machine,
    /// Why libibverbs lists nothing.
    pub verbs_absent: Option<Failure>,
    /// By name. One NIC that is broken, or not passed into a container, does not cost the others.
    pub devices: Vec<(String, Result<Arc<Device>, Failure>)>,
    pub runtimes: Vec<(Kind, backends::Result<Arc<dyn Backend>>)>,
    /// The kind of memory that the user means to use.
    pub wanted: Option<Kind>,
    pub pairs: Vec<Pair>,
    /// For each card that a runtime lists: its kind, its index, and its address in `machine`.
    addresses: Vec<(Kind, usize, String)>,
}

impl Probe {
    /// Starts the runtime of `wanted`, or with `None` every vendor's.
    pub fn new(wanted: Option<Kind>, open: Open, map: &PairMap) -> Result<Self> {
        let kinds = Kind::ACCELERATORS.iter().filter(|kind| wanted.is_none_or(|wanted| wanted == **kind));
        let mut probe = Self {
            machine: Machine::scan(),
            verbs_absent: None,
            devices: Vec::new(),
            runtimes: kinds.map(|kind| (*kind, backends::open(*kind))).collect(),
            wanted,
            pairs: Vec::new(),
            addresses: Vec::new(),
        };
        for name in probe.names_to_open(open) {
            let device = probe.open_device(&name).map_err(|error| Failure::of(&error));
            probe.devices.push((name, device));
        }
        probe.learn_gpus();
        probe.pairs = probe.machine.pairs(map)?;
        Ok(probe)
    }

    fn names_to_open(&mut self, open: Open) -> Vec<String> {
        let named = match open {
            Open::None => return Vec::new(),
            Open::Named(name) => Some(name),
            Open::All => None,
        };
        let listed = Device::names().inspect_err(|error| self.verbs_absent = Some(Failure::of(error)));
        let is_needed = |name: &String| named.is_none_or(|named| named != name && self.machine.nic(name).is_none());
        named.map(String::from).into_iter().chain(listed.into_iter().flatten().filter(is_needed)).collect()
    }

    fn open_device(&mut self, name: &str) -> Result<Arc<Device>> {
        let device = Device::open(name)?;
        for port in device.ports()? {
            self.machine.learn_port(&port);
        }
        Ok(device)
    }

    fn learn_gpus(&mut self) {
        for backend in self.runtimes.iter().flat_map(|(_, runtime)| runtime) {
            for card in backend.devices() {
                if let Some(pci) = &card.pci {
                    self.addresses.push((backend.kind(), card.index, self.machine.learn_gpu(backend.kind(), pci)));
                }
            }
        }
    }

    /// `None` when libibverbs does not list it.
    pub fn device(&self, name: &str) -> Option<&Result<Arc<Device>, Failure>> {
        self.devices.iter().find(|(listed, _)| listed == name).map(|(_, device)| device)
    }

    /// The GPU that a runtime's card is, if its address is known.
    pub fn gpu_of(&self, kind: Kind, index: usize) -> Option<&Gpu> {
        let (.., address) = self.addresses.iter().find(|known| (known.0, known.1) == (kind, index))?;
        self.machine.gpu(address)
    }

    /// Every card that a runtime lists.
    pub fn cards(&self) -> impl Iterator<Item = (Kind, &backends::Device, Option<&Gpu>)> {
        let backends = self.runtimes.iter().flat_map(|(_, runtime)| runtime);
        let cards = backends.flat_map(|backend| backend.devices().iter().map(|card| (backend.kind(), card)));
        cards.map(|(kind, card)| (kind, card, self.gpu_of(kind, card.index)))
    }

    pub fn card(&self, gpu: &Gpu) -> Option<&backends::Device> {
        self.cards().find(|card| card.2.is_some_and(|listed| listed.pci == gpu.pci)).map(|card| card.1)
    }
}
