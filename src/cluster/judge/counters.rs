//! Symbol errors and flaps belong to a port's own cable, and PCIe errors to its own slot.

use std::collections::{BTreeMap, BTreeSet};

use super::Case;
use super::fault::Fault;
use super::trial::{Trial, partners};
use crate::cluster::count;
use crate::cluster::evidence::{Class, Stage};
use crate::cluster::verdict::{Grade, Part, Remark};

impl<'a> Case<'a> {
    pub(super) fn judge_counters(&mut self) {
        for (class, part) in [(Class::Link, Part::Cable), (Class::Pcie, Part::Slot)] {
            let spread: Vec<usize> = self.nics().map(|nic| partners(nic, self.with_rises(nic, class)).len()).collect();
            let damaged = |nic| if class == Class::Link { self.damaged_by(nic, &spread) } else { Vec::new() };
            let damaged: Vec<Vec<usize>> = self.nics().map(damaged).collect();
            for nic in self.nics() {
                // A cut-through switch passes a damaged packet on, and the healthy port behind it counts it too.
                let is_own = |trial: &&Trial| class != Class::Link || spread[trial.partner(nic)] <= spread[nic];
                let is_senders = |trial: &&Trial| damaged[trial.from].contains(&nic) && arrived_damaged(trial);
                let own: Vec<&Trial> =
                    self.with_rises(nic, class).filter(|trial| is_own(trial) && !is_senders(trial)).collect();
                for fault in
                    [fault_of_rises(nic, class, part, &own), fault_of_sender(&damaged[nic])].into_iter().flatten()
                {
                    self.blame(nic, fault);
                }
            }
        }
    }

    /// The receivers, if two or more, that count damaged packets from `nic` and from fewer senders than it has such
    /// receivers. Errors on the way to the switch are counted by the switch, and not by the sender's own port.
    fn damaged_by(&self, nic: usize, spread: &[usize]) -> Vec<usize> {
        let mut receivers = partners(nic, self.trials(nic).filter(|trial| trial.from == nic && arrived_damaged(trial)));
        let all = receivers.len();
        receivers.retain(|receiver| spread[*receiver] < all);
        if receivers.len() >= 2 { receivers } else { Vec::new() }
    }

    /// A counter that cannot rise is not a clean one.
    pub(super) fn note_unread_counters(&mut self) {
        let mut unread: BTreeMap<usize, BTreeSet<&str>> = BTreeMap::new();
        for trial in &self.trials {
            for counter in &trial.reading().unread_counters {
                unread.entry(trial.end(counter.at)).or_default().insert(&counter.name);
            }
        }
        let Some((first, names)) = unread.first_key_value() else { return };
        let text = format!(
            "errors could go unseen on {} with counters that are unreadable, at their maximum or were reset, \
             as {} on {}; reset them and run again",
            count(unread.len(), "NIC"),
            Vec::from_iter(names.iter().copied()).join(", "),
            self.fleet.nics[*first].endpoint
        );
        let mut hosts: Vec<String> = unread.keys().map(|nic| self.host_name(*nic).into()).collect();
        hosts.dedup();
        self.notes.push(Remark { text, hosts });
    }

    pub(super) fn with_rises(&self, nic: usize, class: Class) -> impl Iterator<Item = &Trial<'a>> {
        self.trials(nic).filter(move |trial| !trial.is_void() && trial.rises(nic, class).next().is_some())
    }
}

/// The receiver's link counted damaged packets, and nothing that only its own cable can cause, such as a flap.
fn arrived_damaged(trial: &Trial) -> bool {
    let mut rises = trial.rises(trial.to, Class::Link).map(|rise| rise.name.to_lowercase()).peekable();
    let is_on_wire = !trial.is_loopback() && !trial.is_void();
    is_on_wire && rises.peek().is_some() && rises.all(|name| name.contains("rcv_errors") || name.contains("crc"))
}

fn fault_of_sender(receivers: &[usize]) -> Option<Fault> {
    let evidence = || format!("{} count damaged packets when it sends", count(receivers.len(), "partner"));
    (!receivers.is_empty()).then(|| Fault::new(Grade::Fail, Part::Cable, evidence()))
}

/// Once is a warning. Twice, or during a soak, is a failure.
fn fault_of_rises(nic: usize, class: Class, part: Part, trials: &[&Trial]) -> Option<Fault> {
    let lasting = trials.len() > 1 || trials.first()?.measurement.stage == Stage::Soak;
    let mut totals: BTreeMap<&str, u64> = BTreeMap::new();
    for trial in trials {
        // Both ends of a loopback read the same port.
        let rises: BTreeMap<&str, u64> = trial.rises(nic, class).map(|rise| (rise.name.as_str(), rise.by)).collect();
        for (name, by) in rises {
            totals.entry(name).and_modify(|total| *total = total.saturating_add(by)).or_insert(by);
        }
    }
    let totals: Vec<String> = totals.iter().map(|(name, by)| format!("{name} +{by}")).collect();
    let evidence =
        format!("its own error counters rose in {}: {}", count(trials.len(), "measurement"), totals.join(", "));
    Some(Fault::new(if lasting { Grade::Fail } else { Grade::Warn }, part, evidence))
}
