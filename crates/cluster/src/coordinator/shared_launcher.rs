//! A launcher that starts all agents at once, and has one stream for them all.

use std::time::Instant;

use anyhow::Result;

use crate::launch::Launch;
use crate::launch::pipe::Pipe;

pub enum SharedEvent {
    /// A line from the host's agent.
    Line(String),
    Lost(String),
}

pub trait SharedLauncher {
    fn start(&mut self, launch: &Launch, hosts: &[(usize, String)]) -> Result<()>;

    fn pipe(&self) -> Option<&Pipe>;

    /// It never waits.
    fn events(&mut self, launch: &Launch) -> Result<Vec<(usize, SharedEvent)>>;

    /// When a host's time to greet began. Until its agent has been started, that is always now.
    fn greeting_due_since(&self, host: usize) -> Option<Instant>;

    /// For an agent that has no connection of its own.
    fn send(&mut self, _host: usize, _line: String) {}

    fn close(&mut self, _host: usize) {}

    /// Its processes, for the caller to end.
    fn take_pipes(&mut self) -> Vec<Pipe>;
}
