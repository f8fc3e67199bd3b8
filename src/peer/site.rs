//! One end of a run once its port is chosen: its memory, its way of registering it, and its CPUs.

use anyhow::Result;
use backends::{Kind, Request};

use super::Surroundings;
use super::message::{Context, Settled};
use super::result::End;
use super::survey::Survey;
use crate::failure::{fail, failure};
use crate::machine::ceiling::Ceiling;
use crate::machine::counters::Snapshot;
use crate::machine::cpus::{self, Claim};
use crate::machine::pairing::Distance;
use crate::machine::{Machine, host_name};
use crate::measure::arena::Arena;
use crate::measure::registrar::{Registrar, routes};
use crate::plan::units::show_size;
use crate::plan::{Fabric, Register, Role, Route};
use crate::verbs::path::Path;
use crate::verbs::{Domain, Wiring};

pub struct Site {
    pub role: Role,
    pub fabric: Fabric,
    pub arena: Arena,
    pub claim: Claim,
    /// `None` over TCP.
    pub rdma: Option<Rdma>,
    pub end: End,
    pub warnings: Vec<String>,
    /// The peer's buffers are in device memory.
    pub peer_on_device: bool,
    pub shares_cpu: bool,
    machine: Machine,
    gpu: Option<String>,
    surroundings: Surroundings,
}

pub struct Rdma {
    pub registrar: Registrar,
    pub path: Path,
    pub wiring: Wiring,
    partition: Option<u16>,
    counters: Snapshot,
}

impl Site {
    /// `peer_cpus` are those that the peer uses on this same machine.
    pub fn new(survey: Survey, path: Option<Path>, role: Role, threads: u32, peer_cpus: &[usize]) -> Result<Self> {
        let name = path.as_ref().map(|path| path.side(role).port.nic.clone());
        let nic = name.as_ref().and_then(|name| survey.machine.nic(name));
        let index = name.as_ref().map_or(survey.named().unwrap_or(0), |name| survey.accelerator_for(name));
        let (placement, gpu) = (&survey.placement, survey.addresses.get(index).cloned().flatten());
        if placement.huge_pages && placement.kind() != Kind::Host {
            fail!(Usage, "--hugepages concerns host memory, and this is {} memory", placement.kind());
        }
        let mut request = Request::new(index, 0);
        (request.pool, request.huge_pages) = (placement.pool.clone(), placement.huge_pages);
        request.pcie_mapping = placement.pcie_mapping;
        request.numa_node = nic.and_then(|nic| nic.numa_node());
        let arena = Arena::new(survey.backend.clone(), request);
        let claim = Claim::new(&survey.machine.sysfs, nic, threads as usize, &placement.cpus, peer_cpus)?;
        let rdma = path.map(|path| Rdma::new(&survey, &arena, path, role)).transpose()?;

        let mut warnings = Vec::new();
        if claim.cpus.len() < threads as usize {
            warnings.push(format!("{threads} threads share {} CPUs, which may lower the result", claim.cpus.len()));
        }
        let distance = gpu.as_ref().zip(name.as_ref()).map(|(gpu, nic)| survey.machine.distance(gpu, nic));
        if let (Some(gpu), Some(nic), Some(distance)) = (&gpu, &name, distance) {
            let nearer = survey.pairs.iter().find(|pair| pair.gpu == *gpu && pair.distance < distance);
            if distance == Distance::Far || (nearer.is_some() && distance != Distance::Unknown) {
                let advice =
                    nearer.map_or(String::new(), |pair| format!("; {} is nearer, {}", pair.nic, pair.distance.words()));
                warnings.push(format!(
                    "{} ({gpu}) and {nic} are far apart, {}{advice}",
                    arena.label(),
                    distance.words()
                ));
            }
        }
        let mut end = End {
            host: Some(host_name()),
            pci: nic.and_then(|nic| Some(nic.function.as_ref()?.address.clone())),
            memory: Some(arena.label()),
            accelerator: arena.accelerator().map(|device| device.name.clone()),
            accelerator_pci: arena.accelerator().and_then(|device| device.pci.clone()),
            pool: arena.pool(),
            distance,
            cpus: claim.cpus.clone(),
            ..End::default()
        };
        rdma.iter().for_each(|rdma| rdma.describe(role, &mut end));
        let Survey { fabric, machine, surroundings, .. } = survey;
        Ok(Self {
            role,
            fabric,
            arena,
            claim,
            rdma,
            end,
            warnings,
            peer_on_device: false,
            shares_cpu: false,
            machine,
            gpu,
            surroundings,
        })
    }

    pub(super) fn introduction(&self) -> Box<Settled> {
        let function = self.end.nic.as_ref().and_then(|nic| self.machine.nic(nic)?.function.as_ref());
        let gpu = self.gpu.as_ref().and_then(|gpu| self.machine.gpu(gpu)?.function.as_ref());
        Box::new(Settled {
            end: self.end.clone(),
            boot_id: cpus::boot_id(),
            partition: self.rdma.as_ref().and_then(|rdma| rdma.partition),
            // A GPU that is not in the tree may be anywhere, so that no link is known to lie on the way.
            pcie: function.filter(|_| gpu.is_some() || self.gpu.is_none()).and_then(|nic| Ceiling::of_pcie(nic, gpu)),
            warnings: self.warnings.clone(),
        })
    }

