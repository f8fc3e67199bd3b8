//! What a rail should carry: its ports' payload, or less where sound PCIe links allow less.

use super::measurement::GradedMeasurement;
use crate::cluster::evidence::{Evidence, LinkLayer};
use crate::cluster::fleet::{Fleet, Rail};
use crate::machine::ceiling::{PCIE_PAYLOAD_SHARE, best_of_like, payload_gbps};

const LARGEST_MTU: u32 = 4096;

#[derive(Clone, Copy, Debug, Default)]
pub struct Expected {
    pub port_gbps: Option<f64>,
    /// Only where it is less than `port_gbps`.
    pub pcie_gbps: Option<f64>,
}

impl Expected {
    pub fn gbps(self) -> Option<f64> {
        self.pcie_gbps.or(self.port_gbps)
    }
}

/// By rail, in the run's memory.
pub fn of_rails(fleet: &Fleet, evidence: &Evidence, measurements: &[GradedMeasurement]) -> Vec<Expected> {
    let mut best = vec![0.0; fleet.rails.len()];
    for measured in measurements.iter().filter(|measured| measured.measurement.memory == evidence.settings.memory) {
        let best = &mut best[fleet.nics[measured.from].rail];
        *best = measured.reading().gbps.unwrap_or(0.0).max(*best);
    }
    fleet.rails.iter().zip(best).map(|(rail, best)| of_rail(fleet, evidence, rail, best)).collect()
}

fn of_rail(fleet: &Fleet, evidence: &Evidence, rail: &Rail, best_measured: f64) -> Expected {
    let mtu = evidence.settings.traffic.mtu.or(rail.mtu).unwrap_or(LARGEST_MTU);
    let port_gbps = rail.rate_gbps.map(|rate| payload_gbps(rate, rail.link_layer.unwrap_or(LinkLayer::Unknown), mtu));
    let ports = rail.nics.iter().filter_map(|nic| fleet.nics[*nic].port.as_ref());
    let narrowest = ports.map(|port| port.narrowest_gbps(evidence.settings.memory, 0, rail.rate_gbps));
    // A measurement outranks what a link says of itself.
    let pcie_gbps = best_of_like(narrowest).filter(|gbps| *gbps >= best_measured).map(|gbps| gbps * PCIE_PAYLOAD_SHARE);
    Expected { port_gbps, pcie_gbps: pcie_gbps.filter(|pcie| port_gbps.is_some_and(|port| *pcie < port)) }
}
