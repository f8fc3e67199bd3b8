//! NICs that are plugged in elsewhere than their rail, or than the plan says.

use std::collections::{BTreeMap, HashSet};

use crate::cluster::cabling::{Cabling, Comparison};
use crate::cluster::judge::fault::{Detail, Fault, Faults, LinkDetail, Place};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::thresholds::is_most;
use crate::cluster::verdict::{Grade, Part};

pub fn against_the_plan<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let cabling = Cabling::of(graded.fleet, graded.evidence);
    let fault = |(host, row)| match cabling.compare(&graded.wiring, host, row) {
        Comparison::Differs(nic) => {
            Some(Fault::of_nic(nic, Grade::Fail, Part::Cable, Detail::Link(LinkDetail::NotAsPlanned(row))))
        }
        Comparison::NoSuchNic => Some(Fault::new(
            Place::Host(host),
            Grade::Fail,
            Part::Slot,
            Detail::Link(LinkDetail::PlannedNicMissing(row)),
        )),
        Comparison::AsPlanned | Comparison::Unchecked => None,
    };
    cabling.rows().filter_map(fault).collect()
}

/// A rail is at home on a switch where it has more than half as many NICs as any other. A NIC is astray where its rail
/// is not, if most of that rail's NICs are at home and nowhere beside the rail that has this switch.
pub fn on_another_rails_switch<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let mut counts: BTreeMap<usize, BTreeMap<usize, usize>> = BTreeMap::new();
    for (nic, switch) in graded.nics().filter_map(|nic| Some((nic, graded.wiring.switch(nic)?))) {
        *counts.entry(switch).or_default().entry(graded.rail_of(nic)).or_default() += 1;
    }
    let mut at_home = vec![(0, 0); graded.fleet.rails.len()];
    let mut owners: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    let mut neighbours = HashSet::new();
    for (switch, rails) in &counts {
        let most = rails.values().copied().max().unwrap_or(0);
        let own: Vec<usize> = rails.iter().filter(|(_, count)| is_most(**count, most)).map(|(rail, _)| *rail).collect();
        for (rail, count) in rails {
            at_home[*rail].0 += if own.contains(rail) { *count } else { 0 };
            at_home[*rail].1 += count;
        }
        neighbours.extend(own.iter().flat_map(|a| own.iter().map(move |b| (*a, *b))));
        owners.insert(*switch, own);
    }
    let cabling = Cabling::of(graded.fleet, graded.evidence);
    let of_nic = |nic: usize| {
        let (switch, rail) = (graded.wiring.switch(nic)?, graded.rail_of(nic));
        let name = |rail: usize| graded.fleet.rails[rail].name.split(' ').next();
        // Hosts of another kind have rails of their own by the same name.
        let is_foreign =
            owners[&switch].iter().all(|owner| !neighbours.contains(&(rail, *owner)) && name(*owner) != name(rail));
        let owner = owners[&switch][0];
        let detail = LinkDetail::OnAnotherRailsSwitch { rail: owner, its_nics: counts[&switch][&owner] };
        (is_foreign && is_most(at_home[rail].0, at_home[rail].1) && !cabling.speaks_for(&graded.wiring, nic))
            .then(|| Fault::of_nic(nic, Grade::Fail, Part::Cable, Detail::Link(detail)))
    };
    graded.nics().filter_map(of_nic).collect()
}
