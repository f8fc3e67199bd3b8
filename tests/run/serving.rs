//! A server that stays up.

use serde_json::Value;

use crate::support::{Lab, Running, eventually, json_file, verified_rows};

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
    let served = server.process.finish().exits(0).says("anyone who reaches this port").says("write bandwidth");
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
    assert!(!server.process.output().contains("anyone who reaches"));
    crate::support::run(&mut with("", "server --listen 127.0.0.1 --port 0")).exits(2).says("is empty");
}
