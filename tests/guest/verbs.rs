//! The product at both ends.

use serde_json::{Value, json};

use crate::guest;
use crate::support::{number, verified_rows};

#[test]
fn every_operation_crosses_the_wire_and_faults_are_explained() {
    let records = guest::run(
        r#"serve
        across all --op write,read,send --test bw,lat,reg --size 8,5000,256K --iters 12
        across shapes --op write,read,send --size 300 --duration 20ms --bidir --threads 2 --span 64K --notify immediate
        across cm --op write,read,send --size 5000 --iters 12 --connect cm --tclass 106
        record doctor rdma-gpu-bench doctor --mem host --format json
        record memlock prlimit --memlock=1000000 setpriv --bounding-set=-ipc_lock rdma-gpu-bench loopback --size 1M
        tc qdisc add dev wire1 root netem loss 3%
        across lossy --test bw --size 64K --iters 40
        tc qdisc change dev wire1 root netem loss 100%
        across dead --test bw --size 64K"#,
    );
    let all = records.result("all", 0);
    let rows = all["results"].as_array().unwrap();
    assert!(rows.len() == 21 && rows[..18].iter().all(|row| row["verified"] == true), "{all}");
    assert_eq!((&all["local"]["gid_index"], &all["remote"]["gid"]), (&json!(1), &json!("198.18.0.2")));
    assert_eq!(all["local"]["emulated"], "software NIC");
    assert_eq!(verified_rows(&records.result("shapes", 0)).len(), 6);
    let cm = records.result("cm", 0);
    assert_eq!((verified_rows(&cm).len(), &cm["connect"], &cm["remote"]["nic"]), (6, &json!("cm"), &json!("rxe1")));
    assert_eq!(
        (&cm["results"][0]["settings"]["traffic_class"], &cm["results"][0]["settings"]["pkey"]),
        (&json!(106), &json!(0xffff))
    );

    let checks = records.result("doctor", 0);
    let status = |id: &str| {
        checks["checks"].as_array().unwrap().iter().find(|check| check["id"] == id).unwrap()["status"].clone()
    };
    assert_eq!(["verbs", "port", "gid", "mtu", "pcie-link"].map(status), ["ok", "ok", "ok", "ok", "unknown"]);
    assert!(records.output("memlock", 3).contains("ulimit -l unlimited"));

    let lossy = records.result("lossy", 0);
    for end in ["local", "remote"] {
        let rose = lossy[end]["counters"]["rose"].as_array().unwrap();
        assert!(rose.iter().any(|rise| rise["class"] == "retransmit" && number(rise, "/by") > 0.0), "{lossy}");
    }
    // No rate is expected of a software NIC, so nothing is blamed for its speed.
    assert_eq!((&all["summary"]["status"], &all["summary"]["reasons"]), (&json!("unknown"), &json!([])));
    assert_eq!(records.result("dead", 3)["error"]["code"], "completion");
    for log in [records.text("dead.err"), records.text("server.log")] {
        assert!(log.contains("transport retries exceeded") && log.contains("UDP port 4791"), "{log}");
    }
}

#[test]
fn a_slow_wire_that_loses_nothing_has_nothing_sent_again() {
    let records = guest::run(
        "serve
        tc qdisc add dev wire1 root netem rate 20mbit
        across default --test bw --size 64K,1M
        across deep --test bw --size 64K --depth 128",
    );
    for result in ["default", "deep"].map(|name| records.result(name, 0)) {
        // A busy machine can only lower a rate.
        assert!(verified_rows(&result).iter().all(|row| number(row, "/gbps") < 0.0205), "{result}");
        let mut rose =
            ["local", "remote"].into_iter().flat_map(|end| result[end]["counters"]["rose"].as_array().unwrap());
        assert!(rose.all(|rise| rise["class"] != "retransmit"), "{result}");
    }
}

#[test]
fn rdma_cm_keeps_the_administrators_traffic_class() {
    let records = guest::run(
        "mount -t configfs none /sys/kernel/config
        mkdir /sys/kernel/config/rdma_cm/rxe0
        echo 104 >/sys/kernel/config/rdma_cm/rxe0/ports/1/default_roce_tos
        rmdir /sys/kernel/config/rdma_cm/rxe0
        serve
        across direct --test lat --size 8 --iters 2
        across default --test lat --size 8 --iters 2 --connect cm
        across given --test lat --size 8 --iters 2 --connect cm --tclass 0",
    );
    let class = |name| number(&records.result(name, 0), "/results/0/settings/traffic_class");
    assert_eq!(["direct", "default", "given"].map(class), [0.0, 104.0, 0.0]);
}

#[test]
fn the_default_run_fits_a_slow_wire() {
    let records = guest::run(
        "serve
        tc qdisc add dev wire1 root netem rate 20mbit
        # One message of 8M takes over 3 s, and on a busy machine much longer.
        across default --timeout 40s",
    );
    let default = records.result("default", 0);
    let rows = verified_rows(&default);
    // What the default run sends must fit a minute of this wire, with room for its warm-up.
    let sent = |row: &Value| number(row, "/size") * row["messages"].as_f64().unwrap_or_else(|| number(row, "/samples"));
    assert!(rows.len() == 14 && rows.iter().map(sent).sum::<f64>() * 8.0 / 20e6 < 25.0, "{default}");
}

#[test]
fn unreliable_types_atomics_and_events_cross_the_wire() {
    let records = guest::run(
        "serve
        across atomics --op fetch-add,compare-swap --iters 100
        across events --op write,read,send --size 5000 --iters 12 --events
        across uc --qp-type uc --op write,send --size 5000 --iters 12
        across ud --qp-type ud --size 1000 --iters 12
        tc qdisc add dev wire1 root netem loss 10%
        across lossy-uc --qp-type uc --test bw --size 1000 --iters 200 --depth 8
        across lossy-ud --qp-type ud --size 1000 --iters 200 --depth 8",
    );
    for (name, count) in [("atomics", 4), ("events", 6), ("uc", 4), ("ud", 2)] {
        let result = records.result(name, 0);
        assert_eq!(verified_rows(&result).len(), count);
        assert!(number(&result, "/results/0/cpu_percent") > 0.0, "{result}");
    }
    for row in ["lossy-uc", "lossy-ud"].iter().flat_map(|name| verified_rows(&records.result(name, 0)).to_vec()) {
        assert!(row["loss"]["sent"] == 200 && (1.0..100.0).contains(&number(&row, "/loss/lost")), "{row}");
    }
}

#[test]
fn a_probe_shows_the_queue_of_a_full_wire_and_none_under_a_light_load() {
    let records = guest::run(
        "serve
        tc qdisc add dev wire1 root netem rate 20mbit
        across full --probe --size 16K
        across light --probe --size 4K --rate 0.002",
    );
    let [full, light] =
        ["full", "light"].map(|name| number(&verified_rows(&records.result(name, 0))[0], "/probe/loaded_us/p50"));
    // What is kept in flight takes 50 ms to send.
    assert!(full > 20_000.0 && light < full / 2.0, "{full} and {light}");
}
