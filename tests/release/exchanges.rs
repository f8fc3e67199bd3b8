//! This build's client and server say to each other what those of release 0.1.0 said, value for value.
//! The exchange through rdma_cm needs real verbs, and is in tests/guest.

use crate::support::Lab;
use crate::support::exchange::Recording;
use crate::support::relay::Relay;

#[track_caller]
fn repeat(name: &str, status: i32) {
    let recording = Recording::open(name);
    let lab = recording.under.iter().fold(Lab::new(), |lab, script| lab.under(script));
    let server = lab.server(&format!("host=2 {}", recording.nic), "--once");
    let relay = Relay::to(server.port);
    lab.run(&recording.nic, &format!("client 127.0.0.1 --port {} {}", relay.port, recording.flags)).exits(status);
    recording.assert_repeated_by(relay.finish());
}

#[test]
fn bandwidth_and_latency_of_each_operation() {
    for name in ["write", "read", "send"] {
        repeat(name, 0);
    }
}

#[test]
fn both_directions_at_once() {
    repeat("bidir", 0);
}

#[test]
fn a_check_of_every_message() {
    repeat("every", 0);
}

#[test]
fn flags_of_the_queues_and_the_path() {
    repeat("tuned", 0);
}

#[test]
fn device_memory() {
    repeat("device", 0);
}

#[test]
fn tcp() {
    repeat("tcp", 0);
    repeat("tcp-bidir", 0);
}

#[test]
fn a_run_that_ends_early() {
    repeat("mismatch", 1);
    repeat("refused", 3);
}
