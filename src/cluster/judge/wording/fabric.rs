//! The sentences about switches and their links.

use super::{detail, on_path, sighting};
use crate::cluster::evidence::Side;
use crate::cluster::fabric_record::PortRise;
use crate::cluster::judge::coverage::FabricNote;
use crate::cluster::judge::fault::{Fault, LinkDetail, Way};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::Symptom;
use crate::cluster::judge::rules::leaves::LeafLoad;
use crate::fabric::cabling::PlannedCable;
use crate::fabric::graph::{End, Payload, show_link};
use crate::plan::units::{show_number, show_round_number};
use crate::text::count;

/// Of more candidates, a sentence names these many. The finding's `links` has them all.
const NAMED_LINKS: usize = 8;

pub fn cables(links: &[[End; 2]]) -> String {
    let named: Vec<String> = links.iter().take(NAMED_LINKS).map(show_link).collect();
    let more = links.len() - named.len();
    named.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

/// What a sentence about one link, or about its candidates, begins with.
fn subject(links: &[[End; 2]]) -> String {
    match links {
        [only] => format!("the link from {}", show_link(only)),
        _ => format!("one of {} that the paths cannot tell apart ({})", count(links.len(), "link"), cables(links)),
    }
}

pub fn evidence(graded: &Graded, fault: &Fault, found: &LinkDetail) -> String {
    let links = &fault.links;
    match found {
        LinkDetail::Crossed { seen, flows, way } => {
            let way = match way {
                Way::Up => ", in that direction only",
                Way::Down => ", in the opposite direction only",
                Way::Both => ", in both directions",
                Way::Unknown => "",
            };
            // A dead flow's error gives advice about its hosts, which are not at fault here.
            let seen = if seen.symptom == Symptom::Dead { "no traffic".into() } else { sighting(seen) };
            format!(
                "{}: {seen}{way}, in {} between NICs that are fine otherwise",
                subject(links),
                count(*flows, "flow")
            )
        }
        LinkDetail::AlikeOnSwitch { first, switch } => {
            format!(
                "all {} links on one side of {switch} are alike. The first is {}",
                links.len(),
                detail(graded, first)
            )
        }
        LinkDetail::BadRoutes { seen, routes } => format!(
            "{} failed alone too, as with {}, though other flows crossed the same links clean; the candidates are {}",
            count(*routes, "path"),
            on_path(seen),
            cables(links)
        ),
        LinkDetail::InSoak { seen, flows } => {
            format!("{}: {} during the soak, in {}", subject(links), sighting(seen), count(*flows, "flow"))
        }
        LinkDetail::LeafCarriesLess(loads) => {
            let loads: Vec<String> = loads.iter().map(|load| leaf_load(graded, load)).collect();
            format!(
                "{}; no single flow shows which link, so the candidates are {}",
                loads.join(", and "),
                cables(links)
            )
        }
        LinkDetail::TrainedLow { gbps, usual_gbps } => {
            format!("{} trained at {gbps} Gb/s, and those beside it at {usual_gbps}", subject(links))
        }
        LinkDetail::Missing { uplinks, usual, may_be_design } => format!(
            "no link is up from {}: the switch has {} where its siblings have {usual}{}",
            cables(links),
            count(*uplinks, "uplink"),
            if *may_be_design { ", evenly spread, as if it were built so" } else { "" }
        ),
        LinkDetail::CountsErrors(rises) => {
            let what = if links.is_empty() { "its cable".into() } else { subject(links) };
            format!(
                "{what} counted errors during the run: {}",
                rises.iter().map(|it| rise(it)).collect::<Vec<_>>().join(", ")
            )
        }
        LinkDetail::BitErrors { raw_ber, uncorrected } => format!(
            "during the run FEC could not correct {}{}",
            count(*uncorrected as usize, "block"),
            raw_ber.map_or(String::new(), |ber| format!(", and the raw bit error rate was {ber:.1e}"))
        ),
        LinkDetail::NotAsPlanned(row) => format!("line {} of the plan has it on {}", row.line, planned(row)),
        LinkDetail::PlannedNicMissing(row) => {
            format!(
                "line {} of the plan has a NIC {}, and the host has none by that name",
                row.line,
                row.nic.as_deref().unwrap_or_default()
            )
        }
        LinkDetail::OnAnotherRailsSwitch { rail, its_nics } => {
            format!(
                "it is on a switch of rail {}, beside {} of that rail",
                graded.fleet.rails[*rail].name,
                count(*its_nics, "NIC")
            )
        }
    }
}

fn planned(row: &PlannedCable) -> String {
    [row.switch.clone(), row.port.as_ref().map(|port| format!("port {port}"))]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" ")
}

fn rise(PortRise { at, counter, by, .. }: &PortRise) -> String {
    let by = by.map_or("stuck at its maximum".into(), |by| format!("+{by}"));
    format!("{counter} {by} at {}", at.as_ref().map_or("the NIC".into(), End::to_string))
}

