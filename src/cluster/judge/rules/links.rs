//! The links between switches that placed flows point at. No host is blamed for them.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::evidence::{Class, Stage};
use crate::cluster::judge::fault::{Fault, Faults, LinkDetail, Way};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{GradedMeasurement, Symptom, typical};
use crate::cluster::judge::placed::Placed;
use crate::cluster::judge::thresholds::LINKS_OF_A_SWITCH;
use crate::cluster::verdict::{Cause, Grade};
use crate::fabric::elimination::Suspect;
use crate::fabric::graph::{Crossing, End, LinkKind};
use crate::fabric::siblings::{self, Gap};

pub fn by_elimination<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let placed = &graded.placed;
    let gaps = siblings::gaps(graded.wiring.graph, &graded.wiring.tiers);
    let mut faults: Vec<(Fault, &Suspect)> = Vec::new();
    let mut suspects: Vec<&Suspect> = placed.elimination.suspects.iter().collect();
    suspects.sort_by_key(|suspect| (!placed.is_confirmed(graded, suspect), suspect.links.len()));
    let missing = gaps.iter().flat_map(|gap| &gap.missing);
    let missing: Vec<[End; 2]> = missing.map(|ends| [0, 1].map(|end| graded.wiring.graph.end(&ends[end]))).collect();
    // Several links that no trace crossed are as many black holes, and not candidates for one.
    let of_each = |suspect| match of_suspect(graded, placed, suspect, &gaps) {
        Some(fault) if fault.links.len() > 1 && fault.links.iter().all(|link| missing.contains(link)) => {
            fault.links.iter().map(|link| (Fault { links: vec![link.clone()], ..fault.clone() }, suspect)).collect()
        }
        fault => Vec::from_iter(fault.map(|fault| (fault, suspect))),
    };
    for (fault, suspect) in suspects.into_iter().flat_map(of_each) {
        // A black hole is met from both its ends, and traces name neither.
        let is_unnamed = suspect.links.iter().any(|link| graded.wiring.graph.links[*link].kind == LinkKind::Silent);
        let touches = |known: &Fault| {
            let is_same = |own: &[End; 2], other: &[End; 2]| {
                own.iter().all(|end| *end == End::default() || other.iter().any(|it| it.switch_id == end.switch_id))
            };
            fault.links.iter().any(|own| known.links.iter().any(|other| is_same(own, other) || is_same(other, own)))
        };
        match faults.iter_mut().find(|(known, _)| is_unnamed && known.cause() == fault.cause() && touches(known)) {
            Some((known, _)) if known.links.iter().flatten().any(|end| *end == End::default()) => {
                known.links = fault.links
            }
            Some(_) => {}
            None => faults.push((fault, suspect)),
        }
    }
    merge_by_switch(graded, faults)
}

fn of_suspect<'a>(graded: &Graded<'a>, placed: &Placed, suspect: &Suspect, gaps: &[Gap]) -> Option<Fault<'a>> {
    let (flawed, flaw) = typical(placed.flows(graded, &suspect.observations))?;
    let detail = LinkDetail::Crossed {
        seen: graded.sighting(flawed, flaw),
        flows: suspect.observations.len(),
        way: way(graded, placed, suspect, flaw.symptom),
    };
    let resends = |measured: &GradedMeasurement| {
        let counters = &measured.reading().counters;
        !graded.baseline(measured).loss_is_usual && counters.iter().any(|counter| counter.class == Class::Retransmit)
    };
    let is_lossy = flaw.symptom == Symptom::Lossy || placed.flows(graded, &suspect.observations).all(resends);
    let grade = if is_lossy { Grade::Fail } else { flaw.grade };
    let fault = Fault::of_links(names(graded, &suspect.links, gaps), grade, detail);
    match placed.is_confirmed(graded, suspect) {
        true => Some(fault),
        false => (flaw.grade == Grade::Fail).then(|| fault.unconfirmed()),
    }
}

