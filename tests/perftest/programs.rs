//! The programs and their flags.

use nix::sys::signal::Signal;

use crate::support::{Lab, json_file, number, run};
use crate::{both, pair, rows, server, start};

#[test]
fn every_program_checks_its_payload_between_two_of_its_kind() {
    let lab = Lab::new();
    for (op, more) in [("write", ""), ("read", ""), ("send", ""), ("write", "--write_with_imm")] {
        let program = |test: &str| format!("ib_{op}_{test} {more} ");
        for (test, flags, count) in [
            ("bw", "-n 300 -q 2 -s 100", 1),
            ("bw", "-a -n 20 -b", 23),
            ("lat", "-a -n 5", 23),
            ("lat", "-n 300 --perform_warm_up", 1),
        ] {
            let (_, client) = both(&lab, "", &(program(test) + flags));
            assert_eq!(rows(&client.says("Payload check   : ON")).len(), count, "{op} {test} {flags}");
        }
        for test in ["bw", "lat"] {
            let command = program(test) + "-s 100 -n 40";
            let (server, client) = pair(&lab, "corrupt=7", &command, &command);
            [server, client].into_iter().for_each(|end| drop(end.exits(1).says("mismatch at offset 7 ")));
        }
    }
}

#[test]
fn both_directions_count_where_perftest_swaps_no_report() {
    let lab = Lab::new();
    let table = rows(&both(&lab, "", "ib_send_bw -D 1 -b --report-both --out_json").1);
    let saved = json_file(lab.path("perftest_out.json"));
    let [sum, local, remote] =
        ["BW_average", "local/bw_average", "remote/bw_average"].map(|part| number(&saved, &format!("/results/{part}")));
    assert!(remote > 0.0 && (local + remote - sum).abs() < 1e-6, "{saved}");
    assert!(
        table.len() == 3 && table[2][3] > 0.0 && (table[1][3] + table[2][3] - table[0][3]).abs() < 0.02,
        "{table:?}"
    );
    let endless = "ib_write_bw -b --run_infinitely";
    pair(&lab, "", &format!("stock {endless}"), endless).1.exits(3).says("never reports its direction");
}

#[test]
fn a_server_with_no_flags_serves_a_smaller_size_in_another_unit() {
    let (server, client) = pair(&Lab::new(), "", "ib_write_bw", "stock ib_write_bw -s 4096 --report_gbits");
    let (mebibytes, gigabits) = (rows(&server.exits(0))[0][3], rows(&client.exits(0))[0][3]);
    assert!((mebibytes * 1048576.0 * 8e-9 - gigabits).abs() < 0.01, "{mebibytes} against {gigabits}");
}

#[test]
fn getopts_habits_hold() {
    let lab = Lab::new().under("model-cuda");
    let (server, port) = server(&lab, "host=2", "ib_write_bw --report_gbits -s 1024 -n 9 --qp=2");
    let typed = format!(
        "ib_write_bw --use_cuda_dmabuf -Fs1k 127.0.0.1 --report_gbit --use_cuda 0 -n5 --iters 9 -q2 --port={port}"
    );
    let client = start(&lab, "", &typed).finish().exits(0).says("BW average[Gb/sec]").says("registered by dmabuf");
    assert_eq!(rows(&client)[0][..2], [1024.0, 18.0]);
    assert_eq!(rows(&server.finish().exits(0)), rows(&client));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let lab = Lab::new().under("model-cuda");
    let cases = [
        ("ib_write_bw --odp", 2, "--odp is not supported"),
        ("ib_write_bw -z", 2, "-z is not supported"),
        ("ib_write_bw --recv_post_list=4", 2, "--recv_post_list concerns send tests"),
        ("ib_write_bw --use-null-mr --data_validation", 2, "nothing to check"),
        ("ib_write_bw --reversed -R", 2, "not supported with -R"),
        ("ib_send_bw -c DC", 2, "DC is not supported"),
        ("ib_read_bw -c UC", 2, "-c names a type that does not have"),
        ("ib_write_bw --use_cuda=0 --cuda_mem_type=1", 2, "on-demand paging, which is not supported"),
        ("ib_write_lat -e", 2, "add --write_with_imm"),
        ("ib_atomic_bw -a", 2, "has 8 bytes"),
        ("ib_write_bw -D 4 -f 2", 2, "under half of -D"),
        ("ib_write_bw -s 1X", 2, "is no size"),
        ("ib_write_bw -T 96", 2, "--rdma_cm"),
        ("ib_write_lat -b", 2, "-b concerns bandwidth"),
        ("ib_write_bw --numa_node 999", 2, "names no NUMA node"),
        ("ib_write_bw --pin_cores 1023", 2, "may use none of the CPUs"),
        ("raw_ethernet_bw", 2, "name one of ib_write_bw"),
        ("ib_write_bw --use_cuda=0 --use_cuda_dmabuf --use_data_direct", 3, "Data Direct needs"),
        // The mock driver refuses the flag, as some cards do, which shows that it is passed on.
        ("ib_write_bw --use_cuda=0 --use_cuda_dmabuf --use_cuda_pcie_mapping", 3, "cuMemGetHandleForAddressRange"),
    ];
    for (command, status, message) in cases {
        let refused = if status == 2 {
            lab.run("", &format!("perftest {command}"))
        } else {
            pair(&lab, "", "ib_write_bw", command).1
        };
        refused.exits(status).says(message);
    }
    pair(&lab, "", "ib_write_bw", "ib_write_bw -b").1.exits(3).says("differ in -b");
    pair(&lab, "", "ib_write_bw", "ib_read_bw").0.exits(3).says("differ in the operation");
}

