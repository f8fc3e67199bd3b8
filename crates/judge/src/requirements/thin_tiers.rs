//! No tier of switches is more oversubscribed than was ordered. An oversubscribed tier is a warning, unless a flag or
//! the plan says that it is intended.

use std::collections::BTreeMap;

use base::statistics::median;
use fabric::siblings;
use plan::units::show_round_number;

use crate::case::Case;
use crate::claim::{Claim, Clearing};
use crate::evidence::LinkLayer;
use crate::proof::{Aspect, CLEARLY_BETTER, Element, SEVERAL_PLANES, Standing, Suspect};
use crate::verdict::{Cause, ExpectedFrom, Grade, Paths};

/// Load balancing never fills every link completely, so a load must fall short by this factor to show oversubscription.
const LEAST_RATIO_UNDER_LOAD: f64 = 1.15;

/// The evidence for a ratio.
#[derive(Clone, Copy, PartialEq)]
enum ShownBy {
    CableCount,
    /// The rates that the switches report for their links.
    StatedRates,
    SingleFlows,
    Loads,
}

/// Why measured rates do not prove that a tier is thin. Other traffic looks the same, until further flows rule it out.
fn doubt_of_rates(case: &Case) -> Option<&'static str> {
    let may_be_traffic = |suspect: &Suspect| {
        let is_unproved = |it: &Element| it.nic().is_none() && !case.passes(suspect.aspect, *it);
        matches!(suspect.aspect, Aspect::Rate | Aspect::Shared | Aspect::Load)
            && matches!(suspect.standing, Standing::Open | Standing::Shared | Standing::MayBeShared)
            && suspect.candidates.iter().all(is_unproved)
    };
    match case.evidence.error {
        Some(_) => Some("the run ended before other traffic was ruled out"),
        None => case.suspects().any(may_be_traffic).then_some("other traffic may be the cause"),
    }
}

