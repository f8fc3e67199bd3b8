//! Symbol errors and flaps belong to a port's own cable, and PCIe errors to its own slot.

use std::collections::BTreeMap;

use super::Case;
use super::fault::Fault;
use super::trial::{Trial, partners};
use crate::cluster::count;
use crate::cluster::evidence::{Class, Stage};
use crate::cluster::verdict::{Grade, Part};

impl<'a> Case<'a> {
    pub(super) fn judge_counters(&mut self) {
        for (class, part) in [(Class::Link, Part::Cable), (Class::Pcie, Part::Slot)] {
            let spread: Vec<usize> = self.nics().map(|nic| partners(nic, self.with_rises(nic, class)).len()).collect();
            for nic in self.nics() {
                // A cut-through switch passes a damaged packet on, and the healthy port behind it counts it too.
                let is_own = |trial: &&Trial| class != Class::Link || spread[trial.partner(nic)] <= spread[nic];
                let own: Vec<&Trial> = self.with_rises(nic, class).filter(is_own).collect();
                if let Some(fault) = fault_of_rises(nic, class, part, &own) {
                    self.blame(nic, fault);
                }
            }
        }
    }

    pub(super) fn with_rises(&self, nic: usize, class: Class) -> impl Iterator<Item = &Trial<'a>> {
        self.trials(nic).filter(move |trial| !trial.is_void() && trial.rises(nic, class).next().is_some())
    }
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
