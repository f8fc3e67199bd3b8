//! A machine as sysfs, libibverbs and the vendors' runtimes each see it. Any of the three may be broken.

use std::sync::Arc;

use anyhow::Result;
use backends::{Backend, Kind};

use crate::machine::pairing::{Pair, PairMap};
use crate::machine::{Gpu, Machine};
use crate::verbs::Device;

pub type Runtime = backends::Result<Arc<dyn Backend>>;

pub struct Stock {
    pub machine: Machine,
    pub verbs_absent: Option<String>,
    devices: Vec<(String, Result<Arc<Device>>)>,
    pub runtimes: Vec<(Kind, Runtime)>,
    /// The kind that the user means to use.
    pub wanted: Option<Kind>,
    pub pairs: Vec<Pair>,
    /// For each card that a runtime lists, its kind and index, and its address here.
    addresses: Vec<(Kind, usize, String)>,
}

impl Stock {
    /// Starts the runtime of `wanted`, or with `None` every vendor's.
    pub fn take(wanted: Option<Kind>, map: &PairMap) -> Result<Self> {
        let mut machine = Machine::scan();
        let names = Device::names();
        let mut open = |name: &String| {
            let device = Device::open(name)?;
            device.ports()?.iter().for_each(|port| machine.learn_port(port));
            Ok(device)
        };
        let devices = names.iter().flatten().map(|name| (name.clone(), open(name))).collect();
        let kinds = Kind::ACCELERATORS.iter().filter(|kind| wanted.is_none_or(|wanted| wanted == **kind));
        let runtimes: Vec<(Kind, Runtime)> = kinds.map(|kind| (*kind, backends::open(*kind))).collect();
        let mut addresses = Vec::new();
        for backend in runtimes.iter().flat_map(|(_, runtime)| runtime) {
            for device in backend.devices() {
                addresses.extend(
                    device
                        .pci
                        .as_ref()
                        .map(|pci| (backend.kind(), device.index, machine.learn_gpu(backend.kind(), pci))),
                );
            }
        }
        let (verbs_absent, pairs) = (names.err().map(|error| error.to_string()), machine.pairs(map)?);
        Ok(Self { machine, verbs_absent, devices, runtimes, wanted, pairs, addresses })
    }

    /// `None` when libibverbs does not list it.
    pub fn device(&self, name: &str) -> Option<&Result<Arc<Device>>> {
        self.devices.iter().find(|(listed, _)| listed == name).map(|(_, device)| device)
    }

    /// Every card that a runtime lists.
    pub fn cards(&self) -> impl Iterator<Item = (Kind, &backends::Device, Option<&Gpu>)> {
        let backends = self.runtimes.iter().flat_map(|(_, runtime)| runtime);
        backends.flat_map(|backend| backend.devices().iter().map(|device| (backend.kind(), device))).map(
            |(kind, device)| {
                let address = self.addresses.iter().find(|known| (known.0, known.1) == (kind, device.index));
                (kind, device, address.and_then(|known| self.machine.gpu(&known.2)))
            },
        )
    }

    pub fn card(&self, gpu: &Gpu) -> Option<&backends::Device> {
        self.cards().find(|card| card.2.is_some_and(|listed| listed.pci == gpu.pci)).map(|card| card.1)
    }
}
