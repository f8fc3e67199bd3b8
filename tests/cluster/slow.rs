//! The times of a soak, on real processes.

use serde_json::Value;

use crate::model::{MEASURING, Model};
use crate::support::{Running, number};
use crate::tree::Tree;

#[test]
fn a_dip_has_its_time_its_length_and_the_receivers_counters_even_in_a_run_that_is_killed() {
    let model = Model::new(1);
    let receiver = Tree::new();
    receiver.nic("10:01.0/11:00.0", 0, "model_0", 100);
    model.on_login("n2", &format!("export SYSFS_PATH='{}'", receiver.path("").display()));
    // At 100 Gb/s this comes a second into a flow, which only those of the soak reach.
    model.plant("n1", "stall=600000 stall_at=12000");
    let flags = format!("--hosts n1,n2 --soak 1h --interval 100ms --min-dip 50ms --journal j.jsonl {MEASURING}");
    let mut running = Running::start(&mut model.command(&flags));
    let stopped = running.wait_for("the slowest 0.00");
    receiver.port("model_0", "counters/symbol_error", "7");
    running.wait_for("dip from n1 model_0 to n2 model_0");
    let is_timed = |line: &str| line.split(' ').next().is_some_and(|time| humantime::parse_rfc3339(time).is_ok());
    assert!(running.output().lines().all(is_timed), "{}", running.output());
    drop(running);

    let result = model.lab.run_without_nic("report j.jsonl --format json --out page.html").exits(1).json();
    assert_eq!(result["findings"][0]["cause"], "flapping");
    let dip = result["dips"].as_array().unwrap().iter().find(|dip| number(dip, "/gbps") < 30.0).unwrap();
    let time = |text: &str| humantime::parse_rfc3339(text).unwrap();
    let apart = time(dip["started"].as_str().unwrap())
        .duration_since(time(&stopped[..20]))
        .unwrap_or_else(|early| early.duration());
    assert!(apart.as_secs() < 2 && (0.4..0.9).contains(&number(dip, "/seconds")), "{dip} at {stopped}");
    assert_eq!(
        (&dip["peer_counters"][0]["name"], number(dip, "/peer_counters/0/by")),
        (&Value::from("symbol_error"), 7.0)
    );
    assert!(result["series"].as_array().unwrap().len() >= 20);
    let page = std::fs::read_to_string(model.lab.path("page.html")).unwrap();
    assert!(page.contains("slowest flow") && page.contains("symbol_error +7"));
    model.leaves_nothing_running();
}