/// Which way a single cable is bad, where its other direction has been crossed clean.
fn way(graded: &Graded, placed: &Placed, suspect: &Suspect, symptom: Symptom) -> Way {
    let is_cable = |crossing: Crossing| graded.wiring.graph.kind(crossing) == LinkKind::Cable;
    match (&suspect.links[..], &suspect.crossings[..]) {
        ([link], [only]) if is_cable(*only) && placed.elimination.tally(only.reversed()).clean > 0 => {
            if *only == graded.wiring.tiers.upwards(graded.wiring.graph, *link) { Way::Up } else { Way::Down }
        }
        ([_], [_, _]) if symptom != Symptom::Dead => Way::Both,
        _ => Way::Unknown,
    }
}

/// Both ends of each link, the lower first. Where traces fell silent, it is a link that no trace was seen to cross.
fn names(graded: &Graded, links: &[usize], gaps: &[Gap]) -> Vec<[End; 2]> {
    let (graph, tiers) = (graded.wiring.graph, &graded.wiring.tiers);
    let own = |link: usize| graph.ends(tiers.upwards(graph, link));
    let of_link = |&link: &usize| {
        if graph.links[link].kind != LinkKind::Silent {
            return vec![own(link)];
        }
        let [near, far] = [0, 1].map(|end| graph.links[link].ends[end].switch);
        let leads_there = |other: usize| far == near || other == far;
        let exits = [&tiers.up, &tiers.down, &tiers.across].into_iter().flat_map(|exits| &exits[near]);
        let is_untraced = |exit: &&Crossing| {
            graph.kind(**exit) == LinkKind::Cable
                && graph.links[exit.link()].traces.is_some_and(|it| it[exit.start()] == 0)
        };
        let untraced =
            exits.filter(is_untraced).filter(|exit| leads_there(graph.far(**exit).switch)).map(|exit| own(exit.link()));
        let missing = gaps.iter().flat_map(|gap| &gap.missing);
        let missing = missing
            .filter(|[a, b]| a.switch == near && leads_there(b.switch) || b.switch == near && leads_there(a.switch));
        let found: Vec<[End; 2]> =
            untraced.chain(missing.map(|ends| [0, 1].map(|end| graph.end(&ends[end])))).collect();
        if found.is_empty() { vec![own(link)] } else { found }
    };
    let mut seen = std::collections::HashSet::new();
    links.iter().flat_map(of_link).filter(|ends| seen.insert(ends.clone())).collect()
}

