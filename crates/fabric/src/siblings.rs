//! Faults that the topology shows without any traffic: links that trained slower than their peers, and missing links.

use std::collections::{BTreeMap, BTreeSet};

use base::statistics::commonest;

use super::graph::{Crossing, Graph, LinkEnd, LinkKind};
use super::tiers::Tiers;

/// With this many traces per uplink of a switch, the chance of having missed a further uplink is 6 in a million.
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
    /// The missing cables, as inferred from its siblings' cabling.
    pub missing: Vec<[LinkEnd; 2]>,
}

/// Finds links that trained slower than their peers. Peers are links of the same tier that serve NICs of the same rate.
/// `nic_gbps` gives that rate for a leaf.
pub fn low_links(graph: &Graph, tiers: &Tiers, nic_gbps: impl Fn(usize) -> Option<f64>) -> Vec<LowLink> {
    let rate = |exit: &Crossing| graph.links[exit.link()].gbps;
    let is_own = |exit: &&Crossing| !is_a_side_switch(graph, tiers, graph.far(**exit).switch);
    let uplinks = |switch: usize| tiers.exits(switch).iter().filter(is_own);
    let mut served = Vec::from_iter((0..graph.switches.len()).map(|switch| nic_gbps(switch).unwrap_or(0.0) as u64));
    let mut upwards = Vec::from_iter((0..graph.switches.len()).filter(|switch| tiers.is_in_use[*switch]));
    upwards.sort_by_key(|switch| tiers.tier[*switch]);
    // For each tier and NIC rate: the best link rate, and the highest uplink capacity of a switch that has such a link.
    let mut best: BTreeMap<(usize, u64), (f64, f64)> = BTreeMap::new();
    for &switch in &upwards {
        served[switch] =
            far_switches(graph, &tiers.down[switch]).map(|lower| served[lower]).fold(served[switch], u64::max);
        let Some(gbps) = uplinks(switch).filter_map(rate).reduce(f64::max) else { continue };
        let built = gbps * uplinks(switch).count() as f64;
        let known = best.entry((tiers.tier[switch], served[switch])).or_insert((gbps, built));
        *known = if (gbps, built) > *known { (gbps, built) } else { *known };
    }
    let of_switch = |&switch: &usize| {
        // A link between two leaves is an exit of both, so count it only from its first end.
        let exits = || uplinks(switch).filter(move |exit| !tiers.up[switch].is_empty() || exit.start() == 0);
        let (best_gbps, built) = best.get(&(tiers.tier[switch], served[switch])).copied().unwrap_or_default();
        let own_gbps = exits().filter_map(rate).fold(0.0, f64::max);
        // A switch may have twice the links at half the rate, by splitting its ports.
        let usual_gbps = if own_gbps * uplinks(switch).count() as f64 >= built { own_gbps } else { best_gbps };
        let low = move |exit: &Crossing| {
            Some(LowLink { link: exit.link(), gbps: rate(exit).filter(|gbps| *gbps < usual_gbps)?, usual_gbps })
        };
        Vec::from_iter(exits().filter_map(low))
    };
    upwards.iter().flat_map(of_switch).collect()
}

/// Whether the switch is off the paths between tested NICs, like a storage switch or a leaf whose hosts are down.
fn is_a_side_switch(graph: &Graph, tiers: &Tiers, switch: usize) -> bool {
    !tiers.is_in_use[switch] && (tiers.tier[switch] > 1 || graph.switches[switch].host_ports > Some(0))
}

pub fn gaps(graph: &Graph, tiers: &Tiers) -> Vec<Gap> {
    let uppers = |exits: &Vec<Crossing>| {
        let mut uppers = Vec::from_iter(far_switches(graph, exits));
        uppers.sort_unstable();
        uppers
    };
    let cabling = Vec::from_iter(tiers.up.iter().map(uppers));
    let in_use = (0..graph.switches.len()).filter(|switch| tiers.is_in_use[*switch]);
    in_use.filter_map(|switch| gap(graph, tiers, &cabling, switch)).collect()
}

fn far_switches<'g>(graph: &'g Graph, exits: &'g [Crossing]) -> impl Iterator<Item = usize> + 'g {
    exits.iter().map(|exit| graph.far(*exit).switch)
}

