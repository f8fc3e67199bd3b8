//! What the switches themselves show: a link that trained low, is missing beside its siblings, or counts errors.

use std::collections::BTreeMap;

use crate::cluster::fabric_record::PortRise;
use crate::cluster::judge::fault::{Detail, Fault, Faults, LinkDetail};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::thresholds::ERRORS_OF_A_BAD_CABLE;
use crate::cluster::verdict::{Cause, Grade, Part};
use crate::fabric::graph::End;
use crate::fabric::siblings::{self, Gap, LowLink};
use crate::fabric::sources::port_errors::LINK_DOWNED;
use crate::machine::physical::WORST_RAW_BER;

pub fn trained_low<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let (graph, tiers, nic_gbps) = (graded.wiring.graph, &graded.wiring.tiers, graded.wiring.nic_gbps());
    let fault = |LowLink { link, gbps, usual_gbps }| {
        Fault::of_links(
            vec![graph.ends(tiers.upwards(graph, link))],
            Grade::Fail,
            LinkDetail::TrainedLow { gbps, usual_gbps },
        )
    };
    siblings::low_links(graph, tiers, |leaf| nic_gbps[leaf]).into_iter().map(fault).collect()
}

/// A black hole hides a link from traces too, and has its own finding.
pub fn missing_uplinks<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let graph = graded.wiring.graph;
    let dead = || faults.all().filter(|fault| fault.cause() == Cause::Dead).flat_map(|fault| &fault.links);
    let of_gap = |gap: Gap| -> Vec<Fault<'a>> {
        let mut cables: Vec<[End; 2]> =
            gap.missing.iter().map(|ends| [0, 1].map(|end| graph.end(&ends[end]))).collect();
        cables.retain(|cable| !dead().any(|known| known == cable));
        cables.dedup();
        let detail = LinkDetail::Missing { uplinks: gap.uplinks, usual: gap.usual, may_be_design: gap.is_even };
        match gap.is_even {
            true if cables.is_empty() => Vec::new(),
            true => vec![Fault::of_links(cables, Grade::Warn, detail)],
            false => {
                cables.into_iter().map(|cable| Fault::of_links(vec![cable], Grade::Fail, detail.clone())).collect()
            }
        }
    };
    siblings::gaps(graph, &graded.wiring.tiers).into_iter().flat_map(of_gap).collect()
}

/// A link that goes down fails, and so do errors that are more than a retraining leaves.
fn grade(rises: &[&PortRise]) -> Grade {
    let is_grave =
        |rise: &&PortRise| rise.by.is_some_and(|by| by >= ERRORS_OF_A_BAD_CABLE || rise.counter == LINK_DOWNED);
    if rises.iter().any(is_grave) { Grade::Fail } else { Grade::Warn }
}

fn rises<'a, K: Ord>(graded: &Graded<'a>, key: impl Fn(&PortRise) -> Option<K>) -> BTreeMap<K, Vec<&'a PortRise>> {
    let mut by_key: BTreeMap<K, Vec<&PortRise>> = BTreeMap::new();
    for rise in graded.evidence.fabric.iter().flat_map(|fabric| fabric.port_errors.iter().flatten()) {
        key(rise).into_iter().for_each(|key| by_key.entry(key).or_default().push(rise));
    }
    by_key
}

pub fn errors_between_switches<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let (graph, tiers) = (graded.wiring.graph, &graded.wiring.tiers);
    let is_in_use = |link: &usize| graph.links[*link].ends.iter().all(|end| tiers.is_in_use[end.switch]);
    let fault = |(link, rises): (usize, Vec<&'a PortRise>)| {
        Fault::of_links(vec![graph.ends(tiers.upwards(graph, link))], grade(&rises), LinkDetail::CountsErrors(rises))
    };
    rises(graded, |rise| rise.link.filter(is_in_use)).into_iter().map(fault).collect()
}

/// Errors in what a NIC sends are counted only by its switch.
pub fn errors_on_nics_cables<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let fault = |(nic, rises): (usize, Vec<&'a PortRise>)| {
        Fault::of_nic(nic, grade(&rises), Part::Cable, Detail::Link(LinkDetail::CountsErrors(rises)))
    };
    rises(graded, |rise| graded.fleet.find(rise.nic.as_ref()?)).into_iter().map(fault).collect()
}

/// A sound link has errors that FEC corrects, and none that it cannot.
pub fn bit_errors<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let fault = |errors: &'a crate::cluster::fabric_record::BitErrors| {
        let nic = graded.fleet.find(&errors.nic)?;
        let gbps = graded.fleet.nics[nic].port.as_ref()?.link.rate_gbps;
        let raw_ber = errors.corrected_bits.zip(gbps).map(|(bits, gbps)| bits as f64 / (gbps * 1e9 * errors.seconds));
        let uncorrected = errors.uncorrected_blocks.unwrap_or(0);
        let detail = Detail::Link(LinkDetail::BitErrors { raw_ber, uncorrected });
        (uncorrected > 0 || raw_ber >= Some(WORST_RAW_BER))
            .then(|| Fault::of_nic(nic, Grade::Fail, Part::Cable, detail))
    };
    graded.evidence.fabric.iter().flat_map(|fabric| &fabric.bit_errors).filter_map(fault).collect()
}
