//! Runs that a busy machine would spoil: the series of `--interval` with its dips, and the answer to a slow link.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Lab, Running, eventually, json_file, number, verified_rows};

fn series(row: &Value) -> Vec<f64> {
    row["series"].as_array().unwrap().iter().map(|point| number(point, "/gbps")).collect()
}

#[test]
fn the_series_has_a_line_and_a_point_for_each_interval_and_adds_up_to_its_row() {
    for (nic, flags) in [("gbps=100", "--threads 2"), ("nics=2 gbps=100 nap=500", "--nic all"), ("", "--transport tcp")]
    {
        let lab = Lab::new();
        let ran = lab.run(
            nic,
            &format!("loopback --interval 100ms --duration 600ms --size 1M {flags} --format json --out a.html"),
        );
        let result = ran.json();
        let row = &verified_rows(&result)[0];
        let series = series(row);
        assert!(series.len() >= 5 && row["series"][0]["time"] == row["started"], "{row}");
        assert_eq!(ran.stderr.lines().filter(|line| line.contains("  write 1M ")).count(), series.len());
        let mean = series.iter().sum::<f64>() / series.len() as f64;
        assert!((mean / number(row, "/gbps") - 1.0).abs() < 0.15, "{row}");
        assert!(fs::read_to_string(lab.path("a.html")).unwrap().contains("Bandwidth over time"));
    }
}

#[test]
fn a_dip_has_the_counters_that_rose_with_it_and_is_on_disk_before_the_run_ends() {
    let lab = Lab::new();
    let counters = lab.path("sys/class/infiniband/model_0/ports/1/counters");
    let count = |name: &str, value: &str| fs::write(counters.join(name), value).unwrap();
    fs::create_dir_all(&counters).unwrap();
    count("symbol_error", "0");
    count("port_rcv_errors", "0");
    // At 100 Gb/s the link stops after three seconds.
    let flags = "loopback --size 1M --interval 100ms --min-dip 50ms --duration 1h --out so-far.json";
    let mut running = Running::start(&mut lab.command("gbps=100 stall=600000 stall_at=36000", flags));
    running.wait_for("  write 1M ");
    count("port_rcv_errors", "2");
    let stopped = running.wait_for(" 0.00 Gb/s");
    count("symbol_error", "7");
    let is_the_stop = |dip: &&Value| number(dip, "/gbps") < 30.0;
    let dip = eventually("the dip to be saved", || {
        json_file(lab.path("so-far.json"))["results"][0]["dips"].as_array()?.iter().find(is_the_stop).cloned()
    });
    drop(running);
    assert!(
        dip["started"].as_str().unwrap() <= stopped.as_str() && (0.4..0.9).contains(&number(&dip, "/seconds")),
        "{dip}"
    );
    // Both ends of a loopback have this port.
    let rises = serde_json::json!([{"name": "symbol_error", "class": "link", "meaning": "link-error", "by": 7}]);
    assert_eq!((&dip["counters"], &dip["peer_counters"]), (&rises, &rises));
    lab.run_without_nic("report so-far.json")
        .exits(3)
        .says("on the server symbol_error +7")
        .says("saved while the run went on");
}

#[test]
fn a_link_that_dies_keeps_its_series() {
    let flags = "loopback --size 1M --interval 100ms --duration 1h --timeout 1s --format json";
    let result = Lab::new().run("gbps=100 stall=99000000 stall_at=6000", flags).exits(3).json();
    let row = &result["results"][0];
    assert!(row["cut_short"] == true && series(row)[0] > 0.0 && series(row).last() == Some(&0.0), "{row}");
    assert_eq!(row["dips"].as_array().unwrap().last().unwrap()["lasted_to_the_end"], true);
}

#[test]
fn an_interval_that_would_cover_nothing_is_refused() {
    for flags in ["--test lat", "--verify every", "--duration 50ms", "--qp-type uc"] {
        Lab::new().run("", &format!("loopback --interval 100ms {flags}")).exits(2).says("--interval");
    }
    Lab::new().run_without_nic("accept --hosts n1 --interval 1s").exits(2).says("--soak");
}

/// A client's summary, where the client's NIC and the server's have these settings.
fn summary(near: &str, far: &str, flags: &str) -> Value {
    let lab = Lab::new().under("model-mlu");
    let server = lab.server(&format!("host=2 gbps=100 {far}"), "--once");
    let flags = server.client(&format!("--test bw --size 1M --depth 512 --out r.json --out r.html {flags}"));
    let text = lab.run(&format!("gbps=100 {near}"), &flags).exits(0).stdout;
    server.process.finish().exits(0);
    let summary = json_file(lab.path("r.json"))["summary"].take();
    let page = std::fs::read_to_string(lab.path("r.html")).unwrap();
    assert!(text.trim_end().ends_with(summary["text"].as_str().unwrap()), "{text}");
    assert!(page.contains("ceiling: ") && page.contains(">Slow</h1>") == (summary["status"] == "slow"), "{page}");
    summary
}

#[test]
fn a_rows_settings_excuse_a_steady_rate_on_one_nic_and_nothing_else() {
    let of = |nic: &str, flags: &str| {
        let flags = format!("loopback --test bw --size 512K --duration 300ms --format json {flags}");
        Lab::new().run(&format!("gbps=100 {nic}"), &flags).exits(0).json()["summary"].take()
    };
    assert_eq!(of("latency=2000", "--depth 1 --qps 1")["status"], "ok");
    assert_eq!(of("latency=2000 nics=2 nap=500", "--depth 1 --qps 1 --nic all")["status"], "unknown");
    assert_ne!(of("stall=150000 stall_at=3000", "")["status"], "ok");
}

#[test]
fn a_slow_gpu_path_does_not_hide_a_slow_cable() {
    let it = summary("device=25 cable=50", "", "--mem mlu");
    assert!(it["suspect"] == "gpu-path" && it["text"].as_str().unwrap().contains("under the limit too"), "{it}");
}

#[test]
fn a_slow_run_names_its_part_and_its_end_and_exits_as_its_limits_say() {
    for (near, far, flags, expected) in [
        ("cable=93", "", "--mem mlu", json!(["ok", null, null, 0])),
        ("cable=85", "", "--mem mlu", json!(["slow", "network", null, 4])),
        ("", "slot=50", "", json!(["slow", "slot", "server", 3])),
        ("device=50", "", "--mem mlu", json!(["slow", "gpu-path", "client", 4])),
        ("", "device=50", "--peer-mem mlu --op read", json!(["slow", "gpu-path", "server", 2])),
        ("cable=50", "", "--no-diagnosis", json!(["slow", null, null, 0])),
        ("", "", "--rate 10", json!(["unknown", null, null, 0])),
    ] {
        let it = summary(near, far, flags);
        let controls = it["controls"].as_array().unwrap().len();
        assert_eq!(json!([it["status"], it["suspect"], it["end"], controls]), expected, "{it}");
    }
}
