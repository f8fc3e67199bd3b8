//! A path is a hypothesis. Some NICs ignore the flow label, some switches hash on the queue pair, and adaptive routing
//! keeps to no path at all. So traces and forwarding tables are believed only once flows have been seen to follow them.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use base::statistics::median;
use fabric::graph::Crossing;
use fabric::routes::Route;
use judge::evidence::{LinkLayer, Side, Stage};
use judge::proof::{Aspect, CLEARLY_BETTER, Element, Graded, Outcome, Proof, Standing, Sum, Suspect, Way};
use judge::schedule::{Flow, Width};
use judge::verdict::Paths;

use super::Campaign;
use crate::planner::Planner;

/// How many leaves the experiment tests at once.
const SAMPLES: usize = 4;
/// This many flows oversubscribe even a link that is twice as fast as their NICs.
const SHARING_FLOWS: usize = 4;
/// Flows that follow their paths carry at least this many times more on separate links than on one shared link.
const GAIN_APART: f64 = 1.4;
/// A bad link or a descheduled thread spoils a sample, so there are several attempts. Their number doubles if none of
/// them gives a usable sample.
const ATTEMPTS: usize = 3;
/// Two single queue pairs share a link and then separate by chance one time in four, so more samples are needed with
/// them.
const SAMPLES_OF_SINGLE_QUEUE_PAIRS: usize = 5;
/// The median of this many flows has about half the noise of one flow. So a flow that beats it by `GAIN_ALONE` when it
/// runs alone is really faster.
const FLOWS_OF_A_MEDIAN: usize = 4;
const GAIN_ALONE: f64 = 1.07;
/// How often a pair is run over a bad link and around it. If paths were random, all eight results would match the
/// traces only once in 256 runs.
const TURNS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Seen {
    /// Flows that were to share a link carried more than it can.
    Spread,
    /// The flows carried as much on one link as on separate links. The link may simply be fast enough for all of them.
    NoDifference,
    /// No two flows could be made to share a link.
    Nothing,
    Followed,
}

