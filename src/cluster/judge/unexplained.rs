//! The flaws that no NIC has been charged with: those that come and go, and those that were seen once.

use super::Case;
use super::fault::{Basis, Fault};
use super::trial::{Flaw, Symptom, Trial, partners, typical};
use super::yardstick::CLEARLY;
use crate::cluster::count;
use crate::cluster::evidence::Stage;
use crate::cluster::verdict::{Grade, Part};

pub const ONE_OF_TWO: &str = "it is one of these two or the path between them, and the evidence cannot tell which";
const WATCH_IT: &str = "Read the switch port's counters, and run a long --soak on this host and a few others.";

impl<'a> Case<'a> {
    /// The flawed trials between hosts that no fault of either end accounts for.
    pub(super) fn unexplained(&self) -> impl Iterator<Item = &Trial<'a>> {
        self.trials.iter().filter(|trial| self.is_unexplained(trial))
    }

    pub(super) fn is_unexplained(&self, trial: &Trial) -> bool {
        let Some(flaw) = trial.flaw().filter(|_| !trial.is_loopback()) else { return false };
        // A NIC that is a little slow falls under the limit now and then.
        let is_near_the_limit =
            || trial.reading().gbps.is_some_and(|gbps| self.yardstick(trial).allows(gbps * CLEARLY));
        let explains = |fault: &Fault| match flaw.symptom {
            Symptom::Corrupt => fault.basis == Basis::Damage,
            _ if trial.broke_off() && fault.grade == Grade::Untested => true,
            _ => fault.grade >= flaw.grade || flaw.symptom == Symptom::Slow && is_near_the_limit(),
        };
        // Between two NICs that are good, a figure a little under the median is noise.
        let is_noise =
            flaw == Flaw { grade: Grade::Warn, symptom: Symptom::Slow } && trial.ends().all(|nic| self.proven[nic]);
        let is_comparable = trial.measurement.memory == self.memory() || flaw.symptom == Symptom::Corrupt;
        is_comparable && !is_noise && !trial.ends().any(|nic| self.faults[nic].as_ref().is_some_and(explains))
    }

    /// A retest cannot take back a damaged payload, nor a dip or an outage that a soak saw once in hours.
    /// A flow that is steadily slow may only have shared its path with another.
    fn stands_alone(trial: &Trial) -> bool {
        trial.shows(Symptom::Corrupt) || trial.is_of_soak() && (trial.shows(Symptom::Dip) || trial.shows(Symptom::Dead))
    }

    /// In one direction the whole soak was flawed, which is no accident of one path.
    fn lasts_the_soak(&self, nic: usize, trial: &Trial) -> bool {
        let is_alike = |other: &&Trial| other.is_of_soak() && (other.from == nic) == (trial.from == nic);
        trial.is_of_soak() && !self.trials(nic).filter(is_alike).any(Trial::is_clean)
    }

    pub(super) fn is_repeatable(&self, trial: &Trial) -> bool {
        !trial.is_alone() && !Self::stands_alone(trial)
    }

    pub(super) fn repeat_of(&self, trial: &Trial) -> Option<&Trial<'a>> {
        let is_repeat = |other: &&Trial| {
            (other.from, other.to) == (trial.from, trial.to) && other.measurement.memory == self.memory()
        };
        self.trials(trial.from).filter(|other| other.is_alone()).find(is_repeat)
    }

    fn unexplained_of(&self, nic: usize) -> impl Iterator<Item = &Trial<'a>> + Clone {
        self.trials(nic).filter(|trial| self.is_unexplained(trial) && !self.crosses_rails(trial))
    }

    /// A flaw that comes and goes, with two partners that have no trouble with anyone else.
    pub(super) fn fitful_fault(&self, nic: usize) -> Option<Fault> {
        let only_with_it =
            |other| self.proven[other] && self.unexplained_of(other).all(|trial| trial.partner(other) == nic);
        let trials = self.unexplained_of(nic).filter(|trial| only_with_it(trial.partner(nic)));
        let lasting = trials.clone().filter(|trial| !self.is_repeatable(trial) || self.lasts_the_soak(nic, trial));
        let damaged = lasting.clone().filter(|trial| trial.shows(Symptom::Corrupt));
        let (trial, flaw) = typical(damaged).or(typical(lasting))?;
        let partners = partners(nic, trials.filter(|other| other.shows(flaw.symptom))).len();
        let evidence = format!("at times {}, with {}", self.describe(trial, flaw), count(partners, "good partner"));
        let fault = |part, more| Fault::new(flaw.grade, part, evidence + more).basis(Basis::Outward);
        (partners >= 2).then(|| match (flaw.symptom, trial.measurement.stage) {
            (Symptom::Corrupt, _) => fault(Part::Slot, "").basis(Basis::Damage),
            (_, Stage::Soak) => fault(Part::Cable, ", during the soak"),
            _ => fault(Part::Undetermined, "; it comes and goes, or depends on the path").action(WATCH_IT),
        })
    }

    pub(super) fn fault_of_single_event(&self, nic: usize) -> Option<Fault> {
        let events = self.trials(nic).filter(|trial| Self::stands_alone(trial) && self.is_unexplained(trial));
        let (trial, flaw) = events.filter_map(|trial| Some((trial, trial.flaw()?))).max_by_key(|(_, flaw)| *flaw)?;
        Some(self.one_of_two(trial, flaw).action(WATCH_IT))
    }

    pub(super) fn one_of_two(&self, trial: &Trial, flaw: Flaw) -> Fault {
        let (from, to) = (&trial.measurement.from, &trial.measurement.to);
        let evidence = format!("{} from {from} to {to}; {ONE_OF_TWO}", self.describe(trial, flaw));
        let basis = if flaw.symptom == Symptom::Corrupt { Basis::Damage } else { Basis::Outward };
        Fault::new(flaw.grade, Part::Undetermined, evidence).basis(basis)
    }
}
