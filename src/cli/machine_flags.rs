//! What the user tells a command of this machine.

use machine::pairing::PairMap;

#[derive(clap::Args)]
#[command(next_help_heading = "This machine")]
pub struct MachineFlags {
    /// Your own pairs of GPU and NIC, as in 0000:43:00.0=mlx5_0,0000:53:00.0=mlx5_1 [default: by the PCI tree]
    #[arg(long, value_name = "MAP", env = "RDMA_GPU_BENCH_PAIRS")]
    pairs: Option<PairMap>,
}

impl MachineFlags {
    pub fn pairs(self) -> PairMap {
        self.pairs.unwrap_or_default()
    }
}
