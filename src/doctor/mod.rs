//! What on this machine would spoil GPU RDMA.

mod host;
pub mod inventory;
mod network;
mod pcie;
mod peer_to_peer;
mod port;
mod registration;
pub mod stock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stock::Stock;

use crate::machine::nic::Nic;
use crate::machine::{Gpu, Machine};
use crate::peer::Surroundings;
use crate::plan::NicChoice;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub id: String,
    /// A NIC, a NIC's port as `NAME:PORT`, a PCI address, or `host`.
    pub subject: String,
    pub status: Health,
    pub evidence: String,
    /// The fix, or what it would take to know. Empty when the status is `ok`.
    pub action: String,
    /// The NICs whose traffic it bears on. Empty when it is the whole host's.
    pub nics: Vec<String>,
    /// It bears on accelerator memory alone.
    pub accelerator_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Ok,
    Unknown,
    Warn,
    Fail,
}

/// The part of a machine that is looked at.
struct Scope<'a> {
    machine: &'a Machine,
    nics: Vec<&'a Nic>,
    gpus: Vec<&'a Gpu>,
    pairs: Vec<(&'a Gpu, &'a Nic)>,
}

/// Every check, on the `chosen` NICs or on all. It changes nothing.
pub fn diagnose(stock: &Stock, chosen: &[NicChoice], surroundings: &Surroundings) -> Diagnosis {
    let machine = &stock.machine;
    let is_chosen = |nic: &Nic| chosen.is_empty() || chosen.iter().any(|choice| choice.name == nic.name);
    let pairs = stock.pairs.iter().filter_map(|pair| machine.gpu(&pair.gpu).zip(machine.nic(&pair.nic)));
    let pairs: Vec<_> = pairs.filter(|(_, nic)| is_chosen(nic)).collect();
    let gpus =
        if chosen.is_empty() { machine.gpus.iter().collect() } else { pairs.iter().map(|pair| pair.0).collect() };
    let scope = Scope { machine, nics: machine.nics.iter().filter(|nic| is_chosen(nic)).collect(), gpus, pairs };
    let mut checks = [
        port::drivers(&scope, stock),
        port::states(&scope),
        port::history(&scope),
        network::gids(&scope),
        network::mtus(&scope),
        network::arp(&scope),
        network::traffic_classes(&scope),
        on_path(&scope),
        peer_to_peer::pairing(&scope),
        peer_to_peer::bars(&scope, stock),
        registration::runtimes(&scope, stock),
        registration::routes(&scope, stock, surroundings),
        host::checks(machine),
    ]
    .concat();
    let names_another_port = |check: &Check| {
        let named: Vec<_> =
            chosen.iter().filter(|choice| check.subject.starts_with(&format!("{}:", choice.name))).collect();
        !named.is_empty() && named.iter().all(|choice| choice.port.is_some() && choice.to_string() != check.subject)
    };
    checks.retain(|check| !names_another_port(check));
    Diagnosis { checks }
}

/// The checks of what lies between a NIC and memory.
fn on_path(scope: &Scope) -> Vec<Check> {
    [
        pcie::links(scope),
        pcie::errors(scope),
        pcie::settings(scope),
        peer_to_peer::acs(scope),
        peer_to_peer::iommu(scope),
    ]
    .concat()
}

/// What is wrong between one NIC and one GPU or host memory, the worst first, for a run that is slow.
pub fn faults_on_path(machine: &Machine, nic: &str, gpu: Option<&str>) -> Vec<String> {
    let (nic, gpu) = (machine.nic(nic), gpu.and_then(|gpu| machine.gpu(gpu)));
    let scope =
        Scope { machine, nics: Vec::from_iter(nic), gpus: Vec::from_iter(gpu), pairs: Vec::from_iter(gpu.zip(nic)) };
    let mut faults = [on_path(&scope), network::arp(&scope), network::traffic_classes(&scope)].concat();
    faults.retain(|check| check.status >= Health::Warn);
    faults.sort_by_key(|check| std::cmp::Reverse(check.status));
    faults.iter().map(|check| format!("{} {}: {}; {}", check.id, check.subject, check.evidence, check.action)).collect()
}

/// What a check found, before it is given its id and subject.
struct Finding(Health, String, String);

fn ok(evidence: impl Into<String>) -> Finding {
    Finding(Health::Ok, evidence.into(), String::new())
}

fn found(status: Health, evidence: impl Into<String>, action: impl Into<String>) -> Finding {
    Finding(status, evidence.into(), action.into())
}

impl Finding {
    fn about(self, id: &str, subject: impl Into<String>) -> Check {
        let Finding(status, evidence, action) = self;
        Check {
            id: id.into(),
            subject: subject.into(),
            status,
            evidence,
            action,
            nics: Vec::new(),
            accelerator_only: false,
        }
    }
}

impl Check {
    fn for_nic(mut self, nic: &Nic) -> Self {
        self.nics.push(nic.name.clone());
        self
    }

    /// It bears on this GPU's memory, through the NIC that the GPU is paired with.
    fn for_gpu(mut self, gpu: &Gpu, scope: &Scope) -> Self {
        self.nics.extend(scope.pairs.iter().filter(|pair| pair.0.pci == gpu.pci).map(|pair| pair.1.name.clone()));
        Self { accelerator_only: true, ..self }
    }
}

/// One check for each subject, where several devices lie behind it. The worst finding stands.
fn merged(checks: impl IntoIterator<Item = Check>) -> Vec<Check> {
    let mut merged: Vec<Check> = Vec::new();
    for mut check in checks {
        let Some(earlier) =
            merged.iter_mut().find(|earlier| (&earlier.id, &earlier.subject) == (&check.id, &check.subject))
        else {
            merged.push(check);
            continue;
        };
        if check.status > earlier.status {
            std::mem::swap(earlier, &mut check);
        }
        earlier.accelerator_only &= check.accelerator_only;
        check.nics.retain(|nic| !earlier.nics.contains(nic));
        earlier.nics.extend(check.nics);
    }
    merged
}
