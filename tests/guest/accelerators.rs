//! Buffers on modelled cards.

use crate::guest;
use crate::support::verified_rows;

#[test]
fn rocm_memory_with_a_large_bar_crosses_the_wire() {
    guest::build_model("model-rocm");
    let records = guest::run(
        "record rocm model-rocm rdma-gpu-bench loopback --mem rocm:0 --peer-mem rocm:1 --nic rxe0 --peer-nic rxe1 \
         --timeout 60s --op write,read,send --test bw,lat --size 8,70001 --iters 12 --format json",
    );
    let result = records.result("rocm", 0);
    assert_eq!([&result["local"]["memory"], &result["remote"]["memory"]], ["rocm:0", "rocm:1"]);
    assert_eq!([&result["local"]["nic"], &result["local"]["registration"]], ["rxe0", "peermem"]);
    let rows = verified_rows(&result);
    assert_eq!(rows.len(), 12);
    for row in rows {
        assert!(row["checked_bytes"].as_u64() >= row["size"].as_u64() && row["method"] != "poll", "{row}");
    }
}
