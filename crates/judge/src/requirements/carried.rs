//! A failure from an earlier run remains until its parts are proved healthy, against the same expectations.

use std::collections::{HashMap, HashSet};

use fabric::graph::{End, is_same_link};

use crate::case::{Case, absence};
use crate::claim::{Basis, Claim, Clearing, Place};
use crate::drift;
use crate::evidence::{Disturbance, Measurement, OpenFinding, Side, Stage};
use crate::proof::{Aspect, CLEARLY_BETTER, Element, Graded, Miss, Outcome, Standing, Suspect};
use crate::schedule::Flow;
use crate::verdict::{Cause, ExpectedFrom, Grade, Part, Paths};

/// The failures of earlier runs that are neither cleared nor among `claims` again.
pub fn not_cleared(case: &Case, claims: &[Claim]) -> Vec<Claim> {
    let mut by_nic: HashMap<usize, Vec<&Claim>> = HashMap::new();
    for claim in claims.iter().filter(|claim| claim.grade > Grade::Warn) {
        claim.place.nics(case.fleet).into_iter().for_each(|nic| by_nic.entry(nic).or_default().push(claim));
    }
    let on = |nic: &usize| by_nic.get(nic).into_iter().flatten();
    let failed = || claims.iter().filter(|claim| claim.grade == Grade::Fail);
    let switches = case.wiring.switch_finder();
    let of_finding = |open: &OpenFinding| {
        let (found, nics) = (&open.finding, Vec::from_iter(open.nics.iter().filter_map(|id| case.fleet.find(id))));
        let place = place_of(case, open, &nics)?;
        let is_found_again = match &nics[..] {
            [] if found.links.is_empty() => failed().any(|claim| claim.place == place),
            [] => failed()
                .filter(|claim| matches!(claim.place, Place::Fabric { .. }))
                .flat_map(|claim| &claim.links)
                .any(|new| found.links.iter().any(|old| is_same_link(old, new))),
            _ => nics.iter().all(|nic| on(nic).any(|claim| claim.grade == Grade::Fail)),
        };
        let is_proved = |nic: &usize| on(nic).next().is_none() && is_measured_anew(case, open, *nic);
        let links = found.links.iter().filter(|_| found.host.is_none() && nics.is_empty());
        let mut links = Vec::from_iter(links.filter(|old| !is_cleared(case, open, old, &switches)).cloned());
        let is_in_doubt =
            |claim: &Claim| claim.place == place && claim.cause == Cause::Changed && claim.grade == Grade::Untested;
        let is_cleared = !(found.cause == Some(Cause::Changed) && claims.iter().any(is_in_doubt))
            && nics.iter().all(is_proved)
            && links.is_empty()
            && is_shown_again(case, open, &place);
        if is_cleared || is_found_again && found.status == Grade::Fail {
            return None;
        } else if found.status == Grade::Fail {
            links.clone_from(&found.links);
        }
        let evidence = match found.status {
            Grade::Fail => format!(
                "found by an earlier run, and the measurements that would clear it were not repeated: {}",
                found.evidence
            ),
            _ => found.evidence.clone(),
        };
        let claim = Claim::new(place, found.status, found.part, found.cause.unwrap_or(Cause::Setting), evidence);
        let open =
            OpenFinding { finding: crate::verdict::Finding { links: links.clone(), ..found.clone() }, ..open.clone() };
        let claim = claim.action(&found.action).clearing(Clearing::Carried(Box::new(open)));
        Some(Claim { links, gpu: found.gpu.clone(), time: found.time, expected_from: found.expected_from, ..claim })
    };
    // A full run reports for itself which links it could not reach, so drop the earlier list.
    let is_whole = case.is_whole();
    case.evidence
        .open_findings
        .iter()
        .filter(|it| it.finding.status == Grade::Fail || !is_whole)
        .filter_map(of_finding)
        .collect()
}

/// Downgrades a new failure between switches to untested in a partial retest. A few hosts have few paths, and few
/// comparable parts to set expectations, so they can confirm a known failure but not a new one.
pub fn doubt_if_new(case: &Case, claim: &mut Claim) {
    let is_of_paths =
        matches!(claim.place, Place::Fabric { .. }) || claim.part == Part::Undetermined && !claim.links.is_empty();
    let is_stated =
        matches!(claim.clearing, Clearing::Counters | Clearing::JudgedAnew) || claim.cause == Cause::Degraded;
    let is_planned = claim.basis != Basis::Outward
        && matches!(claim.expected_from, Some(ExpectedFrom::Ordered | ExpectedFrom::Baseline));
    if !case.is_narrow || claim.grade != Grade::Fail || !is_of_paths || is_stated || is_planned {
        return;
    }
    let (nics, switches) = (claim.place.nics(case.fleet), case.wiring.switch_finder());
    // Other traces may know the far end of a black hole by another address.
    let is_near = |old: &[End; 2], new: &[End; 2]| {
        is_same_link(old, new) || switches(&old[0]).is_some_and(|it| Some(it) == switches(&new[0]))
    };
    let is_known = |open: &OpenFinding| match &nics[..] {
        [] if claim.links.is_empty() || open.finding.links.is_empty() => {
            open.nics.is_empty() && open.finding.host.is_none()
        }
        [] => claim.links.iter().any(|new| open.finding.links.iter().any(|old| is_near(old, new))),
        _ => nics.iter().any(|nic| open.nics.contains(&case.fleet.nics[*nic].id)),
    };
    if !case.evidence.open_findings.iter().filter(|open| open.finding.status == Grade::Fail).any(is_known) {
        (claim.grade, claim.is_unconfirmed) = (Grade::Untested, true);
        claim.evidence += "; a retest of some hosts cannot confirm that";
        claim.action = Some(
            "Run `accept --retest` on this result, which measures all NICs in doubt; leave no host or NIC out.".into(),
        );
    }
}

