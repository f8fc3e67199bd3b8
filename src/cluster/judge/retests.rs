//! What to measure next, alone, so that the part is isolated.

use std::collections::{HashMap, HashSet};

use super::Case;
use super::fault::{Basis, Fault};
use super::trial::{Symptom, Trial, partners};
use super::wire::Charge;
use crate::cluster::evidence::{Kind, Side};
use crate::cluster::schedule::Job;
use crate::cluster::verdict::{Grade, Part};

/// Good partners that a suspect meets in each direction.
const WITNESSES: usize = 2;
/// How far along its rail a suspect looks for a partner, each way.
const NEIGHBOURS: usize = 16;
/// A partner is passed over for a farther one for each time it has this many jobs, and is spared beyond the most.
const JOBS_OF_A_PARTNER: usize = 4;
const MOST_JOBS_OF_A_PARTNER: usize = 32;
/// A congested fabric has thousands of slow pairs, and a sample of them tells as much.
const REPEATS_PER_HOST: usize = 2;

struct Retests<'c, 'a> {
    case: &'c Case<'a>,
    is_available: &'c dyn Fn(usize) -> bool,
    /// By rail, the NICs that can vouch for another.
    good: Vec<Vec<usize>>,
    jobs_of_host: HashMap<usize, usize>,
    jobs: Vec<Job>,
}

impl Case<'_> {
    /// Nothing, once no further measurement would change the verdict.
    pub fn retests(&self, is_available: &dyn Fn(usize) -> bool) -> Vec<Job> {
        let is_good = |nic: &usize| self.proven[*nic] && self.faults[*nic].is_none() && is_available(*nic);
        let good = self.fleet.rails.iter().map(|rail| rail.nics.iter().copied().filter(is_good).collect()).collect();
        let mut retests = Retests { case: self, is_available, good, jobs_of_host: HashMap::new(), jobs: Vec::new() };
        for nic in self.nics() {
            if retests.is_open(nic) {
                retests.question(nic);
            }
        }
        retests.repeat_the_unexplained();
        retests.sample_slow_rails();
        let mut asked = HashSet::new();
        retests.jobs.into_iter().filter(|job| asked.insert(*job)).collect()
    }
}

impl Retests<'_, '_> {
    fn add(&mut self, job: Job) {
        for nic in [job.from, job.to] {
            *self.jobs_of_host.entry(self.case.fleet.nics[nic].host).or_default() += 1;
        }
        self.jobs.push(job);
    }

    fn add_with(&mut self, nic: usize, side: Side, partner: usize, memory: Kind) {
        let (from, to) = if side == Side::From { (nic, partner) } else { (partner, nic) };
        self.add(Job { from, to, memory });
    }

    fn load(&self, nic: usize) -> usize {
        self.jobs_of_host.get(&self.case.fleet.nics[nic].host).copied().unwrap_or(0)
    }

    /// A good NIC of `rail` that is near in the host list, and so likely on the same switch, which takes the fabric
    /// out of the question. The side alternates with each one `taken`, since a switch ends somewhere.
    fn partner(&self, nic: usize, rail: usize, taken: &[usize]) -> Option<usize> {
        let (good, host) = (&self.good[rail], |nic: usize| self.case.fleet.nics[nic].host);
        let (before, after) = good.split_at(good.partition_point(|other| host(*other) < host(nic)));
        let pick = |side: &mut dyn Iterator<Item = &usize>| {
            let strangers = side.copied().filter(|other| host(*other) != host(nic) && !taken.contains(other));
            let free = strangers.take(NEIGHBOURS).filter(|other| self.load(*other) < MOST_JOBS_OF_A_PARTNER);
            free.min_by_key(|other| self.load(*other) / JOBS_OF_A_PARTNER)
        };
        let (before, after) = (pick(&mut before.iter().rev()), pick(&mut after.iter()));
        if taken.len().is_multiple_of(2) { before.or(after) } else { after.or(before) }
    }

    /// What the inventory, loopback or its own counters have failed needs no further trial.
    fn is_open(&self, nic: usize) -> bool {
        let is_open = |fault: &Fault| fault.grade != Grade::Fail || fault.basis == Basis::Outward;
        (self.is_available)(nic) && self.case.moves_data(nic) && self.case.faults[nic].as_ref().is_none_or(is_open)
    }

    fn question(&mut self, nic: usize) {
        let (case, asked) = (self.case, self.jobs.len());
        for side in Side::BOTH {
            if case.suspicion(nic, side).is_some() || !case.direction(nic, side).any(Trial::is_clean) {
                self.find_witnesses(nic, side);
            }
        }
        let charges: Vec<Charge> = Side::BOTH.iter().filter_map(|side| case.charge(nic, *side)).collect();
        if let Some(gravest) = charges.iter().max_by_key(|charge| charge.flaw).filter(|_| self.jobs.len() == asked) {
            charges.iter().for_each(|charge| self.meet_neighbours(nic, charge.side));
            self.isolate(nic, gravest);
        }
    }

