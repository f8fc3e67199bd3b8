//! Runs with Debian's perftest that take long, or that need the CPUs to themselves.

use std::thread;

use crate::support::Lab;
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
