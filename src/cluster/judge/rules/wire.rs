//! A NIC is blamed for what happens between hosts only when it happens with two reference peers.

use std::collections::BTreeSet;

use crate::cluster::evidence::{Class, LinkLayer, Side};
use crate::cluster::judge::fault::{Basis, Clue, Detail, Fault, Faults};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{Flaw, GradedMeasurement, Symptom, partners, typical};
use crate::cluster::judge::thresholds::{
    CLEARLY_BETTER, LOOPBACK_SHARE_OF_A_DROP, NICS_TO_MEET_ALL, PARTNERS_TO_BLAME, is_half, is_most,
};
use crate::cluster::verdict::{Grade, Part};
use crate::fabric::graph::{Crossing, Payload};

/// One direction of a NIC that is flawed with reference peers.
pub struct Suspect<'g, 'a> {
    pub side: Side,
    pub typical: &'g GradedMeasurement<'a>,
    pub flaw: Flaw,
    partners: usize,
    partners_alone: usize,
}

pub fn flawed_with_references<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    graded.nics().filter_map(|nic| of_nic(graded, faults, nic)).collect()
}

/// A flaw with two reference peers. One measurement that is clearly fine clears the NIC, because a part of fixed
/// capacity could not have given it.
pub fn suspect<'g, 'a>(graded: &'g Graded<'a>, nic: usize, side: Side) -> Option<Suspect<'g, 'a>> {
    let flawed = || graded.with_references(nic, side).filter(|measured| !measured.is_clean());
    let (typical, flaw) = typical(flawed())?;
    let partners_alone = partners(nic, flawed().filter(|measured| measured.is_alone())).len();
    let partners = partners(nic, flawed()).len();
    let is_cleared = graded.direction(nic, side).any(|other| other.is_clearly_better(typical, flaw.symptom));
    (partners >= PARTNERS_TO_BLAME && !is_cleared).then_some(Suspect { side, typical, flaw, partners, partners_alone })
}

/// A suspicion that holds in most measurements and in half of the retests; without retests, in all measurements.
pub fn confirmed<'g, 'a>(graded: &'g Graded<'a>, nic: usize, side: Side) -> Option<Suspect<'g, 'a>> {
    let suspect = suspect(graded, nic, side)?;
    let all = || graded.with_references(nic, side);
    let alone = || all().filter(|measured| measured.is_alone());
    let flawed = all().filter(|measured| !measured.is_clean()).count();
    let flawed_alone = alone().filter(|measured| !measured.is_clean()).count();
    let holds = match alone().count() {
        0 => flawed == all().count(),
        retests => is_most(flawed, all().count()) && is_half(flawed_alone, retests),
    };
    holds.then_some(suspect)
}

fn of_nic<'a>(graded: &Graded<'a>, faults: &Faults<'a>, nic: usize) -> Option<Fault<'a>> {
    let suspects: Vec<Suspect> = Side::BOTH.iter().filter_map(|side| confirmed(graded, nic, *side)).collect();
    let suspect @ Suspect { typical, flaw, partners, partners_alone, .. } =
        suspects.iter().max_by_key(|suspect| suspect.flaw)?;
    let (part, clue) = match isolate(graded, faults, nic, suspect) {
        (Part::Cable, Clue::LoopbackIsFine) if shares_a_link(graded, nic, suspect.side) => {
            (Part::Undetermined, Clue::SharesALink)
        }
        (Part::Cable, Clue::LoopbackIsFine)
            if suspects.iter().all(|it| may_be_its_route(graded, nic, it))
                && graded.fleet.rails[graded.rail_of(nic)].nics.len() > NICS_TO_MEET_ALL
                && (flaw.symptom != Symptom::Dead || has_a_black_hole(graded, graded.rail_of(nic))) =>
        {
            (Part::Undetermined, Clue::MayBeItsRoute)
        }
        found => found,
    };
    if let Some(rail) = other_rail_reached(graded, nic) {
        return Some(Fault::of_nic(nic, flaw.grade, part, Detail::ReachesOtherRail(rail)));
    }
    let basis = match clue {
        Clue::PartnersReachOthers
        | Clue::LoopbackIsFine
        | Clue::LoopbackIsBetter
        | Clue::LoopbackCannotTell
        | Clue::SharesALink
        | Clue::MayBeItsRoute => Basis::Outward,
        Clue::HostMemoryIsFine
        | Clue::PassedChecksums
        | Clue::LinkCountsErrors
        | Clue::PcieCountsErrors
        | Clue::LoopbackIsLowToo => Basis::Own,
    };
    let side = (suspects.len() == 1).then_some(suspect.side);
    let detail = Detail::WithReferences {
        seen: graded.sighting(typical, *flaw),
        side,
        partners: *partners,
        partners_alone: *partners_alone,
        clue,
    };
    Some(Fault::of_nic(nic, flaw.grade, part, detail).basis(basis))
}

