//! The stages of a run, in their order.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;

use super::evidence::{Kind, NicId, Stage};
use super::fleet::{self, Fleet};
use super::journal::Journal;
use super::judge::Analysis;
use super::limits::ClusterLimits;
use super::retest;
use super::schedule::{self, Flow, Round};
use super::settings::Settings;
use super::uplinks;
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

    /// Records a measurement for each flow. `title` tells the user which round it is.
    fn run(&mut self, fleet: &Fleet, round: &Round, title: &str, journal: &mut Journal) -> Result<()>;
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
    campaign.repeat_what_failed()?;
    campaign.retest()
}

fn check_choice_of_rails(journal: &Journal) -> Result<()> {
    let rails = fleet::rail_names(journal.evidence());
    let settings = &journal.evidence().settings;
    let unknown = |choice: &&String| !rails.is_empty() && !rails.iter().any(|rail| fleet::means(choice, rail));
    if let Some(choice) = settings.nics.iter().find(unknown) {
        fail!(Usage, "--nic {choice} is no rail of these hosts; they have {}", rails.join(", "));
    }
    for choice in settings.excluded_nics.iter().filter(unknown) {
        warn(format_args!("--exclude-nic {choice} is no rail of these hosts; they have {}", rails.join(", ")));
    }
    if !settings.excluded_nics.is_empty() && !rails.is_empty() && Fleet::of(journal.evidence()).rails.is_empty() {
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

    fn run_round(&mut self, mut round: Round, title: &str) -> Result<()> {
        let is_wanted = |flow: &Flow| round.stage == Stage::Retest || self.wanted[flow.from] || self.wanted[flow.to];
        round.flows.retain(|flow| is_wanted(flow) && self.is_available(flow.from) && self.is_available(flow.to));
        let turns = uplinks::in_turns(&self.fleet, std::mem::take(&mut round.flows), self.settings.traffic.bidir);
        let count = turns.len();
        if round.stage == Stage::Soak {
            round.seconds /= count as f64;
        }
        for (flows, turn) in turns.into_iter().zip(1..) {
            round.flows = flows;
            let title =
                if count == 1 { title.into() } else { format!("{title}, turn {turn} of {count} on shared PCIe links") };
            self.testbed.run(&self.fleet, &round, &title, self.journal)?;
        }
        Ok(())
    }

    /// `name` is what the user is told of these `count` rounds.
    fn run_all(
        &mut self,
        stage: Stage,
        name: &str,
        count: usize,
        rounds: impl IntoIterator<Item = Vec<Flow>>,
    ) -> Result<()> {
        rounds.into_iter().zip(1..).try_for_each(|(flows, number)| {
            self.run_round(Round::new(stage, &self.settings, flows), &format!("{name}, round {number} of {count}"))
        })
    }

    fn run_alone(&mut self, name: &str, flows: Vec<Flow>) -> Result<()> {
        let rounds = schedule::alone(&self.fleet, flows);
        self.run_all(Stage::Retest, name, rounds.len(), rounds)
    }

    /// A round on host memory, then one for each NIC's first GPU, and so on.
    fn run_loopbacks(&mut self, name: &str, flows: Vec<Flow>) -> Result<()> {
        let mut rounds: BTreeMap<_, Vec<Flow>> = BTreeMap::new();
        for flow in flows {
            rounds.entry((flow.memory != Kind::Host, flow.gpu)).or_default().push(flow);
        }
        self.run_all(Stage::Loopback, name, rounds.len(), rounds.into_values())
    }

    fn loopback(&mut self) -> Result<()> {
        let nics = 0..self.fleet.nics.len();
        let mut all: Vec<Flow> =
            nics.flat_map(|nic| schedule::loopbacks(&self.fleet, nic, self.settings.memory)).collect();
        self.run_loopbacks("loopback", all.clone())?;

        // The whole host goes again, so that a NIC that is slow only beside the others is so twice.
        let company = |flow: &Flow| (self.fleet.nics[flow.from].host, flow.memory, flow.gpu);
        let doubts: HashSet<_> = retest::loopbacks_together(&self.analysis()).iter().map(company).collect();
        all.retain(|flow| doubts.contains(&company(flow)));
        self.run_loopbacks("loopback again on hosts in doubt", all)?;
        self.run_alone("loopback of one NIC at a time", retest::loopbacks_alone(&self.analysis()))
    }

    /// Each measurement that showed an earlier run's failure, in the company that it had then. The stages before have
    /// repeated the loopbacks and the soak.
    fn repeat_what_failed(&mut self) -> Result<()> {
        let mut rounds: BTreeMap<_, Vec<Flow>> = BTreeMap::new();
        let mut planned = HashSet::new();
        for shown in self.journal.evidence().open_findings.iter().flat_map(|open| &open.shown_by) {
            let Some(flow) = shown.flow(&self.fleet).filter(|flow| flow.from != flow.to && shown.stage != Stage::Soak)
            else {
                continue;
            };
            if (self.wanted[flow.from] || self.wanted[flow.to]) && planned.insert((flow, shown.stage)) {
                let barrier = shown.times.filter(|_| shown.stage != Stage::Retest).map(|times| times.barrier);
                rounds.entry((shown.stage, barrier)).or_default().push(flow);
            }
        }
        let alone = rounds.remove(&(Stage::Retest, None)).unwrap_or_default();
        let together = rounds
            .into_iter()
            .flat_map(|((stage, _), flows)| schedule::together(flows).into_iter().map(move |flows| (stage, flows)));
        let together: Vec<_> = together.collect();
        let count = together.len();
        for ((stage, flows), number) in together.into_iter().zip(1..) {
            let title = format!("what failed under load before, round {number} of {count}");
            self.run_round(Round::new(stage, &self.settings, flows), &title)?;
        }
        self.run_alone("what failed alone before", alone)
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
            self.run_all(Stage::Pairs, "pairs", count, rounds)?;
        } else {
            self.run_all(Stage::Pairs, "pairs", pairs.len(), pairs.clone())?;
        }
        if self.settings.cross_rail {
            let rounds = schedule::cross_rail(&self.fleet, &rails, memory);
            self.run_all(Stage::CrossRail, "cross-rail", rounds.len(), rounds)?;
        }
        if let Some(seconds) = self.settings.soak_seconds {
            // A soak changes partners, or a dip could never be laid at one end.
            let count = pairs.len();
            for (flows, number) in pairs.into_iter().zip(1..) {
                self.run_round(Round::of_soak(seconds, count, flows), &format!("soak, round {number} of {count}"))?;
            }
        }
        Ok(())
    }

    fn retest(&mut self) -> Result<()> {
        for pass in 1..=RETEST_PASSES {
            let flows = retest::plan(&self.analysis(), &|nic| self.is_available(nic));
            if flows.is_empty() {
                break;
            }
            self.run_alone(&format!("retest {pass} of suspects alone"), flows)?;
        }
        Ok(())
    }
}
