//! Accepting a cluster.
//!
//! A [`campaign`] puts the [`schedule`] to the hosts, through the [`coordinator`] and an [`agent`] on each, and gathers
//! [`evidence`]. The [`judge`] turns evidence and [`limits`] into a [`verdict`], and does nothing else.

pub mod agent;
pub mod campaign;
pub mod coordinator;
pub mod evidence;
pub mod fleet;
pub mod forecast;
pub mod hosts;
pub mod journal;
pub mod judge;
pub mod launch;
pub mod limits;
mod process;
mod protocol;
pub mod retest;
pub mod schedule;
pub mod settings;
pub mod verdict;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Result;

use crate::failure::{fail, failure};

/// A file that a user names, of at most `most_mebibytes`.
pub fn read_text(path: &Path, most_mebibytes: u64) -> Result<String> {
    let unreadable = |error| failure!(Usage, "cannot read {}: {error}", path.display());
    let (file, most) = (File::open(path).map_err(unreadable)?, most_mebibytes << 20);
    let mut text = String::new();
    if file.metadata()?.len() > most || file.take(most + 1).read_to_string(&mut text).map_err(unreadable)? as u64 > most
    {
        fail!(Usage, "{} is larger than the limit of {most_mebibytes} MiB", path.display());
    }
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// "1 host", "2 hosts".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
