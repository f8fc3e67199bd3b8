//! Each planted fault gives its own finding, and no other.

use crate::support::{BINARY, run};
use crate::tree::{ACS_CONTROL, DEVICE_CONTROL, NVIDIA, Tree, checks};

type Plant = fn(&Tree);

#[test]
fn a_healthy_tree_has_no_finding() {
    let tree = Tree::healthy();
    tree.roce("model_1", "eth1", "10.0.1.1");
    assert_eq!(tree.findings(), [""; 0]);
    let checks = tree.checks();
    for id in ["port", "pcie-link", "acs", "iommu", "max-read-request", "bar", "gid", "mtu", "arp", "pairing"] {
        assert!(checks.iter().any(|check| check.starts_with(&format!("ok {id} "))), "{id}: {checks:?}");
    }
}

#[test]
fn each_fault_is_found_with_its_subject() {
    let faults: [(Plant, &str); 22] = [
        (|tree| tree.port("model_0", "rate", "200 Gb/sec (2X NDR)"), "warn port model_0:1"),
        (|tree| tree.port("model_0", "pkeys/0", "0x8000"), "warn port model_0:1"),
        (|tree| tree.port("model_0", "counters/symbol_error", "17"), "warn link-errors model_0:1"),
        (|tree| tree.port("model_1", "hw_counters/packet_seq_err", "3"), "warn packet-loss model_1:1"),
        (|tree| drop(tree.function("10:02.0/19:00.0", 0, ("0x020700", "0x15b3"))), "warn driver 19:00.0"),
        (|tree| tree.set("16:00.0", "current_link_width", "8"), "fail pcie-link 16:00.0"),
        (|tree| tree.set("16:00.0", "current_link_speed", "16.0 GT/s PCIe"), "fail pcie-link 16:00.0"),
        (|tree| tree.set("81:00.0", "current_link_speed", "8.0 GT/s PCIe"), "fail pcie-link 81:00.0"),
        (|tree| tree.set("13:00.0", "current_link_width", "4"), "fail pcie-link 13:00.0"),
        (|tree| tree.set("13:00.0", "current_link_speed", "16.0 GT/s PCIe"), "warn pcie-link 13:00.0"),
        (|tree| tree.set("10:01.0", "current_link_width", "8"), "fail pcie-link 10:01.0"),
        (
            |tree| {
                [("12:01.0", "max"), ("12:01.0", "current"), ("16:00.0", "current")]
                    .iter()
                    .for_each(|(at, which)| tree.set(at, &format!("{which}_link_width"), "8"))
            },
            "warn pcie-link 16:00.0",
        ),
        (
            |tree| tree.set("11:00.0", "aer_dev_correctable", "BadTLP 900\nTOTAL_ERR_COR 900"),
            "warn pcie-errors 11:00.0",
        ),
        (|tree| tree.poke("12:01.0", ACS_CONTROL, 0x1d), "fail acs 12:01.0"),
        (|tree| tree.poke("84:00.0", ACS_CONTROL, 0x20), "fail acs 84:00.0"),
        (|tree| tree.poke("80:01.0", ACS_CONTROL, 0x0c), "warn acs 80:01.0"),
        (|tree| tree.set("85:00.0", "iommu_group/type", "DMA-FQ"), "warn iommu 85:00.0"),
        (|tree| tree.poke("86:00.0", DEVICE_CONTROL, 0x0050), "warn max-read-request 86:00.0"),
        (|tree| tree.poke("86:00.0", DEVICE_CONTROL, 0x5010), "warn max-payload 86:00.0"),
        (|tree| tree.poke("86:00.0", DEVICE_CONTROL, 0x5040), "warn relaxed-ordering 86:00.0"),
        (|tree| tree.set("15:00.0", "resource", "0x00000000e0000000 0x00000000efffffff 0x14220c"), "warn bar 15:00.0"),
        (|tree| tree.write("devices/system/cpu/cpu0/cpufreq/scaling_governor", "powersave"), "warn governor host"),
    ];
    for (plant, finding) in faults {
        let tree = Tree::healthy();
        plant(&tree);
        assert_eq!(tree.findings(), [finding]);
    }
}

#[test]
fn a_port_that_is_not_active_fails_and_costs_its_gpu_its_nic() {
    for state in ["1: DOWN", "2: INIT"] {
        let tree = Tree::healthy();
        tree.port("model_0", "state", state);
        assert_eq!(tree.findings(), ["fail port model_0:1", "warn pairing 15:00.0"]);
        let other = checks(&tree.0.run_without_nic("doctor --mem host --nic model_1 --format json"));
        assert!(!other.iter().any(|check| check.contains("model_0")), "{other:?}");
    }
}

