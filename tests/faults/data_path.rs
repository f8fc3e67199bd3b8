//! A NIC that fails requests or damages bytes.

use crate::support::{Lab, json_file};

#[test]
fn a_completion_error_on_either_side_is_told_in_words_on_both() {
    let cases = [
        ("", "fail=12 fail_at=20", "--test bw", "transport retries exceeded (status 12"),
        ("", "fail=4 fail_at=20", "--test lat --op read", "local protection error (status 4"),
        ("fail=10 fail_at=20", "", "--test lat", "remote access error (status 10"),
        ("fail=11 fail_at=20", "", "--test bw --op send --bidir --threads 2", "remote operation error (status 11"),
        ("cable=0", "", "--test bw", "check the cable"),
    ];
    for (server_nic, client_nic, flags, words) in cases {
        let lab = Lab::new();
        let server = lab.server(&format!("host=2 {server_nic}"), "--once");
        let result = lab
            .run(client_nic, &server.client(&format!("--size 64 --format json {flags}")))
            .exits(3)
            .says(words)
            .json();
        assert_eq!(result["error"]["code"], "completion");
        server.process.finish().exits(3).says(words);
    }
}

#[test]
fn a_flipped_bit_exits_1_with_its_offset() {
    let lab = Lab::new();
    for flags in ["--test bw", "--test lat", "--test bw --verify every", "--test bw --bidir --span 1M"] {
        for op in ["write", "read", "send"] {
            let ran =
                lab.run("corrupt=777", &format!("loopback --op {op} --size 512,1000 --iters 20 --format json {flags}"));
            let result = ran.exits(1).says("mismatch at offset 777 ").json();
            let verified = [0, 1].map(|row| result["results"][row]["verified"].as_bool());
            assert_eq!(
                (verified, result["error"]["code"].as_str()),
                ([Some(true), Some(false)], Some("mismatch")),
                "{op} {flags}"
            );
        }
    }
    lab.run("corrupt=7", "loopback --test lat --size 8").exits(1).says("mismatch at offset 7 ");
}

#[test]
fn a_nic_that_moves_nothing_fails_the_check() {
    for op in ["write", "read"] {
        Lab::new()
            .run("instant=1", &format!("loopback --test bw --op {op} --size 1 --iters 9"))
            .exits(1)
            .says("never written");
    }
}

#[test]
fn a_link_that_stops_ends_the_run_at_the_timeout_and_keeps_its_rows() {
    for test in ["bw", "lat"] {
        let lab = Lab::new();
        let flags =
            format!("loopback --test {test} --op send --size 1M,64 --duration 1h --timeout 500ms --out run.json");
        lab.run("stall=900000000 stall_at=3000", &flags).exits(3).says("nothing completed for 500ms");
        assert_eq!(json_file(lab.path("run.json"))["error"]["code"], "timeout");
    }
}

#[test]
fn a_missed_limit_outranks_an_early_end() {
    let flags = "loopback --test lat --op read --size 8,64 --iters 10 --max-latency 1us --format json";
    // Each row's warm-up is two reads of 8 ms.
    let result = Lab::new().run("latency=4000 fail=12 fail_at=16", flags).exits(1).json();
    assert_eq!(
        (result["results"].as_array().map(Vec::len), result["error"]["code"].as_str()),
        (Some(1), Some("completion"))
    );
}
