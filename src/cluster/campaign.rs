//! The stages of a run, in their order.

use std::collections::HashSet;

use anyhow::Result;

use super::evidence::{Endpoint, Stage};
use super::fleet::{self, Fleet};
use super::journal::Journal;
use super::judge::Case;
use super::limits::Limits;
use super::schedule::{self, Job, Round};
use super::settings::Settings;
use crate::failure::fail;
use crate::text::warn;

/// Each pass of retests can raise new questions; these many settle all that the judge knows to ask.
const RETEST_PASSES: usize = 5;

/// Where rounds are run: real hosts, or a simulation.
pub trait Testbed {
    /// Records each host's survey, or why it has none.
    fn survey(&mut self, journal: &mut Journal) -> Result<()>;

    /// Whether the host can be given jobs now.
    fn reaches(&self, host: usize) -> bool;

    /// Records a measurement for each job. The round is number `place.0` of `place.1` in its stage.
    fn run(&mut self, fleet: &Fleet, round: &Round, place: (usize, usize), journal: &mut Journal) -> Result<()>;
}

struct Campaign<'a> {
    testbed: &'a mut dyn Testbed,
    journal: &'a mut Journal,
    limits: &'a Limits,
    settings: Settings,
    fleet: Fleet,
    /// By NIC. The others serve only as partners.
    wanted: Vec<bool>,
}

/// Tests every NIC that has not `passed` before.
pub fn run(
    testbed: &mut dyn Testbed,
    journal: &mut Journal,
    limits: &Limits,
    passed: &HashSet<Endpoint>,
) -> Result<()> {
    testbed.survey(journal)?;
    check_choice_of_rails(journal)?;
    let (settings, fleet) = (journal.evidence().settings.clone(), Fleet::of(journal.evidence()));
    let wanted = fleet.nics.iter().map(|nic| !passed.contains(&*nic.endpoint)).collect();
    let mut campaign = Campaign { testbed, journal, limits, settings, fleet, wanted };
    campaign.loopback()?;
    campaign.wire()?;
    campaign.retest()
}

fn check_choice_of_rails(journal: &Journal) -> Result<()> {
    let (rails, settings) = (fleet::rail_names(&journal.evidence().hosts), &journal.evidence().settings);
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
    fn case(&self) -> Case<'_> {
        Case::new(&self.fleet, self.journal.evidence(), self.limits)
    }

    fn is_available(&self, nic: usize) -> bool {
        self.fleet.nics[nic].is_up() && self.testbed.reaches(self.fleet.nics[nic].host)
    }

    fn play(&mut self, mut round: Round, place: (usize, usize)) -> Result<()> {
        let is_wanted = |job: &Job| round.stage == Stage::Retest || self.wanted[job.from] || self.wanted[job.to];
        round.jobs.retain(|job| is_wanted(job) && self.is_available(job.from) && self.is_available(job.to));
        if round.jobs.is_empty() { Ok(()) } else { self.testbed.run(&self.fleet, &round, place, self.journal) }
    }

    fn play_all(&mut self, stage: Stage, count: usize, rounds: impl IntoIterator<Item = Vec<Job>>) -> Result<()> {
        let mut rounds = rounds.into_iter().zip(1..);
        rounds.try_for_each(|(jobs, number)| self.play(Round::new(stage, &self.settings, jobs), (number, count)))
    }

    fn play_alone(&mut self, jobs: Vec<Job>) -> Result<()> {
        let rounds = schedule::alone(&self.fleet, jobs);
        self.play_all(Stage::Retest, rounds.len(), rounds)
    }

    fn loopback(&mut self) -> Result<()> {
        let memories = self.settings.memories();
        let jobs = |nics: std::ops::Range<usize>, memory| nics.map(move |nic| Job { from: nic, to: nic, memory });
        let everywhere: Vec<_> =
            memories.iter().map(|&memory| jobs(0..self.fleet.nics.len(), memory).collect()).collect();
        self.play_all(Stage::Loopback, memories.len(), everywhere)?;

        // The whole host goes again, so that a NIC that is slow only beside the others is so twice.
        let doubts = self.case().doubtful_loopbacks();
        let again = |&memory: &_| {
            let doubted = doubts.iter().filter(|job| job.memory == memory);
            let mut hosts: Vec<_> = doubted.map(|job| self.fleet.nics[job.from].host).collect();
            hosts.dedup();
            hosts.into_iter().flat_map(|host| jobs(self.fleet.by_host[host].clone(), memory)).collect()
        };
        let again: Vec<_> = memories.iter().map(again).collect();
        self.play_all(Stage::Loopback, memories.len(), again)?;
        self.play_alone(self.case().doubtful_loopbacks())
    }

    /// By rail, the NICs that can move data to another host.
    fn players(&self) -> Vec<Vec<usize>> {
        let case = self.case();
        let plays = |nic: &usize| self.is_available(*nic) && case.moves_data(*nic);
        self.fleet.rails.iter().map(|rail| rail.nics.iter().copied().filter(plays).collect()).collect()
    }

    fn wire(&mut self) -> Result<()> {
        let (memory, rails) = (self.settings.memory, self.players());
        let pairs = schedule::pairs(&rails, memory);
        if self.settings.all_pairs {
            let (count, rounds) = schedule::all_pairs(&rails, memory);
            self.play_all(Stage::Pairs, count, rounds)?;
        } else {
            self.play_all(Stage::Pairs, pairs.len(), pairs.clone())?;
        }
        if self.settings.cross_rail {
            let rounds = schedule::cross_rail(&self.fleet, &rails, memory);
            self.play_all(Stage::CrossRail, rounds.len(), rounds)?;
        }
        if let Some(seconds) = self.settings.soak_seconds {
            // A soak changes partners, or a dip could never be laid at one end.
            let count = pairs.len();
            for (jobs, number) in pairs.into_iter().zip(1..) {
                self.play(Round::of_soak(seconds, count, jobs), (number, count))?;
            }
        }
        Ok(())
    }

    fn retest(&mut self) -> Result<()> {
        for _ in 0..RETEST_PASSES {
            let jobs = self.case().retests(&|nic| self.is_available(nic));
            if jobs.is_empty() {
                break;
            }
            self.play_alone(jobs)?;
        }
        Ok(())
    }
}
