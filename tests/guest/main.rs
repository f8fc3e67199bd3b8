//! Real libibverbs and the kernel's soft-RoCE, in a guest. A boot is slow, so each test holds many cases.

#[path = "../support/mod.rs"]
mod support;

use std::fs;

use serde_json::{Value, json};
use support::{Lab, in_guest, json_file, number, verified_rows};

/// `record NAME COMMAND...` keeps a command's output and status. `across` is a client of `serve`, from rxe0 to rxe1.
const PRELUDE: &str = r#"
record() { "${@:2}" >"$1.out" 2>"$1.err"; echo $? >"$1.status"; }
await_port() { for _ in $(seq 600); do grep -q ":$(printf %04X "$1") 0000.* 0A " /proc/net/tcp{,6} && return; sleep 0.1; done; }
serve() { rdma-gpu-bench server --listen 127.0.0.1 --nic rxe1 2>server.log & await_port 18520; }
across() { record "$1" rdma-gpu-bench client --nic rxe0 --format json "${@:2}"; }
"#;

struct Guest(Lab);

impl Guest {
    fn run(script: &str) -> Self {
        let lab = Lab::new();
        in_guest(&lab, "--timeout 230", &format!("{PRELUDE}{script}\ntrue")).exits(0);
        Self(lab)
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.0.path(file)).unwrap()
    }

    /// Both streams of a recorded command that ended with `status`.
    #[track_caller]
    fn output(&self, name: &str, status: i32) -> String {
        let output = self.text(&format!("{name}.out")) + &self.text(&format!("{name}.err"));
        assert_eq!(self.text(&format!("{name}.status")).trim(), status.to_string(), "{name}: {output}");
        output
    }

    #[track_caller]
    fn result(&self, name: &str, status: i32) -> Value {
        self.output(name, status);
        json_file(self.0.path(&format!("{name}.out")))
    }
}

/// Those of perftest's lines that hold nothing but numbers.
fn rows(output: &str) -> Vec<Vec<f64>> {
    let row = |line: &str| line.split_whitespace().map(|field| field.parse().ok()).collect::<Option<Vec<f64>>>();
    output.lines().filter_map(row).filter(|row| !row.is_empty()).collect()
}

#[test]
fn every_operation_crosses_the_wire_and_faults_are_explained() {
    let guest = Guest::run(
        r#"serve
        across all --op write,read,send --test bw,lat,reg --size 8,5000,256K --iters 12
        across shapes --op write,read,send --size 300 --duration 20ms --bidir --threads 2 --span 64K --notify immediate
        across cm --op write,read,send --size 5000 --iters 12 --connect cm --tclass 106
        record doctor rdma-gpu-bench doctor --mem host --format json
        record memlock prlimit --memlock=1000000 setpriv --bounding-set=-ipc_lock rdma-gpu-bench loopback --size 1M
        tc qdisc add dev wire1 root netem loss 3%
        across lossy --test bw --size 64K --iters 40
        tc qdisc change dev wire1 root netem loss 100%
        across dead --test bw --size 64K"#,
    );
    let all = guest.result("all", 0);
    let rows = all["results"].as_array().unwrap();
    assert!(rows.len() == 21 && rows[..18].iter().all(|row| row["verified"] == true), "{all}");
    assert_eq!((&all["local"]["gid_index"], &all["remote"]["gid"]), (&json!(1), &json!("198.18.0.2")));
    assert_eq!(all["local"]["emulated"], "software NIC");
    assert_eq!(verified_rows(&guest.result("shapes", 0)).len(), 6);
    let cm = guest.result("cm", 0);
    assert_eq!((verified_rows(&cm).len(), &cm["connect"], &cm["remote"]["nic"]), (6, &json!("cm"), &json!("rxe1")));

    let checks = guest.result("doctor", 0);
    let status = |id: &str| {
        checks["checks"].as_array().unwrap().iter().find(|check| check["id"] == id).unwrap()["status"].clone()
    };
    assert_eq!(["verbs", "port", "gid", "mtu", "pcie-link"].map(status), ["ok", "ok", "ok", "ok", "unknown"]);
    assert!(guest.output("memlock", 3).contains("ulimit -l unlimited"));

    let lossy = guest.result("lossy", 0);
    for end in ["local", "remote"] {
        let rose = lossy[end]["counters"]["rose"].as_array().unwrap();
        assert!(rose.iter().any(|rise| rise["class"] == "retransmit" && number(rise, "/by") > 0.0), "{lossy}");
    }
    assert!(lossy["results"][0]["reasons"][0].as_str().unwrap().contains("packets were lost"), "{lossy}");
    assert_eq!(guest.result("dead", 3)["error"]["code"], "completion");
    for log in [guest.text("dead.err"), guest.text("server.log")] {
        assert!(log.contains("transport retries exceeded") && log.contains("UDP port 4791"), "{log}");
    }
}

#[test]
fn a_shaped_wire_reads_as_perftest_reads_it() {
    let guest = Guest::run(
        r#"serve
        tc qdisc add dev wire1 root netem rate 20mbit
        flags='-x 1 -s 65536 -n 60 -t 2 -F --output=bandwidth'
        for try in 1 2 3; do
            ib_write_bw -d rxe1 -p 1900$try $flags >/dev/null & await_port 1900$try
            record theirs$try ib_write_bw -d rxe0 -p 1900$try $flags 127.0.0.1
            across ours$try --test bw --size 64K --duration 1500ms
        done
        # Soft-RoCE sends long messages again and again on this wire, so that on a busy machine one can take 10 s.
        across default --timeout 40s"#,
    );
    // The wire bounds both figures, and a busy machine can only lower them.
    let best = |figure: &dyn Fn(u8) -> f64| (1..=3).map(figure).fold(0.0, f64::max);
    let theirs = best(&|run| rows(&guest.output(&format!("theirs{run}"), 0))[0][0] * 1048576.0 * 8e-9);
    let ours = best(&|run| number(&guest.result(&format!("ours{run}"), 0), "/results/0/gbps"));
    assert!((ours / theirs - 1.0).abs() < 0.05, "{ours} against {theirs}");
    let default = guest.result("default", 0);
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
    let guest = Guest::run(&(script + &pair("cm".into(), 19200, through_cm.clone(), through_cm)));
    for (at, case) in cases.iter().enumerate() {
        for way in ["calls", "serves"] {
            let [server, client] = ["server", "client"].map(|end| rows(&guest.output(&format!("{at}-{way}-{end}"), 0)));
            assert_eq!(client.len(), if case.contains("-a") { 23 } else { 1 }, "{case}");
            if case.contains("write_bw") {
                assert_eq!(server.last().unwrap()[..2], client.last().unwrap()[..2], "{case}");
            }
        }
    }
    guest.output("cm-server", 0);
    assert!(guest.output("cm-client", 0).contains("rdma_cm QPs     : ON"));
}
