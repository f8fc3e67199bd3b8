//! Starting agents, losing them, and leaving nothing behind.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::{Signal, kill};

use crate::model::{MEASURING, Model, assert_found, evidence};
use crate::support::{BINARY, Ran, Running, in_project, json_file, run};

/// Writes `remote`, which stands in for the binary on hosts that a real launcher reaches. `host` is shell text.
fn write_remote(model: &Model, host: &str) {
    let script = format!("#!/bin/sh\nexec {} {host} \"'{BINARY}' $*\"\n", model.launcher());
    fs::write(model.lab.path("remote"), script).unwrap();
    fs::set_permissions(model.lab.path("remote"), fs::Permissions::from_mode(0o755)).unwrap();
}

/// Runs a script with a daemon of tests/lab. In it, `accept` is the command with the flags that all share.
fn with_daemon(model: &Model, daemon: &str, hosts: usize, script: &str) -> Ran {
    let accept = format!("#!/bin/sh\nexec '{BINARY}' accept {MEASURING} \"$@\"\n");
    fs::write(model.lab.path("accept"), accept).unwrap();
    let daemon = in_project("tests/lab").join(daemon);
    run(model.lab.program(None, daemon.to_str().unwrap(), &format!("{hosts} bash -c")).arg(script))
}

#[test]
fn through_a_real_sshd() {
    let model = Model::new(2);
    write_remote(&model, "n$(echo $SSH_CONNECTION | cut -d' ' -f3 | cut -d. -f4)");
    model.plant("n3", "1.cable=10");
    let script = "sh accept --hosts 'root@n[1-4],locked,closed' --binary $PWD/remote --format json";
    let result = with_daemon(&model, "sshd", 4, script).exits(1).json();
    assert_found(&result, &["fail root@n3 model_1 cable", "untested locked - host", "untested closed - host"], 7);
    assert!(evidence(&result, 1).contains("Permission denied") && evidence(&result, 2).contains("Connection refused"));
    model.leaves_nothing_running();
}

#[test]
fn through_a_real_slurm() {
    let model = Model::new(2);
    write_remote(&model, "$SLURMD_NODENAME");
    model.plant("n3", "1.cable=10");
    model.on_login("n4", "echo $SLURM_CPUS_ON_NODE >>shares");
    model.on_login("n5", "exec /no/such/rdma-gpu-bench");
    let script =
        "salloc -N5 sh -c 'sh accept --binary $PWD/remote --out job.json; srun -N1 printenv SLURM_STEP_ID >step'
                  sh accept --launch slurm --hosts 'n[1-2]' --copy-binary --out copied.json
                  scontrol update nodename=n2 state=drain reason=test
                  sh accept --launch slurm --hosts 'n[1-2,4]' --binary $PWD/remote --out drained.json
                  sh accept --launch slurm --hosts 'n[1,4]' --binary $PWD/remote --soak 1h --journal killed.jsonl &
                  until grep -qs '\"stage\":\"pairs' killed.jsonl || ! kill -0 $!; do sleep 0.1; done
                  kill -KILL $! && while [[ $(squeue -h) ]]; do sleep 0.1; done
                  export LOST=$(<$(dirname $SLURM_CONF)/n5.pid)
                  salloc -w n1,n4,n5 sh -c 'kill -KILL $LOST; sh accept --binary $PWD/remote --timeout 2s \
                  --out lost.json'
                  true";
    with_daemon(&model, "slurm", 5, script).exits(0);
    model.leaves_nothing_running();

    let [job, copied, drained, lost] =
        ["job.json", "copied.json", "drained.json", "lost.json"].map(|name| json_file(model.lab.path(name)));
    assert_found(&job, &["fail n3 model_1 cable", "untested n5 - host"], 7);
    assert!(evidence(&job, 1).contains("No such file"), "{}", evidence(&job, 1));
    assert_eq!(fs::read_to_string(model.lab.path("step")).unwrap(), "1\n", "accept takes one step");
    let shares = fs::read_to_string(model.lab.path("shares")).unwrap();
    assert!(shares.lines().count() > 2 && shares.lines().all(|cpus| cpus == "2"), "whole nodes: {shares}");
    // The copy runs without the model, so it answers that it has no NIC.
    assert!(copied["hosts"].as_array().unwrap().iter().all(|host| host["survey"].is_object()), "{copied:#}");
    assert_found(&drained, &["untested n2 - host"], 4);
    assert!(evidence(&drained, 0).contains("drained"));
    assert_found(&lost, &["untested n5 - host"], 4);
}

