//! Requests that cannot be met.

use std::net::TcpListener;

use crate::still_serves;
use crate::support::Lab;

#[test]
fn wrong_usage_is_named_and_exits_2() {
    let cases = [
        ("--size 0", "at least 1 byte"),
        ("--size 1X", "is no size"),
        ("--size 4G", "--size 4294967296 is out of range"),
        ("--qps 0", "--qps 0 is out of range"),
        ("--qps 1025", "1 to 1024"),
        ("--threads 0", "--threads 0 is out of range"),
        ("--threads 4294967295", "out of range"),
        ("--threads 3 --qps 2", "raise --qps"),
        ("--depth 0", "--depth 0 is out of range"),
        ("--batch 129", "--batch 129 is out of range"),
        ("--batch 0 --signal-every 0", "--batch 0 is out of range"),
        ("--batch 100 --signal-every 99", "use --depth 198"),
        ("--iters 0", "--iters 0 is out of range"),
        ("--iters 5 --duration 1s", "cannot be used with"),
        ("--duration 5", "give a number and its unit"),
        ("--timeout 1ms", "--timeout is out of range"),
        ("--span 1M --size 1M", "raise it to 4M"),
        ("--min-dip 10us", "--min-dip is out of range"),
        ("--test lat --min-dip 1s", "--min-dip covers no row"),
        ("--mtu 1500", "--mtu is one of"),
        ("--sl 16", "0 to 15"),
        ("--test lat --min-gbps 1", "--min-gbps covers no row"),
        ("--test bw --max-latency 1us", "--max-latency covers no row"),
        ("--min-gbps NaN", "is no rate"),
        ("--test lat --bidir", "--bidir covers no row"),
        ("--op read --inline 8", "only a write or a send is ever inline"),
        ("--transport tcp --mtu 1024", "--mtu has no meaning"),
        ("--connect cm --sl 1", "--sl is rdma_cm's to choose"),
        ("--register dmabuf", "concerns device memory"),
        ("--mem gpu", "is no kind of memory"),
    ];
    let lab = Lab::new();
    for (flags, message) in cases {
        lab.run("", &format!("loopback {flags}")).exits(2).says(message);
    }
}

#[test]
fn what_the_hardware_lacks_is_named_and_exits_3() {
    let cases = [
        ("nics=0", "", "no-device", "finds no RDMA device"),
        ("", "--nic mlx5_9", "no-device", "no RDMA device mlx5_9; choose among model_0"),
        ("", "--peer-nic model_0:2", "no-device", "on the server: model_0 has no port 2"),
        ("down=1", "", "port-down", "model_0:1 is down; check the cable"),
        ("nics=2 1.down=1", "--nic model_1", "port-down", "model_1:1 is down"),
        ("nics=2 1.roce=1", "--nic model_0 --peer-nic model_1", "no-path", "no ports of one link layer"),
        ("roce=1 gid_shift=4", "--gid-index 1", "no-path", "no GID at index 1"),
        ("", "--pkey-index 5", "no-path", "no partition key at --pkey-index 5"),
        ("", "--size 1025M", "unsupported", "past the limit of 1G"),
        ("", "--depth 9000", "unsupported", "more than the 8192 requests"),
        ("", "--depth 8000 --qps 9 --size 8", "unsupported", "raise --threads"),
        ("max_inline=64", "--inline 100", "unsupported", "does not grant --inline 100; it does grant 64"),
        ("max_inline=828", "--inline 829", "unsupported", "it does grant 828"),
        ("max_inline=32 trims_inline=1", "--inline 64", "unsupported", "it does grant 32"),
        ("max_depth=500", "--depth 600", "unsupported", "does not grant --depth 600; it does grant 500"),
        ("nics=2 0.tenant=17 1.tenant=18", "--nic model_0 --peer-nic model_1 --pkey-index 1", "no-path", "0x0011"),
        ("", "--hugepages --size 8 --span 900G", "memory", "hugepages-2048kB/nr_hugepages"),
    ];
    let lab = Lab::new();
    for (nic, flags, code, message) in cases {
        let result = lab.run(nic, &format!("loopback --format json {flags}")).exits(3).says(message).json();
        assert_eq!(
            (result["error"]["code"].as_str(), result["results"].as_array().map(Vec::len)),
            (Some(code), Some(0)),
            "{flags}"
        );
    }
}

#[test]
fn a_nic_whose_library_copies_receives_takes_no_sends_into_device_memory() {
    let lab = Lab::new().under("model-mlu");
    let huawei = format!("vendor={}", 0x19e5);
    lab.run(&huawei, "loopback --mem mlu --op send --size 8 --iters 3").exits(3).says("crashes on device memory");
    lab.run(&huawei, "loopback --mem mlu --op write,read --size 8 --iters 3").exits(0);
    lab.run(&huawei, "loopback --op send --size 8 --iters 3").exits(0);
}

#[test]
fn a_server_says_that_its_memory_cannot_be_registered_before_any_client_comes() {
    let lab = Lab::new().under("model-cuda").with("MODEL_CUDA_RDMA", "0");
    let server = lab.server("host=2 peermem=0 dmabuf=0", "--mem cuda");
    assert!(server.process.output().contains("no GPUDirect RDMA"), "{}", server.process.output());
    lab.run("", &server.client("--peer-mem host --size 8 --iters 3")).exits(0);
    let port = crate::support::free_port();
    let stand_in = format!("perftest ib_write_bw --use_cuda=0 -p {port}");
    assert!(lab.run("peermem=0 dmabuf=0", &stand_in).exits(3).says("no GPUDirect RDMA").stdout.is_empty());

    let sound = Lab::new().under("model-cuda");
    assert!(!sound.server("", "--mem cuda").process.output().contains("--mem"));
}

#[test]
fn a_gibibyte_just_works() {
    let result = Lab::new().run("", "loopback --test bw --size 1G --qps 1 --iters 1 --format json").exits(0).json();
    assert_eq!(crate::support::verified_rows(&result)[0]["checked_bytes"], 1 << 30);
}

#[test]
fn without_libibverbs_only_rdma_is_lost() {
    let lab = Lab::new();
    std::fs::write(lab.path("libibverbs.so.1"), "").unwrap();
    let folder = lab.path("");
    let lab = lab.with("LD_LIBRARY_PATH", folder.to_str().unwrap());
    lab.run_without_nic("loopback").exits(3).says("cannot load libibverbs").says("install libibverbs1");
    lab.run_without_nic("loopback --transport tcp --size 8 --iters 5").exits(0).says("TCP baseline, not RDMA");
    lab.run_without_nic("devices").exits(0).says("cannot load libibverbs");
}

#[test]
fn a_port_in_use_and_a_port_with_no_server_are_told_apart() {
    let (lab, holder) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = holder.local_addr().unwrap().port();
    lab.run("", &format!("server --listen 127.0.0.1 --port {port}")).exits(3).says("is in use");
    lab.run("", &format!("client 127.0.0.1 --port {port} --timeout 200ms"))
        .exits(3)
        .says("did not answer within 200ms");
    drop(holder);
    lab.run("", &format!("client 127.0.0.1 --port {port}")).exits(3).says("start the server there");
}

#[test]
fn the_servers_refusal_reaches_the_client_and_its_own_log() {
    let lab = Lab::new();
    let mut server = lab.server("nics=2 1.down=1", "");
    lab.run("", &server.client("--peer-nic model_1")).exits(3).says("on the server: no port is active");
    server.process.wait_for("error: no port is active");
    still_serves(&lab, &server);
}
