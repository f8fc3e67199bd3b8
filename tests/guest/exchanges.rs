//! The recorded exchange of release 0.1.0 that needs real verbs. tests/release has the others.

use crate::guest;
use crate::support::exchange::Recording;

#[test]
fn connecting_through_rdma_cm() {
    // The first address is the link-local one, which follows from a random MAC address.
    let random = ["/open/offer/ports/0/addresses/0/gid", "/open/offer/ports/0/addresses/0/ip"];
    let recording = Recording::open("rdma-cm").masking(&random);
    // The direct run resolves the neighbours, which the recorded one found resolved.
    let records = guest::run(&format!(
        "record direct rdma-gpu-bench loopback --nic rxe0 --peer-nic rxe1 --test lat --size 8 --iters 2
        serve --once
        socat -r from-client -R from-server TCP-LISTEN:19000,bind=127.0.0.1,nodelay TCP:127.0.0.1:18520,nodelay &
        await_port 19000
        record client rdma-gpu-bench client 127.0.0.1 --port 19000 {}
        wait $!",
        recording.flags
    ));
    records.output("direct", 0);
    records.output("client", 0);
    recording.assert_repeated_by(["from-client", "from-server"].map(|file| records.bytes(file)));
}
