//! `--repeat` and `compare`.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Lab, json_file, verified_rows};

const BRIEF: &str = "loopback --iters 20 --no-diagnosis";

/// Saves a run whose rows have these repeats in place of the measured ones.
fn with_repeats(lab: &Lab, name: &str, flags: &str, rates: &[f64]) {
    let mut run = lab.run("", &format!("{BRIEF} --test bw --format json {flags}")).exits(0).json();
    run["results"].as_array_mut().unwrap().iter_mut().for_each(|row| row["repeats"] = json!(rates));
    fs::write(lab.path(name), run.to_string()).unwrap();
}

#[test]
fn repeats_take_turns_and_one_of_them_stands_for_its_row() {
    let lab = Lab::new();
    let server = lab.server("host=2", "--once --out served.json");
    let flags = "--iters 20 --no-diagnosis --size 8,4K --test bw,lat,reg --repeat 3 --label 'a b' --format json";
    let result = lab.run("", &server.client(flags)).exits(0).json();
    assert_eq!((&result["label"], result["results"].as_array().unwrap().len()), (&json!("a b"), 6));
    for row in result["results"].as_array().unwrap() {
        let own =
            [&row["gbps"], &row["latency_us"]["p50"], &row["register_us"]["p50"]].into_iter().find_map(Value::as_f64);
        let mut repeats = Vec::from_iter(row["repeats"].as_array().unwrap().iter().map(Value::as_f64));
        repeats.sort_by(|a, b| a.partial_cmp(b).unwrap());
        assert_eq!((repeats.len(), repeats[1]), (3, own), "{row}");
    }
    server.process.finish().exits(0);
    assert_eq!(verified_rows(&json_file(lab.path("served.json"))), &result["results"].as_array().unwrap()[..4]);
    lab.run("", "loopback --repeat 2 --interval 1s").exits(2).says("leave --repeat out");
}

#[test]
fn a_comparison_names_the_change_the_settings_and_the_lone_rows_in_every_format() {
    let lab = Lab::new();
    with_repeats(&lab, "a.json", "--size 8,4K --label '<old>'", &[99.0, 100.0, 101.0, 100.0]);
    with_repeats(&lab, "b.json", "--size 4K,8K --qps 2", &[79.2, 80.0, 80.8, 80.0]);
    let compare = |flags: &str| lab.run_without_nic(&format!("compare {flags}"));
    compare("a.json b.json --out c.json --out c.html --out c.xml --out c.csv").exits(1).says("20.0% slower");
    let comparison = json_file(lab.path("c.json"));
    let [row] = &comparison["rows"].as_array().unwrap()[..] else { panic!("{comparison}") };
    let figures = [&row["change_percent"], &row["interval_percent"][0], &row["interval_percent"][1]];
    assert_eq!(figures.map(|it| format!("{:.1}", it.as_f64().unwrap())), ["-20.0", "-21.1", "-18.9"]);
    assert_eq!(json!([row["op"], row["test"], row["size"], row["verdict"]]), json!(["write", "bw", 4096, "worse"]));
    assert!(comparison["changes"].as_array().unwrap().contains(&json!({"what": "qps", "from": "4", "to": "2"})));
    assert_eq!([&comparison["only_in_a"][0]["size"], &comparison["only_in_b"][0]["size"]], [8, 8192]);
    let text = |name: &str| fs::read_to_string(lab.path(name)).unwrap();
    assert_eq!((text("c.html").matches("<polyline").count(), text("c.html").contains("<old>")), (2, false));
    assert!(text("c.xml").contains(r#"failures="1" errors="0" skipped="2""#) && text("c.csv").contains("only in B"));
    lab.run_without_nic("report c.json").exits(1).says("20.0% slower");

    compare("a.json b.json --max-drop 25").exits(0).says("1 worse");
    compare("b.json a.json").exits(0).says("1 better");
    compare("a.json b.json --out a.json").exits(2).says("would be lost");
    with_repeats(&lab, "once.json", "--size 4K", &[50.0]);
    compare("a.json once.json").exits(0).says("-50.0%").says("1 unclear").says("--repeat 5");
    lab.run_without_nic("report once.json --baseline a.json").exits(1).says("50.0% slower");
    lab.run("corrupt=5000", &format!("{BRIEF} --test bw --size 8,8K --out damaged.json")).exits(1);
    compare("a.json damaged.json --out d.xml").exits(3).says("INCOMPLETE: B has a damaged payload");
    assert!(text("d.xml").contains(r#"errors="1""#));
    with_repeats(&lab, "other.json", "--size 16", &[1.0]);
    compare("a.json other.json").exits(2).says("no row");
}
