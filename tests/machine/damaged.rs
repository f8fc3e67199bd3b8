//! What cannot be read is unknown, and leaves the rest right.

use std::fs;

use serde_json::Value;

use crate::tree::{AMD, Tree};

fn remove(tree: &Tree, path: &str) {
    fs::remove_file(tree.path(path)).unwrap();
}

#[test]
fn each_damaged_fact_is_unknown_and_no_other() {
    type Damage = fn(&Tree);
    let cut = |tree: &Tree, address| {
        fs::File::options().write(true).open(tree.path(&Tree::file(address, "config"))).unwrap().set_len(64).unwrap()
    };
    let cases: [(Damage, &str); 8] = [
        (|tree| remove(tree, "class/infiniband/model_0/ports/1/state"), "port model_0:1"),
        (|tree| tree.port("model_0", "state", ""), "port model_0:1"),
        (|tree| tree.port("model_0", "counters/symbol_error", "N/A (no PMA)"), "link-errors model_0:1"),
        (|tree| tree.port("model_0", "counters/symbol_error", "65535"), "link-errors model_0:1"),
        (
            |tree| ["16:00.0", "12:01.0"].iter().for_each(|at| tree.set(at, "current_link_speed", "Unknown")),
            "pcie-link 16:00.0",
        ),
        (|tree| tree.poke("12:01.0", 0x100, 0x01), ""),
        (
            |tree| [(0x100, 0x01), (0x102, 0x1001)].into_iter().for_each(|(at, word)| tree.poke("12:01.0", at, word)),
            "acs 12:01.0",
        ),
        (
            |tree| {
                drop((
                    remove(tree, &Tree::file("15:00.0", "resource")),
                    fs::create_dir(tree.path(&Tree::file("15:00.0", "resource"))),
                ))
            },
            "bar 15:00.0",
        ),
    ];
    let healthy = Tree::healthy();
    let news = |tree: &Tree| {
        assert_eq!(tree.pairs(""), healthy.pairs(""));
        let before = healthy.checks();
        tree.checks().into_iter().filter(|check| !before.contains(check)).collect::<Vec<_>>()
    };
    for (damage, subject) in cases {
        let tree = Tree::healthy();
        damage(&tree);
        assert_eq!(news(&tree), Vec::from_iter((!subject.is_empty()).then(|| format!("unknown {subject}"))));
    }
    let tree = Tree::healthy();
    ["12:01.0", "16:00.0"].into_iter().for_each(|address| cut(&tree, address));
    let unknown = ["max-read-request 16:00.0", "max-payload 16:00.0", "relaxed-ordering 16:00.0", "acs 12:01.0"];
    assert_eq!(news(&tree), unknown.map(|subject| format!("unknown {subject}")));
}

#[test]
fn dangling_links_and_a_nic_with_no_pci_device_leave_the_rest() {
    let tree = Tree::healthy();
    for link in ["class/infiniband/gone", "bus/pci/devices/0000:99:00.0"] {
        std::os::unix::fs::symlink("nowhere", tree.path(link)).unwrap();
    }
    tree.port("rxe0", "state", "4: ACTIVE");
    let nics = tree.devices("")["nics"].clone();
    assert_eq!(
        (nics.as_array().unwrap().len(), &nics[2]["name"], &nics[2]["pci"]),
        (3, &Value::from("rxe0"), &Value::Null)
    );
    assert_eq!((tree.pairs(""), tree.findings()), (Tree::healthy().pairs(""), vec![]));
}

#[test]
fn a_flat_tree_with_long_domains_and_no_numa_is_paired_at_an_unknown_distance() {
    let tree = Tree::new();
    for slot in 1..=2 {
        tree.function(&format!("10000:00:0{slot}.0"), -1, AMD);
        tree.nic(&format!("10000:00:1{slot}.0"), -1, &format!("nic{slot}"), 400);
    }
    assert_eq!(tree.pairs(""), ["10000:00:01.0 nic1 unknown", "10000:00:02.0 nic2 unknown"]);
    assert_eq!((&tree.devices("")["nics"][0]["numa_node"], tree.findings()), (&Value::Null, vec![]));
}

#[test]
fn a_name_from_sysfs_stays_text() {
    let tree = Tree::healthy();
    tree.nic("10:02.0/19:00.0", 0, "=<b>\x1b[2J", 400);
    let shown = tree.0.run_without_nic("devices --mem host --out a.html --out a.csv").exits(0).stdout;
    let [page, sheet] = ["a.html", "a.csv"].map(|name| fs::read_to_string(tree.0.path(name)).unwrap());
    assert!(!shown.contains('\x1b') && page.contains("=&lt;b&gt;") && sheet.contains(",'=<b>\\u{1b}[2J,"), "{sheet}");
}
