//! How much of the fabric was judged, and what a reader should know of the rest.

use std::collections::HashSet;

use super::graded::Graded;
use super::rules::leaves::{self, LeafLoad};
use crate::cluster::cabling::{Cabling, Comparison};
use crate::cluster::evidence::Stage;
use crate::cluster::verdict::{Coverage, Paths};
use crate::fabric::graph::LinkKind;
use crate::fabric::siblings;

pub enum FabricNote {
    /// The switches of this tier take in `ratio` times what they can send up. `is_counted` is by cables, whose rates are unknown.
    Oversubscribed {
        tier: usize,
        ratio: f64,
        is_counted: bool,
    },
    /// Every path of so many links carries this share of a NIC's rate.
    ThinLinks {
        links: usize,
        share: f64,
    },
    Uncrossed {
        uncrossed: usize,
        links: usize,
    },
    Spread {
        leaves: usize,
    },
    /// Flows that were meant to share a link did not slow each other, and the link's rate is unknown.
    MayBeSpread {
        leaves: usize,
    },
    Bundles(usize),
    /// `has_leaves` tells whether the NICs' switches are known.
    NoLinksKnown {
        has_leaves: bool,
    },
    LeafBelowItsLike(LeafLoad),
    Accidents(usize),
    Rerouted(usize),
    UncheckedRows {
        rows: usize,
        first_line: u64,
    },
}

/// Whether flows have crossed the link clean in each direction.
pub fn is_clear(graded: &Graded, link: usize) -> bool {
    let tally = |crossing| graded.placed.elimination.tally(crossing);
    graded.wiring.graph.directions(link).all(|crossing| tally(crossing).clean > 0 && !tally(crossing).is_suspect)
}

pub fn of(graded: &Graded) -> Option<Coverage> {
    graded.evidence.fabric.as_ref()?;
    let links: Vec<usize> = graded.wiring.tiers.links_in_use(graded.wiring.graph).map(|exit| exit.link()).collect();
    let suspects: HashSet<&usize> =
        graded.placed.elimination.suspects.iter().flat_map(|suspect| &suspect.links).collect();
    let uncrossed: Vec<usize> =
        links.iter().copied().filter(|link| !is_clear(graded, *link) && !suspects.contains(link)).collect();
    Some(Coverage { links: links.len(), crossed: links.len() - uncrossed.len(), uncrossed, paths: graded.placed.paths })
}

pub fn notes(graded: &Graded) -> Vec<FabricNote> {
    let (graph, tiers) = (graded.wiring.graph, &graded.wiring.tiers);
    let mut notes = Vec::new();
    let cabling = Cabling::of(graded.fleet, graded.evidence);
    let unchecked = cabling
        .rows()
        .filter(|(host, row)| matches!(cabling.compare(&graded.wiring, *host, row), Comparison::Unchecked));
    let lines: Vec<u64> = unchecked.map(|(_, row)| row.line).collect();
    notes.extend(lines.iter().min().map(|first| FabricNote::UncheckedRows { rows: lines.len(), first_line: *first }));
    let Some((coverage, record)) = of(graded).zip(graded.evidence.fabric.as_ref()) else { return notes };

    let thin = graded.thin_links.0.iter().map(|((_, links), share)| (*links, *share)).min_by_key(|(links, _)| *links);
    notes.extend(thin.map(|(links, share)| FabricNote::ThinLinks { links, share }));
    if let Some(nic_gbps) = graded.wiring.nic_gbps().into_iter().flatten().reduce(f64::max) {
        let is_counted = graph.links.iter().all(|link| link.gbps.is_none());
        let ratios =
            siblings::oversubscription(graph, tiers, nic_gbps, thin.filter(|it| it.0 <= 2).map_or(1.0, |it| it.1));
        notes.extend(ratios.into_iter().map(|(tier, ratio)| FabricNote::Oversubscribed { tier, ratio, is_counted }));
    }
    let loaded: HashSet<usize> = leaves::loads(graded).iter().map(|load| load.leaf).collect();
    let leaves: HashSet<Option<usize>> =
        graded.nics().filter(|nic| graded.fleet.nics[*nic].is_up()).map(|it| graded.wiring.leaf(it)).collect();
    let is_on_one_switch = |nics: &[usize]| {
        nics.iter().all(|nic| {
            graded.wiring.are_beside(nics[0], *nic) && graded.wiring.port(*nic).is_some_and(|end| end.port.is_some())
        })
    };
    let may_have_links = graded.fleet.rails.iter().any(|rail| rail.nics.len() > 1 && !is_on_one_switch(&rail.nics));
    notes.extend(match (coverage.paths, coverage.links, coverage.uncrossed.len()) {
        (Paths::Spread, ..) => Some(FabricNote::Spread { leaves: loaded.len() }),
        (_, 0, _) => {
            may_have_links.then_some(FabricNote::NoLinksKnown { has_leaves: leaves.iter().flatten().count() > 1 })
        }
        (_, _, 0) => None,
        (_, links, uncrossed) => Some(FabricNote::Uncrossed { uncrossed, links }),
    });
    let was_tried = graded.on_links.iter().any(|measured| measured.measurement.stage == Stage::Sharing);
    notes.extend(
        (was_tried && coverage.paths == Paths::Unknown).then_some(FabricNote::MayBeSpread { leaves: loaded.len() }),
    );
    let bundles = graph.links.iter().filter(|link| link.kind == LinkKind::Bundle).count();
    notes.extend((bundles > 0).then_some(FabricNote::Bundles(bundles)));
    let below = leaves::short(graded).into_iter().filter(|load| !load.has_capacity && load.rounds > 1);
    notes.extend(below.map(FabricNote::LeafBelowItsLike));
    notes.extend((graded.placed.accidents > 0).then_some(FabricNote::Accidents(graded.placed.accidents)));
    notes.extend((!record.rerouted.is_empty()).then_some(FabricNote::Rerouted(record.rerouted.len())));
    notes
}
