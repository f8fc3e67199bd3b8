//! Bursts over every cable and link in turn, which show one that is slow and loses nothing, and the trials of those that
//! fall short.

use std::collections::{BTreeMap, HashMap, HashSet};

use engine::probe::messages::{BurstOrder, BurstResult};
use engine::probe::{NARROW_BURST, WIDE_BURST};
use judge::evidence::Side;
use judge::proof::{Element, SEVERAL_PLANES};
use judge::watch::{Sample, Shown, Symptom, blame, grade_burst};

use super::loss_trials::Scene;
use super::nics::Nic;
use super::samples;
use super::ways::{Way, Ways};

/// Each part has a burst in so many rounds. Where only busy NICs reach it, it has one in every fourth such sweep.
const ROUNDS_OF_A_SWEEP: u64 = 60;
const SWEEPS_WHILE_BUSY: u64 = 4;
const ROUNDS_TO_ANSWER: u64 = 6;
const ROUNDS_OF_A_TRIAL: u64 = 120;
/// In seconds at its port's rate: what a NIC may send or receive in each round, which is 0.05%, and what it may save up.
const ALLOWANCE: f64 = 250e-6;
const MOST_SAVED: f64 = 30e-3;
/// A burst stops trying at this share of what like paths reach.
const ENOUGH: f64 = 0.9;

/// Paths of like NICs over as many links are alike.
type Class = (Option<u64>, usize);

struct Tried {
    way: Way,
    shown: Shown,
    best_gbps: f64,
    /// How many bursts it has had. The first is narrow.
    bursts: u32,
}

struct Trial {
    began: u64,
    parts: Vec<Element>,
    /// The first is the slow path. The others are added once that has been confirmed.
    tried: Vec<Tried>,
}

struct Pending {
    round: u64,
    way: Way,
    is_wide: bool,
    /// The number of its trial, and its place there.
    of: Option<(u64, usize)>,
}

pub struct Bursts {
    parts: Vec<Element>,
    /// The last round in which a burst has shown each to be fast enough.
    proved: HashMap<Element, u64>,
    /// The best rates that have been reached, in rising order. The least of them is what is expected, so that one stray
    /// figure sets no bar.
    best: HashMap<Class, [f64; 3]>,
    /// By NIC, when it last spent some of its allowance, and what was left then.
    saved: Vec<(u64, f64)>,
    pending: HashMap<u64, Pending>,
    numbered: u64,
    trials: BTreeMap<u64, Trial>,
    /// In this round, each path that has had a wide burst between idle NICs or has passed, and its rate if it did.
    pub seen: Vec<(Way, Option<f64>)>,
    pub orders: HashMap<usize, Vec<BurstOrder>>,
}

fn class(ways: &Ways, way: &Way) -> Class {
    let rate = |nic: usize| ways.fleet.rails[ways.fleet.nics[nic].rail].rate_gbps.map(|gbps| gbps as u64);
    (rate(way.from).min(rate(way.to)), way.links.len().max(usize::from(ways.wiring.are_apart(way.from, way.to))))
}

fn has_a_busy_end(nics: &[Nic], way: &Way) -> bool {
    nics[way.from].is_busy() || nics[way.to].is_busy()
}

impl Bursts {
    pub fn new(ways: &Ways) -> Self {
        let cables = (0..ways.fleet.nics.len()).flat_map(|nic| Side::BOTH.map(|side| Element::Cable(nic, side)));
        Self {
            parts: ways.wiring.graph.crossings().map(Element::Link).chain(cables).collect(),
            proved: HashMap::new(),
            best: HashMap::new(),
            saved: vec![(0, MOST_SAVED); ways.fleet.nics.len()],
            pending: HashMap::new(),
            numbered: 0,
            trials: BTreeMap::new(),
            seen: Vec::new(),
            orders: HashMap::new(),
        }
    }

    /// Whether a burst has shown its rate within the last few sweeps, or may yet do so in the first ones.
    pub fn is_proved(&self, round: u64, part: Element) -> bool {
        round < self.proved.get(&part).unwrap_or(&0) + 2 * SWEEPS_WHILE_BUSY * ROUNDS_OF_A_SWEEP
    }

    pub fn has_just_passed(&self, round: u64, part: Element) -> bool {
        self.proved.get(&part).is_some_and(|last| round <= last + ROUNDS_OF_A_SWEEP / 2)
    }

    /// Longer paths count too. The only bursts within a leaf may be those over a slow cable, which would set its own bar.
    fn expected(&self, ways: &Ways, way: &Way) -> Option<f64> {
        let (rate, links) = class(ways, way);
        let alike = self.best.iter().filter(|(class, _)| class.0 == rate && class.1 >= links);
        alike.map(|(_, best)| best[0]).reduce(f64::max).filter(|gbps| *gbps > 0.0)
    }

