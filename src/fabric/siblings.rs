//! What needs no flow to show it: a link that trained lower than those beside it, and one that is not there.

use std::collections::{BTreeMap, BTreeSet};

use super::graph::{Crossing, Graph, LinkEnd, LinkKind};
use super::tiers::Tiers;
use crate::machine::ceiling::best_of_like;
use crate::statistics::commonest;

/// Where a switch's links have had this many traces each, one more link would have been missed 6 times in a million.
pub const TRACES_TO_MISS_NONE: u32 = 12;

pub struct LowLink {
    pub link: usize,
    pub gbps: f64,
    pub usual_gbps: f64,
}

/// A switch with fewer uplinks than its siblings.
pub struct Gap {
    pub switch: usize,
    pub uplinks: usize,
    pub usual: usize,
    /// The cables that it lacks, as far as its siblings' cabling tells.
    pub missing: Vec<[LinkEnd; 2]>,
    /// It has a half, a third or the like, as a switch that was built with fewer would.
    pub is_even: bool,
}

/// `nic_gbps` gives the rate of a leaf's NICs.
pub fn low_links(graph: &Graph, tiers: &Tiers, nic_gbps: impl Fn(usize) -> Option<f64>) -> Vec<LowLink> {
    let rate = |exit: &Crossing| graph.links[exit.link()].gbps;
    let best = |exits: &[Crossing]| exits.iter().filter_map(rate).reduce(f64::max);
    let low = |exit: Crossing| {
        let (lower, upper, gbps) = (graph.near(exit).switch, graph.far(exit).switch, rate(&exit)?);
        let (beside_below, beside_above) = (best(tiers.exits(lower))?, best(&tiers.down[upper]));
        // A switch of an older generation is slower on all its links. As a leaf, it also has slower NICs.
        let is_an_older_upper = tiers.down[upper].len() > 1 && beside_above == Some(gbps);
        let usual_gbps = match beside_above.filter(|above| *above > gbps) {
            _ if beside_below > gbps && !is_an_older_upper => beside_below,
            Some(above) if beside_below == gbps => {
                let below = nic_gbps(lower).or_else(|| best_of_like(tiers.down[lower].iter().filter_map(rate)))?;
                let carried = gbps * tiers.exits(lower).len() as f64;
                let is_split = tiers.down[upper].iter().any(|down| {
                    let sibling = tiers.exits(graph.far(*down).switch);
                    rate(down) == Some(above) && sibling.iter().filter_map(rate).sum::<f64>() <= carried
                });
                (below > gbps && !is_split).then_some(above)?
            }
            _ => return None,
        };
        Some(LowLink { link: exit.link(), gbps, usual_gbps })
    };
    tiers.links_in_use(graph).filter_map(low).collect()
}

pub fn gaps(graph: &Graph, tiers: &Tiers) -> Vec<Gap> {
    (0..graph.switches.len()).filter(|switch| tiers.is_in_use[*switch]).filter_map(|it| gap(graph, tiers, it)).collect()
}

fn far_switches<'g>(graph: &'g Graph, exits: &'g [Crossing]) -> impl Iterator<Item = usize> + 'g {
    exits.iter().map(|exit| graph.far(*exit).switch)
}

/// The switches that share a neighbour with `switch`, by the links that `there` and `back` list. It is among them.
fn siblings(graph: &Graph, switch: usize, there: &[Vec<Crossing>], back: &[Vec<Crossing>]) -> Vec<usize> {
    let neighbours: BTreeSet<usize> = far_switches(graph, &there[switch]).collect();
    let mut siblings: Vec<usize> = neighbours.iter().flat_map(|other| far_switches(graph, &back[*other])).collect();
    siblings.sort_unstable();
    siblings.dedup();
    siblings
}

/// Whether an uplink that the graph lacks would have been seen.
fn are_all_known(graph: &Graph, uplinks: &[Crossing]) -> bool {
    let links = || uplinks.iter().map(|exit| &graph.links[exit.link()]);
    let traces: Option<u32> = links().map(|link| link.traces.map(|[a, b]| a.saturating_add(b).min(1 << 16))).sum();
    links().all(|link| link.kind == LinkKind::Cable)
        && traces.is_none_or(|traces| traces as usize >= TRACES_TO_MISS_NONE as usize * uplinks.len())
}

