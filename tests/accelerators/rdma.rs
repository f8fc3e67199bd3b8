//! Runs with the buffers on cards. Unless a test says otherwise, the CPU would crash on their memory.

use serde_json::{Value, json};

use crate::models::*;
use crate::rows;
use crate::support::{BINARY, Lab, Server, in_project, run};

/// The small size would go inline from host memory.
const EVERYTHING: &str = "--op write,read,send --test bw,lat --size 8,70001 --iters 12 --format json";
/// Two processes that spin would take turns slowly on a busy machine.
pub const NIC: &str = "nap=20";

/// All twelve rows of [`EVERYTHING`] arrived intact between these two memories.
#[track_caller]
fn intact(result: &Value, local: &str, remote: &str) {
    assert_eq!([&result["local"]["memory"], &result["remote"]["memory"]], [local, remote]);
    assert_eq!(rows(result, "results").len(), 12);
    for row in rows(result, "results") {
        assert!(row["verified"] == true && row["checked_bytes"].as_u64() >= row["size"].as_u64(), "{row}");
        assert_ne!(row["method"], "poll");
    }
}

fn runs_everything(lab: Lab, kind: &str, routes: &[&str]) {
    let server = lab.server(NIC, &format!("--mem {kind}:1"));
    for route in routes {
        let arguments = format!("--mem {kind}:0 --register {route} --peer-register {route} {EVERYTHING}");
        let result = lab.run(NIC, &server.client(&arguments)).exits(0).json();
        intact(&result, &format!("{kind}:0"), &format!("{kind}:1"));
        assert_eq!([&result["local"]["registration"], &result["remote"]["registration"]], [route, route]);
    }
    let arguments =
        format!("loopback --mem {kind}:1 --peer-mem {kind}:0 --bidir --threads 2 --verify every {EVERYTHING}");
    let ran = lab.run(NIC, &arguments).exits(0);
    intact(&ran.json(), &format!("{kind}:1"), &format!("{kind}:0"));
    assert!(!(ran.stderr + &server.process.output()).contains("leaked"));
}

#[test]
fn rocm_runs_everything() {
    runs_everything(small_bar(rocm()), "rocm", &["peermem"]);
}

#[test]
fn hygon_runs_everything() {
    runs_everything(small_bar(hygon()), "rocm", &["peermem"]);
}

#[test]
#[ignore = "needs RDMA_GPU_BENCH_TEST_ROCR, a conda prefix with rocr-runtime 6.3.3"]
fn newer_rocr_runs_everything() {
    runs_everything(small_bar(newer_rocr()), "rocm", &["dmabuf", "peermem"]);
}

#[test]
fn mlu_runs_everything() {
    runs_everything(mlu(), "mlu", &["dmabuf", "peermem"]);
}

#[test]
fn cuda_runs_everything() {
    runs_everything(cuda(), "cuda", &["dmabuf", "peermem"]);
}

#[test]
fn any_kind_meets_any_other() {
    let lab = small_bar(Lab::new());
    let kinds = [("host", "model-mlu"), ("rocm:0", "model-rocm"), ("mlu:0", "model-mlu"), ("cuda:0", "model-cuda")];
    let on = |model: &str, arguments: &str| {
        let model = in_project("tests/lab").join(model);
        let mut command = lab.program(Some(NIC), model.to_str().unwrap(), "");
        command.arg(BINARY).args(arguments.split(' '));
        command
    };
    for (remote, model) in kinds {
        let server = Server::start(&mut on(model, "server --listen 127.0.0.1 --port 0"));
        for (local, model) in kinds.into_iter().filter(|(local, _)| *local != remote) {
            let arguments = server.client(&format!("--mem {local} --peer-mem {remote} {EVERYTHING}"));
            intact(&run(&mut on(model, &arguments)).exits(0).json(), local, remote);
        }
    }
}

#[test]
fn each_end_gets_the_card_and_the_pool_that_it_names() {
    let cases =
        [(rocm(), "rocm", "0001:53:00.0", ["fine", "coarse"]), (mlu(), "mlu", "0000:2a:00.0", ["device", "peerable"])];
    for (lab, kind, address, [pool, peer_pool]) in cases {
        let ends = format!("--mem {kind}:{address} --peer-mem {kind}:0 --pool {pool} --peer-pool {peer_pool}");
        let result = lab.run(NIC, &format!("loopback {ends} {EVERYTHING}")).exits(0).json();
        intact(&result, &format!("{kind}:1"), &format!("{kind}:0"));
        let (local, remote) = (&result["local"], &result["remote"]);
        assert_eq!([&local["accelerator_pci"], &local["pool"], &remote["pool"]], [address, pool, peer_pool]);
    }
}

#[test]
fn an_mlu_that_only_the_older_peer_client_can_register_gets_the_pool_that_it_reaches() {
    let lab = mlu();
    let pool = |flags: &str| {
        let result = lab.run(NIC, &format!("loopback --mem mlu --test bw --size 4K --iters 9 --format json {flags}"));
        result.exits(0).json()["local"]["pool"].take()
    };
    let load = |client: &str| std::fs::create_dir_all(lab.path("sys/kernel/mm/memory_peers").join(client)).unwrap();
    load("cambricon_peer_mem");
    assert_eq!(
        ["--register peermem", "--register peermem --pool device", ""].map(pool),
        ["peerable", "device", "device"]
    );
    load("mlu_peer_mem");
    assert_eq!(pool("--register peermem"), "device");
}

#[test]
fn tcp_stages_each_kind_without_a_nic() {
    for (lab, kind) in [(small_bar(rocm()), "rocm"), (mlu(), "mlu"), (cuda(), "cuda")] {
        let arguments = format!("loopback --transport tcp --mem {kind}:0 --peer-mem {kind}:1 {EVERYTHING}");
        let result = lab.run_without_nic(&arguments).exits(0).json();
        intact(&result, &format!("{kind}:0"), &format!("{kind}:1"));
        assert_eq!([&result["transport"], &result["local"]["registration"]], [&json!("tcp"), &Value::Null]);
    }
}

#[test]
fn a_flipped_bit_on_a_card_is_found() {
    for (lab, kind, op) in [(small_bar(rocm()), "rocm", "write"), (mlu(), "mlu", "read"), (cuda(), "cuda", "send")] {
        let arguments = format!("loopback --mem {kind} --op {op} --test bw --size 64K --qps 1 --iters 4 --format json");
        let result = lab.run("corrupt=40000", &arguments).exits(1).says("40000").json();
        assert_eq!(result["results"][0]["verified"], false);
    }
}
