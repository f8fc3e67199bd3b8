//! A NIC is blamed for what happens between hosts only on the word of two partners that are known to be good.

use std::collections::HashSet;

use super::fault::{Basis, Fault};
use super::loopback::is_of_the_port;
use super::paths::{COMMON, COMMON_AT_LEAST};
use super::trial::{Flaw, Symptom, Trial, partners, typical};
use super::yardstick::{CLEARLY, Yardstick, clearly_better};
use super::{Case, median};
use crate::cluster::count;
use crate::cluster::evidence::{Class, Kind, Reading, Side, Stage};
use crate::cluster::fleet::Rail;
use crate::cluster::verdict::{Grade, Part};

/// One direction of a NIC that is flawed with good partners.
pub struct Charge<'t, 'a> {
    pub side: Side,
    pub trial: &'t Trial<'a>,
    pub flaw: Flaw,
    partners: usize,
    retested: bool,
}

impl<'a> Case<'a> {
    pub(super) fn grade_wire(&mut self) {
        let readings = |&nic: &usize| -> Vec<&Reading> {
            let sound = |trial: &&Trial| trial.ends().all(|end| self.faults[end].is_none());
            let scheduled = self.ordinary(nic).filter(|trial| trial.measurement.stage == Stage::Pairs);
            scheduled.filter(sound).map(Trial::reading).filter(|reading| reading.error.is_none()).collect()
        };
        let yardstick = |rail: &Rail| {
            let readings: Vec<_> = rail.nics.iter().map(readings).collect();
            let yardstick = Yardstick::for_wire(&readings, rail.rate_gbps, self.limits);
            let far =
                yardstick.median_us.and_then(|median| self.far_latency(rail, median * self.limits.latency_factor));
            far.map_or(yardstick, |far| yardstick.for_long_paths(far, self.limits))
        };
        self.wire = self.fleet.rails.iter().map(yardstick).collect();
        for index in 0..self.trials.len() {
            let trial = &self.trials[index];
            if !trial.is_loopback() {
                self.trials[index].outcome = self.outcome(trial, &self.yardstick(trial));
            }
        }
    }

    /// The latency of the rail's long paths, as across a fabric's tiers: those over `ceiling`, if they are common
    /// even without the NICs that are late with everyone.
    fn far_latency(&self, rail: &Rail, ceiling: f64) -> Option<f64> {
        let scheduled = |nic, side| self.direction(nic, side).filter(|trial| !trial.is_alone());
        let latencies = |nic, side| scheduled(nic, side).filter_map(|trial| trial.reading().latency_us);
        let is_late =
            |nic: &usize| Side::BOTH.iter().any(|side| latencies(*nic, *side).all(|latency| latency > ceiling));
        let late: HashSet<usize> = rail.nics.iter().copied().filter(is_late).collect();
        let trials = rail.nics.iter().flat_map(|nic| scheduled(*nic, Side::From));
        let rest = trials.filter(|trial| !trial.ends().any(|nic| late.contains(&nic)));
        let (far, near): (Vec<f64>, Vec<f64>) =
            rest.filter_map(|trial| trial.reading().latency_us).partition(|latency| *latency > ceiling);
        let is_common = far.len() >= COMMON_AT_LEAST && far.len() as f64 >= COMMON * (far.len() + near.len()) as f64;
        median(far).filter(|_| is_common)
    }

    pub(super) fn yardstick(&self, trial: &Trial) -> Yardstick {
        let (here, there) = (&self.wire[self.rail_of(trial.from)], &self.wire[self.rail_of(trial.to)]);
        if self.crosses_rails(trial) { here.across(there) } else { *here }
    }

    pub(super) fn describe(&self, trial: &Trial, flaw: Flaw) -> String {
        self.yardstick(trial).describe(trial, flaw.symptom)
    }

    pub(super) fn judge_wire(&mut self) {
        let is_proven = |nic| Side::BOTH.iter().all(|side| self.direction(nic, *side).any(Trial::is_clean));
        self.proven = self.nics().map(|nic| self.faults[nic].is_none() && is_proven(nic)).collect();
        self.blame_each(Self::fault_on_wire);
    }

