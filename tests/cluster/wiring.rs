//! Where NICs are plugged in: against their rails, a cabling plan and saved topologies.

use std::fs;

use judge::cabling::{Cabling, Comparison};
use judge::evidence::Evidence;
use judge::fleet::Fleet;
use judge::verdict::{Acceptance, Cause, Grade};
use judge::wiring::Wiring;
use rdma_gpu_bench::report::json::Head;
use rdma_gpu_bench::report::{Document, Format, render};

use crate::blame::findings;
use crate::fat_trees::{Fabric, TWO_TIERS, cluster};
use crate::simulation::fat_tree::LinkDefect;
use crate::simulation::{Simulation, host_name};
use crate::support::Lab;

fn plan(cluster: &Simulation) -> String {
    let tree = cluster.tree.as_ref().unwrap();
    let row = |(host, rail)| {
        let (leaf, port) = tree.socket((host, rail));
        format!("{},mlx5_{rail},{},{port},C{host}-{rail}\n", host_name(host), tree.switches[leaf].name)
    };
    "host,nic,switch,port,label\n".to_owned() + &tree.nics().map(row).collect::<String>()
}

fn saved(result: Acceptance) -> Lab {
    let (lab, document) = (Lab::new(), Document { head: Head::now::<Acceptance>(), body: result });
    fs::write(lab.path("result.json"), render(&document, Format::Json).unwrap()).unwrap();
    lab
}

#[test]
fn nics_on_each_others_rails_are_found_without_a_plan() {
    for fabric in [Fabric::Ethernet, Fabric::InfiniBand, Fabric::WithoutLldp] {
        let mut cluster = cluster(fabric, TWO_TIERS, 0, &[]);
        cluster.tree.as_mut().unwrap().swapped = Some([(3, 0), (3, 1)]);
        let result = cluster.accept();
        assert_eq!(findings(&result), ["fail 3 mlx5_0 cable", "fail 3 mlx5_1 cable"], "{fabric:?}");
        assert!(result.findings.iter().all(|it| it.cause == Some(Cause::Miswired) && it.links.len() == 1));
    }
}

#[test]
fn two_hosts_of_a_rail_that_changed_places_differ_only_from_the_plan() {
    for fabric in [Fabric::Ethernet, Fabric::InfiniBand] {
        let mut cluster = cluster(fabric, TWO_TIERS, 0, &[]);
        let planned = plan(&cluster);
        cluster.tree.as_mut().unwrap().swapped = Some([(3, 1), (8, 1)]);
        let lab = saved(cluster.accept());
        fs::write(lab.path("planned.csv"), planned).unwrap();
        fs::write(lab.path("built.csv"), plan(&cluster)).unwrap();
        lab.run_without_nic("report result.json").exits(0);
        lab.run_without_nic("report result.json --cabling built.csv").exits(0);
        let result = lab.run_without_nic("report result.json --cabling planned.csv --format json").exits(1).json();
        let labels: Vec<_> = result["findings"].as_array().unwrap().iter().map(|it| &it["labels"]["label"]).collect();
        assert_eq!(labels, ["C3-1", "C8-1"]);
    }
}

#[test]
fn a_plan_keeps_hosts_apart_that_differ_only_in_their_domain() {
    let renamed = |text: String| text.replace(&host_name(3), "node1.pod-a").replace(&host_name(8), "node1.pod-b");
    let mut cluster = cluster(Fabric::Ethernet, TWO_TIERS, 0, &[]);
    let planned = renamed(plan(&cluster));
    cluster.tree.as_mut().unwrap().swapped = Some([(3, 1), (8, 1)]);
    let lab = saved(cluster.accept());
    fs::write(lab.path("result.json"), renamed(fs::read_to_string(lab.path("result.json")).unwrap())).unwrap();
    fs::write(lab.path("planned.csv"), planned.replace(".pod-b,", ".pod-b.example.com,")).unwrap();
    let result = lab.run_without_nic("report result.json --cabling planned.csv --format json").exits(1).json();
    let found = result["findings"].as_array().unwrap().iter().map(|it| [&it["host"], &it["labels"]["label"]]);
    assert_eq!(Vec::from_iter(found), [["node1.pod-a", "C3-1"], ["node1.pod-b", "C8-1"]]);
}

#[test]
fn a_switchs_short_name_confirms_nothing_where_two_switches_have_it() {
    let mut cluster = cluster(Fabric::Ethernet, TWO_TIERS, 0, &[]);
    let tree = cluster.tree.as_mut().unwrap();
    let (own, _) = tree.socket((0, 0));
    let (other, _) = tree.socket((0, 1));
    (tree.switches[own].name, tree.switches[other].name) = ("top.pod-a".into(), "top.pod-b".into());
    let evidence = cluster.accept().evidence;
    let compared = |switch: &str| {
        let rows = fabric::cabling::read(format!("host,nic,switch\n{},mlx5_0,{switch}", host_name(0))).unwrap();
        let evidence = Evidence { cabling: rows, ..evidence.clone() };
        let fleet = Fleet::of(&evidence);
        Cabling::of(&fleet, &evidence).compare(&Wiring::of(&fleet, &evidence))[0].outcome
    };
    assert!(matches!(
        ["top.pod-a", "top.pod-b", "top"].map(compared),
        [Comparison::AsPlanned, Comparison::Differs(_), Comparison::Unchecked]
    ));
}