#[test]
fn mlu_memory_is_checked_with_each_operation() {
    let lab = Lab::new().under("model-mlu");
    for command in ["ib_write_bw", "ib_read_bw -b", "ib_send_lat", "ib_write_lat --write_with_imm"] {
        both(&lab, "", &format!("{command} -n 20 --use_mlu=1 --use_mlu_dmabuf"))
            .1
            .says("on mlu:1, registered by dmabuf");
    }
}

#[test]
fn write_latency_on_device_memory_takes_immediate_data_unless_the_peer_is_perftest() {
    let lab = Lab::new().under("model-rocm");
    let (on_host, on_gpu) = ("ib_write_lat -s 64", "ib_write_lat -s 64 --use_rocm=0");
    for (server, client) in [(on_gpu, on_gpu), (on_gpu, on_host), (on_host, on_gpu)] {
        let (server, client) = pair(&lab, "", server, client);
        server.exits(0);
        assert_eq!(rows(&client.exits(0).says("RDMA_Write_imm Latency").says("Payload check   : ON"))[0].len(), 9);
    }
    pair(&lab, "", &format!("stock {on_host}"), on_gpu).1.exits(2).says("add --write_with_imm");
}

#[test]
fn a_server_that_only_lends_its_memory_takes_the_clients_count() {
    let lab = Lab::new();
    let (server, client) = pair(&lab, "", "ib_read_bw -s 0x1000", "ib_read_bw -s 4096 -n 0x20");
    assert_eq!([server, client].map(|end| rows(&end.exits(0))[0][..2].to_vec()), [[4096.0, 32.0]; 2]);
    pair(&lab, "", "ib_read_bw -n 31", "ib_read_bw -n 32").1.exits(3).says("differ in -n");
    pair(&lab, "", "ib_send_bw", "ib_send_bw -n 32").1.exits(3).says("differ in -n");
}

#[test]
fn flags_that_change_nothing_are_taken() {
    let lab = Lab::new();
    let command = "ib_write_bw -n 9 --data_validation --no_enhanced_reorder --cqe_poll=16 --no_lock --pin_cores=0-1023";
    both(&lab, "", command)
        .1
        .says("--cqe_poll has no effect")
        .says("--no_lock has no effect")
        .says("Payload check   : ON");
    pair(&lab, "", "stock ib_write_bw -n 9", command).1.exits(3).says("--data_validation needs rdma-gpu-bench on both");
}

#[test]
fn limits_hold_every_row() {
    let lab = Lab::new();
    for limit in ["-y 999999", "-a -w 100"] {
        let command = format!("ib_write_bw -n 20 {limit}");
        pair(&lab, "", &command, &command).1.exits(1).says("is under -");
    }
}

#[test]
fn a_stall_is_not_dropped_and_a_sweeps_json_has_every_row() {
    let lab = Lab::new();
    let row = &rows(&both(&lab, "stall=50000 stall_at=500", "ib_read_lat").1)[0];
    assert!(row[3] >= 50_000.0 && row[5] >= 50.0, "{row:?}");
    pair(&lab, "", "ib_write_bw -a -n 5", "ib_write_bw -a -n 5 --out_json").1.exits(0);
    let document = json_file(lab.path("perftest_out.json"));
    assert_eq!(
        (document["all_results"].as_array().map(Vec::len), document["results"]["MsgSize"].as_u64()),
        (Some(23), Some(1 << 23))
    );
}

#[test]
fn an_endless_run_prints_rows_until_it_is_interrupted() {
    let lab = Lab::new();
    let command = "ib_send_bw --run_infinitely -D 1 -s 4097";
    let (mut server, port) = server(&lab, "host=2", command);
    let mut client = start(&lab, "", &format!("{command} -p {port} 127.0.0.1"));
    client.wait_for(" 4097 ");
    server.wait_for(" 4097 ");
    client.signal(Signal::SIGINT);
    client.finish().exits(130);
    server.finish().exits(3);
}

#[test]
fn links_stand_in_by_their_names_and_spare_a_real_perftest() {
    let lab = Lab::new();
    lab.run_without_nic("perftest --link bin").exits(0);
    lab.run_without_nic("perftest --link bin").exits(0);
    run(&mut lab.program(None, "bin/ib_send_lat", "-V")).exits(0).says("Version: 6.06");
    run(&mut lab.program(None, "bin/ib_read_lat", "-b")).exits(2).says("-b concerns bandwidth");
    std::fs::write(lab.path("ib_read_bw"), "real").unwrap();
    lab.run_without_nic("perftest --link .").exits(2).says("ib_read_bw exists");
    assert!(!lab.path("ib_write_bw").exists());
}