    fn left(&self, round: u64, nic: usize) -> f64 {
        MOST_SAVED.min(self.saved[nic].1 + ALLOWANCE * (round - self.saved[nic].0) as f64)
    }

    /// A NIC has one burst in a round.
    fn can_run(&self, round: u64, ways: &Ways, way: &Way) -> bool {
        let can = |nic: usize| {
            ways.contacts[nic].is_some_and(|it| it.takes_bursts)
                && self.saved[nic].0 < round
                && self.left(round, nic) > 0.0
        };
        can(way.from) && can(way.to)
    }

    fn order(&mut self, scene: &Scene, way: Way, is_wide: bool, of: Option<(u64, usize)>) {
        let Some(to) = scene.ways.contacts[way.to] else { return };
        let cost = if is_wide { 4 * WIDE_BURST } else { 2 * NARROW_BURST }.as_secs_f64();
        [way.from, way.to]
            .into_iter()
            .for_each(|nic| self.saved[nic] = (scene.round, self.left(scene.round, nic) - cost));
        self.numbered += 1;
        let enough_gbps =
            self.expected(scene.ways, &way).map(|gbps| gbps * if is_wide { 1.0 / SEVERAL_PLANES } else { ENOUGH });
        let order = BurstOrder { id: self.numbered, to, lane: way.lane, enough_gbps, is_wide };
        self.orders.entry(way.from).or_default().push(order);
        self.pending.insert(order.id, Pending { round: scene.round, way, is_wide, of });
    }

    pub fn take(&mut self, scene: &Scene, BurstResult { id, gbps }: BurstResult) {
        let Some(Pending { way, is_wide, of, .. }) = self.pending.remove(&id) else { return };
        let Some(best) = gbps.into_iter().flatten().reduce(f64::max) else { return };
        let known = self.best.entry(class(scene.ways, &way)).or_default();
        known[0] = known[0].max(best);
        known.sort_by(f64::total_cmp);
        let Some(expected) = self.expected(scene.ways, &way) else { return };
        let (limit, parts) = (expected / SEVERAL_PLANES, scene.ways.elements(&way));
        let shown = match has_a_busy_end(scene.nics, &way) {
            _ if best >= limit => Shown::Clean,
            false if is_wide => grade_burst(gbps, limit),
            _ => Shown::Open,
        };
        self.proved.extend(parts.iter().filter(|_| shown == Shown::Clean).map(|part| (*part, scene.round)));
        let is_telling = shown == Shown::Clean || !has_a_busy_end(scene.nics, &way);
        if let Some(tried) = of.and_then(|(number, place)| self.trials.get_mut(&number)?.tried.get_mut(place)) {
            (tried.shown, tried.best_gbps) = (shown, tried.best_gbps.max(best));
        } else if shown != Shown::Clean && is_telling && of.is_none() {
            let is_wire = |part: &&Element| !part.is_group(scene.ways.wiring.graph);
            let is_tried =
                self.trials.values().any(|it| parts.iter().filter(is_wire).any(|part| it.parts.contains(part)));
            if !is_tried
                && !parts.iter().any(|part| scene.named.contains(part))
                && self.trials.len() < scene.most_trials()
            {
                let tried = vec![Tried { way: way.clone(), shown, best_gbps: best, bursts: 1 }];
                self.trials.insert(id, Trial { began: scene.round, parts, tried });
            }
        }
        let is_seen = shown == Shown::Clean || is_telling && is_wide;
        self.seen.extend(is_seen.then_some((way, (shown == Shown::Clean).then_some(best))));
    }

