//! A server that stays up.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{BINARY, Lab, Running, eventually, free_port, json_file, run, verified_rows};

const ENDLESS: &str = "--test bw --size 1M --duration 1h";
const BRIEF: &str = "--test bw --size 1M --iters 8 --format json";

#[test]
fn runs_on_one_port_take_turns_and_others_go_ahead() {
    let lab = Lab::new();
    let server = lab.server("nics=2 host=2", "");
    let mut first =
        Running::start(&mut lab.command("nap=500", &server.client(&format!("{ENDLESS} --peer-nic model_0"))));
    first.wait_for("ceiling");
    let mut second = Running::start(&mut lab.command("", &server.client(&format!("{BRIEF} --peer-nic model_0"))));
    second.wait_for("waiting: another run has model_0:1");
    verified_rows(&lab.run("", &server.client(&format!("{BRIEF} --peer-nic model_1"))).exits(0).json());
    drop(first);
    verified_rows(&second.finish().exits(0).json());
}

#[test]
fn max_memory_covers_all_clients_and_is_given_back() {
    let lab = Lab::new();
    let server = lab.server("nics=2 host=2", "--max-memory 6M");
    lab.run("", &server.client("--size 2M")).exits(3).says("needs 8M of buffers, past --max-memory 6M");
    let mut holder =
        Running::start(&mut lab.command("nap=500", &server.client(&format!("{ENDLESS} --peer-nic model_0"))));
    holder.wait_for("ceiling");
    let other = server.client(&format!("{BRIEF} --peer-nic model_1"));
    assert_eq!(lab.run("", &other).exits(3).says("other clients hold 4M").json()["error"]["code"], "busy");
    drop(holder);
    eventually("the child to end", || server.process.children().is_empty().then_some(()));
    lab.run("", &other).exits(0);
}

#[test]
fn a_pool_follows_its_kind_to_the_server_and_no_other() {
    let lab = Lab::new().under("model-mlu");
    for (flags, pool) in [("", Value::from("peerable")), ("--mem host", Value::Null)] {
        let server = lab.server("host=2", flags);
        let result = lab.run("", &server.client(&format!("{BRIEF} --mem mlu --pool peerable"))).exits(0).json();
        assert_eq!(result["remote"]["pool"], pool);
    }
}

#[test]
fn once_serves_one_run_and_reports_it() {
    let lab = Lab::new();
    let server = lab.server("host=2", "--once --out served.json");
    drop(std::net::TcpStream::connect(("127.0.0.1", server.port)).unwrap());
    let result = lab.run("", &server.client(BRIEF)).exits(0).json();
    let served = server.process.finish().exits(0).says("anyone on a private address").says("write bandwidth");
    let time = served.stderr.lines().find_map(|line| line.strip_suffix(" 127.0.0.1: done, 1 row"));
    assert!(time.is_some_and(|time| humantime::parse_rfc3339(time).is_ok()), "{}", served.stderr);
    assert_eq!(json_file(lab.path("served.json"))["results"], result["results"]);
}

#[test]
fn a_token_admits_only_its_holders_and_never_crosses_the_wire() {
    const SECRET: &str = "correct-horse-battery";
    let lab = Lab::new();
    let with = |token: &str, arguments: &str| {
        let mut command = lab.command("", arguments);
        command.env("RDMA_GPU_BENCH_TOKEN", token);
        command
    };
    let server = crate::support::Server::start(&mut with(SECRET, "server --listen 127.0.0.1 --port 0"));
    lab.run("", &server.client(BRIEF)).exits(3).says("a token is required");
    let refused = crate::support::run(&mut with("wrong", &server.client(BRIEF))).exits(3).says("wrong token").json();
    assert_eq!((&refused["error"]["code"], server.process.children().len()), (&Value::from("token"), 0));

    let relay = crate::support::relay::Relay::to(server.port);
    crate::support::run(&mut with(SECRET, &format!("client 127.0.0.1 --port {} {BRIEF}", relay.port))).exits(0);
    let heard = relay.finish().map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
    assert!(heard.contains("proof") && !heard.contains(SECRET) && !heard.contains(&hex::encode(SECRET)));
    assert!(!server.process.output().contains("anyone on a private address"));
    crate::support::run(&mut with("", "server --listen 127.0.0.1 --port 0")).exits(2).says("is empty");
}

#[test]
fn a_launched_server_admits_only_its_client_and_ends_with_it() {
    let lab = Lab::new();
    let (port, launch) = (free_port(), "--launch 'env PASSWORD=secret HOST={host} sh -c' --test bw --size 8");
    let client = |flags: &str| lab.command("nap=500", &format!("client localhost {launch} {flags}"));
    let result = run(&mut client("--iters 9 --format json")).exits(0).json();
    assert!(verified_rows(&result).len() == 1 && !result.to_string().contains("secret"), "{result}");
    assert_eq!(result["remote"]["identity"]["firmware"], "1.0.0");

    let mut running = Running::start(&mut client(&format!("--port {port} --duration 1h --rate 0.0001")));
    running.wait_for("path ");
    lab.run("", &format!("client localhost --port {port}")).exits(3).says("a token is required");
    running.signal(Signal::SIGKILL);
    eventually("the server to end", || std::net::TcpStream::connect(("127.0.0.1", port)).err());
    run(&mut client("--binary /absent")).exits(3).says("cannot start a server on localhost");
}

#[test]
fn without_a_token_a_caller_from_the_internet_is_told_how_to_set_one() {
    let script = r#"ip link set lo up && ip route add local 203.0.113.0/24 dev lo
        try() { "$0" client "$1" --transport tcp --test lat --size 8 --iters 1 2>&1 | tail -n 1; }
        serve() { "$0" server --once 2>&1 | { grep -qm1 listening; try "$1"; try "$2" >/dev/null; cat >/dev/null; }; }
        serve 203.0.113.9 127.0.0.1
        RDMA_GPU_BENCH_TOKEN=secret serve 203.0.113.9 127.0.0.1"#;
    let lab = Lab::new();
    let mut command = lab.program(None, "unshare", "--map-root-user --net bash -c");
    let ran = run(command.current_dir("/").args([script, BINARY])).exits(0);
    let [refused, admitted] = Vec::from_iter(ran.stdout.lines())[..] else { panic!("{}", ran.stdout) };
    assert!(
        refused.contains("203.0.113.9 is neither; set RDMA_GPU_BENCH_TOKEN") && admitted.starts_with("answer"),
        "{}",
        ran.stdout
    );
}
