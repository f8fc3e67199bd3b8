//! perftest's flags, with getopt's habits: a long flag may be cut short, and the host may stand anywhere.

use std::path::PathBuf;
use std::time::Duration;

use crate::plan::units::{parse_duration, parse_gbps, parse_pci, parse_size};

#[derive(clap::Parser, Clone)]
#[command(
    about = "rdma-gpu-bench in perftest's place. Without HOST it is the server. A flag that is not listed is refused.",
    version = super::wire::VERSION,
    display_name = "Version:",
    infer_long_args = true,
    args_override_self = true,
    rename_all = "snake_case",
    max_term_width = 120
)]
pub struct Flags {
    /// The server
    pub host: Option<String>,
    /// The device [default: an active one, the nearest to the GPU]
    #[arg(short = 'd', long = "ib-dev")]
    pub device: Option<String>,
    /// Its port [default: an active one]
    #[arg(short = 'i', long = "ib-port", value_parser = clap::value_parser!(u8).range(1..))]
    pub ib_port: Option<u8>,
    /// The GID [default: none on InfiniBand, else a routable RoCE v2 one]
    #[arg(short = 'x', long = "gid-index")]
    pub gid_index: Option<u8>,
    /// The TCP port
    #[arg(short, long, default_value = "18515")]
    pub port: u16,
    /// Bytes in a message [default: 65536, and 2 for latency]
    #[arg(short, long, value_parser = parse_size)]
    pub size: Option<u64>,
    /// Every size from 2 to 2^23
    #[arg(short, long)]
    pub all: bool,
    /// Messages on each queue pair [default: 1000, and 5000 for writes' bandwidth]
    #[arg(short = 'n', long)]
    pub iters: Option<u32>,
    /// Run for this many seconds, all of them measured
    #[arg(short = 'D', long, conflicts_with = "all")]
    pub duration: Option<u32>,
    /// Print a row every -D seconds, or every 5, until interrupted
    #[arg(long, conflicts_with = "all")]
    pub run_infinitely: bool,
    /// Queue pairs
    #[arg(short, long, default_value = "1")]
    pub qp: u32,
    /// Both directions at once, added up
    #[arg(short, long)]
    pub bidirectional: bool,
    /// Also print each direction
    #[arg(long = "report-both", requires = "bidirectional")]
    pub report_both: bool,
    /// The connection's type; only RC is offered
    #[arg(short, long, default_value = "RC")]
    pub connection: String,
    /// 256, 512, 1024, 2048 or 4096 [default: the smaller active MTU]
    #[arg(short, long)]
    pub mtu: Option<u32>,
    /// Requests in flight on each queue pair [default: 128, and 1 for latency]
    #[arg(short, long = "tx-depth")]
    pub tx_depth: Option<u32>,
    /// The largest message that is sent inline [default: 0, and what the NIC grants for latency]
    #[arg(short = 'I', long)]
    pub inline_size: Option<u32>,
    /// Requests in one post call
    #[arg(short = 'l', long)]
    pub post_list: Option<u32>,
    /// Requests to one completion [default: 100, and 1 above 8192 bytes]
    #[arg(short = 'Q', long = "cq-mod")]
    pub cq_mod: Option<u32>,
    /// Write with immediate data
    #[arg(long)]
    pub write_with_imm: bool,
    /// Warm up before each size
    #[arg(long)]
    pub perform_warm_up: bool,
    /// Connect through rdma_cm, which needs rdma-gpu-bench on both ends
    #[arg(short = 'R', long)]
    pub rdma_cm: bool,
    /// The type of service under -R
    #[arg(short = 'T', long, requires = "rdma_cm", conflicts_with = "tclass")]
    pub tos: Option<u8>,
    /// The traffic class
    #[arg(long)]
    pub tclass: Option<u8>,
    /// The service level
    #[arg(short = 'S', long)]
    pub sl: Option<u8>,
    /// The partition key's index
    #[arg(long)]
    pub pkey_index: Option<u16>,
    /// Register without relaxed ordering
    #[arg(long)]
    pub disable_pcie_relaxed: bool,
    /// Take host buffers from the reserved 2 MiB pages
    #[arg(long)]
    pub use_hugepages: bool,
    /// Use this CUDA device's memory
    #[arg(long, group = "memory", value_name = "INDEX")]
    pub use_cuda: Option<usize>,
    /// The same, by PCI address
    #[arg(long, group = "memory", value_name = "ADDRESS", value_parser = parse_pci)]
    pub use_cuda_bus_id: Option<String>,
    /// Register it only as a dma-buf [default: by whichever route works]
    #[arg(long)]
    pub use_cuda_dmabuf: bool,
    /// Map that dma-buf through PCIe, where the GPU has a C2C link too
    #[arg(long, requires = "use_cuda_dmabuf")]
    pub use_cuda_pcie_mapping: bool,
    /// Register that dma-buf through ConnectX-8's direct path
    #[arg(long, requires = "use_cuda_dmabuf")]
    pub use_data_direct: bool,
    /// Use this ROCm device's memory, counted as HSA counts them
    #[arg(long, group = "memory", value_name = "INDEX")]
    pub use_rocm: Option<usize>,
    /// Register it only as a dma-buf
    #[arg(long, requires = "use_rocm")]
    pub use_rocm_dmabuf: bool,
    /// Use this Cambricon card's memory
    #[arg(long, group = "memory", value_name = "INDEX")]
    pub use_mlu: Option<usize>,
    /// Register it only as a dma-buf
    #[arg(long, requires = "use_mlu")]
    pub use_mlu_dmabuf: bool,
    /// Print Gb/sec in place of MiB/sec
    #[arg(long)]
    pub report_gbits: bool,
    /// Print this one figure of each row, and nothing else
    #[arg(long, value_enum)]
    pub output: Option<Bare>,
    /// Also write JSON, to perftest_out.json
    #[arg(long)]
    pub out_json: bool,
    /// The same, to this file
    #[arg(long, value_name = "FILE")]
    pub out_json_file: Option<PathBuf>,
    /// Print 0 for the peak
    #[arg(short = 'N', long = "noPeak")]
    pub no_peak: bool,
    /// Exit 1 if any row's bandwidth, in the printed unit, is under this
    #[arg(short = 'w', long, value_parser = parse_gbps)]
    pub limit_bw: Option<f64>,
    /// Exit 1 if any row's Mpps is under this
    #[arg(short = 'y', long, value_parser = parse_gbps)]
    pub limit_msgrate: Option<f64>,
    /// Do not warn of the CPU's frequency, which this clock does not depend on
    #[arg(short = 'F', long = "CPU-freq")]
    pub cpu_freq: bool,
    /// Give up after this long without progress; perftest has no such flag
    #[arg(long, value_parser = parse_duration, default_value = "10s")]
    pub timeout: Duration,
}

impl Flags {
    pub fn on_device(&self) -> bool {
        self.use_cuda.or(self.use_rocm).or(self.use_mlu).is_some() || self.use_cuda_bus_id.is_some()
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Bare {
    Bandwidth,
    MessageRate,
    Latency,
}