    /// Behind a switch with bad uplinks no NIC is known to be good, yet each is fine with the one next to it.
    fn meet_neighbours(&mut self, nic: usize, side: Side) {
        let case = self.case;
        let (rail, met) = (&case.fleet.rails[case.rail_of(nic)].nics, partners(nic, case.direction(nic, side)));
        let (before, after) = rail.split_at(rail.partition_point(|other| *other < nic));
        let nearest =
            |side: &mut dyn Iterator<Item = &usize>| side.take(NEIGHBOURS).copied().find(|other| self.is_open(*other));
        for neighbour in [nearest(&mut before.iter().rev()), nearest(&mut after[1..].iter())].into_iter().flatten() {
            if !met.contains(&neighbour) {
                self.add_with(nic, side, neighbour, case.memory());
            }
        }
    }

    fn find_witnesses(&mut self, nic: usize, side: Side) {
        let case = self.case;
        let retests = case.direction(nic, side).filter(|trial| trial.is_alone() && case.proven[trial.partner(nic)]);
        let mut taken = partners(nic, retests);
        while taken.len() < WITNESSES
            && let Some(partner) = self.partner(nic, case.rail_of(nic), &taken)
        {
            taken.push(partner);
            self.add_with(nic, side, partner, case.memory());
        }
    }

    /// The trials that tell apart the parts of a NIC that has been charged.
    fn isolate(&mut self, nic: usize, charge: &Charge) {
        let case = self.case;
        // The same partner, alone as before, so that the memory is all that changes.
        let mut flawed = case.witnessed(nic, charge.side).filter(|trial| trial.is_alone() && !trial.is_clean());
        if let Some(trial) = flawed.next().filter(|_| case.needs_host_memory(nic, charge)) {
            self.add(Job { from: trial.from, to: trial.to, memory: Kind::Host });
        }
        let is_undetermined = case.faults[nic].as_ref().is_some_and(|fault| fault.part == Part::Undetermined);
        if is_undetermined && !case.loopbacks(nic, case.memory()).any(Trial::is_alone) {
            self.add(Job { from: nic, to: nic, memory: case.memory() });
        }
        if charge.flaw.symptom == Symptom::Dead
            && !case.trials(nic).any(|trial| trial.is_alone() && case.crosses_rails(trial))
        {
            self.look_for_a_swap(nic);
        }
    }

    /// Two dead NICs of one host may each be plugged into the other's rail.
    fn look_for_a_swap(&mut self, nic: usize) {
        let case = self.case;
        let is_dead =
            |other: &usize| case.charge(*other, Side::From).is_some_and(|charge| charge.flaw.symptom == Symptom::Dead);
        let dead: Vec<usize> = case.fleet.by_host[case.fleet.nics[nic].host].clone().filter(is_dead).collect();
        for &other in dead.iter().filter(|other| **other != nic && dead.len() <= 4) {
            if let Some(partner) = self.partner(nic, case.rail_of(other), &[]) {
                self.add_with(nic, Side::From, partner, case.memory());
            }
        }
    }

    /// The same pair again, on new queue pairs and so on another path.
    fn repeat_the_unexplained(&mut self) {
        let case = self.case;
        // A NIC that has witnesses to meet may yet explain its trials.
        let questioned: HashSet<usize> =
            self.jobs.iter().flat_map(|job| [job.from, job.to]).filter(|nic| !case.proven[*nic]).collect();
        for trial in case.unexplained().filter(|trial| case.is_repeatable(trial)) {
            let is_free = |nic: usize| {
                (self.is_available)(nic) && !questioned.contains(&nic) && self.load(nic) < REPEATS_PER_HOST
            };
            if trial.ends().all(is_free) && case.repeat_of(trial).is_none() {
                self.add(Job { from: trial.from, to: trial.to, memory: case.memory() });
            }
        }
    }

    /// One pair alone tells a rail that is always slow from one that is slow under load.
    fn sample_slow_rails(&mut self) {
        let case = self.case;
        for (rail, yardstick) in case.wire.iter().enumerate() {
            let is_sampled = |nic: &usize| case.ordinary(*nic).any(|trial| trial.is_alone() && trial.is_clean());
            if let [a, b, ..] = self.good[rail][..]
                && yardstick.missed_by_rail().is_some()
                && !self.good[rail].iter().any(is_sampled)
            {
                Side::BOTH.into_iter().for_each(|side| self.add_with(a, side, b, case.memory()));
            }
        }
    }
}
