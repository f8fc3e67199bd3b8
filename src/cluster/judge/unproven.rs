//! A NIC passes only on evidence of its own, in each direction and in each stage that was asked for.

use super::Case;
use super::fault::Fault;
use super::inventory::absence;
use super::trial::{Trial, typical};
use crate::cluster::count;
use crate::cluster::evidence::{Side, Stage};
use crate::cluster::schedule::PARTNERS;
use crate::cluster::verdict::{Grade, Part, Remark};

impl Case<'_> {
    pub(super) fn fault_of_unproven(&self, nic: usize) -> Option<Fault> {
        if self.has_failed(nic) || absence(&self.evidence.hosts[self.fleet.nics[nic].host]).is_some() {
            return None;
        }
        let unproven = Side::BOTH.into_iter().filter(|side| !self.direction(nic, *side).any(Trial::is_clean));
        let doubts = unproven.flat_map(|side| self.direction(nic, side)).filter(|trial| self.is_unexplained(trial));
        match typical(doubts) {
            Some((trial, flaw)) => Some(self.one_of_two(trial, flaw)),
            None => self.gap(nic).map(|reason| Fault::untested(Part::Undetermined, reason)),
        }
    }

    /// What is missing from the NIC's evidence.
    fn gap(&self, nic: usize) -> Option<String> {
        if self.evidence.error.is_some() && !self.had_its_turns(nic) {
            return Some("the run ended before it was tested in full".into());
        }
        // A NIC with a warning has no clean trial, and needs none.
        let is_mild =
            |trial: &Trial| self.faults[nic].is_some() && !trial.is_void() && !self.has_failed(trial.partner(nic));
        if let Some(side) = Side::BOTH
            .into_iter()
            .find(|side| !self.direction(nic, *side).any(|trial| trial.is_clean() || is_mild(trial)))
        {
            let error = self.direction(nic, side).filter(|trial| trial.is_void()).find_map(error_of);
            let reason = error.map(|error| format!("could not measure with another host: {error}"));
            return reason.or(Some("no good partner on its rail to measure with".into()));
        }
        let mut soak = self.trials(nic).filter(|trial| trial.measurement.stage == Stage::Soak);
        let error = soak.clone().find_map(error_of).filter(|_| soak.all(Trial::is_void));
        error.map(|error| format!("the soak could not run: {error}"))
    }

    fn has_failed(&self, nic: usize) -> bool {
        self.faults[nic].as_ref().is_some_and(|fault| fault.grade == Grade::Fail)
    }

    /// In a run that ended early.
    fn had_its_turns(&self, nic: usize) -> bool {
        let settings = &self.evidence.settings;
        let due = 2 * PARTNERS.min(self.fleet.rails[self.rail_of(nic)].nics.len() - 1);
        let had_more_to_come = settings.all_pairs || settings.cross_rail || settings.soak_seconds.is_some();
        !had_more_to_come && self.ordinary(nic).filter(|trial| !trial.is_void()).count() >= due
    }

    /// Measurements that could not be made between NICs that others have shown to be good.
    pub(super) fn note_the_unmeasured(&mut self) {
        let is_sound = |nic: usize| self.faults[nic].is_none() && !self.is_lost(nic);
        let void: Vec<&Trial> =
            self.trials.iter().filter(|trial| trial.is_void() && trial.ends().all(is_sound)).collect();
        if let Some(error) = void.iter().find_map(|trial| error_of(trial)) {
            let text = format!("{} could not be made, the first because: {error}", count(void.len(), "measurement"));
            let hosts = self.hosts_of(&void);
            self.notes.push(Remark { text, hosts });
        }
    }
}

fn error_of<'a>(trial: &Trial<'a>) -> Option<&'a str> {
    trial.reading().error.as_ref().map(|error| error.message.as_str())
}
