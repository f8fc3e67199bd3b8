//! Where NICs are plugged in: against their rails, a cabling plan and saved topologies.

use std::fs;

use rdma_gpu_bench::cluster::verdict::{Acceptance, Cause};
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
    assert_eq!(causes, [Some(Cause::Degraded)], "{:#?}", result.findings);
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
