//! Choosing flows so that no two of a round share a NIC or a link.

use std::collections::HashSet;

use super::elimination::Elimination;
use super::graph::{Crossing, Graph, LinkKind, Path, Payload};
use super::routes::Route;
use super::tiers::Tiers;

/// A link is blamed once this many flows have failed on it.
pub const FLOWS_TO_BLAME: usize = 3;
/// A link that so many flows have left in doubt cannot be told from its neighbours.
const MOST_TRIES: u32 = 5;
/// Flows with different labels miss one of two parallel cables once in 64 times, each way.
const TRIES_OF_A_BUNDLE: u32 = 6;
/// So many flows overfill a link that is twice as fast as their NICs.
const SHARING_FLOWS: usize = 4;
const SHARING_SAMPLES: usize = 4;

pub struct Placer<'r> {
    graph: &'r Graph,
    routes: &'r [Route],
    payload: Payload,
    /// By crossing, the routes that load it.
    over: Vec<Vec<u32>>,
    /// Every crossing, those with the fewest routes first.
    order: Vec<Crossing>,
    is_used: Vec<bool>,
}

/// The NICs and links that the flows of one round hold.
#[derive(Default)]
pub struct Occupancy {
    nics: HashSet<usize>,
    crossings: HashSet<Crossing>,
}

impl Occupancy {
    pub fn has_room(&self, ends: [usize; 2], mut loaded: impl Iterator<Item = Crossing>) -> bool {
        !ends.iter().any(|nic| self.nics.contains(nic)) && !loaded.any(|crossing| self.crossings.contains(&crossing))
    }

    pub fn take(&mut self, ends: [usize; 2], loaded: impl Iterator<Item = Crossing>) {
        self.nics.extend(ends);
        self.crossings.extend(loaded);
    }
}

/// How many crossings of `path` could spoil a flow, apart from the link that it is `meant` to test.
pub fn doubts(graph: &Graph, known: &Elimination, path: &Path, payload: Payload, meant: Option<usize>) -> usize {
    let others = |crossing: &Crossing| Some(crossing.link()) != meant;
    let may_be_dead = |crossing: &Crossing| {
        let tally = known.tally(*crossing);
        graph.kind(*crossing) == LinkKind::Silent || tally.is_suspect && !tally.is_alive
    };
    let is_slow = |crossing: &Crossing| known.tally(*crossing).is_suspect;
    path.round_trip().filter(others).filter(may_be_dead).count()
        + path.loaded(payload).filter(others).filter(is_slow).count()
}

/// By crossing: enough of `routes` take it to blame it, and no other crossing is on them all.
pub fn told_apart(links: usize, routes: &[Route]) -> Vec<bool> {
    let mut seen: Vec<(usize, Vec<Crossing>)> = vec![(0, Vec::new()); 2 * links];
    for path in routes.iter().map(|route| &route.path.forth) {
        for crossing in path.iter() {
            let (uses, on_all) = &mut seen[crossing.index()];
            if *uses == 0 {
                on_all.extend(path.iter());
            }
            on_all.retain(|other| path.contains(other));
            *uses += 1;
        }
    }
    seen.iter().map(|(uses, on_all)| *uses >= FLOWS_TO_BLAME && on_all.len() == 1).collect()
}

impl<'r> Placer<'r> {
    pub fn new(graph: &'r Graph, routes: &'r [Route], payload: Payload) -> Self {
        let mut over = vec![Vec::new(); 2 * graph.links.len()];
        for (route, index) in routes.iter().zip(0..) {
            route.path.loaded(payload).for_each(|crossing| over[crossing.index()].push(index));
        }
        let mut order: Vec<Crossing> = graph.crossings().collect();
        order.sort_by_key(|crossing| over[crossing.index()].len());
        Self { graph, routes, payload, over, order, is_used: vec![false; routes.len()] }
    }

    fn is_wanted(&self, known: &Elimination, crossing: Crossing) -> bool {
        let tally = known.tally(crossing);
        match self.graph.kind(crossing).is_one_wire() {
            true => tally.clean == 0 && (tally.alone_to_blame as usize) < FLOWS_TO_BLAME && tally.tried < MOST_TRIES,
            false if tally.is_suspect && self.graph.kind(crossing) != LinkKind::Silent => {
                tally.tried < 3 * TRIES_OF_A_BUNDLE
            }
            false => tally.tried < TRIES_OF_A_BUNDLE,
        }
    }

