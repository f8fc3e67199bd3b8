//! The hidden command that `accept` starts on each host.

use crate::failure::Status;

#[derive(clap::Args)]
pub struct Flags {
    /// Greet on stdout, and take orders over a connection
    #[arg(long)]
    listen: bool,
    /// The network interface to listen on
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
}

pub fn run(flags: Flags) -> anyhow::Result<Status> {
    crate::cluster::agent::run(flags.listen, flags.interface).map(|()| Status::Passed)
}
