//! Flows over the links between switches whose paths are known: one on each, then the suspects alone, then several on
//! each.

use std::collections::{HashMap, HashSet};

use fabric::graph::{Crossing, LinkKind, is_same_link};
use judge::evidence::{LinkLayer, Side, Stage};
use judge::proof::{Aspect, Element, Expectations, Graded, Miss, Proof, Standing, Way};
use judge::schedule::{Flow, Width};
use judge::verdict::{Cause, Paths};

use super::aim::{LinkAim, State};
use super::{Batch, Once, Planner, Purpose, Rounds};

/// A leaf with one tested NIC and 32 uplinks needs as many rounds, and twice that if its NIC chooses its own ports.
const MOST_ROUNDS: usize = 128;
/// If a link is still in doubt after this many flows, it cannot be told apart from its neighbours. This many flow
/// labels miss a given one of two parallel cables once in 64 times.
const TRIES: usize = 6;
/// Without flow labels, routing is by destination, which offers few alternative paths to try.
const TRIES_WITHOUT_LABELS: usize = 4;
const TRIES_ALONE: usize = 3;
/// After so many rounds of sharing, few links are left, and each further round would take only a few of those.
const MOST_SHARED_ROUNDS: usize = 10;
const MOST_FLOWS_OF_A_LINK: usize = 8;