#[test]
fn roce_faults_are_found() {
    let faults: [(Plant, &str); 5] = [
        (|tree| tree.port("model_1", "gids/3", "::"), "warn gid model_1:1"),
        (
            |tree| {
                ["1", "3"].iter().for_each(|at| tree.port("model_1", &format!("gid_attrs/types/{at}"), "IB/RoCE v1"))
            },
            "fail gid model_1:1",
        ),
        (
            |tree| ["1", "3"].iter().for_each(|at| tree.port("model_1", &format!("gids/{at}"), "::")),
            "fail gid model_1:1",
        ),
        (|tree| tree.write("class/net/eth1/mtu", "1500"), "warn mtu model_1:1"),
        (
            |tree| tree.write("class/infiniband/model_1/tc/1/traffic_class", "Global tclass=106"),
            "warn traffic-class model_1:1",
        ),
    ];
    for (plant, finding) in faults {
        let tree = Tree::healthy();
        tree.roce("model_1", "eth1", "10.0.1.1");
        plant(&tree);
        assert_eq!(tree.findings(), [finding]);
    }
}

#[test]
fn what_is_normal_is_no_finding() {
    let normal: [Plant; 4] = [
        |tree| ["15:00.0", "13:00.0"].iter().for_each(|at| tree.set(at, "current_link_speed", "2.5 GT/s PCIe")),
        |tree| {
            tree.write("class/dmi/id/sys_vendor", "QEMU");
            tree.poke("12:01.0", ACS_CONTROL, 0x1d);
        },
        |tree| {
            tree.function("10:01.0/11:00.0/12:05.0/1f:00.0", 0, ("0x010802", "0x144d"));
            tree.poke("12:05.0", ACS_CONTROL, 0x1d);
        },
        |tree| tree.nic("10:02.0/19:00.0", 0, "front", 25),
    ];
    for plant in normal {
        let tree = Tree::healthy();
        plant(&tree);
        assert_eq!(tree.findings(), [""; 0]);
    }
}

#[test]
fn ports_in_one_subnet_need_their_arp_settings() {
    let tree = Tree::healthy();
    tree.roce("model_0", "eth0", "198.18.0.1");
    tree.roce("model_1", "eth1", "198.18.0.130");
    let arp = |prefix: u8, ignore: u8| {
        let script = format!(
            "ip link add eth0 type veth peer name eth1; ip address add 198.18.0.1/{prefix} dev eth0; ip address add 198.18.0.130/{prefix} dev eth1
             cd /proc/sys/net/ipv4/conf; for at in all eth0 eth1; do echo 0 >$at/rp_filter; echo 0 >$at/arp_ignore; echo 0 >$at/arp_filter; done
             echo 2 >all/arp_announce; echo {ignore} >eth0/arp_ignore; {BINARY} doctor --mem host --format json"
        );
        let ran = run(tree.0.program(None, "unshare", "--map-root-user --net sh -ec").arg(script));
        checks(&ran).into_iter().filter(|check| check.contains(" arp ")).collect::<Vec<_>>()
    };
    assert_eq!(arp(24, 0), ["warn arp model_0:1", "warn arp model_1:1"]);
    assert_eq!(arp(24, 1), ["ok arp model_0:1", "warn arp model_1:1"]);
    assert_eq!(arp(25, 0), ["ok arp model_0:1", "ok arp model_1:1"]);
}

#[test]
fn a_low_memlock_fails() {
    let arguments = format!("--memlock=65536 unshare --map-root-user {BINARY} doctor --mem host --format json");
    assert!(
        checks(&run(&mut Tree::healthy().0.program(None, "prlimit", &arguments))).contains(&"fail memlock host".into())
    );
}

#[test]
fn registration_moves_data_by_each_route() {
    let lab = crate::support::Lab::new().under("model-mlu");
    let registration = |nic: &str| {
        let ran = lab.run(nic, "doctor --mem mlu --format json");
        (
            checks(&ran).into_iter().find(|check| check.ends_with("registration 1a:00.0")).unwrap()[..4]
                .trim_end_matches(" r")
                .to_owned(),
            ran,
        )
    };
    let cases = [
        ("", "ok", "dmabuf moves checked data through model_0. peermem moves"),
        ("dmabuf=0", "ok", "it takes Linux 5.12"),
        ("dmabuf=0 peermem=0", "fail", "load cambricon-peermem"),
        ("device=0", "fail", "see the `acs` and `iommu` checks"),
        ("corrupt=9", "fail", "mismatch at offset 9 "),
    ];
    for (nic, status, evidence) in cases {
        let (found, ran) = registration(nic);
        assert_eq!(found, status, "{nic}");
        ran.says(evidence);
    }
    assert!(checks(&lab.run("", "doctor --mem cuda --format json")).contains(&"fail runtime host".into()));
}

