//! `--format` and `--out`, which every command takes.

use std::path::PathBuf;

use anyhow::Result;
use base::failure::fail;

use crate::report::{Format, Output, Report};

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// What stdout gets
    #[arg(long, value_enum, default_value = "table")]
    format: Stdout,
    /// Also write FILE, in the format of its extension: .json, .csv, .html (may be repeated)
    #[arg(long, value_name = "FILE")]
    out: Vec<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Stdout {
    Table,
    Json,
    Csv,
}

impl OutputFlags {
    pub fn open<R: Report>(&self) -> Result<Output> {
        let stdout = match self.format {
            Stdout::Table => Format::Table,
            Stdout::Json => Format::Json,
            Stdout::Csv => Format::Csv,
        };
        Output::open::<R>(stdout, &self.out)
    }
}

/// For the commands whose results have findings.
#[derive(clap::Args)]
pub struct RepairListFlags {
    /// Also write a row for each part to repair, for a technician: FILE.csv, or FILE.md for a ticket (may be repeated)
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    repair_list: Vec<PathBuf>,
}

impl RepairListFlags {
    pub fn add_to<R: Report>(&self, output: Output) -> Result<Output> {
        if !self.repair_list.is_empty() && R::repair_lists().is_empty() {
            fail!(Usage, "--repair-list needs a result of `accept` or `check`, and this is of kind {:?}", R::KIND);
        }
        output.with_files("--repair-list", &self.repair_list, &R::repair_lists())
    }
}
