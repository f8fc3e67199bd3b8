//! From evidence to a verdict, as a pure function.
//!
//! Each measurement is graded against its rail, and then the flaws are explained, from the surest cause to the least
//! sure: what a host says of itself, its loopback, its own counters, partners that are known to be good, and last
//! what no single NIC accounts for. A flaw that one end explains says nothing about the other.

mod checks;
mod counters;
mod differences;
mod fault;
mod findings;
mod inventory;
mod loopback;
mod merge;
mod paths;
mod rail;
mod retests;
mod trial;
mod unexplained;
mod unproven;
mod wire;
mod yardstick;

use super::evidence::{Evidence, Kind, Measurement, Side, Stage};
use super::fleet::Fleet;
use super::limits::Limits;
use super::verdict::{Acceptance, Remark};
use fault::{Fault, SharedFault};
use trial::Trial;
use yardstick::Yardstick;

pub fn judge(evidence: Evidence, limits: Limits) -> Acceptance {
    let fleet = Fleet::of(&evidence);
    let mut case = Case::new(&fleet, &evidence, &limits);
    case.blame_each(Case::fitful_fault);
    case.blame_each(Case::fault_of_unproven);
    case.blame_each(Case::fault_of_single_event);
    case.judge_rails();
    case.judge_paths();
    case.note_the_unmeasured();
    case.merge();
    case.judge_hosts();
    case.heed_doctor();
    case.note_unread_counters();
    case.note_idle_accelerators();
    let (findings, nics) = case.findings();
    let (verdict, rails, notes) = (case.verdict(&findings), case.rails(), case.notes);
    let differences = differences::of(&fleet, &evidence);
    Acceptance { verdict, findings, differences, notes, limits, rails, nics, evidence }
}

/// The evidence, graded, and the faults that have been established so far.
pub struct Case<'a> {
    fleet: &'a Fleet,
    evidence: &'a Evidence,
    limits: &'a Limits,
    trials: Vec<Trial<'a>>,
    /// By NIC, the trials that it took part in.
    trials_of: Vec<Vec<u32>>,
    /// By rail: between hosts, in loopback on host memory, and in loopback on accelerator memory.
    wire: Vec<Yardstick>,
    loopback: Vec<[Yardstick; 2]>,
    /// By NIC: it has sent well and received well.
    proven: Vec<bool>,
    faults: Vec<Option<Fault>>,
    shared: Vec<SharedFault>,
    notes: Vec<Remark>,
}

impl<'a> Case<'a> {
    /// Establishes the faults that lie with one NIC.
    pub fn new(fleet: &'a Fleet, evidence: &'a Evidence, limits: &'a Limits) -> Self {
        let trial = |measurement: &'a Measurement| {
            Some(Trial::new(measurement, fleet.find(&measurement.from)?, fleet.find(&measurement.to)?))
        };
        let trials: Vec<Trial> = evidence.all_measurements().filter_map(trial).collect();
        let mut trials_of = vec![Vec::new(); fleet.nics.len()];
        for (trial, index) in trials.iter().zip(0..) {
            trial.ends().for_each(|nic| trials_of[nic].push(index));
        }
        let (wire, loopback, proven, shared, notes) = Default::default();
        let faults = vec![None; fleet.nics.len()];
        let mut case =
            Self { fleet, evidence, limits, trials, trials_of, wire, loopback, proven, faults, shared, notes };
        case.judge_inventory();
        case.judge_loopback();
        case.grade_wire();
        case.judge_counters();
        case.judge_wire();
        case
    }

    fn nics(&self) -> std::ops::Range<usize> {
        0..self.fleet.nics.len()
    }

    fn rail_of(&self, nic: usize) -> usize {
        self.fleet.nics[nic].rail
    }

    fn host_name(&self, nic: usize) -> &'a str {
        &self.fleet.nics[nic].endpoint.host
    }

    fn is_lost(&self, nic: usize) -> bool {
        self.evidence.hosts[self.fleet.nics[nic].host].lost.is_some()
    }

    fn memory(&self) -> Kind {
        self.evidence.settings.memory
    }

    /// The graver fault stands.
    fn blame(&mut self, nic: usize, fault: Fault) {
        if self.faults[nic].as_ref().is_none_or(|known| known.weight() < fault.weight()) {
            self.faults[nic] = Some(fault);
        }
    }

    /// All are judged before any is blamed, so that their order does not matter.
    fn blame_each(&mut self, find: impl Fn(&Self, usize) -> Option<Fault>) {
        let faults: Vec<_> = self.nics().filter_map(|nic| Some((nic, find(self, nic)?))).collect();
        faults.into_iter().for_each(|(nic, fault)| self.blame(nic, fault));
    }

    /// The hosts that take part in `trials`, in the order of the list.
    fn hosts_of(&self, trials: &[&Trial]) -> Vec<String> {
        let hosts = distinct(trials.iter().flat_map(|trial| trial.ends()).map(|nic| self.fleet.nics[nic].host));
        hosts.iter().map(|host| self.evidence.hosts[*host].name.clone()).collect()
    }

    fn trials(&self, nic: usize) -> impl Iterator<Item = &Trial<'a>> + Clone {
        self.trials_of[nic].iter().map(|&index| &self.trials[index as usize])
    }

    fn crosses_rails(&self, trial: &Trial) -> bool {
        self.rail_of(trial.from) != self.rail_of(trial.to)
    }

    /// The trials by which NICs are compared: along the rail, in the run's memory, and of the run's duration.
    fn ordinary(&self, nic: usize) -> impl Iterator<Item = &Trial<'a>> + Clone {
        self.trials(nic).filter(move |trial| {
            let comparable = trial.measurement.memory == self.memory() && trial.measurement.stage != Stage::Soak;
            comparable && !trial.is_loopback() && !self.crosses_rails(trial)
        })
    }

    fn direction(&self, nic: usize, side: Side) -> impl Iterator<Item = &Trial<'a>> + Clone {
        self.ordinary(nic).filter(move |trial| trial.end(side) == nic)
    }
}

/// Of two in the middle, the greater.
fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    let place = (values.len() as f64 * share) as usize;
    (place < values.len()).then(|| *values.select_nth_unstable_by(place, f64::total_cmp).1)
}

fn distinct(values: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut values: Vec<usize> = values.into_iter().collect();
    values.sort_unstable();
    values.dedup();
    values
}
