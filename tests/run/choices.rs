//! What is chosen for the user, and how it is overridden.

use serde_json::{Value, json};

use crate::support::{BINARY, Lab, Server, number, run, verified_rows};

const BRIEF: &str = "--size 64 --iters 5 --format json";

fn between(server_nic: &str, server_flags: &str, client_nic: &str, client_flags: &str) -> Value {
    let lab = Lab::new();
    let server = lab.server(&format!("host=2 {server_nic}"), server_flags);
    lab.run(client_nic, &server.client(&format!("{BRIEF} {client_flags}"))).exits(0).json()
}

#[test]
fn each_end_finds_its_roce_v2_gid_past_the_holes() {
    let result = between("roce=1 gid_shift=7", "", "roce=1 gid_shift=2", "");
    assert_eq!((&result["local"]["gid_index"], &result["remote"]["gid_index"]), (&json!(5), &json!(10)));
    assert_eq!(between("roce=1 gid_shift=7", "", "roce=1", "--gid-index 3")["remote"]["gid_index"], 10);
}

#[test]
fn infiniband_goes_by_lid_unless_either_end_names_a_gid() {
    assert_eq!(between("", "", "", "")["local"]["gid_index"], Value::Null);
    assert_eq!(between("", "", "", "--tclass 96")["local"]["gid_index"], 0);
    let result = between("", "", "", "--peer-gid-index 0");
    assert_eq!((&result["local"]["gid_index"], &result["remote"]["gid_index"]), (&json!(0), &json!(0)));
}

#[test]
fn another_infiniband_subnet_is_warned_of() {
    let warns = |server_nic| between(server_nic, "", "", "")["warnings"].to_string().contains("use --connect cm");
    assert_eq!(["subnet=1", ""].map(warns), [true, false]);
}

#[test]
fn an_ack_timeout_is_rounded_up_to_one_that_a_queue_pair_can_have() {
    assert_eq!(between("", "", "", "--ack-timeout 1s")["results"][0]["settings"]["ack_timeout_us"], 1_073_741.824);
}

#[test]
fn ports_that_are_down_slow_or_of_another_kind_are_passed_over() {
    let result = between("nics=3 0.roce=1 1.gbps=40", "", "nics=3 0.down=1 2.gbps=100", "");
    assert_eq!((&result["local"]["nic"], &result["remote"]["nic"]), (&json!("model_1"), &json!("model_2")));
}

#[test]
fn the_servers_nic_is_a_default_that_the_client_can_override() {
    assert_eq!(between("nics=3", "--nic model_1", "", "")["remote"]["nic"], "model_1");
    assert_eq!(between("nics=3", "--nic model_1", "", "--peer-nic model_2:1")["remote"]["nic"], "model_2");
    let result = Lab::new().run("nics=2 1.gbps=40", &format!("loopback --nic model_1 {BRIEF}")).exits(0).json();
    assert_eq!(result["remote"]["nic"], "model_1");
}

#[test]
fn the_inline_limit_is_found_by_stepping_down_and_a_read_has_none() {
    let result = between("max_inline=0", "", "max_inline=100", "--test lat --op write,read");
    let setting = |row: usize, name: &str| &result["results"][row]["settings"][name];
    assert_eq!(
        (setting(0, "inline"), setting(1, "inline"), setting(1, "reads_in_flight")),
        (&json!(96), &json!(0), &json!(16))
    );
    assert_eq!((setting(0, "relaxed_ordering"), setting(1, "relaxed_ordering")), (&json!(false), &json!(true)));
}

#[test]
fn what_a_provider_grants_in_place_of_the_request_is_used_and_reported() {
    let settings = |server: &str, client: &str| {
        let result = between(server, "", client, "--op write,send");
        verified_rows(&result).iter().map(|row| row["settings"].clone()).collect::<Vec<_>>()
    };
    let inline = |nic: &str| settings(nic, nic).iter().map(|row| number(row, "/inline")).collect::<Vec<_>>();
    assert_eq!(inline(""), [0.0, 0.0, 220.0, 236.0]);
    assert_eq!(inline("max_inline=32 trims_inline=1 max_message=0"), [0.0, 0.0, 32.0, 32.0]);
    for (server, client, is_relaxed) in [("", "", true), ("relaxed=0", "", false), ("", "relaxed=0", false)] {
        assert_eq!(settings(server, client)[0]["relaxed_ordering"], is_relaxed);
    }
}