    /// The trials of one direction that a good partner vouches for.
    pub(super) fn witnessed(&self, nic: usize, side: Side) -> impl Iterator<Item = &Trial<'a>> + Clone {
        self.direction(nic, side).filter(move |trial| !trial.is_void() && self.proven[trial.partner(nic)])
    }

    /// A flaw with two good partners. A part of fixed capacity cannot also give a figure that is clearly fine.
    pub(super) fn suspicion(&self, nic: usize, side: Side) -> Option<Charge<'_, 'a>> {
        let flawed = self.witnessed(nic, side).filter(|trial| !trial.is_clean());
        let (trial, flaw) = typical(flawed.clone())?;
        let (partners, retested) = (partners(nic, flawed.clone()).len(), flawed.clone().any(Trial::is_alone));
        let is_cleared = self.direction(nic, side).any(|other| clearly_better(other, trial, flaw.symptom));
        (partners >= 2 && !is_cleared).then_some(Charge { side, trial, flaw, partners, retested })
    }

    /// A suspicion that holds in most trials and in half of the retests; without retests, in all trials.
    pub(super) fn charge(&self, nic: usize, side: Side) -> Option<Charge<'_, 'a>> {
        let suspicion = self.suspicion(nic, side)?;
        let tally = |alone_only: bool| {
            let trials = self.witnessed(nic, side).filter(|trial| !alone_only || trial.is_alone());
            (trials.clone().filter(|trial| !trial.is_clean()).count(), trials.count())
        };
        let holds = match (tally(false), tally(true)) {
            ((flawed, all), (_, 0)) => flawed == all,
            ((flawed, all), (flawed_alone, alone)) => 2 * flawed > all && 2 * flawed_alone >= alone,
        };
        holds.then_some(suspicion)
    }

    fn fault_on_wire(&self, nic: usize) -> Option<Fault> {
        let charges: Vec<Charge> = Side::BOTH.iter().filter_map(|side| self.charge(nic, *side)).collect();
        let charge = charges.iter().max_by_key(|charge| charge.flaw)?;
        let direction = match (charges.len(), charge.side, charge.flaw.symptom) {
            (2, ..) => "in both directions",
            (_, Side::From, Symptom::Late) => "when it reads",
            (_, Side::To, Symptom::Late) => "when it is read",
            (_, Side::From, _) => "when it sends",
            (_, Side::To, _) => "when it receives",
        };
        let (part, reason, basis) = self.isolate(nic, charge);
        let evidence = format!(
            "{} {direction}, with {}, {}; {reason}",
            self.describe(charge.trial, charge.flaw),
            count(charge.partners, "good partner"),
            if charge.retested { "also alone" } else { "not retested" },
        );
        let fault = Fault::new(charge.flaw.grade, part, evidence).basis(basis);
        Some(match (self.other_rail_reached(nic), part) {
            (Some(rail), _) => Fault {
                evidence: format!("it reaches rail {rail} and not its own"),
                ..fault
                    .action("Its cable is swapped with another of this host's: plug each into its own rail.")
                    .basis(Basis::Own)
            },
            (_, Part::Undetermined) => {
                fault.action("Swap its cable with a good NIC's: the fault follows the cable, or stays with the NIC.")
            }
            (_, Part::Port) => {
                fault.action("Compare the port's state, address and routes with those of a host that passes.")
            }
            _ => fault,
        })
    }

    fn other_rail_reached(&self, nic: usize) -> Option<&str> {
        let reaches = |trial: &&Trial| trial.is_alone() && trial.is_clean() && self.crosses_rails(trial);
        Some(&self.fleet.rails[self.rail_of(self.trials(nic).find(reaches)?.partner(nic))].name)
    }

    /// The part that a charge lies with, and why that one.
    fn isolate(&self, nic: usize, charge: &Charge) -> (Part, &'static str, Basis) {
        let Charge { trial, flaw: Flaw { symptom, .. }, .. } = *charge;
        let on_host_memory = self.on_host_memory(nic, charge.side).any(|other| clearly_better(other, trial, symptom));
        let counted = |class| self.with_rises(nic, class).next().is_some();
        match symptom {
            _ if on_host_memory && symptom != Symptom::Corrupt => (Part::GpuPath, "host memory is fine", Basis::Own),
            Symptom::Corrupt => (Part::Slot, "a cable's errors would not pass its checksums", Basis::Damage),
            Symptom::Dead if is_of_the_port(trial) => (Part::Port, "its partners reach others", Basis::Outward),
            _ if counted(Class::Link) => (Part::Cable, "its own link counts errors", Basis::Own),
            _ if counted(Class::Pcie) => (Part::Slot, "its PCIe link counts errors", Basis::Own),
            _ if self.loopback_rules_out_the_host(nic, trial, symptom) => {
                (Part::Cable, "loopback is fine", Basis::Outward)
            }
            _ => match &self.faults[nic] {
                Some(known) => (known.part, "loopback is low too", Basis::Own),
                None => (Part::Undetermined, "loopback does not tell the cable from the slot", Basis::Outward),
            },
        }
    }

    /// Retests of one direction on host memory, in a run on accelerator memory.
    pub(super) fn on_host_memory(&self, nic: usize, side: Side) -> impl Iterator<Item = &Trial<'a>> {
        self.trials(nic).filter(move |trial| {
            trial.measurement.memory != self.memory() && !trial.is_loopback() && trial.end(side) == nic
        })
    }

    /// Whether the NIC has shown, in loopback, that its way to memory is not what holds `trial` back.
    pub(super) fn loopback_rules_out_the_host(&self, nic: usize, trial: &Trial, symptom: Symptom) -> bool {
        let mut loopbacks = self.loopbacks(nic, self.memory());
        let (inside, outside) = (self.loopback_yardstick(nic, self.memory()), self.yardstick(trial));
        let figures = || Some((trial.reading().gbps?, outside.median_gbps?, inside.median_gbps?));
        match figures().filter(|_| symptom == Symptom::Slow) {
            None => loopbacks.any(|own| !own.is_void() && !own.shows(symptom) && !own.shows(Symptom::Dead)),
            // A rail whose loopback is slower than its wire hides a slow slot among the sound ones.
            Some((gbps, usual, usual_inside)) if usual_inside * CLEARLY < usual => {
                loopbacks.any(|own| own.reading().gbps.is_some_and(|own| own > gbps * CLEARLY))
            }
            Some((gbps, usual, usual_inside)) => self
                .loopback_gbps(nic, self.memory())
                .is_some_and(|own| own > gbps * CLEARLY || 1.0 - own / usual_inside < (1.0 - gbps / usual) / 2.0),
        }
    }

    /// Whether a retest on host memory could move the blame for `charge` from the cable to the GPU path.
    pub(super) fn needs_host_memory(&self, nic: usize, charge: &Charge) -> bool {
        let is_telling =
            charge.flaw.grade == Grade::Fail && matches!(charge.flaw.symptom, Symptom::Slow | Symptom::Dead);
        let is_untried = Side::BOTH.iter().all(|side| self.on_host_memory(nic, *side).next().is_none());
        is_telling && is_untried && self.memory() != Kind::Host
    }
}
