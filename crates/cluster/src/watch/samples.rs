//! The paths that confirm a suspect: for each part of a bad path, some that share only that part with it.

use std::collections::HashSet;

use judge::proof::Element;

use super::ways::{Way, Ways};

/// A link's paths may not be what they seem. So many of them are all bad by chance too seldom to matter.
const OF_A_LINK: usize = 5;
const OF_A_CABLE: usize = 3;

/// The bad way comes first. None crosses a part that is known to be `bad`, and `is_unfit` ones are the last choice.
pub fn around(ways: &mut Ways, first: &Way, bad: &HashSet<Element>, is_unfit: impl Fn(&Way) -> bool) -> Vec<Way> {
    let (parts, mut chosen) = (ways.elements(first), vec![first.clone()]);
    for &part in &parts {
        let cost = |ways: &Ways, way: &Way, chosen: &[Way]| {
            let shared = ways.elements(way).into_iter().filter(|it| *it != part && parts.contains(it));
            let (groups, wires): (Vec<_>, Vec<_>) = shared.partition(|it| it.is_group(ways.wiring.graph));
            let uses =
                chosen.iter().map(|it| usize::from(it.from == way.from) + usize::from(it.to == way.to)).sum::<usize>();
            (wires.len(), is_unfit(way), groups.len(), uses + chosen.iter().filter(|it| *it == way).count())
        };
        for _ in 0..if part.nic().is_some() { OF_A_CABLE } else { OF_A_LINK } {
            let way = ways.choose(part, bad, |ways, way| cost(ways, way, &chosen));
            // One that shares another wire tells nothing of a group.
            chosen.extend(way.filter(|way| !part.is_group(ways.wiring.graph) || cost(ways, way, &chosen).0 == 0));
        }
    }
    chosen
}