fn leaf_load(graded: &Graded, load: &LeafLoad) -> String {
    let way = match (graded.evidence.settings.payload(), load.side) {
        (Payload::Both, _) => "each way",
        (Payload::Forth, Side::From) | (Payload::Back, Side::To) => "up",
        _ => "down",
    };
    let (leaf, flows) = (graded.wiring.graph.whole(load.leaf), count(load.flows, "flow"));
    let (gbps, expected) = (show_number(load.gbps), show_number(load.expected_gbps));
    format!("the uplinks of {leaf} carry {gbps} of {expected} Gb/s {way} with {flows}")
}

pub fn action(found: &LinkDetail, links: usize) -> &'static str {
    match found {
        LinkDetail::AlikeOnSwitch { .. } => "Check that switch and its settings before any of these cables.",
        LinkDetail::Crossed { .. }
        | LinkDetail::InSoak { .. }
        | LinkDetail::BadRoutes { .. }
        | LinkDetail::LeafCarriesLess(_)
            if links > 1 =>
        {
            "Read the counters of these ports on the switches, or shut the links one at a time and run `accept --retest`."
        }
        LinkDetail::TrainedLow { .. } => {
            "Reseat the cable at both ends, and check the speeds that both ports allow; then replace it."
        }
        LinkDetail::Missing { may_be_design: true, .. } => "Compare the switch's uplinks with the cabling plan.",
        LinkDetail::Missing { .. } => {
            "Check that the cable is plugged in, that both ports are on, and that it is in the routes."
        }
        LinkDetail::CountsErrors(rises) if rises.iter().all(|rise| rise.by.is_none()) => {
            "Reset the port's counters and run again, since new errors cannot be seen."
        }
        LinkDetail::NotAsPlanned(_) => "Move the cable to the planned port, or correct the plan.",
        LinkDetail::PlannedNicMissing(_) => "Look for it with `devices` and lspci, or correct the plan.",
        LinkDetail::OnAnotherRailsSwitch { .. } => {
            "Move the cable to its own rail's switch; it may be swapped with another of this host's."
        }
        _ => "Clean and reseat the cable at both ends; then replace it; then try other ports.",
    }
}

pub fn note(graded: &Graded, note: &FabricNote) -> String {
    match note {
        FabricNote::Oversubscribed { tier, ratio, is_counted } => format!(
            "the {} are oversubscribed {}:1{}, which is taken for their design",
            ["leaves", "spines"].get(*tier).unwrap_or(&"upper switches"),
            show_round_number(*ratio),
            if *is_counted { " by the count of their cables" } else { "" }
        ),
        FabricNote::ThinLinks { links, share } => format!(
            "every path over {} carries 1/{} of a NIC's rate, so those links are taken to be built at that rate",
            count(*links, "link"),
            show_round_number(1.0 / share)
        ),
        FabricNote::Uncrossed { uncrossed, links } => format!(
            "{uncrossed} of {} between switches were not crossed both ways: no known path between two good NICs of this run takes them",
            count(*links, "link")
        ),
        FabricNote::Spread { leaves } => format!(
            "flows do not keep to one path, as under adaptive routing, so no link was crossed on its own: the uplinks of {} \
             were judged by their sums, and higher links not by any flow",
            count(*leaves, "leaf")
        ),
        FabricNote::MayBeSpread { leaves } => format!(
            "flows on one link did not slow each other: either the links are faster than the NICs, or flows do not keep to \
             one path and a link that counts as crossed may not have been{}",
            match leaves {
                0 => String::new(),
                _ => format!("; the uplinks of {} were also judged by their sums", count(*leaves, "leaf")),
            }
        ),
        FabricNote::Bundles(bundles) => format!(
            "switches answer traces from one address, so each of {} stands for all the cables between two switches, and \
             a bad one among many may have been missed",
            count(*bundles, "link")
        ),
        FabricNote::NoLinksKnown { has_leaves } => format!(
            "no source tells the {}, so links between switches were covered only by the paths that flows happened to take, \
             and none can be named",
            if *has_leaves { "paths between the leaves" } else { "NICs' switches or the paths between them" }
        ),
        FabricNote::LeafBelowItsLike(load) => {
            format!("{}, which is less than like leaves carry", leaf_load(graded, load))
        }
        FabricNote::Accidents(flows) => {
            format!("{} between leaves fell short once, and passed alone", count(*flows, "flow"))
        }
        FabricNote::Rerouted(pairs) => {
            format!(
                "the routes of {} changed during the run, so their flows clear and blame no link",
                count(*pairs, "pair")
            )
        }
        FabricNote::UncheckedRows { rows, first_line } => format!(
            "{} of the cabling plan could not be checked, the first at line {first_line}: no source tells those NICs' switch ports",
            count(*rows, "row")
        ),
    }
}