fn gap(graph: &Graph, tiers: &Tiers, switch: usize) -> Option<Gap> {
    let uplinks = tiers.up[switch].len();
    let all = siblings(graph, switch, &tiers.up, &tiers.down);
    // Leaves of storage or of management are cabled in their own way.
    let peers = || all.iter().copied().filter(|other| tiers.is_in_use[*other]);
    let usual = commonest(peers().map(|other| tiers.up[other].len()))?;
    if uplinks >= usual || !are_all_known(graph, &tiers.up[switch]) {
        return None;
    }
    let whole: Vec<usize> = peers().filter(|other| tiers.up[*other].len() == usual).collect();
    let gbps = |switch: usize| tiers.up[switch].iter().map(|exit| graph.links[exit.link()].gbps).sum::<Option<f64>>();
    let load =
        |switch: usize| graph.switches[switch].host_ports.unwrap_or(tiers.nics[switch]) + tiers.down[switch].len();
    let usual_load = commonest(whole.iter().map(|other| load(*other)))?;
    let cables_to =
        |switch: usize, upper: usize| far_switches(graph, &tiers.up[switch]).filter(|it| *it == upper).count();
    let uppers: BTreeSet<usize> = whole.iter().flat_map(|other| far_switches(graph, &tiers.up[*other])).collect();
    let counts: BTreeSet<usize> = uppers.iter().map(|upper| cables_to(switch, *upper)).collect();
    let is_in_proportion = usual.is_multiple_of(uplinks) && load(switch) * usual <= usual_load * uplinks;
    let has_faster_links = gbps(switch).is_some() && gbps(switch) >= gbps(whole[0]);
    if is_in_proportion && counts.last()? - counts.first()? <= 1 || has_faster_links {
        return None;
    }
    let lacking = uppers.iter().flat_map(|&upper| {
        let due = commonest(whole.iter().map(|other| cables_to(*other, upper))).unwrap_or(0);
        let count = due.saturating_sub(cables_to(switch, upper));
        let to_it = |other: &usize| tiers.up[*other].iter().filter(move |exit| graph.far(**exit).switch == upper);
        let own_ports = unused_ports(graph, &tiers.up[switch], whole.iter().flat_map(to_it), count);
        let others = siblings(graph, upper, &tiers.down, &tiers.up);
        let to_this = |other: &usize| tiers.down[*other].iter().filter(|exit| graph.far(**exit).switch == switch);
        let upper_ports = unused_ports(graph, &tiers.down[upper], others.iter().flat_map(to_this), count);
        let end = |switch, port| LinkEnd { switch, port, address: None };
        own_ports.into_iter().zip(upper_ports).map(move |(own, far)| [end(switch, own), end(upper, far)])
    });
    Some(Gap { switch, uplinks, usual, missing: lacking.collect(), is_even: counts.len() == 1 })
}

/// The ports that the `like` links start at and that `own` do not, if there are just `count` of them.
fn unused_ports<'c>(
    graph: &Graph,
    own: &[Crossing],
    like: impl Iterator<Item = &'c Crossing>,
    count: usize,
) -> Vec<Option<String>> {
    let mut ports: BTreeSet<&String> = like.filter_map(|exit| graph.near(*exit).port.as_ref()).collect();
    ports.retain(|port| !own.iter().any(|exit| graph.near(*exit).port.as_ref() == Some(*port)));
    if ports.len() == count { ports.into_iter().cloned().map(Some).collect() } else { vec![None; count] }
}

