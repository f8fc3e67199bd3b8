//! How a job's flows are run: at one barrier, by workers that last, under a secret that stays one.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::time::SystemTime;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::model::{MEASURING, Model, assert_found, of_process};
use crate::support::Running;

fn time(measurement: &Value, field: &str) -> SystemTime {
    humantime::parse_rfc3339(measurement[field].as_str().unwrap()).unwrap()
}

fn workers(model: &Model, host: &str) -> HashSet<Pid> {
    model.processes(host).into_iter().filter(|pid| of_process(*pid, "cmdline").contains("--worker")).collect()
}

#[test]
fn no_flow_starts_before_the_slowest_is_connected() {
    let model = Model::new(2);
    // Its warm-up takes more than a second, and a measurement a tenth of that.
    model.plant("n1", "0.stall=1200000 0.stall_at=2");
    let result = model.accept("--hosts n[1-4]").json();
    let mut barriers: HashMap<SystemTime, Vec<&Value>> = HashMap::new();
    for found in result["measurements"].as_array().unwrap() {
        barriers.entry(time(found, "barrier")).or_default().push(found);
        assert!(time(found, "started") < time(found, "ended"), "{found}");
    }
    let (first, loopbacks) = barriers.iter().min_by_key(|(barrier, _)| **barrier).unwrap();
    assert_eq!(loopbacks.len(), 8);
    let began = time(&result, "started");
    assert!(first.duration_since(began).unwrap().as_secs_f64() > 1.2);
    // A host's clock is known better by the time that its result is placed.
    let slack = std::time::Duration::from_millis(10);
    assert!(loopbacks.iter().all(|found| time(found, "started") + slack >= *first), "{loopbacks:#?}");
}

#[test]
fn workers_last_and_one_that_crashes_costs_only_its_measurement() {
    let model = Model::new(2);
    let mut running = Running::start(
        &mut model.command(&format!("--hosts n[1-4] --mem mlu {}", MEASURING.replace("120ms", "400ms"))),
    );
    running.wait_for("pairs, round 1");
    let (kept, doomed) = (workers(&model, "n1"), workers(&model, "n2"));
    assert_eq!(kept.len(), 4, "one for each NIC and kind of memory");
    running.wait_for("pairs, round 2");
    let has_device_memory = |pid: &&Pid| of_process(**pid, "environ").contains("MLX5_SCATTER_TO_CQE=0");
    std::thread::sleep(std::time::Duration::from_millis(100));
    kill(*doomed.iter().find(has_device_memory).unwrap(), Signal::SIGKILL).unwrap();
    running.wait_for("pairs, round 6");
    assert_eq!(workers(&model, "n1"), kept);

    let result = running.finish().exits(0).json();
    assert_found(&result, &[], 8);
    let broken = result["measurements"].as_array().unwrap().iter().filter(|found| !found["error"].is_null());
    assert_eq!(broken.count(), 1, "{:#}", result["measurements"]);
    model.leaves_nothing_running();
}

#[test]
fn the_secret_is_never_sent_in_clear() {
    let model = Model::new(1);
    model.on_login("all", "command=\"tee $folder/$host.orders | $command | tee $folder/$host.replies\"");
    model.accept("--hosts n[1-2] --journal run.jsonl").exits(0);
    let field = |file: String, pointer: &str| {
        let text = fs::read_to_string(model.lab.path(&file)).unwrap();
        let messages = text.lines().map(|line| serde_json::from_str::<Value>(line.rsplit('@').next().unwrap()));
        messages.flatten().find_map(|message| hex::decode(message.pointer(pointer)?.as_str()?).ok()).unwrap()
    };
    let secret_of = |host: &str| {
        let (sent, pad) =
            (field(format!("{host}.orders"), "/survey/secret"), field(format!("{host}.replies"), "/hello/pad"));
        hex::encode(Vec::from_iter(sent.iter().zip(pad).map(|(byte, pad)| byte ^ pad)))
    };
    let secret = secret_of("n1");
    assert!(secret == secret_of("n2") && secret.len() == 64 && secret != "0".repeat(64));
    for file in ["n1.orders", "n2.orders", "n1.replies", "run.jsonl"] {
        assert!(!fs::read_to_string(model.lab.path(file)).unwrap().contains(&secret), "{file}");
    }
}
