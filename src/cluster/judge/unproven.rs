//! A NIC passes only on evidence of its own, in each direction and in each stage that was asked for.

use std::collections::BTreeMap;

use super::Case;
use super::fault::Fault;
use super::inventory::absence;
use super::trial::{Trial, partners, typical};
use crate::cluster::count;
use crate::cluster::evidence::Side;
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
        let mut soak = self.trials(nic).filter(|trial| trial.is_of_soak());
        let error = soak.clone().find_map(error_of).filter(|_| soak.all(Trial::is_void));
        error.map(|error| format!("the soak could not run: {error}")).or_else(|| self.breaks_of_its_own(nic))
    }

    /// The measurements between hosts that broke off, and not for a partner that is lost or has failed.
    fn breaks(&self, nic: usize) -> impl Iterator<Item = &Trial<'_>> {
        let is_sound = |other: usize| !self.is_lost(other) && !self.has_failed(other);
        self.trials(nic).filter(move |trial| trial.broke_off() && !trial.is_loopback() && is_sound(trial.partner(nic)))
    }

    /// Those with two partners, or one in the soak. A break belongs to the end that has them with more partners.
    fn breaks_of_its_own(&self, nic: usize) -> Option<String> {
        let spread = |nic: usize| partners(nic, self.breaks(nic)).len();
        let own_spread = spread(nic);
        let own: Vec<&Trial> = self.breaks(nic).filter(|trial| spread(trial.partner(nic)) <= own_spread).collect();
        let counts = own.iter().any(|trial| trial.is_of_soak()) || partners(nic, own.iter().copied()).len() >= 2;
        let error = own.iter().find_map(|trial| error_of(trial)).unwrap_or("no figure");
        counts.then(|| format!("{} broke off, the first because: {error}", count(own.len(), "measurement")))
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

    /// Each NIC uses one accelerator, so a host with more of those has some that nothing touched.
    pub(super) fn note_idle_accelerators(&mut self) {
        let mut idle: BTreeMap<(usize, usize), Vec<String>> = BTreeMap::new();
        for (host, nics) in
            self.evidence.hosts.iter().zip(&self.fleet.by_host).filter(|(host, _)| absence(host).is_none())
        {
            let up = self.fleet.nics[nics.clone()].iter().filter(|nic| nic.is_up()).count();
            if let Some(all) = host.survey.as_ref().and_then(|survey| survey.accelerators).filter(|all| *all > up) {
                idle.entry((all - up, all)).or_default().push(host.name.clone());
            }
        }
        let memory = self.memory();
        self.notes.extend(idle.into_iter().map(|((idle, all), hosts)| {
            let text = format!(
                "at least {idle} of {} went untested, since each NIC uses only its nearest; \
                 test each with `loopback --mem {memory}:INDEX`",
                count(all, "accelerator")
            );
            Remark { text, hosts }
        }));
    }
}

fn error_of<'a>(trial: &Trial<'a>) -> Option<&'a str> {
    trial.reading().error.as_ref().map(|error| error.message.as_str())
}
