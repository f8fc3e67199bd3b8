//! Which ports are the fabric, and what rate they have.

use serde_json::Value;

use crate::tree::{AMD, Tree};

/// Each port that is left out, as `NIC REASON`.
fn left_out(tree: &Tree) -> Vec<String> {
    let of_nic = |nic: &Value| Some(format!("{} {}", nic["name"].as_str()?, nic["ports"][0]["left_out"].as_str()?));
    tree.devices("")["nics"].as_array().unwrap().iter().filter_map(of_nic).collect()
}

/// Four GPUs with a NIC of 400 Gb/s each, whose boards are known.
fn four_rails() -> Tree {
    let tree = Tree::new();
    for rail in 0..4 {
        tree.function(&format!("{rail}0:01.0/{rail}1:00.0/{rail}2:00.0/{rail}3:00.0"), 0, AMD);
        card(
            &tree,
            &format!("{rail}0:01.0/{rail}1:00.0/{rail}2:01.0/{rail}4:00.0"),
            &format!("rail{rail}"),
            400,
            "fast",
        );
    }
    tree
}

fn card(tree: &Tree, route: &str, name: &str, gbps: u32, board: &str) {
    tree.nic(route, 0, name, gbps);
    tree.write(&format!("class/infiniband/{name}/board_id"), board);
}

#[test]
fn a_slower_card_of_another_kind_is_a_front_end_and_one_of_the_same_kind_has_trained_low() {
    for gbps in [25, 100, 200] {
        let tree = four_rails();
        card(&tree, "a0:01.0/a1:00.0", "storage", gbps, "slow");
        tree.port("rail2", "rate", &format!("{gbps} Gb/sec"));
        assert_eq!(left_out(&tree), ["storage front-end"]);
        assert_eq!(tree.findings(), ["warn port rail2:1"]);
    }
}

#[test]
fn one_fast_front_end_does_not_push_the_rails_out() {
    let tree = four_rails();
    card(&tree, "a0:01.0/a1:00.0", "front", 800, "other");
    tree.roce("front", "eth0", "10.0.0.1");
    assert_eq!(left_out(&tree), [""; 0]);
}

#[test]
fn a_card_of_a_kind_that_is_not_in_use_may_be_down_and_a_rail_may_not() {
    let tree = four_rails();
    card(&tree, "a0:01.0/a1:00.0", "spare", 400, "other");
    ["spare", "rail1"].iter().for_each(|nic| tree.port(nic, "state", "1: DOWN"));
    assert_eq!(left_out(&tree), ["spare uncabled"]);
    assert!(tree.findings().contains(&"fail port rail1:1".into()));
}

#[test]
fn a_second_port_is_uncabled_unless_most_cards_use_theirs() {
    for (down, spare) in [(4, 4), (1, 0)] {
        let tree = four_rails();
        for rail in 0..4 {
            let name = format!("second{rail}");
            card(&tree, &format!("{rail}0:01.0/{rail}1:00.0/{rail}2:01.0/{rail}4:00.1"), &name, 400, "fast");
            tree.port(&name, "state", if rail < down { "1: DOWN" } else { "4: ACTIVE" });
        }
        assert_eq!(left_out(&tree).len(), spare);
        assert_eq!(tree.findings().contains(&"fail port second0:1".into()), spare == 0);
    }
}

#[test]
fn xdr_is_not_capped_by_an_old_libibverbs() {
    let tree = Tree::healthy();
    tree.port("model_0", "rate", "800 Gb/sec (4X XDR)");
    let run = tree.0.run("", "loopback --nic model_0 --test bw --size 64K --iters 9 --format json").exits(0).json();
    assert_eq!(run["local"]["rate_gbps"], 800.0);
}

#[test]
fn a_member_of_a_bond_that_has_its_own_device_has_its_own_rate() {
    let tree = Tree::healthy();
    tree.write("class/net/bond0/speed", "400000");
    tree.write("class/net/bond0/bonding/slaves", "leg0 leg1");
    for (member, address) in ["16:00.0", "86:00.0"].into_iter().enumerate() {
        tree.roce(&format!("model_{member}"), "bond0", "10.0.0.1");
        tree.set(address, &format!("net/leg{member}/speed"), "200000");
        tree.link(&Tree::file(address, &format!("net/leg{member}/device")), &tree.path(&Tree::file(address, "")));
        tree.link(&format!("class/net/leg{member}"), &tree.path(&Tree::file(address, &format!("net/leg{member}"))));
    }
    assert_eq!(tree.devices("")["nics"][0]["ports"][0]["rate_gbps"], 200.0);
}

#[test]
fn a_roce_cables_errors_are_read_from_its_interface_and_a_carrier_alone_proves_nothing() {
    let tree = Tree::healthy();
    tree.roce("model_1", "eth1", "10.0.1.1");
    std::fs::remove_dir_all(tree.path("class/infiniband/model_1/ports/1/counters")).unwrap();
    tree.write("class/net/eth1/carrier_changes", "2");
    assert!(tree.checks().contains(&"unknown link-errors model_1:1".into()));
    tree.write("class/net/eth1/statistics/rx_crc_errors", "81");
    assert_eq!(tree.findings(), ["warn link-errors model_1:1"]);
}
