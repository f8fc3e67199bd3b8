//! Runs with Debian's perftest that take long, or that need the CPUs to themselves.

use std::thread;

use crate::support::{BINARY, Lab, Running};
use crate::{both, pair, rows};

#[test]
fn timed_runs_end_together_with_perftest_and_with_the_product() {
    let lab = Lab::new();
    for command in ["ib_send_bw -D 1", "ib_write_lat -D 1", "ib_send_lat -D 1"] {
        assert_eq!(rows(&both(&lab, "", command).1).len(), 1, "{command}");
    }
    for command in ["ib_send_bw -D 1", "ib_write_lat -D 1"] {
        let (server, client) = pair(&lab, "", command, &format!("stock {command}"));
        assert_eq!((rows(&server.exits(0)).len(), rows(&client.exits(0)).len()), (1, 1), "{command}");
    }
}

#[test]
fn sweeps_keep_step_with_perftest() {
    let sweep = |command: &str| {
        let (server, client) = pair(&Lab::new(), "", &format!("stock {command}"), command);
        assert_eq!((rows(&client.exits(0)).len(), rows(&server.exits(0)).len()), (23, 23), "{command}");
    };
    // perftest spends most of a sweep in fixed waits that calibrate its clock, so the sweeps wait together.
    thread::scope(|scope| {
        for command in
            ["ib_write_lat -a -n 5", "ib_send_lat -a -n 5", "ib_send_bw -a -b -n 20 -q 2", "ib_read_bw -a -b -n 20"]
        {
            scope.spawn(move || sweep(command));
        }
    });
}

#[test]
fn a_margin_is_left_out_and_the_machines_load_is_told() {
    let lab = Lab::new();
    let row = &rows(&both(&lab, "gbps=40", "ib_write_bw -D 3 -f 1 --report_gbits --cpu_util").1.says("CPU_Util[%]"))[0];
    let seconds = row[1] / row[4] / 1e6;
    assert!((0.95..1.05).contains(&seconds) && row[5] > 0.0 && row[5] <= 100.0, "{row:?}");
}

#[test]
fn two_ends_on_one_cpu_yield_it_and_say_so() {
    let lab = Lab::new();
    let (cpu, port) = (nix::sched::sched_getcpu().unwrap(), crate::free_port());
    let start = |nic: &str, host: &str| {
        let command = format!("-c {cpu} '{BINARY}' perftest ib_write_lat -n 200 -p {port} {host}");
        Running::start(&mut lab.program(Some(nic), "taskset", &command))
    };
    let mut server = start("host=2", "");
    server.wait_for("Waiting for client");
    let client = start("", "127.0.0.1").finish().exits(0).says("both ends run on CPU");
    assert_eq!(rows(&client).len(), 1);
    server.finish().exits(0);
}

#[test]
fn every_type_and_atomic_keeps_step_with_perftest_through_the_real_providers() {
    let at_either_end = |(nic, command): (&str, &str)| {
        let stock = format!("stock {command}");
        for (server, client) in [(stock.as_str(), command), (command, stock.as_str())] {
            let (server, client) = pair(&Lab::new(), nic, server, client);
            assert!(!rows(&client.exits(0)).is_empty(), "{command}");
            server.exits(0);
        }
    };
    thread::scope(|scope| {
        for case in [
            ("provider=mlx5", "ib_atomic_bw -n 200"),
            ("provider=mlx5", "ib_atomic_lat -n 20 -A CMP_AND_SWAP"),
            ("provider=mlx5", "ib_write_bw -c UC -s 64 -n 200"),
            ("provider=mlx5", "ib_send_bw -c UD -n 100"),
            ("provider=efa", "ib_send_bw -c SRD -x 0 -s 8192 -Q 1 -n 100"),
        ] {
            scope.spawn(move || at_either_end(case));
        }
    });
}
