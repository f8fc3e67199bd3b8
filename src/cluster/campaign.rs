//! The stages of a run, in their order.

use std::collections::HashSet;

use anyhow::Result;

use super::evidence::{NicId, Stage};
use super::fleet::{self, Fleet};
use super::journal::Journal;
use super::judge::Analysis;
use super::limits::ClusterLimits;
use super::retest;
use super::schedule::{self, Flow, Round};
use super::settings::Settings;
use crate::failure::fail;
use crate::text::warn;

/// Each pass of retests can raise new questions; these many settle all that the planner asks.
const RETEST_PASSES: usize = 5;

/// Where rounds are run: real hosts, or a simulation.
pub trait Testbed {
    /// Records each host's survey, or why it has none.
    fn survey(&mut self, journal: &mut Journal) -> Result<()>;

    /// Whether the host can be given flows now.
    fn reaches(&self, host: usize) -> bool;

    /// Records a measurement for each flow. The round is number `place.0` of `place.1` in its stage.
    fn run(&mut self, fleet: &Fleet, round: &Round, place: (usize, usize), journal: &mut Journal) -> Result<()>;
}

struct Campaign<'a> {
    testbed: &'a mut dyn Testbed,
    journal: &'a mut Journal,
    limits: &'a ClusterLimits,
    settings: Settings,
    fleet: Fleet,
    /// By NIC. The others serve only as partners.
    wanted: Vec<bool>,
}

/// Tests every NIC that has not `passed` before.
pub fn run(
    testbed: &mut dyn Testbed,
    journal: &mut Journal,
    limits: &ClusterLimits,
    passed: &HashSet<NicId>,
) -> Result<()> {
    testbed.survey(journal)?;
    check_choice_of_rails(journal)?;
    let settings = journal.evidence().settings.clone();
    let fleet = Fleet::of(journal.evidence());
    let wanted = fleet.nics.iter().map(|nic| !passed.contains(&*nic.id)).collect();
    let mut campaign = Campaign { testbed, journal, limits, settings, fleet, wanted };
    campaign.loopback()?;
    campaign.wire()?;
    campaign.retest()
}

fn check_choice_of_rails(journal: &Journal) -> Result<()> {
    let rails = fleet::rail_names(&journal.evidence().hosts);
    let settings = &journal.evidence().settings;
    let unknown = |choice: &&String| !rails.is_empty() && !rails.iter().any(|rail| fleet::means(choice, rail));
    if let Some(choice) = settings.nics.iter().find(unknown) {
        fail!(Usage, "--nic {choice} is no rail of these hosts; they have {}", rails.join(", "));
    }
    for choice in settings.excluded_nics.iter().filter(unknown) {
        warn(format_args!("--exclude-nic {choice} is no rail of these hosts; they have {}", rails.join(", ")));
    }
    if !rails.is_empty() && Fleet::of(journal.evidence()).rails.is_empty() {
        fail!(Usage, "--exclude-nic leaves none of {}", rails.join(", "));
    }
    Ok(())
}

impl Campaign<'_> {
    fn analysis(&self) -> Analysis<'_> {
        Analysis::new(&self.fleet, self.journal.evidence(), self.limits)
    }

    fn is_available(&self, nic: usize) -> bool {
        self.fleet.nics[nic].is_up() && self.testbed.reaches(self.fleet.nics[nic].host)
    }

    fn run_round(&mut self, mut round: Round, place: (usize, usize)) -> Result<()> {
        let is_wanted = |flow: &Flow| round.stage == Stage::Retest || self.wanted[flow.from] || self.wanted[flow.to];
        round.flows.retain(|flow| is_wanted(flow) && self.is_available(flow.from) && self.is_available(flow.to));
        if round.flows.is_empty() { Ok(()) } else { self.testbed.run(&self.fleet, &round, place, self.journal) }
    }

    fn run_all(&mut self, stage: Stage, count: usize, rounds: impl IntoIterator<Item = Vec<Flow>>) -> Result<()> {
        let mut rounds = rounds.into_iter().zip(1..);
        rounds.try_for_each(|(flows, number)| self.run_round(Round::new(stage, &self.settings, flows), (number, count)))
    }

    fn run_alone(&mut self, flows: Vec<Flow>) -> Result<()> {
        let rounds = schedule::alone(&self.fleet, flows);
        self.run_all(Stage::Retest, rounds.len(), rounds)
    }

    fn loopback(&mut self) -> Result<()> {
        let memories = self.settings.memories();
        let flows = |nics: std::ops::Range<usize>, memory| nics.map(move |nic| Flow { from: nic, to: nic, memory });
        let everywhere: Vec<_> =
            memories.iter().map(|&memory| flows(0..self.fleet.nics.len(), memory).collect()).collect();
        self.run_all(Stage::Loopback, memories.len(), everywhere)?;

        // The whole host goes again, so that a NIC that is slow only beside the others is so twice.
        let doubts = retest::loopbacks_together(&self.analysis());
        let again = |&memory: &_| {
            let doubted = doubts.iter().filter(|flow| flow.memory == memory);
            let mut hosts: Vec<_> = doubted.map(|flow| self.fleet.nics[flow.from].host).collect();
            hosts.dedup();
            hosts.into_iter().flat_map(|host| flows(self.fleet.by_host[host].clone(), memory)).collect()
        };
        let again: Vec<_> = memories.iter().map(again).collect();
        self.run_all(Stage::Loopback, memories.len(), again)?;
        self.run_alone(retest::loopbacks_alone(&self.analysis()))
    }

    /// By rail, the NICs that can move data to another host.
    fn usable_nics(&self) -> Vec<Vec<usize>> {
        let faults = self.analysis().faults;
        let is_usable = |nic: &usize| self.is_available(*nic) && faults.moves_data(*nic);
        self.fleet.rails.iter().map(|rail| rail.nics.iter().copied().filter(is_usable).collect()).collect()
    }

    fn wire(&mut self) -> Result<()> {
        let memory = self.settings.memory;
        let rails = self.usable_nics();
        let pairs = schedule::pairs(&rails, memory);
        if self.settings.all_pairs {
            let (count, rounds) = schedule::all_pairs(&rails, memory);
            self.run_all(Stage::Pairs, count, rounds)?;
        } else {
            self.run_all(Stage::Pairs, pairs.len(), pairs.clone())?;
        }
        if self.settings.cross_rail {
            let rounds = schedule::cross_rail(&self.fleet, &rails, memory);
            self.run_all(Stage::CrossRail, rounds.len(), rounds)?;
        }
        if let Some(seconds) = self.settings.soak_seconds {
            // A soak changes partners, or a dip could never be laid at one end.
            let count = pairs.len();
            for (flows, number) in pairs.into_iter().zip(1..) {
                self.run_round(Round::of_soak(seconds, count, flows), (number, count))?;
            }
        }
        Ok(())
    }

    fn retest(&mut self) -> Result<()> {
        for _ in 0..RETEST_PASSES {
            let flows = retest::plan(&self.analysis(), &|nic| self.is_available(nic));
            if flows.is_empty() {
                break;
            }
            self.run_alone(flows)?;
        }
        Ok(())
    }
}
