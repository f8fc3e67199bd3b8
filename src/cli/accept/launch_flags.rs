//! How agents are started.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use base::failure::fail;
use cluster::coordinator::Coordinator;
use cluster::launch::{Binary, Launch, Launcher, allocation};
use plan::units::parse_duration;

#[derive(clap::Args)]
#[command(next_help_heading = "Launching")]
pub struct LaunchFlags {
    /// Also test GPUs and NICs that a job or another run is using
    #[arg(long, help_heading = "Hosts")]
    force: bool,
    /// ssh, slurm, or 'COMMAND {host}', which is given the remote command as ssh is
    /// [default: slurm inside a job, else ssh]
    #[arg(long, value_name = "HOW")]
    launch: Option<Launcher>,
    /// Where rdma-gpu-bench is on the hosts [default: where it is here]
    #[arg(long, value_name = "PATH")]
    binary: Option<String>,
    /// Send this binary to each host, and remove it afterwards
    #[arg(long, conflicts_with = "binary")]
    copy_binary: bool,
    /// The network interface on which Slurm's agents take their orders [default: the one that srun reaches them on]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Give up on a host that is silent for this long, or three times as long while logging in
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "20s")]
    timeout: Duration,
    /// The most logins that are under way at once; fewer are started while a bastion drops connections
    #[arg(long, value_name = "N", default_value = "128")]
    max_logins: NonZeroUsize,
    /// How long Slurm may take to start on nodes that it has granted, as it does while their prolog runs
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "10m")]
    prolog_timeout: Duration,
}

impl LaunchFlags {
    pub fn coordinator(&self, launch: Launch, hosts: Vec<usize>) -> Coordinator {
        let mut coordinator = Coordinator::new(launch, hosts);
        coordinator.spares_jobs = !self.force;
        coordinator
    }
    /// Those that a retest needs to reach the same hosts.
    pub fn words(&self) -> Vec<String> {
        let launch = self.launch.as_ref().map(Launcher::to_string);
        let flags = [("--launch", launch), ("--binary", self.binary.clone()), ("--interface", self.interface.clone())];
        let given = flags.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?])).flatten();
        given.chain(self.copy_binary.then(|| "--copy-binary".into())).collect()
    }

    pub fn launch(&self, hosts: &[String]) -> Result<Launch> {
        if self.timeout < Duration::from_secs(1) {
            fail!(Usage, "--timeout is at least 1s");
        }
        let launcher = match &self.launch {
            Some(launcher) => launcher.clone(),
            None if allocation()?.is_some_and(|job| hosts.iter().all(|host| job.contains(host))) => Launcher::Slurm,
            None => Launcher::Ssh,
        };
        let own = std::env::current_exe().context("cannot find this binary")?;
        let binary = match &self.binary {
            Some(path) => Binary::At(path.clone()),
            None if self.copy_binary => Binary::Sent(read_binary(&own)?.into()),
            None => Binary::At(own.to_string_lossy().into_owned()),
        };
        Ok(Launch {
            launcher,
            binary,
            interface: self.interface.clone(),
            timeout: self.timeout,
            max_logins: self.max_logins.get(),
            prolog_timeout: self.prolog_timeout,
        })
    }
}

fn read_binary(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
