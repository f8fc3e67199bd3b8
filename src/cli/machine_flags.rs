//! What the user tells a command of this machine.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::machine::pairing::PairMap;
use crate::peer::Surroundings;

#[derive(clap::Args)]
#[command(next_help_heading = "This machine")]
pub struct MachineFlags {
    /// Your own pairs of GPU and NIC, as in 0000:43:00.0=mlx5_0,0000:53:00.0=mlx5_1 [default: by the PCI tree]
    #[arg(long, value_name = "MAP", env = "RDMA_GPU_BENCH_PAIRS")]
    pairs: Option<PairMap>,
}

impl MachineFlags {
    pub fn surroundings(self) -> Surroundings {
        surroundings(self.pairs.unwrap_or_default())
    }
}

/// Also takes all that the hard limits allow of locked memory and descriptors, which registrations and queues use up.
pub fn surroundings(pairs: PairMap) -> Surroundings {
    for resource in [Resource::RLIMIT_MEMLOCK, Resource::RLIMIT_NOFILE] {
        // What is refused here is explained where it comes to matter.
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
    Surroundings { pairs, examine: crate::doctor::faults_on_path }
}
