//! This binary's other commands, as children: a vendor's runtime may abort, and must not take the agent along.

use std::io::{BufRead, BufReader, Lines};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;

use crate::cluster::process::tie;

fn command(token: &str) -> Command {
    // This very binary, even if its file has been replaced since.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("rdma-gpu-bench");
    tie(&mut command, Signal::SIGKILL).env("RDMA_GPU_BENCH_TOKEN", token).stdin(Stdio::null()).stderr(Stdio::piped());
    command
}

/// The result that the command prints, whatever its exit status.
pub fn run<T: DeserializeOwned>(arguments: &[String], token: &str, patience: Duration) -> Result<T> {
    let child = command(token).args(arguments).args(["--format", "json"]).stdout(Stdio::piped()).spawn()?;
    let (pid, (sender, ended)) = (Pid::from_raw(child.id() as i32), mpsc::channel());
    // A process that is stuck in a driver cannot be killed, so only another thread may wait for it.
    std::thread::spawn(move || sender.send(child.wait_with_output()));
    let Ok(output) = ended.recv_timeout(patience) else {
        let _ = killpg(pid, Signal::SIGKILL);
        bail!("it did not end within {} s", patience.as_secs());
    };
    let output = output?;
    // Vendors' libraries print on stdout too.
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let document = stdout.find("{\n").map_or("", |start| &stdout[start..]);
    let result = serde_json::Deserializer::from_str(document).into_iter().next().and_then(Result::ok);
    let last_words = stderr.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("no message");
    let complaint = stderr.lines().find(|line| line.starts_with("error: ")).unwrap_or(last_words);
    result.with_context(|| format!("it ended with {} and no result: {complaint}", output.status))
}

pub struct Server {
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
    pub port: u16,
}

impl Server {
    pub fn start(address: IpAddr, token: &str) -> Result<Self> {
        let arguments = ["server", "--listen", &address.to_string(), "--port", "0"];
        let mut child = command(token).args(arguments).stdout(Stdio::null()).spawn()?;
        let mut log = BufReader::new(child.stderr.take().context("the server has no stderr")?).lines();
        let mut last_words = String::new();
        while let Some(Ok(line)) = log.next() {
            if let Some((_, port)) = line.split_once("listening on ").and_then(|(_, address)| address.rsplit_once(':'))
            {
                return Ok(Self { child, log, port: port.parse()? });
            }
            last_words = line;
        }
        bail!("its server did not start: {last_words}")
    }

    /// Keeps its log from filling the pipe, and says how it ended.
    pub fn wait(&mut self) -> anyhow::Error {
        let last_words = self.log.by_ref().filter_map(|line| line.ok()).last().unwrap_or_default();
        match self.child.wait() {
            Ok(status) => anyhow!("its server ended with {status}: {last_words}"),
            Err(error) => error.into(),
        }
    }
}