impl Campaign<'_> {
    pub(super) fn prove_paths(&mut self) -> Result<()> {
        let fleet = self.ledger.fleet;
        let layer = |nic: usize| fleet.link_layer(nic);
        let layers = Vec::from_iter([LinkLayer::Ethernet, LinkLayer::InfiniBand].into_iter().filter(|it| {
            (0..fleet.nics.len()).any(|nic| layer(nic) == Some(*it) && !self.routes.from(nic).is_empty())
        }));
        if self.planner.draws && !layers.is_empty() {
            self.try_one_queue_pair()?;
        }
        let mut seen = Seen::Followed;
        for &layer in &layers {
            seen = seen.min(self.experiment(layer)?);
        }
        self.has_seen_paths = seen == Seen::Followed;
        let paths = match seen {
            _ if layers.is_empty() => return Ok(()),
            Seen::Followed => Paths::Fixed,
            Seen::Spread => Paths::Spread,
            _ if layers.contains(&LinkLayer::Ethernet) && !self.has_one_path() => self.by_a_bad_link()?,
            _ => self.try_as_fixed(layers.contains(&LinkLayer::Ethernet))?,
        };
        self.conclude(paths);
        Ok(())
    }

    pub(super) fn conclude(&mut self, paths: Paths) {
        self.believe(paths);
        let unrouted = self.ledger.wiring.graph.crossings().filter(|it| self.placer.over(*it).len() == 0).collect();
        self.journal.update_fabric(|record| (record.paths, record.unrouted) = (Some(paths), Some(unrouted)));
    }

    /// Checks the assumption on paths again after all measurements, and returns a new one if it was wrong. Bad links
    /// can fool the first experiment, so a pair is also run over and around a bad link. One contradicting flow may be
    /// an accident, so that test must fail twice.
    pub(super) fn second_thoughts(&mut self) -> Result<Option<Paths>> {
        let contradiction = self.contradiction();
        let is_belied = contradiction.is_none()
            && self.has_seen_paths
            && self.contrast(TURNS / 2)? > Some(0)
            && self.contrast(TURNS)? > Some(0);
        Ok(contradiction.or(is_belied.then_some(Paths::Unknown)))
    }

    /// Returns a new assumption on paths if the measurements rule out fixed ones: flows carried more than a link's
    /// nominal rate, or the same flow was dead at one time and alive at another.
    fn contradiction(&self) -> Option<Paths> {
        let (ledger, links) = (&self.ledger, &self.ledger.wiring.graph.links);
        let exceeds = |crossing: Crossing, carried: f64| {
            links[crossing.link()].gbps.is_some_and(|gbps| carried > gbps * GAIN_APART)
        };
        let is_overfull = |sum: &Sum| matches!(sum.element, Element::Link(crossing) if exceeds(crossing, sum.figure));
        let is_too_fast =
            |flow: &Graded| ledger.loaded(flow).iter().any(|it| exceeds(*it, flow.steady_gbps().unwrap_or(0.0)));
        let placed = |outcome| {
            ledger.flows.iter().filter(move |it| {
                it.way == Way::Placed && it.outcome == outcome && !it.stage.is_summed() && !it.is_earlier
            })
        };
        let has_lived = |dead: &Graded| {
            let own = ledger
                .of_end(dead.flow.from, Side::From)
                .map(|(_, it)| it)
                .filter(|it| it.outcome == Outcome::Measured);
            own.filter(|it| it.flow.label.is_some() && !it.is_earlier).any(|it| it.flow == dead.flow)
        };
        match () {
            _ if ledger.sums.iter().any(is_overfull) || placed(Outcome::Measured).any(is_too_fast) => {
                Some(Paths::Spread)
            }
            _ => (!self.has_seen_paths && placed(Outcome::Dead).any(has_lived)).then_some(Paths::Unknown),
        }
    }

    /// Measures single queue pairs between NICs on the same switch, where only the NIC can limit the rate.
    fn try_one_queue_pair(&mut self) -> Result<()> {
        let near = self
            .ledger
            .flows
            .iter()
            .filter(|it| it.way == Way::OneSwitch && it.stage == Stage::Pairs && it.gbps.is_some());
        let mut flows = Vec::from_iter(near.map(|it| (it.round, Flow { width: Width::One, ..it.flow })));
        let first = flows.first().map(|(round, _)| *round);
        flows.retain(|(round, _)| Some(*round) == first);
        self.run_all(Stage::Links, "one queue pair", vec![flows.into_iter().map(|(_, flow)| flow).collect()])
    }

    /// The same senders send to the same leaves twice: first over one link, and then over links of their own.
    fn experiment(&mut self, layer: LinkLayer) -> Result<Seen> {
        let needed = if self.planner.draws { SAMPLES_OF_SINGLE_QUEUE_PAIRS } else { 1 };
        let mut samples = Vec::new();
        let count = |samples: &[Seen], seen| samples.iter().filter(|it| **it == seen).count();
        let attempts = ATTEMPTS + 2 * (needed - 1);
        for attempt in (0..2 * attempts).filter(|_| self.ledger.evidence.settings.measures_bandwidth()) {
            if attempt >= attempts && !samples.is_empty() {
                break;
            }
            let sharing = self.share_uplinks(layer, attempt)?;
            let apart = self.part(&sharing)?;
            samples.extend(sharing.iter().filter_map(|(leaf, flows)| self.compare(*leaf, flows, apart.get(leaf)?)));
            let followed = count(&samples, Seen::Followed);
            // Where one queue pair does not fill a port, it cannot show what a link carries.
            let can_tell = !self.planner.draws || {
                let proof = Proof::of(&self.ledger);
                sharing.values().flatten().any(|it| proof.one_queue_pair_fills(it.flow.from))
            };
            if followed >= needed && (needed == 1 || followed >= 2 * (samples.len() - followed)) {
                return Ok(if can_tell { Seen::Followed } else { Seen::NoDifference });
            } else if count(&samples, Seen::Spread) > 0 || samples.len() - followed >= needed.max(2) && attempt > 0 {
                break;
            }
        }
        Ok(samples.into_iter().map(|seen| seen.min(Seen::NoDifference)).min().unwrap_or(Seen::Nothing))
    }

    /// Runs several flows over one uplink of each sampled leaf. Returns the flows, grouped by their senders' leaf.
    fn share_uplinks(&mut self, layer: LinkLayer, attempt: usize) -> Result<BTreeMap<usize, Vec<Graded>>> {
        let proof = Proof::of(&self.ledger);
        let (wiring, mut aim) = (&proof.wiring, self.planner.aim(&proof, Width::Many));
        let is_meant = |nic: &usize| proof.fleet.link_layer(*nic) == Some(layer);
        let leaves = base::statistics::distinct(proof.nics().filter(is_meant).filter_map(|nic| wiring.leaf(nic)));
        let (mut wanted, mut only, mut busy) = (Vec::new(), HashMap::new(), HashSet::new());
        for &leaf in
            leaves.iter().cycle().skip(attempt).take(leaves.len()).filter(|leaf| wiring.tiers.exits(**leaf).len() > 1)
        {
            if wanted.len() == SAMPLES {
                break;
            }
            let exits = wiring.tiers.exits(leaf);
            let exit = exits[attempt * exits.len().div_ceil(ATTEMPTS) % exits.len()];
            let ends = |route: &Route| proof.evidence.settings.payload().order([route.from, route.to]);
            let is_free = |nic: &usize| wiring.leaf(*nic).is_some_and(|leaf| !busy.contains(&leaf));
            let senders = |ends: &[[usize; 2]]| {
                let others = HashSet::<_>::from_iter(ends.iter().filter_map(|[_, receiver]| wiring.leaf(*receiver)));
                HashMap::<_, _>::from_iter(ends.iter().map(|[sender, _]| (*sender, others.clone())))
            };
            aim.only = senders(&Vec::from_iter(
                self.placer
                    .over(exit)
                    .map(ends)
                    .filter(|it| wiring.leaf(it[0]) == Some(leaf) && it.iter().all(is_free)),
            ));
            aim.wanted = vec![(exit, SHARING_FLOWS.max(2 * Planner::flows_to_fill(&proof, exit) - 2))];
            let bunch = if aim.only.is_empty() { Vec::new() } else { self.placer.round(&aim) };
            let bunch = Vec::from_iter(bunch.into_iter().map(|(_, route)| ends(route)));
            if !bunch.is_empty() {
                only.extend(senders(&bunch));
                busy.extend(bunch.concat().into_iter().filter_map(|nic| wiring.leaf(nic)));
                wanted.push(aim.wanted[0]);
            }
        }
        (aim.wanted, aim.only) = (wanted, only);
        self.by_leaf(|it| it.run_over(Stage::Sharing, "whether flows keep to their paths", &aim))
    }

    fn part(&mut self, sharing: &BTreeMap<usize, Vec<Graded>>) -> Result<BTreeMap<usize, Vec<Graded>>> {
        let proof = Proof::of(&self.ledger);
        let mut aim = self.planner.aim(&proof, Width::Many);
        for (leaf, flows) in sharing {
            let ends = || flows.iter().map(|it| proof.evidence.settings.payload().order(it.ends()));
            let others = HashSet::<_>::from_iter(ends().filter_map(|[_, receiver]| proof.wiring.leaf(receiver)));
            aim.only.extend(ends().map(|[sender, _]| (sender, others.clone())));
            aim.wanted.extend(
                proof.wiring.tiers.exits(*leaf).iter().flat_map(|exit| Crossing::both(exit.link())).map(|it| (it, 1)),
            );
        }
        self.by_leaf(|it| it.run_over(Stage::Links, "the same senders on links of their own", &aim))
    }

    fn by_leaf(&mut self, run: impl FnOnce(&mut Self) -> Result<()>) -> Result<BTreeMap<usize, Vec<Graded>>> {
        let first = self.ledger.flows.len();
        run(self)?;
        let mut flows: BTreeMap<usize, Vec<Graded>> = BTreeMap::new();
        for flow in &self.ledger.flows[first..] {
            let [sender, _] = self.ledger.evidence.settings.payload().order(flow.ends());
            self.ledger
                .wiring
                .leaf(sender)
                .into_iter()
                .for_each(|leaf| flows.entry(leaf).or_default().push(flow.clone()));
        }
        Ok(flows)
    }

    /// `None` for a sample that says nothing.
    fn compare(&self, leaf: usize, sharing: &[Graded], apart: &[Graded]) -> Option<Seen> {
        let is_valid =
            |it: &Graded| it.outcome == Outcome::Measured && it.disturbed.is_none() && it.round == sharing[0].round;
        let together = sharing.iter().map(|it| it.gbps.filter(|_| is_valid(it))).sum::<Option<f64>>()?;
        let parted = apart.iter().filter(|it| it.round == apart[0].round).filter_map(|it| it.gbps);
        let wiring = &self.ledger.wiring;
        let link =
            wiring.tiers.exits(leaf).iter().filter_map(|exit| wiring.graph.links[exit.link()].gbps).reduce(f64::max);
        // If the link rates are unknown, assume at most twice the NICs' rate. A leaf with an uplink for each NIC needs
        // no faster links.
        let link = link.or(wiring.nic_gbps[leaf]
            .filter(|_| wiring.tiers.exits(leaf).len() >= wiring.tiers.nics[leaf] && sharing.len() >= SHARING_FLOWS)
            .map(|gbps| 2.0 * gbps));
        match parted.sum::<f64>() {
            _ if sharing.len() < 2 => None,
            parted if parted >= together * GAIN_APART => Some(Seen::Followed),
            _ if link.is_some_and(|gbps| together > gbps * CLEARLY_BETTER) => Some(Seen::Spread),
            _ => (apart.len() > 1 && apart.iter().all(|it| it.disturbed.is_none())).then_some(Seen::NoDifference),
        }
    }

    /// Loads all uplinks of each leaf at once, so that adaptively routed flows have no idle link to move to.
    fn load_one_way(&mut self) -> Result<()> {
        let leaves = base::statistics::distinct(self.ledger.nics().filter_map(|nic| self.ledger.wiring.leaf(nic)));
        let turns = leaves.len().min(SAMPLES);
        for turn in 0..turns {
            let proof = Proof::of(&self.ledger);
            let (senders, receivers): (Vec<_>, Vec<_>) =
                leaves.iter().copied().zip(0..).partition(|(_, place)| place % turns == turn);
            let receivers = HashSet::<_>::from_iter(receivers.into_iter().map(|(leaf, _)| leaf));
            let mut aim = self.planner.aim(&proof, Width::Usual);
            aim.wanted =
                senders.iter().flat_map(|(leaf, _)| proof.wiring.tiers.exits(*leaf)).map(|exit| (*exit, 1)).collect();
            let sends = |nic: &usize| proof.wiring.leaf(*nic).is_some_and(|leaf| !receivers.contains(&leaf));
            aim.only = proof.nics().filter(sends).map(|nic| (nic, receivers.clone())).collect();
            self.run_over(Stage::Links, "all of a leaf's uplinks at once", &aim)?;
        }
        Ok(())
    }

    /// Whether each pair of NICs was traced on the same path with every flow label.
    fn has_one_path(&self) -> bool {
        let is_one_wire = |crossing| self.ledger.wiring.graph.kind(crossing).is_one_wire();
        self.routes.all().chunk_by(|a, b| (a.from, a.to) == (b.from, b.to)).all(|routes| {
            routes.iter().all(|route| route.path == routes[0].path && route.path.round_trip().all(is_one_wire))
        })
    }

    /// Tests the paths with a bad link, if there is one. This is for when the sharing experiment was inconclusive,
    /// because the links are too fast for the NICs to fill or are faulty.
    fn by_a_bad_link(&mut self) -> Result<Paths> {
        if self.planner.draws {
            return Ok(Paths::Unknown);
        }
        self.believe(Paths::Fixed);
        self.settle(Planner::for_links)?;
        Ok(if self.contrast(TURNS)? == Some(0) { Paths::Fixed } else { Paths::Unknown })
    }

    /// If no experiment is conclusive, flows are placed as if their paths were fixed, and that is accepted unless the
    /// results contradict it. This is enough for InfiniBand's forwarding tables, and for traces that show only one
    /// path.
    fn try_as_fixed(&mut self, is_traced: bool) -> Result<Paths> {
        self.believe(Paths::Fixed);
        self.settle(Planner::for_links)?;
        self.load_one_way()?;
        // Flows that are spread carry more together than the one link that they were meant to share.
        if let Some(batch) = self.planner.shared_links(&Proof::of(&self.ledger)) {
            self.run_batch(batch)?;
        }
        if let Some(paths) = self.contradiction() {
            return Ok(paths);
        }
        if !self.planner.draws && self.is_faster_alone()? {
            return Ok(if is_traced { Paths::Unknown } else { Paths::Spread });
        }
        let proof = Proof::of(&self.ledger);
        let is_contradicted =
            proof.suspects().filter(|it| it.is_of_groups(&proof)).flat_map(|it| &it.misses).any(|miss| {
                let flow = &proof.flows[miss.flows[0]];
                miss.is_valid
                    && flow.way == Way::Placed
                    && !matches!(miss.candidates[0], Element::Link(_))
                    && miss.figure * CLEARLY_BETTER < miss.bar.limit
            });
        // Adaptively routed flows hit a bad link whichever uplink they were placed on. So if paths are fixed, another
        // uplink of the same switch must pass.
        let (graph, tiers) = (proof.wiring.graph, &proof.wiring.tiers);
        let stands_out = |suspect: &Suspect| {
            suspect.candidates.iter().all(|element| {
                let Element::Link(crossing) = *element else { return true };
                let exits = tiers.exits(graph.near(tiers.upwards(graph, crossing.link())).switch);
                let passes = |exit: &Crossing| {
                    graph.directions(exit.link()).all(|it| proof.passes(suspect.aspect, Element::Link(it)))
                };
                exits.len() < 2 || exits.iter().any(passes)
            })
        };
        let stand_out = proof.suspects().filter(|it| it.standing == Standing::Failed).all(stands_out);
        Ok(if is_traced || stand_out && !is_contradicted { Paths::Fixed } else { Paths::Unknown })
    }

    /// Whether the slowest placed flow is faster when it runs alone. That suggests adaptive routing, where many flows
    /// slow each other on a bad link but a single flow avoids it.
    fn is_faster_alone(&mut self) -> Result<bool> {
        let is_placed = |it: &&Graded| it.way == Way::Placed && it.stage == Stage::Links && it.at_once > 1;
        let placed = || self.ledger.flows.iter().filter(is_placed).filter(|it| it.disturbed.is_none());
        let rates = placed().filter_map(|it| Some((it.gbps?, it)));
        let Some((gbps, slowest @ &Graded { flow, round, .. })) = rates.min_by(|a, b| a.0.total_cmp(&b.0)) else {
            return Ok(false);
        };
        let bar = Proof::of(&self.ledger).bar(Aspect::Rate, Element::Rail(self.ledger.rail_of(flow.from)));
        // One bad uplink may slow only the flows of its own leaf, so try each end's leaf before the whole round.
        let leaf = |nic| self.ledger.wiring.leaf(nic);
        let middle_of = |sides: &[Side]| {
            let is_beside = |it: &&Graded| sides.iter().all(|side| leaf(it.end(*side)) == leaf(slowest.end(*side)));
            let rates =
                Vec::from_iter(placed().filter(|it| it.round == round).filter(is_beside).filter_map(|it| it.gbps));
            median(rates.iter().copied()).filter(|it| rates.len() >= FLOWS_OF_A_MEDIAN && *it < bar.clear)
        };
        let middle = [&[Side::From][..], &[Side::To], &[]].into_iter().find_map(middle_of);
        if gbps >= bar.limit && middle.is_none() {
            return Ok(false);
        }
        // The slowest of many flows was also the unluckiest with noise, so it must improve by a wide margin.
        let faster = (gbps * CLEARLY_BETTER * CLEARLY_BETTER).min(middle.map_or(f64::INFINITY, |it| it * GAIN_ALONE));
        self.run_all(Stage::Links, "the slowest of those flows alone", vec![vec![flow]])?;
        Ok(self.ledger.flows.last().is_some_and(|it| it.flow == flow && it.gbps > Some(faster)))
    }
}
