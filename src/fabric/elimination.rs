//! Which links the results of placed flows point at. A link that a clean flow crossed is clear.

use std::collections::{BTreeMap, BinaryHeap};

use super::graph::{Crossing, Graph, Path, Payload};

pub struct Observation<'p> {
    pub path: &'p Path,
    pub seen: Seen,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seen {
    Clean,
    /// It fell short, which only the links that carried its payload can cause.
    Short,
    /// It moved nothing, which a link on the way back can cause too.
    Dead,
    /// It says nothing of the links.
    Void,
}

/// What is known of one direction of a link.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// The flows that were to carry payload over it.
    pub tried: u32,
    pub clean: u32,
    /// Something got across it, if only acknowledgements.
    pub is_alive: bool,
    /// It is among the crossings of a suspect.
    pub is_suspect: bool,
    /// The flawed flows that it alone can account for.
    pub alone_to_blame: u32,
}

/// One bad link, and the flawed flows that it accounts for.
#[derive(Debug)]
pub struct Suspect {
    /// It is one of these. There are several where the paths do not tell them apart.
    pub links: Vec<usize>,
    /// The directions in which they are in doubt.
    pub crossings: Vec<Crossing>,
    /// By their indices.
    pub observations: Vec<usize>,
}

#[derive(Default)]
pub struct Elimination {
    /// By crossing.
    pub tallies: Vec<Tally>,
    pub suspects: Vec<Suspect>,
    /// The flawed flows whose links are all clear.
    pub unexplained: Vec<usize>,
}

impl Elimination {
    pub fn of(graph: &Graph, observations: &[Observation], payload: Payload) -> Self {
        let mut tallies = vec![Tally::default(); 2 * graph.links.len()];
        for Observation { path, seen } in observations {
            for crossing in path.loaded(payload) {
                tallies[crossing.index()].tried += 1;
                tallies[crossing.index()].clean += u32::from(*seen == Seen::Clean);
            }
            if matches!(seen, Seen::Clean | Seen::Short) {
                path.round_trip().for_each(|crossing| tallies[crossing.index()].is_alive = true);
            }
        }
        let is_unclear = |crossing: &Crossing| !graph.kind(*crossing).is_one_wire();
        let candidates = |(index, Observation { path, seen }): (usize, &Observation)| {
            let candidates: Vec<Crossing> = match seen {
                Seen::Short => {
                    path.loaded(payload).filter(|it| is_unclear(it) || tallies[it.index()].clean == 0).collect()
                }
                Seen::Dead => path.round_trip().filter(|it| is_unclear(it) || !tallies[it.index()].is_alive).collect(),
                Seen::Clean | Seen::Void => return None,
            };
            Some((index, candidates))
        };
        let mut flawed: BTreeMap<usize, Vec<Crossing>> =
            observations.iter().enumerate().filter_map(candidates).collect();
        let unexplained = flawed.iter().filter(|(_, found)| found.is_empty()).map(|(index, _)| *index).collect();
        for only in flawed.values().filter_map(|candidates| only_link(candidates)) {
            only.iter().for_each(|crossing| tallies[crossing.index()].alone_to_blame += 1);
        }
        let suspects = vote(&mut flawed, &tallies);
        for crossing in suspects.iter().flat_map(|suspect| &suspect.crossings) {
            tallies[crossing.index()].is_suspect = true;
        }
        Self { tallies, suspects, unexplained }
    }

    pub fn tally(&self, crossing: Crossing) -> Tally {
        self.tallies[crossing.index()]
    }
}

fn only_link(candidates: &[Crossing]) -> Option<&[Crossing]> {
    let first = candidates.first()?;
    candidates.iter().all(|other| other.link() == first.link()).then_some(candidates)
}

