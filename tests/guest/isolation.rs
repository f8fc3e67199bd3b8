//! No test depends on those before it.

use crate::guest;

#[test]
fn a_script_finds_nothing_of_the_one_before() {
    guest::run_on_devices(
        3,
        "set -e; serve; : </dev/tcp/127.0.0.1/18520; touch $TMPDIR/left; tc qdisc add dev wire1 root netem loss 100%",
    );
    let records = guest::run(
        "record files ls $TMPDIR
        record wire tc qdisc show dev wire1
        record devices ls /sys/class/infiniband
        record sockets ss -Hatn",
    );
    assert_eq!(records.output("sockets", 0), "");
    assert_eq!(records.output("files", 0), "");
    assert!(!records.output("wire", 0).contains("netem"));
    assert_eq!(records.output("devices", 0), "rxe0\nrxe1\n");
}
