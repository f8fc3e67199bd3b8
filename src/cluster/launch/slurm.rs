//! One `srun` step for all hosts.
//!
//! srun sends its input to every task, and stops for all when one does not read. So the step carries only the
//! binary and the greetings, and each agent is then reached over a connection of its own.

use std::collections::{HashMap, HashSet};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::Result;

use super::last_words::LastWords;
use super::pipe::Pipe;
use super::{Binary, Launch};
use crate::cluster::hosts::{HostList, compress, node};
use crate::failure::failure;

const BEGAN: &str = "@rdma-gpu-bench-node ";
const ENDED: &str = "@rdma-gpu-bench-status ";

/// The hosts of the job that this process runs in.
pub fn allocation() -> Result<Option<HostList>> {
    let Ok(nodes) = std::env::var("SLURM_JOB_NODELIST") else { return Ok(None) };
    let mut hosts = HostList::default();
    hosts.add(&nodes).map_err(|why| failure!(Usage, "SLURM_JOB_NODELIST: {why}"))?;
    Ok(Some(hosts))
}

fn is_in_a_job() -> bool {
    std::env::var_os("SLURM_JOB_ID").is_some()
}

/// The nodes that a step would wait for in vain, with their states.
pub fn unavailable(hosts: &[&str]) -> HashMap<String, String> {
    // A drained node finishes the job that it is in, and takes no new one.
    let states = if is_in_a_job() { "down,no_respond" } else { "down,no_respond,drain,fail" };
    let mut sinfo = Command::new("sinfo");
    sinfo.args([
        "--noheader",
        "--Node",
        "--format=%N %T",
        &format!("--states={states}"),
        &format!("--nodes={}", nodes(hosts)),
    ]);
    let listed = sinfo.stdin(Stdio::null()).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listed)
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(node, state)| (node.into(), state.into()))
        .collect()
}

fn nodes(hosts: &[&str]) -> String {
    compress(hosts.iter().map(|host| node(host)))
}

/// Outside a job, `srun --exclusive` takes whole nodes, gives its step one CPU of each, and refuses `--whole`.
/// salloc gives the nodes back when srun ends, or on SIGTERM.
fn srun_on_whole_nodes(hosts: &[&str]) -> Command {
    if is_in_a_job() {
        return Command::new("srun");
    }
    let mut salloc = Command::new("salloc");
    salloc.args([format!("--nodes={}", hosts.len()), format!("--nodelist={}", nodes(hosts))]);
    salloc.args(["--exclusive", "--mem=0", "--no-kill", "--job-name=rdma-gpu-bench", "srun"]);
    salloc
}

pub struct SrunStep {
    pub pipe: Pipe,
    /// What srun itself has said.
    pub last_words: LastWords,
    /// By the label that srun puts before each of a task's lines.
    tasks: HashMap<String, String>,
    nodes: usize,
    /// What tasks have said before all had begun.
    held: Vec<(String, Heard)>,
    /// When it was started, or last took some of the binary.
    pub last_progress: Instant,
}

pub enum Heard {
    Line(String),
    Ended(String),
}

impl SrunStep {
    pub fn start(launch: &Launch, hosts: &[&str]) -> Result<Self> {
        let script = format!("exec 2>&1; echo \"{BEGAN}$SLURMD_NODENAME\"; {}; echo \"{ENDED}$?\"", launch.script()?);
        let mut srun = srun_on_whole_nodes(hosts);
        srun.args([
            format!("--nodes={}", hosts.len()),
            format!("--ntasks={}", hosts.len()),
            format!("--nodelist={}", nodes(hosts)),
        ]);
        srun.args(["--ntasks-per-node=1", "--job-name=rdma-gpu-bench", "--cpu-bind=none", "--mpi=none", "--label"]);
        // One task's end must not be the others', whatever the site's defaults.
        srun.args(["--kill-on-bad-exit=0", "--no-kill", "--wait=0"]);
        srun.args(["--overlap", "/bin/sh", "-c", &script]);
        for variable in [
            "SLURM_STDINMODE",
            "SLURM_STDOUTMODE",
            "SLURM_STDERRMODE",
            "SLURM_UNBUFFEREDIO",
            "SRUN_CPUS_PER_TASK",
            "SLURM_EXACT",
        ] {
            srun.env_remove(variable);
        }
        let program = srun.get_program().display().to_string();
        let mut pipe = Pipe::spawn(&mut srun)
            .map_err(|error| failure!(Other, "cannot run {program}: {error}; try --launch ssh"))?;
        if let Binary::Sent(bytes) = &launch.binary {
            pipe.send(bytes.clone());
        }
        Ok(Self {
            pipe,
            last_words: LastWords::default(),
            tasks: HashMap::new(),
            nodes: hosts.len(),
            held: Vec::new(),
            last_progress: Instant::now(),
        })
    }

    /// Until a task has begun on every node, srun may still give up and kill the others.
    pub fn is_launched(&self) -> bool {
        self.tasks.len() >= self.nodes
    }

    /// The nodes on which a task has begun.
    pub fn begun(&self) -> HashSet<&str> {
        self.tasks.values().map(String::as_str).collect()
    }

    /// What has come from each node, once the step is launched.
    pub fn heard(&mut self) -> Vec<(String, Heard)> {
        if self.pipe.flush() {
            self.last_progress = Instant::now();
        }
        for line in self.pipe.lines() {
            let labelled = line.trim_start().split_once(": ").filter(|(label, _)| label.parse::<u32>().is_ok());
            let Some((label, text)) = labelled else {
                let is_routine = line.ends_with(": Killed")
                    || ["salloc: Granted", "salloc: Relinquishing"].iter().any(|start| line.starts_with(start));
                self.last_words.hear(if is_routine { "" } else { &line });
                continue;
            };
            match (text.split_once(BEGAN), text.split_once(ENDED), self.tasks.get(label)) {
                (Some((_, node)), ..) => drop(self.tasks.insert(label.into(), node.into())),
                (_, Some((_, status)), Some(node)) => self.held.push((node.clone(), Heard::Ended(status.into()))),
                (.., Some(node)) => self.held.push((node.clone(), Heard::Line(text.into()))),
                _ => self.last_words.hear(text),
            }
        }
        if self.is_launched() { std::mem::take(&mut self.held) } else { Vec::new() }
    }
}
