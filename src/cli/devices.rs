use anyhow::Result;
use backends::Kind;
use base::failure::Status;
use engine::doctor::inventory::Inventory;
use machine::probe::{Open, Probe};

use super::machine_flags::MachineFlags;
use super::output_flags::OutputFlags;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdma-gpu-bench devices
  rdma-gpu-bench devices --format json | jq .pairs")]
pub struct Flags {
    /// Start only this kind's runtime; `host` starts none [default: all]
    #[arg(long, value_name = "KIND")]
    mem: Option<Kind>,
    #[command(flatten)]
    machine: MachineFlags,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn run(flags: Flags) -> Result<Status> {
    let output = flags.output.open::<Inventory>()?;
    let probe = Probe::new(flags.mem, Open::All, &flags.machine.pairs())?;
    output.finish(Inventory::of(&probe))
}