/// `None` for a NIC that has gone from a host that was surveyed again. Whatever took its place is judged anew.
fn place_of(case: &Case, open: &OpenFinding, nics: &[usize]) -> Option<Place> {
    let Some(name) = &open.finding.host else {
        let rail = case.fleet.rails.iter().position(|rail| Some(&rail.label) == open.finding.nic.as_ref());
        return Some(Place::Fabric { rail, nics: nics.into() });
    };
    match open.finding.nic {
        Some(_) => nics.first().copied().map(Place::Nic),
        None => case.evidence.hosts.iter().position(|host| host.name == *name).map(Place::Host),
    }
}

fn is_measured_anew(case: &Case, open: &OpenFinding, nic: usize) -> bool {
    let fabric = case.evidence.fabric.as_ref();
    let was_read =
        fabric.is_some_and(|it| it.port_errors.is_some() || it.bit_errors.iter().any(|it| open.nics.contains(&it.nic)));
    let is_new = |flow: &Graded| !flow.is_earlier && flow.flow.from == flow.flow.to;
    case.of_nic(nic).any(|(_, flow)| is_new(flow))
        && (was_read || !open.needs_counters)
        && (open.finding.part != Part::Cable || case.can_vouch_both_ways(nic) || case.is_whole())
        && !(case.is_narrow && open.has_doubts_of_links())
        && !had_an_easier_test(case, open, nic)
        && (!open.needs_incast || case.passes(Aspect::Shared, Element::Cable(nic, case.receiving_side())))
        && (open.finding.cause != Some(Cause::Miswired)
            || open.finding.links.is_empty()
            || case.wiring.switch(nic).is_some())
}

/// Whether slower links lowered what the NIC had to show, while a partner that may be on its own switch was left out.
fn had_an_easier_test(case: &Case, open: &OpenFinding, nic: usize) -> bool {
    let is_lowered = case.expectations.behind_thin_links.iter().any(|end| end.nic() == Some(nic))
        || open.needs_incast && case.incast_did_not_fill_port(nic);
    let is_left_out = |other: &usize| {
        !case.wiring.are_apart(nic, *other) && case.of_nic(*other).map(|(_, flow)| flow.is_earlier).min() == Some(true)
    };
    let is_inside_its_host = matches!(open.finding.part, Part::Slot | Part::GpuPath);
    is_lowered && !is_inside_its_host && case.fleet.rails[case.rail_of(nic)].nics.iter().any(is_left_out)
}

/// For a failure with no identified part: whether the flows that showed it have now passed under the same load.
fn is_shown_again(case: &Case, open: &OpenFinding, place: &Place) -> bool {
    let has_passed = |shown: &Measurement| {
        let Some(flow) = shown.flow(case.fleet) else { return false };
        if shown.stage == Stage::Load {
            let is_as_heavy = |leaf: Element| {
                let earlier = open.shown_by.iter().filter_map(|it| it.flow(case.fleet));
                let is_at =
                    |nic: usize, side| case.wiring.leaf(nic).map(|own| Element::Uplinks(own, side)) == Some(leaf);
                let flows = earlier.filter(|it| is_at(it.from, Side::From) || is_at(it.to, Side::To)).count();
                (case.passes(Aspect::Load, leaf) || case.is_whole() && case.trial(Aspect::Load).of(leaf).is_none())
                    && case.sums.iter().any(|sum| sum.element == leaf && sum.flows.len() >= flows)
            };
            let leaves = [(flow.from, Side::From), (flow.to, Side::To)]
                .map(|(nic, side)| Some(Element::Uplinks(case.wiring.leaf(nic)?, side)));
            return case.paths == Paths::Fixed && case.is_whole()
                || leaves.into_iter().all(|leaf| leaf.is_some_and(is_as_heavy));
        }
        let is_under_load = open.finding.cause == Some(Cause::Congestion);
        let is_a_repeat = |it: &Graded| match is_under_load {
            true => it.stage == shown.stage,
            false => it.flow == Flow { width: it.flow.width, ..flow } && it.is_alone(),
        };
        let repeats = || case.of_end(flow.from, Side::From).filter(|(_, it)| !it.is_earlier && is_a_repeat(it));
        let is_plain =
            |miss: &&Miss| miss.disturbed != Some(Disturbance::Cpu) && miss.figure * CLEARLY_BETTER < miss.bar.limit;
        let misses =
            |flow: usize| case.suspects().flat_map(|it| &it.misses).filter(move |miss| miss.flows.contains(&flow));
        let passes = |(flow, it): (usize, &Graded)| {
            it.outcome == Outcome::Measured
                && misses(flow).all(|miss| !miss.fails())
                && (!is_under_load || it.gbps > shown.reading.gbps.map(|gbps| gbps * CLEARLY_BETTER))
        };
        repeats().any(passes) && !repeats().any(|(flow, _)| !is_under_load && misses(flow).any(|miss| is_plain(&miss)))
    };
    let is_of_links = *place == Place::FABRIC && open.finding.links.is_empty();
    let is_reached = place.host(case.fleet).is_none_or(|host| absence(&case.evidence.hosts[host]).is_none());
    is_reached
        && (open.finding.host.is_some() || open.shown_by.iter().all(has_passed))
        && !(is_of_links && open.finding.cause == Some(Cause::Changed) && drift::link_gbps(case.evidence).is_none())
}

