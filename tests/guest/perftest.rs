//! The product beside Debian's perftest.

use crate::guest;

/// Those of perftest's lines that hold nothing but numbers.
fn rows(output: &str) -> Vec<Vec<f64>> {
    let row = |line: &str| line.split_whitespace().map(|field| field.parse().ok()).collect::<Option<Vec<f64>>>();
    output.lines().filter_map(row).filter(|row| !row.is_empty()).collect()
}

#[test]
fn perftest_mode_works_with_debians_perftest_at_either_end() {
    let programs = ["write_bw", "read_bw", "send_bw", "write_lat", "read_lat", "send_lat"]
        .map(|name| format!("ib_{name} -s 3000 -n 20"));
    let variants = ["-a -n 5", "-b -s 3000 -n 20", "-q 4 -s 3000 -n 20", "-D 1 -s 3000"]
        .map(|flags| format!("ib_write_bw {flags}"));
    let receiving =
        ["--use-srq -q 2 --recv_post_list 4", "--reversed"].map(|flags| format!("ib_send_bw {flags} -s 3000 -n 20"));
    let cases: Vec<&String> = programs.iter().chain(&variants).chain(&receiving).collect();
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
    let counting = format!("{ours} ib_send_bw --use-srq -s 1000 -n 20 -W hw_counters/sent_pkts");
    script += &pair("counting".into(), 19201, counting.clone(), counting);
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
    let counted = records.output("counting-client", 0);
    let packets = counted.lines().find_map(|line| line.strip_prefix("\thw_counters/sent_pkts=")?.parse::<u32>().ok());
    assert!(counted.contains("Payload check   : ON") && packets >= Some(20), "{counted}");
    records.output("cm-server", 0);
    assert!(records.output("cm-client", 0).contains("rdma_cm QPs     : ON"));
}

#[test]
fn rdma_cm_works_with_debians_perftest_at_either_end() {
    let cases = [
        "ib_write_bw -q 2 -T 41",
        "ib_read_bw -m 4096",
        "ib_send_bw -b",
        "ib_write_lat",
        "ib_send_lat",
        "ib_atomic_lat",
    ];
    let mut script = String::from("ip neigh flush all\n");
    for (at, case) in cases.iter().enumerate() {
        let size = if case.contains("atomic") { "" } else { "-s 3000" };
        let [stock, ours] = ["", "rdma-gpu-bench perftest"].map(|prefix| format!("{prefix} {case} -R -F {size} -n 20"));
        for (way, port, server, client) in [("calls", 19300 + at, &stock, &ours), ("serves", 19400 + at, &ours, &stock)]
        {
            script += &format!(
                "record {at}-{way}-server {server} -d rxe1 -p {port} & await_cm_port {port}
                record {at}-{way}-client {client} -d rxe0 -p {port} --source_ip 198.18.0.1 198.18.0.2; wait\n"
            );
        }
    }
    let records = guest::run(&script);
    for (at, case) in cases.iter().enumerate() {
        for way in ["calls", "serves"] {
            records.output(&format!("{at}-{way}-server"), 0);
            let client = records.output(&format!("{at}-{way}-client"), 0);
            assert!(rows(&client).len() == 1 && client.contains("rdma_cm"), "{case}: {client}");
        }
    }
}
