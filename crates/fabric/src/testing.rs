//! Small graphs for the tests of this folder.

use super::graph::{Graph, Link, LinkEnd, LinkKind, Switch};

/// The leaves come first, each with four hosts on ports 1 to 4. Links are in the order of their leaves, then their
/// spines.
pub fn leaves_and_spines(leaves: usize, spines: usize, cables: usize) -> Graph {
    let switch = |name: String, hosts| Switch { name: Some(name), host_ports: Some(hosts), ..Switch::default() };
    let mut graph = Graph::default();
    graph.switches.extend((0..leaves).map(|leaf| switch(format!("leaf{leaf}"), 4)));
    graph.switches.extend((0..spines).map(|spine| switch(format!("spine{spine}"), 0)));
    let end = |switch, port: usize| LinkEnd { switch, port: Some(port.to_string()), ..LinkEnd::default() };
    for leaf in 0..leaves {
        for uplink in 0..spines * cables {
            let ends = [end(leaf, 5 + uplink), end(leaves + uplink / cables, 1 + leaf * cables + uplink % cables)];
            graph.add_link(Link { ends, kind: LinkKind::Cable, gbps: Some(100.0), traces: None });
        }
    }
    graph
}