pub fn oversubscription(case: &Case) -> Vec<Claim> {
    let (graph, tiers) = (case.wiring.graph, &case.wiring.tiers);
    let nic_gbps = |port_gbps: u64| {
        let rails = case.fleet.rails.iter().zip(&case.expectations.rails);
        rails
            .filter(|(rail, _)| rail.rate_gbps.map(|gbps| gbps as u64) == Some(port_gbps))
            .find_map(|(_, it)| it.typical_gbps)
    };
    let fastest = case.fleet.rails.iter().filter_map(|rail| Some(rail.rate_gbps? as u64)).max();
    // For each tier: the ratio, the evidence for it, and the kind of that evidence.
    let mut ratios: BTreeMap<usize, Vec<(f64, String, ShownBy)>> = BTreeMap::new();
    let mut shares: BTreeMap<usize, f64> = BTreeMap::new();
    for (&(tier, port), gbps) in &case.expectations.thin {
        let Some(share) = nic_gbps(port).map(|nic| gbps / nic) else { continue };
        // If a tier measures no slower than the one below it, the lower tier may be the bottleneck, so skip it.
        let below = tier.and_then(|tier| case.expectations.thin.get(&(Some(tier.checked_sub(1)?), port)));
        if below.is_none_or(|below| *below > gbps * CLEARLY_BETTER) {
            let how = format!("no flow over their links gets more than {}% of a NIC's rate", (100.0 * share).round());
            ratios.entry(tier.unwrap_or(0)).or_default().push((1.0 / share, how, ShownBy::SingleFlows));
            shares.insert(tier.unwrap_or(0), share);
        }
    }
    for rail in &case.expectations.rails {
        if let [_, Some(in_a_pod), Some(between_pods)] = rail.one_queue_pair
            && in_a_pod > between_pods * SEVERAL_PLANES
        {
            let how = format!(
                "no queue pair between pods gets more than {}% of what one gets within a pod",
                (100.0 * between_pods / in_a_pod).round()
            );
            ratios.entry(1).or_default().push((in_a_pod / between_pods, how, ShownBy::SingleFlows));
        }
    }
    for (&((tier, port), ..), gbps) in &case.expectations.shared {
        if let Some((tier, nic)) = tier.zip(nic_gbps(port)).filter(|_| Some(port) == fastest) {
            // Round to a multiple of the NIC's rate: link rates come in steps, and sharing a link costs a little
            // throughput.
            shares.entry(tier).or_insert((gbps / nic).round().max(1.0));
        }
    }
    if case.paths != Paths::Fixed {
        shares.clear();
    }
    let by_cables =
        siblings::oversubscription(graph, tiers, |leaf| case.wiring.nic_gbps[leaf], |tier| shares.get(&tier).copied());
    for (tier, ratio) in by_cables {
        let mut links = tiers.links_in_use(graph).map(|it| it.link()).filter(|it| case.wiring.tier_of(*it) == tier);
        let shown_by = match shares.get(&tier) {
            None | Some(1.0..) => ShownBy::CableCount,
            _ if links.all(|link| graph.links[link].gbps.is_some()) => ShownBy::StatedRates,
            _ => ShownBy::SingleFlows,
        };
        ratios.entry(tier).or_default().push((ratio, "by the number and the rate of their cables".into(), shown_by));
    }
    let loads = case
        .sums
        .iter()
        .filter(|sum| sum.aspect == Aspect::Load && sum.figure >= case.shown(Aspect::Load, sum.element));
    let of_load = |sum: &crate::proof::Sum| {
        let flows = || sum.flows.iter().map(|flow| &case.flows[*flow]);
        let rail = case.rail_of(flows().next()?.flow.from);
        let is_spread = case.fleet.rails[rail].link_layer != Some(LinkLayer::InfiniBand) || case.paths == Paths::Spread;
        let gbps = flows().map(|it| it.gbps.filter(|_| it.disturbed.is_none() && is_spread)).sum::<Option<f64>>()?;
        Some(sum.flows.len() as f64 * case.expectations.rails[rail].typical_gbps? / gbps)
    };
    let has_bad_links =
        case.suspects().any(|it| it.standing != Standing::Open && it.candidates.iter().all(|it| it.nic().is_none()));
    let under_load = median(loads.filter(|_| !has_bad_links).filter_map(of_load).map(|ratio| -ratio)).map(|it| -it);
    ratios.entry(0).or_default().extend(
        under_load
            .filter(|ratio| *ratio >= LEAST_RATIO_UNDER_LOAD)
            .map(|ratio| (ratio, "by what their uplinks carry under load".into(), ShownBy::Loads)),
    );

    let planned = case.cabling.between_switches(&case.wiring);
    let doubt = doubt_of_rates(case);
    let of_tier = |(tier, ratios): (usize, Vec<(f64, String, ShownBy)>)| {
        let switches = || (0..graph.switches.len()).filter(|it| tiers.is_in_use[*it] && tiers.tier[*it] == tier);
        let is_planned = switches().filter(|it| !tiers.exits(*it).is_empty()).all(|it| planned.contains_key(&it))
            && !planned.is_empty();
        let ordered = case.limits.oversubscription;
        // The plan gives the number of cables, and not their rates.
        let is_meant = |by| is_planned && matches!(by, ShownBy::CableCount | ShownBy::Loads) && ordered.is_none();
        let open = ratios.into_iter().filter(|it| !is_meant(it.2) && it.0 > ordered.unwrap_or(1.0) * CLEARLY_BETTER);
        let is_measured = |by| matches!(by, ShownBy::SingleFlows | ShownBy::Loads);
        let open = open.map(|(ratio, how, by)| (ratio, how, doubt.filter(|_| is_measured(by))));
        // Take the highest ratio that is proved, and one that is in doubt only if there is none.
        let (ratio, how, doubt) = open.max_by(|a, b| b.2.cmp(&a.2).then(a.0.total_cmp(&b.0)))?;
        let (name, ratio) = (
            ["leaves", "spines"].get(tier).unwrap_or(&"upper switches"),
            show_round_number((ratio * 20.0).round() / 20.0),
        );
        let links = switches()
            .filter(|it| tier == 0 || !tiers.up[*it].is_empty())
            .flat_map(|it| super::figures::links_of(case, &[Element::Uplinks(it, crate::evidence::Side::From)]));
        let mut seen = std::collections::HashSet::new();
        let links = links.filter(|link| seen.insert(link.clone())).collect();
        let evidence = format!("the {name} are oversubscribed {ratio}:1: {how}");
        let claim = match (ordered, doubt) {
            (_, Some(doubt)) => {
                let evidence = format!("the {name} seem oversubscribed {ratio}:1: {how}, but {doubt}");
                let grade = if ordered.is_some() { Grade::Untested } else { Grade::Warn };
                let claim = Claim::of_links(links, grade, Cause::Slow, evidence).action("Run again on an idle fabric.");
                Claim { is_unconfirmed: ordered.is_some(), ..claim }
            }
            (Some(ordered), _) => Claim::of_links(links, Grade::Fail, Cause::Slow, format!("{evidence}, and {}:1 was ordered", show_round_number(ordered)))
                .against(ExpectedFrom::Ordered)
                .action("Check the number of uplinks, the speed of their ports, and any shaper on them."),
            (None, _) => Claim::of_links(links, Grade::Warn, Cause::Slow, evidence).against(ExpectedFrom::Stated).action(format!(
                "If that was ordered, give --oversubscription {ratio}; else check the number of uplinks, their speed, and any shaper on them."
            )),
        };
        Some(claim.clearing(Clearing::Flows(Vec::new())))
    };
    // What a tier was built to carry is not known while it lacks cables.
    let lacks_cables = |tier: usize| case.missing_cables.iter().any(|cable| cable.is_down_at(case, tier));
    ratios.into_iter().filter(|(tier, _)| !lacks_cables(*tier)).filter_map(of_tier).collect()
}
