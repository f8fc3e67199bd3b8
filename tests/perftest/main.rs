//! Perftest mode, on the model NIC. tests/guest has it against Debian's perftest over real verbs.

mod consumers;
mod handshake;
mod programs;
mod slow;
#[path = "../support/mod.rs"]
mod support;

use support::{BINARY, Lab, Ran, Running, eventually, free_port};

/// `command` is a program and its flags. It is the product's unless it starts with `stock `.
fn start(lab: &Lab, nic: &str, command: &str) -> Running {
    match command.strip_prefix("stock ") {
        Some(command) => Running::start(&mut lab.program(Some(nic), "env", &format!("{command} -F"))),
        None => Running::start(&mut lab.program(Some(nic), BINARY, &format!("perftest {command}"))),
    }
}

fn server(lab: &Lab, nic: &str, command: &str) -> (Running, u16) {
    let port = free_port();
    let server = start(lab, nic, &format!("{command} -p {port}"));
    let listens = |table| {
        let table = std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
        table.lines().any(|line| line.contains(&format!(":{port:04X} 0000")) && line.contains(" 0A "))
    };
    eventually("the server to listen", || {
        (listens("tcp") || listens("tcp6") || server.output().contains("error")).then_some(())
    });
    (server, port)
}

/// The server's and the client's end.
fn pair(lab: &Lab, nic: &str, server_command: &str, client_command: &str) -> (Ran, Ran) {
    let (server, port) = server(lab, &format!("{nic} host=2"), server_command);
    let client = start(lab, nic, &format!("{client_command} -p {port} 127.0.0.1")).finish();
    (server.finish(), client)
}

/// The product at both ends, both of which succeed.
#[track_caller]
fn both(lab: &Lab, nic: &str, command: &str) -> (Ran, Ran) {
    let (server, client) = pair(lab, nic, command, command);
    let client = client.exits(0);
    (server.exits(0), client)
}

/// The lines that hold nothing but numbers.
fn rows(ran: &Ran) -> Vec<Vec<f64>> {
    let row = |line: &str| line.split_whitespace().map(|field| field.parse().ok()).collect::<Option<Vec<f64>>>();
    ran.stdout.lines().filter_map(row).filter(|row| !row.is_empty()).collect()
}