/// The switches that share one of a switch's `neighbours`, including itself. `back` lists the links from those.
fn siblings(graph: &Graph, neighbours: impl Iterator<Item = usize>, back: &[Vec<Crossing>]) -> Vec<usize> {
    let neighbours: BTreeSet<usize> = neighbours.collect();
    let mut siblings: Vec<usize> = neighbours.iter().flat_map(|other| far_switches(graph, &back[*other])).collect();
    siblings.sort_unstable();
    siblings.dedup();
    siblings
}

/// Whether discovery was thorough enough that any further uplink would have been found.
pub fn are_all_known(graph: &Graph, uplinks: &[Crossing]) -> bool {
    let links = || uplinks.iter().map(|exit| &graph.links[exit.link()]);
    let traces: Option<u32> = links().map(|link| link.traces.map(|[a, b]| a.saturating_add(b).min(1 << 16))).sum();
    links().all(|link| link.kind == LinkKind::Cable)
        && traces.is_none_or(|traces| traces as usize >= TRACES_TO_MISS_NONE as usize * uplinks.len())
}

/// Compares a switch with its best-cabled siblings, not with the majority, since most of them may lack a cable.
/// `cabling` lists, for each switch, the switch at the far end of each uplink, sorted.
fn gap(graph: &Graph, tiers: &Tiers, cabling: &[Vec<usize>], switch: usize) -> Option<Gap> {
    let cables_to = |switch: usize, upper: usize| cabling[switch].iter().filter(|it| **it == upper).count();
    let load =
        |switch: usize| graph.switches[switch].host_ports.unwrap_or(tiers.nics[switch]) + tiers.down[switch].len();
    // A leaf without hosts seems to lie above all the spines of its pod, and does not make them siblings.
    let above = far_switches(graph, &tiers.up[switch]).filter(|upper| !is_a_side_switch(graph, tiers, *upper));
    // Storage and management leaves are cabled differently, so compare only with switches that are in use.
    let peers = Vec::from_iter(siblings(graph, above, &tiers.down).into_iter().filter(|it| tiers.is_in_use[*it]));
    let most = peers.iter().map(|other| tiers.up[*other].len()).max()?;
    if peers.iter().all(|other| cabling[*other] == cabling[switch]) || !are_all_known(graph, &tiers.up[switch]) {
        return None;
    }
    let is_a_spine = |upper: &usize| {
        let having = Vec::from_iter(peers.iter().filter(|other| cables_to(**other, *upper) > 0));
        let is_needed = having.iter().all(|other| tiers.up[**other].len() <= load(**other));
        let signs = [2 * having.len() > peers.len(), is_needed, graph.switches[*upper].host_ports.unwrap_or(0) == 0];
        let is_common = signs.into_iter().filter(|sign| *sign).count() >= 2;
        !is_a_side_switch(graph, tiers, *upper) && (is_common || cables_to(switch, *upper) > 0)
    };
    let uppers = BTreeSet::from_iter(peers.iter().flat_map(|other| far_switches(graph, &tiers.up[*other])));
    let uppers = Vec::from_iter(uppers.into_iter().filter(is_a_spine));
    let uplinks_of = |switch: usize| uppers.iter().map(|upper| cables_to(switch, *upper)).sum::<usize>();
    let best_gbps =
        |switch: usize| tiers.up[switch].iter().filter_map(|exit| graph.links[exit.link()].gbps).fold(0.0, f64::max);
    let uplinks = uplinks_of(switch);
    // A switch may have been built with fewer cables for fewer hosts, or with fewer and faster ones.
    let is_a_model = |other: &&usize| {
        let (its, counts) = (uplinks_of(**other), BTreeSet::from_iter(uppers.iter().map(|it| cables_to(switch, *it))));
        let is_even = counts.last().zip(counts.first()).is_some_and(|(most, fewest)| most - fewest <= 1);
        let is_in_proportion =
            its > uplinks && its.is_multiple_of(uplinks.max(1)) && load(switch) * its <= load(**other) * uplinks;
        let is_faster = best_gbps(switch) > best_gbps(**other)
            && best_gbps(switch) * uplinks as f64 >= best_gbps(**other) * its as f64;
        !(is_in_proportion && is_even || is_faster)
    };
    let whole = Vec::from_iter(peers.iter().filter(is_a_model).copied());
    let due = |upper: usize| whole.iter().map(|other| cables_to(*other, upper)).max().unwrap_or(0);
    let usual = uppers.iter().map(|upper| due(*upper)).sum::<usize>();
    // If uplinks do not divide evenly among the spines, each leaf may spread them differently.
    if usual > load(switch).max(most) && whole.iter().all(|other| uplinks_of(*other) <= uplinks) || usual <= uplinks {
        return None;
    }
    let lacking = uppers.iter().flat_map(|&upper| {
        let due = due(upper);
        let count = due.saturating_sub(cables_to(switch, upper));
        let to_it = |other: &usize| tiers.up[*other].iter().filter(move |exit| graph.far(**exit).switch == upper);
        let own_ports = unused_ports(graph, &tiers.up[switch], whole.iter().flat_map(to_it), count);
        let others = siblings(graph, far_switches(graph, &tiers.down[upper]), &tiers.up);
        let to_this = |other: &usize| tiers.down[*other].iter().filter(|exit| graph.far(**exit).switch == switch);
        let upper_ports = unused_ports(graph, &tiers.down[upper], others.iter().flat_map(to_this), count);
        let end =
            |switch, like: Option<&LinkEnd>| LinkEnd { switch, address: None, ..like.cloned().unwrap_or_default() };
        own_ports.into_iter().zip(upper_ports).map(move |(own, far)| [end(switch, own), end(upper, far)])
    });
    Some(Gap { switch, uplinks, usual, missing: lacking.collect() })
}

