//! Loopback never touches the cable, so what is wrong with it lies inside the host.

use super::fault::{Basis, Fault, SharedFault};
use super::trial::{Flaw, Outcome, Symptom, Trial, typical};
use super::yardstick::{Yardstick, clearly_better};
use super::{Case, median};
use crate::cluster::evidence::{Code, Kind, Reading};
use crate::cluster::schedule::Job;
use crate::cluster::verdict::{Grade, Part};

impl<'a> Case<'a> {
    pub(super) fn judge_loopback(&mut self) {
        let yardstick = |nics: &[usize], memory| {
            let sound = nics.iter().filter(|nic| self.faults[**nic].is_none());
            let together = |&nic: &usize| self.loopbacks(nic, memory).filter(|trial| !trial.is_alone());
            let readings: Vec<Vec<&Reading>> = sound.map(|nic| together(nic).map(Trial::reading).collect()).collect();
            Yardstick::for_loopback(&readings, self.limits)
        };
        let rails = self.fleet.rails.iter();
        self.loopback = rails.map(|rail| [Kind::Host, self.memory()].map(|kind| yardstick(&rail.nics, kind))).collect();
        for index in 0..self.trials.len() {
            let trial = &self.trials[index];
            if trial.is_loopback() {
                self.trials[index].outcome =
                    self.outcome(trial, self.loopback_yardstick(trial.from, trial.measurement.memory));
            }
        }
        for memory in self.evidence.settings.memories() {
            self.blame_each(|case, nic| case.fault_in_loopback(nic, memory));
        }
        for rail in (0..self.fleet.rails.len()).filter(|rail| self.has_no_loopback(*rail)).collect::<Vec<_>>() {
            let evidence = "loopback works on none of its hosts, so a bad slot cannot be told from a bad cable";
            let fault = Fault::new(Grade::Warn, Part::Undetermined, evidence.into());
            let fault = fault.action("Run `loopback` on one host to see why; some NICs need it turned on.");
            self.shared.push(SharedFault::of_rail(Some(rail), Vec::new(), fault));
        }
    }

    /// Every NIC of the rail is dead in loopback on host memory, which is a setting and not so many bad slots.
    fn has_no_loopback(&self, rail: usize) -> bool {
        let is_dead = |nic: &&usize| self.loopbacks(**nic, Kind::Host).any(|trial| trial.shows(Symptom::Dead));
        !self.loopback[rail][0].is_measured() && self.fleet.rails[rail].nics.iter().filter(is_dead).nth(1).is_some()
    }

    /// A host that is dying spoils its last measurements in every way but one.
    pub(super) fn outcome(&self, trial: &Trial, yardstick: &Yardstick) -> Outcome {
        match yardstick.grade(trial) {
            Outcome::Flawed(flaw) if flaw.symptom != Symptom::Corrupt && trial.ends().any(|nic| self.is_lost(nic)) => {
                Outcome::Void
            }
            outcome => outcome,
        }
    }