#[test]
fn each_type_of_queue_pair_and_atomic_is_checked_through_the_real_providers() {
    let lab = Lab::new();
    for (nic, command, heading, count) in [
        ("provider=mlx5", "ib_atomic_bw -q 2 -n 200 -o 4", "Outstand reads  : 4", 1),
        (
            "provider=mlx5",
            "ib_atomic_bw -b -n 200 -A CMP_AND_SWAP --perform_warm_up",
            "Atomic CMP_AND_SWAP Bidirectional BW",
            1,
        ),
        ("provider=mlx5", "ib_atomic_lat -n 50 -e", "Atomic FETCH_AND_ADD Latency", 1),
        ("provider=mlx5", "ib_write_bw -c UC -s 64 -n 200", "Connection type : UC", 1),
        ("provider=mlx5", "ib_send_bw -c UD -a -n 100 -r 256", "Connection type : UD", 12),
        ("provider=mlx5 roce=1", "ib_send_lat -c ud -n 50 -e --flow_label 0x10", "Connection type : UD", 1),
        ("provider=efa", "ib_send_bw -n 100", " 8928 ", 1),
        ("provider=efa", "ib_read_bw -c SRD -x 0 -s 64 -n 300", "Connection type : SRD", 1),
    ] {
        assert_eq!(
            rows(&both(&lab, nic, command).1.says("Payload check   : ON").says(heading)).len(),
            count,
            "{command}"
        );
    }
    let (server, client) = both(&lab, "provider=mlx5 lose=10", "ib_send_bw -c UD -n 200 -r 256");
    let server = server.says("RX depth        : 256");
    assert_eq!(rows(&server)[0][1], 180.0);
    [server, client].into_iter().for_each(|end| drop(end.says("20 of 200 messages were lost")));
}

#[test]
fn the_null_region_moves_every_message_and_claims_no_check() {
    let lab = Lab::new();
    for program in ["ib_write_bw", "ib_read_bw", "ib_send_lat"] {
        let client = both(&lab, "provider=mlx5", &format!("{program} --use-null-mr -s 4096 -n 50")).1;
        assert!(rows(&client)[0][..2] == [4096.0, 50.0] && !client.stdout.contains("Payload check   : ON"));
    }
}

#[test]
fn a_reversed_server_posts_and_both_ends_print_its_row() {
    let lab = Lab::new();
    for program in ["ib_write_bw", "ib_read_bw", "ib_send_bw --send_with_imm --recv_post_list 4"] {
        let (server, client) = both(&lab, "", &format!("{program} --reversed -s 4096 -n 50"));
        let ends = [server, client.says("Payload check   : ON")];
        assert_eq!(ends.map(|end| rows(&end)[0][..2].to_vec()), [[4096.0, 50.0]; 2], "{program}");
    }
}

#[test]
fn a_gap_is_part_of_each_sample() {
    let row = &rows(&both(&Lab::new(), "", "ib_read_lat -n 20 --latency_gap 2000").1)[0];
    assert!(row[2] >= 2000.0, "{row:?}");
}

#[test]
fn samples_are_listed_in_their_order_and_sorted() {
    let client = both(&Lab::new(), "stall=20000 stall_at=5", "ib_read_lat -n 30 -U -H").1;
    let listed = client.stdout.lines().filter_map(|line| line.split_once(", ")?.1.parse::<f64>().ok());
    let listed = Vec::from_iter(listed);
    let (unsorted, sorted) = listed.split_at(30);
    assert!(unsorted[4] >= 20_000.0 && sorted.len() == 30 && sorted.is_sorted() && sorted.contains(&unsorted[4]));
}

#[test]
fn a_rate_limit_holds_in_each_unit() {
    let lab = Lab::new();
    for limit in ["1", "119.21 --rate_units M", "1907.35 --rate_units p"] {
        let gbps =
            rows(&both(&lab, "", &format!("ib_write_bw -n 200 -q 2 --report_gbits --rate_limit {limit}")).1)[0][3];
        assert!(gbps > 0.3 && gbps <= 1.01, "{limit}: {gbps}");
    }
}

#[test]
fn the_control_connection_keeps_to_its_address() {
    let lab = Lab::new();
    let (server, port) = server(&lab, "host=2", "ib_write_bw -n 9 --bind_source_ip 127.0.0.2 -u 18 --ipv6 --ipv6-addr");
    let call = |rest: &str| start(&lab, "", &format!("ib_write_bw -n 9 -p {port} {rest}")).finish();
    call("127.0.0.1").exits(3).says("cannot connect");
    call("127.0.0.2 --bind_source_ip 127.0.0.3").exits(0);
    server.finish().exits(0);
}
