//! `--format` and `--out`, which every command takes.

use std::path::PathBuf;

use anyhow::Result;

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