    pub(super) fn loopbacks(&self, nic: usize, memory: Kind) -> impl Iterator<Item = &Trial<'a>> + Clone {
        self.trials(nic).filter(move |trial| trial.is_loopback() && trial.measurement.memory == memory)
    }

    pub(super) fn loopback_gbps(&self, nic: usize, memory: Kind) -> Option<f64> {
        median(self.loopbacks(nic, memory).filter_map(|trial| trial.reading().gbps))
    }

    pub(super) fn loopback_yardstick(&self, nic: usize, memory: Kind) -> &Yardstick {
        &self.loopback[self.rail_of(nic)][usize::from(memory != Kind::Host)]
    }

    /// What accelerator memory adds can only be told when host memory is in order.
    fn part_in_loopback(&self, nic: usize, memory: Kind) -> Option<(Part, String)> {
        if memory == Kind::Host {
            return Some((Part::Slot, "in loopback on host memory".into()));
        }
        let (host, gpu) = (self.loopbacks(nic, Kind::Host), self.loopbacks(nic, memory));
        let fine = host.clone().any(Trial::is_clean)
            || grade_of(host) == Some(Grade::Warn) && grade_of(gpu) != Some(Grade::Warn);
        fine.then(|| (Part::GpuPath, format!("in loopback on {memory} memory and not on host memory")))
    }

    fn fault_in_loopback(&self, nic: usize, memory: Kind) -> Option<Fault> {
        let trials = self.loopbacks(nic, memory);
        let describe = |trial, symptom| self.loopback_yardstick(nic, memory).describe(trial, symptom);
        if let Some(trial) = trials.clone().find(|trial| trial.shows(Symptom::Corrupt)) {
            let (part, place) = self.part_in_loopback(nic, memory).unwrap_or((Part::Slot, "in loopback".into()));
            let evidence = format!("{} {place}", describe(trial, Symptom::Corrupt));
            return Some(Fault::new(Grade::Fail, part, evidence).basis(Basis::Damage));
        }
        let (part, place) = self.part_in_loopback(nic, memory)?;
        if trials.clone().any(|trial| trial.is_clean() && !trial.is_alone())
            || self.is_lost(nic)
            || self.has_no_loopback(self.rail_of(nic))
        {
            return None;
        }
        let Some((trial, flaw)) = typical(trials.clone()) else {
            let unmeasured = trials.clone().last().filter(|_| trials.clone().all(Trial::is_void))?;
            return Some(self.fault_of_unmeasured(unmeasured, part, &place));
        };
        let evidence = format!("{} {place}", describe(trial, flaw.symptom));
        let fault = match trials.clone().find(|alone| alone.is_clean()) {
            // One figure a little under the median is noise.
            None if flaw.grade == Grade::Warn && trials.clone().count() == 1 => return None,
            None if flaw.symptom == Symptom::Dead && is_of_the_port(trial) => {
                Fault::new(flaw.grade, Part::Port, evidence)
            }
            None if trials.clone().any(Trial::is_alone) => Fault::new(flaw.grade, part, evidence + ", also alone"),
            None => Fault::new(flaw.grade, part, evidence),
            Some(alone) if flaw == Flaw::fail(Symptom::Slow) && clearly_better(alone, trial, flaw.symptom) => {
                let evidence = format!("{evidence} while the host's other NICs are busy, and fine alone");
                Fault::new(Grade::Fail, Part::Host, evidence).action(SHARED_UPLINK).basis(Basis::Load)
            }
            Some(_) => return None,
        };
        Some(if flaw.symptom == Symptom::Dead { fault.basis(Basis::Unusable) } else { fault })
    }

    /// Accelerator memory that works on the rest of the rail and not here is a fault; anything else is the software's.
    fn fault_of_unmeasured(&self, trial: &Trial, part: Part, place: &str) -> Fault {
        let error = trial.reading().error.as_ref().map_or("no figure", |error| &error.message);
        let works_elsewhere = self.loopback_yardstick(trial.from, trial.measurement.memory).is_measured();
        let evidence = format!("could not measure {place}: {error}");
        let fault = match part {
            Part::GpuPath if works_elsewhere => Fault::new(Grade::Fail, part, evidence),
            _ => Fault::untested(Part::Host, evidence),
        };
        fault.basis(Basis::Unusable)
    }

    /// The loopbacks that have not come out clean yet, and whose flaw has no cause in the inventory.
    pub fn doubtful_loopbacks(&self) -> Vec<Job> {
        let memories = self.evidence.settings.memories();
        let jobs = self.nics().flat_map(|nic| memories.iter().map(move |&memory| Job { from: nic, to: nic, memory }));
        let is_doubtful = |job: &Job| {
            let mut trials = self.loopbacks(job.from, job.memory).peekable();
            let works_elsewhere = self.loopback_yardstick(job.from, job.memory).is_measured();
            let is_settled = self.faults[job.from]
                .as_ref()
                .is_some_and(|fault| fault.part == Part::Port || fault.basis == Basis::Damage);
            works_elsewhere && !is_settled && trials.peek().is_some() && !trials.any(Trial::is_clean)
        };
        jobs.filter(is_doubtful).collect()
    }

    /// Whether a test between hosts could tell anything about the NIC or its partner.
    pub fn moves_data(&self, nic: usize) -> bool {
        self.faults[nic].as_ref().is_none_or(|fault| !matches!(fault.basis, Basis::Unusable | Basis::Damage))
    }
}

pub const SHARED_UPLINK: &str =
    "Check what its NICs share: the uplinks of its PCIe switches, its memory population and its NUMA settings.";

/// The grade of the mildest flaw.
fn grade_of<'t>(trials: impl Iterator<Item = &'t Trial<'t>>) -> Option<Grade> {
    trials.filter_map(|trial| Some(trial.flaw()?.grade)).min()
}

/// Whether the error is one of the port's state or addresses.
pub fn is_of_the_port(trial: &Trial) -> bool {
    matches!(trial.reading().code(), Some(Code::NoPath | Code::PortDown))
}
