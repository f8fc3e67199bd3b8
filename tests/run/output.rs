//! What is printed and saved.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Lab, json_file};

#[test]
fn the_table_says_what_was_chosen_and_that_it_is_emulated() {
    let ran = Lab::new().run("gbps=100", "loopback --size 64k --iters 200").exits(0);
    let ran = ran.says("model_0:1 at 100 Gb/s").says("MTU 4096").says("emulated").says("of line").says("latency in µs");
    assert!(ran.stderr.is_empty() && ran.stdout.matches("     64K ").count() == 2, "{}{}", ran.stdout, ran.stderr);
}

#[test]
fn json_csv_and_html_hold_the_same_rows() {
    let lab = Lab::new();
    let ran = lab
        .run("", "loopback --test bw --size all --bidir --iters 2 --format csv --out a.json --out a.CSV --out a.html")
        .exits(0);
    let result = json_file(lab.path("a.json"));
    assert_eq!(
        (&result["schema"], &result["kind"], &result["transport"], &result["error"]),
        (&json!(1), &json!("run"), &json!("verbs"), &Value::Null)
    );
    assert_eq!((&result["remote"]["memory"], &result["remote"]["registration"]), (&json!("host"), &json!("host")));
    assert_eq!(fs::read_to_string(lab.path("a.CSV")).unwrap(), ran.stdout);
    let mut reader = csv::Reader::from_reader(ran.stdout.as_bytes());
    let lines: Vec<std::collections::HashMap<String, String>> = reader.deserialize().map(Result::unwrap).collect();
    assert_eq!(lines.len(), 23);
    for (line, row) in lines.iter().zip(result["results"].as_array().unwrap()) {
        for field in ["size", "gbps", "reverse_gbps"] {
            assert_eq!(line[field].parse().ok(), row[field].as_f64(), "{field}");
        }
        assert_eq!((&*line["p50_us"], &*line["verified"]), ("", "true"));
    }
    let page = fs::read_to_string(lab.path("a.html")).unwrap();
    assert!(page.matches("<circle").count() == 46 && !page.contains("<script") && !page.contains("http:"));
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_run_and_an_old_one_is_kept() {
    let lab = Lab::new();
    fs::write(lab.path("old.json"), "kept").unwrap();
    assert!(lab.run("", "loopback --out old.json --out no/such.json").exits(2).says("no/such.json").stdout.is_empty());
    lab.run("", "loopback --out a.prom").exits(2).says(".json, .csv, .html");
    assert_eq!(fs::read_to_string(lab.path("old.json")).unwrap(), "kept");
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let (lab, binary) = (Lab::new().with("TERM", "xterm"), crate::support::BINARY);
    let arguments = format!("-qec '{binary} loopback --size 8,64 --iters 5' /dev/null");
    crate::support::run(&mut lab.program(Some(""), "script", &arguments)).exits(0).says("2/4 write lat 8");
}

#[test]
fn help_has_examples_and_needs_no_library() {
    for command in ["", "server", "client", "loopback", "devices", "copy", "doctor", "accept", "report"] {
        Lab::new().run_without_nic(&format!("{command} --help")).exits(0).says("Examples:");
    }
}