/// The ports that the `like` links start at and the `own` links do not. If there are not exactly `count` of them, the
/// ports are unknown and all are `None`.
fn unused_ports<'g, 'c>(
    graph: &'g Graph,
    own: &[Crossing],
    like: impl Iterator<Item = &'c Crossing>,
    count: usize,
) -> Vec<Option<&'g LinkEnd>> {
    let mut ports =
        BTreeMap::from_iter(like.map(|exit| graph.near(*exit)).filter_map(|end| Some((end.port.as_ref()?, end))));
    ports.retain(|port, _| !own.iter().any(|exit| graph.near(*exit).port.as_ref() == Some(*port)));
    if ports.len() == count { ports.into_values().map(Some).collect() } else { vec![None; count] }
}

/// The oversubscription ratio (downlink to uplink capacity) of each tier where it exceeds 1. `nic_gbps` gives the rate
/// of a leaf's NICs. For a tier whose link rates are unknown, `share` gives that rate as a multiple of a NIC's.
pub fn oversubscription(
    graph: &Graph,
    tiers: &Tiers,
    nic_gbps: impl Fn(usize) -> Option<f64>,
    share: impl Fn(usize) -> Option<f64>,
) -> BTreeMap<usize, f64> {
    let fastest = (0..graph.switches.len()).filter_map(&nic_gbps).reduce(f64::max);
    // Count every link at the best rate among them. A link that trained slower is reported separately.
    let sum = |exits: &[Crossing], tier: usize, nic_gbps: Option<f64>| {
        let links = exits.iter().map(|exit| &graph.links[exit.link()]);
        let each = links
            .clone()
            .filter_map(|link| link.gbps)
            .reduce(f64::max)
            .or(share(tier).zip(nic_gbps).map(|(a, b)| a * b))?;
        let cables = links
            .map(|link| link.kind.is_one_wire().then_some(if link.kind == LinkKind::HalfCable { 0.5 } else { 1.0 }));
        Some(each * cables.sum::<Option<f64>>()?).filter(|gbps| *gbps > 0.0)
    };
    let mut ratios: BTreeMap<usize, Vec<u64>> = BTreeMap::new();
    for switch in (0..graph.switches.len()).filter(|switch| tiers.is_in_use[*switch]) {
        let (tier, own) = (tiers.tier[switch], nic_gbps(switch).or(fastest));
        let exits = if tier == 0 { tiers.exits(switch) } else { &tiers.up[switch] }.iter().copied();
        let exits = &Vec::from_iter(exits.filter(|exit| !is_a_side_switch(graph, tiers, graph.far(*exit).switch)));
        let nics = graph.switches[switch].host_ports.unwrap_or(tiers.nics[switch]);
        // A switch without tested hosts may be one of storage, whose cables are no part of the fabric's design.
        let down = tiers.down[switch].iter().copied().filter(|exit| tiers.is_in_use[graph.far(*exit).switch]);
        let below =
            if tier == 0 { own.map(|gbps| nics as f64 * gbps) } else { sum(&Vec::from_iter(down), tier - 1, own) };
        if let Some((below, above)) = below.zip(sum(exits, tier, own))
            && exits.iter().any(|exit| tiers.is_in_use[graph.far(*exit).switch])
        {
            ratios.entry(tier).or_default().push((100.0 * below / above).round() as u64);
        }
    }
    // If two ratios are equally common, take the lower as the design. The higher comes from a lost link.
    let typical = |ratios: Vec<u64>| commonest(ratios.into_iter().map(std::cmp::Reverse)).map(|it| it.0 as f64 / 100.0);
    ratios
        .into_iter()
        .filter_map(|(tier, ratios)| Some((tier, typical(ratios).filter(|ratio| *ratio > 1.0)?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::super::graph::{Link, Switch};
    use super::super::testing::leaves_and_spines;
    use super::*;

    fn low(slow: &[usize], nic_gbps: f64) -> Vec<usize> {
        let mut graph = leaves_and_spines(3, 2, 1);
        slow.iter().for_each(|link| graph.links[*link].gbps = Some(50.0));
        let nic_gbps = |leaf| Some(if leaf == 0 { nic_gbps } else { 100.0 });
        low_links(&graph, &Tiers::of(&graph, 0..3), nic_gbps).iter().map(|low| low.link).collect()
    }

    #[test]
    fn a_low_link_or_spine_is_named_and_an_older_leaf_is_not() {
        assert_eq!(low(&[3], 100.0), [3]);
        assert_eq!(low(&[0, 1], 100.0), [0, 1]);
        assert_eq!(low(&[0, 1], 50.0), [0; 0]);
        assert_eq!(low(&[0, 2, 4], 100.0), [0, 2, 4]);
        assert_eq!(low(&[0, 1, 2, 3, 4, 5], 100.0), [0; 0]);
    }

    fn gaps_without(links: &[usize], hosts: usize) -> Vec<Vec<String>> {
        let mut graph = leaves_and_spines(3, 2, 2);
        links.iter().rev().for_each(|link| drop(graph.links.remove(*link)));
        graph.switches[1].host_ports = Some(hosts);
        let cable = |[a, b]: &[LinkEnd; 2]| format!("{} to {}", graph.end(a), graph.end(b));
        let gaps = gaps(&graph, &Tiers::of(&graph, 0..3));
        gaps.iter().map(|gap| gap.missing.iter().map(cable).collect()).collect()
    }

    #[test]
    fn a_missing_uplink_is_named_by_its_ports_and_a_half_built_leaf_is_not() {
        assert_eq!(gaps_without(&[6], 4), [["leaf1 port 7 to spine1 port 3"]]);
        assert_eq!(gaps_without(&[6], 3).len(), 1);
        assert_eq!(gaps_without(&[5, 7], 2).len(), 0);
        assert_eq!(gaps_without(&[5, 7], 4)[0].len(), 2);
    }

    #[test]
    fn cables_are_missed_though_most_leaves_or_all_lack_one() {
        assert_eq!(gaps_without(&[0, 6], 4).len(), 2);
        assert_eq!(gaps_without(&[0, 6, 11], 4).len(), 3);
    }

    #[test]
    fn no_cable_is_missing_to_a_storage_switch_or_to_a_leaf_without_hosts() {
        for (hosts, leaves) in [(6, &[0, 1, 2][..]), (1, &[0, 1]), (0, &[0])] {
            let mut graph = leaves_and_spines(4, 2, 2);
            let side = graph.add_switch(Switch { host_ports: Some(hosts), ..Switch::default() });
            for &leaf in leaves {
                let ends = [leaf, side].map(LinkEnd::at);
                graph.add_link(Link { ends, gbps: Some(25.0).filter(|_| hosts == 6), ..graph.links[0].clone() });
            }
            graph.switches[3].host_ports = Some(0);
            for tested in [0..4, 0..3] {
                let tiers = Tiers::of(&graph, tested);
                assert_eq!((gaps(&graph, &tiers).len(), low_links(&graph, &tiers, |_| None).len()), (0, 0), "{hosts}");
            }
        }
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
            assert_eq!(
                Vec::from_iter(oversubscription(&graph, &Tiers::of(&graph, 0..3), |_| Some(100.0), |_| None)),
                ratios
            );
        }
    }
}
