//! Who is paired with whom: NICs under one leaf where that is known, so that no flow shares a link.

use std::collections::{BTreeMap, HashSet};

use crate::cluster::evidence::LinkLayer;
use crate::cluster::fleet::Fleet;
use crate::cluster::schedule::{self, Flow, PARTNERS, spread_pairs};
use crate::cluster::settings::Settings;
use crate::cluster::wiring::Wiring;
use crate::fabric::routes::Routes;

/// With so many partners for each NIC, a flow crosses nearly every link of a fat tree whose paths are unknown.
const SAMPLES: usize = 5;
/// Fewer NICs are not worth a search for bad paths among them.
const FEWEST_TO_SAMPLE: usize = 4;
/// Those of traces are lower.
const FIRST_SAMPLE_LABEL: u32 = 1000;

pub struct Pairing<'a> {
    pub fleet: &'a Fleet,
    pub wiring: &'a Wiring<'a>,
    pub routes: &'a Routes,
    pub settings: &'a Settings,
    /// By rail, the NICs that take part.
    pub rails: &'a [Vec<usize>],
}

impl Pairing<'_> {
    /// The NICs of each rail by their leaves. Those whose leaf is unknown are together.
    fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for &nic in self.rails.iter().flatten() {
            groups.entry((self.fleet.nics[nic].rail, self.wiring.leaf(nic))).or_default().push(nic);
        }
        groups.into_values().collect()
    }

    /// Each round's flows. A NIC with fewer than two neighbours gets partners under other leaves too.
    pub fn rounds(&self) -> Vec<Vec<Flow>> {
        let groups = self.groups();
        let usable: HashSet<usize> = self.rails.iter().flatten().copied().collect();
        let mut met: HashSet<(usize, usize)> = HashSet::new();
        let mut counts = vec![0; self.fleet.nics.len()];
        groups.iter().for_each(|group| group.iter().for_each(|nic| counts[*nic] = group.len() - 1));
        let mut further = Vec::new();
        for (group, &nic) in groups
            .iter()
            .filter(|group| group.len() < PARTNERS)
            .flat_map(|group| group.iter().map(move |nic| (group, nic)))
        {
            let rail = &self.rails[self.fleet.nics[nic].rail];
            let (before, after) = rail.split_at(rail.partition_point(|other| *other < nic));
            let mut routed: Vec<usize> = self.routes.from(nic).iter().map(|route| route.to).collect();
            routed.retain(|other| usable.contains(other) && self.fleet.nics[*other].rail == self.fleet.nics[nic].rail);
            routed.sort_by_key(|other| (counts[*other], *other < nic));
            for other in
                routed.into_iter().chain(after.iter().chain(before).copied()).filter(|other| !group.contains(other))
            {
                if counts[nic] >= PARTNERS {
                    break;
                } else if met.insert((nic.min(other), nic.max(other))) {
                    (counts[nic], counts[other]) = (counts[nic] + 1, counts[other] + 1);
                    further.extend([self.placed(nic, other, further.len()), self.placed(other, nic, further.len())]);
                }
            }
        }
        [schedule::pairs(&groups, self.settings.memory), schedule::together(further)].concat()
    }

    /// On a known path, if there is one. `turn` chooses among them.
    fn placed(&self, from: usize, to: usize, turn: usize) -> Flow {
        let labels: Vec<Option<u32>> = self.routes.between(from, to).map(|route| route.label).collect();
        let label = labels.get(turn / 2 % labels.len().max(1)).copied().flatten();
        Flow { label, ..Flow::new(from, to, self.settings.memory) }
    }

    /// Flows between leaves whose paths are unknown. On RoCE each keeps to one path by its label, since its other queue
    /// pairs would make up for one that is on a bad link.
    pub fn sample(&self) -> Vec<Vec<Flow>> {
        let tiers = &self.wiring.tiers;
        let nics = || self.rails.iter().flatten().copied();
        let routed: HashSet<usize> =
            nics().filter(|nic| !self.routes.from(*nic).is_empty()).filter_map(|it| self.wiring.leaf(it)).collect();
        let plane =
            |nic: usize| self.wiring.leaf(nic).filter(|leaf| routed.contains(leaf)).map(|leaf| tiers.plane[leaf]);
        let has_label =
            |nic: usize| self.fleet.nics[nic].port.as_ref().is_some_and(|port| self.settings.can_choose_labels(port));
        let is_unknown = |&(a, b): &(usize, usize)| {
            let rail = &self.fleet.rails[self.fleet.nics[a].rail];

            match self.wiring.are_apart(a, b) {
                true => plane(a).is_none() || plane(a) != plane(b),
                false if routed.is_empty() && rail.link_layer == Some(LinkLayer::Ethernet) => {
                    rail.nics.len() >= FEWEST_TO_SAMPLE
                        && has_label(a)
                        && has_label(b)
                        && !self.wiring.share_no_link(a, b)
                }
                false => false,
            }
        };
        let of_turn = |turn: usize| {
            let pairs = self.rails.iter().flat_map(|rail| spread_pairs(rail, 1, turn * rail.len() / SAMPLES + 1));
            let pairs: Vec<(usize, usize)> = pairs.filter(is_unknown).collect();
            let flow = |from: usize, to: usize| {
                let label = (has_label(from) && has_label(to)).then_some(FIRST_SAMPLE_LABEL + turn as u32);
                Flow { label, ..Flow::new(from, to, self.settings.memory) }
            };
            [
                pairs.iter().map(|(a, b)| flow(*a, *b)).collect::<Vec<_>>(),
                pairs.iter().map(|(a, b)| flow(*b, *a)).collect(),
            ]
        };
        let mut planned = HashSet::new();
        let mut rounds: Vec<Vec<Flow>> = (0..SAMPLES).flat_map(of_turn).collect();
        rounds.iter_mut().for_each(|flows| flows.retain(|flow| planned.insert(*flow)));
        rounds.retain(|flows| !flows.is_empty());
        rounds
    }
}
