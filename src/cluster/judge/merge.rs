//! Many faults of one kind in one place have one cause, and become one fault.

use std::collections::BTreeMap;

use super::fault::{Basis, Detail, Fault, Faults, Place};
use super::graded::Graded;
use super::thresholds::{NICS_OF_A_SWITCH, NICS_OF_A_WHOLE, is_most};
use crate::cluster::verdict::{Grade, Part};
use crate::statistics::commonest;

pub fn merge<'a>(graded: &Graded<'a>, faults: &mut Faults<'a>) {
    merge_gpu_paths(graded, faults);
    for rail in graded.rails() {
        merge_rail(graded, faults, rail);
    }
    for host in 0..graded.fleet.by_host.len() {
        merge_host(graded, faults, host);
    }
}

/// Takes one fault that `is_meant` from each of `nics`, and gives the first NIC's.
fn take<'a>(faults: &mut Faults<'a>, nics: &[usize], is_meant: impl Fn(&Fault<'a>) -> bool) -> Option<Fault<'a>> {
    let taken = nics.iter().rev().filter_map(|nic| {
        let own = &mut faults.by_nic[*nic];
        own.iter().position(&is_meant).map(|index| own.remove(index))
    });
    taken.max_by_key(Fault::weight)
}

fn could_be_the_switchs(fault: &Fault) -> bool {
    fault.basis == Basis::Outward || fault.basis == Basis::Load && fault.part != Part::Host
}

/// What every GPU path of several hosts has is a setting that they share.
fn merge_gpu_paths<'a>(graded: &Graded<'a>, faults: &mut Faults<'a>) {
    let is_meant =
        |fault: &Fault| (fault.grade, fault.part, fault.gpu) == (Grade::Fail, Part::GpuPath, 0) && !fault.is_damage();
    let (nics, others): (Vec<usize>, Vec<usize>) = graded.nics().partition(|nic| faults.of(*nic).iter().any(is_meant));
    let is_on_several_hosts = nics.iter().any(|nic| graded.host_of(*nic) != graded.host_of(nics[0]));
    let is_exempt = |nic: &usize| graded.loopbacks(*nic, graded.memory()).any(|loopback| loopback.is_clean());
    if nics.len() >= NICS_OF_A_WHOLE
        && is_on_several_hosts
        && is_most(nics.len(), graded.fleet.nics.len())
        && !others.iter().any(is_exempt)
        && let Some(first) = take(faults, &nics, is_meant)
    {
        let place = Place::Fabric { rail: None, nics };
        faults.add(Fault::new(place, Grade::Fail, Part::GpuPath, Detail::AlikeEverywhere(Box::new(first))));
    }
}

/// The majority of a rail that is alike, wherever it stands in the list, and the majority of a leaf. Where
/// leaves are unknown, hosts with like names stand for one.
fn merge_rail<'a>(graded: &Graded<'a>, faults: &mut Faults<'a>, rail: usize) {
    let was_heard = |nic: &usize| graded.fleet.nics[*nic].port.is_some() && !graded.is_lost(*nic);
    let nics: Vec<usize> = graded.fleet.rails[rail].nics.iter().copied().filter(was_heard).collect();
    let kind = |nic: &usize| {
        faults.of(*nic).iter().find(|fault| could_be_the_switchs(fault)).map(|fault| (fault.grade, fault.part))
    };
    let Some(usual) = commonest(nics.iter().filter_map(kind)) else { return };
    let alike: Vec<usize> = nics.iter().copied().filter(|nic| kind(nic) == Some(usual)).collect();
    let is_whole_rail = alike.len() == nics.len() && alike.len() >= NICS_OF_A_WHOLE;
    let is_majority = is_whole_rail || alike.len() >= NICS_OF_A_SWITCH && is_most(alike.len(), nics.len());
    let is_group = |run: &&[usize]| {
        run.len() >= NICS_OF_A_SWITCH && kind(&run[0]).is_some_and(|kind| !is_majority || kind != usual)
    };
    let (placed, unplaced): (Vec<usize>, Vec<usize>) = nics.iter().partition(|nic| graded.wiring.leaf(**nic).is_some());
    let mut groups: Vec<Vec<usize>> =
        unplaced.chunk_by(|a, b| kind(a) == kind(b)).filter(is_group).map(Vec::from).collect();
    let mut by_leaf: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    placed.into_iter().for_each(|nic| by_leaf.entry(graded.wiring.leaf(nic)).or_default().push(nic));
    for mates in by_leaf.into_values() {
        let own = commonest(mates.iter().filter_map(kind));
        let alike: Vec<usize> = mates.iter().copied().filter(|nic| kind(nic) == own).collect();
        groups.extend((is_group(&&alike[..]) && is_most(alike.len(), mates.len())).then_some(alike));
    }
    groups.extend(is_majority.then_some(alike));
    for group in groups {
        let Some(first) = take(faults, &group, could_be_the_switchs) else { continue };
        let part = if group.len() == nics.len() { Part::Undetermined } else { Part::Fabric };
        let links = group.iter().filter_map(|nic| graded.wiring.cable(*nic)).collect();
        let (grade, place) = (first.grade, Place::Fabric { rail: Some(rail), nics: group });
        let detail = Detail::AlikeOnRail { first: Box::new(first), on_rail: nics.len() };
        faults.add(Fault { links, ..Fault::new(place, grade, part, detail) });
    }
}

