//! `accept`, with each of the guest's devices as a host.

use crate::guest;

#[test]
fn a_shaped_wire_is_found() {
    // Each host sees one device: libibverbs leaves out those whose device file is hidden.
    let records = guest::run_on_devices(
        3,
        r#"echo 'mkdir /run/$1 && cp -a /dev/infiniband/uverbs${1#n} /run/$1
              mount --bind /run/$1 /dev/infiniband
              SYSFS_PATH=$PWD/sys exec sh -c "$2"' >launcher
        mkdir sys
        tc qdisc add dev wire1 root netem rate 2mbit
        record accept rdma-gpu-bench accept --hosts 'n[0-2]' --launch 'unshare --mount sh launcher {host}' \
            --timeout 60s --test bw --size 16K --qps 1 --depth 8 --duration 300ms --expect-gbps 0.1 --fail-percent 8 \
            --warn-percent 0 --format json"#,
    );
    let findings = &records.result("accept", 1)["findings"];
    assert_eq!(findings.as_array().unwrap().len(), 1, "{findings:#}");
    let found = ["status", "host", "nic", "part"].map(|field| &findings[0][field]);
    assert_eq!(found, ["fail", "n1", "rxe1", "cable"], "{findings:#}");
    assert!(findings[0]["evidence"].as_str().unwrap().contains("when it receives"), "{findings:#}");
}
