//! What is left lies between NICs that are fine with others: in the fabric, or in chance.

use std::collections::{BTreeMap, HashSet};

use super::Case;
use super::fault::{Fault, SharedFault};
use super::trial::{Symptom, Trial, typical};
use crate::cluster::count;
use crate::cluster::evidence::Stage;
use crate::cluster::hosts::compress;
use crate::cluster::verdict::{Grade, Part, Remark};

/// Flows collide now and then on any fabric. What this share of a rail's measurements show is no accident.
pub const COMMON: f64 = 0.1;
pub const COMMON_AT_LEAST: usize = 4;

impl Case<'_> {
    pub(super) fn judge_paths(&mut self) {
        // Under no rail stand the paths from one rail to another.
        let mut by_rail: BTreeMap<Option<usize>, Vec<&Trial>> = BTreeMap::new();
        for trial in self.unexplained().filter(|trial| self.is_repeatable(trial)) {
            let rail = (!self.crosses_rails(trial)).then(|| self.rail_of(trial.from));
            by_rail.entry(rail).or_default().push(trial);
        }
        let (mut faults, mut rare) = (Vec::new(), Vec::<&Trial>::new());
        for (rail, trials) in by_rail {
            let place = if rail.is_some() { "between hosts" } else { "between rails" };
            let congestion =
                [true, false].into_iter().filter_map(|soak| self.fault_of_congestion(rail, soak, &trials, place));
            match self.fault_of_bad_paths(&trials, place).or_else(|| congestion.max_by_key(Fault::weight)) {
                Some(fault) => faults.push(SharedFault::of_rail(rail, Vec::new(), fault)),
                None => rare.extend(trials),
            }
        }
        let passed = rare.iter().filter(|trial| self.repeat_of(trial).is_some_and(Trial::is_clean)).count();
        let (short, hosts) = (count(rare.len(), "measurement"), self.hosts_of(&rare));
        let text =
            format!("{short} fell short between NICs that are fine otherwise; {passed} ran again alone and passed");
        self.notes.extend((!hosts.is_empty()).then_some(Remark { text, hosts }));
        self.shared.extend(faults);
    }

    /// Pairs that fall short again, alone and on new queue pairs.
    fn fault_of_bad_paths(&self, trials: &[&Trial], place: &str) -> Option<Fault> {
        let repeats = trials.iter().filter_map(|trial| self.repeat_of(trial));
        let mut paths = HashSet::new();
        let lasting: Vec<&Trial> =
            repeats.filter(|repeat| self.is_unexplained(repeat) && paths.insert((repeat.from, repeat.to))).collect();
        let (trial, flaw) = typical(lasting.iter().copied())?;
        let (figure, from, to) = (self.describe(trial, flaw), &trial.measurement.from, &trial.measurement.to);
        let (paths, hosts) =
            (count(lasting.len(), "path"), compress(self.hosts_of(&lasting).iter().map(String::as_str)));
        let evidence = format!(
            "{paths} {place} fell short twice, as with {figure} from {from} to {to}; \
             their ends, on {hosts}, are fine with others"
        );
        Some(Fault::new(flaw.grade, Part::Fabric, evidence))
    }

    /// Latency is left out: it rises under load on a fabric that is in order. The soak is counted apart.
    fn fault_of_congestion(&self, rail: Option<usize>, soak: bool, trials: &[&Trial], place: &str) -> Option<Fault> {
        let across = self.trials.iter().filter(|trial| trial.measurement.stage == Stage::CrossRail);
        let soaked = self.trials.iter().filter(|trial| trial.is_of_soak() && !trial.is_void());
        let soaked = soaked.filter(|trial| trial.ends().all(|nic| self.faults[nic].is_none()));
        let all = match rail {
            None => across.count(),
            Some(rail) if soak => soaked.filter(|trial| self.rail_of(trial.from) == rail).count(),
            Some(rail) => self.scheduled(rail).count(),
        };
        let short = trials.iter().copied().filter(|trial| trial.is_of_soak() == soak && !trial.shows(Symptom::Late));
        let ((trial, flaw), short) = (typical(short.clone())?, short.count());
        let evidence = format!(
            "{short} of {all} measurements {place} fell short under load, as with {}; \
             their ends are fine alone or with others",
            self.describe(trial, flaw)
        );
        let fault = Fault::new(if 2 * short >= all { flaw.grade } else { Grade::Warn }, Part::Fabric, evidence);
        let fault =
            fault.action("Look for oversubscribed or missing uplinks; if more --qps help, flows collide on them.");
        (short >= COMMON_AT_LEAST && short as f64 >= COMMON * all as f64).then_some(fault)
    }
}
