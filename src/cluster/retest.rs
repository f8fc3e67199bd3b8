//! The retest planner: what to measure next, so that the judge can tell which part is at fault.

use std::collections::{HashMap, HashSet};

use super::evidence::{Kind, Side};
use super::fleet::Rail;
use super::judge::Analysis;
use super::judge::fault::{Fault, Faults};
use super::judge::graded::Graded;
use super::judge::measurement::{GradedMeasurement, Symptom, partners};
use super::judge::rules::unexplained;
use super::judge::rules::wire::{Suspect, confirmed, may_be_its_route, receiving_side, suspect};
use super::judge::thresholds::{NICS_TO_MEET_ALL, PARTNERS_TO_BLAME, is_most};
use super::schedule::{self, Flow};
use super::verdict::{Grade, Part};
use crate::fabric::placement;
use crate::fabric::routes::{Route, Routes};

/// How far along its rail a suspect looks for a partner, each way.
const NEIGHBOURS: usize = 16;
/// A partner is passed over for a farther one for each time it has this many flows, and is spared beyond the most.
const FLOWS_OF_A_PARTNER: usize = 4;
const MOST_FLOWS_OF_A_PARTNER: usize = 32;
/// A congested fabric has thousands of slow pairs, and a sample of them tells as much.
const REPEATS_PER_HOST: usize = 2;
/// More dead NICs than this on one host are not swapped cables, and trying each pair of them would take long.
const MOST_SWAPPED: usize = 4;

/// The loopbacks to repeat with their hosts' other NICs busy: those that have not been clean that way yet.
pub fn loopbacks_together(analysis: &Analysis) -> Vec<Flow> {
    doubtful_loopbacks(analysis, |loopback| loopback.is_clean() && loopback.is_under_load())
}

/// The loopbacks to repeat alone: those that have never been clean.
pub fn loopbacks_alone(analysis: &Analysis) -> Vec<Flow> {
    doubtful_loopbacks(analysis, |loopback| loopback.is_clean())
}

/// A flaw that has its cause in the inventory, and a damaged payload, need no second look.
fn doubtful_loopbacks(Analysis { graded, faults }: &Analysis, clears: fn(&GradedMeasurement) -> bool) -> Vec<Flow> {
    let flows = graded.nics().flat_map(|nic| schedule::loopbacks(graded.fleet, nic, graded.memory()));
    let is_doubtful = |flow: &Flow| {
        let mut loopbacks = graded.loopbacks_through(flow.from, flow.memory, flow.gpu).peekable();
        let works_elsewhere = graded.loopback_baseline(graded.rail_of(flow.from), flow.memory).is_measured();
        let is_settled = faults.of(flow.from).iter().any(|fault| fault.part == Part::Port || fault.is_damage());
        works_elsewhere && !is_settled && loopbacks.peek().is_some() && !loopbacks.any(clears)
    };
    flows.filter(is_doubtful).collect()
}

/// One pair alone tells a rail that is always slow from one that is slow under load.
pub fn samples_of_slow_rails(
    Analysis { graded, faults }: &Analysis,
    is_available: &dyn Fn(usize) -> bool,
) -> Vec<Flow> {
    let is_sampled = |nic: &usize| graded.along_rail(*nic).any(|measured| measured.is_retest() && measured.is_clean());
    let of_rail = |rail: usize| {
        let nics = graded.fleet.rails[rail].nics.iter().copied();
        let references: Vec<usize> =
            nics.filter(|nic| graded.is_reference[*nic] && faults.is_clear(*nic) && is_available(*nic)).collect();
        let [a, b, ..] = references[..] else { return None };
        let flows = [Flow::new(a, b, graded.memory()), Flow::new(b, a, graded.memory())];
        (!references.iter().any(is_sampled)).then_some(flows)
    };
    graded.rails().filter(|rail| graded.wire[*rail].missed_by_rail().is_some()).filter_map(of_rail).flatten().collect()
}

