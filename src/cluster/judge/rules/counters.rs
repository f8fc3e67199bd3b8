//! Symbol errors and flaps belong to a port's own cable, and PCIe errors to its own slot.

use std::collections::BTreeMap;

use crate::cluster::evidence::Class;
use crate::cluster::judge::fault::{Detail, Fault, Faults};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{GradedMeasurement, partners};
use crate::cluster::judge::thresholds::{MEASUREMENTS_WITH_ERRORS, PARTNERS_TO_BLAME};
use crate::cluster::verdict::{Grade, Part};
use crate::machine::counters::{counts_damaged_packets, counts_flaps};

/// A cut-through switch passes a damaged packet on, and the sound port behind it counts it too. So errors are a port's
/// own only if it has them with at least as many partners as its partner does.
pub fn link_errors<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let spread = spread_of_link_errors(graded);
    let damaged: Vec<Vec<usize>> = graded.nics().map(|nic| damaged_receivers(graded, nic, &spread)).collect();
    let of_nic = |nic: usize| {
        let is_senders = |rise: &GradedMeasurement| damaged[rise.from].contains(&nic) && arrived_damaged(rise);
        let own = graded
            .with_rises(nic, Class::Link)
            .filter(|rise| spread[rise.partner(nic)] <= spread[nic] && !is_senders(rise));
        fault_of_rises(nic, Class::Link, Part::Cable, &own.collect::<Vec<_>>())
    };
    graded.nics().filter_map(of_nic).collect()
}

/// Errors on the way to the switch are counted by the switch and by the receivers, and not by the sender's own port.
pub fn damage_at_receivers<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let spread = spread_of_link_errors(graded);
    let counted = graded.nics().map(|nic| (nic, damaged_receivers(graded, nic, &spread).len()));
    let fault =
        |(nic, receivers)| Fault::of_nic(nic, Grade::Fail, Part::Cable, Detail::ReceiversCountDamage { receivers });
    counted.filter(|(_, receivers)| *receivers > 0).map(fault).collect()
}

pub fn pcie_errors<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let of_nic =
        |nic| fault_of_rises(nic, Class::Pcie, Part::Slot, &graded.with_rises(nic, Class::Pcie).collect::<Vec<_>>());
    graded.nics().filter_map(of_nic).collect()
}

/// Whether the NIC's link or its slot counted errors in this measurement.
pub fn has_own_errors(graded: &Graded, measured: &GradedMeasurement, nic: usize) -> bool {
    [Class::Link, Class::Pcie].into_iter().any(|class| graded.has_rises(measured, nic, class))
}

/// By NIC, with how many partners its link counted errors.
fn spread_of_link_errors(graded: &Graded) -> Vec<usize> {
    graded.nics().map(|nic| partners(nic, graded.with_rises(nic, Class::Link)).len()).collect()
}

/// The receivers that count damaged packets from `nic`, and from fewer senders than `nic` has such receivers.
/// Empty unless there are enough of them to blame it.
fn damaged_receivers(graded: &Graded, nic: usize, spread: &[usize]) -> Vec<usize> {
    let mut receivers = partners(nic, graded.of_nic(nic).filter(|sent| sent.from == nic && arrived_damaged(sent)));
    let all = receivers.len();
    receivers.retain(|receiver| spread[*receiver] < all);
    if receivers.len() >= PARTNERS_TO_BLAME { receivers } else { Vec::new() }
}

/// The receiver's link counted damaged packets, and nothing that only its own cable can cause, such as a flap.
fn arrived_damaged(graded: &GradedMeasurement) -> bool {
    let rises = || graded.rises(graded.to, Class::Link);
    graded.has_counters
        && !graded.is_loopback()
        && !graded.is_void()
        && rises().next().is_some()
        && rises().all(|rise| counts_damaged_packets(&rise.name))
}

/// Once is a warning. Twice, during a soak, or with the link going down, is a failure.
fn fault_of_rises<'a>(
    nic: usize,
    class: Class,
    part: Part,
    measurements: &[&GradedMeasurement<'a>],
) -> Option<Fault<'a>> {
    let is_lasting = measurements.first()?.is_of_soak() || measurements.len() >= MEASUREMENTS_WITH_ERRORS;
    let mut totals: BTreeMap<&str, u64> = BTreeMap::new();
    for graded in measurements {
        // Both ends of a loopback read the same port.
        let rises: BTreeMap<&str, u64> = graded.rises(nic, class).map(|rise| (rise.name.as_str(), rise.by)).collect();
        for (name, by) in rises {
            totals.entry(name).and_modify(|total| *total = total.saturating_add(by)).or_insert(by);
        }
    }
    let grade = if is_lasting || totals.keys().any(|name| counts_flaps(name)) { Grade::Fail } else { Grade::Warn };
    Some(Fault::of_nic(nic, grade, part, Detail::CountersRose { measurements: measurements.len(), totals }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::judge::testing::{Cluster, NOTHING, counting};

    #[test]
    fn a_ports_own_errors_warn_once_and_fail_twice() {
        let mut cluster = Cluster::sound(4, 1);
        cluster.set(|flow| (flow.from, flow.to) == ((0, 0), (1, 0)), counting("symbol_error", Class::Link, 40));
        assert_eq!(cluster.found_by(link_errors), ["warn 1.0 cable lossy"]);
        cluster.set(|flow| (flow.from, flow.to) == ((2, 0), (1, 0)), counting("symbol_error", Class::Link, 40));
        assert_eq!(cluster.found_by(link_errors), ["fail 1.0 cable lossy"]);
        assert_eq!(cluster.found_by(damage_at_receivers), NOTHING);
    }

    #[test]
    fn sound_receivers_of_a_bad_sender_are_not_blamed() {
        let mut cluster = Cluster::sound(4, 1);
        cluster.set(|flow| flow.is_sent_by((0, 0)), counting("port_rcv_errors", Class::Link, 40));
        assert_eq!(cluster.found_by(link_errors), NOTHING);
        assert_eq!(cluster.found_by(damage_at_receivers), ["fail 0.0 cable lossy"]);
    }

    #[test]
    fn pcie_errors_are_the_slots_and_retransmits_are_not() {
        let mut cluster = Cluster::sound(4, 1);
        cluster.set(|flow| flow.to == (2, 0), counting("packet_seq_err", Class::Retransmit, 4000));
        assert_eq!(cluster.found_by(pcie_errors), NOTHING);
        cluster.set(|flow| flow.to == (2, 0), counting("aer_dev_correctable", Class::Pcie, 4000));
        assert_eq!(cluster.found_by(pcie_errors), ["fail 2.0 slot lossy"]);
        cluster.set(|flow| flow.to == (2, 0), counting("aer_dev_correctable", Class::Pcie, 3));
        assert_eq!(cluster.found_by(pcie_errors), NOTHING);
        cluster.set(|flow| flow.to == (2, 0), counting("aer_dev_nonfatal", Class::Pcie, 1));
        assert_eq!(cluster.found_by(pcie_errors), ["fail 2.0 slot lossy"]);
    }

    #[test]
    fn a_link_that_goes_down_once_fails() {
        let mut cluster = Cluster::sound(4, 1);
        cluster.set(|flow| (flow.from, flow.to) == ((0, 0), (1, 0)), counting("link_downed", Class::Link, 1));
        assert_eq!(cluster.findings(), ["fail 1.0 cable flapping"]);
    }
}