    /// The next round: flows over the links that are neither clear nor settled. There are none once all are.
    /// `rank` is `None` for a route that may not be used, and else lower for one that is preferred.
    pub fn next_round(&mut self, known: &Elimination, rank: impl Fn(&Route) -> Option<u8>) -> Vec<&'r Route> {
        let mut taken = Occupancy::default();
        let mut round = Vec::new();
        let wanted = self.order.iter().copied().filter(|crossing| self.is_wanted(known, *crossing));
        let (suspects, others): (Vec<Crossing>, Vec<Crossing>) = wanted.partition(|it| known.tally(*it).is_suspect);
        for crossing in suspects.into_iter().chain(others) {
            if taken.crossings.contains(&crossing) {
                continue;
            }
            let worth = |&index: &u32| {
                let route = &self.routes[index as usize];
                let doubts = doubts(self.graph, known, &route.path, self.payload, Some(crossing.link()));
                // A flow settles a suspect only if its other links are clear.
                let is_open = |other: &Crossing| known.tally(crossing).is_suspect && known.tally(*other).clean == 0;
                Some(((doubts, route.path.loaded(self.payload).filter(is_open).count(), rank(route)?), index as usize))
            };
            let usable: Vec<((usize, usize, u8), usize)> =
                self.over[crossing.index()].iter().filter_map(worth).collect();
            let Some(best) = usable.iter().map(|(worth, _)| *worth).min() else { continue };
            // Only a path through a bad link reaches it, and that has been tried.
            if best.0 > 0 && known.tally(crossing).tried > 0 && !known.tally(crossing).is_suspect {
                continue;
            }
            let loaded = |index: usize| self.routes[index].path.loaded(self.payload);
            let has_room =
                |index: &usize| taken.has_room([self.routes[*index].from, self.routes[*index].to], loaded(*index));
            let free = usable.iter().filter(|(worth, _)| *worth == best).map(|(_, index)| *index).filter(has_room);
            let gain =
                |index: &usize| (!self.is_used[*index], loaded(*index).filter(|it| self.is_wanted(known, *it)).count());
            if let Some(index) = free.max_by_key(gain) {
                taken.take([self.routes[index].from, self.routes[index].to], loaded(index));
                round.push(&self.routes[index]);
                self.is_used[index] = true;
            }
        }
        round
    }

    /// Flows that are meant to share an uplink, at a few leaves. If they slow each other, they keep to their paths.
    pub fn sharing_round(&self, tiers: &Tiers, is_usable: impl Fn(&Route) -> bool) -> Vec<&'r Route> {
        let mut round: Vec<&Route> = Vec::new();
        let mut busy_leaves = HashSet::new();
        let leaves_of = |route: &Route| {
            let (first, last) = (route.path.forth[0], route.path.forth[route.path.forth.len() - 1]);
            [self.graph.near(first).switch, self.graph.far(last).switch]
        };
        let mut samples = 0;
        for leaf in (0..tiers.nics.len()).filter(|leaf| tiers.nics[*leaf] > 1) {
            // More flows than it has uplinks would slow each other on any paths.
            let most = SHARING_FLOWS.min(tiers.exits(leaf).len());
            let flows_over = |exit: &Crossing| {
                let mut taken = Occupancy::default();
                let routes = self.over[exit.index()].iter().map(|index| &self.routes[*index as usize]);
                let fits = |route: &&Route| {
                    let is_free = is_usable(route)
                        && taken.has_room([route.from, route.to], std::iter::empty())
                        && route.path.round_trip().all(|crossing| self.graph.kind(crossing).is_one_wire())
                        && !leaves_of(route).iter().any(|leaf| busy_leaves.contains(leaf));
                    is_free.then(|| taken.take([route.from, route.to], std::iter::empty())).is_some()
                };
                routes.filter(fits).take(most).collect::<Vec<_>>()
            };
            let sample = tiers.exits(leaf).iter().map(flows_over).max_by_key(Vec::len).unwrap_or_default();
            if sample.len() > 1 {
                busy_leaves.extend(sample.iter().flat_map(|route| leaves_of(route)));
                round.extend(sample);
                samples += 1;
            }
            if samples == SHARING_SAMPLES {
                break;
            }
        }
        round
    }
}
