//! The error of a thread or a process that could not be started.

use std::io;

use crate::failure::failure;

pub fn refused(what: &str, error: &io::Error) -> anyhow::Error {
    failure!(
        Other,
        "cannot start a {what}: {error}; raise `ulimit -u`, or the container's or the unit's limit on tasks"
    )
}

pub fn no_thread(error: io::Error) -> anyhow::Error {
    refused("thread", &error)
}