/// All its flawed flows of one direction crossed one link that no flow has cleared.
fn shares_a_link(graded: &Graded, nic: usize, side: Side) -> bool {
    let uncleared = |flawed: &GradedMeasurement| -> BTreeSet<Crossing> {
        let loaded = flawed.path().into_iter().flat_map(|path| path.loaded(graded.evidence.settings.payload()));
        loaded.filter(|crossing| graded.placed.elimination.tally(*crossing).clean == 0).collect()
    };
    let flawed = graded.with_references(nic, side).filter(|measured| !measured.is_clean());
    flawed.map(uncleared).reduce(|a, b| &a & &b).is_some_and(|common| !common.is_empty())
}

/// The end of a flow that the payload arrives at.
pub fn receiving_side(graded: &Graded) -> Side {
    if graded.evidence.settings.payload() == Payload::Back { Side::From } else { Side::To }
}

/// InfiniBand's switches route by destination, so one bad link can spoil all that other leaves send to one NIC.
pub fn may_be_its_route(graded: &Graded, nic: usize, suspect: &Suspect) -> bool {
    let is_unplaced = graded.evidence.fabric.is_some() && graded.wiring.leaf(nic).is_none();
    let is_inbound = suspect.side == receiving_side(graded)
        && graded.direction(nic, suspect.side.other()).any(GradedMeasurement::is_clean);
    let is_on_infiniband = graded.fleet.rails[graded.rail_of(nic)].link_layer == Some(LinkLayer::InfiniBand);
    is_unplaced && is_on_infiniband && (is_inbound || suspect.flaw.symptom == Symptom::Dead)
}

/// A dead link carries nothing in its other direction either, which serves the routes to other NICs.
fn has_a_black_hole(graded: &Graded, rail: usize) -> bool {
    let mut flows = graded.fleet.rails[rail].nics.iter().flat_map(|nic| graded.along_rail(*nic));
    flows.any(|measured| measured.shows(Symptom::Dead) && measured.ends().all(|nic| graded.is_reference[nic]))
}

fn other_rail_reached(graded: &Graded, nic: usize) -> Option<usize> {
    let reached = graded
        .of_nic(nic)
        .find(|measured| measured.is_retest() && measured.is_clean() && graded.crosses_rails(measured))?;
    Some(graded.rail_of(reached.partner(nic)))
}

