//! `accept` and `traffic`, with each of the guest's devices as a host.

use serde_json::Value;

use crate::guest;
use crate::support::number;

/// Each host sees one device: libibverbs leaves out those whose device file is hidden.
const LAUNCHER: &str = r#"echo 'mkdir -p /run/$1 && cp -a /dev/infiniband/uverbs${1#n} /run/$1
          mount --bind /run/$1 /dev/infiniband
          SYSFS_PATH=$PWD/sys exec sh -c "$2"' >launcher
    mkdir sys"#;
const LAUNCH: &str = "--launch 'unshare --mount sh launcher {host}' --timeout 60s";

/// The one finding of `accept` on so many hosts. `around` is put before the command.
fn only_finding(hosts: usize, around: &str, flags: &str) -> Value {
    let script = format!(
        "{LAUNCHER}
        {around} rdma-gpu-bench accept --hosts 'n[0-{}]' {LAUNCH} --test bw --size 16K --qps 1 --depth 8 --no-incast \
            --duration 300ms --expect-gbps 0.1 --warn-percent 0 --format json {flags}",
        hosts - 1
    );
    let findings = &guest::run_on_devices(hosts, &script).result("accept", 1)["findings"];
    assert_eq!(findings.as_array().unwrap().len(), 1, "{findings:#}");
    findings[0].clone()
}

#[test]
fn a_shaped_wire_is_found() {
    let shape = "tc qdisc add dev wire1 root netem rate 2mbit; record accept";
    let found = only_finding(3, shape, "--fail-percent 8 --no-discovery");
    assert_eq!(
        ["status", "host", "nic", "part"].map(|field| &found[field]),
        ["fail", "n1", "rxe1", "cable"],
        "{found:#}"
    );
    assert!(found["evidence"].as_str().unwrap().contains("when it receives"), "{found:#}");
}

#[test]
fn a_slow_link_between_routed_switches_is_named() {
    let shape =
        r#"record accept two-spines sh -c 'tc -n spine2 qdisc add dev leaf2 root netem rate 1mbit && exec "$@"' -"#;
    let found = only_finding(6, shape, "--fail-percent 4");
    assert_eq!((&found["host"], found["part"].as_str()), (&Value::Null, Some("fabric")), "{found:#}");
    let ends: Vec<_> = found["links"].as_array().unwrap().iter().flat_map(|link| link.as_array().unwrap()).collect();
    assert_eq!(ends.iter().map(|end| &end["address"]).collect::<Vec<_>>(), ["198.19.22.1", "198.19.22.2"], "{found:#}");
}

#[test]
fn an_incast_into_a_shaped_wire_shows_its_queue_and_resends_nothing() {
    let script = format!(
        "{LAUNCHER}
        tc qdisc add dev wire0 root netem rate 20mbit
        incast() {{ record $1 rdma-gpu-bench traffic incast --hosts 'n[0-2]' {LAUNCH} --no-discovery --format json ${{@:2}}; }}
        incast plain
        record counters rdma statistic show link rxe0/1
        incast probed --size 16K --probe"
    );
    let counters = || {
        let records = guest::run_on_devices(3, &script);
        let result = records.result("plain", 0);
        assert!(result["verified"] == true && number(&result, "/total_gbps") < 0.0206, "{result:#}");
        let probe = &records.result("probed", 0)["probe"];
        assert!(number(probe, "/loaded_us/p50") > 30_000.0, "{probe:#}");
        records.output("counters", 0)
    };
    // A guest that is held up can reorder packets by itself, so such a run is repeated.
    let mut runs = std::iter::repeat_with(counters).take(3).inspect(|counters| println!("{counters}"));
    assert!(
        runs.any(|counters| ["duplicate_request 0", "out_of_seq_request 0"].iter().all(|it| counters.contains(it)))
    );
}
