//! InfiniBand routes by destination, so a bad NIC can hide the links that lead only to it. Its repair does not test them.

use super::carried::is_same_link;
use crate::cluster::evidence::OpenFinding;
use crate::cluster::judge::coverage::{self, is_clear};
use crate::cluster::judge::fault::{Detail, Fault, Faults, Gap, Place};
use crate::cluster::judge::graded::Graded;
use crate::cluster::verdict::{Grade, Part, Paths};
use crate::fabric::graph::End;

/// Those that an earlier run left, and that no flow has crossed since.
pub fn still_uncrossed<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    Vec::from_iter(untested(left_by_earlier_runs(graded)))
}

/// Those that this run leaves to a retest.
pub(in crate::cluster::judge) fn left_open<'a>(graded: &Graded<'a>, faults: &Faults) -> Option<Fault<'a>> {
    let hides = |fault: &Fault| fault.grade > Grade::Warn && !fault.place.nics(graded.fleet).is_empty();
    let coverage = coverage::of(graded).filter(|it| it.paths != Paths::Spread && faults.all().any(hides));
    let mut links = left_by_earlier_runs(graded);
    let uncrossed = coverage.iter().flat_map(|it| &it.uncrossed).map(|link| graded.wiring.graph.link_ends(*link));
    let new = Vec::from_iter(uncrossed.filter(|new| !links.iter().any(|old| is_same_link(old, new))));
    links.extend(new);
    untested(links)
}

/// Every other open finding is a failure.
pub fn is_of_them(open: &OpenFinding) -> bool {
    open.finding.status == Grade::Untested
}

fn left_by_earlier_runs(graded: &Graded) -> Vec<[End; 2]> {
    let open = graded.evidence.open_findings.iter().filter(|open| is_of_them(open));
    let mut links = Vec::from_iter(open.flat_map(|open| &open.finding.links).cloned());
    for link in 0..graded.wiring.graph.links.len() {
        if !links.is_empty() && is_clear(graded, link) {
            let clear = graded.wiring.graph.link_ends(link);
            links.retain(|old| !is_same_link(old, &clear));
        }
    }
    links
}

fn untested<'a>(links: Vec<[End; 2]>) -> Option<Fault<'a>> {
    let place = Place::Fabric { rail: None, nics: Vec::new() };
    let detail = Detail::NotMeasured(Gap::HiddenLinks(links.len()));
    (!links.is_empty()).then(|| Fault { links, ..Fault::new(place, Grade::Untested, Part::Fabric, detail) })
}
