//! Each way to blame a link inside a host, beside the healthy machine that looks most like it.

use machine::pairing::Distance;

use crate::cards::{Card, CardLink, CardPorts, GpuCopy, HOST};
use crate::drift::SavedBaseline;
use crate::evidence::{Code, Failure, Kind};
use crate::gpu_links::{GpuLinks, Way};
use crate::testing::{Cluster, NOTHING};

const OWN_GBPS: f64 = 12_000.0;

/// Hosts of `gpus` cards, whose pairs `link` gives a kind and a count.
fn hosts(
    hosts: usize,
    gpus: usize,
    link: impl Fn(usize, usize, usize) -> Option<(&'static str, Option<u32>)>,
) -> Cluster {
    let mut cluster = Cluster::on(Kind::Rocm, hosts, 1);
    cluster.evidence.settings.is_a_check = hosts == 1;
    for host in 0..hosts {
        let card = |from: usize| {
            let to = |to: usize| {
                let (kind, count) = link(host, from.min(to), from.max(to)).filter(|_| from != to)?;
                Some(CardLink { to: format!("g{to}"), kind: kind.into(), count, gbps: None, distance: Distance::Numa })
            };
            let links = (0..gpus).filter_map(to).collect();
            Card { pci: format!("g{from}"), indices: vec![from], has_local_cpus: true, links, ..Card::default() }
        };
        cluster.survey(host).cards = (0..gpus).map(card).collect();
    }
    cluster
}

fn meshes(count: usize, gpus: usize) -> Cluster {
    hosts(count, gpus, |_, _, _| Some(("xgmi", None)))
}

fn at(gbps: f64) -> GpuCopy {
    GpuCopy { gbps: Some(gbps), verified: Some(true), ..GpuCopy::default() }
}

fn healthy(ways: &[Way]) -> GpuCopy {
    at(if ways[0][0] == ways[0][1] { OWN_GBPS } else { 400.0 * ways.len() as f64 })
}

fn joins(ways: &[Way], a: usize, b: usize) -> bool {
    ways == [[Some(a), Some(b)]] || ways == [[Some(b), Some(a)]]
}

/// Makes the copies that the planner would. `copy` gives those that are not healthy.
fn copied(mut cluster: Cluster, copy: impl Fn(usize, &[Way]) -> Option<GpuCopy>) -> Cluster {
    loop {
        let links = GpuLinks::of(&cluster.evidence, &cluster.limits);
        let open = (0..links.hosts.len()).flat_map(|host| links.open(host).into_iter().map(move |ways| (host, ways)));
        let open = Vec::from_iter(open);
        if open.is_empty() {
            return cluster;
        }
        for (host, ways) in open {
            let names =
                ways.iter().map(|way| way.map(|card| card.map_or(HOST.into(), |card| format!("g{card}")))).collect();
            cluster.evidence.hosts[host]
                .copies
                .push(GpuCopy { ways: names, ..copy(host, &ways).unwrap_or(healthy(&ways)) });
        }
    }
}

/// Each as "GRADE HOST GPU PEER CAUSE SOURCE".
fn found(cluster: Cluster, copy: impl Fn(usize, &[Way]) -> Option<GpuCopy>) -> Vec<String> {
    let Cluster { evidence, limits } = copied(cluster, copy);
    let line = |it: &crate::verdict::Finding| {
        assert_eq!(it.part, crate::verdict::Part::GpuLink, "{it:?}");
        let words = [it.host.clone(), it.gpu.clone(), it.peer_gpu.clone(), it.cause.map(|it| it.to_string())];
        let words = words.into_iter().chain([it.expected_from.map(|it| it.to_string())]);
        format!("{} {}", it.status, Vec::from_iter(words.map(|word| word.unwrap_or("-".into()))).join(" "))
    };
    crate::judge(evidence, limits).findings.iter().map(line).collect()
}

fn described(cluster: Cluster) -> Vec<String> {
    found(cluster, |_, _| None)
}

#[test]
fn a_slow_link_names_both_its_gpus_and_a_slow_gpu_is_one_finding() {
    let slow_pair = |host: usize, ways: &[Way]| (host == 0 && joins(ways, 2, 5)).then(|| at(350.0));
    assert_eq!(found(meshes(1, 8), slow_pair), ["fail host0 g2 g5 slow peers"]);
    let slow_gpu = |host, ways: &[Way]| (host == 1 && (0..3).any(|other| joins(ways, 3, other))).then(|| at(200.0));
    assert_eq!(found(meshes(3, 4), slow_gpu), ["fail host1 g3 - slow peers"]);
    assert_eq!(found(meshes(1, 8), |_, ways| joins(ways, 2, 5).then(|| at(365.0))), NOTHING);
}

#[test]
fn links_that_differ_by_design_pass_and_are_held_against_their_own_kind() {
    let doubled = |a: usize, b: usize| a / 2 == b / 2;
    let by_design = |ways: &[Way]| matches!(ways, [[Some(a), Some(b)]] if a != b && doubled(*a, *b)).then(|| at(800.0));
    let counted = || hosts(1, 8, |_, a, b| Some(("nvlink", Some(1 + u32::from(doubled(a, b))))));
    assert_eq!(found(counted(), |_, ways| by_design(ways)), NOTHING);
    let halved = |ways: &[Way]| by_design(ways).filter(|_| !joins(ways, 4, 5));
    assert_eq!(found(counted(), |_, ways| halved(ways)), ["fail host0 g4 g5 slow peers"]);

    let undescribed = |count| hosts(count, 8, |_, _, _| Some(("peer", None)));
    assert_eq!(found(undescribed(1), |_, ways| by_design(ways)), NOTHING);
    assert_eq!(found(undescribed(1), |_, ways| joins(ways, 0, 7).then(|| at(200.0))), ["fail host0 g0 g7 slow peers"]);
    let on_one = |host, ways: &[Way]| if host == 2 { halved(ways) } else { by_design(ways) };
    assert_eq!(found(undescribed(3), on_one), ["fail host2 g4 g5 slow peers"]);
}

#[test]
fn a_missing_link_is_found_by_like_hosts_or_by_the_hosts_other_links() {
    let without_any = hosts(4, 8, |host, _, _| (host != 2).then_some(("xgmi", None)));
    assert_eq!(described(without_any), ["fail host2 - - missing peers"]);
    let over_pcie = |lacks: fn(usize, usize) -> bool| {
        hosts(1, 8, move |_, a, b| Some((if lacks(a, b) { "pcie" } else { "xgmi" }, None)))
    };
    assert_eq!(described(over_pcie(|a, b| (a, b) == (1, 6))), ["fail host0 g1 g6 missing peers"]);
    assert_eq!(described(over_pcie(|a, b| a == 4 || b == 4)), ["fail host0 g4 - missing peers"]);
    for by_design in [|_, _| true, |a, b| a / 4 != b / 4, |a, b| a / 2 != b / 2, |a, b| ![1, 7].contains(&(b - a))] {
        assert_eq!(described(over_pcie(by_design)), NOTHING);
    }
    assert_eq!(described(hosts(4, 8, |_, _, _| None)), NOTHING);
    // The same two hives, with their cards in another order.
    assert_eq!(
        described(hosts(2, 4, |host, a, b| ([a / 2 == b / 2, a % 2 == b % 2][host]).then_some(("xgmi", None)))),
        NOTHING
    );
}

#[test]
fn modules_that_are_built_with_links_must_have_some() {
    let mut cluster = hosts(2, 2, |_, _, _| Some(("pcie", None)));
    (0..2).for_each(|host| cluster.survey(host).cards.iter_mut().for_each(|card| card.is_built_with_links = true));
    assert_eq!(described(cluster), ["fail host0 g0 g1 missing stated", "fail host1 g0 g1 missing stated"]);
}

#[test]
fn one_port_that_is_down_is_counted_though_no_copy_shows_it() {
    let with_ports = |count, is_switched, up: fn(usize, usize) -> u32| {
        let mut cluster = meshes(count, 4);
        for (host, gpu) in (0..count).flat_map(|host| (0..4).map(move |gpu| (host, gpu))) {
            cluster.survey(host).cards[gpu].ports =
                Some(CardPorts { kind: "nvlink".into(), up: up(host, gpu), down: 0, is_switched });
        }
        described(cluster)
    };
    assert_eq!(with_ports(1, true, |_, gpu| 18 - u32::from(gpu == 1)), ["fail host0 g1 - degraded peers"]);
    assert_eq!(with_ports(2, false, |_, gpu| 6 - u32::from(gpu == 1)), NOTHING);
    assert_eq!(
        with_ports(2, false, |host, gpu| 6 - u32::from((host, gpu) == (1, 3))),
        ["fail host1 g3 - degraded peers"]
    );
}

#[test]
fn copies_to_the_host_are_held_against_like_slots_alone_and_all_at_once() {
    let narrow =
        |_, ways: &[Way]| (ways.len() == 1 && ways[0].contains(&None) && ways[0].contains(&Some(1))).then(|| at(200.0));
    assert_eq!(found(meshes(1, 4), narrow), ["fail host0 g1 - slow peers"]);
    let mut by_design = meshes(1, 4);
    by_design.survey(0).cards[1].pcie_gbps = Some(252.0);
    assert_eq!(found(by_design, narrow), NOTHING);

    let shared = |ways: &[Way]| (ways.len() > 1 && ways[0][0].is_none()).then(|| at(800.0));
    assert_eq!(
        found(meshes(3, 4), |host, ways| shared(ways).filter(|_| host == 1)),
        ["fail host1 - - congestion peers"]
    );
    assert_eq!(found(meshes(3, 4), |_, ways| shared(ways)), NOTHING);
    let mut in_a_small_pod = meshes(3, 4);
    in_a_small_pod.survey(1).cpus = Some(3);
    assert_eq!(found(in_a_small_pod, |host, ways| shared(ways).filter(|_| host == 1)), NOTHING);
}

#[test]
fn what_only_a_repeat_shows_counts() {
    let repeated = |is_meant: fn(&[Way]) -> bool, later: GpuCopy| {
        let is_first = std::cell::Cell::new(true);
        let slow = |ways: &[Way]| at(100.0 * ways.len() as f64);
        let copy = |ways: &[Way]| if is_first.replace(false) { slow(ways) } else { later.clone() };
        found(meshes(3, 4), |host, ways| (host == 1 && is_meant(ways)).then(|| copy(ways)))
    };
    let damaged = GpuCopy { verified: Some(false), ..at(1600.0) };
    assert_eq!(repeated(|ways| ways.len() > 1 && ways[0][0].is_none(), damaged), ["fail host1 - - corrupt -"]);
    let error = Some(crate::evidence::Failure::new(crate::evidence::Code::Timeout, "hung"));
    let hung = GpuCopy { error, is_dead: true, ..GpuCopy::default() };
    assert_eq!(repeated(|ways| ways == [[Some(0), Some(1)]], hung), ["fail host1 g0 g1 dead -"]);
}

#[test]
fn ports_that_all_gpus_lack_fail_only_a_module_that_is_wired_whole() {
    let with = |is_built_with_links| {
        let mut cluster = hosts(1, 2, |_, _, _| Some(("nvlink", None)));
        for card in &mut cluster.survey(0).cards {
            card.ports = Some(crate::cards::CardPorts { kind: "nvlink".into(), up: 14, down: 4, is_switched: true });
            card.is_built_with_links = is_built_with_links;
        }
        found(cluster, |_, _| None)
    };
    assert_eq!(with(true), ["fail host0 g0 - degraded stated", "fail host0 g1 - degraded stated"]);
    assert_eq!(with(false), NOTHING);
}

#[test]
fn small_guests_are_not_held_against_each_other() {
    let with = |is_virtual| {
        let mut cluster = hosts(2, 2, |host, _, _| Some(if host == 0 { ("nvlink", Some(4)) } else { ("peer", None) }));
        (0..2).for_each(|host| cluster.survey(host).is_virtual = is_virtual);
        found(cluster, |_, _| None)
    };
    assert_eq!((with(false).len(), with(true).len()), (1, 0));
}

#[test]
fn a_link_is_not_blamed_for_a_lost_cpu_or_for_what_sets_the_pace_in_its_place() {
    let waiting =
        |share| move |_, ways: &[Way]| joins(ways, 0, 1).then(|| GpuCopy { off_cpu_share: share, ..at(200.0) });
    assert_eq!(found(meshes(1, 4), waiting(0.6)), ["untested host0 - - missing -"]);
    assert_eq!(found(meshes(1, 4), waiting(0.1)), ["fail host0 g0 g1 slow peers"]);

    let paced_by_the_gpu = |gbps| move |_, ways: &[Way]| Some(at(if joins(ways, 0, 1) { gbps } else { 400.0 }));
    assert_eq!(found(meshes(1, 4), paced_by_the_gpu(200.0)), NOTHING);
    assert_eq!(found(meshes(1, 4), paced_by_the_gpu(100.0)), ["fail host0 g0 g1 slow peers"]);
    let a_little_ahead = |gbps| {
        move |_, ways: &[Way]| {
            if ways[0][0] == ways[0][1] { Some(at(800.0)) } else { joins(ways, 0, 1).then(|| at(gbps)) }
        }
    };
    assert_eq!(found(meshes(1, 4), a_little_ahead(300.0)), NOTHING);
    assert_eq!(found(meshes(1, 4), a_little_ahead(200.0)), ["fail host0 g0 g1 slow peers"]);

    let far = |_, ways: &[Way]| (ways == [[None, Some(3)]]).then(|| at(300.0));
    let mut cluster = meshes(1, 4);
    cluster.survey(0).cards[3].has_local_cpus = false;
    assert_eq!([found(cluster, far).len(), found(meshes(1, 4), far).len()], [0, 1]);
}

#[test]
fn the_baseline_shows_what_all_links_have_lost() {
    let Cluster { evidence, limits } = copied(meshes(1, 2), |_, _| None);
    let baseline = SavedBaseline::of(&crate::judge(evidence, limits), "then".into(), String::new());
    let against = |mut cluster: Cluster| {
        cluster.evidence.baseline = Some(baseline.clone());
        cluster
    };
    let at_most = |gbps| move |_, ways: &[Way]| joins(ways, 0, 1).then(|| at(gbps));
    assert_eq!(found(against(meshes(1, 2)), at_most(372.0)), ["fail host0 g0 g1 changed baseline"]);
    assert_eq!(found(against(meshes(1, 2)), at_most(384.0)), NOTHING);
    assert_eq!(described(against(hosts(1, 2, |_, _, _| None))), ["fail host0 g0 g1 missing baseline"]);
}

#[test]
fn a_copy_that_fails_or_damages_its_data_names_its_link_or_its_gpu() {
    let damaged = || GpuCopy { verified: Some(false), ..at(400.0) };
    assert_eq!(
        found(meshes(2, 4), |host, ways| (host == 1 && joins(ways, 1, 2)).then(damaged)),
        ["fail host1 g1 g2 corrupt -"]
    );
    assert_eq!(
        found(meshes(1, 4), |_, ways| (ways.len() == 1 && ways[0][1] == Some(2)).then(damaged)),
        ["fail host0 g2 - corrupt -"]
    );
    let broken = |is_dead| {
        let error = Some(Failure::new(Code::Timeout, "no progress"));
        move |host, ways: &[Way]| {
            (host == 0 && joins(ways, 0, 1)).then(|| GpuCopy { error: error.clone(), is_dead, ..GpuCopy::default() })
        }
    };
    assert_eq!(found(meshes(2, 2), broken(true)), ["fail host0 g0 g1 dead -"]);
    assert_eq!(found(meshes(2, 2), broken(false)), ["untested host0 - - missing -"]);
}

#[test]
fn a_host_that_a_retest_leaves_out_is_due_again_only_if_its_links_set_its_pace() {
    let after_the_others_got_faster = |own_gbps: f64| {
        let own = |_, ways: &[Way]| (ways[0][0] == ways[0][1]).then(|| at(own_gbps));
        let Cluster { mut evidence, limits } = copied(meshes(3, 2), own);
        let others = evidence.hosts[1..].iter_mut().flat_map(|host| &mut host.copies);
        others.for_each(|copy| copy.gbps = copy.gbps.map(|gbps| 4.0 * gbps));
        Vec::from_iter(crate::judge(evidence, limits).findings.iter().map(|it| it.status.to_string()))
    };
    assert_eq!(after_the_others_got_faster(400.0), NOTHING);
    assert_eq!(after_the_others_got_faster(OWN_GBPS), ["untested"]);
}
