//! The links inside hosts, as `accept` and `check` find them on mock runtimes and on AMD's real one.

use serde_json::{Value, json};

use crate::model::{Model, assert_found, evidence};
use crate::support::{BINARY, Lab, Ran, run};

fn check(lab: &Lab, variables: &[(&str, &str)], flags: &str) -> Ran {
    run(lab.program(Some(""), BINARY, &format!("check {flags} --format json")).envs(variables.iter().copied()))
}

/// The GPUs of its only finding.
#[track_caller]
fn gpus(result: &Value) -> Value {
    let [finding] = &result["findings"].as_array().unwrap()[..] else { panic!("{}", result["findings"]) };
    assert_eq!(finding["part"], "gpu-link");
    json!([finding["gpu"], finding["peer_gpu"]])
}

#[test]
fn a_host_without_xgmi_fails_among_hosts_that_have_it() {
    let model = Model::new(1);
    model.on_login("all", "accelerators=(model-rocm); nic+=' gbps=100 nap=2000'");
    model.on_login("n2", "export KFD_MODEL_LINK=none");
    let result = model.accept("--hosts n[1-2] --out a.json").exits(1).json();
    assert_found(&result, &["fail n2 - gpu-link"], 2);
    assert_eq!(evidence(&result, 0), "the runtime has no link, where like hosts have xGMI at 400 Gb/s");
    model.lab.run_without_nic("report a.json").exits(1).says("n2 GPU 0000:43:00.0 to GPU 0001:53:00.0: gpu-link");
    model.on_login("n2", "");
    assert_eq!(model.accept("--retest a.json").exits(0).json()["retest"]["repaired"][0]["part"], "gpu-link");
}

#[test]
fn a_node_without_links_passes_unless_its_baseline_has_them() {
    let lab = Lab::new().under("model-rocm");
    check(&lab, &[], "--out then.json").exits(0);
    check(&lab, &[("KFD_MODEL_LINK", "none")], "").exits(0);
    let result = check(&lab, &[("KFD_MODEL_LINK", "pcie")], "--baseline then.json").exits(1).json();
    assert_eq!(gpus(&result), json!(["0000:43:00.0", "0001:53:00.0"]));
}

#[test]
fn the_management_libraries_tell_a_port_that_is_down() {
    let result = check(&Lab::new().under("model-cuda"), &[("MODEL_CUDA_LINKS", "98")], "").exits(1).json();
    assert_eq!(gpus(&result), json!(["0000:2a:00.0", null]));
    assert_eq!(evidence(&result, 0), "8 of its NVLink ports are up, where other GPUs of its host have 9");

    let lab = Lab::new().under("model-mlu");
    check(&lab, &[("MODEL_MLU_LINKS", "66")], "--out then.json").exits(0);
    let result = check(&lab, &[("MODEL_MLU_LINKS", "55")], "--baseline then.json").exits(1).json();
    assert_eq!(evidence(&result, 0), "the runtime has MLU-Link x5, where the baseline has MLU-Link x6");
    assert_eq!(gpus(&result), json!(["0000:1a:00.0", "0000:2a:00.0"]));
}

#[test]
fn a_slow_pair_a_damaged_copy_and_one_that_hangs_are_named() {
    let lab = Lab::new().under("model-cuda");
    let slow = [("MODEL_CUDA_CARDS", "3"), ("MODEL_CUDA_LINKS", "999"), ("MODEL_CUDA_SLOW_PAIR", "12")];
    assert_eq!(gpus(&check(&lab, &slow, "").exits(1).json()), json!(["0000:2a:00.0", "0000:3a:00.0"]));
    for (fault, words) in [("MODEL_CUDA_CORRUPT", "arrive damaged"), ("MODEL_CUDA_HANG", "no progress for 2s")] {
        let result = check(&lab, &[("MODEL_CUDA_CARDS", "1"), (fault, "1")], "--timeout 6s").exits(1).json();
        assert!(
            gpus(&result) == json!(["0000:1a:00.0", null]) && evidence(&result, 0).contains(words),
            "{}",
            result["findings"]
        );
    }
}
