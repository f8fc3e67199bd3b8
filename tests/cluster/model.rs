//! A cluster of real processes on model NICs.

use std::fs;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::unistd::Pid;
use serde_json::Value;

use crate::support::{BINARY, Lab, Ran, eventually, in_project, run};

/// The limits are the default ones. A deep queue outlasts the naps of the model NIC.
pub const MEASURING: &str = "--test bw --no-incast --duration 120ms --qps 1 --depth 512";

/// Two clusters at once would starve each other of the CPU.
static MACHINE: Mutex<()> = Mutex::new(());

pub struct Model {
    pub lab: Lab,
    _machine: MutexGuard<'static, ()>,
}

impl Model {
    /// Each host has `nics` NICs of 100 Gb/s, and model MLUs.
    pub fn new(nics: usize) -> Self {
        let model = Self { lab: Lab::new(), _machine: MACHINE.lock().unwrap_or_else(PoisonError::into_inner) };
        model.plant("all", &format!("nics={nics} gbps=100 nap=2000"));
        model
    }

    /// Settings of the model NIC for one host.
    pub fn plant(&self, host: &str, settings: &str) {
        self.on_login(host, &format!("nic+=' {settings}'"));
    }

    pub fn on_login(&self, host: &str, script: &str) {
        fs::write(self.lab.path(&format!("{host}.sh")), script).unwrap();
    }

    /// The launcher and its folder, quoted.
    pub fn launcher(&self) -> String {
        let words = [in_project("tests/cluster/model-host"), self.lab.path("")];
        shlex::try_join(words.iter().map(|path| path.to_str().unwrap())).unwrap()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.lab.program(None, BINARY, &format!("accept {arguments} --format json"));
        command.arg(format!("--launch={} {{host}}", self.launcher()));
        command
    }

    pub fn accept(&self, arguments: &str) -> Ran {
        run(&mut self.command(&format!("{arguments} {MEASURING}")))
    }

    /// The live processes of `host`, or of every host if it is empty.
    pub fn processes(&self, host: &str) -> Vec<Pid> {
        let mark = format!("MODEL_HOST={}/{host}", self.lab.path("").display());
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let pids = pids.map(Pid::from_raw);
        pids.filter(|pid| of_process(*pid, "environ").contains(&mark)).collect()
    }

    pub fn leaves_nothing_running(&self) {
        eventually("every host's processes to end", || self.processes("").is_empty().then_some(()));
    }
}

/// A file of /proc/PID, or nothing if the process has ended.
pub fn of_process(pid: Pid, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
}

/// Each finding as "STATUS HOST NIC PART".
pub fn findings(result: &Value) -> Vec<String> {
    let line = |finding: &Value| {
        ["status", "host", "nic", "part"].map(|field| finding[field].as_str().unwrap_or("-")).join(" ")
    };
    result["findings"].as_array().unwrap().iter().map(line).collect()
}

/// The findings are exactly these, and so many NICs pass.
#[track_caller]
pub fn assert_found(result: &Value, expected: &[&str], passing: usize) {
    assert_eq!(findings(result), expected, "{:#}", result["findings"]);
    assert_eq!(result["nics"].as_array().unwrap().iter().filter(|nic| nic["status"] == "pass").count(), passing);
}

pub fn evidence(result: &Value, finding: usize) -> &str {
    result["findings"][finding]["evidence"].as_str().unwrap()
}
