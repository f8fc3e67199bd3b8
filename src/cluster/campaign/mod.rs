//! The stages of a run, in their order.

mod incast;
mod leaf_loads;
mod links;
mod node;
mod pairs;
mod thinning;

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use anyhow::Result;

use super::cabling;
use super::discovery::{Asker, Counters, Discovery};
use super::evidence::{Kind, NicId, Stage};
use super::fleet::{self, Fleet};
use super::journal::Journal;
use super::judge::Analysis;
use super::judge::rules::slower;
use super::limits::ClusterLimits;
use super::question::{Answer, Question};
use super::retest;
use super::schedule::{self, Flow, Round};
use super::settings::Settings;
use super::uplinks;
use super::verdict::Paths;
use super::wiring::Wiring;
use crate::fabric::graph::{Crossing, Path};
use crate::fabric::routes::Routes;
use crate::failure::fail;
use crate::text::warn;
pub use node::check_node;
use pairs::Pairing;

/// Each pass of retests can raise new questions; these many settle all that the planner asks.
const RETEST_PASSES: usize = 5;
/// Two for host memory, and once that is cleared two for the GPU's.
const DRIFT_PASSES: usize = 4;

/// Where rounds are run: real hosts, or a simulation.
pub trait Testbed {
    /// Records each host's survey, or why it has none.
    fn survey(&mut self, journal: &mut Journal) -> Result<()>;

    /// Whether the host can be given flows now.
    fn reaches(&self, host: usize) -> bool;

    /// Puts each question to its host. A host that does not answer in time is left out, and is not lost by that.
    fn ask(
        &mut self,
        title: &str,
        questions: Vec<(usize, Question)>,
        journal: &mut Journal,
    ) -> Result<Vec<(usize, Answer)>>;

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
    routes: Rc<Routes>,
    /// Whether flows have been seen to keep to their routes.
    paths: Paths,
    /// The number of the last round, of this run or of one that it carries on.
    round: u32,
}

/// Tests every NIC that has not `passed` before.
pub fn run(
    testbed: &mut dyn Testbed,
    journal: &mut Journal,
    limits: &ClusterLimits,
    discovery: &Discovery,
    passed: &HashSet<NicId>,
) -> Result<()> {
    testbed.survey(journal)?;
    journal.settle_op();
    check_choice_of_rails(journal)?;
    let settings = journal.evidence().settings.clone();
    let fleet = Fleet::of(journal.evidence());
    let wanted = fleet.nics.iter().map(|nic| !passed.contains(&*nic.id)).collect();
    cabling::check(journal.evidence())?;
    let mut learned = discovery.learn(Asker { testbed, journal, fleet: &fleet })?;
    cabling::check(journal.evidence())?;
    let counters = Counters::read(&mut Asker { testbed, journal, fleet: &fleet }, &learned)?;
    let routes = Rc::new(std::mem::take(&mut learned.routes));
    let earlier = journal.evidence().all_measurements().chain(&journal.evidence().link_measurements);
    let earlier = earlier.chain(&journal.evidence().incast_measurements);
    let round = earlier.filter_map(|measurement| measurement.round).max().unwrap_or(0);
    let mut campaign =
        Campaign { testbed, journal, limits, settings, fleet, wanted, routes, paths: Paths::Unknown, round };
    campaign.measure()?;
    let Campaign { testbed, journal, fleet, routes, .. } = campaign;
    learned.routes = Rc::into_inner(routes).expect("every stage is over");
    counters.compare(&mut Asker { testbed, journal, fleet: &fleet }, &mut learned)
}

