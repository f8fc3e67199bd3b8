//! The planner and the judge of `watch`, on simulated fat trees.

use crate::fat_trees::TWO_TIERS;
use crate::simulation::Simulation;
use crate::simulation::fat_tree::{FatTree, Hashing, Shape};
use crate::simulation::watching::{Harm, Outcome, Weather, watch};

const NEVER: u64 = u64::MAX;
const CALM: Weather = Weather { fault: 400, incast: NEVER, starving: NEVER, reboot: NEVER, is_lossy: false };
const ROUGH: Weather = Weather { fault: NEVER, incast: 60, starving: 20, reboot: 200, is_lossy: false };
const HOSTS: usize = 32;
const RAILS: usize = 2;

fn watched(tree: FatTree, weather: Weather, seconds: u64) -> Outcome {
    let mut cluster = Simulation::new(HOSTS, RAILS, 1);
    cluster.tree = Some(tree);
    watch(cluster, weather, seconds, 1)
}

fn trees() -> [FatTree; 3] {
    let three_tiers = Shape { leaves_of_a_pod: 4, cores: 2, core_cables: 2, ..TWO_TIERS };
    let tree = |shape| FatTree::new(HOSTS, RAILS, shape);
    [tree(TWO_TIERS), tree(three_tiers), FatTree { is_infiniband: true, ..tree(TWO_TIERS) }]
}

#[test]
fn each_kind_of_fault_is_named_in_its_time_and_closes_after_its_repair() {
    for tree in trees() {
        let outcome = watched(tree, CALM, 6000);
        assert_eq!(outcome.false_findings, []);
        let kinds = std::collections::BTreeSet::from_iter(outcome.faults.iter().map(|it| (it.harm, it.is_of_a_link())));
        assert_eq!(kinds.len(), 8);
        for fault in outcome.faults {
            let most = match fault.harm {
                Harm::Dead => 5.0,
                Harm::Lossy | Harm::LossyOneWay => 30.0,
                Harm::HalfSpeed => 120.0,
            };
            assert!(
                fault.named.is_some_and(|it| it <= most) && fault.closed.is_some_and(|it| it <= 120.0),
                "{fault:?}"
            );
        }
    }
}

#[test]
fn incasts_starved_hosts_reboots_and_lent_nics_are_no_findings() {
    for tree in trees() {
        assert_eq!(watched(tree, ROUGH, 3600).false_findings, []);
    }
}

#[test]
fn an_incast_that_overflows_its_queue_is_no_lossy_cable() {
    let weather = Weather { is_lossy: true, ..ROUGH };
    assert_eq!(watched(FatTree::new(HOSTS, RAILS, TWO_TIERS), weather, 3600).false_findings, []);
}

#[test]
fn where_probes_do_not_keep_to_their_traces_no_healthy_link_is_named_alone() {
    let outcome =
        watched(FatTree { hashing: Hashing::QueuePairs, ..FatTree::new(HOSTS, RAILS, TWO_TIERS) }, CALM, 6000);
    assert_eq!(Vec::from_iter(outcome.false_findings.iter().filter(|it| it.links.len() == 1)), [] as [&_; 0]);
    let dead = Vec::from_iter(outcome.faults.iter().filter(|it| it.harm == Harm::Dead));
    assert!(!dead.is_empty() && dead.iter().all(|it| it.named.is_some()), "{dead:?}");
}
