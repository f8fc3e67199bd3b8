//! Links that are slower than the NICs by design, and so hold back every flow that crosses them.

use std::collections::{BTreeMap, BTreeSet};

use super::graded::Graded;
use super::measurement::GradedMeasurement;
use super::thresholds::{BEST_OF_A_RAIL, LIKE_ITS_RAIL, LINKS_OF_A_DESIGN};
use crate::cluster::evidence::Stage;
use crate::statistics::quantile;

/// Ports come in rates that double.
const SHARES: [f64; 3] = [0.5, 0.25, 0.125];

/// By rail and by the number of links on a path, the share of a NIC's rate that such paths carry. Ethernet's switches
/// do not tell their rates, so it is taken from the flows.
#[derive(Default)]
pub struct ThinLinks(pub BTreeMap<(usize, usize), f64>);

impl ThinLinks {
    pub fn of(graded: &Graded) -> Self {
        let graph = graded.wiring.graph;
        let mut kinds: BTreeMap<(usize, usize), (Vec<f64>, BTreeSet<usize>)> = BTreeMap::new();
        for measured in graded.on_links.iter().filter(|measured| measured.measurement.stage == Stage::Links) {
            let rail = graded.rail_of(measured.from);
            let figures = measured.reading().gbps.zip(graded.wire[rail].median_gbps);
            if let Some((path, (gbps, usual))) = measured.path().zip(figures)
                && path.round_trip().all(|crossing| graph.links[crossing.link()].gbps.is_none())
            {
                let (shares, links) = kinds.entry((rail, path.forth.len())).or_default();
                shares.push(gbps / usual);
                links.extend(path.forth.iter().map(|crossing| crossing.link()));
            }
        }
        let designed = |(kind, (shares, links)): (_, (Vec<f64>, BTreeSet<usize>))| {
            let is_near = |share: f64, design: f64| share > design * LIKE_ITS_RAIL && share * LIKE_ITS_RAIL < design;
            let best = shares.iter().copied().reduce(f64::max)?;
            let usual = quantile(shares, BEST_OF_A_RAIL)?;
            // One flow that is much faster shows that the links are not built so.
            let design = SHARES.into_iter().find(|design| is_near(usual, *design) && best < 1.5 * design)?;
            (links.len() >= LINKS_OF_A_DESIGN).then_some((kind, design))
        };
        Self(kinds.into_iter().filter_map(designed).collect())
    }

    /// The share of its NICs' rate that the flow's path can carry.
    pub fn share(&self, graded: &Graded, measured: &GradedMeasurement) -> f64 {
        let Some(path) = measured.path() else { return 1.0 };
        let rail = graded.rail_of(measured.from);
        let rates =
            path.loaded(graded.evidence.settings.payload()).filter_map(|it| graded.wiring.graph.links[it.link()].gbps);
        let told = rates.reduce(f64::min).zip(graded.fleet.rails[rail].rate_gbps).map(|(link, nic)| link / nic);
        told.or(self.0.get(&(rail, path.forth.len())).copied()).unwrap_or(1.0).min(1.0)
    }
}
