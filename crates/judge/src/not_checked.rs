//! What the verdict says nothing of: what the user left out, and what cannot be known here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use base::hosts::compress;
use base::statistics::{commonest, distinct};
use base::text::{count, natural_key};
use fabric::graph::{Link, LinkKind};
use machine::checks::CheckId;
use plan::Test;

use crate::cabling::Comparison;
use crate::case::Case;
use crate::evidence::{Host, Kind, Survey};
use crate::fleet::{self, is_among};
use crate::gpu_links::{Shown, Way};
use crate::proof::{Aspect, Element, Outcome, Standing, Suspect};
use crate::requirements::proved::Gap;
use crate::verdict::{ExpectedFrom, NotChecked, Paths};

const NAMED_NODES: usize = 8;

struct List<'c> {
    case: &'c Case<'c>,
    entries: Vec<NotChecked>,
}

impl List<'_> {
    fn add(&mut self, what: impl Into<String>, why: impl Into<String>, hosts: impl IntoIterator<Item = usize>) {
        let hosts = distinct(hosts).into_iter().map(|host| self.case.host_name(host).into()).collect();
        self.entries.push(NotChecked { what: what.into(), why: why.into(), hosts });
    }

    /// Adds an entry for these NICs, if there are any.
    fn of_nics(&mut self, what: &str, why: &str, nics: impl Iterator<Item = usize>) {
        let (case, nics) = (self.case, distinct(nics));
        if !nics.is_empty() {
            self.add(
                format!("{what} of {}", count(nics.len(), "NIC")),
                why,
                nics.into_iter().map(|nic| case.host_of(nic)),
            );
        }
    }
}

pub fn of(case: &Case, gaps: &BTreeMap<Gap, Vec<Element>>) -> Vec<NotChecked> {
    let mut list = List { case, entries: Vec::new() };
    left_out(&mut list);
    of_hosts(&mut list);
    of_gpu_links(&mut list);
    if !case.is_a_check() {
        of_smaller_builds(&mut list);
        of_the_plan(&mut list);
        of_the_fabric(&mut list, gaps);
    }
    list.entries
}

fn left_out(list: &mut List) {
    let (case, settings) = (list.case, &list.case.evidence.settings);
    let gpus = untested_gpus(case);
    let hosts = Vec::from_iter((0..gpus.len()).filter(|host| gpus[*host] > 0));
    if let Some(first) = hosts.first() {
        let why = match case.evidence.hosts[*first].survey.iter().flat_map(|survey| &survey.gpus).next() {
            Some(gpu) if case.memory() == Kind::Host => {
                format!("the run was on host memory; they take --mem {} and its runtime", gpu.kind)
            }
            _ => "they are hidden or in use, or their NICs were not tested".into(),
        };
        list.add(count(gpus.iter().sum(), "GPU"), why, hosts);
    }
    let is_left_out = |rail: &&str| {
        is_among(&settings.excluded_nics, rail) || !settings.nics.is_empty() && !is_among(&settings.nics, rail)
    };
    let rails = Vec::from_iter(fleet::fabric_rail_names(case.evidence).into_iter().filter(is_left_out));
    if !rails.is_empty() {
        list.add(compress(rails), "--nic or --exclude-nic left them out", []);
    }
    let mut reasons: BTreeMap<_, (BTreeSet<&str>, Vec<usize>)> = BTreeMap::new();
    for (host, survey) in case.surveys() {
        let tested = &case.fleet.nics[case.fleet.by_host[host].clone()];
        for port in
            survey.ports.iter().filter(|port| !tested.iter().flat_map(|nic| &nic.port).any(|own| own.nic == port.nic))
        {
            if let Some(reason) = port.link.left_out.filter(|reason| !reason.is_no_port_of_its_own()) {
                let (nics, hosts) = reasons.entry(reason).or_default();
                nics.insert(&port.nic);
                hosts.push(host);
            }
        }
    }
    for (reason, (nics, hosts)) in reasons {
        let mut nics = Vec::from_iter(nics);
        nics.sort_by_key(|nic| natural_key(nic));
        list.add(compress(nics), reason.words(), hosts);
    }
    if let Some(baseline) = case.evidence.baseline.as_ref().filter(|_| !case.is_a_check()) {
        let keys = crate::drift::matching::host_keys(&case.evidence.hosts, baseline);
        let here = case
            .matches
            .iter()
            .flatten()
            .map(|it| &it.earlier.name)
            .chain(case.evidence.hosts.iter().map(|host| &host.name));
        let here = BTreeSet::from_iter(here.map(|name| keys.key(name)));
        let hosts = Vec::from_iter(
            baseline.hosts.iter().map(|host| host.name.clone()).filter(|name| !here.contains(&keys.key(name))),
        );
        let what = format!("{} of the baseline", count(hosts.len(), "host"));
        list.entries.extend((!hosts.is_empty()).then(|| NotChecked {
            what,
            why: "they are not in this run".into(),
            hosts,
        }));
    }
    if case.is_a_check() {
        return;
    }
    for (test, what) in
        [(Test::Bw, "bandwidth"), (Test::Lat, "latency")].into_iter().filter(|(test, _)| !settings.tests.contains(test))
    {
        list.add(what, format!("--test left out {test}"), []);
    }
    if settings.measures_bandwidth() && !settings.has_incast() {
        let why =
            if settings.no_incast { "--no-incast left it out" } else { "this operation or transport cannot show it" };
        list.add("flow control", why, []);
    }
}

