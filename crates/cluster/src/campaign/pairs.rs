//! Who is paired with whom: NICs under one leaf where that is known, so that no flow shares a link.

use std::collections::{BTreeMap, HashSet};

use fabric::routes::Routes;
use judge::fleet::Fleet;
use judge::schedule::{self, Flow, PARTNERS};
use judge::settings::Settings;
use judge::wiring::Wiring;

pub struct Pairing<'a> {
    pub fleet: &'a Fleet,
    pub wiring: &'a Wiring<'a>,
    pub routes: &'a Routes,
    pub settings: &'a Settings,
    /// By rail, the NICs that take part.
    pub rails: &'a [Vec<usize>],
    /// A flow label chooses the path.
    pub has_labels: bool,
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
        Flow { label: label.filter(|_| self.has_labels), ..Flow::new(from, to, self.settings.memory) }
    }
}
