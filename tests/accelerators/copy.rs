//! `copy`, as users run it.

use std::fs;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::models::*;
use crate::rows;
use crate::support::{BINARY, Lab, Ran, Running, json_file};

fn copy(lab: &Lab, arguments: &str) -> Ran {
    lab.run_without_nic(&format!("copy --iters 3 --format json {arguments}"))
}

/// `from>to` of each row, sorted.
fn ways<'a>(rows: impl IntoIterator<Item = &'a Value>) -> String {
    let way = |row: &Value| format!("{}>{}", row["from"].as_str().unwrap(), row["to"].as_str().unwrap());
    let mut ways: Vec<_> = rows.into_iter().map(way).collect();
    ways.sort();
    ways.join(" ")
}

fn measures_every_cell(lab: Lab, kind: &str, arguments: &str) -> Value {
    let result = copy(&lab, &format!("--mem {kind} --size 1000001 {arguments}")).exits(0).json();
    let cells = "K:0>K:0 K:0>K:1 K:0>host K:1>K:0 K:1>K:1 K:1>host host>K:0 host>K:1".replace('K', kind);
    let mut cells: Vec<_> = cells.split(' ').collect();
    cells.sort();
    assert_eq!([ways(rows(&result, "results")), ways(rows(&result, "latencies"))], [cells.join(" "), cells.join(" ")]);
    for row in rows(&result, "results") {
        assert_eq!((&row["size"], &row["verified"]), (&json!(1_000_001), &json!(true)));
        assert_eq!(row["both_ways"].is_null(), row["from"] == row["to"]);
        for rate in [row, &row["both_ways"]].into_iter().filter(|rate| !rate.is_null()) {
            let bits = rate["gbps"].as_f64().unwrap() * 1e9 * rate["seconds"].as_f64().unwrap();
            assert_eq!((&rate["copies"], bits.round()), (&json!(3), 24_000_024.0));
        }
    }
    for row in rows(&result, "latencies") {
        assert_eq!([&row["size"], &row["samples"], &row["verified"]], [&json!(8), &json!(3), &json!(true)]);
        assert!(row["latency_us"]["min"].as_f64().unwrap() > 0.0 && row["latency_us"]["p99"].is_null());
    }
    result
}

#[test]
fn every_kind_fills_its_matrix() {
    measures_every_cell(small_bar(rocm()), "rocm", "");
    assert_eq!(measures_every_cell(hygon(), "rocm", "--pool fine")["cards"][1]["pool"], "fine");
    measures_every_cell(mlu(), "mlu", "--pool peerable");
    measures_every_cell(cuda(), "cuda", "");
}

#[test]
#[ignore = "needs RDMA_GPU_BENCH_TEST_ROCR, a conda prefix with rocr-runtime 6.3.3"]
fn newer_rocr_stripes_over_the_engines_that_it_offers() {
    let result = measures_every_cell(small_bar(newer_rocr()), "rocm", "--engines 3 --pool extended");
    let engines = |list, row: usize| result[list][row]["method"].as_str().unwrap().rsplit(' ').next().unwrap();
    assert_eq!([engines("results", 0), engines("results", 1), engines("latencies", 0)], ["0+1+2", "1+2+3", "0"]);
    copy(&newer_rocr(), "--mem rocm --size 1M --engines 30").exits(3).says("SDMA engines here, not 30; use 1 to ");
    let shaders = newer_rocr().with("HSA_ENABLE_SDMA", "0");
    copy(&shaders, "--mem rocm --size 1M --engines 1").exits(3).says("HSA_ENABLE_SDMA=0 turns the SDMA engines off");
}

/// A busy machine can only slow the model down, so these bounds hold on any.
#[test]
fn no_figure_beats_the_modelled_link() {
    for (lab, kind) in [(cuda().with("MODEL_CUDA_MBPS", "800"), "cuda"), (mlu().with("MODEL_MLU_MBPS", "800"), "mlu")] {
        let arguments = format!("copy --mem {kind}:0 --size 1M --latency-size 10000 --duration 25ms --format json");
        let result = lab.run_without_nic(&arguments).exits(0).json();
        for row in rows(&result, "results") {
            assert!(row["gbps"].as_f64().unwrap() <= 0.8 && row["seconds"].as_f64().unwrap() >= 0.025, "{row}");
            assert!(row["both_ways"]["gbps"].as_f64().is_none_or(|gbps| gbps <= 0.8), "{row}");
        }
        assert!(rows(&result, "latencies").iter().all(|row| row["latency_us"]["min"].as_f64().unwrap() >= 100.0));
    }
}

