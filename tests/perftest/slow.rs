//! Runs with Debian's perftest that take long, or that need the CPUs to themselves.

use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::{BINARY, Lab, Running};
use crate::{both, pair, rows, server, start};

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
fn a_timed_ping_pong_waits_for_a_perftest_that_starts_late() {
    let lab = Lab::new();
    let (mut server, port) = server(&lab, "host=2", "ib_write_lat -D 2");
    let client = start(&lab, "", &format!("stock ib_write_lat -D 2 -p {port} 127.0.0.1"));
    server.wait_for("#bytes");
    // By now perftest is calibrating its clock, which takes it at least 200 ms.
    thread::sleep(Duration::from_millis(50));
    client.signal(Signal::SIGSTOP);
    thread::sleep(Duration::from_millis(2500));
    client.signal(Signal::SIGCONT);
    assert_eq!((rows(&server.finish().exits(0)).len(), rows(&client.finish().exits(0)).len()), (1, 1));
}

#[test]
fn a_perftest_that_is_descheduled_as_its_time_runs_out_is_told_from_one_that_is_killed() {
    let lab = Lab::new();
    let disturbed = |signal| {
        let (mut server, port) = server(&lab, "host=2", "ib_write_lat -D 3");
        let client = start(&lab, "", &format!("stock ib_write_lat -D 3 -p {port} 127.0.0.1"));
        server.wait_for("#bytes");
        thread::sleep(Duration::from_millis(1500));
        client.signal(signal);
        (server, client)
    };
    let (server, client) = disturbed(Signal::SIGSTOP);
    // The server's time runs from the first exchange, which was before this, so it runs out during the stop.
    thread::sleep(Duration::from_secs(4));
    client.signal(Signal::SIGCONT);
    assert_eq!(rows(&server.finish().exits(0).says("the samples cover only")).len(), 1);
    disturbed(Signal::SIGKILL).0.finish().exits(3);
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
