//! The hidden command that `accept` starts on each host.

use base::failure::Status;
use cluster::agent;

use super::machine_flags::MachineFlags;

#[derive(clap::Args)]
pub struct Flags {
    /// Greet on stdout, and take orders over a connection
    #[arg(long)]
    listen: bool,
    /// The network interface to listen on
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Be a worker of the agent on stdin
    #[arg(long)]
    worker: bool,
    #[command(flatten)]
    machine: MachineFlags,
}

pub fn run(flags: Flags) -> anyhow::Result<Status> {
    match flags.worker {
        true => agent::worker::run(flags.machine.pairs())?,
        false => agent::run(flags.listen, flags.interface)?,
    }
    Ok(Status::Passed)
}