#[test]
fn the_partition_is_the_first_that_both_ends_can_talk_in() {
    let partition = |server: &str, client: &str| {
        let result = between(server, "", client, "");
        assert!(!result["warnings"].to_string().contains("limited"), "{result}");
        ["/results/0/settings/pkey", "/local/pkey_index", "/remote/pkey_index"].map(|at| number(&result, at) as u16)
    };
    assert_eq!(partition("tenant=18", "tenant=18"), [0x8012, 1, 1]);
    assert_eq!(partition("", "tenant=18"), [0x7fff, 0, 0]);
    let apart = Lab::new().run("nics=2 0.tenant=17 1.tenant=18", "loopback --nic model_0 --peer-nic model_1");
    apart.exits(3).says("model_0:1 is a limited member of partition 0x7fff").says("one is a full member");
}

#[test]
fn what_was_asked_for_is_in_force() {
    let flags = "--test bw --qps 6 --threads 2 --depth 50 --batch 5 --signal-every 10 --inline 64 --span 6K \
                 --no-relaxed-ordering --mtu 1024 --sl 3 --tclass 106 --pkey-index 0 --min-dip 50ms";
    let result = between("", "", "", flags);
    let expected = json!({"qp_type": "rc", "post": "verbs", "events": false, "qps": 6, "threads": 2, "depth": 50, "batch": 5, "signal_every": 10, "inline": 64, "span": 6144,
        "reads_in_flight": null, "bidir": false, "relaxed_ordering": false, "ack_timeout_us": 268_435.456, "verify": "end",
        "retry_count": 6, "traffic_class": 106, "service_level": 3, "pkey": 0xffff, "min_dip_seconds": 0.05});
    assert_eq!((&result["results"][0]["settings"], &result["mtu"]), (&expected, &json!(1024)));
}

#[test]
fn two_ends_on_one_machine_take_different_cpus_inside_the_allowed_set() {
    let lab = Lab::new();
    for result in [between("", "", "", ""), lab.run("", &format!("loopback {BRIEF}")).exits(0).json()] {
        assert_ne!(number(&result, "/local/cpus/0"), number(&result, "/remote/cpus/0"));
    }
    let cpu = number(&between("", "", "", ""), "/local/cpus/0");
    assert_ne!(number(&between("", "", "", &format!("--peer-cpu {cpu}")), "/local/cpus/0"), cpu);
    let confined = run(&mut lab.program(Some(""), "taskset", &format!("-c {cpu} {BINARY} loopback --test bw {BRIEF}")))
        .exits(0)
        .json();
    assert_eq!((number(&confined, "/local/cpus/0"), number(&confined, "/remote/cpus/0")), (cpu, cpu));
    assert!(confined["warnings"][0].as_str().unwrap().contains("both ends run on CPU"));
    lab.run("", "loopback --cpu 1023").exits(3).says("CPU 1023 is not among");
}

#[test]
fn names_ipv4_and_ipv6_all_reach_a_server() {
    let lab = Lab::new();
    for (listen, host) in [("127.0.0.1", ""), ("localhost", "localhost"), ("::1", "::1"), ("[::1]", "[::1]")] {
        let server = Server::start(&mut lab.command("", &format!("server --port 0 --listen {listen}")));
        for transport in ["verbs", "tcp"] {
            let client = format!("client {host} --port {} --transport {transport} {BRIEF}", server.port);
            verified_rows(&lab.run("", &client).exits(0).json());
        }
    }
}

#[test]
fn flow_labels_are_dealt_to_the_queue_pairs_and_need_roce() {
    let (lab, row) = (Lab::new(), "loopback --test bw --size 64K --iters 50 --format json");
    let result = lab.run("roce=1", &format!("{row} --qps 4 --flow-label 7,20..22")).exits(0).json();
    assert_eq!(result["results"][0]["settings"]["flow_labels"], serde_json::json!([7, 20, 21, 22]));
    lab.run("roce=1", &format!("{row} --qps 1 --flow-label 7,8")).exits(2).says("give --qps 2");
    lab.run("", &format!("{row} --flow-label 7")).exits(3).says("only on RoCE v2");
}
