//! The stages that judge the links between switches, with flows between NICs that are known to be good.

use std::collections::HashSet;

use anyhow::Result;

use super::{Campaign, leaf_loads};
use crate::cluster::evidence::{Side, Stage};
use crate::cluster::judge::Analysis;
use crate::cluster::judge::measurement::GradedMeasurement;
use crate::cluster::judge::rules::leaves;
use crate::cluster::schedule::{self, Flow, Round};
use crate::cluster::verdict::Paths;
use crate::fabric::placement::Placer;
use crate::fabric::routes::Route;

/// A leaf with one tested NIC and 32 uplinks needs as many.
const MOST_ROUNDS: usize = 64;
/// A suspect that is cleared alone may leave others in doubt, and one that is not needs up to three flows.
const PASSES: usize = 4;
const ROUNDS_ALONE: usize = 24;
/// Of the flows that fell short on links that are all clear, so many are repeated in a pass.
const UNEXPLAINED_REPEATS: usize = 8;
/// Placed rounds that a soak repeats.
const SOAKED_ROUNDS: usize = 4;

impl Campaign<'_> {
    /// By NIC: it can show what a link carries.
    pub(super) fn sound_nics(&self, Analysis { graded, faults }: &Analysis) -> Vec<bool> {
        graded.nics().map(|nic| graded.is_reference[nic] && faults.is_clear(nic) && self.is_available(nic)).collect()
    }

    fn flow_of(&self, route: &Route) -> Flow {
        Flow { label: route.label, ..Flow::new(route.from, route.to, self.settings.memory) }
    }

    /// Finds out whether flows keep to their paths, and crosses the links if they may.
    pub(super) fn cross_links(&mut self) -> Result<()> {
        let Some(graph) = self.journal.evidence().fabric.as_ref().map(|fabric| fabric.graph.clone()) else {
            return Ok(());
        };
        let routes = self.routes.clone();
        if routes.all().is_empty() {
            return Ok(());
        }
        let mut placer = Placer::new(&graph, routes.all(), self.settings.payload());
        if self.journal.evidence().link_measurements.is_empty() && self.settings.measures_bandwidth() {
            let analysis = self.analysis();
            let sound = self.sound_nics(&analysis);
            let is_usable = |it: &Route| {
                sound[it.from] && sound[it.to] && self.fleet.nics[it.from].rail == self.fleet.nics[it.to].rail
            };
            let flows = placer
                .sharing_round(&analysis.graded.wiring.tiers, is_usable)
                .iter()
                .map(|it| self.flow_of(it))
                .collect();
            self.run_round(Round::new(Stage::Sharing, &self.settings, flows), "whether flows keep to their paths")?;
        }
        if self.paths == Paths::Unknown {
            self.paths = self.analysis().graded.placed.paths;
        }
        if self.paths == Paths::Spread {
            return Ok(());
        }
        let mut rounds = 0;
        for _ in 0..PASSES {
            let suspects = loop {
                let analysis = self.analysis();
                let (sound, placed) = (self.sound_nics(&analysis), &analysis.graded.placed);
                let rank = |route: &Route| {
                    let crosses_rails = self.fleet.nics[route.from].rail != self.fleet.nics[route.to].rail;
                    (sound[route.from] && sound[route.to] && !(crosses_rails && placed.are_rails_isolated))
                        .then_some(crosses_rails.into())
                };
                let flows: Vec<Flow> =
                    placer.next_round(&placed.elimination, rank).iter().map(|it| self.flow_of(it)).collect();
                if flows.is_empty() || rounds == MOST_ROUNDS {
                    break self.suspects_alone(&analysis);
                }
                rounds += 1;
                self.run_round(
                    Round::new(Stage::Links, &self.settings, flows),
                    &format!("links between switches, round {rounds}"),
                )?;
            };
            if suspects.is_empty() {
                break;
            }
            self.run_all(Stage::Alone, "suspect links alone", suspects.len(), suspects)?;
        }
        Ok(())
    }

    /// Rounds that repeat a flow of each suspect, with nothing else on its hosts or its switches.
    fn suspects_alone(&self, Analysis { graded, .. }: &Analysis) -> Vec<Vec<Flow>> {
        let placed = &graded.placed;
        let can_run = |flow: &Flow| self.is_available(flow.from) && self.is_available(flow.to);
        let unconfirmed = placed.elimination.suspects.iter().filter(|suspect| !placed.is_confirmed(graded, suspect));
        let of_suspects = unconfirmed
            .filter_map(|suspect| placed.flows(graded, &suspect.observations).rfind(|it| can_run(&it.flow())));
        let unexplained = placed.unexplained(graded).filter(|flows| !placed.is_bad_route(flows)).map(|flows| flows[0]);
        let flows = of_suspects.chain(unexplained.filter(|it| can_run(&it.flow())).take(UNEXPLAINED_REPEATS));
        let graph = graded.wiring.graph;
        let needs = |measured: &&GradedMeasurement| -> Vec<usize> {
            let loaded = measured.path().into_iter().flat_map(|path| path.loaded(self.settings.payload()));
            let switches = loaded.flat_map(|crossing| [graph.near(crossing).switch, graph.far(crossing).switch]);
            switches.chain(measured.ends().map(|nic| graph.switches.len() + graded.host_of(nic))).collect()
        };
        let rounds = schedule::pack(flows.collect(), needs).into_iter().take(ROUNDS_ALONE);
        rounds.map(|round| round.iter().map(|measured| measured.flow()).collect()).collect()
    }

    /// Where flows may not keep to their paths, a leaf's uplinks are judged by what they carry together.
    pub(super) fn load_leaves(&mut self) -> Result<()> {
        if self.paths == Paths::Fixed || !self.settings.measures_bandwidth() {
            return Ok(());
        }
        let analysis = self.analysis();
        let graded = &analysis.graded;
        let is_done = graded.on_links.iter().any(|measured| measured.measurement.stage == Stage::Load);
        let is_named = graded.placed.elimination.suspects.iter().any(|it| graded.placed.is_confirmed(graded, it));
        if is_done || is_named {
            return Ok(());
        }
        let sound = self.sound_nics(&analysis);
        let all = (0..graded.wiring.graph.switches.len()).flat_map(|leaf| Side::BOTH.map(|side| (leaf, side)));
        let rounds = leaf_loads::rounds(graded, &sound, all.collect(), &HashSet::new());

        self.run_all(Stage::Load, "all of each leaf's uplinks at once", rounds.len(), rounds)?;

        let graded = self.analysis().graded;
        let short: Vec<(usize, Side)> = leaves::short(&graded).iter().map(|load| (load.leaf, load.side)).collect();
        let rounds = leaf_loads::rounds(&graded, &sound, short.clone(), &short.iter().map(|(leaf, _)| *leaf).collect());
        self.run_all(Stage::Load, "leaves that fell short, with other partners", rounds.len(), rounds)
    }

    /// The first placed rounds, which cross the most links, without the flows that fell short.
    pub(super) fn rounds_to_soak(&self) -> Vec<Vec<Flow>> {
        let graded = self.analysis().graded;
        let is_meant = |stage| stage == if self.paths == Paths::Spread { Stage::Load } else { Stage::Links };
        let clean: Vec<_> = graded
            .on_links
            .iter()
            .filter(|it| is_meant(it.measurement.stage) && it.is_clean() && !self.routes.all().is_empty())
            .collect();
        let rounds = clean.chunk_by(|a, b| a.measurement.round == b.measurement.round).take(SOAKED_ROUNDS);
        rounds.map(|round| round.iter().map(|measured| measured.flow()).collect()).collect()
    }
}
