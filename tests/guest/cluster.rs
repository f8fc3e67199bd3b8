//! `accept`, with each of the guest's devices as a host.

use serde_json::Value;

use crate::guest;

/// The one finding of `accept` on so many hosts. `around` is put before the command.
fn only_finding(hosts: usize, around: &str, flags: &str) -> Value {
    // Each host sees one device: libibverbs leaves out those whose device file is hidden.
    let script = format!(
        r#"echo 'mkdir /run/$1 && cp -a /dev/infiniband/uverbs${{1#n}} /run/$1
              mount --bind /run/$1 /dev/infiniband
              SYSFS_PATH=$PWD/sys exec sh -c "$2"' >launcher
        mkdir sys
        {around} rdma-gpu-bench accept --hosts 'n[0-{}]' --launch 'unshare --mount sh launcher {{host}}' \
            --timeout 60s --test bw --size 16K --qps 1 --depth 8 --duration 300ms --expect-gbps 0.1 --warn-percent 0 \
            --format json {flags}"#,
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
