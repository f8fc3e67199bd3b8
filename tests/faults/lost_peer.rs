//! A peer that is killed, frozen, unplugged or interrupted.

use nix::sys::signal::{Signal, kill};

use crate::still_serves;
use crate::support::relay::{Cut, Relay};
use crate::support::{Lab, Running, Server, eventually, json_file};

const SHAPES: [&str; 4] = ["--test bw", "--test lat", "--test bw --op send --bidir", "--test bw --transport tcp"];

/// A client in a row that would last an hour.
fn measuring(lab: &Lab, server: &Server, shape: &str) -> Running {
    let mut client =
        Running::start(&mut lab.command("", &server.client(&format!("--size 4K --duration 1h --timeout 1s {shape}"))));
    client.wait_for("path  ");
    std::thread::sleep(std::time::Duration::from_millis(100));
    client
}

#[test]
fn a_line_that_is_cut_at_any_stage_ends_both_halves() {
    let lab = Lab::new();
    let server = lab.server("host=2", "");
    let stages = [
        "versions",
        "proof",
        "open",
        "settled",
        "Introduce",
        "Create",
        "Connect",
        "Arm",
        "Settle",
        "Check",
        "Close",
        "measured",
        "finish",
    ];
    let closed = stages.map(|stage| (Cut::Closed(stage), "closed the connection"));
    let silent = ["Create", "Settle", "Close"].map(|stage| (Cut::Silent(stage), "silent for 1s"));
    for (cut, message) in closed.into_iter().chain(silent) {
        let relay = Relay::cut(server.port, cut);
        let client = format!("client 127.0.0.1 --port {} --size 64 --op send --iters 9 --timeout 1s", relay.port);
        lab.run("", &client).exits(3).says(message);
        relay.finish();
    }
    still_serves(&lab, &server);
}

#[test]
fn a_client_that_is_killed_or_frozen_is_let_go() {
    let lab = Lab::new();
    let mut server = lab.server("host=2", "");
    for (shape, signal) in SHAPES.into_iter().flat_map(|shape| [(shape, Signal::SIGKILL), (shape, Signal::SIGSTOP)]) {
        let client = measuring(&lab, &server, shape);
        client.signal(signal);
        still_serves(&lab, &server);
    }
    server.process.wait_for("the client closed the connection");
    server.process.wait_for("the client has been silent for 1s");
}

#[test]
fn a_server_that_is_killed_or_frozen_is_named() {
    let lab = Lab::new();
    let server = lab.server("host=2", "");
    for shape in SHAPES {
        for (signal, message) in [
            (Signal::SIGKILL, "the server closed the connection"),
            (Signal::SIGSTOP, "the server has been silent for 1s"),
        ] {
            let client = measuring(&lab, &server, shape);
            let child = server.process.children()[0];
            kill(child, signal).unwrap();
            client.finish().exits(3).says(message);
            let _ = kill(child, Signal::SIGCONT);
            still_serves(&lab, &server);
        }
    }
}

#[test]
fn a_servers_children_end_with_it() {
    let lab = Lab::new();
    let server = lab.server("host=2", "");
    let client = measuring(&lab, &server, "--test bw");
    let child = server.process.children()[0];
    drop(server);
    client.finish().exits(3).says("error: the server ");
    let status = format!("/proc/{child}/status");
    eventually("the child to end", || {
        std::fs::read_to_string(&status).ok().is_none_or(|text| text.contains("zombie")).then_some(())
    });
}

#[test]
fn ctrl_c_writes_the_rows_so_far_and_releases_the_server() {
    let lab = Lab::new();
    let mut server = lab.server("host=2", "");
    let mut client =
        Running::start(&mut lab.command("", &server.client("--size 1..8M --duration 200ms --out part.json")));
    client.wait_for("4 intact");
    client.signal(Signal::SIGINT);
    client.finish().exits(130);
    let result = json_file(lab.path("part.json"));
    assert_eq!(
        (result["results"][0]["verified"].as_bool(), result["error"]["code"].as_str()),
        (Some(true), Some("interrupted"))
    );
    server.process.wait_for("the client was interrupted");
    still_serves(&lab, &server);
    server.process.signal(Signal::SIGINT);
    server.process.finish().exits(130);
}