#[test]
fn cards_are_chosen_by_index_or_address() {
    let result = copy(&cuda().with("MODEL_CUDA_CARDS", "4"), "--mem cuda:4A:00.0,cuda:1,cuda:3 --size 4K,8K");
    let result = result.exits(0).json();
    let cards: Vec<_> = rows(&result, "cards").iter().map(|card| card["memory"].as_str().unwrap()).collect();
    assert_eq!((cards, rows(&result, "results").len()), (vec!["cuda:1", "cuda:3"], 16));
}

#[test]
fn cards_without_a_link_get_no_figure() {
    let labs = [(rocm().with("KFD_MODEL_LINK", "none"), "rocm"), (cuda().with("MODEL_CUDA_PEER", "0"), "cuda")];
    for (lab, kind) in labs {
        lab.run_without_nic(&format!("copy --mem {kind} --size 4K --iters 1 --out r.json")).exits(0).says("no link");
        let result = json_file(lab.path("r.json"));
        assert_eq!(ways(rows(&result, "unlinked")), format!("{kind}:0>{kind}:1 {kind}:1>{kind}:0"));
        assert_eq!(rows(&result, "results").len(), 6);
    }
}

#[test]
fn limits_hold_for_every_copy_and_a_missing_link_misses_them() {
    let lab = cuda().with("MODEL_CUDA_MBPS", "800");
    let result = copy(&lab, "--mem cuda:0 --size 64K --min-gbps 1 --max-latency 1ns --out r.json").exits(1).json();
    assert_eq!(rows(&result, "violations").len(), 6);
    lab.run_without_nic("report r.json").exits(1).says("FAIL: copies of 64K from host to cuda:0 reach");
    lab.run_without_nic("report r.json --min-gbps 0.0001 --max-latency 1h").exits(0);
    let unlinked = cuda().with("MODEL_CUDA_PEER", "0");
    copy(&unlinked, "--mem cuda --size 4K --min-gbps 0.000001").exits(1).says("there is no link from cuda:0 to cuda:1");
}

#[test]
fn every_format_shows_the_same_figures() {
    let lab = mlu();
    let ran = lab.run_without_nic("copy --mem mlu --size 64K --iters 2 --out r.json --out r.csv --out r.html").exits(0);
    let gbps = json_file(lab.path("r.json"))["results"][0]["gbps"].as_f64().unwrap();
    let shown = plan::units::show_number(gbps);
    let host_line = ran.stdout.lines().find(|line| line.starts_with("host")).unwrap();
    assert_eq!(host_line.split_whitespace().take(3).collect::<Vec<_>>(), ["host", "-", &shown]);
    let file = |name| fs::read_to_string(lab.path(name)).unwrap();
    let csv = file("r.csv");
    let first: Vec<_> = csv.lines().nth(1).unwrap().split(',').collect();
    assert_eq!(
        (&first[..5], first[6].parse(), csv.lines().count()),
        (&["bw", "host", "mlu:0", "65536", "2"][..], Ok(gbps), 17)
    );
    assert!(file("r.html").contains(&format!(">{shown}<")));
    ran.says("both ways").says("median µs").says("MLU-model");
}

#[test]
fn a_flipped_bit_fails_its_cells_and_no_others() {
    let lab = cuda().with("MODEL_CUDA_CORRUPT", "4000");
    let ran = lab.run_without_nic("copy --mem cuda --size 4K --iters 2 --out r.json");
    ran.exits(1).says("CORRUPT").says("from cuda:0 to cuda:0: the byte at offset 4000");
    let result = json_file(lab.path("r.json"));
    let wrong = rows(&result, "results").iter().filter(|row| row["verified"] == false);
    assert_eq!(ways(wrong), "cuda:0>cuda:0 cuda:0>cuda:1 cuda:1>cuda:0 cuda:1>cuda:1");
    assert_eq!(result["error"]["code"], "mismatch");
}