/// By tier, how many times more its switches can take in from below than they can send up, where that is more than once.
/// A link of unknown rate counts as this `share` of a NIC.
pub fn oversubscription(graph: &Graph, tiers: &Tiers, nic_gbps: f64, share: f64) -> BTreeMap<usize, f64> {
    let sum = |exits: &[Crossing]| -> f64 {
        let links = exits.iter().map(|exit| &graph.links[exit.link()]);
        let each = links.clone().filter_map(|link| link.gbps).reduce(f64::max).unwrap_or(nic_gbps * share);
        links.map(|link| if link.kind == LinkKind::HalfCable { each / 2.0 } else { each }).sum()
    };
    let mut ratios: BTreeMap<usize, Vec<u64>> = BTreeMap::new();
    for switch in (0..graph.switches.len()).filter(|switch| tiers.is_in_use[*switch]) {
        let tier = tiers.tier[switch];
        let exits = if tier == 0 { tiers.exits(switch) } else { &tiers.up[switch] };
        if !exits.is_empty() && exits.iter().all(|exit| graph.kind(*exit).is_one_wire()) {
            let nics = graph.switches[switch].host_ports.unwrap_or(tiers.nics[switch]);
            let below = if tier == 0 { nics as f64 * nic_gbps } else { sum(&tiers.down[switch]) };
            ratios.entry(tier).or_default().push((100.0 * below / sum(exits)).round() as u64);
        }
    }
    // Of two that are as common, the lower is the design and the higher has lost a link.
    let usual = |ratios: Vec<u64>| commonest(ratios.into_iter().map(std::cmp::Reverse)).map(|it| it.0 as f64 / 100.0);
    ratios.into_iter().filter_map(|(tier, ratios)| Some((tier, usual(ratios).filter(|ratio| *ratio > 1.0)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::super::testing::leaves_and_spines;
    use super::*;

    fn low(slow: &[usize], nic_gbps: f64) -> Vec<usize> {
        let mut graph = leaves_and_spines(3, 2, 1);
        slow.iter().for_each(|link| graph.links[*link].gbps = Some(50.0));
        let nic_gbps = |leaf| Some(if leaf == 0 { nic_gbps } else { 100.0 });
        low_links(&graph, &Tiers::of(&graph, 0..3), nic_gbps).iter().map(|low| low.link).collect()
    }

    #[test]
    fn a_low_link_is_named_and_an_older_switch_is_not() {
        assert_eq!(low(&[3], 100.0), [3]);
        assert_eq!(low(&[0, 1], 100.0), [0, 1]);
        assert_eq!(low(&[0, 1], 50.0), [0; 0]);
        assert_eq!(low(&[0, 2, 4], 100.0), [0; 0]);
        assert_eq!(low(&[0, 1, 2, 3, 4, 5], 100.0), [0; 0]);
    }

    fn gaps_without(links: &[usize], hosts: usize) -> Vec<(Vec<String>, bool)> {
        let mut graph = leaves_and_spines(3, 2, 2);
        links.iter().rev().for_each(|link| drop(graph.links.remove(*link)));
        graph.switches[1].host_ports = Some(hosts);
        let cable = |[a, b]: &[LinkEnd; 2]| format!("{} to {}", graph.end(a), graph.end(b));
        let gaps = gaps(&graph, &Tiers::of(&graph, 0..3));
        gaps.iter().map(|gap| (gap.missing.iter().map(cable).collect(), gap.is_even)).collect()
    }

    #[test]
    fn a_missing_uplink_is_named_by_its_ports_and_a_half_built_leaf_is_not() {
        assert_eq!(gaps_without(&[6], 4), [(vec!["leaf1 port 7 to spine1 port 3".to_owned()], false)]);
        assert_eq!(gaps_without(&[6], 3).len(), 1);
        assert_eq!(gaps_without(&[5, 7], 2), []);
        assert!(gaps_without(&[5, 7], 4)[0].1);
    }

    #[test]
    fn a_link_that_few_traces_could_have_missed_is_not_missing() {
        for (traces, count) in [(3, 0), (6, 1)] {
            let mut graph = leaves_and_spines(3, 2, 2);
            graph.links.remove(6);
            graph.links.iter_mut().for_each(|link| link.traces = Some([traces; 2]));
            assert_eq!(gaps(&graph, &Tiers::of(&graph, 0..3)).len(), count);
        }
    }

    #[test]
    fn four_nics_on_two_uplinks_are_two_to_one() {
        for (cables, ratios) in [(1, vec![(0, 2.0)]), (2, vec![])] {
            let graph = leaves_and_spines(3, 2, cables);
            assert_eq!(Vec::from_iter(oversubscription(&graph, &Tiers::of(&graph, 0..3), 100.0, 1.0)), ratios);
        }
    }
}
