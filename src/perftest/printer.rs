//! Where perftest's output goes: stdout, its JSON file, and the exit status of its limits.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::flags::Bare;
use super::invocation::Invocation;
use super::json;
use super::keys::Key;
use super::row::Measured;
use super::text::{self, Setting};
use crate::failure::{Status, failure};

use crate::report::print;
use crate::text::say;

/// An endless run keeps this many rows in its JSON.
const MOST_ROWS: usize = 1024;

pub struct Printer<'a> {
    invocation: &'a Invocation,
    file: Option<PathBuf>,
    settings: Vec<Setting>,
    rows: Vec<Measured>,
    missed_limit: bool,
}

impl<'a> Printer<'a> {
    pub fn new(invocation: &'a Invocation) -> Result<Self> {
        let file =
            invocation.flags.out_json_file.clone().or(invocation.flags.out_json.then(|| "perftest_out.json".into()));
        if let Some(file) = &file {
            // An earlier run's figures must not pass for this one's.
            std::fs::write(file, "").map_err(|error| failure!(Usage, "cannot write {}: {error}", file.display()))?;
        }
        Ok(Self { invocation, file, settings: Vec::new(), rows: Vec::new(), missed_limit: false })
    }

    fn unless_bare(&self, text: &str) -> Result<()> {
        if self.invocation.flags.output.is_some() { Ok(()) } else { print(text) }
    }

    pub fn banner(&self) -> Result<()> {
        self.unless_bare(&format!("\n{0}\n* Waiting for client to connect... *\n{0}\n", "*".repeat(36)))
    }

    /// `keys` are this end's and the peer's.
    pub fn header(&mut self, settings: Vec<Setting>, allocation: &str, keys: [&[Key]; 2]) -> Result<()> {
        self.settings = settings;
        self.unless_bare(&format!("{allocation}{}", text::header(self.invocation, &self.settings, keys)))
    }

    pub fn row(&mut self, row: &Measured) -> Result<()> {
        let flags = &self.invocation.flags;
        print(&match (flags.output, row) {
            (None, _) => text::row(row),
            (Some(Bare::MessageRate), Measured::Bandwidth { own, peer }) => format!("{:.6}\n", own.plus(*peer).mpps),
            (Some(_), Measured::Bandwidth { own, peer }) => format!("{:.6}\n", own.plus(*peer).average),
            (Some(_), Measured::Latency { microseconds, .. }) => format!("{:.6}\n", microseconds.mean),
        })?;
        if let Measured::Bandwidth { own, peer } = row {
            let rates = own.plus(*peer);
            for (flag, limit, figure) in
                [("-w", flags.limit_bw, rates.average), ("-y", flags.limit_msgrate, rates.mpps)]
            {
                if let Some(limit) = limit.filter(|limit| figure < *limit) {
                    say(format_args!("error: {figure:.6} at {} bytes is under {flag} {limit}", rates.size));
                    self.missed_limit = true;
                }
            }
        }
        if self.rows.len() == MOST_ROWS {
            self.rows.remove(0);
        }
        self.rows.push(row.clone());
        let Some(file) = &self.file else { return Ok(()) };
        crate::files::replace(file, &json::write(self.invocation, &self.settings, &self.rows))
            .with_context(|| format!("cannot write {}", file.display()))
    }

    pub fn finish(self) -> Result<Status> {
        self.unless_bare(&text::footer(self.invocation, &self.rows))?;
        Ok(if self.missed_limit { Status::Failed } else { Status::Passed })
    }
}