pub(super) fn check_choice_of_rails(journal: &Journal) -> Result<()> {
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
    fn measure(&mut self) -> Result<()> {
        self.loopback()?;
        let pairs = self.wire()?;
        self.run_alone(
            "one pair of each slow rail",
            retest::samples_of_slow_rails(&self.analysis(), &|nic| self.is_available(nic)),
        )?;
        self.thin_out(|_, _| ())?;
        self.cross_links()?;
        self.soak(pairs)?;
        self.repeat_what_failed()?;
        if self.retest()? {
            // NICs that have been cleared meanwhile may reach further links.
            self.cross_links()?;
        }
        self.load_leaves()?;
        self.incast()
    }

    fn analysis(&self) -> Analysis<'_> {
        Analysis::new(&self.fleet, self.journal.evidence(), self.limits)
    }

    fn is_available(&self, nic: usize) -> bool {
        self.fleet.nics[nic].is_up() && self.testbed.reaches(self.fleet.nics[nic].host)
    }

    fn path_of(&self, flow: &Flow) -> Option<Path> {
        self.routes.path(flow.from, flow.to, flow.label)
    }

    /// Splits the flows of a round so that none share a PCIe link that they would fill, or a link that they are known to take.
    fn turns(&self, stage: Stage, flows: Vec<Flow>) -> Vec<Vec<Flow>> {
        let turns = uplinks::in_turns(&self.fleet, flows, self.settings.traffic.bidir);
        if self.settings.is_a_check {
            return node::with_a_cpu_each(turns);
        }
        if stage == Stage::Sharing || self.paths == Paths::Spread {
            return turns;
        }
        let links = |flow: &Flow| -> Vec<usize> {
            self.path_of(flow)
                .iter()
                .flat_map(|path| path.loaded(self.settings.payload()))
                .map(Crossing::index)
                .collect()
        };
        turns.into_iter().flat_map(|flows| schedule::pack(flows, links)).collect()
    }

    fn run_round(&mut self, mut round: Round, title: &str) -> Result<()> {
        let is_for_all = round.stage == Stage::Retest || round.stage.is_of_links();
        let is_wanted = |flow: &Flow| is_for_all || self.wanted[flow.from] || self.wanted[flow.to];
        round.flows.retain(|flow| is_wanted(flow) && self.is_available(flow.from) && self.is_available(flow.to));
        let turns = self.turns(round.stage, std::mem::take(&mut round.flows));
        let count = turns.len();
        if round.stage.is_soak() {
            round.seconds /= count.max(1) as f64;
            round.interval = self.settings.soak_interval(round.seconds);
        }
        for (flows, turn) in turns.into_iter().zip(1..) {
            self.round += 1;
            round.paths = flows.iter().map(|flow| self.path_of(flow)).collect();
            (round.flows, round.number) = (flows, self.round);
            let title =
                if count == 1 { title.into() } else { format!("{title}, turn {turn} of {count} on shared links") };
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
        let all: Vec<Flow> = nics.flat_map(|nic| schedule::loopbacks(&self.fleet, nic, self.settings.memory)).collect();
        self.run_loopbacks("loopback", all.clone())?;
        self.confirm_loopbacks(all)
    }

    /// Repeats those of `all` that are in doubt.
    fn confirm_loopbacks(&mut self, mut all: Vec<Flow>) -> Result<()> {
        // The whole host goes again, so that a NIC that is slow only beside the others is so twice.
        let company = |flow: &Flow| (self.fleet.nics[flow.from].host, flow.memory, flow.gpu);
        let doubts: HashSet<_> = retest::loopbacks_together(&self.analysis()).iter().map(company).collect();
        let may_run: HashSet<Flow> = all.iter().copied().collect();
        all.retain(|flow| doubts.contains(&company(flow)));
        self.run_loopbacks("loopback again on hosts in doubt", all)?;
        let mut alone = retest::loopbacks_alone(&self.analysis());
        alone.retain(|flow| may_run.contains(flow));
        self.run_alone("loopback of one NIC at a time", alone)?;
        if self.journal.evidence().baseline.is_some() {
            for _ in 0..DRIFT_PASSES {
                self.run_alone("loopbacks under their baseline", slower::loopbacks_to_confirm(&self.analysis()))?;
            }
        }
        Ok(())
    }

    /// Each measurement that showed an earlier run's failure, in the company that it had then. The stages before have
    /// repeated the loopbacks and the soak.
    fn repeat_what_failed(&mut self) -> Result<()> {
        let mut rounds: BTreeMap<_, Vec<Flow>> = BTreeMap::new();
        let mut planned = HashSet::new();
        for shown in self.journal.evidence().open_findings.iter().flat_map(|open| &open.shown_by) {
            let Some(flow) = shown.flow(&self.fleet).filter(|flow| flow.from != flow.to && !shown.stage.is_soak())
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

    /// Gives the rounds in which each NIC meets its partners.
    fn wire(&mut self) -> Result<Vec<Vec<Flow>>> {
        let memory = self.settings.memory;
        let rails = self.usable_nics();
        let wiring = Wiring::of(&self.fleet, self.journal.evidence());
        let pairing = Pairing {
            fleet: &self.fleet,
            wiring: &wiring,
            routes: &self.routes,
            settings: &self.settings,
            rails: &rails,
        };
        let (pairs, sample) = (pairing.rounds(), pairing.sample());
        if self.settings.all_pairs {
            let (count, rounds) = schedule::all_pairs(&rails, memory);
            self.run_all(Stage::Pairs, "pairs", count, rounds)?;
        } else {
            self.run_all(Stage::Pairs, "pairs", pairs.len(), pairs.clone())?;
        }
        self.run_all(Stage::Pairs, "paths that no source tells", sample.len(), sample)?;
        if self.settings.cross_rail {
            let rounds = schedule::cross_rail(&self.fleet, &rails, memory);
            self.run_all(Stage::CrossRail, "cross-rail", rounds.len(), rounds)?;
        }
        Ok(pairs)
    }

    /// A soak changes partners, or a dip could never be laid at one end.
    fn soak(&mut self, pairs: Vec<Vec<Flow>>) -> Result<()> {
        let Some(seconds) = self.settings.soak_seconds else { return Ok(()) };
        self.load_leaves()?;
        let on_links = self.rounds_to_soak().into_iter().map(|flows| (Stage::LinkSoak, flows));
        let rounds: Vec<_> = pairs.into_iter().map(|flows| (Stage::Soak, flows)).chain(on_links).collect();
        let count = rounds.len();
        rounds.into_iter().zip(1..).try_for_each(|((stage, flows), number)| {
            self.run_round(
                Round { stage, ..Round::of_soak(seconds, count, flows) },
                &format!("soak, round {number} of {count}"),
            )
        })
    }

    /// Says whether there was anything to retest.
    fn retest(&mut self) -> Result<bool> {
        for pass in 1..=RETEST_PASSES {
            let flows =
                self.thin_out(|it, analysis| retest::plan(analysis, &it.routes, &|nic| it.is_available(nic)))?;
            if flows.is_empty() {
                return Ok(pass > 1);
            }
            self.run_alone(&format!("retest {pass} of suspects alone"), flows)?;
        }
        self.thin_out(|_, _| true)
    }
}
