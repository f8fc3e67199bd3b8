use anyhow::Result;
use base::failure::Status;
use engine::measure::result::RunResult;
use engine::protocol::greeting::Token;
use engine::session::client;

use super::machine_flags::MachineFlags;
use super::output_flags::OutputFlags;
use super::run_flags::RunFlags;
use super::server::DEFAULT_PORT;
use super::watcher::watch;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdma-gpu-bench client node2                                   write bandwidth and latency by size
  rdma-gpu-bench client node2 --mem rocm --op write,read        GPU to GPU
  rdma-gpu-bench client node2 --mem cuda:3 --peer-mem host --size 1M --bidir
  rdma-gpu-bench client node2 --mem cuda --nic all --size 1M    every NIC at once, each with its GPU
  rdma-gpu-bench client node2 --rate 300 --probe                latency under a load
  rdma-gpu-bench client node2 --min-gbps 360 --max-latency 5us --out link.json --out link.html

Exit status: 0 passed, 1 a limit or the payload check failed, 2 wrong usage, 3 could not measure, 130 interrupted.")]
pub struct Flags {
    /// The server's name, or its IPv4 or IPv6 address
    #[arg(default_value = "localhost")]
    host: String,
    /// The server's TCP port
    #[arg(long, default_value_t = DEFAULT_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    machine: MachineFlags,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn run(flags: Flags) -> Result<Status> {
    let plans = flags.run.plans()?;
    let token = Token::from_environment()?;
    let output = flags.output.open::<RunResult>()?;
    let pairs = flags.machine.pairs();
    let connect = |plan: &_| client::connect(&flags.host, flags.port, token.as_ref(), plan);
    watch(&plans[0], &output, |observer| client::run(&plans, &pairs, connect, observer))
}
