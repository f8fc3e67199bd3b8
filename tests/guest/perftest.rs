//! The product beside Debian's perftest.

use serde_json::Value;

use crate::guest;
use crate::support::{number, verified_rows};

/// Those of perftest's lines that hold nothing but numbers.
fn rows(output: &str) -> Vec<Vec<f64>> {
    let row = |line: &str| line.split_whitespace().map(|field| field.parse().ok()).collect::<Option<Vec<f64>>>();
    output.lines().filter_map(row).filter(|row| !row.is_empty()).collect()
}

#[test]
fn a_shaped_wire_reads_as_perftest_reads_it() {
    let records = guest::run(
        r#"serve
        tc qdisc add dev wire1 root netem rate 20mbit
        flags='-x 1 -s 65536 -n 60 -t 2 -F --output=bandwidth'
        for try in 1 2 3; do
            ib_write_bw -d rxe1 -p 1900$try $flags >/dev/null & await_port 1900$try
            record theirs$try ib_write_bw -d rxe0 -p 1900$try $flags 127.0.0.1
            across ours$try --test bw --size 64K --duration 1500ms
        done
        # One message of 8M takes over 3 s, and on a busy machine much longer.
        across default --timeout 40s"#,
    );
    // The wire bounds both figures, and a busy machine can only lower them.
    let best = |figure: &dyn Fn(u8) -> f64| (1..=3).map(figure).fold(0.0, f64::max);
    let theirs = best(&|run| rows(&records.output(&format!("theirs{run}"), 0))[0][0] * 1048576.0 * 8e-9);
    let ours = best(&|run| number(&records.result(&format!("ours{run}"), 0), "/results/0/gbps"));
    assert!((ours / theirs - 1.0).abs() < 0.05, "{ours} against {theirs}");
    let default = records.result("default", 0);
    let rows = verified_rows(&default);
    // What the default run sends must fit a minute of this wire, with room for its warm-up.
    let sent = |row: &Value| number(row, "/size") * row["messages"].as_f64().unwrap_or_else(|| number(row, "/samples"));
    assert!(rows.len() == 14 && rows.iter().map(sent).sum::<f64>() * 8.0 / 20e6 < 25.0, "{default}");
}

#[test]
fn the_stand_in_works_with_debians_perftest_at_either_end() {
    let programs = ["write_bw", "read_bw", "send_bw", "write_lat", "read_lat", "send_lat"]
        .map(|name| format!("ib_{name} -s 3000 -n 20"));
    let variants = ["-a -n 5", "-b -s 3000 -n 20", "-q 4 -s 3000 -n 20", "-D 1 -s 3000"]
        .map(|flags| format!("ib_write_bw {flags}"));
    let cases: Vec<&String> = programs.iter().chain(&variants).collect();
    let ours = "rdma-gpu-bench perftest";
    let pair = |name: String, port: usize, server: String, client: String| {
        format!(
            "record {name}-server {server} -F -d rxe1 -p {port} & await_port {port}\nrecord {name}-client {client} -F -d rxe0 -p {port} 127.0.0.1; wait\n"
        )
    };
    let mut script = String::new();
    for (at, case) in cases.iter().enumerate() {
        script += &pair(format!("{at}-calls"), 19000 + at, format!("{case} -x 1"), format!("{ours} {case}"));
        script += &pair(format!("{at}-serves"), 19100 + at, format!("{ours} {case}"), format!("{case} -x 1"));
    }
    let through_cm = format!("{ours} ib_read_bw -R -T 96 -q 2 -s 3000 -n 20");
    let records = guest::run(&(script + &pair("cm".into(), 19200, through_cm.clone(), through_cm)));
    for (at, case) in cases.iter().enumerate() {
        for way in ["calls", "serves"] {
            let [server, client] =
                ["server", "client"].map(|end| rows(&records.output(&format!("{at}-{way}-{end}"), 0)));
            assert_eq!(client.len(), if case.contains("-a") { 23 } else { 1 }, "{case}");
            if case.contains("write_bw") {
                assert_eq!(server.last().unwrap()[..2], client.last().unwrap()[..2], "{case}");
            }
        }
    }
    records.output("cm-server", 0);
    assert!(records.output("cm-client", 0).contains("rdma_cm QPs     : ON"));
}