#[test]
fn a_plan_of_another_cluster_is_refused_with_its_line() {
    let mut cluster = cluster(Fabric::InfiniBand, TWO_TIERS, 0, &[]);
    let lab = saved(cluster.accept());
    for (ours, theirs) in [("gpu", "node"), ("leaf", "tor"), ("mlx5", "ionic")] {
        fs::write(lab.path("plan.csv"), plan(&cluster).replace(ours, theirs)).unwrap();
        lab.run_without_nic("report result.json --cabling plan.csv").exits(2).says("line 2: ").says("another cluster");
    }
}

#[test]
fn a_saved_subnet_places_the_nics_and_shows_a_low_link_without_asking() {
    let mut cluster = cluster(Fabric::UnaskedInfiniBand, TWO_TIERS, 0, &[(6, LinkDefect::HalfRate)]);
    let text = cluster.tree.as_ref().unwrap().ibnetdiscover();
    cluster.discovery.files.add("saved", &text, |_| unreachable!("it has no host lists")).unwrap();
    let result = cluster.accept();
    assert!(result.nics.iter().all(|nic| nic.switch.is_some() && nic.switch_port.is_some()));
    let causes: Vec<_> = result.findings.iter().map(|finding| finding.cause).collect();
    assert_eq!(causes, [Some(Cause::Degraded)], "{:?}", result.findings);
}

#[test]
fn a_switchs_name_stays_text_in_every_format() {
    let mut cluster = cluster(Fabric::InfiniBand, TWO_TIERS, 0, &[(6, LinkDefect::Slow(0.4))]);
    cluster.tree.as_mut().unwrap().switches[1].name = "=1+1<script>\u{1b}[2J\\&".into();
    let lab = saved(cluster.accept());
    let ran = lab.run_without_nic("report result.json --out a.html --out a.csv --out a.xml --out a.prom").exits(1);
    assert!(ran.stdout.contains("=1+1<script>") && !ran.stdout.contains('\u{1b}'), "{}", ran.stdout);
    let read = |name: &str| fs::read_to_string(lab.path(name)).unwrap();
    for markup in ["a.html", "a.xml"].map(read) {
        assert!(markup.contains("=1+1&") && !markup.contains("<script") && !markup.contains('\u{1b}'));
    }
    assert!(read("a.csv").contains(",'=1+1") && !read("a.csv").contains(",=") && !read("a.csv").contains(",\"="));
    assert!(read("a.prom").contains("\\\\&"));
}

#[test]
fn two_swapped_cables_are_one_repair() {
    let mut cluster = cluster(Fabric::Ethernet, TWO_TIERS, 0, &[]);
    let planned = plan(&cluster);
    cluster.tree.as_mut().unwrap().swapped = Some([(3, 1), (8, 1)]);
    let lab = saved(cluster.accept());
    fs::write(lab.path("planned.csv"), planned).unwrap();
    let ran = lab.run_without_nic("report result.json --cabling planned.csv").exits(1).says("Swap the two cables");
    assert!(ran.stdout.contains("  1. FAIL") && !ran.stdout.contains("  2. "), "{}", ran.stdout);
}

#[test]
fn a_plan_that_numbers_every_port_otherwise_moves_no_cable_but_the_one_on_another_switch() {
    let mut cluster = cluster(Fabric::InfiniBand, TWO_TIERS, 0, &[]);
    cluster.cabling = fabric::cabling::read(plan(&cluster)).unwrap();
    for row in &mut cluster.cabling {
        row.port = row.port.as_ref().map(|port| (port.parse::<u32>().unwrap() + 100).to_string());
    }
    let result = cluster.accept();
    assert_eq!(result.findings, []);
    assert!(result.not_checked.iter().any(|it| it.what == "the port numbers of 32 NICs"), "{:?}", result.not_checked);
    let elsewhere = cluster.cabling.iter().map(|row| &row.switch).find(|it| **it != cluster.cabling[0].switch);
    cluster.cabling[0].switch = elsewhere.unwrap().clone();
    assert_eq!(findings(&cluster.accept()), ["fail 0 mlx5_0 cable"]);
    for (row, offset) in cluster.cabling.iter_mut().zip(0..) {
        row.port = Some((200 + 50 * offset).to_string());
    }
    assert_eq!(cluster.accept().nics.iter().filter(|nic| nic.status == Grade::Fail).count(), 32, "no two differ alike");
}

#[test]
fn on_ethernet_the_plan_gives_a_link_between_switches_its_ports_and_its_label() {
    let mut cluster = cluster(Fabric::Ethernet, TWO_TIERS, 0, &[(6, LinkDefect::Slow(0.4))]);
    let [near, far] = cluster.accept().findings[0].links[0].clone();
    let (leaf, spine) = if near.switch.is_some() { (near, far) } else { (far, near) };
    let row = format!("{},swp49,spine9,swp3,{},C-0901", leaf.switch.unwrap(), leaf.address.or(spine.address).unwrap());
    cluster.cabling = fabric::cabling::read(format!("host,nic,switch,port,address,label\n{row}")).unwrap();
    let found = cluster.accept().findings;
    assert!(
        found.len() == 1 && ["swp49", "spine9", "swp3"].iter().all(|it| found[0].evidence.contains(it)),
        "{found:?}"
    );
    assert_eq!(found[0].labels["label"], "C-0901");
    let twin = row.replace("swp49", "swp50").replace("swp3", "swp4");
    cluster.cabling = fabric::cabling::read(format!("host,nic,switch,port,address,label\n{row}\n{twin}")).unwrap();
    let found = cluster.accept().findings;
    assert!(found[0].evidence.contains("in the plan it is one of"), "an address of two ports names neither: {found:?}");
}
