//! Both ends of a run speak one version of the protocol. Any other is refused at the greeting, with both releases named.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use base::RELEASE;
use engine::protocol::greeting::PROTOCOL;
use serde_json::json;

use crate::support::relay::{MAGIC, hello, read_frame};
use crate::support::{Lab, Running, verified_rows};

/// An older release and a newer one.
const OTHERS: [(&str, u32); 2] = [("0.2.0", 1), ("9.0.0", PROTOCOL + 1)];

fn refusal(peer: &str, release: &str, protocol: u32) -> String {
    format!(
        "the {peer}'s release {release} speaks protocol {protocol}, and this is release {RELEASE} with protocol \
         {PROTOCOL}; install one release on both hosts"
    )
}

/// The program sends the hello from which any release can name it, and nothing more.
#[track_caller]
fn assert_only_greets(mut socket: TcpStream) {
    let mut magic = [0; MAGIC.len()];
    socket.read_exact(&mut magic).unwrap();
    let hello = json!({"versions": [PROTOCOL, PROTOCOL], "tool": RELEASE, "capabilities": [], "challenge": null});
    assert_eq!((&magic, Vec::from_iter(std::iter::from_fn(|| read_frame(&socket)))), (MAGIC, vec![hello]));
}

#[test]
fn a_server_refuses_a_client_of_another_protocol_and_serves_the_next() {
    let lab = Lab::new();
    for (release, protocol) in OTHERS {
        let mut server = lab.server("host=2", "--once");
        let mut socket = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
        socket.write_all(&hello(protocol, release)).unwrap();
        assert_only_greets(socket);
        server.process.wait_for(&refusal("client", release, protocol));
        verified_rows(&lab.run("", &server.client("--size 8 --iters 3 --format json")).exits(0).json());
    }
}

#[test]
fn a_client_refuses_a_server_of_another_protocol() {
    let lab = Lab::new();
    for (release, protocol) in OTHERS {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let arguments = format!("client 127.0.0.1 --port {} --format json", listener.local_addr().unwrap().port());
        let client = Running::start(&mut lab.command("", &arguments));
        let mut socket = listener.accept().unwrap().0;
        socket.write_all(&hello(protocol, release)).unwrap();
        assert_only_greets(socket);
        let error = json!({"code": "protocol", "message": refusal("server", release, protocol)});
        assert_eq!(client.finish().exits(3).json()["error"], error);
    }
}