/// Lists hosts that have fewer NICs than others of the same model. They may be built that way or may have lost NICs,
/// and we cannot tell which.
fn of_smaller_builds(list: &mut List) {
    let case = list.case;
    let build = |kind: &[usize]| {
        let products = kind.iter().filter_map(|host| case.evidence.hosts[*host].survey.as_ref()?.product.as_ref());
        (kind.iter().map(|host| case.fleet.by_host[*host].len()).max().unwrap_or(0), commonest(products))
    };
    let builds = Vec::from_iter(case.fleet.kinds.iter().map(|kind| build(kind)));
    for (kind, (nics, product)) in case.fleet.kinds.iter().zip(&builds) {
        let most = builds.iter().filter(|(_, other)| other == product).map(|(nics, _)| *nics).max().unwrap_or(0);
        if *nics < most && case.limits.expect_nics.is_none() && case.evidence.baseline.is_none() {
            let why = format!(
                "they have {nics} where others have {most}, which may be by design; give --expect-nics or a cabling plan to check"
            );
            list.add(format!("the number of NICs of {}", count(kind.len(), "host")), why, kind.iter().copied());
        }
    }
}

fn of_hosts(list: &mut List) {
    let (case, settings) = (list.case, &list.case.evidence.settings);
    let unread =
        Vec::from_iter(case.surveys().filter_map(|(host, survey)| Some((host, survey.optics_unread.as_ref()?))));
    if let Some((_, why)) = unread.first() {
        list.add("optics", *why, unread.iter().map(|(host, _)| *host));
    }
    let checks = case.surveys().flat_map(|(host, survey)| survey.checks.iter().map(move |check| (host, check)));
    let without_rdma = Vec::from_iter(checks.filter(|(_, check)| check.id == CheckId::Driver));
    if let Some((_, first)) = without_rdma.first() {
        let why = format!("they are on the bus, as at {}, and have no RDMA device; {}", first.subject, first.action);
        list.add(count(without_rdma.len(), "card"), why, without_rdma.iter().map(|(host, _)| *host));
    }
    let stuck = || {
        let flows = case.flows.iter().zip(&case.measurements);
        flows.flat_map(|(flow, it)| {
            it.reading.unread_counters.iter().map(move |counter| (flow.end(counter.at), &counter.name))
        })
    };
    if let Some((nic, name)) = stuck().next() {
        let why = format!(
            "they are unreadable, at their maximum or were reset, as {name} on {}; reset them and run again",
            case.fleet.nics[nic].id
        );
        list.of_nics("error counters", &why, stuck().map(|(nic, _)| nic));
    }
    let is_of_peers = |rail: &crate::proof::RailExpectation| rail.rate.source == Some(ExpectedFrom::Peers);
    if settings.measures_bandwidth() && !settings.fills_a_port() && case.expectations.rails.iter().any(is_of_peers) {
        let flows = match settings.memory.descriptor() {
            kind if !kind.fills_its_nic => format!("flows on {} memory", kind.name),
            _ => "atomics and messages under 64K".into(),
        };
        let why = format!("{flows} need not fill a port, so NICs were compared with each other");
        list.add("the ports' full rate", &why, []);
    }
    list.of_nics(
        "the full rate",
        "no partner is on their switch, and the links above it are slower",
        case.expectations.behind_thin_links.iter().filter_map(|end| end.nic()),
    );
    if settings.tests.contains(&Test::Lat) && case.limits.max_latency_us.is_none() && case.evidence.baseline.is_none() {
        let mut kinds: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for nic in case.nics().filter(|nic| case.can_vouch_both_ways(*nic)) {
            kinds.entry(case.fleet.kind_of(&case.fleet.rails[case.rail_of(nic)])).or_default().push(nic);
        }
        let why = "there is no other pair to compare with; give --max-latency to check it";
        list.of_nics("the latency", why, kinds.into_values().filter(|nics| nics.len() == 2).flatten());
    }
    let lacks_an_incast = |nic: &usize| {
        let receiver = Element::Cable(*nic, case.receiving_side());
        case.can_vouch_both_ways(*nic)
            && case.best(Aspect::Shared, receiver) == 0.0
            && case.trial(Aspect::Shared).of(receiver).is_none()
    };
    if settings.has_incast() && case.evidence.error.is_none() {
        list.of_nics(
            "flow control",
            "an incast takes three healthy NICs on a rail",
            case.nics().filter(lacks_an_incast),
        );
        let not_filled = case.nics().filter(|nic| case.incast_did_not_fill_port(*nic));
        list.of_nics("flow control", "their senders were behind slower links", not_filled);
        let is_in_doubt = |it: &&Suspect| it.standing == Standing::Open && it.is_settled;
        let in_doubt =
            case.trial(Aspect::Shared).suspects.iter().filter(is_in_doubt).filter_map(|it| it.candidates[0].nic());
        list.of_nics("flow control", "their incasts may have met a bad link between switches", in_doubt);
    }
}