    pub(super) fn meet(&mut self, peer: &Settled) -> Result<()> {
        self.peer_on_device = peer.end.memory.as_deref() != Some(Kind::Host.name());
        let shared = self.claim.cpus.iter().find(|cpu| peer.end.cpus.contains(cpu) && peer.boot_id == cpus::boot_id());
        self.shares_cpu = shared.is_some();
        self.warnings.extend(shared.filter(|_| self.role == Role::Client).map(|cpu| {
            format!("both ends run on CPU {cpu}, which slows sends, --bidir and ping-pongs; give each end its own")
        }));
        let Some((rdma, wanted)) = self.rdma.as_mut().zip(peer.partition) else { return Ok(()) };
        let device = &rdma.registrar.domain.device;
        match (rdma.partition, device.partitions(rdma.wiring.port)?.iter().position(|key| *key == wanted)) {
            (Some(own), _) if own == wanted => {}
            (None, Some(index)) => rdma.wiring.pkey_index = index as u16,
            _ => fail!(
                NoPath,
                "the peer is in partition {wanted:#06x} and {} is not; check --pkey-index and the subnet manager",
                device.name
            ),
        }
        Ok(())
    }

    /// A completion does not prove that an accelerator sees the data, nor on iWARP that it has arrived at all.
    pub fn flushes_peer(&self) -> bool {
        self.peer_on_device || self.rdma.as_ref().is_some_and(|rdma| rdma.path.client.port.iwarp)
    }

    /// Refuses a message that either port cannot carry.
    pub fn check_size(&self, size: u64) -> Result<()> {
        let ports = self.rdma.iter().flat_map(|rdma| [&rdma.path.client.port, &rdma.path.server.port]);
        match ports.min_by_key(|port| port.max_message).filter(|port| size > port.max_message.into()) {
            Some(port) => {
                let (size, most) = (show_size(size), show_size(port.max_message.into()));
                fail!(
                    Unsupported,
                    "a message of {size} is past the limit of {most} on {}; use --span for a larger working set",
                    port.label()
                )
            }
            None => Ok(()),
        }
    }

    /// A count that rises while the peer's traffic arrives, if the port has one.
    pub fn packets_received(&self) -> Option<u64> {
        let port = &self.machine.nic(self.end.nic.as_ref()?)?.port(self.end.port?)?.folder;
        port.number("counters/port_rcv_packets").or_else(|| port.number("hw_counters/rcvd_pkts"))
    }

    /// What has happened to the port since the run began. Never called inside a timed part.
    pub(super) fn context(&mut self, with_faults: bool) -> Context {
        let Some(rdma) = &self.rdma else { return Context::default() };
        let device = &rdma.registrar.domain.device;
        self.end.events.extend(device.events());
        self.end.events.truncate(64);
        let now = self.machine.nic(&device.name).map(|nic| Snapshot::read(&self.machine.sysfs, nic, rdma.wiring.port));
        let faults = with_faults.then(|| (self.surroundings.examine)(&self.machine, &device.name, self.gpu.as_deref()));
        Context {
            counters: now.and_then(|now| now.since(&rdma.counters)),
            events: self.end.events.clone(),
            faults: faults.unwrap_or_default(),
        }
    }
}

impl Rdma {
    fn new(survey: &Survey, arena: &Arena, path: Path, role: Role) -> Result<Self> {
        let port = &path.side(role).port;
        let device = survey.nics.iter().find(|device| device.name == port.nic);
        let device =
            device.ok_or_else(|| failure!(Protocol, "the peer chose {}, which was not offered", port.label()))?;
        let partition = |index: u16| -> Result<u16> {
            let key = device.partitions(port.number)?.get(usize::from(index)).copied().filter(|key| *key != 0);
            key.ok_or_else(|| failure!(NoPath, "{} has no partition key at --pkey-index {index}", port.label()))
        };
        let (placement, nic) = (&survey.placement, survey.machine.nic(&port.nic));
        let routes = routes(arena.kind(), placement.register.unwrap_or(Register::Auto));
        Ok(Self {
            partition: placement.pkey_index.map(partition).transpose()?,
            registrar: Registrar::new(&Domain::new(device.clone(), placement.data_direct)?, arena, routes)?,
            wiring: Wiring::new(&path, role, &survey.fabric, placement.pkey_index.unwrap_or(0)),
            counters: nic.map(|nic| Snapshot::read(&survey.machine.sysfs, nic, port.number)).unwrap_or_default(),
            path,
        })
    }

    /// For small buffers beside the payload.
    pub fn host_registrar(&self) -> Result<Registrar> {
        Ok(Registrar { domain: self.registrar.domain.clone(), arena: Arena::host()?, route: Route::Host })
    }

    fn describe(&self, role: Role, end: &mut End) {
        let (port, address) = (&self.path.side(role).port, &self.path.side(role).address);
        (end.nic, end.port, end.rate_gbps) = (Some(port.nic.clone()), Some(port.number), port.rate_gbps);
        end.link_layer = Some(port.link_layer.to_string());
        end.emulated = self.registrar.domain.device.is_software().then(|| "software NIC".into());
        end.registration = Some(self.registrar.route);
        if self.path.global {
            end.gid_index = Some(address.index);
            end.gid = Some(address.ip.filter(|_| port.iwarp).unwrap_or(address.gid.to_canonical()).to_string());
            end.gid_type = Some(if port.iwarp { "iWARP".into() } else { address.kind.to_string() });
        }
    }
}