#[test]
fn what_the_warm_up_copied_does_not_pass_for_the_timed_copies() {
    // The latency row makes 32 + 1 copies, and the warm-up of the bandwidth row two.
    let lab = mlu().with("MODEL_MLU_DROP_AFTER", "35");
    let result = lab.run_without_nic("copy --mem mlu:0 --size 4K --iters 1 --format json").exits(1).json();
    assert_eq!([&result["latencies"][2]["verified"], &result["results"][2]["verified"]], [true, false]);
}

#[test]
fn a_failed_or_stuck_copy_keeps_the_rows_before_it() {
    for (fault, code, text) in
        [("FAIL", "memory", "CUDA_ERROR_ILLEGAL_ADDRESS (700"), ("HANG", "timeout", "no progress")]
    {
        let lab = cuda().with(&format!("MODEL_CUDA_{fault}"), "1");
        let ran = copy(&lab, "--mem cuda --size 4K --timeout 2s").exits(3).says("from cuda:0 to cuda:0").says(text);
        assert_eq!(ways(rows(&ran.json(), "results")), "cuda:0>host host>cuda:0");
        assert_eq!(ran.json()["error"]["code"], code);
    }
}

#[test]
fn ctrl_c_keeps_the_rows_before_it() {
    let lab = rocm();
    let arguments = "copy --mem rocm --size 1K..64M --duration 100ms --format json";
    let mut running = Running::start(&mut lab.program(None, BINARY, arguments));
    running.wait_for("both ways");
    running.signal(Signal::SIGINT);
    let result = running.finish().exits(130).json();
    assert_eq!([&result["error"]["code"], &result["results"][1]["verified"]], [&json!("interrupted"), &json!(true)]);
}

#[test]
fn the_copying_thread_keeps_to_the_cpus_of_its_card() {
    let lab = cuda().with("MODEL_CUDA_HANG", "1");
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let cpu = (0..CpuSet::count()).rfind(|cpu| allowed.is_set(*cpu) == Ok(true)).unwrap();
    let card = lab.path("sys/bus/pci/devices/0000:1a:00.0");
    fs::create_dir_all(&card).unwrap();
    fs::write(card.join("local_cpulist"), format!("{cpu}\n")).unwrap();
    let mut running =
        Running::start(&mut lab.program(None, BINARY, "copy --mem cuda:0 --size 4K --iters 1 --timeout 1h"));
    running.wait_for("from cuda:0 to cuda:0");
    let threads = fs::read_dir(format!("/proc/{}/task", running.pid())).unwrap();
    let mut states = threads.filter_map(|thread| fs::read_to_string(thread.unwrap().path().join("status")).ok());
    assert!(states.any(|state| state.contains(&format!("Cpus_allowed_list:\t{cpu}\n"))));
}

#[test]
fn wrong_flags_are_refused_before_a_runtime_starts() {
    for (arguments, text) in [
        ("", "--mem"),
        ("--mem host", "name accelerators only"),
        ("--mem rocm,cuda", "once for each kind"),
        ("--mem cuda --engines 2", "for rocm only"),
        ("--mem rocm --engines 0", "--engines"),
        ("--mem rocm --size 0", "at least 1 byte"),
        ("--mem rocm --duration 1s", "cannot be used with"),
    ] {
        copy(&Lab::new(), arguments).exits(2).says(text);
    }
}

#[test]
fn help_has_examples() {
    Lab::new().run_without_nic("copy --help").exits(0).says("rdma-gpu-bench copy --mem rocm:0,rocm:3 --engines 2");
}

#[test]
fn repeated_copies_are_compared_way_by_way() {
    let lab = Lab::new().under("model-mlu");
    let mut result = copy(&lab, "--mem mlu:0 --size 4K --repeat 3 --out a.json").exits(0).json();
    assert!(rows(&result, "results").iter().all(|row| row["repeats"].as_array().unwrap().len() == 3), "{result}");
    for (name, rates) in [("a.json", [100.0, 100.1, 99.9]), ("b.json", [80.0, 80.1, 79.9])] {
        result["results"][0]["repeats"] = json!(rates);
        fs::write(lab.path(name), result.to_string()).unwrap();
    }
    lab.run_without_nic("compare a.json b.json").exits(1).says("The worst is bw host to mlu:0 4K");
    lab.run_without_nic("report b.json --baseline a.json").exits(1).says("20.0% slower");
    lab.run_without_nic("report a.json --baseline a.json").exits(0);
}