/// The part that a flaw lies with, and why that one.
fn isolate(graded: &Graded, faults: &Faults, nic: usize, suspect: &Suspect) -> (Part, Clue) {
    let Suspect { typical, side, flaw: Flaw { symptom, .. }, .. } = *suspect;
    let counted = |class| graded.with_rises(nic, class).next().is_some();
    let is_in_loopback = |fault: &&Fault| {
        matches!(
            fault.detail,
            Detail::InLoopback { .. } | Detail::HoldsTheWireBack { .. } | Detail::InLoopbackUnderLoad { .. }
        )
    };
    let inside = faults.on_wire(nic).find(is_in_loopback);
    if symptom == Symptom::Corrupt {
        (Part::Slot, Clue::PassedChecksums)
    } else if graded.on_host_memory(nic, side).any(|other| other.is_clearly_better(typical, symptom)) {
        (Part::GpuPath, Clue::HostMemoryIsFine)
    } else if typical.has_port_error() {
        (Part::Port, Clue::PartnersReachOthers)
    } else if counted(Class::Link) {
        (Part::Cable, Clue::LinkCountsErrors)
    } else if counted(Class::Pcie) {
        (Part::Slot, Clue::PcieCountsErrors)
    } else if let Some(inside) = inside.filter(|fault| fault.grade == Grade::Fail) {
        // The cable is a second fault only if the first cannot be what holds the wire back.
        let is_worse_outside =
            graded.loopbacks(nic, graded.memory()).all(|loopback| loopback.outdoes(typical, symptom));
        if is_worse_outside { (Part::Cable, Clue::LoopbackIsBetter) } else { (inside.part, Clue::LoopbackIsLowToo) }
    } else if loopback_rules_out_the_host(graded, nic, typical, symptom) {
        (Part::Cable, if inside.is_some() { Clue::LoopbackIsBetter } else { Clue::LoopbackIsFine })
    } else {
        faults
            .on_wire(nic)
            .next()
            .map_or((Part::Undetermined, Clue::LoopbackCannotTell), |known| (known.part, Clue::LoopbackIsLowToo))
    }
}

/// Whether the NIC has shown, in loopback, that its way to memory is not what holds `flawed` back.
fn loopback_rules_out_the_host(graded: &Graded, nic: usize, flawed: &GradedMeasurement, symptom: Symptom) -> bool {
    let memory = graded.memory();
    let mut loopbacks = graded.loopbacks(nic, memory);
    let medians =
        graded.baseline(flawed).median_gbps.zip(graded.loopback_baseline(graded.rail_of(nic), memory).median_gbps);
    let Some((gbps, (usual, usual_inside))) = flawed.reading().gbps.zip(medians).filter(|_| symptom == Symptom::Slow)
    else {
        return loopbacks.any(|own| !own.is_void() && !own.shows(symptom) && !own.shows(Symptom::Dead));
    };
    // A rail whose loopback is slower than its wire hides a slow slot among the sound ones.
    if usual_inside * CLEARLY_BETTER < usual {
        return loopbacks.any(|own| own.outdoes(flawed, Symptom::Slow));
    }
    let Some(own) = graded.loopback_gbps(nic, memory, 0) else { return false };
    let drop_inside = 1.0 - own / usual_inside;
    let drop_outside = 1.0 - gbps / usual;
    own > gbps * CLEARLY_BETTER || drop_inside < drop_outside * LOOPBACK_SHARE_OF_A_DROP
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    #[test]
    fn a_nic_that_is_slow_with_every_reference_has_a_bad_cable() {
        let mut cluster = Cluster::sound(5, 1);
        cluster.set(|flow| flow.is_sent_by((1, 0)), at(200.0));
        assert_eq!(cluster.found_by(flawed_with_references), ["fail 1.0 cable slow"]);
    }

    #[test]
    fn one_clearly_fine_measurement_clears_a_nic_whose_flows_collided() {
        let mut cluster = Cluster::sound(5, 1);
        cluster.set(|flow| flow.is_sent_by((1, 0)), at(200.0));
        cluster.retest((1, 0), (0, 0), at(392.0));
        assert_eq!(cluster.found_by(flawed_with_references), NOTHING);
    }

    #[test]
    fn the_cable_is_not_blamed_when_loopback_is_as_slow() {
        let mut cluster = Cluster::sound(5, 1);
        cluster.set(|flow| flow.from == (1, 0), at(200.0));
        assert_eq!(cluster.found_by(flawed_with_references), ["fail 1.0 undetermined slow"]);
        assert_eq!(cluster.findings(), ["fail 1.0 slot slow"]);
        cluster.set(|flow| flow.is_sent_by((1, 0)), at(50.0));
        assert_eq!(cluster.findings(), ["fail 1.0 slot slow", "fail 1.0 cable slow"]);
    }
}
