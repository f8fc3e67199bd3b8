//! The flows whose paths are known, and what they say of the links.

use std::collections::{BTreeMap, HashSet};

use super::fault::Faults;
use super::graded::Graded;
use super::measurement::{GradedMeasurement, Symptom};
use super::sharing;
use crate::cluster::evidence::Stage;
use crate::cluster::schedule::Flow;
use crate::cluster::verdict::{Grade, Paths};
use crate::fabric::elimination::{Elimination, Observation, Seen, Suspect};
use crate::fabric::placement::FLOWS_TO_BLAME;

pub struct Placed {
    pub paths: Paths,
    pub elimination: Elimination,
    /// No flow from one rail to another moved anything, so those say nothing of any link.
    pub are_rails_isolated: bool,
    /// The flawed flows that were clean when they were repeated alone.
    pub accidents: usize,
    /// By observation, its place among all measurements: first those of the NICs, then those of the links.
    places: Vec<usize>,
}

impl Default for Placed {
    fn default() -> Self {
        Self {
            paths: Paths::Unknown,
            elimination: Elimination::default(),
            are_rails_isolated: false,
            accidents: 0,
            places: Vec::new(),
        }
    }
}

impl Placed {
    /// Of the measurements of these `stages`.
    pub fn of(graded: &Graded, faults: &Faults, stages: &[Stage]) -> Self {
        let all = graded.measurements.iter().chain(&graded.on_links).enumerate();
        let is_placed =
            |measured: &GradedMeasurement| measured.path().is_some() && stages.contains(&measured.measurement.stage);
        let (places, placed): (Vec<usize>, Vec<&GradedMeasurement>) =
            all.filter(|(_, measured)| is_placed(measured)).unzip();
        let mut across = placed.iter().filter(|it| graded.crosses_rails(it) && !it.is_void()).peekable();
        let are_rails_isolated = across.peek().is_some() && across.all(|measured| measured.shows(Symptom::Dead));
        let fine_alone: HashSet<Flow> =
            placed.iter().filter(|it| it.is_retest() && it.is_clean()).map(|it| it.flow()).collect();
        let pairs = graded.evidence.fabric.iter().flat_map(|fabric| &fabric.rerouted);
        let rerouted: HashSet<(usize, usize)> =
            pairs.filter_map(|[from, to]| graded.fleet.find(from).zip(graded.fleet.find(to))).collect();
        let paths = sharing::paths(graded);
        let mut accidents = 0;
        let mut seen = |measured: &GradedMeasurement| {
            if paths == Paths::Spread
                || rerouted.contains(&(measured.from, measured.to))
                || are_rails_isolated && graded.crosses_rails(measured)
            {
                return Seen::Void;
            }
            let Some(flaw) = measured.flaw() else { return if measured.is_clean() { Seen::Clean } else { Seen::Void } };
            let are_ends_sound = measured.ends().all(|nic| graded.is_reference[nic] && faults.is_clear(nic));
            match flaw.symptom {
                _ if !are_ends_sound || measured.measurement.memory != graded.memory() => Seen::Void,
                // A link's checksums catch damage, and only a run of latency alone crosses the links to time them.
                Symptom::Corrupt => Seen::Void,
                Symptom::Late if graded.evidence.settings.measures_bandwidth() => Seen::Void,
                _ if fine_alone.contains(&measured.flow()) => {
                    accidents += usize::from(flaw.grade == Grade::Fail);
                    Seen::Void
                }
                Symptom::Dead => Seen::Dead,
                Symptom::Slow | Symptom::Dip | Symptom::Lossy | Symptom::Late => Seen::Short,
            }
        };
        let observations: Vec<Observation> =
            placed.iter().filter_map(|it| Some(Observation { path: it.path()?, seen: seen(it) })).collect();
        let elimination = Elimination::of(graded.wiring.graph, &observations, graded.evidence.settings.payload());
        Self { paths, elimination, are_rails_isolated, accidents, places }
    }

    pub fn flows<'g, 'a>(
        &'g self,
        graded: &'g Graded<'a>,
        observations: &'g [usize],
    ) -> impl DoubleEndedIterator<Item = &'g GradedMeasurement<'a>> + Clone {
        observations.iter().map(|observation| {
            let place = self.places[*observation];
            graded.measurements.get(place).unwrap_or_else(|| &graded.on_links[place - graded.measurements.len()])
        })
    }

    /// Enough flows have failed on it, and one of them with nothing else on its switches.
    pub fn is_confirmed(&self, graded: &Graded, suspect: &Suspect) -> bool {
        suspect.observations.len() >= FLOWS_TO_BLAME
            && self.flows(graded, &suspect.observations).any(|measured| measured.measurement.stage == Stage::Alone)
    }

    /// The flows that failed on links that are all clear, those of one route together.
    pub fn unexplained<'g, 'a>(
        &'g self,
        graded: &'g Graded<'a>,
    ) -> impl Iterator<Item = Vec<&'g GradedMeasurement<'a>>> {
        let mut routes: BTreeMap<_, Vec<&GradedMeasurement>> = BTreeMap::new();
        let fails = |it: &&GradedMeasurement| it.flaw().is_some_and(|flaw| flaw.grade == Grade::Fail);
        for measured in self.flows(graded, &self.elimination.unexplained).filter(fails) {
            routes.entry((measured.from, measured.to, measured.measurement.flow_label)).or_default().push(measured);
        }
        routes.into_values()
    }

    /// The same flow has failed twice alone.
    pub fn is_bad_route(&self, flows: &[&GradedMeasurement]) -> bool {
        flows.iter().filter(|measured| measured.measurement.stage == Stage::Alone).count() >= 2
    }

    /// The places of the NICs' measurements whose flaws are the links' to answer for.
    pub fn excuses(&self, graded: &Graded) -> Vec<usize> {
        let confirmed = || self.elimination.suspects.iter().filter(|suspect| self.is_confirmed(graded, suspect));
        let bad: HashSet<_> = confirmed().flat_map(|suspect| &suspect.crossings).collect();
        let Graded { wiring, evidence, .. } = graded;
        let planes: HashSet<usize> = bad.iter().map(|it| wiring.tiers.plane[wiring.graph.near(**it).switch]).collect();
        let judged = self
            .elimination
            .suspects
            .iter()
            .flat_map(|suspect| &suspect.observations)
            .chain(&self.elimination.unexplained);
        let judged: HashSet<usize> = judged.map(|observation| self.places[*observation]).collect();
        let is_excused = |(place, measured): &(usize, &GradedMeasurement)| match (measured.flaw(), measured.path()) {
            (None, _) => false,
            (Some(flaw), _) if flaw.symptom == Symptom::Corrupt => false,
            _ if judged.contains(place) => true,
            (Some(flaw), Some(path)) if flaw.symptom == Symptom::Dead => path.round_trip().any(|it| bad.contains(&it)),
            (_, Some(path)) => path.loaded(evidence.settings.payload()).any(|it| bad.contains(&it)),
            (_, None) => {
                let may_cross =
                    |nic: usize| wiring.leaf(nic).is_some_and(|leaf| planes.contains(&wiring.tiers.plane[leaf]));
                wiring.are_apart(measured.from, measured.to)
                    && measured.ends().all(|nic| graded.is_reference[nic] && may_cross(nic))
            }
        };
        graded.measurements.iter().enumerate().filter(is_excused).map(|(place, _)| place).collect()
    }
}