fn of_gpu_links(list: &mut List) {
    let (case, links) = (list.case, &list.case.gpu_links);
    let those = |is_meant: fn(&[Way], Shown) -> bool| {
        let has_one =
            |host: &usize| links.hosts[*host].due().iter().any(|ways| is_meant(ways, links.shown(*host, ways)));
        Some(Vec::from_iter((0..links.hosts.len()).filter(has_one))).filter(|hosts| !hosts.is_empty())
    };
    if let Some(hosts) = those(|ways, shown| matches!((ways, shown), ([[Some(_), Some(_)]], Shown::NothingToCompare))) {
        list.add(
            "the rate between GPUs",
            "there is no similar link to compare with; give --baseline to check it",
            hosts,
        );
    }
    if let Some(hosts) = those(|_, shown| matches!(shown, Shown::Unknowable)) {
        list.add("the rate of copies", "threads were descheduled, and the links were not the bottleneck", hosts);
    }
    let hosts = Vec::from_iter((0..links.hosts.len()).filter(|host| links.hosts[*host].lacks_cpus()));
    if !hosts.is_empty() && case.evidence.settings.measures_bandwidth() {
        list.add("copies all at once", "the run has fewer CPUs than GPUs there", hosts);
    }
    let has_no_cards = |(_, survey): &(usize, &Survey)| survey.cards.is_empty() && survey.accelerators > Some(1);
    let hosts = Vec::from_iter(case.surveys().filter(has_no_cards).map(|(host, _)| host));
    if !hosts.is_empty() && case.surveys().any(|(_, survey)| !survey.cards.is_empty()) {
        list.add("links between GPUs", "an earlier release tested those hosts", hosts);
    }
}