/// The flows to run alone next. There are none once no further measurement would change the verdict.
pub fn plan(analysis: &Analysis, routes: &Routes, is_available: &dyn Fn(usize) -> bool) -> Vec<Flow> {
    let Analysis { graded, faults } = analysis;
    let references_of = |rail: &Rail| {
        let unblamed = || rail.nics.iter().copied().filter(|nic| faults.is_clear(*nic) && is_available(*nic));
        let proven: Vec<usize> = unblamed().filter(|nic| graded.is_reference[*nic]).collect();
        // Where most are at fault, the few sound ones may have met only those, and have to prove each other.
        let are_few = is_most(rail.nics.iter().filter(|nic| faults.has_failed(**nic)).count(), rail.nics.len());
        if proven.is_empty() && are_few { unblamed().collect() } else { proven }
    };
    let references = graded.fleet.rails.iter().map(references_of).collect();
    let mut under_leaf = vec![Vec::new(); graded.wiring.graph.switches.len()];
    for (nic, leaf) in graded.nics().filter_map(|nic| Some((nic, graded.wiring.leaf(nic)?))) {
        under_leaf[leaf].push(nic);
    }
    let mut planner = Planner {
        graded,
        faults,
        routes,
        under_leaf,
        is_available,
        references,
        flows_of_host: HashMap::new(),
        flows: Vec::new(),
    };
    for nic in graded.nics() {
        if planner.is_open(nic) {
            planner.examine(nic);
        }
    }
    planner.repeat_the_unexplained();
    planner.flows.extend(samples_of_slow_rails(analysis, is_available));
    let mut planned = HashSet::new();
    planner.flows.into_iter().filter(|flow| planned.insert(*flow)).collect()
}

struct Planner<'g, 'a> {
    graded: &'g Graded<'a>,
    faults: &'g Faults<'a>,
    routes: &'g Routes,
    /// By switch, its NICs.
    under_leaf: Vec<Vec<usize>>,
    is_available: &'g dyn Fn(usize) -> bool,
    /// By rail, the NICs that can vouch for another.
    references: Vec<Vec<usize>>,
    flows_of_host: HashMap<usize, usize>,
    flows: Vec<Flow>,
}

impl Planner<'_, '_> {
    fn add(&mut self, flow: Flow) {
        for nic in [flow.from, flow.to] {
            *self.flows_of_host.entry(self.graded.host_of(nic)).or_default() += 1;
        }
        self.flows.push(flow);
    }

    fn add_with(&mut self, nic: usize, side: Side, partner: usize) {
        let (from, to) = if side == Side::From { (nic, partner) } else { (partner, nic) };
        let label = self.routes.between(from, to).min_by_key(|route| self.doubts(route)).and_then(|route| route.label);
        self.add(Flow { label, ..Flow::new(from, to, self.graded.memory()) });
    }

    /// How many of a route's links are suspects, and how many no flow has cleared.
    fn doubts(&self, route: &Route) -> (usize, usize) {
        let (known, payload) = (&self.graded.placed.elimination, self.graded.evidence.settings.payload());
        let uncleared = route.path.loaded(payload).filter(|crossing| known.tally(*crossing).clean == 0).count();
        (placement::doubts(self.graded.wiring.graph, known, &route.path, payload, None), uncleared)
    }

    /// The NICs of its rail under its leaf.
    fn leaf_mates(&self, nic: usize) -> impl Iterator<Item = usize> {
        let all = self.graded.wiring.leaf(nic).into_iter().flat_map(|leaf| self.under_leaf[leaf].iter().copied());
        all.filter(move |other| *other != nic && self.graded.rail_of(*other) == self.graded.rail_of(nic))
    }

    fn can_vouch(&self, nic: usize) -> bool {
        self.graded.is_reference[nic] || self.references[self.graded.rail_of(nic)].binary_search(&nic).is_ok()
    }

    fn load(&self, nic: usize) -> usize {
        self.flows_of_host.get(&self.graded.host_of(nic)).copied().unwrap_or(0)
    }

    /// A reference peer on `rail` that takes the fabric out of the question: one under the same leaf, or else on a path
    /// that is clear.
    fn partner(&self, nic: usize, side: Side, rail: usize, taken: &[usize]) -> Option<usize> {
        let is_free = |other: &usize| {
            self.references[rail].binary_search(other).is_ok()
                && !taken.contains(other)
                && self.load(*other) < MOST_FLOWS_OF_A_PARTNER
        };
        let routed = || {
            let others = self.routes.from(nic).iter().map(|route| route.to).filter(is_free);
            let routes = |other: usize| {
                if side == Side::From { self.routes.between(nic, other) } else { self.routes.between(other, nic) }
            };
            others.min_by_key(|other| {
                (routes(*other).map(|route| self.doubts(route)).min().unwrap_or((usize::MAX, 0)), self.load(*other))
            })
        };
        self.leaf_mates(nic)
            .filter(is_free)
            .min_by_key(|other| self.load(*other))
            .or_else(routed)
            .or_else(|| self.near_by_name(nic, rail, taken))
    }

