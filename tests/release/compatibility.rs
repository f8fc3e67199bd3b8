//! The files in tests/fixtures are as the first version with their kind wrote them. Add to them, and never change one.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::Value;

use crate::support::relay::{frame, read_frame};
use crate::support::{Lab, Running, in_project, json_file};

const MAGIC: &[u8; 8] = b"RDMAGPUB";
/// What the recorded client was run with, on `instant=1` at both ends.
const RECORDED: &str = "--test bw --op write,read --size 64 --iters 100 --qps 2 --verify off --format json";

/// `new` holds all of `old`, whose leaves it matches by `same`.
#[track_caller]
fn assert_holds(old: &Value, new: &Value, same: fn(&Value, &Value) -> bool, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, value) in old {
                assert_holds(
                    value,
                    new.get(key).unwrap_or_else(|| panic!("{path}/{key} is gone")),
                    same,
                    &format!("{path}/{key}"),
                );
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter().zip(new).for_each(|(old, new)| assert_holds(old, new, same, path));
        }
        _ => assert!(same(old, new), "{path}: {old} became {new}"),
    }
}

#[test]
fn a_saved_result_of_each_kind_opens_whole() {
    let lab = Lab::new();
    for kind in ["run", "devices", "doctor", "copy", "accept", "traffic", "check"] {
        let path = in_project(&format!("tests/fixtures/{kind}.json"));
        let ran = lab.run_without_nic(&format!("report {} --out again.json --out a.csv --out a.html", path.display()));
        assert!(matches!(ran.code, Some(0 | 1)) && !ran.stdout.is_empty(), "{kind}: {}", ran.stderr);
        assert_holds(&json_file(path), &json_file(lab.path("again.json")), Value::eq, kind);
    }
}

/// Says what `part` said in the recording, and expects what the other end said, with the same fields.
fn replay(mut socket: TcpStream, part: &str) {
    let recording = std::fs::read_to_string(in_project("tests/fixtures/control.jsonl")).unwrap();
    let mut heard_magic = None;
    socket.write_all(MAGIC).unwrap();
    for line in recording.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        if line["from"] == part {
            socket.write_all(&frame(&line["message"])).unwrap();
            continue;
        }
        heard_magic.get_or_insert_with(|| socket.read_exact(&mut [0; 8]).unwrap());
        let heard =
            std::iter::from_fn(|| read_frame(&socket)).find(|message| message != "heartbeat").expect("an answer");
        // A whole message that is a word must be that word. Inside one, values vary from run to run.
        let same =
            if heard.is_string() { Value::eq } else { |old: &Value, new: &Value| !old.is_object() || new.is_null() };
        assert_holds(&line["message"], &heard, same, "");
    }
}

#[test]
fn the_server_answers_a_recorded_client() {
    let lab = Lab::new();
    let server = lab.server("instant=1", "--once");
    replay(TcpStream::connect(("127.0.0.1", server.port)).unwrap(), "client");
    server.process.finish().exits(0).says("done, 2 rows");
}

#[test]
fn the_client_follows_a_recorded_server() {
    let (lab, listener) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let arguments = format!("client 127.0.0.1 --port {} {RECORDED}", listener.local_addr().unwrap().port());
    let client = Running::start(&mut lab.command("instant=1", &arguments));
    replay(listener.accept().unwrap().0, "server");
    assert_eq!(client.finish().exits(0).json()["results"][1]["messages"], 100);
}

#[test]
fn what_a_released_server_lacks_is_refused_by_name() {
    let lab = Lab::new();
    for (nic, flags, lacking) in [
        ("", "--ack-timeout 1s", "--ack-timeout"),
        ("", "--op fetch-add", "atomic operations"),
        ("", "--qp-type uc", "--qp-type uc"),
        ("", "--qp-type ud", "--qp-type ud"),
        ("", "--events", "--events"),
        ("", "--probe", "--probe"),
        ("", "--blocks 9", "--test transfer"),
        ("", "--rate 1 --bidir", "--rate with --bidir"),
        ("provider=mlx5", "--post direct", "--post direct"),
        ("provider=efa", "", "SRD, which EFA needs"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let arguments = format!("client 127.0.0.1 --port {} {flags}", listener.local_addr().unwrap().port());
        let client = Running::start(&mut lab.command(nic, &arguments));
        let mut socket = listener.accept().unwrap().0;
        let recording = std::fs::read_to_string(in_project("tests/fixtures/control.jsonl")).unwrap();
        let lines = recording.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        socket.write_all(MAGIC).unwrap();
        for greeting in lines.filter(|line| line["from"] == "server").take(2) {
            socket.write_all(&frame(&greeting["message"])).unwrap();
        }
        client.finish().exits(3).says(&format!("the server is version 0.1.0, which has no {lacking}"));
    }

    let server = lab.server("", "");
    let result = lab.run("", &server.client("--ack-timeout 1s --size 8 --iters 9 --format json")).exits(0).json();
    assert_eq!(result["results"][0]["settings"]["ack_timeout_us"], 1_073_741.824);
}
