//! Where a fleet's NICs join the fabric.

use super::evidence::Evidence;
use super::fleet::Fleet;
use crate::fabric::graph::{End, Graph, LinkEnd};
use crate::fabric::tiers::Tiers;

static NO_GRAPH: Graph = Graph { switches: Vec::new(), links: Vec::new() };

pub struct Wiring<'a> {
    pub graph: &'a Graph,
    pub tiers: Tiers,
    /// By NIC.
    ports: Vec<Option<&'a LinkEnd>>,
    fleet: &'a Fleet,
}

impl<'a> Wiring<'a> {
    pub fn of(fleet: &'a Fleet, evidence: &'a Evidence) -> Self {
        let graph = evidence.fabric.as_ref().map_or(&NO_GRAPH, |fabric| &fabric.graph);
        let mut ports = vec![None; fleet.nics.len()];
        for attachment in evidence.fabric.iter().flat_map(|fabric| &fabric.attachments) {
            if let Some(nic) = fleet.find(&attachment.nic) {
                ports[nic] = Some(&attachment.end);
            }
        }
        let tiers = Tiers::of(graph, ports.iter().flatten().map(|end| end.switch));
        Self { graph, tiers, ports, fleet }
    }

    /// Its switch, or its host's group in Slurm's topology.
    pub fn leaf(&self, nic: usize) -> Option<usize> {
        self.ports[nic].map(|end| end.switch)
    }

    /// The same, if that is known to be one switch.
    pub fn switch(&self, nic: usize) -> Option<usize> {
        self.leaf(nic).filter(|leaf| !self.graph.switches[*leaf].is_group)
    }

    pub fn port(&self, nic: usize) -> Option<End> {
        self.ports[nic].map(|end| self.graph.end(end))
    }

    /// The NIC's end, then the switch's.
    pub fn cable(&self, nic: usize) -> Option<[End; 2]> {
        let address = self.fleet.nics[nic].port.as_ref().and_then(|port| port.link.address);
        Some([End { address, ..End::default() }, self.switch(nic).and(self.port(nic))?])
    }

    /// The two are known to be under different leaves.
    pub fn are_apart(&self, a: usize, b: usize) -> bool {
        self.leaf(a).zip(self.leaf(b)).is_some_and(|(a, b)| a != b)
    }

    /// The two are known to be on one switch.
    pub fn are_beside(&self, a: usize, b: usize) -> bool {
        self.switch(a).is_some() && self.switch(a) == self.switch(b)
    }

    /// Nothing but their own cables lies between the two. Traces alone cannot tell one switch from an overlay of many.
    pub fn share_no_link(&self, a: usize, b: usize) -> bool {
        self.are_beside(a, b) && self.switch(a).is_some_and(|switch| self.graph.switches[switch].id.is_some())
    }

    /// A leaf's uplinks as one link, where no single one can be named.
    pub fn uplinks(&self, leaf: usize) -> Vec<[End; 2]> {
        match self.tiers.exits(leaf) {
            [] => vec![[self.graph.whole(leaf), End::default()]],
            exits => exits.iter().map(|exit| self.graph.ends(*exit)).collect(),
        }
    }

    /// The rate that a leaf's NICs should run at.
    pub fn nic_gbps(&self) -> Vec<Option<f64>> {
        let mut rates = vec![None; self.graph.switches.len()];
        for (nic, end) in self.fleet.nics.iter().zip(&self.ports) {
            if let Some(end) = end {
                rates[end.switch] =
                    self.fleet.rails[nic.rail].rate_gbps.into_iter().chain(rates[end.switch]).reduce(f64::max);
            }
        }
        rates
    }
}