    /// Hosts with like names are likely on one switch. The side alternates with each one `taken`, since a switch ends somewhere.
    fn near_by_name(&self, nic: usize, rail: usize, taken: &[usize]) -> Option<usize> {
        let references = &self.references[rail];
        let host = |nic: usize| self.graded.host_of(nic);
        let (before, after) = references.split_at(references.partition_point(|other| *other < nic));
        let pick = |side: &mut dyn Iterator<Item = &usize>| {
            let strangers = side.copied().filter(|other| host(*other) != host(nic) && !taken.contains(other));
            let free = strangers.take(NEIGHBOURS).filter(|other| self.load(*other) < MOST_FLOWS_OF_A_PARTNER);
            free.min_by_key(|other| self.load(*other) / FLOWS_OF_A_PARTNER)
        };
        let (before, after) = (pick(&mut before.iter().rev()), pick(&mut after.iter()));
        if taken.len().is_multiple_of(2) { before.or(after) } else { after.or(before) }
    }

    fn is_open(&self, nic: usize) -> bool {
        (self.is_available)(nic) && self.faults.moves_data(nic) && !self.faults.is_settled(nic)
    }

    fn examine(&mut self, nic: usize) {
        let graded = self.graded;
        let planned = self.flows.len();
        for side in Side::BOTH {
            if suspect(graded, nic, side).is_some() || !graded.direction(nic, side).any(GradedMeasurement::is_clean) {
                self.meet_references(nic, side);
            }
        }
        let suspects: Vec<Suspect> = Side::BOTH.iter().filter_map(|side| confirmed(graded, nic, *side)).collect();
        if let Some(gravest) =
            suspects.iter().max_by_key(|suspect| suspect.flaw).filter(|_| self.flows.len() == planned)
        {
            for suspect in &suspects {
                self.meet_neighbours(nic, suspect.side);
                self.meet_other_ways(nic, suspect);
            }
            self.isolate(nic, gravest);
        }
    }

    fn meet_references(&mut self, nic: usize, side: Side) {
        let graded = self.graded;
        let retests = graded
            .direction(nic, side)
            .filter(|measured| measured.is_retest() && self.can_vouch(measured.partner(nic)));
        let mut taken = partners(nic, retests);
        while taken.len() < PARTNERS_TO_BLAME
            && let Some(partner) = self.partner(nic, side, graded.rail_of(nic), &taken)
        {
            taken.push(partner);
            self.add_with(nic, side, partner);
        }
    }

    /// Behind a switch with bad uplinks no NIC is a reference, yet each is fine with the one next to it.
    fn meet_neighbours(&mut self, nic: usize, side: Side) {
        let mut rail: Vec<usize> = self.leaf_mates(nic).collect();
        if rail.is_empty() {
            rail.extend(self.graded.fleet.rails[self.graded.rail_of(nic)].nics.iter().filter(|other| **other != nic));
        }
        let met = partners(nic, self.graded.direction(nic, side));
        let (before, after) = rail.split_at(rail.partition_point(|other| *other < nic));
        let nearest =
            |side: &mut dyn Iterator<Item = &usize>| side.take(NEIGHBOURS).copied().find(|other| self.is_open(*other));
        for neighbour in [nearest(&mut before.iter().rev()), nearest(&mut after.iter())].into_iter().flatten() {
            if !met.contains(&neighbour) {
                self.add_with(nic, side, neighbour);
            }
        }
    }

    /// Where the NIC's flaw may be that of the route to it, only a partner on its own switch clears it. One that it was
    /// fine with in the other direction is the likeliest.
    fn meet_other_ways(&mut self, nic: usize, suspect: &Suspect) {
        let graded = self.graded;
        let met = partners(nic, graded.direction(nic, suspect.side));
        let mut others =
            partners(nic, graded.direction(nic, suspect.side.other()).filter(|it| it.is_retest() && it.is_clean()));
        let rail = &graded.fleet.rails[graded.rail_of(nic)].nics;
        if !may_be_its_route(graded, nic, suspect) {
            return;
        } else if others.is_empty() && rail.len() <= NICS_TO_MEET_ALL && suspect.side == receiving_side(graded) {
            others.clone_from(rail);
        }
        others.retain(|other| *other != nic && !met.contains(other) && self.is_open(*other));
        others.into_iter().for_each(|other| self.add_with(nic, suspect.side, other));
    }