    /// Orders this round's bursts, and gives the verdicts of the trials that are over. Bursts would only stall on the
    /// parts that are `losing`.
    pub fn advance(&mut self, scene: &mut Scene, losing: &HashSet<Element>) -> Vec<(Vec<Element>, Symptom)> {
        self.pending.retain(|_, it| scene.round < it.round + ROUNDS_TO_ANSWER);
        let mut found = Vec::new();
        for (number, mut trial) in std::mem::take(&mut self.trials) {
            match self.try_further(scene, number, &mut trial) {
                Some(verdict) => found.extend(verdict),
                None => drop(self.trials.insert(number, trial)),
            }
        }
        let (round, sweep) = (scene.round, scene.round / ROUNDS_OF_A_SWEEP);
        let due = self.parts.iter().skip((round % ROUNDS_OF_A_SWEEP) as usize).step_by(ROUNDS_OF_A_SWEEP as usize);
        let is_due = |part: &&Element| self.proved.get(part).is_none_or(|last| last + ROUNDS_OF_A_SWEEP / 2 <= round);
        // A part that is slow is tried more often, and with wide bursts, so that its repair shows soon.
        let mut slow = Vec::from_iter(scene.named.iter().filter(|_| round.is_multiple_of(ROUNDS_OF_A_SWEEP / 3)));
        slow.sort();
        for part in
            Vec::from_iter(slow.into_iter().chain(due.filter(is_due)).copied().filter(|part| !losing.contains(part)))
        {
            let is_busy = |way: &Way| has_a_busy_end(scene.nics, way);
            let cost = |ways: &Ways, way: &Way| {
                let is_near = part.nic().is_some() && !ways.wiring.are_apart(way.from, way.to) && !way.links.is_empty();
                (!self.can_run(round, ways, way), is_busy(way), is_near)
            };
            let way = scene.ways.choose(part, scene.bad, cost).filter(|way| self.can_run(round, scene.ways, way));
            if let Some(way) = way.filter(|way| !is_busy(way) || sweep.is_multiple_of(SWEEPS_WHILE_BUSY)) {
                self.order(scene, way, scene.named.contains(&part), None);
            }
        }
        found
    }

    /// `None` while it goes on. Wide bursts run one at a time, since they would slow each other on the suspect.
    fn try_further(
        &mut self,
        scene: &mut Scene,
        number: u64,
        trial: &mut Trial,
    ) -> Option<Option<(Vec<Element>, Symptom)>> {
        let (first, is_late) = (&trial.tried[0], scene.round > trial.began + ROUNDS_OF_A_TRIAL);
        if self.pending.values().any(|it| it.of.is_some_and(|(own, _)| own == number))
            || scene.awaits_a_check(&first.way)
        {
            return None;
        } else if (first.bursts > 1 || is_late) && first.shown != Shown::Bad
            || trial.parts.iter().any(|it| scene.named.contains(it))
        {
            return Some(None);
        } else if first.shown == Shown::Bad && trial.tried.len() == 1 {
            let is_unfit = |way: &Way| has_a_busy_end(scene.nics, way);
            let ways = samples::around(scene.ways, &first.way, scene.bad, is_unfit);
            scene.check_beside(&first.way, &ways);
            trial.tried.extend(ways.into_iter().skip(1).map(|way| Tried {
                way,
                shown: Shown::Open,
                best_gbps: 0.0,
                bursts: 0,
            }));
        }
        let is_due = |it: &Tried| it.shown == Shown::Open && it.bursts < 3 && scene.ways.is_usable(&it.way);
        let is_final = is_late || !trial.tried.iter().any(is_due);
        // Where many paths share a NIC with the first, its allowance does not last for a wide burst on each.
        let Way { from, to, .. } = trial.tried[0].way;
        let has_had_no_turn =
            |it: &Tried| it.shown == Shown::Open && it.bursts < 2 && (it.way.from == from || it.way.to == to);
        trial.tried.retain(|it| !(is_late && has_had_no_turn(it)));
        let sample = |it: &Tried| Sample { elements: scene.ways.elements(&it.way), shown: it.shown };
        let samples = Vec::from_iter(trial.tried.iter().map(sample));
        let named = blame(scene.ways.wiring.graph, &samples, is_final).filter(|_| trial.tried.len() > 1);
        let is_its =
            |it: &Sample| it.shown == Shown::Bad && named.iter().flatten().any(|part| it.elements.contains(part));
        let bad =
            Vec::from_iter(trial.tried.iter().zip(&samples).filter(|(_, it)| is_its(it)).map(|(it, _)| it.best_gbps));
        if let Some(named) = named.filter(|_| bad.len() > 1) {
            let (gbps, expected) =
                (bad.iter().copied().fold(0.0, f64::max), self.expected(scene.ways, &trial.tried[0].way)?);
            return Some(Some((named, Symptom::Slow { gbps, expected, paths: bad.len() })));
        } else if is_final {
            return Some(None);
        }
        let is_wide = trial.tried.iter().all(|it| it.bursts > 0 || !is_due(it));
        for (place, tried) in trial.tried.iter_mut().enumerate().filter(|(_, it)| is_wide || it.bursts == 0) {
            if is_due(tried) && self.can_run(scene.round, scene.ways, &tried.way) {
                tried.bursts += 1;
                self.order(scene, tried.way.clone(), is_wide, Some((number, place)));
                if is_wide {
                    break;
                }
            }
        }
        None
    }
}
