//! Whether flows keep to the paths that tables and traces give. If they do, those that share a link slow each other.

use std::collections::BTreeMap;

use super::graded::Graded;
use super::measurement::GradedMeasurement;
use super::thresholds::{CLEARLY_BETTER, is_most};
use crate::cluster::evidence::Stage;
use crate::cluster::verdict::Paths;

pub fn paths(graded: &Graded) -> Paths {
    let mut samples: BTreeMap<_, Vec<&GradedMeasurement>> = BTreeMap::new();
    for measured in graded.on_links.iter().filter(|measured| measured.measurement.stage == Stage::Sharing) {
        for crossing in measured.path().into_iter().flat_map(|path| path.loaded(graded.evidence.settings.payload())) {
            samples.entry((measured.measurement.round, crossing)).or_default().push(measured);
        }
    }
    let of_sample = |((_, crossing), flows): (&(_, crate::fabric::graph::Crossing), &Vec<&GradedMeasurement>)| {
        if flows.len() < 2 || !super::company::are_together(flows) {
            return None;
        }
        let rail = graded.rail_of(flows[0].from);
        let nics: f64 =
            flows.iter().map(|it| Some(it.reading().gbps? / graded.wire[rail].median_gbps?)).sum::<Option<f64>>()?;
        let link = graded.wiring.graph.links[crossing.link()].gbps.zip(graded.fleet.rails[rail].rate_gbps);
        Some(match link {
            Some((link, nic)) if nics > CLEARLY_BETTER * link / nic => Paths::Spread,
            Some(_) if nics * CLEARLY_BETTER < flows.len() as f64 => Paths::Fixed,
            // Flows that are spread slow each other a little too, if one of their links is bad.
            None if nics < CLEARLY_BETTER * (flows.len() / 2) as f64 => Paths::Fixed,
            _ => Paths::Unknown,
        })
    };
    let found: Vec<Paths> = samples.iter().filter_map(of_sample).collect();
    match is_most(found.iter().filter(|it| **it == Paths::Fixed).count(), found.len()) {
        _ if found.contains(&Paths::Spread) => Paths::Spread,
        true => Paths::Fixed,
        false => Paths::Unknown,
    }
}