fn of_the_plan(list: &mut List) {
    let (case, cabling) = (list.case, &list.case.cabling);
    let unchecked = case.compared.iter().filter(|it| it.outcome == Comparison::Unchecked);
    let named_otherwise = Vec::from_iter(case.compared.iter().filter_map(|it| match it.outcome {
        Comparison::NamedOtherwise(nic) => Some((it.row, nic, case.wiring.port(nic)?)),
        _ => None,
    }));
    if let Some((row, _, end)) = named_otherwise.first() {
        let (line, planned) = (row.line, row.port.as_deref().unwrap_or_default());
        let why = format!("the plan names ports differently from the switches: line {line} has {planned:?} for {end}");
        list.of_nics("the port numbers", &why, named_otherwise.iter().map(|(_, nic, _)| *nic));
    }
    let compared = cabling.between_switches(&case.wiring);
    let compared = BTreeSet::from_iter(compared.values().flatten().map(|row| row.line));
    let of_switches = cabling.of_switches.iter().filter(|row| !compared.contains(&row.line));
    for (lines, of, why) in [
        (Vec::from_iter(unchecked.map(|it| it.row.line)), "", "the switch ports of those NICs were not discovered"),
        (
            of_switches.map(|row| row.line).collect(),
            " between switches",
            "the cables of those switches were not discovered",
        ),
    ] {
        if let Some(first) = lines.iter().min() {
            list.add(
                format!("{} of the plan{of}", count(lines.len(), "row")),
                format!("{why}; the first is at line {first}"),
                [],
            );
        }
    }
    let hosts = BTreeSet::from_iter(cabling.of_other_hosts.iter().map(|row| row.host.clone()));
    if !hosts.is_empty() {
        let (what, why) =
            (count(hosts.len(), "planned host"), "the plan has them, and no host of this run has their names".into());
        list.entries.push(NotChecked { what, why, hosts: hosts.into_iter().collect() });
    }
    let is_placed = |row: &fabric::cabling::PlannedCable| row.switch.is_some() || row.port.is_some();
    if cabling.rows().any(|(_, row)| is_placed(row)) {
        list.of_nics(
            "the switch ports",
            "the plan has no row for them",
            case.nics().filter(|nic| !cabling.has_a_row(*nic)),
        );
    } else if cabling.rows().next().is_some() {
        list.add("the cabling", "the plan has no column for the switch or the port", []);
    }
}

