//! A machine that is short of threads or disk, and a session that is stopped.

use nix::sys::signal::{Signal, kill};

use crate::still_serves;
use crate::support::{BINARY, Lab, Running, Server, json_file, run};

const BRIEF: &str = "--test bw --size 8 --iters 3";
/// No thread gets a stack of this size. `ulimit -u` fails the same call, but does not bind root.
const HUGE_STACK: (&str, &str) = ("RUST_MIN_STACK", "1000000000000000000");

#[test]
fn a_thread_that_cannot_start_is_an_error_at_both_ends_and_no_panic() {
    let lab = Lab::new();
    let without_threads = |arguments: &str| {
        let mut command = lab.command("", arguments);
        command.env(HUGE_STACK.0, HUGE_STACK.1);
        command
    };
    let mut server = Server::start(&mut without_threads("server --listen 127.0.0.1 --port 0"));
    let stand_in = format!("perftest ib_write_bw -p {} 127.0.0.1", server.port);
    for arguments in [&format!("loopback {BRIEF}"), &server.client(BRIEF), &stand_in] {
        let ran = run(&mut without_threads(arguments)).exits(3).says("cannot start a thread").says("ulimit -u");
        assert!(!ran.stderr.contains("panicked"), "{}", ran.stderr);
    }
    lab.run("", &server.client(BRIEF)).exits(3).says("on the server: cannot start a thread");
    server.process.wait_for("cannot start a thread");
}

#[test]
fn stdout_on_a_full_disk_is_an_error_and_does_not_cost_the_file() {
    let lab = Lab::new();
    let to_full_disk =
        |arguments: &str| lab.program(Some(""), "sh", &format!(r#"-c 'exec "$@" >/dev/full' sh {BINARY} {arguments}"#));
    for format in ["table", "json", "csv"] {
        let mut server = to_full_disk(&format!("server --listen 127.0.0.1 --port 0 --once --format {format}"));
        let server = Server::start(&mut server);
        let client = server.client(&format!("{BRIEF} --format {format} --out {format}.json"));
        run(&mut to_full_disk(&client)).exits(3).says("cannot write to stdout");
        server.process.finish().exits(3).says("cannot write to stdout");
        assert_eq!(json_file(lab.path(&format!("{format}.json")))["results"][0]["verified"], true);
    }
    let port = crate::support::free_port();
    for arguments in [format!("loopback {BRIEF}"), format!("perftest ib_write_bw -p {port}")] {
        run(&mut to_full_disk(&arguments)).exits(3).says("cannot write to stdout");
    }
}

#[test]
fn a_stopped_session_gives_up_its_turn_once_its_client_has_gone() {
    let lab = Lab::new();
    let mut server = lab.server("host=2", "");
    let endless = server.client("--test bw --size 1M --duration 1h --timeout 2s");
    let mut client = Running::start(&mut lab.command("nap=500", &endless));
    client.wait_for("ceiling");
    kill(server.process.children()[0], Signal::SIGSTOP).unwrap();
    let next = Running::start(&mut lab.command("", &server.client(BRIEF)));
    client.finish().exits(3).says("the server has been silent");
    next.finish().exits(0);
    server.process.wait_for("a run is stopped and its client has gone");
    still_serves(&lab, &server);
}