/// Takes the crossing that accounts for the most flawed flows, sets those aside, and goes on until none is left. One
/// that some flow leaves as its only candidate comes first.
fn vote(flawed: &mut BTreeMap<usize, Vec<Crossing>>, tallies: &[Tally]) -> Vec<Suspect> {
    let mut voters: BTreeMap<Crossing, Vec<usize>> = BTreeMap::new();
    for (index, candidates) in flawed.iter() {
        candidates.iter().for_each(|crossing| voters.entry(*crossing).or_default().push(*index));
    }
    // Clean flows through a bundle do not clear it, and do count against it.
    let score = |crossing: Crossing, votes: usize| {
        let Tally { clean, alone_to_blame, .. } = tallies[crossing.index()];
        (alone_to_blame > 0, 1024 * votes * votes / (votes + clean as usize).max(1))
    };
    let mut leaders: BinaryHeap<_> = voters.iter().map(|(it, votes)| (score(*it, votes.len()), *it)).collect();
    let mut suspects: BTreeMap<Vec<usize>, Suspect> = BTreeMap::new();
    while let Some((known, leader)) = leaders.pop() {
        let left: Vec<usize> = voters[&leader].iter().copied().filter(|index| flawed.contains_key(index)).collect();
        let is_certain = known.0;
        if left.is_empty() && !is_certain {
            continue;
        } else if score(leader, left.len()) < known {
            leaders.push((score(leader, left.len()), leader));
            continue;
        }
        let mut crossings = vec![leader];
        if !is_certain {
            crossings = flawed[&left[0]].clone();
            crossings.retain(|other| left.iter().all(|index| flawed[index].contains(other)));
        }
        flawed.retain(|index, _| left.binary_search(index).is_err());
        let mut links: Vec<usize> = crossings.iter().map(|crossing| crossing.link()).collect();
        links.sort_unstable();
        links.dedup();
        let empty = || Suspect { links: links.clone(), crossings: Vec::new(), observations: Vec::new() };
        let suspect = suspects.entry(links.clone()).or_insert_with(empty);
        suspect.crossings.extend(crossings);
        suspect.observations.extend(left);
    }
    suspects.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::super::graph::LinkKind;
    use super::super::testing::leaves_and_spines;
    use super::*;

    /// Up one link and down another, and back the same way.
    fn path(up: usize, down: usize) -> Path {
        let forth = vec![Crossing::new(up, 0), Crossing::new(down, 1)];
        Path { back: forth.iter().rev().map(|crossing| crossing.reversed()).collect(), forth }
    }

    fn suspects(kind: LinkKind, flows: &[(usize, usize, Seen)]) -> (Vec<Vec<usize>>, usize) {
        let mut graph = leaves_and_spines(4, 1, 1);
        graph.links.iter_mut().for_each(|link| link.kind = kind);
        let paths: Vec<Path> = flows.iter().map(|(up, down, _)| path(*up, *down)).collect();
        let seen: Vec<_> = paths.iter().zip(flows).map(|(path, flow)| Observation { path, seen: flow.2 }).collect();
        let found = Elimination::of(&graph, &seen, Payload::Forth);
        (found.suspects.into_iter().map(|suspect| suspect.links).collect(), found.unexplained.len())
    }

    #[test]
    fn links_stay_candidates_until_a_clean_flow_tells_them_apart() {
        use Seen::*;
        assert_eq!(suspects(LinkKind::Cable, &[(0, 1, Short), (1, 0, Clean)]), (vec![vec![0, 1]], 0));
        assert_eq!(suspects(LinkKind::Cable, &[(0, 1, Short), (2, 1, Clean)]), (vec![vec![0]], 0));
        assert_eq!(suspects(LinkKind::Cable, &[(0, 1, Short), (2, 1, Clean), (0, 2, Clean)]), (vec![], 1));
    }

    #[test]
    fn a_flow_that_dies_on_its_way_back_does_not_blame_its_way_out() {
        use Seen::*;
        let flows = [(1, 0, Dead), (2, 0, Dead), (1, 2, Clean)];
        assert_eq!(suspects(LinkKind::Cable, &flows), (vec![vec![0]], 0));
    }

    #[test]
    fn two_bad_links_on_one_path_are_both_named() {
        use Seen::*;
        let flows = [(0, 1, Short), (0, 2, Short), (3, 1, Short), (3, 2, Clean)];
        assert_eq!(suspects(LinkKind::Cable, &flows), (vec![vec![0], vec![1]], 0));
    }

    #[test]
    fn a_clean_flow_does_not_clear_a_bundle() {
        use Seen::*;
        let flows = [(0, 1, Short), (0, 2, Short), (0, 1, Clean), (3, 1, Clean), (3, 2, Clean)];
        assert_eq!(suspects(LinkKind::Bundle, &flows), (vec![vec![0]], 0));
    }
}
