//! The .deb and the tarball, unpacked in an empty folder.

use crate::support::{BINARY, Lab, in_project, run};

#[test]
fn each_package_holds_a_binary_that_needs_only_the_c_runtime() {
    let lab = Lab::new();
    run(&mut lab.program(None, in_project("scripts/package").to_str().unwrap(), &format!("out {BINARY}"))).exits(0);
    let shell = |script: &str| run(lab.program(Some(""), "sh", "-ec").arg(script));
    shell(
        "dpkg-deb -x out/*.deb deb; mkdir tar; tar -C tar --strip-components=1 -xf out/*.tar.gz; diff -r deb/usr tar",
    )
    .exits(0);
    shell("tar/bin/rdma-gpu-bench loopback --size 8 --iters 9").exits(0).says("16 intact");
    let needed = shell("objdump -p tar/bin/rdma-gpu-bench | awk '/NEEDED/ { print $2 }'").exits(0).stdout;
    assert!(
        needed.lines().all(|name| ["libc.", "libm.", "libgcc_s.", "ld-linux"].iter().any(|own| name.starts_with(own))),
        "{needed}"
    );
    shell("zcat tar/share/man/man1/rdma-gpu-bench.1.gz").exits(0).says(".SH CLIENT").says("peer\\-mem");
    shell("bash -c '. tar/share/bash-completion/completions/rdma-gpu-bench; complete -p rdma-gpu-bench'").exits(0);

    shell("tar/share/rdma-gpu-bench/compare-with-perftest").exits(2).says("compare-with-perftest PEER");

    // No script enables the unit, and with the unit's own environment the server does not start.
    assert_eq!(shell("dpkg-deb --ctrl-tarfile out/*.deb | tar -t").exits(0).stdout, "./\n./control\n");
    let unit = "$(sed -n 's/^Environment=//p' tar/lib/systemd/system/rdma-gpu-bench.service)";
    shell(&format!("env {unit} tar/bin/rdma-gpu-bench server --listen 127.0.0.1 --port 0"))
        .exits(2)
        .says("TOKEN is empty");
}

#[test]
fn a_binary_that_needs_a_newer_glibc_than_the_limit_is_not_packaged() {
    let lab = Lab::new();
    let package = in_project("scripts/package");
    run(&mut lab.program(None, package.to_str().unwrap(), &format!("out {BINARY} 2.9"))).exits(1).says("limit is 2.9");
    assert!(!lab.path("out").exists());
}

/// The C shim of rdma-mummy-sys is under GPL-2.0. It defines libibverbs' and librdmacm's own names.
#[test]
fn no_symbol_of_the_gpl_shim_is_in_the_binary() {
    let symbols =
        run(&mut Lab::new().program(None, "nm", &format!("--defined-only --just-symbols {BINARY}"))).exits(0).stdout;
    assert!(symbols.lines().any(|name| name == "main"), "the binary is stripped, so this proves nothing");
    let prefixes = ["ibv_", "_ibv_", "__ibv_", "rdma_", "FUNC_ibv", "FUNC_rdma"];
    let of_the_shim = symbols.lines().filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)));
    assert_eq!(Vec::from_iter(of_the_shim), [""; 0]);
}