/// All the uplinks of a switch, or all its downlinks, that are alike have one cause.
fn merge_by_switch<'a>(graded: &Graded<'a>, faults: Vec<(Fault<'a>, &Suspect)>) -> Vec<Fault<'a>> {
    let (graph, tiers) = (graded.wiring.graph, &graded.wiring.tiers);
    let mut by_link: BTreeMap<usize, Fault> = BTreeMap::new();
    let mut merged = Vec::new();
    for (fault, suspect) in faults {
        match suspect.links[..] {
            [link] if !by_link.contains_key(&link) => drop(by_link.insert(link, fault)),
            _ => merged.push(fault),
        }
    }
    let switches: BTreeSet<usize> =
        by_link.keys().flat_map(|link| &graph.links[*link].ends).map(|end| end.switch).collect();
    for (switch, exits) in
        switches.into_iter().flat_map(|switch| [(switch, &tiers.up[switch]), (switch, &tiers.down[switch])])
    {
        let kind = |exit: &Crossing| by_link.get(&exit.link()).map(|fault| (fault.grade, fault.cause()));
        if exits.len() >= LINKS_OF_A_SWITCH
            && exits.iter().all(|exit| kind(exit).is_some() && kind(exit) == kind(&exits[0]))
        {
            let alike: Vec<Fault> = exits.iter().filter_map(|exit| by_link.remove(&exit.link())).collect();
            let links = alike.iter().flat_map(|fault| fault.links.clone()).collect();
            let detail = LinkDetail::AlikeOnSwitch { first: Box::new(alike[0].clone()), switch: graph.whole(switch) };
            merged.push(Fault::of_links(links, alike[0].grade, detail));
        }
    }
    by_link.into_values().chain(merged).collect()
}

/// A flow that fails alone again and again, though other flows have crossed each of its links clean.
pub fn bad_routes<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let routes: Vec<Vec<&GradedMeasurement>> = graded.placed.unexplained(graded).collect();
    let (bad, open): (Vec<_>, Vec<_>) = routes.iter().partition(|flows| graded.placed.is_bad_route(flows));
    let fault = |routes: &[&Vec<&GradedMeasurement<'a>>]| {
        let (flawed, flaw) = typical(routes.iter().flat_map(|flows| flows.iter().copied()))?;
        let links_of = |flows: &&Vec<&GradedMeasurement>| -> BTreeSet<usize> {
            flows[0].path().into_iter().flat_map(|path| path.round_trip()).map(Crossing::link).collect()
        };
        let common = routes.iter().map(links_of).reduce(|a, b| &a & &b).filter(|links| !links.is_empty());
        let links = Vec::from_iter(common.unwrap_or_else(|| routes.iter().flat_map(links_of).collect()));
        let detail = LinkDetail::BadRoutes { seen: graded.sighting(flawed, flaw), routes: routes.len() };
        Some(Fault::of_links(names(graded, &links, &[]), flaw.grade, detail))
    };
    let unconfirmed = || fault(&open).filter(|_| graded.evidence.error.is_some()).map(Fault::unconfirmed);
    fault(&bad).or_else(unconfirmed).into_iter().collect()
}

/// A dip or an outage in a soak cannot be taken back, and only the soak's own clean flows clear a link of it.
pub fn in_the_soak<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let soaked = Placed::of(graded, faults, &[Stage::LinkSoak]);
    let fault = |flows: Vec<&GradedMeasurement<'a>>, links: Vec<[End; 2]>| {
        let is_event = |it: &&GradedMeasurement| it.shows(Symptom::Dip) || it.shows(Symptom::Dead);
        let event = typical(flows.iter().copied().filter(is_event));
        let (flawed, flaw) =
            event.or_else(|| typical(flows.iter().copied()).filter(|(_, flaw)| flaw.grade == Grade::Fail))?;
        let detail = LinkDetail::InSoak { seen: graded.sighting(flawed, flaw), flows: flows.len() };
        Some(Fault::of_links(links, if event.is_some() { Grade::Fail } else { Grade::Warn }, detail))
    };
    let suspects = soaked.elimination.suspects.iter();
    let named = suspects
        .filter_map(|it| fault(soaked.flows(graded, &it.observations).collect(), names(graded, &it.links, &[])));
    let mut found: Vec<Fault> = named.collect();
    // Where no link stands out, or flows do not keep to their paths, the two leaves are all that is known.
    let judged: Vec<_> =
        soaked.elimination.suspects.iter().flat_map(|it| soaked.flows(graded, &it.observations)).collect();
    let is_left = |it: &&GradedMeasurement| {
        it.measurement.stage == Stage::LinkSoak
            && it.flaw().is_some()
            && it.ends().all(|nic| faults.is_clear(nic))
            && !judged.iter().any(|other| std::ptr::eq(*other, *it))
    };
    let left: Vec<&GradedMeasurement> = graded.on_links.iter().filter(is_left).collect();
    let leaves: BTreeSet<usize> =
        left.iter().flat_map(|it| it.ends()).filter_map(|nic| graded.wiring.leaf(nic)).collect();
    let leaves = Vec::from_iter(super::paths::common_leaves(graded, &left).unwrap_or(leaves));
    found.extend(
        fault(left, leaves.iter().flat_map(|leaf| graded.wiring.uplinks(*leaf)).collect())
            .filter(|it| it.cause() == Cause::Flapping),
    );
    found
}