#[test]
fn a_banner_does_no_harm_and_a_host_that_cannot_start_says_why() {
    let model = Model::new(1);
    model.on_login("n1", "printf 'Welcome \\377 {\"to\": n1}\\nno line break'");
    model.on_login("n3", "command='/no/such/rdma-gpu-bench agent'");
    model.on_login("n4", r#"echo '@rdma-gpu-bench@{"hello":{"protocol":99,"version":"9.0.0","machine":""}}'; cat"#);
    model.on_login("n5", "printf \"n5's password: \"; read -r typed; echo \"$typed\" >typed");
    model.on_login("n6", r#"echo '@rdma-gpu-bench@{"hello":{"protocol":2,"version":"0.0.9","machine":""}}'; cat"#);
    let result = model.accept("--hosts n[1-6] --timeout 2s").exits(3).json();
    assert_found(&result, &["untested n3 - host", "untested n4 - host", "untested n5 - host", "untested n6 - host"], 2);
    for (finding, cause) in
        ["No such file", "9.0.0 speaks protocol 99", "n5's password:", "use --copy-binary"].iter().enumerate()
    {
        assert!(evidence(&result, finding).contains(cause), "{}", evidence(&result, finding));
    }
    assert!(!model.lab.path("typed").exists());
}

#[test]
fn a_copied_binary_runs_and_is_removed() {
    let model = Model::new(1);
    fs::create_dir(model.lab.path("remote tmp")).unwrap();
    model.on_login("n2", "export TMPDIR=\"$PWD/remote tmp\"; [[ $command != *target* ]]");
    assert_found(&model.accept("--hosts n[1-2] --copy-binary").exits(0).json(), &[], 2);
    assert_eq!(fs::read_dir(model.lab.path("remote tmp")).unwrap().count(), 0);
}

#[test]
fn a_host_that_freezes_or_dies_in_a_round_costs_only_its_own_rows() {
    let model = Model::new(2);
    let mut running = Running::start(&mut model.command(&format!("--hosts n[1-6] --timeout 4s {MEASURING}")));
    running.wait_for("pairs, round 2");
    for (host, signal) in [("n2", Signal::SIGSTOP), ("n5", Signal::SIGKILL)] {
        let reached = model.processes(host).into_iter().filter(|pid| kill(*pid, signal).is_ok());
        assert!(reached.count() >= 2, "an agent and its workers");
    }
    let result = running.finish().exits(3).json();
    assert_found(&result, &["untested n2 - host", "untested n5 - host"], 8);
    assert!(evidence(&result, 0).contains("frozen"));
    model.leaves_nothing_running();
}

#[test]
fn a_killed_run_leaves_its_journal_and_no_process() {
    let model = Model::new(2);
    let end_a_run = |signal| {
        let _ = fs::remove_file(model.lab.path("run.jsonl"));
        let mut running =
            Running::start(&mut model.command(&format!("--hosts n[1-2] --soak 1h --journal run.jsonl {MEASURING}")));
        running.wait_for("soak, round 1");
        running.signal(signal);
        let ran = running.finish();
        model.leaves_nothing_running();
        ran
    };
    assert_eq!(end_a_run(Signal::SIGINT).exits(130).json()["verdict"], "incomplete");
    end_a_run(Signal::SIGKILL);

    let result = model.lab.run_without_nic("report run.jsonl --format json").exits(3).json();
    assert!(result["verdict"] == "incomplete" && result["measurements"].as_array().unwrap().len() >= 8, "{result:#}");
}
