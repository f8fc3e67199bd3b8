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
    /// Also write the repairs for a technician: FILE.csv, or FILE.md for a ticket (may be repeated)
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    repair_list: Vec<PathBuf>,
    /// A heading for the page and the ticket, such as the cluster's and the customer's names; a retest keeps it
    #[arg(long, value_name = "TEXT", help_heading = "Output")]
    pub title: Option<String>,
}

impl RepairListFlags {
    pub fn add_to<R: Report>(&self, output: Output) -> Result<Output> {
        let given = [("--repair-list", !self.repair_list.is_empty()), ("--title", self.title.is_some())];
        if let Some((flag, _)) = given.iter().find(|(_, is_given)| *is_given && R::repair_lists().is_empty()) {
            fail!(Usage, "{flag} needs a result of `accept`, `check` or `watch`, and this is of kind {:?}", R::KIND);
        }
        output.with_files("--repair-list", &self.repair_list, &R::repair_lists())
    }
}
