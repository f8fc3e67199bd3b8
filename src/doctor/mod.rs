//! `devices` and `doctor`: what a machine holds, and every check of it, including those that move data.

pub mod inventory;
mod registration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::checks::{Check, Scope, Subject, host, network, on_path, peer_to_peer, port};
use crate::machine::nic::Nic;
use crate::machine::pairing::PairMap;
use crate::machine::probe::Probe;
use crate::plan::NicChoice;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    pub checks: Vec<Check>,
}

/// Every check, on the `chosen` NICs or on all. It changes nothing.
pub fn diagnose(probe: &Probe, chosen: &[NicChoice], map: &PairMap) -> Diagnosis {
    let machine = &probe.machine;
    let is_chosen = |nic: &Nic| chosen.is_empty() || chosen.iter().any(|choice| choice.name == nic.name);
    let pairs = probe.pairs.iter().filter_map(|pair| machine.gpu(&pair.gpu).zip(machine.nic(&pair.nic)));
    let pairs: Vec<_> = pairs.filter(|(_, nic)| is_chosen(nic)).collect();
    let gpus =
        if chosen.is_empty() { machine.gpus.iter().collect() } else { pairs.iter().map(|pair| pair.0).collect() };
    let scope = Scope { machine, nics: machine.nics.iter().filter(|nic| is_chosen(nic)).collect(), gpus, pairs };
    let mut checks = [
        port::drivers(&scope, probe),
        port::states(&scope),
        port::history(&scope),
        network::gids(&scope),
        network::mtus(&scope),
        network::arp(&scope),
        network::traffic_classes(&scope),
        on_path(&scope),
        peer_to_peer::pairing(&scope),
        peer_to_peer::bars(&scope, probe),
        registration::runtimes(&scope, probe),
        registration::routes(&scope, probe, map),
        host::checks(machine),
    ]
    .concat();
    let names_another_port = |check: &Check| {
        let Subject::Port(nic, number) = &check.subject else { return false };
        let named: Vec<_> = chosen.iter().filter(|choice| choice.name == *nic).collect();
        !named.is_empty() && named.iter().all(|choice| choice.port.is_some_and(|port| port != *number))
    };
    checks.retain(|check| !names_another_port(check));
    Diagnosis { checks }
}