/// Whether a link's failure is cleared. That takes flows across it in both directions, and a repeat of whatever else
/// showed the failure. If the link is not in the graph, its cable was moved or never seen, and all uplinks of its
/// switch must pass instead.
fn is_cleared(case: &Case, open: &OpenFinding, old: &[End; 2], switches: impl Fn(&End) -> Option<usize>) -> bool {
    let (graph, tiers, cause) = (case.wiring.graph, &case.wiring.tiers, open.finding.cause);
    // The link was only one of several candidates. `is_shown_again` checks the flows that showed the failure.
    if !open.shown_by.is_empty() {
        return !tiers.tier.is_empty();
    }
    let Some(switch) = switches(&old[0]) else { return false };
    if let Some(uplinks) = open.needs_uplinks {
        return tiers.exits(switch).len() >= uplinks;
    }
    let exits = Vec::from_iter(
        [&tiers.up, &tiers.down, &tiers.across].into_iter().flat_map(|exits| &exits[switch]).map(|it| it.link()),
    );
    let same = Vec::from_iter(exits.iter().copied().filter(|link| is_same_link(old, &graph.link_ends(*link))));
    let links = if same.is_empty() { Vec::from_iter(tiers.exits(switch).iter().map(|it| it.link())) } else { same };
    // Destination-based routing may never put two flows on one direction of a link, so either direction will do. What
    // even a full run cannot test is listed as not checked.
    let meets = |aspect, element: Element| {
        element.both_ways().iter().any(|it| case.passes(aspect, *it))
            || case.is_whole() && element.both_ways().iter().all(|it| case.best(aspect, *it) == 0.0)
    };
    let soaked = || case.flows.iter().filter(|flow| flow.stage == Stage::LinkSoak && flow.outcome == Outcome::Measured);
    // Behind a slower tier, no flow can reach a link's full rate.
    let is_thin = !case.expectations.thin.is_empty() || !case.expectations.behind_thin_links.is_empty();
    let is_capped = |it: Element| {
        is_thin && case.is_whole() && case.suspicions(it).next().is_none() && case.passes(Aspect::Works, it)
    };
    let is_proved = |element: Element| {
        let is_soaked =
            || soaked().any(|flow| case.elements(flow, Aspect::Works).any(|it| it.part() == element.part()));
        (case.is_proved(element) || is_capped(element))
            && !case.suspicions(element).any(|it| {
                it.standing == Standing::Shared
                    || it.misses.iter().any(|it| it.is_valid && it.is_a_repeat && it.fails())
            })
            && (cause != Some(Cause::Congestion) || meets(Aspect::Shared, element))
            && (cause != Some(Cause::Late) || meets(Aspect::FarLatency, element))
            && (cause != Some(Cause::Flapping) || case.evidence.settings.soak_seconds.is_none() || is_soaked())
    };
    let unrouted: HashSet<_> = case.evidence.fabric.iter().flat_map(|it| it.unrouted.iter().flatten()).collect();
    let is_crossed = |link: &usize| {
        // A link that was merely untested only needs to be crossed in the directions that routes use.
        let ways = || graph.directions(*link).filter(|it| !unrouted.contains(it));
        ways().map(Element::Link).all(is_proved)
            && (open.finding.status != Grade::Fail
                || ways().count() == graph.directions(*link).count()
                || case.is_whole())
    };
    match cause {
        // A failure found in switch counters is cleared by reading them again, without any flow.
        _ if open.needs_counters => case.evidence.fabric.as_ref().is_some_and(|fabric| fabric.port_errors.is_some()),
        Some(Cause::Degraded) => links.iter().all(|link| graph.links[*link].gbps.is_some()) && !links.is_empty(),
        _ if case.paths == Paths::Fixed && !links.is_empty() => links.iter().all(is_crossed),
        // This run does not trust paths, so the link is cleared if a full run finds no fault between switches.
        _ => {
            let is_flawless =
                |it: &Suspect| it.standing == Standing::Open || it.candidates.iter().any(|it| it.nic().is_some());
            case.is_whole() && case.suspects().all(is_flawless)
        }
    }
}