/// What every NIC of a host has.
fn merge_host<'a>(graded: &Graded<'a>, faults: &mut Faults<'a>, host: usize) {
    let nics: Vec<usize> = graded.fleet.by_host[host].clone().collect();
    if nics.len() < 2 || nics.iter().any(|nic| graded.fleet.nics[*nic].port.is_none()) {
        return;
    }
    // An untested NIC's reason must not be lost in that of the others.
    let reason = |fault: &Fault<'a>| (fault.grade == Grade::Untested).then(|| std::mem::discriminant(&fault.detail));
    let kind_of = |fault: &Fault<'a>| (fault.grade, fault.part, fault.basis, fault.is_damage(), reason(fault));
    let kinds: Vec<_> =
        faults.of(nics[0]).iter().filter(|fault| could_be_the_hosts(fault, nics.len())).map(kind_of).collect();
    for kind in kinds {
        if !nics.iter().all(|nic| faults.of(*nic).iter().any(|fault| kind_of(fault) == kind)) {
            continue;
        }
        let Some(first) = take(faults, &nics, |fault| kind_of(fault) == kind) else { continue };
        let place = Place::Host(host);
        let grade = if first.basis == Basis::Load { Grade::Fail } else { first.grade };
        faults.add(match first.grade {
            Grade::Untested => Fault { place, ..first },
            _ => Fault::new(place, grade, Part::Host, Detail::AlikeOnHost { first: Box::new(first), nics: nics.len() }),
        });
    }
}

fn could_be_the_hosts(fault: &Fault, nics: usize) -> bool {
    match fault.part {
        _ if fault.grade == Grade::Untested || fault.basis == Basis::Load => true,
        Part::Cable => nics >= NICS_OF_A_WHOLE && fault.basis == Basis::Outward,
        Part::Slot => nics >= NICS_OF_A_WHOLE,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{Cluster, at};

    #[test]
    fn four_neighbours_point_at_their_switch_and_three_at_their_cables() {
        let mut cluster = Cluster::sound(12, 1);
        cluster.set(|flow| (2..5).contains(&flow.from.0) && flow.from != flow.to, at(200.0));
        assert_eq!(cluster.findings(), [2, 3, 4].map(|host| format!("fail {host}.0 cable slow")));
        cluster.set(|flow| flow.is_sent_by((5, 0)), at(200.0));
        assert_eq!(cluster.findings(), ["fail rail 0 fabric slow"]);
    }

    #[test]
    fn all_slots_of_a_host_are_the_hosts_and_two_of_three_are_not() {
        let mut cluster = Cluster::sound(5, 3);
        cluster.set(|flow| flow.from.0 == 1 && flow.from.1 < 2, at(200.0));
        assert_eq!(cluster.findings(), ["fail 1.0 slot slow", "fail 1.1 slot slow"]);
        cluster.set(|flow| flow.from.0 == 1, at(200.0));
        assert_eq!(cluster.findings(), ["fail host 1 host slow"]);
    }
}
