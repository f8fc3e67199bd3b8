//! What a result says of the library of collectives, beside its findings.

use std::collections::BTreeMap;

use base::text::count;

use crate::case::Case;
use crate::collective_record::LibraryUse;
use crate::phrases::exports;
use crate::rings::{Group, Outcome, Rings};
use crate::verdict::{HeldRing, LibrarySummary, NotChecked, Remark};

pub fn of(case: &Case) -> Option<LibrarySummary> {
    let rings = Rings::of(&case.proof, case.evidence.collectives.as_ref()?);
    let name = |host: usize| case.host_name(host).to_owned();
    let mut used = LibraryUse::default();
    rings.record.libraries.iter().flat_map(|library| &library.used).for_each(|own| used.add(own));
    for (name, value) in &mut used.variables {
        let of_hosts =
            rings.record.libraries.iter().flat_map(|library| &library.used).map(|own| own.variables.get(name));
        if of_hosts.into_iter().any(|own| own != Some(value)) {
            *value = "(not the same on all hosts)".into();
        }
    }
    let mut by_exports: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for host in 0..rings.libraries.len() {
        let advised = Some(rings.advised(host)).filter(|all| !all.is_empty());
        advised.into_iter().for_each(|all| by_exports.entry(exports(&all)).or_default().push(name(host)));
    }
    let is_measured =
        |(group, _): &(&Group, _)| group.is_plain() && (group.hosts.len() > 1 || rings.members.len() == 1);
    let measured =
        rings.tried.iter().filter(is_measured).flat_map(|(group, tries)| tries.iter().map(move |it| (group, it)));
    let widest = measured
        .filter(|(_, it)| it.ring.busbw_gbps.is_some())
        .max_by_key(|(group, it)| (group.hosts.len(), it.ring.round));
    let ring = widest.and_then(|(group, it)| {
        Some(HeldRing {
            hosts: group.hosts.len(),
            size: it.ring.size,
            busbw_gbps: it.ring.busbw_gbps?,
            expected_gbps: it.bar.map(|bar| bar.expected),
            meets_it: it.bar.filter(|_| it.outcome != Outcome::Unclear).map(|_| it.outcome == Outcome::Meets),
        })
    });
    let mut not_checked = Vec::new();
    let mut add =
        |what: &str, why: &str, hosts| not_checked.push(NotChecked { what: what.into(), why: why.into(), hosts });
    match widest {
        _ if rings.record.libraries.len() == 1 => {
            add("the rate of collectives", "one host has nothing to compare with", Vec::new())
        }
        Some((group, it)) if it.bar.is_none() && group.hosts.len() > 1 => {
            add("the rate of collectives", "our own flows could not run between these hosts' GPUs", Vec::new())
        }

        Some((group, it)) if it.outcome == Outcome::Unclear && it.ring.is_still_rising => {
            let what = format!("the rate of a ring of all {}", count(group.hosts.len(), "host"));
            add(&what, "it was still rising at the largest size, so smaller rings were judged", Vec::new())
        }
        _ => {}
    }
    let is_unread = |host: &usize| rings.used(*host).is_some_and(|used| used.transport.is_none());
    let unread = Vec::from_iter((0..rings.libraries.len()).filter(is_unread).map(name));
    if !unread.is_empty() {
        add("the library's transport", "its log does not say", unread);
    }
    if !rings.record.left_out.is_empty() && !rings.record.is_earlier {
        let what = format!("rings through {}", count(rings.record.left_out.len(), "host"));
        add(&what, "another part of each has not passed, or a job is using it", rings.record.left_out.clone());
    }
    let variables = by_exports.into_iter().map(|(text, hosts)| Remark { text, hosts }).collect();
    Some(LibrarySummary { release: rings.record.usual_release(), used, ring, variables, not_checked })
}
