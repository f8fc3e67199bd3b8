//! Where flows do not keep to their paths, a bad link shows only in what all of a leaf's uplinks carry together.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::evidence::{LinkLayer, Side, Stage};
use crate::cluster::judge::company::are_together;
use crate::cluster::judge::fault::{Fault, Faults, LinkDetail};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{GradedMeasurement, Symptom};
use crate::cluster::judge::thresholds::BEST_OF_A_RAIL;
use crate::cluster::verdict::Grade;
use crate::fabric::graph::LinkKind;
use crate::statistics::quantile;

/// The best that one direction of a leaf carried under its heaviest load.
#[derive(Clone, Debug)]
pub struct LeafLoad {
    pub leaf: usize,
    /// The end of the flows that its NICs were at.
    pub side: Side,
    pub flows: usize,
    pub gbps: f64,
    pub expected_gbps: f64,
    /// How often it had that load.
    pub rounds: usize,
    /// The leaves at the other ends.
    pub partners: BTreeSet<usize>,
    /// What its uplinks should carry is known, and not only what like leaves carry.
    pub has_capacity: bool,
}

/// By switch, how many NICs its uplinks can keep busy, if each of them is known. One of unknown rate counts as one.
pub fn capacity_in_nics(graded: &Graded) -> Vec<Option<f64>> {
    let (graph, tiers) = (graded.wiring.graph, &graded.wiring.tiers);
    let of_leaf = |(leaf, nic_gbps): (usize, Option<f64>)| {
        let links = tiers.exits(leaf).iter().map(|exit| &graph.links[exit.link()]);
        let each = links.map(|link| {
            (link.kind == LinkKind::Cable).then(|| link.gbps.zip(nic_gbps).map_or(1.0, |(own, nic)| own / nic))
        });
        each.sum::<Option<f64>>().filter(|sum| *sum > 0.0)
    };
    graded.wiring.nic_gbps().into_iter().enumerate().map(of_leaf).collect()
}

pub fn loads(graded: &Graded) -> Vec<LeafLoad> {
    let mut rounds: BTreeMap<_, Vec<&GradedMeasurement>> = BTreeMap::new();
    for measured in graded.on_links.iter().filter(|measured| measured.measurement.stage == Stage::Load) {
        for (side, leaf) in
            Side::BOTH.into_iter().filter_map(|side| Some((side, graded.wiring.leaf(measured.end(side))?)))
        {
            rounds.entry((leaf, side == Side::To, measured.measurement.round)).or_default().push(measured);
        }
    }
    let capacities = capacity_in_nics(graded);
    let mut best: BTreeMap<(usize, bool), LeafLoad> = BTreeMap::new();
    for ((leaf, receives, _), flows) in rounds {
        let Some(mut load) = load(graded, leaf, if receives { Side::To } else { Side::From }, &flows, capacities[leaf])
        else {
            continue;
        };
        match best.get_mut(&(leaf, receives)).filter(|known| known.flows >= load.flows) {
            Some(known) if known.flows > load.flows => {}
            Some(known) => {
                (known.gbps, known.rounds) = (known.gbps.max(load.gbps), known.rounds + 1);
                known.partners.append(&mut load.partners);
            }
            None => drop(best.insert((leaf, receives), load)),
        }
    }
    best.into_values().collect()
}

/// Uplinks that are full slow all their flows alike, so the partner leaf that did best tells what they can carry.
fn load(
    graded: &Graded,
    leaf: usize,
    side: Side,
    flows: &[&GradedMeasurement],
    capacity: Option<f64>,
) -> Option<LeafLoad> {
    // On InfiniBand a flow has one path, unless it was seen not to, and flows on unknown ones collide.
    let is_infiniband = graded.fleet.rails[graded.rail_of(flows[0].from)].link_layer == Some(LinkLayer::InfiniBand);
    let capacity = capacity.filter(|_| !is_infiniband || flows.iter().all(|measured| measured.path().is_some()));
    let mut by_partner: BTreeMap<usize, Vec<f64>> = BTreeMap::new();
    for measured in flows {
        let gbps = if measured.shows(Symptom::Dead) {
            0.0
        } else {
            measured.reading().gbps.filter(|_| !measured.is_void())?
        };
        by_partner.entry(graded.wiring.leaf(measured.end(side.other()))?).or_default().push(gbps);
    }
    let each = by_partner.values().map(|rates| rates.iter().sum::<f64>() / rates.len() as f64).reduce(f64::max)?;
    let (count, nic_gbps) = (flows.len() as f64, graded.wire[graded.rail_of(flows[0].end(side))].median_gbps?);
    are_together(flows).then(|| LeafLoad {
        leaf,
        side,
        flows: flows.len(),
        gbps: each * count,
        expected_gbps: nic_gbps * count.min(capacity.unwrap_or(count)),
        rounds: 1,
        partners: by_partner.into_keys().collect(),
        has_capacity: capacity.is_some(),
    })
}

/// Those that carry less than their like. One bad link of several costs a sum little, so the stricter limit holds.
pub fn short(graded: &Graded) -> Vec<LeafLoad> {
    let loads = loads(graded);
    let share = |load: &LeafLoad| load.gbps / load.expected_gbps;
    let kind = |load: &LeafLoad| (!load.has_capacity).then_some(load.flows);
    let usual_of = |of: Option<usize>| {
        let usual = quantile(loads.iter().filter(|load| kind(load) == of).map(share), BEST_OF_A_RAIL).unwrap_or(1.0);
        // No way of spreading flows fills every link to the brim.
        (of, usual.clamp(if of.is_none() { graded.limits.fail_percent / 100.0 } else { 0.0 }, 1.0))
    };
    let usual: BTreeMap<_, f64> = loads.iter().map(kind).collect::<BTreeSet<_>>().into_iter().map(usual_of).collect();
    let limit = graded.limits.fail_percent.max(graded.limits.warn_percent) / 100.0;
    let is_short = |load: &&LeafLoad| {
        share(load) < limit * usual[&kind(load)]
            || load.has_capacity && share(load) < graded.limits.fail_percent / 100.0
    };
    loads.iter().filter(is_short).cloned().collect()
}

pub fn carry_too_little<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let short: Vec<LeafLoad> = short(graded).into_iter().filter(|load| load.has_capacity).collect();
    let mut groups: BTreeMap<BTreeSet<usize>, Vec<LeafLoad>> = BTreeMap::new();
    for load in &short {
        // With one partner that is as short, it is either leaf's.
        let is_as_short = |other: &&usize| short.iter().any(|it| (it.leaf, it.side) == (**other, load.side.other()));
        let partner = load.partners.first().filter(is_as_short).filter(|_| load.partners.len() == 1);
        groups.entry(partner.into_iter().copied().chain([load.leaf]).collect()).or_default().push(load.clone());
    }
    let fault = |(leaves, loads): (BTreeSet<usize>, Vec<LeafLoad>)| {
        let is_confirmed = loads.iter().any(|load| load.rounds > 1);
        let mut seen = std::collections::HashSet::new();
        let exits =
            leaves.iter().flat_map(|leaf| graded.wiring.tiers.exits(*leaf)).filter(|exit| seen.insert(exit.link()));
        let links = exits.map(|exit| graded.wiring.graph.ends(*exit)).collect();
        let fault = Fault::of_links(links, Grade::Fail, LinkDetail::LeafCarriesLess(loads));
        if is_confirmed { fault } else { fault.unconfirmed() }
    };
    groups.into_iter().map(fault).collect()
}