#[test]
fn acs_may_redirect_where_the_nics_translated_requests_pass() {
    for (control, has_ats, findings) in [(0x5d, true, 0), (0x1d, true, 1), (0x5d, false, 1)] {
        let tree = Tree::healthy();
        tree.poke("12:01.0", ACS_CONTROL, control);
        // The NIC's first extended capability becomes ATS.
        tree.poke("16:00.0", 0x100, 0x0f);
        tree.poke("16:00.0", 0x106, u16::from(has_ats) << 15);
        assert_eq!(tree.findings(), vec!["fail acs 12:01.0"; findings]);
    }
}

#[test]
fn a_low_link_only_warns_where_its_other_end_cannot_be_seen() {
    let flat = Tree::new();
    flat.nic("05:00.0", 0, "model_0", 400);
    flat.set("05:00.0", "current_link_speed", "16.0 GT/s PCIe");
    assert_eq!(flat.findings(), ["warn pcie-link 05:00.0"]);

    let emulated = Tree::healthy();
    emulated.set("10:01.0", "vendor", "0x1b36");
    emulated.set("11:00.0", "current_link_width", "1");
    assert_eq!(emulated.findings(), [""; 0]);
}

#[test]
fn a_gpus_narrow_link_fails_once_the_gpu_is_busy_and_a_small_bar_once_registration_does() {
    let tree = Tree::new();
    tree.function("17:01.0/18:00.0/19:00.0/1a:00.0", 0, NVIDIA);
    tree.nic("17:01.0/18:00.0/19:01.0/1b:00.0", 0, "model_0", 400);
    tree.set("1a:00.0", "current_link_speed", "2.5 GT/s PCIe");
    tree.set("1a:00.0", "current_link_width", "8");
    tree.set("1a:00.0", "resource", "0x00000000e0000000 0x00000000efffffff 0x14220c");
    assert_eq!(tree.findings(), ["warn pcie-link 1a:00.0", "warn bar 1a:00.0"]);
    let tree = Tree(tree.0.under("model-cuda").with("MODEL_CUDA_CARDS", "1"));
    for (nic, bar) in [("", "warn bar 1a:00.0"), ("dmabuf=0 peermem=0", "fail bar 1a:00.0")] {
        let checks = checks(&tree.0.run(nic, "doctor --format json"));
        assert!(checks.contains(&"fail pcie-link 1a:00.0".into()) && checks.contains(&bar.into()), "{checks:?}");
    }
}

#[test]
fn an_mi300a_needs_no_bar_and_a_tenants_port_no_default_partition() {
    let tree = Tree::healthy();
    tree.set("15:00.0", "device", "0x74a0");
    tree.set("15:00.0", "resource", "0x00000000e0000000 0x00000000e00fffff 0x14220c");
    tree.port("model_0", "pkeys/0", "0x7fff");
    assert_eq!(tree.findings(), ["warn port model_0:1"]);
    tree.port("model_0", "pkeys/1", "0x8012");
    assert_eq!(tree.findings(), [""; 0]);
}

#[test]
fn dcqcn_is_read_where_each_driver_shows_it() {
    for (vendor, device, switch) in [
        ("0x15b3", "0x1021", "class/net/eth1/ecn/roce_rp/enable/3"),
        ("0x14e4", "0x1760", "kernel/debug/bnxt_re/0000:86:00.0/cc_config/enable_cc"),
        ("0x1dd8", "0x1002", "class/infiniband/model_1/dcqcn/match_default"),
    ] {
        let tree = Tree::healthy();
        tree.roce("model_1", "eth1", "10.0.1.1");
        [("vendor", vendor), ("device", device)].iter().for_each(|(name, text)| tree.set("86:00.0", name, text));
        let ecn = || Vec::from_iter(tree.checks().into_iter().filter(|check| check.contains(" ecn ")));
        assert_eq!(ecn(), [""; 0]);
        for (value, found) in [("1", "ok ecn model_1:1"), ("0", "warn ecn model_1:1")] {
            tree.write(switch, value);
            assert_eq!(ecn(), [found], "{switch}");
        }
    }
}

#[test]
fn a_card_without_its_rdma_device_is_seen_unless_it_may_be_a_plain_front_end() {
    for (vendor, device, is_seen) in
        [("0x14e4", "0x1760", true), ("0x1dd8", "0x1002", true), ("0x14e4", "0x165f", false)]
    {
        let tree = Tree::healthy();
        tree.function("10:02.0/19:00.0", 0, ("0x020000", vendor));
        tree.set("19:00.0", "device", device);
        assert_eq!(tree.findings(), Vec::from_iter(is_seen.then_some("warn driver 19:00.0")), "{vendor} {device}");
    }
}
