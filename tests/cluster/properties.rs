//! What holds of the planner and the judge on any cluster. `scripts/search-clusters` tries many more.

use judge::verdict::Grade;

use crate::simulation::Defect;
use crate::simulation::drawn::{Design, Routing, Sources};
use crate::simulation::fat_tree::{Hashing, LinkDefect, Shape};
use crate::simulation::truth::{check, search};

/// Prints how the clusters came out, and each that breaks a property in its simplest form.
fn holds(part: u64) {
    let number = |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let (clusters, first) = (number("CLUSTERS", 300), number("FIRST_SEED", 0));
    let (counts, breaches) = search((first..first + clusters).filter(|seed| seed % 2 == part));
    counts.iter().for_each(|(outcome, count)| println!("count\t{outcome}\t{count}"));
    assert!(breaches.is_empty(), "{}", String::from_iter(breaches.iter().map(|it| format!("{it:?}\n"))));
    assert!(counts.contains_key("bad, and fails") && counts.contains_key("healthy, and passes"));
}

#[test]
fn the_properties_hold_for_even_seeds() {
    holds(0);
}

#[test]
fn the_properties_hold_for_odd_seeds() {
    holds(1);
}

/// A healthy and quiet RoCE cluster of two tiers, whose leaves have `cables` to each of `spines`.
fn plain(seed: u64, (hosts, rails): (usize, usize), (per_leaf, spines, cables): (usize, usize, usize)) -> Design {
    Design {
        seed,
        hosts,
        rails,
        shape: Shape { per_leaf, spines, cables, leaves_of_a_pod: 64, cores: 0, core_cables: 4 },
        link_rates: [1.0; 2],
        older_rail: None,
        empty_leaves: 0,
        has_storage: false,
        routing: Routing::Hashed(Hashing::Labels),
        sources: Sources::All,
        one_queue_pair: 1.0,
        reads: false,
        is_ordered: true,
        noise: 0.002,
        lost_cpus: 0.0,
        foreign: Vec::new(),
        queue_us: 0.0,
        nics: Vec::new(),
        links: Vec::new(),
    }
}

const FAILS: &str = "bad, and fails";
const PASSES: &str = "healthy, and passes";
const INCOMPLETE: &str = "healthy, and incomplete beside other traffic or lost CPUs";

#[test]
fn other_traffic_does_not_fail_a_tier_as_thin_even_in_a_run_that_is_cut_short() {
    let nics = vec![((5, 0), Defect::Slot(0.37))];
    assert_eq!(
        check(&Design { foreign: vec![(0, 4), (5, 8)], nics, ..plain(7454, (6, 1), (2, 2, 1)) }).unwrap(),
        FAILS
    );
    let adaptive = Design { routing: Routing::AdaptiveInfiniBand, ..plain(4433, (4, 1), (2, 2, 1)) };
    assert_eq!(check(&Design { foreign: vec![(1, 4)], ..adaptive }).unwrap(), INCOMPLETE);
}

#[test]
fn a_retest_that_has_lost_the_paths_does_not_blame_cables_for_thin_links() {
    let thin = Design { link_rates: [0.5, 1.0], is_ordered: false, ..plain(9647, (5, 2), (2, 1, 2)) };
    assert_eq!(check(&Design { foreign: vec![(9, 2)], ..thin }).unwrap(), INCOMPLETE);
}

#[test]
fn a_retest_without_the_hosts_on_its_switch_does_not_clear_a_nic_behind_thin_links() {
    let slow = Design { nics: vec![((3, 3), Defect::Sending(0.8))], ..plain(13_954, (6, 4), (4, 2, 1)) };
    assert_eq!(check(&Design { routing: Routing::Hashed(Hashing::QueuePairs), ..slow }).unwrap(), FAILS);
    let crowded = Design { nics: vec![((0, 1), Defect::Crowded(0.78))], ..plain(18_947, (10, 2), (4, 2, 2)) };
    let crowded = Design { routing: Routing::Hashed(Hashing::ToldPorts), link_rates: [0.5, 1.0], ..crowded };
    assert_eq!(check(&crowded).unwrap(), FAILS);
}

#[test]
fn a_leaf_without_hosts_makes_no_cable_of_its_spines_missing_and_hides_none() {
    let mut design = Design { routing: Routing::ByDestination, empty_leaves: 1, ..plain(1, (12, 4), (4, 2, 2)) };
    design.shape = Shape { leaves_of_a_pod: 8, cores: 1, ..design.shape };
    assert_eq!(check(&design).unwrap(), PASSES);
    // Link 61 joins a spine of that leaf's pod to a core.
    let result = Design { links: vec![(61, LinkDefect::Unplugged)], ..design }.build(0).accept();
    let failures = Vec::from_iter(result.findings.iter().filter(|it| it.status == Grade::Fail));
    assert!(matches!(failures[..], [only] if only.evidence.starts_with("a link from spine3")), "{failures:?}");
}

#[test]
fn a_flow_that_is_faster_than_its_link_shows_adaptive_routing() {
    let adaptive = Design { routing: Routing::AdaptiveInfiniBand, ..plain(19_259, (16, 1), (8, 2, 4)) };
    assert_eq!(check(&Design { link_rates: [0.5, 1.0], ..adaptive }).unwrap(), PASSES);
}

#[test]
fn a_link_that_failed_when_shared_is_shared_again_after_its_repair() {
    let links = [75, 79].map(|link| (link, LinkDefect::Crowded(0.38))).into();
    let mut design = Design { links, link_rates: [1.0, 2.0], is_ordered: false, ..plain(18_626, (24, 2), (8, 4, 2)) };
    design.shape = Shape { leaves_of_a_pod: 4, cores: 2, ..design.shape };
    assert_eq!(check(&design).unwrap(), FAILS);
}