impl Planner<'_> {
    fn state(proof: &Proof, crossing: Crossing) -> State {
        let element = Element::Link(crossing);
        let of_suspect =
            |it: &judge::proof::Suspect| match (it.standing, it.aspect) {
                _ if it.aspect.is_of_sums() || it.is_of_groups(proof) && it.standing == Standing::Open => State::Clear,
                (Standing::Failed, aspect) if it.candidates.len() == 1 && it.is_settled => {
                    if aspect.is_of_round_trips() { State::Dead } else { State::Bad }
                }
                _ => State::Suspect,
            };
        let own = match proof.wiring.graph.kind(crossing) {
            _ if proof.required(element).all(|aspect| proof.is_clear(aspect, element)) => State::Clear,
            LinkKind::Silent if !proof.passes(Aspect::Works, element) => State::Dead,
            _ => State::Open,
        };
        proof.suspicions(element).map(of_suspect).fold(own, |worst, state| if state > worst { state } else { worst })
    }

    /// An aim with the current state of all links and NICs, and no wanted links yet.
    pub fn aim(&self, proof: &Proof, width: Width) -> LinkAim {
        let fastest = proof.fleet.rails.iter().filter_map(|rail| rail.rate_gbps).reduce(f64::max);
        let of_nic = |(nic, is_healthy): (usize, bool)| {
            let is_marginal =
                Side::BOTH.iter().any(|side| proof.trial(Aspect::Rate).of(Element::Cable(nic, *side)).is_some());
            let is_slower = proof.fleet.rails[proof.rail_of(nic)].rate_gbps < fastest;
            is_healthy.then(|| (proof.rail_of(nic), 2 * usize::from(is_marginal) + 2 * usize::from(is_slower)))
        };
        let misses = proof.suspects().flat_map(|it| &it.misses).flat_map(|miss| {
            let links = miss
                .candidates
                .iter()
                .filter_map(|it| if let Element::Link(crossing) = it { Some(*crossing) } else { None });
            links.flat_map(|crossing| proof.flows[miss.flows[0]].ends().map(|nic| (crossing, nic)))
        });
        let is_a_bundle = |it: &Crossing| proof.wiring.graph.kind(*it) == LinkKind::Bundle;
        let has_bundles = proof.wiring.graph.crossings().any(|it| is_a_bundle(&it));
        let sampled =
            proof.flows.iter().take_while(|_| has_bundles).filter(|it| proof.loaded(it).iter().any(is_a_bundle));
        let has_crossed = || proof.flows.iter().any(|it| it.stage.is_of_links() && proof.crosses_rails(it));
        LinkAim {
            wanted: Vec::new(),
            width,
            is_dense: false,
            memory: proof.memory(),
            payload: proof.evidence.settings.payload(),
            states: proof.wiring.graph.crossings().map(|crossing| Self::state(proof, crossing)).collect(),
            nics: self.healthy_nics(proof).into_iter().enumerate().map(of_nic).collect(),
            crosses_rails: proof.joins_rails || !has_crossed(),
            tried: misses.collect(),
            sampled: sampled.map(|it| (it.flow.from, it.flow.to, it.flow.label)).collect(),
            only: HashMap::new(),
            leaves: proof.nics().map(|nic| proof.wiring.leaf(nic)).collect(),
        }
    }

    /// Places one round of flows, and counts a try for each link that got one. Returns `None` if no flow can be placed.
    fn batch(&mut self, stage: Stage, title: &'static str, aim: LinkAim, purpose: Purpose) -> Option<Batch> {
        let routes = self.placer.round(&aim);
        let (placed, flows) =
            (HashSet::<_>::from_iter(routes.iter().map(|(crossing, _)| *crossing)), aim.flows(&routes));
        placed.iter().for_each(|crossing| *self.tries.entry((purpose, Element::Link(*crossing))).or_default() += 1);
        *self.batches.entry(stage).or_default() += usize::from(!placed.is_empty());
        (!placed.is_empty()).then_some(Batch { stage, title, rounds: Rounds::Over(Box::new(aim), flows) })
    }

    /// The limit on tries. It doubles if NICs pick their own UDP ports, since their queue pairs may all miss the wanted
    /// link.
    fn most(&self, tries: usize) -> usize {
        if self.draws { 2 * tries } else { tries }
    }

    pub(super) fn open_links(&mut self, proof: &Proof) -> Option<Batch> {
        if proof.paths != Paths::Fixed || self.batches.get(&Stage::Links) >= Some(&MOST_ROUNDS) {
            return None;
        }
        let mut aim = self.aim(proof, Width::Usual);
        let is_wanted = |crossing: &Crossing| {
            let (element, state) = (Element::Link(*crossing), aim.states[crossing.index()]);
            let is_narrow = |miss: &&Miss| miss.is_valid && !proof.flows[miss.flows[0]].flow.width.is_many();
            let has_enough = |it: &judge::proof::Suspect| {
                it.aspect.is_of_sums() || it.candidates.len() == 1 && it.misses.iter().filter(is_narrow).count() >= 2
            };
            let is_open = match proof.suspicions(element).map(has_enough).min() {
                _ if proof.wiring.graph.kind(*crossing) == LinkKind::Bundle => state < State::Bad,
                None => state != State::Clear,
                Some(has_enough) => !has_enough,
            };
            let most = self
                .placer
                .over(*crossing)
                .next()
                .map_or(0, |it| if it.label.is_some() { TRIES } else { TRIES_WITHOUT_LABELS });
            is_open && self.tries(Purpose::Placed, element) < self.most(most)
        };
        let mut wanted = Vec::from_iter(proof.wiring.graph.crossings().filter(is_wanted));
        wanted.sort_by_cached_key(|it| {
            let is_crossed = proof.best(Aspect::Rate, Element::Link(*it)) > 0.0;
            (aim.states[it.index()] < State::Suspect, is_crossed, self.placer.over(*it).len())
        });
        aim.wanted = wanted.into_iter().map(|crossing| (crossing, 1)).collect();
        self.batch(Stage::Links, "links between switches", aim, Purpose::Placed)
    }

    /// Retests suspect links with many queue pairs. A bad link stays as slow, while on a link that is shared with other
    /// traffic they get more bandwidth.
    pub(super) fn suspect_links(&mut self, proof: &Proof) -> Option<Batch> {
        let open =
            proof.suspects().filter(|it| !it.aspect.is_of_sums() && !it.is_settled && it.standing != Standing::Shared);
        let open =
            open.filter(|it| it.candidates.iter().all(|it| matches!(it, Element::Link(_))) && !it.is_of_groups(proof));
        let links =
            open.flat_map(|it| &it.candidates).filter(|it| self.tries(Purpose::Alone, **it) < self.most(TRIES_ALONE));
        let wanted = Vec::from_iter(
            links.filter_map(|it| if let Element::Link(crossing) = it { Some((*crossing, 1)) } else { None }),
        );
        self.with_many_queue_pairs(proof, Stage::Alone, "suspect links with many queue pairs", wanted, Purpose::Alone)
    }

    /// Other traffic on all links of a tier looks like oversubscription, so retest one such link with many queue pairs,
    /// which get more of a shared link. The flow must stay on one path, since ECMP would also give it more by spreading
    /// it over several links.
    pub(super) fn thin_links(&mut self, proof: &Proof) -> Option<Batch> {
        if proof.expectations.thin.is_empty() || self.draws || self.has_done(Once::ThinLinks) {
            return None;
        }
        let keeps_together =
            |it: &Graded| it.way == Way::Placed || proof.fleet.link_layer(it.flow.from) == Some(LinkLayer::InfiniBand);
        let of_kind = |kind: &_| {
            let is_over_it = |it: &Graded| {
                proof
                    .elements(it, Aspect::Rate)
                    .any(|part| Expectations::kind_of_link(proof, part).as_ref() == Some(kind))
            };
            let mut flows = proof.flows.iter().filter(|it| !it.is_earlier && it.figure(Aspect::Rate).is_some());
            let flow = flows.rfind(|it| {
                keeps_together(it) && is_over_it(it) && it.ends().iter().all(|nic| self.is_healthy(proof, *nic))
            })?;
            Some(vec![Flow { width: Width::Many, ..flow.flow }])
        };
        Batch::of(
            Stage::Alone,
            "a possibly oversubscribed link with many queue pairs",
            proof.expectations.thin.keys().filter_map(of_kind).collect(),
        )
    }

    /// Tests the `wanted` links with many queue pairs. If NICs pick their own UDP ports, the rest of each path cannot
    /// be controlled, so each link gets a round of its own.
    fn with_many_queue_pairs(
        &mut self,
        proof: &Proof,
        stage: Stage,
        title: &'static str,
        wanted: Vec<(Crossing, usize)>,
        purpose: Purpose,
    ) -> Option<Batch> {
        wanted.chunks(if self.draws { 1 } else { usize::MAX }).find_map(|wanted| {
            let aim = LinkAim { wanted: wanted.into(), ..self.aim(proof, Width::Many) };
            self.batch(stage, title, aim, purpose)
        })
    }

    /// Enough flows to fill a link, if its switch was built to carry all that it takes in.
    pub fn flows_to_fill(proof: &Proof, crossing: Crossing) -> usize {
        let (graph, tiers) = (proof.wiring.graph, &proof.wiring.tiers);
        let lower = graph.near(tiers.upwards(graph, crossing.link())).switch;
        let below = tiers.nics[lower] + tiers.down[lower].len();
        below.div_ceil(tiers.exits(lower).len().max(1)).clamp(2, MOST_FLOWS_OF_A_LINK)
    }

    /// A link without flow control collapses only when it is shared.
    pub fn shared_links(&mut self, proof: &Proof) -> Option<Batch> {
        if proof.paths != Paths::Fixed || !proof.evidence.settings.has_incast() {
            return None;
        }
        let mut aim = self.aim(proof, Width::Usual);
        let is_open = |crossing: &Crossing| {
            let element = Element::Link(*crossing);
            let suspect = proof.suspicions(element).find(|it| it.aspect == Aspect::Shared);
            // A link whose only fault is high latency may be queueing other traffic. If so, several flows also fall
            // short on it.
            let has_only_high_latency = proof.has_failed(element)
                && proof.suspicions(element).all(|it| matches!(it.aspect, Aspect::FarLatency | Aspect::Shared));
            (aim.states[crossing.index()] == State::Clear || has_only_high_latency)
                && !element.is_group(proof.wiring.graph)
                && !proof.passes(Aspect::Shared, element)
                && suspect
                    .is_none_or(|it| it.standing != Standing::Shared && (!it.is_settled || it.candidates.len() > 1))
                && self.placer.over(*crossing).len() > 1
                && self.tries(Purpose::Shared, element) + self.tries(Purpose::Search, element) < self.most(TRIES)
        };
        let open = proof.wiring.graph.crossings().filter(is_open);
        // The rounds that load many links at once may end before they reach one that an earlier run has failed.
        let earlier = proof.evidence.open_findings.iter().filter(|it| it.finding.cause == Some(Cause::Congestion));
        let has_failed_before = |crossing: &Crossing| {
            let mut links = earlier.clone().flat_map(|it| &it.finding.links);
            links.any(|old| is_same_link(old, &proof.wiring.graph.link_ends(crossing.link())))
        };
        let (suspects, untried): (Vec<_>, Vec<_>) = open.partition(|it| {
            // In a round that loads many links at once, another link may have limited this one's flows.
            proof.trial(Aspect::Shared).of(Element::Link(*it)).is_some()
                || has_failed_before(it)
                || proof.best(Aspect::Shared, Element::Link(*it)) > 0.0
                    && self.tries(Purpose::Shared, Element::Link(*it)) > 1
        });
        let with_flows = |crossings: Vec<Crossing>| {
            Vec::from_iter(crossings.into_iter().map(|it| (it, Self::flows_to_fill(proof, it))))
        };
        if self.batches.get(&Stage::SharedLinks) < Some(&MOST_SHARED_ROUNDS) {
            let mut wanted = with_flows(untried);
            wanted.sort_by_key(|(crossing, _)| self.placer.over(*crossing).len());
            let dense = LinkAim { wanted, is_dense: true, ..aim.clone() };
            if let Some(batch) = self.batch(Stage::SharedLinks, "several flows on each link", dense, Purpose::Shared) {
                return Some(batch);
            }
        }
        // A suspect is first retested with the default number of queue pairs. If it falls short on its own, it is
        // retested with many.
        let is_due_many = |it: &Crossing| {
            let suspect = proof.trial(Aspect::Shared).of(Element::Link(*it)).filter(|it| {
                it.misses.iter().any(|miss| miss.is_valid && !proof.flows[miss.flows[0]].flow.width.is_many())
            });
            suspect.is_some_and(|suspect| {
                suspect.candidates.len() == 1 || self.tries(Purpose::Shared, Element::Link(*it)) > 2
            })
        };
        let (wide, narrow): (Vec<_>, Vec<_>) = suspects.into_iter().partition(is_due_many);
        aim.wanted = with_flows(narrow);
        let title = "links that fell short when shared, one by one";
        self.batch(Stage::SharedLinks, title, aim, Purpose::Shared)
            .or_else(|| self.with_many_queue_pairs(proof, Stage::SharedLinks, title, with_flows(wide), Purpose::Search))
    }
}
