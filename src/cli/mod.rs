//! One file per command: flags in, a report out.

mod accept;
mod agent;
mod copy;
mod devices;
mod doctor;
mod output_flags;
mod report;

use std::process::ExitCode;

use clap::Parser;

use crate::failure::Failure;
use crate::text::say;

/// RDMA latency and bandwidth between host, ROCm, MLU and CUDA buffers, with the payload checked
#[derive(Parser)]
#[command(name = "rdma-gpu-bench", version, max_term_width = 120)]
enum Command {
    /// List NICs and accelerators, their PCI tree, and which belong together
    Devices(devices::Flags),
    /// Measure copies between host and accelerators, with no NIC
    Copy(copy::Flags),
    /// Look for what on this machine would spoil GPU RDMA
    Doctor(doctor::Flags),
    /// Test every NIC of a cluster and name the bad parts
    Accept(Box<accept::Flags>),
    /// Show a saved result in another format, or judge it anew
    Report(report::Flags),
    #[command(hide = true)]
    Agent(agent::Flags),
}

pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Devices(flags) => devices::run(flags),
        Command::Copy(flags) => copy::run(flags),
        Command::Doctor(flags) => doctor::run(flags),
        Command::Accept(flags) => accept::run(*flags),
        Command::Report(flags) => report::run(flags),
        Command::Agent(flags) => agent::run(flags),
    };
    let status = outcome.unwrap_or_else(|error| {
        let failure = Failure::of(&error);
        say(format_args!("error: {failure}"));
        failure.status()
    });
    ExitCode::from(status.exit_code())
}
