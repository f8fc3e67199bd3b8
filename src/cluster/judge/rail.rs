//! What only the whole of a rail shows.

use std::collections::BTreeMap;

use super::Case;
use super::fault::{Basis, Fault, SharedFault};
use super::paths::COMMON;
use super::trial::{Flaw, Symptom, Trial, typical};
use super::unexplained::ONE_OF_TWO;
use super::yardstick::CLEARLY;
use crate::cluster::count;
use crate::cluster::evidence::Side;
use crate::cluster::verdict::{Grade, Part};
use crate::plan::units::show_number;

impl<'a> Case<'a> {
    pub(super) fn judge_rails(&mut self) {
        for rail in 0..self.fleet.rails.len() {
            self.judge_slow_under_load(rail);
            self.shared.extend(self.fault_of_rail(rail));
        }
    }

    /// The rail's scheduled trials that no fault bears on.
    pub(super) fn scheduled(&self, rail: usize) -> impl Iterator<Item = &Trial<'a>> + Clone {
        let sent = self.fleet.rails[rail].nics.iter().flat_map(|nic| self.direction(*nic, Side::From));
        sent.filter(|trial| !trial.is_alone() && !trial.is_void() && trial.ends().all(|nic| self.faults[nic].is_none()))
    }

    fn is_sound(&self, nic: usize) -> bool {
        self.faults[nic].is_none() && self.proven[nic] && !self.is_lost(nic)
    }

    /// NICs that are slow with everyone while all are busy and fine alone, on a rail where that is the exception.
    fn judge_slow_under_load(&mut self, rail: usize) {
        let is_slow = |trial: &Trial| trial.flaw() == Some(Flaw::fail(Symptom::Slow));
        let slow_figure = |nic: usize| {
            let sides = Side::BOTH.map(|side| self.witnessed(nic, side).filter(|trial| !trial.is_alone()));
            let slow = sides.into_iter().find(|trials| trials.clone().all(is_slow) && trials.clone().count() >= 2);
            let (trial, flaw) = typical(slow.filter(|_| self.is_sound(nic))?)?;
            Some((nic, self.describe(trial, flaw)))
        };
        let nics = &self.fleet.rails[rail].nics;
        let slow: BTreeMap<usize, String> = nics.iter().copied().filter_map(slow_figure).collect();
        let rest = self.scheduled(rail).filter(|trial| !trial.ends().any(|nic| slow.contains_key(&nic)));
        let (also_slow, rest) = (rest.clone().filter(|trial| is_slow(trial)).count(), rest.count());
        if 2 * slow.len() >= nics.len() || also_slow as f64 >= COMMON * rest as f64 {
            return;
        }
        for (nic, figure) in slow {
            let evidence = format!("{figure} with every partner while the cluster is busy, and fine alone");
            let action = "Check the PCIe uplink that it shares with other NICs, and the uplinks of its switch.";
            self.blame(nic, Fault::new(Grade::Warn, Part::Undetermined, evidence).action(action).basis(Basis::Load));
        }
    }

    /// A limit that is missed by NICs that are no worse than the rest, or loss that all of them see.
    fn fault_of_rail(&self, rail: usize) -> Option<SharedFault> {
        let (yardstick, nics) = (&self.wire[rail], &self.fleet.rails[rail].nics);
        let sound: Vec<usize> = nics.iter().copied().filter(|nic| self.is_sound(*nic)).collect();
        let missed = |trial: &Trial| yardstick.missed(trial.reading().gbps, trial.reading().latency_us);
        let always_missed = |nic: usize, side: Side| {
            let misses: Option<Vec<String>> =
                self.direction(nic, side).filter(|trial| trial.is_clean()).map(missed).collect();
            Some((nic, misses?.pop()?))
        };
        let missing = sound.iter().filter_map(|nic| Side::BOTH.iter().find_map(|side| always_missed(*nic, *side)));
        let (missing, mut figures): (Vec<usize>, Vec<String>) = missing.unzip();
        if let Some(figure) = yardstick.missed_by_rail().or(figures.pop()).filter(|_| !sound.is_empty()) {
            return Some(SharedFault::of_rail(
                Some(rail),
                missing,
                self.fault_of_slow_rail(rail, &figure, sound.len()),
            ));
        }
        let evidence = "most of its NICs lose packets with every partner, so no one of them is singled out";
        let action = "Check PFC, ECN and the traffic class on NICs and switches, and test with that --tclass.";
        let fault = Fault::new(Grade::Warn, Part::Undetermined, evidence.into()).action(action);
        yardstick.loss_is_usual.then(|| SharedFault::of_rail(Some(rail), sound, fault))
    }

    fn fault_of_slow_rail(&self, rail: usize, figure: &str, hosts: usize) -> Fault {
        let yardstick = &self.wire[rail];
        let is_better =
            |gbps: &f64| yardstick.allows(*gbps) && yardstick.median_gbps.is_some_and(|usual| *gbps > usual * CLEARLY);
        let retests =
            self.fleet.rails[rail].nics.iter().flat_map(|nic| self.ordinary(*nic)).filter(|trial| trial.is_alone());
        let alone =
            retests.filter_map(|trial| trial.reading().gbps).reduce(f64::max).filter(is_better).map(show_number);
        let hosts_can = self.loopback[rail][1].median_gbps.filter(is_better).is_some();
        let others_do = self.wire.iter().any(|other| other.is_measured() && other.missed_by_rail().is_none());
        let fault =
            |part, cause: &str| Fault::new(Grade::Fail, part, format!("{figure} on {}; {cause}", count(hosts, "host")));
        if let Some(shortfall) = self.shortfall(self.fleet.rails[rail].top_rate_gbps) {
            let action =
                "Check the speed that the switch ports are set to, the kind of cable, and that the limit is right.";
            return fault(Part::Port, &format!("no port of the rail runs at more than {shortfall}")).action(action);
        }
        let fault = match alone {
            Some(gbps) => fault(Part::Undetermined, &format!("a pair alone reaches {gbps}, so {SOMETHING_IS_FULL}")),
            None if hosts <= 2 => return fault(Part::Undetermined, ONE_OF_TWO),
            None if hosts_can && others_do => {
                fault(Part::Fabric, "loopback and other rails are fine, so no one host can be blamed")
            }
            None => fault(Part::Undetermined, "the evidence cannot tell a setting of every host from the fabric"),
        };
        fault.action("Check what they share: switches, MTU, PFC, ECN, firmware and BIOS; and that the limit is right.")
    }
}

const SOMETHING_IS_FULL: &str = "something shared is full: the switches' uplinks, or every host's PCIe";
