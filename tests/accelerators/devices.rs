//! What `devices` says of each runtime.

use serde_json::{Value, json};

use crate::models::*;
use crate::rows;
use crate::support::Lab;

/// The cards of this kind, and their runtime.
fn listed(lab: &Lab, kind: &str) -> (Vec<Value>, Value) {
    let inventory = lab.run("", "devices --format json").exits(0).json();
    let of_kind = |list| rows(&inventory, list).iter().filter(|entry| entry["kind"] == kind).cloned();
    (of_kind("accelerators").collect(), of_kind("runtimes").next().unwrap())
}

#[track_caller]
fn holds(found: &Value, expected: Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&found[name], value, "{name} of {found}");
    }
}

#[test]
fn rocm_cards_have_their_shape_and_links() {
    let lab = rocm().with("KFD_MODEL_GPUS", "8");
    let (cards, _) = listed(&lab, "rocm");
    let (card, links) = (&cards[1], rows(&cards[1], "links"));
    holds(card, json!({"index": 1, "name": "Modelled gfx90a", "pci": "0001:53:00.0", "memory_bytes": 4u64 << 30}));
    holds(&card["details"], json!({"gfx": "gfx90a", "compute_units": "104", "shader_engines": "8"}));
    // An old runtime does not know these counts, which is not to say that there are none.
    let (pools, counts) = match rocm_is_old() {
        true => (json!(["coarse", "fine"]), json!({"xccs": null, "sdma_engines": null})),
        false => (json!(["coarse", "fine", "extended"]), json!({"xccs": "1", "sdma_engines": "2"})),
    };
    assert_eq!(card["pools"], pools);
    holds(&card["details"], counts);
    assert_eq!((cards.len(), links.len(), &links[0]), (8, 7, &json!({"to": 0, "kind": "xgmi", "count": null})));
    lab.run("", "devices").exits(0).says("gfx90a").says("xgmi").says("0001:53:00.0");
    assert_eq!(listed(&rocm().with("KFD_MODEL_LINK", "pcie"), "rocm").0[0]["links"][0]["kind"], "pcie");
}

#[test]
fn an_index_follows_the_visibility_variable() {
    let (cards, runtime) = listed(&rocm().with("ROCR_VISIBLE_DEVICES", "1"), "rocm");
    holds(&cards[0], json!({"index": 0, "pci": "0001:53:00.0", "links": []}));
    assert_eq!(runtime["details"]["environment"], "ROCR_VISIBLE_DEVICES=1");
}

#[test]
#[ignore = "needs RDMA_GPU_BENCH_TEST_ROCR, a conda prefix with rocr-runtime 6.3.3"]
fn newer_rocr_also_counts_xccs_and_engines() {
    let (cards, _) = listed(&newer_rocr().with("KFD_MODEL_GFX", "gfx942"), "rocm");
    holds(&cards[0], json!({"pools": ["coarse", "fine", "extended"]}));
    holds(&cards[0]["details"], json!({"gfx": "gfx942", "xccs": "1", "sdma_engines": "2", "sdma_xgmi_engines": "6"}));
}

#[test]
fn hygon_shows_its_links_and_whether_it_has_group_queues() {
    let lab = hygon().with("KFD_MODEL_GPUS", "3").with("KFD_MODEL_LINK", "pcie");
    let (cards, runtime) = listed(&lab, "rocm");
    let links = json!([{"to": 1, "kind": "xhcl", "count": 2}, {"to": 2, "kind": "pcie", "count": null}]);
    assert_eq!([&cards[0]["links"], &runtime["details"]["sdma_group_queues"]], [&links, &json!("true")]);
    lab.run("", "devices").exits(0).says("xhcl");
    assert_eq!(listed(&hygon().with("MODEL_OLD", "1"), "rocm").1["details"]["sdma_group_queues"], "false");
    assert_eq!(listed(&rocm(), "rocm").1["details"]["sdma_group_queues"], Value::Null);
}

#[test]
fn mlu_and_cuda_cards_are_listed() {
    for (lab, kind, name, version) in [(mlu(), "mlu", "MLU-model", "2.15.5"), (cuda(), "cuda", "CUDA-model", "12.8")] {
        let (cards, runtime) = listed(&lab, kind);
        holds(&cards[1], json!({"index": 1, "name": name, "pci": "0000:2a:00.0", "memory_bytes": 8u64 << 30}));
        assert_eq!([&cards[1]["links"][0]["kind"], &runtime["details"]["version"]], ["peer", version]);
    }
    let old = listed(&mlu().with("MODEL_OLD", "1"), "mlu").0;
    holds(&old[0], json!({"name": "MLU-model", "pci": null, "memory_bytes": null, "pools": ["device"], "links": []}));
}

#[test]
fn an_absent_vendor_is_one_line_if_it_was_asked_for_and_else_none() {
    for (command, lines) in [("devices", 0), ("devices --mem cuda", 1)] {
        let ran = mlu().with("RDMA_GPU_BENCH_CUDA_LIBRARY", "./absent.so").run("", command).exits(0);
        assert_eq!((ran.stdout.lines().filter(|line| line.contains("absent.so")).count(), &*ran.stderr), (lines, ""));
    }
}