fn of_the_fabric(list: &mut List, gaps: &BTreeMap<Gap, Vec<Element>>) {
    let (case, wiring) = (list.case, &list.case.wiring);
    let links = |gap: Gap| {
        let own = gaps
            .get(&gap)
            .into_iter()
            .flatten()
            .filter_map(|it| if let Element::Link(it) = it { Some(it.link()) } else { None });
        Some(distinct(own).len())
            .filter(|links| *links > 0)
            .map(|links| format!("{} between switches", count(links, "link")))
    };
    let is_listed = |link: &&Link| wiring.graph.switches[link.ends[0].switch].host_ports.is_some();
    let in_use = wiring.tiers.links_in_use(wiring.graph).map(|exit| &wiring.graph.links[exit.link()]);
    if let unknown @ 1.. = in_use.filter(is_listed).filter(|link| link.gbps.is_none()).count() {
        let why = "their switches gave no rate, or one that this release does not know";
        list.add(format!("the trained rate of {}", count(unknown, "link")), why, []);
    }
    for silent in case.evidence.fabric.iter().map(|fabric| &fabric.silent_nodes).filter(|nodes| !nodes.is_empty()) {
        let names = Vec::from_iter(silent.iter().take(NAMED_NODES).map(String::as_str)).join(", ");
        list.add("some switches' error counters", format!("`ibqueryerrors` got no answer from {names}"), []);
    }
    let one_by_one = match case.paths {
        Paths::Spread => "flows do not keep to one path, so only what each leaf's uplinks carry together was judged",
        _ => {
            "flows were not seen to follow their traces or tables, so each leaf's uplinks were only sampled and loaded together"
        }
    };
    list.entries.extend(links(Gap::NoPaths).map(|what| NotChecked {
        what: format!("each of {what}"),
        why: one_by_one.into(),
        hosts: Vec::new(),
    }));
    if let Some(what) = links(Gap::BehindThinLinks) {
        list.add(format!("the full rate of {what}"), "every route over them takes slower links or NICs too", []);
    }
    if let Some(what) = links(Gap::NoRoute) {
        list.add(what, "no route between the NICs of this run takes them both ways", []);
    }
    if case.suspects().any(|it| it.standing == Standing::Failed)
        || case.nics().any(|nic| !case.can_vouch_both_ways(nic))
    {
        for what in
            [Gap::Hidden, Gap::Unconfirmed].into_iter().filter_map(links).filter(|_| case.evidence.error.is_none())
        {
            list.add(
                what,
                "every route over them meets a part that has not passed; a retest after the repairs crosses them",
                [],
            );
        }
    }
    let bundles = wiring.graph.links.iter().filter(|link| link.kind == LinkKind::Bundle).count();
    if bundles > 0 && case.paths == Paths::Fixed {
        list.add(
            format!("the single cables of {}", count(bundles, "link")),
            "switches answer traces from one address, so parallel cables were only sampled",
            [],
        );
    }
    let is_known = |rail: &fleet::Rail| {
        let nics = Vec::from_iter(rail.nics.iter().copied().filter(|nic| case.fleet.nics[*nic].is_up()));
        let has_links = |nic: &usize| wiring.leaf(*nic).is_some_and(|leaf| !wiring.tiers.exits(leaf).is_empty());
        nics.len() < 2 || nics.iter().all(has_links) || nics.iter().all(|nic| wiring.share_no_link(nics[0], *nic))
    };
    if !case.fleet.rails.iter().all(is_known) {
        let has_leaves = distinct(case.nics().filter_map(|nic| wiring.leaf(nic))).len() > 1;
        let unknown = if has_leaves { "paths between the leaves" } else { "NICs' switches and the paths between them" };
        let why = format!("the {unknown} were not discovered, so flows crossed those links only by chance");
        list.add("links between switches", why, []);
    }
    let settings = &case.evidence.settings;
    let has_shared =
        |it: &Element| it.both_ways().iter().any(|it| case.passes(Aspect::Shared, *it) || case.has_failed(*it));
    let cables = wiring
        .tiers
        .links_in_use(wiring.graph)
        .flat_map(|exit| wiring.graph.directions(exit.link()))
        .map(Element::Link);
    let proved = Vec::from_iter(cables.filter(|it| case.is_proved(*it) && !it.is_group(wiring.graph)));
    let lacking = |lacks: &dyn Fn(&Element) -> bool| {
        BTreeSet::from_iter(proved.iter().filter(|it| lacks(it)).map(|it| it.part())).len()
    };
    let (unshared, untimed) =
        (lacking(&|it| !has_shared(it)), lacking(&|it| case.best(Aspect::FarLatency, *it) == 0.0));
    if settings.has_incast() && unshared > 0 && case.evidence.error.is_none() {
        list.add(
            format!("flow control on {}", count(unshared, "link")),
            "no two flows between healthy NICs were placed on them at once",
            [],
        );
    }
    if settings.tests.contains(&Test::Lat) && untimed > 0 {
        list.add(format!("the latency of {}", count(untimed, "link")), "no test of latency was placed on them", []);
    }
}

/// By host, how many of its GPUs no measurement went through.
pub fn untested_gpus(case: &Case) -> Vec<usize> {
    let of_host = |(host, nics): (&Host, &Range<usize>)| {
        let Some(survey) = &host.survey else { return 0 };
        let flows = nics.clone().flat_map(|nic| case.of_nic(nic).map(move |(_, flow)| (nic, flow)));
        let flows = flows.filter(|(_, flow)| flow.outcome != Outcome::BrokeOff);
        let measured = BTreeSet::from_iter(flows.filter_map(|(nic, it)| Some(&it.flow.gpu_at(case.fleet, nic)?.pci)));
        match survey.accelerators.filter(|_| survey.gpus.is_empty()) {
            // Without their addresses, only the number of its GPUs is known.
            Some(all) => all.saturating_sub(measured.len() + survey.unnamed_gpus_measured.unwrap_or(0)),
            None => survey.gpus.iter().filter(|gpu| !measured.contains(&gpu.pci)).count(),
        }
    };
    case.evidence.hosts.iter().zip(&case.fleet.by_host).map(of_host).collect()
}