    /// The measurements that tell apart the parts of a NIC whose flaw is confirmed.
    fn isolate(&mut self, nic: usize, suspect: &Suspect) {
        let graded = self.graded;
        // The same partner, alone as before, so that the memory is all that changes.
        let mut flawed =
            graded.with_references(nic, suspect.side).filter(|measured| measured.is_retest() && !measured.is_clean());
        if let Some(flawed) = flawed.next().filter(|_| self.needs_host_memory(nic, suspect)) {
            self.add(Flow { memory: Kind::Host, ..flawed.flow() });
        }
        let is_undetermined = self.faults.of(nic).iter().any(|fault: &Fault| fault.part == Part::Undetermined);
        if is_undetermined && !graded.loopbacks(nic, graded.memory()).any(GradedMeasurement::is_retest) {
            self.add(Flow::new(nic, nic, graded.memory()));
        }
        let has_tried_other_rails =
            graded.of_nic(nic).any(|measured| measured.is_retest() && graded.crosses_rails(measured));
        if suspect.flaw.symptom == Symptom::Dead && !has_tried_other_rails {
            self.look_for_a_swap(nic);
        }
    }

    /// Whether a retest on host memory could move the blame from the cable to the GPU path.
    fn needs_host_memory(&self, nic: usize, suspect: &Suspect) -> bool {
        let is_telling =
            suspect.flaw.grade == Grade::Fail && matches!(suspect.flaw.symptom, Symptom::Slow | Symptom::Dead);
        let is_untried = Side::BOTH.iter().all(|side| self.graded.on_host_memory(nic, *side).next().is_none());
        is_telling && is_untried && self.graded.memory() != Kind::Host
    }

    /// Two dead NICs of one host may each be plugged into the other's rail.
    fn look_for_a_swap(&mut self, nic: usize) {
        let graded = self.graded;
        let is_dead = |other: &usize| {
            confirmed(graded, *other, Side::From).is_some_and(|suspect| suspect.flaw.symptom == Symptom::Dead)
        };
        let dead: Vec<usize> = graded.fleet.by_host[graded.host_of(nic)].clone().filter(is_dead).collect();
        for &other in dead.iter().filter(|other| **other != nic && dead.len() <= MOST_SWAPPED) {
            if let Some(partner) = self.partner(nic, Side::From, graded.rail_of(other), &[]) {
                self.add_with(nic, Side::From, partner);
            }
        }
    }

    /// The same flow again, on new queue pairs.
    fn repeat_the_unexplained(&mut self) {
        let graded = self.graded;
        // A NIC that has reference peers to meet may yet explain its flaws.
        let examined: HashSet<usize> =
            self.flows.iter().flat_map(|flow| [flow.from, flow.to]).filter(|nic| !graded.is_reference[*nic]).collect();
        for flawed in unexplained::repeatable(graded, self.faults) {
            let is_free =
                |nic: usize| (self.is_available)(nic) && !examined.contains(&nic) && self.load(nic) < REPEATS_PER_HOST;
            if flawed.ends().all(is_free) && graded.repeat_of(flawed).is_none() {
                self.add(flawed.flow());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fleet::Fleet;
    use crate::cluster::judge::testing::{Cluster, at, times};

    fn planned(cluster: &Cluster, planner: impl Fn(&Analysis) -> Vec<Flow>) -> Vec<(usize, usize)> {
        let fleet = Fleet::of(&cluster.evidence);
        planner(&Analysis::new(&fleet, &cluster.evidence, &cluster.limits))
            .iter()
            .map(|flow| (flow.from, flow.to))
            .collect()
    }

    #[test]
    fn a_suspect_meets_the_references_on_either_side_and_a_sound_cluster_nobody() {
        let mut cluster = Cluster::sound(6, 1);
        assert_eq!(planned(&cluster, |analysis| plan(analysis, &Routes::default(), &|_| true)), []);
        cluster.set(|flow| flow.is_sent_by((2, 0)), at(200.0));
        assert_eq!(planned(&cluster, |analysis| plan(analysis, &Routes::default(), &|_| true)), [(2, 1), (2, 3)]);
        assert_eq!(planned(&cluster, |analysis| plan(analysis, &Routes::default(), &|nic| nic != 1)), [(2, 0), (2, 3)]);
    }

    #[test]
    fn loopbacks_that_did_not_overlap_are_repeated_together() {
        let mut cluster = Cluster::sound(1, 2);
        cluster.evidence.measurements[0].times = Some(times(0, 0, 2000));
        cluster.evidence.measurements[1].times = Some(times(0, 1900, 3900));
        assert_eq!(planned(&cluster, loopbacks_together), [(0, 0), (1, 1)]);
        assert_eq!(planned(&cluster, loopbacks_alone), []);
    }
}
